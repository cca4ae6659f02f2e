"""Paddle tensors, through the registered operators, so that graphs and autograd see every call."""

from __future__ import annotations

import functools
import inspect
import sys
from typing import Any

import numpy as np
import paddle

from .. import _checks
from .._formats import native_format
from .._tensors import functional, layout
from .._tensors.adapters import NUMBER_TYPES, Adapter, Call, Cast, Scales, Tensor, used_scales
from .._tensors.arrays import check_readable, local, to_array
from .._tensors.host_scales import HOST_SCALES
from .._tensors.numpy_adapter import real_array
from . import _compat, _masks, _plugin
from ._masks import clipping_gradient
from ._plugin import (
    TENSOR_TYPES,
    check_tensor,
    compiled,
    dtype_name,
    keeping_dtypes,
    needs_grad,
    passing_gradient,
    run,
)


def draw_seed() -> Tensor:
    # Paddle draws 31 bits at most at a time.
    halves = paddle.randint(0, 2**31 - 1, [2], "int64")
    return halves[0] * 2**31 + halves[1]


_DRAWS = "seed={};offset={};random_bits={}"


# Writing these takes longer than a small kernel.
@functools.lru_cache(maxsize=256)
def _cast_options(format: str, rounding: str, saturate: bool, *draws: int) -> str:
    name = native_format(format).name
    return f"format={name};rounding={rounding};saturate={saturate};{_DRAWS.format(*draws)}"


@functools.lru_cache(maxsize=256)
def _scheme_options(scheme: str, *draws: int) -> str:
    return f"scheme={scheme};{_DRAWS.format(*draws)}"


def _options(call: Call) -> str:
    seed, _, offset, bits = call.random
    return _scheme_options(call.scheme._text, seed, offset, bits)


def _layout_of(tensor: Tensor) -> layout.Layout:
    size = tensor.element_size()
    strides = tuple(stride * size for stride in tensor.strides)
    return layout.Layout(tensor.data_ptr(), tuple(tensor.shape), strides, size)


def _run_into(name: str, options: str, x: Tensor, out: Tensor, *inputs: Tensor) -> Tensor:
    if any(map(needs_grad, (x, out, *inputs))):
        raise ValueError("out cannot take part in autograd; leave it out, or use paddle.no_grad()")
    if not paddle.in_dynamic_mode():
        return paddle.assign(run(name, options, x, *inputs)[0], out)
    if out.size == 0:
        run(name, options, x, *inputs)
        return out
    layout.check_out(_layout_of(x), _layout_of(out))
    if out.is_contiguous():
        run(name + "_into", options, x, out, *inputs)
    else:
        out[...] = run(name, options, x, *inputs)[0]
    return out


def _snapshot(given: Scales) -> Scales:
    """Copies, since an observer may move its scales in place before the backward pass."""
    with keeping_dtypes():
        return Scales._make(None if each is None else each.clone() for each in given)


def _is_complete(symmetric: bool, given: Scales) -> bool:
    """Whether a learned operator has an input for each. If not, the plain one names the fault."""
    if symmetric:
        return given.zero_point is None and (given.scale is None) != (given.range is None)
    both = given.scale is not None and given.zero_point is not None
    return both and given.range is None and given.tensor_scale is None


def _run_learned(x: Tensor, call: Call) -> Tensor:
    options = f"{_options(call)};estimator={'clipped' if call.clipped else 'identity'}"
    *learned, tensor_scale = _snapshot(call.given)
    seed = call.random.seed_tensor
    # A graph cannot give a 0-D input of a custom operator its gradient.
    with keeping_dtypes():
        scale, range, zero_point = (
            each if each is None or each.ndim else each.reshape([1]) for each in learned
        )
    if call.scheme.symmetric:
        options += f";by_range={scale is None}"
        step = range if scale is None else scale
        return run("fake_quantize_learned", options, x, step, tensor_scale, seed)[0]
    return run("fake_quantize_learned_asymmetric", options, x, scale, zero_point, seed)[0]


