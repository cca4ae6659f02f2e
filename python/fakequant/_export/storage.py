"""Where a model holds its tensors, and how they get other values."""

import math
from collections import OrderedDict
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np

from .._layers.prepared import Prepared
from .._layers.quantizer import Quantizer
from .._layers.standalone import Standalone
from .._model.patterns import Named, join
from .._model.sites import Row
from .._tensors.adapters import Tensor
from .._tensors.arrays import Array, is_tensor, local, obstacle_of
from .deployed import held_tensors, weight_rows


class Slot(NamedTuple):
    """A layer's parameter or buffer."""

    name: str
    layer: Any
    key: str
    # Those that are given it: one quantizer, one for each expert, or none.
    rows: tuple[Row, ...] = ()

    @property
    def tensor(self) -> Tensor:
        return getattr(self.layer, self.key)

    @property
    def given(self) -> Tensor:
        """What its quantizers are given."""
        return self.layer._float_weight(self.key)

    @property
    def adapters(self) -> tuple[Any, ...]:
        """LoRA's, which add to it before it is rounded."""
        return self.layer._adapters if isinstance(self.layer, Prepared) else ()

    @property
    def is_rounded(self) -> bool:
        return bool(self.rows) and all(row.quantizer.enabled for row in self.rows)

    @property
    def group(self) -> Quantizer | None:
        """The first of the quantizers whose weights decide its scales together, if any."""
        if not self.is_rounded or (own := self.rows[0].quantizer)._pins:
            return None
        return next((peer.quantizer for peer in own._peers if peer.layer is not None), None)


class Storage(Protocol):
    """A framework's. A method that takes `undo` adds to it what takes its change back."""

    name: str

    def transient_buffers(self, layer: Any) -> Collection[str]:
        """Those that a checkpoint leaves out."""

    def attributes(self, layer: Any) -> Iterable[Any]:
        """All but the framework's own lists of the layer's tensors."""

    def idle_holders(self, layer: Any) -> Iterable[Any]:
        """Of the layer and its sublayers, those that list parameters which only the others use."""

    def check_loadable(self, layer: Any) -> None:
        """Raises ValueError if the layer would not work with the values that it is given."""

    def shape(self, tensor: Tensor) -> tuple[int, ...] | None:
        """None if the file is to decide."""

    def tensor(self, values: Array, like: Tensor) -> Tensor:
        """On the device that `like` has, or will have once it holds values."""

    def assign(self, slots: list[Slot], values: Array, undo: ExitStack) -> None:
        """To the tensor that they share: in place, if it has room."""

    def parameter(self, values: Array, like: Tensor) -> Tensor: ...

    def keep_computed(self, layer: Any, key: str, undo: ExitStack) -> None:
        """Makes a parameter of a weight that the framework computes, as evaluation would now."""

    def pool_calls(self, named: Named) -> None:
        """Has the ranks that are to gather the weights agree on which quantizers have run."""

    def materialize(self, quantizer: Any, undo: ExitStack) -> None:
        """Gives its state room for values."""

    def extras(self, layer: Any) -> dict[str, Any]:
        """What a checkpoint keeps of the layer itself, other than tensors that a file can hold."""

    def dump_extras(self, extras: dict[str, Any]) -> Array: ...

    def load_extras(self, layer: Any, dumped: Array, undo: ExitStack) -> None: ...


def untie(storage: Storage, slots: list[Slot], values: Array, undo: ExitStack) -> None:
    """Gives them one new tensor."""
    own = storage.parameter(values, slots[0].tensor)
    for slot in slots:
        undo.callback(setattr, slot.layer, slot.key, slot.tensor)
        setattr(slot.layer, slot.key, own)


def remember(layer: Any, undo: ExitStack) -> None:
    """Its class and attributes, and what its dicts and sets hold."""

    def refill(container: Any, content: Any) -> None:
        container.clear()
        container.update(content)

    undo.callback(setattr, layer, "__class__", type(layer))
    for each in vars(layer), *vars(layer).values():
        if type(each) in (dict, OrderedDict, set):
            undo.callback(refill, each, each.copy())


class Contents:
    """A model's layers, quantizers and tensors. A shared layer goes by its first name."""

    def __init__(self, named: Named, storage: Storage) -> None:
        self._storage = storage
        unique: dict[int, tuple[str, Any]] = {}
        for name, layer in named:
            if isinstance(layer, Quantizer) and not isinstance(layer, Standalone):
                raise ValueError(f"{name} is a quanter, but the model must come from prepare")
            unique.setdefault(id(layer), (name, layer))
        layers = dict(unique.values())
        self.quantizers = {name: q for name, q in layers.items() if isinstance(q, Quantizer)}
        self.layers = {name: each for name, each in layers.items() if name not in self.quantizers}
        self.extras = {name: storage.extras(each) for name, each in self.layers.items()}
        rows = weight_rows(named)
        shared: dict[int, list[Slot]] = {}
        for name, layer in self.layers.items():
            left_out = {*storage.transient_buffers(layer), *self.extras[name]}
            for key, tensor in held_tensors(layer).items():
                if key not in left_out:
                    slot = Slot(join(name, key), layer, key, tuple(rows.get(join(name, key), ())))
                    shared.setdefault(id(tensor), []).append(slot)
        idle = {id(each) for layer in self.layers.values() for each in storage.idle_holders(layer)}
        # For each tensor, all that hold it. From a name that only lists one, to its first holder's.
        self.tensors: list[list[Slot]] = []
        self.aliases: dict[str, str] = {}
        for slots in shared.values():
            used = [each for each in slots if each.rows or id(each.layer) not in idle] or slots
            self.tensors.append(used)
            self.aliases |= {each.name: used[0].name for each in slots if each not in used}

    def _loose(self, layer: Any) -> Iterator[Tensor]:
        """The tensors that a layer holds and a checkpoint leaves out."""
        yield from (getattr(layer, key, None) for key in self._storage.transient_buffers(layer))
        for value in self._storage.attributes(layer):
            each = value.values() if isinstance(value, dict) else value
            yield from each if isinstance(value, dict | list | tuple) else [value]

    @cached_property
    def overlapping(self) -> set[int]:
        """The ids of the tensors whose memory can be read in another way than as themselves."""
        tensors = [slots[0].tensor for slots in self.tensors]
        tensors += [each for layer in self.layers.values() for each in self._loose(layer)]
        spans = [
            (local(each).data_ptr(), math.prod(each.shape) * each.element_size(), id(each))
            for each in tensors
            if is_tensor(each) and not isinstance(each, np.ndarray) and not obstacle_of(each)
        ]
        found: set[int] = set()
        end = last = 0
        for start, size, key in sorted(spans):
            if size and start < end:
                found.update((key, last))
            if start + size > end:
                end, last = start + size, key
        return found
