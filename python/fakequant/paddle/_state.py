"""State that stays float32, and can take its size from a checkpoint."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import paddle
from paddle import Tensor


def overwrite(buffer: Tensor, values: np.ndarray[Any, Any]) -> None:
    """Replace a buffer's shape and values at once, even while a static graph is being built."""
    place = buffer.place
    on_gpu = place.is_gpu_place()
    target = paddle.CUDAPlace(place.gpu_device_id()) if on_gpu else paddle.CPUPlace()
    buffer.get_tensor().set(values, target)


class Length:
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
