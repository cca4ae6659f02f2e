"""The public functions that change a model, and change it back."""

import gc
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

from .. import _checks
from .._graph.runtime import graphs_in
from .._graph.targets import target_named
from .._layers.prepared import GRAPH_SLOT, Derived, Prepared, prepared_class
from .._layers.site import Site
from .._layers.watch import alive
from .._scheme import SchemeLike
from .examples import without_data
from .framework import Framework
from .options import Options, included
from .patterns import Named
from .preparation import Preparation, output_owners, prepared_already
from .rules import Rules, checked
from .servers import SERVERS
from .serving import EXAMPLE, SERVED, Serving, server_for
from .sites import distinct, table
from .summary import Summary, summarize
from .targeting import Targeting

_Model = TypeVar("_Model")
_Layer = TypeVar("_Layer")


def _may_go_around(kind: type) -> bool:
    """Whether we do not know a layer of this class to call its sublayers."""
    owner = next(each for each in kind.__mro__ if "forward" in vars(each))
    is_ours = owner.__module__.partition(".")[0] in ("torch", "paddle", "fakequant")
    return not is_ours


@contextmanager
def _without_collection() -> Iterator[None]:
    """Python would look for garbage among the new layers again and again, for half of the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _set_switch(named: Named, switch: str, value: bool) -> None:
    quantizers = distinct(named).values()
    # First, since it may refuse.
    for quantizer in quantizers:
        if getattr(quantizer, switch) != _checks.flag(switch, value):
            quantizer._outdate()
    for quantizer in quantizers:
        setattr(quantizer, switch, value)


class Models(Generic[_Layer]):
    """The public functions on models, for one framework."""

    def __init__(self, framework: Framework, layer_type: type[_Layer]) -> None:
        self.framework, self._layer_type = framework, layer_type
        self.rules = Rules()
        # For other libraries: what may refuse the layers that `prepare` is to change, given their
        # ids, and what follows once `prepare` or `unprepare` is done.
        self.checks: list[Callable[[Named, set[int]], None]] = []
        self.followers: list[Callable[[Named], None]] = []
        # By a target's container: what refuses a model and its example if no file can hold them.
        self.rehearsals: dict[str, Callable[[Any, Any], None]] = {}

    def named_layers(self, model: object) -> Named:
        if not isinstance(model, self._layer_type):
            raise _checks.wrong_type("model", f"a {self._layer_type.__name__}", model)
        return self.framework.named_layers(model)

    def stored_layers(self, model: object) -> Named:
        """Under the names that files use, which do not depend on a wrapper."""
        named = self.named_layers(self.framework.unwrapped(model))
        self.framework.onload(named)
        return named

    def has_replicas(self, named: Named) -> bool:
        """Whether a data-parallel wrapper holds any of the layers, though we are not shown it."""

        def is_wrapped() -> bool:
            wrappers = filter(self.framework.has_replicas, alive(self._layer_type))
            wrapped = {id(layer) for each in wrappers for _, layer in self.named_layers(each)}
            return any(id(layer) in wrapped for _, layer in named)

        if not is_wrapped():
            return False
        gc.collect()  # The user may have let go of the wrapper.
        return is_wrapped()

    def register_rule(self, kind: type, rule: Callable[[Any], Sequence[Site]]) -> None:
        """Has `prepare` cover layers of this class and its subclasses, in place of any other rule.

        `rule(layer)` lists the layer's sites. During a call, its `forward` and other methods
        find the rounded weights under their usual names.

        Example:
            register_rule(Gate, lambda _: [Site.input(), Site.weight("kernel", ("in", "out"))])
        """
        if not (isinstance(kind, type) and issubclass(kind, self._layer_type)):
            raise _checks.wrong_type("kind", f"a subclass of {self._layer_type.__name__}", kind)
        if not callable(rule):
            raise _checks.wrong_type("rule", "a function from a layer to its sites", rule)
        self.rules.add(checked(rule), kind, any_forward=True)

    def prepare(
        self,
        model: _Model,
        weight: SchemeLike | None = None,
        activation: SchemeLike | None = None,
        *,
        gradient: SchemeLike | None = None,
        observer: str | None = None,
        weight_observer: str | None = None,
        moving_rate: float = 0.9,
        window_size: int = 10000,
        estimator: str | None = None,
        overrides: Mapping[str, Mapping[str, Any]] | None = None,
        exclude: str | Iterable[str] = (),
        outputs: str | Iterable[str] | Mapping[str, SchemeLike] = (),
        include: str | Iterable[str] | Mapping[str, SchemeLike] = (),
        share: Iterable[Iterable[str]] = (),
        target: str | None = None,
        example: Any = None,
    ) -> _Model:
        """Quantizes each weight that multiplies activations, in place, and returns the model.

        `weight`, `activation` and `gradient` are the schemes of each layer's weights, its input and
        the gradient of its output; None leaves one as it is. `observer` is the activations'.

        Patterns are shell-style, on the names of layers. `exclude` and `overrides` also cover the
        layers inside a match. An override is a dict of the arguments before `overrides`, and later
        ones win. `outputs` names layers of any kind whose output is quantized too: by `activation`,
        or by the scheme that a dict gives.

        `include` adds "embedding", "attention", "kv_cache" or "all", by the scheme of weights or
        activations, or by the one that a dict gives. Each group of patterns in `share`, such as
        ("*.q_proj", "*.k_proj", "*.v_proj"), has one range for its matches under each parent.

        With a `target`, "onnxruntime", "onnxruntime-vnni" or "paddle", it rounds the tensors that
        this engine keeps in integers, by default in its usual schemes. It finds them by running
        `example`: an input, a tuple of the model's arguments, or a dict of its keywords.

        In PyTorch, "compressed-tensors", "gguf", "bitsandbytes", and "onnxruntime" with weights in
        blocks round what those engines load as codes, and need no example.

        Without one, the same call again prepares the layers that are new. After an error the model
        is unchanged.

        A pattern that matches nothing is an error, as is an `include` that no layer has, unless it
        is "all". A gradient's scales are always computed. `outputs` takes the first item of a
        tuple. An override may also have the keys of `include`. Quantizers are sublayers such as
        `input_quantizer`, `weight_hh_l0_quantizer` and `quantized_output.quantizer`. A `Sequential`
        does not count the last among its items, and its slices do not round its output.

        Layers that `share` need the same schemes and observers. They share what would span the
        fused layer: one range for a tensor or for each "in" channel, or a tensor scale, but no
        dynamic scale of inputs. Learned ranges all get the group's gradient. If their inputs
        differ, `calibrate` pools them; in training each follows its own, and evaluation takes the
        largest.
        """
        named = self.named_layers(model)
        extras, asked = included(include)
        options = {
            "weight": weight,
            "activation": activation,
            "gradient": gradient,
            "observer": observer,
            "weight_observer": weight_observer,
            "moving_rate": moving_rate,
            "window_size": window_size,
            "estimator": estimator,
        }
        for name in graphs_in(named):
            raise prepared_already(name)
        overrides = {} if overrides is None else overrides
        if server := server_for(self.framework, target, weight):
            if outputs or share:
                raise ValueError("a target decides what is rounded: drop outputs and share")
            model_itself = self.framework.unwrapped(model)
            named = self.named_layers(model_itself)
            serving = Serving(self.framework, self.rules, named, options | extras, server)
            serving.add_layers(overrides, exclude)
            serving.check(sorted(asked))
            self._attach(model_itself, named, serving)
            vars(model_itself)[SERVED] = {"target": server.name, "left": serving.left}
            if example is not None:
                vars(model_itself)[EXAMPLE] = without_data(example)
            return model
        if target is not None:
            if outputs or include or share:
                raise ValueError(
                    "a target decides what is rounded: drop outputs, include and share"
                )
            self._prepare_for(target, example, model, options | extras, overrides, exclude)
            return model
        if example is not None:
            raise ValueError("example is for finding a target's graph, so it needs target=")
        with _without_collection():
            preparation = Preparation(self.framework, self.rules, named, Options(options | extras))
            preparation.add_layers(overrides, exclude)
            preparation.add_outputs(outputs)
            preparation.check(sorted(asked))
            preparation.add_groups(share)
            self._attach(model, named, preparation)
        return model

    def _prepare_for(
        self, name: str, example: Any, model: Any, values: dict[str, Any], *patterns: Any
    ) -> None:
        framework, model = self.framework, self.framework.unwrapped(model)
        others = () if framework.quantizer_type._for_paddle else tuple(SERVERS)
        target = target_named(name, framework.graph_type._primitives.containers, others)
        if example is None:
            raise ValueError("a target needs example=, a batch by which to find the model's graph")
        named = self.named_layers(model)
        values |= {k: getattr(target, k) for k in ("weight", "activation") if values[k] is None}
        preparation = Targeting(framework, self.rules, named, Options(values), target)
        preparation.add_layers(*patterns)
        preparation.check(())
        preparation.add_graph(example)
        if rehearse := self.rehearsals.get(target.container):
            rehearse(model, example)
        self._attach(model, named, preparation)
        vars(getattr(model, GRAPH_SLOT))["_example"] = without_data(example)

    def _attach(self, model: Any, named: Named, preparation: Preparation) -> None:
        """Whatever may fail comes before the first change."""
        framework = self.framework
        outputs = {id(layer): layer for layer, _ in preparation.outputs}
        # A Sequential must not take the graph for an item.
        if preparation.graph and framework.output_mixins(model) != (Derived,):
            outputs[id(model)] = model
        classes = []
        for key, layer in (outputs | {k: each[1] for k, each in preparation.built.items()}).items():
            kind = framework.own_class(layer)
            plain, mixins, *rest = vars(kind).get("_recipe", (kind, ()))
            if key in outputs:
                mixins = (*mixins, *framework.output_mixins(layer))
            if key in preparation.built:
                coverage = preparation.coverage(layer)
                mixins, rest = (Prepared, *mixins), [coverage.anchors, coverage.run]
                mixins += coverage.mixins
            if mixins:
                classes.append((layer, prepared_class(plain, mixins, *rest)))
        new = preparation.quantizers()
        is_shared = any(each._observer == "learned" and each._ranks() > 1 for each in new)
        if is_shared and self.has_replicas(named):
            raise ValueError(
                "DataParallel and DistributedDataParallel would not average the gradients of "
                "learned ranges that are added now; call prepare before them"
            )
        for check in self.checks:
            check(named, {*outputs, *preparation.built})
        framework.before_change(named, new)

        for group in preparation.groups:
            for peer in group:
                peer.quantizer._peers = tuple(group)
        for layer, quantizer in preparation.outputs:
            framework.attach_output(layer, quantizer)
        if preparation.graph:
            framework.graph_type()._attach(*preparation.graph)
        for _, layer, own in preparation.built.values():
            for anchor in preparation.coverage(layer).anchors:
                if anchor.name in own:
                    framework.add(layer, anchor.slot, own[anchor.name])
                else:
                    vars(layer)[anchor.slot] = None
        may_go_around = any(map(_may_go_around, {type(layer) for _, layer in named}))
        for layer, derived in classes:
            framework.set_class(layer, derived)
        framework.open_shortcuts(named)
        framework.close_shortcuts(named)
        for follow in self.followers:
            follow(named)
        framework.watch_ranks(framework.unwrapped(model))
        if may_go_around:
            framework.watch_first_run(framework.unwrapped(model))

    def unprepare(self, model: _Model) -> _Model:
        """Undoes `prepare` in place, and returns the model. Its weights stay as they are now."""
        framework, named = self.framework, self.named_layers(model)
        derived = {id(layer): (name, layer) for name, layer in named if isinstance(layer, Derived)}
        for name, layer in derived.values():
            if "_plain" not in vars(framework.own_class(layer)):
                raise ValueError(
                    f"{name or 'the model'} became a {type(layer).__name__} after prepare; "
                    "undo that first"
                )
        rows = table(named)
        leaving = {id(row.quantizer) for row in rows}
        for row in rows:
            if any(id(peer.quantizer) not in leaving for peer in row.quantizer._peers):
                raise ValueError(f"{row.name} shares its range; unprepare the layers together")
        graphs = graphs_in(named).values()
        for name, layer in named:
            if (hook := vars(layer).get("_in_graph")) and hook.graph not in graphs:
                raise ValueError(
                    f"{name or 'it'} is part of a model that has a target; unprepare that"
                )
        framework.before_change(named, [])
        for graph in graphs:
            graph._detach()
        for layer in {id(layer): layer for _, layer in output_owners(named)}.values():
            framework.detach_output(layer)
        for _, layer in derived.values():
            for anchor in layer._anchors if isinstance(layer, Prepared) else ():
                delattr(layer, anchor.slot)
            framework.set_class(layer, layer._plain)
        framework.open_shortcuts(named)
        for follow in self.followers:
            follow(named)
        for key in SERVED, EXAMPLE:
            vars(framework.unwrapped(model)).pop(key, None)
        for hook in {hook for row in rows for hook in row.quantizer._step_hooks}:
            hook._remove_if_idle()
        return model

    def summary(self, model: _Layer) -> Summary:
        """What `prepare` quantized, and every weight that is left in float, with the reason.

        Only a run shows that a layer reads a sublayer's weight without calling it, so run the model
        once, outside `torch.compile`. It also lists your own `FakeQuantize` layers and Paddle's
        quanters.
        """
        return summarize(self.framework, self.rules, self.named_layers(model))

    def freeze_observers(self, model: _Layer, frozen: bool = True) -> None:
        """Stops, or restarts, every range in a model or one layer from moving.

        False also frees the ranges that `calibrate` holds. A checkpoint keeps this switch.
        """
        _set_switch(self.named_layers(model), "frozen", frozen)

    def enable_quantization(self, model: _Layer, enabled: bool = True) -> None:
        """Turns rounding on or off in a model or one layer. Observers see the data either way."""
        _set_switch(self.named_layers(model), "enabled", enabled)
