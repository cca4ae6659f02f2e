"""The weights that `optimize` works on, as matrices, and the layers that use them."""

import math
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ..._export.storage import Contents, Slot, Storage
from ..._export.unrounding import tile_of
from ..._layers.codes import as_matrix, from_matrix, scheme_of
from ..._layers.prepared import LINEAR
from ..._layers.rotation import Rotation
from ..._layers.site import Geometry
from ..._model.framework import Framework
from ..._model.patterns import Named
from ..._model.readers import weights_read
from ..._model.sites import Row, table
from ..._scheme import Scheme
from ..._tensors.arrays import Array, check_readable, dtype_name, numpy_dtype, to_array
from ..._tensors.scales import Scales

TIED = "it is tied to another tensor"


class Weight:
    """A weight, or one expert of it, as (outputs, inputs)."""

    def __init__(self, row: Row, geometry: Geometry | None) -> None:
        self.row, self.quantizer, self.scheme = row, row.quantizer, scheme_of(row.quantizer)
        self.name = row.name if row.part is None else f"{row.name}[{row.part[1]}]"
        self.shape = tuple(row.weight().shape)
        # Without a geometry, the product that it is seen in tells.
        self.out_first = geometry is None or geometry.out_first
        view = geometry.site("weight").transposed_groups if geometry else None
        self._view = self.quantizer._plan.transposed_groups if view is None else view

    @property
    def rotation(self) -> Rotation | None:
        """That of its matrix."""
        own = self.quantizer._rotation
        return own and own._replace(from_end=1)

    def matrix(self, values: Array | None = None) -> Array:
        """Of values in the weight's shape. By default a float32 copy of its own."""
        if values is None:
            values = np.array(to_array(self.name, self.row.weight()), np.float32)
        if self._view is None and not self.out_first:
            return np.ascontiguousarray(values.T)
        return as_matrix(values, self._view or 0)

    def shaped(self, matrix: Array) -> Array:
        if self._view is None and not self.out_first:
            return np.ascontiguousarray(matrix.T)
        return from_matrix(matrix, self.shape, self._view)

    def tiles(self) -> "Tiles | None":
        """None if its groups are no tiles of the matrix."""
        view = self.quantizer._plan.transposed_groups
        shape = as_matrix(np.empty(self.shape, bool), view).shape
        tile = tile_of(shape, self.scheme)
        places = [np.arange(whole) // n for n, whole in zip(tile, shape, strict=True)]
        groups = np.arange(math.prod(each[-1] + 1 for each in places), dtype=np.int32)
        groups = groups.reshape([each[-1] + 1 for each in places])
        for axis, each in enumerate(places):
            groups = groups.take(each, axis)
        groups = self.matrix(groups) if view is None else groups
        rows, cols = (int((line == 0).sum()) for line in (groups[:, 0], groups[0]))
        picks = groups[::rows, ::cols]
        scale_shape = tuple(self.scheme._native.scale_shape(shape))
        if picks.size != math.prod(scale_shape):
            return None
        return Tiles(replace(self.scheme, axis=None, block=(rows, cols)), picks.copy(), scale_shape)


@dataclass(frozen=True)
class Tiles:
    """A weight's scheme and scales, for its matrix."""

    scheme: Scheme
    # For each tile, which of the quantizer's groups it is.
    picks: Array
    scale_shape: tuple[int, ...]

    def taken(self, scales: Scales) -> Scales:
        arrays = {name: np.array(each, np.float32) for name, each in scales.given().items()}
        own = {n: each.ravel()[self.picks] for n, each in arrays.items() if n != "tensor_scale"}
        return Scales(**arrays | own)

    def returned(self, scales: Scales) -> Scales:
        order = np.argsort(self.picks, axis=None).reshape(self.scale_shape)
        own = {n: each.ravel()[order] for n, each in scales.given().items() if n != "tensor_scale"}
        return scales._replace(**own)


@dataclass(eq=False)
class Host:
    """A layer in whose call weights are used."""

    name: str
    layer: Any
    # Set if it multiplies its first argument by its one weight.
    geometry: Geometry | None
    weights: list[Weight] = field(default_factory=list)

    @property
    def input_quantizer(self) -> Any:
        """That of a layer with a geometry, if it rounds."""
        quantizer = self.layer.input_quantizer if self.geometry else None
        return quantizer if quantizer is not None and quantizer.enabled else None

    @property
    def is_linear(self) -> bool:
        return self.geometry is not None and self.geometry.groups is None


def find_hosts(framework: Framework, named: Named) -> list[Host]:
    names = {id(layer): name for name, layer in reversed(named)}
    readers = {id(child): layer for _, layer in named for child in framework.bypassed(layer)}
    hosts: dict[int, Host] = {}
    seen = set()
    for row in table(named):
        if row.layer is None or not row.quantizer.enabled or id(row.quantizer) in seen:
            continue
        seen.add(id(row.quantizer))
        check_readable(row.name, row.weight())
        layer = readers.get(id(row.layer), row.layer)
        is_stock = layer is row.layer and framework.stock_class(layer) is not None
        geometry = framework.geometry(layer) if is_stock else None
        if 0 not in row.weight().shape:
            is_direct = is_stock and layer._anchors[:2] == LINEAR[:2]
            new = Host(names[id(layer)], layer, geometry if is_direct else None)
            hosts.setdefault(id(layer), new).weights.append(Weight(row, geometry))
    return list(hosts.values())


class Parameters:
    """Those of a model that can take other values, with no effect but on their own layer."""

    def __init__(self, named: Named, storage: Storage) -> None:
        contents, read = Contents(named, storage), weights_read(named, only_calls=True)
        self.storage = storage
        self._slots: dict[tuple[int, str], Slot] = {}
        self._reasons: dict[tuple[int, str], str] = {}
        for slots in contents.tensors:
            for slot in slots:
                key = id(slot.layer), slot.key
                if len(slots) > 1 or id(slot.tensor) in contents.overlapping:
                    self._reasons[key] = TIED
                elif id(slot.layer) in read:
                    self._reasons[key] = "the model also reads it in float"
                elif not slot.adapters:
                    self._slots[key] = slot

    def obstacle(self, layer: Any, key: str) -> str | None:
        if (id(layer), key) in self._slots:
            return None
        return self._reasons.get((id(layer), key), "the layer computes it")

    def slots(self, layer: Any, *keys: str) -> Iterator[Slot]:
        return (self._slots[id(layer), key] for key in keys if (id(layer), key) in self._slots)

    def assign(self, slot: Slot, values: Array, undo: ExitStack) -> None:
        dtype = numpy_dtype(dtype_name(slot.tensor))
        self.storage.assign([slot], np.ascontiguousarray(values, dtype), undo)
