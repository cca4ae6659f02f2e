"""Converted models give the bits of the trained ones, with nothing but Paddle."""

import copy
import json
import subprocess
import sys
from pathlib import Path

import fakequant.paddle as fqp
import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.quantization import PTQ, QAT, QuantConfig
from paddle.quantization.observers import AbsmaxObserver, GroupWiseWeightObserver
from paddle.quantization.quanters import FakeQuanterWithAbsMaxObserver
from paddle_plugin.helpers import (
    array,
    assert_same,
    images,
    quantized,
    save_and_load,
    small_network,
    tensor,
    train,
)
from support import BFLOAT16, probes, run_python, varied

FORMATS = ["int2", "int4", "int8", "int16", "float8_e4m3fn", "float8_e5m2"]


def trained(activation, weight, observer=None):
    quanters = activation and fqp.Quanter(activation, observer), weight and fqp.Quanter(weight)
    model = train(quantized(small_network(), *quanters))
    model.eval()
    return model


def paddle_convert(model, **keywords):
    return QAT(QuantConfig(None, None)).convert(model, **keywords)


def alone(scheme, observer, x):
    """One input quanter that has seen x, in a model."""
    model = nn.Sequential(fqp.Quanter(scheme, observer)._instance(nn.ReLU()))
    model(x)
    model.eval()
    return model


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(("inputs", "weights"), [("", ""), (":axis=in", ":axis=out")])
def test_our_convert_keeps_the_bits(format, inputs, weights):
    model, x = trained(format + inputs, format + weights), 2 * images(9)
    expected = model(x)
    converted = fqp.convert(model)
    assert_same(converted(x), expected)
    assert_same(model(x), expected)


@pytest.mark.parametrize(("activation", "weight"), [("int4", None), (None, "int4")])
def test_a_layer_with_one_quanter_is_converted(activation, weight):
    model = trained(activation, weight)
    converted = fqp.convert(model)
    assert not any(
        isinstance(layer, paddle.quantization.BaseQuanter) for layer in converted.sublayers()
    )
    assert_same(converted(images(9)), model(images(9)))


@pytest.mark.parametrize("format", FORMATS[2:])
@pytest.mark.parametrize(
    ("axis", "observer"),
    [
        ("", "window"),
        (":axis=1", None),
        (":axis=-1", None),
        ("", "dynamic"),
        (":axis=2", "dynamic"),
    ],
)
def test_a_quantizer_keeps_its_bits_after_saving(format, axis, observer, tmp_path):
    largest = {"int8": 127, "int16": 32767, "float8_e4m3fn": 448, "float8_e5m2": 57344}[format]
    row = probes(format, np.float32, limit=256)
    row = row[~(np.isfinite(row) & (np.abs(row) > 1e6))]
    x = tensor(
        np.broadcast_to(
            np.append(row, np.float32([470, -475]))[:, None, None], (len(row) + 2, 4, 4)
        ).copy()
    )
    # Ranges that make the probes ties, that are 0, that are too small to invert, and ordinary.
    ranges = np.float32([largest, 0, 1e-31, 0.37])
    model = alone(format + axis, observer, tensor(np.diag(ranges)[None]))
    converted, expected, before = fqp.convert(model), model(x), x.clone()
    assert_same(converted(x), expected)
    assert_same([save_and_load(converted, tmp_path, [None, 4, 4])(x), x], [expected, before])


@pytest.mark.parametrize("scheme", ["int8", "int4:axis=out", "float8_e4m3fn:axis=out"])
def test_a_weight_keeps_its_bits_after_saving(scheme, tmp_path):
    model = trained(None, scheme)
    converted = fqp.convert(model)
    for index in 0, 3:
        levels, quanter = converted[index].weight, converted[index].weight_quanter
        assert levels.element_size() == 1
        levels = converted.state_dict()[f"{index}.weight"]
        assert float(levels.abs().max()) == {"int8": 127, "int4": 7}.get(scheme[:4], 448)
        loaded = save_and_load(quanter, tmp_path / str(index), levels.shape)
        # An integer has no -0.
        expected = model[index].weight_quanter(model[index].weight)
        assert_same(loaded(levels), expected + 0.0 if "int" in scheme else expected)


@pytest.mark.parametrize("dtype", [np.float16, BFLOAT16])
def test_narrow_input(dtype):
    model = alone("int12:axis=1", None, tensor(varied((9, 7), dtype)))
    x = tensor(varied((9, 7), dtype, key=1))
    assert_same(fqp.convert(model)(x), model(x))


