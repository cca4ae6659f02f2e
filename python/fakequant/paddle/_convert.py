"""Replaces quantizers and observers with layers that need only Paddle."""

from __future__ import annotations

import copy
import math
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import paddle
from paddle import Tensor, nn
from paddle.nn.quant.format import ConvertibleQuantedLayer
from paddle.quantization import BaseObserver

from .._formats import IntFormat
from .._layers.codes import codes_of
from .._layers.quantizer import _as_matrix, _from_matrix
from .._layers.settings import stock_bit_length
from .._model.patterns import join
from .._model.readers import weights_read
from .._model.sites import Row, table
from .._scheme import Scheme, as_scheme
from .._tensors.functional import dequantize, quantize
from ._compat import own_parameters, own_sublayers
from ._copied import all_layers
from ._deployable import NoDataError
from ._graphs import outdate_layers
from ._layers import PaddleQuantizer
from ._prepare import PADDLE
from ._quanters import RangeLayer
from ._stock import (
    Dequantize,
    QuantizeDequantize,
    Rounding,
    StoredWeight,
    Unconverted,
    frozen_parameter,
)

_Model = TypeVar("_Model", bound=nn.Layer)


# What Paddle calls the formats that its operators compute.
_FORMATS: dict[Any, str] = {bits: f"int{bits}" for bits in range(2, 17)}
_FORMATS |= {(4, 3): "float8_e4m3fn", (5, 2): "float8_e5m2"}
_NO_FLOAT64 = "Paddle's operators round no float64 weight: cast the model to float32"
# A layer, one of its attributes, and the new value.
_Change = tuple[nn.Layer, str, nn.Layer | Tensor]


def weight_name(parent: nn.Layer, name: str) -> str | None:
    """The weight that the sublayer `name` quantizes, in a layer of Paddle's QAT."""
    pairs = parent.weights_to_quanters() if isinstance(parent, ConvertibleQuantedLayer) else []
    return next((weight for weight, quanter in pairs if quanter == name), None)


def _stored_weight(row: Row) -> Tensor | None:
    """A weight that is computed on each call, as by weight_norm, is rounded on each call."""
    holders = [(each.layer, each.name) for each in row.quantizer._peers if each.layer is not None]
    if any(name not in own_parameters(layer) for layer, name in holders):
        raise ValueError(
            "it shares its range with a weight that is computed on each call. Remove the "
            "weight_norm or the like first."
        )
    is_stored = row.layer is not None and own_parameters(row.layer).get(row.key) is not None
    return row.weight() if is_stored else None


def _by_scales(quantizer: PaddleQuantizer, weight: Tensor) -> tuple[Rounding, Tensor]:
    """With the levels, for integers that Paddle's operators do not round to, as in blocks."""
    if weight.dtype == paddle.float64:
        raise ValueError(_NO_FLOAT64)
    codes = codes_of(quantizer, weight)
    q, levels = codes.quantized, codes.quantized.codes
    if q.zero_point is not None:
        wide = replace(q, scale=np.ones_like(q.scale), dtype=np.dtype(np.float32))
        levels = dequantize(wide)
    size = max(-int(levels.min(initial=0)) - 1, int(levels.max(initial=0)))
    levels = codes.shaped(levels).astype(np.min_scalar_type(-size - 1))
    scales = paddle.to_tensor(q.scale if q.range is None else q.range)
    return Rounding(q.scheme, scales, codes.transposed_groups), paddle.to_tensor(levels)


def _needs_scales(quantizer: PaddleQuantizer) -> bool:
    scheme = quantizer._settings.scheme
    is_stock = stock_bit_length(scheme) or quantizer._rounds_as_qat() or quantizer._rotation
    return isinstance(scheme.format, IntFormat) and not (is_stock or scheme._has_two_levels)


def _our_rounding(parent: nn.Layer, quantizer: PaddleQuantizer, weight: Tensor | None) -> Rounding:
    quantizer.bit_length()  # Refuses other schemes.
    if isinstance(quantizer, RangeLayer):
        if isinstance(parent, ConvertibleQuantedLayer):
            # Here the role is known even if the quanter never ran.
            quantizer._confirm_role(weight)
        weight = quantizer._deployed_weight()
    plan = quantizer._plan
    scheme = as_scheme(plan.evaluation_scheme)
    return Rounding(scheme, quantizer._final_range(weight), plan.transposed_groups)


