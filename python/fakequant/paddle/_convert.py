"""Replaces quantizers and observers with layers that need only Paddle."""

from __future__ import annotations

import copy
from dataclasses import dataclass
from typing import TypeVar

from paddle import Tensor, nn
from paddle.nn.quant.format import ConvertibleQuantedLayer

from .._layers.deployed import warn_of_dead_channels
from .._layers.prepared import SLOTS, Prepared
from ._layers import PaddleQuantizer
from ._quanters import RangeLayer
from ._stock import Dequantize, QuantizeDequantize, StoredWeight

_Model = TypeVar("_Model", bound=nn.Layer)


@dataclass
class _Change:
    parent: nn.Layer
    name: str
    value: nn.Layer | Tensor


def _weight_name(parent: nn.Layer, name: str) -> str | None:
    """The weight that the sublayer `name` quantizes, if it has one."""
    if isinstance(parent, ConvertibleQuantedLayer):
        return {quanter: weight for weight, quanter in parent.weights_to_quanters()}.get(name)
    # A weight that is computed on each call, as by weight_norm, is rounded on each call.
    is_weight = isinstance(parent, Prepared) and name == SLOTS["weight"]
    return "weight" if is_weight and "weight" in parent._parameters else None


def _changes(parent: nn.Layer, name: str, quantizer: PaddleQuantizer) -> list[_Change]:
    if not quantizer.enabled or (isinstance(parent, Prepared) and name == SLOTS["gradient"]):
        return [_Change(parent, name, nn.Identity())]
    bit_length = quantizer.bit_length()
    weight_name = _weight_name(parent, name)
    weight = None if weight_name is None else getattr(parent, weight_name)
    if isinstance(quantizer, RangeLayer):
        if isinstance(parent, ConvertibleQuantedLayer):
            # Here the role is known even if the quanter never ran.
            quantizer._confirm_role(weight)
        weight = quantizer._recall_role()
    final_range = quantizer._final_range(weight)
    arguments = bit_length, quantizer._plan.axis, final_range
    if weight_name is None:
        return [_Change(parent, name, QuantizeDequantize(*arguments))]
    layer = (StoredWeight if isinstance(parent, Prepared) else Dequantize)(*arguments)
    levels = layer.adopt(getattr(parent, weight_name))
    holder = (layer, "levels") if isinstance(parent, Prepared) else (parent, weight_name)
    return [_Change(parent, name, layer), _Change(*holder, levels)]


def convert(model: _Model, *, inplace: bool = False) -> _Model:
    """Return the model for inference, with only Paddle's own operators in place of fakequant's.

    The result is in evaluation mode and gives the bits that the model gave in that mode, also after
    `paddle.jit.save`. Quantized weights hold levels. Other libraries' quanters are kept.

    Raises:
        ValueError: A quanter has seen no data, has mistaken a weight for an input or the reverse,
            or has a scheme that Paddle's operators cannot compute. The model is then unchanged.
    """
    if not isinstance(model, nn.Layer) or isinstance(model, PaddleQuantizer):
        raise TypeError(f"model must be a layer that holds quanters, got {type(model).__name__}")
    if not inplace:
        model = copy.deepcopy(model)
    changes = []
    for path, parent in model.named_sublayers(include_self=True):
        for name, child in parent._sub_layers.items():
            if isinstance(child, PaddleQuantizer):
                label = f"{path}.{name}".lstrip(".")
                try:
                    changes += _changes(parent, name, child)
                except ValueError as error:
                    raise ValueError(f"{label}: {error}") from None
                if child.enabled:
                    warn_of_dead_channels(label, child)
    for change in changes:
        setattr(change.parent, change.name, change.value)
        if isinstance(change.parent, ConvertibleQuantedLayer):
            change.parent.converted = True
    model.eval()
    return model
