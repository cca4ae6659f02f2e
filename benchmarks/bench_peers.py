"""fakequant beside other libraries, from Python with allocation included, on one thread.

A figure is a multiple of the time that torch takes to clone the tensor. Each peer is at its best:
torch asks for huge pages, and is also tried under torch.compile. The peers named "plain torch" must
give our bits. Another's figure is marked with * if its values differ from ours on this input.
"""

import os

# Read at import. Otherwise page faults would be most of a large torch call.
os.environ.update(THP_MEM_ALLOC_ENABLE="1", OMP_NUM_THREADS="1")

import argparse
import itertools
import re
import statistics
import sys
import time
from functools import partial

import chart
import fakequant as fq
import ml_dtypes
import numpy as np
import paddle
import plain_torch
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
DTYPES = [torch.float32, torch.bfloat16]
DATA = {"Gaussian": lambda x: x, "ReLU": torch.relu}
PLAIN = "plain torch, compiled"
SECONDS = 0.3
STEP = 0.04
STOCHASTIC = FPFormat(4, 3, rounding="stochastic")


def through_ml_dtypes(dtype):
    def bind(x):
        bits = x.view(torch.int16).numpy()
        source = bits.view(np.float32 if x.dtype == torch.float32 else ml_dtypes.bfloat16)
        return lambda: source.astype(dtype).astype(source.dtype)

    return bind


def through_paddle(operator, *arguments):
    def bind(x):
        if x.dtype != torch.float32:
            return None  # Paddle has no other kernel for the CPU.
        source = paddle.to_tensor(x.numpy())
        return lambda: getattr(paddle._C_ops, operator)(source, *arguments)[0]

    return bind


def eager(function):
    return lambda x: partial(function, x)


def compiled(function):
    def bind(x):
        torch.compiler.reset()
        # Without this option the compiler drops a cast to a narrow dtype and back.
        fused = torch.compile(function, dynamic=False, options={"emulate_precision_casts": True})
        return partial(fused, x)

    return bind


def both(name, function):
    return {name: eager(function), f"{name}, compiled": compiled(function)}


def plain(function):
    return {PLAIN: compiled(function)}


def casts(dtype, torch_dtype):
    in_torch = both("torch", lambda x: x.to(torch_dtype).to(x.dtype, copy=True))
    return {"ml_dtypes": through_ml_dtypes(dtype)} | in_torch


def mx(element):
    def run(x):
        scale, codes = to_mx(x, element, 32)
        return to_dtype(codes, scale, element, 32, x.dtype)

    return both("torchao", run)


def nvfp4(x):
    tensor_scale = per_tensor_amax_to_scale(x.abs().max())
    return NVFP4Tensor.to_nvfp4(x, per_tensor_scale=tensor_scale).dequantize(x.dtype)


def affine(top, block=None):
    def run(x):
        size = (1, block or x.shape[1])
        mapping = MappingType.SYMMETRIC_NO_CLIPPING_ERR
        scale, zero = choose_qparams_affine(x, mapping, size, torch.int8, -top, top)
        codes = quantize_affine(x, size, scale, zero, torch.int8, -top, top)
        return dequantize_affine(
            codes, size, scale, zero, torch.int8, -top, top, output_dtype=x.dtype
        )

    return both("torchao", run) | plain(plain_torch.abs_max(1, top, block))


def cast(format, **options):
    return eager(partial(fq.cast, format=format, **options))


def scheme(text, **options):
    return eager(partial(fq.fake_quantize, scheme=text, **options))


