"""The scales that an engine gets, from those that the observers have found."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .. import _core
from .._layers.codes import observed_scales, scheme_of
from .._layers.quantizer import Quantizer
from .plan import GraphPlan, Point

# For a tensor that has only been 0.
_LEAST_SCALE = 2.0**-40
# A scale shrinks in steps of _NUDGE, by 1.6% at most.
_NUDGE, _TRIES = 2.0**-20, 2**14


class Grid(NamedTuple):
    """As CodeGrid in C++. Signed codes have 128 added."""

    scale: float
    zero_point: int
    low: int = 0
    high: int = 255

    def value(self, code: int) -> float:
        return float(np.float32(code - self.zero_point) * np.float32(self.scale))

    def within(self, is_positive: bool, limit: float | None) -> "Grid":
        """The codes whose values an activation leaves as they are."""
        high = self.high
        while limit is not None and self.value(high) > np.float32(limit):
            high -= 1
        return self._replace(low=self.zero_point if is_positive else self.low, high=high)


# An operand's grid, or None for the one that is being chosen.
_Operand = Grid | None


@functools.lru_cache(maxsize=4096)
def _nudged(
    grid: Grid,
    adds: tuple[tuple[_Operand, _Operand, _Operand], ...],
    means: tuple[tuple[_Operand, _Operand, int], ...],
) -> Grid:
    """The nearest grid on which the model's own float operators give the engine's codes."""
    for step in range(_TRIES):
        own = grid._replace(scale=float(np.float32(grid.scale * (1 - step * _NUDGE))))
        if all(_core.mean_is_exact(x or own, n, y or own) for x, y, n in means) and all(
            _core.add_is_exact(a or own, b or own, total or own) for a, b, total in adds
        ):
            return own
    # A mean of thousands of values always comes near some tie.
    return _nudged(grid, adds, ()) if means else grid


def _observed(quantizer: Quantizer, points: list[Point]) -> Grid:
    scales, scheme = observed_scales(quantizer), scheme_of(quantizer)
    zero = -scheme._native.format.min if scheme.symmetric else scales.zero_point.item()
    grid = Grid(max(scales.scale.item(), _LEAST_SCALE), int(zero))
    limit = max(math.inf if each.limit is None else each.limit for each in points)
    if grid.value(255) > limit:
        # So that the last code is of use, and the activation can be left out.
        scale = np.float32(limit / (255 - grid.zero_point))
        grid = grid._replace(scale=float(np.nextafter(scale, np.float32(0))))
    return grid


def find_grids(plan: GraphPlan, quantizers: Sequence[Quantizer]) -> dict[int, Grid]:
    """By group, from the quantizer of each point."""
    members: dict[int, list[Point]] = {}
    for point in plan.points:
        members.setdefault(point.group, []).append(point)
    grids: dict[int, Grid] = {}
    for group, points in members.items():
        # Each condition falls to the last of its groups.
        adds = [tuple(map(grids.get, each)) for each in plan.adds if max(each) == group]
        means = [(grids.get(x), grids.get(y), n) for x, y, n in plan.means if max(x, y) == group]
        grid = _observed(quantizers[group], points)
        # Or the engine's conversion to int32 could overflow.
        least = max((e.scale for add in adds for e in add if e), default=0) * 2.0**-14
        grid = grid._replace(scale=max(grid.scale, least))
        grids[group] = _nudged(grid, tuple(adds), tuple(means))
    return grids
