"""The sublayer that holds a graph's quantizers, and the hooks by which it takes part in a call."""

import threading
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from .._layers.codes import has_seen_data
from .._layers.prepared import GRAPH_SLOT
from .._layers.quantizer import Quantizer
from .._layers.sharing import Peer
from .._tensors.adapters import Tensor
from .._tensors.arrays import dtype_name
from .deployed import DeployedGraph
from .evaluation import Evaluation, with_tensors
from .plan import GraphPlan
from .primitives import Primitives
from .targets import Target
from .tracing import edited

_ANOTHER_PATH = "takes another path through its layers than for the example that prepare was given"


class _Run(threading.local):
    """One thread's call of the model."""

    def __init__(self) -> None:
        self.is_open = False
        # An Evaluation or a writer, or None to round as training does.
        self.engine: Any = None
        self.turns: dict[tuple[str, str], int] = {}
        # By point, an integer layer's result that has not got there yet.
        self.results: dict[int, Tensor] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return _Run, ()


class Hook:
    def __init__(self, graph: "Graph", method: str, *arguments: str) -> None:
        self.graph, self._method, self._arguments = graph, method, arguments

    def __call__(self, layer: Any, *given: Any) -> Any:
        graph, arguments = self.graph, (*self._arguments, layer, given)
        if graph.training or graph._writer:
            return getattr(graph, self._method)(*arguments)
        return graph._primitives.uncompiled(getattr(graph, self._method), *arguments)


def run_in_graph(layer: Any, *args: Any, **kwargs: Any) -> Tensor:
    """The `run` of an integer layer."""
    return layer._in_graph(layer, *args, *kwargs.values())


class _Links(NamedTuple):
    # Those of the model that the plan names.
    layers: dict[str, Any]
    hooks: list[tuple[Any, Hook]]
    # By place, and by layer and turn.
    points: dict[tuple[Any, ...], int]
    calls: dict[tuple[str, int], int]
    # Where each call's part of `bias_shifts` starts.
    starts: list[int]


