"""prepare and summary on models that are hooked, offloaded, lazy, wrapped or of other classes."""

import copy
import pickle

import accelerate
import fakequant as fq
import fakequant.paddle as fqp
import fakequant.torch as fqt
import numpy as np
import paddle
import pytest
import torch
from accelerate.hooks import ModelHook, add_hook_to_module, remove_hook_from_module
from layers.frameworks import (
    PADDLE,
    TORCH,
    each_framework,
    images,
    network,
    normal,
    with_quanters,
)
from paddle.distributed.fleet.meta_parallel import ColumnParallelLinear, RowParallelLinear
from paddle.quantization import PTQ, QAT, QuantConfig
from paddle.quantization.quanters import FakeQuanterWithAbsMaxObserver
from support import assert_same_bits
from torch import nn
from torch.nn.utils import parametrize

INT2 = "int2:arithmetic=reciprocal"
FOUR = {"0.input", "0.weight", "3.input", "3.weight"}


@each_framework
def test_a_sequential_with_a_rounded_output_has_the_same_items(f):
    plain, model, x = network(f), network(f), images(f)
    items = list(model)
    f.q.prepare(model, outputs={"": INT2}, observer="dynamic")
    assert (len(model), list(model), model[-1]) == (4, items, items[-1])
    assert type(model[:-1]) is f.nn.Sequential
    assert list(model[:-1]) == items[:-1]
    for each in plain, model:
        each.append(f.nn.Tanh())
        each.insert(-1, f.nn.ReLU())
        each[5] = f.nn.Sigmoid()
        del each[1]
    assert [type(each) for each in model] == [type(each) for each in plain]
    expected = fq.fake_quantize(f.array(plain(x)), INT2)
    for each in model, copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert len(each) == 5
        assert_same_bits(f.array(each(x)), expected)
    assert type(f.q.unprepare(model)) is f.nn.Sequential
    assert_same_bits(f.array(model(x)), f.array(plain(x)))


@each_framework
def test_summary_sees_that_a_model_went_around_its_only_layer(f):
    class Reader(f.Layer):
        def __init__(self):
            super().__init__()
            self.linear = f.nn.Linear(4, 4)

        def forward(self, x):
            return x @ self.linear.weight

    model = f.q.prepare(Reader(), "int8")
    assert not f.q.summary(model).confirmed
    model(f.tensor(normal(2, 4)))
    summary = f.q.summary(model)
    assert (summary.confirmed, summary.quantized) == (True, {})
    assert summary.left == {"linear.weight": "it has not been called"}


@each_framework
def test_summary_lists_your_own_quantizers_and_a_layers_other_parameters(f):
    model = f.nn.Sequential(f.q.FakeQuantize("int4"), f.nn.Linear(2, 2))
    model[1].gain = f.nn.Linear(1, 1).weight
    model[1].inner = f.nn.Linear(1, 1)
    summary = f.q.summary(f.q.prepare(model, "int8", exclude="1.inner"))
    assert set(summary.quantized) == {"0", "1.weight"}
    assert set(summary.left) == {"1.gain", "1.inner.weight"}


@each_framework
def test_a_wrapper_of_forward_outlives_prepare(f):
    layer, x = f.nn.Linear(4, 2), f.tensor(normal(3, 4))
    expected = f.array(layer(x))
    inner = f.q.prepare(layer, "int2").forward
    layer.forward = lambda x: inner(x)
    assert_same_bits(f.array(f.q.unprepare(layer)(x)), expected)
    with pytest.raises(ValueError, match="the model is left: its forward has been replaced"):
        f.q.prepare(layer, "int2")


@each_framework
def test_a_forward_that_is_replaced_after_prepare_is_listed(f):
    model = f.q.prepare(f.nn.Sequential(f.nn.Linear(2, 2)), "int2")
    model[0].forward = abs
    assert f.q.summary(model).left == {"0.weight": "its forward has been replaced"}


def test_summary_prints_no_control_character():
    model = fqt.prepare(nn.ModuleDict({"one\r\x07": nn.Linear(1, 1)}), "int8")
    assert str(fqt.summary(model)).splitlines()[1].startswith(r"  one\r\x07.weight  int8")


def test_a_subclass_reads_the_rounded_weight_in_its_helpers():
    class Doubled(nn.Conv2d):
        @property
        def doubled(self):
            return 2 * self.weight

        def _conv_forward(self, x, weight, bias):
            self.seen = x.shape
            return super()._conv_forward(x, self.doubled, bias)

    layer, x = Doubled(4, 2, 3), images(TORCH)
    expected = nn.functional.conv2d(x, 2 * fq.fake_quantize(layer.weight, "int2"), layer.bias)
    assert torch.equal(fqt.prepare(layer, "int2")(x), expected)
    assert layer.seen == x.shape
    assert torch.equal(torch.compile(layer, fullgraph=True, backend="eager")(x), expected)


