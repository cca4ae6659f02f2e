"""Experts that are kept as one parameter, and their routers."""

import copy
import pickle

import fakequant as fq
import fakequant.paddle as fqp
import fakequant.torch as fqt
import numpy as np
import paddle
import pytest
import torch
from support import generator
from tiny_transformers import logits, tiny, train_once

ROWS = "int3:axis=out,arithmetic=reciprocal"


def by_axis(weight, axis):
    """Each matrix with a scale for each index of `axis`."""
    matrices = weight.reshape(-1, *weight.shape[-2:])
    parts = [fq.fake_quantize(each, ROWS.replace("out", str(axis))) for each in matrices]
    return np.stack(parts).reshape(weight.shape)


@pytest.mark.parametrize(
    ("kind", "implementation", "transposed"),
    [
        ("mixtral", "eager", ()),
        ("mixtral", "batched_mm", ()),
        ("qwen3_moe", "grouped_mm", ()),
        ("granitemoe", None, ()),
        ("phimoe", None, ()),
        ("nemotron_h", None, ()),
        ("gpt_oss", "eager", ("gate_up_proj", "down_proj")),
        ("llama4_text", None, ("gate_up_proj", "down_proj")),
        ("dbrx", None, ("w2",)),
        ("falcon", None, ()),
        ("jetmoe", None, ()),
        ("deepseek_v3", None, ()),
    ],
)
def test_every_matrix_of_a_model_is_rounded_along_its_outputs(kind, implementation, transposed):
    model = tiny(kind, tie_word_embeddings=False)
    if implementation:
        model.set_experts_implementation(implementation)
    expected = copy.deepcopy(model)
    for name, each in expected.named_parameters():
        if (
            each.ndim > 1
            and "bias" not in name
            and each is not expected.get_input_embeddings().weight
        ):
            axis = int(name.rpartition(".")[2] in transposed)
            each.data = torch.from_numpy(by_axis(each.detach().numpy(), axis))
    assert torch.equal(logits(fqt.prepare(model, ROWS)), logits(expected))
    assert all(each.grad is not None for each in train_once(model).parameters())


def test_summary_counts_all_of_mixtral_but_its_embedding_and_norms():
    model = fqt.prepare(tiny("mixtral", tie_word_embeddings=False), "int4")
    logits(model)
    found = fqt.summary(model)
    assert found.parameters - found.rounded == 64 * 32 + 3 * 32


