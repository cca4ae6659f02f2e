"""The class that a layer takes on when it is prepared, and what a call of it then does."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

from .. import _tracing
from .._tensors.adapters import Tensor

# The sublayer that holds the `quantizer` of a module's output. Calling it changes nothing, since a
# parent may call every sublayer.
OUTPUT_SLOT = "quantized_output"
# The same for the quantizers of a model that has a target.
GRAPH_SLOT = "quantized_graph"

# Does a layer's work in place of its `forward`, given the layer with rounded weights.
Run = Callable[..., Any]


class Anchor(NamedTuple):
    """What a call needs to know of a `Site`."""

    role: str
    name: str
    position: int | None = None

    @property
    def slot(self) -> str:
        """The sublayer that rounds it, which may be None."""
        return f"{self.name}_quantizer"


LINEAR = (Anchor("input", "input", 0), Anchor("weight", "weight"), Anchor("gradient", "gradient"))


class Derived:
    """Comes before a layer's own class, `_plain`.

    By itself it marks a layer whose output is rounded: torch.compile notices a new class, but
    not a new hook.
    """

    _plain: Any
    # The arguments of `prepared_class`.
    _recipe: tuple[Any, ...]

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        # Pickle cannot find a class that is made at run time.
        return _blank, self._recipe, self.__getstate__()

    def _for_reader(self) -> Any:
        """What a parent that reads its weight finds in its place."""
        return self


class Prepared(Derived):
    """A layer that has quantizers."""

    _anchors: tuple[Anchor, ...]
    # The name and the slot of each weight, and the sublayers whose weights it reads uncalled.
    _weights: tuple[tuple[str, str], ...]
    _read: tuple[str, ...]
    _replica: Any
    # The layers around it that add to its weights, as LoRA's do.
    _adapters: tuple[Any, ...] = ()

    def _float_weight(self, name: str) -> Tensor:
        """What the quantizer of that weight is given."""
        weight = getattr(self, name)
        for adapter in self._adapters:
            weight = adapter.merged_weight(name, weight)
        return weight

    def _rounded_weight(self, name: str, slot: str) -> Tensor:
        quantizer, weight = getattr(self, slot), self._float_weight(name)
        return weight if quantizer is None else quantizer(weight)

    def _with_rounded_weights(self) -> Any:
        rounded = {name: self._rounded_weight(name, slot) for name, slot in self._weights}
        for name in self._read:
            child = getattr(self, name)
            rounded[name] = child._for_reader() if isinstance(child, Derived) else child
        return self._replica(self, rounded) if rounded else self

    def _for_reader(self) -> Any:
        return Shown(self, self) if self._anchors == LINEAR else self._with_rounded_weights()


class Shown:
    """Stands for a layer that its parent may call, or read the weight of.

    It rounds when it is asked, since only then is an offloaded weight there.
    """

    def __init__(self, layer: Any, owner: Prepared) -> None:
        self._layer, self._owner = layer, owner

    @property
    def weight(self) -> Tensor:
        if getattr(weight := self._layer.weight, "is_meta", False):
            return weight
        return self._owner._rounded_weight("weight", "weight_quantizer")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._layer(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._layer, name)


class _Replica:
    """A shallow copy of a layer, of the layer's own class, that has other weights.

    Swapping the weights of the layer itself would show them to other threads, and torch.compile
    refuses such a side effect in a recomputed block.
    """

    def __init__(self, layer: Any, weights: dict[str, Any]) -> None:
        if _tracing.is_old_compiler():
            # `__getattr__` finds the others.
            for name in self._class_names:
                if name in layer.__dict__:
                    self.__dict__[name] = layer.__dict__[name]
        else:
            self.__dict__.update(layer.__dict__)
        for name, weight in weights.items():
            self.__dict__[name] = weight
        self.__dict__["_original"] = layer

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._original, name, value)
        self.__dict__[name] = value


def _rounding_forward(plain: Any, anchors: tuple[Anchor, ...], run: Run | None) -> Run:
    signature = inspect.signature(plain.forward)
    keywords = {index: {name} for index, name in enumerate([*signature.parameters][1:])}
    # Paddle's layers take their first argument under either of two names.
    keywords[0] = {*keywords.get(0, ()), "input", "x"}
    inputs = tuple(
        (each.slot, each.position, keywords.get(each.position, set()))
        for each in anchors
        if each.position is not None
    )
    # Any other gradient is for `run` to round.
    gradients = tuple(each.slot for each in anchors if each.role == each.name == "gradient")

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(self, Prepared):
            # Somebody's wrapper has kept this method since before unprepare.
            return type(self).forward(self, *args, **kwargs)
        given = list(args)
        for slot, position, keywords in inputs:
            quantizer = getattr(self, slot)
            if quantizer is not None and position < len(given):
                given[position] = _rounded(quantizer, given[position])
            elif quantizer is not None:
                kwargs = _rounded_keywords(quantizer, kwargs, keywords)
        y = (run or self._plain.forward)(self._with_rounded_weights(), *given, **kwargs)
        for slot in gradients:
            y = _rounded_first(getattr(self, slot), y)
        return y

    # torch.compile keeps eight graphs for a code object, which all classes would otherwise share.
    forward.__code__ = forward.__code__.replace()
    # Exporters match inputs to it. Not functools.wraps: to_static would convert what that wraps.
    vars(forward)["__signature__"] = signature
    return forward


def _rounded(quantizer: Any, x: Tensor) -> Tensor:
    return None if x is None else quantizer(x)


def _rounded_keywords(quantizer: Any, kwargs: dict[str, Any], keywords: set[str]) -> dict[str, Any]:
    return {key: _rounded(quantizer, x) if key in keywords else x for key, x in kwargs.items()}


def _rounded_first(quantizer: Any, y: Any) -> Any:
    if quantizer is None:
        return y
    return (quantizer(y[0]), *y[1:]) if type(y) is tuple else quantizer(y)


@functools.cache
def prepared_class(
    plain: type,
    mixins: tuple[type, ...] = (Prepared,),
    anchors: tuple[Anchor, ...] = LINEAR,
    run: Run | None = None,
) -> type:
    members: dict[str, Any] = {"_plain": plain, "_recipe": (plain, mixins, anchors, run)}
    if Prepared in mixins:
        weights = {each.name: each.slot for each in anchors if each.role == "weight"}
        read = tuple(each.name for each in anchors if each.role == "sublayer")
        members.update(_weights=tuple(weights.items()), _read=read)
        members.update(_anchors=anchors, forward=_rounding_forward(plain, anchors, run))
        # Hides any property of a weight's name.
        own = dict.fromkeys(weights) | {"_class_names": tuple(dir(plain))}
        members["_replica"] = type(plain.__name__, (_Replica, plain), own)
        if anchors == LINEAR:
            return type(f"Prepared{plain.__name__}", (*mixins, plain), members)
    # Libraries look a layer up by the name of its class.
    members.update(__module__=plain.__module__, __qualname__=plain.__qualname__)
    return type(plain.__name__, (*mixins, plain), members)


def _blank(*recipe: Any) -> object:
    return object.__new__(prepared_class(*recipe))


def quantize_output(module: Any, inputs: Any, output: Any) -> Any:
    """A forward hook. Of several outputs it takes the first, as a transformer's block needs."""
    if isinstance(output, dict | list | tuple) and type(output) is not tuple:
        raise TypeError(
            f"outputs= names a {type(module).__name__}, which must return a tensor or a plain "
            f"tuple, got {type(output).__name__}"
        )
    return _rounded_first(module.quantized_output.quantizer, output)
