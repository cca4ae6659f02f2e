"""Pinned scales are the ones that everything uses."""

import copy
import pickle
from pathlib import Path

import fakequant as fq
import numpy as np
import paddle
import pytest
import reference
import torch
from export.kinds import batch, outputs, prepared
from layers.frameworks import PADDLE, TORCH, each_framework, normal, state_of
from support import assert_same_bits

FIXTURES = Path(__file__).parents[1] / "fixtures"
WEIGHT = normal(32, 32)
SCHEMES = [
    "int4",
    "int8:axis=1",
    "uint4:block=8,axis=1,symmetric=false",
    "float8_e4m3fn:block=8x8",
    "int4:block=8,axis=1,scale_format=bfloat16",
    "mxfp4:axis=1",
    "nvfp4:axis=1",
    "q4_0:axis=1",
    "nf4:axis=1",
]


def linear(f, scheme, weight=WEIGHT, **options):
    layer = f.nn.Linear(32, 32)
    f.assign(layer.weight, weight)
    f.assign(layer.bias, np.zeros(32))
    return f.q.prepare(layer, scheme, **options)


def used(f, layer):
    """The weight that a call multiplies by."""
    y = f.array(layer(f.tensor(np.eye(32))))
    return y.T if f is TORCH else y


def pinned(f, scheme, **options):
    """To the scales of a smaller weight, with the values that they should give."""
    layer = linear(f, scheme, **options)
    scheme += ":arithmetic=paddle" * (f is PADDLE and scheme == "int4")
    scheme += ",arithmetic=paddle" * (f is PADDLE and scheme == "int8:axis=1")
    q = fq.quantize(WEIGHT * 0.7, scheme)
    given = {name: getattr(q, name) for name in ("scale", "range", "zero_point", "tensor_scale")}
    assert f.q.pin_scales(layer, {"weight": q}) is layer
    return layer, fq.fake_quantize(WEIGHT, scheme, **given)


@each_framework
@pytest.mark.parametrize("scheme", SCHEMES)
def test_calls_copies_checkpoints_and_files_use_them(f, scheme, tmp_path):
    layer, expected = pinned(f, scheme)
    unpinned = used(f, linear(f, scheme))
    assert (unpinned != expected).any()
    loaded, unpacked = linear(f, scheme, -WEIGHT), linear(f, scheme, -WEIGHT)
    f.reload(layer, loaded, tmp_path / "checkpoint")
    f.q.save_packed(layer, tmp_path / "packed")
    f.q.load_packed(unpacked, tmp_path / "packed")
    assert set(fq.load_packed(tmp_path / "packed")) == {"weight", "bias"}
    for each in layer, loaded, unpacked, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)):
        for mode in each.train, each.eval:
            mode()
            np.testing.assert_array_equal(used(f, each), expected)
        assert f.q.summary(each).quantized["weight"].endswith("pinned")

    f.load(loaded, linear(f, scheme).state_dict())
    f.q.unpin_scales(layer)
    for each in layer, loaded:
        np.testing.assert_array_equal(used(f, each), unpinned)
        assert list(each.state_dict()) == list(linear(f, scheme).state_dict())


@each_framework
@pytest.mark.parametrize("observer", ["dynamic", "moving_average", "learned"])
def test_training_and_calibration_move_the_weight_and_not_the_scales(f, observer):
    layer = linear(f, "int4:block=32", activation="int8", weight_observer=observer)
    f.q.pin_scales(layer, {"weight": {"scale": 0.25}})
    before, optimizer = state_of(f, layer.weight_quantizer), f.sgd(layer.parameters(), 0.01)
    layer(f.tensor(normal(4, 32))).sum().backward()
    optimizer.step()
    f.q.calibrate(layer, [f.tensor(normal(4, 32))], progress=False)
    assert state_of(f, layer.weight_quantizer) == before
    weight = f.array(layer.weight)
    np.testing.assert_array_equal(weight == WEIGHT, (WEIGHT >= 1.875) | (WEIGHT < -2.125))
    layer.input_quantizer.enabled = False
    f.assign(layer.bias, np.zeros(32))
    np.testing.assert_array_equal(
        used(f, layer), reference.fake_quantize(weight, "int4", scale=0.25)
    )


@each_framework
def test_a_cast_leaves_their_bits(f):
    layer, _ = pinned(f, "nvfp4:axis=1")
    before = state_of(f, layer.weight_quantizer)
    assert state_of(f, f.narrow(layer).weight_quantizer) == before


