"""What converters ask of a quantizer."""

from __future__ import annotations

import paddle
from paddle import Tensor
from paddle.quantization import BaseQuanter

from .._layers.deployed import has_seen_data
from .._layers.quantizer import Quantizer
from .._layers.settings import stock_bit_length
from .._scheme import as_scheme
from ._observe import observe


class Deployable(Quantizer):
    """For `convert`."""

    def _describe(self) -> str:
        return f"the '{self._settings.scheme}' quantizer"

    def bit_length(self) -> int | tuple[int, int]:
        """An integer's bits, or float8's exponent and mantissa bits."""
        bits = stock_bit_length(self._settings.scheme)
        if bits is None:
            raise ValueError(
                f"{self._describe()} cannot be converted. Paddle's operators compute int2 to "
                "int16, float8_e4m3fn and float8_e5m2, symmetric and per tensor or per channel, "
                "with nearest_even rounding, float32 scales and the paddle arithmetic."
            )
        return bits

    def _follows_weight(self) -> bool:
        """Whether a weight's range comes from its current values, and not from the state."""
        return self._plan.observer == "dynamic" or not (self._rounds or self._held)

    def _final_range(self, weight: Tensor | None) -> Tensor | None:
        """The range to deploy, or None if it is found anew for each input."""
        if weight is not None and self._follows_weight():
            # An observer that has seen nothing gives the range of what it is shown.
            from ._layers import FakeQuantize

            fresh = FakeQuantize(as_scheme(self._plan.scheme), "running_max")
            fresh._fit(weight.shape)
            return fresh.to(weight.place)._observe(weight, "evaluate")[0].reshape([-1])
        if self._plan.observer == "dynamic":
            return None
        if not has_seen_data(self):
            raise ValueError(f"{self._describe()} has seen no data: train or calibrate it first")
        # Through the observer, which keeps a learned range positive.
        if weight is not None:
            return self._observe(weight, "evaluate")[0].reshape([-1]).astype("float32")
        return observe(self.count, "int8:axis=0", self._observer, "evaluate", self._state())[0]


class Convertible(Deployable, BaseQuanter):
    """For Paddle's own converter."""

    role: Tensor

    def _recall_role(self) -> Tensor | None:
        raise NotImplementedError

    def scales(self) -> Tensor:
        """The range, which Paddle calls a scale: shape [1], or one for each channel."""
        scheme = self._settings.scheme
        if scheme.block is not None or not scheme.symmetric or scheme.scale_format != "float32":
            self.bit_length()  # Says that Paddle has no such range.
        final = self._final_range(self._recall_role())
        if final is None:
            raise ValueError(
                f"{self._describe()} keeps no range, since its observer is dynamic. "
                "fakequant.paddle.convert can convert it."
            )
        return final

    def zero_points(self) -> Tensor:
        """Zeros, in the shape of `scales()`."""
        return paddle.zeros_like(self.scales())

    def quant_axis(self) -> int:
        """The channel axis counted from the front, or -1 for one range for the tensor."""
        self._recall_role()
        if self._plan.axis is None:
            return -1
        axis = self._plan.axis % int(self.role.numpy()[1])
        if axis > 1 and isinstance(stock_bit_length(self._settings.scheme), int):
            raise ValueError(
                f"Paddle's integer operators take axis 0 or 1, but {self._describe()} has axis "
                f"{axis}. fakequant.paddle.convert can convert it."
            )
        return axis
