"""What `analyze` returns."""

import functools
import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import asdict

from .._io.files import PathLike, atomic_path, destination
from .._io.text import decibels, dimensions, percent, table
from .probe import Probe, Sums
from .report import render
from .rows import Row, row_of, rows_of, skipped_of

_HEADINGS = ("Scheme", "SNR (dB)", "Clipped", "Flushed", "Bits/value")


def _figures(row: Row) -> tuple[str, ...]:
    shares = percent(row.clipped), percent(row.flushed)
    return row.scheme, decibels(row.snr_db), *shares, f"{row.bits_per_value:.3f}"


def check_page_path(path: PathLike) -> None:
    """A slip of the hand must not cost a checkpoint, its index or its configuration."""
    target = destination(path)
    if target.exists() and target.suffix.lower() not in (".html", ".htm"):
        with target.open("rb") as file:
            head = file.read(1024).lstrip().lower()
        if head and not head.startswith(b"<!doctype html"):
            raise ValueError(f"cannot write {path}: it would replace a file that is not a page")


class Analysis:
    """What each scheme does to each tensor. Print it for a table.

    `rows` has one item for each tensor and scheme, the tensor with the lowest signal-to-noise ratio
    under any scheme first. `totals` has one for each scheme, and `skipped` says what was left out.
    """

    def __init__(self, schemes: Iterable[str], probes: Sequence[Probe]) -> None:
        self._probes = sorted((each for each in probes if each.sums), key=Probe.least_snr_db)
        self.schemes = list(schemes)
        self.rows = [row for probe in self._probes for row in rows_of(probe).values()]
        self.totals = [
            row_of(None, label, functools.reduce(Sums.plus, sums))
            for label in self.schemes
            if (sums := [probe.sums[label] for probe in probes if label in probe.sums])
        ]
        self.skipped = [each for probe in probes for each in skipped_of(probe)]

    def __str__(self) -> str:
        parts = []
        if self.rows:
            rows = [(row.tensor or "", dimensions(row.shape), *_figures(row)) for row in self.rows]
            rows += [("(all)", "", *_figures(row)) for row in self.totals]
            parts.append(table([("Tensor", "Shape", *_HEADINGS), *rows], left=3))
        if odd := {row.tensor or "": str(row.non_finite) for row in self.rows if row.non_finite}:
            parts.append(table([("Left out of", "NaN or inf"), *odd.items()], left=1))
        if skipped := [(each.tensor, each.scheme or "all", each.reason) for each in self.skipped]:
            parts.append(table([("Skipped", "Scheme", "Reason"), *skipped], left=3))
        return "\n\n".join(parts)

    def to_json(self) -> str:
        """Strict JSON, in which an infinite `snr_db` is null."""

        def plain(row: Row) -> dict[str, object]:
            return asdict(row) | ({"snr_db": None} if row.snr_db == math.inf else {})

        document = {
            "schemes": self.schemes,
            "rows": [plain(row) for row in self.rows],
            "totals": [plain(row) for row in self.totals],
            "skipped": [asdict(each) for each in self.skipped],
        }
        return json.dumps(document, indent=2, allow_nan=False)

    def save_report(self, path: PathLike, title: str = "Quantization error") -> None:
        """Writes one self-contained HTML page. It replaces a page, but no other kind of file."""
        check_page_path(path)
        with atomic_path(path) as draft:
            draft.write_text(render(title, self._probes, self.totals, self.skipped), "utf-8")
