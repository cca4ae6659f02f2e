"""Analyzes tensors that have names, one at a time."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from .. import _checks
from .._io.entries import Entry, entry_of, leaves
from .._scheme import SchemeLike
from .._tensors.arrays import is_tensor
from .probe import Choice, Probe, labelled, values_of
from .report import WORST_SHOWN
from .result import Analysis
from .weights import identify


def probes_for(entries: Sequence[Entry], schemes: Mapping[str, Choice]) -> dict[Probe, Entry]:
    """Each set to round its tensor as `prepare` would, if that is a layer's weight."""
    sources = identify(entries)
    is_model = any(each.site for each in sources)
    for label, choice in schemes.items():
        if isinstance(choice.plain.axis, str) and not is_model:
            raise ValueError(
                f"scheme '{label}' needs an integer axis, since no tensor is named as a layer's "
                "weight, such as 'fc.weight'"
            )
    probes = {}
    for entry, site, for_paddle in sources:
        probe = Probe(entry.name)
        for label, (plain, settings) in schemes.items():
            if site:
                probe.add_as_prepared(label, settings, site, for_paddle)
            else:
                probe.add_scheme(label, settings.scheme if is_model else plain)
        probes[probe] = entry
    return probes


def run_probes(
    probes: Iterable[tuple[Probe, Entry]], labels: Iterable[str], *, histograms: bool
) -> Analysis:
    sources = {}
    for probe, entry in probes:
        probe.measure(entry)
        sources[probe] = entry
    analysis = Analysis(labels, list(sources))
    if histograms:
        # Only now is it known which are the worst, so those are read again.
        for probe in analysis._probes[:WORST_SHOWN]:
            probe.count(values_of(sources[probe]))
    return analysis


def analyze(tensors: Mapping[str, Any], schemes: SchemeLike | Iterable[SchemeLike]) -> Analysis:
    """Measures what each scheme does to each tensor.

    `tensors` is a dict, nested or not, of NumPy arrays or of Paddle or torch tensors, such as a
    model's `state_dict()`. Those named as a layer's weight are rounded as `prepare` rounds them.

    Tensors that are not dense floats with a finite value, and quantizers' state, are listed as
    skipped.
    """
    if not isinstance(tensors, Mapping):
        raise _checks.wrong_type("tensors", "a dict from names to tensors", tensors)
    entries = [entry_of(name, leaf) for name, leaf in leaves(tensors) if is_tensor(leaf)]
    if not entries:
        raise ValueError("tensors holds no NumPy array, Paddle tensor or torch tensor")
    chosen = labelled(schemes)
    return run_probes(probes_for(entries, chosen).items(), chosen, histograms=True)
