"""Attention in Paddle, against attention that is written out with `fake_quantize`."""

import copy

import fakequant as fq
import fakequant.paddle as fqp
import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.incubate.nn import FusedFeedForward
from paddle.nn import functional

BLOCKS = "int4:block=2"


@pytest.fixture(autouse=True)
def _seed():
    paddle.seed(0)


def rounded(x, axis=-1):
    return fq.fake_quantize(x, f"{BLOCKS},axis={axis}")


def same(x, axis=-1):
    return x


def assert_close(found, expected):
    np.testing.assert_allclose(found.numpy(), expected.numpy(), atol=1e-5)


def heads(x):
    return x.reshape([0, 0, 2, 4]).transpose([0, 2, 1, 3])


@pytest.mark.parametrize(
    ("include", "operand", "cached"), [("attention", rounded, same), ("kv_cache", same, rounded)]
)
def test_products(include, operand, cached):
    layer = nn.MultiHeadAttention(8, 2, kdim=4, vdim=6, need_weights=True)
    inputs = paddle.randn([3, 5, 8]), paddle.randn([3, 6, 4]), paddle.randn([3, 6, 6])
    mask = paddle.ones([5, 6]).tril().astype("bool")
    projections = layer.q_proj, layer.k_proj, layer.v_proj
    q, k, v = (heads(each(x)) for each, x in zip(projections, inputs, strict=True))
    scores = operand(q) @ operand(cached(k)).mT / 2
    weights = functional.softmax(scores.masked_fill(~mask, -np.inf))
    y = operand(weights) @ operand(cached(v), -2)
    expected = layer.out_proj(y.transpose([0, 2, 1, 3]).flatten(2))
    fqp.prepare(layer, include={include: BLOCKS})
    y, found = layer(*inputs, attn_mask=mask)
    assert_close(y, expected)
    assert_close(found, weights)
    weight = layer.k_proj.weight
    assert_close(*(paddle.grad(each.square().sum(), weight)[0] for each in (y, expected)))
    assert type(fqp.unprepare(layer)) is nn.MultiHeadAttention


def test_both_caches_hold_rounded_values_and_change_no_result():
    block = nn.TransformerDecoderLayer(8, 2, 8, dropout=0.0)
    model = fqp.prepare(nn.TransformerDecoder(block, 2), activation=BLOCKS, include="kv_cache")
    x, memory = paddle.randn([3, 4, 8]), paddle.randn([3, 5, 8])
    whole = model(x, memory, paddle.full([4, 4], -np.inf).triu(1))
    cache = model.gen_cache(memory)
    for at in range(4):
        y, cache = model(x[:, at : at + 1], memory, cache=cache)
        assert_close(y, whole[:, at : at + 1])
    first, (own, static) = model.layers[0], cache[0]
    assert_close(own.k, rounded(heads(first.self_attn.k_proj(x))))
    assert_close(static.v, rounded(heads(first.cross_attn.v_proj(memory))))


@pytest.mark.parametrize("full_graph", [True, False])
def test_to_static(full_graph):
    layer, x = nn.MultiHeadAttention(8, 2), paddle.randn([3, 5, 8])
    fqp.prepare(layer, include={"attention": "int8", "kv_cache": "int8"})
    twin = paddle.jit.to_static(copy.deepcopy(layer), full_graph=full_graph)
    assert_close(twin(x), layer(x))
    for name in "query", "probabilities", "key_cache", "value_cache":
        assert_close(*(getattr(each, f"{name}_quantizer").range for each in (twin, layer)))


@pytest.mark.parametrize("width", [8, 4])
def test_the_layer_of_paddle_compat(width):
    layer = paddle.compat.nn.MultiheadAttention(8, 2, kdim=width, vdim=width)
    twin, x, memory = copy.deepcopy(layer), paddle.randn([5, 3, 8]), paddle.randn([4, 3, width])
    for parameter in (each for each in twin.parameters() if each.ndim == 2):
        parameter.set_value(rounded(parameter))
    twin.out_proj.register_forward_pre_hook(lambda _, inputs: rounded(inputs[0]))
    fqp.prepare(layer, BLOCKS, BLOCKS)
    assert_close(layer(x, memory, value=memory)[0], twin(*map(rounded, (x, memory, memory)))[0])
    assert fqp.summary(layer).left == {}


def test_a_fused_layer_is_left():
    model = fqp.prepare(nn.LayerList([nn.Linear(2, 2), FusedFeedForward(4, 4)]), "int8")
    assert "one GPU operator" in fqp.summary(model).left["1._linear1_weight"]


def test_a_subclass_that_wraps_the_stock_forward():
    class Residual(nn.MultiHeadAttention):
        def forward(self, x):
            return x + super().forward(x)

    class Other(nn.MultiHeadAttention):
        def forward(self, x):
            return self.out_proj(x)

    layer, x = Residual(8, 2), paddle.randn([3, 5, 8])
    q, k, v = (rounded(heads(each(x))) for each in (layer.q_proj, layer.k_proj, layer.v_proj))
    y = rounded(functional.softmax(q @ k.mT / 2)) @ v
    expected = x + layer.out_proj(y.transpose([0, 2, 1, 3]).flatten(2))
    fqp.prepare(layer, include={"attention": BLOCKS, "kv_cache": BLOCKS})
    assert_close(layer(x), expected)
    assert_close(paddle.jit.to_static(layer, full_graph=True)(x), expected)
    with pytest.raises(RuntimeError, match="no effect: Other"):
        fqp.prepare(Other(8, 2), include={"attention": BLOCKS})(x)
