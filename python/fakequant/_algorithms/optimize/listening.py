"""Collects the statistics of one stage after another, from the float and the rounded model."""

from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

from ..._graph.tracing import tensors_in
from ..._layers.quantizer import Quantizer
from ..._tensors.adapters import Tensor
from .replay import Stream
from .runner import Runner, Stop, are_close, is_float, sample, set_float
from .statistics import Rows, Skip, Statistics
from .survey import Stage, Survey, arguments, check_finite, first_argument
from .weights import Host

# Folds in half precision move a result by a few hundredths.
_DRIFT = 0.2


class _ReplayError(Exception):
    """The model passes something between its layers that a replay leaves out."""


class Listening:
    def __init__(self, runner: Runner, survey: Survey, batches: list[Any], is_full: bool) -> None:
        self.runner, self.survey, self._batches, self._is_full = runner, survey, batches, is_full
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

    @property
    def replays(self) -> bool:
        return bool(self._floats)

    def collect(self, stage: Stage, observers: list[Quantizer]) -> list[Statistics]:
        """`observers` are shown the stage's input."""
        try:
            return self._collect(stage, observers)
        except Exception:
            if not self._floats:
                raise
        # From now on each run is whole. An error that is the model's own comes again.
        self._floats = []
        self._rounded = [Stream(self.runner, each, None) for each in self._batches]
        return self._collect(stage, observers)

    def _collect(self, stage: Stage, observers: list[Quantizer]) -> list[Statistics]:
        primitives, leader = self.runner.primitives, stage.hosts[0]
        weights = [each for host in stage.hosts for each in host.weights]
        groups = [weights] if leader.geometry else [[each] for each in weights]
        statistics = [Statistics(primitives, each, self._is_full) for each in groups]
        rows = Rows(primitives, leader)
        for index, stream in enumerate(self._rounded):
            reference = _Run(self, stage, statistics, rows)
            if index < len(self._floats):
                set_float(self._activations, True)
                reference.in_float(self._floats[index], checks=not index)
            set_float(self._activations, False)
            (run := _Run(self, stage, statistics, rows)).rounded(stream, observers)
            has_skip = reference.result is not None and run.skip is not None
            skip = Skip(reference.skip, run.skip, reference.result) if has_skip else None
            for seen, calls in run.heard.items():
                is_routed = seen.weights[0].row.part is not None
                known = iter([] if is_routed else reference.heard.get(seen, []))
                for x in calls:
                    seen.add(x, next(known, None), skip)
        for seen in (each for each in statistics if each.count):
            check_finite(leader.name, seen.energy())
        return statistics


class _Run:
    """One batch's way to a stage."""

    def __init__(
        self, listening: Listening, stage: Stage, statistics: list[Statistics], rows: Rows
    ) -> None:
        self._listening, self._survey, self._runner = listening, listening.survey, listening.runner
        self._stage, self._statistics, self._rows = stage, statistics, rows
        self.heard: dict[Statistics, list[Tensor]] = {}
        # What the stage's result is added to, and in float that result.
        self.skip: Tensor = None
        self.result: Tensor = None

    def _host(self, layer: Any) -> Host | None:
        host = self._survey.hosts.get(id(layer))
        return host if host in self._stage.hosts else None

    def _is_finished(self, layer: Any) -> bool:
        host = self._survey.hosts.get(id(layer))
        return host is None or host in self._listening.finished

    def _enter(self, layer: Any, args: Any, kwargs: Any) -> None:
        survey, stage = self._survey, self._stage
        at, slot = survey.skips.get(stage.hosts[0], (None, 0))
        if (
            at == id(layer)
            and not stage.repeats
            and is_float(x := arguments(args, kwargs).get(slot))
        ):
            self.skip = self._runner.primitives.cast(x, "float32").clone()
        host = survey.hosts.get(id(layer))
        if host is not None and survey.place.get(host, -1) > stage.reach:
            raise Stop

    def _note(self, seen: Statistics, x: Tensor, *, copies: bool = True) -> None:
        """A model that goes on may write to x."""
        if x is not None and 0 not in x.shape:
            self.heard.setdefault(seen, []).append(x.clone() if copies else x)

    def in_float(self, stream: Stream, checks: bool) -> None:
        stage, expected = self._stage, dict(self._survey.results) if checks else {}

        def around(layer: Any, forward: Any, args: Any, kwargs: Any) -> Any:
            if (host := self._host(layer)) is None:
                return forward(*args, **kwargs)
            if host.geometry and host is stage.hosts[0]:
                self._note(self._statistics[0], self._rows(first_argument(args, kwargs)))
            with nullcontext() if host.geometry else self._products():
                result = forward(*args, **kwargs)
            if self.skip is not None:
                self.result = self._runner.primitives.cast(result, "float32").clone()
            if host in expected and id(layer) not in self._listening.scaled:
                found = sample(next(filter(is_float, tensors_in(result))))
                if not are_close(found, expected.pop(host), _DRIFT):
                    raise _ReplayError
            return result

        last = None if stage.closes or stage.repeats else stage.hosts[-1].layer
        stream.run(self._enter, around, lambda e: self._is_finished(e) or bool(self._host(e)), last)

    def rounded(self, stream: Stream, observers: list[Quantizer]) -> None:
        stage, is_exact = self._stage, True

        def around(layer: Any, forward: Any, args: Any, kwargs: Any) -> Any:
            call = partial(forward, *args, **kwargs)
            if (host := self._host(layer)) is None:
                return call()
            if not host.geometry:
                with self._products():
                    result = call()
                if stage.repeats:
                    return result
                raise Stop
            x = self._shown(first_argument(args, kwargs), observers)
            self._note(self._statistics[0], self._rows(x), copies=stage.repeats)
            if stage.repeats:
                return call()
            if len(stage.hosts) == 1:
                stream.resume_with(layer, call)
            raise Stop

        def is_final(layer: Any) -> bool:
            # What follows a layer that is still to be rounded will change too.
            nonlocal is_exact
            is_exact &= self._is_finished(layer)
            return is_exact

        stream.run(self._enter, around, is_final)

    def _shown(self, x: Tensor, observers: list[Quantizer]) -> Tensor:
        """What the stage's weights multiply."""
        if not is_float(x) or 0 in x.shape:
            return None
        for each in observers:
            each._fit((viewed := each._viewed(x)).shape)
            each._observe(viewed, "defer")
        first, *others = (host.input_quantizer for host in self._stage.hosts)
        if first is None or any(each is None or each._plan != first._plan for each in others):
            return x
        return first(x)

    def _products(self) -> AbstractContextManager[Any]:
        """For a layer whose own code multiplies its weights. They are known by their memory."""
        matrices = ((each, each.weights[0].row.weight()) for each in self._statistics)
        known = {own.data_ptr(): (seen, own) for seen, own in matrices if own.ndim == 2}

        def hear(x: Tensor, matrix: Tensor) -> None:
            seen, own = known.get(matrix.data_ptr(), (None, matrix))
            for out_first, view in (True, own.T), (False, own):
                if seen and (view.shape, view.stride()) == (matrix.shape, matrix.stride()):
                    seen.weights[0].out_first = out_first
                    return self._note(seen, self._runner.primitives.cast(x, "float32")[None])

        return self._runner.framework.products(hear)
