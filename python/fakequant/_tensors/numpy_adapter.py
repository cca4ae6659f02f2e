"""NumPy arrays, ml_dtypes' bfloat16 among them."""

import functools
from typing import Any

import numpy as np

from .. import _checks, _core
from .._scheme import Scheme
from .adapters import NUMBER_TYPES, Random, Scales, Tensor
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


def _check_writable(out: Tensor) -> None:
    if out is not None and not (isinstance(out, np.ndarray) and out.flags.writeable):
        raise ValueError("out must be a writable array, got a read-only one")


class _NumPy(Direct):
    dtype_name = staticmethod(_name)

    def as_scales(self, name: str, value: object, dtype: str, like: Tensor) -> Tensor:
        return real_array(name, value, dtype)

    def broadcast(self, tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
        return np.broadcast_to(tensor.reshape(()), shape)

    def random(self, seed: Tensor, like: Tensor) -> tuple[int, Tensor]:
        if seed is None:
            # The legacy generator is the one that numpy.random.seed sets.
            seed = np.random.randint(2**63, dtype=np.int64)  # noqa: NPY002
        return int(seed.item()) % 2**64, None

    def on_host(self, tensor: Tensor) -> bool:
        return True

    def layout(self, tensor: Tensor) -> Layout:
        array = np.asarray(tensor)
        return Layout(array.ctypes.data, array.shape, array.strides, array.itemsize)

    def dense_order(self, tensor: Tensor) -> Order | None:
        return dense_order(tensor.shape, tensor.strides, tensor.itemsize)

    def is_dense(self, tensor: Tensor) -> bool:
        flags = tensor.flags
        usable = flags.c_contiguous and flags.aligned and tensor.dtype.isnative
        return usable and isinstance(tensor, np.ndarray)

    def permute(self, tensor: Tensor, order: Order) -> Tensor:
        return tensor.transpose(order)

    def empty(self, shape: tuple[int, ...], dtype: Any, like: Tensor) -> Tensor:
        return np.empty(shape, dtype)

    def empty_like(self, tensor: Tensor) -> Tensor:
        return np.empty(tensor.shape, tensor.dtype.newbyteorder("="))

    def assign(self, target: Tensor, source: Tensor) -> Tensor:
        target[...] = source
        return target

    def lend(self, tensor: Tensor) -> Any:
        # Neither DLPack nor the buffer protocol takes ml_dtypes' bfloat16.
        return tensor.view(np.uint16) if _name(tensor.dtype) == "bfloat16" else tensor

    def cast(
        self,
        x: Tensor,
        format: _core.Format,
        rounding: str,
        saturate: bool,
        random: Random,
        out: Tensor,
    ) -> Tensor:
        target = _empty(x.shape, x.dtype) if out is None else out
        if _core.try_cast_array(x, format, rounding, saturate, random, target):
            return target
        _check_writable(out)
        return self.run_cast(x, format, rounding, saturate, random, out)

    def try_fake_quantize(
        self,
        x: Tensor,
        scheme: Scheme,
        values: tuple[Any, ...],
        random: Random,
        clipped: bool,
        out: Tensor,
    ) -> Tensor:
        if not _PLAIN_SCALES.issuperset(map(type, values)):
            return None
        target = _empty(x.shape, x.dtype) if out is None else out
        done = _core.try_fake_quantize_array(x, scheme._native, values, random, target)
        return target if done else None

    def fake_quantize(
        self, x: Tensor, scheme: Scheme, given: Scales, random: Random, clipped: bool, out: Tensor
    ) -> Tensor:
        _check_writable(out)
        return self.run_fake_quantize(x, scheme, given, random, out)

    def quantize_gradient(self, x: Tensor, scheme: Scheme, given: Scales, random: Random) -> Tensor:
        return np.array(x)


ADAPTER = _NumPy()
