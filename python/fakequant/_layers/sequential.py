"""Keeps the quantizers of a Sequential's output or graph from being among its items."""

from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

from .prepared import GRAPH_SLOT, OUTPUT_SLOT, Derived

_OURS = OUTPUT_SLOT, GRAPH_SLOT


class SameItems(Derived):
    """Both frameworks take every sublayer of a Sequential for an item."""

    def _sublayers(self) -> dict[str, Any]:
        raise NotImplementedError

    def _items(self) -> list[tuple[str, Any]]:
        return [(name, each) for name, each in self._sublayers().items() if name not in _OURS]

    def _slice(self, items: list[tuple[str, Any]]) -> Any:
        return self._plain(OrderedDict(items))

    def __len__(self) -> int:
        return len(self._items())

    def __iter__(self) -> Iterator[Any]:
        return iter([each for _, each in self._items()])

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, str):
            return self._plain.__getitem__(self, index)
        chosen = self._items()[index]
        return self._slice(chosen) if isinstance(index, slice) else chosen[1]

    def _edit(self, method: str, *args: Any) -> Any:
        """For the methods that count the sublayers themselves."""
        ours = {name: self._sublayers().pop(name) for name in _OURS if name in self._sublayers()}
        try:
            return getattr(self._plain, method)(self, *args)
        finally:
            self._sublayers().update(ours)

    def __setitem__(self, index: Any, module: Any) -> None:
        self._edit("__setitem__", index, module)

    def __delitem__(self, index: Any) -> None:
        self._edit("__delitem__", index)

    def insert(self, index: int, module: Any) -> Any:
        return self._edit("insert", index, module)
