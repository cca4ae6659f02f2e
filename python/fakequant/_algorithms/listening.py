"""Collects the statistics of one stage after another, from the float and the rounded model."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from .._graph.tracing import tensors_in
from .._layers.quantizer import Quantizer
from .._tensors.adapters import Tensor
from .replay import Stream
from .runner import Runner, Stop, are_close, is_float, sample, set_float
from .statistics import Rows, Statistics
from .survey import Stage, Survey, arguments, check_finite, first_argument
from .weights import Host, Weight


class _ReplayError(Exception):
    """The model passes something between its layers that a replay leaves out."""


@dataclass
class _Heard:
    """In one run."""

    rows: dict[Statistics, list[Tensor]] = field(default_factory=dict)
    skip: Tensor = None


class Listening:
    def __init__(self, runner: Runner, survey: Survey, batches: list[Any], is_full: bool) -> None:
        self._runner, self._survey, self._batches, self._is_full = runner, survey, batches, is_full
        shortcuts = survey.shortcuts()
        self._rounded = [Stream(runner, each, shortcuts) for each in batches]
        # Without a refit, the first batch only shows that the replay is right.
        self._floats = [
            Stream(runner, each, shortcuts) for each in batches[: None if is_full else 1]
        ]
        self.finished: set[Host] = set()
        # Those whose result a fold has scaled.
        self.scaled: set[int] = set()
        others = [each for each in runner.quantizers if each._plan.role != "weight"]
        # A graph's hooks count calls, which a replay leaves out.
        self._activations = [each for each in others if each not in runner.points]

    def collect(self, stage: Stage, observers: list[Quantizer]) -> list[Statistics]:
        """`observers` are shown the stage's input."""
        try:
            return self._collect(stage, observers)
        except Exception:
            if not self._floats:
                raise
        # From now on each run is whole. An error that is the model's own comes again.
        self._floats = []
        self._rounded = [Stream(self._runner, each, None) for each in self._batches]
        return self._collect(stage, observers)

    def _collect(self, stage: Stage, observers: list[Quantizer]) -> list[Statistics]:
        primitives, leader = self._runner.primitives, stage.hosts[0]
        weights = [each for host in stage.hosts for each in host.weights]
        groups = [weights] if leader.geometry else [[each] for each in weights]
        statistics = [Statistics(primitives, each, self._is_full) for each in groups]
        rows = Rows(primitives, leader)
        for index, stream in enumerate(self._rounded):
            reference = _Heard()
            if index < len(self._floats):
                set_float(self._activations, True)
                reference = self._hear(
                    self._floats[index], stage, statistics, rows, None, not index
                )
            set_float(self._activations, False)
            heard = self._hear(stream, stage, statistics, rows, observers, False)
            has_skip = reference.skip is not None and heard.skip is not None and not stage.repeats
            drift = reference.skip - heard.skip if has_skip else None
            for seen, calls in heard.rows.items():
                is_routed = seen.weights[0].row.part is not None
                known = iter([] if is_routed else reference.rows.get(seen, []))
                for x in calls:
                    seen.add(x)
                    seen.compare(x, next(known, None), drift)
        for seen in (each for each in statistics if each.count):
            check_finite(leader.name, seen.energy())
        return statistics

    def _hear(
        self,
        stream: Stream,
        stage: Stage,
        statistics: list[Statistics],
        rows: Rows,
        observers: list[Quantizer] | None,
        checks: bool,
    ) -> _Heard:
        """`observers` is None for the float model."""
        survey, heard, primitives = self._survey, _Heard(), self._runner.primitives
        skip = survey.skips.get(stage.hosts[0]) if len(stage.hosts) == 1 else None
        is_rounded, is_exact, called = observers is not None, True, set()

        # Whether the model has no chance to write to what is noted.
        is_last = is_rounded and not stage.repeats and stage.hosts[0].geometry is not None

        def enter(layer: Any, args: Any, kwargs: Any) -> None:
            if (
                skip
                and skip[0] == id(layer)
                and is_float(x := arguments(args, kwargs).get(skip[1]))
            ):
                heard.skip = primitives.cast(x, "float32").clone()
            if survey.place.get(survey.hosts.get(id(layer)), -1) > stage.reach:  # type: ignore[arg-type]
                raise Stop

        def note(seen: Statistics, x: Tensor) -> None:
            if x is not None and 0 not in x.shape:
                heard.rows.setdefault(seen, []).append(x if is_last else x.clone())

        def around(layer: Any, forward: Any, args: Any, kwargs: Any) -> Any:
            host = survey.hosts.get(id(layer))
            if host is None or host not in stage.hosts:
                return forward(*args, **kwargs)
            if not host.geometry:
                with self._runner.framework.products(self._matcher(statistics, note)):
                    result = forward(*args, **kwargs)
            elif host is stage.hosts[0] and is_float(x := first_argument(args, kwargs)):
                note(
                    statistics[0], rows(self._shown(stage, x, observers or []) if is_rounded else x)
                )
            if is_rounded and not stage.repeats:
                if len(stage.hosts) == 1 and host.geometry:
                    stream.stop_in(layer, partial(forward, *args, **kwargs))
                raise Stop
            result = forward(*args, **kwargs) if host.geometry else result
            if checks and host not in called and id(layer) not in self.scaled:
                called.add(host)
                found = next(filter(is_float, tensors_in(result)), None)
                if host in survey.results and not are_close(
                    sample(found), survey.results[host], 0.05
                ):
                    raise _ReplayError
            return result

        def is_final(layer: Any) -> bool | None:
            nonlocal is_exact
            if id(layer) not in survey.costly:
                return None
            is_done = (host := survey.hosts.get(id(layer))) is None or host in self.finished
            if not is_rounded:
                return is_done or host in stage.hosts
            # What follows a layer that is still to be rounded will change too.
            is_exact &= is_done
            return is_exact

        stream.run(
            enter,
            around,
            is_final,
            None if stage.closes or stage.repeats else stage.hosts[-1].layer,
        )
        return heard

    def _shown(self, stage: Stage, x: Tensor, observers: list[Quantizer]) -> Tensor:
        """What the stage's weights multiply."""
        first, *others = (host.input_quantizer for host in stage.hosts)
        for each in observers if 0 not in x.shape else ():
            each._fit((viewed := each._viewed(x)).shape)
            each._observe(viewed, "defer")
        is_alike = first is not None and all(
            e is not None and e._plan == first._plan for e in others
        )
        return first(x) if is_alike else x

    def _matcher(
        self, statistics: list[Statistics], note: Callable[[Statistics, Tensor], None]
    ) -> Callable[[Tensor, Tensor], None]:
        known: dict[int, tuple[Statistics, Weight]] = {}
        for seen in statistics:
            (weight,) = seen.weights
            if len(weight.shape) == 2:
                known[weight.row.weight().data_ptr()] = seen, weight

        def hear(x: Tensor, matrix: Tensor) -> None:
            if matrix.data_ptr() not in known:
                return
            seen, weight = known[matrix.data_ptr()]
            own = weight.row.weight()
            for out_first, view in (True, own.T), (False, own):
                if (view.shape, view.stride()) == (matrix.shape, matrix.stride()):
                    weight.out_first = out_first
                    note(seen, self._runner.primitives.cast(x, "float32")[None])
                    return

        return hear
