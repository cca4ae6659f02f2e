"""Finds a model's graph in one eager run.

Hooks copy each tensor at each boundary of a layer, so that the graph of gradients shows the
boundaries among the operators.
"""

import dataclasses
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np

from .._tensors.adapters import FLOAT_DTYPES, Tensor
from .._tensors.arrays import dtype_name, is_tensor, to_array
from .plan import Place
from .primitives import Primitives

# By the names of both frameworks. A "move" gives only values that it was given.
_KINDS = {
    "add": "add",
    "norm": r"\w*batchnorm\w*",
    "concat": "cat|concat",
    "move": r"(unsafe)?view(shape)?|reshape(alias)?|flatten|(un)?squeeze|permute|t|transpose|clone|"
    r"assign|alias|dropout|asstrided|slice|select|split\w*|\w*maxpool\w*|\w*nearest\w*",
    "mean": r"mean|\w*avgpool\dd",
    # Paddle has one name for the largest value and for the mean.
    "pool": r"pool\dd",
}
_BOUNDS = {"relu": (0, None), "relu6": (0, 6)}


@dataclasses.dataclass(eq=False)
class Node:
    # One of _KINDS, or "boundary", "layer", "clamp", "source", "output" or "other".
    kind: str
    inputs: list["Node"]
    # The layer in which it runs, and what the framework calls it.
    where: str = ""
    name: str = ""
    # Of a clamp, whose lower bound is 0.
    limit: float | None = None
    # Of a boundary.
    place: Any = None
    value: Tensor = None
    users: list["Node"] = dataclasses.field(default_factory=list)


def tensors_in(value: Any) -> Iterator[Tensor]:
    if is_tensor(value):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(each)
    elif dataclasses.is_dataclass(value):
        yield from tensors_in(vars(value))


def edited(side: str, given: tuple[Any, ...], edit: Callable[[Any, Any], Any]) -> Any:
    """What a hook returns, from its last two arguments, after edit(slot, value) for each value."""
    if side == "in":
        args = tuple([edit(index, each) for index, each in enumerate(given[0])])
        return args, {key: edit(key, each) for key, each in given[1].items()}
    if type(given[1]) in (tuple, list):
        return type(given[1])([edit(index, each) for index, each in enumerate(given[1])])
    return edit(0, given[1])


class Trace:
    """`nodes` come after their inputs, and boundaries in the order in which they were crossed."""

    def __init__(self, primitives: Primitives, integer_layers: Collection[str]) -> None:
        self._primitives, self._integer_layers = primitives, integer_layers
        self.nodes: list[Node] = []
        self.turns: Counter[str] = Counter()
        self._known: dict[Any, Node] = {}
        # The calls that have begun, each with its turn and the first of its inputs.
        self._open: list[tuple[str, int, list[Node]]] = []

    def _add(self, node: Node) -> Node:
        for each in node.inputs:
            each.users.append(node)
        self.nodes.append(node)
        return node

    def _operator(self, theirs: Any, where: str) -> Node:
        name, before, bounds = self._primitives.operation(theirs)
        name = re.sub(r"(Backward\d*|GradNode\w*)$", "", name)
        inputs = [self._known.get(each) or self._add(Node("source", [])) for each in before]
        if all(each.kind == "source" for each in inputs):
            return Node("source", [])
        kind = next((k for k, names in _KINDS.items() if re.fullmatch(names, name, re.I)), "other")
        low, limit = _BOUNDS.get(name.lower()) or bounds or (None, None)
        if low == 0 and (limit is None or limit > 0):
            kind = "clamp"
        elif (kind == "add" and bounds) or (kind in ("move", "pool") and len(inputs) > 1):
            kind = "other"
        words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name.removeprefix("Native")).lower()
        return Node(kind, inputs, where, words, limit)

    def _node_of(self, x: Tensor, where: str) -> Node:
        if x.grad_fn is None:
            return self._add(Node("source", []))
        # No recursion, since a model may be deeper than Python's stack.
        waiting = [] if x.grad_fn in self._known else [x.grad_fn]
        while waiting:
            before = self._primitives.operation(waiting[-1])[1]
            if new := [each for each in before if each is not None and each not in self._known]:
                waiting += new
            elif (theirs := waiting.pop()) not in self._known:
                self._known[theirs] = self._add(self._operator(theirs, where))
        return self._known[x.grad_fn]

    def _cross(self, place: Place, where: str, copies: dict[int, Any], slot: Any, x: Any) -> Any:
        is_integer = place.layer in self._integer_layers
        if not is_tensor(x) or dtype_name(x) not in FLOAT_DTYPES or isinstance(x, np.ndarray):
            return x
        if id(x) in copies:
            # Attention asks whether its query is its key. No hook could keep that so.
            self._add(Node("output", [self._known[copies[id(x)].grad_fn].inputs[0]]))
            return copies[id(x)]
        if not self._primitives.is_grad_enabled():
            if is_integer:
                raise ValueError(f"{place.layer or 'it'} runs without gradients, which show it")
            return x
        if not (is_integer or self._primitives.has_gradient(x) or not place.layer):
            return x
        if is_integer and place.side == "out":
            made = self._add(Node("layer", self._open[-1][2][:1], place.layer))
        else:
            made = self._node_of(x, where)
        copy = copies[id(x)] = self._primitives.tracked(x)
        node = Node("boundary", [made], where, place=place._replace(slot=slot), value=x.detach())
        self._known[copy.grad_fn] = self._add(node)
        self._open[-1][2].append(node)
        return copy

    def _hook(self, name: str, side: str, _: Any, *given: Any) -> Any:
        where = self._open[-1][0] if self._open else ""
        if side == "in":
            self._open.append((name, self.turns[name], []))
            self.turns[name] += 1
        place = Place(name, self._open[-1][1], side, 0)
        result = edited(side, given, partial(self._cross, place, where, {}))
        if side == "out":
            self._open.pop()
        return result

    def run(self, layers: Mapping[str, Any], call: Callable[[], Any]) -> None:
        with self._primitives.exactly():
            expected = [to_array("an output", each) for each in tensors_in(call())]
        with ExitStack() as hooks:
            for name, layer in layers.items():
                for side in "in", "out":
                    hook = partial(self._hook, name, side)
                    hooks.callback(self._primitives.hook(layer, side, hook).remove)
            outputs = list(tensors_in(call()))
        for each in outputs:
            self._add(Node("output", [self._node_of(each, "")]))
        for plain, traced in zip(expected, outputs, strict=False):
            if not is_close(plain, to_array("an output", traced)):
                raise ValueError(
                    "its output is not the same when the tensors between its layers are copied. It "
                    "may be random in evaluation, or change a tensor in place and use the old name."
                )


def is_close(first: Any, second: Any) -> bool:
    """But for the order of sums."""
    if first.shape != second.shape or first.dtype.kind != "f":
        return bool(first.shape == second.shape)
    size = np.abs(first[np.isfinite(first)]).max(initial=0)
    return bool(np.allclose(first, second, 1e-3, 1e-3 * size, equal_nan=True))
