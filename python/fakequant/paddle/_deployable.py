"""What converters ask of a quantizer."""

from __future__ import annotations

import copy
import dataclasses
from typing import Any, cast
from weakref import WeakValueDictionary

import numpy as np
import paddle
from paddle import Tensor
from paddle.quantization import BaseQuanter

from .._formats import IntFormat
from .._layers.codes import has_seen_data
from .._layers.quantizer import Quantizer
from .._layers.settings import stock_bit_length
from .._layers.sharing import largest_state
from .._scheme import Scheme
from .._tensors.functional import quantize
from ._copied import CopiedModel
from ._observe import observe

# By id, the weights that a quanter has let Paddle's converter fill with levels.
_GIVEN_UP: WeakValueDictionary[int, Tensor] = WeakValueDictionary()


class NoDataError(ValueError):
    """A quantizer has no range to deploy yet."""


class Deployable(Quantizer):
    """For `convert`."""

    def _describe(self) -> str:
        return f"the '{self._settings.scheme}' quantizer"

    def _rounds_as_qat(self) -> bool:
        """As Paddle's own quanters do in training, which its operators can do too."""
        scheme = self._settings.scheme
        is_narrow = isinstance(scheme.format, IntFormat) and scheme.format.narrow
        return is_narrow and (scheme.rounding, scheme.arithmetic) == ("nearest_away", "paddle")

    def bit_length(self) -> int | tuple[int, int]:
        """An integer's bits, or float8's exponent and mantissa bits."""
        scheme = self._settings.scheme
        if self._rotation is not None:
            raise ValueError(f"{self._describe()} is rotated, which Paddle's operators cannot do")
        if self._rounds_as_qat():
            wide = IntFormat(cast(IntFormat, scheme.format).bits)
            scheme = dataclasses.replace(scheme, format=wide, rounding="nearest_even")
        if (bits := stock_bit_length(scheme)) is None:
            raise ValueError(
                f"{self._describe()} cannot be converted. Paddle's operators compute int2 to "
                "int16, float8_e4m3fn and float8_e5m2, symmetric and per tensor or per channel, "
                "with nearest_even rounding, float32 scales and the paddle arithmetic."
            )
        return bits

    def _follows_weight(self) -> bool:
        """Whether a weight's range comes from its current values, and not from the state."""
        return self._plan.observer == "dynamic" or not (self._rounds or self._held)

    def _has_met_data(self) -> bool:
        """In this process, or before a checkpoint."""
        return self._has_run or (self._observer != "dynamic" and has_seen_data(self))

    def _final_range(self, weight: Tensor | None) -> Tensor | None:
        """The range to deploy, or None if it is found anew for each input."""
        if self._pins:
            found: Any = self._pinned(weight)["range"]
        elif weight is not None and self._follows_weight():
            # A range does not depend on the format, and this one has a code for NaN.
            scheme = Scheme("float8_e5m2", axis=self._plan.axis, arithmetic="paddle")
            found = quantize(self._shown(self._viewed(weight.detach())), scheme).range
        elif self._plan.observer == "dynamic":
            return None
        elif not has_seen_data(self):
            raise NoDataError(f"{self._describe()} has seen no data: train or calibrate it first")
        else:
            # Through the observer, which keeps a learned range positive.
            state = largest_state(self)
            found = observe(self.count, "int8:axis=0", self._observer, "evaluate", state)[0]
        final: Tensor = found.reshape([-1]).astype("float32")
        return final


class _EagerAxis(Tensor):
    """An axis that refuses to enter a static graph.

    Paddle's converted layers are wrong there, and their axis is all that they keep of a quanter.
    They take a tensor for a buffer, whose dtype a graph asks for.
    """

    @property
    def dtype(self) -> Any:
        if not paddle.in_dynamic_mode():
            raise ValueError(
                "Paddle's QAT.convert and PTQ.convert give a wrong model in a static graph, where "
                "dequantize_linear quantizes again. Use fakequant.paddle.convert in their place."
            )
        return super().dtype

    def __deepcopy__(self, memo: dict[int, Any]) -> _EagerAxis:
        return self


