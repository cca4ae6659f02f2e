"""Chooses the layers of a model to quantize, changes them, and changes them back."""

import difflib
import gc
import math
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any, Generic, TypeVar

from .. import _checks
from .._layers.prepared import OUTPUT_SLOT, SLOTS, Derived, Prepared, prepared_class
from .._layers.quantizer import Quantizer, set_switch
from .._layers.settings import Settings, Site
from .._layers.watch import alive
from .._scheme import SchemeLike, as_scheme
from .framework import Framework, Named, inside
from .summary import Summary, obstacles, summarize

_Model = TypeVar("_Model")
_Layer = TypeVar("_Layer")


def _patterns(argument: str, value: object) -> list[str]:
    if isinstance(value, str):
        return [value]
    if not isinstance(value, Iterable):
        raise _checks.wrong_type(argument, "a name pattern, or several", value)
    return [_checks.text(f"each pattern of {argument}", each) for each in value]


def _matches(argument: str, pattern: str, named: Named, *, below: bool) -> Named:
    """The layers that a pattern names and, if `below`, all those inside them."""
    hits = [name for name, _ in named if fnmatchcase(name, pattern.strip())]
    if not hits:
        near = difflib.get_close_matches(pattern, [name for name, _ in named])
        advice = f"; did you mean {' or '.join(map(repr, near))}?" if near else ""
        raise ValueError(f"{argument} pattern {pattern!r} matches no layer's name{advice}")
    return inside(named, hits) if below else [each for each in named if each[0] in hits]


def _ancestors(name: str, layers: Mapping[str, Any]) -> list[Any]:
    """The nearest first."""
    parts = name.split(".") if name else []
    paths = (".".join(parts[:length]) for length in reversed(range(len(parts))))
    return [layers[path] for path in paths if path in layers]


def _output_owners(named: Named) -> Named:
    # By name, since a compiler's wrapper shows the attributes of the layer inside it.
    layers, paths = dict(named), (name.rpartition(".") for name, _ in named)
    return [(parent, layers[parent]) for parent, _, last in paths if last == OUTPUT_SLOT]


def _settings(options: Mapping[str, Any]) -> dict[str, Settings]:
    """For each role that has a scheme."""
    chosen = {
        "input": (options["activation"], options["observer"]),
        "weight": (options["weight"], options["weight_observer"]),
        "gradient": (options["gradient"], None),
    }
    return {
        role: Settings.checked(scheme, observer, options["window_size"], options["estimator"])
        for role, (scheme, observer) in chosen.items()
        if scheme is not None
    }


def _overridden(
    defaults: dict[str, Any], overrides: object, named: Named, layers: dict[int, Any]
) -> dict[int, dict[str, Any]]:
    """The options of each of `layers`, by its id."""
    if not isinstance(overrides, Mapping):
        raise _checks.wrong_type("overrides", "a dict from name patterns to dicts", overrides)
    options = dict.fromkeys(layers, defaults)
    for pattern in _patterns("overrides", overrides):
        changes = overrides[pattern]
        if not isinstance(changes, Mapping):
            example = "a dict, such as {'weight': 'int8'}"
            raise _checks.wrong_type(f"overrides[{pattern!r}]", example, changes)
        for key in changes.keys() - defaults.keys():
            raise ValueError(f"overrides[{pattern!r}] takes {', '.join(defaults)}, got {key!r}")
        found = {id(layer) for _, layer in _matches("overrides", pattern, named, below=True)}
        if found.isdisjoint(layers):
            raise ValueError(f"overrides pattern {pattern!r} matches no layer that is quantized")
        options.update({key: {**options[key], **changes} for key in found & layers.keys()})
    return options


def _may_go_around(layer: Any) -> bool:
    """Whether the layer is of a kind that we do not know to call its sublayers."""
    owner = next(each for each in type(layer).__mro__ if "forward" in vars(each))
    return owner.__module__.partition(".")[0] not in ("torch", "paddle", "fakequant")


