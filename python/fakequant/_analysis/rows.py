"""The rows of an analysis."""

from dataclasses import dataclass

from .probe import Probe, Sums


@dataclass(frozen=True)
class Row:
    """One tensor under one scheme. In a total, the first three fields are None."""

    tensor: str | None
    shape: tuple[int, ...] | None
    dtype: str | None
    scheme: str
    snr_db: float
    """Infinite where the scheme changes nothing."""
    clipped: float
    flushed: float
    """This and `clipped` are shares of the finite values, from 0 to 1."""
    bits_per_value: float
    values: int
    non_finite: int


@dataclass(frozen=True)
class Skipped:
    tensor: str
    scheme: str | None
    """None if the tensor was skipped under every scheme."""
    reason: str


def row_of(probe: Probe | None, scheme: str, sums: Sums) -> Row:
    return Row(
        tensor=probe.name if probe else None,
        shape=probe.shape if probe else None,
        dtype=probe.dtype if probe else None,
        scheme=scheme,
        snr_db=sums.snr_db(),
        clipped=sums.clipped / sums.finite,
        flushed=sums.flushed / sums.finite,
        bits_per_value=sums.bits / sums.values,
        values=sums.values,
        non_finite=sums.values - sums.finite,
    )


def rows_of(probe: Probe) -> dict[str, Row]:
    return {label: row_of(probe, label, sums) for label, sums in probe.sums.items()}


def skipped_of(probe: Probe) -> list[Skipped]:
    if not probe.sums and len(probe.refusals) < len(probe.schemes):
        return [Skipped(probe.name, None, probe.reason)]
    return [Skipped(probe.name, label, reason) for label, reason in probe.refusals.items()]
