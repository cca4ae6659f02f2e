"""Learned scales and quantize_gradient on Paddle tensors, eager and under to_static."""

import fakequant as fq
import ml_dtypes
import numpy as np
import paddle
import pytest
from fakequant.paddle import ops
from paddle.jit.sot.utils import min_graph_size_guard
from paddle_plugin.helpers import assert_same, leaf, tensor
from support import BFLOAT16


@pytest.fixture(params=["eager", "ast", "sot"])
def trace(request):
    if request.param == "eager":
        yield lambda function: function
        return
    # Otherwise the bytecode tracer runs short functions eagerly.
    with min_graph_size_guard(0):
        yield lambda function: paddle.jit.to_static(function, full_graph=request.param == "ast")


def problem(shape, dtype=np.float32):
    """x and an upstream gradient with so few bits that, with scales of 2^k, sums are exact."""
    generator = np.random.default_rng(0)
    x = generator.integers(-40, 41, shape) / 8
    return x.astype(dtype), generator.integers(-3, 4, shape).astype(dtype)


def lsq(x, upstream, scale, zero_point, low, high):
    """Each element's value, and its part of the gradients of x, scale and zero point."""
    x, upstream = x.astype(np.float64), upstream.astype(np.float64)
    code = np.rint(x / scale) + zero_point
    inside = (low <= code) & (code <= high)
    level = np.clip(code, low, high) - zero_point
    return (
        level * scale,
        np.where(inside, upstream, 0),
        upstream * np.where(inside, level - x / scale, level),
        np.where(inside, 0, -upstream * scale),
    )


def assert_equal(actual, expected):
    assert actual.shape == list(np.shape(expected))
    np.testing.assert_array_equal(actual.astype("float64").numpy(), expected)


def test_each_identity_gradient_reaches_its_own_input():
    inputs = [tensor(np.ones((2, n), dtype)) for n, dtype in enumerate(["f8", "f4", "f8"], 1)]
    for x in inputs:
        x.stop_gradient = False
    outputs = [fq.fake_quantize((x + x).T, "int8") for x in inputs]
    outputs[1].register_hook(lambda gradient: gradient * 10)
    for n, out in reversed(list(enumerate(outputs, 1))):
        assert not out.is_leaf
        (out * n).sum().backward()
    for x, expected in zip(inputs, [2, 40, 6], strict=True):
        assert x.grad.dtype == x.dtype
        assert_equal(x.grad, np.full(x.shape, expected))


IDENTITIES = [
    lambda x: fq.cast(x, "int8"),
    lambda x: fq.fake_quantize(x, "int8", scale=1, estimator="identity"),
    lambda x: ops.fake_quantize_dequantize_abs_max(x)[0],
]


@pytest.mark.parametrize("function", IDENTITIES)
def test_an_identity_gradient_can_be_repeated_and_differentiated(function):
    x = leaf([1.25, 127])
    loss = function(x).square().sum()
    for _ in range(2):
        loss.backward(retain_graph=True)
    assert_equal(x.grad, [4, 508])
    (first,) = paddle.grad(loss, x, create_graph=True)
    assert_equal(paddle.grad((first * tensor([3, 5])).sum(), x)[0], [6, 10])


@pytest.mark.parametrize("function", IDENTITIES)
def test_an_identity_gradient_allows_changes_in_place(function):
    x = leaf([-1, 127])
    source = x * 1
    out = paddle.nn.functional.relu_(function(source))
    source.scale_(2)
    out.backward(tensor([5, 7]))
    assert_same([source, out, x.grad], [[-2, 254], [0, 127], [0, 7]])


@pytest.mark.parametrize("shape", [(), (0, 3), (2, 0), (1,) * 9], ids=str)
def test_an_identity_gradient_of_any_shape(shape):
    x = leaf(np.ones(shape, np.float32))
    fq.cast(x, "int8").backward(tensor(np.full(shape, 3, np.float32)))
    assert_equal(x.grad, np.full(shape, 3))


def test_a_clipped_gradient_can_be_repeated_and_differentiated():
    x = leaf([1.25, 9])
    loss = fq.fake_quantize(x, "int4", scale=1).square().sum()
    for _ in range(2):
        loss.backward(retain_graph=True)
    assert_equal(x.grad, [4, 0])
    (first,) = paddle.grad(loss, x, create_graph=True)
    assert_equal(paddle.grad((first * tensor([3, 5])).sum(), x)[0], [6, 0])


def test_a_clipped_gradient_is_masked_after_the_caller_has_seen_it():
    x, seen = leaf([[1, 9], [-9, -2]]), []
    source = x * 1
    out = fq.fake_quantize(source.T, "int4", scale=1)
    out.register_hook(lambda gradient: seen.append(gradient.tolist()))
    loss = (out * tensor([[2, np.inf], [4, 5]])).sum() + source.sum()
    assert_equal(paddle.grad(loss, out, retain_graph=True)[0], [[2, np.inf], [4, 5]])
    loss.backward()
    assert seen[-1] == [[2, np.inf], [4, 5]]
    assert_equal(x.grad, [[3, 1], [1, 6]])


