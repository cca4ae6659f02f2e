"""Paddle's optimizers, as the watches on training need to know them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from paddle import Tensor, nn
from paddle.optimizer import Optimizer

from . import _compat


class _Paddle:
    base: type = Optimizer
    layer: type = nn.Layer

    def children(self, layer: Any) -> Mapping[str, Any]:
        return _compat.children(layer)

    def parameters(self, optimizer: Any) -> list[Tensor]:
        return [each for listed in _compat.parameter_lists(optimizer) for each in listed]

    def is_trained(self, parameter: Tensor) -> bool:
        return isinstance(parameter, Tensor) and not parameter.stop_gradient


OPTIMIZERS = _Paddle()
