"""Gives the weights of one stage their values and pins."""

from collections.abc import Sequence
from contextlib import ExitStack

import numpy as np

from .. import _core
from .._layers import pins
from .._layers.codes import codes_of
from .._layers.ranges import naming
from .._layers.rotation import Rotation
from .._tensors.arrays import Array, dtype_name, to_array
from .._tensors.functional import quantize
from .._tensors.scales import Scales
from .gptq import Hessian
from .statistics import Statistics
from .weights import Host, Parameters, Tiles, Weight

_NO_TOKEN = "it saw no token"
_HIDDEN = "its inputs lie inside its layer's forward"


def write_weights(parameters: Parameters, new: dict[Weight, Array], undo: ExitStack) -> None:
    for row in {weight.row.name: weight.row for weight in new}.values():
        (slot,) = parameters.slots(row.layer, row.key)
        values = np.array(to_array(slot.name, slot.tensor))
        for weight in (each for each in new if each.row.name == row.name):
            part = weight.row.part
            target = values if part is None else np.moveaxis(values, part[0], 0)[part[1]]
            target[...] = new[weight]
        parameters.assign(slot, values, undo)


class Rounding:
    def __init__(self, methods: Sequence[str], parameters: Parameters, has_data: bool) -> None:
        self._methods, self._parameters, self._has_data = methods, parameters, has_data
        # Those whose values or basis have changed, so that no earlier range suits them.
        self.moved: set[Weight] = set()
        # By the first quantizer of a group, what its weights share.
        self._shared: dict[int, Scales] = {}
        # By name, why a weight got searched scales alone.
        self.scales_alone: dict[str, str] = {}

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
                rotation = weight.quantizer._rotation
                rotation = rotation and rotation._replace(from_end=1)
                if rotation not in hessians:
                    hessians[rotation] = Hessian(seen.hessian(), seen.count, rotation)
                new |= self._round(weight, seen, hessians[rotation], None)
        heard = {weight for each in statistics if each.count for weight in each.weights}
        for host in hosts:
            is_hidden = bool(statistics) and not host.geometry and heard.isdisjoint(host.weights)
            reason = (_HIDDEN if is_hidden else _NO_TOKEN) if self._has_data else None
            for weight in (each for each in host.weights if each not in heard):
                self._round(weight, None, None, reason)
        write_weights(self._parameters, new, undo)

    def _own(self, weight: Weight) -> Scales:
        return Scales.of(codes_of(weight.quantizer, weight.row.weight()).quantized)

    def _start(self, weight: Weight, matrix: Array, tiles: Tiles) -> tuple[Scales, bool]:
        """The scales that the search starts from, and whether it may change them."""
        quantizer, given = weight.quantizer, {}
        if quantizer._peers:
            key = id(quantizer._peers[0].quantizer)
            if key not in self._shared:
                self._shared[key] = self._own(weight).outermost()
            if not weight.scheme._has_two_levels:
                return tiles.taken(self._shared[key]), False
            given = {"tensor_scale": np.float32(self._shared[key].tensor_scale)}
        if weight not in self.moved and (quantizer._pins or quantizer._keeps_range()):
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
            matrix, rotation = weight.matrix(), weight.quantizer._rotation
            importance = seen.energy() if seen else np.ones((1, matrix.shape[1]))
            parts = len(importance), -1, matrix.shape[1]
            pull = seen.pull(matrix.reshape(parts)) if seen and hessian else None
            if rotation := rotation and rotation._replace(from_end=1):
                matrix, pull = (
                    rotation.of_array(matrix),
                    pull if pull is None else rotation.of_array(pull),
                )
                importance = (
                    importance.reshape(1, -1, rotation.block).mean(2).repeat(rotation.block, 1)
                )
            if hessian:
                importance = hessian.importance
                if pull is not None:
                    matrix += hessian.correction(pull).reshape(matrix.shape)
            scales, is_free = self._start(weight, matrix, tiles)
            scales = Scales(
                **{n: np.array(e, np.float32, order="C") for n, e in scales.given().items()}
            )
            if is_free and (reason or "scales" in self._methods):
                # A channel that was dead in these batches may not be in others.
                relative = importance / max(importance.max(), 1e-300) + 1e-12
                _core.search_scales(
                    matrix, relative.astype(np.float32), tiles.scheme._native, scales
                )
            dtype = np.float64 if dtype_name(weight.row.weight()) == "float64" else np.float32
            own = tiles.returned(scales).given()
            pins.write(
                weight.quantizer, Scales(**{n: np.asarray(e, dtype) for n, e in own.items()})
            )
            if not hessian:
                return {}
            matrix = hessian.sweep(matrix, tiles.scheme, scales)
            return {weight: weight.shaped(rotation.of_array(matrix) if rotation else matrix)}
