"""Packed codes and scales in a safetensors file. docs/files.md gives the layout."""

import json
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from .. import _checks
from .._scheme import Scheme, as_scheme
from .._tensors import arrays as _arrays
from .._tensors.adapters import FLOAT_DTYPES, Tensor, adapter_for, scale_dtype
from .._tensors.arrays import Array, numpy_dtype
from .._tensors.functional import Quantized
from .._tensors.scales import Scales
from . import bits
from .files import PathLike, load_tensors, save_tensors

_KIND, _VERSION = "packed", 4
_FIRST_DTYPES = (
    *FLOAT_DTYPES,
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
    "bool",
)
_FLOAT8 = ("e3m4", "e4m3", "e4m3b11fnuz", "e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")
# safetensors does not give these to NumPy, so their bit patterns or their parts are stored.
_PATTERNS = {
    **{f"float8_{each}": "uint8" for each in _FLOAT8},
    "complex64": "float32",
    "complex128": "float64",
}
PLAIN_DTYPES = (*_FIRST_DTYPES, *_PATTERNS)


def _storage(dtype: str) -> str:
    return _PATTERNS.get(dtype, dtype)


def _fields(scheme: Scheme, shape: tuple[int, ...], has_tensor_scale: bool) -> list[Any]:
    """With their shapes. A tensor scale comes first, and given scales may do without one."""
    shapes = Scales.shapes(scheme, tuple(scheme._native.scale_shape(shape)))
    return [*(shapes if has_tensor_scale else Scales(*shapes[:3])).given().items()][::-1]


def _whole_steps(stored: Array, scheme: Scheme, tensor_scale: Array | None, dtype: str) -> Array:
    with np.errstate(all="ignore"):
        steps = stored.view(numpy_dtype(scheme.scale_format)).astype(dtype)
        return steps if tensor_scale is None else np.asarray(steps * tensor_scale)


def _narrowed(steps: Array, scheme: Scheme, tensor_scale: Array | None) -> Array:
    """In the scheme's scale format, unless they were given and lie off its grid."""
    if scheme.scale_format == "float32":
        return steps
    with np.errstate(all="ignore"):
        inner = steps if tensor_scale is None else np.asarray(steps / tensor_scale)
        narrow = inner.astype(numpy_dtype(scheme.scale_format)).view(_storage(scheme.scale_format))
    restored = _whole_steps(narrow, scheme, tensor_scale, steps.dtype.name)
    return narrow if np.array_equal(restored, steps, equal_nan=True) else steps


def _check_steps(name: str, steps: Array, scheme: Scheme) -> None:
    # A power of two is NaN for a block that held NaN.
    is_marked = np.isnan(steps) & (scheme.scale_format == "float8_e8m0fnu")
    may_be_zero = name.endswith("range") or scheme._native.has_zero_scales
    sizes = np.abs(steps) if scheme._native.has_negative_scales else steps
    if not ((np.isfinite(steps) & (sizes >= 0 if may_be_zero else sizes > 0)) | is_marked).all():
        raise ValueError(f"{name} must be finite and positive")


def _field(q: Quantized, name: str, dtype: str, shape: tuple[int, ...]) -> Array:
    value = getattr(q, name)
    if value is None:
        raise ValueError(f"its scheme '{q.scheme}' needs a {name}")
    array = np.asarray(
        _arrays.to_array(f"its {name}", value) if hasattr(value, "dtype") else value, dtype
    )
    if array.shape not in (shape, ()):
        raise ValueError(f"its {name} must have shape {shape}, got {array.shape}")
    if name != "zero_point":
        _check_steps(f"its {name}", array, as_scheme(q.scheme))
    return np.broadcast_to(array, shape)


def _pack(q: Quantized) -> tuple[dict[str, Any], dict[str, Array]]:
    """Its description, and its arrays by their suffixes."""
    scheme, codes = as_scheme(q.scheme), _arrays.to_array("its codes", q.codes)
    format, dtype = scheme._native.format, adapter_for("codes", q.codes).dtype_name(q.dtype)
    if codes.dtype != format.code_dtype or dtype not in FLOAT_DTYPES:
        raise ValueError(
            f"it needs {format.code_dtype} codes and a float dtype, got {codes.dtype} and {dtype}"
        )
    arrays = {":codes": bits.pack(codes, format)}
    for name, shape in _fields(scheme, codes.shape, q.tensor_scale is not None):
        values = _field(q, name, "int32" if name == "zero_point" else scale_dtype(dtype), shape)
        if name == "zero_point":
            values = bits.pack(values, format)
        elif name != "tensor_scale":
            values = _narrowed(values, scheme, arrays.get(":tensor_scale"))
        arrays[":" + name] = values
    return {"dtype": dtype, "shape": codes.shape, "scheme": str(scheme)}, arrays


def _plain(name: str, tensor: Tensor) -> tuple[dict[str, Any], dict[str, Array]]:
    _arrays.check_readable(repr(name), tensor)
    if (dtype := _arrays.dtype_name(tensor)) not in PLAIN_DTYPES:
        raise TypeError(f"{name!r} must be one of {', '.join(PLAIN_DTYPES)}, got {dtype}")
    array = _arrays.to_array(repr(name), tensor)
    parts = array[..., None] if array.dtype.kind == "c" else array
    return {"dtype": dtype, "shape": array.shape}, {"": parts.view(_storage(dtype))}


