"""Siblings that share a range behave as the one layer that a server fuses them into."""

import copy

import fakequant as fq
import numpy as np
import paddle
import pytest
import torch
from layers.frameworks import TORCH, calibrated, each_framework, normal
from support import assert_same_bits

QKV = [("*.q", "*.k", "*.v")]
WIDTHS = {"q": 6, "k": 2, "v": 3}
# (out, in), of very different sizes.
WEIGHTS = {name: normal(n, 32, key=n) * 4 ** (3 - n % 4) / 64 for name, n in WIDTHS.items()}


def linear(f, weight):
    layer = f.nn.Linear(*weight.shape[::-1], **{"bias" if f is TORCH else "bias_attr": False})
    f.assign(layer.weight, weight.T if f.out_axis else weight)
    return layer


def siblings(f, sizes=(1, 1, 1)):
    class Block(f.Layer):
        def __init__(self):
            super().__init__()
            for name, weight in WEIGHTS.items():
                setattr(self, name, linear(f, weight))

        def forward(self, x):
            parts = [self.q(sizes[0] * x), self.k(sizes[1] * x), self.v(sizes[2] * x)]
            return (torch if f is TORCH else paddle).concat(parts, -1)

    return f.nn.Sequential(Block())


def fused(f):
    return f.nn.Sequential(linear(f, np.concatenate(list(WEIGHTS.values()))))


def rounded(f, *layers):
    weights = [f.array(each.weight_quantizer(each.weight)) for each in layers]
    return np.concatenate(weights, f.out_axis)


def qkv(model):
    return model[0].q, model[0].k, model[0].v


@each_framework
@pytest.mark.parametrize("observer", ["dynamic", "moving_average", "learned"])
@pytest.mark.parametrize(
    "scheme", ["int4", "uint4", "float8_e4m3fn", "int4:axis=in", "int4:axis=out", "nvfp4", "mxfp4"]
)
def test_weights_are_rounded_as_the_fused_one(f, scheme, observer):
    observer = "running_max" if (scheme, observer) == ("nvfp4", "learned") else observer
    model = f.q.prepare(siblings(f), scheme, weight_observer=observer, share=QKV)
    whole = f.q.prepare(fused(f), scheme, weight_observer=observer)
    for _ in "training", "evaluation":
        assert_same_bits(rounded(f, *qkv(model)), rounded(f, whole[0]))
        model.eval()
        whole.eval()
    assert_same_bits(rounded(f, *qkv(copy.deepcopy(model))), rounded(f, whole[0]))


@each_framework
def test_each_parent_has_a_tensor_scale_of_its_own(f):
    model = f.nn.Sequential(siblings(f)[0], siblings(f)[0])
    f.assign(model[1].k.weight, 1000 * f.array(model[1].k.weight))
    f.q.prepare(model, "nvfp4", share=QKV[0])
    expected = fq.fake_quantize(np.concatenate(list(WEIGHTS.values())), "nvfp4")
    assert_same_bits(rounded(f, *qkv(model)), expected.T if f.out_axis else expected)


@each_framework
@pytest.mark.parametrize("observer", ["moving_average", "learned"])
def test_training_follows_the_fused_layer(f, observer):
    options = {"observer": observer, "weight_observer": observer}
    models = [
        f.q.prepare(siblings(f), "int4", "uint4", share=QKV, **options),
        f.q.prepare(fused(f), "int4", "uint4", **options),
    ]
    for model in models:
        optimizer = f.sgd(model.parameters(), 0.01)
        for key in range(3):
            f.clear(optimizer)
            model(f.tensor((1 + key) * normal(4, 32, key=key))).square().mean().backward()
            optimizer.step()
    for layer in qkv(models[0]):
        for slot in "input_quantizer", "weight_quantizer":
            ours, theirs = (f.array(getattr(each, slot).range) for each in (layer, models[1][0]))
            np.testing.assert_allclose(ours, theirs, 1e-4)


@each_framework
def test_calibration_pools_the_siblings_data(f):
    model = f.q.prepare(siblings(f, (1, 3, 2)), "int4", "int8", share=QKV)
    x = normal(64, 32)
    calibrated(f, model, x, method="percentile", percentile=90, weight_method="percentile")
    for slot, parts in ("input", [x, 3 * x, 2 * x]), ("weight", WEIGHTS.values()):
        ranges = {f.array(getattr(each, f"{slot}_quantizer").range).item() for each in qkv(model)}
        expected = np.percentile(np.abs(np.concatenate(list(parts))), 90)
        assert list(ranges) == [pytest.approx(expected, 0.02)]


@each_framework
def test_evaluation_has_one_range_though_the_inputs_differ(f):
    scheme, x = "int4:arithmetic=reciprocal", normal(4, 32)
    model = f.q.prepare(siblings(f, (1, 4, 2)), "int8", scheme, share=QKV)
    model(f.tensor(x))
    model.eval()
    expected = fq.fake_quantize(x, scheme, range=4 * np.abs(x).max())
    for layer in qkv(model):
        assert_same_bits(f.array(layer.input_quantizer(f.tensor(x))), expected)


@each_framework
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"overrides": {"*.k": {"weight": "int8"}}}, r"weight's range of 0\.k \(int8.* 0\.q"),
        ({"overrides": {"*.v": {"observer": "learned"}}}, r"input's range of 0\.v"),
        ({"exclude": "*.q"}, r"0\.q \(not rounded\)"),
        ({"share": [("*.q", "*.k"), ("*.k", "*.v")]}, r"0\.k is in two groups"),
        ({"share": [("*.q", "0")]}, "no two layers under one parent"),
        ({"share": [("*.q", "*.key")]}, "matches no layer"),
    ],
)
def test_a_bad_group_names_the_layer_and_changes_nothing(f, options, message):
    model = siblings(f)
    with pytest.raises(ValueError, match=message):
        f.q.prepare(model, "int4", "int8", **{"share": QKV, **options})
    assert [type(each) for each in qkv(model)] == [f.nn.Linear] * 3
    assert not f.q.summary(model).quantized


@each_framework
def test_one_sibling_cannot_be_unprepared_alone(f):
    model = f.q.prepare(siblings(f), "nvfp4", share=QKV)
    with pytest.raises(ValueError, match="shares its range"):
        f.q.unprepare(model[0].k)


@pytest.mark.parametrize("observer", ["dynamic", "learned"])
def test_a_recomputed_block_compiles_whole(observer):
    options = {"observer": observer, "weight_observer": observer, "share": QKV}
    model, twin = (TORCH.q.prepare(siblings(TORCH), "int4", "int8", **options) for _ in range(2))
    x = TORCH.tensor(normal(4, 32), grad=True)
    compiled = torch.compile(TORCH.checkpointed, backend="aot_eager", fullgraph=True)
    y, expected = compiled(model, x), twin(x)
    assert torch.equal(y, expected)
    (y.sum() + expected.sum()).backward()
    for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad)
