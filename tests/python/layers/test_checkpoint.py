"""What a state_dict keeps, what it refuses, and averages of it."""

import copy

import fakequant.paddle as fqp
import numpy as np
import paddle
import pytest
import safetensors.torch
import torch
from layers.frameworks import (
    PADDLE,
    TORCH,
    each_framework,
    images,
    network,
    normal,
    state_of,
    with_quanters,
)
from paddle.quantization import QAT
from support import assert_same_bits

OBSERVERS = ["moving_average", "running_max", "window", "learned"]


def prepared(f):
    return f.q.prepare(network(f), "int4:axis=out", "int4")


def with_switches(f, model):
    f.q.calibrate(model, [images(f)], "mse", weight_method="mse", progress=False)
    f.q.freeze_observers(model[0], False)
    f.q.freeze_observers(model[0])
    f.q.enable_quantization(model[3], False)
    return model


def assert_behaves_alike(f, model, other):
    for step, mode in enumerate(["eval", "train", "eval"]):
        x = images(f, step, size=3)
        assert_same_bits(*(f.array((getattr(each, mode)(), each(x))[1]) for each in (other, model)))
    assert state_of(f, other) == state_of(f, model)


@each_framework
def test_a_checkpoint_sets_every_switch_both_ways(f, tmp_path):
    model, other = with_switches(f, prepared(f)), prepared(f)
    f.reload(model, other, tmp_path / "state")
    assert_behaves_alike(f, model, other)
    assert other[0].input_quantizer.frozen and not other[3].weight_quantizer.enabled
    model = prepared(f)
    f.reload(model, other, tmp_path / "state")
    assert_behaves_alike(f, model, other)


def test_switches_survive_safetensors_and_a_meta_model(tmp_path):
    model = with_switches(TORCH, prepared(TORCH))
    safetensors.torch.save_model(model, tmp_path / "state")
    other = TORCH.q.prepare(network(TORCH).to("meta"), "int4:axis=out", "int4")
    other.load_state_dict(safetensors.torch.load_file(tmp_path / "state"), assign=True)
    assert_behaves_alike(TORCH, model, other)


def test_quanters_keep_their_switches(tmp_path):
    model, other = (with_quanters(fqp.Quanter, QAT) for _ in range(2))
    PADDLE.reload(with_switches(PADDLE, model), other, tmp_path / "state")
    assert_behaves_alike(PADDLE, model, other)


@pytest.mark.parametrize(
    "build", [lambda: prepared(PADDLE), lambda: with_quanters(fqp.Quanter, QAT)]
)
def test_paddles_high_level_model_keeps_ranges_and_switches(build, tmp_path):
    model, other = with_switches(PADDLE, build()), build()
    paddle.Model(model).save(str(tmp_path / "state"))
    paddle.Model(other).load(str(tmp_path / "state"))
    assert_behaves_alike(PADDLE, model, other)


def test_a_loader_that_would_miss_a_weights_range_is_refused():
    state = with_switches(PADDLE, prepared(PADDLE)).state_dict()
    with pytest.raises(ValueError, match=r"calibrated range.*set_state_dict"):
        for name, entry in prepared(PADDLE).state_dict().items():
            entry.set_value(state[name])


def test_an_average_keeps_a_quanters_role():
    model, other = (with_quanters(fqp.Quanter, QAT) for _ in range(2))
    model(images(PADDLE))
    state = model.state_dict()
    PADDLE.load(other, {name: each.numpy() * 0.999999 for name, each in state.items()})
    assert other[0].activation_quanter.role.tolist() == [2, 4]


@each_framework
def test_a_float_checkpoint_loads_where_no_range_is_kept(f):
    model = f.q.prepare(network(f), "int4", "mxfp4")
    f.q.enable_quantization(model[0], False)
    f.load(model, network(f).state_dict())
    assert not model[0].weight_quantizer.enabled


@each_framework
@pytest.mark.parametrize("source", OBSERVERS)
@pytest.mark.parametrize("target", OBSERVERS)
def test_another_observer_or_window_takes_the_range(f, source, target):
    layer = f.q.FakeQuantize("int4:axis=0", source, window_size=5)
    for x in [4, 1], [2, 3]:
        layer(f.tensor(x))
    f.assign(layer.range, [6, 7]) if source == "learned" else None
    other = f.q.FakeQuantize("int4:axis=0", target, window_size=2)
    f.load(other, layer.state_dict())
    expected = f.array(layer.range)
    assert_same_bits(f.array(other.range), expected)
    other(f.tensor(expected))
    np.testing.assert_allclose(f.array(other.range), expected, rtol=1e-6)


@each_framework
@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("range", [-1, 2], "range is negative or not finite"),
        ("history", [[np.nan, 2]], "history is negative or not finite"),
        ("range", [1, 2, 3], r"range must have shape \(2,\)"),
        ("_extra_state", [3, 1, 1, 1, 0, 0, 0], "needs a newer fakequant"),
        ("_extra_state", [2, 9, 1, 1, 0, 0], "damaged"),
    ],
)
def test_damaged_state_changes_nothing(f, name, values, message):
    source, layer = (f.q.FakeQuantize("int8:axis=0") for _ in range(2))
    source(f.tensor([1, 2]))
    source.frozen = True
    layer(f.tensor([5, 6]))
    before, state = state_of(f, layer), {**source.state_dict(), name: f.tensor(values)}
    if f is TORCH:
        with pytest.raises(RuntimeError, match=message):
            layer.load_state_dict(state)
    else:
        with pytest.warns(UserWarning, match=message):
            assert sorted(layer.set_state_dict(state)[0]) == sorted(state)
    assert state_of(f, layer) == before and not layer.frozen


@each_framework
@pytest.mark.parametrize("observer", OBSERVERS)
@pytest.mark.parametrize("scheme", ["int8", "uint8"])
def test_an_average_that_began_before_any_data_has_the_models_range(f, observer, scheme):
    layer, x = f.q.FakeQuantize(scheme, observer, window_size=3), f.tensor(normal(50))
    average = copy.deepcopy(layer)
    for _ in range(20):
        layer(x)
        for ours, theirs in zip(
            *(each.state_dict().values() for each in (average, layer)), strict=True
        ):
            f.assign(ours, 0.999 * f.array(ours) + 0.001 * f.array(theirs))
    loaded = f.q.FakeQuantize(scheme, observer, window_size=3)
    f.load(loaded, average.state_dict())
    for each in layer, average, loaded:
        each.eval()
    for each in average, loaded:
        np.testing.assert_allclose(f.array(each(3 * x)), f.array(layer(3 * x)), rtol=1e-5)


@pytest.mark.parametrize("on_step", [False, True])
@pytest.mark.parametrize("observer", ["running_max", "learned"])
def test_state_that_another_tool_has_cast_or_moved_still_trains(observer, on_step):
    """As FSDP and accelerate do it, without asking the layer."""
    layer = TORCH.q.FakeQuantize("int8", observer)
    layer(torch.tensor([2.0]))
    optimizer = TORCH.sgd([torch.zeros(1)])
    if on_step:
        TORCH.q.update_on_step(layer, optimizer)
    layer.pending = layer.pending.to("meta")
    for each in *layer.buffers(), *layer.parameters():
        each.data = each.data.bfloat16()
    y = layer(torch.tensor([1, 4], dtype=torch.bfloat16, requires_grad=True))
    y.sum().backward()
    optimizer.step()
    assert y.tolist()[1] == layer.range.item() == (4 if observer == "running_max" else 2)
    assert {each.dtype for each in layer.buffers()} == {torch.float32}
