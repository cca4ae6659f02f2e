"""fakequant's own functions on Paddle tensors give what they give on NumPy arrays."""

import fakequant as fq
import numpy as np
import paddle
import pytest
from fakequant.paddle import ops
from paddle import nn
from paddle_plugin.helpers import array, assert_same, leaf, save_and_load, tensor
from support import BFLOAT16, each_dtype, probes, randomness, run_python, varied

SCHEMES = [
    "int8",
    "int12:axis=0,arithmetic=paddle",
    "uint4:axis=1,symmetric=false",
    "uint16:block=-1",
    "int4:block=32,rounding=stochastic",
    "float8_e4m3fn:block=4x16",
    "e5m12b15_ieee",
    "mxfp4",
    "nvfp4",
]
FIELDS = ["codes", "scale", "range", "zero_point", "tensor_scale"]


@each_dtype
@pytest.mark.parametrize("rounding", ["nearest_even", "up", "stochastic"])
@pytest.mark.parametrize(
    "format", ["int4", "float8_e5m2", fq.FloatFormat(3, 4, specials="fn")], ids=str
)
def test_cast(format, rounding, dtype):
    x = probes("float8_e5m2", dtype)
    options = {
        "rounding": rounding,
        "saturate": rounding != "up",
        **randomness(rounding, 2**63 + 5),
    }
    assert_same(fq.cast(tensor(x), format, **options), fq.cast(x, format, **options))


@each_dtype
@pytest.mark.parametrize("scheme", SCHEMES)
def test_fake_quantize_quantize_and_dequantize(scheme, dtype):
    x, options = varied((7, 70), dtype), randomness(scheme)
    assert_same(
        fq.fake_quantize(tensor(x), scheme, **options), fq.fake_quantize(x, scheme, **options)
    )
    ours, expected = fq.quantize(tensor(x), scheme, **options), fq.quantize(x, scheme, **options)
    for field in FIELDS:
        actual, wanted = getattr(ours, field), getattr(expected, field)
        if wanted is None:
            assert actual is None, field
        else:
            np.testing.assert_array_equal(actual.numpy(), wanted, field, strict=True)
    assert_same(fq.dequantize(ours), fq.dequantize(expected))


@pytest.mark.parametrize(
    ("scheme", "given"),
    [
        ("int8", {"scale": 0.1}),
        ("int8:axis=0", {"range": 2}),
        ("uint8:axis=0,symmetric=false", {"scale": [0.1, 1, 3], "zero_point": [0, 9, 200]}),
        ("nvfp4", {"tensor_scale": 0.01}),
        ("nvfp4", {"scale": 0.5}),
    ],
)
def test_given_scales(scheme, given):
    x = varied((3, 40))
    expected = fq.fake_quantize(x, scheme, **given)
    for values in given, {name: paddle.to_tensor(value) for name, value in given.items()}:
        assert_same(fq.fake_quantize(tensor(x), scheme, **values), expected)
        assert_same(fq.dequantize(fq.quantize(tensor(x), scheme, **values)), expected)


@pytest.mark.parametrize("shape", [(), (0,), (3, 0)])
def test_scalars_and_empty_tensors(shape):
    x = leaf(np.full(shape, 2.4, np.float32))
    y = fq.fake_quantize(fq.cast(x, "int4"), "int8", scale=0.5)
    y.sum().backward()
    assert_same([y, x.grad], [np.full(shape, 2, np.float32), np.ones(shape, np.float32)])
    assert tuple(fq.dequantize(fq.quantize(x, "int8")).shape) == shape


@pytest.mark.parametrize("full_graph", [None, True, False], ids=["eager", "ast", "sot"])
@pytest.mark.parametrize(("estimator", "mask"), [(None, [1, 1, 0, 1, 0]), ("identity", [1] * 5)])
def test_estimators(estimator, mask, full_graph):
    def function(x):
        return fq.fake_quantize(x, "int4", scale=1, estimator=estimator)

    x = leaf([7, 7.4, 7.5, -8.5, -8.6])
    traced = (
        function if full_graph is None else paddle.jit.to_static(function, full_graph=full_graph)
    )
    traced(x).sum().backward()
    assert_same(x.grad, mask)


@pytest.mark.parametrize("full_graph", [True, False], ids=["ast", "sot"])
def test_the_first_call_may_come_while_a_graph_is_built(full_graph, tmp_path):
    # A file, since to_static reads the function's source.
    (tmp_path / "script.py").write_text(f"""
import paddle, fakequant as fq

@paddle.jit.to_static(full_graph={full_graph})
def function(x):
    return fq.fake_quantize(x, "int4:rounding=stochastic", scale=0.5)

print(function(paddle.to_tensor([1.5, 9])).tolist())
""")
    assert (
        run_python(f"import runpy; runpy.run_path({str(tmp_path / 'script.py')!r})") == "[1.5, 3.5]"
    )


def test_backward_sees_the_scale_and_the_draws_of_its_call():
    x, scale, seed = leaf(np.full(1000, 7.5, np.float32)), tensor(1), tensor(3, np.int64)
    y = fq.fake_quantize(x, "int4:rounding=stochastic", scale=scale, seed=seed)
    scale.add_(tensor(9))
    seed.add_(tensor(1, np.int64))
    y.sum().backward()
    assert_same(x.grad, np.float32(fq.cast(array(x), "int8", rounding="stochastic", seed=3) == 7))


