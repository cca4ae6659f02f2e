"""Paddle's tensors, as packed files need to know them."""

from __future__ import annotations

import copy
from collections.abc import Collection
from contextlib import ExitStack
from typing import Any

import numpy as np
import paddle
from paddle import Tensor, nn

from .._export.deployed import held_tensors
from .._export.pack import PackedModels
from .._export.storage import Slot, remember
from .._export.unprepare import Unpreparing
from .._tensors.arrays import Array, check_readable
from . import _compat
from ._convert import check_eager
from ._prepare import MODELS


class _Paddle:
    """Paddle has no meta device, offloading or extra state."""

    name = "paddle"

    def transient_buffers(self, layer: nn.Layer) -> Collection[str]:
        check_eager()
        return _compat.transient_buffers(layer)

    def attributes(self, layer: nn.Layer) -> list[Any]:
        return _compat.loose_attributes(layer)

    def idle_holders(self, layer: nn.Layer) -> list[nn.Layer]:
        """A recurrent layer lists its cells' parameters, and runs either them or a fused kernel."""
        if not isinstance(layer, nn.SimpleRNN | nn.LSTM | nn.GRU):
            return []
        return layer.sublayers() if layer.could_use_cudnn else [layer]

    def check_loadable(self, layer: nn.Layer) -> None:
        pass

    def shape(self, tensor: Tensor) -> tuple[int, ...] | None:
        return tuple(tensor.shape)

    def tensor(self, values: Array, like: Tensor) -> Tensor:
        if values.dtype.kind == "u" and values.itemsize > 1:
            # to_tensor takes uint16 for bfloat16, and refuses the wider ones.
            return paddle.from_dlpack(values)
        place = like.place if _compat.has_values(like) else None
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
        if _compat.has_values(target):
            check_readable("it", target)
            undo.callback(target.set_value, copy.deepcopy(target.detach()))
        else:
            undo.callback(_compat.drop_values, target)
        target.set_value(self.tensor(values, target))

    def keep_computed(self, layer: nn.Layer, key: str, undo: ExitStack) -> None:
        remember(layer, undo)
        if (hook := _compat.pop_weight_hook(layer, key)) is None:
            return
        # spectral_norm iterates in training.
        training, layer.training = layer.training, False
        hook(layer, None)
        values, layer.training = getattr(layer, key).detach(), training
        for name in held_tensors(layer).keys() & {f"{key}_{n}" for n in ("g", "v", "u", "orig")}:
            delattr(layer, name)
        delattr(layer, key)
        zeros = nn.initializer.Constant()
        parameter = layer.create_parameter(values.shape, None, values.dtype, False, zeros)
        parameter.set_value(values)
        layer.add_parameter(key, parameter)

    def pool_calls(self, named: Any) -> None:
        """Every rank has all the weights."""

    def materialize(self, quantizer: Any, undo: ExitStack) -> None:
        pass

    def extras(self, layer: nn.Layer) -> dict[str, Any]:
        return {}

    def dump_extras(self, extras: dict[str, Any]) -> Array:
        raise NotImplementedError

    def load_extras(self, layer: nn.Layer, dumped: Array, undo: ExitStack) -> None:
        raise NotImplementedError


STORAGE = _Paddle()
PACKED, UNPREPARING = PackedModels(MODELS, STORAGE), Unpreparing(MODELS, STORAGE)
