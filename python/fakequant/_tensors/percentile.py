"""The exact percentile of one tensor."""

from typing import Any

from .. import _checks, _core
from .._scheme import Scheme
from .adapters import adapter_for, find_caller, scale_dtype, symbolic_call
from .lending import borrow


def abs_percentile(x: Any, percentile: float, *, axis: int | None = None) -> Any:
    """The exact percentile of x's finite magnitudes, as NumPy's method "inverted_cdf" defines it.

    As in a scheme, `axis` is the one that is kept: the result has a value for each index along it,
    and can be given as a `range`. It is 0 where there is no finite value. It has x's kind and
    device, is float32 unless x is float64, and takes no part in autograd.

    On a GPU it sorts, in about 16 bytes a value or 32 for float64, and may wait for the device.
    Keep it out of a training step.
    """
    adapter: Any = find_caller(x, x)
    if adapter is None:
        return symbolic_call(abs_percentile, locals())
    percentile = _checks.real("percentile", percentile)
    if axis is not None:
        axis = _checks.integer("axis", axis, -(2**31), 2**31 - 1)
    return (adapter.abs_percentile if adapter.is_traced else from_memory)(x, percentile, axis)


def from_memory(x: Any, percentile: float, axis: int | None) -> Any:
    loan = borrow(x, axis)
    adapter = adapter_for("x", x)
    dtype = scale_dtype(adapter.dtype_name(x.dtype))
    out = loan.zeros(tuple(Scheme("int8", axis=axis)._native.scale_shape(x.shape)), dtype)
    _core.abs_percentile(loan.values, loan.axis, percentile, out, loan.queue)
    return adapter.as_scales("out", out, dtype, x)
