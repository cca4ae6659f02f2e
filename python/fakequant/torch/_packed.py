"""PyTorch's tensors, as packed files need to know them."""

import copy
import io
from collections.abc import Collection
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from .._export.pack import PackedModels
from .._export.storage import Slot
from .._io.packed import PLAIN_DTYPES
from .._tensors.arrays import Array, check_readable, dtype_name, local, obstacle_of
from ._offload import is_offloaded
from ._prepare import MODELS


def _is_plain(tensor: Tensor) -> bool:
    """Whether a file is to hold its values, if it has any."""
    is_dense = (obstacle_of(tensor) or "no values").startswith(("no values", "sharded"))
    return is_dense and dtype_name(tensor) in PLAIN_DTYPES


def _entries(layer: nn.Module) -> dict[str, Any]:
    # Not state_dict, which takes in the sublayers, and in a sharded model waits for other ranks.
    entries: dict[str, Any] = {}
    layer._save_to_state_dict(entries, "", True)
    return entries


def _load_entries(layer: nn.Module, extras: dict[str, Any]) -> None:
    errors: list[str] = []
    arguments: Any = _entries(layer) | extras, "", {"version": layer._version}, True, [], [], errors
    layer._load_from_state_dict(*arguments)
    if errors:
        raise ValueError(errors[0])


def _loaded(dumped: bytes) -> dict[str, Any]:
    device = None if torch.cuda.is_available() else "cpu"
    try:
        return dict(torch.load(io.BytesIO(dumped), device, weights_only=True))
    except Exception as error:
        raise ValueError(
            "torch.load does not take its extra state with weights_only=True. Use tensors, "
            "numbers, strings, lists and dicts, or torch.serialization.add_safe_globals."
        ) from error


def _copy(target: Tensor, values: Tensor) -> None:
    with torch.inference_mode(target.is_inference()):
        target.detach().copy_(values)


class _Torch:
    name = "torch"

    def transient_buffers(self, layer: nn.Module) -> Collection[str]:
        # TorchScript has no such set.
        return getattr(layer, "_non_persistent_buffers_set", ())

    def check_loadable(self, layer: nn.Module) -> None:
        if is_offloaded(layer):
            raise ValueError(
                "accelerate would go on using the weights that it has offloaded. Call load_packed "
                "before you offload the model."
            )
        for key in self.transient_buffers(layer):
            if (buffer := layer._buffers.get(key)) is not None and buffer.is_meta:
                raise ValueError(
                    f"its buffer {key!r} is on the meta device, and no file holds it. Build the "
                    "model under accelerate.init_empty_weights, which gives buffers their values."
                )

    def shape(self, tensor: Tensor) -> tuple[int, ...] | None:
        return None if is_lazy(tensor) else tuple(tensor.shape)

    def tensor(self, values: Array, like: Tensor) -> Tensor:
        # torch takes no array of bfloat16 or float8.
        bits = values if hasattr(np, values.dtype.name) else values.view(f"i{values.itemsize}")
        tensor = torch.from_numpy(bits).view(getattr(torch, values.dtype.name))
        return tensor if like.is_meta else tensor.to(like.device)

    def parameter(self, values: Array, like: Tensor) -> Tensor:
        with torch.inference_mode(False):
            tensor = self.tensor(values, like).clone()
            is_parameter = isinstance(like, nn.Parameter)
            return nn.Parameter(tensor, like.requires_grad) if is_parameter else tensor

    def assign(self, slots: list[Slot], values: Array, undo: ExitStack) -> None:
        target = slots[0].tensor
        if target.is_meta or is_lazy(target):
            new = self.parameter(values, target)
            for slot in slots:
                undo.callback(setattr, slot.layer, slot.key, target)
                setattr(slot.layer, slot.key, new)
            return
        check_readable("it", target)
        target = local(target)
        undo.callback(_copy, target, target.detach().clone())
        _copy(target, self.tensor(values, target))

    def materialize(self, quantizer: Any, undo: ExitStack) -> None:
        if any(each.is_meta for each in (*quantizer.parameters(), *quantizer.buffers())):
            undo.callback(quantizer.to, "meta")
            quantizer.to_empty(device="cpu")

    def extras(self, layer: nn.Module) -> dict[str, Any]:
        held = {**layer._parameters, **layer._buffers}
        return {
            key: each
            for key, each in _entries(layer).items()
            if key not in held or not _is_plain(held[key])  # type: ignore[arg-type]
        }

    def dump_extras(self, extras: dict[str, Any]) -> Array:
        stream = io.BytesIO()
        try:
            torch.save(extras, stream)
        except Exception as error:
            raise ValueError(f"torch.save does not take its extra state: {error}") from error
        # Now, while the model is still there.
        _loaded(stream.getvalue())
        return np.frombuffer(stream.getvalue(), np.uint8)

    def load_extras(self, layer: nn.Module, dumped: Array, undo: ExitStack) -> None:
        extras = _loaded(dumped.tobytes())
        undo.callback(_load_entries, layer, copy.deepcopy(self.extras(layer)))
        _load_entries(layer, extras)


PACKED = PackedModels(MODELS, _Torch())