class Graph:
    """Calling it changes nothing, since a parent may call every sublayer."""

    _primitives: Primitives
    _target: Target
    _plan: GraphPlan
    _links: _Links
    _run: _Run
    training: bool
    # What `calibrate` adds to each bias, to cancel the mean error of the rounded weight.
    bias_shifts: Any
    # The shapes and dtypes of the example that `prepare` was given.
    _example: Any = None
    # Stands in for evaluation while the model is traced for a file.
    _writer: Any = None
    # While `calibrate` runs, this gets each call's index and input.
    _listener: Any = None

    def _attach(
        self: Any, target: Target, plan: GraphPlan, layers: Mapping[str, Any], own: Sequence[Any]
    ) -> None:
        """`own` has the quantizer of each point."""
        primitives, calls = self._primitives, plan.calls
        names = ["", *plan.turns, *(each.norm for each in calls if each.norm)]
        widths = (primitives.geometry(layers[each.layer]).out_channels for each in calls)
        links = _Links(
            {name: layers[name] for name in names},
            [],
            {tuple(each.place): index for index, each in enumerate(plan.points)},
            {each[:2]: index for index, each in enumerate(calls)},
            np.cumsum([0, *widths]).tolist(),
        )
        vars(self).update(_target=target, _plan=plan, _links=links, _run=_Run())
        vars(self)["training"] = layers[""].training
        zeros = np.zeros(links.starts[-1], np.float32)
        self.register_buffer("bias_shifts", primitives.tensor(zeros, layers[calls[0].layer].weight))
        groups: dict[int, list[Peer]] = {}
        for point, quantizer in zip(plan.points, own, strict=True):
            setattr(self, point.name.replace(".", "/"), quantizer)
            groups.setdefault(point.group, []).append(Peer(quantizer, None, "input"))
        for peers in groups.values():
            for peer in peers if len(peers) > 1 else ():
                peer.quantizer._peers = tuple(peers)

        def hook(name: str, side: str, *what: str, always: bool = False) -> None:
            links.hooks.append((layers[name], Hook(self, *what)))
            primitives.hook(layers[name], side, links.hooks[-1][1], always)

        hook("", "in", "_begin")
        for name, side in dict.fromkeys((e.place.layer, e.place.side) for e in plan.points):
            hook(name, side, "_cross", name, side)
        hook("", "out", "_end", always=True)
        for call in calls:
            vars(layers[call.layer])["_in_graph"] = Hook(self, "_call", call.layer)
        setattr(layers[""], GRAPH_SLOT, self)

    def _detach(self) -> None:
        for layer, hook in self._links.hooks:
            self._primitives.unhook(layer, [hook])
        for call in self._plan.calls:
            vars(self._layer(call.layer)).pop("_in_graph", None)
        delattr(self._layer(""), GRAPH_SLOT)

    def forward(self, x: Tensor) -> Tensor:
        return x

    def _layer(self, name: str) -> Any:
        return self._links.layers[name]

    def _quantizer(self, point: int) -> Any:
        return getattr(self, self._plan.points[point].name.replace(".", "/"))

    def _quantizers(self) -> list[Quantizer]:
        return [self._quantizer(index) for index in range(len(self._plan.points))]

    def _shift(self, call: int) -> Tensor:
        return self.bias_shifts[self._links.starts[call] : self._links.starts[call + 1]]

    def _obstacle(self) -> str | None:
        """Why the engine's numbers cannot be given, if they cannot."""
        layers = {each.layer: self._layer(each.layer) for each in self._plan.calls}
        points = {e.name: q for e, q in zip(self._plan.points, self._quantizers(), strict=True)}
        weights = {f"{name}.weight": each.weight_quantizer for name, each in layers.items()}
        for name, quantizer in (points | weights).items():
            if not quantizer.enabled or quantizer._listener is not None:
                return f"{name.lstrip('.')} is turned off"
            if name in points and not has_seen_data(quantizer):
                return f"{name} has seen no data: train or calibrate the model first"
        wrong = (name for name, each in layers.items() if dtype_name(each.weight) != "float32")
        return next((f"{name or 'its weight'} is not in float32" for name in wrong), None)

    def _deployed(self) -> DeployedGraph:
        if reason := self._obstacle():
            raise ValueError(f"cannot export the model for {self._target.name}: {reason}")
        return DeployedGraph(self)

    def _evaluation(self) -> Evaluation | None:
        if any(each.training for each in self._links.layers.values()) or self._obstacle():
            return None
        return Evaluation(self._primitives, DeployedGraph(self))

    def _engine(self) -> Any:
        if self.training or self._writer:
            return self._writer
        # A part of the model may be called by itself.
        return self._run.engine if self._run.is_open else self._evaluation()

    def _begin(self, *_: Any) -> None:
        run = self._run
        run.is_open, run.turns, run.results = False, {}, {}
        run.engine = self._engine()
        run.is_open = True

    def _end(self, _: Any, given: tuple[Any, ...]) -> None:
        run = self._run
        was_exact, run.is_open, run.engine = run.engine is not None, False, None
        # After an error there is no output.
        if was_exact and given[1] is not None:
            turns = self._plan.turns
            if run.results or any(n != turns[name] for (name, _), n in run.turns.items()):
                raise RuntimeError(f"the model {_ANOTHER_PATH}")

    def _turn(self, name: str, side: str) -> int:
        turns, usual = self._run.turns, self._plan.turns[name]
        if usual == 1 and self.training:
            return 0
        turns[name, side] = turns.get((name, side), 0) + 1
        return (turns[name, side] - 1) % usual

    def _cross(self, name: str, side: str, _: Any, given: tuple[Any, ...]) -> Any:
        return edited(side, given, partial(self._at, name, self._turn(name, side), side))

    def _at(self, name: str, turn: int, side: str, slot: int | str, x: Any) -> Any:
        points, place = self._links.points, (name, turn, side, slot)
        if place not in points:
            return x
        point, engine = self._plan.points[points[place]], self._engine()
        if engine is not None:
            y = self._exact_point(engine, points[place], x)
        else:
            y = self._quantizer(points[place])(x.clip(0, point.limit) if point.clamps else x)
        if point.in_place and not self._writer:
            self._primitives.overwrite(x, y)
        return y

    def _exact_point(self, engine: Any, index: int, x: Tensor) -> Tensor:
        if not self._writer:
            self._quantizer(index)._note_call()
        if self._plan.points[index].maker != "layer":
            return engine.point(index, x)
        if index not in self._run.results:
            raise RuntimeError(f"at {self._plan.points[index].name}, the model {_ANOTHER_PATH}")
        y = self._run.results.pop(index)
        return self._tied(y, engine.point(index, x)) if self._has_gradient(x) else y

    def _has_gradient(self, *tensors: Tensor) -> bool:
        primitives = self._primitives
        is_wanted = not self._writer and primitives.is_grad_enabled()
        return is_wanted and any(primitives.has_gradient(e) for e in tensors if e is not None)

    def _tied(self, exact: Tensor, near: Tensor) -> Tensor:
        """The values of the first, with the gradient of the second."""
        return exact + (near - near.detach())

    def _call(self, name: str, rounded: Any, given: tuple[Any, ...]) -> Tensor:
        """`rounded` is the layer with its rounded weight."""
        x, engine = given[0], self._engine()
        index = self._links.calls[name, self._turn(name, "call")]
        if engine is not None:
            return self._exact_call(engine, index, rounded, x)
        if self._listener is not None:
            self._listener(index, x)
        return self._float_call(index, rounded, x)

    def _float_call(self, index: int, rounded: Any, x: Tensor) -> Tensor:
        layer, bias = rounded._original, rounded.bias
        if layer.weight_quantizer.enabled and layer.weight_quantizer._listener is None:
            bias = self._shift(index) if bias is None else bias + self._shift(index)
        return with_tensors(layer, rounded.weight, bias, x)

    def _exact_call(self, engine: Any, index: int, rounded: Any, x: Tensor) -> Tensor:
        y, point = engine.layer(index, rounded._original, x), self._plan.calls[index].point
        if point is not None:
            # Whatever is folded into it still runs, and at the point this replaces its result.
            self._run.results[point] = y
        if not self._has_gradient(x, rounded.weight, rounded.bias):
            return y
        near = self._float_call(index, rounded, x)
        return self._tied(y, near) if point is None else near


def graphs_in(named: Sequence[tuple[str, Any]]) -> dict[str, Graph]:
    """By the name of each model or part that has a target."""
    first = {id(each): (name, each) for name, each in reversed(named) if isinstance(each, Graph)}
    return {name.rpartition(".")[0]: each for name, each in first.values()}
