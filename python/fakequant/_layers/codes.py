"""The codes and scales that a quantizer has in evaluation, in NumPy."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from .._scheme import Scheme, as_scheme
from .._tensors.adapters import Tensor
from .._tensors.arrays import Array, dtype_name, numpy_dtype, to_array
from .._tensors.functional import Quantized, dequantize, quantize
from .._tensors.scales import Scales
from .quantizer import STORED, Quantizer
from .ranges import ranges_of
from .rotation import Rotation
from .sharing import largest_state


class Codes(NamedTuple):
    """A rounded weight, or one expert of it."""

    # In NumPy.
    quantized: Quantized
    # The weight's own.
    shape: tuple[int, ...]
    # Set if the codes are an (out, everything else) matrix of a convolution's weight: see Site.
    transposed_groups: int | None
    rotation: Rotation | None = None

    def shaped(self, values: Array) -> Array:
        """From the shape of the codes into the weight's."""
        if self.rotation is not None:
            return self.rotation.of_array(values)
        return from_matrix(values, self.shape, self.transposed_groups)

    def values(self) -> Array:
        return self.shaped(dequantize(self.quantized))


def as_matrix(x: Array, transposed_groups: int | None) -> Array:
    """A convolution's weight as (out, everything else). With None, x itself."""
    if transposed_groups is None:
        return x
    rows = len(x)
    if transposed_groups:
        rows = transposed_groups * x.shape[1]
        x = x.reshape(transposed_groups, -1, x.shape[1], math.prod(x.shape[2:])).swapaxes(1, 2)
    return np.ascontiguousarray(x).reshape(rows, -1)


def from_matrix(matrix: Array, shape: tuple[int, ...], transposed_groups: int | None) -> Array:
    if groups := transposed_groups:
        matrix = matrix.reshape(groups, shape[1], shape[0] // groups, -1).swapaxes(1, 2)
    return np.ascontiguousarray(matrix).reshape(shape)


def scheme_of(quantizer: Quantizer) -> Scheme:
    return as_scheme(quantizer._plan.evaluation_scheme)


def codes_of(quantizer: Quantizer, weight: Tensor, peers: Any = None) -> Codes:
    """`peers` stand in for the weights of those that share its range, by their quantizers' ids."""
    viewed = quantizer._viewed(weight.detach())
    q = quantize(viewed, scheme_of(quantizer), **quantizer._evaluated(viewed, peers))
    fields = {"codes": q.codes, **Scales.of(q).given()}
    arrays: dict[str, Any] = {name: to_array(name, each) for name, each in fields.items()}
    q = replace(q, dtype=numpy_dtype(dtype_name(weight)), **arrays)
    return Codes(q, tuple(weight.shape), quantizer._plan.transposed_groups, quantizer._rotation)


def _state(quantizer: Quantizer) -> dict[str, Array]:
    state = largest_state(quantizer)
    return {name: to_array(name, state[name]).astype(np.float32, copy=False) for name in STORED}


def has_seen_data(quantizer: Quantizer) -> bool:
    seen = to_array("count", largest_state(quantizer)["count"]) > 0
    return bool(seen.size and seen.all())


def observed_scales(quantizer: Quantizer) -> Scales:
    """Each has an item for each of an observer's ranges, in row-major order."""
    if not has_seen_data(quantizer):
        raise ValueError(
            "it has seen no data, in some channel or all: train or calibrate the model first"
        )
    scheme = replace(scheme_of(quantizer), axis=0, block=None)
    above, *below = np.atleast_2d(ranges_of(quantizer._observer, _state(quantizer)).extremes)
    extremes = np.stack([above, *(-each for each in below)], 1)
    return Scales.of(quantize(extremes, scheme, range=None if below else above)).outermost()
