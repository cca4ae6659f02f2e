"""The rules of Paddle's attention layers."""

import functools
from typing import Any

import paddle
from paddle import Tensor, nn
from paddle.incubate.nn import FusedFeedForward, FusedMultiHeadAttention, FusedMultiTransformer
from paddle.nn import functional

from .._layers.site import Site
from .._model.attention import SITES, check_ranges, note_call
from .._model.rules import Coverage, own_class
from . import _compat
from ._prepare import MODELS, PADDLE


def _rounded(quantizer: Any, x: Tensor) -> Tensor:
    return x if quantizer is None else quantizer(x)


class RoundsCache:
    """`gen_cache` calls this method too, outside any `forward`."""

    _plain: Any
    key_cache_quantizer: Any
    value_cache_quantizer: Any

    def compute_kv(self, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        k, v = self._plain.compute_kv(self, key, value)
        return _rounded(self.key_cache_quantizer, k), _rounded(self.value_cache_quantizer, v)


def run_attention(
    layer: Any,
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    attn_mask: Tensor | None = None,
    cache: Any = None,
) -> Any:
    if layer.query_quantizer is None:
        return nn.MultiHeadAttention.forward(layer, query, key, value, attn_mask, cache)
    key, value = query if key is None else key, query if value is None else value
    found = _compat.attention_operands(layer, query, key, value, cache)
    q, k = layer.query_quantizer(found[0]), _rounded(layer.key_quantizer, found[1])
    scores = paddle.matmul(q * layer.head_dim**-0.5, k, transpose_y=True)
    if attn_mask is not None:
        scores = scores + _compat.additive_mask(attn_mask, scores.dtype)
    weights = functional.softmax(scores)
    if layer.dropout:
        weights = functional.dropout(weights, layer.dropout, training=layer.training)
    v = _rounded(layer.value_quantizer, found[2])
    y = paddle.matmul(layer.probabilities_quantizer(weights), v)
    results = [layer.out_proj(y.transpose([0, 2, 1, 3]).reshape([0, 0, layer.embed_dim]))]
    if layer.need_weights:
        results.append(weights)
    if cache is not None:
        results.append(found[3])
    return tuple(results) if len(results) > 1 else results[0]


class _Rounding(nn.MultiHeadAttention):
    """Comes between a subclass and the stock class, where `super().forward` finds it."""

    forward = run_attention


@functools.cache
def _rounding_replica(replica: type) -> type:
    return type(replica.__name__, (RoundsCache, replica, _Rounding), {})


def run_subclass(layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    y = layer._plain.forward(_rounding_replica(layer._replica)(layer, {}), *args, **kwargs)
    if paddle.in_dynamic_mode():
        note_call(layer)
    return y


def _attention(layer: Any) -> Coverage:
    is_stock = own_class(PADDLE, layer).forward is nn.MultiHeadAttention.forward
    run = run_attention if is_stock else run_subclass
    return Coverage(SITES, run, check=check_ranges, mixins=(RoundsCache,))


def run_compatible(layer: Any, *args: Any, **kwargs: Any) -> Any:
    if not paddle.in_dynamic_mode():
        _compat.slice_projections(layer)
    return layer._plain.forward(layer, *args, **kwargs)


def _compatible(layer: Any) -> Coverage:
    """It calls its `out_proj`."""
    widths = zip("qkv", (layer.embed_dim, layer.kdim, layer.vdim), strict=True)
    sites = [Site.input(at, -1, n, f"{name}_proj_input") for at, (name, n) in enumerate(widths)]
    names = ("in_proj_weight", "q_proj_weight", "k_proj_weight", "v_proj_weight")
    held = [name for name in names if getattr(layer, name) is not None]
    return Coverage(sites + [Site.weight(name, ("out", "in")) for name in held], run_compatible)


def _fused(layer: Any) -> str:
    return "it is one GPU operator, which hides its products; use nn.TransformerEncoderLayer"


MODELS.rules.add(_attention, nn.MultiHeadAttention, any_forward=True)
MODELS.rules.add(_compatible, paddle.compat.nn.MultiheadAttention)
MODELS.rules.add(_fused, FusedMultiHeadAttention, FusedFeedForward, FusedMultiTransformer)
