"""Paddle's own operators on our kernels. The expected values are Paddle's, from before the swap."""

from contextlib import contextmanager

import fakequant.paddle as fqp
import numpy as np
import paddle
import pytest
from paddle import _C_ops, _legacy_C_ops, nn
from paddle.jit.sot.utils import min_graph_size_guard
from paddle.nn.quant import quant_layers
from paddle.nn.quant.format import LinearDequanter, LinearQuanter
from paddle.quantization.quanters import FakeQuanterWithAbsMaxObserver
from paddle_plugin.helpers import (
    array,
    as_list,
    assert_same,
    builtin_average_scale,
    builtin_linear,
    images,
    leaf,
    quantized,
    small_network,
    tensor,
    train,
)
from support import varied

INF = float("inf")


@contextmanager
def accelerated():
    fqp.accelerate()
    try:
        yield
    finally:
        fqp.accelerate(False)


def both_ways(function):
    expected = function()
    with accelerated():
        return function(), expected


def finite(outputs):
    return all(np.isfinite(array(output)).all() for output in as_list(outputs))


def one():
    return tensor([1])


def rows(x):
    return tensor(np.arange(1, x.shape[0] + 1), np.float32)


def average(name, x, is_test=False):
    state = (None, None) if is_test else (tensor([0.7]), tensor([1.9]))
    outputs = getattr(_C_ops, name)(x, one(), *state, 0.8, 5, is_test, 0)
    return outputs[:1] if is_test else outputs


def graph_linear(x):
    def quantize(x, scale):
        arguments = 0, 8, -128, 448, 0, True, False
        return _C_ops.quantize_linear(x, scale, 0 * scale, scale[:1], scale[:1], *arguments)[0]

    return paddle.jit.to_static(quantize, full_graph=True)(x, 448 * rows(x))


# Paddle's outputs are not all finite on the value beside each call, and ours are.
CALLS = {
    "abs_max": (INF, lambda x: _C_ops.fake_quantize_abs_max(x, 6, 0)),
    "abs_max_values": (INF, lambda x: _C_ops.fake_quantize_dequantize_abs_max(x, 6, 1)),
    "channel": (INF, lambda x: _C_ops.fake_channel_wise_quantize_abs_max(x, 4, 1, 1, False)),
    "channel_values": (
        INF,
        lambda x: _C_ops.fake_channel_wise_quantize_dequantize_abs_max(x, 4, 0, 1),
    ),
    "average": (INF, lambda x: average("fake_quantize_moving_average_abs_max", x)),
    "average_values": (
        INF,
        lambda x: average("fake_quantize_dequantize_moving_average_abs_max", x),
    ),
    "average_scale": (INF, lambda x: builtin_average_scale(x, one(), tensor([1.9]), 0.8)[1:]),
    "range": (
        INF,
        lambda x: _C_ops.fake_quantize_range_abs_max(
            x, tensor([0]), tensor([0], np.int64), 1, 7, False, 1
        ),
    ),
    "dequantize": (3e38, lambda x: _C_ops.fake_dequantize_max_abs(x, tensor([3]), 31.0)),
    "channel_dequantize": (
        3e38,
        lambda x: _C_ops.fake_channel_wise_dequantize_max_abs(x, [3 * rows(x)], [6], 0, 1),
    ),
    "product_dequantize": (
        3e38,
        lambda x: _C_ops.fake_channel_wise_dequantize_max_abs(
            x, [3 * rows(x.T), tensor([0.7])], [8, 5], 0, 1
        ),
    ),
    "quantize_linear": (
        470,
        lambda x: builtin_linear("quantize_linear", x, tensor([448]), quant_axis=-1, qmax=448),
    ),
    "dequantize_linear": (
        3e38,
        lambda x: builtin_linear("dequantize_linear", x, 3 * rows(x), quant_axis=0, qmax=31),
    ),
    "graph_linear": (470, graph_linear),
}
each_call = pytest.mark.parametrize("name", CALLS)


def ordinary(shape=(5, 37)):
    return np.random.default_rng(0).normal(0, 3, shape).astype(np.float32)


