"""Lends a model to code that may change it."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from .._layers.quantizer import Quantizer
from . import _compat, _fsdp


def _copied(value: Any, copies: dict[int, Any]) -> Any:
    try:
        return copy.deepcopy(value, copies)
    except (TypeError, RuntimeError):
        # A lock, an open file, or a list of tensors that autograd made.
        return copy.copy(value) if isinstance(value, dict | list) else value


def _load_offloaded(layer: nn.Module) -> None:
    """Gives the layer the weights that accelerate fetches for each call, which no trace can do."""
    hook = vars(layer).pop(_compat.ACCELERATE_HOOK, None)
    if hook is not None:
        with torch.no_grad():
            hook.pre_forward(layer)
        vars(layer)["forward"] = vars(layer).pop(_compat.ACCELERATE_FORWARD)


@contextmanager
def scratch(model: nn.Module) -> Iterator[None]:
    """Each layer holds a copy of its attributes in the block, and its own again afterwards.

    A copy of the model would not do: its hooks and wrapped methods can still call the original.
    """
    layers = [(layer, vars(layer)) for layer in model.modules()]
    # What deepcopy finds here, it takes for the copy.
    copies: dict[int, Any] = {id(layer): layer for layer, _ in layers}
    copies |= _fsdp.whole_copies(model)
    for layer, own in layers:
        for value in (*own.values(), *layer.buffers(recurse=False)):
            if isinstance(value, Tensor) and not value.is_leaf:
                copies[id(value)] = value.detach().clone()
    try:
        for layer, own in layers:
            # A quantizer leaves out its ties to optimizers.
            state = Quantizer.__getstate__(layer) if isinstance(layer, Quantizer) else own
            layer.__dict__ = {name: _copied(value, copies) for name, value in state.items()}
        for layer, _ in layers:
            _load_offloaded(layer)
            _compat.drop_empty_hooks(layer)
        yield
    finally:
        for layer, own in layers:
            layer.__dict__ = own
