"""What `prepare` turns a layer into."""

import functools
from typing import Any

from .._adapters import Tensor

# The sublayers of a prepared layer, by role. Each may be None.
SLOTS = {role: f"{role}_quantizer" for role in ("input", "weight", "gradient")}
# The sublayer that holds the `quantizer` of a module's output. Calling it changes nothing, since a
# Sequential calls every sublayer.
OUTPUT_SLOT = "quantized_output"


class _WithWeight:
    """A layer as its own forward sees it, but with another weight."""

    def __init__(self, layer: Any, weight: Tensor) -> None:
        self._layer = layer
        self.weight = weight

    def __getattr__(self, name: str) -> Any:
        return getattr(self._layer, name)


class Prepared:
    """Comes before a layer's own class, `_plain`. The layer stays the same object."""

    _plain: Any
    weight: Tensor
    input_quantizer: Any
    weight_quantizer: Any
    gradient_quantizer: Any

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        x = args[0] if args else kwargs.pop("input" if "input" in kwargs else "x")
        weight = self.weight
        if self.input_quantizer is not None:
            x = self.input_quantizer(x)
        if self.weight_quantizer is not None:
            weight = self.weight_quantizer(weight)
        y = self._plain.forward(_WithWeight(self, weight), x, *args[1:], **kwargs)
        return y if self.gradient_quantizer is None else self.gradient_quantizer(y)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        # Pickle cannot find a class that is made at run time.
        return _blank, (self._plain,), self.__getstate__()


@functools.cache
def prepared_class(plain: type) -> type:
    return type(f"Prepared{plain.__name__}", (Prepared, plain), {"_plain": plain})


def _blank(plain: type) -> object:
    return object.__new__(prepared_class(plain))


def quantize_output(module: Any, inputs: Any, output: Any) -> Any:
    """A forward hook. Of several outputs it takes the first, as a transformer's block needs."""
    quantizer = module.quantized_output.quantizer
    if type(output) is tuple:
        return (quantizer(output[0]), *output[1:])
    if isinstance(output, dict | list | tuple):
        raise TypeError(
            f"outputs= names a {type(module).__name__}, which must return a tensor or a plain "
            f"tuple, got {type(output).__name__}"
        )
    return quantizer(output)
