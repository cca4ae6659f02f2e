"""The layers that `Quanter` and `Observer` build."""

from __future__ import annotations

from typing import Any

import numpy as np
import paddle
from paddle import Tensor, nn
from paddle.base.framework import EagerParamBase
from paddle.jit.marker import not_to_static
from paddle.quantization import BaseObserver, BaseQuanter

from .._adapters import FLOAT_DTYPES
from .._scheme import as_scheme
from ._config import Config, Plan
from ._plugin import TENSOR_TYPES, dtype_name, run
from ._tracker import ExactState, RangeTracker, Receiver, measure, overwrite

_UNKNOWN, _WEIGHT, _INPUT = range(3)


class RangeLayer(ExactState, BaseQuanter):
    """What quanters and observers share: a role, a range, and the questions `convert` asks.

    Paddle builds the quanter of a weight and that of an input by the same call, so each learns
    which it is from its first input.
    """

    # The role, and the rank of the first input. Both are 0 before it.
    role: Tensor

    def __init__(self, layer: nn.Layer, config: Config) -> None:
        super().__init__()
        self._config = config
        # In a tuple, or Paddle would adopt the layer and list its parameters a second time.
        self._owner = (layer,)
        # The parameter last seen as the weight. Paddle swaps the owner for another layer, so the
        # owner misses a weight that is replaced later.
        self._live_weight: tuple[Tensor, ...] = ()
        self._plan: Plan | None = None
        self.register_buffer("role", paddle.zeros([2], "int64"))
        # Built before the role is known, so that a checkpoint's keys never change.
        per_channel = as_scheme(config.scheme).axis is not None
        self.tracker = RangeTracker(
            config.observer or "moving_average", config.window_size, per_channel
        )

    def _weight(self) -> Any:
        if self._live_weight:
            return self._live_weight[0]
        return getattr(self._owner[0], "weight", None)

    def _is_like_weight(self, x: Tensor) -> bool:
        weight = self._weight()
        # An input can be a parameter too, but seldom one of the weight's shape.
        is_parameter = isinstance(x, EagerParamBase) or getattr(x, "is_parameter", False)
        return x is weight or (is_parameter and weight is not None and x.shape == weight.shape)

    def _prepare(self, x: Tensor) -> Plan:
        """Learn the role from the first input, and size or check the state."""
        if not isinstance(x, TENSOR_TYPES):
            raise TypeError(f"x must be a Paddle tensor, got {type(x).__name__}")
        plan = self._plan
        if plan is None:
            # The operators check this too, but only after the state has been given its size.
            dtype = dtype_name(x.dtype)
            if dtype not in FLOAT_DTYPES:
                raise TypeError(f"x must be float16, bfloat16, float32 or float64, got {dtype}")
            plan = self._config.plan(self._owner[0], self._is_like_weight(x))
        if plan.axis is not None:
            if not -x.ndim <= plan.axis < x.ndim:
                raise ValueError(f"axis must be one of x's {x.ndim} axes, got {plan.axis}")
            if plan.observer != "dynamic":
                self.tracker.fit(x.shape[plan.axis])
        if self._plan is None:
            self._plan = plan
            self._store_role(plan.is_weight, x.ndim)
        if plan.is_weight and isinstance(x, EagerParamBase) and x is not self._weight():
            self._live_weight = (x,)
        return plan

    def _store_role(self, is_weight: bool, rank: int) -> None:
        role = _WEIGHT if is_weight else _INPUT
        overwrite(self._buffers["role"], np.array([role, rank], np.int64))

    def _receivers(self) -> dict[str, Receiver]:
        return {"role": Receiver(self._buffers["role"], [2], self._load_role)}

    def _load_role(self, role: Any) -> None:
        # A checkpoint from before any data leaves the role: a built graph would never relearn it.
        if int(role[0]) != _UNKNOWN:
            self._buffers["role"].set_value(role)
            self._plan = None

    def _confirm_role(self, weight: Tensor | None) -> None:
        """Take the role from the layer that holds this one: of `weight`, or else of an input."""
        if int(self.role.numpy()[0]) == (_WEIGHT if weight is None else _INPUT):
            mistake = "an input for the weight" if weight is None else "the weight for an input"
            raise ValueError(
                f"{self._describe()} took {mistake}. Give each layer its weight before quantizing "
                "the model, and do not start with an input that is a parameter of the same shape."
            )
        if weight is not None:
            self._store_role(True, weight.ndim)
            self._live_weight = (weight,)

    def _is_weight(self) -> bool:
        role = int(self.role.numpy()[0])
        if role == _UNKNOWN:
            raise ValueError(f"{self._describe()} has seen no data: run the model first")
        return role == _WEIGHT

    def _describe(self) -> str:
        return f"the '{self._config.scheme}' quanter of {self._owner[0].full_name()}"

    def _final_plan(self) -> Plan:
        return self._config.plan(self._owner[0], self._is_weight())

    def _follows_weight(self, plan: Plan) -> bool:
        """Whether a weight's range comes from its current values, and not from the state."""
        return plan.observer == "dynamic"

    def _final_range(self) -> Tensor | None:
        """The range to deploy, or None if it is found anew for each input."""
        plan = self._final_plan()
        if self._is_weight() and self._follows_weight(plan):
            return paddle.nan_to_num(measure(self._weight(), plan.axis))
        if plan.observer == "dynamic":
            return None
        if not self.tracker.has_data():
            raise ValueError(f"{self._describe()} has seen no data: train or calibrate it first")
        return self.tracker.range.clone()

    def scales(self) -> Tensor:
        """The range, which Paddle calls a scale: shape [1], or one for each channel."""
        final = self._final_range()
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
        axis = self._final_plan().axis
        if axis is None:
            return -1
        axis %= int(self.role.numpy()[1])
        if axis > 1 and isinstance(self._config.stock_bit_length(), int):
            raise ValueError(
                f"Paddle's integer operators take axis 0 or 1, but {self._describe()} has axis "
                f"{axis}. fakequant.paddle.convert can convert it."
            )
        return axis

    def bit_length(self) -> int | tuple[int, int]:
        """An integer's bits, or float8's exponent and mantissa bits."""
        bits = self._config.stock_bit_length()
        if bits is None:
            raise ValueError(
                f"{self._describe()} cannot be converted. Paddle's operators compute int2 to "
                "int16, float8_e4m3fn and float8_e5m2, with nearest_even rounding, float32 scales "
                "and the paddle arithmetic."
            )
        return bits

    def extra_repr(self) -> str:
        return f"scheme={self._config.scheme}, observer={self._config.observer}"


class QuanterLayer(RangeLayer):
    """Rounds its input. Only a call in training mode moves the range."""

    @not_to_static
    def forward(self, x: Tensor) -> Tensor:
        plan = self._prepare(x)
        observed = None
        if plan.observer != "dynamic":
            abs_max = measure(x, plan.axis)
            observed = self.tracker.update(abs_max) if self.training else self.tracker.peek(abs_max)
        return run(
            plan.operator,
            plan.options,
            True,
            x=x,
            scale=None,
            range=observed,
            zero_point=None,
            tensor_scale=None,
            seed=None,
        )[0]


class ObserverLayer(RangeLayer, BaseObserver):
    """Returns its input, and records its range in either mode, since PTQ runs in evaluation."""

    @not_to_static
    def forward(self, x: Tensor) -> Tensor:
        plan = self._prepare(x)
        if plan.observer != "dynamic":
            self.tracker.update(measure(x, plan.axis))
        return x

    def _follows_weight(self, plan: Plan) -> bool:
        return True

    def cal_thresholds(self) -> None:
        """Nothing is left to compute: every call keeps the range up to date."""
