"""prepare, unprepare and summary, in both frameworks."""

import copy

import fakequant as fq
import numpy as np
import pytest
from layers.frameworks import each_framework, images, network, normal, state_of
from support import assert_same_bits

pytestmark = each_framework
INT4 = "int4:arithmetic=reciprocal"


def rounded_copy(f, layer, rounding):
    """The float layer with weights that `rounding` has rounded."""
    twin = copy.deepcopy(layer)
    f.assign(twin.weight, rounding(f.array(layer.weight)))
    return twin


@pytest.mark.parametrize("kind", ["linear", "convolution", "transposed"])
def test_a_layer_computes_with_a_rounded_weight_and_input(f, kind):
    layer, x, out_axis, in_axis = {
        "linear": (f.nn.Linear(5, 3), normal(2, 5), f.out_axis, -1),
        "convolution": (
            f.Conv(4, 6, 3, padding=1, padding_mode="reflect"),
            normal(2, 4, 5, 5),
            0,
            1,
        ),
        "transposed": (f.Transposed(4, 6, 3, stride=2), normal(2, 4, 5, 5), 1, 1),
    }[kind]
    twin = rounded_copy(f, layer, lambda w: fq.fake_quantize(w, f"{INT4},axis={out_axis}"))
    assert f.q.prepare(layer, weight=f"{INT4},axis=out", activation=f"{INT4},axis=in") is layer
    assert list(layer.input_quantizer.range.shape) == [x.shape[in_axis]]
    expected = twin(f.tensor(fq.fake_quantize(x, f"{INT4},axis={in_axis}")))
    assert_same_bits(f.array(layer(f.tensor(x))), f.array(expected))


@pytest.mark.parametrize("kind", ["linear", "depthwise", "transposed"])
def test_blocks_run_along_what_the_layer_sums_over(f, kind):
    def by_rows(w):
        return fq.fake_quantize(w.reshape(len(w), -1), "int4:block=4").reshape(w.shape)

    def by_outputs(w):
        return np.concatenate([by_rows(g.swapaxes(0, 1)).swapaxes(0, 1) for g in np.split(w, 2)])

    layer, x, rounding = {
        "linear": (
            f.nn.Linear(8, 8),
            normal(8, 8),
            lambda w: by_rows(w.T).T if f.out_axis else by_rows(w),
        ),
        "depthwise": (f.Conv(8, 8, 3, groups=8), normal(2, 8, 5, 5), by_rows),
        "transposed": (f.Transposed(8, 6, 3, groups=2), normal(2, 8, 5, 5), by_outputs),
    }[kind]
    expected = rounded_copy(f, layer, rounding)(
        f.tensor(fq.fake_quantize(x, "int4:block=4,axis=1"))
    )
    f.q.prepare(layer, weight="int4:block=4", activation="int4:block=4")
    assert_same_bits(f.array(layer(f.tensor(x))), f.array(expected))


def test_the_gradient_of_the_output_is_rounded(f):
    model, twin = f.q.prepare(f.nn.Linear(4, 3), gradient="float8_e5m2"), f.nn.Linear(4, 3)
    upstream, x = normal(5, 3), f.tensor(normal(5, 4))
    model(x).backward(f.tensor(upstream))
    twin(x).backward(f.tensor(fq.fake_quantize(upstream, "float8_e5m2")))
    assert_same_bits(f.array(model.weight.grad), f.array(twin.weight.grad))


def test_names_ties_and_an_existing_optimizer_keep_working(f):
    model = f.nn.Sequential(f.nn.Linear(4, 4), f.nn.Linear(4, 4))
    model[1].weight = model[0].weight
    parameters, before = dict(model.named_parameters()), f.array(model[0].weight)
    optimizer = f.sgd(model.parameters(), 0.1)
    f.q.prepare(model, weight="int8:axis=out", activation="int8")
    assert [(k, id(v)) for k, v in model.named_parameters()] == [
        (k, id(v)) for k, v in parameters.items()
    ]
    assert isinstance(model[0], f.nn.Linear)
    model(f.tensor(normal(3, 4))).sum().backward()
    optimizer.step()
    assert model[1].weight is model[0].weight
    assert (f.array(model[0].weight) != before).all()


@pytest.mark.parametrize("undo", ["unprepare", "turn off"])
def test_undoing_gives_the_float_model(f, undo):
    model, plain = network(f), network(f)
    f.q.prepare(model, "int2", "int2", gradient="int2", observer="learned", outputs=["1", ""])
    assert (f.array(model(images(f))) != f.array(plain(images(f)))).any()
    if undo == "unprepare":
        f.q.unprepare(model)
        assert state_of(f, model) == state_of(f, plain)
        assert [type(each) for each in model] == [type(each) for each in plain]
    else:
        f.q.enable_quantization(model, False)
    assert_same_bits(f.array(model(images(f))), f.array(plain(images(f))))


