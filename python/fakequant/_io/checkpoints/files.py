"""Reads one file by its extension, and turns whatever goes wrong into one line that names it."""

import functools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from ..._tensors.arrays import numpy_dtype
from ..entries import Entry
from .limits import Refusal, check_limit
from .numpy_files import read_npy, read_npz
from .paddle_files import read_paddle
from .safetensors_files import read_safetensors
from .torch_files import read_torch

# Each takes the path and the size limit, for what it must decompress before it can list.
READERS = {
    ".safetensors": read_safetensors,
    ".npy": read_npy,
    ".npz": read_npz,
    ".pt": read_torch,
    ".pth": read_torch,
    ".bin": read_torch,
    ".ckpt": read_torch,
    ".tar": read_torch,
    ".pdparams": read_paddle,
    ".pdema": read_paddle,
    ".pdopt": read_paddle,
}


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except Refusal as error:
        raise ValueError(f"cannot read {path}: {error}") from None
    except PermissionError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    except MemoryError:
        raise ValueError(f"cannot read {path}: it claims more than memory can hold") from None
    # On a damaged file, the libraries raise errors of every type.
    except Exception as error:
        detail = str(error).strip().partition("\n")[0].partition(". ")[0][:160]
        raise ValueError(
            f"cannot read {path}: it is truncated, damaged or not a {path.suffix} file "
            f"({detail or type(error).__name__})"
        ) from None


def check_file(path: Path) -> None:
    if not path.is_file():
        cause = "it is not a regular file" if path.exists() else "there is no such file"
        raise ValueError(f"cannot read {path}: {cause}")
    with path.open("rb") as stream:
        head = stream.read(64)
    if not head:
        raise ValueError(f"cannot read {path}: it is empty")
    if head.startswith(b"version https://git-lfs"):
        raise ValueError(f"cannot read {path}: it is a Git LFS pointer; run git lfs pull")


def _load(path: Path, entry: Entry) -> np.ndarray:
    with reading(path):
        return entry.load()


def read_file(path: Path, limit: int) -> list[Entry]:
    check_file(path)
    reader = READERS.get(path.suffix.lower())
    if reader is None:
        raise ValueError(f"cannot read {path}: its name must end in one of {', '.join(READERS)}")
    with reading(path):
        entries = reader(path, limit)
        for entry in entries:
            if not entry.reason_to_skip():
                size = math.prod(entry.shape) * numpy_dtype(entry.dtype).itemsize
                check_limit(entry.name, size, limit)
    return [each._replace(load=functools.partial(_load, path, each)) for each in entries]
