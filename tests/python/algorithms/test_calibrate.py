"""calibrate: the ranges that it sets, how training goes on from them, and what it leaves alone."""

import copy
from collections import UserDict

import fakequant as fq
import fakequant.paddle as fqp
import fakequant.torch as fqt
import numpy as np
import paddle
import pytest
import reference
import torch
from layers.frameworks import (
    PADDLE,
    TORCH,
    calibrated,
    each_framework,
    images,
    network,
    normal,
    range_of,
    state_of,
    with_quanters,
)
from paddle.quantization import PTQ, QAT
from support import assert_same_bits

OBSERVERS = ["moving_average", "running_max", "window", "learned"]


def outliers(key):
    return np.random.default_rng(key).standard_t(3, (20000, 3)).astype(np.float32) * [1, 10, 100]


@each_framework
@pytest.mark.parametrize("observer", OBSERVERS)
@pytest.mark.parametrize(
    "scheme",
    [
        "int4:arithmetic=divide",
        "uint4:symmetric=true",
        "float8_e4m3fn:axis=1,arithmetic=divide",
        "uint4:axis=0,symmetric=false",
        "int4:block=4",
    ],
)
def test_abs_max_is_that_of_all_the_batches(f, scheme, observer):
    batches = np.stack([normal(3, 6, key=key) for key in range(3)])
    layer = f.q.FakeQuantize(scheme, observer, window_size=2)
    layer(f.tensor(100 * batches[0]))
    calibrated(f, layer, *batches).eval()
    # One tensor with the batches' extremes, whose own scales the reference computes.
    high, low = batches.max(0), batches.min(0)
    if "symmetric=false" in scheme:
        found = reference.simulate(np.hstack([high, low]), scheme)
    else:
        found = reference.simulate(high if "uint" in scheme else np.maximum(high, -low), scheme)
    x = 2 * normal(3, 6, key=9)
    expected = reference.fake_quantize(x, scheme, scale=found.scale, zero_point=found.zero_point)
    assert_same_bits(f.array(layer(f.tensor(x))), expected)


@each_framework
def test_percentile_against_numpy(f):
    batches = [outliers(key) for key in range(3)]
    layer = f.q.FakeQuantize("int8:axis=1")
    calibrated(f, layer, *batches, method="percentile", percentile=99)
    expected = np.percentile(np.abs(np.vstack(batches)), 99, axis=0, method="inverted_cdf")
    np.testing.assert_allclose(f.array(layer.range), expected, rtol=0.01)


@each_framework
@pytest.mark.parametrize(
    ("scheme", "method"),
    [
        ("int4:axis=1,arithmetic=divide", "mse"),
        ("int8:arithmetic=divide", "kl"),
        ("uint4:symmetric=true", "kl"),
        ("uint4:axis=1,symmetric=false", "mse"),
        ("int8:symmetric=false", "percentile"),
        ("nvfp4", "percentile"),
        ("nvfp4", "abs_max"),
    ],
)
def test_a_layer_rounds_with_the_calibrators_scales(f, scheme, method):
    batches = [outliers(key).astype(np.float32) for key in range(2)]
    layer = f.q.FakeQuantize(scheme, "moving_average")
    calibrated(f, layer, *batches, method=method).eval()
    calibrator = fq.Calibrator(scheme, method)
    for batch in batches:
        calibrator.update(batch)
    result = calibrator.result()
    given = {name: getattr(result, name) for name in ("scale", "zero_point", "tensor_scale")}
    expected = reference.fake_quantize(batches[0], scheme, **given)
    assert_same_bits(f.array(layer(f.tensor(batches[0]))), expected)


@each_framework
@pytest.mark.parametrize("when", ["never", "before", "after"])
@pytest.mark.parametrize(
    ("observer", "expected"),
    [
        ("moving_average", [9.1, 8.29]),
        ("running_max", [10, 10]),
        ("window", [10, 1]),
        ("learned", [10, 10]),
    ],
)
def test_training_goes_on_from_the_range(f, observer, expected, when):
    model = f.q.prepare(f.nn.Linear(1, 1), activation="int8", observer=observer, window_size=2)
    optimizer = f.sgd(model.parameters())
    if when == "before":
        f.q.update_on_step(model, optimizer)
    model(f.tensor([[500]]))
    calibrated(f, model, [[-10]], [[3]])
    if when == "after":
        f.q.update_on_step(model, optimizer)
    for each in expected:
        model(f.tensor([[1]])).sum().backward()
        optimizer.step()
        assert range_of(f, model.input_quantizer) == pytest.approx([each])


