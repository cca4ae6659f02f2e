"""Choosing a scheme's scales from a stream of tensors."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from . import _checks, _core
from ._forks import fork_safe_lock
from ._scheme import Scheme, SchemeLike, as_scheme
from ._tensors.adapters import Scales, Tensor
from ._tensors.arrays import to_array
from ._tensors.functional import quantize
from ._tensors.lending import Loan, borrow, outside_graphs

# Of pickled histograms. It rises when histogram.h or ChooseBinning changes what a cell means.
_LAYOUT_VERSION = 1
_MOST_BYTES = 4 * 2**30


@dataclass(frozen=True, eq=False)
class Calibrated:
    """What a Calibrator found, as NumPy arrays. A field that does not apply is None."""

    scheme: Scheme
    low: np.ndarray
    """The calibrated bounds, with low <= 0 <= high."""
    high: np.ndarray
    scale: np.ndarray | None = None
    """The step between codes. Paddle's arithmetic has only a range."""
    range: np.ndarray | None = None
    """`high`, for a symmetric scheme."""
    zero_point: np.ndarray | None = None
    tensor_scale: np.ndarray | None = None
    """The only one of the four for a scheme such as nvfp4, whose blocks find their own scales."""

    @property
    def arguments(self) -> dict[str, Any]:
        """For `fake_quantize(x, scheme, **result.arguments)`, and for `quantize` alike."""
        names = Scales._fields if self.range is None else ("range",)
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}


def _solve(scheme: Scheme, low: np.ndarray, high: np.ndarray) -> Calibrated:
    """The scales are those that `quantize` computes for a tensor that just reaches the bounds."""
    per_channel = scheme.axis is not None and not scheme._has_two_levels
    shape = low.shape if per_channel else ()
    result = Calibrated(scheme, low.reshape(shape), high.reshape(shape))
    if scheme._has_two_levels:
        two_levels = Scheme(scheme.format, scale_format=scheme.scale_format)
        return replace(result, tensor_scale=quantize(high, two_levels).tensor_scale)
    by_column = replace(scheme, axis=1) if per_channel else scheme
    range = result.high.copy() if scheme.symmetric else None
    used = quantize(np.stack([low, high]), by_column, range=range, seed=0)
    return replace(result, scale=used.scale, range=range, zero_point=used.zero_point)


