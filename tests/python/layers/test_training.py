"""Training with no update_on_step: recomputation, and learned ranges."""

import copy

import fakequant.paddle as fqp
import numpy as np
import paddle
import pytest
import torch
from fakequant._layers.calls import Calls
from layers.frameworks import (
    PADDLE,
    TORCH,
    each_framework,
    gradients_of,
    images,
    network,
    normal,
    state_of,
)
from paddle.distributed.fleet.utils import recompute
from paddle.quantization import QAT, QuantConfig
from torch.utils.checkpoint import checkpoint


def plain(function, x):
    return function(x)


def recomputed(f, reentrant):
    wrapper = checkpoint if f is TORCH else recompute
    return lambda function, x: wrapper(function, x, use_reentrant=reentrant)


@each_framework
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("observer", ["moving_average", "running_max", "window", "learned"])
def test_recomputation_changes_nothing(f, observer, reentrant):
    options = {"observer": observer, "weight_observer": observer, "window_size": 2}

    def train(call):
        model = f.q.prepare(network(f), "int4", "uint4", **options)
        model(images(f, 9))
        f.assign(model[0].weight, 2 * f.array(model[0].weight))
        found = []
        for step in range(2):
            # In the order of a pipeline, whose backward passes come first in, first out.
            xs = [images(f, step, size) for size in (1, 3, 2)]
            for y in [call(model, x) for x in xs]:
                y.square().sum().backward()
            found += [f.array(x.grad).tolist() for x in xs]
        return found, state_of(f, model), gradients_of(f, model)

    assert train(recomputed(f, reentrant)) == train(plain)


@each_framework
def test_a_segment_that_calls_a_layer_again_on_the_same_input(f):
    def train(call):
        layer, x = f.q.FakeQuantize("int4"), f.tensor(normal(40), grad=True)
        first = f.q.FakeQuantize("int8")
        layer(f.tensor([0.1]))

        def block(x):
            return first(x).square() + 2 * layer(x).square() + 3 * layer(x).square()

        call(block, x).sum().backward()
        return f.array(x.grad), f.array(layer.range)

    for ours, theirs in zip(train(recomputed(f, False)), train(plain), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-6)


@each_framework
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
def test_a_call_of_any_dtype_is_known_again(f, dtype):
    def train(call):
        layer = f.q.FakeQuantize("int4")
        xs = [f.tensor(size * normal(300), True, dtype) for size in (1, 9)]
        for y in [call(lambda x: layer(x).float().square(), x) for x in xs]:
            y.sum().backward()
        return [f.array(x.grad).tolist() for x in xs]

    assert train(recomputed(f, True)) == train(plain)


@each_framework
def test_calls_on_almost_only_zeros_are_told_apart(f):
    def train(call):
        layer, values = f.q.FakeQuantize("int4"), np.zeros((8, 1000))
        values[3, 17], values[2, 5] = 1, 0.3
        xs = [f.tensor(size * values, grad=True) for size in (1, 3, 9)]
        for y in [call(lambda x: layer(x).square(), x) for x in xs]:
            y.sum().backward()
        return [f.array(x.grad).tolist() for x in xs]

    assert train(recomputed(f, False)) == train(plain)


@each_framework
def test_the_sample_that_stands_for_a_gpus_input_finds_its_call(f):
    sample = torch.tensor if f is TORCH else paddle.to_tensor
    calls, hashes = Calls(), [2**62, 2**62 + 1, -5]
    for index, value in enumerate(hashes[:2]):
        calls.note(sample(value), (index, None))
    assert [calls.recall(sample(value)) for value in hashes] == [(0, None), (1, None), None]


@each_framework
def test_evaluation_follows_a_state_that_is_written_in_place(f):
    layer = f.q.FakeQuantize("int4")
    layer(f.tensor(np.float32([7])))
    layer.eval()
    x = f.tensor(np.float32([1.25, 14]))
    assert f.array(layer(x)).tolist() == [1, 7]
    f.assign(layer.range, np.float32([3.5]))
    assert f.array(layer(x)).tolist() == [1, 3.5]
    assert layer._settled[1]
    layer.count.zero_()
    assert f.array(layer(x)).tolist() == [2, 14]
    assert not layer._settled[1]


def test_more_calls_than_are_remembered_are_refused():
    layer = TORCH.q.FakeQuantize("int8")
    ys = [checkpoint(layer, images(TORCH, key), use_reentrant=False) for key in range(65)]
    with pytest.raises(RuntimeError, match=r"more than 64 times.*update_on_step"):
        sum(ys).sum().backward()


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.parametrize("outer", ["checkpoint", "compile"])
def test_recomputation_around_or_within_a_compiled_graph(outer, backend):
    def train(wrap):
        layer = TORCH.q.FakeQuantize("int4")
        call, found = wrap(lambda x: layer(x).square()), []
        # torch itself refuses a compiled checkpoint whose state has changed before its backward.
        for sizes in [1], [3, 2] if outer == "checkpoint" else [3]:
            xs = [images(TORCH, size=size) for size in sizes]
            sum(map(call, xs)).sum().backward()
            found += [x.grad.tolist() for x in xs]
        return found, state_of(TORCH, layer)

    def wrap(block):
        inner = torch.compile(block, backend=backend) if outer == "checkpoint" else block
        call = lambda x: checkpoint(inner, x, use_reentrant=False)  # noqa: E731
        return torch.compile(call, backend=backend) if outer == "compile" else call

    assert train(wrap) == train(lambda block: block)


