"""Schemes against torch's fake quantization and observers, and against torchao."""

import fakequant as fq
import numpy as np
import pytest
import reference
import torch
from support import (
    BFLOAT16,
    assert_same_bits,
    finite_only,
    generator,
    probes,
    to_torch,
    varied,
    with_neighbours,
)
from torch.ao.quantization.observer import PerChannelMinMaxObserver
from torchao.prototype.mx_formats.config import ScaleCalculationMode
from torchao.prototype.mx_formats.mx_tensor import get_fp_scale, to_dtype, to_mx
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale

MX_ELEMENTS = {
    "mxfp8": torch.float8_e4m3fn,
    "mxfp8_e5m2": torch.float8_e5m2,
    "mxfp6_e2m3": "fp6_e2m3",
    "mxfp6_e3m2": "fp6_e3m2",
    "mxfp4": torch.float4_e2m1fn_x2,
}


def limits(name):
    format = reference.parse_format(name)
    return int(format.min), int(format.max)


def check_value_and_mask(x, ours, theirs):
    x = to_torch(x).requires_grad_()
    actual, expected = ours(x), theirs(x)
    assert_same_bits(actual.detach(), expected.detach(), x.detach())
    masks = [torch.autograd.grad(y, x, torch.ones_like(x))[0] for y in (actual, expected)]
    assert_same_bits(*masks, x.detach(), "in the gradient")


@pytest.mark.parametrize("scale", [1.0, 0.1, 0.0173, 3.0])
@pytest.mark.parametrize("name", ["int2", "int4", "uint4", "int8", "int8_narrow", "uint8", "int16"])
def test_per_tensor_affine(name, scale):
    low, high = limits(name)
    with np.errstate(all="ignore"):
        x = finite_only(with_neighbours(probes(name, np.float32) * scale, np.float32))
    scheme = f"{name}:symmetric=false,arithmetic=reciprocal"
    for z in (low, 1, high):
        check_value_and_mask(
            x,
            lambda x, z=z: fq.fake_quantize(x, scheme, scale=scale, zero_point=z),
            lambda x, z=z: torch.fake_quantize_per_tensor_affine(x, scale, z, low, high),
        )


@pytest.mark.parametrize("axis", [0, 1, 2])
@pytest.mark.parametrize("name", ["int4", "uint8"])
def test_per_channel_affine(name, axis):
    (low, high), rng = limits(name), generator(name, axis)
    scale = rng.uniform(0.01, 3, 24).astype(np.float32)
    halves = rng.integers(-2 * high - 4, 2 * high + 4, (24, 24, 24)) / 2
    x = np.moveaxis(halves * scale, -1, axis).astype(np.float32, order="C")
    scale, z = to_torch(scale), to_torch(rng.integers(low, high + 1, 24, np.int32))
    scheme = fq.Scheme(name, axis=axis, symmetric=False, arithmetic="reciprocal")
    check_value_and_mask(
        x,
        lambda x: fq.fake_quantize(x, scheme, scale=scale, zero_point=z),
        lambda x: torch.fake_quantize_per_channel_affine(x, scale, z, axis, low, high),
    )


@pytest.mark.parametrize("name", ["uint4", "int8", "uint8"])
def test_nudge_equals_the_min_max_observer(name):
    low, high = limits(name)
    x = varied((4000, 6)) * 4
    x[:1000] = generator(name).integers(-20, 21, (1000, 6))
    x = to_torch(x)
    dtype = torch.qint8 if low < 0 else torch.quint8
    observer = PerChannelMinMaxObserver(dtype=dtype, quant_min=low, quant_max=high)
    observer(x)
    scale, zero_point = observer.calculate_qparams()
    q = fq.quantize(x, f"{name}:axis=0,symmetric=false,scale_rule=nudge")
    assert_same_bits(q.scale, scale)
    assert_same_bits(q.zero_point, zero_point.to(torch.int32))


def mx_blocks(scheme, dtype):
    """Random blocks of every size; then every probe under a fixed scale, and as a block's peak."""
    format = reference.parse_scheme(scheme).format
    largest = float(format.max)
    sizes = varied((1000, 32), np.float64) * np.exp2(np.arange(1000) % 200 - 90)[:, None]
    values = finite_only(probes(format, dtype)).astype(np.float64)
    values = values[np.abs(values) <= 2 * largest]
    fixed = np.resize(values[np.abs(values) <= largest], (64, 32))
    fixed[:, 0] = largest
    peaks = values[np.abs(values) > 2.0**-60, None] * np.linspace(1, 0, 32)
    return np.concatenate([sizes, fixed, peaks, np.zeros((1, 32))]).astype(dtype)


@pytest.mark.parametrize("dtype", [np.float32, BFLOAT16])
@pytest.mark.parametrize("rule", ["floor", "ceil", "rceil", "even"])
@pytest.mark.parametrize("name", MX_ELEMENTS)
def test_torchao_mx(name, rule, dtype):
    x, scheme = mx_blocks(name, dtype), f"{name}:scale_rule={rule}"
    if rule == "rceil":
        # torchao's CPU code takes a float32 log2, which cannot see a quotient just above 2^n.
        largest = np.float32(reference.parse_scheme(name).format.max)
        fraction, _ = np.frexp(np.abs(x).max(axis=1).astype(np.float32) / largest)
        x = x[(fraction <= 0.5) | (fraction > 0.5 + 2.0**-18)]
    x = to_torch(x)
    scale, codes = to_mx(x, MX_ELEMENTS[name], 32, ScaleCalculationMode(rule))
    expected = to_dtype(codes, scale, MX_ELEMENTS[name], 32, x.dtype)
    assert_same_bits(fq.quantize(x, scheme).scale, get_fp_scale(scale))
    assert_same_bits(fq.fake_quantize(x, scheme).float(), expected.float(), x)


@pytest.mark.parametrize("dtype", [np.float32, BFLOAT16])
@pytest.mark.parametrize("size", [1e-12, 0.02, 1.0, 3e9])
def test_torchao_nvfp4(size, dtype):
    x = varied((256, 256), np.float64) * size
    x[::3] = np.round(x[::3] / size * 4) * size / 4
    x = to_torch(x.astype(dtype))
    tensor_scale = per_tensor_amax_to_scale(x.abs().max())
    expected = NVFP4Tensor.to_nvfp4(x, per_tensor_scale=tensor_scale)
    q = fq.quantize(x, "nvfp4")
    assert_same_bits(q.tensor_scale, tensor_scale)
    assert_same_bits(q.scale, expected.get_hp_scales())
    assert_same_bits(fq.fake_quantize(x, "nvfp4").float(), expected.dequantize().float(), x)


def test_torchao_nvfp4_with_one_level():
    x = to_torch(varied((64, 256)))
    actual = fq.fake_quantize(x, "nvfp4", tensor_scale=1.0)
    assert_same_bits(actual, NVFP4Tensor.to_nvfp4(x).dequantize(), x)
