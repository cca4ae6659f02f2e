"""Paddle's tensors, as packed files need to know them."""

from __future__ import annotations

import copy
from collections.abc import Collection
from contextlib import ExitStack
from typing import Any

import numpy as np
import paddle
from paddle import Tensor, nn

from .._export.pack import PackedModels
from .._export.storage import Slot
from .._tensors.arrays import Array, check_readable
from ._convert import check_eager
from ._prepare import MODELS


class _Paddle:
    """Paddle has no meta device, offloading or extra state."""

    name = "paddle"

    def transient_buffers(self, layer: nn.Layer) -> Collection[str]:
        check_eager()
        return layer._non_persistable_buffer_names_set

    def check_loadable(self, layer: nn.Layer) -> None:
        pass

    def shape(self, tensor: Tensor) -> tuple[int, ...] | None:
        return tuple(tensor.shape)

    def tensor(self, values: Array, like: Tensor) -> Tensor:
        if values.dtype.kind == "u" and values.itemsize > 1:
            # to_tensor takes uint16 for bfloat16, and refuses the wider ones.
            return paddle.from_dlpack(values)
        place = like.place if like._is_initialized() else None
        if hasattr(np, values.dtype.name):
            return paddle.to_tensor(values, place=place)
        bits = paddle.to_tensor(values.view(f"i{values.itemsize}"), place=place)
        return bits.view(values.dtype.name)

    def parameter(self, values: Array, like: Tensor) -> Tensor:
        own = copy.deepcopy(like)
        own.set_value(self.tensor(values, like))
        return own

    def assign(self, slots: list[Slot], values: Array, undo: ExitStack) -> None:
        target = slots[0].tensor
        if not values.size:
            return
        if target._is_initialized():
            check_readable("it", target)
            undo.callback(target.set_value, copy.deepcopy(target.detach()))
        else:
            undo.callback(target._clear_data)
        target.set_value(self.tensor(values, target))

    def materialize(self, quantizer: Any, undo: ExitStack) -> None:
        pass

    def extras(self, layer: nn.Layer) -> dict[str, Any]:
        return {}

    def dump_extras(self, extras: dict[str, Any]) -> Array:
        raise NotImplementedError

    def load_extras(self, layer: nn.Layer, dumped: Array, undo: ExitStack) -> None:
        raise NotImplementedError


PACKED = PackedModels(MODELS, _Paddle())
