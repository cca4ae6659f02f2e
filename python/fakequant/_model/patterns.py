"""Finds layers by shell-style patterns on their names."""

import difflib
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from typing import Any

from .. import _checks

Named = list[tuple[str, Any]]


def join(layer: str, name: str) -> str:
    return f"{layer}.{name}" if layer else name


def lineage(name: str) -> Iterator[str]:
    """The name, and then those of the layers around it, the nearest first."""
    while name:
        yield name
        name = name.rpartition(".")[0]
    yield ""


def inside(named: Named, parents: Iterable[str]) -> Named:
    """The layers of these names, and all those within them."""
    names = set(parents)
    return [each for each in named if not names.isdisjoint(lineage(each[0]))]


def patterns(argument: str, value: object) -> list[str]:
    if isinstance(value, str):
        return [value]
    if not isinstance(value, Iterable):
        raise _checks.wrong_type(argument, "a name pattern, or several", value)
    return [_checks.text(f"each pattern of {argument}", each) for each in value]


class Finder:
    """A pattern that is a whole name costs no search, so a model's every layer may be listed."""

    def __init__(self, named: Named) -> None:
        self.layers = dict(named)
        self._children: dict[str, list[str]] = {}
        for name in filter(None, self.layers):
            self._children.setdefault(name.rpartition(".")[0], []).append(name)

    def matches(self, argument: str, pattern: str) -> list[str]:
        text = pattern.strip()
        if text in self.layers:
            return [text]
        if hits := [name for name in self.layers if fnmatchcase(name, text)]:
            return hits
        near = difflib.get_close_matches(pattern, self.layers)
        advice = f"; did you mean {' or '.join(map(repr, near))}?" if near else ""
        raise ValueError(f"{argument} pattern {pattern!r} matches no layer's name{advice}")

    def within(self, names: Iterable[str]) -> set[int]:
        """The ids of these layers, and of all those inside them."""
        found, waiting = set(), list(names)
        while waiting:
            if (name := waiting.pop()) not in found:
                found.add(name)
                waiting += self._children.get(name, ())
        return {id(self.layers[name]) for name in found}
