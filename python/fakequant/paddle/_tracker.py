"""An observer's state: on the device, in the checkpoint, and always float32."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from ._plugin import run

_FLOAT32_MAX = float(np.finfo(np.float32).max)


def measure(x: Tensor, axis: int | None) -> Tensor:
    """The abs-max of x or of each channel, and NaN where no value is finite."""
    return run("abs_max", "" if axis is None else f"quant_axis={axis}", False, x=x)[0]


def overwrite(buffer: Tensor, values: np.ndarray[Any, Any]) -> None:
    """Replace a buffer's shape and values at once, even while a static graph is being built."""
    place = buffer.place
    on_gpu = place.is_gpu_place()
    target = paddle.CUDAPlace(place.gpu_device_id()) if on_gpu else paddle.CPUPlace()
    buffer.get_tensor().set(values, target)


class _Length:
    """Equals each length that passes a test."""

    def __init__(self, accepts: Callable[[Any], bool], text: str) -> None:
        self._accepts, self._text = accepts, text

    def __eq__(self, other: object) -> bool:
        return self._accepts(other)

    def __hash__(self) -> int:
        return 0

    def __repr__(self) -> str:
        return self._text


class Receiver:
    """Stands for a buffer in `set_state_dict`, which has no hook.

    Paddle compares every shape in order, skips those that differ, and then sets the others.
    """

    def __init__(self, buffer: Tensor, shape: list[Any], set_value: Callable[[Any], None]) -> None:
        self.name, self.shape, self.set_value = buffer.name, shape, set_value


def _is_loading() -> bool:
    """Whether `set_state_dict` asks for the state. Its arguments are ones a user can pass too."""
    frame = inspect.currentframe()
    while frame and frame.f_code.co_name in ("_is_loading", "_state_dict_impl"):
        frame = frame.f_back
    return frame is not None and frame.f_code.co_name == "set_state_dict"


class ExactState(paddle.nn.Layer):
    """A layer whose own tensors follow the model to another device, but not to another dtype."""

    def _apply(
        self, func: Callable[..., Any], device: Any, dtype: Any, *args: Any, **kwargs: Any
    ) -> None:
        super()._apply(func, device, None, *args, **kwargs)

    def _receivers(self) -> dict[str, Receiver]:
        """What takes a checkpoint's values in place of the buffers with these names."""
        return {}

    def _state_dict_impl(
        self,
        destination: Any = None,
        include_sublayers: bool = True,
        structured_name_prefix: str = "",
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        state: Any = super()._state_dict_impl(
            destination, include_sublayers, structured_name_prefix, *args, **kwargs
        )
        if paddle.in_dynamic_mode() and _is_loading():
            for name, receiver in self._receivers().items():
                # Removed first, so that the entries take the receivers' order.
                del state[structured_name_prefix + name]
                state[structured_name_prefix + name] = receiver
        return state


class RangeTracker(ExactState):
    """The range of the data so far, for the tensor or for each channel."""

    range: Tensor
    # Positive once a channel has seen a finite value.
    count: Tensor
    # The moving average's weighted sum in one row, or the window.
    history: Tensor
    # The number of updates, which picks the window's next row.
    steps: Tensor

    def __init__(self, observer: str, window_size: int, per_channel: bool) -> None:
        super().__init__()
        self._options = f"observer={observer}"
        self._has_window = observer == "window"
        self._per_channel = per_channel
        # The channels are counted at the first input, or read from a checkpoint.
        channels = 0 if per_channel else 1
        rows = window_size if self._has_window else 1
        self.register_buffer("range", paddle.zeros([channels], "float32"))
        self.register_buffer("count", paddle.zeros([channels], "float32"))
        self.register_buffer("history", paddle.zeros([rows, channels], "float32"))
        self.register_buffer("steps", paddle.zeros([1], "int64"))

    def _channel_buffers(self) -> dict[str, Tensor]:
        return {name: self._buffers[name] for name in ("range", "count", "history")}

    def fit(self, channels: int) -> None:
        """Size the state if it has no size, and refuse any other number of channels."""
        known = self._buffers["range"].shape[0]
        if channels == known or (channels < 0 < known):
            return
        if channels < 0:
            raise ValueError("x must have a known length on its channel axis, got -1")
        if known:
            raise ValueError(
                f"x must have the {known} channels that the observer has seen, got {channels}"
            )
        for buffer in self._channel_buffers().values():
            overwrite(buffer, np.zeros([*buffer.shape[:-1], channels], np.float32))

    def update(self, abs_max: Tensor) -> Tensor:
        """Fold in one batch, and return the new range in abs_max's dtype."""
        wide = abs_max.dtype == paddle.float64
        if wide:
            abs_max = abs_max.clip(0, _FLOAT32_MAX).astype("float32")
        updated = run(
            "observe",
            self._options,
            False,
            abs_max=abs_max,
            range=self.range,
            count=self.count,
            history=self.history,
            steps=self.steps,
        )[0]
        if self._has_window:
            paddle.assign(self.steps + abs_max.isfinite().any().astype("int64"), self.steps)
        return updated.astype("float64") if wide else updated

    def peek(self, abs_max: Tensor) -> Tensor:
        """The stored range or, for a channel that has seen no data, abs_max."""
        stored = self.range.astype(abs_max.dtype)
        # Such a channel stores 0, so fmax gives abs_max with 0 in place of NaN.
        return paddle.where(self.count > 0, stored, paddle.fmax(abs_max, stored))

    def has_data(self) -> bool:
        """Whether every channel has seen a finite value. This waits for the device."""
        count = self.count.numpy()
        return count.size > 0 and bool(count.all())

    def _receivers(self) -> dict[str, Receiver]:
        """Takes all of a checkpoint's state or none, as its history fits or does not."""
        buffers = self._buffers
        rows, known = buffers["history"].shape
        accepted: list[int] = []

        def fits(channels: int) -> bool:
            if channels == known or (self._per_channel and 0 in (channels, known)):
                accepted.append(channels)
            return bool(accepted)

        same = _Length(lambda length: length in accepted, "the channels of a history that fits")
        shapes = {
            # A list compares its items in order, so `fits` is asked only if the rows agree.
            "history": [rows, _Length(fits, str(known or "channels"))],
            "range": [same],
            "count": [same],
            "steps": [
                _Length(lambda length: length == 1 and bool(accepted), "1, with its history")
            ],
        }
        return {
            name: Receiver(buffers[name], shape, partial(self._load, name))
            for name, shape in shapes.items()
        }

    def _load(self, name: str, values: Any) -> None:
        buffer = self._buffers[name]
        if values.shape[-1] == 0:
            # The size stays, since a graph that is already built relies on it.
            overwrite(buffer, np.zeros(buffer.shape, np.float32))
            return
        if name == "history":
            self.fit(values.shape[-1])
        buffer.set_value(values)
