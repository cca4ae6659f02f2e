"""Files from earlier versions, which every later version must open. Never write them again.

`checkpoint.*`, `calibration.safetensors` and `paddle_model.*` hold `build`'s layers after each has
had two training calls, on [[4, -1], [-2, 0.5]] and on [[1, 0.5], [0, -3]]. The linear layers'
weight is WEIGHT, and their bias 0.
"""

import pickle
from pathlib import Path

import fakequant.paddle as fqp
import numpy as np
import paddle
import pytest
import reference
import stored_models as stored
import torch
from layers.frameworks import PADDLE, TORCH, each_framework, normal
from paddle.quantization import QAT, QuantConfig
from paddle_plugin.helpers import assert_same, every_operator

FIXTURES = Path(__file__).parent / "fixtures"
WEIGHT = np.float32([[0.875, 0.3], [0.3, -1.75]])
X = np.float32([[0.3, -0.7], [5, 2.2], [-1.3, -9], [2.9, 0.4]])


def build(f, quanters=False):
    quantizer, nn, prepare = f.q.FakeQuantize, f.nn, f.q.prepare
    options = {"observer": "running_max", "weight_observer": "learned"}
    layers = [
        quantizer("int8"),
        quantizer("int4:axis=1", "window", window_size=3),
        quantizer("uint4:axis=1,symmetric=false", "running_max"),
        quantizer("float8_e4m3fn:axis=1", "learned"),
        quantizer("nvfp4", "running_max"),
        prepare(nn.Sequential(nn.Identity()), outputs={"0": "uint8"}, **options),
        prepare(nn.Linear(2, 2), "int4:axis=out", "int8:axis=in", **options),
    ]
    if quanters:
        config = QuantConfig(None, None)
        activation, weight = (
            fqp.Quanter("int8:axis=in", "running_max"),
            fqp.Quanter("int4:axis=out"),
        )
        config.add_type_config(nn.Linear, activation, weight)
        layers.append(QAT(config).quantize(nn.Sequential(nn.Linear(2, 2))))
    return nn.Sequential(*layers)


def expected(average=(0.9 * 4 + 3) / 1.9, window=(4, 3)):
    """What each layer makes of X in evaluation, by ranges that were worked out by hand."""
    rounded = reference.fake_quantize
    both_ends = reference.simulate(np.float32([[4, 0.5], [-2, -3]]), "uint4:axis=1,symmetric=false")
    linear = rounded(X, "int8:axis=1", range=[4, 3]) @ rounded(WEIGHT, "int4:axis=1")
    return [
        rounded(X, "int8", range=average),
        rounded(X, "int4:axis=1", range=window),
        rounded(
            X,
            "uint4:axis=1,symmetric=false",
            scale=both_ends.scale,
            zero_point=both_ends.zero_point,
        ),
        rounded(X, "float8_e4m3fn:axis=1", range=[4, 1]),
        rounded(X, "nvfp4", tensor_scale=4 / (6 * 448)),
        rounded(X, "uint8", range=4),
        linear,
        linear,
    ]


def outputs(f, model):
    model.eval()
    return [f.array(layer(f.tensor(X))) for layer in model]


def assert_close(actual, wanted):
    # Far less than a step of any grid here, and more than the arithmetics differ by.
    np.testing.assert_allclose(actual, wanted[: len(actual)], rtol=1e-5, atol=1e-6)


@each_framework
def test_a_checkpoint_evaluates_and_resumes(f):
    model = build(f, quanters=f is PADDLE)
    if f is TORCH:
        model.load_state_dict(torch.load(FIXTURES / "checkpoint.pt", weights_only=True))
    else:
        assert model.set_state_dict(paddle.load(str(FIXTURES / "checkpoint.pdparams"))) == ([], [])
    assert_close(outputs(f, model), expected())

    model.train()
    for layer in [*model, *model]:
        layer(f.tensor([[0.5, 0.5]]))
    average = np.average([4, 3, 0.5, 0.5], weights=[0.729, 0.81, 0.9, 1])
    assert_close(outputs(f, model), expected(average, window=(1, 3)))


@each_framework
def test_the_calibration_file(f):
    model = f.q.load_calibration(build(f), FIXTURES / "calibration.safetensors")
    f.assign(model[6].weight, WEIGHT)
    f.assign(model[6].bias, [0, 0])
    assert_close(outputs(f, model), expected())


