"""torch tensors: eager calls go straight to the kernels, and traced calls to the operators."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch.autograd.graph import increment_version
from torch.compiler import is_compiling

from .. import _checks, _core
from .._scheme import Scheme
from .._tensors import adapters
from .._tensors.adapters import NUMBER_TYPES, Adapter, Numbers, Random, Scales, Tensor, used_scales
from .._tensors.numpy_adapter import real_array
from . import _autograd, _library
from ._autograd import needs_grad
from ._library import OPERATORS, random_arguments, scheme_arguments
from ._memory import (
    Memory,
    check_memory,
    draw_seed,
    dtype_name,
    is_traced,
    is_transformed,
    with_huge_pages,
)

# Up to this many bytes, a needless copy costs less than an autograd.Function.
_CHEAP_CLONE = 128 << 10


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


def _savable(x: Tensor, scheme: Scheme, values: tuple[Any, ...]) -> Scales | None:
    """Scales that the forward kernel takes, if the backward one needs no conversion of them."""
    if NUMBER_TYPES.issuperset(map(type, values)):
        return Numbers(*values)
    dtype = torch.float64 if x.dtype is torch.float64 else torch.float32
    has_one_group = scheme.axis is None and scheme.block is None
    for value in values:
        if value is None:
            continue
        if type(value) in NUMBER_TYPES or value.dtype is not dtype:
            return None
        if not (has_one_group or value.ndim):
            return None
    return Scales(*values)


class _Eager(Memory):
    def _usual_result(self, x: Tensor, clipped: bool) -> Tensor:
        """A tensor for a kernel to fill, with x's derivative unless clipped. None for another x."""
        check_memory("x", x)
        if not (x.is_cpu and x.is_contiguous()) or x.is_neg():
            return None
        if not needs_grad(x):
            return with_huge_pages(torch.empty_like(x))
        if clipped:
            return with_huge_pages(torch.empty_like(x))
        # A clone passes derivatives on.
        return x.clone() if x.nbytes <= _CHEAP_CLONE else None

    def as_scales(self, name: str, value: object, dtype: str, like: Tensor) -> Tensor:
        if isinstance(value, torch.Tensor):
            check_memory(name, value)
            return _real(name, value, dtype, like)
        array = real_array(name, value, dtype)
        if array.ndim == 0:
            # Filling, unlike a copy from the host, does not wait for a GPU.
            return torch.full((), array.item(), dtype=getattr(torch, dtype), device=like.device)
        return torch.tensor(array.copy(), device=like.device)

    def random(self, seed: Tensor, like: Tensor) -> tuple[int, Tensor]:
        if seed is None:
            return 0, draw_seed(like)
        check_memory("seed", seed)
        return 0, _seed_copy(seed, like)

    def cast(
        self,
        x: Tensor,
        format: _core.Format,
        rounding: str,
        saturate: bool,
        random: Random,
        out: Tensor,
    ) -> Tensor:
        if out is None:
            result = self._usual_result(x, False)
            if result is not None and _core.try_cast_tensor(
                x, format, rounding, saturate, random, result
            ):
                return result
            return _autograd.straight_through(
                x, lambda x: self.run_cast(x, format, rounding, saturate, random, None)
            )
        _check_out(out, x)
        self.run_cast(x, format, rounding, saturate, random, out)
        # Autograd may have saved that tensor for a backward pass.
        increment_version(out)
        return out

    def try_fake_quantize(
        self,
        x: Tensor,
        scheme: Scheme,
        values: tuple[Any, ...],
        random: Random,
        clipped: bool,
        out: Tensor,
    ) -> Tensor:
        for index, value in enumerate(values):
            if value is None or type(value) in NUMBER_TYPES:
                continue
            if not isinstance(value, torch.Tensor):
                return None
            check_memory(Scales._fields[index], value)
            if value.requires_grad or value.is_neg() or needs_grad(value):
                return None
        masks = clipped and needs_grad(x)
        given = _savable(x, scheme, values) if masks else None
        if out is not None or (masks and given is None):
            return None
        result = self._usual_result(x, masks)
        if result is None or not _core.try_fake_quantize_tensor(
            x, scheme._native, values, random, result
        ):
            return None
        if given is None:
            return result
        return _autograd.record_clipped(self, x, scheme, given, random, result)

    def fake_quantize(
        self, x: Tensor, scheme: Scheme, given: Scales, random: Random, clipped: bool, out: Tensor
    ) -> Tensor:
        check_memory("x", x)
        if out is None:
            return _autograd.fake_quantize(self, x, scheme, given, random, clipped)
        _check_out(out, x, () if type(given) is Numbers else given)
        self.run_fake_quantize(x, scheme, given, random, out)
        increment_version(out)
        return out

    def for_backward(self, x: Tensor, derivative: Tensor, given: Scales) -> tuple[Any, Scales]:
        # A tracer may have come since the forward pass, and is_grads_batched hides the storage.
        if is_traced() or not torch._C._has_storage(derivative):
            dtype = torch.float64 if derivative.dtype is torch.float64 else torch.float32
            number = partial(torch.full, (), dtype=dtype, device=derivative.device)
            scales = [number(each) if type(each) in (int, float) else each for each in given]
            return _library.Kernels(), Scales(*scales)
        check_memory("the gradient", derivative)
        if x is not None:
            check_memory("x, which the backward pass reads,", x)
        return self, given

    def run_copy(self, x: Tensor, scheme: Scheme, given: Scales, random: Random) -> Tensor:
        return x.clone()

    def quantize_gradient(self, x: Tensor, scheme: Scheme, given: Scales, random: Random) -> Tensor:
        return _autograd.quantize_gradient(self, x, scheme, given, random)


