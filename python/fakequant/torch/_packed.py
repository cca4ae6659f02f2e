"""PyTorch's tensors, as packed files need to know them."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn

from .._files import Array
from .._layers.packed import PackedModels
from ._prepare import MODELS


class _Torch:
    name = "torch"

    def transient_buffers(self, layer: nn.Module) -> Collection[str]:
        return layer._non_persistent_buffers_set

    def tensor(self, values: Array) -> Tensor:
        return torch.from_numpy(values)

    def assign(self, target: Tensor, values: Tensor) -> None:
        target.detach().copy_(values)

    def untie_weight(self, layer: Any) -> None:
        layer.weight = nn.Parameter(layer.weight.detach().clone(), layer.weight.requires_grad)


PACKED = PackedModels(MODELS, _Torch())
