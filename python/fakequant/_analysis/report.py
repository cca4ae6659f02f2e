"""Fills in the page."""

from collections.abc import Sequence
from pathlib import Path

from .._io import text
from . import charts
from .probe import Probe
from .rows import Row, Skipped, rows_of

# How many tensors get histograms.
WORST_SHOWN = 5


def render(
    title: str, probes: Sequence[Probe], totals: Sequence[Row], skipped: Sequence[Skipped]
) -> str:
    """`probes` are those that have sums, worst first."""
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    filters = text.printable, text.decibels, text.percent, text.dimensions, charts.histogram
    environment.filters.update({each.__name__: each for each in filters})
    tensors = [(probe, rows_of(probe)) for probe in probes]
    ranked = [(place, *each) for place, each in enumerate(tensors)]
    rows = [row for _, by_scheme in tensors for row in by_scheme.values()]
    return environment.get_template("report.html").render(
        title=title,
        totals=totals,
        skipped=skipped,
        rows=rows,
        worst_first=tensors,
        by_name=sorted(ranked, key=lambda each: charts.natural_key(each[1].name)),
        worst=tensors[:WORST_SHOWN],
        scale=charts.Scale(rows),
        bit_ticks=charts.bit_ticks(totals) if totals else [],
    )