class Convertible(Deployable, BaseQuanter):
    """For Paddle's own converter, which builds its layers from the answers to four questions."""

    role: Tensor
    _input_ranks: frozenset[int] = frozenset()
    _copied: CopiedModel | None = None
    _gave_up = 0

    def _confirm_role(self, weight: Tensor | None) -> None:
        raise NotImplementedError

    def _recall_role(self) -> Tensor | None:
        raise NotImplementedError

    def _deployed_weight(self) -> Tensor | None:
        if self._copied and self in self._copied.holders:
            self._confirm_role(getattr(*self._copied.holders[self]))
        if not self.role.numpy()[0]:
            raise NoDataError(f"{self._describe()} has seen no data: run the model first")
        return self._recall_role()

    def __deepcopy__(self, memo: dict[int, Any]) -> Convertible:
        twin = memo[id(self)] = object.__new__(type(self))
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        twin._copied = CopiedModel.of(memo)
        return twin

    def scales(self) -> Tensor:
        """The range, which Paddle calls a scale: shape [1], or one for each channel."""
        scheme = self._settings.scheme
        if scheme.block is not None or not scheme.symmetric or scheme.scale_format != "float32":
            self.bit_length()  # Says that Paddle has no such range.
        try:
            final = self._final_range(self._deployed_weight())
        except NoDataError as error:
            advice = "fakequant.paddle.convert leaves out one that evaluation gives no floats"
            raise ValueError(f"{error}. {advice}.") from None
        if final is None:
            raise self._refusal("keeps no range, since its observer is dynamic")
        return final

    def _refusal(self, reason: str) -> ValueError:
        return ValueError(f"{self._describe()} {reason}. fakequant.paddle.convert can convert it.")

    def _obstacle(self, weight: Tensor | None) -> str | None:
        """Why Paddle's converter would give other numbers than evaluation, if it would."""
        bits, axis = self.bit_length(), self._plan.axis
        if not isinstance(bits, int) and not self.scales().all():
            return "is float8 with a range of 0, which Paddle's converted layers divide by"
        if self._rounds_as_qat():
            return "rounds ties away from 0, and Paddle's converted layers round them to even"
        if not self.enabled:
            return "is turned off, but Paddle's converter would turn it on"
        if axis is not None and axis < 0 and len(self._input_ranks) > 1:
            return "has had inputs of several ranks, but Paddle's converter fixes its axis for one"
        is_far = isinstance(bits, int) and axis is not None and self.quant_axis() > 1
        if self._plan.transposed_groups or is_far:
            return "has channels on another axis than 0 or 1, which Paddle's operators take"
        if weight is None:
            return None
        if weight.dtype != paddle.float32:
            return "has a weight that is not float32, in which Paddle's converter keeps levels"
        is_shared = self._copied is not None and self in self._copied.sharing
        if is_shared or (id(weight) in _GIVEN_UP and id(weight) != self._gave_up):
            return "shares its weight with code that cannot use the levels Paddle writes into it"
        _GIVEN_UP[id(weight)], self._gave_up = weight, id(weight)
        return None

    def zero_points(self) -> Tensor:
        """Zeros, in the shape of `scales()`. Only converters ask, so they are refused here."""
        scales = self.scales()
        if reason := self._obstacle(self._recall_role()):
            raise self._refusal(reason)
        return paddle.zeros_like(scales)

    def quant_axis(self) -> Any:
        """The channel axis counted from the front, or -1 for one range, as a scalar tensor."""
        self._deployed_weight()
        axis = -1 if self._plan.axis is None else self._plan.axis % int(self.role.numpy()[1])
        return _EagerAxis(np.array(axis))
