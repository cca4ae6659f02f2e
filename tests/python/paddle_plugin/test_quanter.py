"""Quanter and Observer: ranges, gradients, state and checkpoints."""

import copy

import fakequant as fq
import fakequant.paddle as fqp
import numpy as np
import paddle
import pytest
from paddle import _C_ops, nn
from paddle.quantization import PTQ, QAT, QuantConfig
from paddle_plugin.helpers import (
    array,
    assert_same,
    images,
    leaf,
    quantized,
    small_network,
    tensor,
    train,
)
from support import each_dtype, varied

NAN, INF = float("nan"), float("inf")
STATEFUL = ["moving_average", "running_max", "window"]
each_observer = pytest.mark.parametrize("observer", STATEFUL)


def build(scheme="int8", observer=None, factory=fqp.Quanter, **keywords):
    return factory(scheme, observer, **keywords)._instance(nn.ReLU())


def state_of(layer):
    return {name: array(value).tolist() for name, value in layer.state_dict().items()}


def expected_ranges(observer, maxima, window_size):
    accum = state = np.float32(0)
    for step, latest in enumerate(maxima):
        accum, state = np.float32(0.9) * accum + latest, np.float32(0.9) * state + np.float32(1)
        first = max(0, step + 1 - window_size) if observer == "window" else 0
        yield accum / state if observer == "moving_average" else maxima[first : step + 1].max(0)


@each_observer
@pytest.mark.parametrize("scheme", ["int8", "int4:axis=1", "float8_e4m3fn:axis=-1"])
def test_each_call_uses_the_range_that_includes_it(observer, scheme):
    layer = build(scheme, observer, window_size=3)
    batches = np.stack([varied((5, 4), key=step) for step in range(12)])
    maxima = np.abs(batches).max(1) if "axis" in scheme else np.abs(batches).max((1, 2))[:, None]
    paddle_scheme = scheme + ("," if ":" in scheme else ":") + "arithmetic=paddle"
    for x, expected in zip(batches, expected_ranges(observer, maxima, 3), strict=True):
        y = layer(tensor(x))
        assert_same(layer.scales(), expected)
        assert_same(y, fq.fake_quantize(x, paddle_scheme, range=expected.squeeze()))


def test_defaults_depend_on_the_role():
    factory = fqp.Quanter("int8")
    linear = quantized(nn.Sequential(nn.Linear(2, 3)), factory, factory)[0]
    for size in 1, 20:
        linear(tensor([[size, 0]]))
        linear.weight.set_value(size * linear.weight)
    assert_same(linear.activation_quanter.scales(), [np.float32(20.9) / np.float32(1.9)])
    assert_same(linear.weight_quanter.scales(), linear.weight.abs().max()[None])
    expected = _C_ops.fake_quantize_dequantize_abs_max(linear.weight, 8, 0)[0]
    assert_same(linear.weight_quanter(linear.weight), expected)


@pytest.mark.parametrize(
    "scheme",
    [
        "int8_narrow",
        "float4_e2m1fn",
        "int8:arithmetic=reciprocal",
        "uint8:symmetric=true",
        "uint4:symmetric=false",
        "int4:block=8",
        "mxfp4",
        "nvfp4",
    ],
)
def test_a_scheme_that_paddle_cannot_deploy_keeps_its_own_arithmetic(scheme):
    x, model = varied((1000,)), nn.Sequential(build(scheme))
    assert_same(model(tensor(x)), fq.fake_quantize(x, scheme))
    with pytest.raises(ValueError, match=f"'{fq.Scheme(scheme)}' quanter .* cannot be converted"):
        fqp.convert(model)


@pytest.mark.parametrize(
    ("observer", "estimator", "expected"),
    [("moving_average", None, 0), ("moving_average", "Identity", 1), ("dynamic", None, 1)],
)
def test_estimators(observer, estimator, expected):
    layer = build("int4", observer, estimator=estimator)
    layer(tensor([1]))
    x = leaf([0.5, 100])
    layer(x).sum().backward()
    assert_same(x.grad, [1, expected])


def test_backward_uses_the_range_of_its_own_call():
    layer, x = build("int4"), leaf([0.5, 100])
    layer(tensor([1]))
    y = layer(x)
    layer(tensor([1e6]))
    y.sum().backward()
    assert_same(x.grad, [1, 0])


@each_observer
def test_evaluation_uses_the_range_and_never_moves_it(observer):
    layer = build(observer=observer)
    layer(tensor([0, 1]))
    before = state_of(layer)
    layer.eval()
    assert_same(layer(tensor([0, 100])), [0, 1])
    assert state_of(layer) == before