class Models(Generic[_Layer]):
    """The public functions on models, for one framework."""

    def __init__(self, framework: Framework, layer_type: type[_Layer]) -> None:
        self.framework, self._layer_type = framework, layer_type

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
        gc.collect()  # The user may have let go of the wrapper.
        wrappers = filter(self.framework.has_replicas, alive(self._layer_type))
        wrapped = {id(layer) for each in wrappers for _, layer in self.named_layers(each)}
        return any(id(layer) in wrapped for _, layer in named)

    def _build(
        self, name: str, layer: Any, role: str, settings: Settings, layers: Mapping[str, Any]
    ) -> Quantizer:
        framework, owner = self.framework, type(layer).__name__
        try:
            geometry = framework.geometry(layer) if framework.stock_class(layer) else None
            site = geometry.site(role, owner) if geometry else Site(role, owner)
            quantizer = framework.quantizer(settings, site, [layer, *_ancestors(name, layers)])
            if role == "weight":
                # Only the shape, since a lazy or offloaded weight has no values.
                shape = list(layer.weight.shape)
                if (groups := quantizer._plan.transposed_groups) is not None:
                    rows = groups * shape[1] if groups else shape[0]
                    shape = [rows, math.prod(shape) // rows]
                # Refuses an axis or a tile that the weight lacks, now and not in the first step.
                as_scheme(quantizer._plan.scheme)._native.scale_shape(shape)
                quantizer._fit(shape)
            elif geometry:
                quantizer._fit_channels(geometry)
        except ValueError as error:
            raise ValueError(f"cannot prepare {name or 'the model'}: {error}") from None
        quantizer.training = layer.training
        return quantizer

    def _output_quantizers(
        self, outputs: object, defaults: dict[str, Any], named: Named
    ) -> list[tuple[Any, Quantizer]]:
        framework = self.framework
        bypassed = {id(child) for _, parent in named for child in framework.bypassed(parent)}
        chosen, layers = {}, dict(named)
        for pattern in _patterns("outputs", outputs):
            scheme = outputs[pattern] if isinstance(outputs, Mapping) else defaults["activation"]
            if scheme is None:
                raise ValueError(f"outputs pattern {pattern!r} needs a scheme, or activation= one")
            settings = _settings({**defaults, "activation": scheme})["input"]
            for name, wrapper in _matches("outputs", pattern, named, below=False):
                layer = framework.unwrapped(wrapper)
                if id(layer) in bypassed or not framework.is_callable(layer):
                    raise ValueError(
                        f"outputs pattern {pattern!r} names {name or 'the model'}, which is not "
                        "called from Python"
                    )
                chosen[id(layer)] = layer, self._build(name, layer, "output", settings, layers)
        return list(chosen.values())

    def prepare(
        self,
        model: _Model,
        weight: SchemeLike | None = None,
        activation: SchemeLike | None = None,
        *,
        gradient: SchemeLike | None = None,
        observer: str | None = None,
        weight_observer: str | None = None,
        window_size: int = 10000,
        estimator: str | None = None,
        overrides: Mapping[str, Mapping[str, Any]] | None = None,
        exclude: str | Iterable[str] = (),
        outputs: str | Iterable[str] | Mapping[str, SchemeLike] = (),
    ) -> _Model:
        """Quantizes the model's linear and convolution layers in place, and returns it.

        `weight`, `activation` and `gradient` are the schemes of each layer's weight, its input and
        the gradient of its output; None leaves one as it is. `observer` is the activations'.

        Patterns are shell-style, on the names of layers. `exclude` and `overrides` also cover the
        layers inside a match. An override is a dict of the arguments before `overrides`, and later
        ones win. `outputs` names layers of any kind whose output is quantized too: by `activation`,
        or by the scheme that a dict gives. After an error the model is unchanged.
        """
        named = self.named_layers(model)
        framework, by_name = self.framework, dict(named)
        prepared = [each for each in named if isinstance(each[1], Prepared)]
        for name, _ in prepared + _output_owners(named):
            raise ValueError(f"{name or 'the model'} is prepared already; call unprepare first")
        defaults = {
            "weight": weight,
            "activation": activation,
            "gradient": gradient,
            "observer": observer,
            "weight_observer": weight_observer,
            "window_size": window_size,
            "estimator": estimator,
        }
        _settings(defaults)
        reasons = obstacles(framework, named)
        left = set(reasons)
        for pattern in _patterns("exclude", exclude):
            left.update(id(layer) for _, layer in _matches("exclude", pattern, named, below=True))
        layers = {id(layer): (name, layer) for name, layer in named if id(layer) not in left}

        changes = []
        overridden = _overridden(defaults, {} if overrides is None else overrides, named, layers)
        for key, options in overridden.items():
            name, layer = layers[key]
            roles = _settings(options).items()
            built = {role: self._build(name, layer, role, each, by_name) for role, each in roles}
            if built:
                changes.append((layer, built))
        output_quantizers = self._output_quantizers(outputs, defaults, named)
        if not changes and not output_quantizers:
            causes = [
                f"; {name or 'the model'} is left: {reasons[id(layer)]}"
                for name, layer in named
                if id(layer) in reasons
                and (framework.stock_class(layer) or framework.obstacle(layer))
            ]
            raise ValueError(
                "nothing to quantize: prepare needs a scheme, and a linear or convolution layer "
                f"that is not excluded{''.join(causes[:1])}"
            )
        self._attach(model, changes, output_quantizers)
        return model

    def _attach(
        self,
        model: Any,
        changes: list[tuple[Any, dict[str, Quantizer]]],
        outputs: list[tuple[Any, Quantizer]],
    ) -> None:
        """Whatever may fail comes before the first change."""
        framework, named = self.framework, self.named_layers(model)
        mixins = {id(layer): framework.output_mixins(layer) for layer, _ in outputs}
        mixins |= {id(layer): (Prepared, *mixins.get(id(layer), ())) for layer, _ in changes}
        classes = [
            (layer, prepared_class(framework.own_class(layer), bases))
            for _, layer in named
            if (bases := mixins.pop(id(layer), ()))
        ]
        new = [each for _, built in changes for each in built.values()]
        new += [each for _, each in outputs]
        is_shared = any(each._observer == "learned" and each._ranks() > 1 for each in new)
        if is_shared and self.has_replicas(named):
            raise ValueError(
                "DataParallel and DistributedDataParallel would not average the gradients of "
                "learned ranges that are added now; call prepare before them"
            )
        framework.before_change(named, new)

        for layer, quantizer in outputs:
            framework.attach_output(layer, quantizer)
        for layer, built in changes:
            for role, slot in SLOTS.items():
                setattr(layer, slot, built.get(role))
        for layer, derived in classes:
            framework.set_class(layer, derived)
        framework.close_shortcuts(model)
        if any(_may_go_around(layer) for _, layer in named):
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
        framework.before_change(named, [])
        hooks = {hook for _, q in named if isinstance(q, Quantizer) for hook in q._step_hooks}
        for layer in {id(layer): layer for _, layer in _output_owners(named)}.values():
            framework.detach_output(layer)
        for _, layer in derived.values():
            for slot in SLOTS.values() if isinstance(layer, Prepared) else ():
                delattr(layer, slot)
            framework.set_class(layer, layer._plain)
        framework.open_shortcuts(model)
        for hook in hooks:
            hook._remove_if_idle()
        return model

    def summary(self, model: _Layer) -> Summary:
        """What `prepare` quantized, and every weight that is left in float, with the reason."""
        return summarize(self.framework, self.named_layers(model))

    def freeze_observers(self, model: _Layer, frozen: bool = True) -> None:
        """Stops, or restarts, every range in a model or one layer from moving."""
        set_switch(self.named_layers(model), "frozen", frozen)

    def enable_quantization(self, model: _Layer, enabled: bool = True) -> None:
        """Turns rounding on or off in a model or one layer. Observers see the data either way."""
        set_switch(self.named_layers(model), "enabled", enabled)
