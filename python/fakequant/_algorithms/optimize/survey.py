"""Learns from a few runs of the float model in which order its layers run, and what joins them."""

import graphlib
import itertools
import zlib
from collections import Counter, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ..._graph.tracing import tensors_in
from ..._layers.prepared import OUTPUT_SLOT
from ..._tensors.adapters import Tensor
from ..._tensors.arrays import Array, to_array
from .replay import Shortcuts
from .runner import Around, Runner, Stop, are_close, is_float, mapped, plainly, sample
from .weights import Host

# How many of each layer's input rows are kept.
_ROWS = 128


def check_finite(name: str, values: Array) -> None:
    if not np.isfinite(values).all():
        raise ValueError(f"cannot optimize {name or 'the layer'}: a batch gives it NaN or infinity")


def first_argument(args: Any, kwargs: Any) -> Any:
    return next(iter((*args, *kwargs.values())), None)


def arguments(args: Any, kwargs: Any) -> dict[int | str, Any]:
    return {**dict(enumerate(args)), **kwargs}


class Channels(NamedTuple):
    """Of a layer's input."""

    energy: Array
    largest: Array
    rows: Array


@dataclass(eq=False)
class Stage:
    """Layers that read one tensor, or one layer."""

    hosts: list[Host]
    # The layers that ran before it in the same block, the latest first, each with the classes of
    # those between.
    before: list[tuple[Any, tuple[type, ...]]] = field(default_factory=list)
    channels: Channels | None = None
    # Whether a run calls any of them twice, and the place of the last layer that may come between.
    repeats: bool = False
    reach: int = -1
    # Whether a block ends after it, before the next stage.
    closes: bool = False


class _Seen(NamedTuple):
    shape: tuple[int, ...]
    values: Array
    # The layer's id, and which argument it is.
    place: tuple[int, int | str] = (0, 0)


