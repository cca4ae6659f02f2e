"""Replaces quantizers and observers with layers that need only Paddle."""

from __future__ import annotations

import copy
from dataclasses import dataclass
from typing import Any, TypeVar

import paddle
from paddle import Tensor, nn
from paddle.nn.quant.format import ConvertibleQuantedLayer
from paddle.quantization import BaseObserver

from .._export.readers import weights_read
from .._layers.prepared import Prepared
from ._copied import all_layers
from ._deployable import NoDataError
from ._graphs import outdate_layers
from ._layers import PaddleQuantizer
from ._prepare import PADDLE
from ._quanters import RangeLayer
from ._stock import BIT_LENGTHS, Dequantize, QuantizeDequantize, Rounding, StoredWeight, Unconverted

_Model = TypeVar("_Model", bound=nn.Layer)


@dataclass
class _Change:
    parent: nn.Layer
    name: str
    value: nn.Layer | Tensor


def weight_name(parent: nn.Layer, name: str) -> str | None:
    """The weight that the sublayer `name` quantizes, if it has one."""
    if isinstance(parent, ConvertibleQuantedLayer):
        return {quanter: weight for weight, quanter in parent.weights_to_quanters()}.get(name)
    # A weight that is computed on each call, as by weight_norm, is rounded on each call.
    is_weight = isinstance(parent, Prepared) and name == "weight_quantizer"
    return "weight" if is_weight and "weight" in parent._parameters else None


def _our_rounding(parent: nn.Layer, quantizer: PaddleQuantizer, weight: Tensor | None) -> Rounding:
    bit_length = quantizer.bit_length()
    if isinstance(quantizer, RangeLayer):
        if isinstance(parent, ConvertibleQuantedLayer):
            # Here the role is known even if the quanter never ran.
            quantizer._confirm_role(weight)
        weight = quantizer._deployed_weight()
    plan = quantizer._plan
    return Rounding(bit_length, plan.axis, quantizer._final_range(weight), plan.transposed_groups)


def _foreign_rounding(observer: Any) -> Rounding:
    """Asks another library's observer what Paddle's converter would."""
    name = type(observer).__name__
    try:
        scales = observer.scales()
    except (TypeError, ValueError, AttributeError):
        # Paddle's own observers compute with the None that they start from.
        scales = None
    if scales is None:
        raise NoDataError(f"its {name} has seen no data: run the model first")
    range, zero_points = paddle.to_tensor(scales, "float32"), observer.zero_points()
    bit_length, axis = observer.bit_length(), observer.quant_axis()
    axis = None if axis is None or axis < 0 else axis
    if (
        bit_length not in BIT_LENGTHS
        or range.ndim > 1
        or (axis is None and range.size != 1)
        or (zero_points is not None and paddle.to_tensor(zero_points).astype("bool").any())
    ):
        raise ValueError(
            f"its {name} cannot be converted. Paddle's operators compute 2 to 16 bits and float8, "
            "symmetric and per tensor or per channel. Use such a fakequant.paddle.Observer."
        )
    return Rounding(bit_length, axis, range.reshape([-1]))


def _changes(parent: nn.Layer, name: str, child: nn.Layer, is_read: bool) -> list[_Change]:
    """`is_read` if other code may read the parent's weight."""
    held = weight_name(parent, name)
    weight = None if held is None else getattr(parent, held)
    if not isinstance(child, PaddleQuantizer):
        rounding = _foreign_rounding(child)
    elif child.enabled and not (isinstance(parent, Prepared) and name == "gradient_quantizer"):
        rounding = _our_rounding(parent, child, weight)
    else:
        return [_Change(parent, name, nn.Identity())]
    if held is None or weight is None:
        return [_Change(parent, name, QuantizeDequantize(rounding))]
    if weight.dtype == paddle.float64:
        raise ValueError("Paddle's operators round no float64 weight: cast the model to float32")
    keeps_floats = is_read or isinstance(parent, Prepared)
    layer = (StoredWeight if keeps_floats else Dequantize)(rounding)
    holder = (layer, "levels") if keeps_floats else (parent, held)
    return [_Change(parent, name, layer), _Change(*holder, layer.adopt(weight))]


def check_eager() -> None:
    """Paddle crashes on an eager model in static mode, and a program's layers have no values."""
    if not paddle.in_dynamic_mode():
        raise ValueError(
            "this needs the values of the model's tensors, which a static program does not hold. "
            "Call paddle.disable_static(), and then build or load the model."
        )


def replace_quantizers(model: nn.Layer, *, will_trace: bool) -> None:
    """Converts in place, or changes nothing.

    A refusal waits until the quantizer is called, if a trace will tell or there is reason to doubt
    that it ever is.
    """
    named, changes = list(model.named_sublayers(include_self=True)), []
    read = weights_read(all_layers(model))
    for path, parent in named:
        for name, child in parent._sub_layers.items():
            if isinstance(child, PaddleQuantizer | BaseObserver):
                label = f"{path}.{name}".lstrip(".")
                try:
                    changes += _changes(parent, name, child, will_trace or id(parent) in read)
                except ValueError as error:
                    is_idle = isinstance(error, NoDataError) and _may_be_idle(model, path, child)
                    if not (will_trace or is_idle):
                        raise ValueError(f"{label}: {error}") from None
                    changes.append(_Change(parent, name, Unconverted(f"{label}: {error}")))
    outdate_layers(named)
    for change in changes:
        setattr(change.parent, change.name, change.value)
        if isinstance(change.parent, ConvertibleQuantedLayer):
            change.parent.converted = True
    model.eval()


def _may_be_idle(model: nn.Layer, path: str, child: nn.Layer) -> bool:
    """Whether the model has run, and may have no floats for this child of the layer at `path`."""
    layers = dict(model.named_sublayers(include_self=True))
    if not any(isinstance(q, PaddleQuantizer) and q._has_met_data() for q in layers.values()):
        return False
    if isinstance(child, RangeLayer) and child._lets_through(paddle.zeros([1], "int64")):
        return True
    # A Sequential calls all of its items.
    above = [each for at, each in layers.items() if at != path and path.startswith(at and at + ".")]
    return not all(isinstance(each, nn.Sequential) for each in above)


def convert(model: _Model, *, inplace: bool = False) -> _Model:
    """Return the model for inference, with only Paddle's own operators in place of fakequant's.

    The result is in evaluation mode and gives the bits that the model gave in that mode, also after
    `paddle.jit.save`. Quantized weights hold levels. Other libraries' observers are converted too,
    and their quanters are kept. A layer that no data reached while the rest of the model ran, such
    as a head for training only, raises if it is called.

    Raises:
        ValueError: A quanter has seen no data, has mistaken a weight for an input or the reverse,
            or has a scheme that Paddle's operators cannot compute. The model is then unchanged.
    """
    if not isinstance(model, nn.Layer) or isinstance(model, PaddleQuantizer):
        raise TypeError(f"model must be a layer that holds quanters, got {type(model).__name__}")
    check_eager()
    if not inplace:
        model = copy.deepcopy(PADDLE.unwrapped(model))
    replace_quantizers(model, will_trace=False)
    return model
