"""Models saved with our operators, in Paddle's predictor as it ships and after jit.load."""

from pathlib import Path

import fakequant as fq
import fakequant.paddle as fqp
import numpy as np
import paddle
import pytest
from fakequant.paddle import ops
from paddle import inference, nn
from paddle_plugin.helpers import array, assert_same, save_and_load, tensor
from support import assert_same_bits, varied

FIXTURES = Path(__file__).parents[1] / "fixtures"


def predictor_of(path):
    """A function from an array to the list of the outputs."""
    config = inference.Config(f"{path}.json", f"{path}.pdiparams")
    config.disable_glog_info()
    predictor = inference.create_predictor(config)

    def predict(x):
        predictor.get_input_handle(predictor.get_input_names()[0]).copy_from_cpu(x)
        predictor.run()
        return [predictor.get_output_handle(n).copy_to_cpu() for n in predictor.get_output_names()]

    return predict


def whole_numbers(shape, key=0):
    """Their sums are exact in any order, so oneDNN's convolution gives the eager one's bits."""
    return np.random.default_rng(key).integers(-4, 5, shape).astype(np.float32)


class AfterConvolution(nn.Layer):
    def __init__(self, kind, data_format):
        super().__init__()
        # Not a whole number of oneDNN's blocks of channels, which it pads.
        self.convolution = kind(3, 20, 2, data_format=data_format, bias_attr=False)
        self.convolution.weight.set_value(whole_numbers(self.convolution.weight.shape))
        self.axis = data_format.index("C")
        self.layer = fqp.FakeQuantize(f"int4:axis={self.axis}", "running_max")

    def forward(self, x):
        h, axis = self.convolution(x), self.axis
        one, ranges = paddle.ones([1]), paddle.arange(1, 21, dtype="float32")
        return [
            self.layer(h),
            fq.cast(h, "float4_e2m1fn"),
            fq.fake_quantize(h, "int3:axis=2"),
            fq.fake_quantize(h, f"int4:axis={axis},block=4"),
            fq.fake_quantize(h, "mxfp4"),
            # Scales can come from oneDNN too.
            fq.fake_quantize(h, "int8:block=1", scale=nn.functional.relu(h) + 1),
            fq.dequantize(fq.quantize(h, f"uint4:axis={axis},symmetric=false")),
            fq.quantize_gradient(h, "int4"),
            ops.fake_channel_wise_quantize_abs_max(h, quant_axis=axis)[1],
            ops.fake_quantize_dequantize_abs_max(h)[0],
            ops.moving_average_abs_max_scale(h, one, one)[0],
            ops.quantize_linear(h, ranges, None, quant_axis=axis)[0],
            # The predictor folds these into constants, though they have empty outputs.
            fq.dequantize(fq.quantize(self.convolution.weight, "int3")),
            ops.quantize_linear(self.convolution.weight, ranges, None)[0],
        ]


@pytest.mark.parametrize(
    ("kind", "data_format", "shape"),
    [
        (nn.Conv1D, "NCL", [3, 7]),
        (nn.Conv2D, "NHWC", [5, 7, 3]),
        (nn.Conv2D, "NCHW", [3, 5, 7]),
        (nn.Conv3D, "NDHWC", [3, 4, 5, 3]),
        (nn.Conv3D, "NCDHW", [3, 3, 4, 5]),
    ],
)
def test_the_predictor_hands_our_operators_a_convolutions_result(
    kind, data_format, shape, tmp_path
):
    model = AfterConvolution(kind, data_format)
    model(tensor(whole_numbers([2, *shape])))
    model.eval()
    save_and_load(model, tmp_path, [None, *shape])
    predict = predictor_of(tmp_path / "model")
    for batch in 1, 3:
        x = whole_numbers([batch, *shape], batch)
        for index, (got, eager) in enumerate(zip(predict(x), model(tensor(x)), strict=True)):
            np.testing.assert_array_equal(got, array(eager), f"output {index}", strict=True)


@pytest.mark.parametrize(
    ("scheme", "observer"),
    [
        ("int4", "moving_average"),
        ("uint4:axis=1,symmetric=false", "window"),
        ("nvfp4", "running_max"),
        ("int4:rounding=stochastic", "learned"),
        ("int4:block=8,rounding=stochastic", "dynamic"),
    ],
)
def test_a_model_saved_in_training_mode_evaluates(scheme, observer, tmp_path):
    model = nn.Sequential(fqp.FakeQuantize(scheme, observer, window_size=2))
    model(tensor(varied((4, 16))))
    loaded, predict = save_and_load(model, tmp_path, [None, 16]), predictor_of(tmp_path / "model")
    model.eval()
    for size in 30, 1:
        x = size * varied((5, 16), key=size)
        assert_same(loaded(tensor(x)), model(tensor(x)))
        assert_same_bits(predict(x)[0], array(model(tensor(x))))


class Branching(nn.Layer):
    def __init__(self):
        super().__init__()
        self.layer = fqp.FakeQuantize("int4:rounding=stochastic", "running_max")

    def forward(self, x):
        if x.abs().sum() > 0:
            x = self.layer(x)
        return x


def test_a_layer_in_a_branch_trains_until_it_is_saved(tmp_path):
    model = paddle.jit.to_static(Branching(), full_graph=True)
    model(tensor([7, 0]))
    loaded, predict = save_and_load(model, tmp_path, [None]), predictor_of(tmp_path / "model")
    x = np.float32([100] + [2.25] * 50)
    assert_same(loaded(tensor(x)), [7] + [2] * 50)
    assert predict(x)[0].tolist() == [7] + [2] * 50


def test_a_graph_that_is_not_saved_rounds_at_random():
    layer = fqp.FakeQuantize("int2:rounding=stochastic", "running_max")
    traced = paddle.jit.to_static(nn.Sequential(layer), full_graph=True)
    x = tensor([1] + [0.25] * 4000)
    first, second = traced(x)[1:], traced(x)[1:]
    assert not first.equal_all(second)
    assert first.mean().item() == pytest.approx(0.25, abs=0.04)


def test_a_stored_model_that_was_saved_in_training_mode_evaluates():
    """Its quantizer is int4, and has seen a largest magnitude of 7."""
    loaded = paddle.jit.load(str(FIXTURES / "paddle_training_model"))
    for _ in range(2):
        levels, rounded = loaded(tensor([[100, 2.75, -1.25]]))
        assert_same([levels, rounded], [[[7, 3, -1]], [[7, 3, -1]]])
