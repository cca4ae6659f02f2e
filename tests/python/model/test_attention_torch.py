"""Attention in PyTorch, against attention that is written out with `fake_quantize`."""

import copy
import pickle

import fakequant as fq
import fakequant.torch as fqt
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.attention.flex_attention import flex_attention
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

BLOCKS = "int4:block=2"


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def randn(*shape):
    """In float64, the order of a sum moves no value across a tie."""
    return torch.randn(*shape, dtype=torch.float64)


def rounded(x, axis=-1):
    return fq.fake_quantize(x, f"{BLOCKS},axis={axis}")


def same(x, axis=-1):
    return x


def attend(q, k, v, mask=0.0, operand=rounded, cached=same):
    weights = (operand(q) @ operand(cached(k)).mT * q.shape[-1] ** -0.5 + mask).softmax(-1)
    return operand(weights) @ operand(cached(v), -2), weights


def with_rounded_weights(model):
    twin = copy.deepcopy(model)
    for parameter in twin.parameters():
        if parameter.ndim == 2:
            parameter.data = rounded(parameter.data)
    return twin


def multihead(**options):
    layer = nn.MultiheadAttention(8, 2, dtype=torch.float64, **options)
    for name, parameter in layer.named_parameters():
        if "bias" in name:
            nn.init.normal_(parameter)
    return layer


OPTIONS = [
    {"batch_first": True},
    {"kdim": 4, "vdim": 6, "bias": False},
    {"add_bias_kv": True, "add_zero_attn": True},
]


def calls(layer):
    """Each kind of call that the layer takes."""
    future = torch.ones(5, 5, dtype=torch.bool).triu(1)
    padding = torch.arange(5) >= torch.tensor([[5], [3], [4]])
    x = randn(3, 5, 8) if layer.batch_first else randn(5, 3, 8)
    inputs = [x if n == 8 else randn(*x.shape[:2], n) for n in (8, layer.kdim, layer.vdim)]
    for weights in True, False:
        yield inputs, {"need_weights": weights}
        yield inputs, {"need_weights": weights, "attn_mask": future, "is_causal": True}
        yield inputs, {"need_weights": weights, "attn_mask": future, "key_padding_mask": padding}
    yield inputs, {"attn_mask": randn(6, 5, 5), "average_attn_weights": False}
    yield [randn(5, each.shape[-1]) for each in inputs], {"key_padding_mask": padding[1]}


@pytest.mark.parametrize("options", OPTIONS)
def test_weights_alone_give_the_bits_of_a_stock_layer(options):
    layer = multihead(**options)
    twin = with_rounded_weights(layer)
    fqt.prepare(layer, BLOCKS)
    for mode in torch.enable_grad, torch.no_grad, torch.inference_mode:
        training = mode is torch.enable_grad
        for inputs, keywords in calls(layer):
            with mode():
                y, expected = (each.train(training)(*inputs, **keywords) for each in (layer, twin))
            assert_close(y, expected, rtol=0, atol=0)
    assert fqt.summary(layer).left == {}


@pytest.mark.parametrize("options", OPTIONS)
def test_all_four_projections_round_their_inputs(options):
    layer = multihead(**options)
    inner = with_rounded_weights(layer)
    out_proj, inner.out_proj = inner.out_proj, nn.Linear(8, 8, bias=False, dtype=torch.float64)
    nn.init.eye_(inner.out_proj.weight)
    fqt.prepare(layer, BLOCKS, BLOCKS)
    for inputs, keywords in calls(layer):
        y, weights = inner(*map(rounded, inputs), **keywords)
        assert_close(layer(*inputs, **keywords), (out_proj(rounded(y)), weights))
    with pytest.raises(RuntimeError, match="attn_mask must have shape"):
        layer(*inputs, attn_mask=randn(1, 5))


