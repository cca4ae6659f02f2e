"""PyTorch's tensors, as packed files need to know them."""

import copy
import io
from contextlib import ExitStack, suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.nn.utils import parametrize, prune

from .._export.deployed import held_tensors
from .._export.pack import PackedModels
from .._export.storage import Slot, remember, untie
from .._export.unprepare import Unpreparing
from .._io.packed import PLAIN_DTYPES
from .._model.patterns import Named
from .._tensors.arrays import Array, check_readable, dtype_name, obstacle_of
from . import _compat, _fsdp, _shards
from ._offload import is_offloaded
from ._prepare import MODELS, TORCH


def _is_plain(tensor: Tensor) -> bool:
    """Whether a file is to hold its values, if it has any."""
    is_dense = (obstacle_of(tensor) or "no values").startswith(("no values", "sharded"))
    return is_dense and dtype_name(tensor) in PLAIN_DTYPES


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

    transient_buffers = staticmethod(_compat.transient_buffers)
    attributes = staticmethod(_compat.loose_attributes)

    def idle_holders(self, layer: nn.Module) -> list[Any]:
        return []

    def check_loadable(self, layer: nn.Module) -> None:
        if is_offloaded(layer):
            raise ValueError(
                "accelerate would go on using the weights that it has offloaded. Call load_packed "
                "or unprepare before you offload the model."
            )
        for key in self.transient_buffers(layer):
            if (buffer := getattr(layer, key, None)) is not None and buffer.is_meta:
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
        if _shards.is_sharded(like):
            raise ValueError(
                "a tied weight needs values of its own, and fully_shard would tie it again. Do "
                "this on a model that is not sharded, or round all of its holders alike."
            )
        with torch.inference_mode(False):
            tensor = self.tensor(values, like).clone()
            is_parameter = isinstance(like, nn.Parameter)
            return nn.Parameter(tensor, like.requires_grad) if is_parameter else tensor

    def assign(self, slots: list[Slot], values: Array, undo: ExitStack) -> None:
        target = slots[0].tensor
        if _shards.is_sharded(target):
            self._assign_shard(slots, values, undo)
            return
        if target.is_meta or is_lazy(target):
            untie(self, slots, values, undo)
            return
        check_readable("it", target)
        undo.callback(_copy, target, target.detach().clone())
        _copy(target, self.tensor(values, target))

    def _assign_shard(self, slots: list[Slot], values: Array, undo: ExitStack) -> None:
        target = slots[0].tensor
        new = _shards.part(self.tensor(values, target), target)
        if not target.is_meta:
            undo.callback(_copy, target, target.detach().clone())
            _copy(target, new)
            return
        parameter = nn.Parameter(new, target.requires_grad)
        for slot in slots:
            undo.callback(setattr, slot.layer, slot.key, target)
            setattr(slot.layer, slot.key, parameter)

    def pool_calls(self, named: Named) -> None:
        _fsdp.pool_calls(named)

    def keep_computed(self, layer: Any, key: str, undo: ExitStack) -> None:
        if _compat.is_managed(layer) and key not in held_tensors(layer):
            raise ValueError(
                "the layer computes it, and fully_shard would not gather a new parameter. Do this "
                "on a model that is not sharded."
            )
        remember(layer, undo)
        # torch writes to the class and to the parts, which other layers may share.
        if parametrize.is_parametrized(layer, key):
            TORCH.set_class(layer, TORCH.own_class(layer))
            own = copy.deepcopy(layer.parametrizations[key]).eval()
            layer.parametrizations = nn.ModuleDict({**layer.parametrizations, key: own})
            parametrize.remove_parametrizations(layer, key)
            return
        if (original := held_tensors(layer).get(f"{key}_orig")) is not None:
            setattr(layer, f"{key}_orig", copy.deepcopy(original))
        for remove in nn.utils.remove_weight_norm, nn.utils.remove_spectral_norm, prune.remove:
            with suppress(ValueError):  # It has no such hook.
                remove(layer, key)

    def materialize(self, quantizer: Any, undo: ExitStack) -> None:
        if any(each.is_meta for each in (*quantizer.parameters(), *quantizer.buffers())):
            undo.callback(quantizer.to, "meta")
            quantizer.to_empty(device="cpu")

    def extras(self, layer: nn.Module) -> dict[str, Any]:
        held = held_tensors(layer)
        return {
            key: each
            for key, each in _compat.own_entries(layer).items()
            if key not in held or not _is_plain(held[key])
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
        undo.callback(_compat.load_own_entries, layer, copy.deepcopy(self.extras(layer)))
        _compat.load_own_entries(layer, extras)


STORAGE = _Torch()
PACKED, UNPREPARING = PackedModels(MODELS, STORAGE), Unpreparing(MODELS, STORAGE)
