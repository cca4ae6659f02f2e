"""The smallest uniform grid that covers a range and holds zero, in exact arithmetic."""

from fractions import Fraction

from .formats import parse_format


def step_needed(below, above, steps, k):
    """The step with which k steps reach `below` and the others reach `above`; None if none does."""
    sides = [(below, k), (above, steps - k)]
    if any(length and not count for length, count in sides):
        return None
    return max(Fraction(length, count) for length, count in sides if length)


def solve_uniform(low, high, format, exhaustive=False):
    """Returns (step, zero point). `exhaustive` tries every zero point, to check the shortcut."""
    format = parse_format(format)
    below, above = Fraction(max(-low, 0)), Fraction(max(high, 0))
    steps = 2**format.bits - 1 - format.narrow
    balance = below * steps // (below + above)
    candidates = range(steps + 1) if exhaustive else (balance, min(balance + 1, steps))
    step, k = min((s, k) for k in candidates if (s := step_needed(below, above, steps, k)))
    return float(step), int(format.min) + k