def test_gradients_of_the_projections_are_rounded():
    layer, x = multihead(batch_first=True), randn(3, 5, 8).requires_grad_()
    qkv = functional.linear(x, layer.in_proj_weight, layer.in_proj_bias)
    qkv = fq.quantize_gradient(qkv, BLOCKS).view(3, 5, 3, 2, 4).permute(2, 0, 3, 1, 4)
    y = layer.out_proj(attend(*qkv, operand=same)[0].transpose(1, 2).flatten(2))
    expected = torch.autograd.grad(fq.quantize_gradient(y, BLOCKS).square().sum(), x)
    y = fqt.prepare(layer, gradient=BLOCKS)(x, x, x)[0]
    assert_close(torch.autograd.grad(y.square().sum(), x), expected)


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("activation", [None, BLOCKS])
def test_nested_tensors(activation):
    layer = fqt.prepare(multihead(batch_first=True).eval(), BLOCKS, activation)
    rows = [randn(2, 8), randn(4, 8)]
    x = torch.nested.as_nested_tensor(rows)
    with torch.no_grad():
        y, weights = layer(x, x, x)
        assert_close(y.unbind(), [layer(each, each, each)[0] for each in rows])
        assert_close(weights[0], functional.pad(layer(*[rows[0]] * 3)[1], (0, 2, 0, 2)))


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize(
    ("activation", "include"), [(None, ()), (BLOCKS, ()), (BLOCKS, "attention")]
)
def test_an_encoder_is_rounded_in_inference_too(activation, include):
    block = nn.TransformerEncoderLayer(8, 2, 6, batch_first=True, dtype=torch.float64)
    model, x = nn.TransformerEncoder(block, 1).eval(), randn(3, 5, 8)
    padding = torch.arange(5) >= torch.tensor([[5], [3], [4]])
    twin, given = with_rounded_weights(model.layers[0]), rounded if activation else same
    own = twin.self_attn
    qkv = functional.linear(given(x), own.in_proj_weight, own.in_proj_bias)
    mask = torch.where(padding, -torch.inf, 0)[:, None, None]
    y = attend(*qkv.view(3, 5, 3, 2, 4).permute(2, 0, 3, 1, 4), mask, rounded if include else same)
    y = twin.norm1(x + own.out_proj(given(y[0].transpose(1, 2).flatten(2))))
    expected = twin.norm2(y + twin.linear2(given(twin.linear1(given(y)).relu())))
    fqt.prepare(model, BLOCKS, activation, include=include)
    with torch.no_grad():
        assert_close(model(x, src_key_padding_mask=padding), expected)


def test_a_subclass_that_wraps_the_stock_forward():
    class Residual(nn.MultiheadAttention):
        def forward(self, x):
            return x + super().forward(x, x, x)[0]

    layer, stock, x = Residual(8, 2, dtype=torch.float64), multihead(), randn(5, 3, 8)
    layer.load_state_dict(stock.state_dict())
    for each in layer, stock:
        fqt.prepare(each, BLOCKS, BLOCKS, include="attention")
    assert_close(layer(x), x + stock(x, x, x)[0])


@pytest.mark.parametrize("need_weights", [True, False])
@pytest.mark.parametrize("include", ["attention", "kv_cache"])
def test_products_of_multihead_attention(include, need_weights):
    layer, x = multihead(batch_first=True).eval(), randn(3, 5, 8)
    mask = torch.full((5, 5), -torch.inf, dtype=x.dtype).triu(1)
    qkv = functional.linear(x, layer.in_proj_weight, layer.in_proj_bias)
    how = (rounded, same) if include == "attention" else (same, rounded)
    y, weights = attend(*qkv.view(3, 5, 3, 2, 4).permute(2, 0, 3, 1, 4), mask, *how)
    expected = layer.out_proj(y.transpose(1, 2).flatten(2)), weights.mean(1)
    fqt.prepare(layer, include={include: BLOCKS})
    with torch.no_grad():
        found = layer(x, x, x, attn_mask=mask, need_weights=need_weights)
    assert_close(found[: 1 + need_weights], expected[: 1 + need_weights])


@pytest.mark.parametrize("gradient", [None, "float32"])
def test_a_loss_that_reads_its_layers_weight(gradient):
    loss = nn.LinearCrossEntropyLoss(4, 3, out_features=(2,), bias=True, dtype=torch.float64)
    x, target = randn(5, 4), torch.randint(3, (5, 2))
    expected = with_rounded_weights(loss)(rounded(x), target)
    fqt.prepare(loss, BLOCKS, BLOCKS, gradient=gradient and BLOCKS)
    assert_close(loss(x, target), expected)
    assert len(fqt.summary(loss).quantized) == 2 + bool(gradient)


class Own(nn.Module):
    """Its projection is a product too, but of a weight."""

    num_heads = 2

    def __init__(self):
        super().__init__()
        self.qkv = nn.Parameter(randn(24, 8) / 3)
        self.normalize = nn.Sequential(nn.Softmax(-1), nn.Dropout(0.0))

    def forward(self, x):
        return self.core(*self.project(x))

    def project(self, x):
        return (x @ self.qkv.T.type_as(x)).unflatten(-1, (3, 2, 4)).permute(2, 0, 3, 1, 4)


class Fused(Own):
    def core(self, q, k, v):
        return functional.scaled_dot_product_attention(q, k, v)


class ByHand(Own):
    def core(self, q, k, v):
        scores = q @ k.transpose(-2, -1)
        scores *= 0.5
        return self.normalize(scores) @ v


