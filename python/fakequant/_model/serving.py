"""One call of `prepare` for an engine that loads weights as codes."""

import glob
from dataclasses import replace
from functools import cache, partial
from typing import Any

from .._layers.prepared import LINEAR, Derived
from .._layers.ranges import naming
from .._layers.settings import Settings
from .._layers.site import Site
from .._scheme import as_scheme
from .._tensors.arrays import dtype_name
from .framework import Framework
from .options import BySite, Options
from .patterns import Named
from .preparation import Preparation, prepared_already
from .readers import weights_read
from .rules import Coverage, Rules, own_class
from .servers import SERVERS, Server

# A model's attribute: the name of its `target`, and by layer why that `left` it in float.
SERVED = "_served_by"
# Another, for the shapes of any example.
EXAMPLE = "_served_example"
_ROUTERS = ("gate", "router", "shared_expert_gate")


def server_for(framework: Framework, target: object, weight: Any) -> Server | None:
    """ONNX Runtime has a graph of int8 kernels, and another kernel for weights in blocks."""
    if framework.quantizer_type._for_paddle or not isinstance(target, str):
        return None
    server = SERVERS.get(target.strip().lower())
    has_blocks = weight is not None and as_scheme(weight).block is not None
    return server if server and (server.needs_transformers or has_blocks) else None


