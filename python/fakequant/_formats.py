"""Number formats and their limits."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from . import _checks, _core
from ._tracing import constant, fill


@constant
def _integer_name(bits: int, signed: bool, narrow: bool) -> str:
    return _core.Format.integer(bits, signed, narrow).name


@constant
def _float_attributes(exponent: int, mantissa: int, bias: int | None, specials: str) -> Any:
    native = _core.Format.floating(exponent, mantissa, bias, specials)
    fields = "exponent_bits", "mantissa_bits", "bias", "specials"
    return (*((name, getattr(native, name)) for name in fields), ("_name", native.name))


@constant
def _book_attributes(*values: float) -> Any:
    native = _core.Format.code_book(values)
    return ("values", tuple(native.values)), ("_name", native.name)


@dataclass(frozen=True)
class IntFormat:
    """Integers of 2 to 16 bits. `narrow` drops the lowest code."""

    bits: int
    signed: bool = True
    narrow: bool = False

    def __post_init__(self) -> None:
        bits = _checks.integer("bits", self.bits, 2, 16)
        signed, narrow = _checks.flag("signed", self.signed), _checks.flag("narrow", self.narrow)
        name = _integer_name(bits, signed, narrow)
        self._name: str
        fill(self, {"bits": bits, "signed": signed, "narrow": narrow, "_name": name}.items())

    def __str__(self) -> str:
        return self._name


@dataclass(frozen=True)
class FloatFormat:
    """A sign, 2 to 8 exponent bits and 0 to 23 mantissa bits, with subnormals.

    `bias` is from 0 to 128, and by default 2^(exponent_bits - 1) - 1. `specials` says which codes
    are not numbers: "ieee" (the top exponent), "fn" (all ones), "fnuz" (that of -0) or "none".
    """

    exponent_bits: int
    mantissa_bits: int
    bias: int | None = None
    specials: str = "ieee"

    def __post_init__(self) -> None:
        attributes = _float_attributes(
            _checks.integer("exponent_bits", self.exponent_bits, 2, 8),
            _checks.integer("mantissa_bits", self.mantissa_bits, 0, 23),
            None if self.bias is None else _checks.integer("bias", self.bias, 0, 128),
            _checks.text("specials", self.specials),
        )
        self._name: str
        fill(self, attributes)

    def __str__(self) -> str:
        return self._name


@dataclass(frozen=True)
class CodeBook:
    """A table of 2 to 16 ascending values, kept as float32. A value's code is its position.

    None may pass 2^100 in magnitude. Every rounding works. A tie is the mean of two neighbours, in
    the arithmetic's type; "nearest_even" takes the lower, as does any mode between equal
    magnitudes. "stochastic" measures from the lower neighbour. A value counts as clamped once it
    lies over half of the last gap beyond an end. `cast` always saturates, and rounds into x's
    dtype.
    """

    values: Sequence[float]

    def __post_init__(self) -> None:
        values = self.values.tolist() if hasattr(self.values, "tolist") else self.values
        if isinstance(values, str) or not isinstance(values, Iterable):
            raise _checks.wrong_type("values", "a sequence of numbers", self.values)
        self._name: str
        fill(self, _book_attributes(*[_checks.real("each value", each) for each in values]))

    def __str__(self) -> str:
        return self._name


Format: TypeAlias = IntFormat | FloatFormat | CodeBook
# One of the classes above, a name such as "int4", or a dtype of NumPy, ml_dtypes or a framework.
FormatLike: TypeAlias = Format | str | np.dtype[Any] | type


def name_of(format: Any, argument: str = "format") -> str:
    """The text of a format, which is not yet known to be valid."""
    if isinstance(format, str):
        return str(format)
    if isinstance(format, IntFormat | FloatFormat | CodeBook):
        return format._name
    if isinstance(format, np.dtype) or (
        isinstance(format, type) and issubclass(format, np.generic)
    ):
        return np.dtype(format).name
    if type(format).__module__ == "torch" and type(format).__name__ == "dtype":
        return str(format).removeprefix("torch.")
    if type(format).__module__.startswith("paddle") and type(format).__name__ == "DataType":
        return str(format.name).lower()
    raise _checks.wrong_type(
        argument, "an IntFormat, FloatFormat or CodeBook, a name such as 'int8', or a dtype", format
    )


_parse = constant(_core.Format.parse)


def native_format(format: FormatLike) -> _core.Format:
    return _parse(name_of(format))


def public_format(native: _core.Format) -> Format:
    if native.is_code_book:
        return CodeBook(native.values)
    if native.is_integer:
        return IntFormat(native.bits, native.is_signed, native.is_narrow)
    return FloatFormat(native.exponent_bits, native.mantissa_bits, native.bias, native.specials)


@dataclass(frozen=True)
class FormatInfo:
    """A format's limits, under NumPy's names. Only a float format has more than the first three.

    They agree with `ml_dtypes.finfo`. `epsneg` is the gap under 1. `precision` is floor(-log10
    eps), and never 0 for 8 bits or more. `resolution` is the value nearest to 10^-precision.
    """

    bits: int
    max: float
    min: float
    nexp: int | None = None
    iexp: int | None = None
    nmant: int | None = None
    eps: float | None = None
    epsneg: float | None = None
    machep: int | None = None
    negep: int | None = None
    maxexp: int | None = None
    minexp: int | None = None
    precision: int | None = None
    resolution: float | None = None
    tiny: float | None = None
    smallest_normal: float | None = None
    smallest_subnormal: float | None = None


def finfo(format: FormatLike) -> FormatInfo:
    """The limits of any format, derived from its parameters."""
    native = native_format(format)
    if native.is_integer:
        return FormatInfo(native.bits, int(native.max), int(native.min))
    details = native.float_info() if native.is_float else {}
    return FormatInfo(native.bits, native.max, native.min, **details)


def solve_uniform(low: float, high: float, format: FormatLike) -> tuple[float, int]:
    """The smallest step whose grid covers [low, high] and holds 0 exactly, and its zero point.

    With k of the format's N steps below 0, the step is at least -low / k and high / (N - k). The
    two k around N * -low / (high - low) are compared exactly, and the smaller wins a tie. The step
    is rounded to nearest float64, and the zero point is min + k. The bounds must be finite, in
    order, and not both 0.
    """
    low = _core.in_default_float_environment(_checks.real, "low", low)
    high = _core.in_default_float_environment(_checks.real, "high", high)
    return _core.solve_uniform(low, high, native_format(format))
