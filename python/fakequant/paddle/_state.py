"""State that stays float32, and takes its layout from a checkpoint."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle import Tensor

_ASKING = ("incoming_checkpoint", "_state_dict_impl", "state_dict")


def overwrite(buffer: Tensor, values: np.ndarray[Any, Any]) -> None:
    """Replace a buffer's shape and values at once, even while a static graph is being built."""
    place = buffer.place
    on_gpu = place.is_gpu_place()
    target = paddle.CUDAPlace(place.gpu_device_id()) if on_gpu else paddle.CPUPlace()
    buffer.get_tensor().set(values, target)


class Receiver(NamedTuple):
    """Stands for a tensor in `set_state_dict`, which sets those whose shapes all agree."""

    name: str
    shape: list[Any]
    set_value: Callable[[Any], None]


def incoming_checkpoint() -> tuple[Mapping[str, Any], bool] | None:
    """The checkpoint, and whether its keys are structured, if a loader asks for the state.

    Neither `set_state_dict` nor `paddle.Model.load` has a hook.
    """
    frame = inspect.currentframe()
    while frame and frame.f_code.co_name in _ASKING:
        frame = frame.f_back
    if frame and frame.f_code is inspect.unwrap(paddle.nn.Layer.set_state_dict).__code__:
        return frame.f_locals["state_dict"], frame.f_locals["use_structured_name"]
    if frame and frame.f_code is inspect.unwrap(paddle.Model.load).__code__:
        return frame.f_locals["param_state"], True
    return None


class ExactState(paddle.nn.Layer):
    """A layer whose own tensors follow the model to another device, but not to another dtype."""

    def _apply(
        self, func: Callable[..., Any], device: Any, dtype: Any, *args: Any, **kwargs: Any
    ) -> None:
        super()._apply(func, device, None, *args, **kwargs)