@pytest.mark.parametrize("parametrized_first", [True, False])
@pytest.mark.parametrize("unprepared_first", [True, False])
def test_parametrizations_come_and_go_in_any_order(parametrized_first, unprepared_first):
    layer, x = nn.Linear(4, 2), TORCH.tensor(normal(3, 4))
    weight = layer.weight.detach().tanh()
    steps = [
        lambda: fqt.prepare(layer, "int2"),
        lambda: parametrize.register_parametrization(layer, "weight", nn.Tanh()),
    ]
    for step in steps[:: -1 if parametrized_first else 1]:
        step()
    twin = copy.deepcopy(layer)
    rounded = nn.functional.linear(x, fq.fake_quantize(weight, "int2"), layer.bias)
    assert torch.equal(layer(x), rounded)
    assert not fqt.summary(layer).left
    steps = [
        lambda: parametrize.remove_parametrizations(layer, "weight"),
        lambda: fqt.unprepare(layer),
    ]
    for step in steps[:: -1 if unprepared_first else 1]:
        step()
    assert type(layer) is nn.Linear
    assert torch.equal(layer(x), nn.functional.linear(x, weight, layer.bias))
    if unprepared_first:
        assert torch.equal(twin(x), rounded)


def test_a_compiled_part_is_not_taken_for_one_that_is_never_called():
    class Head(nn.Module):
        def __init__(self):
            super().__init__()
            self.eager, self.inner = nn.Linear(3, 3), nn.Linear(3, 3)

        @torch.compile(backend="eager")
        def fast(self, x):
            return self.inner(x)

        def forward(self, x):
            return self.fast(self.eager(x))

    model = fqt.prepare(network(TORCH).append(Head()), "int8")
    model[3].compile(backend="eager")
    model[0] = torch.compile(model[0], backend="eager")
    model(images(TORCH))
    summary = fqt.summary(model)
    assert (summary.confirmed, summary.left) == (False, {})


def test_one_layer_of_a_transformer_is_rounded_in_inference():
    model = nn.TransformerEncoderLayer(4, 2, 4, 0.0, batch_first=True).eval()
    twin, x = copy.deepcopy(model), TORCH.tensor(normal(2, 3, 4))
    twin.linear1.weight.data = fq.fake_quantize(twin.linear1.weight.data, "int2")
    fqt.prepare(model.linear1, "int2")
    with torch.no_grad():
        torch.testing.assert_close(model(x), twin(x))


OFFLOADS = {
    "hook": lambda model, folder: add_hook_to_module(model[3], ModelHook()),
    "removed": lambda model, folder: remove_hook_from_module(
        add_hook_to_module(model[3], ModelHook())
    ),
    "cpu": lambda model, folder: accelerate.cpu_offload(model, "cpu"),
    "disk": lambda model, folder: accelerate.disk_offload(model, folder, "cpu", True),
    "dispatch": lambda model, folder: accelerate.dispatch_model(
        model, {"0": "cpu", "3": "disk"}, "cpu", offload_dir=folder, force_hooks=True
    ),
}


@pytest.mark.parametrize("offload", OFFLOADS)
@pytest.mark.parametrize("prepared_first", [True, False])
@pytest.mark.parametrize("observer", ["moving_average", "learned"])
def test_an_offloaded_model_calibrates_as_any_other(offload, prepared_first, observer, tmp_path):
    def prepare(model):
        return fqt.prepare(model, "int4:axis=out", "int4", observer=observer, outputs="3")

    model, twin, x = network(TORCH).eval(), prepare(network(TORCH).eval()), images(TORCH)
    steps = [lambda: OFFLOADS[offload](model, tmp_path), lambda: prepare(model)]
    for step in steps[:: -1 if prepared_first else 1]:
        step()
    for each in model, twin:
        fqt.calibrate(each, [normal(2, 4, 5, 5, key=1).astype("float64")], progress=False)
    assert torch.equal(model(x), twin(x))
    assert fqt.summary(model) == fqt.summary(twin)
    assert torch.equal(fqt.unprepare(model)(x), network(TORCH)(x))