@each_observer
@pytest.mark.parametrize("scheme", ["int4", "int4:axis=0"])
def test_evaluation_before_any_data_computes_the_range(observer, scheme):
    layer, x = build(scheme, observer), tensor([[1, 3, INF], [NAN, NAN, NAN]])
    layer.eval()
    for size in 1, 5:
        assert_same(layer(size * x), build(scheme, "dynamic")(size * x))


@each_observer
def test_a_range_of_zero_is_data(observer):
    layer = build(observer=observer)
    layer(tensor([0]))
    layer.eval()
    assert_same(layer(tensor([5])), [0])


@each_observer
def test_non_finite_values_and_empty_batches_are_as_if_absent(observer):
    clean, poisoned = (build(observer=observer, window_size=2) for _ in range(2))
    for values in [3, 1], [2], [1]:
        clean(tensor(values))
        for batch in [INF, NAN], [*values, -INF, NAN], []:
            poisoned(tensor(batch))
        assert state_of(poisoned) == state_of(clean)


@pytest.mark.parametrize(
    "narrow",
    [
        lambda model: model.to(dtype="bfloat16"),
        lambda model: model.bfloat16(),
        lambda model: model.astype("bfloat16"),
        lambda model: paddle.amp.decorate(model, level="O2", dtype="bfloat16"),
    ],
    ids=["to", "bfloat16", "astype", "amp"],
)
def test_state_stays_float32(narrow):
    layer = narrow(nn.Sequential(build()))[0]
    for size in [1] + 500 * [1.25]:
        y = layer(paddle.full([2], size, "bfloat16"))
    assert y.dtype == paddle.bfloat16
    assert abs(layer.scales().item() - 1.25) < 1e-6


@each_dtype
@each_observer
def test_every_dtype(observer, dtype):
    layer, x = build("int8:axis=0", observer), tensor([[127, 3.25], [0.5, -254]], dtype)
    expected = np.array([[127, 3], [0, -254]], dtype)
    assert_same(layer(x), expected)
    layer.eval()
    assert_same(layer(x), expected)
    assert_same(layer.scales(), [127, 254])


@each_observer
def test_state_saturates(observer):
    layer = build(observer=observer)
    for _ in range(3):
        layer(tensor([1e300], np.float64))
    assert 1e38 < layer.scales().item() < INF


@each_observer
@pytest.mark.filterwarnings("error:Skip loading")
def test_a_checkpoint_loads_into_a_model_that_never_ran(observer, tmp_path):
    def fresh():
        activation = fqp.Quanter("int4:axis=in", observer, window_size=2)
        return quantized(small_network(), activation, fqp.Quanter("int8:axis=out"))

    trained, loaded = train(fresh()), fresh()
    paddle.save(trained.state_dict(), str(tmp_path / "state"))
    assert loaded.set_state_dict(paddle.load(str(tmp_path / "state"))) == ([], [])
    for name in "activation_quanter", "weight_quanter":
        assert_same(getattr(loaded[0], name).scales(), getattr(trained[0], name).scales())
    for mode in "eval", "train", "train":
        for model in trained, loaded:
            getattr(model, mode)()
        assert_same(loaded(0.1 * images(8)), trained(0.1 * images(8)))
        assert state_of(loaded) == state_of(trained)


def test_a_checkpoint_from_before_any_data_loads(tmp_path):
    paddle.save(build("int8:axis=0").state_dict(), str(tmp_path / "state"))
    layer = build("int8:axis=0")
    assert layer.set_state_dict(paddle.load(str(tmp_path / "state"))) == ([], [])
    assert_same(layer(tensor([1, 2, 4])), [1, 2, 4])


@each_observer
@pytest.mark.parametrize("static", [False, True])
@pytest.mark.filterwarnings("error:Skip loading")
def test_rewinding_to_before_any_data(observer, static):
    def fresh():
        activation = fqp.Quanter("int4:axis=in", observer, window_size=2)
        return quantized(small_network(), activation, fqp.Quanter("int8:axis=out"))

    model, twin = fresh(), fresh()
    start = {name: value.clone() for name, value in model.state_dict().items()}
    call = paddle.jit.to_static(model.forward, full_graph=True) if static else model
    call(100 * images())
    assert model.set_state_dict(start) == ([], [])
    with pytest.raises(ValueError, match="has seen no data"):
        fqp.convert(model)
    assert_same(call(images()), twin(images()))
    assert state_of(model) == state_of(twin)
    assert_same(fqp.convert(model)(images()), fqp.convert(twin)(images()))


def test_state_for_other_channels_is_skipped_whole():
    source, layer = build("int8:axis=0"), build("int8:axis=0")
    source(tensor([1, 2]))
    source.frozen = True
    layer(tensor([9, 9, 9]))
    before = state_of(layer)
    with pytest.warns(UserWarning, match="Skip loading.*it has 3 ranges, and the checkpoint has 2"):
        missing, _ = layer.set_state_dict(source.state_dict())
    assert sorted(missing) == sorted(before)
    assert state_of(layer) == before


