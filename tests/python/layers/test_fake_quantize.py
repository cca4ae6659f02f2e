"""The FakeQuantize layer: observers, gradients, state and switches, in both frameworks."""

import copy

import fakequant as fq
import numpy as np
import pytest
from layers.frameworks import PADDLE, TORCH, each_framework, normal, state_of
from support import assert_same_bits

pytestmark = each_framework
NAN, INF = float("nan"), float("inf")
TRACKING = ["moving_average", "running_max", "window"]
each_observer = pytest.mark.parametrize("observer", [*TRACKING, "learned"])


def tracked(observer, extremes, window_size):
    """The range after each update, by the definitions."""
    total = weight = np.float32(0)
    for step, latest in enumerate(extremes):
        total, weight = np.float32(0.9) * total + latest, np.float32(0.9) * weight + np.float32(1)
        first = max(0, step + 1 - window_size) if observer == "window" else 0
        yield total / weight if observer == "moving_average" else extremes[first : step + 1].max(0)


def batches(*shape):
    sizes = [3, 1, 0.5, 0.25, 4, 1, 2, 0.1]
    return np.stack([np.float32(size) * normal(*shape, key=i) for i, size in enumerate(sizes)])


@pytest.mark.parametrize("observer", TRACKING)
def test_each_call_uses_the_range_that_includes_it(f, observer):
    scheme, data = "int4:axis=1,arithmetic=reciprocal", batches(5, 3)
    layer = f.q.FakeQuantize(scheme, observer, window_size=3)
    for x, expected in zip(data, tracked(observer, np.abs(data).max(1), 3), strict=True):
        assert_same_bits(f.array(layer(f.tensor(x))), fq.fake_quantize(x, scheme, range=expected))
        assert_same_bits(f.array(layer.range), expected)


@pytest.mark.parametrize("observer", TRACKING)
def test_an_asymmetric_scheme_tracks_both_ends(f, observer):
    scheme, data = "uint4:axis=1,symmetric=false", batches(5, 3) + np.float32([0, 9, -9])
    ends = np.maximum(np.stack([data.max(1), -data.min(1)], 1), 0)
    layer = f.q.FakeQuantize(scheme, observer, window_size=3)
    for x, expected in zip(data, tracked(observer, ends, 3), strict=True):
        q = fq.quantize(expected * np.float32([[1], [-1]]), scheme)
        y = fq.fake_quantize(x, scheme, scale=q.scale, zero_point=q.zero_point)
        assert_same_bits(f.array(layer(f.tensor(x))), y)
        assert_same_bits(f.array(layer.range), expected)


def test_nvfp4_tracks_its_tensor_scale(f):
    layer, x = f.q.FakeQuantize("nvfp4", "running_max"), normal(3, 32)
    layer(f.tensor([[100.0]]))
    expected = fq.fake_quantize(x, "nvfp4", tensor_scale=np.float32(100) / np.float32(6 * 448))
    assert_same_bits(f.array(layer(f.tensor(x))), expected)


@each_observer
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
@pytest.mark.parametrize(
    "scheme", ["int4:axis=0", "uint8:symmetric=true", "int4:symmetric=false", "mxfp4"]
)
def test_evaluation_before_any_data_computes_the_range(f, observer, scheme, dtype):
    layer, x = f.q.FakeQuantize(scheme, observer), f.tensor(normal(3, 40), dtype=dtype)
    layer.eval()
    for size in 1, 5:
        expected = f.q.FakeQuantize(scheme, "dynamic")(size * x)
        assert_same_bits(f.array(layer(size * x)), f.array(expected))


@each_observer
@pytest.mark.parametrize("how", ["eval", "frozen"])
def test_evaluation_and_freezing_keep_the_range(f, observer, how):
    layer = f.q.FakeQuantize("int8", observer)
    layer(f.tensor([0, 1]))
    before = state_of(f, layer)
    layer.eval() if how == "eval" else f.q.freeze_observers(layer)
    assert f.array(layer(f.tensor([0, 100]))).tolist() == [0, 1]
    assert state_of(f, layer) == before


def test_a_layer_that_is_off_still_observes(f):
    layer, x = f.q.FakeQuantize("int2", "running_max"), f.tensor([0.3, 2])
    f.q.enable_quantization(layer, False)
    assert layer(x) is x
    layer.enabled = True
    assert f.array(layer(f.tensor([0.3, 1.5]))).tolist() == [0, 2]


def test_gradient_mask(f):
    layer, x = f.q.FakeQuantize("int4"), f.tensor([7, 7.4, 7.5, -8.5, -8.6], grad=True)
    layer(f.tensor([7]))
    layer.frozen = True
    layer(x).sum().backward()
    # Paddle's arithmetic, which its layers use, has the same codes.
    assert f.array(x.grad).tolist() == [1, 1, 0, 1, 0]


