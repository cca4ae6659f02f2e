"""Paddle tensors, through the registered operators, so that graphs and autograd see every call."""

from __future__ import annotations

import functools
import inspect
import os
from typing import Any

import paddle
from paddle.base import core
from paddle.base.framework import in_dygraph_mode
from paddle.jit.marker import force_dynamic, not_to_static

from .. import _core
from .._scheme import Scheme
from .._tensors import functional, layout
from .._tensors.adapters import Random, Scales, Tensor, used_shapes
from .._tensors.numpy_adapter import real_array
from . import _plugin
from ._plugin import (
    TENSOR_TYPES,
    check_tensor,
    compiled,
    dtype_name,
    keeping_dtypes,
    needs_grad,
    record_identity_gradient,
    run,
)


def _filled(value: float, dtype: Any, like: Tensor) -> Tensor:
    """Made on the device, since a copy from the host would wait for a GPU."""
    if paddle.in_dynamic_mode() and (place := like.place).is_cpu_place():
        # In a quarter of the time of paddle.full.
        return core.eager.ops.full([], value, getattr(paddle, dtype), place)
    return paddle.full([], value, dtype)


def draw_seed() -> Tensor:
    # Paddle draws 31 bits at most at a time.
    halves = paddle.randint(0, 2**31 - 1, [2], "int64")
    return halves[0] * 2**31 + halves[1]


_DRAWS = "seed={};offset={};random_bits={}"


# Writing these takes longer than a small kernel.
@functools.lru_cache(maxsize=256)
def _cast_options(format: _core.Format, rounding: str, saturate: bool, *draws: int) -> str:
    return f"format={format.name};rounding={rounding};saturate={saturate};{_DRAWS.format(*draws)}"


@functools.lru_cache(maxsize=256)
def _scheme_options(scheme: str, *draws: int) -> str:
    return f"scheme={scheme};{_DRAWS.format(*draws)}"


def _options(scheme: Scheme, random: Random) -> str:
    return _scheme_options(scheme._text, random.seed, random.offset, random.bits)


def _layout_of(tensor: Tensor) -> layout.Layout:
    size = tensor.element_size()
    strides = tuple(stride * size for stride in tensor.strides)
    return layout.Layout(tensor.data_ptr(), tuple(tensor.shape), strides, size)


def _run_into(name: str, options: str, x: Tensor, out: Tensor, **inputs: Tensor) -> Tensor:
    check_tensor("x", x)
    check_tensor("out", out)
    if any(map(needs_grad, (x, out, *inputs.values()))):
        raise ValueError("out cannot take part in autograd; leave it out, or use paddle.no_grad()")
    if not paddle.in_dynamic_mode():
        return paddle.assign(run(name, options, False, x=x, **inputs)[0], out)
    if out.size == 0:
        run(name, options, False, x=x, **inputs)
        return out
    layout.check_out(_layout_of(x), _layout_of(out))
    if out.is_contiguous():
        run(name + "_into", options, False, x=x, out=out, **inputs)
    else:
        out[...] = run(name, options, False, x=x, **inputs)[0]
    return out


def _snapshot(given: Scales) -> Scales:
    """Copies, since an observer may move its scales in place before the backward pass."""
    with keeping_dtypes():
        return Scales._make(None if each is None else each.clone() for each in given)


def _is_complete(scheme: Scheme, given: Scales) -> bool:
    """Whether a learned operator has an input for each. If not, the plain one names the fault."""
    if scheme.symmetric:
        return given.zero_point is None and (given.scale is None) != (given.range is None)
    both = given.scale is not None and given.zero_point is not None
    return both and given.range is None and given.tensor_scale is None


def _run_learned(
    options: str, x: Tensor, scheme: Scheme, given: Scales, seed: Tensor, clipped: bool
) -> Tensor:
    options += f";estimator={'clipped' if clipped else 'identity'}"
    # A graph cannot give a 0-D input of a custom operator its gradient.
    with keeping_dtypes():
        scale, range, zero_point = (
            each if each is None or each.ndim else each.reshape([1]) for each in given[:3]
        )
    if scheme.symmetric:
        options += f";by_range={scale is None}"
        inputs = {"scale": range if scale is None else scale, "tensor_scale": given.tensor_scale}
        return run("fake_quantize_learned", options, 2, x=x, **inputs, seed=seed)[0]
    inputs = {"x": x, "scale": scale, "zero_point": zero_point, "seed": seed}
    return run("fake_quantize_learned_asymmetric", options, 3, **inputs)[0]


