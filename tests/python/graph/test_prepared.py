"""A model that has a target, under everything else that takes a prepared model."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import paddle
import peft
import pytest
import torch
import transformers
from graph.networks import (
    Words,
    calibrated,
    decibels,
    evaluated,
    export,
    layers_of,
    network,
    pictures,
)
from layers.frameworks import PADDLE, TORCH, each_framework, gradients_of, normal
from support import assert_same_bits

FIXTURES = Path(__file__).parents[1] / "fixtures"


def blank(f, kind="resnet", seed=0):
    return f.q.prepare(network(f, kind, seed), target="onnxruntime", example=pictures(f))


def cosine(first, second):
    first, second = (
        np.concatenate([np.ravel(each) for each in e.values()]) for e in (first, second)
    )
    return first @ second / np.linalg.norm(first) / np.linalg.norm(second)


@each_framework
def test_one_quantizer_for_each_tensor(f):
    found = f.q.summary(calibrated(f, network(f, "resnet")))
    blocks = [f"{at}.{name}" for at in "45" for name in ("conv1.output", "conv2.output", "add")]
    expected = {"0.input", "0.output", *blocks, "5.down.0.output", "6.mean"}
    assert {name for name in found.quantized if "weight" not in name} == expected
    assert found.confirmed and not found.left


@each_framework
@pytest.mark.parametrize("kind", ["resnet", "functional"])
@pytest.mark.parametrize("training", [True, False])
def test_gradients_are_near_the_float_models(f, kind, training):
    plain, x, found = network(f, kind), pictures(f, 1, 32), []
    for model in plain, calibrated(f, copy.deepcopy(plain)):
        model.train() if training else model.eval()
        f.clear(f.sgd(model.parameters()))
        (y := model(x)).sum().backward()
        found.append(
            {n: f.array(p.grad) for n, p in model.named_parameters() if p.grad is not None}
        )
    assert found[0].keys() == found[1].keys() and cosine(*found) > 0.95
    if not training:
        assert_same_bits(f.array(y), evaluated(f, model, x))


@each_framework
def test_batch_norm_trains_as_usual(f):
    plain = network(f, "resnet")
    model, means = calibrated(f, copy.deepcopy(plain)), []
    for each in plain, model:
        before = f.array(next(v for k, v in each[1].state_dict().items() if "mean" in k))
        each.train()
        each(pictures(f, 7) + 1)
        means.append(
            f.array(next(v for k, v in each[1].state_dict().items() if "mean" in k)) - before
        )
    assert decibels(*means) > 20


@each_framework
def test_recomputing_gives_the_same_gradients(f):
    found = []
    for call in (lambda layer, x: layer(x)), f.checkpointed:
        model = calibrated(f, network(f, "resnet"))
        model.train()
        x = f.tensor(normal(4, 8, 6, 6), grad=True)
        call(model[4], x).sum().backward()
        found.append(f.array(x.grad))
    assert_same_bits(*found)


@each_framework
def test_calibration_cancels_the_mean_error_of_the_weights(f):
    model, x = f.nn.Linear(64, 8), f.tensor(normal(500, 64) + 2)
    plain = evaluated(f, model, x)
    f.q.prepare(model, "int3:axis=out", target="onnxruntime", example=x).eval()
    before = evaluated(f, model, x) - plain
    after = evaluated(f, f.q.calibrate(model, [x], progress=False), x) - plain
    assert np.abs(after.mean(0)).max() < np.abs(before.mean(0)).max() / 20


@each_framework
def test_everything_that_stores_it_gives_its_bits(f, tmp_path):
    model, x = calibrated(f, network(f, "resnet")), pictures(f)
    f.reload(model, reloaded := blank(f, seed=1), tmp_path / "state")
    f.q.save_calibration(model, tmp_path / "ranges")
    f.q.save_packed(model, tmp_path / "packed")
    others = [copy.deepcopy(model), reloaded, f.q.load_calibration(blank(f), tmp_path / "ranges")]
    others.append(f.q.load_packed(blank(f, seed=1), tmp_path / "packed"))
    expected = evaluated(f, model, x)
    f.q.unprepare(model)
    for each in others:
        assert_same_bits(evaluated(f, each, x), expected)


@each_framework
def test_pickling(f):
    w = Words(f)
    model = f.nn.Sequential(w.conv(3, 4), w.Norm(4), f.nn.ReLU(), *w.head(4))
    calibrated(f, model).eval()
    twin = pickle.loads(pickle.dumps(model))
    assert_same_bits(evaluated(f, twin, pictures(f)), evaluated(f, model, pictures(f)))


@each_framework
def test_turning_off_and_unprepare_give_the_float_model(f):
    model, x = network(f, "functional"), pictures(f)
    plain, keys, count = evaluated(f, model, x), list(model.state_dict()), len(layers_of(f, model))
    f.q.enable_quantization(calibrated(f, model), False)
    assert_same_bits(evaluated(f, model, x), plain)
    f.q.enable_quantization(model)
    with pytest.raises(ValueError, match="part of a model that has a target"):
        f.q.unprepare(model.fc)
    with pytest.raises(ValueError, match="prepared already"):
        f.q.prepare(model, "int8")
    assert_same_bits(evaluated(f, f.q.unprepare(model), x), plain)
    assert (list(model.state_dict()), len(layers_of(f, model))) == (keys, count)
    assert f.q.summary(calibrated(f, model)).quantized


@each_framework
def test_parts_threads_and_empty_batches(f):
    model, x = calibrated(f, network(f, "resnet")), pictures(f)
    expected, y = evaluated(f, model, x), x
    assert len(model) == 9
    for part in model:
        y = part(y)
    assert_same_bits(f.array(y), expected)
    if f is TORCH:
        assert model(x[:0]).shape == (0, 5)
        with ThreadPoolExecutor(4) as pool:
            for each in pool.map(lambda _: evaluated(f, model, x), range(8)):
                assert_same_bits(each, expected)


def test_compiling_autocast_and_inference_mode():
    model, x = calibrated(TORCH, network(TORCH, "resnet")), pictures(TORCH)
    expected, twin = evaluated(TORCH, model, x), copy.deepcopy(model)
    with torch.inference_mode(), torch.autocast("cpu"):
        assert_same_bits(model(x).numpy(), expected)
    assert_same_bits(evaluated(TORCH, torch.compile(model, backend="aot_eager"), x), expected)
    torch.compile(model.train(), backend="aot_eager", fullgraph=True)(x).sum().backward()
    twin.train()(x).sum().backward()
    assert cosine(gradients_of(TORCH, model), gradients_of(TORCH, twin)) > 0.9999
    with torch.inference_mode():
        TORCH.q.calibrate(model, [x], progress=False)
    assert torch.autograd.grad(model(x).sum(), model[0].weight)[0].any()


def test_to_static_trains_and_jit_save_is_refused(tmp_path):
    model, x = calibrated(PADDLE, network(PADDLE, "resnet")), pictures(PADDLE)
    with pytest.raises(ValueError, match="evaluates only eagerly"):
        paddle.jit.save(copy.deepcopy(model), str(tmp_path / "m"), [x])
    model.train()
    expected = copy.deepcopy(model)(x).numpy()
    assert decibels(expected, paddle.jit.to_static(model, full_graph=True)(x).numpy()) > 60


@each_framework
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weight": "int12:axis=out"}, "prepare 0: onnxruntime cannot run the weight scheme"),
        ({"overrides": {"8": {"weight": "float8_e4m3fn"}}}, "prepare 8: .* weight scheme"),
        ({"weight": "int8:axis=in"}, "per tensor or with axis=out"),
        ({"weight": "int8"}, "prepare 0: 1 is folded into it"),
        ({"activation": "uint4"}, "prepare 0: .* activation scheme 'uint4"),
        ({"observer": "dynamic"}, "keeps a range"),
        ({"outputs": "4"}, "drop outputs"),
        ({"target": "tensorrt"}, "target must be one of onnxruntime"),
        ({"target": None}, "needs target="),
        ({"example": None}, "needs example="),
    ],
)
def test_refusals_change_nothing(f, options, message):
    model = network(f, "resnet")
    keys = list(model.state_dict())
    with pytest.raises(ValueError, match=message):
        f.q.prepare(model, **{"target": "onnxruntime", "example": pictures(f)} | options)
    assert list(model.state_dict()) == keys and not model.training


@each_framework
def test_graphs_that_cannot_be_followed(f):
    library = torch if f is TORCH else paddle

    class Odd(f.Layer):
        def __init__(self, how):
            super().__init__()
            self.fc, self.how = f.nn.Linear(4, 4), how

        def forward(self, x):
            if self.how == "no_grad":
                with library.no_grad():
                    return self.fc(x)
            for _ in range(len(x) if self.how == "loop" else 1):
                x = self.fc(x)
            return x + library.randn([4]) * (self.how == "random")

    x = f.tensor(normal(2, 4))
    for how, message in (
        ("no_grad", "fc runs without gradients"),
        ("random", "random in evaluation"),
    ):
        with pytest.raises(ValueError, match=f"cannot follow the graph.*{message}"):
            f.q.prepare(Odd(how), target="onnxruntime", example=x)
    model = f.q.prepare(Odd("loop"), target="onnxruntime", example=x)
    f.q.calibrate(model, [x], progress=False).eval()
    with pytest.raises(RuntimeError, match="another path"):
        model(f.tensor(normal(3, 4)))
    with pytest.raises(ValueError, match="evaluate fc: its input holds NaN"):
        model(x * float("nan"))
    assert np.isfinite(f.array(model(x))).all()


@each_framework
def test_export_refuses_what_is_not_ready(f, tmp_path):
    model = blank(f)
    with pytest.raises(ValueError, match=r"0\.input has seen no data"):
        export(f, model, tmp_path / "m.onnx")
    f.q.calibrate(model, [pictures(f)], progress=False)
    with pytest.raises(ValueError, match=r"just the model that prepare was given|no target"):
        export(f, model[4], tmp_path / "m.onnx")
    f.q.enable_quantization(model[8], False)
    with pytest.raises(ValueError, match=r"8\.weight is turned off"):
        export(f, model, tmp_path / "m.onnx")
    assert not list(tmp_path.iterdir())


def test_an_adapter_must_be_merged_first():
    model = peft.get_peft_model(network(TORCH, "resnet"), peft.LoraConfig(target_modules=["8"]))
    with pytest.raises(ValueError, match="8 is an adapter"):
        calibrated(TORCH, model)


def test_stored_files_still_give_what_the_engine_gave():
    """A tiny ResNet from `save_pretrained`, and its calibration file. Never write them again."""
    served = np.float32(
        [[-0.2626933157444, 0.3844461739063263], [0.02754909358918667, 0.16260887682437897]]
    )
    model = transformers.ResNetForImageClassification.from_pretrained(FIXTURES / "pretrained_v2")
    x = pictures(TORCH, batch=2)
    assert_same_bits(TORCH.array(model(x).logits), served)
    TORCH.q.prepare(TORCH.q.unprepare(model), target="onnxruntime", example=x)
    TORCH.q.load_calibration(model, FIXTURES / "calibration_v3.safetensors")
    assert_same_bits(TORCH.array(model(x).logits), served)
