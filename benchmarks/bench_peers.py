"""fakequant beside other libraries, from Python with allocation included: float32, one thread.

A figure is a multiple of the time that torch takes to clone the tensor. Each peer is at its best:
torch asks for huge pages, and is also tried under torch.compile. A peer's figure is marked with *
if its values differ from ours on this input.
"""

import os

# Read at import. Otherwise page faults would be most of a large torch call.
os.environ.update(THP_MEM_ALLOC_ENABLE="1", OMP_NUM_THREADS="1")

import argparse
import statistics
import sys
import time

import chart
import fakequant as fq
import ml_dtypes
import numpy as np
import paddle
import torch
from torch._inductor.cpu_vec_isa import pick_vec_isa
from torchao.prototype.mx_formats.mx_tensor import to_dtype, to_mx
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale
from torchao.quantization import (
    MappingType,
    choose_qparams_affine,
    dequantize_affine,
    quantize_affine,
)
from tqdm import tqdm
from unit_scaling.formats import FPFormat

SHAPES = [(256, 1024), (4096, 4096)]
SECONDS = 0.3
STEP = 0.04


def through_ml_dtypes(dtype):
    def bind(x):
        source = x.numpy()
        return lambda: source.astype(dtype).astype(np.float32)

    return bind


def through_paddle(operator, *arguments):
    def bind(x):
        source = paddle.to_tensor(x.numpy())
        return lambda: getattr(paddle._C_ops, operator)(source, *arguments)[0]

    return bind


def eager(function):
    return lambda x: lambda: function(x)


def compiled(function):
    def bind(x):
        torch.compiler.reset()
        # Without this option the compiler drops a cast to a narrow dtype and back.
        fused = torch.compile(function, dynamic=False, options={"emulate_precision_casts": True})
        return lambda: fused(x)

    return bind


def both(name, function):
    return {name: eager(function), f"{name}, compiled": compiled(function)}


def casts(dtype, torch_dtype):
    in_torch = both("torch", lambda x: x.to(torch_dtype).float())
    return {"ml_dtypes": through_ml_dtypes(dtype)} | in_torch


def int8(dims):
    def run(x):
        largest = x.abs().amax(dims, keepdim=True)
        return (x * (127 * (1 / largest))).round().clamp(-128, 127) * largest / 127

    return both("torch", run)


def mx(element):
    def run(x):
        scale, codes = to_mx(x, element, 32)
        return to_dtype(codes, scale, element, 32, x.dtype)

    return both("torchao", run)


def nvfp4(x):
    tensor_scale = per_tensor_amax_to_scale(x.abs().max())
    return NVFP4Tensor.to_nvfp4(x, per_tensor_scale=tensor_scale).dequantize(x.dtype)


def int4(block):
    def run(x):
        size = (1, block)
        mapping = MappingType.SYMMETRIC_NO_CLIPPING_ERR
        scale, zero = choose_qparams_affine(x, mapping, size, torch.int8, -7, 7)
        codes = quantize_affine(x, size, scale, zero, torch.int8, -7, 7)
        return dequantize_affine(codes, size, scale, zero, torch.int8, -7, 7)

    def plain(x):
        blocks = x.reshape(-1, block)
        scale = blocks.abs().amax(1, keepdim=True) / 7
        return ((blocks / scale).round().clamp(-8, 7) * scale + 0.0).reshape(x.shape)

    return both("torchao", run) | {"torch, compiled": compiled(plain)}


def cast(format, **options):
    return eager(lambda x: fq.cast(x, format, **options))


def scheme(text, **options):
    return eager(lambda x: fq.fake_quantize(x, text, **options))


