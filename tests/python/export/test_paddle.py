"""Saved Paddle models are small, need only Paddle, and give evaluation's bits."""

import fakequant as fq
import fakequant.paddle as fqp
import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.static import InputSpec
from paddle_plugin.helpers import array, assert_same, quantized, tensor
from support import assert_same_bits, run_python, varied

SPEC = [InputSpec([None, 64])]
FLOAT_BYTES = 4 * 64 * 256


def linear(scheme, with_quanters=False):
    """On the identity matrix it gives its weight."""
    model = nn.Sequential(nn.Linear(64, 256, bias_attr=False))
    model[0].weight.set_value(varied((64, 256)))
    if with_quanters:
        return quantized(model, None, fqp.Quanter(scheme))
    return fqp.prepare(model, scheme)


def assert_saved(path, model, share):
    assert 0.99 * share < path.with_suffix(".pdiparams").stat().st_size / FLOAT_BYTES < share + 0.02
    assert_same(paddle.jit.load(str(path))(paddle.eye(64)), model(paddle.eye(64)))


@pytest.mark.parametrize(
    ("scheme", "share"),
    [
        ("int8:axis=out", 0.25),
        ("int3", 0.25),
        ("float8_e4m3fn:axis=out", 0.25),
        ("float8_e5m2", 0.25),
        ("int12", 0.5),
    ],
)
def test_a_weight_takes_a_byte_and_keeps_its_bits(scheme, share, tmp_path):
    model = linear(scheme)
    fqp.export(model, tmp_path / "new" / "model", SPEC)
    assert {each.name for each in (tmp_path / "new").iterdir()} == {"model.json", "model.pdiparams"}
    assert_saved(tmp_path / "new" / "model", model, share)


@pytest.mark.parametrize(("with_quanters", "static"), [(False, True), (True, False)])
def test_convert_and_save_follow_the_float32_levels(with_quanters, static, tmp_path):
    converted, path = fqp.convert(linear("int8:axis=out", with_quanters)), tmp_path / "model"
    state = {name: array(each) for name, each in converted.state_dict().items()}
    assert {each.dtype.name for each in state.values()} == {"float32"}
    if static:
        paddle.jit.to_static(converted, SPEC, full_graph=True)
    for _ in range(2):
        state = {name: -each if each.ndim == 2 else each for name, each in state.items()}
        converted.set_state_dict(state)
        paddle.jit.save(converted, str(path), SPEC)
        assert_saved(path, converted, 0.25)


def test_a_weight_that_holds_nan_stays_in_float32(tmp_path):
    model = linear("int8")
    model[0].weight.set_value(np.where(np.eye(64, 256), np.float32("nan"), varied((64, 256))))
    fqp.export(model, tmp_path / "model", SPEC)
    assert_saved(tmp_path / "model", model, 1)


def test_a_checkpoint_with_nan_reaches_a_graph_that_was_built():
    converted = paddle.jit.to_static(fqp.convert(linear("int8")), SPEC, full_graph=True)
    assert not converted(paddle.eye(64)).isnan().any()
    state = converted.state_dict()
    state["0.weight_quantizer.levels"] = paddle.full([64, 256], np.nan)
    converted.set_state_dict(state)
    assert converted(paddle.eye(64)).isnan().all()


def test_export_gives_what_was_trained(tmp_path):
    model = nn.Conv2D(1, 1, 1, bias_attr=False)
    model.weight.set_value(paddle.full([1, 1, 1, 1], 127.0))
    fqp.prepare(model, "int8", "int8")
    x, expected = tensor([[[[0.5, 1.5, 200]]]]), [[[[0, 254, 16129]]]]
    assert_same(model(x.clip(max=127)), expected)
    fqp.export(model, tmp_path / "model", [x])
    assert_same(paddle.jit.load(str(tmp_path / "model"))(x), expected)


class Network(nn.Layer):
    def __init__(self):
        super().__init__()
        layers = nn.Conv2D(3, 8, 3), nn.BatchNorm2D(8), nn.ReLU(), nn.Dropout(0.5), nn.Flatten()
        self.layers = nn.Sequential(*layers, nn.Linear(72, 10))
        self.alone = fqp.FakeQuantize("int4:axis=1")

    def forward(self, x):
        return self.layers(x), self.alone(x)


def test_a_whole_model_runs_without_fakequant(tmp_path):
    paddle.seed(0)
    float8 = {"layers.5": {"weight": "float8_e4m3fn:axis=out"}}
    model = fqp.prepare(Network(), "int8:axis=out", "int8", overrides=float8)
    x = varied((64, 3, 5, 5))
    model(tensor(x / 2))
    state = {name: array(each) for name, each in model.state_dict().items()}
    fqp.export(model, tmp_path / "model", [InputSpec([None, 3, 5, 5])])
    assert all(layer.training for layer in model.sublayers())
    np.testing.assert_equal({name: array(each) for name, each in model.state_dict().items()}, state)

    np.save(tmp_path / "x.npy", x)
    run_python(f"""
import os, sys
sys.modules["fakequant"] = None
import numpy, paddle, paddle.inference
os.chdir({str(tmp_path)!r})
x = paddle.to_tensor(numpy.load("x.npy"))
numpy.savez("loaded", *paddle.jit.load("model")(x))
config = paddle.inference.Config("model.json", "model.pdiparams")
predictor = paddle.inference.create_predictor(config)
numpy.savez("predicted", *predictor.run([x]))
""")
    model.eval()
    logits, rounded = map(array, model(tensor(x)))
    assert len(set(logits.argmax(1))) > 2
    for name in "loaded.npz", "predicted.npz":
        results = np.load(tmp_path / name)
        assert results["arr_0"].argmax(1).tolist() == logits.argmax(1).tolist()
        assert_same_bits(results["arr_1"], rounded, context=name)


