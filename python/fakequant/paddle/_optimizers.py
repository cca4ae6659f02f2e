"""Paddle's optimizers, as the watches on training need to know them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from paddle import Tensor, nn
from paddle.optimizer import Optimizer


def parameter_lists(optimizer: Any) -> list[list[Tensor]]:
    """The very lists that a step goes through, one for each group."""
    # Fleet's optimizers, and LookAhead, wrap the one that holds the parameters.
    optimizer = getattr(optimizer, "_inner_opt", optimizer)
    groups = getattr(getattr(optimizer, "inner_optimizer", optimizer), "_param_groups", None) or []
    return [each["params"] for each in groups] if groups and type(groups[0]) is dict else [groups]


class _Paddle:
    base: type = Optimizer
    layer: type = nn.Layer

    def children(self, layer: Any) -> Mapping[str, Any]:
        return vars(layer).get("_sub_layers") or {}

    def parameters(self, optimizer: Any) -> list[Tensor]:
        return [each for listed in parameter_lists(optimizer) for each in listed]

    def is_trained(self, parameter: Tensor) -> bool:
        return isinstance(parameter, Tensor) and not parameter.stop_gradient


OPTIMIZERS = _Paddle()
