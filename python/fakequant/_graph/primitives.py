"""What a graph needs of a framework."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

import numpy as np

from .._layers.site import Geometry
from .._tensors.adapters import Tensor
from .._tensors.arrays import Array, to_array


class Norm(NamedTuple):
    """A batch norm's tensors."""

    mean: Tensor
    variance: Tensor
    epsilon: float
    weight: Tensor | None
    bias: Tensor | None

    def affine(self) -> tuple[Array, Array]:
        """Its factor and its offset in evaluation, in float64."""
        mean, variance, weight, bias = (
            absent if each is None else to_array("a batch norm", each).astype(np.float64)
            for each, absent in zip(self[:2] + self[3:], (0, 1, 1, 0), strict=True)
        )
        factor = weight / np.sqrt(variance + self.epsilon)
        return factor, bias - mean * factor


class Primitives(Protocol):
    # The kinds of file that it can write.
    containers: tuple[str, ...]

    def geometry(self, layer: Any) -> Geometry: ...

    def obstacle(self, layer: Any, container: str) -> str | None:
        """Why that kind of file cannot run this linear or convolution layer in integers."""

    def norm(self, layer: Any) -> Norm | None:
        """None unless it is a batch norm that evaluates by its running statistics."""

    def hook(self, layer: Any, side: str, hook: Callable[..., Any], always: bool = False) -> Any:
        """Inside all others, or with `always` outside them and after an error too."""

    def unhook(self, layer: Any, hooks: Sequence[Callable[..., Any]]) -> None: ...

    def is_grad_enabled(self) -> bool: ...

    def has_gradient(self, x: Tensor) -> bool: ...

    def tracked(self, x: Tensor) -> Tensor:
        """A copy that has a node of its own in the graph of gradients."""

    def operation(self, node: Any) -> tuple[str, list[Any], tuple[Any, Any] | None]:
        """Of such a node: its name, those of its inputs or None, and its bounds if it clamps."""

    def tensor(self, values: Array, like: Tensor) -> Tensor:
        """On the same device."""

    def cast(self, x: Tensor, dtype: str) -> Tensor: ...

    def is_on_host(self, x: Tensor) -> bool: ...

    def exactly(self) -> AbstractContextManager[Any]:
        """Within it there are no gradients, and no mixed precision."""

    def uncompiled(self, function: Callable[..., Any], *args: Any) -> Any:
        """Calls it where no compiler follows."""

    def overwrite(self, x: Tensor, values: Tensor) -> None:
        """For later readers of x. What the backward pass has saved of it stays."""

    def leaky_relu(self, x: Tensor, slope: float) -> Tensor: ...