@pytest.mark.parametrize(
    ("implementation", "inner"), [("eager", 48), ("batched_mm", 48), ("grouped_mm", 10)]
)
def test_both_inputs_of_experts_are_rounded_once_a_call(implementation, inner):
    model = tiny("mixtral", intermediate_size=inner)
    model.set_experts_implementation(implementation)
    experts = fqt.prepare(model, activation="int4", observer="dynamic").model.layers[0].mlp.experts
    x, chosen, shares = torch.randn(6, 32), torch.rand(6, 4).argsort()[:, :2], torch.rand(6, 2)
    with torch.no_grad():
        first = torch.einsum(
            "th,tkoh->tko", fq.fake_quantize(x, "int4"), experts.gate_up_proj[chosen]
        )
        gate, up = first.chunk(2, -1)
        inside = fq.fake_quantize(torch.nn.functional.silu(gate) * up, "int4")
        expected = torch.einsum("tki,tkhi,tk->th", inside, experts.down_proj[chosen], shares)
        experts = pickle.loads(pickle.dumps(experts))
        torch.testing.assert_close(experts(x, chosen, shares), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", ["llama4_text", "nemotron_h", "gpt_oss", "dbrx"])
def test_summary_says_whether_the_down_projection_has_its_input_rounded(kind):
    model = fqt.prepare(tiny(kind), "int8", "int8")
    logits(model)
    found = fqt.summary(model)
    listed = found.left if kind == "dbrx" else found.quantized
    assert sum(name.endswith("experts.down_input") for name in listed) == 1
    assert any(name.endswith("experts.input") for name in found.quantized)
    fqt.enable_quantization(model, False)
    torch.testing.assert_close(logits(model), logits(tiny(kind)))


def own_layer(q, name, shapes, **attributes):
    """A call gives the parameters as its forward sees them."""
    base = torch.nn.Module if q is fqt else paddle.nn.Layer
    layer = type(
        name, (base,), {"forward": lambda self, x: {k: getattr(self, k) for k in shapes}}
    )()
    vars(layer).update(attributes)
    values = {k: generator(k).standard_normal(shape, np.float32) for k, shape in shapes.items()}
    for key, each in values.items():
        if q is fqt:
            layer.register_parameter(key, torch.nn.Parameter(torch.tensor(each)))
        else:
            layer.add_parameter(key, layer.create_parameter(each.shape)).set_value(each)
    return layer, values


PAIR = {"w1": (3, 8, 12), "w2": (3, 12, 8)}


@pytest.mark.parametrize("q", [fqt, fqp])
@pytest.mark.parametrize(
    ("name", "shapes", "attributes", "axes"),
    [
        ("Block", {"a": (3, 24, 8), "b": (3, 8, 12)}, {}, {"a": 0, "b": 0}),
        ("Block", {"b": (3, 4, 8), "a": (3, 8, 8)}, {}, {"a": 1, "b": 1}),
        ("Block", PAIR, {"d_model": 8}, {"w1": 1, "w2": 1}),
        ("Block", PAIR, {"intermediate_size": 8}, {"w1": 0, "w2": 0}),
        ("Block", PAIR | {"b1": (3, 1, 12)}, {}, {"w1": 1, "w2": 1}),
        ("Block", PAIR | {"gate": (3, 8)}, {}, {"w1": 1, "w2": 1, "gate": 0}),
        ("Block", PAIR | {"w3": (3, 8, 12)}, {"dim": 12}, {"w1": 0, "w2": 0, "w3": 0}),
        ("Experts", {"up": (3, 12, 8), "down": (3, 12, 8)}, {"dim": 8}, {"up": 0, "down": 1}),
        ("Experts", {"weight": (3, 8, 12)}, {"in_features": 12}, {"weight": 0}),
        ("Linears", {"weight": (3, 8, 12), "bias": (3, 12)}, {"num_experts": 3}, {"weight": 1}),
        ("TopKGate", {"weight": (8, 3)}, {"n_experts": 3}, {"weight": 1}),
    ],
)
def test_a_layer_of_the_users_tells_its_layout(q, name, shapes, attributes, axes):
    layer, values = own_layer(q, name, shapes, **attributes)
    for key, seen in q.prepare(layer, ROWS)(None).items():
        expected = by_axis(values[key], axes[key]) if key in axes else values[key]
        np.testing.assert_array_equal(seen.detach().numpy(), expected)


def multiply(self, x):
    """Only read, never run. A name ends in the axis of the outputs."""
    yield x @ self.a1[0]
    yield x.matmul(self.b0[0].T)
    yield torch.einsum("ti,eoi->eto", x, self.c0.float())
    yield torch.baddbmm(x, x, self.d0.transpose(1, 2))
    yield paddle.matmul(x, self.e0, transpose_y=True)
    yield paddle.bmm(self.f0, x)
    yield self.functional.linear(x, self.own[0])


@pytest.mark.parametrize("q", [fqt, fqp])
def test_code_tells_the_layout_of_square_experts(q):
    axes = {"a1": 1, "b0": 0, "c0": 0, "d0": 0, "e0": 0, "f0": 0, "own": int(q is fqp)}
    layer, values = own_layer(q, "Experts", dict.fromkeys(axes, (3, 8, 8)))
    type(layer).multiply = multiply
    for key, seen in q.prepare(layer, ROWS)(None).items():
        np.testing.assert_array_equal(seen.detach().numpy(), by_axis(values[key], axes[key]))


@pytest.mark.parametrize("q", [fqt, fqp])
def test_an_untold_layout_matters_only_to_a_scheme_that_needs_it(q):
    layer, values = own_layer(q, "Experts", PAIR, hidden_size=8)
    found = q.summary(q.prepare(layer, "int4:block=4", "int8"))
    assert [*found.quantized] == ["input"]
    assert [*found.left] == ["w1", "w2", "down_input"]
    assert all("register_rule" in reason for reason in found.left.values())
    scheme = "int4:arithmetic=reciprocal"
    seen = q.prepare(q.unprepare(layer), scheme)(None)["w1"].detach().numpy()
    np.testing.assert_array_equal(seen, [fq.fake_quantize(each, scheme) for each in values["w1"]])


@pytest.mark.parametrize("shapes", [{"table": (2, 8, 4)}, {"h": (2, 8, 4), "w": (2, 8, 4)}])
def test_other_stacks_are_not_taken_for_experts(shapes):
    with pytest.raises(ValueError, match="nothing to quantize"):
        fqt.prepare(own_layer(fqt, "Positions", shapes)[0], "int8")
