"""Check the library's compiled GPU kernels: none spills, and vectors move 128 bits at a time.

Those for sm_90 that have a constant path must also keep to a budget of instructions.

Usage: check_kernels.py LIBRARY ARCHITECTURE...
"""

import re
import shutil
import struct
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import instructions

# For each of four dtypes, three kernels reduce, five map, two learn and two count. For three, the
# paths of funcs/gpu/paths.h have 15 + 5 + 2 * 8, and four more find keys.
STREAMING_KERNELS = 4 * (3 + 5 + 2 + 2) + 3 * (36 + 4)
BUDGETED = "sm_90"
# As kVectorDepth in funcs/gpu/tuning.h.
LOADS_IN_FLIGHT = 4
ROUTES = ("runs", "columns", "scalars")


@dataclass
class Kernel:
    """What the checks need of one kernel."""

    symbol: str
    registers: int
    spills: bool
    wide_loads: int
    wide_stores: int
    code: str


def run(tools: str, *arguments: str) -> str:
    """Return the output of the first of the space-separated tools that is installed."""
    tool = next(filter(shutil.which, tools.split()), None)
    if tool is None:
        sys.exit(f"This check needs one of these on PATH: {tools}")
    return subprocess.run([tool, *arguments], check=True, stdout=subprocess.PIPE, text=True).stdout


def sections(heading: str, text: str) -> dict[str, str]:
    """Return the text after each heading, by the heading's one group."""
    parts = re.split(heading, text)
    return dict(zip(parts[1::2], parts[2::2], strict=True))


def number(name: str, text: str) -> int:
    """Return the value of the first field of this name."""
    return int(re.findall(rf"{re.escape(name)}:\s*(\d+)", text)[0])


def nvidia_kernels(library: str, architecture: str) -> Iterator[Kernel]:
    """Read the kernels' SASS. Local memory, for a spill or a copy, shows as a stack."""
    usage = run("cuobjdump", "-arch", architecture, "-res-usage", library)
    sass = run("cuobjdump", "-arch", architecture, "-sass", library)
    resources = sections(r"Function (\w+):", usage)
    for symbol, code in sections(r"Function : (\w+)", sass).items():
        yield Kernel(
            symbol,
            number("REG", resources[symbol]),
            number("STACK", resources[symbol]) > 0,
            len(re.findall(r"\bLDG\.E\.128", code)),
            len(re.findall(r"\bSTG\.E\.128", code)),
            code,
        )


def code_objects(library: str, architecture: str) -> Iterator[bytes]:
    """Yield one architecture's entry of the offload bundle that clang embeds for each source."""
    magic = b"__CLANG_OFFLOAD_BUNDLE__"
    for rest in Path(library).read_bytes().split(magic)[1:]:
        bundle, at = magic + rest, len(magic) + 8
        for _ in range(int.from_bytes(rest[:8], "little")):
            offset, size, length = struct.unpack_from("<QQQ", bundle, at)
            at += 24 + length
            if bundle[:at].endswith(architecture.encode()):
                yield bundle[offset : offset + size]


def amd_kernels(library: str, architecture: str) -> Iterator[Kernel]:
    """Read the kernels' assembly and metadata. A spill of scalar registers counts too."""
    notes = assembly = ""
    for code in code_objects(library, architecture):
        with tempfile.NamedTemporaryFile() as file:
            file.write(code)
            file.flush()
            notes += run("llvm-readelf-15 llvm-readelf", "--notes", file.name)
            assembly += run(
                "llvm-objdump-15 llvm-objdump", "-d", f"--mcpu={architecture}", file.name
            )
    codes = sections(r"<(_Z\w+)>:", assembly)
    for symbol, fields in sections(r"\.name:\s+(_Z\w+)", notes).items():
        spilt = ("private_segment_fixed_size", "sgpr_spill_count", "vgpr_spill_count")
        yield Kernel(
            symbol,
            number("vgpr_count", fields),
            any(number(name, fields) for name in spilt),
            codes[symbol].count("global_load_dwordx4"),
            codes[symbol].count("global_store_dwordx4"),
            codes[symbol],
        )


def describe(name: str) -> tuple[str, int, bool] | None:
    """Return a streaming kernel's family, its least 128-bit loads, and whether it stores such."""
    if flat := instructions.parse(name):
        family = "Flat " + flat.name.split(":")[0] + (", keys" if flat.reduces else "")
        return family, 0 if flat.staged else LOADS_IN_FLIGHT, not flat.reduces
    if match := re.search(r"(Map|Reduce)Kernel<.*?Route\)(\d)(, true)?", name):
        job, route = match[1], ROUTES[int(match[2])]
        family, vectors = f"{job} by {route}" + (", full" if match[3] else ""), route != "scalars"
        return family, LOADS_IN_FLIGHT * vectors, vectors and job == "Map"
    if match := re.search(r"(Learn|Count)Kernel<(?:fakequant::)?(\w+), (\d)", name):
        is_wide = int(match[3]) * {"float": 4, "double": 8}.get(match[2], 2) == 16
        learns = match[1] == "Learn"
        return match[1], is_wide * (LOADS_IN_FLIGHT if learns else 1), is_wide and learns
    return None


def check(architecture: str, kernels: list[Kernel]) -> Iterator[str]:
    """Print each family's registers, and yield every fault."""
    families: dict[str, list[int]] = {}
    # The others are the sorting library's, which tunes its own.
    ours = [kernel for kernel in kernels if kernel.symbol.startswith("_ZN9fakequant")]
    if not any("sort" in kernel.symbol.lower() for kernel in kernels):
        yield "the percentile's sort was not found"
    names = run("c++filt", *(kernel.symbol for kernel in ours)).splitlines()
    for kernel, name in zip(ours, names, strict=True):
        if kernel.spills:
            yield f"{name} spills or uses local memory"
        if (description := describe(name)) is None:
            continue
        family, loads, stores = description
        families.setdefault(family, []).append(kernel.registers)
        if kernel.wide_loads < loads:
            yield f"{name} has {kernel.wide_loads} loads of 128 bits"
        if stores and kernel.wide_stores == 0:
            yield f"{name} has no store of 128 bits"
    found = sum(map(len, families.values()))
    if found != STREAMING_KERNELS:
        yield f"{found} streaming kernels were found, not {STREAMING_KERNELS}"
    print(f"{architecture}: {len(ours)} kernels of our own")
    for family, registers in sorted(families.items()):
        print(f"  {family:24}{min(registers)} to {max(registers)} registers")
    if architecture == BUDGETED:
        paths = zip(map(instructions.parse, names), ours, strict=True)
        yield from instructions.check({flat: kernel.code for flat, kernel in paths if flat})


def main(library: str, *architectures: str) -> None:
    """Exit with every fault, if there is any."""
    faults = []
    for architecture in architectures:
        read = nvidia_kernels if architecture.startswith("sm_") else amd_kernels
        kernels = list(read(library, architecture))
        faults += [f"{architecture}: {fault}" for fault in check(architecture, kernels)]
    if faults:
        sys.exit("\n".join(faults))
    print("None of them spills, lacks its 128-bit accesses, or is above its budget.")


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
