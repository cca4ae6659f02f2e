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


def extremes(quantizer: Any, x: Tensor, others: Mapping[int, Tensor] | None = None) -> Tensor:
    """A small tensor that has the ranges of the fused weight. x is the quantizer's own part.

    `others` stand in for the peers' weights, by their quantizers' ids.
    """
    library, plan = quantizer._library, quantizer._plan
    kept = None if quantizer._settings.has_one_group() else plan.axis % x.ndim
    axes, parts = [axis for axis in range(x.ndim) if axis != kept], []
    for peer in quantizer._peers:
        weight = x
        if peer.quantizer is not quantizer:
            weight = others.get(id(peer.quantizer)) if others else None
            weight = peer.layer._float_weight(peer.name) if weight is None else weight
            weight = peer.quantizer._viewed(quantizer._whole(weight, x))
        parts += quantizer._bounds(quantizer._constant(weight), axes)
    return library.nan_to_num(library.concat(parts, axes[0]), 0.0, 0.0, 0.0)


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