@each_call
def test_ordinary_data_gives_paddles_bits(name):
    x = tensor(ordinary((37, 5))).T
    assert_same(*both_ways(lambda: CALLS[name][1](x)))


@each_call
def test_our_kernel_runs_until_it_is_undone(name):
    value, call = CALLS[name]
    values = ordinary()
    values[0, 1] = value
    ours, theirs = both_ways(lambda: call(tensor(values)))
    assert finite(ours)
    assert not finite(theirs)
    assert not finite(call(tensor(values)))


def runs_ours(function=lambda x: _C_ops.fake_quantize_dequantize_abs_max(x, 8, 1)[0]):
    return finite(function(tensor([1, INF])))


def test_one_call_undoes_any_number():
    fqp.accelerate(False)
    assert not runs_ours()
    with accelerated():
        fqp.accelerate(True)
        assert runs_ours()
    assert not runs_ours()
    with pytest.raises(TypeError, match="enabled"):
        fqp.accelerate("no")
    assert not runs_ours()


def test_a_program_follows_the_switch_only_if_it_first_ran_accelerated():
    def program():
        def quantize(x):
            return _C_ops.fake_quantize_dequantize_abs_max(x, 8, 1)[0]

        return paddle.jit.to_static(quantize, full_graph=True)

    early, late = program(), program()
    assert not runs_ours(early)
    with accelerated():
        assert runs_ours(late)
        assert not runs_ours(early)
    assert not runs_ours(late)
    with accelerated():
        assert runs_ours(late)


@pytest.mark.parametrize("kind", ["quantize", "quantize_dequantize"])
def test_is_test_leaves_the_state_unallocated(kind):
    operator = getattr(_C_ops, f"fake_{kind}_moving_average_abs_max")
    x = tensor(ordinary())
    ours, theirs = both_ways(lambda: operator(x, tensor([2]), None, None, 0.9, 8, True, 1))
    assert_same(ours[0], theirs[0])
    assert [out._is_initialized() for out in ours] == [out._is_initialized() for out in theirs]


def test_outputs_may_be_the_inputs():
    def in_place():
        x, scale, accum, state = tensor(ordinary()), one(), tensor([0.7]), tensor([1.9])
        _legacy_C_ops.fake_quantize_dequantize_moving_average_abs_max(
            x, scale, accum, state, x, scale, state, accum, "moving_rate", 0.8
        )
        y, scales = tensor(ordinary()), paddle.zeros([5])
        _legacy_C_ops.fake_channel_wise_quantize_dequantize_abs_max(y, y, scales, "quant_axis", 0)
        return x, scale, accum, state, y, scales

    ours, theirs = both_ways(in_place)
    assert_same(ours, theirs)
    assert not np.array_equal(array(ours[0]), ordinary())


def test_the_window_persists_in_a_program_of_the_old_kind():
    def run():
        with paddle.pir_utils.OldIrGuard():
            program, scope = paddle.static.Program(), paddle.static.Scope()
            with paddle.static.program_guard(program):
                x, step = paddle.static.data("x", [2]), paddle.static.data("step", [1], "int64")
            block, state = program.global_block(), {}
            for name, size in ("scale", 1), ("window", 3):
                state[name] = block.create_var(name=name, shape=[size], persistable=True)
                scope.var(name).get_tensor().set(np.zeros(size, np.float32), paddle.CPUPlace())
            out = block.create_var(name="out")
            block.append_op(
                type="fake_quantize_range_abs_max",
                inputs={"X": x, "InScale": state["scale"], "Iter": step},
                outputs={"Out": out, "OutScale": state["scale"], "OutScales": state["window"]},
                attrs={"window_size": 3},
            )
            executor, results = paddle.static.Executor(paddle.CPUPlace()), []
            for index, largest in enumerate([9, 1, 2, 3, 2, 1, 0.5, INF]):
                feed = {"x": np.float32([largest, 0.3]), "step": np.int64([index])}
                results.append(executor.run(program, feed, [out, *state.values()], scope=scope))
        return [[tensor(value) for value in values] for values in results]

    ours, theirs = both_ways(run)
    assert_same(ours[:-1], theirs[:-1])
    assert (finite(ours[-1]), finite(theirs[-1])) == (True, False)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: _C_ops.fake_quantize_dequantize_abs_max(x, 8, 2),
        lambda x: _C_ops.fake_dequantize_max_abs(x, tensor([-2]), 127.0),
        lambda x: _C_ops.fake_quantize_dequantize_moving_average_abs_max(
            x, one(), one(), one(), 1.5, 8, False, 1
        ),
        lambda x: builtin_linear("quantize_linear", x, one(), quant_axis=-1, qmax=2**23 - 1),
        lambda x: builtin_linear("quantize_linear", x, one(), quant_axis=-1, only_observer=True),
        lambda x: builtin_linear("dequantize_linear", x, tensor([3], np.float64), quant_axis=-1),
    ],
    ids=["round_type", "negative_scale", "rate", "24_bits", "only_observer", "float64_scale"],
)
def test_paddle_takes_the_calls_that_we_refuse(call):
    x = tensor(ordinary())
    assert_same(*both_ways(lambda: call(x)))


