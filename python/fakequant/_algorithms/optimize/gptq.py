"""GPTQ: what a Hessian says about a weight's best values, and about the order of rounding."""

import numpy as np

from ... import _core
from ..._layers.rotation import Rotation
from ..._scheme import Scheme
from ..._tensors.arrays import Array
from ..._tensors.scales import Scales

_PANEL = 96


def _damp(hessian: Array, count: int) -> None:
    """Few rows show correlations that others will not have, so they count for less."""
    share = 0.005 + 2.5 * hessian.shape[1] / count
    energy, diagonal = hessian.diagonal(0, 1, 2), np.arange(hessian.shape[1])
    # Not the mean, since a few channels can have a million times the energy of the rest.
    typical = np.array([[np.median(each[each > 0]) if each.any() else 1] for each in energy])
    hessian[:, diagonal, diagonal] += share * (0.3 * energy + 0.7 * typical)


def _panels(size: int) -> list[slice]:
    return [slice(at, at + _PANEL) for at in range(0, size, _PANEL)]


def _factor(square: Array) -> None:
    """Leaves Cholesky's factor in its place. NumPy's own would take two copies more."""
    for panel in _panels(len(square)):
        at, end = panel.start, panel.stop
        square[at:, panel] -= square[at:, :at] @ square[panel, :at].T
        square[panel, panel], square[panel, end:] = np.linalg.cholesky(square[panel, panel]), 0
        square[end:, panel] = square[end:, panel] @ np.linalg.inv(square[panel, panel]).T


def _substitute(triangle: Array, x: Array, is_lower: bool) -> None:
    """Solves in place, for which NumPy has no routine."""
    for panel in _panels(x.shape[1])[:: 1 if is_lower else -1]:
        known = slice(panel.start) if is_lower else slice(panel.stop, None)
        rest = x[:, panel] - triangle[:, panel, known] @ x[:, known]
        x[:, panel] = np.linalg.inv(triangle[:, panel, panel]) @ rest


class Hessian:
    """Of (groups, inputs, inputs) from `count` rows, in the basis of the rounding."""

    def __init__(self, hessian: Array, count: int, rotation: Rotation | None) -> None:
        """It works inside `hessian`, which can be as large as the rest of a small model."""
        _damp(hessian, count)
        sides, panels = (hessian, hessian.swapaxes(1, 2)), _panels(hessian.shape[1])
        strips = [side[:, panel] for side in sides for panel in panels]
        if rotation is not None:
            unit = rotation.of_array(np.eye(rotation.block))
            for strip in strips:
                strip[...] = (strip.reshape(-1, rotation.block) @ unit).reshape(strip.shape)
        # The last turn's column comes first in a Cholesky factor.
        rising = np.argsort(hessian.diagonal(0, 1, 2), 1, kind="stable")
        for group, square in enumerate(hessian):
            for strip in strips:
                strip[group] = strip[group][:, rising[group]]
            _factor(square)
        roots = hessian.diagonal(0, 1, 2).copy()
        hessian /= roots[:, None]
        # The Hessian in the order of turns is gains' * costs * gains.
        self._gains = hessian[:, ::-1, ::-1].swapaxes(1, 2).astype(np.float32, order="C")
        self._order, self._costs = rising[:, ::-1].copy(), np.square(roots[:, ::-1])
        self._turns = np.argsort(self._order, 1)
        # What an error in each column costs, once later columns have made up for it.
        self.importance: Array = np.take_along_axis(self._costs, self._turns, 1)

    def correction(self, pull: Array) -> Array:
        """What least squares adds to a weight. Both are (groups, outputs, inputs)."""
        groups = np.arange(len(pull))[:, None]
        x = pull.swapaxes(1, 2)[groups, self._order]
        _substitute(self._gains.swapaxes(1, 2), x, is_lower=False)
        x /= self._costs[..., None]
        _substitute(self._gains, x, is_lower=True)
        found: Array = x[groups, self._turns].swapaxes(1, 2)
        return found

    def sweep(self, matrix: Array, scheme: Scheme, scales: Scales) -> Array:
        out = np.empty_like(matrix)
        _core.gptq(matrix, self._order, self._gains, scheme._native, scales, out)
        return out
