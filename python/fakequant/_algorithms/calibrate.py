"""Collects what each quantizer is shown, and starts its observer from the range that suits it."""

import warnings
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Generic, TypeVar

import numpy as np

from .._calibrator import Calibrator
from .._graph.biases import BiasCorrection, set_shifts
from .._graph.runtime import graphs_in
from .._io.files import PathLike
from .._layers.quantizer import Quantizer
from .._layers.ranges import Ranges, all_or_nothing, clear, naming, start_from
from .._layers.settings import Plan
from .._model.batches import Forward, run_batches
from .._model.prepare import Models
from .._model.sites import distinct
from .._scheme import as_scheme
from .._tensors.adapters import Tensor
from .._tensors.arrays import Array, to_array
from . import calibration_file

_Model = TypeVar("_Model")
_Layer = TypeVar("_Layer")


@dataclass
class _Evidence:
    """What one quantizer has been shown. It can travel between ranks."""

    # Empty for "abs_max", which needs only `largest`, and so serves blocks too. Two for a method
    # that takes one side of 0 at a time.
    calibrators: list[Calibrator]
    is_weight: bool
    # The observer's `pending` at the end.
    largest: Array = field(init=False)

    def update(self, x: Tensor) -> None:
        for side, calibrator in enumerate(self.calibrators):
            calibrator.update(-x if side else x)

    def merge(self, other: "_Evidence") -> None:
        self.largest = np.maximum(self.largest, other.largest)
        for ours, theirs in zip(self.calibrators, other.calibrators, strict=True):
            ours.merge(theirs)

    def ranges(self) -> Ranges:
        extremes = self.largest
        seen = np.atleast_2d(extremes)[0] >= 0
        if not seen.any():
            raise ValueError("it was given no finite value")
        sides = []
        for result in (each.result() for each in self.calibrators):
            sides += [result.high] if result.scheme.symmetric else [result.high, -result.low]
        return Ranges(np.reshape(sides, extremes.shape) if sides else extremes, seen)


class _FailedElsewhereError(RuntimeError):
    """Another rank has failed, and takes part in no further collective."""