def test_ranges_that_accelerate_would_not_find_are_refused():
    model = nn.Sequential(network(TORCH))
    accelerate.cpu_offload(model, "cpu", preload_module_classes=["Conv2d"])
    with pytest.raises(ValueError, match=r"0\.0 as a whole.*without preload_module_classes"):
        fqt.prepare(model, activation="int8", observer="learned")
    model = fqt.prepare(network(TORCH), activation="int8", observer="learned")
    accelerate.cpu_offload(model, "cpu", preload_module_classes=["Sequential"])
    with pytest.raises(ValueError, match="the model as a whole"):
        fqt.calibrate(model, [images(TORCH)], progress=False)


def test_torchscript_is_left_with_the_reason():
    class Scripted(torch.jit.ScriptModule):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.ones(2, 2))

    model = nn.Sequential(Scripted(), nn.Linear(2, 2))
    with pytest.raises(ValueError, match="is TorchScript"):
        fqt.prepare(model[0], "int8")
    with pytest.raises(ValueError, match="names 0, which is not called"):
        fqt.prepare(model, outputs={"0": "int8"})
    assert "TorchScript" in fqt.summary(fqt.prepare(model, "int8")).left["0.weight"]


class OneRank:
    nranks, rank = 1, 0


@pytest.mark.parametrize(
    ("build", "out_axis"),
    [
        (lambda: paddle.compat.nn.Linear(4, 3), 0),
        (lambda: ColumnParallelLinear(4, 3, has_bias=True, mp_group=OneRank), 1),
        (lambda: RowParallelLinear(4, 3, mp_group=OneRank), 1),
    ],
)
def test_paddles_other_linear_layers_are_rounded(build, out_axis, monkeypatch):
    strategy = paddle.distributed.fleet.DistributedStrategy()
    monkeypatch.setattr(paddle.distributed.fleet.fleet, "_user_defined_strategy", strategy, False)
    layer, x = build(), normal(2, 4)
    weight = fq.fake_quantize(layer.weight.numpy(), f"{INT2},axis={out_axis}")
    expected = x @ (weight if out_axis else weight.T) + layer.bias.numpy()
    y = fqp.prepare(layer, f"{INT2},axis=out")(PADDLE.tensor(x))
    np.testing.assert_allclose(y.numpy(), expected, atol=1e-6)


@pytest.mark.parametrize(("transposed", "scheme"), [(True, "axis=0"), (False, "axis=1")])
def test_a_fused_linear_has_its_channels_either_way(transposed, scheme):
    # Its own kernel needs a GPU.
    layer = paddle.incubate.nn.FusedLinear(4, 3, transpose_weight=transposed)
    assert scheme in fqp.summary(fqp.prepare(layer, "int8:axis=out")).quantized["weight"]


def test_skip_quant_leaves_a_layer_in_float():
    model, x = network(PADDLE), images(PADDLE)
    model[0].skip_quant = True
    fqp.prepare(model, "int2", "int2")
    assert_same_bits(model[0](x).numpy(), network(PADDLE)[0](x).numpy())
    assert fqp.summary(model).left == {"0.weight": "it has skip_quant=True"}


@pytest.mark.parametrize("inside_guard", [True, False])
def test_a_lazy_paddle_model_is_prepared(inside_guard):
    def prepare(layer):
        return fqp.prepare(layer, "int4:block=4", "int4:axis=in", observer="learned")

    with paddle.LazyGuard():
        layer = paddle.nn.Conv2D(4, 2, 3)
        if inside_guard:
            prepare(layer)
    if not inside_guard:
        prepare(layer)
    for parameter in layer.parameters():
        if not parameter._is_initialized():
            parameter.initialize()
    twin = paddle.nn.Conv2D(4, 2, 3)
    twin.weight.set_value(layer.weight)
    assert_same_bits(layer(images(PADDLE)).numpy(), prepare(twin)(images(PADDLE)).numpy())


def test_summary_of_paddles_own_tools_and_of_converted_models():
    own = FakeQuanterWithAbsMaxObserver()
    config = QuantConfig(None, None)
    config.add_type_config([paddle.nn.Conv2D, paddle.nn.Linear], own, own)
    prepared = fqp.prepare(network(PADDLE), "int8", "int8")
    trained, observed = with_quanters(fqp.Quanter, QAT), with_quanters(fqp.Observer, PTQ)
    for model in prepared, trained, observed:
        model(images(PADDLE))
    rounding = [fqp.convert(each) for each in (prepared, trained, observed)]
    for model in *rounding, QAT(config).quantize(network(PADDLE)):
        summary = fqp.summary(model)
        assert (set(summary.quantized), summary.left) == (FOUR, {})
    summary = fqp.summary(observed)
    assert not summary.quantized
    assert summary.left == {"0.weight": "only observed", "3.weight": "only observed"}
