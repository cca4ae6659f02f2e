"""A model goes on from a checkpoint of Paddle's own QAT as Paddle's model does."""

import pickle

import fakequant.paddle as fqp
import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.quantization import QAT, ImperativeQuantAware, QuantConfig
from paddle.quantization.quanters import FakeQuanterWithAbsMaxObserver
from paddle_plugin.helpers import array, assert_same, images, quantized

SCHEME = "int4_narrow:rounding=nearest_away,arithmetic=paddle"
OPTIONS = {"estimator": "identity", "moving_rate": 0.7}


def network():
    layers = nn.Conv2D(3, 4, 3), nn.BatchNorm2D(4), nn.ReLU(), nn.Flatten(), nn.Linear(36, 5)
    return nn.Sequential(*layers)


def train(model, steps):
    model.train()
    optimizer = paddle.optimizer.SGD(0.01, model.parameters())
    for step in steps:
        model((1 + step % 3) * images(step)).square().mean().backward()
        optimizer.step()
        optimizer.clear_grad()


def paddles(kind, folder):
    paddle.seed(0)
    if kind == "QAT":
        quanter = FakeQuanterWithAbsMaxObserver(moving_rate=0.7, bit_length=4)
        model = quantized(network(), quanter, quanter)
    else:
        options = {"weight_bits": 4, "activation_bits": 4, "moving_rate": 0.7}
        model = ImperativeQuantAware(weight_quantize_type=kind, **options).quantize(network())
    train(model, range(3))
    paddle.save(model.state_dict(), str(folder / "qat.pdparams"))
    return model, paddle.load(str(folder / "qat.pdparams"))


def ours(kind, with_quanters):
    weight = SCHEME + ",axis=out" * kind.startswith("channel")
    observer = "moving_average" if kind == "QAT" else None
    if not with_quanters:
        return fqp.prepare(network(), weight, SCHEME, weight_observer=observer, **OPTIONS)
    quanters = fqp.Quanter(SCHEME, **OPTIONS), fqp.Quanter(weight, observer, **OPTIONS)
    return quantized(network(), *quanters)


def assert_goes_on_alike(model, peer):
    x = 4 * images(9)
    assert_same(model.eval()(x), peer.eval()(x))
    assert_same(fqp.convert(model)(x), peer(x))
    for each in model, peer:
        train(each, range(3, 6))
    assert_same(model.eval()(x), peer.eval()(x))


@pytest.mark.parametrize("with_quanters", [False, True])
@pytest.mark.parametrize("kind", ["QAT", "abs_max", "channel_wise_abs_max"])
def test_evaluation_and_training_give_paddles_bits(kind, with_quanters, tmp_path):
    (peer, state), model = paddles(kind, tmp_path), ours(kind, with_quanters)
    fqp.load_qat(model, state)
    assert_goes_on_alike(model, peer)


def test_a_quanter_in_the_place_of_paddles_needs_only_set_state_dict(tmp_path):
    (peer, state), model = paddles("QAT", tmp_path), ours("QAT", with_quanters=True)
    assert model.set_state_dict(state) == ([], [])
    assert_goes_on_alike(model, peer)


def test_a_global_config_needs_quanters_for_the_inputs_of_other_layers():
    theirs = FakeQuanterWithAbsMaxObserver(moving_rate=0.7, bit_length=4)
    mine = fqp.Quanter(SCHEME, "moving_average", **OPTIONS)
    peer, model = (QAT(QuantConfig(each, each)).quantize(network()) for each in (theirs, mine))
    train(peer, range(3))
    prepared = fqp.prepare(network(), SCHEME, SCHEME, weight_observer="moving_average")
    with pytest.raises(ValueError, match=r"1\._observer\._scale.* the same QuantConfig"):
        fqp.load_qat(prepared, peer.state_dict())
    fqp.load_qat(model, peer.state_dict())
    assert_goes_on_alike(model, peer)


def test_a_file_that_pickle_has_read(tmp_path):
    (peer, _), model = paddles("abs_max", tmp_path), ours("abs_max", with_quanters=False)
    state = pickle.loads((tmp_path / "qat.pdparams").read_bytes())
    with pytest.raises(ValueError, match=r"4\.bias: it has shape \[5\], and the checkpoint's \[\]"):
        fqp.load_qat(model, state | {"4._layer.bias": 0.0})
    fqp.load_qat(model, state)
    assert_same(model.eval()(images(9)), peer.eval()(images(9)))


def test_a_saved_model_rounds_as_paddles_quanters_do(tmp_path):
    model, x = nn.Sequential(fqp.FakeQuantize(SCHEME)), paddle.arange(-9, 9, 0.5, "float32")
    peer = nn.Sequential(paddle.nn.quant.quant_layers.FakeQuantMovingAverageAbsMax(quant_bits=4))
    peer[0]._scale.set_value(np.float32([7]))
    fqp.load_qat(model, peer.state_dict())
    fqp.export(model, tmp_path / "model", [x])
    assert_same(paddle.jit.load(str(tmp_path / "model"))(x), peer.eval()(x))


def test_another_observer_and_an_output_take_paddles_ranges(tmp_path):
    _, state = paddles("abs_max", tmp_path)
    model = fqp.prepare(network(), "int4", "int4", observer="learned", outputs={"2": "int8"})
    fqp.load_qat(model, state)
    assert_same(model[4].input_quantizer.range, state["4._layer._fake_quant_input._scale"])
    assert_same(model[2].quantized_output.quantizer.range, state["2._ma_output_scale._scale"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weight_observer": None}, r"0\.weight_quantizer: .* the 'moving_average' observer"),
        ({"activation": "uint4"}, r"0\.input_quantizer: .* one symmetric range"),
        ({"weight": "int4:axis=out"}, r"0\.weight_quantizer: .* one symmetric range"),
        ({"exclude": "4"}, r"no place for 4\.weight_quanter\._scale"),
    ],
)
def test_a_model_that_would_differ_is_refused_and_unchanged(options, message, tmp_path):
    _, state = paddles("QAT", tmp_path)
    usual = {"weight": "int4", "activation": "int4", "weight_observer": "moving_average"}
    model = fqp.prepare(network(), **usual | options)
    before = {name: array(each).copy() for name, each in model.state_dict().items()}
    with pytest.raises(ValueError, match=message):
        fqp.load_qat(model, state)
    np.testing.assert_equal(
        {name: array(each) for name, each in model.state_dict().items()}, before
    )


def test_a_quantizer_that_paddles_model_lacked_is_named():
    peer = QAT(QuantConfig(FakeQuanterWithAbsMaxObserver(), None)).quantize(
        nn.Sequential(nn.Linear(2, 2))
    )
    model = fqp.prepare(nn.Sequential(nn.Linear(2, 2)), "int8", "int8")
    with pytest.warns(UserWarning, match=r"no quanter for 0\.weight_quantizer$"):
        fqp.load_qat(model, peer.state_dict())
