"""Any framework's tensor, lent to a kernel that reduces it channel by channel, in any order."""

import functools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, ParamSpec, TypeVar

import numpy as np

from .adapters import Tensor, adapter_for, float_name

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


class Loan(NamedTuple):
    values: Any
    # Where the channels are in `values`.
    axis: Any
    # None, unless `values` is a torch tensor on a GPU.
    queue: Any

    @property
    def gpu(self) -> object:
        return None if self.queue is None else self.values.device

    def zeros(self, shape: tuple[int, ...], dtype: str) -> Tensor:
        if self.queue is None:
            return np.zeros(shape, dtype)
        return self.values.new_zeros(shape, dtype=getattr(sys.modules["torch"], dtype))


def borrow(x: Tensor, axis: Any) -> Loan:
    adapter = adapter_for("x", x)
    float_name(adapter, "x", x.dtype)
    return Loan(*adapter.lend(x, axis))
