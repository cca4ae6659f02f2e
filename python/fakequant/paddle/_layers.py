"""The quantizing layer, its state in checkpoints, and what `convert` asks of it."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
import paddle
from paddle import Tensor, nn
from paddle.jit.marker import force_dynamic, not_to_static

from .._adapters import FLOAT_DTYPES
from .._files import Array
from .._layers.deployed import has_seen_data
from .._layers.quantizer import NOTHING_PENDING, STORED, Quantizer
from .._layers.settings import stock_bit_length
from .._layers.standalone import Standalone
from .._scheme import as_scheme
from ._plugin import TENSOR_TYPES, dtype_name, run
from ._state import ExactState, Length, Receiver, overwrite


def check_input(x: object) -> None:
    """The operators check this too, but only after the state has been given its size."""
    if not isinstance(x, TENSOR_TYPES):
        raise TypeError(f"x must be a Paddle tensor, got {type(x).__name__}")
    dtype = dtype_name(x.dtype)
    if dtype not in FLOAT_DTYPES:
        raise TypeError(f"x must be float16, bfloat16, float32 or float64, got {dtype}")


class PaddleQuantizer(Quantizer, ExactState):
    """What FakeQuantize shares with the layers of `Quanter` and `Observer`."""

    def _tensor(self, name: str) -> Tensor:
        """Part of the state itself, even while a static graph is being built."""
        tensor: Tensor = self._buffers[name] if name in self._buffers else self._parameters[name]
        return tensor

    def _groups(self) -> int:
        return int(self._buffers["count"].shape[0])

    def _allocate(self, shapes: dict[str, tuple[int, ...]]) -> None:
        if "count" not in self._buffers:
            for name in shapes:
                if name == "range" and self._observer == "learned":
                    zeros = nn.initializer.Constant()
                    self.range = self.create_parameter([1], None, "float32", False, zeros)
                else:
                    self.register_buffer(name, paddle.zeros([1], "float32"), name in STORED)
        for name, shape in shapes.items():
            value = NOTHING_PENDING if name == "pending" else 0
            overwrite(self._tensor(name), np.full(shape, value, np.float32))

    def _state(self) -> dict[str, Tensor]:
        return {name: getattr(self, name) for name in (*STORED, "pending")}

    def _observe(self, x: Tensor, mode: str) -> tuple[Tensor, Tensor]:
        options = f"scheme={self._plan.evaluation_scheme};observer={self._observer};mode={mode}"
        first, zero_point = run("observe", options, False, x=x, **self._state())[:2]
        return first, zero_point

    def _read_state(self) -> dict[str, Array]:
        return {name: np.array(self._tensor(name)) for name in (*self._buffers, *self._parameters)}

    def _write_state(self, state: dict[str, Array]) -> None:
        for name, values in state.items():
            overwrite(self._tensor(name), values)

    def _drop_gradient(self) -> None:
        self._tensor("range").clear_gradient(False)

    def _fold(self, extremes: Tensor) -> None:
        run("fold", f"observer={self._observer}", False, extremes=extremes, **self._state())

    def _with_gradients(self, first: Tensor, zero_point: Tensor) -> tuple[Tensor, Tensor]:
        with paddle.amp.auto_cast(enable=False):
            return super()._with_gradients(first, zero_point)

    def _receivers(self) -> dict[str, Receiver]:
        """Takes all of a checkpoint's state or none, as its history fits or does not."""
        if self._observer == "dynamic":
            return {}
        known = self._groups()
        accepted: list[int] = []

        def fits(groups: int) -> bool:
            if groups == known or (not self._settings.has_one_group() and 0 in (groups, known)):
                accepted.append(groups)
            return bool(accepted)

        same = Length(lambda length: length in accepted, "the channels of a history that fits")
        shapes = self._state_shapes(known)
        # A list compares its items in order, so `fits` is asked only if the rows agree.
        lasts = {"history": Length(fits, str(known or "channels")), "range": same, "count": same}
        return {
            name: Receiver(
                self._tensor(name), [*shapes[name][:-1], last], partial(self._load, name)
            )
            for name, last in lasts.items()
        }

    def _load(self, name: str, values: Any) -> None:
        if name == "history":
            # A size stays, since a graph that is already built relies on it.
            known, saved = self._groups(), values.shape[-1]
            shapes = self._state_shapes(known or saved)
            self._allocate({"pending": shapes["pending"]} if known and saved else shapes)
        if values.shape[-1]:
            self._tensor(name).set_value(values)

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
        return self._plan.observer == "dynamic"

    def _final_range(self, weight: Tensor | None) -> Tensor | None:
        """The range to deploy, or None if it is found anew for each input."""
        if weight is not None and self._follows_weight():
            # An observer that has seen nothing gives the range of what it is shown.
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
        options = f"scheme=int8:axis=0;observer={self._observer};mode=evaluate"
        return run("observe", options, False, x=self.count, **self._state())[0]


@force_dynamic
class FakeQuantize(Standalone, PaddleQuantizer):
    __doc__ = Standalone.__doc__
    _layer_type = nn.Layer
    _for_paddle = True

    @not_to_static
    def forward(self, x: Tensor) -> Tensor:
        check_input(x)
        if not self._has_run:
            self._has_run = True
        y: Tensor = self._quantize(x)
        return y
