"""torch tensors, on the CPU or a GPU, lent through DLPack."""

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd.forward_ad import unpack_dual
from torch.autograd.graph import increment_version

from .. import _checks, _core
from .._adapters import Random, Scales, Tensor
from .._direct import Direct, Order
from .._layout import Layout
from .._numpy_adapter import real_array
from .._scheme import Scheme


class _Identity(torch.autograd.Function):
    """Runs `forward`, and passes derivatives on as they are."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, forward: Callable[[], Tensor]) -> Tensor:
        return forward().detach()

    @staticmethod
    def backward(ctx: Any, out_grad: Tensor) -> tuple[Tensor, None]:
        return out_grad, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _: None) -> Tensor:
        return tangent


class _Clipped(torch.autograd.Function):
    """Quantizes x or, given a derivative, zeroes it where x was clamped.

    That mask is the derivative of both, so every order of derivative comes out right.
    """

    @staticmethod
    def forward(
        ctx: Any, derivative: Tensor, x: Tensor, scheme: Scheme, random: Random, *given: Tensor
    ) -> Tensor:
        ctx.scheme, ctx.random, ctx.masks = scheme, random, derivative is not None
        # An observer may move its scale in place before the backward pass.
        saved = x, *(None if each is None else each.clone() for each in given)
        ctx.save_for_backward(*saved)
        ctx.save_for_forward(*saved)
        if derivative is None:
            return ADAPTER.run_fake_quantize(x, scheme, Scales(*given), random, None).detach()
        return ADAPTER.run_clipped_gradient(x, derivative, scheme, Scales(*given), random).detach()

    @staticmethod
    def mask(ctx: Any, derivative: Tensor) -> Tensor:
        x, *given = ctx.saved_tensors
        return _Clipped.apply(derivative, x.detach(), ctx.scheme, ctx.random, *given)

    @staticmethod
    def backward(ctx: Any, out_grad: Tensor) -> tuple[Tensor, ...]:
        masked = _Clipped.mask(ctx, out_grad)
        first_two = (masked, None) if ctx.masks else (None, masked)
        return *first_two, None, None, *Scales()

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> Tensor:
        return _Clipped.mask(ctx, tangents[0 if ctx.masks else 1])


def _needs_grad(tensor: Tensor) -> bool:
    if tensor is None:
        return False
    backward = tensor.requires_grad and torch.is_grad_enabled()
    return bool(backward or unpack_dual(tensor).tangent is not None)


def _check_memory(name: str, tensor: Tensor) -> None:
    """Refuses a tensor that only stands for data, which DLPack would lend all the same."""
    if tensor.layout != torch.strided or tensor.is_nested:
        raise TypeError(f"{name} must be a strided tensor, got layout {tensor.layout}")
    wraps = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    if wraps or torch._is_functional_tensor(tensor) or not torch._C._has_storage(tensor):
        raise TypeError(
            f"{name} must be a plain tensor, got a {type(tensor).__name__} that wraps or traces one"
        )
    if not (tensor.is_cpu or tensor.is_cuda):
        raise ValueError(f"{name} must be on a CPU, CUDA or HIP device, got {tensor.device}")
    if tensor.untyped_storage().nbytes() == 0 and tensor.numel() and not tensor._is_zerotensor():
        raise ValueError(f"{name} holds no data: its storage has been freed")


def _check_tensors(x: Tensor, out: Tensor = None) -> None:
    _check_memory("x", x)
    if out is None:
        return
    _check_memory("out", out)
    if out.device != x.device:
        raise ValueError(f"out must be on x's device, {x.device}, got {out.device}")
    if _needs_grad(x) or _needs_grad(out):
        raise ValueError("out cannot take part in autograd; leave it out, or use torch.no_grad()")


def _written(result: Tensor, out: Tensor) -> Tensor:
    """Tells autograd of a write to `out`, in case it has saved that tensor for a backward pass."""
    if out is not None:
        increment_version(out)
    return result


class _Torch(Direct):
    def dtype_name(self, dtype: Any) -> str:
        return str(dtype).removeprefix("torch.")

    def as_scales(self, name: str, value: object, dtype: str, like: Tensor) -> Tensor:
        if isinstance(value, torch.Tensor):
            _check_memory(name, value)
            if value.is_complex() or value.dtype == torch.bool:
                raise _checks.wrong_type(name, "real", value.dtype)
            return value.to(like.device, getattr(torch, dtype))
        array = real_array(name, value, dtype)
        if array.ndim == 0:
            # Filling, unlike a copy from the host, does not wait for a GPU.
            return torch.full((), array.item(), dtype=getattr(torch, dtype), device=like.device)
        return torch.tensor(array.copy(), device=like.device)

    def broadcast(self, tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
        return tensor.reshape(()).expand(shape)

    def random(self, seed: Tensor, like: Tensor) -> tuple[int, Tensor]:
        if seed is None:
            return 0, torch.randint(2**63 - 1, (), dtype=torch.int64, device=like.device)
        # A copy, as the caller may advance the seed in place before the backward pass.
        return 0, seed.to(like.device, torch.int64, copy=True)

    def layout(self, tensor: Tensor) -> Layout:
        size = tensor.element_size()
        strides = tuple(stride * size for stride in tensor.stride())
        return Layout(tensor.data_ptr(), tuple(tensor.shape), strides, size)

    def is_dense(self, tensor: Tensor) -> bool:
        return bool(tensor.is_contiguous() and not (tensor.is_neg() or tensor._is_zerotensor()))

    def dense(self, tensor: Tensor) -> Tensor:
        if self.is_dense(tensor):
            return tensor
        return self.empty(tensor.shape, tensor.dtype, tensor).copy_(tensor.detach())

    def permute(self, tensor: Tensor, order: Order) -> Tensor:
        return tensor.permute(order)

    def empty(self, shape: tuple[int, ...], dtype: Any, like: Tensor) -> Tensor:
        dtype = getattr(torch, dtype) if isinstance(dtype, str) else dtype
        return torch.empty(shape, dtype=dtype, device=like.device)

    def assign(self, target: Tensor, source: Tensor) -> Tensor:
        return target.copy_(source)

    def lend(self, tensor: Tensor) -> Any:
        # Unlike Tensor.__dlpack__, this makes no stream wait for another.
        return torch.to_dlpack(tensor)  # type: ignore[attr-defined]

    def queue(self, like: Tensor) -> Any:
        if like.is_cpu:
            return None

        def allocate(size: int) -> tuple[Tensor, int]:
            scratch = torch.empty(size, dtype=torch.uint8, device=like.device)
            return scratch, scratch.data_ptr()

        return torch.cuda.current_stream(like.device).cuda_stream, allocate

    def cast(
        self,
        x: Tensor,
        format: _core.Format,
        rounding: str,
        saturate: bool,
        random: Random,
        out: Tensor,
    ) -> Tensor:
        _check_tensors(x, out)

        def forward() -> Tensor:
            return self.run_cast(x, format, rounding, saturate, random, out)

        return _Identity.apply(x, forward) if _needs_grad(x) else _written(forward(), out)

    def fake_quantize(
        self, x: Tensor, scheme: Scheme, given: Scales, random: Random, clipped: bool, out: Tensor
    ) -> Tensor:
        _check_tensors(x, out)
        for name, tensor in zip(Scales._fields, given, strict=True):
            if _needs_grad(tensor):
                raise ValueError(f"{name} requires a gradient, but scales are constants; detach it")

        def forward() -> Tensor:
            return self.run_fake_quantize(x, scheme, given, random, out)

        if not _needs_grad(x):
            return _written(forward(), out)
        return (
            _Clipped.apply(None, x, scheme, random, *given)
            if clipped
            else _Identity.apply(x, forward)
        )

    def quantize(
        self, x: Tensor, scheme: Scheme, given: Scales, random: Random
    ) -> tuple[Tensor, Scales]:
        _check_tensors(x)
        return super().quantize(x, scheme, given, random)

    def dequantize(self, codes: Tensor, scheme: Scheme, scales: Scales, dtype: Any) -> Tensor:
        _check_memory("q.codes", codes)
        return super().dequantize(codes, scheme, scales, dtype)


ADAPTER = _Torch()
