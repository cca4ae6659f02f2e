"""NumPy arrays, ml_dtypes' bfloat16 among them."""

import functools
from typing import Any

import numpy as np

from .. import _checks, _core
from .adapters import NUMBER_TYPES, Adapter, Call, Cast, Tensor
from .arrays import check_readable, is_tensor
from .direct import Direct, Order
from .layout import Layout, dense_order

# Python does not cache look-ups in a module that has a __getattr__.
_empty = np.empty


# dtype.name is computed in Python on every use.
@functools.lru_cache(maxsize=64)
def _name(dtype: Any) -> str:
    return str(np.dtype(dtype).name)


# Not a masked array, whose hidden values the kernel would read.
_PLAIN_SCALES = NUMBER_TYPES | {np.ndarray, np.float32, np.float64}


def real_array(name: str, value: object, dtype: str) -> np.ndarray:
    """Numbers from the host, rounded to `dtype`. What overflows is refused later, as inf."""
    if type(value) is float and abs(value) < 1e38:
        return np.array(value, dtype)
    if type(value) is int:
        value = _checks.real(name, value)
    elif type(value) is not np.ndarray and is_tensor(value):
        check_readable(name, value)
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise ValueError(f"{name} must be a number or a regular array: {error}") from error
    if not _name(array.dtype).startswith(("float", "bfloat", "int", "uint")):
        raise _checks.wrong_type(name, "a real number or an array of them", value)
    if array.dtype == dtype:
        return array
    with np.errstate(over="ignore", under="ignore"):
        return array.astype(dtype)


def _writable(out: Tensor) -> Tensor:
    if not (isinstance(out, np.ndarray) and out.flags.writeable):
        raise ValueError("out must be a writable array, got a read-only one")
    return out


class _NumPy(Direct, Adapter):
    dtype_name = staticmethod(_name)

    def takes(self, x: Tensor, call: Call) -> bool:
        is_plain = _PLAIN_SCALES.issuperset(map(type, call.given))
        return is_plain and _core.scales_fit(x.shape, call.scheme._native, call.given)

    def as_scales(self, name: str, value: object, dtype: str, like: Tensor) -> Tensor:
        return self.dense(real_array(name, value, dtype))

    def broadcast(self, tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
        return np.full(shape, tensor.reshape(()))

    def random(self, seed: Tensor, like: Tensor) -> tuple[int, Tensor]:
        if seed is None:
            # The legacy generator is the one that numpy.random.seed sets.
            seed = np.random.randint(2**63, dtype=np.int64)  # noqa: NPY002
        return int(seed.item()) % 2**64, None

    def layout(self, tensor: Tensor) -> Layout:
        array = np.asarray(tensor)
        return Layout(array.ctypes.data, array.shape, array.strides, array.itemsize)

    def dense_order(self, tensor: Tensor) -> Order:
        return dense_order(tensor.shape, tensor.strides, tensor.itemsize)

    def is_dense(self, tensor: Tensor) -> bool:
        flags = tensor.flags
        return flags.c_contiguous and flags.aligned and tensor.dtype.isnative  # type: ignore[no-any-return]

    def permute(self, tensor: Tensor, order: tuple[int, ...]) -> Tensor:
        return tensor.transpose(order)

    def empty(self, shape: tuple[int, ...], dtype: Any, like: Tensor) -> Tensor:
        return np.empty(shape, dtype)

    def empty_like(self, tensor: Tensor) -> Tensor:
        dtype = tensor.dtype
        return _empty(tensor.shape, dtype if dtype.isnative else dtype.newbyteorder("="))

    def assign(self, target: Tensor, source: Tensor) -> Tensor:
        target[...] = source
        return target

    def cast(self, x: Tensor, cast: Cast, out: Tensor) -> Tensor:
        return self.run_cast(x, cast, out if out is None else _writable(out))

    def fake_quantize(self, x: Tensor, call: Call, out: Tensor) -> Tensor:
        return self.run_fake_quantize(x, call, out if out is None else _writable(out))

    def quantize_gradient(self, x: Tensor, call: Call) -> Tensor:
        return np.array(x)


ADAPTER = _NumPy()
