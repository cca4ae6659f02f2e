"""The `identity` and `clipped` gradients in torch, against the reference's mask."""

import fakequant as fq
import numpy as np
import pytest
import reference
import torch
from support import (
    assert_same_bits,
    each_dtype,
    finite_only,
    probes,
    randomness,
    to_numpy,
    to_torch,
    varied,
)


def check(x, scheme, clipped, estimator=None, **options):
    options |= randomness(scheme)
    upstream = varied(x.shape, x.dtype, key=1)
    leaf = to_torch(x).requires_grad_()
    tensors = {k: to_torch(v) if isinstance(v, np.ndarray) else v for k, v in options.items()}
    y = fq.fake_quantize(leaf, scheme, estimator=estimator, **tensors)
    y.backward(to_torch(upstream))

    expected = reference.simulate(x, scheme, **options)
    assert not expected.inside.all(), "nothing is clipped, so the estimators cannot differ"
    assert_same_bits(to_numpy(y), expected.output, x)
    gradient = np.where(expected.inside, upstream, np.zeros_like(x)) if clipped else upstream
    assert_same_bits(to_numpy(leaf.grad), gradient, x)


@each_dtype
@pytest.mark.parametrize("rounding", reference.MODES)
@pytest.mark.parametrize("name", ["int4", "uint4_narrow", "float4_e2m1fn", "float8_e4m3fn"])
def test_the_mask_follows_the_rounded_code(name, rounding, dtype):
    x, scheme = finite_only(probes(name, dtype)), f"{name}:rounding={rounding}"
    if name == "uint4_narrow":
        check(x, f"{scheme},symmetric=false", clipped=True, scale=1.0, zero_point=3)
    else:
        check(x, scheme, clipped=True, scale=1.0)


@pytest.mark.parametrize("arithmetic", ["divide", "reciprocal", "paddle"])
@pytest.mark.parametrize(
    ("granularity", "shape"),
    [("axis=0", (6,)), ("axis=1", (40,)), ("block=16", (6, 3)), ("block=4x16", (2, 3))],
)
def test_a_given_range_clips_by_default(granularity, shape, arithmetic):
    x, scheme = varied((6, 40)), f"int4:{granularity},arithmetic={arithmetic}"
    x[1, 2] = np.inf
    check(x, scheme, clipped=True, range=np.abs(varied(shape)))


def test_identity_can_be_asked_for():
    check(varied((6, 40)), "int4", clipped=False, estimator="identity", scale=0.01)


@pytest.mark.parametrize("estimator", [None, "identity", "clipped"])
def test_a_computed_scale_clips_only_when_asked(estimator):
    x = varied((6, 64))
    x[0, 0] = 127
    check(x, "mxfp4", clipped=estimator == "clipped", estimator=estimator)


def test_cast_passes_the_gradient_of_saturated_values():
    x = torch.tensor([0.3, 100, -torch.inf], requires_grad=True)
    fq.cast(x, "int4").backward(torch.tensor([1.0, 2, 3]))
    assert x.grad.tolist() == [1, 2, 3]


def test_a_clipped_infinite_gradient_is_zero():
    x = torch.tensor([1.0, 100], requires_grad=True)
    fq.fake_quantize(x, "int4", scale=1).backward(torch.full((2,), torch.inf))
    assert x.grad.tolist() == [torch.inf, 0]
