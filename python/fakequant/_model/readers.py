"""Finds the layers whose weight a model's own code reads, and so sees in float.

It reads the code and does not run it: a model may be saved without ever having run, and no example
takes every branch. In doubt it includes a layer, which costs only room in a file.
"""

import dis
import functools
import inspect
import itertools
import re
import weakref
from collections.abc import Container, Iterable, Iterator
from contextlib import suppress
from types import CodeType, FunctionType, MethodType
from typing import Any, NamedTuple

from .._layers.prepared import Prepared
from .patterns import Named, inside

# These call their sublayers, or `prepare` knows that they do not.
_KNOWN = ("torch", "paddle", "numpy", "accelerate", "fakequant")
# What says nothing of a tensor's values.
FACTS = frozenset(
    (
        *("dtype", "device", "place", "shape", "size", "ndim", "dim", "numel", "is_cuda"),
        *("grad", "requires_grad", "stop_gradient", "new_zeros", "new_ones", "new_empty"),
        "is_floating_point",
    )
)
# What hands out a layer's weights, and what hands out its sublayers.
_WEIGHTS = re.compile(r"(named_|_)?parameters|get_parameter|state_dict")
_SUBLAYERS = re.compile(r"(named_|_)?(modules|children|sub_?layers)|get_submodule")
# Methods that are no way to run the model.
_SETUP = re.compile(r"init|load|(^|_)(re)?(set|tie)_")
_UNKNOWN = object()


class _Path(NamedTuple):
    """An expression such as self.fc.weight."""

    # None if it starts from a result, such as that of an index.
    variable: str | None
    attributes: list[str]
    is_called: bool = False


@functools.lru_cache(maxsize=4096)
def _paths(code: CodeType) -> list[_Path]:
    paths, is_open = [_Path(None, [])], False
    for step in dis.get_instructions(code):
        is_text = step.opname == "LOAD_CONST" and isinstance(step.argval, str)
        is_name = is_text and is_open and paths[-2].variable == "getattr"
        if is_name or step.opname.startswith(("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR")):
            start = paths.pop() if is_open else _Path(None, [])
            # Since Python 3.12 only the text tells a method from an attribute.
            is_called = step.opname == "LOAD_METHOD" or "NULL" in step.argrepr
            paths.append(_Path(start.variable, [*start.attributes, step.argval], is_called))
            is_open = True
        elif re.search("LOAD_(FAST|DEREF|GLOBAL)", step.opname):
            name = step.argval if isinstance(step.argval, str) else step.argval[-1]
            is_tested = is_open and paths[-1].variable == "isinstance"
            paths.append(_Path(name, ["dtype"] if is_tested else []))
            is_open = True
        elif step.opname != "EXTENDED_ARG":
            is_open = False
    nested = (each for each in code.co_consts if isinstance(each, CodeType))
    return paths + [path for each in nested for path in _paths(each)]


def _asks_only_facts(code: CodeType, index: int) -> bool:
    """Of the weights that this path lists. Most such code wants the dtype or the device of one."""
    paths, arguments = _paths(code), code.co_varnames[: code.co_argcount]
    facts = [each for each in paths if not FACTS.isdisjoint(each.attributes[:1])]
    if any(each.variable is None and each in facts for each in paths[index + 1 : index + 2]):
        return True
    others = (each.variable for each in paths if each not in facts)
    return bool({each.variable for each in facts} - {None, *arguments, *others})


def _contents(value: Any) -> list[Any]:
    """A model refers to a layer in these ways so as not to register it twice."""
    if isinstance(value, weakref.ref):
        return [value()]
    items = value.values() if isinstance(value, dict) else value
    return list(items) if isinstance(value, dict | list | tuple) else []


def _own_function(value: Any) -> FunctionType | None:
    """The user's function behind a method, a property or a decorator."""
    if isinstance(value, property | MethodType | functools.partial):
        inner = next(getattr(value, n) for n in ("fget", "__func__", "func") if hasattr(value, n))
        return _own_function(inner)
    if callable(value) and inspect.getattr_static(value, "__wrapped__", None) is not None:
        value = inspect.unwrap(value)
    if not isinstance(value, FunctionType):
        return None
    return None if value.__globals__.get("__name__", "").partition(".")[0] in _KNOWN else value


