"""torch tensors: eager calls go straight to the kernels, and traced calls to the operators."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.autograd.graph import increment_version
from torch.compiler import is_compiling

from .. import _checks, _core
from .._formats import native_format
from .._tensors import adapters
from .._tensors.adapters import (
    NUMBER_TYPES,
    Adapter,
    Call,
    Cast,
    Scales,
    Tensor,
    scale_shape,
    used_scales,
)
from .._tensors.arrays import Array
from .._tensors.host_scales import HOST_SCALES
from .._tensors.numpy_adapter import real_array
from . import _autograd, _compat, _library
from ._autograd import needs_grad
from ._library import OPERATORS, random_arguments, scheme_arguments
from ._memory import Memory, check_memory, draw_seed, dtype_name, is_traced, is_transformed

# Up to this many bytes, a needless copy costs less than an autograd.Function.
_CHEAP_CLONE = 128 << 10
_ROW_MAJOR = torch.contiguous_format


def _check_out(out: Tensor, x: Tensor, given: tuple[Tensor, ...] = ()) -> None:
    if out.device != x.device:
        raise ValueError(f"out must be on x's device, {x.device}, got {out.device}")
    if any(needs_grad(each) for each in (out, x, *given)):
        raise ValueError("out cannot take part in autograd; leave it out, or use torch.no_grad()")


def _real(name: str, value: Tensor, dtype: str, like: Tensor) -> Tensor:
    wanted = torch.float32 if dtype == "float32" else torch.float64
    if value.dtype is wanted and value.device == like.device:
        return value
    if value.is_complex() or value.dtype == torch.bool:
        raise TypeError(f"{name} must be real, got {dtype_name(value.dtype)}")
    return value.to(like.device, wanted)


def _seed_copy(seed: Tensor, like: Tensor) -> Tensor:
    """A copy, as the caller may advance the seed in place before the backward pass."""
    return seed.to(like.device, torch.int64, copy=True)


def _are_ready(x: Tensor, call: Call) -> bool:
    """Whether a kernel on x's device can read the scales as they are."""
    dtype = torch.float64 if x.dtype is torch.float64 else torch.float32
    groups = scale_shape(call.scheme._native, x.shape)
    for each, shape in zip(call.given, (groups, groups, groups, ()), strict=True):
        if each is not None and not (
            isinstance(each, torch.Tensor)
            and (each.dtype, each.device, each.shape) == (dtype, x.device, shape)
            and each.is_contiguous()
        ):
            return False
    return True


def _upload(device: torch.device, values: Array) -> Tensor:
    # It may be used again in training.
    with torch.inference_mode(False):
        return torch.tensor(values, device=device)


class _Eager(Memory, Adapter):
    makes_masks = True

    def takes(self, x: Tensor, call: Call) -> bool:
        for index, value in enumerate(call.given):
            if type(value) in NUMBER_TYPES:
                continue
            if not isinstance(value, torch.Tensor):
                return False
            check_memory(Scales._fields[index], value)
            if value.requires_grad or value.is_neg() or needs_grad(value):
                return False
        if x.is_cpu:
            return _core.scales_fit(x.shape, call.scheme._native, call.given)
        return _are_ready(x, call)

    def is_on_gpu(self, value: object) -> bool:
        return isinstance(value, torch.Tensor) and value.is_cuda

    def as_scales(self, name: str, value: object, dtype: str, like: Tensor) -> Tensor:
        if isinstance(value, torch.Tensor):
            check_memory(name, value)
            if like.is_cpu or not value.is_cpu or needs_grad(value):
                value = _real(name, value, dtype, like)
                # Unlike `dense`, a clone keeps the derivative.
                return value if self.is_dense(value) else value.clone(memory_format=_ROW_MAJOR)
            value = _real(name, value, dtype, value).numpy(force=True)
        array = real_array(name, value, dtype)
        if array.ndim == 0:
            # Filling, unlike a copy from the host, does not wait for a GPU.
            return torch.full((), array.item(), dtype=getattr(torch, dtype), device=like.device)
        if like.is_cpu:
            return torch.tensor(array.copy(), device="cpu")
        return HOST_SCALES.copy(array.copy(), like.device, partial(_upload, like.device))

    def random(self, seed: Tensor, like: Tensor) -> tuple[int, Tensor]:
        if seed is None:
            return 0, draw_seed(like)
        check_memory("seed", seed)
        return 0, _seed_copy(seed, like)

    def straight_through(self, x: Tensor, run: Callable[..., Tensor], call: Any) -> Tensor:
        if not needs_grad(x):
            return run(x, call)
        if x.nbytes <= _CHEAP_CLONE and x.is_cpu and self.is_dense(x):
            # A clone passes derivatives on, whatever a kernel then writes into it.
            return run(x, call, x.clone())
        return _autograd.straight_through(x, run, call)

    def cast(self, x: Tensor, cast: Cast, out: Tensor) -> Tensor:
        if out is None:
            return self.straight_through(x, self.run_cast, cast)
        _check_out(out, x)
        # Autograd may have saved that tensor for a backward pass.
        increment_version(self.run_cast(x, cast, out))
        return out

    def fake_quantize(self, x: Tensor, call: Call, out: Tensor) -> Tensor:
        if out is None:
            return _autograd.fake_quantize(self, x, call)
        _check_out(out, x, call.given)
        increment_version(self.run_fake_quantize(x, call, out))
        return out

    def for_backward(self, x: Tensor, derivative: Tensor, given: Scales) -> tuple[Any, Scales]:
        # A tracer may have come since the forward pass, and is_grads_batched hides the storage.
        if is_traced() or not _compat.has_storage(derivative):
            dtype = torch.float64 if derivative.dtype is torch.float64 else torch.float32
            number = partial(torch.full, (), dtype=dtype, device=derivative.device)
            scales = [number(each) if type(each) in (int, float) else each for each in given]
            return _library.KERNELS, Scales(*scales)
        check_memory("the gradient", derivative)
        if x is not None:
            check_memory("x, which the backward pass reads,", x)
        return self, given

    def apply_mask(self, derivative: Tensor, mask: Tensor) -> Tensor:
        if needs_grad(derivative) or is_traced() or not _compat.has_storage(derivative):
            return _library.KERNELS.apply_mask(derivative, mask)
        check_memory("the gradient", derivative)
        return self.run_masked_gradient(derivative, mask)

    def quantize_gradient(self, x: Tensor, call: Call) -> Tensor:
        return _autograd.quantize_gradient(self, x, call)