def steps(f, call, optimizer, count=12, accumulated=1):
    for step in range(count):
        f.clear(optimizer)
        for _ in range(accumulated):
            call(images(f, step)).square().mean().backward()
        optimizer.step()


@each_framework
def test_a_learned_range_that_no_optimizer_holds_is_refused_until_one_does(f):
    model = network(f)
    optimizer = f.sgd(model.parameters(), 0.01)
    f.q.prepare(model, "int4", "int4", observer="learned")
    with pytest.raises(RuntimeError, match=r"no optimizer holds .*input_quantizer"):
        steps(f, model, optimizer)
    before = f.array(model[0].input_quantizer.range)
    f.q.update_on_step(model, optimizer)
    steps(f, model, optimizer)
    assert f.array(model[0].input_quantizer.range) != before


def test_a_compiled_model_and_a_quanter_are_refused_too():
    model = network(TORCH)
    optimizer = TORCH.sgd(model.parameters(), 0.01)
    TORCH.q.prepare(model, None, "int4", observer="learned")
    with pytest.raises(RuntimeError, match="no optimizer holds"):
        steps(TORCH, torch.compile(model, backend="aot_eager", fullgraph=True), optimizer)

    model, config = network(PADDLE), QuantConfig(None, None)
    optimizer = PADDLE.sgd(model.parameters(), 0.01)
    config.add_type_config(paddle.nn.Linear, fqp.Quanter("int4", "learned"))
    with pytest.raises(RuntimeError, match=r"no optimizer holds .* 3\.activation_quanter"):
        steps(PADDLE, QAT(config).quantize(model, inplace=True), optimizer)


@each_framework
@pytest.mark.parametrize("copied", [False, True])
def test_your_own_layer_and_its_copy_are_refused_too(f, copied):
    model = f.nn.Sequential(network(f), f.nn.Sequential(f.q.FakeQuantize("int4", "learned")))
    model = copy.deepcopy(model) if copied else model
    with pytest.raises(RuntimeError, match=r"no optimizer holds the learned range of 1\.0,"):
        steps(f, model, f.sgd(model[0].parameters(), 0.01))


@each_framework
def test_a_range_whose_optimizer_is_idle_is_not_refused(f):
    model = f.q.prepare(network(f), "int4", "int4", observer="learned")
    ranges = [layer.input_quantizer.range for layer in (model[0], model[3])]
    weights, idle = f.sgd([model[0].weight], 0.01), f.sgd(ranges, 0.0)
    steps(f, model, weights, count=3, accumulated=9)
    idle.step()
    assert f.array(ranges[0]) == np.abs(f.array(images(f))).max()


@each_framework
def test_an_optimizer_may_leave_out_a_whole_layer(f):
    model = f.q.prepare(network(f), "int4", "int4", observer="learned")
    steps(f, model, f.sgd(model[3].parameters(), 0.01))
    assert f.array(model[0].input_quantizer.range) == np.abs(f.array(images(f))).max()


@each_framework
def test_large_steps_round_no_channel_to_nothing(f):
    layer = f.q.prepare(f.nn.Linear(8, 32), "int4:axis=out", weight_observer="learned")
    f.assign(layer.weight, 0.01 * normal(*layer.weight.shape))
    optimizer = f.sgd([layer.weight_quantizer.range], 1.0)
    for _ in range(5):
        f.clear(optimizer)
        layer.weight_quantizer(layer.weight).abs().sum().backward()
        optimizer.step()
    layer.eval()
    kept, whole = (
        np.abs(f.array(each)).max(1 - f.out_axis)
        for each in (layer.weight_quantizer(layer.weight), layer.weight)
    )
    assert (kept >= whole / 129).all()


def test_quanters_and_prepared_layers_train_in_a_static_program():
    feed = {"x": normal(16, 8)}
    paddle.enable_static()
    try:
        main, startup = paddle.static.Program(), paddle.static.Program()
        with paddle.static.program_guard(main, startup):
            config = QuantConfig(fqp.Quanter("int8:axis=in"), fqp.Quanter("int8:axis=out"))
            first = QAT(config).quantize(paddle.nn.Sequential(paddle.nn.Linear(8, 4)), inplace=True)
            second = fqp.prepare(paddle.nn.Linear(4, 4), "int8", "int8", observer="learned")
            loss = second(first(paddle.static.data("x", [None, 8]))).square().mean()
            paddle.optimizer.SGD(0.1).minimize(loss)
        executor = paddle.static.Executor(paddle.CPUPlace())
        executor.run(startup)
        losses = [executor.run(main, feed, [loss])[0] for _ in range(3)]
        found = paddle.static.global_scope().find_var(first[0].activation_quanter.range.name)
        np.testing.assert_allclose(found.get_tensor(), np.abs(feed["x"]).max(0), rtol=1e-6)
    finally:
        paddle.disable_static()
    assert losses[2] < losses[1] < losses[0]


@each_framework
def test_each_output_of_a_grouped_transposed_convolution_has_its_own_range(f):
    layer = f.q.prepare(f.Transposed(4, 6, 2, groups=2), "int8:axis=out", weight_observer="window")
    layer(images(f))
    # The weight is (in, out / groups, ...), and output 3 g + c reads inputs 2 g and 2 g + 1.
    weight = np.abs(f.array(layer.weight))
    expected = [weight[2 * g : 2 * g + 2, c].max() for g in range(2) for c in range(3)]
    assert f.array(layer.weight_quantizer.range).tolist() == expected
