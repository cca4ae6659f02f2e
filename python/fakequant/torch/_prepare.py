"""PyTorch's layers, as `prepare` needs to know them."""

import sys
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .._layers.prepare import Models
from .._layers.prepared import OUTPUT_SLOT, Prepared, quantize_output
from .._layers.quantizer import Quantizer
from .._layers.settings import Geometry, Settings, Site
from ._layers import FakeQuantize

_STOCK = (
    *(nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d),
    *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
)


class QuantizedOutput(nn.Module):
    """Holds the quantizer that a hook calls."""

    def __init__(self, quantizer: Any) -> None:
        super().__init__()
        self.quantizer = quantizer
        self.training = quantizer.training

    def forward(self, x: Tensor) -> Tensor:
        return x


def _keep_slow_path(module: nn.Module, inputs: Any) -> None:
    """A TransformerEncoderLayer that has any hook calls its sublayers."""


def _remove_hook(hooks: dict[int, Any], hook: Any) -> None:
    for key in [key for key, each in hooks.items() if each is hook]:
        del hooks[key]


class _Torch:
    def named_layers(self, model: nn.Module) -> list[tuple[str, Any]]:
        return list(model.named_modules(remove_duplicate=False))

    def own_parameters(self, layer: nn.Module) -> Iterable[str]:
        return [name for name, _ in layer.named_parameters(recurse=False)]

    def stock_class(self, layer: nn.Module) -> Any:
        # A model that holds a Conv1D has imported it.
        utilities = sys.modules.get("transformers.pytorch_utils")
        classes = (*_STOCK, utilities.Conv1D) if utilities else _STOCK
        return next((each for each in classes if isinstance(layer, each)), None)

    def geometry(self, layer: Any) -> Geometry:
        if isinstance(layer, nn.modules.lazy.LazyModuleMixin):
            raise ValueError("a lazy layer must run once first")
        if isinstance(layer, nn.Linear):
            return Geometry(-1, layer.in_features, layer.out_features, out_first=True)
        if not isinstance(layer, _STOCK):
            return Geometry(-1, layer.weight.shape[0], layer.nf, out_first=False)
        convolution: Any = layer
        return Geometry(
            # From the end, since the batch's axis may be absent.
            -1 - len(convolution.kernel_size),
            convolution.in_channels,
            convolution.out_channels,
            out_first=not convolution.transposed,
            groups=convolution.groups,
        )

    def bypassed(self, parent: nn.Module) -> Iterable[Any]:
        return [parent.out_proj] if isinstance(parent, nn.MultiheadAttention) else []

    def is_callable(self, layer: nn.Module) -> bool:
        return type(layer).forward is not nn.Module.forward

    def quantizer(self, settings: Settings, site: Site, beside: list[Any]) -> Quantizer:
        quantizer = FakeQuantize._at(site, settings)
        parameter = next((each for layer in beside for each in layer.parameters()), None)
        return quantizer if parameter is None else quantizer.to(parameter.device)

    def attach_output(self, layer: nn.Module, quantizer: Quantizer) -> None:
        setattr(layer, OUTPUT_SLOT, QuantizedOutput(quantizer))
        layer.register_forward_hook(quantize_output)

    def detach_output(self, layer: nn.Module) -> None:
        delattr(layer, OUTPUT_SLOT)
        _remove_hook(layer._forward_hooks, quantize_output)

    def close_shortcuts(self, model: nn.Module) -> None:
        for layer in model.modules():
            if not isinstance(layer, nn.TransformerEncoder | nn.TransformerEncoderLayer):
                continue
            if not any(isinstance(each, Prepared | QuantizedOutput) for each in layer.modules()):
                continue
            layer.register_forward_pre_hook(_keep_slow_path)
            if getattr(layer, "use_nested_tensor", False):
                vars(layer).update(use_nested_tensor=False, _used_nested_tensor=True)

    def open_shortcuts(self, model: nn.Module) -> None:
        for layer in model.modules():
            _remove_hook(layer._forward_pre_hooks, _keep_slow_path)
            if vars(layer).pop("_used_nested_tensor", False):
                vars(layer).update(use_nested_tensor=True)

    def unwrapped(self, model: Any) -> Any:
        if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
            return self.unwrapped(model.module)
        compiler = sys.modules.get("torch._dynamo")
        is_compiled = compiler is not None and isinstance(model, compiler.OptimizedModule)
        return self.unwrapped(model._orig_mod) if is_compiled else model

    def is_grad_enabled(self) -> bool:
        return torch.is_grad_enabled()

    def set_grad_enabled(self, enabled: bool) -> None:
        torch.set_grad_enabled(enabled)

    def uncompiled(self) -> AbstractContextManager[Any]:
        # Importing the compiler takes seconds, and a compiled model has done so.
        is_loaded = "torch._dynamo" in sys.modules
        return torch.compiler.set_stance("force_eager") if is_loaded else nullcontext()

    def is_tensor(self, value: object) -> bool:
        return isinstance(value, Tensor)

    def as_input(self, value: Any, model: nn.Module) -> Any:
        weight = next((each for each in model.parameters() if each.is_floating_point()), None)
        if isinstance(value, np.ndarray):
            # A copy, since torch refuses negative strides and the model may write to its input.
            value = torch.from_numpy(value.copy())
            if weight is not None and value.is_floating_point():
                value = value.to(weight.dtype)
        if not isinstance(value, Tensor) or weight is None or weight.is_meta:
            return value
        return value.to(weight.device)

    def gather(self, value: Any, process_group: Any) -> list[Any]:
        values = [None] * torch.distributed.get_world_size(process_group)
        torch.distributed.all_gather_object(values, value, process_group)
        return values


TORCH = _Torch()
MODELS = Models(TORCH, nn.Module)
