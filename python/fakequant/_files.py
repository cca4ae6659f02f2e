"""Writes a file whole or not at all, and reads and writes our own safetensors files."""

import os
import stat
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from . import _checks

PathLike = str | os.PathLike[str]
Array = np.ndarray[Any, Any]

_KIND, _VERSION = "fakequant.kind", "fakequant.version"
# The dtypes that safetensors can give to NumPy.
_DTYPES = {"BOOL", "U8", "I8", "U16", "I16", "U32", "I32", "U64", "I64", "F16", "F32", "F64"}


def as_path(path: PathLike) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise _checks.wrong_type("path", "a string or a path", path)
    return Path(path).expanduser()


@contextmanager
def atomic_path(path: PathLike) -> Iterator[Path]:
    """Yields a path to write to, which replaces `path` only if the block succeeds."""
    # Resolved, so that a link goes on pointing to the new content.
    target = as_path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: there is no folder {target.parent}")
    if os.fspath(path).endswith("/") or (target.exists() and not target.is_file()):
        raise ValueError(f"cannot write {path}: it is a folder or a device, not a file")
    # In a folder of its own the file keeps its name, whose suffix some writers go by.
    with tempfile.TemporaryDirectory(prefix=".fakequant-", dir=target.parent) as folder:
        draft = Path(folder, target.name)
        draft.touch()
        mode = (target if target.exists() else draft).stat().st_mode
        yield draft
        with draft.open("rb") as file:
            os.fsync(file.fileno())
        # The writer may have swapped in a file that only its owner can read.
        draft.chmod(stat.S_IMODE(mode))
        draft.replace(target)


def save_tensors(
    path: PathLike,
    kind: str,
    version: int,
    tensors: Mapping[str, Array],
    metadata: Mapping[str, str],
) -> None:
    from safetensors import SafetensorError
    from safetensors.numpy import save_file

    # safetensors ignores strides.
    dense = {name: np.asarray(each, order="C") for name, each in tensors.items()}
    with atomic_path(path) as draft:
        try:
            save_file(dense, draft, {**metadata, _KIND: kind, _VERSION: str(version)})
        except SafetensorError as error:
            raise OSError(f"cannot write {path}: {error}") from None


def load_tensors(
    path: PathLike, kind: str, version: int
) -> tuple[dict[str, Array], dict[str, str]]:
    """What `save_tensors` wrote for this kind of file, at any version up to this one."""
    from safetensors import SafetensorError, safe_open

    source = as_path(path)
    # Python's own errors name the file, and those of safetensors do not.
    with source.open("rb") as stream:
        if not stream.read(1):
            raise ValueError(f"{path} is empty")
    try:
        with safe_open(source, "numpy") as file:
            metadata = file.metadata() or {}
            _check_label(path, metadata, kind, version)
            names = file.keys()
            return {name: _read(path, file, name) for name in names}, metadata
    except SafetensorError as error:
        raise ValueError(f"{path} is truncated, or is not a safetensors file: {error}") from None


def _read(path: PathLike, file: Any, name: str) -> Array:
    try:
        if (dtype := file.get_slice(name).get_dtype()) not in _DTYPES:
            raise ValueError(f"its dtype is {dtype}")
        return np.asarray(file.get_tensor(name))
    except ValueError as error:
        raise ValueError(f"{path} is damaged: cannot read {name!r}: {error}") from None


def _check_label(path: PathLike, metadata: Mapping[str, str], kind: str, version: int) -> None:
    if _KIND not in metadata:
        raise ValueError(f"{path} is a safetensors file, but not a fakequant {kind} file")
    if metadata[_KIND] != kind:
        raise ValueError(f"{path} is a fakequant {metadata[_KIND]!r} file, not a {kind!r} file")
    if metadata.get(_VERSION) not in [str(each + 1) for each in range(version)]:
        raise ValueError(
            f"{path} has version {metadata.get(_VERSION)!r}, and this fakequant reads {kind} files "
            f"up to version {version}. A newer file needs a newer fakequant."
        )
