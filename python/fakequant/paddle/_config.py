"""What a quanter was asked to do, checked before any layer is built."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from paddle import nn

from .. import _checks
from .._formats import IntFormat
from .._scheme import Scheme, SchemeLike, as_scheme

_OBSERVERS = ("dynamic", "moving_average", "running_max", "window")
_ESTIMATORS = ("identity", "clipped")
# Paddle's converted layers take exponent and mantissa bits in place of a bit length.
_FLOAT8_BITS = {"float8_e4m3fn": (4, 3), "float8_e5m2": (5, 2)}

_CONVOLUTIONS = (nn.Conv1D, nn.Conv2D, nn.Conv3D)
_TRANSPOSED = (nn.Conv1DTranspose, nn.Conv2DTranspose, nn.Conv3DTranspose)


def _choice(name: str, value: Any, choices: tuple[str, ...]) -> str | None:
    if value is None:
        return None
    choice = _checks.text(name, value).strip().lower()
    if choice not in choices:
        raise ValueError(f"{name} must be None or one of {', '.join(choices)}, got {value!r}")
    return choice


def _check_supported(scheme: Scheme) -> None:
    lacking = {
        "blocks": scheme.block is not None,
        "asymmetric schemes": not scheme.symmetric,
        "unsigned formats": isinstance(scheme.format, IntFormat) and not scheme.format.signed,
        "stochastic rounding": scheme.rounding == "stochastic",
    }
    for feature, used in lacking.items():
        if used:
            raise ValueError(
                f"scheme must be signed, symmetric and per tensor or per channel, got '{scheme}': "
                f"Paddle quanters do not support {feature}. fakequant.fake_quantize does."
            )


def _named_axes(layer: nn.Layer, is_weight: bool) -> dict[str, int]:
    if isinstance(layer, nn.Linear):
        return {"in": 0, "out": 1} if is_weight else {"in": -1}
    if isinstance(layer, _CONVOLUTIONS + _TRANSPOSED):
        if not is_weight:
            return {"in": -1 if layer._data_format.endswith("C") else 1}
        return {"in": 0, "out": 1} if isinstance(layer, _TRANSPOSED) else {"out": 0, "in": 1}
    return {}


@dataclass(frozen=True)
class Plan:
    """How one tensor is quantized, with every default filled in."""

    is_weight: bool
    axis: int | None
    observer: str
    # The registered operator for the estimator, and its options.
    operator: str
    options: str


@dataclass(frozen=True)
class Config:
    """The arguments of `Quanter` and `Observer`."""

    # As text, which any copy or pickle keeps.
    scheme: str
    observer: str | None
    window_size: int
    estimator: str | None

    @classmethod
    def checked(
        cls, scheme: SchemeLike, observer: str | None, window_size: int, estimator: str | None
    ) -> Config:
        parsed = as_scheme(scheme)
        _check_supported(parsed)
        observer = _choice("observer", observer, _OBSERVERS)
        estimator = _choice("estimator", estimator, _ESTIMATORS)
        window_size = _checks.integer("window_size", window_size, 1, 2**31 - 1)
        return cls(str(parsed), observer, window_size, estimator)

    def stock_bit_length(self) -> int | tuple[int, int] | None:
        """What Paddle calls the format, or None if its operators cannot compute the scheme."""
        scheme = as_scheme(self.scheme)
        if (
            scheme.rounding != "nearest_even"
            or scheme.scale_format != "float32"
            or scheme.arithmetic not in (None, "paddle")
        ):
            return None
        if isinstance(scheme.format, IntFormat):
            return None if scheme.format.narrow else scheme.format.bits
        return _FLOAT8_BITS.get(str(scheme.format))

    def plan(self, layer: nn.Layer, is_weight: bool) -> Plan:
        """Fill in what depends on the layer, and on which of its tensors this is."""
        scheme = as_scheme(self.scheme)
        axis = scheme.axis
        if isinstance(axis, str):
            axes = _named_axes(layer, is_weight)
            if axis not in axes:
                advice = (
                    ". Use QuantConfig.add_type_config to give this quanter to linear and "
                    "convolution layers only"
                )
                raise ValueError(
                    f"axis must be {' or '.join(['an integer', *map(repr, axes)])} for the "
                    f"{'weight' if is_weight else 'input'} of {type(layer).__name__}, got {axis!r}"
                    + ("" if axes else advice)
                )
            axis = axes[axis]
        resolved = Scheme(
            scheme.format,
            axis=axis,
            rounding=scheme.rounding,
            scale_format=scheme.scale_format,
            scale_rule=scheme.scale_rule,
            # So that a converted model gives the numbers that it trained with.
            arithmetic="paddle" if self.stock_bit_length() else scheme.arithmetic,
        )
        observer = self.observer or ("dynamic" if is_weight else "moving_average")
        estimator = self.estimator or ("identity" if observer == "dynamic" else "clipped")
        operator = "fake_quantize_clipped" if estimator == "clipped" else "fake_quantize"
        return Plan(is_weight, axis, observer, operator, f"scheme={resolved}")