def _variables(function: FunctionType, owner: Any) -> dict[str, Any]:
    code, known = function.__code__, dict(function.__globals__)
    known.update(dict.fromkeys(code.co_varnames, _UNKNOWN))
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # An empty cell.
            known[name] = cell.cell_contents
    if owner is not None and code.co_argcount:
        known[code.co_varnames[0]] = owner
    return known


def _definitions(owner: Any, name: str) -> Iterator[tuple[Any, Any]]:
    """A method and those that it overrides, each with the object that it is bound to."""
    for kind in type(owner).__mro__:
        value = vars(kind).get(name)
        yield value, None if isinstance(value, staticmethod | classmethod) else owner


@functools.lru_cache(maxsize=256)
def _other_methods(kind: type) -> list[FunctionType]:
    """Any of them may be a way to run the model, as `decode` is."""
    members = [each for base in kind.__mro__ for each in vars(base).items()]
    functions = (_own_function(value) for name, value in members if not _SETUP.search(name))
    return [each for each in functions if each is not None]


def _keys(layer: Any) -> set[str]:
    """The names of its weights."""
    own = dict(layer._weights) if isinstance(layer, Prepared) else ()
    return {*own} or {"weight"}


def _shown(layer: Any) -> set[int]:
    """The ids of the layers whose rounded weights a call of this one finds."""
    children = (getattr(layer, name) for name in layer._read) if isinstance(layer, Prepared) else ()
    return {id(layer)}.union(*map(_shown, children))


class _Reading:
    """What the code of one layer does with the model's layers."""

    def __init__(
        self, layer: Any, children: dict[int, dict[str, Any]], names: Container[str] = ("weight",)
    ) -> None:
        """`names` are those of weights."""
        self._children, self._names = children, names
        self._seen: set[tuple[int, int]] = set()
        # The ids of layers whose weight it reads, and of those that it indexes or hands on.
        self.read: set[int] = set()
        self.handled: set[int] = set()
        self.called: set[int] = set()
        # For each weight of a layer that cannot be told: that layer's name and its own, or "".
        self.untold: set[tuple[str, str]] = set()

        for function, owner in (*_definitions(layer, "forward"), *_definitions(layer, "__call__")):
            self._scan(function, owner, follows=True)
        self._scan(vars(layer).get("forward"), layer, follows=True)
        self.read_in_forward = self.read - {id(layer)}
        # Its forward is shown rounded weights, but its other methods and its hooks are not.
        self.read -= _shown(layer)
        for kind in "_forward_pre_hooks", "_forward_hooks", "_forward_post_hooks":
            for hook in vars(layer).get(kind, {}).values():
                self._scan(hook, layer, follows=True)
        self.read_in_calls = set(self.read)
        own_class: type = type(layer)
        for method in _other_methods(own_class):
            self._scan(method, layer, follows=False)

    def _scan(self, value: Any, owner: Any, *, follows: bool) -> None:
        """If it `follows`, it also reads what the function calls, and heeds what is in doubt."""
        function = _own_function(value)
        owner = value.__self__ if isinstance(value, MethodType) else owner
        if function is None or (id(function), id(owner)) in self._seen:
            return
        self._seen.add((id(function), id(owner)))
        variables = _variables(function, owner)
        for index, path in enumerate(_paths(function.__code__)):
            last = path.attributes[-1] if follows and path.attributes else ""
            if not (path.is_called or last.startswith("_")):
                last = ""  # As the parameters of a signature.
            if _WEIGHTS.fullmatch(last) and not _asks_only_facts(function.__code__, index):
                self.untold.add(("", ""))
                path = _Path(path.variable, path.attributes[:-1])
            elif _SUBLAYERS.fullmatch(last):
                path = _Path(path.variable, path.attributes[:-1])
            self._walk(variables.get(path.variable or "", _UNKNOWN), path, follows)

    def _walk(self, value: Any, path: _Path, follows: bool) -> None:
        last = ""
        for index, name in enumerate(path.attributes):
            if name in self._names and name not in self._children.get(id(value), ()):
                if FACTS.isdisjoint([*path.attributes[:1], *path.attributes[index:][:2]]):
                    if id(value) in self._children and name in _keys(value):
                        self.read.add(id(value))
                    elif value is _UNKNOWN and follows:
                        self.untold.add((last, name))
                if name in _keys(value):
                    return
            if value is not _UNKNOWN:
                value = self._attribute(value, name, follows)
            last = name
        if follows and path.is_called:
            self.called.add(id(value))
        if follows and id(value) in self._children and not path.is_called:
            self.handled.add(id(value))
        elif follows:
            self.handled.update(self._children.keys() & map(id, _contents(value)))
            self._scan(value, None, follows=True)

    def _attribute(self, value: Any, name: str, follows: bool) -> Any:
        """Without running any of the model's code."""
        if name in (children := self._children.get(id(value), {})):
            return children[name]
        if follows:
            for function, owner in _definitions(value, name):
                self._scan(function, owner, follows=True)
        return getattr(value, "__dict__", {}).get(name, _UNKNOWN)


