"""A rounding mode or flush-to-zero that another library has set changes no result, and stays."""

import contextlib
import ctypes
import dataclasses
import platform
from concurrent.futures import ThreadPoolExecutor

import fakequant as fq
import numpy as np
import paddle
import pytest
import torch
from fakequant.paddle import ops
from fingerprint import FORMATS, SCHEMES
from layers.frameworks import PADDLE, TORCH
from paddle_plugin.helpers import every_operator
from support import DTYPES, probes, randomness, run_python, varied

# The values of <fenv.h>.
ROUNDINGS = {
    "x86_64": {"down": 0x400, "up": 0x800, "toward_zero": 0xC00},
    "aarch64": {"up": 0x400000, "down": 0x800000, "toward_zero": 0xC00000},
}[platform.machine()]
fesetround = ctypes.CDLL("libm.so.6").fesetround

# Inputs are made here, since making them is arithmetic too.
NORMAL = varied((3, 5, 37))
TINY = np.ldexp(NORMAL, -130)
INPUTS = [*(NORMAL.astype(dtype) for dtype in DTYPES), TINY, np.ldexp(NORMAL, -1030, dtype=float)]
PROBES = {name: probes(name, np.float32, limit=256) for name in FORMATS}
# float32 rounds the first down and the second up, and holds the third as a subnormal.
SCALES = [0.7, 0.1, 1e-39]
SCALE_ARRAYS = [np.array(SCALES), np.array(SCALES, np.float32)]
LEAST = np.float32(1e-45)


def environment():
    """What arithmetic shows of the calling thread's settings."""
    one, nudge, least = 1.0, 2.0**-60, 5e-324
    return one + nudge > one, one - nudge < one, -one - nudge < -one, least + least == 0


@contextlib.contextmanager
def setting(name):
    assert torch.set_flush_denormal(name == "flush")
    assert fesetround(ROUNDINGS.get(name, 0)) == 0
    try:
        yield
    finally:
        fesetround(0)
        torch.set_flush_denormal(False)


def functions():
    for name, x in PROBES.items():
        yield fq.cast(x, name)
        yield fq.cast(x, name, rounding="stochastic", seed=1)
    for x in INPUTS:
        for scheme in SCHEMES:
            yield fq.fake_quantize(x, scheme, **randomness(scheme))
            q = fq.quantize(x, scheme, **randomness(scheme))
            yield from (q.codes, q.scale, q.range, q.zero_point, q.tensor_scale, fq.dequantize(q))


def limits():
    for name in FORMATS:
        yield from dataclasses.astuple(fq.finfo(name))
        yield str(fq.Scheme(name, block=32))
    for low, high in (-0.1, 0.7), (-5e-324, 1e-310), (-LEAST, LEAST), (-3, 2**60 + 1):
        yield from fq.solve_uniform(low, high, "uint8")


def given_scales(tensor):
    for x in map(tensor, (NORMAL, TINY)):
        for scale in *SCALES, 2**24 + 1:
            yield fq.fake_quantize(x, "int8", scale=scale)
            yield fq.fake_quantize(x, "int8", range=scale)
        yield fq.fake_quantize(x, "nvfp4", tensor_scale=SCALES[0])
        for scales in SCALES, *SCALE_ARRAYS, *map(tensor, SCALE_ARRAYS):
            yield fq.quantize(x, "uint8:axis=0,symmetric=false", scale=scales, zero_point=9).scale


def gradients(f, tensor):
    for values in NORMAL, TINY:
        x, scale = tensor(values), tensor(SCALE_ARRAYS[1])
        x.requires_grad = scale.requires_grad = True
        y = fq.fake_quantize(fq.quantize_gradient(x, "float8_e5m2"), "int4:axis=0", scale=scale)
        y.backward(tensor(values))
        yield from (f.array(x.grad), f.array(scale.grad))


def layers(f, tensor):
    for observer in "moving_average", "running_max", "window", "learned":
        for scheme in "int8:axis=1", "uint4:symmetric=false", "mxfp4":
            for values in NORMAL, TINY:
                layer = f.q.FakeQuantize(scheme, observer, window_size=2)
                for row in values:
                    yield f.array(layer(tensor(row)))
                yield from map(f.array, layer.state_dict().values())


def calibrations():
    for method in "abs_max", "percentile", "mse", "kl":
        for x in INPUTS[2:]:
            calibrator = fq.Calibrator("int4", method)
            calibrator.update(x)
            result = calibrator.result()
            yield from (result.low, result.high, result.scale)


def paddle_operators():
    for x in map(paddle.to_tensor, (INPUTS[2][0], INPUTS[3][0], TINY[0])):
        for outputs in every_operator(x).values():
            yield from outputs
    # Options reach the plugin as text, and only float64 shows the last bit of one.
    x, one = paddle.to_tensor(INPUTS[3]), paddle.ones([1], "float64")
    for number in SCALES[:2]:
        yield from ops.moving_average_abs_max_scale(x, one, one, number)
        yield ops.fake_dequantize_max_abs(x, one, number)


CASES = {
    "functions": functions,
    "limits": limits,
    "numpy scales": lambda: given_scales(np.array),
    "torch scales": lambda: given_scales(torch.tensor),
    "paddle scales": lambda: given_scales(paddle.to_tensor),
    "torch gradients": lambda: gradients(TORCH, torch.tensor),
    "paddle gradients": lambda: gradients(PADDLE, paddle.to_tensor),
    "torch layers": lambda: layers(TORCH, torch.tensor),
    "paddle layers": lambda: layers(PADDLE, paddle.to_tensor),
    "calibrations": calibrations,
    "paddle operators": paddle_operators,
}


def results(case, name):
    def run():
        with setting(name):
            before = environment()
            assert any(before) == (name != "default")
            values = list(CASES[case]())
            with pytest.raises(ValueError, match="scale"):
                fq.fake_quantize(NORMAL, "int8", scale=-0.1)
            assert environment() == before
        return [None if each is None else np.asarray(each).tobytes() for each in values]

    # A new thread has none of the plugin's parsed options.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(run).result()


@pytest.mark.parametrize("name", ["flush", *ROUNDINGS])
@pytest.mark.parametrize("case", CASES)
def test_results_are_the_same(case, name):
    pairs = zip(results(case, name), results(case, "default"), strict=True)
    assert [index for index, (actual, expected) in enumerate(pairs) if actual != expected] == []


def test_importing_has_left_the_default():
    """A library that was linked with fast-math would have set flush-to-zero as it loaded."""
    assert not any(environment())


def test_an_import_and_new_worker_threads_under_another_rounding_mode():
    source = f"""
import ctypes, reference, support
libm = ctypes.CDLL("libm.so.6")
x = support.varied((1024, 1024))
expected = reference.fake_quantize(x, "int8:axis=0")
libm.fesetround({ROUNDINGS["up"]})
import fakequant as fq
fq.set_num_threads(4)
for _ in range(10):
    support.assert_same_bits(fq.fake_quantize(x, "int8:axis=0"), expected)
print(libm.fegetround())
"""
    assert int(run_python(source)) == ROUNDINGS["up"]
