"""Computes what the engine's integer kernels compute."""

import platform
from typing import Any

import numpy as np

from .. import _core
from .._layers.ranges import naming
from .._tensors.adapters import Tensor
from .._tensors.arrays import Array, to_array
from .._tensors.functional import fake_quantize
from .deployed import DeployedGraph, IntegerLayer
from .grids import Grid
from .primitives import Primitives

# Elsewhere a float32 convolution may go through a transform, whose sums are not exact.
_SUMS_DIRECTLY = platform.machine() == "x86_64"


def with_tensors(layer: Any, weight: Tensor, bias: Tensor, x: Tensor) -> Tensor:
    """What a prepared layer's own `forward` gives if it has these."""
    return layer._plain.forward(layer._replica(layer, {"weight": weight, "bias": bias}), x)


def _rounded(x: Tensor, grid: Grid) -> Tensor:
    y = fake_quantize(x, "uint8:symmetric=false", scale=grid.scale, zero_point=grid.zero_point)
    return y if grid[2:] == (0, 255) else y.clip(grid.value(grid.low), grid.value(grid.high))


def _fits_float32(weight: Array, zero_point: int) -> bool:
    """Whether every partial sum does, in any order."""
    rows = weight.reshape(len(weight), -1)
    sizes, sums = np.abs(rows).sum(1, np.float64), rows.sum(1, np.float64)
    return bool((255 * sizes + np.abs((255 - 2 * zero_point) * sums)).max() / 2 <= 2**24)


class Evaluation:
    """A writer has the same two methods, which say what a call of the model does."""

    def __init__(self, primitives: Primitives, deployed: DeployedGraph) -> None:
        self._primitives, self._deployed = primitives, deployed

    def point(self, index: int, x: Tensor) -> Tensor:
        return _rounded(self._primitives.cast(x, "float32"), self._deployed.grid(index))

    def layer(self, index: int, layer: Any, x: Tensor) -> Tensor:
        """Its result is on the grid of its point, if it has one."""
        integers = self._deployed.layer(index)
        with self._primitives.exactly(), naming("evaluate", self._deployed.plan.calls[index].layer):
            sums = np.ascontiguousarray(to_array("it", self._sums(integers, layer, x)))
        out, axis = np.empty(sums.shape, np.float32), integers.geometry.channel_axis
        scales = integers.scales, integers.input.scale, integers.output
        _core.requantize(sums, axis, integers.bias, *scales, out)
        return self._primitives.tensor(out, x)

    def _sums(self, integers: IntegerLayer, layer: Any, x: Tensor) -> Tensor:
        primitives, grid = self._primitives, integers.input
        levels = _rounded(primitives.cast(x.detach(), "float32"), grid) * (1 / grid.scale)
        if 0 not in x.shape and bool(levels.sum().isnan()):
            raise ValueError("its input holds NaN, which has no code")
        weight = integers.codes.astype(np.float32)
        is_direct = _SUMS_DIRECTLY and primitives.is_on_host(x)
        dtype = "float32" if is_direct and _fits_float32(weight, grid.zero_point) else "float64"
        weight = weight.astype(dtype, copy=False)
        weight = weight if integers.geometry.out_first else weight.T
        zeros = np.zeros(len(integers.codes), dtype)
        matrix, bias = (primitives.tensor(each, x) for each in (weight, zeros))
        sums = with_tensors(layer, matrix, bias, primitives.cast(levels.round(), dtype))
        return primitives.cast(sums if dtype == "float32" else sums.round(), "int32")
