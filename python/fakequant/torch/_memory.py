"""Lends the memory of torch tensors, on the CPU or a GPU, to the kernels through DLPack."""

import functools
from typing import Any

import torch
from torch._C import _is_tracing, _len_torch_dispatch_stack
from torch._subclasses.fake_tensor import FakeTensor
from torch.compiler import is_compiling
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from .. import _core
from .._tensors.adapters import Tensor
from .._tensors.direct import Direct, Order
from .._tensors.layout import Layout, dense_order

# Whether a transform of torch.func is running.
is_transformed = torch._C._are_functorch_transforms_active

_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
# From this many bytes NumPy asks for huge pages too.
_LARGE = 4 << 20


def is_traced(x: Tensor = None) -> bool:
    """Whether a call must be an operator's: torch is watching, or x has a shape but no values."""
    return (
        is_compiling()
        # The stack lacks modes that come before dispatch, and another thread can clear the flag.
        or _len_torch_dispatch_stack() > 0
        or is_in_torch_dispatch_mode()
        or _is_tracing()
        or is_transformed()
        or (x is not None and (x.is_meta or type(x) is FakeTensor))
    )


def _reach(tensor: Tensor) -> Any:
    """How many bytes its storage must have, if it has any element."""
    start = tensor.storage_offset()
    if tensor.is_contiguous():
        return (start + tensor.numel()) * tensor.itemsize
    last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    return (start + last + 1) * tensor.itemsize


def check_memory(name: str, tensor: Tensor) -> None:
    """Refuses a tensor that only stands for data, which DLPack would lend all the same."""
    if tensor.layout is not torch.strided or tensor.is_nested:
        got = "a nested one" if tensor.is_nested else f"layout {tensor.layout}"
        raise TypeError(f"{name} must be a strided tensor for fakequant, got {got}")
    kind: Any = type(tensor)
    wraps = False
    if kind not in _PLAIN_TYPES:
        if torch.nn.parameter.is_lazy(tensor):
            raise ValueError(f"{name} holds no data: its lazy layer must run once first")
        wraps = kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    if wraps or torch._is_functional_tensor(tensor) or not torch._C._has_storage(tensor):
        raise TypeError(
            f"{name} must be a plain tensor, got a {kind.__name__} that wraps or traces one, "
            "whose values fakequant cannot read"
        )
    if not (tensor.is_cpu or tensor.is_cuda):
        raise ValueError(f"{name} must be on a CPU, CUDA or HIP device, got {tensor.device}")
    is_short = tensor.untyped_storage().nbytes() < _reach(tensor)
    if is_short and tensor.numel() and not tensor._is_zerotensor():
        raise ValueError(f"{name} holds no data: its storage has been freed, or part of it")


def dtype_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def with_huge_pages(fresh: Tensor) -> Tensor:
    if fresh.nbytes >= _LARGE and fresh.is_cpu:
        _core.advise_huge_pages(Memory.lend(fresh))
    return fresh


class Memory(Direct):
    dtype_name = staticmethod(functools.cache(dtype_name))
    check = staticmethod(check_memory)
    # Unlike Tensor.__dlpack__, this makes no stream wait for another.
    lend = staticmethod(torch.to_dlpack)  # type: ignore[assignment, attr-defined]

    def broadcast(self, tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
        single = tensor.reshape(()) if tensor.ndim else tensor
        return single.expand(shape) if shape else single

    def layout(self, tensor: Tensor) -> Layout:
        size = tensor.element_size()
        strides = tuple(stride * size for stride in tensor.stride())
        return Layout(tensor.data_ptr(), tuple(tensor.shape), strides, size)

    def dense_order(self, tensor: Tensor) -> Order | None:
        return dense_order(tensor.shape, tensor.stride(), 1)

    def on_host(self, tensor: torch.Tensor) -> bool:
        return tensor.is_cpu

    def is_dense(self, tensor: torch.Tensor) -> bool:
        return tensor.is_contiguous() and not (tensor.is_neg() or tensor._is_zerotensor())

    def permute(self, tensor: Tensor, order: Order) -> Tensor:
        return tensor.permute(order)

    def empty(self, shape: tuple[int, ...], dtype: Any, like: Tensor) -> Tensor:
        dtype = getattr(torch, dtype) if isinstance(dtype, str) else dtype
        return with_huge_pages(torch.empty(shape, dtype=dtype, device=like.device))

    def empty_like(self, tensor: Tensor) -> Tensor:
        if tensor.is_contiguous():
            # In a third of the time of torch.empty.
            return with_huge_pages(torch.empty_like(tensor))
        return self.empty(tensor.shape, tensor.dtype, tensor)

    def assign(self, target: Tensor, source: Tensor) -> Tensor:
        return target.copy_(source.detach())

    def queue(self, like: Tensor) -> Any:
        if like.is_cpu:
            return None

        def allocate(size: int) -> tuple[Tensor, int]:
            scratch = torch.empty(size, dtype=torch.uint8, device=like.device)
            return scratch, scratch.data_ptr()

        return torch.cuda.current_stream(like.device).cuda_stream, allocate


def draw_seed(like: Tensor) -> Tensor:
    return torch.randint(2**63 - 1, (), dtype=torch.int64, device=like.device)
