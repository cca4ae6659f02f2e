"""The .pdmodel, in oneDNN's int8 kernels."""

import re

import fakequant.paddle as fqp
import paddle
import pytest
from graph.networks import (
    KINDS,
    Session,
    calibrated,
    decibels,
    evaluated,
    export,
    in_paddle_inference,
    network,
    pictures,
)
from layers.frameworks import PADDLE, normal
from paddle import nn
from paddle.nn import functional as F
from support import run_python

# Every convolution and linear layer, as often as it is called.
PRODUCTS = {"resnet": 7, "mobilenet": 8, "functional": 8, "rows": 4, "averaged": 1, "islands": 4}


@pytest.mark.parametrize("kind", [*KINDS, "islands"])
def test_the_engine_runs_every_layer_in_int8_close_to_evaluation(kind, tmp_path, capfd):
    model, x = calibrated(PADDLE, network(PADDLE, kind), "paddle"), pictures(PADDLE, 3, 32)
    export(PADDLE, model, tmp_path / "m")
    assert sorted(each.name for each in tmp_path.iterdir()) == ["m.pdiparams", "m.pdmodel"]
    served = in_paddle_inference(tmp_path / "m", x.numpy())
    counts = re.findall(r"quantized (\d+) \w*conv2d ops", "".join(capfd.readouterr()))
    assert sum(map(int, counts)) == PRODUCTS[kind]
    assert decibels(evaluated(PADDLE, model, x), served) > 20


class Between(nn.Layer):
    """`join` gives the last layer eight channels, from the model's other layers and its input."""

    def __init__(self, join):
        super().__init__()
        self.a, self.b, self.c, self.last = (nn.Conv2D(*each, 1) for each in _WIDTHS)
        self.norm, self.join = nn.BatchNorm(8, act="relu"), join

    def forward(self, x):
        return self.last(self.join(self, x))


def _shuffled(net, x):
    for _ in range(2):
        kept, changed = x.split(2, 1)
        x = paddle.concat([kept, F.relu(net.c(changed))], 1)
    return x


_WIDTHS = (3, 8), (3, 4), (4, 4), (8, 4)
JOINS = {
    "a norm with its own activation": lambda net, x: net.norm(net.a(x)),
    "halves that are joined again": lambda net, x: _shuffled(net, F.relu(net.a(x))),
    "halves in float": lambda net, x: _shuffled(net, F.hardswish(net.a(x))),
    "codes with two readers": lambda net, x: paddle.concat(
        [y := F.relu(net.b(x)), F.relu(net.c(y))], 1
    ),
    "an adaptive pool": lambda net, x: F.adaptive_avg_pool2d(F.relu(net.a(x)), 4),
    "a factor and a bias": lambda net, x: 0.3 * net.a(x) + 0.2,
    "a dropout that scales": lambda net, x: F.dropout(
        net.a(x), 0.6, training=False, mode="downscale_in_infer"
    ),
    "a difference": lambda net, x: (y := net.a(x)) - F.avg_pool2d(y, 3, 1, 1),
    "padding": lambda net, x: F.pad(net.a(x), [1, 1, 1, 1]),
    "upsampling": lambda net, x: F.interpolate(net.a(x), scale_factor=2),
}


@pytest.mark.parametrize("target", ["paddle", "onnxruntime"])
@pytest.mark.parametrize("join", JOINS)
def test_what_lies_between_layers(join, target, tmp_path):
    paddle.seed(0)
    model, x = calibrated(PADDLE, Between(JOINS[join]).eval(), target), pictures(PADDLE, 1, 32)
    path = export(PADDLE, model, tmp_path / ("m" if target == "paddle" else "m.onnx"))
    served = (
        in_paddle_inference(path, x.numpy()) if target == "paddle" else Session(path)(x.numpy())
    )
    assert decibels(evaluated(PADDLE, model, x), served) > (25 if target == "paddle" else 50)


