"""Where we differ from Paddle on purpose. Each test shows Paddle's result too, if it is safe to."""

import fakequant.paddle as fqp
import numpy as np
import paddle
import pytest
from fakequant.paddle import ops
from paddle import _C_ops, nn
from paddle.nn.quant.format import LinearDequanter, LinearQuanter
from paddle_plugin.helpers import (
    array,
    assert_same,
    builtin_linear,
    every_operator,
    quantized,
    save_and_load,
    tensor,
)
from support import BFLOAT16, each_dtype, varied

NAN, INF = float("nan"), float("inf")


def test_e4m3fn_saturates_and_keeps_nan():
    x, scale = tensor([464, 465, -479, 480, NAN]), tensor([448])
    builtin = builtin_linear("quantize_linear", x, scale, quant_axis=-1, qmax=448)
    assert_same(builtin, [448, NAN, NAN, 448, 448])
    ours = ops.quantize_linear(x, scale, None, quant_axis=-1, qmax=448)[0]
    assert_same(ours, [448, 448, -448, 448, NAN])


@pytest.mark.parametrize("size", [1, 2, 5])
def test_the_range_is_the_maximum_of_a_window_that_persists(size):
    maxima = [9, 1, 2, 3, 2, 1, 0.5, 7, 7, 1, 4, 3, 2, 1, 1, 1, 0]
    scale, window = tensor([0]), None
    for step, largest in enumerate(maxima):
        x = tensor([largest / 2, -largest])
        levels, scale, window = ops.fake_quantize_range_abs_max(
            x, scale, tensor([step], np.int64), size, in_scales=window
        )
        recent = maxima[max(0, step + 1 - size) : step + 1]
        assert_same(scale, [max(recent)])
        assert sorted(array(window)) == sorted(recent + [0] * (size - len(recent)))
        assert_same(levels, _C_ops.fake_quantize_range_abs_max(x, scale, None, 1, 8, True, 1)[0])


def test_the_window_is_asked_for_before_anything_would_leave_it():
    x, scale = tensor([1]), tensor([9])
    assert_same(ops.fake_quantize_range_abs_max(x, scale, tensor([3], np.int64), 4)[1], [9])
    with pytest.raises(ValueError, match=r"in_scales must be the window.*window_size \(4\)"):
        ops.fake_quantize_range_abs_max(x, scale, tensor([4], np.int64), 4)


@pytest.mark.parametrize("round_type", [0, 1])
@pytest.mark.parametrize(
    ("limits", "low", "high"),
    [
        ({"bit_length": 4}, -8, 7),
        ({"bit_length": 12}, -2048, 2047),
        ({"qmin": -127}, -127, 127),
        ({"qmin": -3, "bit_length": 4}, -3, 7),
        ({"qmin": 0, "qmax": 255, "bit_length": 8}, 0, 255),
        ({"qmin": -100, "qmax": 7}, -100, 7),
    ],
)
def test_the_linear_pair_honours_its_limits(limits, low, high, round_type):
    # With the largest level as the scale, a step is 1.
    x, scale = np.float32([-5000, -50.25, -2.25, 1.75, 6, 5000]), tensor([high])
    keywords = {"quant_axis": -1, "round_type": round_type, **limits}
    expected = np.round(x).clip(max(low, -high) if round_type else low, high)
    levels = ops.quantize_linear(tensor(x), scale, tensor([0], np.int32), **keywords)[0]
    assert levels.tolist() == expected.tolist()
    values = ops.dequantize_linear(levels, 2 * scale, None, **keywords)[0]
    assert values.tolist() == (2 * expected).tolist()
    builtin = builtin_linear("quantize_linear", tensor(x), scale, **keywords)
    assert round_type or builtin.tolist() != levels.tolist()


@pytest.mark.parametrize("name", ["quantize_linear", "dequantize_linear"])
def test_a_zero_point_is_refused_in_a_graph_too(name):
    def function(x, zero_point):
        return getattr(ops, name)(x, paddle.full([2], 127.0), zero_point)[0]

    x = tensor([[1], [2]])
    for each in function, paddle.jit.to_static(function, full_graph=True):
        assert_same(each(x, tensor([0, -0.0])), x)
        with pytest.raises(ValueError, match="zero_point must be 0 or None, got 3"):
            each(x, tensor([0, 3]))


@pytest.mark.parametrize(
    ("dtype", "narrow"), [("float16", "float16"), ("float32", "bfloat16"), ("float64", "float32")]
)
def test_narrow_scales_and_state_are_widened(dtype, narrow):
    x = tensor(varied((4, 9))).astype(dtype)
    for name, outputs in every_operator(x, narrow).items():
        for got, expected in zip(outputs, every_operator(x)[name], strict=True):
            # What comes back as it was given keeps its dtype.
            assert_same(got.astype(expected.dtype), expected, name)


