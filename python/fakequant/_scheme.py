"""Schemes: a format, which values share a scale, and how that scale is found and applied."""

import enum
from dataclasses import dataclass
from typing import Any, TypeAlias

from . import _checks, _core
from ._formats import Format, FormatLike, name_of, public_format
from ._tracing import constant, fill


@constant
def _attributes(text: str) -> tuple[tuple[str, Any], ...]:
    native = _core.Scheme.parse(text)
    lengths = tuple(native.block)
    # The text spells out only what is not the default.
    _, has_level, level = native.text.partition("second_level=")
    attributes = {
        "format": public_format(native.format),
        "axis": native.axis,
        "block": lengths if len(lengths) == 2 else next(iter(lengths), None),
        "symmetric": native.symmetric,
        "rounding": native.rounding,
        "scale_format": native.scale_format,
        "scale_rule": native.scale_rule,
        "arithmetic": native.arithmetic,
        "second_level": level if has_level else None,
        "_native": native,
        # Traced code reads these, as torch.compile cannot look into the objects above.
        "_text": native.text,
        "_format_name": native.format.name,
        # Whether the blocks' scales have a scale for the tensor above them.
        "_has_two_levels": native.has_tensor_scale,
    }
    return tuple(attributes.items())


class _Default(enum.Enum):
    """Marks a keyword that was left out, so that a scheme's name or text decides it."""

    SYMMETRIC = True
    NEAREST_EVEN = "nearest_even"
    FLOAT32 = "float32"

    def __repr__(self) -> str:
        return repr(self.value)


_SYMMETRIC: Any = _Default.SYMMETRIC
_NEAREST_EVEN: Any = _Default.NEAREST_EVEN
_FLOAT32: Any = _Default.FLOAT32


def _word(name: str, value: object) -> str:
    """A value that will stand in a scheme's text, where it must not pass for more options."""
    word = _checks.text(name, value)
    if "," in word or "(" in word:
        raise ValueError(f"{name} must be one name, got {word!r}")
    return word


def _axis_text(axis: object) -> str:
    if isinstance(axis, str):
        return _word("axis", axis)
    return str(_checks.integer("axis", axis, -(2**31), 2**31 - 1))


def _block_text(block: object) -> str:
    lengths = block if isinstance(block, tuple | list) else [block]
    if lengths is block and len(lengths) != 2:
        raise ValueError(f"block must be a length or a pair of lengths, got {block!r}")
    return "x".join(str(_checks.integer("block", n, -1, 2**63 - 1)) for n in lengths)


@dataclass(frozen=True, init=False, repr=False)
class Scheme:
    """How a tensor is quantized.

    `format` is a format, a name such as "mxfp4", or text such as "int4:block=32", which is what
    `str(scheme)` gives. With neither `axis` nor `block` the tensor has one scale; with `axis`, each
    index along it; with `block`, each run of that length along the axis (-1 for all of it), or each
    tile (rows, columns) of the last two axes.
    """

    format: Format
    axis: int | str | None
    block: int | tuple[int, int] | None
    symmetric: bool
    rounding: str
    scale_format: str
    scale_rule: str | None
    arithmetic: str | None
    second_level: str | None

    def __init__(
        self,
        format: "SchemeLike",
        *,
        axis: int | str | None = None,
        block: int | tuple[int, int] | None = None,
        symmetric: bool = _SYMMETRIC,
        rounding: str = _NEAREST_EVEN,
        scale_format: FormatLike = _FLOAT32,
        scale_rule: str | None = None,
        arithmetic: str | None = None,
        second_level: str | None = None,
    ) -> None:
        head = format._text if isinstance(format, Scheme) else name_of(format)
        options = {
            "axis": None if axis is None else _axis_text(axis),
            "block": None if block is None else _block_text(block),
            "scale_rule": None if scale_rule is None else _word("scale_rule", scale_rule),
            "arithmetic": None if arithmetic is None else _word("arithmetic", arithmetic),
            "second_level": None if second_level is None else _word("second_level", second_level),
        }
        if symmetric is not _SYMMETRIC:
            options["symmetric"] = str(_checks.flag("symmetric", symmetric))
        if rounding is not _NEAREST_EVEN:
            options["rounding"] = _word("rounding", rounding)
        if scale_format is not _FLOAT32:
            options["scale_format"] = _word("scale_format", name_of(scale_format, "scale_format"))
        tail = ",".join(f"{key}={value}" for key, value in options.items() if value is not None)
        text = head + ("," if ":" in head else ":") + tail if tail else head
        self._native: _core.Scheme
        self._text: str
        self._format_name: str
        self._has_two_levels: bool
        # Layers choose for an unsigned format, unless the user has.
        says = isinstance(format, Scheme) and format._says_symmetric
        self._says_symmetric: bool
        fill(self, [*_attributes(text), ("_says_symmetric", says or "symmetric" in text.lower())])

    def __str__(self) -> str:
        return self._text

    def __repr__(self) -> str:
        return f"Scheme({str(self)!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        says = self._says_symmetric and self.symmetric
        return Scheme, (
            f"{self}{',' if ':' in self._text else ':'}symmetric=true" if says else str(self),
        )


SchemeLike: TypeAlias = Scheme | FormatLike

_from_text = constant(Scheme)


def as_scheme(scheme: SchemeLike) -> Scheme:
    if isinstance(scheme, Scheme):
        return scheme
    return _from_text(name_of(scheme, "scheme"))
