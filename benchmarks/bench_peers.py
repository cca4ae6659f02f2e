"""fakequant beside other libraries, as multiples of a copy: float32, one thread, from Python.

Each peer is at its best: it writes into a given output where it can, and is also tried under
torch.compile. A peer's figure is marked with * if its bits differ from ours on this input.
"""

import statistics
import sys
import time

import fakequant as fq
import ml_dtypes
import numpy as np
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
SECONDS = 0.4
STEP = 0.04


def through_ml_dtypes(dtype):
    def bind(x, out):
        source, target, narrow = x.numpy(), out.numpy(), np.empty(x.shape, dtype)

        def run():
            np.copyto(narrow, source, casting="unsafe")
            np.copyto(target, narrow, casting="unsafe")
            return out

        return run

    return bind


def through_torch(dtype):
    def bind(x, out):
        narrow = torch.empty(x.shape, dtype=dtype)
        return lambda: out.copy_(narrow.copy_(x))

    return bind


def eager(function):
    return lambda x, out: lambda: function(x)


def compiled(function):
    def bind(x, out):
        torch.compiler.reset()
        # Without this option the compiler drops a cast to a narrow dtype and back.
        options = {"emulate_precision_casts": True}
        fused = torch.compile(lambda x, out: out.copy_(function(x)), dynamic=False, options=options)
        return lambda: fused(x, out)

    return bind


def both(name, function):
    return {name: eager(function), f"{name}, compiled": compiled(function)}


def casts(dtype, torch_dtype):
    return {
        "ml_dtypes": through_ml_dtypes(dtype),
        "torch": through_torch(torch_dtype),
        "torch, compiled": compiled(lambda x: x.to(torch_dtype).float()),
    }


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
    return lambda x, out: lambda: fq.cast(x, format, out=out, **options)


def scheme(text, **options):
    return lambda x, out: lambda: fq.fake_quantize(x, text, out=out, **options)


ROWS = {
    "int8, given scale": (
        scheme("int8:arithmetic=reciprocal", scale=STEP),
        both("torch", lambda x: torch.fake_quantize_per_tensor_affine(x, STEP, 0, -128, 127))
        | {"plain, compiled": compiled(lambda x: (x * (1 / STEP)).round().clamp(-128, 127) * STEP)},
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
            taken += [seconds(function) for _ in range(4)][1:]
    return statistics.median(times[run]) / statistics.median(times[copy])


def measure(ours, peers, shape):
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    out = torch.empty_like(x)
    source, target = x.numpy(), out.numpy()

    def copy():
        np.copyto(target, source)

    expected = ours(x, out)().clone()
    figures = {"fakequant": f"{in_copies(ours(x, out), copy):.2f}"}
    for name, bind in peers.items():
        run = bind(x, out)
        mark = "" if torch.equal(run(), expected) else "*"
        figures[name] = f"{in_copies(run, copy):.2f}{mark}"
    return figures


def main():
    torch.set_num_threads(1)
    fq.set_num_threads(1)
    if not pick_vec_isa():
        sys.exit("torch.compile would make scalar code here, which is no fair baseline")
    print(f"fakequant: {fq.backend_info()['isa']}; torch.compile: {pick_vec_isa()}")
    print(f"{'':22}{'':24}" + "".join(f"{'x'.join(map(str, shape)):>12}" for shape in SHAPES))
    for row, (ours, peers) in tqdm(ROWS.items(), leave=False, disable=None):
        columns = [measure(ours, peers, shape) for shape in SHAPES]
        for name in columns[0]:
            label = row if name == "fakequant" else ""
            tqdm.write(f"{label:22}{name:24}" + "".join(f"{each[name]:>12}" for each in columns))


if __name__ == "__main__":
    main()