def test_a_state_dict_without_hooks_holds_tensors():
    state = build("int8:axis=0").state_dict(use_hook=False)
    assert all(isinstance(value, paddle.Tensor) for value in state.values())


def test_each_channel_has_its_own_window():
    layer = build("int8:axis=0", "window", window_size=2)
    for value, expected in (1, 1), (5, 5), (NAN, 5), (1, 5), (1, 1):
        layer(tensor([value, 2]))
        assert_same(layer.scales(), [expected, 2])


def test_a_copy_has_its_own_state_and_weight():
    model = quantized(small_network(), fqp.Quanter("int8:axis=1"), fqp.Quanter("int8"))
    before, twin = state_of(model), copy.deepcopy(model)
    train(twin)
    assert state_of(model) == before
    assert_same(twin[3].weight_quanter.scales(), twin[3].weight.abs().max()[None])
    assert len(twin.parameters()) == len(small_network().parameters())


def test_named_axes():
    model = train(
        quantized(small_network(), fqp.Quanter("int8:axis=in"), fqp.Quanter("int8:axis=out"))
    )
    described = [
        (quanter.quant_axis(), *quanter.scales().shape)
        for layer in (model[0], model[3])
        for quanter in (layer.activation_quanter, layer.weight_quanter)
    ]
    assert described == [(1, 3), (0, 4), (1, 36), (1, 5)]
    channels_last = fqp.Quanter("float8_e5m2:axis=in")._instance(
        nn.Conv2D(5, 2, 1, data_format="NHWC")
    )
    channels_last(images())
    assert channels_last.quant_axis() == 3


@each_observer
def test_an_observer_records_in_either_mode_and_changes_nothing(observer):
    layer, maxima = build("int4", observer, fqp.Observer), np.float32([[3], [1], [2]])
    for step, expected in enumerate(expected_ranges(observer, maxima, 10000)):
        layer.training = step == 1
        x = tensor(maxima[step])
        assert layer(x) is x
        layer.cal_thresholds()
        assert_same(layer.scales(), expected)


@pytest.mark.parametrize(("method", "factory"), [(QAT, fqp.Quanter), (PTQ, fqp.Observer)])
def test_a_global_configuration_also_wraps_layers_without_weights(method, factory):
    model = small_network()
    model.training = method is QAT
    model = method(QuantConfig(factory("int8"), factory("int8"))).quantize(model)
    model(images())
    assert_same(model[1]._observer.scales(), model[0](images()).abs().max()[None])


def test_a_global_configuration_lets_token_ids_through():
    model, ids = nn.Sequential(nn.Embedding(5, 2), nn.Linear(2, 1)), paddle.to_tensor([[0, 4]])
    model.eval()
    observed = PTQ(QuantConfig(fqp.Observer("int8"), fqp.Observer("int8"))).quantize(model)
    assert_same(observed(ids), model(ids))
    assert_same(observed[1].activation_quanter.scales(), model[0](ids).abs().max()[None])


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"scheme": 8}, TypeError, "scheme"),
        ({"observer": "lsq"}, ValueError, "observer must be .*learned, got 'lsq'"),
        ({"estimator": "lsq"}, ValueError, "estimator must be"),
        ({"window_size": 0}, ValueError, "window_size must be from 1"),
        ({"window_size": 2.5}, TypeError, "window_size must be an integer"),
    ],
)
def test_bad_configuration(arguments, error, message):
    with pytest.raises(error, match=message):
        fqp.Quanter(**{"scheme": "int8", **arguments})


@each_observer
@pytest.mark.parametrize(
    ("x", "error", "message"),
    [
        (tensor([[1, 2, 3]]), ValueError, "x must have the 2 channels .* got 3"),
        (tensor([1, 2]), ValueError, "axis"),
        (tensor([[1, 2]], np.int64), TypeError, "x must be float16"),
        ([[1, 2]], TypeError, "x must be a Paddle tensor"),
    ],
)
def test_bad_input_leaves_the_state(observer, x, error, message):
    layer = build("int8:axis=1", observer, window_size=2)
    layer(tensor([[4, 5]]))
    before = state_of(layer)
    with pytest.raises(error, match=message):
        layer(x)
    assert state_of(layer) == before


def test_a_bad_first_input_leaves_the_state():
    layer = build("int8:axis=1")
    before = state_of(layer)
    with pytest.raises(TypeError, match="x must be float16"):
        layer(tensor([[1, 2]], np.int64))
    assert state_of(layer) == before


def test_a_named_axis_needs_a_layer_that_has_it():
    with pytest.raises(
        ValueError, match=r"an integer for the input of ReLU, got 'in'.*add_type_config"
    ):
        build("int8:axis=in")(images())
