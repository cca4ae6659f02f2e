"""`scaled_dot_product_attention`, in steps whose operands can be rounded."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

# What libraries call the number of heads, in a module or in its `config`.
_HEADS = ("num_heads", "num_attention_heads", "n_heads", "n_head", "heads", "nhead")


def _count_heads(layer: Any) -> int:
    for owner in (layer, getattr(layer, "config", None)):
        for name in _HEADS:
            if isinstance(count := getattr(owner, name, None), int):
                return count
    return 1


class Operands:
    """The quantizers of one module, for one call."""

    def __init__(self, layer: Any, is_cached: bool = False) -> None:
        self.layer = layer
        # Whether keys and values come from a cache that has rounded them.
        self.is_cached = is_cached

    def quantizer(self, name: str) -> Any:
        return getattr(self.layer, f"{name}_quantizer", None)

    def has(self, *names: str) -> bool:
        return any(self.quantizer(name) is not None for name in names)

    def plainly(self, name: str, x: Tensor) -> Tensor:
        quantizer = self.quantizer(name)
        return x if quantizer is None else quantizer(x)

    def by_heads(self, name: str, x: Tensor) -> Tensor:
        """x is (..., tokens, channels)."""
        if x.ndim == 4 or not self.has(name):
            return self.plainly(name, x)
        heads = x.shape[-3] if x.ndim > 4 else _count_heads(self.layer)
        if x.ndim < 3 or (x.ndim == 3 and x.shape[0] % heads):
            heads = 1
        rows = torch.atleast_2d(x)[None].flatten(0, -3)
        rows = rows.unflatten(0, (rows.shape[0] // heads, heads))
        return self.plainly(name, rows).reshape(x.shape)

    def rounded(self, role: str, x: Tensor) -> Tensor:
        if role in ("key", "value") and not self.is_cached:
            x = self.by_heads(f"{role}_cache", x)
        return self.by_heads(role, x)


def additive(mask: Tensor, hides: bool, like: Tensor) -> Tensor:
    """`hides` is the value by which a boolean mask hides a key."""
    if mask.dtype is not torch.bool:
        return mask
    return like.new_zeros(mask.shape).masked_fill(mask if hides else ~mask, -torch.inf)


def probabilities(q: Tensor, k: Tensor, mask: Tensor | None, scale: float | None) -> Tensor:
    """As the fused kernels: in float32 at least, and 0 for a query that may see no key."""
    wide = torch.promote_types(q.dtype, torch.float32)
    scores = (q.to(wide) @ k.to(wide).mT) * (q.shape[-1] ** -0.5 if scale is None else scale)
    if mask is None:
        return scores.softmax(-1).to(q.dtype)
    is_blind = mask.isneginf().all(-1, keepdim=True)
    scores = scores + mask.masked_fill(is_blind, 0)
    return scores.softmax(-1).masked_fill(is_blind, 0).to(q.dtype)


def _for_each_head(x: Tensor, query: Tensor) -> Tensor:
    return x.repeat_interleave(query.shape[-3] // x.shape[-3], -3)


def _is_packed(layer: Any, query: Tensor) -> bool:
    """For one token, transformers passes the heads that share a key as if they were tokens."""
    groups = getattr(layer, "num_key_value_groups", 1)
    return query.ndim == 4 and groups != 1 and query.shape[1] * groups == _count_heads(layer)


def dot_product_attention(
    operands: Operands,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if not operands.has("probabilities"):
        key, value = operands.rounded("key", key), operands.rounded("value", value)
        return functional.scaled_dot_product_attention(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )
    # The quantizers see the same heads, however a call groups them.
    is_packed, grouped = _is_packed(operands.layer, query), query.shape[:-1]
    if is_packed:
        query = query.flatten(1, 2)[:, :, None]
        if attn_mask is not None:
            attn_mask = attn_mask.expand(*grouped, -1).flatten(1, 2)[:, :, None]
    if enable_gqa or is_packed:
        key, value = _for_each_head(key, query), _for_each_head(value, query)
    lengths, shift = (query.shape[-2], key.shape[-2]), 0
    if type(attn_mask).__name__ == "CausalBias":
        shift = lengths[1] - lengths[0] if attn_mask.variant.name == "LOWER_RIGHT" else 0
        attn_mask, is_causal = None, True
    mask = None if attn_mask is None else additive(attn_mask, False, query)
    if is_causal:
        future = query.new_full(lengths, -torch.inf).triu(1 + shift)
        mask = future if mask is None else mask + future
    query, key = operands.rounded("query", query), operands.rounded("key", key)
    weights = functional.dropout(probabilities(query, key, mask, scale), dropout_p)
    y = operands.rounded("probabilities", weights) @ operands.rounded("value", value)
    return y.reshape(*grouped, -1) if is_packed else y
