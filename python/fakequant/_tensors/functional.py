"""The public functions on tensors. Each resolves its call, and hands it to x's adapter."""

import math
import numbers
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, TypeVar

import numpy as np

from .. import _checks, _core
from .._formats import FormatLike, name_of
from .._scheme import Scheme, SchemeLike, as_scheme
from .._tracing import constant
from .adapters import (
    Adapter,
    Call,
    Cast,
    Random,
    Scales,
    Tensor,
    find_caller,
    float_name,
    is_symbol,
    not_a_tensor,
    scale_dtype,
    shaped,
    symbolic_call,
)
from .arrays import is_tensor, to_array
from .host_scales import HOST_SCALES
from .numpy_adapter import real_array

T = TypeVar("T")

ESTIMATORS = ("identity", "clipped")
_NO_SCALES = Scales()
_NO_RANDOM = Random()
_rounding_name = constant(_core.rounding_name)
# For calls that are not traced: it answers in a tenth of the time of `constant`'s functions.
_eager_scheme = lru_cache(maxsize=256)(as_scheme)


def _check(adapter: Adapter, x: Tensor, out: Tensor = None) -> str:
    """Gives the name of x's dtype."""
    dtype = float_name(adapter, "x", x.dtype)
    adapter.check("x", x)
    if out is not None:
        if find_caller(out, x) is not adapter:
            raise _checks.wrong_type("out", f"of x's kind, {type(x).__name__}", out)
        if adapter.dtype_name(out.dtype) != dtype:
            raise TypeError(f"out must be {dtype}, as x is, got {adapter.dtype_name(out.dtype)}")
        adapter.check("out", out)
        if tuple(out.shape) != tuple(x.shape):
            raise ValueError(f"out must have shape {tuple(x.shape)}, got {tuple(out.shape)}")
    return dtype


def _random(
    adapter: Adapter, x: Tensor, rounding: str, seed: Any, offset: int, bits: int | None
) -> Random:
    stochastic = rounding == "stochastic"
    if not stochastic and seed is None and bits is None and type(offset) is int and offset == 0:
        return _NO_RANDOM
    offset = _checks.integer("offset", offset, 0, 2**64 - 1)
    bits = 23 if bits is None else _checks.integer("random_bits", bits, 1, 23)
    if isinstance(seed, numbers.Number):
        return Random(
            _checks.integer("seed", seed, -(2**63), 2**64 - 1) % 2**64, None, offset, bits
        )
    if seed is not None:
        if find_caller(seed, x) is not adapter or "int" not in adapter.dtype_name(seed.dtype):
            raise _checks.wrong_type("seed", "an integer, or an integer tensor of x's kind", seed)
        if math.prod(seed.shape) != 1:
            raise ValueError(f"seed must have one element, got shape {tuple(seed.shape)}")
    return Random(*adapter.random(seed, x), offset, bits) if stochastic else _NO_RANDOM


def _converted(adapter: Adapter, x: Tensor, dtype: str, call: Call, checks: bool = True) -> Call:
    """Gives each of the scales its dtype, device and shape."""
    scheme, given, random, clipped = call
    convert, wide = adapter.as_scales, scale_dtype(dtype)
    if not adapter.is_traced:
        convert = partial(_core.in_default_float_environment, convert)
    pairs = zip(Scales._fields, given, strict=True)
    scales = Scales(*[None if each is None else convert(key, each, wide, x) for key, each in pairs])
    if checks and adapter.is_on_gpu(x):
        for name, each in given.given().items():
            # A learned zero point is rounded below.
            if not (adapter.is_on_gpu(each) or getattr(each, "requires_grad", False)):
                values = to_array(name, each) if is_tensor(each) else each
                HOST_SCALES.check(scheme._text, name, real_array(name, values, wide))
    # The caller's own tensor decides, since under no_grad a converted one needs no gradient.
    if getattr(given.zero_point, "requires_grad", False):
        # A cast rounds and clamps, and passes the gradient straight through.
        scales = Scales(*scales[:2], cast(scales.zero_point, scheme._format_name), scales[3])
    if not adapter.is_traced:
        scales = shaped(adapter, x, scheme, scales)
    return Call(scheme, scales, random, clipped)