@each_framework
def test_a_compiled_graph_follows_them(f):
    layer = linear(f, "int4:block=32")
    if f is TORCH:
        graph = torch.compile(layer, fullgraph=True, backend="aot_eager")
    else:
        graph = paddle.jit.to_static(layer, full_graph=True)
    for scale in None, 0.25, 0.5:
        if scale:
            f.q.pin_scales(layer, {"weight": {"scale": scale}})
        scheme = f"int4:block=32,axis={1 - f.out_axis}"
        expected = reference.fake_quantize(WEIGHT, scheme, scale=scale)
        np.testing.assert_array_equal(used(f, graph), expected)


def test_paddles_converted_model_has_them():
    layer, expected = pinned(PADDLE, "int8:axis=1")
    np.testing.assert_array_equal(used(PADDLE, PADDLE.q.convert(layer)), expected)


@each_framework
@pytest.mark.parametrize("kind", ["stacked", "siblings", "recurrent"])
@pytest.mark.parametrize("off", [False, True])
def test_a_whole_model_is_pinned_to_the_scales_that_it_has(f, kind, off, tmp_path):
    model = prepared(f, kind, "nvfp4")
    expected = outputs(f, model)
    assert_same_bits(outputs(f, f.q.pin_scales(model)), expected)
    for each in model.parameters():
        f.assign(each, 3 * f.array(each))
    f.q.enable_quantization(model, not off)
    f.q.save_packed(model, tmp_path / "packed")
    fresh = f.q.load_packed(prepared(f, kind, "nvfp4", key=1), tmp_path / "packed")
    f.q.enable_quantization(model)
    f.q.enable_quantization(fresh)
    assert_same_bits(outputs(f, fresh), expected := outputs(f, model))
    assert (outputs(f, f.q.unpin_scales(model)) != expected).any()


@each_framework
@pytest.mark.parametrize(
    ("kind", "scales", "message"),
    [
        ("stacked", {"kernel": None, "other": None}, "no quantized weight 'other'"),
        ("stacked", {"stack": [None]}, "3 experts"),
        ("stacked", {"stack": [None, None, {"tensor_scale": -1}]}, r"stack_quantizer\.2"),
        ("stacked", {"kernel": {"scale": np.ones(5), "tensor_scale": 1}}, "kernel.*shape"),
        ("stacked", {"kernel": {"scale": 1}}, "a scale and a tensor_scale"),
        ("stacked", {"kernel": fq.quantize(normal(32, 8), "mxfp4")}, "kernel.*its scheme is"),
        ("siblings", {"q.weight": None}, r"q\.weight shares its scales"),
    ],
)
def test_scales_that_do_not_fit_change_nothing(f, kind, scales, message):
    model = prepared(f, kind, "nvfp4")
    before = state_of(f, model)
    with pytest.raises(ValueError, match=message):
        f.q.pin_scales(model, scales)
    assert state_of(f, model) == before
    model(batch(f))


def test_a_checkpoint_is_refused_for_another_scheme_and_taken_in_shards():
    layer, expected = pinned(TORCH, "uint4:block=8,axis=1,symmetric=false")
    with pytest.raises(RuntimeError, match="checkpoint is pinned for"):
        linear(TORCH, "uint8:block=8,axis=1").load_state_dict(layer.state_dict())
    for order in 1, -1:
        fresh = linear(TORCH, "uint4:block=8,axis=1")
        for name, each in list(layer.state_dict().items())[::order]:
            fresh.load_state_dict({name: each}, strict=False)
        np.testing.assert_array_equal(used(TORCH, fresh), expected)


@each_framework
@pytest.mark.parametrize("kind", ["checkpoint", "packed"])
def test_version_3_keeps_opening(f, kind):
    """Both hold a linear layer whose weights, 0 to 7 over 4, are pinned to a scale of 0.75."""
    scheme = "int4:block=4,scale_format=bfloat16"
    layer, ours = f.q.prepare(f.nn.Linear(8, 1), scheme), "torch" if f is TORCH else "paddle"
    if kind == "packed":
        f.q.load_packed(layer, FIXTURES / f"packed_model_v3.{ours}.safetensors")
    elif f is TORCH:
        f.load(layer, torch.load(FIXTURES / "checkpoint_v3.pt"))
    else:
        f.load(layer, paddle.load(str(FIXTURES / "checkpoint_v3.pdparams")))
    f.assign(layer.weight, 2 * f.array(layer.weight).max() * np.ones(layer.weight.shape))
    assert f.array(layer(f.tensor(np.eye(8)))).max() == (3 if kind == "packed" else 3.75)
