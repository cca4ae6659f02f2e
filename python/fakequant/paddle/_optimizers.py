"""Paddle's optimizers, as the watches on training need to know them."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping
from typing import Any

from paddle import Tensor, nn
from paddle.optimizer import Optimizer

from . import _compat


class _Paddle:
    base: Any = Optimizer, *_compat.SHARDING_OPTIMIZERS
    layer: type = nn.Layer

    def children(self, layer: Any) -> Mapping[str, Any]:
        return _compat.children(layer)

    def parameters(self, optimizer: Any) -> list[Tensor]:
        return [each for listed in _compat.parameter_lists(optimizer) for each in listed]

    def is_trained(self, parameter: Tensor) -> bool:
        return isinstance(parameter, Tensor) and not parameter.stop_gradient

    def on_backward(self, parameter: Tensor, hook: Callable[[Tensor], None]) -> Any:
        weak = weakref.ref(parameter)

        def on_gradient(gradient: Tensor) -> None:
            if (found := weak()) is not None:
                hook(found)

        return parameter.register_hook(on_gradient)

    def total(self, parameter: Tensor) -> float:
        return float(parameter.detach().double().sum())


OPTIMIZERS = _Paddle()
