"""A layer's entries in a state_dict, where they are more than its own tensors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle import Tensor

from .._tensors.arrays import Array


def overwrite(buffer: Tensor, values: Array) -> None:
    """Replace a buffer's shape and values at once, even while a static graph is being built."""
    place = buffer.place
    on_gpu = place.is_gpu_place()
    target = paddle.CUDAPlace(place.gpu_device_id()) if on_gpu else paddle.CPUPlace()
    buffer.get_tensor().set(values, target)


def entry_array(entry: Any) -> Array:
    if isinstance(entry, Tensor):
        is_narrow = entry.is_floating_point() and entry.dtype != paddle.float64
        return np.array(entry.astype("float32") if is_narrow else entry)
    return np.array(entry)


def derived_entry(values: Tensor, load: Callable[[Array], None]) -> Tensor:
    """Shows state that its layer keeps in another form. Loaders set it with `set_value`."""
    vars(values)["set_value"] = lambda entry: load(entry_array(entry))
    return values


class Receiver(NamedTuple):
    """Stands for a tensor in `set_state_dict`, which sets those whose shapes all agree."""

    name: str
    shape: list[Any]
    set_value: Callable[[Any], None]
