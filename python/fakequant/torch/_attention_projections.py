"""`multi_head_attention_forward`, in steps whose operands can be rounded."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .._layers.prepared import Derived
from ._attention_math import Operands, additive, dot_product_attention, probabilities


def _joined(masks: list[Tensor], extra_keys: int) -> Tensor | None:
    if not masks:
        return None
    return functional.pad(masks[0] + masks[1] if masks[1:] else masks[0], (0, extra_keys))


def multi_head_attention(
    operands: Operands,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    embed_dim_to_check: int,
    num_heads: int,
    in_proj_weight: Any,
    in_proj_bias: Tensor | None,
    bias_k: Tensor | None,
    bias_v: Tensor | None,
    add_zero_attn: bool,
    dropout_p: float,
    out_proj_weight: Tensor,
    out_proj_bias: Tensor | None,
    training: bool = True,
    key_padding_mask: Tensor | None = None,
    need_weights: bool = True,
    attn_mask: Tensor | None = None,
    use_separate_proj_weight: bool = False,
    q_proj_weight: Tensor | None = None,
    k_proj_weight: Tensor | None = None,
    v_proj_weight: Tensor | None = None,
    static_k: Tensor | None = None,
    static_v: Tensor | None = None,
    average_attn_weights: bool = True,
    is_causal: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """Its tensors are (tokens, batch, channels), or have no batch."""
    if is_causal and attn_mask is None:
        raise RuntimeError("is_causal is a hint about attn_mask, which is missing")
    layer, is_batched = operands.layer, query.ndim == 3
    # The projections' quantizers get the layout that the module's caller uses.
    is_swapped = is_batched and getattr(layer, "batch_first", False)
    matrices = q_proj_weight, k_proj_weight, v_proj_weight
    matrices = matrices if use_separate_proj_weight else in_proj_weight.chunk(3)
    biases = (None,) * 3 if in_proj_bias is None else in_proj_bias.chunk(3)

    def project(index: int, x: Tensor, extra: Tensor | None, static: Tensor | None) -> Tensor:
        name = f"{'qkv'[index]}_proj"
        x = operands.plainly(f"{name}_input", x.transpose(0, 1) if is_swapped else x)
        x = functional.linear(x, matrices[index], biases[index])  # type: ignore[arg-type]
        x = operands.plainly(f"{name}_gradient", x)
        x = x if is_swapped else x.transpose(0, 1) if is_batched else x[None]
        if extra is not None:
            x = torch.cat([x, extra.expand(x.shape[0], 1, -1).to(x.dtype)], 1)
        x = x.unflatten(2, (num_heads, -1)).transpose(1, 2)
        x = x if static is None else static.unflatten(0, (-1, num_heads))
        return functional.pad(x, (0, 0, 0, 1)) if index and add_zero_attn else x

    q = project(0, query, None, None)
    k, v = project(1, key, bias_k, static_k), project(2, value, bias_v, static_v)
    extra_keys = (bias_k is not None) + add_zero_attn
    batch, queries, keys = q.shape[0], q.shape[2], k.shape[2] - extra_keys
    is_causal = is_causal and key_padding_mask is None and not need_weights
    masks = []
    if attn_mask is not None and not is_causal:
        shape = (queries, keys) if attn_mask.ndim == 2 else (batch * num_heads, queries, keys)
        if attn_mask.shape != shape:
            raise RuntimeError(f"attn_mask must have shape {shape}, got {tuple(attn_mask.shape)}")
        mask = additive(attn_mask, True, q)
        masks.append(mask if mask.ndim == 2 else mask.unflatten(0, (batch, num_heads)))
    if key_padding_mask is not None:
        if key_padding_mask.shape != ((batch, keys) if is_batched else (keys,)):
            raise RuntimeError(f"key_padding_mask must have {keys} values for each sequence")
        masks.append(additive(key_padding_mask, True, q).reshape(batch, 1, 1, keys))

    dropout_p, weights = dropout_p if training else 0.0, None
    if need_weights:
        q, k = operands.rounded("query", q), operands.rounded("key", k)
        weights = probabilities(q, k, _joined(masks, extra_keys), None)
        weights = functional.dropout(weights, dropout_p)
        y = operands.rounded("probabilities", weights) @ operands.rounded("value", v)
        weights = weights.mean(1) if average_attn_weights else weights
        weights = weights if is_batched else weights[0]
    else:
        joined = _joined(masks, extra_keys)
        y = dot_product_attention(operands, q, k, v, joined, dropout_p, is_causal)

    y = y.transpose(1, 2).flatten(2)
    y = y if is_swapped else y.transpose(0, 1) if is_batched else y[0]
    if isinstance(layer, torch.nn.MultiheadAttention) and isinstance(layer.out_proj, Derived):
        y = layer.out_proj(y)
    else:
        y = functional.linear(y, out_proj_weight, out_proj_bias)
    return y.transpose(0, 1) if is_swapped else y, weights
