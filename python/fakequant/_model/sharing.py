"""Finds the quantizers that are to share a range."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from .. import _checks
from .._layers.experts import PerExpert
from .._layers.quantizer import Quantizer
from .._layers.sharing import Peer
from .._layers.site import Site
from .patterns import Finder, patterns

# By a layer's id: its name, the layer, and its new quantizers by site.
Built = Mapping[int, tuple[str, Any, dict[str, Any]]]


def _families(share: object, finder: Finder) -> list[list[str]]:
    """The names that each group's patterns match under one parent."""
    if isinstance(share, Mapping) or not isinstance(share, Iterable):
        raise _checks.wrong_type("share", "groups of patterns, such as [('*.q', '*.k')]", share)
    groups = [share] if isinstance(share, str) else list(share)
    if groups and all(isinstance(each, str) for each in groups):
        groups = [groups]
    families: dict[tuple[int, str], list[str]] = {}
    for index, group in enumerate(groups):
        own = patterns("each group of share", group)
        names = dict.fromkeys(name for each in own for name in finder.matches("share", each))
        for name in names:
            families.setdefault((index, name.rpartition(".")[0]), []).append(name)
        if all(len(families[index, name.rpartition(".")[0]]) == 1 for name in names):
            raise ValueError(f"share group {tuple(own)} matches no two layers under one parent")
    return [names for names in families.values() if len(names) > 1]


def _describe(quantizer: Any) -> str:
    if quantizer is None:
        return "not rounded"
    return "a list of experts" if isinstance(quantizer, PerExpert) else quantizer.extra_repr()


def _spans(quantizer: Quantizer, site: Site) -> bool:
    """Whether fusing the layers would change its scales."""
    settings, plan = quantizer._settings, quantizer._plan
    if plan.role != "weight":
        return plan.observer != "dynamic"
    is_per_input = settings.scheme.block is None and plan.axis == site.axes.get("in")
    return settings.has_one_group() or is_per_input


def _peers(members: list[tuple[str, Any, dict[str, Any]]], site: Site) -> list[Peer]:
    key = site.name
    first, leader = next((name, own[key]) for name, _, own in members if key in own)
    if isinstance(leader, PerExpert):
        raise ValueError(f"{first} holds experts, whose scales cannot be shared")
    spans, widths = _spans(leader, site), set()
    for name, layer, own in members:
        each = own.get(key)
        if not isinstance(each, Quantizer) or each._settings != leader._settings:
            raise ValueError(
                f"cannot share the {key}'s range of {name} ({_describe(each)}) with that of "
                f"{first} ({_describe(leader)}): they need the same scheme and observer"
            )
        if spans and not leader._settings.has_one_group():
            is_weight = site.role == "weight"
            widths.add(getattr(layer, key).shape[site.axes["in"]] if is_weight else each._groups())
            if len(widths) > 1 or each._plan != leader._plan:
                raise ValueError(f"{name} and {first} cannot share a range: their channels differ")
    if not spans:
        return []
    return [
        Peer(own[key], layer if site.role == "weight" else None, key) for _, layer, own in members
    ]


def shared(
    share: object,
    finder: Finder,
    built: Built,
    old: set[int],
    sites_of: Callable[[Any], Iterable[Site]],
) -> list[list[Peer]]:
    """`old` are the ids of layers that were prepared before."""
    groups, taken = list[list[Peer]](), set[int]()
    for names in _families(share, finder):
        inside = {name: finder.within([name]) for name in names}
        if not any(key in built for keys in inside.values() for key in keys):
            continue
        members: list[tuple[str, Any, dict[str, Any]]] = []
        for name, keys in inside.items():
            if not keys.isdisjoint(old):
                raise ValueError(f"{name} is prepared already, so new layers cannot share with it")
            if not keys.isdisjoint(taken):
                raise ValueError(f"{name} is in two groups of share")
            taken.update(keys)
            own = [built[key] for key in keys if key in built and built[key][2]]
            members += sorted(own, key=lambda each: each[0]) or [(name, None, {})]
        sites = {
            site.name: site
            for _, layer, own in members
            for site in sites_of(layer)
            if site.name in own and site.role != "gradient"
        }
        groups += filter(None, (_peers(members, site) for site in sites.values()))
    return groups


def tied(built: Built, embeddings: set[int]) -> list[list[Peer]]:
    """The learned ranges of an embedding and its head, which would otherwise drift apart.

    `embeddings` are the ids of their weights.
    """
    found: dict[tuple[int, Any], list[Peer]] = {}
    for _, layer, own in built.values() if embeddings else ():
        for site, each in own.items():
            is_learned = isinstance(each, Quantizer) and each._observer == "learned"
            if is_learned and id(weight := getattr(layer, site, None)) in embeddings:
                found.setdefault((id(weight), each._plan), []).append(Peer(each, None, site))
    return [each for each in found.values() if len(each) > 1]