def test_a_saved_model_loads_without_fakequant(tmp_path):
    model = trained("int8", "int8:axis=out")
    save_and_load(fqp.convert(model), tmp_path, [None, 3, 5, 5])
    program = (tmp_path / "model.json").read_text()
    assert "quantize_linear" in program
    assert "fakequant_" not in program
    np.save(tmp_path / "x.npy", array(images(7, 2)))
    source = f"""
import sys, numpy, paddle
sys.modules["fakequant"] = None
x = paddle.to_tensor(numpy.load({str(tmp_path / "x.npy")!r}))
print(paddle.jit.load({str(tmp_path / "model")!r})(x).tolist())
"""
    logits = np.float32(json.loads(run_python(source)))
    np.testing.assert_allclose(logits, array(model(images(7, 2))), 1e-5, 1e-6)


@pytest.mark.parametrize("remain_weight", [False, True])
@pytest.mark.parametrize("format", ["int4", "int8"])
@pytest.mark.parametrize(("inputs", "weights"), [("", ""), (":axis=in", ":axis=out")])
def test_paddles_convert_keeps_the_bits_of_integers(format, inputs, weights, remain_weight):
    model, x = trained(format + inputs, format + weights), 2 * images(9)
    assert_same(paddle_convert(model, remain_weight=remain_weight)(x), model(x))


@pytest.mark.parametrize("format", ["float8_e4m3fn", "float8_e5m2"])
def test_paddles_convert_comes_close_for_float8(format):
    model = trained(format, format + ":axis=out")
    actual, expected = array(paddle_convert(model)(images(9))), array(model(images(9)))
    np.testing.assert_allclose(actual, expected, 1e-3, 1e-3)


@pytest.mark.parametrize("convert", [fqp.convert, paddle_convert])
def test_post_training_quantization(convert):
    model = small_network()
    model.eval()
    config = QuantConfig(fqp.Observer("int8"), fqp.Observer("int8:axis=out"))
    observed = PTQ(config).quantize(model)
    for size in 0.1, 1, 0.2:
        assert_same(observed(size * images(1)), model(size * images(1)))
    error = array(convert(observed)(images(1)) - model(images(1)))
    assert 0 < np.abs(error).max() < 0.05 * np.abs(array(model(images(1)))).max()


def test_export_gives_what_was_trained(tmp_path):
    convolution = nn.Conv2D(1, 1, 1, bias_attr=False)
    convolution.weight.set_value(paddle.full([1, 1, 1, 1], 127.0))
    model = quantized(nn.Sequential(convolution), fqp.Quanter("int8"), fqp.Quanter("int8"))
    x, expected = tensor([[[[0.5, 1.5, 200]]]]), [[[[0, 254, 16129]]]]
    assert_same(model(x.clip(max=127)), expected)
    model.eval()
    converted = fqp.convert(model)
    loaded = save_and_load(converted, tmp_path, [None, 1, 1, 3])
    for variant in model, paddle_convert(model), converted, loaded:
        assert_same(variant(x), expected)


def test_tied_weights_and_a_weight_quanter_that_never_ran():
    first, second = nn.Linear(4, 4), nn.Linear(4, 4)
    second.weight = first.weight
    model = quantized(nn.Sequential(first, second), None, fqp.Quanter("int4:axis=out"))
    converted, x = fqp.convert(model), tensor(varied((3, 4)))
    assert_same(converted(x), model(x))


def parameter(shape, size=50):
    values = nn.initializer.Assign(size * varied(shape))
    return paddle.create_parameter(shape, "float32", default_initializer=values)


def one_linear(activation=None):
    model = quantized(nn.Sequential(nn.Linear(4, 5)), activation, fqp.Quanter("int8"))
    return model, tensor(varied((3, 4)))


@pytest.mark.parametrize("convert", [fqp.convert, paddle_convert])
@pytest.mark.parametrize("ran_before", [False, True])
def test_a_replaced_weight(convert, ran_before):
    model, x = one_linear()
    if ran_before:
        model(x)
    model[0].weight = parameter([4, 5])
    assert_same(convert(model)(x), model(x))


def test_a_replaced_weight_in_a_static_graph():
    model, x = one_linear()
    model[0].weight = parameter([4, 5])
    paddle.jit.to_static(model.forward, full_graph=True)(x)
    assert_same(fqp.convert(model)(x), model(x))


def test_an_input_may_be_a_parameter():
    model, x = one_linear(fqp.Quanter("int8:axis=in"))
    model(parameter([3, 4]))
    model.eval()
    assert_same(fqp.convert(model)(x), model(x))