class _Paddle(Adapter):
    dtype_name = staticmethod(dtype_name)
    check = staticmethod(check_tensor)
    own_part = staticmethod(_compat.own_part)

    def lend(self, x: Tensor, axis: Any) -> tuple[Any, Any, None]:
        """Paddle lends no stream or allocator to Python, so its GPU tensors come to the host."""
        if not isinstance(x, paddle.Tensor):
            raise _checks.wrong_type("x", "a tensor that holds data, outside a static graph", x)
        if 0 in x.shape:
            return np.empty(x.shape, np.float64 if x.dtype == paddle.float64 else "f4"), axis, None
        check_readable("x", x)
        return local(x).detach().cpu().contiguous(), axis, None

    def takes(self, x: Tensor, call: Call) -> bool:
        # Only the direct call does, and that learns no scale.
        if not _compat.in_dygraph_mode():
            return False
        for each in call.given:
            if each is not None and not getattr(each, "stop_gradient", True):
                return False
        return bool(compiled.scales_fit(_options(call), x, *call.given))

    def is_on_gpu(self, value: object) -> bool:
        return isinstance(value, paddle.Tensor) and value.place.is_gpu_place()

    def as_scales(self, name: str, value: Any, dtype: Any, like: Tensor) -> Tensor:
        """The operators fetch a learned one to x's device themselves, which keeps its gradient."""
        if not isinstance(value, TENSOR_TYPES):
            values = real_array(name, value, dtype)
            if values.ndim == 0:
                return _compat.filled(values.item(), dtype, like)
            if not self.is_on_gpu(like):
                return paddle.to_tensor(values)
            upload = functools.partial(paddle.to_tensor, place=like.place)
            return HOST_SCALES.copy(values, str(like.place), upload)
        check_tensor(name, value)
        given = dtype_name(value.dtype)
        if given == "bool" or given.startswith("complex"):
            raise TypeError(f"{name} must be real, got {given}")
        if self.is_on_gpu(like) and not (self.is_on_gpu(value) or needs_grad(value)):
            return self.as_scales(name, to_array(name, value), dtype, like)
        return value if given == dtype else value.astype(dtype)

    def broadcast(self, tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
        if any(length < 0 for length in shape):
            raise ValueError(f"one number cannot fill scales of shape {shape}; pass them all")
        with keeping_dtypes():
            return tensor.reshape([]).expand(shape) if shape else tensor.reshape([])

    def random(self, seed: Tensor, like: Tensor) -> tuple[int, Tensor]:
        if seed is None:
            return 0, draw_seed()
        check_tensor("seed", seed)
        # A copy, as the caller may advance the seed in place before the backward pass.
        return 0, seed.astype("int64").clone()

    def cast(self, x: Tensor, cast: Cast, out: Tensor) -> Tensor:
        seed, seed_tensor, offset, bits = cast.random
        options = _cast_options(*cast[:3], seed, offset, bits)
        if out is not None:
            return _run_into("cast", options, x, out, seed_tensor)
        return run("cast", options, x, seed_tensor)[0]

    def fake_quantize(self, x: Tensor, call: Call, out: Tensor) -> Tensor:
        scheme, given, (_, seed, _, _), clipped = call
        learns = not NUMBER_TYPES.issuperset(map(type, given)) and any(map(needs_grad, given))
        if learns and needs_grad(given.tensor_scale):
            raise ValueError("tensor_scale requires a gradient, but it is a constant; detach it")
        if out is not None:
            return _run_into("fake_quantize", _options(call), x, out, *given, seed)
        if learns and _is_complete(scheme.symmetric, given):
            return _run_learned(x, call)
        if not learns and _compat.in_dygraph_mode():
            if not ((is_tracked := needs_grad(x)) and clipped):
                out = compiled.execute("fake_quantize", _options(call), x, *given, seed)[0]
                return passing_gradient(x, out) if is_tracked else out
            outputs = compiled.execute("fake_quantize_masked", _options(call), x, *given, seed)
            return clipping_gradient(x, *outputs)
        if clipped and needs_grad(x):
            given = _snapshot(given)
        name = "fake_quantize_clipped" if clipped else "fake_quantize"
        return run(name, _options(call), x, *given, seed)[0]

    def quantize_gradient(self, x: Tensor, call: Call) -> Tensor:
        for name, tensor in call.given._asdict().items():
            if needs_grad(tensor):
                raise ValueError(f"{name} requires a gradient, but it is a constant; detach it")
        inputs = *_snapshot(call.given), call.random.seed_tensor
        return run("quantize_backward", _options(call), x, *inputs)[0]

    def quantize(self, x: Tensor, call: Call) -> tuple[Tensor, Scales]:
        inputs = *call.given, call.random.seed_tensor
        codes, scale, zero_point, tensor_scale = run("quantize", _options(call), x, *inputs)
        if not call.scheme.symmetric:
            zero_point = zero_point.astype("int32")
        outputs = zip(used_scales(call), (scale, scale, zero_point, tensor_scale), strict=True)
        return codes, Scales._make(None if shape is None else each for shape, each in outputs)

    def dequantize(self, codes: Tensor, call: Call, dtype: Any) -> Tensor:
        options = f"scheme={call.scheme};dtype={dtype_name(dtype)}"
        return run("dequantize", options, codes, *call.given)[0]


def _hide_from_tracers() -> None:
    """Make to_static call the public functions as they are, since it cannot translate their Python.

    With `full_graph` they then add their operator to the graph, and otherwise they run eagerly
    between two graphs. Their helpers are marked too, for a first call that is being traced already.
    """
    for function in (*vars(functional).values(), *vars(_Paddle).values()):
        if inspect.isfunction(function) and function.__module__.startswith("fakequant."):
            _compat.force_dynamic(_compat.not_to_static(function))
    # Or the bytecode tracer would start again in each function that the eager call enters.
    shared = [name for name in sys.modules if name.startswith("fakequant._")]
    _compat.skip_modules([*shared, __name__, _plugin.__name__, _masks.__name__, _compat.__name__])


_hide_from_tracers()
ADAPTER = _Paddle()
