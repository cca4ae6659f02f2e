"""Scales that a weight's quantizer is pinned to. They are buffers, beside any observer's state."""

from dataclasses import replace

import numpy as np

from .._scheme import Scheme
from .._tensors.arrays import Array
from .._tensors.functional import quantize
from .._tensors.scales import Scales
from .quantizer import PINNED, Quantizer


def fields(scheme: Scheme) -> list[str]:
    return list(Scales.shapes(scheme).given())


def check(scheme: Scheme, scales: Scales) -> None:
    """Raises ValueError unless they are all that the scheme needs, with values that it takes."""
    given = scales.given()
    if list(given) != fields(scheme):
        raise ValueError(f"'{scheme}' is pinned to a {' and a '.join(fields(scheme))}")
    first = next(iter(given.values()))
    flat = {name: each if name == "tensor_scale" else each.ravel() for name, each in given.items()}
    quantize(np.zeros(first.size, first.dtype), replace(scheme, axis=0, block=None), **flat)


def read(quantizer: Quantizer) -> Scales:
    """A copy, in NumPy. It is empty if the quantizer is not pinned."""
    return Scales(**{name: quantizer._read_buffer(PINNED + name) for name in quantizer._pins})


def write(quantizer: Quantizer, scales: Scales) -> None:
    """Pins it to NumPy arrays that `check` takes, or unpins it if they are empty."""
    given: dict[str, Array] = scales.given()
    if not given and not quantizer._pins:
        return
    quantizer._outdate()
    for name in quantizer._pins:
        delattr(quantizer, PINNED + name)
    quantizer._pins = ()
    for name, values in given.items():
        dtype = np.float64 if values.dtype == np.float64 else np.float32
        quantizer._add_buffer(PINNED + name, np.array(values, dtype, order="C"))
        quantizer._pins += (name,)
    if given and quantizer._observer == "learned":
        quantizer._drop_gradient()