def test_gradient_through_float8(f):
    x = f.tensor([1, 0.5, 0.25], grad=True)
    f.q.FakeQuantize("float8_e4m3fn")(x).backward(f.tensor([0.1] * 3))
    assert_same_bits(f.array(x.grad), np.float32([0.1] * 3))


@pytest.mark.parametrize(("value", "dx", "ds"), [(0.25, 1, -0.25), (7.25, 1, -0.25), (7.75, 0, 7)])
def test_a_learned_range_gets_lsq(f, value, dx, ds):
    layer, x = f.q.FakeQuantize("int4", "learned"), f.tensor([value], grad=True)
    layer(f.tensor([7]))
    layer(x).sum().backward()
    assert f.array(x.grad).tolist() == [dx]
    np.testing.assert_allclose(f.array(layer.range.grad), [ds / 7], rtol=1e-6)


def test_learned_ends_move_only_for_what_they_clip(f):
    # A clipped value comes out as its end, so it has a gradient of 1 for that end alone.
    for value, expected in (50, [[1], [0]]), (-50, [[0], [-1]]):
        layer = f.q.FakeQuantize("uint4:symmetric=false", "learned")
        layer(f.tensor([-5, 10]))
        layer(f.tensor([value])).sum().backward()
        np.testing.assert_allclose(f.array(layer.range.grad), expected, atol=1e-6)


def test_a_learned_range_starts_from_data_and_stays_positive(f):
    layer = f.q.FakeQuantize("int8:axis=0", "learned")
    for x in [0, 2], [3, 5], [9, 9]:
        layer(f.tensor(x))
    assert f.array(layer.range).tolist() == [3, 2]
    # A step past 0 goes back to the start, and one near 0 keeps 1/128 of it.
    f.assign(layer.range, [-1, 1e-9])
    for mode in layer.eval, layer.train:
        mode()
        assert f.array(layer(f.tensor([9, 9]))) == pytest.approx([3, 2 / 128])
    assert f.array(layer.range).tolist() == [3, 2 / 128]


@each_observer
def test_a_channel_of_zeros_evaluates_with_a_fixed_range(f, observer):
    layer = f.q.FakeQuantize("int8:axis=0", observer)
    layer(f.tensor([0, 2]))
    layer.eval()
    assert f.array(layer(f.tensor([5, 5]))) == pytest.approx([0, 2])


@pytest.mark.parametrize("observer", ["dynamic", "moving_average"])
def test_an_unsigned_format_keeps_negative_values_unless_it_is_said_to_be_symmetric(f, observer):
    x = normal(50)
    both_ends = fq.fake_quantize(x, "uint8:symmetric=false")
    said = fq.Scheme("uint8", symmetric=True)
    for scheme, expected in [
        ("uint8", both_ends),
        (fq.Scheme("uint8"), both_ends),
        *((each, fq.fake_quantize(x, "uint8")) for each in (said, copy.deepcopy(said))),
        ("UINT8: Symmetric=True", fq.fake_quantize(x, "uint8")),
    ]:
        assert_same_bits(f.array(f.q.FakeQuantize(scheme, observer)(f.tensor(x))), expected)


@pytest.mark.parametrize("option", ["arithmetic=paddle", "scale_format=float8_e8m0fnu"])
def test_an_unsigned_scheme_that_must_be_symmetric_has_to_say_so(f, option):
    with pytest.raises(ValueError, match=r"negative value into 0.*symmetric=true"):
        f.q.FakeQuantize(f"uint8:{option}")
    layer = f.q.FakeQuantize(f"uint8:{option},symmetric=true")
    assert f.array(layer(f.tensor([-1, 1])))[0] == 0


def test_state_past_the_limit_is_refused_before_it_is_made(f):
    with pytest.raises(ValueError, match=r"4\.9 GiB for 131072 ranges.*smaller window_size"):
        f.q.FakeQuantize("int4:block=2", "window")(f.tensor(np.ones((512, 512))))


@pytest.mark.parametrize(("switch", "value"), [("frozen", True), ("enabled", False)])
def test_an_optimizer_leaves_a_learned_range_that_is_switched_off(f, switch, value):
    layer = f.q.FakeQuantize("int4", "learned")
    optimizer = f.adamw(layer.parameters())
    for step in range(4):
        if step == 2:
            setattr(layer, switch, value)
            before = state_of(f, layer)["range"]
        layer(f.tensor([1, 2 + step], grad=True)).sum().backward()
        optimizer.step()
        f.clear(optimizer)
    assert state_of(f, layer)["range"] == before != [2]


@each_observer
def test_a_moving_average_goes_on_from_another_observers_range(f, observer, tmp_path):
    source, layer = f.q.FakeQuantize("int8", observer, window_size=1), f.q.FakeQuantize("int8")
    source(f.tensor([4]))
    f.reload(source, layer, tmp_path / "state")
    layer(f.tensor([4]))
    assert f.array(layer.range).tolist() == [4]


