"""The models behind fixtures/unversioned/, whose files were written by commit 932b39d."""

from pathlib import Path

import fakequant.paddle as fqp
import paddle
from layers.frameworks import TORCH, normal

FOLDER = Path(__file__).parent / "fixtures" / "unversioned"
SCHEMES = ["uint8", "int4:block=32", "nvfp4", "uint4:axis=out,symmetric=false"]
OBSERVERS = ["dynamic", "moving_average", "running_max", "window", "learned"]
CASES = [*OBSERVERS, "unsigned", "grouped", "quanter", "quanter_unsigned"]


def name_of(f):
    return "torch" if f is TORCH else "paddle"


def batch(key):
    return (1 + key % 3) * normal(3, 4, 5, 5, key=key)


def build(f, case):
    first = f.Transposed(4, 6, 1, groups=2) if case == "grouped" else f.Conv(4, 6, 1)
    model = f.nn.Sequential(first, f.nn.ReLU(), f.nn.Flatten(), f.nn.Linear(150, 3))
    for key, parameter in enumerate(model.parameters()):
        f.assign(parameter, 0.3 * normal(*parameter.shape, key=key))
    if case.startswith("quanter"):
        config = paddle.quantization.QuantConfig(None, None)
        activation = fqp.Quanter("int8:axis=in" if case == "quanter" else "uint8")
        config.add_type_config([f.Conv, f.nn.Linear], activation, fqp.Quanter("int4:axis=out"))
        return paddle.quantization.QAT(config).quantize(model)
    if case == "unsigned":
        return f.q.prepare(model, "int4:axis=out", "uint8")
    if case == "grouped":
        return f.q.prepare(model, "int4:axis=out", "int8", weight_observer="running_max")
    options = {"observer": case, "weight_observer": case, "window_size": 3}
    outputs = {"1": "uint4:axis=1,symmetric=false"}
    return f.q.prepare(model, "int4:axis=out", "int8", outputs=outputs, **options)


def train(f, model, first):
    """Two steps."""
    model.train()
    optimizer = f.sgd(model.parameters(), 1e-3)
    for key in first, first + 1:
        f.clear(optimizer)
        model(f.tensor(batch(key))).square().mean().backward()
        optimizer.step()


def evaluate(f, model):
    model.eval()
    return f.array(model(f.tensor(batch(9))))


def whole(f):
    """With every observer, a Sequential's output, a gradient's quantizer and both switches."""
    block = f.nn.Sequential(f.Conv(4, 2, 1), f.nn.ReLU())
    linears = [f.nn.Linear(width, 8) for width in (50, 8, 8, 8, 8)]
    model = f.nn.Sequential(block, f.nn.Flatten(), *linears)
    for key, parameter in enumerate(model.parameters()):
        f.assign(parameter, 0.3 * normal(*parameter.shape, key=key))
    overrides = {str(2 + index): {"observer": each} for index, each in enumerate(OBSERVERS)}
    options = {"gradient": "float8_e5m2", "window_size": 3, "outputs": {"0": "uint8"}}
    f.q.prepare(model, "int4:block=4", "int8", overrides=overrides, **options)
    train(f, model, 0)
    f.q.freeze_observers(model[3])
    f.q.enable_quantization(model[4], False)
    return model


def sequence_model(f):
    """Takes (n, 5, 4). Only its feed-forward layers were rounded when its files were written."""
    nn, first = f.nn, {"batch_first": True} if f is TORCH else {}
    block = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0, **first)
    model = nn.Sequential(block, nn.Linear(4, 4), nn.LSTM(4, 4, **first))
    for key, parameter in enumerate(model.parameters()):
        f.assign(parameter, 0.3 * normal(*parameter.shape, key=key))
    return f.q.prepare(model, "int4:axis=out", "int8")
