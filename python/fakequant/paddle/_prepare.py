"""Paddle's layers, as `prepare` needs to know them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import paddle
from paddle import Tensor, nn
from paddle.jit.dy2static.program_translator import ProgramTranslator

from .._layers.prepare import Models
from .._layers.prepared import OUTPUT_SLOT, quantize_output
from .._layers.quantizer import Quantizer
from .._layers.settings import Geometry, Settings, Site
from ._layers import FakeQuantize

_TRANSPOSED = (nn.Conv1DTranspose, nn.Conv2DTranspose, nn.Conv3DTranspose)
_STOCK = (nn.Linear, nn.Conv1D, nn.Conv2D, nn.Conv3D, *_TRANSPOSED)


class QuantizedOutput(nn.Layer):
    """Holds the quantizer that a hook calls."""

    def __init__(self, quantizer: Any) -> None:
        super().__init__()
        self.quantizer = quantizer
        self.training = quantizer.training

    def forward(self, x: Tensor) -> Tensor:
        return x


class _Paddle:
    def named_layers(self, model: nn.Layer) -> list[tuple[str, Any]]:
        return list(model.named_sublayers(include_self=True, remove_duplicate=False))

    def own_parameters(self, layer: nn.Layer) -> Iterable[str]:
        # Batch norm keeps its statistics as parameters.
        names = [name for name, value in layer._parameters.items() if value is not None]
        return [name for name in names if name not in ("_mean", "_variance")]

    def stock_class(self, layer: nn.Layer) -> Any:
        return next((each for each in _STOCK if isinstance(layer, each)), None)

    def geometry(self, layer: Any) -> Geometry:
        if isinstance(layer, nn.Linear):
            return Geometry(-1, layer.weight.shape[0], layer.weight.shape[1], out_first=False)
        return Geometry(
            -1 if layer._data_format.endswith("C") else 1,
            layer._in_channels,
            layer._out_channels,
            out_first=not isinstance(layer, _TRANSPOSED),
            groups=layer._groups,
        )

    def bypassed(self, parent: nn.Layer) -> Iterable[Any]:
        return []

    def is_callable(self, layer: nn.Layer) -> bool:
        return type(layer).forward is not nn.Layer.forward

    def quantizer(self, settings: Settings, site: Site, beside: list[Any]) -> Quantizer:
        quantizer = FakeQuantize._at(site, settings)
        parameter = next((each for layer in beside for each in layer.parameters()), None)
        if parameter is not None:
            quantizer.to(parameter.place)
        return quantizer

    def attach_output(self, layer: nn.Layer, quantizer: Quantizer) -> None:
        setattr(layer, OUTPUT_SLOT, QuantizedOutput(quantizer))
        layer.register_forward_post_hook(quantize_output)

    def detach_output(self, layer: nn.Layer) -> None:
        delattr(layer, OUTPUT_SLOT)
        hooks = layer._forward_post_hooks
        for key in [key for key, hook in hooks.items() if hook is quantize_output]:
            del hooks[key]

    def close_shortcuts(self, model: nn.Layer) -> None:
        """Paddle's layers have none."""

    def open_shortcuts(self, model: nn.Layer) -> None:
        """Paddle's layers have none."""

    def unwrapped(self, model: Any) -> Any:
        return model._layers if isinstance(model, paddle.DataParallel) else model

    def is_grad_enabled(self) -> bool:
        return paddle.is_grad_enabled()

    def set_grad_enabled(self, enabled: bool) -> None:
        paddle.set_grad_enabled(enabled)

    @contextmanager
    def uncompiled(self) -> Iterator[None]:
        was_enabled = ProgramTranslator().enable_to_static
        try:
            paddle.jit.enable_to_static(False)
            yield
        finally:
            paddle.jit.enable_to_static(was_enabled)

    def is_tensor(self, value: object) -> bool:
        return isinstance(value, Tensor)

    def as_input(self, value: Any, model: nn.Layer) -> Any:
        # Paddle's operators fetch a tensor from another device themselves.
        if not isinstance(value, np.ndarray):
            return value
        weight = next((each for each in model.parameters() if each.is_floating_point()), None)
        tensor = paddle.to_tensor(value)
        return (
            tensor.astype(weight.dtype)
            if weight is not None and value.dtype.kind == "f"
            else tensor
        )

    def gather(self, value: Any, process_group: Any) -> list[Any]:
        values: list[Any] = []
        paddle.distributed.all_gather_object(values, value, process_group)
        return values


PADDLE = _Paddle()
MODELS = Models(PADDLE, nn.Layer)