class Calibrator:
    """Finds the scales of `scheme` from any number of tensors, in constant memory.

    `method` is "abs_max", "percentile" (by default 99.99), "mse" or "kl". NaN and inf are left out.
    The result does not depend on how the data is ordered, or shared among calibrators that are then
    merged. A calibrator can be pickled, and used from several threads and after a fork.

    The scheme has one scale for the tensor or for each channel, or a tensor scale. Under
    `scale_rule=mean` it takes only "abs_max" and "mse". A channel with no finite value gets the
    range 0. A torch tensor is counted on its GPU, and a Paddle one on the host.

    The state is a histogram of 16 KiB for each channel, or 32 for an asymmetric "percentile", and
    may take 4 GiB in all. "percentile" has 64 bins in each of 32 octaves, and "mse" 128 in each of
    8, for each sign. Fewer than 128 channels share 4096 octaves, so a single range spans all of
    float32. The limit is a power of two, and when it doubles each bin falls wholly inside a new
    one.
    """

    def __init__(
        self, scheme: SchemeLike, method: str = "abs_max", *, percentile: float | None = None
    ) -> None:
        self._scheme = as_scheme(scheme)
        self._native = _core.Calibration.make(
            self._scheme._native,
            _checks.text("method", method),
            None if percentile is None else _checks.real("percentile", percentile),
        )
        # A NumPy array under None, and a tensor under each GPU that has counted.
        self._histograms: dict[object, Tensor] = {}
        self._lock = fork_safe_lock()

    @property
    def scheme(self) -> Scheme:
        return self._scheme

    @property
    def method(self) -> str:
        return self._native.method

    @property
    def percentile(self) -> float | None:
        return self._native.percentile if self.method == "percentile" else None

    @outside_graphs
    def update(self, x: Tensor) -> None:
        """Counts the values of x. If it fails or is interrupted, it counts all of them or none."""
        axis = None if self._scheme._has_two_levels else self._scheme.axis
        loan = borrow(x, axis)
        shape = tuple(self._native.histogram_shape(x.shape))
        if 0 in x.shape:
            return
        if (size := 8 * math.prod(shape)) > _MOST_BYTES:
            raise ValueError(
                f"{self!r} would need {size / 2**30:.1f} GiB for {shape[0]:,} channels, over the "
                f"limit of {_MOST_BYTES // 2**30} GiB; check the axis, use method 'abs_max', or "
                "calibrate some of the channels at a time"
            )
        native = self._native
        if loan.axis != axis:
            moved = replace(self._scheme, axis=loan.axis)
            native = _core.Calibration.make(moved._native, self.method, self.percentile)
        with self._lock:
            self._check_channels("x", shape)
            self._count(loan, native, shape)

    def merge(self, other: "Calibrator") -> None:
        """Adds all that `other` has seen, and leaves `other` as it is."""
        if not isinstance(other, Calibrator):
            raise _checks.wrong_type("other", "a Calibrator", other)
        if other._settings() != self._settings():
            raise ValueError(f"other must have the settings of {self!r}, got {other!r}")
        theirs = other._snapshot()
        if theirs is None:
            return
        with self._lock:
            self._check_channels("other", theirs.shape)
            if None in self._histograms:
                self._native.merge(theirs, self._histograms[None])
            else:
                self._histograms[None] = theirs

    def result(self) -> Calibrated:
        """The scales for the data so far. They are float64 if any of it was, and else float32."""
        with self._lock:
            histograms = self._on_host(copy=False)
            if histograms is None:
                raise ValueError("there is no data to calibrate on: call update first")
            low, high = np.empty((2, len(histograms)))
            dtype = np.float64 if self._native.search(histograms, low, high) else np.float32
        with np.errstate(under="ignore"):
            low, high = (_core.in_default_float_environment(x.astype, dtype) for x in (low, high))
        return _solve(self._scheme, low, high)

    def _settings(self) -> tuple[Scheme, str, float | None]:
        return self._scheme, self.method, self.percentile

    def _check_channels(self, name: str, shape: tuple[int, ...]) -> None:
        for histograms in self._histograms.values():
            if len(histograms) != shape[0]:
                raise ValueError(
                    f"{name} must have the {len(histograms)} channels along axis "
                    f"{self._scheme.axis} that the calibrator has seen, got {shape[0]}"
                )

    def _count(self, loan: Loan, native: _core.Calibration, shape: tuple[int, ...]) -> None:
        histograms = self._histograms.get(loan.gpu)
        if histograms is None:
            histograms = loan.zeros(shape, "int64")
        # One native call makes the whole change, and Python delivers signals only around it.
        _core.histogram(loan.values, native, histograms, loan.queue)
        self._histograms[loan.gpu] = histograms

    def _on_host(self, copy: bool) -> np.ndarray | None:
        total: np.ndarray | None = self._histograms.get(None)
        on_gpus = [each for gpu, each in self._histograms.items() if gpu is not None]
        if total is not None and (copy or on_gpus):
            total = total.copy()
        for histograms in on_gpus:
            if total is None:
                total = np.zeros(histograms.shape, np.int64)
            self._native.merge(to_array("histograms", histograms), total)
        return total

    def _snapshot(self) -> np.ndarray | None:
        with self._lock:
            return self._on_host(copy=True)

    def __getstate__(self) -> tuple[Any, ...]:
        return _LAYOUT_VERSION, self._settings(), self._snapshot()

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        if state[0] != _LAYOUT_VERSION:
            raise ValueError("this Calibrator was pickled by a newer fakequant; upgrade to load it")
        _, (scheme, method, percentile), histograms = state
        Calibrator.__init__(self, scheme, method, percentile=percentile)
        if histograms is not None:
            # Pickle may lend a read-only buffer.
            self._histograms[None] = np.require(histograms, np.int64, ["C", "A", "W"])

    def __repr__(self) -> str:
        tail = "" if self.percentile is None else f", percentile={self.percentile}"
        return f"Calibrator({str(self._scheme)!r}, {self.method!r}{tail})"