def test_a_copy_uses_its_own_weights(f):
    model = f.q.prepare(network(f), weight="int8", activation="int8", outputs="1")
    twin, before = copy.deepcopy(model), state_of(f, model)
    f.assign(twin[3].weight, np.zeros(twin[3].weight.shape))
    assert_same_bits(f.array(twin(images(f)))[0], f.array(twin[3].bias))
    assert state_of(f, model) == before


def test_a_checkpoint_loads_into_a_model_that_never_ran(f, tmp_path):
    trained, loaded = (
        f.q.prepare(
            network(f),
            "int4:block=8",
            "int8:axis=in",
            weight_observer="learned",
            outputs={"1": "int8:axis=1"},
        )
        for _ in range(2)
    )
    trained(images(f, size=3))
    f.reload(trained, loaded, tmp_path / "state")
    assert_same_bits(f.array(loaded(images(f))), f.array(trained(images(f))))
    assert state_of(f, loaded) == state_of(f, trained)


def tower(f):
    nn = f.nn

    class Tower(f.Layer):
        def __init__(self):
            super().__init__()
            self.embedding = nn.Embedding(4, 4)
            self.body = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
            self.own = type("Own", (nn.Linear,), {"forward": lambda self, x: x})(4, 4)
            self.unseen = nn.Linear(4, 4)
            self.head = nn.Linear(4, 4)
            self.head.weight = self.embedding.weight

        def forward(self, x):
            return self.head(self.own(x + self.body(x)) @ self.unseen.weight)

    return Tower()


def test_overrides_exclusions_and_the_summary(f):
    overrides = {"body": {"weight": "mxfp4"}, "*.1": {"activation": None}}
    model = f.q.prepare(tower(f), "uint8", "uint4", overrides=overrides, exclude="head")
    assert not f.q.summary(model).confirmed
    model(f.tensor(normal(2, 4)))
    summary = f.q.summary(model)
    weight = f"{fq.Scheme('mxfp4', axis=1 - f.out_axis)}, observer=dynamic"
    assert summary.quantized == {
        "body.0.input": "uint4:symmetric=false, observer=moving_average",
        "body.0.weight": weight,
        "body.1.weight": weight,
    }
    assert summary.left == {
        "embedding.weight": "excluded, or include= lacks 'embedding'",
        "own.weight": "Own has a forward of its own",
        "unseen.weight": "it has not been called",
        "head.weight": "excluded, or given no weight scheme",
    }
    assert "Left in float: 4\n  embedding.weight" in str(summary)


def test_a_named_output_is_rounded_once(f):
    model, x = tower(f), f.tensor(normal(8, 4))
    expected = fq.fake_quantize(f.array(model.body(x)), "uint4:symmetric=false")
    f.q.prepare(model, outputs={"body": "uint4:symmetric=false"})
    assert_same_bits(f.array(model.body(x)), expected)
    assert f.array(model.body.quantized_output.quantizer.count).tolist() == [1]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"exclude": ["haed"]}, ValueError, "exclude pattern 'haed' matches no .* 'head'"),
        ({"outputs": "tail*"}, ValueError, r"outputs pattern 'tail\*' matches no"),
        ({"overrides": {"x": {}}}, ValueError, "overrides pattern 'x' matches no"),
        ({"overrides": {"embedding": {}}}, ValueError, "no layer that is quantized"),
        ({"overrides": {"head": {"weights": "int4"}}}, ValueError, "takes weight, .* 'weights'"),
        ({"overrides": {"head": "int4"}}, TypeError, r"overrides\['head'\] must be a dict"),
        ({"overrides": {"head": {"weight": "int8:axis=2"}}}, ValueError, "prepare head: axis"),
        ({"activation": "int8:axis=out"}, ValueError, "'in' for the input of Linear, got 'out'"),
        ({"exclude": "*"}, ValueError, "nothing to quantize"),
        ({"exclude": 3}, TypeError, "exclude must be a name pattern"),
    ],
)
def test_an_error_leaves_the_model(f, arguments, error, message):
    model = tower(f)
    before = repr(model)
    with pytest.raises(error, match=message):
        f.q.prepare(model, **{"weight": "int8", "activation": "int8", **arguments})
    assert repr(model) == before


def test_calls_out_of_order(f):
    with pytest.raises(ValueError, match="call prepare first"):
        f.q.freeze_observers(network(f))
    with pytest.raises(ValueError, match="0 is prepared already"):
        f.q.prepare(f.q.prepare(network(f), "int8"), "int4")
    with pytest.raises(TypeError, match="model must be a"):
        f.q.prepare({}, "int8")
