"""A packed model evaluates to the bits of the one that was saved, in both frameworks."""

import re
from pathlib import Path

import fakequant as fq
import numpy as np
import pytest
import reference
import safetensors.numpy
from layers.frameworks import PADDLE, TORCH, each_framework, images, network, normal, state_of
from support import BFLOAT16, assert_same_bits, generator

FIXTURE = Path(__file__).parents[1] / "fixtures" / "packed_model_v1.safetensors"


def trained(f, model, **options):
    f.q.prepare(model, **options)
    optimizer = f.sgd(model.parameters(), 0.01)
    model(images(f)).sum().backward()
    optimizer.step()
    return model


def blank(f):
    model = network(f)
    for parameter in model.parameters():
        f.assign(parameter, np.ones(parameter.shape))
    return model


def assert_same_outputs(f, actual, expected, x):
    actual.eval()
    expected.eval()
    assert_same_bits(f.array(actual(x)), f.array(expected(x)))


@each_framework
@pytest.mark.parametrize(
    "options",
    [
        {"weight": "int8:axis=out", "activation": "int8:axis=in", "outputs": {"1": "uint4:axis=1"}},
        {"weight": "mxfp4", "activation": "mxfp8", "gradient": "float8_e5m2"},
        {"weight": "nvfp4", "activation": "nvfp4", "observer": "running_max"},
        {"weight": "uint3:block=5,symmetric=false,rounding=stochastic", "exclude": "3"},
        {"weight": "int4", "weight_observer": "learned", "activation": "uint8:symmetric=false"},
    ],
)
def test_a_model_comes_back(f, options, tmp_path):
    model, path = trained(f, network(f), **options), tmp_path / "p"
    state = state_of(f, model)
    f.q.save_packed(model, path)
    assert (model.training, state_of(f, model)) == (True, state)
    assert isinstance(fq.load_packed(path)["0.weight"], fq.Quantized)
    loaded = f.q.load_packed(f.q.prepare(blank(f), **options), path)
    assert_same_outputs(f, loaded, model, images(f, 1, size=2))


@each_framework
@pytest.mark.parametrize("scheme", ["uint4:axis=1,symmetric=false", "int8", "nvfp4", "mxint8"])
def test_an_activations_scales_serve_other_readers(f, scheme, tmp_path):
    model, x = f.nn.Sequential(f.q.FakeQuantize(scheme, "running_max")), normal(3, 40)
    model(f.tensor(x / 2))
    model.eval()
    f.q.save_packed(model, tmp_path / "p")
    given = {key[2:]: each for key, each in fq.load_packed(tmp_path / "p").items() if ":" in key}
    if scheme == "mxint8":
        given["scale"] = given["scale"].reshape(3, 2)
    scheme += ":arithmetic=paddle" if "range" in given else ""
    assert_same_bits(fq.fake_quantize(x, scheme, **given), f.array(model(f.tensor(x))))


@each_framework
def test_tied_transposed_and_uncalled_weights_load_into_a_float_model(f, tmp_path):
    class Model(f.Layer):
        def __init__(self):
            super().__init__()
            self.up, self.norm = f.Transposed(4, 6, 1, groups=2), f.nn.LayerNorm(5)
            self.first, self.tied, self.read = (f.nn.Linear(5, 5) for _ in range(3))
            self.tied.weight, self.again = self.first.weight, self.first

        def forward(self, x):
            return self.again(self.tied(self.first(self.norm(self.up(x))))) @ self.read.weight

    model = trained(f, Model(), weight="int3:block=2", exclude="tied")
    f.q.save_packed(model, tmp_path / "p")
    fresh = f.q.prepare(Model(), "int3:block=2", exclude=["up", "first", "tied"])
    assert_same_outputs(f, f.q.load_packed(fresh, tmp_path / "p"), model, images(f))


@each_framework
def test_bfloat16(f, tmp_path):
    model, fresh = (f.narrow(f.nn.Linear(40, 3)) for _ in range(2))
    f.q.save_packed(f.q.prepare(model, "nvfp4"), tmp_path / "p")
    f.q.load_packed(fresh, tmp_path / "p")
    rounded = f.array(model.weight_quantizer(model.weight))
    assert_same_bits(f.array(fresh.weight), rounded)
    assert_same_bits(f.array(fresh.bias), f.array(model.bias))
    assert_same_bits(
        fq.dequantize(fq.load_packed(tmp_path / "p")["weight"]), rounded.astype(BFLOAT16)
    )


