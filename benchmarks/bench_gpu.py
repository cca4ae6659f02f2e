"""Time fakequant on a CUDA GPU, as multiples of a device copy, beside PyTorch eager and compiled.

Each call is replayed from a CUDA graph, so the times are the device's and not Python's.
"""

import argparse
import statistics
import sys
from collections.abc import Callable
from functools import partial

import fakequant as fq
import torch

# The most that an operator should take: by its passes over x, and against torch.compile.
TARGETS = {1: 1.15, 2: 1.7}
BEHIND_COMPILED = 1.05
SCALE = 1 / 32


def integers(x: torch.Tensor, scale: torch.Tensor | float, top: int) -> torch.Tensor:
    """Quantize to integers in plain PyTorch."""
    return ((x / scale).round().clamp(-top - 1, top) * scale).to(x.dtype)


def abs_max(x: torch.Tensor, dim: int | tuple[int, ...], top: int = 127) -> torch.Tensor:
    """Quantize with each group's own scale."""
    wide = x.float()
    return integers(wide, wide.abs().amax(dim, keepdim=True) / top, top).to(x.dtype)


def float8(x: torch.Tensor) -> torch.Tensor:
    """Cast to e4m3fn, saturating."""
    return x.clamp(-448, 448).to(torch.float8_e4m3fn).to(x.dtype)


def mxfp8(x: torch.Tensor) -> torch.Tensor:
    """Quantize blocks of 32 with power-of-two scales."""
    blocks = x.float().view(-1, 32)
    exponent = blocks.abs().amax(1, keepdim=True).view(torch.int32) & 0x7F800000
    scale = (exponent.view(torch.float32) / 256).clamp(min=2.0**-127)
    return (float8(blocks / scale) * scale).to(x.dtype).view_as(x)


def cases(device: torch.device) -> list[tuple[str, int, Callable, Callable | None]]:
    """Return each row's name, its passes over x, our call and PyTorch's."""

    def scheme(text: str, passes: int, theirs: Callable | None, **options: object) -> tuple:
        name = text + (", given scale" if "scale" in options else "")
        return name, passes, lambda x, out: fq.fake_quantize(x, text, out=out, **options), theirs

    scale = torch.tensor(SCALE, device=device)
    return [
        ("cast to float8_e4m3fn", 1, lambda x, out: fq.cast(x, "float8_e4m3fn", out=out), float8),
        scheme("int8", 1, lambda x: integers(x.float(), scale, 127).to(x.dtype), scale=scale),
        scheme("int8:axis=0", 1, lambda x: abs_max(x, 1)),
        scheme("int4:block=128", 1, lambda x: abs_max(x.view(-1, 128), 1, 7).view_as(x)),
        scheme("mxfp8", 1, mxfp8),
        scheme("int8:rounding=stochastic", 1, None, scale=scale, seed=1),
        scheme("int8:axis=0,arithmetic=paddle", 1, None),
        scheme("int8:block=128x128", 1, None),
        scheme("int8", 2, lambda x: abs_max(x, (0, 1))),
        scheme("int8:axis=1", 2, lambda x: abs_max(x, 0)),
        scheme("nvfp4", 2, None),
    ]


def milliseconds(call: Callable[[], object], calls: int = 10, replays: int = 7) -> float:
    """Return the median time of one call."""
    for _ in range(2):
        call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(calls):
            call()
    times = []
    for _ in range(replays):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / calls)
    return statistics.median(times)


def print_table(x: torch.Tensor) -> None:
    """Print one dtype's rows, in Markdown."""
    out = torch.empty_like(x)
    # A kernel, since a graph may give a plain copy to a slower copy engine.
    copy = min(milliseconds(partial(out.copy_, x)), milliseconds(partial(torch.neg, x, out=out)))
    print(f"\n{x.dtype}, {tuple(x.shape)}: a copy takes {copy * 1000:.0f} us\n")
    print("| Times a copy | fakequant | target | eager | compiled | |\n|---|---|---|---|---|---|")
    for name, passes, ours, theirs in cases(x.device):
        ratio = milliseconds(partial(ours, x, out)) / copy
        limit, peers = TARGETS[passes], " | "
        if theirs is not None:
            eager = milliseconds(partial(theirs, x)) / copy
            compiled = milliseconds(partial(torch.compile(theirs, dynamic=False), x)) / copy
            limit, peers = min(limit, compiled * BEHIND_COMPILED), f"{eager:.2f} | {compiled:.2f}"
        verdict = "met" if ratio <= limit else "missed"
        print(f"| {name} | {ratio:.2f} | {limit:.2f} | {peers} | {verdict} |", flush=True)


def main() -> None:
    """Print the tables for float32 and bfloat16."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=8192, help="rows and columns, a multiple of 32")
    size = parser.parse_args().size
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a CUDA GPU, and PyTorch sees none.")
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    for dtype in (torch.float32, torch.bfloat16):
        print_table(torch.randn(size, size, dtype=dtype, device="cuda"))


if __name__ == "__main__":
    main()
