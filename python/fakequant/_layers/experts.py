"""The quantizers of experts that are kept as one parameter."""

from collections.abc import Iterable
from typing import Any

from .._tensors.adapters import Tensor


class PerExpert:
    """A list of layers, with a quantizer for each expert."""

    # The framework's module.
    _library: Any

    def __init__(self, quantizers: Iterable[Any], axis: int) -> None:
        super().__init__(quantizers)  # type: ignore[call-arg]
        self.axis = axis

    def forward(self: Any, weight: Tensor) -> Tensor:
        parts = weight.unbind(self.axis)
        return self._library.stack([self[i](parts[i]) for i in range(len(self))], self.axis)
