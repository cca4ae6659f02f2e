"""Bad input gets an error that names the argument, in eager mode and in a static graph."""

from pathlib import Path

import numpy as np
import paddle
import pytest
from fakequant import _core
from fakequant.paddle import _plugin, ops
from paddle_plugin.helpers import assert_same, leaf, tensor

X, ONE, TWO = tensor([[1, 2, 3], [4, 5, 6]]), tensor([1]), tensor([1, 2])
STEP = tensor([0], np.int64)
GOOD = {
    "fake_quantize_abs_max": {},
    "fake_channel_wise_quantize_dequantize_abs_max": {},
    "fake_quantize_moving_average_abs_max": {"in_scale": ONE, "in_accum": ONE, "in_state": ONE},
    "fake_quantize_range_abs_max": {"in_scale": ONE, "iter": STEP, "window_size": 2},
    "moving_average_abs_max_scale": {"in_accum": ONE, "in_state": ONE},
    "fake_dequantize_max_abs": {"scale": ONE, "max_range": 127},
    "fake_channel_wise_dequantize_max_abs": {"scales": [TWO]},
    "quantize_linear": {"scale": TWO, "zero_point": None},
    "dequantize_linear": {"scale": TWO, "zero_point": None},
}
ABS_MAX, CHANNEL, AVERAGE, RANGE, SCALE, DEQUANTIZE, CHANNEL_DEQUANTIZE, LINEAR, DELINEAR = GOOD

BAD = [
    *[(name, {"x": X.astype("int32")}, TypeError, "x must be float16.* int32") for name in GOOD],
    (ABS_MAX, {"x": None}, TypeError, "x must be a Paddle tensor, got NoneType"),
    (ABS_MAX, {"x": np.ones(3)}, TypeError, "x must be a Paddle tensor, got ndarray"),
    (ABS_MAX, {"bit_length": 17}, ValueError, "bit_length must be from 2 to 16, got 17"),
    (ABS_MAX, {"bit_length": 2**70}, ValueError, "bit_length is out of range"),
    (ABS_MAX, {"bit_length": 7.5}, TypeError, "bit_length must be an integer, got 7.5"),
    (ABS_MAX, {"bit_length": None}, TypeError, "bit_length must be an integer, got None"),
    (ABS_MAX, {"bit_length": "8"}, TypeError, "bit_length must be an integer, got str"),
    (ABS_MAX, {"bit_length": "8;format=int2"}, TypeError, "bit_length must be an integer"),
    (ABS_MAX, {"round_type": 2}, ValueError, "round_type must be from 0 to 1, got 2"),
    (ABS_MAX, {"format": "fp8"}, ValueError, "float8_e4m3fn"),
    (ABS_MAX, {"format": "bfloat16"}, ValueError, "format.*65535"),
    (ABS_MAX, {"format": "int4", "bit_length": 6}, ValueError, "bit_length=6 contradicts format"),
    (ABS_MAX, {"format": 8}, TypeError, "format"),
    (CHANNEL, {"quant_axis": 2}, ValueError, "quant_axis must be from -2 to 1, got 2"),
    (CHANNEL, {"quant_axis": -3}, ValueError, "quant_axis must be from -2 to 1, got -3"),
    (CHANNEL, {"quant_axis": None}, TypeError, "quant_axis must be an integer"),
    (CHANNEL, {"x": tensor(1)}, ValueError, "quant_axis.*x has none"),
    (AVERAGE, {"in_scale": None}, ValueError, "in_scale must be a tensor"),
    (AVERAGE, {"in_scale": 1.0}, TypeError, "in_scale must be a Paddle tensor, got float"),
    (AVERAGE, {"in_scale": TWO}, ValueError, r"in_scale must have shape \(1,\), got \(2,\)"),
    (AVERAGE, {"in_scale": ONE[:0]}, ValueError, "in_scale must have shape"),
    (AVERAGE, {"in_scale": -ONE, "is_test": True}, ValueError, "range|scale"),
    (AVERAGE, {"in_state": None}, ValueError, "in_state must be a tensor"),
    (AVERAGE, {"in_accum": ONE.astype("float64")}, TypeError, "in_accum must be float32"),
    (AVERAGE, {"in_accum": ONE * np.nan}, ValueError, "in_accum must be finite"),
    (AVERAGE, {"in_state": -ONE}, ValueError, "in_state must be at least 0, got -1"),
    (AVERAGE, {"moving_rate": "0.5"}, TypeError, "moving_rate must be a number, got str"),
    (AVERAGE, {"moving_rate": 1.5}, ValueError, "moving_rate must be from 0 to 1, got 1.5"),
    (AVERAGE, {"moving_rate": float("nan")}, ValueError, "moving_rate"),
    (AVERAGE, {"is_test": "no"}, TypeError, "is_test must be True or False"),
    (RANGE, {"window_size": -1}, ValueError, "window_size must be from 1"),
    (RANGE, {"iter": None}, ValueError, "iter must be a tensor"),
    (RANGE, {"iter": ONE}, TypeError, "iter must be int64, got float32"),
    (RANGE, {"iter": STEP.astype("int32")}, TypeError, "iter must be int64, got int32"),
    (RANGE, {"iter": STEP - 1}, ValueError, "iter must be at least 0, got -1"),
    (RANGE, {"window_size": "2"}, TypeError, "window_size must be an integer, got str"),
    (RANGE, {"in_scales": ONE}, ValueError, r"in_scales must have shape \(2,\)"),
    (SCALE, {"in_accum": None}, ValueError, "in_accum must be a tensor"),
    (DEQUANTIZE, {"max_range": 0}, ValueError, "max_range must be finite and positive, got 0"),
    (DEQUANTIZE, {"scale": TWO}, ValueError, "scale must have shape"),
    (CHANNEL_DEQUANTIZE, {"scales": TWO}, TypeError, "scales must be a list"),
    (CHANNEL_DEQUANTIZE, {"scales": []}, ValueError, "scales must hold one or two"),
    (CHANNEL_DEQUANTIZE, {"scales": [ONE]}, ValueError, r"scales\[0\] must have shape \(2,\)"),
    (CHANNEL_DEQUANTIZE, {"scales": [X[0], ONE]}, ValueError, "quant_bits must hold"),
    (CHANNEL_DEQUANTIZE, {"quant_bits": ["8"]}, TypeError, "quant_bits must be an integer"),
    (CHANNEL_DEQUANTIZE, {"quant_bits": [6], "format": "int4"}, ValueError, "quant_bits=6 contra"),
    (CHANNEL_DEQUANTIZE, {"quant_bits": [1]}, ValueError, "quant_bits must be from 2 to 16"),
    (
        CHANNEL_DEQUANTIZE,
        {"scales": [X[0], ONE], "quant_bits": [8, 8], "x_num_col_dims": 2},
        ValueError,
        "x_num_col_dims must be from",
    ),
    (LINEAR, {"scale": None}, ValueError, "scale must be a tensor"),
    (LINEAR, {"qmax": 0}, ValueError, "qmax must be from 1 to 65535, got 0"),
    (LINEAR, {"quant_axis": 1}, ValueError, r"scale must have shape \(3,\), got \(2,\)"),
    (LINEAR, {"scale": ONE, "quant_axis": -1, "is_test": False}, ValueError, "in_accum"),
    (LINEAR, {"qmin": 1}, ValueError, "qmin must be from -65536 to 0, got 1"),
    (LINEAR, {"qmin": 0, "qmax": 448}, ValueError, "float8_e4m3fn, so qmin must be -448, got 0"),
    (LINEAR, {"bit_length": 4, "qmax": 127}, ValueError, "bit_length 4 is too short for qmin -128"),
    (LINEAR, {"bit_length": 4, "qmax": 448}, ValueError, "bit_length 4 is too short"),
    (LINEAR, {"format": "int4", "qmax": 3}, ValueError, "qmax=3 contradicts format int4"),
    (LINEAR, {"x": X.astype("bfloat16"), "qmin": -999}, ValueError, "every level of qmin -999"),
    (DELINEAR, {"bit_length": 17}, ValueError, "bit_length must be from 2 to 16"),
    (DELINEAR, {"quant_axis": 5}, ValueError, "quant_axis must be from"),
]