def write(
    path: PathLike, tensors: Mapping[str, Any], metadata: Mapping[str, str], least: int = 1
) -> None:
    """`least` is the version that the metadata needs."""
    index, stored = {}, {}
    for name, value in tensors.items():
        _checks.text("each name in tensors", name)
        try:
            packs = isinstance(value, Quantized)
            index[name], arrays = _pack(value) if packs else _plain(name, value)
        except ValueError as error:
            raise ValueError(f"cannot pack {name!r}: {error}") from None
        for suffix, array in arrays.items():
            if name + suffix in stored or name + suffix == "__metadata__":
                raise ValueError(f"cannot pack {name!r}: the name {name + suffix!r} is taken")
            stored[name + suffix] = array
    # The lowest that can hold the content, for the sake of older readers.
    version = 1 if all(each["dtype"] in _FIRST_DTYPES for each in index.values()) else 2
    if any(each.dtype.name == "bfloat16" for each in stored.values()):
        version = 3
    save_tensors(
        path, _KIND, max(version, least), stored, {**metadata, "tensors": json.dumps(index)}
    )


def _take(stored: dict[str, Array], name: str, shape: tuple[int, ...], *dtypes: str) -> Array:
    array = stored.pop(name)
    if array.dtype == np.uint16 and "bfloat16" in dtypes:
        array = array.view(numpy_dtype("bfloat16"))  # Before version 3.
    if array.shape != shape or array.dtype.name not in dtypes:
        raise ValueError(
            f"{name!r} must be {' or '.join(dtypes)} of shape {shape}, got {array.dtype} of shape "
            f"{array.shape}"
        )
    return array


def _unpack(
    stored: dict[str, Array], name: str, shape: tuple[int, ...], dtype: str, scheme: Scheme
) -> Quantized:
    format, wide = scheme._native.format, scale_dtype(dtype)

    def codes(suffix: str, shape: tuple[int, ...]) -> Array:
        count = math.prod(shape)
        stream = _take(stored, name + suffix, (bits.packed_size(count, format),), "uint8")
        return bits.unpack(stream, count, format).reshape(shape)

    fields: dict[str, Any] = {"codes": codes(":codes", shape)}
    for field, groups in _fields(scheme, shape, f"{name}:tensor_scale" in stored):
        if field == "zero_point":
            fields[field] = codes(":zero_point", groups).astype(np.int32)
            continue
        narrow = wide if field == "tensor_scale" else _storage(scheme.scale_format)
        steps = _take(stored, f"{name}:{field}", groups, *dict.fromkeys((narrow, wide)))
        if steps.dtype != wide:
            steps = _whole_steps(steps, scheme, fields.get("tensor_scale"), wide)
        _check_steps(f"{name}:{field}", steps, scheme)
        fields[field] = steps
    return Quantized(scheme=scheme, dtype=numpy_dtype(dtype), **fields)


def as_shape(lengths: Any) -> tuple[int, ...]:
    return tuple(_checks.integer("a length", each, 0, 2**48) for each in lengths)


def _entry(stored: dict[str, Array], name: str, description: Any) -> Array | Quantized:
    dtype, shape = description["dtype"], as_shape(description["shape"])
    if dtype not in (FLOAT_DTYPES if "scheme" in description else PLAIN_DTYPES):
        raise ValueError(f"{name!r} has the dtype {dtype!r}")
    if "scheme" in description:
        return _unpack(stored, name, shape, dtype, as_scheme(description["scheme"]))
    parts = (*shape, 2) if dtype.startswith("complex") else shape
    return _take(stored, name, parts, _storage(dtype)).view(numpy_dtype(dtype)).reshape(shape)


@contextmanager
def blaming(path: PathLike) -> Iterator[None]:
    """Turns any fault of a file's JSON, which can have any structure, into one error."""
    try:
        yield
    except KeyError as error:
        raise ValueError(f"{path} is damaged: it lacks {error}") from None
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(f"{path} is damaged: {error}") from None


def read(path: PathLike) -> tuple[dict[str, Any], dict[str, str]]:
    stored, metadata = load_tensors(path, _KIND, _VERSION)
    with blaming(path):
        index = json.loads(metadata["tensors"])
        entries = {name: _entry(stored, name, each) for name, each in index.items()}
        if stored:
            raise ValueError(f"nothing describes {min(stored)!r}")
    return entries, metadata


def save_packed(tensors: Mapping[str, Any], path: PathLike) -> None:
    """Writes named tensors of any framework to one safetensors file, whole or not at all.

    A `Quantized` takes its format's bits for each code, and its scale format's for each scale.
    Other tensors are stored as they are.
    """
    if not isinstance(tensors, Mapping):
        raise _checks.wrong_type("tensors", "a dict from names to tensors or Quantized", tensors)
    write(path, tensors, {})


def load_packed(path: PathLike) -> dict[str, Any]:
    """Reads a packed file into NumPy arrays, and `Quantized` that hold NumPy arrays.

    Raises:
        ValueError: The file is damaged, of another kind, or from a later version.
    """
    return read(path)[0]