def test_a_clipped_gradient_needs_neither_x_nor_the_result():
    x = leaf([-1, 2, 9])
    source = x * 1
    out = paddle.nn.functional.relu_(fq.fake_quantize(source, "int4", scale=1))
    source._clear_data()
    out.backward(tensor([5, 6, 7]))
    assert_equal(x.grad, [0, 6, 0])


@pytest.mark.parametrize("shape", [(), (0, 3), (2, 0), (1,) * 9], ids=str)
def test_a_clipped_gradient_of_any_shape(shape):
    x = leaf(np.ones(shape, np.float32))
    fq.fake_quantize(x, "int8", scale=1).backward(tensor(np.full(shape, 3, np.float32)))
    assert_equal(x.grad, np.full(shape, 3))


def test_single_values(trace):
    def function(x, scale, zero_point):
        return fq.fake_quantize(
            x, "int4:axis=0,symmetric=false", scale=scale, zero_point=zero_point
        )

    x, scale, zero_point = leaf([0.25, 7.25, 7.75, np.nan]), leaf([1] * 4), leaf([0] * 4)
    # The gradient of a sum has stride 0.
    trace(function)(x, scale, zero_point).sum().backward()
    assert_equal(x.grad, [1, 1, 0, 1])
    assert_equal(scale.grad, [-0.25, -0.25, 7, 0])
    assert_equal(zero_point.grad, [0, 0, -1, 0])


def test_one_scale_and_a_zero_point_that_is_rounded(trace):
    def function(x, scale, zero_point):
        return fq.fake_quantize(x, "int4:symmetric=false", scale=scale, zero_point=zero_point)

    x, scale, zero_point = leaf([0.25, 7.75]), leaf(1), leaf(0.5)
    trace(function)(x, scale, zero_point).sum().backward()
    assert_equal(scale.grad, 6.75)
    assert_equal(zero_point.grad, -1)