def test_a_mistaken_role_is_refused():
    model, x = one_linear()
    model[0].weight, model[0].bias = parameter([4, 6]), parameter([6])
    model(x)
    with pytest.raises(ValueError, match="took the weight for an input"):
        fqp.convert(model)
    model = quantized(nn.Sequential(nn.Linear(4, 4)), fqp.Quanter("int8"), None)
    model(parameter([4, 4]))
    with pytest.raises(ValueError, match="took an input for the weight"):
        fqp.convert(model)


def test_float16_saturates():
    model = alone("int4", None, tensor([60000], np.float16))
    x = tensor([-65504, 65504, np.nan, -0.0], np.float16)
    assert model(x)[0].item() == -65504
    assert_same(fqp.convert(model)(x), model(x))


def test_a_float16_weight_saturates():
    model = quantized(nn.Sequential(nn.Linear(1, 1)), None, fqp.Quanter("int4", "running_max"))
    layer = model.to(dtype="float16")[0]
    layer.weight.set_value(tensor([[60000]], np.float16))
    layer.weight_quanter(layer.weight)
    layer.weight.set_value(tensor([[-65504]], np.float16))
    converted = fqp.convert(model)[0]
    assert converted.weight_quanter(converted.weight).item() == -65504


@pytest.mark.parametrize("scheme", ["int8", "float8_e4m3fn:axis=1"])
@pytest.mark.parametrize("observer", ["dynamic", None])
def test_an_empty_batch(scheme, observer, tmp_path):
    converted, x = fqp.convert(alone(scheme, observer, tensor([[1, 2]]))), paddle.zeros([0, 2])
    assert_same([converted(x), save_and_load(converted, tmp_path, [None, 2])(x)], [x, x])


def test_other_quanters_stay():
    model = train(quantized(small_network(), FakeQuanterWithAbsMaxObserver(), fqp.Quanter("int4")))
    model.eval()
    expected = model(images(9))
    assert fqp.convert(model, inplace=True) is model
    assert np.abs(array(model[0].weight)).max() == 7
    assert_same(fqp.convert(model)(images(9)), expected)


@pytest.mark.parametrize("convert", [fqp.convert, paddle_convert])
@pytest.mark.parametrize("scheme", ["float4_e2m1fn", "int8_narrow", "int8:arithmetic=divide"])
def test_a_scheme_that_paddle_cannot_compute_is_refused_by_name(convert, scheme):
    with pytest.raises(ValueError, match=f"'{scheme}' quanter .* cannot be converted"):
        convert(trained(scheme, "int8"))


def test_a_refusal_leaves_the_model_as_it_was():
    model = quantized(small_network(), fqp.Quanter("int8"), fqp.Quanter("int8"))
    model[0](images())
    weight = array(model[0].weight).copy()
    with pytest.raises(ValueError, match=r"quanter of linear.* has seen no data"):
        fqp.convert(model, inplace=True)
    assert_same(model[0].weight, weight)
    assert not model[0].converted


@pytest.mark.parametrize(
    ("scheme", "observer", "reason"),
    [
        ("int8", "dynamic", "keeps no range"),
        ("int8:axis=2", None, "another axis than 0 or 1"),
    ],
)
def test_paddles_convert_is_refused_where_it_would_be_wrong(scheme, observer, reason):
    with pytest.raises(ValueError, match=rf"{reason}.*fakequant\.paddle\.convert can convert it"):
        paddle_convert(alone(scheme, observer, images()))


def test_paddles_convert_takes_no_axis_that_moves_and_no_float8_range_of_zero():
    model = alone("int8:axis=-1", None, paddle.ones([2, 2]))
    model(paddle.ones([2, 2, 2]))
    with pytest.raises(ValueError, match="inputs of several ranks"):
        paddle_convert(model)
    with pytest.raises(ValueError, match="float8 with a range of 0"):
        paddle_convert(alone("float8_e5m2:axis=1", None, tensor([[1, 0]])))


@pytest.mark.parametrize("inplace", [False, True])
def test_paddles_convert_does_not_round_a_tied_weight_twice(inplace):
    first, second = nn.Linear(4, 4), nn.Linear(4, 4)
    second.weight = first.weight
    model = quantized(nn.Sequential(first, second), None, fqp.Quanter("int8"))
    model(tensor(varied((3, 4))))
    with pytest.raises(ValueError, match="shares its weight"):
        paddle_convert(model, inplace=inplace)