def test_paddle_seed_fixes_the_draws():
    def draw():
        return array(fq.cast(paddle.full([1000], 0.5), "int8", rounding="stochastic"))

    paddle.seed(1)
    first, second = draw(), draw()
    paddle.seed(1)
    assert np.array_equal(draw(), first)
    assert not np.array_equal(first, second)


def test_views():
    x = leaf(np.arange(8, dtype=np.float32).reshape(2, 4))
    y = fq.fake_quantize(x[:, 2:], "int3", scale=2)
    assert_same(y, [[2, 4], [6, 6]])
    (y.T * tensor([[1, 2], [3, 4]])).sum().backward()
    assert_same(x.grad, [[0, 0, 1, 3], [0, 0, 2, 0]])


@pytest.mark.parametrize("function", [fq.cast, fq.fake_quantize])
def test_out(function):
    values = varied((4, 6))
    x, wide, expected = tensor(values), paddle.zeros([4, 12]), function(values, "int4")
    for out in paddle.zeros([4, 6]), wide[:, ::2], x:
        assert function(x, "int4", out=out) is out
        assert_same(out, expected)
    assert_same([wide[:, ::2], wide[:, 1::2]], [expected, np.zeros_like(expected)])
    with pytest.raises(ValueError, match="out"):
        function(x[:3], "int4", out=x[1:])
    with pytest.raises(ValueError, match="out cannot take part in autograd"):
        function(leaf(values), "int4", out=x)


def test_a_saved_graph_with_open_lengths(tmp_path):
    class Functions(nn.Layer):
        def forward(self, x):
            q = fq.quantize(x, "nvfp4")
            return [
                fq.cast(x, "float6_e2m3fn", rounding="stochastic", seed=5),
                fq.fake_quantize(x, "uint4:block=8,symmetric=false"),
                fq.fake_quantize(x, "int8", range=3),
                q.scale,
                fq.dequantize(q),
            ]

    loaded = save_and_load(Functions(), tmp_path, [None, None])
    for shape in (2, 16), (5, 41):
        x = tensor(varied(shape))
        assert_same(loaded(x), Functions()(x))


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"scheme": "int8:axis=2"}, ValueError, "axis"),
        ({"scale": 0}, ValueError, "scale"),
        ({"tensor_scale": leaf(1)}, ValueError, "tensor_scale requires a gradient"),
        ({"scale": tensor(True, bool)}, TypeError, "scale must be real"),
        ({"x": tensor([1], np.int32)}, TypeError, "x must be"),
    ],
)
def test_bad_input(keywords, error, message):
    with pytest.raises(error, match=message):
        fq.fake_quantize(**{"x": tensor([1, 2]), "scheme": "int8", **keywords})


@pytest.mark.parametrize(
    "format",
    [
        *["int3", "int8_narrow", "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e3m4"],
        *["float6_e3m2fn", "float4_e2m1fn", "float16", fq.FloatFormat(4, 6), np.int8],
    ],
    ids=str,
)
def test_every_quantizing_operator_takes_any_format_that_fits_paddles_arithmetic(format):
    values = varied((3, 50))
    x, scale = tensor(values), tensor([np.abs(values).max()])
    zero, first = tensor([0]), tensor([0], np.int64)
    # Ties away from zero is for integers only, so only they need telling.
    keywords = {"format": format, "round_type": int(fq.finfo(format).nexp is not None)}

    def expected(axis):
        rounded = fq.fake_quantize(values, fq.Scheme(format, axis=axis, arithmetic="paddle"))
        scales = np.abs(values).max(None if axis is None else 1, keepdims=True)
        scaled = np.float32(fq.finfo(format).max) * (1 / scales) * values
        levels = fq.cast(scaled, format)
        # Paddle's integer levels keep the sign of zero, which `cast` drops.
        return rounded, np.copysign(levels, values) if "int" in str(format) else levels

    rounded, levels = expected(None)
    for kind, result in ("quantize_dequantize", rounded), ("quantize", levels):
        assert_same(getattr(ops, f"fake_{kind}_abs_max")(x, **keywords)[0], result)
        average = getattr(ops, f"fake_{kind}_moving_average_abs_max")
        assert_same(average(x, zero, zero, zero, **keywords)[0], result)
    assert_same(ops.fake_quantize_range_abs_max(x, zero, first, **keywords)[0], levels)
    keywords["quant_axis"] = -1
    assert_same(ops.quantize_linear(x, scale, None, **keywords)[0], levels)
    assert_same(ops.dequantize_linear(tensor(levels), scale, None, **keywords)[0], rounded)

    rounded, levels = expected(0)
    keywords["quant_axis"] = 0
    assert_same(ops.fake_channel_wise_quantize_dequantize_abs_max(x, **keywords)[0], rounded)
    out, scales = ops.fake_channel_wise_quantize_abs_max(x, **keywords)
    assert_same(out, levels)
    assert_same(ops.fake_channel_wise_dequantize_max_abs(out, [scales], format=format), rounded)


def test_bfloat16_is_not_taken_for_uint16():
    y = fq.cast(tensor([2.5, -0.75], BFLOAT16), "int4")
    assert y.astype("float32").tolist() == [2, -1]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("scale", [0.1, 3, 1e-40, 3e38, np.float32(0.7)])
def test_one_number_is_not_copied_from_the_host(scale, dtype, monkeypatch):
    values = varied((50,), dtype) * dtype(min(scale, 1))
    x, expected = tensor(values), tensor(fq.fake_quantize(values, "int8", scale=scale))
    monkeypatch.delattr(paddle, "to_tensor")
    assert_same(fq.fake_quantize(x, "int8", scale=scale), expected)
