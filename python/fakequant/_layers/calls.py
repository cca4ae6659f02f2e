"""Lets a call that the backward pass recomputes round as it did the first time."""

import itertools
from collections import deque
from dataclasses import dataclass

import numpy as np

from .._tensors.adapters import Tensor
from .._tensors.arrays import Array

# How many of x's values identify a call, and how many calls of a layer may await a backward pass.
_SAMPLE_SIZE = 64
_KEPT = 64

_Scales = tuple[Tensor, Tensor]


def sample_indices(size: int) -> Array:
    """Places all over a GPU's tensor. The prime keeps them from falling in one column."""
    return np.arange(min(size, _SAMPLE_SIZE)) * (2**31 - 1) % max(size, 1)


@dataclass(slots=True)
class _Call:
    # Its fingerprint or, since that would wait for a GPU, some of its values.
    sample: int | Tensor
    scales: _Scales
    # Its place among the calls of all quantizers.
    serial: int
    was_recalled: bool = False

    def matches(self, sample: Tensor) -> bool:
        ours = self.sample
        if isinstance(ours, int) or isinstance(sample, int):
            return type(ours) is type(sample) and ours == sample
        if (ours.shape, ours.dtype, ours.device) != (sample.shape, sample.dtype, sample.device):
            return False
        return bool(((ours == sample) | (ours.isnan() & sample.isnan())).all())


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
        self._is_in_backward = True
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
