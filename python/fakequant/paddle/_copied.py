"""Paddle's converter starts by copying the model, and shows a quanter no more of it than that."""

from __future__ import annotations

import weakref
from collections import Counter
from functools import cached_property
from typing import Any

from paddle import nn
from paddle.nn.quant.format import ConvertibleQuantedLayer

from .._model.patterns import Named
from .._model.readers import weights_read
from ._compat import own_parameters


def all_layers(model: nn.Layer | None) -> Named:
    if model is None:
        return []
    return list(model.named_sublayers(include_self=True, remove_duplicate=False))


class CopiedModel:
    """One for all the quanters of a copy. It reads the model when it is first asked."""

    def __init__(self, model: nn.Layer) -> None:
        self._model = weakref.ref(model)

    @classmethod
    def of(cls, memo: dict[int, Any]) -> CopiedModel:
        """From deepcopy's memo, where a layer comes before its sublayers."""
        if id(cls) not in memo:
            memo[id(cls)] = cls(next(each for each in memo.values() if isinstance(each, nn.Layer)))
        found: CopiedModel = memo[id(cls)]
        return found

    def __reduce__(self) -> tuple[Any, ...]:
        # It says nothing of a pickle or of another copy.
        return type(None), ()

    @cached_property
    def holders(self) -> dict[Any, tuple[nn.Layer, str]]:
        """For the quanter of each weight: its layer, and the weight's name."""
        return {
            getattr(layer, quanter, None): (layer, weight)
            for _, layer in all_layers(self._model())
            if isinstance(layer, ConvertibleQuantedLayer)
            for weight, quanter in layer.weights_to_quanters()
        }

    @cached_property
    def sharing(self) -> set[Any]:
        """The quanters of the weights that another layer holds too, or that other code reads."""
        named = all_layers(self._model())
        layers, read = {layer for _, layer in named}, weights_read(named)
        uses = Counter(id(each) for layer in layers for each in own_parameters(layer).values())
        return {
            quanter
            for quanter, (layer, weight) in self.holders.items()
            if uses[id(getattr(layer, weight))] > 1 or id(layer) in read
        }
