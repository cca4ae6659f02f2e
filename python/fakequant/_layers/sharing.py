"""One range for several quantizers.

Each keeps a state of its own, so checkpoints, sharding and recomputation see nothing shared.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from .._tensors.adapters import Tensor


class Peer(NamedTuple):
    quantizer: Any
    # The layer that has its weight as `name`. None if the peers need no look at it.
    layer: Any
    name: str


def _merged(weight: Tensor, kept: int | None, into: int) -> Tensor:
    """With all axes but `kept` merged into one."""
    shape = [-1 if axis == into else 1 for axis in range(weight.ndim)]
    if kept is not None:
        shape[kept] = weight.shape[kept]
    return (weight.moveaxis(kept, -1) if kept else weight).reshape(shape)


def extremes(quantizer: Any, x: Tensor, others: Mapping[int, Tensor] | None = None) -> Tensor:
    """A small tensor that has the ranges of the fused weight. x is the quantizer's own part.

    `others` stand in for the peers' weights, by their quantizers' ids.
    """
    library, plan = quantizer._library, quantizer._plan
    kept = None if quantizer._settings.has_one_group() else plan.axis % x.ndim
    axes = [axis for axis in range(x.ndim) if axis != kept]
    parts: list[Tensor] = []
    # No few values have the mean of all.
    by_mean = quantizer._settings.scheme.scale_rule == "mean"
    for peer in quantizer._peers:
        weight = x
        if peer.quantizer is not quantizer:
            weight = others.get(id(peer.quantizer)) if others else None
            weight = peer.layer._float_weight(peer.name) if weight is None else weight
            weight = peer.quantizer._viewed(quantizer._whole(weight, x))
        weight = quantizer._constant(weight)
        parts += [_merged(weight, kept, axes[0])] if by_mean else quantizer._bounds(weight, axes)
    fused = library.concat(parts, axes[0])
    return fused if by_mean else library.nan_to_num(fused, 0.0, 0.0, 0.0)


def largest_state(quantizer: Any) -> dict[str, Tensor]:
    """The peers' ranges differ only if their inputs did."""
    state: dict[str, Tensor] = quantizer._state()
    # The history of a window is long, and evaluation reads only that of a learned range.
    names = ["range", "count", "share"] + ["history"] * (quantizer._observer == "learned")
    for peer in quantizer._peers:
        other = peer.quantizer
        if other is not quantizer and other._observer == quantizer._observer and other._groups():
            theirs, larger = other._state(), quantizer._library.maximum
            state |= {name: larger(state[name].detach(), theirs[name].detach()) for name in names}
    return state