@pytest.mark.parametrize(("name", "change", "error", "message"), BAD)
def test_bad_argument(name, change, error, message):
    with pytest.raises(error, match=message):
        getattr(ops, name)(**{"x": X, **GOOD[name], **change})
    assert_same([X, ONE, TWO], [[[1, 2, 3], [4, 5, 6]], [1], [1, 2]])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"quant_axis": 7}, "quant_axis must be from"),
        ({"bit_length": "many"}, "bit_length must be an integer"),
        ({"x": np.ones(3)}, "x must be a Paddle tensor"),
    ],
)
def test_a_static_graph_raises_and_does_not_abort(change, message):
    def function(x):
        return ops.fake_channel_wise_quantize_abs_max(**{"x": x, **change})

    with pytest.raises((TypeError, ValueError), match=message):
        paddle.jit.to_static(function, full_graph=True)(X)


def test_a_call_that_needs_a_gradient_raises_the_same_errors():
    with pytest.raises(ValueError, match="bit_length must be from 2 to 16, got 17"):
        ops.fake_quantize_dequantize_abs_max(leaf([1]), 17)
    with pytest.raises(TypeError, match="in_scale must be float32, got int64"):
        ops.fake_quantize_dequantize_moving_average_abs_max(leaf([1]), STEP)


def test_an_option_from_a_later_version_is_refused():
    with pytest.raises(ValueError, match=r"unknown option 'dither=1'.*upgrade"):
        _plugin.run("fake_quantize_abs_max", "bit_length=8;dither=1", X)


def test_another_version_of_paddle_is_told_how_to_rebuild(monkeypatch):
    monkeypatch.setattr(paddle.version, "full_version", "9.9.9")
    with pytest.raises(ImportError, match=r"built for Paddle 3\..*9\.9\.9.*--no-build-isolation"):
        _plugin.load(Path(_core.__file__).parent / "paddle")


def test_a_build_without_the_plugin_is_told_how_to_rebuild(tmp_path):
    with pytest.raises(ImportError, match=r"without its Paddle plugin.*pip install"):
        _plugin.load(tmp_path)