def _unless_failed(ranks: list[Any]) -> list[Any]:
    for index, rank in enumerate(ranks):
        if isinstance(rank, str):
            raise _FailedElsewhereError(
                f"calibrate failed on rank {index} of the group, with {rank}"
            )
    return ranks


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
        self._quantizers = distinct(named_layers)
        clips = self._weight_method != "abs_max"
        stateful = {
            name: each
            for name, each in self._quantizers.items()
            if each._observer_if(held=clips or each._held) != "dynamic" and not each._pins
        }
        self._targets = {name: each for name, each in stateful.items() if not each.frozen}
        if stateful and not self._targets:
            raise ValueError(
                "nothing to calibrate: every range is frozen; call freeze_observers(model, False)"
            )
        if not self._targets:
            raise ValueError(
                "nothing to calibrate: every quantizer is dynamic, so it finds its range anew on "
                "each call, or pinned. Give weights a weight_method such as 'mse', or give "
                "activations another observer, such as 'moving_average'."
            )
        self._evidence: dict[str, _Evidence] = {}
        self._is_repeating = False
        self._biases = {each: BiasCorrection(each) for each in graphs_in(named_layers).values()}

    def goes_on(self, gather: Callable[[Any], list[Any]], has_batch: bool) -> bool:
        self._is_repeating = not has_batch
        return any(_unless_failed(gather(has_batch)))

    def learned_on_ranks(self) -> list[Quantizer]:
        """Those that were calibrated, and that differ between ranks which did not pool batches."""
        reached = (self._targets[name] for name in self._evidence)
        learned = (each for each in reached if each._observer == "learned")
        return [each for each in learned if each._plan.role != "weight" and each._ranks() > 1]

    def _calibrators(self, plan: Plan) -> list[Calibrator]:
        argument = "weight_method" if plan.role == "weight" else "method"
        method = self._weight_method if plan.role == "weight" else self._method
        scheme = as_scheme(plan.evaluation_scheme)
        if method == "abs_max":
            return []
        if plan.given != "tensor_scale" and scheme.block is not None:
            raise ValueError(
                f"a range for each block takes the {argument} 'abs_max', got {method!r}. "
                "optimize searches the scales of a weight's blocks."
            )
        if method == "kl" and not scheme.symmetric and plan.lowest == 0:
            one_side = replace(scheme, symmetric=True, scale_rule=None)
            return [Calibrator(one_side, method) for _ in range(2)]
        percentile = self._percentile if method == "percentile" else None
        return [Calibrator(scheme, method, percentile=percentile)]

    def _hear(self, name: str, x: Tensor) -> None:
        quantizer = self._targets[name]
        is_weight, is_first = quantizer._plan.role == "weight", name not in self._evidence
        # A weight is the same in every batch.
        if self._is_repeating or 0 in x.shape or (is_weight and not is_first):
            return
        with naming("calibrate", name):
            x = quantizer._viewed(x)
            if is_first:
                if is_weight and self._weight_method != "abs_max":
                    quantizer._hold(True)
                if not quantizer._keeps_range():
                    return
                self._evidence[name] = _Evidence(self._calibrators(quantizer._plan), is_weight)
                quantizer._fit(x.shape)
                clear(quantizer)
            quantizer._observe(x, "defer")
            self._evidence[name].update(x)

    @contextmanager
    def _listening(self) -> Iterator[None]:
        try:
            for quantizer in self._quantizers.values():
                quantizer._listener = lambda x: None
            for name, quantizer in self._targets.items():
                quantizer._listener = partial(self._hear, name)
            yield
        finally:
            for quantizer in self._quantizers.values():
                vars(quantizer).pop("_listener", None)

    def _merged(self, ranks: Iterable[dict[str, _Evidence]]) -> dict[str, _Evidence]:
        merged: dict[str, _Evidence] = {}
        for rank in ranks:
            for name, evidence in rank.items():
                # A weight is the same on every rank, and counts once.
                if merged.setdefault(name, evidence) is not evidence and not evidence.is_weight:
                    merged[name].merge(evidence)
        first: dict[int, _Evidence] = {}
        for name, evidence in merged.items():
            # Those that share a range find it from the data of all.
            if peers := self._targets[name]._peers:
                merged[name] = first.setdefault(id(peers[0].quantizer), evidence)
                if merged[name] is not evidence:
                    merged[name].merge(evidence)
        return merged

    def _report_missed(self, reached: Collection[str]) -> None:
        # A Paddle quanter that turned out to be a weight's is dynamic, and has nothing to miss.
        waiting = [name for name, each in self._targets.items() if each._keeps_range()]
        missed = [name or "the layer" for name in waiting if name not in reached]
        if not reached:
            raise ValueError(
                "nothing to calibrate: the batches reached no layer that keeps a range"
            )
        if missed:
            warnings.warn(
                f"the batches never reached {', '.join(missed)}, whose ranges stay as they were",
                stacklevel=4,
            )

    def _refuse_idle_methods(self, merged: dict[str, _Evidence]) -> None:
        is_weight = {each.is_weight for each in merged.values()}
        if self._weight_method != "abs_max" and True not in is_weight:
            raise ValueError(
                f"weight_method={self._weight_method!r} applies to no layer: the batches reached "
                "no weight that is quantized and not frozen"
            )
        if self._method != "abs_max" and is_weight == {True} and self._weight_method == "abs_max":
            raise ValueError(
                f"method={self._method!r} applies to no layer: it is for activations, and only "
                "weights keep a range. They take weight_method."
            )

    def _collect(self, feed: Callable[[], None]) -> dict[str, _Evidence]:
        with self._listening(), ExitStack() as stack:
            for correction in self._biases.values():
                stack.enter_context(correction.listening())
            feed()
        for name, evidence in self._evidence.items():
            evidence.largest = np.array(to_array(name, self._targets[name].pending), np.float32)
        return self._evidence

    def run(self, feed: Callable[[], None], gather: Callable[[Any], list[Any]]) -> None:
        """`feed` runs the model on the batches, and `gather` lists a value from every rank."""
        with all_or_nothing(self._quantizers.values()):
            try:
                own = self._collect(feed)
            except _FailedElsewhereError:
                raise
            except Exception as error:
                # The other ranks would wait for this one for ever.
                gather(f"{type(error).__name__}: {error}")
                raise
            merged = self._merged(_unless_failed(gather(own)))
            self._report_missed(merged)
            self._refuse_idle_methods(merged)
            for name, evidence in merged.items():
                quantizer = self._targets[name]
                with naming("calibrate", name):
                    ranges = evidence.ranges()
                    # Holding 0 would keep a layer that starts from zeros from ever learning.
                    clips = bool(evidence.calibrators and ranges.extremes.any())
                    quantizer._hold(quantizer._holds(clips))
                    if quantizer._observer != "dynamic":
                        start_from(quantizer, ranges)
            for graph, shifts in [(g, each.shifts(gather)) for g, each in self._biases.items()]:
                set_shifts(graph, shifts)