@pytest.fixture(scope="module")
def saved_outputs():
    return paddle.jit.load(str(FIXTURES / "paddle_model"))(PADDLE.tensor(X))


def test_the_saved_paddle_models_layers_and_functions(saved_outputs):
    """After the layers come cast, fake_quantize, and dequantize of quantize."""
    functions = [
        reference.cast(X, "float8_e5m2", rounding="toward_zero"),
        reference.fake_quantize(X, "mxfp4"),
        reference.fake_quantize(X, "int4:axis=0,symmetric=false"),
    ]
    assert_close([each.numpy() for each in saved_outputs[:11]], expected() + functions)


def test_the_saved_paddle_models_named_operators(saved_outputs):
    """Today's eager operators are held to Paddle's own kernels in paddle_plugin/test_bits.py."""
    eager = [each for results in every_operator(PADDLE.tensor(X)).values() for each in results]
    assert_same(saved_outputs[11:], eager)


@pytest.fixture(scope="module")
def recorded():
    with np.load(stored.FOLDER / "outputs.npz") as file:
        return dict(file)


def assert_as_recorded(f, model, recorded, name):
    # Another processor may sum a product in another order.
    wanted = recorded[f"{stored.name_of(f)}.{name}"]
    np.testing.assert_allclose(stored.evaluate(f, model), wanted, rtol=1e-4, atol=1e-4)


@pytest.mark.filterwarnings("error:Skip loading")
@pytest.mark.parametrize(
    ("f", "case"),
    [
        (f, case)
        for f in (TORCH, PADDLE)
        for case in stored.CASES
        if f is PADDLE or "quanter" not in case
    ],
)
def test_an_unversioned_checkpoint_gives_its_outputs(f, case, recorded):
    model = stored.build(f, case)
    if f is TORCH:
        model.load_state_dict(torch.load(stored.FOLDER / f"{case}.pt"))
    else:
        state = paddle.load(str(stored.FOLDER / f"{case}.pdparams"))
        assert model.set_state_dict(state) == ([], [])
    assert_as_recorded(f, model, recorded, case)

    twin = stored.build(f, case)
    f.load(twin, model.state_dict())
    stored.train(f, twin, 2)
    # Its groups no longer share their ranges, so it trains on with finer ones.
    if case != "grouped":
        assert_as_recorded(f, twin, recorded, f"{case}.resumed")


@each_framework
@pytest.mark.parametrize("kind", ["checkpoint", "calibration"])
def test_layers_that_were_in_float_when_a_file_was_written_stay_so(f, kind):
    model, name = stored.sequence_model(f), stored.name_of(f)
    if kind == "calibration":
        f.q.load_calibration(model, stored.FOLDER / f"sequence.{name}.calibration.safetensors")
    elif f is TORCH:
        f.load(model, torch.load(stored.FOLDER / "sequence.pt"))
    else:
        f.load(model, paddle.load(str(stored.FOLDER / "sequence.pdparams")))
    twin = stored.sequence_model(f)
    f.load(twin, model.state_dict())
    for each in model, twin:
        each.eval()
        y = each(f.tensor(normal(2, 5, 4, key=9)))[0]
        np.testing.assert_allclose(
            f.array(y), np.load(stored.FOLDER / "sequence.npz")[name], 0, 1e-6
        )
    assert f.q.summary(model).left["2.weight_hh_l0"] == "turned off"


def test_paddles_other_linear_layers_were_in_float_too():
    def model(**options):
        layers = paddle.nn.Linear(2, 2), paddle.compat.nn.Linear(2, 2)
        return fqp.prepare(paddle.nn.Sequential(*layers), "int2", "int8", **options)

    old, new, x = model(exclude="1"), model(), paddle.to_tensor(X)
    old(x)
    later = "share", "_extra_state"
    PADDLE.load(new, {k: each for k, each in old.state_dict().items() if not k.endswith(later)})
    assert_same(new.eval()(x), old.eval()(x))


@each_framework
def test_a_new_calibration_file_that_lacks_those_layers_is_refused(f, tmp_path):
    def model(**options):
        return f.q.prepare(
            f.nn.Sequential(f.nn.Linear(2, 2), f.nn.GRU(2, 2)), None, "int8", **options
        )

    saved = model(exclude="1")
    saved(f.tensor(X[None]))
    f.q.save_calibration(saved, tmp_path / "ranges")
    with pytest.raises(ValueError, match=r"has no ranges for '1\.input_quantizer'"):
        f.q.load_calibration(model(), tmp_path / "ranges")


