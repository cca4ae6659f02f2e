"""Small cases that quantization libraries are known to get wrong, on NumPy and on torch."""

import fakequant as fq
import numpy as np
import pytest
import torch
from support import BFLOAT16, assert_same_bits, to_numpy, to_torch

inf, nan = np.inf, np.nan


@pytest.fixture(params=["numpy", "torch"])
def make(request):
    def build(values, dtype=np.float32):
        x = np.array(values, dtype)
        return to_torch(x) if request.param == "torch" else x

    return build


def expect(actual, values):
    actual = to_numpy(actual) if isinstance(actual, torch.Tensor) else actual
    assert_same_bits(actual, np.array(values, actual.dtype))


def block(values, size=32):
    return [*values, *[0] * (size - len(values))]


def test_non_finite_values(make):
    x, expected = make([inf, -inf, 1e30, nan]), [63.5, -64, 63.5, nan]
    expect(fq.fake_quantize(x, "int8", scale=0.5), expected)
    expect(fq.fake_quantize(x, "int8:axis=0", scale=make([0.5] * 4)), expected)
    expect(fq.fake_quantize(x[None], "int8:axis=0", scale=make([0.5])), [expected])


def test_overflow_before_the_clamp(make):
    x = make([-3.4e38])
    expect(fq.fake_quantize(x, "int8:symmetric=false", scale=1e-7, zero_point=-128), [0])


def test_the_zero_point_is_added_after_rounding(make):
    x = make([0.5, 1.5, 2.5, -0.5])
    expect(fq.fake_quantize(x, "uint8:symmetric=false", scale=1, zero_point=1), [0, 2, 2, 0])


@pytest.mark.parametrize(("arithmetic", "code"), [("divide", 15), ("reciprocal", 16)])
def test_order_of_operations(make, arithmetic, code):
    expect(fq.quantize(make([1.55]), f"int8:arithmetic={arithmetic}", scale=0.1).codes, [code])


def test_bfloat16_is_divided_in_float32(make):
    expect(fq.quantize(make([202], BFLOAT16), "int8", scale=3).codes, [67])


def test_float16_gets_a_float32_scale(make):
    expect(fq.quantize(make([2**-10, 2**-12], np.float16), "int8").codes, [127, 32])


def test_float64_is_rounded_once(make):
    expect(fq.cast(make([1.0625 + 2**-40], np.float64), "float8_e4m3fn"), [1.125])


def test_subnormal_ties(make):
    expect(fq.cast(make([1 + 2**-11, 1.5 * 2**-24]), "float16"), [1, 2**-23])


def test_overflow(make):
    expect(fq.cast(make([470, 500]), "float8_e4m3fn"), [448, 448])
    expect(fq.cast(make([470, 500]), "float8_e4m3fn", saturate=False), [nan, nan])


def test_ties(make):
    x = make([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5])
    expect(fq.cast(x, "float4_e2m1fn"), [0, 1, 1, 2, 2, 4, 4])


@pytest.mark.parametrize(
    ("scheme", "expected"),
    [
        ("int8:arithmetic=paddle", [0, 2, -128]),
        ("int8_narrow:arithmetic=paddle,rounding=nearest_away", [1, 3, -127]),
    ],
    ids=["round_type=0", "round_type=1"],
)
def test_paddles_two_modes(make, scheme, expected):
    expect(fq.fake_quantize(make([0.5, 2.5, -200]), scheme, range=127), expected)


def test_a_group_of_zeros(make):
    expect(fq.fake_quantize(make([[0, 0], [1, 2]]), "float8_e4m3fn:axis=0"), [[0, 0], [1, 2]])
    expect(fq.fake_quantize(make([0] * 32), "nvfp4"), [0] * 32)


def test_the_exponent_comes_from_the_bits(make):
    expect(fq.fake_quantize(make(block([1023.99994, 1])), "mxfp8"), block([896, 1]))


@pytest.mark.parametrize(
    ("rule", "second"), [("floor", 0.5), ("even", 0.5), ("ceil", 0), ("rceil", 0)]
)
def test_mx_rules(make, rule, second):
    x = make(block([6.5, 0.5]))
    expect(fq.fake_quantize(x, f"mxfp4:scale_rule={rule}"), block([6, second]))


def test_the_smallest_mx_scale(make):
    expect(fq.fake_quantize(make(block([2**-127])), "mxfp4"), block([2**-127]))


def test_nvfp4(make):
    x = make([block([2688, 1000, 100], 16), block([6, 2.5, 0.75, 0.25], 16)])
    expect(fq.fake_quantize(x, "nvfp4"), [block([2688, 896, 0], 16), block([6, 2, 1, 0], 16)])


@pytest.mark.parametrize(
    ("low", "high", "name", "expected"),
    [
        pytest.param(-13, 3, "uint4", (13 / 12, 12), id="range covered"),
        pytest.param(-11, 22, "uint8", (33 / 255, 85), id="step minimal"),
        pytest.param(-8, 7.9375, "int8", (0.0625, 0), id="signed storage"),
    ],
)
def test_solve_uniform(low, high, name, expected):
    assert fq.solve_uniform(low, high, name) == expected


def test_a_view_of_columns(make):
    x = make(np.arange(8).reshape(2, 4))[:, 2:]
    expect(fq.fake_quantize(x, "int8", scale=2), [[2, 4], [6, 8]])


def test_channels_last():
    x = torch.tensor([2.0, 3, 6, 7]).reshape(1, 2, 1, 2).to(memory_format=torch.channels_last)
    assert not x.is_contiguous()
    expect(fq.fake_quantize(x, "int8", scale=2), [[[[2, 4]], [[6, 8]]]])
    expect(fq.fake_quantize(x, "int8:axis=1", scale=torch.tensor([2.0, 7])), [[[[2, 4]], [[7, 7]]]])


@pytest.mark.parametrize("shape", [(2, 1025), (1025, 2, 3)])
def test_each_channel_has_its_own_abs_max(make, shape):
    x = -np.arange(1, np.prod(shape) + 1).reshape(shape)
    expected = np.abs(x).swapaxes(0, 1).reshape(shape[1], -1).max(axis=1).astype(np.float32)
    expect(fq.quantize(make(x), "int8:axis=1").scale, expected / 127)
    expect(fq.quantize(make(x), "int8:axis=1,arithmetic=paddle").range, expected)


def test_stochastic_rounding_is_unbiased_and_repeats(make):
    x, scheme = make(np.full(1_000_000, 0.25)), "int8:rounding=stochastic"
    first, again, other = (
        np.asarray(fq.fake_quantize(x, scheme, scale=1, seed=seed)) for seed in (1, 1, 2)
    )
    assert first.mean(dtype=np.float64) == pytest.approx(0.25, abs=0.002)
    assert_same_bits(again, first)
    assert not np.array_equal(other, first)


def test_gradient_mask():
    x = torch.tensor([7, 7.4, 7.5, -8.5, -8.6], requires_grad=True)
    # The gradient of a sum arrives with stride 0.
    fq.fake_quantize(x, "int4", scale=1).sum().backward()
    expect(x.grad, [1, 1, 0, 1, 0])


@pytest.mark.parametrize(
    "function",
    [fq.cast, fq.fake_quantize, lambda x, name: fq.fake_quantize(x, name, scale=1)],
    ids=["cast", "computed scale", "given scale"],
)
def test_the_gradient_does_not_pass_through_float8(function):
    x = torch.tensor([1, 0.5, 0.25], requires_grad=True)
    function(x, "float8_e4m3fn").backward(torch.full((3,), 0.1))
    expect(x.grad, [0.1] * 3)