def _children(named: Named) -> dict[int, dict[str, Any]]:
    layers = dict(named)
    children: dict[int, dict[str, Any]] = {id(layer): {} for layer in layers.values()}
    for name, layer in named[1:]:
        parent, _, own = name.rpartition(".")
        children[id(layers[parent])][own] = layer
    return children


def read_in_forward(named: Named, readers: Iterable[str]) -> dict[str, set[int]]:
    """For each of `readers`, the ids of the layers whose weight a call of it is seen to read."""
    layers, children = dict(named), _children(named)
    return {name: _Reading(layers[name], children).read_in_forward for name in readers}


def read_in_float(named: Named) -> dict[int, str]:
    """By a layer's id, the class of another whose call is seen to read its unrounded weight."""
    children, found = _children(named), {}
    adapters = {id(each) for _, layer in named for each in vars(layer).get("_adapters", ())}
    for _, layer in named:
        kind: type = type(layer)
        if children[id(layer)] and id(layer) not in adapters and _runs_own_code(kind):
            read = _Reading(layer, children).read_in_forward - _shown(layer)
            found.update(dict.fromkeys(read, kind.__name__))
    return found


@functools.lru_cache(maxsize=1024)
def _runs_own_code(kind: type) -> bool:
    return any(_own_function(vars(each).get("forward")) for each in kind.__mro__)


def may_read(named: Named, readers: Iterable[str]) -> dict[str, set[int]]:
    """The same, with the sublayers that it hands to a function which may read theirs."""
    layers, children, found = dict(named), _children(named), {}
    for name in readers:
        reading = _Reading(layers[name], children)
        handled = reading.handled if reading.untold else reading.handled - reading.called
        is_whole = reading.untold and id(layers[name]) in handled
        own = map(id, children[id(layers[name])].values()) if is_whole else ()
        found[name] = {*reading.read_in_forward, *handled, *own}
    return found


def weights_read(named: Named, *, only_calls: bool = False) -> set[int]:
    """The ids of the layers. `only_calls` leaves out the methods that no call reaches."""
    layers, children = dict(named), _children(named)
    keys = {id(layer): _keys(layer) for _, layer in named}
    names = set().union(*keys.values())
    readings = {name: _Reading(layer, children, names) for name, layer in named}
    # LoRA's own code has given way to ours, and its `weight` is that of the layer inside.
    adapted = {
        id(each): id(layer) for _, layer in named for each in vars(layer).get("_adapters", ())
    }
    found = set()
    for name, reading in readings.items():
        if id(layers[name]) in adapted:
            continue
        found |= reading.read_in_calls if only_calls else reading.read
        if reading.untold:
            handled = reading.handled or readings[name.rpartition(".")[0]].handled
            shown = _shown(layers[name]) - {id(layers[name])}
            for at, layer in inside(named, [at for at, each in named if id(each) in handled]):
                if id(layer) not in shown and not reading.untold.isdisjoint(
                    itertools.product(["", at.rpartition(".")[2]], ["", *keys[id(layer)]])
                ):
                    found.add(id(layer))
    return {adapted.get(each, each) for each in found}