def _foreign_rounding(observer: Any, weight: Tensor | None) -> Rounding:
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
    block = None
    if weight is not None and range.ndim == weight.ndim == 2 and range.shape[1] == weight.shape[1]:
        axis, block = 0, getattr(observer, "group_size", weight.shape[0] // range.shape[0])
    if (
        bit_length not in _FORMATS
        or (range.ndim > 1 and block is None)
        or (axis is None and range.size != 1)
        or (zero_points is not None and paddle.to_tensor(zero_points).astype("bool").any())
    ):
        raise ValueError(
            f"its {name} cannot be converted. Paddle's operators compute 2 to 16 bits and float8, "
            "symmetric, and in groups only for a matrix. Use such a fakequant.paddle.Observer."
        )
    scheme = Scheme(_FORMATS[bit_length], axis=axis, block=block, arithmetic="paddle")
    return Rounding(scheme, range if block else range.flatten())


def _levels(weight: Tensor, rounding: Rounding) -> Tensor:
    """In the smallest dtype that has them all."""
    if weight.dtype == paddle.float64:
        raise ValueError(_NO_FLOAT64)
    groups, format = rounding.transposed_groups, rounding.scheme.format
    values = weight.detach().astype("float32")
    is_nan = values.isnan()
    values = values.masked_fill(is_nan, 0)
    viewed = values if groups is None else _as_matrix(values, groups)
    range: Any = rounding.range
    shape = rounding.scheme._native.scale_shape(viewed.shape)
    levels: Tensor = quantize(viewed, rounding.scheme, range=range.reshape(shape)).codes
    levels = levels if groups is None else _from_matrix(levels, values.shape, groups)
    levels = levels if isinstance(format, IntFormat) else levels.view(getattr(paddle, str(format)))
    return levels.astype("float32").masked_fill(is_nan, math.nan) if is_nan.any() else levels


def _changes(
    parent: nn.Layer, name: str, row: Row | None, is_read: bool, made: dict[Any, Any]
) -> list[_Change]:
    """`row` is that of our quantizer. `is_read` if other code may read the parent's weight.

    `made` has the levels so far, which tied weights that are rounded alike share.
    """
    child, held = own_sublayers(parent)[name], weight_name(parent, name)
    weight = None if held is None else getattr(parent, held)
    ready = None
    if row is None:
        rounding = _foreign_rounding(child, weight)
    elif child.enabled and (isinstance(child, RangeLayer) or child._plan.role != "gradient"):
        weight = weight if held else _stored_weight(row)
        if weight is not None and _needs_scales(child):
            rounding, ready = _by_scales(child, weight)
        else:
            rounding = _our_rounding(parent, child, weight)
    else:
        return [(parent, name, nn.Identity())]
    if weight is None:
        return [(parent, name, QuantizeDequantize(rounding))]
    ranges = np.array(rounding.range).tobytes()
    key = id(weight), rounding.scheme, rounding.transposed_groups, ranges
    if key not in made:
        # A new parameter, since another layer may share the old one. That must keep its id.
        made[key] = frozen_parameter(_levels(weight, rounding) if ready is None else ready), weight
    levels = made[key][0]
    if held and not is_read:
        return [(parent, name, Dequantize(rounding, weight, held)), (parent, held, levels)]
    layer = StoredWeight(rounding, weight, "levels")
    return [(parent, name, layer), (layer, "levels", levels)]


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
    if any("_in_graph" in vars(layer) for _, layer in named):
        raise ValueError("the model has a target, whose files fakequant.paddle.export writes")
    rows, made = {row.path: row for row in table(all_layers(model))}, dict[Any, Any]()
    # A trace leaves out the float weights that it does not read.
    read = set() if will_trace else weights_read(all_layers(model))
    for path, parent in named:
        for name, child in own_sublayers(parent).items():
            if isinstance(child, PaddleQuantizer | BaseObserver):
                label, is_read = join(path, name), will_trace or id(parent) in read
                try:
                    changes += _changes(parent, name, rows.get(label), is_read, made)
                except ValueError as error:
                    is_idle = isinstance(error, NoDataError) and _may_be_idle(model, path, child)
                    if not (will_trace or is_idle):
                        raise ValueError(f"{label}: {error}") from None
                    changes.append((parent, name, Unconverted(f"{label}: {error}")))
    outdate_layers(named)
    for layer, name, value in changes:
        setattr(layer, name, value)
        if isinstance(layer, ConvertibleQuantedLayer):
            layer.converted = True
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

    The float weight stays beside the levels if the model came from `prepare` or reads it, and a
    `state_dict` has the levels in float32. The result takes no float64, and an integer weight has
    no -0. Where level * range overflows, the last bit may differ.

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