@each_framework
def test_a_learned_range_that_calibration_sized_is_trained(f):
    layer = f.q.FakeQuantize("int4:axis=1", "learned")
    optimizer = f.sgd(layer.parameters(), 0.5)
    calibrated(f, layer, [[7, 0]])
    layer(f.tensor([[100, 14]])).sum().backward()
    optimizer.step()
    # A clipped value is the range itself. The channel of zeros has started from 14.
    assert range_of(f, layer) == pytest.approx([6.5, 14])


@each_framework
@pytest.mark.parametrize("method", ["abs_max", "percentile"])
def test_values_that_are_not_finite_are_skipped(f, method):
    layer = f.q.FakeQuantize("int8:axis=1")
    batches = [[np.inf, np.nan, 0], [2, np.nan, 0]], np.zeros((0, 3))
    calibrated(f, layer, *batches, method=method)
    assert range_of(f, layer) == pytest.approx([2, 0, 0], rel=0.01)
    assert (f.array(layer.count) > 0).tolist() == [True, False, True]
    with pytest.raises(ValueError, match="cannot calibrate the layer: it was given no finite"):
        calibrated(f, layer, [[np.nan] * 3], method=method)


@each_framework
def test_the_model_runs_in_float_and_keeps_its_modes(f):
    def build():
        norm = torch.nn.BatchNorm2d(4) if f is TORCH else paddle.nn.BatchNorm2D(4)
        return f.nn.Sequential(norm, f.nn.Dropout(), network(f))

    plain, model = build(), f.q.prepare(build(), "int2", "int2")
    model[2][3].eval()
    norm = state_of(f, model[0])
    f.q.calibrate(model, [images(f)], progress=False)
    plain.eval()
    hidden = plain[2][1](plain[2][0](plain[0](images(f))))
    assert range_of(f, model[2][3].input_quantizer) == [f.array(hidden).max()]
    assert state_of(f, model[0]) == norm
    assert [model.training, model[0].training, model[2][3].training] == [True, True, False]
    assert f.array(model(images(f))).tolist() != f.array(plain(images(f))).tolist()


@each_framework
def test_weights_have_their_own_method(f):
    model = f.q.prepare(network(f), "int4:axis=out", "int8", weight_observer="learned")
    magnitudes = np.abs(f.array(model[0].weight)).reshape(6, -1)
    options = {"method": "percentile", "percentile": 50, "progress": False}
    f.q.calibrate(model, [images(f)], **options)
    assert range_of(f, model[0].weight_quantizer) == magnitudes.max(1).tolist()
    f.q.calibrate(model, [images(f)], weight_method="percentile", **options)
    median = np.percentile(magnitudes, 50, axis=1, method="inverted_cdf")
    np.testing.assert_allclose(range_of(f, model[0].weight_quantizer), median, rtol=0.01)


@each_framework
def test_a_method_that_applies_to_no_layer_is_refused(f):
    model = f.q.prepare(network(f), None, "int8")
    with pytest.raises(ValueError, match="weight_method='mse' applies to no layer"):
        f.q.calibrate(model, [images(f)], weight_method="mse", progress=False)
    model = f.q.prepare(network(f), "int4", weight_observer="learned")
    with pytest.raises(ValueError, match=r"^method='mse' applies to no layer.*weight_method"):
        f.q.calibrate(model, [images(f)], "mse", progress=False)


@each_framework
@pytest.mark.parametrize("observer", OBSERVERS[:3])
def test_training_keeps_a_range_that_clips_until_it_is_freed(f, observer):
    layer = f.q.FakeQuantize("int8", observer)
    for share, expected in (50, 2), (75, 3):
        calibrated(f, layer, [1, 2, 3, 4], method="percentile", percentile=share)
        layer(f.tensor([40]))
        assert range_of(f, layer) == pytest.approx([expected], rel=0.01)
    f.q.freeze_observers(layer, False)
    layer(f.tensor([40]))
    assert range_of(f, layer)[0] > 6


