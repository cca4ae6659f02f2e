"""A weight as a packed file holds it."""

import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from .. import _checks
from .._io.packed import as_shape
from .._layers.codes import Codes, codes_of
from .._layers.quantizer import Quantizer
from .._layers.rotation import Rotation
from .._tensors.adapters import Tensor
from .._tensors.arrays import Array, to_array
from .._tensors.functional import Quantized
from .storage import Slot
from .unrounding import candidates, extremes_of, same_codes


def weight_name(quantizer: str) -> str | None:
    """Of what a quantizer of this name rounds, or rounds an expert of."""
    found = re.fullmatch(r"(.*)_quantizer(\.\d+)?", quantizer)
    return found[1] if found else None


def rounding_of(quantizer: Quantizer, names: dict[int, str]) -> dict[str, Any]:
    """`names` are those of the model's quantizers, by their ids."""
    found = {"scheme": quantizer._plan.evaluation_scheme, "observer": quantizer._plan.observer}
    group = sorted(names.get(id(peer.quantizer), "") for peer in quantizer._peers)
    return found | ({"group": group} if group else {})


def _parts(slot: Slot, tensor: Tensor) -> Iterator[tuple[Quantizer, Tensor]]:
    part = slot.rows[0].part
    parts = [tensor] if part is None else tensor.detach().unbind(part[0])
    return zip((row.quantizer for row in slot.rows), parts, strict=True)


def plain_entry(entries: dict[str, Any], name: str, like: Any = None) -> Any:
    """Takes out a plain tensor, or gives None. `like` is the dtype and shape that it must have."""
    array = entries.pop(name, None)
    if array is None or (
        isinstance(array, np.ndarray) and like in (None, (array.dtype, array.shape))
    ):
        return array
    raise ValueError(f"{name!r} has the wrong dtype or shape")


class Weight(NamedTuple):
    """What it takes to give a layer values that its quantizers round to the same codes."""

    # One, or one for each expert along `axis`.
    parts: list[Codes]
    axis: int | None = None
    # Where the codes do not suffice: the extremes of the float groups, or even all of the values.
    extremes: Array | None = None
    original: Array | None = None

    @classmethod
    def of(cls, slot: Slot, tensor: Tensor, peers: Any = None) -> "Weight":
        """What the slot's quantizers make of that tensor. `peers` are as for `codes_of`."""
        parts = [codes_of(quantizer, each, peers) for quantizer, each in _parts(slot, tensor)]
        return cls(parts, part[0] if (part := slot.rows[0].part) else None)

    @property
    def dtype(self) -> Any:
        return self.parts[0].quantized.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        shape, axis = self.parts[0].shape, self.axis
        return shape if axis is None else (*shape[:axis], len(self.parts), *shape[axis:])

    def has_codes_of(self, other: "Weight") -> bool:
        pairs = zip(self.parts, other.parts, strict=True)
        return (self.shape, self.axis) == (other.shape, other.axis) and all(
            ours[1:] == theirs[1:] and same_codes(ours.quantized, theirs.quantized)
            for ours, theirs in pairs
        )

    def with_extremes(self, slot: Slot) -> "Weight":
        viewed = (quantizer._viewed(x.detach()) for quantizer, x in _parts(slot, slot.given))
        scheme = self.parts[0].quantized.scheme
        rows = [extremes_of(to_array("it", each), scheme) for each in viewed]
        return self._replace(extremes=np.concatenate(rows))

    def candidates(self, *, is_shared: bool = False) -> Iterator[Array]:
        """Values to try, the rounded ones first.

        A weight that shares its scales cannot be tried by itself, so it takes the last.
        """
        if is_shared:
            *_, last = self.candidates() if self.original is None else [self.original]
            yield last
            return
        count = len(self.parts)
        extremes = [None] * count if self.extremes is None else np.split(self.extremes, count)
        options = [
            map(part.shaped, candidates(part.quantized, each))
            for part, each in zip(self.parts, extremes, strict=True)
        ]
        for values in zip(*options, strict=False):
            yield values[0] if self.axis is None else np.stack(values, self.axis)
        if self.original is not None:
            yield self.original

    def values(self) -> Array:
        return next(self.candidates())

    def stored(self, name: str) -> tuple[dict[str, Any], dict[str, Any] | None]:
        """Its entries in a file, and its view."""
        first = self.parts[0]
        entries: dict[str, Any] = {
            name if self.axis is None else f"{name}:{index}": part.quantized
            for index, part in enumerate(self.parts)
        }
        entries |= {f"{name}:extremes": self.extremes, f"{name}:original": self.original}
        view: dict[str, Any] = {"transposed_groups": first.transposed_groups}
        view |= {"expert_axis": self.axis, "rotation": first.rotation}
        view = {key: each for key, each in view.items() if each is not None}
        entries = {key: each for key, each in entries.items() if each is not None}
        return entries, {"shape": list(self.shape), **view} if view else None

    @classmethod
    def taken(cls, entries: dict[str, Any], name: str, view: Any) -> "Weight":
        """The reverse of `stored`. It takes its entries out."""
        shape = [*(entries[name].codes.shape if view is None else as_shape(view["shape"]))]
        groups, axis = (
            _checks.integer(key, view[key], 0, most) if view and key in view else None
            for key, most in (("transposed_groups", 2**31), ("expert_axis", len(shape) - 1))
        )
        experts = () if axis is None else range(shape.pop(axis))
        found = (
            [entries.pop(name)] if axis is None else [entries.pop(f"{name}:{n}") for n in experts]
        )
        if not found or not all(_fits(q, found[0], shape, groups) for q in found):
            raise ValueError(f"the codes of {name!r} cannot have the view {view}")
        rotation = Rotation(*view["rotation"]).check() if view and "rotation" in view else None
        weight = cls([Codes(q, tuple(shape), groups, rotation) for q in found], axis)
        rows = sum((q.range if q.scale is None else q.scale).size for q in found)
        return weight._replace(
            extremes=plain_entry(entries, f"{name}:extremes", (weight.dtype, (rows, 2))),
            original=plain_entry(entries, f"{name}:original", (weight.dtype, weight.shape)),
        )


def _fits(q: Any, first: Any, shape: list[int], groups: int | None) -> bool:
    if not isinstance(q, Quantized) or q.dtype != first.dtype:
        return False
    if groups is None:
        return list(q.codes.shape) == shape
    return len(shape) > 2 and math.prod(shape) == q.codes.size and not shape[0] % max(groups, 1)
