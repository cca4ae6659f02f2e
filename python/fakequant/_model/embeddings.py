"""Finds the heads that are tied to embeddings, so that they see the rounded weight too."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from .._layers.site import Site
from .framework import Framework
from .patterns import Named, lineage
from .readers import read_in_forward
from .rules import Coverage

Found = dict[int, Coverage | str]


def embeddings(named: Named, found: Found) -> list[tuple[str, Any, Site]]:
    covered = ((name, layer, found.get(id(layer))) for name, layer in named)
    return [
        (name, layer, site)
        for name, layer, coverage in covered
        if isinstance(coverage, Coverage)
        for site in coverage.sites
        if site.include == "embedding"
    ]


def holders(framework: Framework, named: Named, found: Found, sites: Mapping[int, Site]) -> Found:
    """Layers that have no rule, and have one of the weights that `sites` lists by id."""
    heads: Found = {}
    for _, layer in named:
        if id(layer) not in found and framework.is_callable(layer):
            own = framework.own_parameters(layer).items()
            if tied := [
                replace(sites[id(each)], name=key) for key, each in own if id(each) in sites
            ]:
                heads[id(layer)] = Coverage(tied)
    return heads


def readers(named: Named, names: list[str]) -> dict[str, set[str]]:
    """For each layer on the way to a weight that is read as `self.a.b.weight`, the next steps."""
    layers = dict(named)
    steps: dict[str, set[str]] = {}
    read = read_in_forward(named, {each for name in names for each in lineage(name)})
    for name in names:
        above = [each for each in lineage(name) if id(layers[name]) in read[each]]
        for each in lineage(name) if above else ():
            if each == above[-1]:
                break
            parent, _, own = each.rpartition(".")
            steps.setdefault(parent, set()).add(own)
    return steps