@pytest.mark.parametrize("kind", ["torch", "paddle", "QAT", "PTQ"])
def test_a_weights_method_needs_no_weight_observer(kind, tmp_path):
    f = TORCH if kind == "torch" else PADDLE
    methods = {"QAT": (fqp.Quanter, QAT), "PTQ": (fqp.Observer, PTQ)}

    def build():
        if kind in methods:
            return with_quanters(*methods[kind])
        return f.q.prepare(network(f), "int4:axis=out", "int8:axis=in")

    def ranges(model):
        if kind in methods:
            return f.array(model[0].weight_quanter.scales())
        # The largest code is 7, and no clipped weight is left unless it is negative.
        rounded = f.array(model[0].weight_quantizer(model[0].weight.abs()))
        return rounded.reshape(6, -1).max(1)

    magnitudes = np.abs(f.array(network(f)[0].weight)).reshape(6, -1)
    median = np.percentile(magnitudes, 50, axis=1, method="inverted_cdf")
    options = {"weight_method": "percentile", "percentile": 50, "progress": False}
    model = f.q.calibrate(build(), [images(f)], **options)
    f.q.save_calibration(model, tmp_path / "ranges")
    for each in model, f.q.load_calibration(build(), tmp_path / "ranges"):
        each(images(f))
        np.testing.assert_allclose(ranges(each), median, rtol=0.01)
    f.q.calibrate(model, [images(f)], progress=False)
    np.testing.assert_allclose(ranges(model), magnitudes.max(1), rtol=1e-6)


def test_a_calibrated_observer_stops_recording():
    model = fqp.calibrate(with_quanters(fqp.Observer, PTQ), [images(PADDLE)], progress=False)
    model(images(PADDLE, size=9))
    expected = np.abs(images(PADDLE).numpy()).max((0, 2, 3))
    assert_same_bits(model[0].activation_quanter.scales().numpy(), expected)


@each_framework
def test_kl_takes_each_side_of_an_unsigned_format(f):
    x = outliers(0)[:, 0].astype(np.float32) + 1
    expected = []
    for side in x, -x:
        calibrator = fq.Calibrator("uint8", "kl")
        calibrator.update(side)
        expected.append([calibrator.result().range])
    assert range_of(f, calibrated(f, f.q.FakeQuantize("uint8"), x, method="kl")) == expected


@each_framework
def test_a_tuple_is_ambiguous_if_forward_could_take_its_second_item(f):
    class Masked(f.Layer):
        def __init__(self):
            super().__init__()
            self.quantizer = f.q.FakeQuantize("int8")

        def forward(self, x, mask=1):
            return self.quantizer(x * mask)

    model, batch = Masked(), (f.tensor([1, 9]), f.tensor([1, 0]))
    with pytest.raises(ValueError, match=r"ambiguous.*Masked\.forward.*model\(\*batch\)"):
        f.q.calibrate(model, [batch], progress=False)
    f.q.calibrate(model, [batch[:1]], progress=False)
    assert range_of(f, model.quantizer) == [9]


@each_framework
def test_frozen_and_unreached_layers_stay(f):
    model = f.nn.Sequential(*(f.q.FakeQuantize("int8") for _ in range(4)))
    model(f.tensor([5]))
    before = [state_of(f, layer) for layer in model]
    model[0].frozen, model[1].enabled = True, False
    with pytest.warns(UserWarning, match="never reached 2, 3,") as caught:
        f.q.calibrate(model, [f.tensor([9])], forward=lambda model, x: model[1](model[0](x)))
    assert caught[0].filename == __file__
    assert [state_of(f, layer) == before[i] for i, layer in enumerate(model)] == [1, 0, 1, 1]
    assert range_of(f, model[1]) == [9]
    assert not model[1].enabled


@each_framework
def test_a_shared_layer_hears_every_call(f):
    layer = f.q.FakeQuantize("int8")
    calibrated(f, f.nn.Sequential(layer, f.nn.ReLU(), layer), [-4, 1])
    assert range_of(f, layer) == [4]


@each_framework
def test_batches_as_users_have_them(f, capsys):
    x, labels = np.array([[1.0, -3.0], [2.0, 0.0]]), np.array([70, 80])
    tensors = [f.tensor(x), f.tensor(labels, dtype="int64")]
    data = torch.utils.data if f is TORCH else paddle.io

    class Stream(data.IterableDataset):
        def __iter__(self):
            return iter(x.astype(np.float32))

    pairs = data.TensorDataset(*tensors) if f is TORCH else data.TensorDataset(tensors)
    loader, stream = data.DataLoader(pairs), data.DataLoader(Stream())
    kinds = [x], [x[::-1]], [(x, labels)], [UserDict(input=x)], iter(tensors[:1]), loader, stream
    for batches in kinds:
        model = f.q.prepare(f.nn.Linear(2, 1), activation="int8")
        assert f.q.calibrate(model, batches, progress=False) is model
        assert range_of(f, model.input_quantizer) == [3]
    assert not capsys.readouterr().err
    f.q.calibrate(model, loader)
    assert "2/2" in capsys.readouterr().err