def test_a_part_of_a_checkpoint_turns_no_other_layer_off():
    model = stored.sequence_model(TORCH)
    part = {key: each for key, each in model.state_dict().items() if key.startswith("1.")}
    assert "2.input_quantizer.range" in model.load_state_dict(part, strict=False).missing_keys
    assert model[2].input_quantizer.enabled


def test_paddles_high_level_model_loads_an_unversioned_checkpoint(recorded):
    model = stored.build(PADDLE, "window")
    paddle.Model(model).load(str(stored.FOLDER / "window"))
    assert_as_recorded(PADDLE, model, recorded, "window")


@each_framework
@pytest.mark.parametrize("case", ["unsigned", "grouped"])
def test_a_calibration_file_from_when_a_scheme_meant_less(f, case, recorded):
    model = stored.build(f, case)
    stored.train(f, model, 0)
    path = stored.FOLDER / case
    weights = torch.load(f"{path}.pt") if f is TORCH else paddle.load(f"{path}.pdparams")
    for name, parameter in model.named_parameters():
        f.assign(parameter, f.array(weights[name]))
    f.q.load_calibration(model, f"{path}.{stored.name_of(f)}.calibration.safetensors")
    assert_as_recorded(f, model, recorded, case)


@each_framework
def test_a_model_that_was_saved_whole(f, recorded):
    if f is TORCH:
        model = torch.load(stored.FOLDER / "whole.pt", weights_only=False)
    else:
        model = pickle.loads((stored.FOLDER / "whole.pickle").read_bytes())
    assert_as_recorded(f, model, recorded, "whole")
    twin = stored.whole(f)
    f.load(twin, model.state_dict())
    for each in model, twin:
        stored.train(f, each, 2)
    assert_as_recorded(f, model, recorded, "whole.resumed")
    assert_as_recorded(f, twin, recorded, "whole.resumed")


def test_pickled_schemes():
    schemes = pickle.loads((stored.FOLDER / "schemes.pickle").read_bytes())
    assert list(map(str, schemes)) == stored.SCHEMES


@each_framework
@pytest.mark.parametrize("kind", ["checkpoint", "calibration"])
def test_version_2_keeps_held_ranges_and_switches(f, kind):
    """A weight of [1, 2, 3, 8] and inputs of [-1, 1, 2, 16], calibrated by their 75th percentiles.

    The checkpoints' input quantizer is also turned off.
    """
    model = f.q.prepare(f.nn.Linear(4, 1), "int4", "int4")
    if kind == "calibration":
        f.q.load_calibration(model, FIXTURES / "calibration_v2.safetensors")
    elif f is TORCH:
        model.load_state_dict(torch.load(FIXTURES / "checkpoint_v2.pt"))
    else:
        f.load(model, paddle.load(str(FIXTURES / "checkpoint_v2.pdparams")))
    model(f.tensor([[50, 0, 0, 0]]))
    ranges = [f.array(each.range) for each in (model.weight_quantizer, model.input_quantizer)]
    np.testing.assert_allclose(ranges, [[3], [2]], rtol=0.01)
    assert model.input_quantizer.enabled == (kind == "calibration")


@each_framework
@pytest.mark.parametrize("kind", ["checkpoint", "packed"])
def test_version_4_keeps_rotations(f, kind):
    """A weight of [7, 1, 2, -2], which rotates to [4, 5, 4, 1], and both quantizers rotated."""
    model = f.q.prepare(f.nn.Linear(4, 1), "int4", "int4", observer="dynamic")
    if kind == "packed":
        f.q.load_packed(model, FIXTURES / f"packed_model_v4.{stored.name_of(f)}.safetensors")
    elif f is TORCH:
        model.load_state_dict(torch.load(FIXTURES / "checkpoint_v4.pt"))
    else:
        f.load(model, paddle.load(str(FIXTURES / "checkpoint_v4.pdparams")))
    # In steps of 5/7 the weight is [6, 7, 6, 1]. The input rotates to [7, 2.25, 7, 2.25].
    y = model(f.tensor([[9.25, 4.75, 0, 0]]))
    np.testing.assert_allclose(f.array(y), [[(6 * 7 + 7 * 2 + 6 * 7 + 1 * 2) * 5 / 7]], rtol=1e-6)
