"""Sums over a layer's inputs, on the model's device."""

from typing import NamedTuple

import numpy as np

from ..._graph.evaluation import with_tensors
from ..._graph.primitives import Primitives
from ..._layers.codes import from_matrix
from ..._tensors.adapters import Tensor
from ..._tensors.arrays import Array, dtype_name, to_array
from .runner import is_float
from .weights import Host, Weight

# A symmetric product is made in strips of about this width, and only on one side of its diagonal.
_STRIP = 192


class Rows:
    """Turns a layer's input into the (groups, rows, columns) that its matrix multiplies."""

    def __init__(self, primitives: Primitives, host: Host) -> None:
        self._primitives, self._host = primitives, host
        self._identity: Tensor = None

    def __call__(self, x: Tensor) -> Tensor:
        """None if there are none."""
        geometry, primitives = self._host.geometry, self._primitives
        assert geometry is not None
        if (
            not is_float(x)
            or 0 in x.shape
            or x.shape[geometry.channel_axis] != geometry.in_channels
        ):
            return None
        if geometry.groups is None:
            return primitives.cast(x, "float32").reshape([1, -1, geometry.in_channels])
        # With this weight the layer gives its own patches, whatever its padding, stride and layout.
        shape, groups = list(self._host.weights[0].shape), geometry.groups
        columns = int(np.prod(shape)) // geometry.out_channels
        if self._identity is None:
            shape[not geometry.out_first] = columns * (groups if geometry.out_first else 1)
            eye = np.tile(np.eye(columns, dtype=np.float32), (groups, 1))
            eye = from_matrix(eye, tuple(shape), 0 if geometry.out_first else groups)
            self._identity = primitives.cast(primitives.tensor(eye, x), dtype_name(x))
        with primitives.exactly():
            patches = with_tensors(self._host.layer, self._identity, None, x)
        patches = primitives.cast(patches, "float32").moveaxis(geometry.channel_axis, -1)
        return patches.reshape([-1, groups, columns]).moveaxis(0, 1)


def _plus(total: Tensor, new: Tensor) -> Tensor:
    return new if total is None else total.add_(new)


class Skip(NamedTuple):
    """What a layer's result is added to in each model, and that result in the float one."""

    reference: Tensor
    rounded: Tensor
    result: Tensor


class Statistics:
    """Of the inputs X that the rounded model gives some weights, and the float model's F."""

    def __init__(self, primitives: Primitives, weights: list[Weight], is_full: bool) -> None:
        """Unless `is_full`, it keeps only each channel's energy."""
        self._primitives, self.weights, self._is_full = primitives, weights, is_full
        self.count = 0
        self._energy: Tensor = None
        self._strips: dict[int, Tensor] = {}
        # X'(F - X). For one weight W, X' times the error of its result, or before a skip times the
        # result that it should give, which spares a product with W.
        self._cross: Tensor = None
        self._matrix: Tensor = None
        self._is_paired, self._is_aimed = True, False

    def add(self, x: Tensor, reference: Tensor, skip: Skip | None) -> None:
        """F may be None."""
        self.count, columns = self.count + x.shape[1], x.shape[2]
        # An expert gets other tokens in the two models.
        self._is_paired &= reference is not None and list(reference.shape) == list(x.shape)
        with self._primitives.exactly():
            if not self._is_full:
                self._energy = _plus(self._energy, (x * x).sum(1))
                return
            if self._is_paired:
                x = self._compare(x, reference, skip)
            across, width = x.moveaxis(1, 2), -(-columns // max(min(columns // _STRIP, 8), 1))
            for at in range(0, columns, width):
                product = across[:, at:] @ x[:, :, at : at + width]
                self._strips[at] = _plus(self._strips.get(at), product)

    def _compare(self, x: Tensor, reference: Tensor, skip: Skip | None) -> Tensor:
        """Returns x, with each row as much as it counts."""
        (groups, count, columns), (first, *others) = x.shape, self.weights
        is_narrow = 2 * np.prod(first.shape) < groups * columns**2
        if self._cross is None and not others and (skip or is_narrow):
            matrix = first.matrix().reshape(groups, -1, columns)
            self._matrix = self._primitives.tensor(matrix, x).moveaxis(1, 2)
            self._is_aimed = skip is not None
        if self._is_aimed and skip:
            # A norm follows, to which a small token's error is as large as a great one's.
            sizes = (skip.reference + skip.result).reshape([1, count, -1]).square().mean(2, True)
            shares = (sizes + (1e-4 * sizes.median() + 1e-20)).rsqrt()
            wanted = skip.result + (skip.reference - skip.rounded)
            if (bias := first.row.layer.bias) is not None:
                wanted = wanted - self._primitives.cast(bias, "float32")
            x, other = x * shares, wanted.reshape([1, count, -1]) * shares
        else:
            other = reference if self._is_aimed else reference - x
            other = other if self._matrix is None else other @ self._matrix
        self._cross = _plus(self._cross, x.moveaxis(1, 2) @ other)
        return x

    def hessian(self) -> Array:
        """The mean of X'X, for each group."""
        groups, columns, _ = self._strips[0].shape
        whole = np.empty((groups, columns, columns))
        for at, strip in self._strips.items():
            values, end = to_array("it", strip), at + strip.shape[2]
            whole[:, at:end, at:], whole[:, at:, at:end] = values.swapaxes(1, 2), values
        whole /= self.count
        return whole

    def energy(self) -> Array:
        if self._is_full:
            parts = [to_array("it", each).diagonal(0, 1, 2) for each in self._strips.values()]
            return np.concatenate(parts, 1, dtype=np.float64)
        return to_array("it", self._energy).astype(np.float64)

    def pull(self, matrix: Array) -> Array | None:
        """The mean of its result's error times X. Both are (groups, outputs, inputs)."""
        if not self._is_paired or self._cross is None:
            return None
        cross: Array = to_array("it", self._cross).swapaxes(1, 2)
        found = matrix @ cross if self._matrix is None else cross.copy()
        for at, strip in self._strips.items() if self._is_aimed else ():
            values, end = to_array("it", strip), at + strip.shape[2]
            found[..., at:end] -= matrix[..., at:] @ values
            found[..., end:] -= matrix[..., at:end] @ values[:, end - at :].swapaxes(1, 2)
        found /= self.count
        return found
