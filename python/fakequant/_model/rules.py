"""Rules, which name the sites of each class of layer."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from types import MethodType
from typing import Any, NamedTuple

from .._layers.prepared import Anchor, Prepared, Run
from .._layers.site import Site
from .framework import Framework
from .patterns import Named
from .subclasses import roundable

REPLACED = "its forward has been replaced"
_INSIDE = "no rule reaches this input, which lies inside the layer's forward; see register_rule"
INNER_INPUT = Site("input", "input", {"in": -1}, obstacle=_INSIDE)


class Coverage(NamedTuple):
    """What a rule makes of one layer."""

    sites: Sequence[Site]
    # A function at the top of a module, since a pickled layer names it.
    run: Run | None = None
    # Sublayers whose weights are among `sites` under other names.
    absorbs: Sequence[Any] = ()
    # Sublayers that `run` calls though `forward` would not. Preparing one prepares this layer.
    serves: Sequence[Any] = ()
    # What `summary` says of those that it absorbs.
    why: str = ""
    # Sublayers that need their own `run` when this layer is prepared, even if they are excluded.
    brings: Sequence[Any] = ()
    # Is shown the new quantizers by site, and may refuse them with ValueError.
    check: Callable[[dict[str, Any]], None] | None = None
    # Classes that override other methods than `forward`.
    mixins: tuple[type, ...] = ()

    @property
    def anchors(self) -> tuple[Anchor, ...]:
        return tuple(Anchor(each.role, each.name, each.position) for each in self.sites)


class Refusal(str):
    """A reason that is an error, unless the layer is excluded."""


# Gives the sites, or why the layer stays in float, or None if it is not a layer of this kind.
Rule = Callable[[Any], Coverage | Sequence[Site] | str | None]


def own_class(framework: Framework, layer: Any) -> Any:
    return getattr(type(layer), "_plain", None) or framework.own_class(layer)


class Rules:
    """One framework's. Of a layer's classes, the nearest that has a rule decides."""

    def __init__(self) -> None:
        self._rules: dict[type | str, list[tuple[Rule, bool]]] = {}
        # Finds attention in a layer of any class, beside the sites that the class's rule names.
        self.attention: Callable[[Any], Coverage | None] = lambda layer: None
        self.resembles_attention: Callable[[Any], bool] = lambda layer: False

    def add(self, rule: Rule, *kinds: type | str, any_forward: bool = False) -> None:
        """A class of a library that we do not import is given as "module.Name".

        A subclass that has a `forward` of its own may compute anything, so it stays in float
        unless `any_forward`, or it is a linear or convolution layer whose code tells.
        """
        for kind in kinds:
            self._rules.setdefault(kind, []).insert(0, (rule, any_forward))

    def _candidates(self, kind: Any) -> list[tuple[Rule, bool]]:
        """Each with whether it can be trusted with this class."""
        return [
            (rule, any_forward or kind.forward is base.forward)
            for base in kind.__mro__
            for key in (base, f"{base.__module__}.{base.__qualname__}")
            for rule, any_forward in self._rules.get(key, ())
        ]

    def survey(self, framework: Framework, named: Named) -> dict[int, Coverage | str]:
        """By its id, each layer's sites or why it has none. It leaves out what no rule knows."""
        found: dict[int, Coverage | str] = {}
        candidates: dict[type, list[tuple[Rule, bool]]] = {}
        layers = {id(layer): layer for _, layer in named}
        for key, layer in layers.items():
            if type(layer) not in candidates:
                candidates[type(layer)] = self._candidates(own_class(framework, layer))
            try:
                result = framework.obstacle(layer)
                result = result or _apply(framework, candidates[type(layer)], layer)
            except ValueError as error:
                result = Refusal(error)
            if result is not None:
                found[key] = result
        for key, parent in layers.items():
            coverage = found.get(key)
            coverage = coverage if isinstance(coverage, Coverage) else Coverage(())
            for child in {*framework.bypassed(parent), *coverage.absorbs} - {*coverage.serves}:
                found[id(child)] = coverage.why or f"{type(parent).__name__} does not call it"
        return found


def _reach(framework: Framework, layer: Any) -> str | None:
    """How much of its rule holds for a subclass that has a `forward` of its own."""
    kind, stock = own_class(framework, layer), framework.stock_class(layer)
    # For either layout, since only a layer that passes is sure to have a weight that tells.
    reach = [roundable(kind, stock, out_first) for out_first in (False, True) if stock]
    # Another library may keep its codes there.
    if any(reach) and "float" in str(layer.weight.dtype).lower():
        return reach[framework.geometry(layer).out_first]
    return None


def _apply(framework: Framework, candidates: list[tuple[Rule, bool]], layer: Any) -> Any:
    for rule, is_trusted in candidates:
        reach = "all" if is_trusted else _reach(framework, layer)
        if reach is None:
            return f"{type(layer).__name__} has a forward of its own"
        result = rule(layer)
        if isinstance(result, str):
            return result
        if result is None:
            continue
        if framework.inner_forward(layer) != MethodType(type(layer).forward, layer):
            return REPLACED
        result = result if isinstance(result, Coverage) else Coverage(result)
        weights = (each for each in result.sites if each.role == "weight")
        return result if reach == "all" else result._replace(sites=[INNER_INPUT, *weights])
    return None


def checked(rule: Callable[[Any], Any]) -> Rule:
    """A user's rule, whose mistakes are refused before they reach a model."""

    def checking(layer: Any) -> Sequence[Site]:
        found = rule(layer)
        sites = [found] if isinstance(found, Site) else found
        sites = list(sites) if hasattr(sites, "__iter__") else [sites]
        if not all(isinstance(each, Site) for each in sites):
            raise ValueError(f"its rule must give a list of Site, got {found!r}")
        if len({each.name for each in sites}) < len(sites):
            raise ValueError("its rule names a site twice")
        for site in sites:
            slot = Anchor(site.role, site.name).slot
            if not isinstance(layer, Prepared) and hasattr(layer, slot):
                raise ValueError(f"it has an attribute {slot} already")
            shape = getattr(getattr(layer, site.name, None), "shape", None)
            if site.role == "weight" and shape is None:
                raise ValueError(f"its rule names the weight {site.name!r}, which it lacks")
            if site.role == "weight" and max(site.axes.values(), default=0) >= len(shape or ()):
                raise ValueError(f"its rule names more axes than {site.name!r} has")
        return [_as_convolution(layer, each) for each in sites]

    return checking


def _as_convolution(layer: Any, site: Site) -> Site:
    """Blocks of a weight that is (out, in, ...) run along all that follows "out"."""
    is_one = site.role == "weight" and site.axes == {"out": 0, "in": 1}
    is_one = is_one and len(getattr(layer, site.name).shape) > 2
    return replace(site, transposed_groups=0) if is_one else site
