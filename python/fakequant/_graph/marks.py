"""Marks a graph's points and layers in a trace of the float model, for an ONNX writer to find."""

from typing import Any

from .._tensors.adapters import Tensor
from .evaluation import with_tensors
from .primitives import Primitives

POINT, ENTRY, EXIT = range(3)
# A float32 holds every whole slope from here to 2^24.
_FIRST_SLOPE = 2**20


def read_mark(slope: float) -> tuple[int, int] | None:
    """Its kind, and the index of its point or call."""
    return divmod(int(slope) - _FIRST_SLOPE, 3)[::-1] if slope >= _FIRST_SLOPE else None


class Marking:
    """A writer: see Evaluation."""

    def __init__(self, primitives: Primitives) -> None:
        self._primitives = primitives

    def _marked(self, x: Tensor, kind: int, index: int) -> Tensor:
        return self._primitives.leaky_relu(x, float(_FIRST_SLOPE + 3 * index + kind))

    def point(self, index: int, x: Tensor) -> Tensor:
        return self._marked(x, POINT, index)

    def layer(self, index: int, layer: Any, x: Tensor) -> Tensor:
        if self._primitives.geometry(layer).groups is None:
            y = with_tensors(layer, layer.weight, layer.bias, self._marked(x, ENTRY, index))
        else:
            y = with_tensors(layer, layer.weight, None, x)
        return self._marked(y, EXIT, index)