ROWS = {
    "int8, given scale": (
        scheme("int8:arithmetic=reciprocal", scale=STEP),
        both("torch", lambda x: torch.fake_quantize_per_tensor_affine(x, STEP, 0, -128, 127))
        | {
            "plain torch, compiled": compiled(
                lambda x: (x * (1 / STEP)).round().clamp(-128, 127) * STEP
            )
        },
    ),
    "int8, per tensor": (
        scheme("int8:arithmetic=paddle"),
        {"Paddle": through_paddle("fake_quantize_dequantize_abs_max", 8, 0)} | int8((0, 1)),
    ),
    "int8, per channel": (
        scheme("int8:axis=0,arithmetic=paddle"),
        {"Paddle": through_paddle("fake_channel_wise_quantize_dequantize_abs_max", 8, 0, 0)}
        | int8(1),
    ),
    "cast, bfloat16": (cast("bfloat16"), casts(ml_dtypes.bfloat16, torch.bfloat16)),
    "cast, float8_e4m3fn": (
        cast("float8_e4m3fn"),
        casts(ml_dtypes.float8_e4m3fn, torch.float8_e4m3fn),
    ),
    "cast, float4_e2m1fn": (
        cast("float4_e2m1fn"),
        {"ml_dtypes": through_ml_dtypes(ml_dtypes.float4_e2m1fn)},
    ),
    "mxfp8": (scheme("mxfp8"), mx(torch.float8_e4m3fn)),
    "mxfp4": (scheme("mxfp4"), mx(torch.float4_e2m1fn_x2)),
    "int4, blocks of 32": (scheme("int4:block=32"), int4(32)),
    "int4, blocks of 128": (scheme("int4:block=128"), int4(128)),
    "nvfp4": (scheme("nvfp4"), both("torchao", nvfp4)),
    "stochastic e4m3": (
        cast(fq.FloatFormat(4, 3, 8, "none"), rounding="stochastic", seed=1),
        both("unit_scaling", FPFormat(4, 3, rounding="stochastic").quantise),
    ),
}


def seconds(run):
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def in_copies(run, copy):
    """The two take turns, so both see the same machine. A turn's first call warms the cache."""
    times = {run: [], copy: []}
    run()
    deadline = time.perf_counter() + SECONDS
    while time.perf_counter() < deadline or len(times[run]) < 3:
        for function, taken in times.items():
            taken += [seconds(function) for _ in range(3)][1:]
    return statistics.median(times[run]) / statistics.median(times[copy])


def measure(ours, peers, shape):
    """Each library's time in copies, and the peers whose values differ from ours."""
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    expected = ours(x)().numpy()
    figures, differing = {"fakequant": in_copies(ours(x), x.clone)}, set()
    for name, bind in peers.items():
        run = bind(x)
        if not np.array_equal(np.asarray(run()), expected):
            differing.add(name)
        figures[name] = in_copies(run, x.clone)
    return figures, differing


def verdict(figures):
    ours, *peers = figures.values()
    return "met" if ours <= max(1.1, min(peers) / 2) else "missed"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chart", help="where to draw the larger shape's figures")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    fq.set_num_threads(1)
    if not pick_vec_isa():
        sys.exit("torch.compile would make scalar code here, which is no fair baseline")

    def line(row, name, cells):
        tqdm.write(f"{row:22}{name:24}" + "".join(f"{cell:>12}" for cell in cells))

    print(f"fakequant: {fq.backend_info()['isa']}; torch.compile: {pick_vec_isa()}")
    print("target: twice as fast as the fastest peer, or at most 1.1 copies")
    shapes = ["x".join(map(str, shape)) for shape in SHAPES]
    line("", "", shapes)
    largest = {}
    for row, (ours, peers) in tqdm(ROWS.items(), leave=False, disable=None):
        columns = [measure(ours, peers, shape) for shape in SHAPES]
        for name in ["fakequant", *peers]:
            cells = [f"{each[name]:.2f}{'*' * (name in marked)}" for each, marked in columns]
            line(row if name == "fakequant" else "", name, cells)
        line("", "target", [verdict(figures) for figures, _ in columns])
        largest[row] = columns[-1][0]
    if arguments.chart:
        chart.draw(largest, f"{shapes[-1]} float32, one thread, from Python", arguments.chart)


if __name__ == "__main__":
    main()
