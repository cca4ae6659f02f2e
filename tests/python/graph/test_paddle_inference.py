"""The .pdmodel, in oneDNN's int8 kernels."""

import re

import fakequant.paddle as fqp
import paddle
import pytest
from graph.networks import (
    KINDS,
    calibrated,
    decibels,
    evaluated,
    export,
    in_paddle_inference,
    network,
    pictures,
)
from layers.frameworks import PADDLE, normal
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
