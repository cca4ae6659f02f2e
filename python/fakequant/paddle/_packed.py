"""Paddle's tensors, as packed files need to know them."""

from __future__ import annotations

import copy
from collections.abc import Collection
from typing import Any

import paddle
from paddle import Tensor, nn

from .._files import Array
from .._layers.packed import PackedModels
from ._prepare import MODELS


class _Paddle:
    name = "paddle"

    def transient_buffers(self, layer: nn.Layer) -> Collection[str]:
        return layer._non_persistable_buffer_names_set

    def tensor(self, values: Array) -> Tensor:
        return paddle.to_tensor(values)

    def assign(self, target: Tensor, values: Tensor) -> None:
        target.set_value(values.astype(target.dtype).contiguous())

    def untie_weight(self, layer: Any) -> None:
        layer.weight = copy.deepcopy(layer.weight)


PACKED = PackedModels(MODELS, _Paddle())