@each_framework
@pytest.mark.parametrize(
    ("schemes", "options", "error", "message"),
    [
        ((None, "int8"), {"method": "median"}, ValueError, "method.*median"),
        ((None, "int8"), {"weight_method": "max"}, ValueError, "weight_method.*max"),
        ((None, "int8"), {"method": "percentile", "percentile": 101}, ValueError, "percentile"),
        ((None, "int8"), {"percentile": 99}, ValueError, "percentile"),
        ((None, "int8"), {"batches": []}, ValueError, "batches is empty"),
        ((None, "int8"), {"batches": normal(2, 4, 5, 5)}, TypeError, r"such as \[x\]"),
        ((None, "int8"), {"batches": ["text"]}, TypeError, "got str.*forward="),
        ((None, "int8"), {"forward": 3}, TypeError, "forward must be"),
        ((None, "int8"), {"forward": lambda *_: None}, ValueError, "reached no layer"),
        ((None, "float8_e5m2"), {"method": "kl"}, ValueError, r"0\.input_quantizer: .*kl"),
        (("int8", "mxfp4"), {}, ValueError, "every quantizer is dynamic"),
    ],
)
def test_refusals(f, schemes, options, error, message):
    model = f.q.prepare(network(f), *schemes)
    before = state_of(f, model)
    with pytest.raises(error, match=message):
        f.q.calibrate(model, **{"batches": [images(f)], "progress": False, **options})
    assert state_of(f, model) == before


@each_framework
def test_a_range_for_each_block_takes_abs_max_only(f):
    with pytest.raises(ValueError, match="each block takes the method 'abs_max', got 'mse'"):
        calibrated(f, f.q.FakeQuantize("int4:block=2", "learned"), [1, 2, 3], method="mse")


@each_framework
def test_a_plain_or_frozen_model_is_refused(f):
    with pytest.raises(ValueError, match="call prepare first"):
        f.q.calibrate(network(f), [images(f)])
    layer = f.q.FakeQuantize("int8")
    layer.frozen = True
    with pytest.raises(ValueError, match="every range is frozen"):
        calibrated(f, layer, [1])


def test_state_that_was_made_in_inference_mode_is_calibrated():
    with torch.inference_mode():
        layer = copy.deepcopy(fqt.FakeQuantize("int8"))
    assert layer.range.is_inference()
    assert range_of(TORCH, calibrated(TORCH, layer, [3])) == [3]


@pytest.mark.parametrize(("factory", "method"), [(fqp.Quanter, QAT), (fqp.Observer, PTQ)])
def test_paddles_quanters_and_observers(factory, method, recwarn):
    model = with_quanters(factory, method)
    before = state_of(PADDLE, model)
    with pytest.raises(TypeError, match="a batch must be"):
        fqp.calibrate(model, [images(PADDLE), None], progress=False)
    assert state_of(PADDLE, model) == before

    fqp.calibrate(model, [images(PADDLE)], "percentile", percentile=90, progress=False)
    assert not [each for each in recwarn if "never reached" in str(each.message)]
    magnitudes = np.abs(images(PADDLE).numpy()).swapaxes(0, 1).reshape(4, -1)
    expected = np.percentile(magnitudes, 90, axis=1, method="inverted_cdf")
    np.testing.assert_allclose(model[0].activation_quanter.scales(), expected, rtol=0.01)


def test_a_compiled_model_is_calibrated_and_then_uses_the_range():
    layer = fqt.FakeQuantize("int8")
    compiled = torch.compile(layer.eval(), backend="eager", fullgraph=True)
    assert compiled(TORCH.tensor([254])).tolist() == [254]
    with torch.inference_mode():
        calibrated(TORCH, compiled, [127], method="percentile", percentile=100)
    assert compiled(TORCH.tensor([254])).tolist() == [127]


def test_a_static_model_is_calibrated_and_then_uses_the_range():
    model = paddle.nn.Sequential(fqp.FakeQuantize("int8"))
    model.eval()
    static = paddle.jit.to_static(model, full_graph=True)
    assert static(PADDLE.tensor([254])).tolist() == pytest.approx([254])
    calibrated(PADDLE, static, [127])
    assert static(PADDLE.tensor([254])).tolist() == pytest.approx([127])


@each_framework
def test_a_layer_that_starts_from_zeros_is_not_held_at_zero(f):
    layer = f.q.prepare(f.nn.Linear(4, 4), "int8:axis=out", "int8", observer="running_max")
    f.assign(layer.weight, np.zeros((4, 4)))
    f.q.calibrate(layer, [np.zeros((1, 4))], "mse", weight_method="mse", progress=False)
    f.assign(layer.weight, np.eye(4))
    assert (f.array(layer(f.tensor([[1] * 4])) - layer.bias) > 0.5).all()
