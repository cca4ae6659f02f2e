"""The operators and layers under to_static, jit.save and jit.load."""

import json

import fakequant.paddle as fqp
import numpy as np
import paddle
import pytest
from fakequant.paddle import ops
from paddle import nn
from paddle.jit.sot.utils import min_graph_size_guard
from paddle.quantization import PTQ
from paddle_plugin.helpers import (
    array,
    assert_same,
    every_operator,
    images,
    leaf,
    quantized,
    save_and_load,
    small_network,
    tensor,
    train,
)
from support import run_python, varied

each_tracer = pytest.mark.parametrize("full_graph", [True, False], ids=["ast", "sot"])


@pytest.fixture(autouse=True)
def trace_small_graphs():
    """Otherwise the bytecode tracer runs short functions eagerly, and nothing would be tested."""
    with min_graph_size_guard(0):
        yield


class EveryOperator(nn.Layer):
    def forward(self, x):
        # Copies, since a saved graph drops an output that repeats another.
        return [output.clone() for outputs in every_operator(x).values() for output in outputs]


@each_tracer
def test_every_operator_under_to_static(full_graph):
    traced = paddle.jit.to_static(EveryOperator(), full_graph=full_graph)
    for key in range(2):
        x = tensor(varied((4, 19), key=key))
        assert_same(traced(x), EveryOperator()(x))


def test_every_operator_after_saving_with_an_open_length(tmp_path):
    loaded = save_and_load(EveryOperator(), tmp_path, [4, None])
    for length in 1, 33:
        x = tensor(varied((4, length)))
        assert_same(loaded(x), EveryOperator()(x))


@pytest.mark.parametrize("dtype", ["float16", "float64"])
def test_a_graph_knows_each_shape_and_dtype(dtype):
    eager = EveryOperator()(paddle.ones([4, 7], dtype))
    traced = paddle.jit.to_static(
        EveryOperator(), [paddle.static.InputSpec([4, 7], dtype)], full_graph=True
    )
    described = [(list(out.shape), out.dtype) for out in traced.forward.outputs]
    assert described == [(list(out.shape), out.dtype) for out in eager]


@each_tracer
def test_gradients_under_to_static(full_graph):
    def function(x, one):
        x = ops.fake_quantize_dequantize_abs_max(2 * x)[0]
        x = ops.fake_channel_wise_quantize_dequantize_abs_max(x.T)[0]
        x = ops.fake_quantize_dequantize_moving_average_abs_max(x, one, one, one)[0]
        x, scale, _, _ = ops.moving_average_abs_max_scale(x, one, one)
        return x + ops.fake_quantize_abs_max(x)[0] * scale

    x, upstream = leaf(varied((3, 5))), tensor(varied((5, 3)))
    paddle.jit.to_static(function, full_graph=full_graph)(x, tensor([1])).backward(upstream)
    assert_same(x.grad, 2 * upstream.T)


@each_tracer
@pytest.mark.parametrize("observer", [None, "running_max", "window"])
def test_training_under_to_static_equals_eager_training(observer, full_graph):
    def build():
        activation = fqp.Quanter("int4:axis=in", observer, window_size=2)
        return quantized(small_network(), activation, fqp.Quanter("int8:axis=out"))

    eager = train(build(), 4)
    traced = train(paddle.jit.to_static(build(), full_graph=full_graph), 4)
    for name, expected in eager.state_dict().items():
        actual = array(traced.state_dict()[name])
        # Paddle's own operators may round differently in a graph.
        np.testing.assert_allclose(actual, array(expected), 1e-4, 1e-6, err_msg=name, strict=True)
    eager.eval()
    traced.eval()
    np.testing.assert_allclose(array(traced(images(9))), array(eager(images(9))), 1e-4, 1e-5)


def test_two_calls_in_one_graph_update_in_order():
    class Twice(nn.Layer):
        def __init__(self):
            super().__init__()
            self.quanter = fqp.Quanter("int4", "window", window_size=2)._instance(nn.ReLU())

        def forward(self, x):
            return self.quanter(x) + self.quanter(3 * x)

    results = []
    for layer in Twice(), paddle.jit.to_static(Twice(), full_graph=True):
        for size in 9, 1:
            x = leaf(size * varied((40,)))
            y = layer(x)
            y.sum().backward()
        results.append([y, x.grad, layer.quanter.scales()])
    assert_same(*results)


@each_tracer
def test_an_observer_records_under_to_static(full_graph):
    model = small_network()
    model.eval()
    model = quantized(model, fqp.Observer("int8"), fqp.Observer("int8"), PTQ)
    paddle.jit.to_static(model, full_graph=full_graph)(images())
    assert_same(model[0].activation_quanter.scales(), images().abs().max()[None])


def test_a_saved_model_with_our_operators_loads_in_another_process(tmp_path):
    model = train(quantized(small_network(), fqp.Quanter("int8"), fqp.Quanter("int4:axis=out")))
    model.eval()
    save_and_load(model, tmp_path, [None, 3, 5, 5])
    source = f"""
import paddle, fakequant.paddle
from paddle_plugin import helpers
print(paddle.jit.load({str(tmp_path / "model")!r})(helpers.images(7, 2)).tolist())
"""
    logits = np.array(json.loads(run_python(source)), np.float32)
    np.testing.assert_allclose(logits, array(model(images(7, 2))), 1e-5, 1e-6)
