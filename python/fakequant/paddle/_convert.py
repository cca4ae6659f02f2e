"""Replaces quanters and observers with layers that need only Paddle."""

from __future__ import annotations

import copy
from dataclasses import dataclass
from typing import TypeVar

import paddle
from paddle import Tensor, nn
from paddle.nn.quant.format import ConvertibleQuantedLayer

from ._quanters import RangeLayer
from ._stock import Dequantize, QuantizeDequantize

_Model = TypeVar("_Model", bound=nn.Layer)


@dataclass
class _Change:
    parent: nn.Layer
    name: str
    value: nn.Layer | Tensor


def _frozen_parameter(values: Tensor) -> Tensor:
    parameter: Tensor = paddle.create_parameter(
        values.shape,
        "float32",
        attr=paddle.ParamAttr(initializer=nn.initializer.Constant(), trainable=False),
    )
    parameter.set_value(values)
    return parameter


def _changes(parent: nn.Layer, name: str, quanter: RangeLayer) -> list[_Change]:
    weight_name = None
    if isinstance(parent, ConvertibleQuantedLayer):
        weight_name = {quanter: weight for weight, quanter in parent.weights_to_quanters()}.get(
            name
        )
        # Here the role is known even if the quanter never ran.
        quanter._confirm_role(None if weight_name is None else getattr(parent, weight_name))
    arguments = quanter.bit_length(), quanter._final_plan().axis, quanter._final_range()
    if weight_name is None:
        return [_Change(parent, name, QuantizeDequantize(*arguments))]
    layer = Dequantize(*arguments)
    # A new parameter, since another layer may share the old one.
    levels = _frozen_parameter(layer.adopt(getattr(parent, weight_name)))
    return [_Change(parent, name, layer), _Change(parent, weight_name, levels)]


def convert(model: _Model, *, inplace: bool = False) -> _Model:
    """Return the model for inference, with only Paddle's own operators in place of fakequant's.

    The result is in evaluation mode and gives the bits that the model gave in that mode, also after
    `paddle.jit.save`. Quantized weights hold levels. Other libraries' quanters are kept.

    Raises:
        ValueError: A quanter has seen no data, has mistaken a weight for an input or the reverse,
            or has a scheme that Paddle's operators cannot compute. The model is then unchanged.
    """
    if not isinstance(model, nn.Layer) or isinstance(model, RangeLayer):
        raise TypeError(f"model must be a layer that holds quanters, got {type(model).__name__}")
    if not inplace:
        model = copy.deepcopy(model)
    changes = [
        change
        for parent in model.sublayers(include_self=True)
        for name, child in parent._sub_layers.items()
        if isinstance(child, RangeLayer)
        for change in _changes(parent, name, child)
    ]
    for change in changes:
        setattr(change.parent, change.name, change.value)
        if isinstance(change.parent, ConvertibleQuantedLayer):
            change.parent.converted = True
    model.eval()
    return model
