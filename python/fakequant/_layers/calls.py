"""Lets a call that the backward pass recomputes round as it did the first time."""

from collections import deque
from dataclasses import dataclass

from .._adapters import Tensor

# How many of x's values identify a call, and how many calls of a layer may await a backward pass.
SAMPLE_SIZE = 64
_KEPT = 64

_Scales = tuple[Tensor, Tensor]


@dataclass(slots=True)
class _Call:
    sample: Tensor
    scales: _Scales
    was_recalled: bool = False

    def matches(self, sample: Tensor) -> bool:
        ours = self.sample
        if (ours.shape, ours.dtype, ours.device) != (sample.shape, sample.dtype, sample.device):
            return False
        return bool(((ours == sample) | (ours.isnan() & sample.isnan())).all())


class Calls:
    """The latest training calls of one quantizer, whose observer has moved on since."""

    def __init__(self) -> None:
        self._calls: deque[_Call] = deque(maxlen=_KEPT)
        self._since_backward = 0
        self._is_in_backward = False

    def note(self, sample: Tensor, scales: _Scales) -> _Scales:
        self._since_backward = 1 if self._is_in_backward else self._since_backward + 1
        self._is_in_backward = False
        self._calls.append(_Call(sample, scales))
        return scales

    def recall(self, sample: Tensor) -> _Scales | None:
        """None for an input that differs from the first time, as one from atomic sums may."""
        self._is_in_backward = True
        # Of calls with equal inputs, the backward pass meets the latest first.
        for call in sorted(reversed(self._calls), key=lambda call: call.was_recalled):
            if call.matches(sample):
                call.was_recalled = True
                return call.scales
        if self._since_backward > _KEPT:
            raise RuntimeError(
                f"a quantizer was called more than {_KEPT} times before the backward pass that "
                "recomputes it, and has forgotten this call's range. Call "
                "update_on_step(model, optimizer), which has no such limit."
            )
        return None
