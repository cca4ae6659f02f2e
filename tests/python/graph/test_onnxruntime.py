"""Evaluation against ONNX Runtime's integer kernels."""

import numpy as np
import onnx
import paddle
import pytest
import torch
import transformers
from graph.networks import (
    KINDS,
    Session,
    Words,
    calibrated,
    decibels,
    evaluated,
    export,
    network,
    pictures,
)
from layers.frameworks import PADDLE, TORCH, each_framework, normal
from support import assert_same_bits


def same_in_engine(f, model, path):
    session, x = Session(export(f, model, path)), pictures(f, 3, 200)
    assert_same_bits(session(f.array(x)), evaluated(f, model, x))
    return session


@each_framework
@pytest.mark.parametrize("kind", KINDS)
def test_the_engine_runs_all_in_integers_and_gives_evaluations_bits(f, kind, tmp_path):
    model, x = network(f, kind), pictures(f, 4)
    plain = evaluated(f, model, x)
    assert not f.q.summary(calibrated(f, model)).islands
    assert decibels(plain, evaluated(f, model, x)) > 20
    session = same_in_engine(f, model, tmp_path / "m.onnx")
    found = session.operators
    assert not found.keys() & {"Conv", "FusedConv", "Gemm", "MatMul", "Add", "BatchNormalization"}
    # Only a last convolution leaves codes.
    assert (found["QuantizeLinear"], found["DequantizeLinear"]) == (1, kind == "averaged")
    assert session(f.array(x)[:0]).shape == (0, plain.shape[1])


@each_framework
@pytest.mark.parametrize(
    "options",
    [
        {"weight": "int8:axis=out", "activation": "int8"},
        {"weight": "int4:axis=out", "observer": "learned", "weight_observer": "learned"},
    ],
)
def test_other_schemes_after_training(f, options, tmp_path):
    model = calibrated(f, network(f, "functional"), **options)
    optimizer = f.sgd(model.parameters(), 1e-3)
    model.train()
    for key in range(3):
        (model(pictures(f, key)) ** 2).sum().backward()
        optimizer.step()
        f.clear(optimizer)
    model.eval()
    assert same_in_engine(f, model, tmp_path / "m.onnx").operators["QLinearAdd"] == 2


@pytest.mark.parametrize(
    ("target", "weight", "dtype", "largest"),
    [
        ("onnxruntime", None, np.int8, 63),
        ("onnxruntime", "int8:axis=out", np.uint8, 255),
        ("onnxruntime-vnni", None, np.int8, 127),
    ],
)
def test_signed_weights_pass_64_only_for_vnni(target, weight, dtype, largest, tmp_path):
    model = calibrated(TORCH, network(TORCH, "resnet"), target, weight=weight)
    stored = onnx.load(export(TORCH, model, tmp_path / "m.onnx")).graph.initializer
    weights = [onnx.numpy_helper.to_array(each) for each in stored if len(each.dims) > 1]
    assert {(each.dtype, np.abs(each).max()) for each in weights} == {(np.dtype(dtype), largest)}


def test_dead_channels_and_biases_that_would_overflow(tmp_path):
    model = network(TORCH, "resnet")
    model[1].weight.data[:3] = torch.tensor([0, 1e-12, -1e-7])
    model[1].bias.data[:3] = 2
    model[4].bn2.weight.data[:] = model[4].bn2.bias.data[:] = 0
    plain = evaluated(TORCH, model, x := pictures(TORCH))
    assert decibels(plain, evaluated(TORCH, calibrated(TORCH, model), x)) > 20
    same_in_engine(TORCH, model, tmp_path / "m.onnx")


def test_sums_beyond_float32_are_exact(tmp_path):
    model = torch.nn.Linear(9001, 4).eval()
    model.weight.data.uniform_(0.5, 1)
    x = torch.rand(64, 9001)
    TORCH.q.calibrate(TORCH.q.prepare(model, target="onnxruntime", example=x), [x], progress=False)
    assert_same_bits(
        Session(export(TORCH, model, tmp_path / "m.onnx"))(x.numpy()), evaluated(TORCH, model, x)
    )


