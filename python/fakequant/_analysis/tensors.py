"""Analyzes tensors that have names, one at a time."""

from collections.abc import Iterable, Mapping
from typing import Any

from .. import _checks
from .._scheme import Scheme, SchemeLike
from .entries import Entry, entries_in, leaves
from .probe import Probe, labelled, values_of
from .report import WORST_SHOWN
from .result import Analysis


def tensor_schemes(schemes: SchemeLike | Iterable[SchemeLike]) -> dict[str, Scheme]:
    chosen = labelled(schemes)
    for label, scheme in chosen.items():
        if isinstance(scheme.axis, str):
            raise ValueError(
                f"scheme '{label}' needs an integer axis, since a tensor does not say which of its "
                f"axes is {scheme.axis!r}"
            )
    return chosen


def analyze_entries(
    entries: Iterable[Entry], schemes: Mapping[str, Scheme], *, histograms: bool
) -> Analysis:
    sources = {}
    for entry in entries:
        probe = Probe(entry.name, schemes)
        probe.measure(entry)
        sources[probe] = entry
    analysis = Analysis(schemes, list(sources))
    if histograms:
        # Only now is it known which are the worst, so those are read again.
        for probe in analysis._probes[:WORST_SHOWN]:
            probe.count(values_of(sources[probe]))
    return analysis


def analyze(tensors: Mapping[str, Any], schemes: SchemeLike | Iterable[SchemeLike]) -> Analysis:
    """Measures what `fake_quantize` does to each tensor under each scheme.

    `tensors` is a dict, nested or not, of NumPy arrays or of Paddle or torch tensors, such as a
    model's `state_dict()`.
    """
    if not isinstance(tensors, Mapping):
        raise _checks.wrong_type("tensors", "a dict from names to tensors", tensors)
    entries = entries_in(leaves(tensors))
    if not entries:
        raise ValueError("tensors holds no NumPy array, Paddle tensor or torch tensor")
    return analyze_entries(entries, tensor_schemes(schemes), histograms=True)
