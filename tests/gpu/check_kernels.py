"""Check the library's compiled GPU kernels: none spills, and vectors move 128 bits at a time.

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

# For each of four dtypes, three kernels reduce, five map, two learn and one counts.
STREAMING_KERNELS = 4 * (3 + 5 + 2 + 1)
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
        )


def check(architecture: str, kernels: list[Kernel]) -> Iterator[str]:
    """Print each family's registers, and yield every fault."""
    families: dict[str, list[int]] = {}
    # The others are the sorting library's, which tunes its own.
    ours = [kernel for kernel in kernels if kernel.symbol.startswith("_ZN9fakequant")]
    if not any("sort" in kernel.symbol.lower() for kernel in kernels):
        yield "the percentile's sort was not found"
    for kernel in ours:
        if "CountKernel" in kernel.symbol:
            families.setdefault("Count", []).append(kernel.registers)
        if kernel.spills:
            yield f"{kernel.symbol} spills or uses local memory"
        match = re.search(r"(Map|Reduce|Learn)Kernel.*?RouteE(\d)E(Lb1)?", kernel.symbol)
        if match is None:
            continue
        job, route = match[1], ROUTES[int(match[2])]
        family = f"{job} by {route}" + (", full" if match[3] else "")
        families.setdefault(family, []).append(kernel.registers)
        if route != "scalars" and kernel.wide_loads < LOADS_IN_FLIGHT:
            yield f"{kernel.symbol} has {kernel.wide_loads} loads of 128 bits"
        if route != "scalars" and job != "Reduce" and kernel.wide_stores == 0:
            yield f"{kernel.symbol} has no store of 128 bits"
    found = sum(map(len, families.values()))
    if found != STREAMING_KERNELS:
        yield f"{found} streaming kernels were found, not {STREAMING_KERNELS}"
    print(f"{architecture}: {len(ours)} kernels of our own")
    for family, registers in sorted(families.items()):
        print(f"  {family:24}{min(registers)} to {max(registers)} registers")


def main(library: str, *architectures: str) -> None:
    """Exit with every fault, if there is any."""
    faults = []
    for architecture in architectures:
        read = nvidia_kernels if architecture.startswith("sm_") else amd_kernels
        kernels = list(read(library, architecture))
        faults += [f"{architecture}: {fault}" for fault in check(architecture, kernels)]
    if faults:
        sys.exit("\n".join(faults))
    print("None of them spills, and every vector kernel uses 128-bit accesses.")


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