class _Paddle:
    is_traced = False
    dtype_name = staticmethod(dtype_name)

    def takes_numbers(self, x: Tensor) -> bool:
        return False

    def as_scales(self, name: str, value: Any, dtype: Any, like: Tensor) -> Tensor:
        """The operators fetch it to x's device themselves, which keeps its gradient."""
        check_tensor("x", like)
        if not isinstance(value, TENSOR_TYPES):
            values = real_array(name, value, dtype)
            if values.ndim == 0:
                return _filled(values.item(), dtype, like)
            return paddle.to_tensor(values)
        check_tensor(name, value)
        given = dtype_name(value.dtype)
        if given == "bool" or given.startswith("complex"):
            raise TypeError(f"{name} must be real, got {given}")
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

    def cast(
        self,
        x: Tensor,
        format: _core.Format,
        rounding: str,
        saturate: bool,
        random: Random,
        out: Tensor,
    ) -> Tensor:
        options = _cast_options(format, rounding, saturate, random.seed, random.offset, random.bits)
        if out is not None:
            return _run_into("cast", options, x, out, seed=random.seed_tensor)
        return run("cast", options, True, x=x, seed=random.seed_tensor)[0]

    def try_fake_quantize(
        self,
        x: Tensor,
        scheme: Scheme,
        values: tuple[Any, ...],
        random: Random,
        clipped: bool,
        out: Tensor,
    ) -> Tensor:
        if out is not None or not isinstance(x, paddle.Tensor) or not in_dygraph_mode():
            return None
        for value in values:
            if value is not None and isinstance(value, paddle.Tensor) and not value.stop_gradient:
                return None
        records = needs_grad(x)
        if records and clipped:
            return None
        options = _options(scheme, random)
        result = compiled.try_fake_quantize(options, x, *values, random.seed_tensor)
        return record_identity_gradient(x, result) if records and result is not None else result

    def fake_quantize(
        self, x: Tensor, scheme: Scheme, given: Scales, random: Random, clipped: bool, out: Tensor
    ) -> Tensor:
        if needs_grad(given.tensor_scale):
            raise ValueError("tensor_scale requires a gradient, but it is a constant; detach it")
        options, seed = _options(scheme, random), random.seed_tensor
        if out is not None:
            return _run_into("fake_quantize", options, x, out, **given._asdict(), seed=seed)
        if any(map(needs_grad, given)) and _is_complete(scheme, given):
            return _run_learned(options, x, scheme, _snapshot(given), seed, clipped)
        if clipped and needs_grad(x):
            given = _snapshot(given)
        name = "fake_quantize_clipped" if clipped else "fake_quantize"
        return run(name, options, True, x=x, **given._asdict(), seed=seed)[0]

    def quantize_gradient(self, x: Tensor, scheme: Scheme, given: Scales, random: Random) -> Tensor:
        for name, tensor in given._asdict().items():
            if needs_grad(tensor):
                raise ValueError(f"{name} requires a gradient, but it is a constant; detach it")
        options = _options(scheme, random)
        inputs = _snapshot(given)._asdict()
        return run("quantize_backward", options, True, x=x, **inputs, seed=random.seed_tensor)[0]

    def quantize(
        self, x: Tensor, scheme: Scheme, given: Scales, random: Random
    ) -> tuple[Tensor, Scales]:
        options = _options(scheme, random)
        codes, scale, zero_point, tensor_scale = run(
            "quantize", options, False, x=x, **given._asdict(), seed=random.seed_tensor
        )
        if not scheme.symmetric:
            zero_point = zero_point.astype("int32")
        # Only which of the shapes exist matters here, so any lengths will do.
        shapes = used_shapes(scheme, (1,) * x.ndim, given)
        outputs = zip(shapes, (scale, scale, zero_point, tensor_scale), strict=True)
        return codes, Scales._make(None if shape is None else each for shape, each in outputs)

    def dequantize(self, codes: Tensor, scheme: Scheme, scales: Scales, dtype: Any) -> Tensor:
        options = f"scheme={scheme};dtype={dtype_name(dtype)}"
        return run("dequantize", options, False, codes=codes, **scales._asdict())[0]


def _hide_from_tracers() -> None:
    """Make to_static call the public functions as they are, since it cannot translate their Python.

    With `full_graph` they then add their operator to the graph, and otherwise they run eagerly
    between two graphs. Their helpers are marked too, for a first call that is being traced already.
    """
    for function in (*vars(functional).values(), *vars(_Paddle).values()):
        if inspect.isfunction(function) and function.__module__.startswith("fakequant."):
            force_dynamic(not_to_static(function))
    # Or the bytecode tracer would start again in each frame that the eager call enters.
    private_modules = os.path.join(os.path.dirname(os.path.dirname(__file__)), "_")
    core.eval_frame_skip_file_prefix((private_modules, __file__, _plugin.__file__))


_hide_from_tracers()
ADAPTER = _Paddle()
