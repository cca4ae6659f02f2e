"""Packed files of every kind of layer that `prepare` covers."""

import json
from pathlib import Path

import fakequant as fq
import numpy as np
import peft
import pytest
import safetensors.numpy
import safetensors.torch
import torch
from export.kinds import KINDS, batch, outputs, plain, prepared
from fakequant._io import packed
from layers.frameworks import PADDLE, TORCH, each_framework
from support import assert_same_bits

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def float_matrices(path):
    entries = fq.load_packed(path).items()
    return [
        name
        for name, each in entries
        if not isinstance(each, fq.Quantized) and each.size > 32 and "bias" not in name
    ]


@each_framework
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("scheme", ["int4:axis=out", "nvfp4", "nf4"])
def test_every_matrix_is_stored_as_codes_and_comes_back(f, kind, scheme, path):
    model = prepared(f, kind, scheme, "uint8")
    f.q.save_packed(model, path)
    assert not float_matrices(path)
    fresh = f.q.load_packed(prepared(f, kind, scheme, "uint8", key=1), path)
    assert_same_bits(outputs(f, fresh), outputs(f, model))
    assert f.q.summary(fresh).quantized == f.q.summary(model).quantized


@each_framework
@pytest.mark.parametrize("kind", KINDS)
def test_a_plain_model_gets_the_rounded_weights(f, kind, path):
    model = prepared(f, kind, "uint4:block=8")
    f.q.save_packed(model, path)
    np.testing.assert_array_equal(
        outputs(f, f.q.load_packed(plain(f, kind, key=1), path)), outputs(f, model)
    )


@each_framework
def test_tied_codes_are_stored_once_and_stay_tied(f, path):
    f.q.save_packed(prepared(f, "tied", "int4:axis=out"), path)
    assert [name for name in safetensors.numpy.load_file(path) if "codes" in name] == [
        "embedding.weight:codes"
    ]
    fresh = f.q.load_packed(plain(f, "tied"), path)
    assert fresh.head.weight is fresh.embedding.weight


@each_framework
def test_experts_have_codes_each_unless_one_is_turned_off(f, path):
    model = prepared(f, "stacked", "int4:block=8")
    f.q.save_packed(model, path)
    for index in range(3):
        expected = fq.fake_quantize(f.array(model.stack)[:, index], "int4:block=8,axis=0")
        assert_same_bits(fq.dequantize(fq.load_packed(path)[f"stack:{index}"]), expected)
    model.stack_quantizer[1].enabled = False
    f.q.save_packed(model, path)
    fresh = f.q.load_packed(prepared(f, "stacked", "int4:block=8", key=1), path)
    assert_same_bits(outputs(f, fresh), outputs(f, model))


@each_framework
@pytest.mark.parametrize(
    ("scheme", "observer"),
    [("int8", None), ("uint4", None), ("int4:axis=in", None), ("int4", "learned")],
)
@pytest.mark.parametrize("off", [False, True])
def test_shared_scales_come_back(f, scheme, observer, off, path):
    model = prepared(f, "siblings", scheme, weight_observer=observer)
    f.q.enable_quantization(model.k, not off)
    f.q.save_packed(model, path)
    assert float_matrices(path) == ["k.weight"] * off
    fresh = prepared(f, "siblings", scheme, key=1, weight_observer=observer)
    assert_same_bits(outputs(f, f.q.load_packed(fresh, path)), outputs(f, model))
    assert fresh.q.weight_quantizer.enabled


@each_framework
def test_a_model_that_shares_otherwise_never_rounds_otherwise(f, path):
    model = prepared(f, "siblings", "int4")
    f.q.save_packed(model, path)
    fresh = f.q.load_packed(prepared(f, "siblings", "int4", key=1, share=()), path)
    np.testing.assert_array_equal(outputs(f, fresh), outputs(f, model))
    f.q.save_packed(prepared(f, "siblings", "int4", "int8"), path)
    with pytest.raises(ValueError, match=r"'q\.input_quantizer' has .*group"):
        f.q.load_packed(prepared(f, "siblings", "int4", "int8", share=()), path)


@each_framework
def test_a_weight_that_is_read_under_a_rules_name_stays_in_float(f, path):
    class Parent(f.Layer):
        def __init__(self, key):
            super().__init__()
            self.inner = plain(f, "stacked", key)

        def forward(self, x):
            return self.inner(x) * self.inner.kernel.sum()

    model, fresh = (f.q.prepare(Parent(key), "int4") for key in (0, 1))
    f.q.save_packed(model, path)
    assert_same_bits(outputs(f, f.q.load_packed(fresh, path)), outputs(f, model))


