"""The rules of `MultiheadAttention`, and of the other layer that reads a sublayer's weight."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from .._layers.prepared import OUTPUT_SLOT, Prepared
from .._layers.site import Site
from .._model.attention import SITES, check_ranges
from .._model.rules import Coverage, own_class
from ._attention_code import MULTIHEAD, names_in
from ._attention_math import Operands
from ._attention_products import apart, watched
from ._memory import is_traced
from ._prepare import MODELS, TORCH


def _only_rounds_weight(linear: Any) -> bool:
    return not (Operands(linear).has("input", "gradient") or hasattr(linear, OUTPUT_SLOT))


def _with_rounded(layer: Any, name: str) -> Any:
    """The layer, for a `forward` that reads the weight of that sublayer."""
    child = getattr(layer, name)
    if not isinstance(child, Prepared):
        return layer
    return layer._replica(layer, {name: child._with_rounded_weights()})


def _mark_as_trained(layer: Any) -> None:
    """Even without gradients, `linear` picks its kernel by whether the weight requires them."""
    for name, slot in layer._weights:
        if getattr(layer, slot) is not None and layer._original._float_weight(name).requires_grad:
            with torch.inference_mode(False):
                weight = getattr(layer, name)
                weight = weight.clone() if weight.is_inference() else weight.detach()
                vars(layer)[name] = weight.requires_grad_()


def _run_nested(layer: Any, query: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Pads each sequence with its own first token, which leaves every range as it is."""
    given = inspect.signature(layer._plain.forward).bind(layer, query, *args, **kwargs).arguments
    is_masked = given.get("key_padding_mask") is not None or given.get("attn_mask") is not None
    if is_masked or not (given["key"] is given["value"] is query and layer.batch_first):
        raise ValueError("a nested tensor takes self-attention with batch_first, and no mask")
    rows = query.unbind()
    lengths = torch.tensor([len(each) for each in rows], device=query.device)
    x = nn.utils.rnn.pad_sequence(list(rows), batch_first=True)
    is_padding = torch.arange(x.shape[1], device=x.device) >= lengths[:, None]
    x = torch.where(is_padding[..., None], x[:, :1], x)
    given.update(query=x, key=x, value=x, key_padding_mask=is_padding)
    y, weights = run_multihead(given.pop("self"), **given)
    if weights is not None:
        shape = [len(rows), *[1] * (weights.ndim - 3), -1, 1]
        weights = weights.masked_fill(is_padding.view(shape), 0)
    rows = [padded[: len(each)] for padded, each in zip(y, rows, strict=True)]
    return torch.nested.as_nested_tensor(rows, layout=query.layout), weights


def run_multihead(layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    operands = Operands(layer)
    inside = operands.has("q_proj_input", "q_proj_gradient", "query", "key_cache")
    if not inside and _only_rounds_weight(layer.out_proj):
        if not torch.is_grad_enabled() and not is_traced():
            _mark_as_trained(layer)
        layer = _with_rounded(layer, "out_proj")
        return apart(layer._plain.forward, layer, *args, **kwargs)
    query = args[0] if args else kwargs.get("query")
    if isinstance(query, Tensor) and query.is_nested:
        return _run_nested(layer, *args, **kwargs)
    return watched(operands, False, args, kwargs)


def _multihead(layer: Any) -> Coverage | str:
    kind = own_class(TORCH, layer)
    # A subclass may wrap the stock forward. Those of torch.ao have other weights.
    if kind.forward is not nn.MultiheadAttention.forward and MULTIHEAD not in names_in(layer):
        return f"{kind.__name__} has a forward of its own"
    sites = []
    for name, width in zip("qkv", (layer.embed_dim, layer.kdim, layer.vdim), strict=True):
        sites.append(Site("input", f"{name}_proj_input", {"in": -1}, width))
        sites.append(Site("gradient", f"{name}_proj_gradient", {"out": -1}, layer.embed_dim))
    for name in ("in_proj_weight", "q_proj_weight", "k_proj_weight", "v_proj_weight"):
        if getattr(layer, name) is not None:
            sites.append(Site.weight(name, ("out", "in")))
    return Coverage([*sites, *SITES], run_multihead, serves=[layer.out_proj], check=check_ranges)


def run_loss(layer: Any, input: Tensor, target: Tensor) -> Any:
    linear = layer.linear
    if not (Operands(linear).has("gradient") or hasattr(linear, OUTPUT_SLOT)):
        input = Operands(linear).plainly("input", input)
        return layer._plain.forward(_with_rounded(layer, "linear"), input, target)
    # The fused function never shows its logits.
    return functional.cross_entropy(
        linear(input).unflatten(-1, (layer.num_classes, *layer.out_features)),
        target,
        layer.weight,
        ignore_index=-100 if layer.ignore_index is None else layer.ignore_index,
        reduction=layer.reduction,
        label_smoothing=layer.label_smoothing,
    )


MODELS.rules.add(_multihead, nn.MultiheadAttention, any_forward=True)
# By its name, since older versions of torch lack it.
MODELS.rules.add(
    lambda layer: Coverage((), run_loss, serves=[layer.linear]),
    "torch.nn.modules.loss.LinearCrossEntropyLoss",
)
