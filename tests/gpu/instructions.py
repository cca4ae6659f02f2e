"""Counts the instructions for each element in NVIDIA's machine code, and holds them to a budget."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

METHOD = """\
Instructions for each element, in bfloat16 / float32. A count is the longest path from a kernel's
entry to its exit among those through all its 128-bit stores, or its 128-bit loads if it only
reduces, over the elements that those move. It includes set-up, and any loop's body once. It leaves
out the calls for extreme divisions and, but for odd rows, the loops over single elements."""

# As in funcs/math/usual_scales.h and funcs/plan/job.h.
SCALED = ("", "", "given blocks", "blocks", "MX", "NVFP4")
SCALINGS = ("cast", "divide", "multiply")
ROUNDERS = ("", "integer", "integer", "ties away", "wide float", "float", "", "stochastic")
OUTPUTS = ("", "", "Paddle", "", "", "masked gradient")
ELEMENTS = {"bfloat16": 8, "float16": 8, "float": 4}
# For 16 bits and for 32.
PLAIN, HARDER, STOCHASTIC = (32, 45), (36, 50), (60, 80)
ODD_ROWS = 1.5

_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(@!?U?P\w+\s+)?([A-Z][\w.]*)([^;]*);")


def longest_path(sass: str, marker: str, odd: bool) -> tuple[int, int]:
    """Return how many marked instructions a path can pass, and the length of the longest such."""
    code = [(int(at, 16), *rest) for at, *rest in _INSTRUCTION.findall(sass)]
    index = {at: i for i, (at, *_) in enumerate(code)}

    def successors(i: int) -> list[int]:
        _, predicate, name, operands = code[i]
        onward = [i + 1] if predicate or re.search(r"\bU?P\d|\bUR\d", operands) else []
        if name.startswith("BRA"):
            return [*onward, index[int(re.findall(r"0x([0-9a-f]+)", operands)[-1], 16)]]
        if name.startswith(("BRX", "JMX")):
            raise ValueError("an indirect branch hides the path")
        return onward if name.startswith(("EXIT", "RET", "CALL")) else [i + 1]

    # None for an instruction that is being walked, is barred, or leads nowhere.
    best: dict[int, tuple[int, int] | None] = {}
    for end in range(len(code) - 1):
        for start in successors(end):
            names = " ".join(name for _, _, name, _ in code[start:end])
            if start <= end and not odd and not re.search(r"STS|\.128|BAR", names):
                best[end] = None

    # A walk in depth finds the jumps that close a loop, and puts the rest in order.
    stack = [(0, iter(successors(0)))]
    best[0] = None
    while stack:
        i, ahead = stack[-1]
        if (j := next((j for j in ahead if j not in best), None)) is not None:
            best[j] = None
            stack.append((j, iter(successors(j))))
            continue
        stack.pop()
        ends = [(0, 0)] if code[i][2].startswith("EXIT") else []
        if paths := ends + [best[j] for j in successors(i) if best[j] is not None]:
            marks, length = max(paths)
            best[i] = marks + bool(re.match(marker, code[i][2])), length + 1
    assert best[0] is not None
    return best[0]


@dataclass(frozen=True)
class Flat:
    """A kernel with a constant path."""

    name: str
    dtype: str
    budget: tuple[int, int]
    reduces: bool
    staged: bool


def parse(demangled: str) -> Flat | None:
    """Return None for any other kernel."""
    match = re.search(r"(Run|Column|Block)(Keys)?Kernel<(?:fakequant::)?(\w+), (.*)", demangled)
    if match is None:
        return None
    kind, dtype, flags = match[1].lower() + "s", match[3], re.findall("true|false", match[4])
    if match[2]:
        name = f"{kind}: keys" + (", two-sided" if flags[0] == "true" else "")
        return Flat(name, dtype, PLAIN, reduces=True, staged=False)
    scaled, scaling, rounder, output = map(int, re.findall(r"\)(\d)", match[4])[:4])
    words = [SCALED[scaled], OUTPUTS[output] or SCALINGS[scaling], ROUNDERS[rounder]]
    if is_stochastic := ROUNDERS[rounder] == "stochastic":
        words.append("integer" if flags[0] == "true" else "float")
    is_harder = kind == "blocks" or OUTPUTS[output] == "Paddle"
    budget = STOCHASTIC if is_stochastic else HARDER if is_harder else PLAIN
    name = f"{kind}: " + ", ".join(filter(None, words))
    return Flat(name, dtype, budget, reduces=False, staged=kind == "blocks" and flags[1] == "true")


def check(kernels: dict[Flat, str]) -> Iterator[str]:
    """Print the table for these kernels' SASS, and yield every fault."""
    counts = {}
    for kernel, sass in kernels.items():
        marker = r"LDG\S*\.128" if kernel.reduces else r"STG\S*\.128"
        # Blocks have a kernel for odd rows. The others peel them.
        for odd in [kernel.staged] if kernel.name.startswith("blocks") else [False, True]:
            moves, length = longest_path(sass, marker, odd)
            counts[kernel.name, kernel.dtype, odd] = length / moves / ELEMENTS[kernel.dtype]
    print(METHOD)
    print(f"  {'':46}{'count':>11}{'budget':>10}{'odd rows':>16}")
    for name, budget in sorted({kernel.name: kernel.budget for kernel in kernels}.items()):
        even, odd = (
            " / ".join(f"{counts[name, dtype, odd]:4.1f}" for dtype in ("bfloat16", "float"))
            for odd in (False, True)
        )
        print(f"  {name:46}{even}{budget[0]:5} / {budget[1]}{odd:>16}")
        for dtype in ELEMENTS:
            count, limit = counts[name, dtype, False], budget[dtype == "float"]
            if count > limit:
                yield f"{name} takes {count:.1f} instructions in {dtype}, above {limit}"
            if (ratio := counts[name, dtype, True] / count) > ODD_ROWS:
                yield f"{name} takes {ratio:.2f} times as many on odd rows of {dtype}"
