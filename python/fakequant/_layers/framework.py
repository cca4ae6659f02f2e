"""What the functions on whole models need to know of a framework."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any, Protocol

from .quantizer import Quantizer
from .settings import Geometry, Settings, Site


class Framework(Protocol):
    def named_layers(self, model: Any) -> list[tuple[str, Any]]:
        """The model and all its sublayers, each under every name that it has."""

    def own_parameters(self, layer: Any) -> Iterable[str]: ...

    def stock_class(self, layer: Any) -> Any:
        """The linear or convolution class that the layer derives from, or None."""

    def geometry(self, layer: Any) -> Geometry:
        """Of a layer that has a stock class."""

    def bypassed(self, parent: Any) -> Iterable[Any]:
        """The sublayers whose weights `parent` is known to use without calling them."""

    def is_callable(self, layer: Any) -> bool:
        """False for a container that has no forward."""

    def quantizer(self, settings: Settings, site: Site, beside: list[Any]) -> Quantizer:
        """A new one, on the device of the first of these layers that has a parameter."""

    def attach_output(self, layer: Any, quantizer: Quantizer) -> None:
        """Fills OUTPUT_SLOT, and hooks `quantize_output`."""

    def detach_output(self, layer: Any) -> None: ...

    def close_shortcuts(self, model: Any) -> None:
        """Turns off the paths that would sometimes go around a prepared layer."""

    def open_shortcuts(self, model: Any) -> None: ...

    def unwrapped(self, model: Any) -> Any:
        """The model inside any compiler's or data-parallel wrapper, which lengthens its names."""

    def is_grad_enabled(self) -> bool: ...

    def set_grad_enabled(self, enabled: bool) -> None: ...

    def uncompiled(self) -> AbstractContextManager[Any]:
        """Within it, a compiled model runs its Python code."""

    def is_tensor(self, value: object) -> bool: ...

    def as_input(self, value: Any, model: Any) -> Any:
        """A tensor or an array as a tensor on the model's device, and anything else as it is.

        An array of floats takes the dtype of the model's weights, since NumPy's default is float64.
        """

    def gather(self, value: Any, process_group: Any) -> list[Any]:
        """What every rank passed, in their order."""
