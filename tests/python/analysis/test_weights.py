"""`analyze` of a model's tensors against what its prepared layers do to them."""

import json

import fakequant as fq
import ml_dtypes
import numpy as np
import paddle
import pytest
import reference
import safetensors.numpy
import torch
from layers.frameworks import PADDLE, TORCH, each_framework, normal

SCHEMES = [
    *("int4:block=16", "mxfp4", "int4:block=4x8", "int4:block=4,axis=out"),
    *("int4:axis=out", "int4:axis=in", "uint4:axis=out", "uint4:symmetric=true"),
]


def snr_db(x, y):
    x = x.astype(np.float64)
    return 10 * np.log10(np.sum(x**2) / np.sum((x - y) ** 2))


def model_of(f, **layers):
    model = f.Layer()
    for key, (name, layer) in enumerate(layers.items()):
        f.assign(layer.weight, normal(*layer.weight.shape, key=key) ** 3)
        setattr(model, name, layer)
    return model


def every_kind(f):
    unbiased = {"bias" if f is TORCH else "bias_attr": False}
    return model_of(
        f,
        wide=f.nn.Linear(48, 20),
        square=f.nn.Linear(32, 32),
        unbiased=f.nn.Linear(24, 40, **unbiased),
        conv=f.Conv(8, 6, 3),
        depthwise=f.Conv(8, 8, 3, groups=8),
        line=(f.nn.Conv1d if f is TORCH else f.nn.Conv1D)(8, 6, 3),
        up=f.Transposed(8, 6, 3),
        grouped_up=f.Transposed(8, 12, 3, groups=2),
        deconv=f.Transposed(8, 8, 3, **unbiased),
    )


def as_prepared(f, model, schemes):
    """Each weight's SNR under each scheme, from the layers' own quantizers."""
    found = {}
    for scheme in schemes:
        for name, layer in f.q.prepare(model, scheme).named_children():
            if hasattr(layer, "weight_quantizer"):
                rounded = f.array(layer.weight_quantizer(layer.weight))
                found[f"{name}.weight", scheme] = snr_db(f.array(layer.weight), rounded)
        f.q.unprepare(model)
    return pytest.approx(found, abs=1e-9)


def figures(document, schemes):
    typed = dict(zip(document["schemes"], schemes, strict=True))
    rows = [row for row in document["rows"] if row["tensor"].endswith("weight")]
    return {(row["tensor"], typed[row["scheme"]]): row["snr_db"] for row in rows}


@each_framework
def test_weights_are_measured_as_their_layers_round_them(f, command):
    model = every_kind(f)
    expected, state = as_prepared(f, model, SCHEMES), model.state_dict()
    assert figures(json.loads(fq.analyze(state, SCHEMES).to_json()), SCHEMES) == expected
    own = "m.pt" if f is TORCH else "m.pdparams"
    (torch if f is TORCH else paddle).save(state, own)
    safetensors.numpy.save_file({k: f.array(v) for k, v in state.items()}, "m.safetensors")
    options = ["--only=*.weight", "--report=r.html", *(f"--scheme={each}" for each in SCHEMES)]
    for name in own, "m.safetensors":
        assert figures(command.json("analyze", name, *options), SCHEMES) == expected


def test_paddles_own_names_tell_a_layers_kind():
    nn = paddle.nn
    model = model_of(PADDLE, table=nn.Embedding(40, 32), up=nn.Conv2DTranspose(8, 8, 3, groups=2))
    rows = {row.tensor: row.snr_db for row in fq.analyze(model.state_dict(), "mxfp4").rows}
    table = model.table.weight.numpy()
    assert rows["table.weight"] == pytest.approx(
        snr_db(table, reference.fake_quantize(table, "mxfp4"))
    )
    assert {("up.weight", "mxfp4"): rows["up.weight"]} == as_prepared(PADDLE, model, ["mxfp4"])


@pytest.mark.parametrize("is_conv1d", [True, False])
def test_gpt2s_layers_and_their_namesakes(is_conv1d):
    from transformers.pytorch_utils import Conv1D

    make = (lambda inputs, outputs: Conv1D(outputs, inputs)) if is_conv1d else torch.nn.Linear
    head = torch.nn.Linear(32, 50, bias=False)
    model = model_of(TORCH, c_attn=make(32, 96), c_proj=make(32, 32), lm_head=head)
    document = json.loads(fq.analyze(model.state_dict(), SCHEMES).to_json())
    assert figures(document, SCHEMES) == as_prepared(TORCH, model, SCHEMES)


def test_only_a_weight_has_an_output_axis():
    analysis = fq.analyze(torch.nn.Linear(4, 2).state_dict(), "int8:axis=out")
    assert [row.tensor for row in analysis.rows] == ["weight"]
    assert [(each.tensor, each.reason[:13]) for each in analysis.skipped] == [
        ("bias", "no axis 'out'")
    ]


@each_framework
def test_quantizers_state_does_not_pass_for_weights(f):
    model = f.nn.Sequential(f.nn.Linear(4, 3))
    f.q.prepare(
        model, "int4:axis=out", "int8:axis=in", weight_observer="learned", outputs={"0": "int8"}
    )
    model = f.nn.Sequential(model, f.q.FakeQuantize("int8"), f.q.FakeQuantize("mxfp4"))
    model(f.tensor(normal(5, 4)))
    rows = fq.analyze(model.state_dict(), "int8").rows
    assert {row.tensor for row in rows} == {"0.0.weight", "0.0.bias"}


@pytest.mark.parametrize(
    ("name", "shape", "tile"),
    [("scale", (), (20, 32)), ("scale", (20, 1), (1, 32)), ("scale_inv", (3, 4), (8, 8))],
)
def test_a_float8_weight_gets_its_scales(name, shape, tile):
    codes = normal(20, 32).astype(ml_dtypes.float8_e4m3fn)
    scales = np.array(np.exp(normal(*shape, 1, key=1)[..., 0]))
    weight = codes.astype(np.float32) * np.kron(scales, np.ones(tile, np.float32))[:20]
    (row,) = fq.analyze({"fc.weight": codes, f"fc.weight_{name}": scales}, "int4").rows
    assert row.snr_db == pytest.approx(snr_db(weight, reference.fake_quantize(weight, "int4")))