def test_stochastic_rounding(f):
    layer = f.q.FakeQuantize("int4:rounding=stochastic", "running_max")
    layer(f.tensor([7]))
    x = f.tensor(np.full(10**6, 0.25))
    f.seed(1)
    first, second = f.array(layer(x)), f.array(layer(x))
    assert abs(first.mean() - 0.25) < 0.002
    assert (first != second).any()
    f.seed(1)
    assert_same_bits(f.array(layer(x)), first)
    layer.eval()
    assert not f.array(layer(x)).any()


def test_state_stays_float32(f):
    layer = f.narrow(f.nn.Sequential(f.q.FakeQuantize("int8")))[0]
    one, more = (f.tensor([size], dtype="bfloat16") for size in (1, 1.25))
    for x in [one] + 500 * [more]:
        y = layer(x)
    assert y.dtype == one.dtype
    assert abs(f.array(layer.range)[0] - 1.25) < 1e-6


@each_observer
@pytest.mark.parametrize("scheme", ["int8", "int8:symmetric=false"])
def test_non_finite_values_and_empty_batches_are_as_if_absent(f, observer, scheme):
    clean, poisoned = (f.q.FakeQuantize(scheme, observer, window_size=2) for _ in range(2))
    for values in [3, -1], [2], [1]:
        clean(f.tensor(values))
        for batch in [INF, -NAN], [*values, -INF, NAN], []:
            poisoned(f.tensor(batch))
        assert state_of(f, poisoned) == state_of(f, clean)


@each_observer
@pytest.mark.parametrize("scheme", ["int4:axis=1", "uint4:axis=1,symmetric=false"])
def test_a_checkpoint_loads_into_a_layer_that_never_ran(f, observer, scheme, tmp_path):
    trained, loaded, blank = (f.q.FakeQuantize(scheme, observer, window_size=2) for _ in range(3))
    for x in batches(5, 3):
        trained(f.tensor(x))
    f.reload(trained, f.narrow(loaded), tmp_path / "state")
    x = f.tensor(normal(5, 3))
    for mode in "eval", "train", "train":
        outputs = [f.array((getattr(each, mode)(), each(x))[1]) for each in (loaded, trained)]
        assert_same_bits(*outputs)
        assert state_of(f, loaded) == state_of(f, trained)
    f.reload(blank, loaded, tmp_path / "state")
    assert_same_bits(f.array(loaded(x)), f.array(blank(x)))
    assert state_of(f, loaded) == state_of(f, blank)


@each_observer
def test_a_copy_has_its_own_state(f, observer):
    layer = f.q.FakeQuantize("int8:axis=0", observer)
    before, twin = state_of(f, layer), copy.deepcopy(layer)
    twin(f.tensor([1, 2]))
    assert state_of(f, layer) == before != state_of(f, twin)


@pytest.mark.parametrize("observer", ["dynamic", "moving_average", "learned"])
@pytest.mark.parametrize(
    "scheme",
    [
        "int4:arithmetic=paddle",
        "float8_e4m3fn:axis=1,arithmetic=reciprocal",
        "mxfp4",
        "uint4:symmetric=false",
    ],
)
def test_both_frameworks_give_the_same_bits(f, observer, scheme):
    def run(f):
        layer = f.q.FakeQuantize(scheme, observer)
        layer(f.tensor(0.5 * normal(4, 64)))
        x = f.tensor(normal(4, 64, key=1), grad=True)
        y = layer(x)
        y.backward(f.tensor(normal(4, 64, key=2)))
        return [f.array(each) for each in (y, x.grad, *(p.grad for p in layer.parameters()))]

    for ours, theirs in zip(run(f), run(PADDLE if f is TORCH else TORCH), strict=True):
        assert_same_bits(ours, theirs)


def test_bad_input_leaves_the_state(f):
    layer = f.q.FakeQuantize("int8:axis=1", channels=2)
    before = state_of(f, layer)
    for x, error, message in [
        (f.tensor([[1, 2, 3]]), ValueError, "x must have the 2 channels .* got 3"),
        (f.tensor([1, 2]), ValueError, "axis"),
        (f.tensor([[1, 2]], dtype="int64"), TypeError, "x must be float16"),
        ([[1, 2]], TypeError, "x must be a"),
    ]:
        with pytest.raises(error, match=message):
            layer(x)
    assert state_of(f, layer) == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"scheme": "int8:axis=out"}, "axis must be an integer for the input of FakeQuantize"),
        ({"scheme": "nvfp4", "observer": "learned"}, "'learned' cannot serve 'nvfp4'"),
        ({"scheme": "int8", "observer": "ema"}, "observer must be .*learned, got 'ema'"),
        ({"scheme": "int8", "channels": 0}, "channels must be from 1"),
    ],
)
def test_bad_arguments(f, arguments, message):
    with pytest.raises(ValueError, match=message):
        f.q.FakeQuantize(**arguments)