def test_a_learned_range_that_saw_only_zeros_is_zero(tmp_path):
    model = nn.Sequential(fqp.FakeQuantize("int8:axis=1", "learned"))
    model(tensor([[127, 0]]))
    fqp.export(model, tmp_path / "model", [InputSpec([None, 2])])
    assert_same(paddle.jit.load(str(tmp_path / "model"))(tensor([[3, 3]])), [[3, 0]])


class CallsAFunction(nn.Sequential):
    def forward(self, x):
        return fq.fake_quantize(self[0](x), "mxfp4")


@pytest.mark.parametrize("with_quanters", [False, True])
@pytest.mark.parametrize(
    "scheme",
    [
        "int4:block=32",
        "uint4:block=24",
        "q4_0",
        "int8:block=(16,100)",
        "uint8:axis=out",
        "int8:scale_rule=full",
    ],
)
def test_integer_weights_in_blocks_and_with_zero_points(scheme, with_quanters, tmp_path):
    model = linear(scheme, with_quanters)
    model.eval()
    expected = array(model(paddle.eye(64)))
    fqp.export(model, tmp_path / "m", SPEC)
    assert np.array_equal(array(paddle.jit.load(str(tmp_path / "m"))(paddle.eye(64))), expected)
    assert (tmp_path / "m.pdiparams").stat().st_size < 0.53 * FLOAT_BYTES


def test_a_convolution_in_blocks():
    model, x = fqp.prepare(nn.Conv2D(4, 6, 3), "int4:block=16"), tensor(varied((2, 4, 5, 5)))
    assert_same(fqp.convert(model)(x), model(x))


def test_paddles_observer_of_groups_gives_what_its_own_converter_gives(tmp_path):
    config = paddle.quantization.QuantConfig(None, None)
    observers = paddle.quantization.observers
    weights = observers.GroupWiseWeightObserver(4, group_size=128)
    config.add_type_config(nn.Linear, observers.AbsmaxObserver(), weights)
    plain, method = nn.Sequential(nn.Linear(256, 8)), paddle.quantization.PTQ(config)
    plain.eval()
    (model := method.quantize(plain))(x := paddle.randn([16, 256]))
    fqp.export(model, tmp_path / "m", [x])
    ours = array(paddle.jit.load(str(tmp_path / "m"))(x))
    np.testing.assert_allclose(ours, array(method.convert(model)(x)), atol=1e-4)


def test_output_spec_keeps_some_outputs(tmp_path):
    class Three(nn.Layer):
        def __init__(self):
            super().__init__()
            self.fc = nn.Linear(64, 4)

        def forward(self, x):
            return x + 1, {"y": self.fc(x), "z": x * 2}

    model, x = fqp.prepare(Three(), "int8"), paddle.eye(64)
    fqp.export(model, tmp_path / "m", SPEC, output_spec=[2, 1])
    doubled, y = paddle.jit.load(str(tmp_path / "m"))(x)
    assert_same(doubled, x * 2)
    assert_same(y, model.fc(x))
    with pytest.raises(ValueError, match="output_spec has 3, but the model has 3 outputs"):
        fqp.export(model, tmp_path / "m", SPEC, output_spec=[3])
    with pytest.raises(TypeError, match="output_spec"):
        fqp.export(model, tmp_path / "m", SPEC, output_spec=[x])


def test_a_refusal_writes_nothing(tmp_path):
    (tmp_path / "model.json").write_text("earlier")
    for model, message in (
        (linear("nf4"), r"0\.weight_quantizer: .* cannot be converted"),
        (fqp.prepare(nn.Linear(64, 2), None, "int8"), "input_quantizer: .* has seen no data"),
        (nn.Linear(64, 2), "holds no quantizer"),
        (fqp.prepare(CallsAFunction(nn.Linear(64, 2)), "int8"), "would need fakequant to load"),
    ):
        with pytest.raises(ValueError, match=message):
            fqp.export(model, tmp_path / "model", SPEC)
    with pytest.raises(ValueError, match="path must end in the files' name"):
        fqp.export(linear("int8"), f"{tmp_path}/", SPEC)
    with pytest.raises(TypeError, match="input_spec must be a list"):
        fqp.export(linear("int8"), tmp_path / "model", SPEC[0])
    assert [each.read_text() for each in tmp_path.iterdir()] == ["earlier"]