def test_bad_calls_raise():
    x = tensor(ordinary())
    with accelerated():
        # Paddle's own kernels end the process on these two.
        with pytest.raises(ValueError, match="in_accum must be a tensor"):
            _C_ops.fake_quantize_moving_average_abs_max(x, one(), None, None, 0.9, 8, False, 1)
        with pytest.raises(ValueError, match="iter must be a tensor"):
            _C_ops.fake_quantize_range_abs_max(x, one(), None, 4, 8, False, 1)
        with pytest.raises(ValueError, match="float64"):
            _C_ops.fake_dequantize_max_abs(x, tensor([1], np.float64), 127.0)
        with pytest.raises(RuntimeError, match="number of first scale values"):
            _C_ops.fake_channel_wise_dequantize_max_abs(x, [one()], [8], 0, 1)


def test_an_empty_tensor_gives_an_empty_tensor():
    with accelerated():
        out, scale = _C_ops.fake_quantize_dequantize_abs_max(paddle.zeros([0, 3]), 8, 1)
    assert_same([out, scale], [paddle.zeros([0, 3]), [0]])


@pytest.mark.parametrize(
    "make",
    [
        lambda: quant_layers.FakeQuantAbsMax(quant_on_weight=True),
        lambda: quant_layers.FakeQuantChannelWiseAbsMax(channel_num=5, quant_on_weight=True),
        quant_layers.FakeQuantMovingAverageAbsMax,
        quant_layers.MovingAverageAbsMaxScale,
    ],
    ids=["abs_max", "channel", "average", "average_scale"],
)
def test_paddles_layers(make):
    def run():
        layer, results = make(), []
        for step, mode in enumerate([layer.train, layer.train, layer.eval]):
            mode()
            x = leaf(varied((5, 37), key=step))
            out = layer(x)
            out.square().sum().backward()
            results += [out, x.grad, *(value.clone() for value in layer.state_dict().values())]
        return results

    assert_same(*both_ways(run))


@pytest.mark.parametrize("full_graph", [None, True, False], ids=["eager", "ast", "sot"])
def test_training_gives_paddles_bits(full_graph):
    def run():
        quanter = FakeQuanterWithAbsMaxObserver()
        model = quantized(small_network(), quanter, quanter)
        if full_graph is not None:
            model = paddle.jit.to_static(model, full_graph=full_graph)
        state = [value.clone() for value in train(model).state_dict().values()]
        poisoned = array(images())
        poisoned[0, 0, 0, 0] = INF
        model(tensor(poisoned))
        return state, finite(list(model.state_dict().values()))

    with min_graph_size_guard(0):
        (ours, we_survive), (theirs, paddle_survives) = both_ways(run)
    assert_same(ours, theirs)
    assert (we_survive, paddle_survives) == (True, False)


@pytest.mark.parametrize(("scales", "axis"), [(2.5, None), ([1.0, 2.0, 3.0, 4.0, 5.0], 0)])
def test_converted_layers_give_paddles_bits(scales, axis):
    arguments = scales, np.zeros_like(scales), axis, 6
    layer = nn.Sequential(LinearQuanter(*arguments), LinearDequanter(*arguments))
    assert_same(*both_ways(lambda: layer(tensor(ordinary()))))
