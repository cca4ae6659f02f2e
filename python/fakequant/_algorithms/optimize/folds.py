"""Finds the layer before a stage that can take the inverse of its factors."""

import re
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np

from ..._export.storage import Slot
from ..._layers.site import Geometry
from ..._tensors.adapters import Tensor
from ..._tensors.arrays import Array, dtype_name, to_array
from .runner import Runner
from .survey import Stage, Survey
from .weights import Parameters


class Fold(NamedTuple):
    stage: Stage
    # The layer before, and its weight and any bias.
    source: Any
    slots: list[Slot]
    # None for a norm.
    geometry: Geometry | None

    @property
    def width(self) -> int:
        return self.geometry.out_channels if self.geometry else int(self.slots[0].tensor.shape[0])


def _along(factors: Array, axis: int, rank: int) -> Array:
    return factors.reshape([-1 if at == axis % rank else 1 for at in range(rank)])


class Folding:
    def __init__(self, runner: Runner, survey: Survey, parameters: Parameters) -> None:
        self._runner, self._survey, self._parameters = runner, survey, parameters

    def _candidate(self, stage: Stage, layer: Any) -> Fold | None:
        framework, survey = self._runner.framework, self._survey
        keys = [key for key in ("weight", "bias") if key in framework.own_parameters(layer)]
        slots = list(self._parameters.slots(layer, *keys))
        if keys[:1] != ["weight"] or len(slots) < len(keys) or survey.calls[id(layer)] != 1:
            return None
        if framework.stock_class(layer) is None:
            is_norm = all(each.tensor.ndim == 1 for each in slots)
            return Fold(stage, layer, slots, None) if is_norm else None
        geometry, host = framework.geometry(layer), survey.hosts.get(id(layer))
        # The result of one in float is kept from before its stage.
        if host is None or (not geometry.out_first and geometry.groups is not None):
            return None
        # Rows of other sizes cost a weight nothing only if each has scales of its own.
        tiles = [each.tiles() for each in host.weights]
        by_row = all(each and len(each.picks) == geometry.out_channels for each in tiles)
        return Fold(stage, layer, slots, geometry) if by_row else None

    def find(self, stages: list[Stage], may_change: Callable[[Any], bool]) -> list[Fold]:
        """Those with which the float model computes what it did. Like pairs are tried together."""
        kinds: dict[tuple[Any, ...], list[Fold]] = {}
        for stage in stages:
            geometry = stage.hosts[0].geometry
            if geometry is None or stage.channels is None or stage.repeats:
                continue
            if geometry.groups is not None and (geometry.groups > 1 or not geometry.out_first):
                continue
            options = ((self._candidate(stage, e), k) for e, k in stage.before if may_change(e))
            fitting = [(e, kind) for e, kind in options if e and e.width == geometry.in_channels]
            for rank, (fold, between) in enumerate(fitting[:2]):
                names = fold.slots[0].name, stage.hosts[0].name
                kind = rank, between, *(re.sub(r"(?<=\.)\d+(?=\.)", "", each) for each in names)
                kinds.setdefault(kind, []).append(fold)
        found: list[Fold] = []
        for _, folds in sorted(kinds.items(), key=lambda item: item[0][0]):
            taken = {id(part) for each in found for part in (each.stage, each.source)}
            free = {id(e.source): e for e in folds if taken.isdisjoint((id(e.stage), id(e.source)))}
            if free and self._hold(list(free.values())):
                found += free.values()
        return found

    def _hold(self, folds: list[Fold]) -> bool:
        """Powers of two change no rounding, and no large weight is touched."""
        inputs: dict[int, tuple[Array, int]] = {}
        outputs: dict[int, tuple[Array, int]] = {}

        def scaled(x: Tensor, factors: Array, axis: int) -> Tensor:
            primitives = self._runner.primitives
            wide = primitives.cast(x, "float64" if dtype_name(x) == "float64" else "float32")
            by = primitives.tensor(_along(factors, axis, x.ndim).astype(dtype_name(wide)), x)
            return primitives.cast(wide * by, dtype_name(x))

        def around(layer: Any, forward: Any, args: Any, kwargs: Any) -> Any:
            if id(layer) in inputs:
                args = scaled(args[0], *inputs[id(layer)]), *args[1:]
            y = forward(*args, **kwargs)
            return scaled(y, *outputs[id(layer)]) if id(layer) in outputs else y

        with ExitStack() as undo:
            for fold in folds:
                factors = np.resize(np.array([0.25, 0.5, 0.125], np.float32), fold.width)
                for host in fold.stage.hosts:
                    assert host.geometry is not None
                    inputs[id(host.layer)] = factors, host.geometry.channel_axis
                if fold.geometry is None:
                    self._divide(fold, factors, undo)
                else:
                    outputs[id(fold.source)] = 1 / factors, fold.geometry.channel_axis
            return self._survey.agrees(around)

    def _scale(self, slot: Slot, factors: Array, axis: int, undo: ExitStack) -> None:
        values = to_array(slot.name, slot.tensor)
        self._parameters.assign(slot, values * _along(factors, axis, values.ndim), undo)

    def _divide(self, fold: Fold, factors: Array, undo: ExitStack) -> None:
        is_transposed = fold.geometry is not None and not fold.geometry.out_first
        for slot in fold.slots:
            self._scale(slot, 1 / factors, -1 if is_transposed else 0, undo)

    def apply(self, fold: Fold, factors: Array, undo: ExitStack) -> None:
        self._divide(fold, factors, undo)
        for host in fold.stage.hosts:
            (slot,) = self._parameters.slots(host.layer, "weight")
            self._scale(slot, factors, int(host.weights[0].out_first), undo)
