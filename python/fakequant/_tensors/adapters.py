"""A checked call, what a framework must do to run it, and how its adapter is found."""

import functools
import importlib
import inspect
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from .. import _checks, _core
from .._scheme import Scheme
from .scales import Scales as Scales

Tensor: TypeAlias = Any

FLOAT_DTYPES = ("float16", "bfloat16", "float32", "float64")
NUMBER_TYPES = frozenset({type(None), int, float})


class Random(NamedTuple):
    seed: int = 0
    # An int64 tensor of one, on x's device, which stands in for `seed`.
    seed_tensor: Tensor = None
    offset: int = 0
    bits: int = 23


class Cast(NamedTuple):
    format: str
    rounding: str
    saturate: bool
    random: Random


class Call(NamedTuple):
    """What goes with x. The scales are converted and shaped, unless the adapter `takes` them."""

    scheme: Scheme
    given: Scales = Scales()
    random: Random = Random()
    clipped: bool = False


class Adapter(ABC):
    """One framework. Its module holds an instance named ADAPTER.

    The public functions have checked their arguments, and that `out`, if it is not None, has x's
    kind, dtype and shape. The native kernels check the rest.
    """

    # If so, it reads no memory, and gets scales that `shaped` has not seen.
    is_traced = False

    @abstractmethod
    def dtype_name(self, dtype: Any) -> str:
        """NumPy's name for one of the framework's dtypes."""

    def check(self, name: str, tensor: Tensor, /) -> None:  # noqa: B027
        """Refuses a tensor that has no values. A lazy or nested one lacks even a shape."""

    def takes(self, x: Tensor, call: Call) -> bool:
        """Whether `fake_quantize` can leave the caller's own scales to the native code."""
        return False

    def is_on_gpu(self, value: object) -> bool:
        """False also for what is no tensor of this framework."""
        return False

    @abstractmethod
    def as_scales(self, name: str, value: object, dtype: str, like: Tensor) -> Tensor:
        """A number, sequence or tensor, as a dense tensor of `dtype` on the device of `like`."""

    @abstractmethod
    def random(self, seed: Tensor, like: Tensor) -> tuple[int, Tensor]:
        """Random's first two fields: from a tensor of one integer or, for None, a fresh draw."""

    @abstractmethod
    def cast(self, x: Tensor, cast: Cast, out: Tensor) -> Tensor: ...

    @abstractmethod
    def fake_quantize(self, x: Tensor, call: Call, out: Tensor) -> Tensor: ...

    @abstractmethod
    def quantize_gradient(self, x: Tensor, call: Call) -> Tensor: ...

    @abstractmethod
    def quantize(self, x: Tensor, call: Call) -> tuple[Tensor, Scales]:
        """The codes, and the scales that `used_scales` lists. Zero points are int32."""

    @abstractmethod
    def dequantize(self, codes: Tensor, call: Call, dtype: Any) -> Tensor: ...


def float_name(adapter: Adapter, name: str, dtype: Any) -> str:
    if (text := adapter.dtype_name(dtype)) not in FLOAT_DTYPES:
        raise TypeError(f"{name} must be float16, bfloat16, float32 or float64, got {text}")
    return text


def scale_dtype(dtype_name: str) -> str:
    return "float64" if dtype_name == "float64" else "float32"


@functools.lru_cache(maxsize=1024)
def scale_shape(scheme: _core.Scheme, shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(scheme.scale_shape(shape))


def shaped(adapter: Any, x: Tensor, scheme: Scheme, given: Scales) -> Scales:
    """Checks that the scheme and the scales fit x, and repeats a single number for every group."""
    groups = scale_shape(scheme._native, tuple(x.shape))
    for index, tensor in enumerate(given):
        if tensor is None:
            continue
        name, shape = Scales._fields[index], tuple(tensor.shape)
        expected = () if name == "tensor_scale" else groups
        if shape == expected:
            continue
        if not shape or (not expected and set(shape) == {1}):
            given = given._replace(**{name: adapter.broadcast(tensor, expected)})
        # A length below 0 is one that a static graph learns only when it runs.
        elif min(tuple(x.shape) + shape) >= 0:
            raise ValueError(
                f"{name} must be one number or have shape {expected}, for scheme '{scheme}' "
                f"and x of shape {tuple(x.shape)}, got shape {shape}"
            )
    return given


def used_scales(call: Call, groups: tuple[int, ...] = ()) -> Scales:
    """The shape of each of the scales that `quantize` returns, or None where it returns none."""
    shapes = Scales.shapes(call.scheme, groups)
    is_whole = call.given.scale is not None and call.given.tensor_scale is None
    return Scales(*shapes[:3]) if is_whole else shapes


# For each framework: where its tensor types are, and its adapter's module. A framework that has not
# been imported has made no tensor, so none is imported here.
_FRAMEWORKS = (
    ("numpy", ("ndarray", "generic"), ".numpy_adapter"),
    ("torch", ("Tensor",), "..torch._adapter"),
    ("paddle", ("Tensor",), "..paddle._adapter"),
    ("paddle.pir", ("Value",), "..paddle._adapter"),
)
_by_type: dict[type, Adapter] = {}
# The torch adapter sets this. It gives the adapter for a tensor in a call on x that torch traces.
find_traced: Callable[[object, object], Adapter | None] | None = None


def find_adapter(value: object) -> Adapter | None:
    """The one that reads a tensor's values at once."""
    adapter = _by_type.get(type(value))
    if adapter is not None:
        return adapter
    masked = sys.modules.get("numpy.ma")
    if masked and isinstance(value, masked.MaskedArray):
        return None  # Its hidden values would set the scales.
    for framework, types, home in _FRAMEWORKS:
        module = sys.modules.get(framework)
        if module and isinstance(value, tuple(getattr(module, name) for name in types)):
            _by_type[type(value)] = importlib.import_module(home, __package__).ADAPTER
            return _by_type[type(value)]
    return None


def find_caller(value: object, x: object) -> Adapter | None:
    """The adapter for an argument of a public function of x, which a tracer may have to record."""
    # First, so that a compiled function does not depend on what the table holds.
    if find_traced is not None and (adapter := find_traced(value, x)) is not None:
        return adapter
    if (adapter := _by_type.get(type(value))) is not None:
        return adapter
    # This may load the torch adapter.
    adapter = find_adapter(value)
    return (find_traced and find_traced(value, x)) or adapter


def is_symbol(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch.fx"), "Proxy", ()))


def symbolic_call(function: Callable[..., Any], variables: dict[str, Any]) -> Any:
    """For an x that has no adapter. torch.fx's symbols have no dtype, so it records the call."""
    arguments = {name: variables[name] for name in inspect.signature(function).parameters}
    x = arguments.pop(name := next(iter(arguments)))
    if not is_symbol(x):
        raise not_a_tensor(name, x)
    return x.tracer.create_proxy("call_function", function, (x,), arguments)


def not_a_tensor(name: str, value: object) -> TypeError:
    return _checks.wrong_type(name, "a NumPy array, a Paddle tensor or a torch tensor", value)


def adapter_for(name: str, tensor: object) -> Any:
    adapter = find_adapter(tensor)
    if adapter is None:
        raise not_a_tensor(name, tensor)
    return adapter
