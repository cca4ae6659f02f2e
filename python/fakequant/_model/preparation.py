"""One call of `prepare`: all that it is to change, worked out before the first change."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from .._layers.experts import PerExpert
from .._layers.prepared import LINEAR, OUTPUT_SLOT, Anchor, Prepared
from .._layers.ranges import naming
from .._layers.settings import Settings
from .._layers.sharing import Peer
from .._layers.site import Site
from . import embeddings, sharing
from .building import Builder
from .framework import Framework
from .options import EXTRAS, Options, overridden
from .patterns import Finder, Named, patterns
from .readers import may_read
from .rules import Coverage, Refusal, Rules


def prepared_already(name: str) -> ValueError:
    return ValueError(f"{name or 'the model'} is prepared already; call unprepare first")


def settings_of(quantizer: Any) -> Settings | None:
    quantizer = quantizer[0] if isinstance(quantizer, PerExpert) else quantizer
    return getattr(quantizer, "_settings", None)


def _flat(built: Iterable[Any]) -> list[Any]:
    lists = (each if isinstance(each, PerExpert) else [each] for each in built if each is not None)
    return [quantizer for each in lists for quantizer in each]


def output_owners(named: Named) -> Named:
    # By name, since a compiler's wrapper shows the attributes of the layer inside it.
    layers, paths = dict(named), (name.rpartition(".") for name, _ in named)
    return [(parent, layers[parent]) for parent, _, last in paths if last == OUTPUT_SLOT]


class Preparation:
    def __init__(self, framework: Framework, rules: Rules, named: Named, options: Options) -> None:
        self._framework, self._named, self._defaults = framework, named, options
        self._finder = Finder(named)
        self._rules, self.found = rules, rules.survey(framework, named)
        # The first name of each layer, by its id.
        self._names = {id(layer): name for name, layer in reversed(named)}
        self._old = {id(layer): name for name, layer in named if isinstance(layer, Prepared)}
        self._builder = Builder(framework, self._finder.layers, is_repeat=bool(self._old))
        self._embeddings: set[int] = set()
        self._extras: set[str | None] = set()
        self.built: dict[int, tuple[str, Any, dict[str, Any]]] = {}
        self.outputs: list[tuple[Any, Any]] = []
        self.groups: list[list[Peer]] = []
        # The arguments of a Graph's `_attach`, which end in its quantizers.
        self.graph: tuple[Any, ...] = ()

    def coverage(self, layer: Any) -> Coverage:
        found = self.found.get(id(layer))
        return found if isinstance(found, Coverage) else Coverage(())

    def _cover_attention(self) -> None:
        for _, layer in self._named:
            own = self.found.get(id(layer), Coverage(()))
            if not isinstance(own, Coverage) or own.run is not None:
                continue
            if more := self._rules.attention(layer):
                sites = [*own.sites, *more.sites]
                self.found[id(layer)] = more._replace(sites=sites, serves=own.serves)

    def _cover_holders(self) -> None:
        found = embeddings.embeddings(self._named, self.found)
        sites = {id(getattr(layer, site.name)): site for _, layer, site in found}
        self._embeddings = set(sites)
        self.found |= embeddings.holders(self._framework, self._named, self.found, sites)

    def _read_by_transformers(self) -> dict[str, set[str]]:
        """For each layer of that library, the linear sublayers that it may go around."""
        layers, parents = self._finder.layers, dict[str, dict[str, int]]()
        for name, layer in self._named[1:]:
            parent, _, own = name.rpartition(".")
            if type(layers[parent]).__module__.startswith("transformers"):
                inner = self._framework.unwrapped(layer)
                if id(inner) in self.built and self.coverage(inner).anchors == LINEAR:
                    parents.setdefault(parent, {})[own] = id(layer)
        return {
            name: steps
            for name, read in (may_read(self._named, parents) if parents else {}).items()
            if (steps := {own for own, key in parents[name].items() if key in read})
        }

    def _cover_readers(self, left: set[int]) -> None:
        found = embeddings.embeddings(self._named, self.found)
        names = [name for name, layer, _ in found if id(layer) in self.built]
        readers = embeddings.readers(self._named, names) if names else {}
        for name, steps in self._read_by_transformers().items():
            readers.setdefault(name, set()).update(steps)
        for name, steps in readers.items():
            layer = self._finder.layers[name]
            if id(layer) not in left and id(layer) not in self._old:
                coverage = self.coverage(layer)
                sites = [*coverage.sites, *(Site("sublayer", each) for each in sorted(steps))]
                self.found[id(layer)] = coverage._replace(sites=sites)
                self.built.setdefault(id(layer), (name, layer, {}))

    def add_layers(self, overrides: object, exclude: object) -> None:
        finder = self._finder
        changes = overrides.values() if isinstance(overrides, Mapping) else ()
        given = [self._defaults.values, *(each for each in changes if isinstance(each, Mapping))]
        if any(each.get("attention") or each.get("kv_cache") for each in given):
            self._cover_attention()
        has_embeddings = self._defaults.values["embedding"] is not None
        if has_embeddings:
            self._cover_holders()
        hits = [
            hit for each in patterns("exclude", exclude) for hit in finder.matches("exclude", each)
        ]
        left = finder.within(hits)
        covered = {}
        for key, found in self.found.items():
            if isinstance(found, Refusal) and key not in left:
                raise ValueError(f"cannot prepare {self._names[key] or 'the model'}: {found}")
            if isinstance(found, Coverage) and key not in left:
                covered[key] = found.sites
        for key, options in overridden(self._defaults, overrides, finder, covered).items():
            name = self._names[key]
            self._add_layer(name, finder.layers[name], options)
        self._add_needed(covered)
        self._mark_late()
        self._cover_readers(left)

    def _add_needed(self, covered: Iterable[int]) -> None:
        """The layers that have no quantizer, but without whose `run` another's would not work."""
        for key in covered:
            layer = self._finder.layers[self._names[key]]
            is_needed = any(id(each) in self.built for each in self.coverage(layer).serves)
            if is_needed and key not in self._old:
                self.built.setdefault(key, (self._names[key], layer, {}))
            for inner in self.coverage(layer).brings if key in self.built else ():
                if self.coverage(inner).run and id(inner) not in self._old:
                    self.built.setdefault(id(inner), (self._names[id(inner)], inner, {}))

    def _mark_late(self) -> None:
        coverages = {key: self.coverage(layer) for key, (_, layer, _) in self.built.items()}
        served = {id(child) for each in coverages.values() for child in each.serves}
        for key, (_, layer, own) in self.built.items():
            stock = self._framework.stock_class(layer)
            is_late = key in served or not stock or stock in self._framework.late_classes
            if is_late or type(layer).forward is not stock.forward:
                usual = [own.get(s.name) for s in coverages[key].sites if s.include is None]
                for quantizer in _flat(usual):
                    vars(quantizer)["_is_late"] = True

    def _add_layer(self, name: str, layer: Any, options: Options) -> None:
        chosen = [(site, options.settings(site)) for site in self.coverage(layer).sites]
        schemes = {site.name: each.scheme for site, each in chosen if each}
        chosen = [
            (site, None if each and schemes.get(site.unless or "") == each.scheme else each)
            for site, each in chosen
        ]
        self._extras.update(site.include for site, settings in chosen if settings)
        if id(layer) in self._old:
            for site, settings in chosen:
                if settings_of(getattr(layer, Anchor(site.role, site.name).slot, None)) != settings:
                    raise prepared_already(name)
        elif own := {s.name: self._builder.build(name, s, each) for s, each in chosen if each}:
            self.built[id(layer)] = name, layer, own
            try:
                if check := self.coverage(layer).check:
                    check(own)
            except ValueError as error:
                raise ValueError(f"cannot prepare {name or 'the model'}: {error}") from None

    def add_outputs(self, outputs: object) -> None:
        framework, finder, defaults = self._framework, self._finder, self._defaults
        bypassed = {id(child) for _, parent in self._named for child in framework.bypassed(parent)}
        served = {
            id(child)
            for _, layer, _ in self.built.values()
            for child in self.coverage(layer).serves
        }
        had = {id(layer) for _, layer in output_owners(self._named)}
        chosen, options = {}, {id(None): defaults}
        for pattern in patterns("outputs", outputs):
            scheme = outputs[pattern] if isinstance(outputs, Mapping) else None
            if id(scheme) not in options:
                options[id(scheme)] = defaults.changed({"activation": scheme})
            settings = options[id(scheme)].settings(Site("output"))
            if settings is None or (scheme is None and isinstance(outputs, Mapping)):
                raise ValueError(f"outputs pattern {pattern!r} needs a scheme, or activation= one")
            for name in finder.matches("outputs", pattern):
                layer = framework.unwrapped(finder.layers[name])
                with naming("prepare", name):
                    framework.obstacle(layer)  # It refuses one that is split across ranks.
                is_called = id(layer) not in bypassed or id(layer) in served
                if not (is_called and framework.is_callable(layer)):
                    raise ValueError(
                        f"outputs pattern {pattern!r} names {name or 'the model'}, which is not "
                        "called from Python"
                    )
                chosen[id(layer)] = name, layer, settings
        for key, (name, layer, settings) in chosen.items():
            if key not in had:
                site = self._output_site(layer)
                self.outputs.append((layer, self._builder.build(name, site, settings)))
            elif settings_of(getattr(layer, OUTPUT_SLOT).quantizer) != settings:
                raise prepared_already(name)

    def _output_site(self, layer: Any) -> Site:
        if self._framework.stock_class(layer):
            return self._framework.geometry(layer).site("output")
        gradients = (each for each in self.coverage(layer).sites if each.role == "gradient")
        return replace(next(gradients, Site()), role="output", name="output")

    def add_groups(self, share: object) -> None:
        self.groups = sharing.tied(self.built, self._embeddings)
        self.groups += sharing.shared(
            share,
            self._finder,
            self.built,
            set(self._old),
            lambda layer: self.coverage(layer).sites,
        )

    def check(self, asked: Iterable[str]) -> None:
        """Refuses a call that would do nothing, or not what `include` asked for."""
        for extra in asked:
            if self._defaults.settings(Site(include=extra)) is None:
                raise ValueError(
                    f"include={extra!r} needs a scheme: give {EXTRAS[extra]}= one, or write "
                    f"include={{{extra!r}: scheme}}"
                )
            if extra not in self._extras:
                raise ValueError(f"include={extra!r} applies to no layer{self._cause()}")
        if self.built or self.outputs:
            return
        for name in [*self._old.values(), *(name for name, _ in output_owners(self._named))]:
            raise prepared_already(name)
        raise ValueError(
            "nothing to quantize: prepare needs a scheme, and a layer that has a rule, such as a "
            f"linear or convolution layer, and is not excluded{self._cause()}"
        )

    def _cause(self) -> str:
        left = ((self._names[key], why) for key, why in self.found.items() if isinstance(why, str))
        return next((f"; {name or 'the model'} is left: {why}" for name, why in left), "")

    def quantizers(self) -> list[Any]:
        new = [each for _, _, own in self.built.values() for each in own.values()]
        new += self.graph[-1] if self.graph else []
        return _flat([*new, *(each for _, each in self.outputs)])