@pytest.mark.parametrize(
    ("target", "layer"),
    [
        ("paddle", nn.Upsample(size=[18, 18])),
        ("paddle", nn.Upsample(scale_factor=0.5)),
        ("onnxruntime", nn.AdaptiveAvgPool2D(5)),
        ("onnxruntime", nn.AdaptiveMaxPool2D(5)),
    ],
)
def test_sizes_that_would_be_misread_are_refused_at_once(target, layer):
    with pytest.raises(ValueError, match=r"misreads .* from \[2, 4, 12, 12\]"):
        calibrated(PADDLE, nn.Sequential(nn.Conv2D(3, 4, 1), layer), target)


@pytest.mark.parametrize(
    ("target", "join", "message"),
    [
        ("paddle", lambda net, x: F.pad(net.a(x), [0, 0, 0, 0, 1, 1, 1, 1]), "every axis"),
        ("onnxruntime", lambda net, x: F.gelu(net.a(x), approximate=True), "approximate GELU"),
    ],
)
def test_so_are_operators(target, join, message):
    with pytest.raises(ValueError, match=message):
        calibrated(PADDLE, Between(join).eval(), target)


def test_export_refuses_them_at_another_size_than_the_examples(tmp_path):
    model = calibrated(PADDLE, nn.Sequential(nn.Conv2D(3, 4, 1), nn.AdaptiveAvgPool2D(4)))
    with pytest.raises(ValueError, match="misreads an adaptive pool"):
        export(PADDLE, model, tmp_path / "m.onnx", (None, 3, 14, 14))
    assert not list(tmp_path.iterdir())


def test_a_square_matrix_with_uneven_outputs(tmp_path):
    model, x = paddle.nn.Linear(16, 16), PADDLE.tensor(normal(32, 16))
    PADDLE.assign(model.weight, normal(16, 16) * range(1, 17))
    fqp.calibrate(fqp.prepare(model, target="paddle", example=x), [x], progress=False).eval()
    served = in_paddle_inference(export(PADDLE, model, tmp_path / "m", (None, 16)), x.numpy())
    assert decibels(evaluated(PADDLE, model, x), served) > 30


def test_an_empty_batch_does_not_end_the_process(tmp_path):
    export(PADDLE, calibrated(PADDLE, network(PADDLE, "resnet"), "paddle"), tmp_path / "m")
    source = f"""
import numpy
from paddle import inference
config = inference.Config("{tmp_path}/m.pdmodel", "{tmp_path}/m.pdiparams")
config.enable_onednn()
config.enable_onednn_int8()
predictor = inference.create_predictor(config)
empty = numpy.ones((0, 3, 12, 12), "float32")
predictor.get_input_handle(predictor.get_input_names()[0]).copy_from_cpu(empty)
try:
    predictor.run()
except (ValueError, RuntimeError):
    pass
print("alive")
"""
    assert run_python(source).endswith("alive")


def test_a_model_that_the_old_ir_cannot_hold_is_refused_at_once():
    model = paddle.nn.TransformerEncoderLayer(16, 2, 32)
    with pytest.raises(ValueError, match=r"old IR.*matmul"):
        fqp.prepare(model, target="paddle", example=normal(2, 3, 16))
    assert not fqp.summary(model).quantized
    # Paddle is back in its new IR.
    assert paddle.jit.to_static(model, full_graph=True)(paddle.ones([2, 3, 16])).shape == [2, 3, 16]


def test_a_path_must_suit_the_target(tmp_path):
    for target, name in ("paddle", "m.onnx"), ("onnxruntime", "m"):
        model = calibrated(PADDLE, network(PADDLE, "averaged"), target)
        with pytest.raises(ValueError, match=f"ends in .onnx.*the target '{target}'"):
            export(PADDLE, model, tmp_path / name)
    with pytest.raises(ValueError, match="has a target"):
        fqp.convert(model)
    assert not list(tmp_path.iterdir())