def cast(
    x: T,
    format: FormatLike,
    *,
    rounding: str = "nearest_even",
    saturate: bool = True,
    seed: Any = None,
    offset: int = 0,
    random_bits: int | None = None,
    out: T | None = None,
) -> T:
    """Rounds each value into `format`, once and with no scale, and keeps x's dtype.

    `rounding` is "nearest_even", "nearest_away", "nearest_zero", "toward_zero", "up", "down" or
    "stochastic". With `saturate`, overflow and inf give the format's bound. Element i takes draw
    `offset` + i of `seed`'s stream; with no seed, x's framework draws one. The gradient is a copy.

    The bound is the format's last value that x's dtype can store. Without `saturate`, overflow
    gives inf, or NaN in a format that has only that. It still gives the bound in a format with
    neither, and for a finite value that a directed mode rounds towards zero. NaN passes through. A
    zero keeps its sign, except in integers, "fnuz" formats and code books.

    `seed` may be a tensor of one integer. `numpy.random.seed`, `torch.manual_seed` or `paddle.seed`
    controls a missing one. Only "stochastic" draws.
    """
    if (adapter := find_caller(x, x)) is None:
        return symbolic_call(cast, locals())  # type: ignore[no-any-return]
    _check(adapter, x, out)
    if type(rounding) is not str or rounding != "nearest_even":
        rounding = _rounding_name(_checks.text("rounding", rounding))
    saturate = saturate is True or _checks.flag("saturate", saturate)
    random = _random(adapter, x, rounding, seed, offset, random_bits)
    result: T = adapter.cast(x, Cast(name_of(format), rounding, saturate, random), out)
    return result


def _is_clipped(estimator: str) -> bool:
    name = _checks.text("estimator", estimator).strip().lower()
    if name not in ESTIMATORS:
        raise ValueError(f"estimator must be 'identity' or 'clipped', got {estimator!r}")
    return name == "clipped"


def fake_quantize(
    x: T,
    scheme: SchemeLike,
    *,
    scale: Any = None,
    range: Any = None,
    zero_point: Any = None,
    tensor_scale: Any = None,
    estimator: str | None = None,
    seed: Any = None,
    offset: int = 0,
    random_bits: int | None = None,
    out: T | None = None,
) -> T:
    """Quantizes x by `scheme` and dequantizes it again.

    `scale` is the step between codes, and `range` the magnitude that a symmetric scheme must cover.
    With neither, scales are computed from x's finite values. `estimator` is "identity", which
    copies the gradient, or "clipped", which zeroes it where the code was clamped and is the default
    when `scale` or `range` is given. A `scale`, `range` or `zero_point` that requires a gradient
    gets that of LSQ.

    Given scales have the shape of the scheme's groups, or are one number for all, and are finite:

    - `scale` is positive, but may be 0 or negative where a computed one may. Under the arithmetic
      "reciprocal" it is normal, or the least float8_e8m0fnu.
    - `zero_point` is a code, and goes with `scale` in an asymmetric scheme.
    - `range` is not negative.
    - `tensor_scale` is one number from 2^-120 up, and cannot be learned. With `scale` too, the
      blocks' own scales are recovered from the two.

    The gradient is never rounded, and a computed scale counts as a constant. "clipped" saves a byte
    for each element; with a learned scale, in Paddle's static graphs and under `torch.export` it
    saves x and the scales.

    Under LSQ, each element adds its gradient times (code - z) - x / scale to the scale's. A clamped
    one adds its gradient times bound - z, and times -scale to the zero point's. A NaN adds nothing,
    and the paper's 1 / sqrt(elements * max) is not applied. A range gets the scale's gradient over
    the number that it is divided by. A learned zero point is rounded and clamped, under `no_grad`
    too, and its gradient passes straight through. Keeping a scale positive is up to you. In PyTorch
    only x's gradient has higher derivatives, and forward mode needs constant scales.
    """
    if (adapter := find_caller(x, x)) is None:
        return symbolic_call(fake_quantize, locals())  # type: ignore[no-any-return]
    dtype = _check(adapter, x, out)
    is_eager_text = not adapter.is_traced and type(scheme) is str
    scheme = _eager_scheme(scheme) if is_eager_text else as_scheme(scheme)
    computed = scale is None and range is None
    clipped = not computed if estimator is None else _is_clipped(estimator)
    random = _random(adapter, x, scheme.rounding, seed, offset, random_bits)
    if computed and zero_point is None and tensor_scale is None:
        call = Call(scheme, _NO_SCALES, random, clipped)
    else:
        call = Call(scheme, Scales(scale, range, zero_point, tensor_scale), random, clipped)
        call = call if adapter.takes(x, call) else _converted(adapter, x, dtype, call)
    result: T = adapter.fake_quantize(x, call, out)
    return result


