"""Decides from a trace which tensors the engine keeps in integers, and where each is rounded."""

import math
from collections.abc import Iterator, Mapping
from itertools import count, takewhile
from typing import Any

import numpy as np

from .._tensors.arrays import to_array
from .plan import Call, GraphPlan, Point
from .primitives import Primitives
from .targets import Target
from .tracing import Node, Trace, is_close

# Rounding may come before these or after them.
_COMMUTING = ("boundary", "clamp", "move")
_PASSING = (*_COMMUTING, "concat", "add", "mean")
_NO_BOUNDARY = (
    "its result is read before it is any layer's input or output, where it could be rounded"
)


def _chain(node: Node, kinds: tuple[str, ...]) -> list[Node]:
    """The nodes of these kinds through which all of its value goes."""
    found: list[Node] = []
    while len(node.users) == 1 and node.users[0].kind in kinds:
        found.append(node := node.users[0])
    return found


def _boundaries_before(node: Node) -> Iterator[Node]:
    for each in node.inputs:
        if each.kind == "boundary":
            yield each
        elif each.kind in (*_COMMUTING, "concat"):
            yield from _boundaries_before(each)


def _boundary_after(node: Node) -> Node | None:
    users = [node, *_chain(node, ("clamp", "move"))][-1].users
    return next((each for each in users if each.kind == "boundary"), None)


def _pool_kind(node: Node) -> str:
    after, before = _boundary_after(node), list(_boundaries_before(node))
    if after is None or not before:
        return "other"
    given = np.concatenate([[0], *(to_array("it", each.value).ravel() for each in before)])
    values = to_array("it", after.value)
    # Any pool leaves a constant as it is.
    return "move" if np.isin(values, given).all() and np.ptp(given[1:]) else "mean"


def _is_pooled(node: Node) -> bool:
    while node.kind in _COMMUTING:
        node = node.inputs[0]
    return node.kind == "mean" or "pool" in node.name


def _follows(node: Node, boundary: Node, order: Mapping[Node, int]) -> bool:
    """Whether it is known to run later."""
    seen, waiting = set(), [node]
    while waiting:
        if order[each := waiting.pop()] >= order[boundary] and each not in seen:
            if each.kind == "boundary":
                return True
            seen.add(each)
            waiting += each.inputs
    return False


