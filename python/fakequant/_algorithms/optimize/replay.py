"""Runs a model up to one layer, again and again, and computes each finished part only once.

The model's own code always runs from its start, so masks, caches and positions are as it makes
them. A call that holds only finished layers gives what it gave before.
"""

from collections import Counter
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from .runner import Around, Runner, Stop, is_float, mapped


class Shortcuts(NamedTuple):
    """What a replay may take for granted of a model. Layers go by their ids."""

    # For a block, the one before it, whose result nothing else reads.
    spent: Mapping[int, int]
    # Those whose results are worth keeping, as are those of the calls around them.
    costly: Collection[int]
    # For a layer whose result is its parent's too, the parent's with ... in place of that.
    tails: Mapping[int, Any]
    # Whether it writes to what a layer has given.
    overwrites: bool


class _Kept(NamedTuple):
    result: Any


class _Frame:
    """A call that is being made."""

    def __init__(self, calls: dict[tuple[int, int], Any], home: Any = None) -> None:
        # By a layer's id and turn: the same for the calls inside that call, or a _Kept, or a
        # function that gives its result.
        self.calls = calls
        # The caller's `calls`, and this one's key there.
        self.home = home
        self.turns: Counter[int] = Counter()
        # What `is_final` said of the calls inside.
        self.finals: set[bool] = set()


class Stream:
    """One batch on its way through the model. Without shortcuts, nothing is kept."""

    def __init__(self, runner: Runner, batch: Any, shortcuts: Shortcuts | None) -> None:
        self._runner, self._batch, self._shortcuts = runner, batch, shortcuts
        self._frames = [_Frame({})]

    def _own(self, result: Any) -> Any:
        if not (self._shortcuts and self._shortcuts.overwrites):
            return mapped(lambda x: x, result)
        return mapped(lambda x: x.clone() if is_float(x) else x, result)

    def _keep(self, calls: dict[tuple[int, int], Any], key: tuple[int, int], result: Any) -> None:
        # The model's own result is large, and no layer reads it.
        if self._shortcuts is None or len(self._frames) == 1:
            return
        calls[key] = _Kept(self._own(result))
        if isinstance(
            spent := calls.get(before := (self._shortcuts.spent.get(key[0], 0), 0)), _Kept
        ):
            calls[before] = _Kept(mapped(self._runner.blank, spent.result))

    def resume_with(self, layer: Any, call: Callable[[], Any]) -> None:
        """From inside a layer that is about to be finished, where this run ends.

        The next may make that `call` alone, and so spare attention a second time.
        """
        if self._shortcuts and id(layer) in self._shortcuts.tails and len(self._frames) > 3:
            shape, (calls, key) = self._shortcuts.tails[id(layer)], self._frames[-2].home
            calls[key] = lambda: mapped(lambda each: call() if each is ... else each, shape)

    def run(
        self,
        enter: Callable[[Any, Any, Any], None],
        around: Around,
        is_final: Callable[[Any], bool],
        last: Any = None,
    ) -> None:
        """`enter` sees every call, and `around` those that are made. It ends after `last`.

        `is_final` says of a costly layer that was called whether it will always give that.
        """
        frames = self._frames = [_Frame(self._frames[0].calls)]

        def replaying(layer: Any, forward: Any, args: Any, kwargs: Any) -> Any:
            enter(layer, args, kwargs)
            parent = frames[-1]
            key = id(layer), parent.turns[id(layer)]
            parent.turns[id(layer)] += 1
            known = parent.calls.setdefault(key, {})
            if callable(known):
                self._keep(parent.calls, key, known())
            if isinstance(known := parent.calls[key], _Kept):
                parent.finals.add(True)
                return self._own(known.result)
            frames.append(own := _Frame(known, (parent.calls, key)))
            try:
                result = around(layer, forward, args, kwargs)
            finally:
                frames.pop()
            if self._shortcuts and id(layer) in self._shortcuts.costly:
                own.finals.add(is_final(layer))
            parent.finals |= own.finals
            if own.finals == {True}:
                self._keep(parent.calls, key, result)
            elif not known:
                del parent.calls[key]
            if layer is last:
                raise Stop
            return result

        self._runner.run(self._batch, replaying)
