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


def _substituted(lower: Array, x: Array) -> Array:
    """The solution for a lower triangular matrix, for which NumPy has no routine."""
    for at in range(0, x.shape[1], _PANEL):
        panel = slice(at, at + _PANEL)
        rest = x[:, panel] - lower[:, panel, :at] @ x[:, :at]
        x[:, panel] = np.linalg.inv(lower[:, panel, panel]) @ rest
    return x


class Hessian:
    """Of (groups, inputs, inputs) from `count` rows, in the basis of the rounding."""

    def __init__(self, hessian: Array, count: int, rotation: Rotation | None) -> None:
        _damp(hessian, count)
        if rotation is not None:
            unit = rotation.of_array(np.eye(rotation.block))
            for _ in range(2):
                hessian = (hessian.reshape(-1, rotation.block) @ unit).reshape(hessian.shape)
                hessian = hessian.swapaxes(1, 2)
        # The last turn's column comes first in a Cholesky factor.
        rising = np.argsort(hessian.diagonal(0, 1, 2), 1, kind="stable")
        ordered = [each.take(at, 0).take(at, 1) for each, at in zip(hessian, rising, strict=True)]
        factor = np.linalg.cholesky(ordered)
        roots = factor.diagonal(0, 1, 2)
        # The Hessian in the order of turns is gains' * costs * gains.
        self._lower = (factor / roots[:, None]).astype(np.float32)
        self._gains = np.ascontiguousarray(self._lower[:, ::-1, ::-1].swapaxes(1, 2))
        self._costs, self._rising, self._ranks = np.square(roots), rising, np.argsort(rising, 1)
        # What an error in each column costs, once later columns have made up for it.
        self.importance: Array = np.take_along_axis(self._costs, self._ranks, 1)

    def correction(self, pull: Array) -> Array:
        """What least squares adds to a weight. Both are (groups, outputs, inputs)."""
        groups = np.arange(len(pull))[:, None]
        x = _substituted(self._lower, pull.swapaxes(1, 2)[groups, self._rising])
        x = _substituted(self._gains, (x / self._costs[..., None])[:, ::-1].astype(np.float32))
        found: Array = x[:, ::-1][groups, self._ranks].swapaxes(1, 2)
        return found

    def sweep(self, matrix: Array, scheme: Scheme, scales: Scales) -> Array:
        order = np.ascontiguousarray(self._rising[:, ::-1], np.int64)
        _core.gptq(matrix, order, self._gains, scheme._native, scales, out := np.empty_like(matrix))
        return out
