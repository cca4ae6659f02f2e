"""Scales that lie on the host, for a tensor that lies on a GPU."""

import dataclasses
import functools
from collections.abc import Callable, Hashable

import numpy as np

from .. import _core
from .._scheme import as_scheme
from .adapters import Random, Scales, Tensor
from .arrays import Array

# A captured graph may read a copy for as long as the process lives, so none is ever dropped.
_MOST_KEPT_BYTES = 16 << 20
# What a GPU's allocator gives at least.
_LEAST_BYTES = 512


@functools.lru_cache(maxsize=1024)
def _check(scheme: str, name: str, dtype: str, data: bytes) -> None:
    values = np.frombuffer(data, dtype)
    by_rows = dataclasses.replace(as_scheme(scheme), axis=0, block=None)
    given = {name: values[0] if name == "tensor_scale" else values}
    if not by_rows.symmetric:
        ones = np.ones_like(values)
        given = {"scale": ones, "zero_point": ones * by_rows._native.format.min} | given
    x = np.zeros((len(values), 1), dtype)
    _core.fake_quantize(x, by_rows._native, Scales(**given), Random(), False, x, None, None)


class HostScales:
    """Refuses bad values, of which a GPU would make NaN, and copies good ones there only once.

    A copy waits for the device, and cannot be part of a captured graph.
    """

    def __init__(self) -> None:
        self._copies: dict[Hashable, Tensor] = {}
        self._room = _MOST_KEPT_BYTES

    def check(self, scheme: str, name: str, values: Array) -> None:
        check = _check if values.nbytes <= _LEAST_BYTES else _check.__wrapped__
        if values.size:
            check(scheme, name, values.dtype.name, values.tobytes())

    def copy(self, values: Array, device: Hashable, upload: Callable[[Array], Tensor]) -> Tensor:
        key = device, values.dtype, values.shape, values.tobytes()
        if (tensor := self._copies.get(key)) is None:
            tensor, size = upload(values), max(values.nbytes, _LEAST_BYTES)
            if size <= self._room:
                self._copies[key] = tensor
                self._room -= size
        return tensor


HOST_SCALES = HostScales()
