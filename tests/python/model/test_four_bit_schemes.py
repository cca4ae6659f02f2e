"""Code books and the rules full, signed and mean, in layers, graphs and files."""

import copy

import fakequant as fq
import numpy as np
import paddle
import pytest
import reference
import torch
from layers.frameworks import PADDLE, TORCH, calibrated, each_framework, normal
from support import assert_same_bits

# None of its values has a short binary expansion.
OWN = "codebook(-0.9,-0.33333334,1e-5,0.7)"
SCHEMES = ["q4_0", "q8_0", "iq4_nl", "nf4", "binary", "ternary:block=-1", f"{OWN}:block=16"]
SCHEMES += ["int4:scale_rule=full"]


def linear(f, key=0):
    """Has the same weight in both frameworks."""
    layer, weight = f.nn.Linear(128, 6), normal(6, 128, key=key)
    f.assign(layer.weight, weight.T if f.out_axis else weight)
    return layer


def rounded_weight(f, layer):
    weight = f.array(layer.weight_quantizer(layer.weight))
    return weight.T if f.out_axis else weight


@each_framework
@pytest.mark.parametrize("scheme", SCHEMES)
def test_functions_and_gradients(f, scheme):
    values, upstream = normal(4, 128), normal(4, 128, key=1)
    q = fq.quantize(f.tensor(values), scheme)
    assert_same_bits(f.array(fq.dequantize(q)), reference.fake_quantize(values, scheme))

    # Half of the computed scale, so that some values are clamped.
    halved = f.array(q.scale) / np.float32(2)
    x, scale = f.tensor(values, grad=True), f.tensor(halved, grad=True)
    y = fq.fake_quantize(x, scheme, scale=scale)
    y.backward(f.tensor(upstream))
    expected = reference.simulate(values, scheme, scale=halved)
    assert_same_bits(f.array(y), expected.output)
    assert not expected.inside.all()
    np.testing.assert_array_equal(f.array(x.grad), upstream * expected.inside)
    by_group = (halved.size, -1)
    steps = values.reshape(by_group) / halved.reshape(-1, 1)
    slopes = expected.levels.reshape(by_group) - steps * expected.inside.reshape(by_group)
    sums = (upstream.reshape(by_group) * slopes).sum(1)
    np.testing.assert_allclose(f.array(scale.grad).ravel(), sums, rtol=1e-3, atol=1e-3)


@each_framework
@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_prepared_layer_and_its_packed_file(f, scheme, tmp_path):
    layer, fresh = (f.q.prepare(linear(f, key), scheme) for key in (0, 1))
    expected = reference.fake_quantize(normal(6, 128), scheme)
    assert_same_bits(rounded_weight(f, copy.deepcopy(layer)), expected)
    f.q.save_packed(layer, tmp_path / "m.safetensors")
    assert fq.load_packed(tmp_path / "m.safetensors").keys() == {"weight", "bias"}
    f.q.load_packed(fresh, tmp_path / "m.safetensors")
    assert fresh.weight_quantizer.enabled
    assert_same_bits(rounded_weight(f, fresh), expected)


@each_framework
@pytest.mark.parametrize("scheme", ["ternary", OWN, "int4:scale_rule=full"])
@pytest.mark.parametrize("observer", ["moving_average", "learned"])
def test_an_observer_keeps_the_range_that_the_rule_computes(f, scheme, observer):
    x, later = normal(8, 32), 3 * normal(8, 32, key=1)
    layer = calibrated(f, f.q.FakeQuantize(scheme, observer), x)
    layer.eval()
    scale = reference.simulate(x, scheme).scale
    expected = reference.fake_quantize(later, scheme, scale=scale)
    assert_same_bits(f.array(layer(f.tensor(later))), expected)


@each_framework
@pytest.mark.parametrize("scheme", ["ternary", "binary:axis=in", "int4:scale_rule=signed"])
def test_shared_scales_are_those_of_the_fused_weight(f, scheme):
    model = f.q.prepare(f.nn.Sequential(linear(f, 0), linear(f, 1)), scheme, share=[("0", "1")])
    fused = np.vstack([normal(6, 128, key=key) for key in (0, 1)])
    expected = reference.fake_quantize(fused, scheme.replace("axis=in", "axis=1"))
    assert_same_bits(np.vstack([rounded_weight(f, each) for each in model]), expected)


def test_a_table_survives_each_frameworks_graph(tmp_path):
    values, book = normal(4, 32), fq.Scheme(OWN).format
    expected = reference.fake_quantize(reference.cast(values, OWN), f"{OWN}:block=8")

    def function(x):
        return fq.fake_quantize(fq.cast(x, book), fq.Scheme(book, block=8))

    def makes_its_table(x):
        return fq.cast(x, fq.CodeBook([-0.9, -1 / 3, 1e-5, 0.7]))

    for each, result in (function, expected), (makes_its_table, reference.cast(values, OWN)):
        compiled = torch.compile(each, fullgraph=True, backend="aot_eager")
        assert_same_bits(compiled(TORCH.tensor(values)).numpy(), result)
    spec = [paddle.static.InputSpec([None, 32])]
    paddle.jit.save(paddle.jit.to_static(function, spec, full_graph=True), str(tmp_path / "f"))
    loaded = paddle.jit.load(str(tmp_path / "f"))
    assert_same_bits(loaded(PADDLE.tensor(values)).numpy(), expected)


@pytest.mark.parametrize("scheme", ["nf4_codebook", "binary"])
def test_paddles_own_operators_refuse_by_name(scheme, tmp_path):
    model = PADDLE.q.prepare(paddle.nn.Sequential(linear(PADDLE)), scheme)
    with pytest.raises(ValueError, match=rf"0\.weight_quantizer.*'{scheme}'"):
        PADDLE.q.export(model, tmp_path / "m", [paddle.static.InputSpec([None, 128])])
    assert not list(tmp_path.iterdir())
