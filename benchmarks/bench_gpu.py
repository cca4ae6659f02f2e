"""Time fakequant on a CUDA GPU, as multiples of a device copy, and then PyTorch eager and compiled.

Each call is replayed from a CUDA graph, so the times are the device's and not Python's.
"""

import argparse
import statistics
import sys
from functools import partial

import fakequant as fq
import plain_torch
import torch

SCALE = 0.04
DTYPES = torch.float32, torch.bfloat16


def cases():
    """Each row's passes over x, our call, and the same in plain PyTorch or None."""

    def scheme(text, **options):
        return partial(fq.fake_quantize, scheme=text, **options)

    scale = torch.tensor(SCALE, device="cuda")
    e4m3, e2m1 = plain_torch.e4m3, plain_torch.e2m1
    return {
        "cast to float8_e4m3fn": (
            1,
            partial(fq.cast, format="float8_e4m3fn"),
            plain_torch.widened(e4m3),
        ),
        "int8, given scale": (1, scheme("int8", scale=scale), plain_torch.given_scale(SCALE)),
        "float8, given scale": (1, scheme("float8_e4m3fn", scale=scale), None),
        "int8:axis=0": (1, scheme("int8:axis=0"), plain_torch.abs_max(1)),
        "Paddle's int8:axis=0": (
            1,
            scheme("int8:axis=0,arithmetic=paddle"),
            plain_torch.paddle_int8(1),
        ),
        "int4:block=128": (1, scheme("int4:block=128"), plain_torch.abs_max(1, 7, 128)),
        "mxfp8": (1, scheme("mxfp8"), plain_torch.mx(e4m3, 256)),
        "mxfp4": (1, scheme("mxfp4"), plain_torch.mx(e2m1, 4)),
        "stochastic int8": (1, scheme("int8:rounding=stochastic", scale=scale, seed=1), None),
        "float8:block=128x128": (1, scheme("float8_e4m3fn:block=128x128"), None),
        "int8": (2, scheme("int8"), plain_torch.abs_max((0, 1))),
        "int8:axis=1": (2, scheme("int8:axis=1"), plain_torch.abs_max(0)),
        "nvfp4": (2, scheme("nvfp4"), plain_torch.nvfp4),
    }


def milliseconds(call, calls=10, replays=7):
    """The median time of one call."""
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


def copy_time(x):
    out = torch.empty_like(x)
    # A kernel too, since a graph may give a plain copy to a slower copy engine.
    return min(milliseconds(partial(out.copy_, x)), milliseconds(partial(torch.neg, x, out=out)))


def print_row(*cells):
    texts = (f"{each:.2f}" if isinstance(each, float) else str(each) for each in cells)
    print("|", " | ".join(texts), "|", flush=True)


def print_ours(size, dtype):
    x = torch.randn(size, size, dtype=dtype, device="cuda")
    tensors = {"Gaussian": x, "after a ReLU": x.relu(), "odd rows": x[:, 1:].contiguous()}
    copies = [copy_time(each) for each in tensors.values()]
    print(f"\n{dtype}, {size}x{size}: a copy takes {copies[0] * 1000:.0f} us\n")
    print_row("Times a copy", "passes", *tensors)
    print_row(*["---"] * (2 + len(tensors)))
    for name, (passes, ours, _) in cases().items():
        times = [
            milliseconds(partial(ours, each, out=torch.empty_like(each)))
            for each in tensors.values()
        ]
        print_row(name, passes, *(time / copy for time, copy in zip(times, copies, strict=True)))


def print_peers(size, dtype):
    x = torch.randn(size, size, dtype=dtype, device="cuda")
    copy = copy_time(x)
    print(f"\n{dtype}, {size}x{size}, in plain PyTorch\n")
    print_row("Times a copy", "eager", "compiled")
    print_row(*["---"] * 3)
    for name, (_, _, theirs) in cases().items():
        if theirs is not None:
            torch.compiler.reset()
            peers = theirs, torch.compile(theirs, dynamic=False)
            print_row(name, *(milliseconds(partial(each, x)) / copy for each in peers))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=8192, help="rows and columns, by 128s")
    parser.add_argument("--peers", action="store_true", help="then compile and time the peers")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a CUDA GPU, and PyTorch sees none.")
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    for table in [print_ours, print_peers][: 1 + arguments.peers]:
        for dtype in DTYPES:
            table(arguments.size, dtype)


if __name__ == "__main__":
    main()
