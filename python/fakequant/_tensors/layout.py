"""Strides: when a tensor is dense in another order of its axes, and when two tensors overlap."""

import dataclasses
import functools
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from .._scheme import Scheme, as_scheme


class Layout(NamedTuple):
    address: int
    shape: tuple[int, ...]
    byte_strides: tuple[int, ...]
    item_size: int

    def long_axes(self) -> list[tuple[int, int]]:
        return [axis for axis in zip(self.shape, self.byte_strides, strict=True) if axis[0] > 1]


@functools.lru_cache(maxsize=256)
def dense_order(
    shape: tuple[int, ...], strides: tuple[int, ...], item_size: int
) -> tuple[int, ...] | None:
    """Another order of axes, in which the tensor is row-major with no gaps, if there is one."""
    order = sorted(range(len(shape)), key=lambda axis: -strides[axis])
    expected = item_size
    for axis in reversed(order):
        if shape[axis] != 1 and strides[axis] != expected:
            return None
        expected *= shape[axis]
    return None if order == sorted(order) else tuple(order)


@functools.lru_cache(maxsize=256)
def inverse(order: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(sorted(range(len(order)), key=order.__getitem__))


@functools.lru_cache(maxsize=256)
def reorder_scheme(text: str, order: tuple[int, ...]) -> Scheme | None:
    """The scheme that makes the same groups once the axes are in `order`, if there is one."""
    scheme, rank = as_scheme(text), len(order)
    if isinstance(scheme.block, tuple):
        if order[-2:] == (rank - 1, rank - 2):
            return dataclasses.replace(scheme, block=scheme.block[::-1])
        return scheme if order[-2:] == (rank - 2, rank - 1) else None
    if scheme.axis is None and scheme.block is None:
        return scheme
    axis = -1 if scheme.axis is None else scheme.axis
    # The kernel refuses any other axis, in the caller's own terms.
    if isinstance(axis, str) or not -rank <= axis < rank:
        return None
    return dataclasses.replace(scheme, axis=order.index(axis % rank))


def _addresses_only(layout: Layout) -> np.ndarray:
    """An array that is never read, so its memory may be a device's."""
    interface = {
        "version": 3,
        "data": (layout.address, True),
        "shape": layout.shape,
        "strides": layout.byte_strides,
        "typestr": f"|V{layout.item_size}",
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def check_out(x: Layout, out: Layout) -> None:
    if 0 in x.shape:
        return
    extent = out.item_size
    for length, stride in sorted(out.long_axes(), key=lambda axis: abs(axis[1])):
        if abs(stride) < extent:
            raise ValueError("out has elements that may share memory, as a broadcast view's do")
        extent += (length - 1) * abs(stride)
    if x.address == out.address and x.long_axes() == out.long_axes():
        return
    if np.shares_memory(_addresses_only(x), _addresses_only(out)):
        raise ValueError("out partly overlaps x; it must be the same memory or apart from it")