@constant
def _rehearse(scheme: str, rank: int, *is_given: bool) -> None:
    """Quantizes one value, so that the kernel refuses now what it would in the backward pass."""
    ones = {name: 1.0 for name, given in zip(Scales._fields, is_given, strict=True) if given}
    fake_quantize(np.ones((1,) * rank), scheme, seed=0, **ones)  # type: ignore[arg-type]


def quantize_gradient(
    x: T,
    scheme: SchemeLike,
    *,
    scale: Any = None,
    range: Any = None,
    zero_point: Any = None,
    tensor_scale: Any = None,
    seed: Any = None,
    offset: int = 0,
    random_bits: int | None = None,
) -> T:
    """Returns a copy of x, and applies `fake_quantize` to the gradient on its way back to x.

    NaN and inf in the gradient stay as they are, so that loss scaling still sees an overflow. The
    scales are constants. They are read, and a missing seed is drawn, in this call.

    With no scale, it computes one from each gradient. A given scale's value is checked only then.
    """
    if (adapter := find_caller(x, x)) is None:
        return symbolic_call(quantize_gradient, locals())  # type: ignore[no-any-return]
    dtype, scheme = _check(adapter, x), as_scheme(scheme)
    given = Scales(scale, range, zero_point, tensor_scale)
    random = _random(adapter, x, scheme.rounding, seed, offset, random_bits)
    call = _converted(adapter, x, dtype, Call(scheme, given, random))
    _rehearse(scheme._text, x.ndim, *[each is not None for each in given])  # type: ignore[attr-defined]
    result: T = adapter.quantize_gradient(x, call)
    return result


@dataclass(frozen=True, eq=False)
class Quantized:
    """Real codes and what turns them back into values. A field that does not apply is None."""

    codes: Any
    """Unpacked, in the smallest dtype: an integer, a float's bits, or a place in a code book."""
    scheme: Scheme
    dtype: Any
    """The dtype of the values."""
    scale: Any = None
    """The whole step between codes, `tensor_scale` included."""
    range: Any = None
    """In place of `scale`, under Paddle's arithmetic."""
    zero_point: Any = None
    tensor_scale: Any = None


def quantize(
    x: Any,
    scheme: SchemeLike,
    *,
    scale: Any = None,
    range: Any = None,
    zero_point: Any = None,
    tensor_scale: Any = None,
    seed: Any = None,
    offset: int = 0,
    random_bits: int | None = None,
) -> Quantized:
    """The codes and scales behind `fake_quantize`. They take no part in autograd.

    Passing the result's scales back as keywords gives the same codes, unless an MX block held NaN
    or inf: only `dequantize` takes its NaN scale.
    """
    if (adapter := find_caller(x, x)) is None:
        return symbolic_call(quantize, locals())  # type: ignore[no-any-return]
    dtype, scheme = _check(adapter, x), as_scheme(scheme)
    given = Scales(scale, range, zero_point, tensor_scale)
    random = _random(adapter, x, scheme.rounding, seed, offset, random_bits)
    codes, used = adapter.quantize(x, _converted(adapter, x, dtype, Call(scheme, given, random)))
    return Quantized(codes, scheme, x.dtype, *used)


@constant
def _code_dtype(scheme: str) -> str:
    return as_scheme(scheme)._native.format.code_dtype


def dequantize(q: Quantized) -> Any:
    """The values that `fake_quantize` gives for the arguments that made `q`.

    An integer code cannot carry the -0 of Paddle's arithmetic. Codes are not checked.
    """
    if not isinstance(q, Quantized):
        if is_symbol(q):
            return symbolic_call(dequantize, locals())
        raise _checks.wrong_type("q", "the result of quantize", q)
    if (adapter := find_caller(q.codes, q.codes)) is None:
        raise not_a_tensor("q.codes", q.codes)
    scheme, dtype = as_scheme(q.scheme), float_name(adapter, "q.dtype", q.dtype)
    expected = _code_dtype(scheme._text)
    if adapter.dtype_name(q.codes.dtype) != expected:
        raise TypeError(f"q.codes of {scheme.format} must be {expected}, got {q.codes.dtype}")
    if q.tensor_scale is not None and not scheme._has_two_levels:
        raise ValueError(f"q.tensor_scale needs a scheme in two levels, not '{scheme._text}'")
    adapter.check("q.codes", q.codes)
    call = Call(scheme, Scales(q.scale, q.range, q.zero_point))
    # What `quantize` has reported may be a NaN.
    call = _converted(adapter, q.codes, dtype, call, checks=False)
    return adapter.dequantize(q.codes, call, q.dtype)
