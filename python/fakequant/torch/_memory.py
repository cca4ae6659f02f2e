"""The memory of torch tensors, on the CPU or a GPU, as the kernels need it."""

import functools
from typing import Any

import torch
from torch.compiler import is_compiling

from .. import _core
from .._tensors.adapters import Call, Tensor
from .._tensors.arrays import span
from .._tensors.direct import Direct, Order
from .._tensors.layout import Layout, dense_order
from . import _compat
from ._compat import is_transformed as is_transformed

_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
_WRAPPERS = {"DTensor": "sharded across ranks", "MaskedTensor": "masked"}
_LAZY, _META, _FREED = "no values (lazy)", "no values (meta device)", "no values (freed)"
# From this many bytes NumPy asks for huge pages too.
_LARGE = 4 << 20


def is_traced(x: Tensor = None) -> bool:
    """Whether a call must be an operator's: torch is watching, or x has a shape but no values."""
    if is_compiling() or _compat.is_recorded() or is_transformed():
        return True
    return x is not None and (x.is_meta or type(x) is _compat.FakeTensor)


def obstacle(tensor: Tensor) -> str | None:
    """Why a tensor only stands for values. Its memory would be lent all the same."""
    kind: Any = type(tensor)
    if kind not in _PLAIN_TYPES:
        if torch.nn.parameter.is_lazy(tensor):
            return _LAZY
        if kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            return _WRAPPERS.get(kind.__name__, f"wrapped in a {kind.__name__}")
    if tensor.is_nested:
        return "nested"
    if tensor.layout is not torch.strided:
        return "sparse" if "sparse" in str(tensor.layout) else f"layout {tensor.layout}"
    if tensor.is_quantized:
        return f"quantized ({dtype_name(tensor.dtype)})"
    if tensor.is_meta:
        return _META
    if not _compat.has_memory(tensor):
        return "no values (traced)"
    reach = tensor.numel() if tensor.is_contiguous() else span(tensor.shape, tensor.stride())
    is_short = (
        tensor.untyped_storage().nbytes() < (tensor.storage_offset() + reach) * tensor.itemsize
    )
    return _FREED if is_short and reach and not _compat.is_bare_zero(tensor) else None


def check_memory(name: str, tensor: Tensor) -> None:
    reason = obstacle(tensor)
    if reason is None and (tensor.is_cpu or tensor.is_cuda):
        return
    if reason in (None, _META):
        raise ValueError(f"{name} must be on a CPU, CUDA or HIP device, got {tensor.device}")
    if reason == _LAZY:
        raise ValueError(f"{name} holds no data: its lazy layer must run once first")
    if reason == _FREED:
        raise ValueError(f"{name} holds no data: its storage has been freed, or part of it")
    if tensor.layout is not torch.strided or tensor.is_nested:
        got = "a nested one" if tensor.is_nested else f"layout {tensor.layout}"
        raise TypeError(f"{name} must be a strided tensor for fakequant, got {got}")
    raise TypeError(
        f"{name} must be a plain tensor, got a {type(tensor).__name__} that wraps or traces one, "
        "whose values fakequant cannot read"
    )


def dtype_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def _with_huge_pages(fresh: Tensor) -> Tensor:
    if fresh.nbytes >= _LARGE and fresh.is_cpu:
        _core.advise_huge_pages(fresh)
    return fresh


def _allocate(device: torch.device, size: int) -> tuple[Tensor, int]:
    scratch = torch.empty(size, dtype=torch.uint8, device=device)
    return scratch, scratch.data_ptr()


class Memory(Direct):
    dtype_name = staticmethod(functools.cache(dtype_name))
    check = staticmethod(check_memory)
    obstacle = staticmethod(obstacle)

    def broadcast(self, tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
        single = tensor.reshape(()) if tensor.ndim else tensor
        return single.expand(shape).contiguous() if shape else single

    def layout(self, tensor: Tensor) -> Layout:
        size = tensor.element_size()
        strides = tuple(stride * size for stride in tensor.stride())
        return Layout(tensor.data_ptr(), tuple(tensor.shape), strides, size)

    def dense_order(self, tensor: Tensor) -> Order:
        return dense_order(tensor.shape, tensor.stride(), 1)

    def is_dense(self, tensor: torch.Tensor) -> bool:
        return tensor.is_contiguous() and not (tensor.is_neg() or _compat.is_bare_zero(tensor))

    def permute(self, tensor: Tensor, order: tuple[int, ...]) -> Tensor:
        return tensor.permute(order)

    def empty(self, shape: tuple[int, ...], dtype: Any, like: Tensor) -> Tensor:
        dtype = getattr(torch, dtype) if isinstance(dtype, str) else dtype
        return _with_huge_pages(torch.empty(shape, dtype=dtype, device=like.device))

    def empty_like(self, tensor: Tensor) -> Tensor:
        if tensor.is_contiguous():
            # In a third of the time of torch.empty.
            return _with_huge_pages(torch.empty_like(tensor))
        return self.empty(tensor.shape, tensor.dtype, tensor)

    def empty_mask(self, like: Tensor) -> Tensor:
        return _with_huge_pages(torch.empty_like(like, dtype=torch.uint8))

    def assign(self, target: Tensor, source: Tensor) -> Tensor:
        return target.copy_(source.detach())

    def run_copy(self, x: Tensor, call: Call) -> Tensor:
        """The forward pass of `quantize_gradient`."""
        return x.clone()

    def queue(self, like: Tensor) -> Any:
        if like.is_cpu:
            return None
        device = like.device
        return _compat.current_stream(device), functools.partial(_allocate, device)


def draw_seed(like: Tensor) -> Tensor:
    return torch.randint(2**63 - 1, (), dtype=torch.int64, device=like.device)
