"""Reads a pickle as data. Each call that it asks for is recorded, and none is made."""

import functools
import pickle
from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import IO, Any

import numpy as np

from ..._tensors.arrays import numpy_dtype
from ..entries import Entry, entry_of, leaves, unreadable
from .limits import Refusal


class Call(dict[Any, Any]):
    """What an object would have been built from. As a dict it has the object's items, if any."""

    # Each class or function that a pickle names becomes a subclass, with that name here.
    target: str
    arguments: tuple[Any, ...]
    state: Any = None

    def __new__(cls, *arguments: Any, **keywords: Any) -> "Call":
        call = super().__new__(cls)
        call.arguments = (*arguments, *keywords.values())
        return call

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        """Pickle calls this for some objects only."""

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def extend(self, items: Iterable[Any]) -> None:
        self.update(enumerate(items, len(self)))

    # It may be a key, as an enum's member or a path can be.
    __eq__, __hash__ = object.__eq__, object.__hash__  # type: ignore[assignment]

    def __repr__(self) -> str:
        return self.target


def target_of(node: object) -> str:
    return node.target if isinstance(node, Call) else ""


def _call_of(target: str) -> type[Call]:
    return type("Call", (Call,), {"target": target})


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        module = module.replace("__builtin__", "builtins").replace("numpy._core", "numpy.core")
        # Python 2 gave an OrderedDict its items as an argument.
        is_ordered = (module, name) == ("collections", "OrderedDict")
        return OrderedDict if is_ordered else _call_of(f"{module}.{name}")

    def persistent_load(self, key: Any) -> Call:
        self.storages.append(_call_of("storage")(*key))
        return self.storages[-1]

    @functools.cached_property
    def storages(self) -> list[Call]:
        return []


def unpickle(stream: IO[bytes]) -> tuple[Any, list[Call]]:
    """The next pickle, and its references to what lies outside it."""
    unpickler = _Unpickler(stream, encoding="latin1")
    return unpickler.load(), unpickler.storages


def _bytes(data: Any) -> Any:
    """Protocol 2 has no bytes, and Python 2 wrote them as text."""
    if isinstance(data, Call):
        data = data.arguments[0] if data.arguments else b""
    return data.encode("latin1") if isinstance(data, str) else data


def pickled_array(node: Any) -> np.ndarray | None:
    """A view of the pickled bytes, which must be as many as the shape needs."""
    axes: Any = None
    order: Any
    if target_of(node) == "numpy.core.multiarray._reconstruct" and len(node.state) == 5:
        _, shape, pickled_dtype, is_fortran, data = node.state
        order = "F" if is_fortran else "C"
    elif target_of(node) == "numpy.core.numeric._frombuffer":
        data, pickled_dtype, shape, order, axes = (*node.arguments, None)[:5]
    else:
        return None
    code = pickled_dtype.arguments[0]
    if not isinstance(code, str):
        dtype = numpy_dtype(code.target.rpartition(".")[2])  # A class of ml_dtypes.
    elif (dtype := np.dtype(code).newbyteorder(pickled_dtype.state[1])).kind not in "biufc":
        return np.empty(0, dtype)
    flat = np.frombuffer(_bytes(data), dtype)
    if order == "K":
        return flat.reshape(shape).transpose(axes)
    return flat.reshape(shape, order=order)


def entries_in(saved: Any, stem: str, describe: Callable[[str, Any], Entry | None]) -> list[Entry]:
    """NumPy's arrays, and the tensors that `describe` knows among the calls."""

    def entry(name: str, node: Any) -> Entry | None:
        if (own := describe(name, node)) or (array := pickled_array(node)) is None:
            return own
        return entry_of(name, array)

    searched: set[int] = set()

    def holds_tensor(node: Any) -> bool:
        if id(node) in searched or not isinstance(node, dict | list | tuple):
            return False
        searched.add(id(node))
        parts = list(node.values() if isinstance(node, dict) else node)
        if isinstance(node, Call):
            parts += [node.arguments, node.state]
        return bool(entry("", node)) or any(map(holds_tensor, parts))

    entries, unbuilt = [], []
    for name, node in leaves(saved, lambda node: isinstance(node, Call) and not node):
        if found := entry(name or stem, node):
            entries.append(found)
        elif isinstance(node, Call):
            unbuilt.append((name or stem, node))
    hiding = [(name, node) for name, node in unbuilt if holds_tensor(node)]
    if unbuilt and not entries:
        raise Refusal(
            f"it asks to run {(hiding or unbuilt)[0][1].target}, and only weights are read; "
            "save the model's state_dict() alone"
        )
    return entries + [unreadable(name, f"inside a {node.target}") for name, node in hiding]
