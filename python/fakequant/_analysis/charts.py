"""Where the marks of the page's charts go, in percent of each chart from its top left corner."""

import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._formats import CodeBook, finfo
from .._scheme import Scheme
from .grid import BINS, axis_for, grid_values
from .rows import Row

# From the worst to the best. Lightness rises all the way, so the order shows without colour.
_RAMP = ((84, 11, 52), (178, 44, 56), (235, 120, 58), (247, 193, 106), (226, 238, 205))
# A ratio above this is of no concern, and would squeeze the others together.
_MOST_DB = 60


class Scale:
    """The span of signal-to-noise ratios that colours and heights show."""

    def __init__(self, rows: Sequence[Row]) -> None:
        ratios = [row.snr_db for row in rows if row.snr_db < math.inf] or [0]
        least, most = min(ratios), min(max(ratios), _MOST_DB)
        step = 5 if most - least < 30 else 10
        self.low = step * math.floor(least / step)
        self.high = max(step * math.ceil(most / step), self.low + step)
        self.ticks = list(range(self.low, self.high + 1, step))

    def share(self, snr_db: float) -> float:
        return min((snr_db - self.low) / (self.high - self.low), 1)

    def colour(self, snr_db: float) -> str:
        stops = np.linspace(0, 1, len(_RAMP))
        channels = (np.interp(self.share(snr_db), stops, each) for each in zip(*_RAMP, strict=True))
        return "#" + "".join(f"{round(each):02x}" for each in channels)


def natural_key(name: str) -> list[Any]:
    """Puts layer 2 before layer 10."""
    parts = re.split(r"([0-9]+)", name)
    return [(len(part), part) if i % 2 else part for i, part in enumerate(parts)]


def bit_ticks(totals: Sequence[Row]) -> list[int]:
    """They span the totals. A few tiny tensors with a scale for each value must not set them."""
    bits = [row.bits_per_value for row in totals]
    low, high = math.floor(min(bits)) - 1, math.ceil(max(bits)) + 1
    step = math.ceil((high - low) / 10)
    return list(range(low, high + step, step))


def _label(value: float) -> str:
    return f"{value:.0f}" if 100 <= abs(value) < 1e5 else f"{value:.3g}"


def histogram(counts: np.ndarray, scheme: Scheme) -> dict[str, Any]:
    """The outline of the bars, the grid over them, and the zones where values are lost."""
    axis, info = axis_for(scheme.format), finfo(scheme.format)

    def place(value: float) -> float:
        if axis.logarithmic:
            value = math.log2(value) if value > 0 else axis.low
        return round(100 * (value - axis.low) / (axis.high - axis.low), 2)

    # Every bar that holds a value shows, since a few outliers may have set the scale.
    heights = 92 * np.sqrt(counts / max(counts.max(), 1)) + 4 * (counts > 0)
    bars = (f"V{100 - each:.1f}H{100 * (i + 1) / BINS:.2f}" for i, each in enumerate(heights))
    values, stride = grid_values(scheme.format)
    least = info.smallest_subnormal or 1
    labels = (least, 1, info.max) if axis.logarithmic else (info.min, 0, info.max)
    zones = [("beyond", 0, place(info.min)), ("beyond", place(info.max), 100)]
    # With zero points, each group has its zero somewhere else.
    if isinstance(scheme.format, CodeBook):
        if 0 in values:
            near = values[max(values.index(0) - 1, 0) : values.index(0) + 2]
            zones.append(("flushed", place(near[0] / 2), place(near[-1] / 2)))
    elif scheme.symmetric:
        zones.append(("flushed", place(-least / 2), place(least / 2)))
    return {
        "outline": "M0 100" + "".join(bars) + "V100Z",
        "grid": "".join(f"M{place(each)} 0V100" for each in values if place(each) > 0),
        "stride": stride,
        "logarithmic": axis.logarithmic,
        "labels": {place(each): _label(each) for each in labels if info.min <= each <= info.max},
        "zones": zones,
    }