class Placement:
    def __init__(
        self, primitives: Primitives, target: Target, trace: Trace, layers: Mapping[str, Any]
    ) -> None:
        self._target = target
        self._primitives, self._trace, self._layers = primitives, trace, layers
        self._order = {node: index for index, node in enumerate(trace.nodes)}
        self._plan = GraphPlan([], [], [], [], {}, {})
        # For a node whose values are rounded, a point that has their range.
        self._rounded: dict[Node, int] = {}
        # The same for a float tensor, which only its integer readers round.
        self._read: dict[Node, int] = {}
        # From each point to another of its group, or to itself.
        self._links: list[int] = []
        self._fused: set[Node] = set()
        self._names: set[str] = set()
        # Whether some of a node's value reaches an integer layer, and whether all of it does.
        self._some: dict[Node, bool] = {}
        self._all: dict[Node, bool] = {}
        for node in reversed(trace.nodes):
            node.kind = _pool_kind(node) if node.kind == "pool" else node.kind
            for reaches, quantifier in (self._some, any), (self._all, all):
                ends = (
                    e.kind == "layer" or (e.kind in _PASSING and reaches[e]) for e in node.users
                )
                reaches[node] = bool(node.users) and quantifier(ends)

    def _group(self, point: int) -> int:
        while self._links[point] != point:
            point = self._links[point]
        return point

    def _share(self, points: list[int]) -> None:
        groups = {self._group(each) for each in points}
        for each in groups:
            self._links[each] = min(groups)

    def _name(self, where: str, what: str) -> str:
        stem = f"{where}.{what}".lstrip(".")
        names = (stem if n == 1 else f"{stem}_{n}" for n in count(1))
        self._names.add(name := next(each for each in names if each not in self._names))
        return name

    def _add_point(self, boundary: Node, name: str, maker: str, owner: str, **more: Any) -> int:
        self._links.append(index := len(self._links))
        self._plan.points.append(Point(name, boundary.place, maker, index, owner, **more))
        self._rounded[boundary] = index
        return index

    def _add_result(self, node: Node, last: Node, boundaries: list[Node], owner: str) -> int:
        """Rounds the result of `node`, which is whole from `last` on, at each boundary."""
        clamps = [each for each in _chain(last, _COMMUTING) if each.kind == "clamp"]
        self._fused.update(clamps)
        limit = min((each.limit for each in clamps if each.limit is not None), default=None)
        given = [self._plan.points[self._rounded[each]] for each in node.inputs]
        stays_positive = node.kind != "layer" and all(each.is_positive for each in given)
        points = [
            self._add_point(
                boundary,
                self._name(node.where, "output" if node.kind == "layer" else node.kind),
                node.kind,
                owner,
                is_positive=bool(clamps) or stays_positive,
                limit=limit,
                clamps=any(self._order[each] > self._order[boundary] for each in clamps),
            )
            for boundary in boundaries
        ]
        self._share(points)
        return points[0]

    def _first_boundary(self, chain: list[Node]) -> list[Node]:
        """One that is called once needs no count of its calls, which recomputing would upset."""
        found = [each for each in chain if each.kind == "boundary"]
        return sorted(found, key=lambda each: self._trace.turns[each.place.layer] > 1)[:1]

    def _folded_norm(self, node: Node) -> Node | None:
        before = _chain(node, ("boundary",))
        norm, *others = before[-1].users or [node]
        if others or norm.kind != "norm" or before[-1].place.side != "in":
            return None
        found = self._primitives.norm(self._layers[before[-1].place.layer])
        after = _chain(norm, ("boundary", "clamp"))
        clamps = list(takewhile(lambda each: each.kind == "clamp", after))
        if found is None or len(clamps) == len(after):
            return None
        geometry = self._primitives.geometry(self._layers[node.where])
        axis = geometry.channel_axis
        x, y = (
            np.moveaxis(to_array("it", e.value), axis, -1) for e in (before[0], after[len(clamps)])
        )
        factor, offset = found.affine()
        if len(factor) != x.shape[-1] or (geometry.groups is None and x.ndim != 2):
            return None
        x = x * factor + offset
        for each in clamps:
            x = x.clip(0, each.limit)
        return norm if is_close(x, y) else None

    def _add_layer(self, node: Node) -> None:
        entry, name = node.inputs[0], node.where
        if entry not in self._rounded:
            origin = entry
            while origin.kind == "boundary":
                origin = origin.inputs[0]
            maker = "float mean" if _is_pooled(origin) else "float"
            label, is_positive = self._name(name, "input"), origin.kind == "clamp"
            own = self._add_point(entry, label, maker, name, is_positive=is_positive)
            self._share([own, self._read.setdefault(origin, own)])
        is_convolution = self._primitives.geometry(self._layers[name]).groups is not None
        norm, point = self._folded_norm(node), None
        # Only a linear layer has a kernel that gives floats.
        if is_convolution or self._all[norm or node]:
            boundary = self._first_boundary(_chain(norm or node, ("boundary", "clamp")))
            point = self._add_result(node, norm or node, boundary, name)
        folded = None
        if norm and point is not None:
            self._fused.add(norm)
            folded = norm.inputs[0].place.layer
        call = Call(name, entry.place.turn, self._rounded[entry], point, folded, entry.value.ndim)
        self._plan.calls.append(call)

    def _add_arithmetic(self, node: Node) -> str | None:
        """An add or a mean. The result is why it stays in float."""
        operands = [self._rounded[each] for each in node.inputs]
        chain = _chain(node, _COMMUTING)
        fork, found = [node, *chain][-1], self._first_boundary(chain)
        in_place = not found and any(each.kind != "boundary" for each in fork.users)
        found = found or [each for each in fork.users if each.kind == "boundary"]
        if in_place:
            is_first = found and all(_follows(each, found[0], self._order) for each in fork.users)
            found = found[:1] if is_first and fork.kind != "move" else []
        if not found:
            return _NO_BOUNDARY
        point = self._add_result(node, node, found, self._plan.points[operands[0]].owner)
        if in_place:
            self._plan.points[point] = self._plan.points[point]._replace(in_place=True)
            self._rounded[fork] = point
        if node.kind == "add":
            self._plan.adds.append((operands[0], operands[1], point))
        elif self._target.shares_means:
            self._share([operands[0], point])
        else:
            size = sum(math.prod(each.value.shape) for each in _boundaries_before(node))
            values = round(size / max(math.prod(found[0].value.shape), 1))
            self._plan.means.append((operands[0], point, max(values, 1)))
        return None

    def _visit(self, node: Node) -> str | None:
        """The result is why it runs in float."""
        points = [self._rounded[each] for each in node.inputs if each in self._rounded]
        is_rounded = bool(points) and len(points) == len(node.inputs)
        if node.kind == "layer":
            self._add_layer(node)
        elif node.kind == "other":
            return "the engine has no integer kernel for it that evaluation can match"
        elif node.kind == "norm":
            return None if node in self._fused else "no integer layer's whole output goes to it"
        elif node.kind in _COMMUTING and (node.limit is None or node in self._fused):
            self._rounded |= {node: points[0]} if points and node not in self._rounded else {}
        elif node.kind == "clamp":
            return "it is not the only reader of an integer layer or an add"
        elif node.kind in _PASSING and not is_rounded:
            return "an input of it is in float"
        elif node.kind in _PASSING and not self._some[node]:
            return "no integer layer reads its result"
        elif node.kind == "concat":
            self._share(points)
            # Its values are positive if this point's are.
            self._rounded[node] = min(points, key=lambda each: self._plan.points[each].is_positive)
        elif node.kind in _PASSING:
            return self._add_arithmetic(node)
        return None

    def plan(self) -> GraphPlan:
        plan, group = self._plan, self._group
        for node in self._trace.nodes:
            if reason := self._visit(node):
                plan.islands[self._name(node.where, node.name)] = reason
        used = {each.place.layer for each in plan.points} | {each.layer for each in plan.calls}
        return plan._replace(
            points=[each._replace(group=group(each.group)) for each in plan.points],
            calls=[each._replace(group=group(each.group)) for each in plan.calls],
            adds=[(group(a), group(b), group(total)) for a, b, total in plan.adds],
            means=[(group(x), group(mean), values) for x, mean, values in plan.means],
            turns={name: n for name, n in self._trace.turns.items() if name in used},
        )
