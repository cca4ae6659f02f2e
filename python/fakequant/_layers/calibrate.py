"""Collects what each quantizer is shown, and starts its observer from the range that suits it."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from .._adapters import Tensor
from .._calibrator import Calibrator
from .._files import Array
from .._scheme import as_scheme
from .quantizer import find_quantizers
from .ranges import Ranges, all_or_nothing, clear, naming, start_from, with_state
from .settings import Plan


@dataclass
class _Evidence:
    """What one quantizer has been shown. It can travel between ranks."""

    # None for "abs_max", which needs only `largest`, and so serves blocks too.
    calibrator: Calibrator | None
    # The observer's `pending` at the end.
    largest: Array

    def merge(self, other: "_Evidence") -> None:
        self.largest = np.maximum(self.largest, other.largest)
        if self.calibrator is not None and other.calibrator is not None:
            self.calibrator.merge(other.calibrator)

    def ranges(self) -> Ranges:
        extremes = self.largest
        seen = np.atleast_2d(extremes)[0] >= 0
        if not seen.any():
            raise ValueError("it was given no finite value")
        if self.calibrator is not None:
            result = self.calibrator.result()
            sides = [result.high] if result.scheme.symmetric else [result.high, -result.low]
            extremes = np.reshape(sides, extremes.shape)
        return Ranges(extremes, seen)


class Calibration:
    """One call of `calibrate`."""

    def __init__(
        self,
        named_layers: list[tuple[str, Any]],
        method: str,
        weight_method: str,
        percentile: float | None,
    ) -> None:
        # Refuses bad options before any batch is used up.
        self._method = Calibrator("int8", method).method
        try:
            self._weight_method = Calibrator("int8", weight_method).method
        except (TypeError, ValueError) as error:
            raise type(error)(f"weight_method: {error}") from None
        taker = weight_method if self._weight_method == "percentile" else method
        self._percentile = Calibrator("int8", taker, percentile=percentile).percentile
        self._quantizers = list(find_quantizers(named_layers).values())
        stateful = with_state(named_layers)
        self._targets = {name: each for name, each in stateful.items() if not each.frozen}
        if stateful and not self._targets:
            raise ValueError(
                "nothing to calibrate: every range is frozen; call freeze_observers(model, False)"
            )
        if not self._targets:
            raise ValueError(
                "nothing to calibrate: every quantizer is dynamic, so it finds its range anew on "
                "each call. To keep a range, choose another observer, such as 'moving_average'."
            )
        self._calibrators: dict[str, Calibrator | None] = {}

    def _calibrator(self, plan: Plan) -> Calibrator | None:
        method = self._weight_method if plan.role == "weight" else self._method
        if method == "abs_max":
            return None
        if plan.given != "tensor_scale" and as_scheme(plan.scheme).block is not None:
            raise ValueError(f"a range for each block takes the method 'abs_max', got {method!r}")
        percentile = self._percentile if method == "percentile" else None
        return Calibrator(plan.evaluation_scheme, method, percentile=percentile)

    def _hear(self, name: str, x: Tensor) -> None:
        quantizer = self._targets[name]
        plan, is_first = quantizer._plan, name not in self._calibrators
        # A weight is the same in every batch.
        if plan.observer == "dynamic" or 0 in x.shape or (plan.role == "weight" and not is_first):
            return
        with naming("calibrate", name):
            x = quantizer._viewed(x)
            if is_first:
                self._calibrators[name] = self._calibrator(plan)
                quantizer._fit(x.shape)
                clear(quantizer)
            quantizer._observe(x, "defer")
            if (calibrator := self._calibrators[name]) is not None:
                calibrator.update(x)

    @contextmanager
    def _listening(self) -> Iterator[None]:
        try:
            for quantizer in self._quantizers:
                quantizer._listener = lambda x: None
            for name, quantizer in self._targets.items():
                quantizer._listener = partial(self._hear, name)
            yield
        finally:
            for quantizer in self._quantizers:
                vars(quantizer).pop("_listener", None)

    def _merged(self, ranks: Iterable[dict[str, _Evidence]]) -> dict[str, _Evidence]:
        merged: dict[str, _Evidence] = {}
        for rank in ranks:
            for name, evidence in rank.items():
                if merged.setdefault(name, evidence) is not evidence:
                    merged[name].merge(evidence)
        return merged

    def _report_missed(self, reached: Iterable[str]) -> None:
        # A Paddle quanter that turned out to be a weight's is dynamic, and has nothing to miss.
        waiting = [name for name, each in self._targets.items() if each._keeps_range()]
        missed = [name or "the layer" for name in waiting if name not in reached]
        if len(missed) == len(waiting):
            raise ValueError(
                "nothing to calibrate: the batches reached no layer that keeps a range"
            )
        if missed:
            warnings.warn(
                f"the batches never reached {', '.join(missed)}, whose ranges stay as they were",
                stacklevel=4,
            )

    def _report_idle_methods(self, reached: Iterable[str]) -> None:
        is_weight = {self._targets[name]._plan.role == "weight" for name in reached}
        if self._weight_method != "abs_max" and True not in is_weight:
            warnings.warn(
                f"weight_method={self._weight_method!r} had no effect: every weight's range is "
                "dynamic or frozen. Prepare with a weight_observer, such as 'learned'.",
                stacklevel=4,
            )
        if self._method != "abs_max" and is_weight == {True} and self._weight_method == "abs_max":
            warnings.warn(
                f"method={self._method!r} had no effect: it is for activations, and only weights "
                "were calibrated. They take weight_method.",
                stacklevel=4,
            )

    def run(self, feed: Callable[[], None], gather: Callable[[Any], list[Any]]) -> None:
        """`feed` runs the model on the batches, and `gather` lists a value from every rank."""
        with all_or_nothing(self._quantizers):
            with self._listening():
                feed()
            own = {
                name: _Evidence(calibrator, self._targets[name]._read_state()["pending"])
                for name, calibrator in self._calibrators.items()
            }
            merged = self._merged(gather(own))
            self._report_missed(merged)
            self._report_idle_methods(merged)
            for name, evidence in merged.items():
                with naming("calibrate", name):
                    start_from(self._targets[name], evidence.ranges())