class Calibrating(Generic[_Layer]):
    """The public functions, for one framework."""

    def __init__(self, models: Models[_Layer]) -> None:
        self._models = models

    def calibrate(
        self,
        model: _Model,
        batches: Iterable[Any],
        method: str = "abs_max",
        *,
        percentile: float | None = None,
        weight_method: str = "abs_max",
        forward: Forward | None = None,
        progress: bool = True,
        process_group: Any = None,
    ) -> _Model:
        """Sets the model's ranges from data, and returns the model. Training goes on from them.

        It holds those of a method that clips, unless they are learned. The model runs in float, in
        evaluation mode. Frozen ranges stay. With a target it also corrects biases for the mean
        error of the rounded weights. After an error or Ctrl-C the model is unchanged.

        It reads `batches` once, and runs uncompiled, so neither old ranges nor the order matters.
        It takes a prepared model, your own `FakeQuantize` layers, and Paddle's quanters and
        observers. A layer that no batch reaches stays, with a warning.

        Training leaves a held range alone, since following the abs-max would undo it. Another
        `calibrate` replaces it, and `freeze_observers(model, False)` frees it. Zeros are not held.
        With a `weight_method` other than "abs_max", a "dynamic" weight keeps its calibrated range.

        For NVFP4 it sets the tensor's scale, and other blocks take only "abs_max". For an
        asymmetric unsigned scheme, "kl" takes each side of 0 alone.

        Args:
            batches: Each is a tensor, a NumPy array, a dict of keyword arguments, or a tuple or
                list whose first item is one of those, such as (images, labels).
            method: "abs_max", "percentile", "mse" or "kl", as for `fakequant.Calibrator`.
            percentile: For the method of that name. The default is 99.99.
            weight_method: The same, for weights.
            forward: Called as `forward(model, batch)`, for batches of any other kind.
            progress: Whether to show a progress bar.
            process_group: If given, its ranks pool their batches and get the same ranges. The
                default is none, or all that share a sharded model.
        """
        framework, named = self._models.framework, self._models.named_layers(model)
        framework.onload(named)
        calibration = Calibration(named, method, weight_method, percentile)
        shards = framework.shard_groups(model)
        groups = shards if process_group is None else [process_group]

        def gather(own: Any) -> list[Any]:
            found = [own]
            for group in groups:
                found = [each for rank in framework.gather(found, group) for each in rank]
            return found

        goes_on = partial(calibration.goes_on, gather) if shards else bool
        options: dict[str, Any] = {"forward": forward, "progress": progress, "goes_on": goes_on}
        calibration.run(
            lambda: run_batches(framework, model, batches, title="Calibrating", **options), gather
        )
        learned = [] if groups else calibration.learned_on_ranks()
        if learned and self._models.has_replicas(named):
            for each in learned:
                each._started_alone = True
        return model

    def save_calibration(self, model: _Layer, path: PathLike) -> None:
        """Writes the model's ranges to one safetensors file, whole or not at all."""
        calibration_file.save(self._models.stored_layers(model), path)

    def load_calibration(self, model: _Model, path: PathLike) -> _Model:
        """Sets the model's ranges from a file as `calibrate` would, and returns the model.

        It sets frozen ones too. The model may have other observers, be in the other framework or
        never have run, but its layers' names, schemes and channels must agree.

        Raises:
            ValueError: The file is damaged, or does not fit a layer. The model is then unchanged.
        """
        calibration_file.load(self._models.stored_layers(model), path)
        return model
