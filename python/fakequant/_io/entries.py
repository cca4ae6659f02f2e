"""Named tensors of any framework, described before their values are fetched."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from .._tensors.adapters import FLOAT_DTYPES, Tensor
from .._tensors.arrays import dtype_name, is_paddle, obstacle_of, to_array


class Entry(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: str
    load: Callable[[], np.ndarray]
    # Why it is not to be measured, whatever its shape and dtype.
    obstacle: str | None = None
    # Set if it comes from Paddle, whose own names, such as "linear_0.w_0", tell the kind of layer.
    paddle_name: str | None = None

    def reason_to_skip(self) -> str | None:
        if self.obstacle:
            return self.obstacle
        if self.dtype.startswith(("int", "uint")):
            return f"integer ({self.dtype})"
        if self.dtype not in FLOAT_DTYPES and not self.dtype.startswith("float8_"):
            return f"dtype {self.dtype}"
        if not self.shape:
            return "scalar"
        return "empty" if 0 in self.shape else None


def unreadable(name: str, obstacle: str) -> Entry:
    return Entry(name, (), "", lambda: np.empty(0), obstacle)


def entry_of(name: str, tensor: Tensor) -> Entry:
    if obstacle := obstacle_of(tensor):
        return unreadable(name, obstacle)
    load = functools.partial(to_array, name, tensor)
    paddle_name = tensor.name if is_paddle(tensor) else None
    return Entry(name, tuple(tensor.shape), dtype_name(tensor), load, paddle_name=paddle_name)


def leaves(
    tree: object, is_leaf: Callable[[Any], bool] = lambda node: False
) -> Iterator[tuple[str, Any]]:
    """What nested dicts, lists and tuples hold, under dotted names.

    Two may have one name, as under the keys 1 and "1".
    """
    # A pickle can hold a container inside itself. The values keep each id in use.
    seen: dict[int, object] = {}

    def visit(path: tuple[object, ...], node: object) -> Iterator[tuple[str, Any]]:
        if not isinstance(node, Mapping | list | tuple) or is_leaf(node):
            yield ".".join(map(str, path)), node
        elif id(node) not in seen:
            seen[id(node)] = node
            for key, child in node.items() if isinstance(node, Mapping) else enumerate(node):
                yield from visit((*path, key), child)

    return visit((), tree)