@pytest.mark.parametrize("dtype", [np.float16, BFLOAT16, np.float32, np.float64], ids=str)
@pytest.mark.parametrize(
    ("groups", "tile", "shape"),
    [
        ("", (6, 40), ()),
        ("axis=0", (1, 40), (6,)),
        ("axis=1", (6, 1), (40,)),
        ("block=8", (1, 8), (6, 5)),
        ("block=2x4", (2, 4), (3, 10)),
    ],
)
def test_every_granularity_and_dtype(groups, tile, shape, dtype):
    values, upstream = problem((6, 40), dtype)
    grid = (6 // tile[0], 40 // tile[1])
    steps = 2.0 ** -np.random.default_rng(1).integers(1, 3, grid)
    wide = np.float64 if dtype == np.float64 else np.float32
    x, scale = leaf(values), leaf(steps.reshape(shape).astype(wide))
    out = fq.fake_quantize(x, f"int4:{groups}", scale=scale)
    out.backward(tensor(upstream))

    expected, x_grad, terms, _ = lsq(values, upstream, np.kron(steps, np.ones(tile)), 0, -8, 7)
    assert_equal(out, expected)
    assert_equal(x.grad, x_grad)
    assert scale.grad.dtype == scale.dtype
    assert_equal(
        scale.grad, terms.reshape(grid[0], tile[0], grid[1], -1).sum((1, 3)).reshape(shape)
    )


@pytest.mark.parametrize("arithmetic", ["divide", "paddle"])
def test_a_range_is_learned_when_x_is_a_constant(trace, arithmetic):
    def function(x, range):
        return fq.fake_quantize(x, f"int2:axis=0,arithmetic={arithmetic}", range=range)

    values, upstream = problem((2, 50))
    range = leaf([0.5, 2])
    trace(function)(tensor(values), range).backward(tensor(upstream))
    assert_equal(range.grad, lsq(values, upstream, np.array([[0.5], [2]]), 0, -2, 1)[2].sum(1))


def test_one_range_for_every_channel_with_the_identity_estimator(trace):
    def function(x, range):
        return fq.fake_quantize(x, "int4:axis=1", range=range, estimator="identity")

    values, upstream = problem((30, 3))
    x, range = leaf(values), leaf(3.5)
    trace(function)(x, range).backward(tensor(upstream))
    assert_equal(x.grad, upstream)
    expected = lsq(values, upstream, 0.5, 0, -8, 7)[2].sum() / 7
    np.testing.assert_allclose(range.grad.numpy(), expected, rtol=1e-5)


def test_a_learned_zero_point_is_rounded_and_clamped(trace):
    def function(x, scale, zero_point):
        return fq.fake_quantize(
            x, "uint3:axis=0,symmetric=false", scale=scale, zero_point=zero_point
        )

    values, upstream = problem((4, 50))
    scale, zero_point = tensor([0.5] * 4), leaf([2.5, 3.5, -1.2, 40])
    out = trace(function)(tensor(values), scale, zero_point)
    out.backward(tensor(upstream))
    expected, _, _, terms = lsq(values, upstream, 0.5, np.array([[2], [4], [0], [7]]), 0, 7)
    assert_equal(out, expected)
    assert_equal(zero_point.grad, terms.sum(1))
    assert scale.grad is None


def test_block_scales_are_learned_beneath_a_tensor_scale():
    x, scale = tensor([[0.625, 100] + [0] * 14]), leaf([[0.51]])
    # The block's scale rounds to 2, so the step is 0.5. 1.25 steps round to 1.
    fq.fake_quantize(x, "nvfp4", scale=scale, tensor_scale=0.25).sum().backward()
    assert_equal(scale.grad, [[-0.25 + 6]])


def test_the_backward_pass_repeats_the_draws_and_the_scale():
    values = np.full(200, 0.25, np.float32)
    scale = leaf([1] * 200)
    out = fq.fake_quantize(tensor(values), "int4:axis=0,rounding=stochastic", scale=scale)
    with paddle.no_grad():
        scale.scale_(2)
    out.sum().backward()
    assert set(out.numpy()) == {0, 1}
    assert_equal(scale.grad, out.numpy() - values)


@pytest.mark.parametrize(
    ("scheme", "names", "message"),
    [
        ("nvfp4", ["tensor_scale"], "tensor_scale requires a gradient"),
        ("int8", ["scale", "range"], "scale or range, not both"),
        ("int8", ["scale", "zero_point"], "zero_point needs"),
        ("uint8:symmetric=false", ["zero_point"], "together"),
        ("uint8:symmetric=false", ["range"], "range is for symmetric"),
        ("int8:arithmetic=paddle", ["scale"], "takes range"),
    ],
)
def test_scales_that_cannot_be_learned(scheme, names, message):
    with pytest.raises(ValueError, match=message):
        fq.fake_quantize(tensor([1, 2]), scheme, **{name: leaf(1) for name in names})


def test_a_learned_scale_refuses_out_and_second_derivatives():
    x, scale = leaf([0.3, 9]), leaf(1)
    with pytest.raises(ValueError, match="out cannot take part in autograd"):
        fq.fake_quantize(x.detach(), "int4", scale=scale, out=tensor([0, 0]))
    out = fq.fake_quantize(x, "int4", scale=scale)
    for first in paddle.grad((out * out).sum(), [x, scale], create_graph=True):
        with pytest.raises(Exception, match="no second derivative"):
            first.sum().backward(retain_graph=True)


def test_quantize_gradient_rounds_what_is_finite(trace):
    def function(x):
        return fq.quantize_gradient(x, "float8_e5m2", scale=1.0)

    upstream = np.array([0.1, -3.3, 1e9, np.inf, -np.inf, np.nan], np.float32)
    x = leaf(np.linspace(-1, 1, 6, dtype=np.float32))
    out = trace(function)(x)
    assert_same(out, x)
    out.backward(tensor(upstream))
    rounded = upstream[:2].astype(ml_dtypes.float8_e5m2).astype(np.float32)
    assert_same(x.grad, [*rounded, 57344, np.inf, -np.inf, np.nan])


def test_quantize_gradient_computes_scales_and_draws(trace):
    scheme = "int4:axis=0,rounding=stochastic"

    def function(x):
        return fq.quantize_gradient(x, scheme, seed=7)

    values, upstream = problem((3, 50))
    x = leaf(values)
    trace(function)(x).backward(tensor(upstream))
    assert_same(x.grad, fq.fake_quantize(upstream, scheme, seed=7))
    assert not np.array_equal(x.grad.numpy(), upstream)


def test_quantize_gradient_allows_a_relu_in_place():
    x = leaf([-1, 2, 3])
    out = paddle.nn.functional.relu_(fq.quantize_gradient(x, "int4", scale=1))
    out.backward(tensor([5, 1.4, 100]))
    assert_same([x, out, x.grad], [[-1, 2, 3], [0, 2, 3], [0, 1, 7]])


def test_quantize_gradient_has_constant_scales():
    with pytest.raises(ValueError, match="scale requires a gradient"):
        fq.quantize_gradient(leaf([1]), "int8", scale=leaf(1))


def test_quantize_gradient_copies_a_numpy_array():
    x = np.array([0.3, np.inf], np.float16)
    out = fq.quantize_gradient(x, "int4")
    assert out.tobytes() == x.tobytes()
    assert not np.shares_memory(out, x)
