"""Where a model holds its tensors, and a weight as a packed file holds it."""

from collections.abc import Collection, Iterator
from contextlib import ExitStack
from typing import Any, NamedTuple, Protocol

import numpy as np

from .._layers.quantizer import Quantizer
from .._layers.standalone import Standalone
from .._model.patterns import Named
from .._tensors.adapters import Tensor
from .._tensors.arrays import Array
from .._tensors.functional import Quantized
from . import deployed
from .unrounding import candidates


def join(layer: str, name: str) -> str:
    return f"{layer}.{name}" if layer else name


class Slot(NamedTuple):
    """A layer's parameter or buffer."""

    name: str
    layer: Any
    key: str

    @property
    def tensor(self) -> Tensor:
        return {**self.layer._parameters, **self.layer._buffers}[self.key]


class Storage(Protocol):
    """A framework's. A method that takes `undo` adds to it what takes its change back."""

    name: str

    def transient_buffers(self, layer: Any) -> Collection[str]:
        """Those that a checkpoint leaves out."""

    def check_loadable(self, layer: Any) -> None:
        """Raises ValueError if the layer would not work with the values that it is given."""

    def shape(self, tensor: Tensor) -> tuple[int, ...] | None:
        """None if the file is to decide."""

    def tensor(self, values: Array, like: Tensor) -> Tensor:
        """On the device that `like` has, or will have once it holds values."""

    def assign(self, slots: list[Slot], values: Array, undo: ExitStack) -> None:
        """To the tensor that they share: in place, if it has room."""

    def parameter(self, values: Array, like: Tensor) -> Tensor: ...

    def materialize(self, quantizer: Any, undo: ExitStack) -> None:
        """Gives its state room for values."""

    def extras(self, layer: Any) -> dict[str, Any]:
        """What a checkpoint keeps of the layer itself, other than tensors that a file can hold."""

    def dump_extras(self, extras: dict[str, Any]) -> Array: ...

    def load_extras(self, layer: Any, dumped: Array, undo: ExitStack) -> None: ...


class Contents:
    """A model's layers, quantizers and tensors. A shared layer goes by its first name."""

    def __init__(self, named: Named, storage: Storage) -> None:
        unique: dict[int, tuple[str, Any]] = {}
        for name, layer in named:
            if isinstance(layer, Quantizer) and not isinstance(layer, Standalone):
                raise ValueError(f"{name} is a quanter, but a packed model must come from prepare")
            unique.setdefault(id(layer), (name, layer))
        layers = dict(unique.values())
        self.quantizers = {name: q for name, q in layers.items() if isinstance(q, Quantizer)}
        self.layers = {name: each for name, each in layers.items() if name not in self.quantizers}
        self.extras = {name: storage.extras(each) for name, each in self.layers.items()}
        shared: dict[int, list[Slot]] = {}
        for name, layer in self.layers.items():
            left_out = {*storage.transient_buffers(layer), *self.extras[name]}
            for key, tensor in {**layer._parameters, **layer._buffers}.items():
                if tensor is not None and key not in left_out:
                    shared.setdefault(id(tensor), []).append(Slot(join(name, key), layer, key))
        # For each tensor, all that hold it.
        self.tensors = list(shared.values())


def rounding_of(quantizer: Quantizer) -> dict[str, str]:
    return {"scheme": quantizer._plan.evaluation_scheme, "observer": quantizer._plan.observer}


def codes_of(quantizer: Quantizer, weight: Tensor) -> Quantized:
    return deployed.codes_of(quantizer, weight).quantized


def weight_quantizer(layer: object) -> Quantizer | None:
    return getattr(layer, "weight_quantizer", None)


class Weight(NamedTuple):
    """What it takes to give a layer values that its quantizer rounds to `codes`."""

    codes: Quantized
    shape: tuple[int, ...]
    # Of the view, if the codes are a matrix of a convolution's weight.
    transposed_groups: int | None
    # Where the codes do not suffice: the extremes of the float groups, or even all of the values.
    extremes: Array | None = None
    original: Array | None = None

    def shaped(self, matrix: Array) -> Array:
        if groups := self.transposed_groups:
            grouped = matrix.reshape(groups, self.shape[1], self.shape[0] // groups, -1)
            matrix = grouped.swapaxes(1, 2)
        return np.ascontiguousarray(matrix.reshape(self.shape))

    def candidates(self) -> Iterator[Array]:
        """Values to try, the rounded ones first."""
        yield from map(self.shaped, candidates(self.codes, self.extremes))
        if self.original is not None:
            yield self.original
