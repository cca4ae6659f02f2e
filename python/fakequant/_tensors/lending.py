"""Any framework's tensor, lent to a kernel that reduces it channel by channel, in any order."""

import functools
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ParamSpec, TypeVar

import numpy as np

from .. import _checks
from . import numpy_adapter
from .adapters import FLOAT_DTYPES, Tensor, adapter_for, scale_dtype
from .arrays import check_readable, local
from .direct import Direct

P = ParamSpec("P")
R = TypeVar("R")


def outside_graphs(function: Callable[P, R]) -> Callable[P, R]:
    """A borrower needs real memory, so torch.compile has to call it between two graphs."""

    @functools.wraps(function)
    def call(*arguments: P.args, **options: P.kwargs) -> R:
        torch = sys.modules.get("torch")
        eager = function
        if torch is not None and torch.compiler.is_compiling():
            eager = torch.compiler.disable(function)
        return eager(*arguments, **options)

    return call


@dataclass(frozen=True)
class Loan:
    """Its arrays are NumPy's, unless it is on a GPU."""

    values: Any
    # Where the channels are in `values`.
    axis: Any
    queue: Any
    _memory: Direct
    _like: Tensor

    @property
    def gpu(self) -> object:
        return None if self.queue is None else self._like.device

    def zeros(self, shape: tuple[int, ...], dtype: str) -> Tensor:
        if self.queue is None:
            return np.zeros(shape, dtype)
        return self._memory.empty(shape, dtype, self._like).zero_()

    def lend(self, array: Tensor) -> Any:
        return array if self.queue is None else self._memory.lend(array)


def _paddle_values(x: Tensor, dtype: str) -> Any:
    """Paddle lends no stream or allocator to Python, so its GPU tensors come to the host."""
    paddle = sys.modules["paddle"]
    if not isinstance(x, paddle.Tensor):
        raise _checks.wrong_type("x", "a tensor that holds data, outside a static graph", x)
    if 0 in x.shape:
        return np.empty(x.shape, scale_dtype(dtype))
    check_readable("x", x)
    return paddle.utils.dlpack.to_dlpack(local(x).detach().cpu().contiguous())


def borrow(x: Tensor, axis: Any) -> Loan:
    """Copies x only if no order of its axes makes it dense."""
    adapter: Any = adapter_for("x", x)
    dtype = adapter.dtype_name(x.dtype)
    if dtype not in FLOAT_DTYPES:
        raise TypeError(f"x must be float16, bfloat16, float32 or float64, got {dtype}")
    if not isinstance(adapter, Direct):
        return Loan(_paddle_values(x, dtype), axis, None, numpy_adapter.ADAPTER, x)
    if adapter is not numpy_adapter.ADAPTER:
        from ..torch._memory import check_memory

        check_memory("x", x)
    # The kernel refuses any other axis, in the caller's own terms.
    if not adapter.is_dense(x) and (axis is None or -x.ndim <= axis < x.ndim):
        order = adapter.dense_order(x)
        if order:
            x = adapter.permute(x, order)
            axis = None if axis is None else order.index(axis % x.ndim)
    return Loan(adapter.lend(adapter.dense(x)), axis, adapter.queue(x), adapter, x)
