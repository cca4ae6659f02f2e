"""A graph's scales and integer layers in NumPy, which evaluation and every writer read."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from .. import _core
from .._layers.codes import codes_of
from .._layers.ranges import naming
from .._layers.site import Geometry
from .._tensors.arrays import Array, to_array
from .grids import Grid, find_grids

if TYPE_CHECKING:
    from .runtime import Graph


class IntegerLayer(NamedTuple):
    """One call of a layer, with its batch norm folded in."""

    # In int8, with the outputs on the first axis.
    codes: Array
    scales: Array
    # In int32.
    bias: Array
    bits: int
    input: Grid
    output: Grid | None
    geometry: Geometry

    @property
    def units(self) -> Array:
        """The scales of the bias."""
        return np.float32(self.input.scale) * self.scales


class DeployedGraph:
    def __init__(self, graph: "Graph") -> None:
        self._graph, self.plan, self.target = graph, graph._plan, graph._target
        self.grids = find_grids(self.plan, graph._quantizers())

    def grid(self, point: int) -> Grid:
        own = self.plan.points[point]
        return self.grids[own.group].within(own.is_positive, own.limit)

    def layer(self, index: int) -> IntegerLayer:
        graph, call = self._graph, self.plan.calls[index]
        layer, primitives = graph._layer(call.layer), graph._primitives
        geometry, grid = primitives.geometry(layer), self.grids[call.group]
        with naming("deploy", call.layer):
            q = codes_of(layer.weight_quantizer, layer._float_weight("weight")).quantized
            codes = np.ascontiguousarray(q.codes if geometry.out_first else q.codes.T)
            scales = np.array(np.broadcast_to(np.ravel(q.scale), len(codes)), np.float32)
            factor, bias = np.ones(len(codes)), to_array("it", graph._shift(index)).astype(float)
            if layer.bias is not None:
                bias += to_array("its bias", layer.bias)
            if call.norm is not None and (norm := primitives.norm(graph._layer(call.norm))):
                factor, offset = norm.affine()
                bias = factor * bias + offset
            bias_codes, matrix = np.empty(len(codes), np.int32), codes.reshape(len(codes), -1)
            _core.fold_into_layer(factor, bias, grid.scale, matrix, scales, bias_codes)
        output = None if call.point is None else self.grid(call.point)
        bits = q.scheme._native.format.bits
        return IntegerLayer(codes, scales, bias_codes, bits, grid, output, geometry)
