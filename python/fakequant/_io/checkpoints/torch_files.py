"""What `torch.save` writes: a pickle, and the storages that its tensors view.

`torch.load` is safe only with `weights_only`, which refuses pickle protocols 4 and 5, and any file
that has an object of the user's own beside the weights.
"""

import functools
import io
import struct
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..._tensors.arrays import numpy_dtype, span
from ..entries import Entry, unreadable
from .limits import Refusal, check_limit
from .pickles import Call, entries_in, target_of, unpickle

# The first pickle in the format before PyTorch 1.6.
_MAGIC = 0x1950A86A20F9469CFC6C

# By the name of a storage's class. Newer dtypes have an untyped one, of bytes.
_DTYPES = {
    **{"Double": "float64", "Float": "float32", "Half": "float16", "BFloat16": "bfloat16"},
    **{"Long": "int64", "Int": "int32", "Short": "int16", "Char": "int8", "QInt32": "int32"},
    **{"ComplexDouble": "complex128", "ComplexFloat": "complex64", "Bool": "bool"},
}
# Each holds a plain tensor as its first argument.
_WRAPPERS = ("_rebuild_parameter", "_rebuild_device_tensor_from_cpu_tensor")
_OBSTACLES = {
    "_rebuild_sparse_tensor": "sparse",
    "_rebuild_nested_tensor": "nested",
    "_rebuild_qtensor": "quantized",
    "_rebuild_meta_tensor_no_storage": "no values (meta device)",
}


class _Storage(NamedTuple):
    size: int
    # Takes the first byte and the number of bytes.
    read: Callable[[int, int], Any]


def _dtype_of(storage: Call) -> str:
    kind = storage.arguments[1].target.rpartition(".")[2].removesuffix("Storage")
    return _DTYPES.get(kind, "uint8")


def _in_file(path: Path, start: int, size: int) -> _Storage:
    if start + size > path.stat().st_size:
        raise Refusal("it is truncated")
    return _Storage(size, lambda at, count: np.fromfile(path, np.uint8, count, offset=start + at))


def _open_legacy(path: Path) -> tuple[Any, dict[str, _Storage]]:
    with path.open("rb") as stream:
        if _MAGIC.to_bytes(10, "little") not in stream.read(32):
            raise Refusal("it is truncated, or not from torch.save")
        stream.seek(0)
        *_, (saved, references), (keys, _) = (unpickle(stream) for _ in range(5))
        dtypes = {
            each.arguments[2]: _dtype_of(each)
            for each in references
            if each.arguments[0] == "storage"
        }
        storages = {}
        for key in keys:
            start = stream.tell() + 8
            size = int.from_bytes(stream.read(8), "little") * numpy_dtype(dtypes[key]).itemsize
            storages[key] = _in_file(path, start, size)
            stream.seek(start + size)
    return saved, storages


def _open_archive(path: Path, limit: int) -> tuple[Any, dict[str, _Storage]]:
    def inflate(record: zipfile.ZipInfo, at: int, count: int) -> bytes:
        with zipfile.ZipFile(path) as archive, archive.open(record) as member:
            member.seek(at)
            return member.read(count)

    records = {}
    with path.open("rb") as stream, zipfile.ZipFile(stream) as archive:
        for record in archive.infolist():
            # They are all in one folder, of any name.
            name, size = record.filename.partition("/")[2], record.file_size
            if record.compress_type == zipfile.ZIP_STORED:
                # Not through zipfile, since torch may leave the checksums out. A record's header
                # has 30 bytes, which end with the lengths of two more fields.
                stream.seek(record.header_offset)
                fields = sum(struct.unpack("<26xHH", stream.read(30)))
                records[name] = _in_file(path, stream.tell() + fields, size)
            else:
                check_limit(record.filename, size, limit)
                records[name] = _Storage(size, functools.partial(inflate, record))
    if "data.pkl" not in records:
        raise Refusal("it is a zip archive, but not from torch.save")

    def whole(name: str) -> bytes:
        return bytes(records[name].read(0, records[name].size))

    if "byteorder" in records and whole("byteorder") != b"little":
        raise Refusal("it is big-endian; load it in PyTorch, and save it again")
    saved, _ = unpickle(io.BytesIO(whole("data.pkl")))
    return saved, {name.removeprefix("data/"): each for name, each in records.items()}


def _strided(storages: dict[str, _Storage], name: str, arguments: tuple[Any, ...]) -> Entry:
    reference, offset, shape, strides, *rest = arguments
    # Among the rest may be a dtype, and a dict of flags.
    named = [each.target.removeprefix("torch.") for each in rest if callable(each)]
    dtype = named[0] if named else _dtype_of(reference)
    is_negated = any(isinstance(each, dict) and each.get("neg") for each in rest)
    # Before PyTorch 0.4, a storage could be part of another.
    _, _, key, _, _, *view = reference.arguments
    offset += view[0][1] if view and view[0] else 0
    try:
        item = numpy_dtype(dtype)
    except AttributeError:
        return unreadable(name, f"dtype {dtype}")
    storage, first, count = (
        storages[key],
        *(n * item.itemsize for n in (offset, span(shape, strides))),
    )
    if count and not storage.size:
        return unreadable(name, "no values (freed)")
    if min(offset, *shape, *strides, 0) < 0 or (count and first + count > storage.size):
        raise Refusal(f"it is damaged: {name!r} claims {first + count:,} bytes that it lacks")

    def load() -> np.ndarray:
        steps = [each * item.itemsize for each in strides]
        array: np.ndarray = np.ndarray(shape, item, storage.read(first, count), 0, steps)
        return -array if is_negated else array

    return Entry(name, tuple(shape), dtype, load)


def _describe(storages: dict[str, _Storage], name: str, node: Any) -> Entry | None:
    if not target_of(node).startswith(("torch._utils.", "torch._tensor.", "torch.tensor.")):
        return None
    function, arguments = node.target.rpartition(".")[2], node.arguments
    if function.startswith("_rebuild_from_type"):
        # A subclass of Tensor, or one with attributes.
        return _describe(storages, name, arguments[0](*arguments[2]))
    if function.startswith(_WRAPPERS):
        return _describe(storages, name, arguments[0])
    if function.startswith("_rebuild_tensor"):
        return _strided(storages, name, arguments)
    if function == "_rebuild_wrapper_subclass":
        return unreadable(name, f"wrapped in a {arguments[0].target.rpartition('.')[2]}")
    return unreadable(name, _OBSTACLES.get(function, f"made by {node.target}"))


def read_torch(path: Path, limit: int) -> list[Entry]:
    with path.open("rb") as stream:
        is_archive = stream.read(2) == b"PK"
    saved, storages = _open_archive(path, limit) if is_archive else _open_legacy(path)
    return entries_in(saved, path.stem, functools.partial(_describe, storages))
