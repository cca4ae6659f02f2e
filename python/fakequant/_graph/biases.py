"""Corrects each bias for the mean error of its rounded weight."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from .._layers.codes import codes_of
from .._layers.prepared import GRAPH_SLOT
from .._tensors.adapters import Tensor
from .._tensors.arrays import Array, to_array
from .evaluation import with_tensors
from .runtime import Graph

# In a checkpoint.
SHIFTS = f"{GRAPH_SLOT}.bias_shifts"


class BiasCorrection:
    """One call of `calibrate`, for one graph."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        # By call: the sum of each channel of its input, how many values that has, and a shape.
        self._inputs: dict[int, tuple[Array, int, list[int]]] = {}

    def _hear(self, index: int, x: Tensor) -> None:
        graph = self._graph
        geometry = graph._primitives.geometry(graph._layer(graph._plan.calls[index].layer))
        if 0 in x.shape:
            return
        axis, wide = geometry.channel_axis % x.ndim, graph._primitives.cast(x, "float32")
        others = [each for each in range(x.ndim) if each != axis]
        sums = to_array("it", wide.sum(others) if others else wide).astype(np.float64)
        if np.isfinite(sums).all():
            # A plane's size tells how much of it is padding.
            is_plane = geometry.groups is not None
            shape = [n if at == axis or (is_plane and at) else 1 for at, n in enumerate(x.shape)]
            self._add(index, sums, int(np.prod(x.shape)) // len(sums), shape)

    def _add(self, index: int, sums: Array, count: int, shape: list[int]) -> None:
        before = self._inputs.get(index, (0, 0, shape))
        self._inputs[index] = before[0] + sums, before[1] + count, before[2]

    @contextmanager
    def listening(self) -> Iterator[None]:
        try:
            vars(self._graph)["_listener"] = self._hear
            yield
        finally:
            vars(self._graph).pop("_listener", None)

    def _mean_error(self, index: int) -> Array:
        graph, (sums, count, shape) = self._graph, self._inputs[index]
        layer, primitives = graph._layer(graph._plan.calls[index].layer), graph._primitives
        weight, geometry = layer._float_weight("weight"), primitives.geometry(layer)
        error = codes_of(layer.weight_quantizer, weight).values() - to_array("it", weight)
        x = np.empty(shape, np.float32)
        np.moveaxis(x, geometry.channel_axis, -1)[...] = sums / count
        arrays = error.astype(np.float32), np.zeros(geometry.out_channels, np.float32), x
        with primitives.exactly():
            y = with_tensors(layer, *(primitives.tensor(each, weight) for each in arrays))
        by_channel = np.moveaxis(to_array("it", y), geometry.channel_axis, 0)
        means: Array = by_channel.reshape(len(by_channel), -1).mean(1)
        return means

    def shifts(self, gather: Callable[[Any], list[Any]]) -> Array:
        """The graph's new `bias_shifts`, once the weights have their ranges."""
        ranks, self._inputs = gather(self._inputs), {}
        for index, seen in (each for rank in ranks for each in rank.items()):
            self._add(index, *seen)
        shifts, starts = to_array("it", self._graph.bias_shifts).copy(), self._graph._links.starts
        for index in self._inputs:
            shifts[starts[index] : starts[index + 1]] = -self._mean_error(index)
        return shifts


def set_shifts(graph: Graph, shifts: Array) -> None:
    graph._primitives.overwrite(
        graph.bias_shifts, graph._primitives.tensor(shifts, graph.bias_shifts)
    )


def check_shifts(graph: Graph, shifts: Array | None) -> None:
    """For those of a file."""
    expected = tuple(graph.bias_shifts.shape)
    if shifts is None or shifts.shape != expected or not np.isfinite(shifts).all():
        raise ValueError(f"the file must have {expected[0]} finite bias_shifts")