@each_framework
def test_islands_and_excluded_layers_run_in_float(f, tmp_path):
    model = calibrated(f, network(f, "islands"))
    islands = f.q.summary(model).islands
    assert [name.partition(".")[0] for name in islands] == ["2", "4", "5"]
    assert "no integer kernel" in islands["2.hardswish"] and "2.hardswish" in str(
        f.q.summary(model)
    )
    session, x = Session(export(f, model, tmp_path / "m.onnx")), pictures(f, 3, 50)
    assert session.operators["QLinearConv"] == 3
    assert decibels(evaluated(f, model, x), session(f.array(x))) > 55

    model = calibrated(f, network(f, "mobilenet"), exclude="3.body.6")
    assert "excluded" in f.q.summary(model).left["3.body.6.weight"]
    session = Session(export(f, model, tmp_path / "m.onnx"))
    assert session.operators["QLinearConv"] == 6
    assert decibels(evaluated(f, model, x), session(f.array(x))) > 55


@pytest.mark.parametrize("kind", ["Bert", "ViT"])
def test_the_linear_layers_of_a_transformer(kind, tmp_path):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = getattr(transformers, f"{kind}Config")(
        **sizes, intermediate_size=48, vocab_size=50, image_size=12, patch_size=4
    )
    task = "ForSequenceClassification" if kind == "Bert" else "ForImageClassification"
    model = getattr(transformers, kind + task)(config).eval()
    ids = torch.randint(50, (4, 9))
    text = {"input_ids": ids, "attention_mask": (torch.arange(9) < 7).long().repeat(4, 1)}
    batch = text if kind == "Bert" else {"pixel_values": pictures(TORCH)}
    TORCH.q.prepare(model, target="onnxruntime", example=batch)
    expected = TORCH.array(TORCH.q.calibrate(model, [batch], progress=False)(**batch).logits)
    session = Session(export(TORCH, model, tmp_path / "m.onnx"))
    assert session.operators["QGemm"] == sum(
        isinstance(e, torch.nn.Linear) for e in model.modules()
    )
    assert decibels(expected, session(*(each.numpy() for each in batch.values()))) > 55

    model.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path)
    assert_same_bits(TORCH.array(loaded(**batch).logits), expected)
    with pytest.raises(ValueError, match="only as its own class"):
        transformers.AutoModel.from_pretrained(tmp_path)


def test_paddles_transformer_layer(tmp_path):
    paddle.seed(0)
    model, x = paddle.nn.TransformerEncoderLayer(16, 2, 32), PADDLE.tensor(normal(4, 7, 16))
    model.eval()
    PADDLE.q.calibrate(
        PADDLE.q.prepare(model, target="onnxruntime", example=x), [x], progress=False
    )
    session = Session(export(PADDLE, model, tmp_path / "m.onnx", (None, 7, 16)))
    assert session.operators["QGemm"] == 6
    assert decibels(evaluated(PADDLE, model, x), session(x.numpy())) > 55


def test_both_frameworks_give_the_same_codes():
    ours, theirs = network(TORCH, "resnet"), network(PADDLE, "resnet")
    state = {}
    for key, values in ours.state_dict().items():
        key = key.replace("running_mean", "_mean").replace("running_var", "_variance")
        state[key] = values.numpy().T if values.ndim == 2 else values.numpy()
    theirs.set_state_dict({key: state[key] for key in theirs.state_dict()})
    pairs = (TORCH, ours), (PADDLE, theirs)
    results = [evaluated(f, calibrated(f, model), pictures(f)) for f, model in pairs]
    assert decibels(*results) > 35
    assert TORCH.q.summary(ours).quantized.keys() == PADDLE.q.summary(theirs).quantized.keys()


def test_an_operator_that_paddle2onnx_lacks_is_named(tmp_path):
    model = calibrated(
        PADDLE, paddle.nn.Sequential(Words(PADDLE).conv(3, 4), paddle.nn.Softplus(2.0))
    )
    with pytest.raises(ValueError, match=r"(?s)Paddle2ONNX cannot convert.*softplus"):
        export(PADDLE, model, tmp_path / "m.onnx")
    assert not list(tmp_path.iterdir())