class Flat(Own):
    def core(self, q, k, v):
        q, k, v = (each.flatten(0, 1) for each in (q, k, v))
        scores = torch.baddbmm(q.new_zeros(()), batch1=q, batch2=k.mT, alpha=0.5)
        return v.mT.bmm(functional.softmax(scores, -1).mT).mT.unflatten(0, (-1, 2))


class Einsum(Own):
    def core(self, q, k, v):
        scores = torch.einsum("... i d, ... d j -> ... i j", q, k.mT) / 2
        return torch.einsum("bhij,bjhd->bhid", [scores.softmax(-1), v.transpose(1, 2)])


KERNELS = {"fused": functional.scaled_dot_product_attention}


class Backend:
    def run(self, *operands):
        return KERNELS["fused"](*operands)


class Delegating(Own):
    def __init__(self):
        super().__init__()
        self.backend = Backend()

    def core(self, q, k, v):
        return self.backend.run(q, k, v)


@pytest.mark.parametrize("kind", [Fused, ByHand, Flat, Einsum, Delegating])
def test_own_modules(kind):
    layer, x = kind(), randn(3, 5, 8)
    for include, how in [
        ({"attention": BLOCKS}, (rounded, same)),
        ({"kv_cache": BLOCKS}, (same, rounded)),
        ({"attention": BLOCKS, "kv_cache": "int3:block=4"}, (rounded, coarse)),
    ]:
        expected = attend(*layer.project(x), 0.0, *how)[0]
        y = pickle.loads(pickle.dumps(fqt.prepare(layer, include=include)))(x)
        assert_close(y, expected)
        y, expected = (each.square().sum() for each in (layer(x), expected))
        assert_close(torch.autograd.grad(y, layer.qkv), torch.autograd.grad(expected, layer.qkv))
        assert type(fqt.unprepare(layer)) is kind

    fqt.calibrate(fqt.prepare(layer, include={"kv_cache": "int8:axis=head"}), [x], progress=False)
    keys = layer.project(x)[1]
    assert_close(layer.key_cache_quantizer.range, keys.abs().amax((0, 2, 3)).float())


def test_a_rule_of_the_user_goes_with_attention():
    class Ruled(ByHand):
        pass

    fqt.register_rule(Ruled, lambda _: [fqt.Site.weight("qkv", ("out", "in"))])
    layer, x = Ruled(), randn(3, 5, 8)
    expected = attend(*with_rounded_weights(layer).project(x))[0]
    fqt.prepare(layer, BLOCKS, overrides={"*": {"attention": BLOCKS}})
    assert_close(layer(x), expected)


def test_an_exception_leaves_nothing_behind():
    layer, x = fqt.prepare(Outer(), include={"attention": BLOCKS}), randn(3, 5, 8)
    expected = layer(x)
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        layer(randn(3, 5, 7))
    assert not torch.overrides.has_torch_function([x])
    assert_close(layer(x), expected)


def coarse(x):
    return fq.fake_quantize(x, "int3:block=4")


def test_a_cache_of_the_same_scheme_stands_for_the_operands():
    layer, x = fqt.prepare(Fused(), activation=BLOCKS, include="all"), randn(3, 5, 8)
    q, k, v = map(rounded, layer.project(x))
    assert_close(layer(x), rounded((q @ k.mT / 2).softmax(-1)) @ v)
    names = {"query", "probabilities", "key_cache", "value_cache"}
    assert fqt.summary(layer).quantized.keys() == names


class Masked(nn.Module):
    def forward(self, *tensors, **options):
        return functional.scaled_dot_product_attention(*tensors, **options)


def test_masks_and_groups_of_the_fused_function():
    layer = fqt.prepare(Masked(), include={"attention": BLOCKS})
    q, k, v = randn(1, 4, 3, 4).requires_grad_(), randn(1, 2, 5, 4), randn(1, 2, 5, 6)
    keys, values = k.repeat_interleave(2, 1), v.repeat_interleave(2, 1)
    mask = torch.full((3, 5), -torch.inf, dtype=q.dtype).triu(1)
    expected = attend(q, keys, values, mask)[0].detach()
    assert_close(layer(q, k, v, is_causal=True, enable_gqa=True), expected)
    mask[1], expected[:, :, 1] = -torch.inf, 0
    for each in mask, mask == 0:
        assert_close(y := layer(q, keys, values, each), expected)
        assert torch.autograd.grad(y.sum(), q)[0].isfinite().all()


class Outer(ByHand):
    def __init__(self):
        super().__init__()
        self.inner = ByHand()

    def forward(self, x):
        return super().forward(self.inner(x).transpose(1, 2).flatten(2))


