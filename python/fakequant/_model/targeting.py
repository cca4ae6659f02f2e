"""One call of `prepare` that has a target."""

from typing import Any

from .._graph.placement import Placement
from .._graph.plan import GraphPlan
from .._graph.primitives import Primitives
from .._graph.runtime import Graph, graphs_in, run_in_graph
from .._graph.targets import Target
from .._graph.tracing import Trace
from .._layers.prepared import LINEAR, Derived
from .._layers.ranges import naming
from .._layers.settings import Settings
from .._layers.site import Site
from .._tensors.arrays import check_readable, dtype_name
from .batches import evaluate
from .examples import arguments
from .framework import Framework
from .options import Options
from .patterns import Named
from .preparation import Preparation, prepared_already
from .rules import Coverage, Rules, own_class
from .sites import table


def obstacle(framework: Framework, target: Target, layer: Any, found: Coverage) -> str | None:
    """Why a layer that has a rule cannot run in integers."""
    stock, kind = framework.stock_class(layer), own_class(framework, layer)
    if not stock or (framework.geometry(layer).groups and not framework.geometry(layer).out_first):
        return f"the target runs no {kind.__name__} in integers"
    if kind.forward is not stock.forward or found.anchors != LINEAR or found.run:
        return f"{kind.__name__} has a forward or a rule of its own"
    primitives: Primitives = framework.graph_type._primitives
    return primitives.obstacle(layer, target.container)


class Targeting(Preparation):
    def __init__(
        self, framework: Framework, rules: Rules, named: Named, options: Options, target: Target
    ) -> None:
        super().__init__(framework, rules, named, options)
        self._target, self._options = target, dict[str, Options]()
        for name, layer in named:
            if isinstance(layer, Derived):
                raise prepared_already(name)
            if hasattr(layer, "get_base_layer"):
                raise ValueError(f"{name} is an adapter, which an engine needs merged first")
            found = self.found.get(id(layer))
            if not isinstance(found, Coverage) or found.run is run_in_graph:
                continue
            # Its input is the graph's to round.
            own = found._replace(sites=found.sites[1:], run=run_in_graph)
            self.found[id(layer)] = obstacle(framework, target, layer, found) or own

    def _cover_readers(self, left: set[int]) -> None:
        """A weight that is read without a call stays in float."""

    def _mark_late(self) -> None:
        """No older file has a target."""

    def _add_layer(self, name: str, layer: Any, options: Options) -> None:
        weight, gradient = self.coverage(layer).sites
        if (settings := options.settings(weight)) is None:
            return
        with naming("prepare", name):
            check_readable("its weight", layer.weight)
            if dtype_name(layer.weight) != "float32":
                raise ValueError(f"a target needs float32 weights, got {dtype_name(layer.weight)}")
            axis = self._builder.plan(weight, settings, type(layer).__name__).axis
            axis = axis if axis is None else axis % layer.weight.ndim
            settings = self._target.weights(settings, axis, weight.axes["out"])
            self._target.activations(options.settings(Site()))
        self._options[name] = options
        self.add_integer_layer(name, settings, options.settings(gradient))

    def add_integer_layer(self, name: str, *settings: Settings | None) -> None:
        """With those of its weight, and of its gradient."""
        layer = self._finder.layers[name]
        chosen = zip(self.coverage(layer).sites, settings, strict=True)
        own = {site.name: self._builder.build(name, site, each) for site, each in chosen if each}
        self.built[id(layer)] = name, layer, own

    def _plan(self, example: Any) -> GraphPlan:
        framework, model = self._framework, self._named[0][1]
        layers = {n: each for n, each in self._named if self._names[id(each)] == n}
        trace = Trace(framework.graph_type._primitives, self._options)
        called = {name: each for name, each in layers.items() if framework.is_callable(each)}

        def call() -> Any:
            args, kwargs = arguments(framework, model, example)
            return model(*args, **kwargs)

        def work() -> None:
            framework.set_grad_enabled(True)
            with naming("follow the graph of", "the model"):
                trace.run(called, call)

        evaluate(framework, model, work)
        return Placement(framework.graph_type._primitives, self._target, trace, layers).plan()

    def add_graph(self, example: Any) -> None:
        plan, layers = self._plan(example), self._finder.layers
        if not plan.calls:
            raise ValueError("nothing to quantize: the example reaches no layer that has a scheme")
        for name in self._options.keys() - {each.layer for each in plan.calls}:
            del self.built[id(layers[name])]
        for each in plan.calls:
            quantizer = self.built[id(layers[each.layer])][2]["weight"]
            if each.norm is not None and quantizer._plan.axis is None:
                raise ValueError(
                    f"cannot prepare {each.layer}: {each.norm} is folded into it, which gives each "
                    "output a scale of its own. Add axis=out to its weight scheme."
                )
        signed = {each.group for each in plan.points if not each.is_positive}
        # The points of a group have the options of its first.
        options = (self._options[plan.points[each.group].owner] for each in plan.points)
        settings = [
            self._target.activations(own.settings(Site()), point.group not in signed)
            for point, own in zip(plan.points, options, strict=True)
        ]
        self.set_graph(plan, settings)

    def set_graph(self, plan: GraphPlan, settings: list[Settings]) -> None:
        pairs = zip(plan.points, settings, strict=True)
        own = [self._builder.build(point.owner, Site(), each) for point, each in pairs]
        self.graph = self._target, plan, self._finder.layers, own


def sole_graph(named: Named) -> Graph | None:
    """That of a model which is to be exported, if it has a target."""
    graphs = graphs_in(named)
    for name, layer in named:
        if (hook := vars(layer).get("_in_graph")) and hook.graph is not graphs.get(""):
            raise ValueError(
                f"{name or 'the layer'} has a target: take just the model that prepare was given"
            )
    for row in table(named) if graphs else ():
        if row.name == row.path and row.quantizer.enabled:
            raise ValueError(f"{row.name} is a quantizer that the target did not place; remove it")
    return graphs.get("")
