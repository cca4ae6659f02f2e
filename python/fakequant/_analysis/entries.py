"""Named tensors of any framework, described before their values are fetched."""

import functools
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from .._adapters import FLOAT_DTYPES, Tensor


class Entry(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: str
    load: Callable[[], np.ndarray]
    # Why its values cannot be fetched.
    obstacle: str | None = None

    def reason_to_skip(self) -> str | None:
        if self.dtype.startswith(("int", "uint")):
            return f"integer ({self.dtype})"
        if self.dtype not in FLOAT_DTYPES and not self.dtype.startswith("float8_"):
            return f"dtype {self.dtype}"
        if not self.shape:
            return "scalar"
        return "empty" if 0 in self.shape else self.obstacle


def numpy_dtype(name: str) -> np.dtype[Any]:
    if hasattr(np, name):
        return np.dtype(name)
    # Only now, since it is slow to load.
    import ml_dtypes

    scalar: type[np.generic] = getattr(ml_dtypes, name)
    return np.dtype(scalar)


def _on_host(tensor: Tensor, dtype: str) -> np.ndarray:
    if isinstance(tensor, np.ndarray):
        return np.asarray(tensor)
    tensor = tensor.detach().cpu()
    if dtype in ("float16", "float32", "float64"):
        return np.asarray(tensor.numpy())
    # The frameworks give NumPy no bfloat16 or float8, but they do give their bits.
    framework = sys.modules["paddle" if hasattr(tensor, "stop_gradient") else "torch"]
    bits = tensor.contiguous().view(framework.int16 if dtype == "bfloat16" else framework.int8)
    return np.asarray(bits.numpy()).view(numpy_dtype(dtype))


def entry_of(name: str, tensor: Tensor) -> Entry:
    is_array = isinstance(tensor, np.ndarray)
    dtype = tensor.dtype.name if is_array else str(tensor.dtype).rpartition(".")[2]
    obstacle = None
    if getattr(tensor, "is_meta", False):
        obstacle = "no values (meta device)"
    elif "sparse" in str(getattr(tensor, "layout", "")).lower():
        obstacle = "sparse"
    load = functools.partial(_on_host, tensor, dtype)
    return Entry(name, tuple(tensor.shape), dtype, load, obstacle)


def leaves(tree: object) -> Iterator[tuple[str, Any]]:
    """What nested dicts, lists and tuples hold, under dotted names."""
    # A pickle can hold a container inside itself. The values keep each id in use.
    seen: dict[int, object] = {}

    def visit(path: tuple[object, ...], node: object) -> Iterator[tuple[str, Any]]:
        if not isinstance(node, Mapping | list | tuple):
            yield ".".join(map(str, path)), node
        elif id(node) not in seen:
            seen[id(node)] = node
            for key, child in node.items() if isinstance(node, Mapping) else enumerate(node):
                yield from visit((*path, key), child)

    return visit((), tree)


def entries_in(named: Iterable[tuple[str, Any]]) -> list[Entry]:
    """The tensors among leaves. Two may have one name, as under the keys 1 and "1"."""
    return [
        entry_of(name, leaf)
        for name, leaf in named
        if isinstance(leaf, np.ndarray) or hasattr(leaf, "detach")
    ]