@pytest.mark.parametrize(("exclude", "operand"), [((), rounded), ("inner", same)])
def test_attention_inside_attention_is_rounded_once_or_not_at_all(exclude, operand):
    model, x = Outer(), randn(3, 5, 8)
    inner = attend(*model.inner.project(x), operand=operand)[0]
    expected = attend(*model.project(inner.transpose(1, 2).flatten(2)))[0]
    assert_close(fqt.prepare(model, include={"attention": BLOCKS}, exclude=exclude)(x), expected)


class Router(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.experts = nn.Parameter(randn(8, 3)), nn.Parameter(randn(3, 8))

    def forward(self, x):
        return (x @ self.gate).softmax(-1) @ self.experts


class Mixture(ByHand):
    """Neither its own weighted sum nor its sublayer's product is attention's."""

    def __init__(self):
        super().__init__()
        self.gram = Gram()

    def mix(self, x):
        return x[..., :5].softmax(-1) @ self.gram(x)

    def forward(self, x):
        return super().forward(self.mix(x))


class Gram(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(randn(5, 8))

    def forward(self, x):
        return x @ x.mT @ self.weight


def test_other_products_stay_in_float():
    layer, x = Mixture(), randn(3, 5, 8)
    expected = attend(*layer.project(layer.mix(x)))[0]
    assert_close(fqt.prepare(layer, include={"attention": BLOCKS})(x), expected)


class Contrast(nn.Module):
    def forward(self, x):
        return (x @ x.mT).softmax(-1), x.mT @ x


class Flex(nn.Module):
    def forward(self, x):
        return flex_attention(x, x, x)


class Recomputing(ByHand):
    def forward(self, x, reentrant):
        return checkpoint(self.core, *self.project(x), use_reentrant=reentrant)


def test_what_is_not_attention_does_not_pass_for_it():
    x, include = randn(3, 5, 8), {"attention": BLOCKS}
    model = nn.Sequential(Router(), Fused())
    expected = attend(*model[1].project(model[0](x)))[0]
    assert_close(fqt.prepare(model, include=include)(x), expected)
    summary = fqt.summary(model)
    assert summary.quantized.keys() == {"1.query", "1.key", "1.probabilities", "1.value"}
    assert "no such tensor" in summary.left["0.query"]
    with pytest.raises(RuntimeError, match="no effect: Router"):
        fqt.prepare(Router(), include=include)(x)
    with pytest.raises(RuntimeError, match="Contrast was taken for attention"):
        fqt.prepare(Contrast(), include=include)(x)
    for reentrant in True, False:
        with pytest.raises(RuntimeError, match="Recomputing checkpoints its own attention"):
            fqt.prepare(Recomputing(), include=include)(x, reentrant)


@pytest.mark.parametrize(
    ("kind", "scheme", "message"),
    [
        (nn.Softmax, "int8", "applies to no layer"),
        (Flex, "int8", "cannot prepare 0: .* by flex_attention"),
        (Fused, "int8:axis=in", "cannot prepare 0: .* each token of attention's probabilities"),
    ],
)
def test_refusals_change_nothing(kind, scheme, message):
    model = nn.Sequential(kind(), nn.Linear(2, 2))
    with pytest.raises(ValueError, match=message):
        fqt.prepare(model, "int8", scheme, include="attention")
    assert type(model[0]) is kind
    assert fqt.summary(model).quantized == {}


class Mixed(ByHand):
    def __init__(self):
        super().__init__()
        self.inner = multihead(batch_first=True)

    def forward(self, x):
        return super().forward(self.inner(x, x, x)[0])


def test_recomputed_and_compiled_calls_equal_plain_ones():
    model = fqt.prepare(Mixed(), include={"attention": "int8"})
    x, results = randn(3, 5, 8), []

    def recomputed(layer, x):
        return checkpoint(layer, x, use_reentrant=False)

    for call in (
        Mixed.__call__,
        recomputed,
        torch.compile(recomputed, fullgraph=True, backend="aot_eager"),
    ):
        twin = copy.deepcopy(model)
        for scale in 1, 2:
            call(twin, x * scale).square().sum().backward()
        results.append((twin.state_dict(), [each.grad for each in twin.parameters()]))
    assert_close(results[1:], results[:1] * 2)


def test_summary_lists_attention_that_shows_no_softmax():
    class LinearAttention(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.qkv = torch.nn.Linear(8, 24)

        def forward(self, x):
            q, k, v = self.qkv(x).relu().chunk(3, -1)
            return q @ (k.mT @ v)

    model = torch.nn.Sequential(torch.nn.TransformerEncoderLayer(8, 2, 8), LinearAttention())
    fqt.prepare(model, "int8", "int8", include="attention")
    assert fqt.summary(model).left["1.attention"].startswith("LinearAttention is excluded, or")