class Survey:
    def __init__(
        self, runner: Runner, hosts: list[Host], batches: list[Any], measures: bool
    ) -> None:
        """With `measures`, each stage gets its channels."""
        self._runner, self._batches, self._measures = runner, batches, measures
        self.hosts = {id(each.layer): each for each in hosts}
        # The ids of the layers whose results are worth keeping.
        self.costly = {id(e) for e in runner.layers if runner.framework.stock_class(e)} | {
            *self.hosts
        }
        self._stages: dict[Host, Stage] = {}
        # In the first batch: how often each layer is called, and a sample of each host's result.
        self.calls: Counter[int] = Counter()
        self.results: dict[Host, Array] = {}
        # For a layer whose result is added to a tensor, where that tensor can be seen.
        self.skips: dict[Host, tuple[int, int | str]] = {}
        self._links: list[tuple[Any, Any]] = []
        self._tails: dict[int, Any] = {}
        self._overwrites = False
        self._prints: list[Array] = []
        orders, least = [], max(2, len(batches) // 16) if measures else 1
        for index, batch in enumerate(batches):
            if index >= least and len(self._stages) == len(hosts):
                break
            orders.append(_Trace(self, is_first=not index).run(batch))
        self.place = _merged(orders)
        # A later call may give the layers of a stage different tensors.
        for host in {host for order in orders for host, n in Counter(order).items() if n > 1}:
            for each in self._stages[host].hosts:
                self._stages[each] = Stage([each], repeats=True)
        for order in orders:
            reach = itertools.accumulate((self.place[each] for each in order), max)
            for host, last in zip(order, reach, strict=True):
                self._stages[host].reach = max(self._stages[host].reach, last)
        if batches:
            self._print(plainly, self._prints.append, self._prints.append)
        self.unseen = [each for each in hosts if each not in self.place]
        self.stages = list(dict.fromkeys(self._stages[each] for each in self.place))
        for stage in self.stages[-1:]:
            stage.closes = False

    def agrees(self, around: Around, *, whole: bool = True) -> bool:
        """Whether every layer and quantizer sees with `around` what it does without.

        With `whole` that holds for the model's result too.
        """
        expected, wrong = iter(self._prints), []

        def compare(found: Array, counts: bool = True) -> None:
            if not are_close(found, next(expected, found[:0]), 1e-3) and counts:
                wrong.append(found)
                raise Stop

        try:
            self._print(around, compare, lambda found: compare(found, whole))
        except Exception:
            return False  # The model has refused what `around` gave it.
        return not wrong and next(expected, None) is None

    def _print(self, around: Around, note: Callable[[Array], None], last: Any) -> None:
        depth = 0

        def noting(layer: Any, forward: Any, args: Any, kwargs: Any) -> Any:
            def call(*args: Any, **kwargs: Any) -> Any:
                result = forward(*args, **kwargs)
                for each in _floats(result) if id(layer) in self.hosts or depth == 1 else ():
                    (note if id(layer) in self.hosts else last)(sample(each))
                return result

            nonlocal depth
            depth += 1
            try:
                return around(layer, call, args, kwargs)
            finally:
                depth -= 1

        others = [e for e in self._runner.quantizers if e.enabled and e._plan.role != "weight"]
        idle = [each._listener for each in others]
        try:
            for each in others:
                vars(each)["_listener"] = lambda x: note(sample(x))
            self._runner.run(self._batches[0], noting)
        finally:
            for each, listener in zip(others, idle, strict=True):
                vars(each)["_listener"] = listener

    def shortcuts(self) -> Shortcuts:
        kinds: dict[tuple[type, type], dict[int, int]] = {}
        for first, second in self._links:
            if self.calls[id(first)] == self.calls[id(second)] == 1:
                kinds.setdefault((type(first), type(second)), {})[id(second)] = id(first)
        right = (each for each in kinds.values() if self.agrees(self._hiding(each), whole=False))
        spent = {second: first for each in right for second, first in each.items()}
        return Shortcuts(
            spent, self.costly, {} if self._overwrites else self._tails, self._overwrites
        )

    def _hiding(self, links: dict[int, int]) -> Around:
        """Gives NaN for a block's result to all but the next."""
        hidden: dict[int, tuple[Tensor, Tensor]] = {}
        firsts = set(links.values())

        def hide(x: Any) -> Any:
            if not is_float(x):
                return x
            # A tensor of its own, for the next to know it by.
            blank = self._runner.blank(x).detach()
            hidden[id(blank)] = blank, x
            return blank

        def hiding(layer: Any, forward: Any, args: Any, kwargs: Any) -> Any:
            if id(layer) in links:
                args, kwargs = mapped(lambda x: hidden.get(id(x), (x, x))[1], (args, kwargs))
                hidden.clear()
            result = forward(*args, **kwargs)
            return mapped(hide, result) if id(layer) in firsts else result

        return hiding


def _floats(value: Any) -> Iterator[Tensor]:
    return filter(is_float, tensors_in(value))


def _checksum(x: Tensor) -> int:
    return zlib.crc32(np.ascontiguousarray(to_array("it", x)).reshape(-1).view(np.uint8).data)


def _merged(orders: list[list[Host]]) -> dict[Host, int]:
    """One order for runs that leave out different layers, as those of experts do."""
    sorter: graphlib.TopologicalSorter[Host] = graphlib.TopologicalSorter()
    for order in orders:
        firsts = list(dict.fromkeys(order))
        for index, host in enumerate(firsts):
            sorter.add(host, *firsts[max(index - 1, 0) : index])
    try:
        merged = list(sorter.static_order())
    except graphlib.CycleError:
        merged = list(dict.fromkeys(itertools.chain(*orders)))
    return {host: index for index, host in enumerate(merged)}


class _Trace:
    """One run."""

    def __init__(self, survey: Survey, is_first: bool) -> None:
        self._survey, self._is_first = survey, is_first
        self._order: list[Host] = []
        # The latest linear layer's input, and until the next host its result.
        self._read: tuple[Tensor, Array] | None = None
        self._added: tuple[Host, _Seen] | None = None
        self._arguments: deque[_Seen] = deque(maxlen=64)
        self._block: list[Any] = []
        self._costly = 0
        # The latest that a replay would keep, each with its checksum, and the latest call.
        self._results: deque[tuple[Tensor, int]] = deque()
        self._latest: tuple[Any, Any] = (None, None)
        # The latest block, which is a call that held a costly one, with its result.
        self._closed: tuple[Any, list[Tensor]] = (None, [])

    def run(self, batch: Any) -> list[Host]:
        self._survey._runner.run(batch, self._around)
        self._check_results(0)
        return self._order

    def _check_results(self, left: int) -> None:
        while len(self._results) > left:
            x, before = self._results.popleft()
            self._survey._overwrites |= _checksum(x) != before

    def _around(self, layer: Any, forward: Any, args: Any, kwargs: Any) -> Any:
        survey, start, first = self._survey, self._costly, len(self._order)
        self._costly += id(layer) in survey.costly
        host, (previous, given) = survey.hosts.get(id(layer)), self._closed
        is_linked = any(x is each for x in _floats((args, kwargs)) for each in given)
        if self._is_first:
            survey.calls[id(layer)] += 1
            for slot, x in arguments(args, kwargs).items():
                if is_float(x):
                    self._arguments.appendleft(self._see(x)._replace(place=(id(layer), slot)))
        if host is not None:
            self._enter(host, first_argument(args, kwargs))
        result = forward(*args, **kwargs)
        if self._is_first:
            seen = [self._see(each) for each in _floats(result)]
            if host is not None and seen:
                survey.results.setdefault(host, seen[0].values)
                self._added = (host, seen[0]) if host.is_linear else None
            if self._costly > start:
                self._results += [(each, _checksum(each)) for each in _floats(result)]
                self._check_results(8)
            self._note_tail(layer if self._costly > start else None, result)
        if id(layer) not in survey.costly and self._costly > start:
            # Users may read a block's result, so only attention's own values are folded through.
            inside = self._order[first:]
            is_one = len({survey._stages[each] for each in inside}) == 1
            self._block = [each.layer for each in inside if is_one and len(inside) > 1]
            for latest in self._order[-1:]:
                survey._stages[latest].closes = True
            self._closed = layer, list(_floats(result))
            survey._links += [(previous, layer)] * (is_linked and self._is_first)
        else:
            self._block.append(layer)
        return result

    def _note_tail(self, layer: Any, result: Any) -> None:
        (child, given), parts = self._latest, result if type(result) is tuple else (result,)
        # Hooks that do anything make another tensor, but a quantizer's does nothing now.
        given = None if hasattr(child, OUTPUT_SLOT) else given
        is_same = [each is given for each in parts if each is not None] == [True]
        if layer is not None and id(child) in self._survey.hosts and is_float(given) and is_same:
            self._survey._tails[id(child)] = mapped(lambda x: x if x is None else ..., result)
        self._latest = layer, result

    def _see(self, x: Tensor) -> _Seen:
        seen = _Seen(tuple(x.shape), sample(x))
        if self._added is not None and self._added[1].shape == seen.shape:
            host, y = self._added
            for each in (each for each in self._arguments if each.shape == seen.shape):
                least = min(np.linalg.norm(y.values), np.linalg.norm(each.values))
                if np.linalg.norm(seen.values - y.values - each.values) < 0.05 * least:
                    self._survey.skips[host], self._added = each.place, None
                    break
        return seen

    def _enter(self, host: Host, x: Any) -> None:
        stages, read, self._added = self._survey._stages, self._read, None
        self._read = (x, sample(x)) if host.is_linear and is_float(x) else None
        if host not in stages:
            # The model may have written to it in between.
            if read and self._read and read[0] is x and np.array_equal(read[1], self._read[1]):
                stages[host] = stages[self._order[-1]]
                stages[host].hosts.append(host)
            else:
                kinds = tuple(map(type, latest := self._block[::-1]))
                stages[host] = Stage([host], [(e, kinds[:n]) for n, e in enumerate(latest)])
        self._order.append(host)
        if self._survey._measures and stages[host].hosts[0] is host and is_float(x):
            self._measure(stages[host], host, x)

    def _measure(self, stage: Stage, host: Host, x: Tensor) -> None:
        geometry = host.geometry
        if (
            geometry is None
            or 0 in x.shape
            or x.shape[geometry.channel_axis] != geometry.in_channels
        ):
            return
        wide = self._survey._runner.primitives.cast(x, "float32")
        rows = wide.moveaxis(geometry.channel_axis, -1).reshape([-1, geometry.in_channels])
        parts = (rows * rows).mean(0), rows.abs().amax(0), rows[:: -(-rows.shape[0] // _ROWS)]
        new = Channels(*(np.array(to_array("it", each)) for each in parts))
        check_finite(host.name, new.energy)
        old = stage.channels or new._replace(energy=np.zeros_like(new.energy))
        stage.channels = Channels(
            old.energy + new.energy, np.fmax(old.largest, new.largest), old.rows
        )