ROWS = {
    "int8, given scale": (
        scheme("int8:arithmetic=reciprocal", scale=STEP),
        both("torch", lambda x: torch.fake_quantize_per_tensor_affine(x, STEP, 0, -128, 127))
        | plain(plain_torch.given_scale(STEP)),
    ),
    "int8, per tensor": (
        scheme("int8"),
        {"torch": eager(plain_torch.abs_max((0, 1)))} | plain(plain_torch.abs_max((0, 1))),
    ),
    "int8, per channel": (scheme("int8:axis=0"), affine(127)),
    "Paddle's int8, per tensor": (
        scheme("int8:arithmetic=paddle"),
        {"Paddle": through_paddle("fake_quantize_dequantize_abs_max", 8, 0)}
        | {"torch": eager(plain_torch.paddle_int8((0, 1)))}
        | plain(plain_torch.paddle_int8((0, 1))),
    ),
    "Paddle's int8, per channel": (
        scheme("int8:axis=0,arithmetic=paddle"),
        {"Paddle": through_paddle("fake_channel_wise_quantize_dequantize_abs_max", 8, 0, 0)}
        | {"torch": eager(plain_torch.paddle_int8(1))}
        | plain(plain_torch.paddle_int8(1)),
    ),
    "cast, bfloat16": (cast("bfloat16"), casts(ml_dtypes.bfloat16, torch.bfloat16)),
    "cast, float8_e4m3fn": (
        cast("float8_e4m3fn"),
        casts(ml_dtypes.float8_e4m3fn, torch.float8_e4m3fn)
        | plain(plain_torch.widened(plain_torch.e4m3)),
    ),
    "cast, float4_e2m1fn": (
        cast("float4_e2m1fn"),
        {"ml_dtypes": through_ml_dtypes(ml_dtypes.float4_e2m1fn)}
        | plain(plain_torch.widened(plain_torch.e2m1)),
    ),
    "mxfp8": (
        scheme("mxfp8"),
        mx(torch.float8_e4m3fn) | plain(plain_torch.mx(plain_torch.e4m3, 256)),
    ),
    "mxfp4": (
        scheme("mxfp4"),
        mx(torch.float4_e2m1fn_x2) | plain(plain_torch.mx(plain_torch.e2m1, 4)),
    ),
    "int4, blocks of 32": (scheme("int4:block=32"), affine(7, 32)),
    "int4, blocks of 128": (scheme("int4:block=128"), affine(7, 128)),
    "nvfp4": (scheme("nvfp4"), both("torchao", nvfp4) | plain(plain_torch.nvfp4)),
    "stochastic e4m3": (
        cast(fq.FloatFormat(4, 3, 8, "none"), rounding="stochastic", seed=1),
        both("unit_scaling", lambda x: STOCHASTIC.quantise(x.float()).to(x.dtype)),
    ),
}


def seconds(run):
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def in_copies(run, copy):
    """The two take turns, so both see the same machine. A turn's first call warms the cache."""
    times = {run: [], copy: []}
    deadline = time.perf_counter() + SECONDS
    while time.perf_counter() < deadline:
        for function, taken in times.items():
            taken += [seconds(function) for _ in range(3)][1:]
    return statistics.median(times[run]) / statistics.median(times[copy])


def as_floats(result):
    if isinstance(result, torch.Tensor):
        result = result.float()
    return np.asarray(result).astype(np.float32)


def measure(ours, peers, shape, dtype):
    """For each kind of data, each library's time in copies. Then those that give other values."""
    gaussian = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(dtype)
    figures, differing = {kind: {} for kind in DATA}, set()
    for (name, bind), kind in itertools.product(({"fakequant": ours} | peers).items(), DATA):
        x = DATA[kind](gaussian)
        if (run := bind(x)) is None:
            continue
        actual, expected = as_floats(run()), as_floats(ours(x)())
        if name == PLAIN and actual.tobytes() != expected.tobytes():
            sys.exit(f"plain torch does not give our bits on {kind} {dtype} of shape {shape}")
        if not np.array_equal(actual, expected):
            differing.add(name)
        figures[kind][name] = in_copies(run, x.clone)
    return figures, differing


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chart", help="where to draw the larger shape's figures")
    parser.add_argument("--rows", default="", help="a regular expression for the rows to run")
    parser.add_argument("--peers", default="", help="the same for the peers")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    fq.set_num_threads(1)
    if not pick_vec_isa():
        sys.exit("torch.compile would make scalar code here, which is no fair baseline")

    def line(row, name, cells):
        tqdm.write(f"{row:27}{name:23}" + "".join(f"{cell:>20}" for cell in cells))

    print(f"fakequant: {fq.backend_info()['isa']}; torch.compile: {pick_vec_isa()}")
    print("Each cell has", " / ".join(DATA))
    tensors = list(itertools.product(SHAPES, DTYPES))
    line("", "", [f"{a}x{b} {str(dtype).removeprefix('torch.')}" for (a, b), dtype in tensors])
    charts = {dtype: {} for dtype in DTYPES}
    rows = [row for row in ROWS if re.search(arguments.rows, row)]
    for row in tqdm(rows, leave=False, disable=None):
        ours, peers = ROWS[row]
        peers = {name: bind for name, bind in peers.items() if re.search(arguments.peers, name)}
        columns = [measure(ours, peers, *tensor) for tensor in tensors]
        for name in ["fakequant", *peers]:
            cells = [
                " / ".join(f"{each[name]:.2f}" for each in figures.values() if name in each)
                + "*" * (name in differing)
                for figures, differing in columns
            ]
            line(row if name == "fakequant" else "", name, cells)
        for (_, dtype), (figures, _) in zip(tensors, columns, strict=True):
            charts[dtype][row] = figures["Gaussian"]
    if arguments.chart:
        size = "x".join(map(str, SHAPES[-1]))
        titled = {f"{size} {str(dtype).removeprefix('torch.')}": charts[dtype] for dtype in DTYPES}
        chart.draw(titled, arguments.chart)


if __name__ == "__main__":
    main()