def test_the_rescan_sees_the_newest_slot():
    # Before the window is full, Paddle rescans only the slots below `iter`.
    _, scale, window = ops.fake_quantize_range_abs_max(
        tensor([3]), tensor([5]), tensor([1], np.int64), 4, in_scales=tensor([1, 5, 0, 0])
    )
    assert_same([scale, window], [[3], [1, 3, 0, 0]])


@pytest.mark.parametrize("position", [0, 1])
@pytest.mark.parametrize(("bad", "result"), [(NAN, NAN), (INF, 127), (-INF, -127)])
def test_a_non_finite_value_touches_no_other(bad, result, position):
    x = tensor(np.insert(np.float32([1, -127]), position, bad))
    builtin_scale = _C_ops.fake_quantize_dequantize_abs_max(x, 8, 1)[1]
    assert bool(builtin_scale.isfinite()) == (np.isnan(bad) and position > 0)
    expected = np.insert(np.float32([1, -127]), position, result)
    assert_same(ops.fake_quantize_dequantize_abs_max(x), [expected, [127]])
    assert_same(ops.fake_channel_wise_quantize_abs_max(x[None]), [expected[None], [127]])


@pytest.mark.parametrize("values", [[NAN, INF], []])
def test_a_batch_with_no_finite_value_leaves_the_state(values):
    x, scale, accum, state = tensor(values), tensor([2]), tensor([3]), tensor([1.5])
    outputs = ops.fake_quantize_dequantize_moving_average_abs_max(x, scale, accum, state)
    assert_same(outputs, [[NAN, 2][: len(values)], scale, state, accum])
    assert_same(ops.moving_average_abs_max_scale(x, accum, state), [x, scale, state, accum])
    window = tensor([2, 1])
    outputs = ops.fake_quantize_range_abs_max(x, scale, tensor([2], np.int64), 2, in_scales=window)
    assert_same(outputs[1:], [scale, window])


@pytest.mark.parametrize("shape", [(0, 3), (3, 0)])
def test_an_empty_tensor_gives_an_empty_tensor(shape):
    for name, (out, *others) in every_operator(paddle.zeros(shape)).items():
        assert tuple(out.shape) == shape, name
        assert all(np.isfinite(array(other)).all() for other in others), name
    scale = ops.fake_channel_wise_quantize_abs_max(paddle.zeros(shape))[1]
    assert_same(scale, np.zeros(shape[0], np.float32))


def test_arguments_that_paddle_leaves_unchecked():
    x, one = tensor([1, 2]), tensor([1])
    assert bool(_C_ops.fake_quantize_dequantize_abs_max(x, 1, 1)[0].isnan().all())
    with pytest.raises(ValueError, match="bit_length must be from 2 to 16, got 1"):
        ops.fake_quantize_dequantize_abs_max(x, 1)
    assert_same(_C_ops.fake_quantize_abs_max(x, 8, 2), _C_ops.fake_quantize_abs_max(x, 8, 1))
    with pytest.raises(ValueError, match="round_type must be from 0 to 1, got 2"):
        ops.fake_quantize_abs_max(x, 8, 2)
    # The next two end the process in Paddle.
    with pytest.raises(ValueError, match="window_size must be from 1"):
        ops.fake_quantize_range_abs_max(x, one, tensor([0], np.int64), 0)
    with pytest.raises(ValueError, match="in_accum must be a tensor"):
        ops.fake_quantize_moving_average_abs_max(x, one)


@pytest.mark.parametrize("axis", [2, 3, -1, -2, -4])
def test_any_channel_axis(axis):
    x = tensor(varied((3, 2, 17, 5)))
    with pytest.raises(ValueError, match="quant_axis"):
        _C_ops.fake_channel_wise_quantize_abs_max(x, 8, 1, axis, False)
    front = x.moveaxis(axis, 0).contiguous()
    levels, scale = _C_ops.fake_channel_wise_quantize_abs_max(front, 8, 1, 0, False)
    levels = levels.moveaxis(0, axis)
    values = _C_ops.fake_channel_wise_quantize_dequantize_abs_max(front, 8, 1, 0)[0]
    values = values.moveaxis(0, axis)

    assert_same(ops.fake_channel_wise_quantize_abs_max(x, 8, 1, axis), [levels, scale])
    assert_same(ops.fake_channel_wise_quantize_dequantize_abs_max(x, 8, 1, axis), [values, scale])
    assert_same(ops.fake_channel_wise_dequantize_max_abs(levels, [scale], [8], axis), values)
    keywords = {"quant_axis": axis % 4, "round_type": 1}
    assert_same(ops.quantize_linear(x, scale, None, **keywords)[0], levels)
    assert_same(ops.dequantize_linear(levels, scale, None, **keywords)[0], values)