class TiedHead(nn.Layer):
    def __init__(self):
        super().__init__()
        self.head, self.table = nn.Linear(4, 4), nn.Embedding(4, 4)
        self.table.weight = self.head.weight

    def forward(self, x):
        return self.head(self.table(x.argmax(1)))


class Autoencoder(nn.Layer):
    def __init__(self):
        super().__init__()
        self.encode = nn.Linear(4, 3)

    def forward(self, x):
        return self.encode(x) @ self.encode.weight.T


@pytest.mark.parametrize("kind", [TiedHead, Autoencoder])
def test_a_weight_that_is_also_used_in_float(kind, tmp_path):
    model, x = quantized(kind(), None, fqp.Quanter("int4")), tensor(varied((3, 4)))
    expected = model(x)
    assert_same(fqp.convert(model)(x), expected)
    fqp.export(model, tmp_path / "m", [x])
    assert_same(paddle.jit.load(str(tmp_path / "m"))(x), expected)
    with pytest.raises(ValueError, match=r"quanter of linear_\d+ shares its weight"):
        paddle_convert(model)


def test_paddles_convert_takes_no_quanter_that_is_off():
    model, x = one_linear()
    model(x)
    fqp.enable_quantization(model, False)
    with pytest.raises(ValueError, match="is turned off"):
        paddle_convert(model)


@pytest.mark.parametrize("activation", [None, "int8"])
def test_what_paddles_convert_makes_enters_no_static_graph(activation, tmp_path):
    converted = copy.deepcopy(paddle_convert(trained(activation, "int8:axis=out")))
    with pytest.raises(ValueError, match=r"Use fakequant\.paddle\.convert"):
        save_and_load(converted, tmp_path, [None, 3, 5, 5])
    with pytest.raises(ValueError, match=r"Use fakequant\.paddle\.convert"):
        paddle.jit.to_static(converted.forward, full_graph=True)(images())
    with pytest.raises(ValueError, match=r"^0\.weight_quanter comes from Paddle's converter"):
        fqp.export(converted, tmp_path / "model", [images()])
    assert not list(tmp_path.iterdir())


def test_paddles_observers_are_converted_or_named():
    def observed(activation, weight):
        plain = nn.Sequential(nn.Linear(128, 1, bias_attr=False)).eval()
        plain[0].weight.set_value(np.eye(128, 1, dtype="float32"))
        return quantized(plain, activation, weight, PTQ)

    model = observed(AbsmaxObserver(quant_bits=4), fqp.Observer("int8"))
    with pytest.raises(ValueError, match=r"^0\.activation_quanter: .* has seen no data"):
        fqp.convert(model)
    model(paddle.full([1, 128], 7.0))
    x = tensor([[2.5], [-30], [0.75]]).tile([1, 128])
    assert_same(fqp.convert(model)(x), [[2], [-8], [1]])

    model = observed(fqp.Observer("int8"), GroupWiseWeightObserver())
    model(x)
    model[0].weight_quanter.zero_points = lambda: [[1.0]]
    with pytest.raises(ValueError, match=r"^0\.weight_quanter: its GroupWise.* cannot be conv"):
        fqp.convert(model)


def test_token_ids_pass_a_global_configuration(tmp_path):
    config = QuantConfig(fqp.Quanter("int4"), fqp.Quanter("int4"))
    model = QAT(config).quantize(nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 2)))
    ids = paddle.to_tensor([1, 8, 3])
    model(ids)
    model.eval()
    fqp.export(model, tmp_path / "model", [ids])
    loaded = paddle.jit.load(str(tmp_path / "model"))
    assert_same([fqp.convert(model)(ids), loaded(ids)], [model(ids)] * 2)


@pytest.mark.parametrize("scheme", ["int16", "float8_e5m2:axis=0"])
def test_a_level_times_a_huge_range_does_not_overflow(scheme):
    x = tensor([2.0**120, -(2.0**120)])
    assert_same(fqp.convert(alone(scheme, None, x))(x), x)


def test_the_demo_runs(tmp_path):
    script = Path(__file__).parents[3] / "examples" / "digits.py"
    command = [sys.executable, script, "--epochs=2", "--seeds=1", f"--save={tmp_path}"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    scores = [float(line[24:33]) for line in done.stdout.splitlines() if line[33:34] == "%"]
    # Five in training, and two in the engine.
    assert len(scores) == 7
    assert min(scores) > 60 and abs(scores[-1] - scores[-2]) < 2
