"""The quantizing layer, and its state in checkpoints."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
import paddle
from paddle import Tensor, nn
from paddle.jit.marker import force_dynamic, not_to_static

from .._adapters import FLOAT_DTYPES
from .._files import Array
from .._layers.quantizer import NOTHING_PENDING, STATE, STORED
from .._layers.standalone import Standalone
from ._deployable import Deployable
from ._observe import fold, observe
from ._plugin import TENSOR_TYPES, dtype_name
from ._state import ExactState, Length, Receiver, overwrite


def check_input(x: object) -> None:
    """The operators check this too, but only after the state has been given its size."""
    if not isinstance(x, TENSOR_TYPES):
        raise TypeError(f"x must be a Paddle tensor, got {type(x).__name__}")
    dtype = dtype_name(x.dtype)
    if dtype not in FLOAT_DTYPES:
        raise TypeError(f"x must be float16, bfloat16, float32 or float64, got {dtype}")


class PaddleQuantizer(Deployable, ExactState):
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
        return {name: getattr(self, name) for name in STATE}

    def _observe(self, x: Tensor, mode: str) -> tuple[Tensor, Tensor]:
        return observe(x, self._plan.evaluation_scheme, self._observer, mode, self._state())

    def _read_state(self) -> dict[str, Array]:
        return {name: np.array(self._tensor(name)) for name in (*self._buffers, *self._parameters)}

    def _write_state(self, state: dict[str, Array]) -> None:
        for name, values in state.items():
            overwrite(self._tensor(name), values)

    def _drop_gradient(self) -> None:
        self._tensor("range").clear_gradient(False)

    def _fold(self, extremes: Tensor) -> None:
        fold(extremes, self._observer, self._state())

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
        lasts = {
            "history": Length(fits, str(known or "channels")),
            "range": same,
            "count": same,
            "share": same,
        }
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
