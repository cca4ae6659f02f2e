"""Measures one tensor, or one layer's input over many batches, under several schemes."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from .. import _core
from .._formats import finfo
from .._io.entries import Entry
from .._layers.codes import as_matrix
from .._layers.settings import Settings
from .._layers.site import Site
from .._scheme import Scheme, SchemeLike, as_scheme
from .._tensors.adapters import FLOAT_DTYPES
from .._tensors.numpy_adapter import ADAPTER
from .grid import count_on_grid


class Choice(NamedTuple):
    """A scheme as `fake_quantize` reads it, and as `prepare` does."""

    plain: Scheme
    settings: Settings


def _settings(scheme: SchemeLike) -> Settings:
    return Settings.checked(scheme, "dynamic", 1, None)


def labelled(schemes: SchemeLike | Iterable[SchemeLike]) -> dict[str, Choice]:
    """Each distinct scheme, by its text."""
    several = isinstance(schemes, Iterable) and not isinstance(schemes, str)
    given: Any = schemes if several else [schemes]
    chosen = {}
    for each in given:
        choice = Choice(as_scheme(each), _settings(each))
        label = str(choice.plain)
        # The shortest text leaves out the one default that layers do not share.
        if _settings(label).scheme != choice.settings.scheme:
            label += f"{',' if ':' in label else ':'}symmetric=true"
        chosen[label] = choice
    if not chosen:
        raise ValueError("schemes must hold at least one scheme, got none")
    return chosen


class Sums(NamedTuple):
    # The natural logarithms of the sums of squares, which a float may not hold.
    log_signal: float = -math.inf
    log_noise: float = -math.inf
    finite: int = 0
    clipped: int = 0
    flushed: int = 0
    values: int = 0
    bits: int = 0

    def plus(self, other: "Sums") -> "Sums":
        signal, noise = np.logaddexp(self[:2], other[:2]).tolist()
        return Sums(signal, noise, *map(sum, zip(self[2:], other[2:], strict=True)))

    def snr_db(self) -> float:
        if self.log_noise == -math.inf:
            return math.inf
        return 10 * (self.log_signal - self.log_noise) / math.log(10)


def _stored_bits(scheme: Scheme, shape: tuple[int, ...]) -> int:
    code = scheme._native.format.bits
    per_group = finfo(scheme.scale_format).bits + (0 if scheme.symmetric else code)
    tensor_scale = 32 if scheme._has_two_levels else 0
    groups = math.prod(scheme._native.scale_shape(shape))
    return math.prod(shape) * code + groups * per_group + tensor_scale


def values_of(entry: Entry) -> np.ndarray:
    """As the kernels take them."""
    x = entry.load()
    dense: np.ndarray = ADAPTER.dense(x if entry.dtype in FLOAT_DTYPES else x.astype(np.float32))
    return dense


class Probe:
    def __init__(self, name: str) -> None:
        self.name = name
        self.shape: tuple[int, ...] = ()
        self.dtype = ""
        # Why there are no sums, where a scheme has none and was not refused.
        self.reason = "not called"
        # Each by the scheme's label.
        self.schemes: dict[str, Scheme] = {}
        self._views: dict[str, int | None] = {}
        self._sums: dict[str, Sums] = {}
        self.refusals: dict[str, str] = {}
        self.histograms: dict[str, np.ndarray] = {}

    def add_scheme(self, label: str, scheme: Scheme) -> None:
        self.schemes[label] = scheme
        if isinstance(scheme.axis, str):
            self.refusals[label] = f"no axis {scheme.axis!r}: it is not a layer's weight"

    def add_as_prepared(self, label: str, settings: Settings, site: Site, for_paddle: bool) -> None:
        plan = settings.plan(site, for_paddle, owner=self.name)
        self.schemes[label], self._views[label] = as_scheme(plan.scheme), plan.transposed_groups

    @property
    def sums(self) -> dict[str, Sums]:
        return {label: sums for label, sums in self._sums.items() if sums.finite}

    def measure(self, entry: Entry) -> np.ndarray | None:
        """Adds to the sums, and returns the values unless they were skipped."""
        if reason := entry.reason_to_skip():
            self.reason = reason
            if not self._sums:
                self.refusals.clear()  # The one reason serves every scheme.
            return None
        self.shape, self.dtype = entry.shape, entry.dtype
        x = values_of(entry)
        scratch = np.empty_like(x)
        for label, scheme in self.schemes.items():
            if label in self.refusals:
                continue
            viewed = as_matrix(x, self._views.get(label))
            try:
                bits = _stored_bits(scheme, viewed.shape)
            except ValueError as error:
                self.refusals[label] = str(error)
                self._sums.pop(label, None)
                continue
            target = scratch.reshape(viewed.shape)
            sums = Sums(*_core.measure_error(viewed, scheme._native, target), x.size, bits)
            if not sums.finite:
                self.reason = "no finite value"
            self._sums[label] = self._sums.get(label, Sums()).plus(sums)
        return x

    def count(self, x: np.ndarray) -> None:
        """Adds values that were measured to the histograms."""
        for label, sums in self.sums.items():
            viewed = as_matrix(x, self._views.get(label))
            counts = count_on_grid(viewed, self.schemes[label], sums.finite == sums.values)
            self.histograms[label] = self.histograms.get(label, 0) + counts

    def least_snr_db(self) -> float:
        return min((each.snr_db() for each in self.sums.values()), default=math.inf)