def test_the_channel_operator_runs_under_is_test():
    x = tensor(varied((3, 5)))
    with pytest.raises(RuntimeError, match="no memory"):
        _C_ops.fake_channel_wise_quantize_abs_max(x, 8, 1, 0, True)
    expected = _C_ops.fake_channel_wise_quantize_abs_max(x, 8, 1, 0, False)
    assert_same(ops.fake_channel_wise_quantize_abs_max(x, is_test=True), expected)


@pytest.mark.parametrize("dtype", [np.float16, BFLOAT16])
def test_narrow_dtypes_compute_in_float32(dtype):
    values = varied((5, 37), dtype)
    with pytest.raises(RuntimeError, match="not registered"):
        _C_ops.fake_quantize_abs_max(tensor(values), 8, 1)
    expected = every_operator(tensor(values, np.float32))
    for name, outputs in every_operator(tensor(values)).items():
        wide, *state = expected[name]
        assert_same(outputs, [array(wide).astype(dtype), *state], name)


def test_float64_computes_in_float64():
    values = varied((5, 37), np.float64) * 1e200
    outputs = every_operator(tensor(values))
    assert {out.dtype for results in outputs.values() for out in results} == {paddle.float64}
    for name, axis in ("fake_", None), ("fake_channel_wise_", 1):
        scale = np.abs(values).max(axis, keepdims=True)
        levels = np.rint(127 * (1 / scale) * values)
        assert_same(outputs[name + "quantize_abs_max"], [levels, scale.ravel()])
        assert_same(outputs[name + "quantize_dequantize_abs_max"][0], levels * scale / 127)


@each_dtype
def test_levels_must_fit_the_dtype(dtype):
    x, most = tensor([1, -1], dtype), {np.float16: 12, BFLOAT16: 9}.get(dtype, 16)
    qmax = 2 ** (most - 1) - 1
    assert array(ops.fake_quantize_abs_max(x, most)[0]).astype(float).tolist() == [qmax, -qmax]
    assert_same(ops.fake_quantize_dequantize_abs_max(x, 16)[0], x)
    if most < 16:
        with pytest.raises(ValueError, match="level"):
            ops.fake_quantize_abs_max(x, most + 1)


def test_a_huge_range_does_not_overflow():
    x = tensor([3e38, 1e38])
    assert_same(_C_ops.fake_quantize_dequantize_abs_max(x, 8, 1)[0], [INF, INF])
    step = np.float32(3e38) / np.float32(127)
    assert_same(ops.fake_quantize_dequantize_abs_max(x)[0], np.float32([127, 42]) * step)


def test_the_linear_pair_keeps_subnormals():
    x, scale = tensor([1e-40]), tensor([127])
    assert_same(builtin_linear("dequantize_linear", x, scale), [0])
    expected = _C_ops.fake_dequantize_max_abs(x, scale, 127)
    assert_same([ops.dequantize_linear(x, scale, None)[0], expected], [x, x])


def trained_linear(scheme, x):
    paddle.seed(0)
    model = quantized(nn.Sequential(nn.Linear(16, 4)), fqp.Quanter(scheme), fqp.Quanter(scheme))
    model(x)
    model.eval()
    return model


def paddles_layers(quanter):
    """What Paddle's converter would build, if the quanter let it."""
    scales = quanter.scales()
    arguments = scales, 0 * scales, int(quanter.quant_axis()), quanter.bit_length()
    return nn.Sequential(LinearQuanter(*arguments), LinearDequanter(*arguments))


def test_a_saved_quantizer_dequantizes(tmp_path):
    x = tensor(varied((8, 16)))
    model = trained_linear("int8", x)
    expected = model[0].activation_quanter(x)
    theirs = paddles_layers(model[0].activation_quanter)
    assert_same(theirs(x), expected)
    assert not np.allclose(array(save_and_load(theirs, tmp_path / "a", [8, 16])(x)), expected, 0, 1)
    ours = fqp.convert(model)[0].activation_quanter
    assert_same(save_and_load(ours, tmp_path / "b", [None, 16])(x), expected)


def test_converted_float8_keeps_its_bits_and_its_dead_channels():
    values = varied((64, 16))
    values[:, 3] = 0
    x = tensor(values)
    model = trained_linear("float8_e5m2:axis=1", x)
    expected = array(model[0].activation_quanter(x))
    theirs = array(paddles_layers(model[0].activation_quanter)(x))
    assert np.isnan(theirs[:, 3]).all()
    assert not np.array_equal(theirs[:, 4:], expected[:, 4:])
    assert not expected[:, 3].any()
    assert_same(fqp.convert(model)[0].activation_quanter(x), expected)


def test_a_negative_scale_is_refused():
    x, scale = tensor([127]), tensor([-2])
    assert_same(_C_ops.fake_dequantize_max_abs(x, scale, 127.0), [-2])
    with pytest.raises(ValueError, match="got -2"):
        ops.fake_dequantize_max_abs(x, scale, 127)
