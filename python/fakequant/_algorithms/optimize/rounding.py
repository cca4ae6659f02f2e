"""Gives the weights of one stage their values and pins."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np

from ... import _core
from ..._layers import pins
from ..._layers.codes import codes_of
from ..._layers.ranges import naming
from ..._layers.rotation import Rotation
from ..._tensors.arrays import Array, dtype_name, to_array
from ..._tensors.functional import quantize
from ..._tensors.scales import Scales
from .gptq import Hessian
from .statistics import Statistics
from .weights import TIED, Host, Parameters, Tiles, Weight

_NO_TOKEN = "it saw no token"
_HIDDEN = "no product with it can be seen"


def write_weights(parameters: Parameters, new: dict[Weight, Array], undo: ExitStack) -> None:
    for row in {weight.row.name: weight.row for weight in new}.values():
        (slot,) = parameters.slots(row.layer, row.key)
        values = np.array(to_array(slot.name, slot.tensor))
        for weight in (each for each in new if each.row.name == row.name):
            part = weight.row.part
            target = values if part is None else np.moveaxis(values, part[0], 0)[part[1]]
            target[...] = new[weight]
        parameters.assign(slot, values, undo)


def _cast(scales: Scales, dtype: type) -> Scales:
    return Scales(**{key: np.array(each, dtype, order="C") for key, each in scales.given().items()})


def _aim(weight: Weight, seen: Statistics | None, hessian: Hessian | None) -> tuple[Array, Array]:
    """The matrix that is to be rounded, and what an error in each of its columns costs."""
    matrix, rotation = weight.matrix(), weight.rotation
    costs = seen.energy() if seen else np.ones((1, matrix.shape[1]))
    pull = seen.pull(matrix.reshape(len(costs), -1, matrix.shape[1])) if seen and hessian else None
    if rotation:
        matrix = rotation.of_array(matrix)
        costs = costs.reshape(1, -1, rotation.block).mean(2).repeat(rotation.block, 1)
    if hessian:
        costs = hessian.importance
        if pull is not None:
            pull = rotation.of_array(pull) if rotation else pull
            matrix += hessian.correction(pull).reshape(matrix.shape)
        return matrix, (costs / costs.max()).astype(np.float32)
    # A channel that is dead in these batches may not be in others.
    live = costs[costs > 0]
    costs = costs + (0.01 * np.median(live) if live.size else 1)
    return matrix, (costs / costs.max()).astype(np.float32)


class Rounding:
    def __init__(self, methods: Sequence[str], parameters: Parameters) -> None:
        self._methods, self._parameters = methods, parameters
        self.has_data = False
        self._moved: set[Weight] = set()
        # By the first quantizer of a group, what its weights share.
        self._shared: dict[int, Scales] = {}
        # By a parameter's id and its tiles, so that tied weights keep one set of codes.
        self._tied: dict[tuple[Any, ...], Scales] = {}
        # By name, why a weight got searched scales alone.
        self.scales_alone: dict[str, str] = {}

    def forget(self, weights: list[Weight]) -> None:
        """Their values or their basis have changed, so that no earlier scales suit them."""
        self._moved.update(weights)
        for each in weights:
            pins.write(each.quantizer, Scales())

    def finish(self, hosts: list[Host], statistics: list[Statistics], undo: ExitStack) -> None:
        new: dict[Weight, Array] = {}
        for seen in (each for each in statistics if each.count):
            hessians: dict[Rotation | None, Hessian] = {}
            for weight in seen.weights:
                obstacle = self._parameters.obstacle(weight.row.layer, weight.row.key)
                if not weight.scheme.rounding.startswith("nearest"):
                    obstacle = "its scheme does not round to nearest"
                if "gptq" not in self._methods or obstacle:
                    self._round(weight, seen, None, obstacle if "gptq" in self._methods else None)
                    continue
                if (rotation := weight.rotation) not in hessians:
                    hessians[rotation] = Hessian(seen.hessian(), seen.count, rotation)
                new |= self._round(weight, seen, hessians[rotation], None)
        heard = {weight for each in statistics if each.count for weight in each.weights}
        for host in hosts:
            is_hidden = bool(statistics) and not host.geometry and heard.isdisjoint(host.weights)
            reason = (_HIDDEN if is_hidden else _NO_TOKEN) if self.has_data else None
            for weight in (each for each in host.weights if each not in heard):
                self._round(weight, None, None, reason)
        write_weights(self._parameters, new, undo)

    def _own(self, weight: Weight) -> Scales:
        return Scales.of(codes_of(weight.quantizer, weight.row.weight()).quantized)

    def _start(self, weight: Weight, matrix: Array, tiles: Tiles) -> tuple[Scales, bool]:
        """The scales that the search starts from, and whether it may change them."""
        quantizer = weight.quantizer
        given: dict[str, Any] = {}
        if quantizer._peers:
            key = id(quantizer._peers[0].quantizer)
            if key not in self._shared:
                self._shared[key] = self._own(weight).outermost()
            if not weight.scheme._has_two_levels:
                return tiles.taken(self._shared[key]), False
            given = {"tensor_scale": np.float32(self._shared[key].tensor_scale)}
        if weight not in self._moved and (quantizer._pins or quantizer._keeps_range()):
            return tiles.taken(self._own(weight))._replace(**given), not quantizer.frozen
        return Scales.of(quantize(matrix, tiles.scheme, **given)), True

    def _round(
        self, weight: Weight, seen: Statistics | None, hessian: Hessian | None, reason: str | None
    ) -> dict[Weight, Array]:
        """Pins it, and gives its new values if it has any. `reason` is why it is only searched."""
        with naming("optimize", weight.name):
            if (tiles := weight.tiles()) is None:
                self.scales_alone[weight.name] = "its groups are no tiles of its matrix: no search"
                pins.write(weight.quantizer, self._own(weight))
                return {}
            if reason:
                self.scales_alone[weight.name] = reason
            matrix, importance = _aim(weight, seen, hessian)
            start, is_free = self._start(weight, matrix, tiles)
            scales = _cast(start, np.float32)
            own = getattr(weight.row.layer, weight.row.key)
            if self._parameters.obstacle(weight.row.layer, weight.row.key) == TIED:
                key = id(own), weight.row.part, weight.out_first, weight.rotation, tiles.scheme
                is_free &= key not in self._tied
                scales = self._tied.setdefault(key, scales)
            if is_free and (reason or "scales" in self._methods):
                _core.search_scales(matrix, importance, tiles.scheme._native, scales)
            dtype = np.float64 if dtype_name(own) == "float64" else np.float32
            pins.write(weight.quantizer, _cast(tiles.returned(scales), dtype))
            if not hessian:
                return {}
            matrix, rotation = hessian.sweep(matrix, tiles.scheme, scales), weight.rotation
            return {weight: weight.shaped(rotation.of_array(matrix) if rotation else matrix)}
