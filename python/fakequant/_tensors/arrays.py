"""Any framework's tensor as a NumPy array, or the reason why it has no values to give."""

import sys
from contextlib import suppress
from typing import Any

import numpy as np

from .adapters import Tensor, adapter_for, not_a_tensor

Array = np.ndarray[Any, Any]


def numpy_dtype(name: str) -> np.dtype[Any]:
    if hasattr(np, name):
        return np.dtype(name)
    # Only now, since it is slow to load.
    import ml_dtypes

    scalar: type[np.generic] = getattr(ml_dtypes, name)
    return np.dtype(scalar)


def dtype_name(tensor: Tensor) -> str:
    # torch's dtypes have no name, and Paddle's uint16 prints as bfloat16.
    name = getattr(tensor.dtype, "name", None) or str(tensor.dtype)
    return name.rpartition(".")[2].lower()


def _is(value: object, module: str, name: str) -> bool:
    """A module that has not been imported has made no instance."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_paddle(value: object) -> bool:
    return _is(value, "paddle", "Tensor") or _is(value, "paddle.pir", "Value")


def is_tensor(value: object) -> bool:
    return isinstance(value, np.ndarray) or _is(value, "torch", "Tensor") or is_paddle(value)


def span(shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    """How many elements lie from a strided tensor's first to its last."""
    return 0 if 0 in shape else 1 + sum((n - 1) * by for n, by in zip(shape, strides, strict=True))


def local(tensor: Tensor) -> Tensor:
    """This rank's copy of a distributed tensor, if that is all of it. Else the tensor itself.

    Gathering the parts would be a collective, which the other ranks may never join.
    """
    if _is(tensor, "torch.distributed.tensor", "DTensor"):
        lengths, part = tensor.device_mesh.shape, tensor.to_local()
        copies = [each.is_replicate() for each in tensor.placements]
    elif _is(tensor, "paddle", "Tensor") and tensor.is_dist():
        lengths, part = tensor.process_mesh.shape, adapter_for("x", tensor).own_part(tensor)
        copies = [each.is_replicated() for each in tensor.placements]
    else:
        return tensor
    is_whole = all(copy or n == 1 for copy, n in zip(copies, lengths, strict=True))
    return part if is_whole and part.shape == tensor.shape else tensor


def _paddle_obstacle(tensor: Tensor) -> str | None:
    if not _is(tensor, "paddle", "Tensor"):
        return "no values (static graph)"
    if tensor.is_sparse() or tensor.is_selected_rows():
        return "sparse"
    if tensor.is_dist():
        return "sharded across ranks"
    # The address of a freed tensor is None, and that of a lazy one raises.
    with suppress(RuntimeError):
        if 0 in tensor.shape or (tensor.is_dense() and tensor.data_ptr()):
            return None
    return "no values (lazy or freed)"


def obstacle_of(tensor: Tensor) -> str | None:
    """Why a tensor's values cannot be read. Its shape may then be unreadable too."""
    if isinstance(tensor, np.ndarray | np.generic):
        return "masked" if _is(tensor, "numpy.ma", "MaskedArray") else None
    find = _paddle_obstacle if is_paddle(tensor) else adapter_for("x", tensor).obstacle
    return find(local(tensor))


def check_readable(name: str, tensor: Tensor) -> None:
    if not (is_tensor(tensor) or isinstance(tensor, np.generic)):
        raise not_a_tensor(name, tensor)
    if obstacle := obstacle_of(tensor):
        raise ValueError(f"{name} must be a dense tensor that holds data, got: {obstacle}")


def to_array(name: str, tensor: Tensor) -> np.ndarray:
    """The values, on the host and in its byte order. They may share the tensor's memory."""
    check_readable(name, tensor)
    if isinstance(tensor, np.ndarray | np.generic):
        return np.asarray(tensor, tensor.dtype.newbyteorder("="))
    tensor = local(tensor)
    try:
        dtype = numpy_dtype(dtype_name(tensor))
    except AttributeError:
        raise ValueError(f"{name} has the dtype {tensor.dtype}, which NumPy lacks") from None
    # The frameworks give NumPy no bfloat16 or float8, but they do give their bits.
    if is_paddle(tensor):
        return np.asarray(tensor.numpy()).view(dtype)
    tensor = tensor.detach().cpu().resolve_conj().resolve_neg()
    # Autograd makes zeros that have no memory.
    if not tensor.data_ptr():
        return np.zeros(tensor.shape, dtype)
    if not hasattr(np, dtype.name):
        tensor = tensor.view(getattr(sys.modules["torch"], f"int{8 * dtype.itemsize}"))
    return np.asarray(tensor.numpy()).view(dtype)
