"""save_calibration and load_calibration: the layout, files that do not fit, and damaged ones."""

import json

import fakequant.paddle as fqp
import fakequant.torch as fqt
import numpy as np
import paddle
import pytest
import torch
from layers.frameworks import (
    PADDLE,
    TORCH,
    each_framework,
    images,
    network,
    state_of,
    with_quanters,
)
from paddle.quantization import PTQ, QAT
from safetensors import safe_open
from safetensors.numpy import load_file, save, save_file
from support import assert_same_bits, generator

SCHEMES = {"0": "int8", "1": "uint4:axis=1,symmetric=false"}
TENSORS = {
    "0.range": np.float32([4]),
    "0.seen": np.array([True]),
    "1.range": np.float32([[3, 0, 0], [1, 4, 0]]),
    "1.seen": np.array([True, True, False]),
}
METADATA = {
    "fakequant.kind": "calibration",
    "fakequant.version": "1",
    "schemes": json.dumps(SCHEMES),
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "ranges.safetensors"


def layers(f, schemes=SCHEMES, channels=None):
    return f.nn.Sequential(
        *(f.q.FakeQuantize(each, channels=channels) for each in schemes.values())
    )


def prepared(f, **options):
    options = {"weight_observer": "learned", "outputs": {"1": "uint4:axis=1"}, **options}
    return f.q.prepare(network(f), "int4:axis=out", "int8:axis=in,symmetric=false", **options)


def without_none(mapping):
    return {key: value for key, value in mapping.items() if value is not None}


@each_framework
def test_the_documented_layout(f, path):
    batch = f.tensor([[3, -4, np.nan], [-1, 0, np.nan]])
    f.q.save_calibration(f.q.calibrate(layers(f), [batch], progress=False), str(path))
    with safe_open(path, "numpy") as file:
        assert file.metadata() == METADATA | {"layers": "all"}
    tensors = load_file(path)
    assert tensors.keys() == TENSORS.keys()
    for name, expected in TENSORS.items():
        np.testing.assert_array_equal(tensors[name], expected, strict=True)


@each_framework
@pytest.mark.parametrize("observer", ["moving_average", "running_max", "window", "learned"])
def test_loading_equals_calibrating_whatever_observer_was_saved(f, observer, path):
    def calibrated(**options):
        return f.q.calibrate(prepared(f, **options), [images(f)], "mse", progress=False)

    f.q.save_calibration(calibrated(), path)
    options = {"observer": observer, "window_size": 3}
    loaded = f.q.load_calibration(prepared(f, **options), path)
    assert state_of(f, loaded) == state_of(f, calibrated(**options))


def test_a_file_moves_between_frameworks(path):
    source = fqt.calibrate(prepared(TORCH), [images(TORCH)], progress=False)
    fqt.save_calibration(source, path)
    expected, actual = (
        state_of(TORCH, source),
        state_of(PADDLE, fqp.load_calibration(prepared(PADDLE), path)),
    )
    names = [name for name in expected if "quantizer" in name]
    assert len(names) == 20
    assert [actual[name] for name in names] == [expected[name] for name in names]


@each_framework
def test_trained_ranges_evaluate_the_same_after_loading(f, path):
    def build():
        return f.nn.Sequential(f.q.FakeQuantize("int4:axis=1", "learned"), f.q.FakeQuantize("int8"))

    model = build()
    for size in 1, 3:
        model(f.tensor([[size, 2, 3]]))
    f.assign(model[0].range, [0.7, -1, 2])
    f.q.save_calibration(model, path)
    loaded = f.q.load_calibration(build(), path)
    model.eval()
    loaded.eval()
    x = f.tensor([[0.33, 5, 9]])
    for ours, theirs in zip(loaded, model, strict=True):
        assert_same_bits(f.array(ours(x)), f.array(theirs(x)))


@each_framework
def test_a_layer_that_was_saved_without_data_is_cleared(f, path):
    source, model = layers(f), layers(f)
    with pytest.raises(ValueError, match="nothing to save"):
        f.q.save_calibration(source, path)
    assert not path.exists()
    source[0](f.tensor([2]))
    f.q.save_calibration(source, path)
    model(f.tensor([[5, 6]]))
    f.q.load_calibration(model, path)
    assert f.array(model[0].range).tolist() == [2]
    assert f.array(model[1].count).tolist() == [0, 0]


@pytest.mark.parametrize(("factory", "method"), [(fqp.Quanter, QAT), (fqp.Observer, PTQ)])
def test_paddles_quanters_convert_without_having_run(factory, method, path):
    source = fqp.calibrate(with_quanters(factory, method), [images(PADDLE)], "mse", progress=False)
    fqp.save_calibration(source, path)
    loaded = fqp.load_calibration(with_quanters(factory, method), path)
    x = images(PADDLE, key=1)
    assert_same_bits(fqp.convert(loaded)(x).numpy(), fqp.convert(source)(x).numpy())

    plain = network(PADDLE)
    plain[3] = paddle.nn.Linear(50, 3)
    other = with_quanters(factory, method, plain)
    before = state_of(PADDLE, other)
    with pytest.raises(ValueError, match=r"3\.activation_quanter: it has 50 ranges.* has 54"):
        fqp.load_calibration(other, path)
    assert state_of(PADDLE, other) == before


@each_framework
@pytest.mark.parametrize(
    ("tensors", "metadata", "message"),
    [
        ({}, {"schemes": '{"0": "int8"}'}, "has no ranges for '1'"),
        ({}, {"schemes": json.dumps({**SCHEMES, "fc": "int8"})}, "has ranges for 'fc'"),
        ({}, {"schemes": json.dumps({**SCHEMES, "1": "int4"})}, "into 1: its scheme.*'int4'"),
        ({}, {"schemes": "[" * 100000}, "damaged"),
        ({}, {"schemes": None}, "damaged"),
        ({"1.seen": np.ones(4, bool)}, {}, "into 1: it has 3 ranges, and the file has 4"),
        ({"1.range": np.ones((1, 3), np.float32)}, {}, r"into 1: .* shape \(2, 3\)"),
        ({"1.range": np.ones((2, 3))}, {}, "into 1: .*float32"),
        ({"1.range": np.full((2, 3), np.nan, np.float32)}, {}, "into 1: .*not finite"),
        ({"1.range": -TENSORS["1.range"]}, {}, "into 1: .*negative"),
        ({"1.range": None}, {}, "into 1: the file lacks '1.range'"),
        ({"2.range": np.float32([1])}, {}, "'2.range' belongs to no layer"),
        ({}, {"fakequant.version": "99"}, "needs a newer fakequant"),
        ({}, {"fakequant.kind": "packed"}, "'packed' file, not a 'calibration' file"),
        ({}, {"fakequant.kind": None}, "not a fakequant calibration file"),
    ],
)
def test_a_file_that_does_not_fit_changes_nothing(f, tensors, metadata, message, path):
    save_file(without_none(TENSORS | tensors), path, without_none(METADATA | metadata))
    model = layers(f)
    model(f.tensor([[7, 8, -9]]))
    before = state_of(f, model)
    with pytest.raises(ValueError, match=message) as caught:
        f.q.load_calibration(model, path)
    assert str(path) in str(caught.value)
    assert state_of(f, model) == before


def damaged_files(whole, random):
    size = int.from_bytes(whole[:8], "little")
    for length in range(0, len(whole), 5):
        yield whole[:length]
    for _ in range(400):
        content = np.frombuffer(whole, np.uint8).copy()
        content[random.integers(len(whole), size=2)] ^= 1 << random.integers(8, size=2, dtype="u1")
        yield content.tobytes()
    # Headers that are still JSON get past the parser, to our own checks.
    fields = {
        "dtype": ["BF16", "F8_E4M3", "F4", "C64", "I32", "U8", "F64", "", 7],
        "shape": [[], [0], [6], [3, 2], [1, 2, 3], [2**40, 2**40], [-1], [1] * 80, None],
        "data_offsets": [[0, 0], [4, 0], [0, 2**62], [1]],
    }
    for name in TENSORS:
        for field, values in fields.items():
            for value in values:
                header = json.loads(whole[8 : 8 + size])
                header[name][field] = value
                text = json.dumps(header).encode()
                yield len(text).to_bytes(8, "little") + text + whole[8 + size :]
    for scheme in "", "int8:axis=", "int99", "\0", "\ud800", "é", 5, None, ["int8"]:
        yield save(TENSORS, METADATA | {"schemes": json.dumps(SCHEMES | {"1": scheme})})


def test_a_damaged_file_is_refused_by_name_or_gives_usable_ranges(path):
    # safetensors writes its metadata in another order each time.
    whole = save(TENSORS, METADATA)
    size = int.from_bytes(whole[:8], "little")
    header = json.dumps(json.loads(whole[8 : 8 + size]), sort_keys=True).encode()
    whole = len(header).to_bytes(8, "little") + header + whole[8 + size :]
    model, refused, loaded = layers(TORCH, channels=3), 0, 0
    for content in damaged_files(whole, generator("calibration file")):
        path.write_bytes(content)
        before = state_of(TORCH, model)
        try:
            fqt.load_calibration(model, path)
        except ValueError as error:
            assert str(path) in str(error)
            assert state_of(TORCH, model) == before
            refused += 1
        else:
            assert all(each.isfinite().all() and each.min() >= 0 for each in model.buffers())
            assert model[1].range.shape == (2, 3)
            loaded += 1
    assert refused > 500
    assert loaded > 0


@pytest.mark.filterwarnings("ignore:The program will return to single-card")
@pytest.mark.parametrize(
    ("f", "wrap"),
    [
        (TORCH, lambda model: torch.compile(torch.nn.DataParallel(model), backend="eager")),
        (PADDLE, paddle.DataParallel),
    ],
)
def test_files_do_not_depend_on_a_wrapper(f, wrap, path):
    model = f.q.calibrate(prepared(f), [images(f)], progress=False)
    model.eval()
    for save_model, load_model in (
        (f.q.save_calibration, f.q.load_calibration),
        (f.q.save_packed, f.q.load_packed),
    ):
        save_model(wrap(model), path)
        fresh = load_model(prepared(f), path)
        fresh.eval()
        assert_same_bits(f.array(fresh(images(f))), f.array(model(images(f))))