class Serving(Preparation):
    def __init__(
        self,
        framework: Framework,
        rules: Rules,
        named: Named,
        values: dict[str, Any],
        server: Server,
    ) -> None:
        model = named[0][1]
        is_theirs = hasattr(model, "get_output_embeddings") and hasattr(model, "config")
        if server.needs_transformers and not is_theirs:
            raise ValueError(
                f"{server.name} needs a model of transformers, got {type(model).__name__}"
            )
        if server.models and (kind := type(model).__name__) not in server.models:
            raise ValueError(f"{server.name} covers {', '.join(server.models)}, and not {kind}")
        for name, layer in named:
            if isinstance(layer, Derived):
                raise prepared_already(name)
            if hasattr(layer, "get_base_layer"):
                raise ValueError(f"{name} is an adapter, which an engine needs merged first")
            if server.is_pretrained and type(layer).__name__ == "Llama4TextExperts":
                raise ValueError(
                    f"{server.name} does not cover Llama 4: its loader rebuilds {name}"
                )
        for key in ("embedding", "attention", "kv_cache"):
            if values[key] is not None and key not in server.extras:
                raise ValueError(f"{server.name} cannot round what include={key!r} names")
        values = values | {"weight": values["weight"] or server.weights[0]}
        if values["embedding"] is None and "embedding" in server.extras:
            values["embedding"] = server.extras["embedding"][0]
        super().__init__(framework, rules, named, Options(values))
        self._server = server
        self._head = model.get_output_embeddings() if is_theirs else None
        self._embedding = model.get_input_embeddings() if self._head is not None else None
        self._is_tied = self._head is not None and self._head.weight is self._embedding.weight  # type: ignore[union-attr]
        self._unloadable = cache(partial(framework.unloadable, model))
        self._read = weights_read(named, only_calls=True) if server.is_pretrained else set()
        self.left: dict[str, str] = {}

    def _mark_late(self) -> None:
        """No older file has a target."""

    def _obstacle(
        self, name: str, layer: Any, site: Site, chosen: dict[str, Settings]
    ) -> str | None:
        framework, server, scheme = self._framework, self._server, chosen[site.name].scheme
        stock, shape = framework.stock_class(layer), getattr(layer, site.name).shape
        if layer is self._head and not (server.takes_head and (not self._is_tied or server.extras)):
            return "keeps the head in float"
        if "expert" in site.axes and server.takes_experts:
            is_plain = site.axes["out"] == 1 and site.name in ("gate_up_proj", "down_proj")
            has_ranges = any(
                e.observer_for("input") != "dynamic" for k, e in chosen.items() if "input" in k
            )
            if not is_plain or "has_gate" not in vars(layer) or layer.has_bias:
                return "cannot take these experts apart"
            if (
                not scheme.symmetric
                or scheme._has_two_levels
                or has_ranges
                or isinstance(scheme.block, tuple)
            ):
                return "loads experts with no zero point, tensor scale, tile or input range"
        elif layer is not self._embedding:
            is_linear, own = stock and stock.__name__ in server.layers, own_class(framework, layer)
            # The loader may pass over a subclass.
            if (
                not is_linear
                or own.forward is not stock.forward
                or (server.is_pretrained and own is not stock)
            ):
                return f"has no kernel for {type(layer).__name__}"
            if name.rpartition(".")[2] in _ROUTERS and server.takes_experts:
                return "keeps a router in float"
        tile = (
            scheme.block if isinstance(scheme.block, tuple) else (server.outputs, scheme.block or 1)
        )
        lengths = shape[site.axes["out"]], shape[site.axes["in"]]
        for length, block in zip(lengths, tile, strict=True):
            if length % block:
                return f"needs a multiple of {block}, and the weight has a side of {length}"
        if id(layer) in self._read:
            return "would keep only codes, and the model also reads the float weight"
        format = scheme._native.format
        is_packed = format.bits < 8 or (format.is_integer and "input" not in chosen)
        if server.is_pretrained and f"{name}.{site.name}" in self._unloadable(
            is_packed and server.renames_packed
        ):
            return "is read by transformers, which cannot load this weight as codes"
        return None

    def _fitted(self, layer: Any, options: Options) -> dict[str, Settings]:
        """By site, as the engine has them."""
        server, sites = self._server, self.coverage(layer).sites
        dtype = dtype_name(next(iter(layer.parameters())))
        chosen: dict[str, Settings] = {}
        weight = None
        for site in sorted(sites, key=lambda each: each.role != "weight"):
            # The head has the embedding's scheme, unless it is given its own.
            as_embedding = (
                layer is self._head and "embedding" in server.extras and options is self._defaults
            )
            like = (
                replace(site, include="embedding")
                if as_embedding and site.role == "weight"
                else site
            )
            if (settings := options.settings(like)) is None:
                continue
            if site.role == "weight":
                known = server.weights
            elif site.include:
                known = server.extras.get(site.include, ())
            elif site.role == "input" and weight is not None:
                known = server.inputs_for(weight)
            else:
                chosen |= {site.name: settings} if site.role == "gradient" else {}
                continue
            role = "the cache" if site.include == "kv_cache" else site.role
            scheme = server.scheme(settings.scheme, role, known, dtype)
            weight = scheme if site.role == "weight" else weight
            observer = settings.observer
            if site.role == "input":
                observer = self._observer(replace(settings, scheme=scheme), site)
            chosen[site.name] = replace(settings, scheme=scheme, observer=observer, is_open=False)
        return chosen

    def _observer(self, settings: Settings, site: Site) -> str | None:
        """The engine keeps one scale for a tensor, and finds any other for each input."""
        if settings.scheme._has_two_levels or site.include:
            if settings.observer == "dynamic":
                raise ValueError(f"{self._server.name} keeps a range here, so it needs an observer")
            return settings.observer or "running_max"
        return settings.observer if settings.has_one_group() else "dynamic"

    def _add_layer(self, name: str, layer: Any, options: Options) -> None:
        sites = [each for each in self.coverage(layer).sites if each.role == "weight"]
        if not sites and not any(each.include for each in self.coverage(layer).sites):
            return
        with naming("prepare", name):
            chosen = self._fitted(layer, options)
        for site in (each for each in sites if each.name in chosen):
            reason = f"cannot tell the axes of {site.name}" if "in" not in site.axes else None
            if reason := reason or self._obstacle(name, layer, site, chosen):
                self.left[name] = f"{self._server.name} {reason}"
                return
        super()._add_layer(name, layer, BySite(chosen))

    def add_layers(self, overrides: object, exclude: object) -> None:
        super().add_layers(overrides, exclude)
        # One tensor in the file serves both.
        if self._is_tied and not {id(self._head), id(self._embedding)} <= self.built.keys():
            for each in self._head, self._embedding:
                if self.built.pop(id(each), None):
                    self.left[self._names[id(each)]] = "it is tied to a weight that stays in float"
        families: dict[tuple[str, int], list[str]] = {}
        for name, layer, _ in self.built.values():
            parent, _, own = name.rpartition(".")
            for index, family in enumerate(self._server.fused):
                if own in family and self.coverage(layer).anchors == LINEAR:
                    families.setdefault((parent, index), []).append(glob.escape(name))
        self.add_groups([each for each in families.values() if len(each) > 1])

    def _cause(self) -> str:
        return next(
            (f"; {name} is left: {why}" for name, why in self.left.items()), super()._cause()
        )


def with_reasons(named: Named, found: dict[int, Coverage | str]) -> dict[int, Coverage | str]:
    """For `summary`: a survey of the rules, with what a target has left in float."""
    layers, left = dict(named), vars(named[0][1]).get(SERVED, {}).get("left", {})
    return found | {id(layers[name]): why for name, why in left.items() if name in layers}
