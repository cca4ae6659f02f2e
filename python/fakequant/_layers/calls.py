"""Lets a call that the backward pass recomputes round as it did the first time."""

import itertools
from collections import deque
from dataclasses import dataclass

from .._tensors.adapters import Tensor

# How many calls of a layer may await a backward pass.
_KEPT = 64

_Scales = tuple[Tensor, Tensor]


@dataclass(slots=True)
class _Call:
    # A hash of its input. On a GPU it stays a tensor until a call is recomputed.
    sample: int | Tensor
    scales: _Scales
    # Its place among the calls of all quantizers.
    serial: int
    was_recalled: bool = False

    def matches(self, sample: int) -> bool:
        self.sample = int(self.sample)
        return self.sample == sample


class Calls:
    """The latest training calls of one quantizer, whose observer has moved on since."""

    _serials = itertools.count()
    _expected = -1

    def __init__(self) -> None:
        self._calls: deque[_Call] = deque(maxlen=_KEPT)
        self._since_backward = 0
        self._is_in_backward = False

    def note(self, sample: Tensor, scales: _Scales) -> _Scales:
        self._since_backward = 1 if self._is_in_backward else self._since_backward + 1
        self._is_in_backward = False
        self._calls.appendleft(_Call(sample, scales, next(Calls._serials)))
        return scales

    def recall(self, sample: Tensor) -> _Scales | None:
        """None for an input that differs from the first time, as one from atomic sums may."""
        self._is_in_backward, sample = True, int(sample)
        # Calls may have equal inputs, as a weight's do. A segment is recomputed in its own order,
        # and the latest segment first.
        order = sorted(self._calls, key=lambda c: (c.was_recalled, c.serial != Calls._expected))
        for call in order:
            if call.matches(sample):
                call.was_recalled, Calls._expected = True, call.serial + 1
                return call.scales
        if self._since_backward > _KEPT:
            raise RuntimeError(
                f"a quantizer was called more than {_KEPT} times before the backward pass that "
                "recomputes it, and has forgotten this call's range. Call "
                "update_on_step(model, optimizer), which has no such limit."
            )
        return None
