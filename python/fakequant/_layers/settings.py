"""What a quantizer was asked to do, and what that means for one tensor of one layer."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

from .. import _checks, _core
from .._formats import IntFormat
from .._scheme import Scheme, SchemeLike, as_scheme
from .._tensors.functional import ESTIMATORS
from .site import Site

_OBSERVERS = ("dynamic", *_core.OBSERVERS)
# The most bytes that one quantizer's history may take.
_STATE_LIMIT = 2**30
# Paddle's converted layers take exponent and mantissa bits in place of a bit length.
_FLOAT8_BITS = {"float8_e4m3fn": (4, 3), "float8_e5m2": (5, 2)}


def _choice(name: str, value: Any, choices: tuple[str, ...]) -> str | None:
    if value is None:
        return None
    choice = _checks.text(name, value).strip().lower()
    if choice not in choices:
        raise ValueError(f"{name} must be None or one of {', '.join(choices)}, got {value!r}")
    return choice


def _average(moving_rate: float) -> str:
    rate = _checks.real("moving_rate", moving_rate)
    # From there on, its float32 is 1.
    if not 0 <= rate < 1 - 2**-25:
        raise ValueError(f"moving_rate must be at least 0 and less than 1, got {rate}")
    return "moving_average" if rate == _core.DEFAULT_MOVING_RATE else f"moving_average:{rate}"


def _is_open(scheme: Scheme) -> bool:
    """Whether the format is unsigned, and the user has not said what becomes of negative values."""
    is_unsigned = isinstance(scheme.format, IntFormat) and not scheme.format.signed
    if not is_unsigned or scheme._says_symmetric or not scheme.symmetric:
        return False
    has_plain_scales = scheme.scale_format in ("float32", "float16", "bfloat16")
    if not has_plain_scales or scheme.arithmetic == "paddle":
        raise ValueError(
            f"'{scheme}' cannot be asymmetric, so it would turn every negative value into 0. "
            "Choose a signed format, or write symmetric=true."
        )
    return True


def stock_bit_length(scheme: Scheme) -> int | tuple[int, int] | None:
    """What Paddle calls the format, or None if its operators cannot compute the scheme."""
    if (
        scheme.block is not None
        or not scheme.symmetric
        or scheme.rounding != "nearest_even"
        or (scheme.scale_format, scheme.scale_rule) != ("float32", None)
        or scheme.arithmetic not in (None, "paddle")
    ):
        return None
    if isinstance(scheme.format, IntFormat):
        return scheme.format.bits if scheme.format.signed and not scheme.format.narrow else None
    return _FLOAT8_BITS.get(str(scheme.format))


@dataclass(frozen=True)
class Plan:
    """How one tensor is quantized, with every default filled in. Tracers can read all of it."""

    role: str
    scheme: str
    # The same, except that stochastic rounding gives way to nearest-even.
    evaluation_scheme: str
    axis: int | None
    observer: str
    estimator: str
    # The argument of fake_quantize that the observer supplies: range, scale or tensor_scale.
    given: str
    # The lowest code, and one over the number of steps to the highest.
    lowest: float
    per_step: float
    # If set, the tensor is a convolution's weight that is viewed as a matrix: see Site.
    transposed_groups: int | None


@dataclass(frozen=True)
class Settings:
    """A quantizer's arguments, checked before any layer is built."""

    scheme: Scheme
    observer: str | None
    window_size: int
    estimator: str | None
    # True for an unsigned format whose symmetry the user left open. Stored ranges then decide it.
    is_open: bool = False
    # The moving average with its rate, as native calls take it.
    average: str = "moving_average"

    @classmethod
    def checked(
        cls,
        scheme: SchemeLike,
        observer: str | None,
        window_size: int,
        estimator: str | None,
        moving_rate: float = _core.DEFAULT_MOVING_RATE,
    ) -> "Settings":
        parsed = as_scheme(scheme)
        observer = _choice("observer", observer, _OBSERVERS)
        if observer == "learned" and parsed._has_two_levels:
            raise ValueError(
                f"observer 'learned' cannot serve '{parsed}', whose tensor scale has no gradient"
            )
        is_open = _is_open(parsed)
        return cls(
            # A symmetric one would turn every negative value into 0.
            dataclasses.replace(parsed, symmetric=False) if is_open else parsed,
            observer,
            # A float32 counts the window's rows.
            _checks.integer("window_size", window_size, 1, 2**24),
            _choice("estimator", estimator, ESTIMATORS),
            is_open,
            _average(moving_rate),
        )

    def rule(self, observer: str) -> str:
        """What native calls take for that observer."""
        return self.average if observer == "moving_average" else observer

    def with_symmetry(self, symmetric: bool) -> "Settings":
        """As stored ranges need them, if the user left that open."""
        if not self.is_open or symmetric == self.scheme.symmetric:
            return self
        scheme = dataclasses.replace(self.scheme, symmetric=symmetric, scale_rule=None)
        return dataclasses.replace(self, scheme=scheme)

    def matches(self, text: str) -> bool:
        """Whether ranges that were stored for that scheme suit these settings."""
        stored = as_scheme(text)
        return self.with_symmetry(stored.symmetric).scheme == stored

    def observer_for(self, role: str, held: bool = False) -> str:
        dynamic = role in ("weight", "gradient") or self.scheme.block is not None
        observer = self.observer or ("dynamic" if dynamic else "moving_average")
        # Any observer can hold a weight's calibrated range.
        return "running_max" if held and role == "weight" and observer == "dynamic" else observer

    def state_shapes(self, observer: str, groups: int) -> dict[str, tuple[int, ...]]:
        extremes = (groups,) if self.scheme.symmetric else (2, groups)
        has_window = _core.OBSERVERS[observer]
        history = (self.window_size if has_window else 1, *extremes)
        if (size := 4 * math.prod(history)) > _STATE_LIMIT:
            remedy = "a smaller window_size, or another observer" if has_window else "fewer ranges"
            raise ValueError(
                f"the {observer} observer would keep {size / 2**30:.1f} GiB for {groups} ranges, "
                f"and the limit for a quantizer is 1 GiB. Choose {remedy}."
            )
        return {
            "range": extremes,
            "count": (groups,),
            "history": history,
            "pending": extremes,
            "share": (groups,),
        }

    def has_one_group(self) -> bool:
        """Whether an observer keeps one range, whatever the tensor's shape."""
        scheme = self.scheme
        return scheme._has_two_levels or scheme.axis is scheme.block is None

    def needs_axes(self) -> bool:
        """Whether it matters which of a tensor's axes the layer sums over."""
        axis = self.scheme.axis
        return isinstance(axis, str) or (axis is None and isinstance(self.scheme.block, int))

    def _axis(self, site: Site, as_matrix: bool, owner: str) -> int | None:
        axis = self.scheme.axis
        axes = {"out": 0, "in": 1} if as_matrix else site.axes
        if axis is None and isinstance(self.scheme.block, int):
            # Blocks run along what the layer sums over, forwards or backwards.
            return axes.get("in" if site.role in ("weight", "input") else "out")
        if not isinstance(axis, str):
            return axis
        if axis not in axes:
            raise ValueError(
                f"axis must be {' or '.join(['an integer', *map(repr, axes)])} for the "
                f"{site.name} of {owner}, got {axis!r}"
            )
        return axes[axis]

    def plan(
        self, site: Site, for_paddle: bool, held: bool = False, owner: str = "FakeQuantize"
    ) -> Plan:
        """`owner` is what an error calls the layer."""
        groups = site.transposed_groups
        # No axis of a transposed convolution's weight holds the outputs of several groups.
        as_matrix = groups is not None and (
            self.scheme.block is not None or (groups > 1 and self.scheme.axis == "out")
        )
        axis = self._axis(site, as_matrix, owner)
        scheme = dataclasses.replace(self.scheme, axis=axis)
        if for_paddle and site.role != "gradient" and stock_bit_length(scheme):
            # So that a converted model gives the numbers that it trained with.
            scheme = dataclasses.replace(scheme, arithmetic="paddle")
        stochastic = scheme.rounding == "stochastic"
        observer = self.observer_for(site.role, held)
        given = "tensor_scale" if scheme._has_two_levels else "range"
        limits = scheme._native.format
        return Plan(
            site.role,
            str(scheme),
            str(dataclasses.replace(scheme, rounding="nearest_even") if stochastic else scheme),
            axis,
            observer,
            self.estimator or ("identity" if observer == "dynamic" else "clipped"),
            given if scheme.symmetric else "scale",
            limits.min,
            1 / (limits.max - limits.min),
            groups if as_matrix else None,
        )

    def replan(self, plan: Plan, for_paddle: bool, held: bool) -> Plan:
        """For the tensor that `plan` was made for."""
        axes = {} if plan.axis is None else dict.fromkeys(("in", "out", "head"), plan.axis)
        return self.plan(
            Site(plan.role, plan.role, axes, transposed_groups=plan.transposed_groups),
            for_paddle,
            held,
        )