def test_paddles_lstm_with_projections_has_its_weights_once(path):
    """It lists the weights of the cells that it calls, and older files go by those names."""

    def lstm():
        return PADDLE.nn.LSTM(16, 8, proj_size=4)

    def result(model):
        return PADDLE.array(model(batch(PADDLE))[0])

    model = PADDLE.q.prepare(lstm(), "int4")
    expected = result(model)
    PADDLE.q.save_packed(model, path)
    assert not float_matrices(path)
    np.testing.assert_array_equal(result(PADDLE.q.load_packed(lstm(), path)), expected)
    PADDLE.q.unprepare(model, rounded=True)
    np.testing.assert_array_equal(result(model), expected)
    assert model.weight_ih_l0 is model[0].cell.weight_ih

    header = {"framework": "paddle", "views": {}, "quantizers": {}}
    packed.write(path, dict(model.named_parameters()), {"model": json.dumps(header)})
    assert "weight_ih_l0" in fq.load_packed(path)
    np.testing.assert_array_equal(result(PADDLE.q.load_packed(lstm(), path)), expected)


def test_bfloat16_is_what_safetensors_calls_so(path):
    x = torch.linspace(-3, 5, 8).bfloat16()
    q = fq.quantize(x.float(), "int4:block=4,scale_format=bfloat16")
    fq.save_packed({"x": x, "q": q}, path)
    stored = safetensors.torch.load_file(path)
    torch.testing.assert_close(stored["x"], x, rtol=0, atol=0)
    torch.testing.assert_close(stored["q:scale"], q.scale.bfloat16(), rtol=0, atol=0)


def old_model(f):
    """fixtures/packed_recurrent_v2.* hold it from when `prepare` rounded only the last layer."""

    class Old(f.Layer):
        def __init__(self):
            super().__init__()
            first = {"batch_first": True} if f is TORCH else {}
            self.lstm = f.nn.LSTM(16, 2, **first)
            self.attention = f.nn.MultiheadAttention(2, 1, **first) if f is TORCH else None
            self.last = f.nn.Linear(2, 2)

        def forward(self, x):
            x = self.lstm(x)[0]
            return self.last(self.attention(x, x, x)[0] if f is TORCH else x)

    return Old()


@each_framework
@pytest.mark.parametrize("exclude", [(), "[al][ts]t*"])
def test_a_file_from_when_fewer_layers_were_rounded(f, exclude):
    name = FIXTURES / f"packed_recurrent_v2.{'torch' if f is TORCH else 'paddle'}"
    model = f.q.prepare(old_model(f), "int4", "int8", exclude=exclude)
    f.q.load_packed(model, f"{name}.safetensors")
    np.testing.assert_allclose(outputs(f, model), np.load(f"{name}.npy"), rtol=1e-5, atol=1e-6)
    assert set(f.q.summary(model).quantized) == {"last.input", "last.weight"}


def with_lora(key, **options):
    model = plain(TORCH, "tied", key)
    model.inner = plain(TORCH, "siblings", key)
    model.register_forward_hook(lambda layer, _, y: layer.inner(y[..., :16]))
    torch.manual_seed(key)
    targets = options.pop("targets", ["q", "v"])
    config = peft.LoraConfig(r=2, init_lora_weights=False, target_modules=targets, **options)
    return TORCH.q.prepare(peft.get_peft_model(model, config), "int4:block=8", include="embedding")


def test_an_adapter_that_is_not_in_use_keeps_the_weight_that_it_needs(path):
    model, fresh = with_lora(0), with_lora(1)
    for each in model, fresh:
        each.add_adapter("other", each.peft_config["default"])
    TORCH.q.save_packed(model, path)
    TORCH.q.load_packed(fresh, path)
    for name in "default", "other":
        model.set_adapter(name)
        fresh.set_adapter(name)
        assert_same_bits(outputs(TORCH, fresh), outputs(TORCH, model))


def test_a_weight_that_is_read_through_its_adapter_stays_in_float(path):
    model = with_lora(0)
    model.inner.register_forward_hook(lambda layer, _, y: y @ layer.q.weight)
    TORCH.q.save_packed(model, path)
    assert [name for name in float_matrices(path) if "lora" not in name] == [
        "base_model.model.inner.q.base_layer.weight"
    ]


@pytest.mark.filterwarnings("ignore:.*tie")
@pytest.mark.parametrize(
    ("options", "merged", "in_float"),
    [
        ({}, False, 0),
        ({"lora_bias": True}, False, 0),
        ({"lora_bias": True}, True, 0),
        ({"use_dora": True}, False, 2),
        ({"targets": ["head"]}, False, 1),
    ],
)
def test_loras_merged_weight_is_packed_and_rounded(options, merged, in_float, path):
    model = with_lora(0, **options)
    if merged:
        model.merge_adapter()
    expected = outputs(TORCH, model)
    TORCH.q.save_packed(model, path)
    assert len([name for name in float_matrices(path) if "lora" not in name]) == in_float
    assert_same_bits(outputs(TORCH, TORCH.q.load_packed(with_lora(1, **options), path)), expected)
    if merged:
        with pytest.raises(ValueError, match=r"inner\.q.*unmerge_adapter"):
            TORCH.q.load_packed(model, path)
    TORCH.q.unprepare(model, rounded=True)
    # A bias that is merged is added in another order.
    np.testing.assert_allclose(
        outputs(TORCH, model), expected, atol=1e-6 * ("lora_bias" in options)
    )