ADAPTER = _Eager()


class _Traced:
    """Wherever `is_traced`. It reads no memory, and no length of x."""

    is_traced = True
    dtype_name = staticmethod(dtype_name)
    broadcast = staticmethod(ADAPTER.broadcast)

    def takes_numbers(self, x: Tensor) -> bool:
        return False

    def try_fake_quantize(self, *arguments: Any, **keywords: Any) -> None:
        return None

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

    def cast(
        self,
        x: Tensor,
        format: Any,
        rounding: str,
        saturate: bool,
        random: Random,
        out: Tensor,
    ) -> Tensor:
        if out is not None:
            _check_out(out, x)
        result = _library.cast(x, format, rounding, saturate, *random_arguments(random))
        return result if out is None else out.copy_(result)

    def fake_quantize(
        self, x: Tensor, scheme: Scheme, given: Scales, random: Random, clipped: bool, out: Tensor
    ) -> Tensor:
        if out is not None:
            _check_out(out, x, given)
        # Errors from inside an operator reach the caller as the compiler's own.
        _autograd.check_tensor_scale(given)
        result = _library.fake_quantize(x, clipped, *scheme_arguments(scheme, given, random))
        return result if out is None else out.copy_(result)

    def quantize_gradient(self, x: Tensor, scheme: Scheme, given: Scales, random: Random) -> Tensor:
        _autograd.check_gradient_scales(given)
        if (
            torch.compiler.is_exporting() or torch._C._is_tracing()
        ) and torch.onnx.is_in_onnx_export():
            return x.clone()  # ONNX has no backward pass.
        return _library.quantize_gradient(x, *scheme_arguments(scheme, given, random))

    def quantize(self, x: Tensor, scheme: Scheme, given: Scales, random: Random) -> Any:
        arguments = scheme_arguments(scheme, given, random)
        codes, *scales = OPERATORS.quantize(x, *arguments)
        pairs = zip(scales, used_scales(scheme, (), given), strict=True)
        return codes, [None if shape is None else each for each, shape in pairs]

    def dequantize(self, codes: Tensor, scheme: Scheme, scales: Scales, dtype: Any) -> Tensor:
        return OPERATORS.dequantize(codes, dtype_name(dtype), scheme._text, *scales[:3])

    def abs_percentile(self, x: Tensor, percentile: float, axis: int | None) -> Tensor:
        return OPERATORS.abs_percentile(x, percentile, axis)


_TRACED = _Traced()


def _find_traced(value: object, x: object) -> Adapter | None:
    is_torch = isinstance(value, torch.Tensor) and (x is value or isinstance(x, torch.Tensor))
    return _TRACED if is_torch and is_traced(x) else None


adapters.find_traced = _find_traced
