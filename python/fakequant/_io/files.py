"""Writes a file whole or not at all, and reads and writes our own safetensors files."""

import errno
import fcntl
import os
import re
import shutil
import stat
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from .. import _checks
from .._tensors.arrays import Array, numpy_dtype

PathLike = str | os.PathLike[str]

_DRAFTS = ".fakequant-"
# Where the Hugging Face hub, Ollama and DVC keep files under their hashes.
_CACHED = re.compile(r"/(blobs/(sha256-)?[0-9a-f]+|[0-9a-f]{30,})$")
_KIND, _VERSION = "fakequant.kind", "fakequant.version"
# The dtypes that safetensors can give to NumPy.
_DTYPES = {"BOOL", "U8", "I8", "U16", "I16", "U32", "I32", "U64", "I64", "F16", "F32", "F64"}


def as_path(path: PathLike) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise _checks.wrong_type("path", "a string or a path", path)
    return Path(path).expanduser()


@contextmanager
def _writing(path: PathLike) -> Iterator[None]:
    """Makes an OSError name the user's file, and not a draft."""
    try:
        yield
    except OSError as error:
        if str(error).startswith("cannot write "):
            raise
        is_ours = error.filename is None or _DRAFTS in str(error.filename)
        reason = (is_ours and error.strerror) or error
        named = type(OSError(error.errno, ""))(f"cannot write {path}: {reason}")
        named.errno = error.errno
        vars(named).update(vars(error))  # Its notes.
        raise named from error


def destination(path: PathLike) -> Path:
    """The file that a write to `path` replaces, behind any link, if it may be replaced."""
    given = as_path(path)
    with _writing(path):
        target = Path(os.path.realpath(given))
        if not target.parent.is_dir():
            raise OSError(errno.ENOENT, f"there is no folder {target.parent}")
        try:
            mode = given.stat().st_mode
        except FileNotFoundError:
            mode = stat.S_IFREG | stat.S_IWUSR
        if os.fspath(path).endswith("/") or not stat.S_ISREG(mode):
            raise ValueError(f"cannot write {path}: it is a folder or a device, not a file")
        # A rename asks only the folder, and root may write anything.
        if not mode & 0o222 or (target.exists() and not os.access(target, os.W_OK)):
            raise OSError(errno.EACCES, "it is write-protected")
        if given.is_symlink() and _CACHED.search(str(target)):
            raise OSError(
                errno.EACCES,
                f"it is a link to {target}, in a cache whose files are shared and named after "
                "their content. Remove the link, or choose another name.",
            )
    return target


def _stage(draft: Path, target: Path, folder: Path) -> None:
    """Puts the draft on the disk as `new` in the folder, with the target's permissions."""
    new = folder / "new"
    # The writer may have made a file that only its owner can read.
    new.touch()
    wanted = (target if target.exists() else new).stat()
    try:
        draft.rename(new)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        shutil.copyfile(draft, new)
    with new.open("rb") as file:
        os.fsync(file.fileno())
    for owner in (-1, wanted.st_gid), (wanted.st_uid, -1):
        with suppress(OSError):  # Not everybody may give a file away.
            os.chown(new, *owner)
    new.chmod(stat.S_IMODE(wanted.st_mode))


def _swap(folders: dict[Path, Path]) -> None:
    """Replaces each target by the `new` of its folder, or none of them."""
    if len(folders) == 1:
        ((target, folder),) = folders.items()
        (folder / "new").replace(target)
        return
    # The first goes first and comes last, so that not even a crash leaves a mixed set.
    try:
        for target, folder in folders.items():
            if target.exists():
                target.rename(folder / "old")
        for target, folder in reversed(folders.items()):
            (folder / "new").replace(target)
    except BaseException:
        for target, folder in folders.items():
            if not (folder / "new").exists():
                target.unlink()
        for target, folder in reversed(folders.items()):
            if (folder / "old").exists():
                (folder / "old").rename(target)
        raise


@contextmanager
def atomic_path(path: PathLike) -> Iterator[Path]:
    """Yields a path with the same name in an empty folder, for a writer to fill.

    If the block succeeds, every file in that folder replaces the one of its name beside `path`:
    all of them or none. A link stays, and its target is replaced.
    """
    given, first = as_path(path), destination(path)
    with _writing(path), ExitStack() as stack, ExitStack() as locks:

        def folder_beside(target: Path) -> Path:
            folder = tempfile.mkdtemp(prefix=_DRAFTS, dir=target.parent)
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
            return Path(folder)

        draft = folder_beside(first) / given.name
        yield draft
        folders: dict[Path, Path] = {}
        if others := sorted(set(draft.parent.iterdir()) - {draft}):
            # The ranks of a job may all write the same set. Not every file system has locks.
            with suppress(OSError):
                locks.callback(os.close, lock := os.open(first.parent, os.O_RDONLY))
                fcntl.flock(lock, fcntl.LOCK_EX)
        for each in draft, *others:
            name = given.with_name(each.name)
            if (target := destination(name)) in folders:
                raise ValueError(f"cannot write {name}: it and {path} are links to one file")
            with _writing(name):
                folders[target] = folder_beside(target)
                _stage(each, target, folders[target])
        try:
            _swap(folders)
        except BaseException as error:
            for target, folder in folders.items():
                if (folder / "old").exists():
                    stack.pop_all()
                    error.add_note(f"The earlier {target} could not be put back from {folder}/old.")
            raise


def check_new(path: PathLike, overwrite: bool) -> None:
    """An empty folder is as good as none."""
    given = as_path(path)
    is_taken = any(given.iterdir()) if given.is_dir() else given.exists()
    if is_taken and not overwrite:
        raise FileExistsError(f"{path} exists; ask to overwrite it, or choose another name")


@contextmanager
def atomic_folder(path: PathLike, first: str, stale: str | None) -> Iterator[Path]:
    """As `atomic_path` for the file `first` in the folder at `path`, which it makes if need be.

    Earlier files that match the pattern `stale` go, and any others stay.
    """
    folder = as_path(path)
    with _writing(path), ExitStack() as undo:
        for each in reversed([e for e in (folder, *folder.parents) if not e.exists()]):
            each.mkdir()
            undo.callback(each.rmdir)
        with atomic_path(folder / first) as draft:
            yield draft
            new = {each.name for each in draft.parent.iterdir()}
        undo.pop_all()
        for each in folder.glob(stale) if stale else ():
            if each.name not in new:
                each.unlink()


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
            raise OSError(str(error)) from None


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


def version_of(metadata: Mapping[str, str]) -> int:
    return int(metadata[_VERSION])


def _read(path: PathLike, file: Any, name: str) -> Array:
    try:
        if (dtype := file.get_slice(name).get_dtype()) == "BF16":
            numpy_dtype("bfloat16")  # Makes the name known to NumPy.
        elif dtype not in _DTYPES:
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
