"""What `prepare` turns a layer into. The layer stays the same object, with a derived class."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from .._tensors.adapters import Tensor

# The sublayers of a prepared layer, by role. Each may be None.
SLOTS = {role: f"{role}_quantizer" for role in ("input", "weight", "gradient")}
# The sublayer that holds the `quantizer` of a module's output. Calling it changes nothing, since a
# parent may call every sublayer.
OUTPUT_SLOT = "quantized_output"


class Derived:
    """Comes before a layer's own class, `_plain`.

    By itself it marks a layer whose output is rounded: torch.compile notices a new class, but
    not a new hook.
    """

    _plain: Any
    _mixins: tuple[type, ...]

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        # Pickle cannot find a class that is made at run time.
        return _blank, (self._plain, self._mixins), self.__getstate__()


class Prepared(Derived):
    """A linear or convolution layer that has quantizers."""

    weight: Tensor
    input_quantizer: Any
    weight_quantizer: Any
    gradient_quantizer: Any
    # Of the layer with another weight.
    _view: Any


class _WithWeight:
    """A layer as its own forward sees it, but with another weight. Other threads see no change."""

    def __init__(self, layer: Any, weight: Tensor) -> None:
        self._layer = layer
        self.weight = weight

    def __getattr__(self, name: str) -> Any:
        return getattr(self._layer, name)


class _WithWeightInHelpers:
    """The same for a subclass, whose methods may read the weight too. Mixed into that class."""

    # Hides any property of this name.
    weight = None

    def __init__(self, layer: Any, weight: Any) -> None:
        self.__dict__.update(layer.__dict__)
        self.__dict__.update({"_viewed_layer": layer, "weight": weight})

    def __getattr__(self, name: str) -> Any:
        return getattr(self._viewed_layer, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._viewed_layer, name, value)
        _WithWeightInHelpers.__init__(self, self._viewed_layer, self.weight)


def _rounding_forward(plain: Any) -> Callable[..., Tensor]:
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(self, Prepared):
            # Somebody's wrapper has kept this method since before unprepare.
            return type(self).forward(self, *args, **kwargs)
        x = args[0] if args else kwargs.pop("input" if "input" in kwargs else "x")
        weight = self.weight
        if self.input_quantizer is not None:
            x = self.input_quantizer(x)
        if self.weight_quantizer is not None:
            weight = self.weight_quantizer(weight)
        y = self._plain.forward(self._view(self, weight), x, *args[1:], **kwargs)
        return y if self.gradient_quantizer is None else self.gradient_quantizer(y)

    # Exporters match inputs to it. Not functools.wraps: to_static would convert what that wraps.
    vars(forward)["__signature__"] = inspect.signature(plain.forward)
    return forward


@functools.cache
def prepared_class(plain: type, mixins: tuple[type, ...] = (Prepared,)) -> type:
    members: dict[str, Any] = {"_plain": plain, "_mixins": mixins}
    if Prepared not in mixins:
        # Libraries look a layer up by the name of its class.
        members.update(__module__=plain.__module__, __qualname__=plain.__qualname__)
        return type(plain.__name__, (*mixins, plain), members)
    members["forward"] = _rounding_forward(plain)
    members["_view"] = _WithWeight
    if "forward" not in vars(plain):
        members["_view"] = type(plain.__name__, (_WithWeightInHelpers, plain), {})
    return type(f"Prepared{plain.__name__}", (*mixins, plain), members)


def _blank(plain: type, mixins: tuple[type, ...] = (Prepared,)) -> object:
    return object.__new__(prepared_class(plain, mixins))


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