ADAPTER = _Eager()


class _Traced(Adapter):
    """Wherever `is_traced`. It reads no memory, and no length of x."""

    is_traced = True
    dtype_name = staticmethod(dtype_name)

    def as_scales(self, name: str, value: Any, dtype: str, like: Tensor) -> Tensor:
        if type(value) in (int, float):
            return like.new_full((), value, dtype=getattr(torch, dtype))
        if isinstance(value, list | tuple):
            value = torch.tensor(value, dtype=torch.float64)
        elif isinstance(value, (np.ndarray, np.generic)):
            value = torch.as_tensor(value)
        elif not isinstance(value, torch.Tensor):
            raise _checks.wrong_type(name, "a real number or an array of them", value)
        return _real(name, value, dtype, like)

    def random(self, seed: Tensor, like: Tensor) -> tuple[int, Tensor]:
        if seed is None and not is_compiling() and is_transformed():
            # vmap's `randomness` decides whether the items of a batch share it.
            return 0, draw_seed(like)
        if seed is None:
            # Not x, which the operator would keep the compiler from fusing or freeing.
            return 0, OPERATORS.draw_seed(torch.empty(0, device=like.device))
        return 0, _seed_copy(seed, like)

    def cast(self, x: Tensor, cast: Cast, out: Tensor) -> Tensor:
        # Errors from inside an operator reach the caller as the compiler's own.
        native_format(cast.format)
        if out is not None:
            _check_out(out, x)
        result = _library.cast(x, *cast[:3], *random_arguments(cast.random))
        return result if out is None else out.copy_(result)

    def fake_quantize(self, x: Tensor, call: Call, out: Tensor) -> Tensor:
        if out is not None:
            _check_out(out, x, call.given)
        _autograd.check_tensor_scale(call.given)
        result = _library.fake_quantize(x, call.clipped, *scheme_arguments(call))
        return result if out is None else out.copy_(result)

    def quantize_gradient(self, x: Tensor, call: Call) -> Tensor:
        _autograd.check_gradient_scales(call.given)
        is_exported = torch.compiler.is_exporting() or _compat.is_script_tracing()
        if is_exported and torch.onnx.is_in_onnx_export():
            return x.clone()  # ONNX has no backward pass.
        return _library.quantize_gradient(x, *scheme_arguments(call))

    def quantize(self, x: Tensor, call: Call) -> Any:
        codes, *scales = OPERATORS.quantize(x, *scheme_arguments(call))
        pairs = zip(scales, used_scales(call), strict=True)
        return codes, [None if shape is None else each for each, shape in pairs]

    def dequantize(self, codes: Tensor, call: Call, dtype: Any) -> Tensor:
        return OPERATORS.dequantize(codes, dtype_name(dtype), call.scheme._text, *call.given[:3])

    def abs_percentile(self, x: Tensor, percentile: float, axis: int | None) -> Tensor:
        return OPERATORS.abs_percentile(x, percentile, axis)


_TRACED = _Traced()


def _find_traced(value: object, x: object) -> Adapter | None:
    is_torch = isinstance(value, torch.Tensor) and (x is value or isinstance(x, torch.Tensor))
    return _TRACED if is_torch and is_traced(x) else None


adapters.find_traced = _find_traced