@each_framework
@pytest.mark.parametrize(("weight", "observer"), [("uint3:block=2", None), ("int4", "learned")])
def test_a_weight_quantizer_that_rounds_otherwise_gives_way(f, weight, observer, tmp_path):
    model = trained(f, network(f), weight="int4", weight_observer="running_max")
    f.q.save_packed(model, tmp_path / "p")
    fresh = f.q.prepare(blank(f), weight, weight_observer=observer)
    assert_same_outputs(f, f.q.load_packed(fresh, tmp_path / "p"), model, images(f))
    assert not fresh[0].weight_quantizer.enabled


@each_framework
def test_a_file_that_does_not_fit_changes_nothing(f, tmp_path):
    path, other = tmp_path / "p", TORCH if f is PADDLE else PADDLE
    f.q.save_packed(trained(f, network(f), weight="int4", activation="int8"), path)
    wider, longer = blank(f), f.nn.Sequential(*blank(f), f.nn.LayerNorm(3))
    wider[3] = f.nn.Linear(54, 4)
    for g, model, activation, message in (
        (f, blank(f), None, r"the model lacks the quantizer '0\.input_quantizer'"),
        (f, blank(f), "int4", r"'0\.input_quantizer' has .*int8.* in the file, and .*int4"),
        (f, wider, "int8", r"'3\.weight' is float32 of shape .* in the file"),
        (f, f.narrow(blank(f)), "int8", r"'0\.weight' is float32 .* and bfloat16"),
        (f, longer, "int8", r"the file lacks the tensor '4\.weight'"),
        (other, blank(other), "int8", "other layouts"),
    ):
        state = state_of(g, g.q.prepare(model, "int4", activation))
        with pytest.raises(ValueError, match=message):
            g.q.load_packed(model, path)
        assert state_of(g, model) == state
        assert model[0].weight_quantizer.enabled
    fq.save_packed({}, path)
    with pytest.raises(ValueError, match="holds tensors but no model"):
        f.q.load_packed(blank(f), path)


@each_framework
def test_a_refusal_names_the_layer_and_writes_nothing(f, tmp_path):
    with pytest.raises(ValueError, match=r"0\.input_quantizer \('int8'\): it has seen no data"):
        f.q.save_packed(f.q.prepare(network(f), "int8", "int8"), tmp_path / "p")
    model = f.q.prepare(network(f), "int8")
    f.assign(model[3].weight, np.full(model[3].weight.shape, np.nan))
    with pytest.raises(ValueError, match=r"3\.weight \('int8'\): .* NaN"):
        f.q.save_packed(model, tmp_path / "p")
    assert not list(tmp_path.iterdir())


def fixture_model():
    """The fixture is this, with weights of n / 7 for n from -6, after an input with abs-max 2."""
    return TORCH.q.prepare(TORCH.Conv(3, 1, 2, bias=False), "int4:block=8", "int8")


def test_the_first_version_still_opens():
    model, x = TORCH.q.load_packed(fixture_model(), FIXTURE).eval(), normal(3, 2, 2)
    weight = reference.fake_quantize(np.arange(-6, 6, dtype=np.float32) / 7, "int4:block=8")
    assert_same_bits(TORCH.array(model.weight), weight.reshape(1, 3, 2, 2))
    rounded = TORCH.array(model.input_quantizer(TORCH.tensor(x)))
    assert_same_bits(rounded, reference.fake_quantize(x, "int8", range=2))


def test_a_damaged_header_loads_or_changes_nothing(tmp_path):
    with safetensors.safe_open(FIXTURE, "numpy") as file:
        stored, metadata = safetensors.numpy.load_file(FIXTURE), file.metadata()
    rng, path, text, refused = generator("fuzz"), tmp_path / "p", metadata["model"], 0
    values = list(re.finditer(r'"[^"]*"|\d+|true', text)) + list(re.finditer("{[^{]*?}", text))
    oddities = ["null", "-1", "0", "1", "5", "[]", "{}", '"x"', "1.5", str(2**70)]
    for _ in range(200):
        at, model = values[rng.integers(len(values))], fixture_model()
        damaged = text[: at.start()] + rng.choice(oddities) + text[at.end() :]
        safetensors.numpy.save_file(stored, path, {**metadata, "model": damaged})
        state = state_of(TORCH, model)
        try:
            TORCH.q.load_packed(model, path)
        except ValueError as error:
            assert str(path) in str(error)
            assert state_of(TORCH, model) == state
            refused += 1
    assert 150 < refused < 200
