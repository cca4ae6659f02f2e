"""Paddle's layers, as `prepare` needs to know them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import MethodType
from typing import Any

import numpy as np
import paddle
from paddle import Tensor, nn
from paddle.distributed.fleet.meta_parallel.sharding_parallel import ShardingParallel
from paddle.nn.quant import quant_layers
from paddle.nn.quant.format import ConvertibleQuantedLayer, LinearQuanterDequanter
from paddle.quantization import BaseObserver, BaseQuanter

from .._layers.experts import PerExpert
from .._layers.prepared import OUTPUT_SLOT, Derived, quantize_output
from .._layers.quantizer import Quantizer
from .._layers.sequential import SameItems
from .._layers.site import Geometry
from .._model.patterns import Named
from .._model.prepare import Models
from .._model.summary import note_run
from . import _compat, _fleet
from ._graph import LINEAR, PRIMITIVES, TRANSPOSED, QuantizedGraph
from ._graphs import outdate_layers
from ._layers import FakeQuantize
from ._stock import Dequantize, QuantizeDequantize

_REPLICATED = (paddle.DataParallel, ShardingParallel)
STOCK = (*LINEAR, nn.Conv1D, nn.Conv2D, nn.Conv3D, *TRANSPOSED)
_PADDLES_QUANTERS = (
    BaseQuanter,
    LinearQuanterDequanter,
    quant_layers.FakeQuantAbsMax,
    quant_layers.FakeQuantChannelWiseAbsMax,
    quant_layers.FakeQuantMovingAverageAbsMax,
)


class QuantizedOutput(nn.Layer):
    """Holds the quantizer that a hook calls."""

    def forward(self, x: Tensor) -> Tensor:
        return x


_HOLDER = QuantizedOutput()


class Experts(PerExpert, nn.LayerList):
    _library = paddle


class _SameItems(SameItems):
    def _sublayers(self) -> dict[str, Any]:
        return _compat.own_sublayers(self)

    def _slice(self, items: Named) -> Any:
        # Paddle numbers the items of a slice anew.
        return self._plain(*[each for _, each in items])


class RecurrentItems(Derived):
    """An LSTM or GRU is a LayerList, which takes every sublayer for an item."""

    def __len__(self) -> int:
        return sum(name.isdigit() for name in _compat.own_sublayers(self))

    def __iter__(self) -> Iterator[Any]:
        return iter([each for name, each in _compat.own_sublayers(self).items() if name.isdigit()])


@_compat.force_dynamic
def _note_first_run(model: nn.Layer, inputs: Any, output: Any) -> Any:
    note_run(model.sublayers(include_self=True))
    _compat.remove_running_hook(model, _note_first_run)


class _Paddle:
    quantizer_type, experts_type, graph_type = FakeQuantize, Experts, QuantizedGraph
    late_classes: tuple[type, ...] = LINEAR[1:]

    def named_layers(self, model: nn.Layer) -> Named:
        return list(model.named_sublayers(include_self=True, remove_duplicate=False))

    def own_parameters(self, layer: nn.Layer) -> dict[str, Any]:
        own = layer.named_parameters(include_sublayers=False, remove_duplicate=False)
        return {name: each for name, each in own if name not in _compat.STATISTICS}

    def shape(self, parameter: Any) -> Sequence[int]:
        return list(parameter.shape)

    def stock_class(self, layer: nn.Layer) -> Any:
        return next((each for each in STOCK if isinstance(layer, each)), None)

    def geometry(self, layer: Any) -> Geometry:
        return PRIMITIVES.geometry(layer)

    def obstacle(self, layer: Any) -> str | None:
        if getattr(layer, "skip_quant", False) is True:
            return "it has skip_quant=True"
        _fleet.check_not_split(layer)
        if _compat.is_loaded_program(layer):
            return "it is a loaded static program; prepare the model that it was made from"
        if isinstance(layer, ConvertibleQuantedLayer):
            return "paddle.quantization has taken it over, and no quanter rounds its weight"
        return None

    def rounding(self, layer: Any) -> str | None:
        if isinstance(layer, Dequantize | QuantizeDequantize):
            return "converted"
        rounds = isinstance(layer, _PADDLES_QUANTERS) and not isinstance(layer, BaseObserver)
        return f"Paddle's {type(layer).__name__}" if rounds else None

    def bypassed(self, parent: nn.Layer) -> Iterable[Any]:
        return []

    def is_callable(self, layer: nn.Layer) -> bool:
        return type(layer).forward is not nn.Layer.forward

    def compiled_parts(self, layer: nn.Layer) -> Iterable[Any]:
        """A quantizer notices that it is traced."""
        return []

    def inner_forward(self, layer: nn.Layer) -> Any:
        return _compat.inside_static(layer.forward)

    def own_class(self, layer: nn.Layer) -> type:
        return type(layer)

    def set_class(self, layer: Any, own: Any) -> None:
        old, wrapper = type(layer), vars(layer).get("forward")
        follows = self.inner_forward(layer) == MethodType(old.forward, layer)
        layer.__class__ = own
        if wrapper is None or not follows or own.forward is old.forward:
            return
        # to_static leaves a bound method on the layers that it has looked at.
        del layer.forward
        if (static := _compat.static_like(wrapper, layer.forward)) is not None:
            layer.forward = static

    def output_mixins(self, layer: nn.Layer) -> tuple[type, ...]:
        if isinstance(layer, nn.SimpleRNN | nn.LSTM | nn.GRU) and not layer.could_use_cudnn:
            return (RecurrentItems,)  # It loops over them. Any other gets this from its rule.
        return (_SameItems,) if isinstance(layer, nn.Sequential) else ()

    def before_change(self, named: Named, new: list[Quantizer]) -> None:
        outdate_layers(named)

    def has_replicas(self, layer: nn.Layer) -> bool:
        return isinstance(layer, _REPLICATED)

    def onload(self, named: Named) -> None:
        """Nothing offloads Paddle's layers."""

    def resident(self, layer: nn.Layer) -> AbstractContextManager[Any]:
        return nullcontext()

    def shard_groups(self, model: nn.Layer) -> list[Any]:
        return _fleet.groups() if isinstance(model, ShardingParallel) else []

    def watch_ranks(self, model: nn.Layer) -> None:
        _fleet.watch(model)

    def watch_first_run(self, model: nn.Layer) -> None:
        model.register_forward_post_hook(_note_first_run)

    def device(self, around: list[Any]) -> Any:
        return _compat.place_of(next((each for _, each in around[0].named_parameters()), None))

    def blank_copy(self, quantizer: Any) -> Any:
        is_plain = quantizer._observer != "learned" and paddle.in_dynamic_mode()
        return _compat.unused_copy(quantizer) if is_plain else None

    def add(self, layer: nn.Layer, name: str, sublayer: Any) -> None:
        layer.add_sublayer(name, sublayer)

    def move(self, quantizer: Any, device: Any) -> None:
        if quantizer.count.place != device:
            quantizer.to(device)

    def attach_output(self, layer: nn.Layer, quantizer: Quantizer) -> None:
        holder = _compat.unused_copy(_HOLDER)
        holder.add_sublayer("quantizer", quantizer)
        vars(holder)["training"] = quantizer.training
        layer.add_sublayer(OUTPUT_SLOT, holder)
        layer.register_forward_post_hook(quantize_output)

    def detach_output(self, layer: nn.Layer) -> None:
        delattr(layer, OUTPUT_SLOT)
        _compat.remove_hooks(layer, quantize_output)

    def close_shortcuts(self, named: Named) -> None:
        """Paddle's layers have none."""

    def open_shortcuts(self, named: Named) -> None:
        for _, layer in named:
            _compat.remove_hooks(layer, _note_first_run, _fleet.after_call)

    def unwrapped(self, model: Any) -> Any:
        return _compat.inside_parallel(model) if isinstance(model, _REPLICATED) else model

    def is_grad_enabled(self) -> bool:
        return paddle.is_grad_enabled()

    def set_grad_enabled(self, enabled: bool) -> None:
        paddle.set_grad_enabled(enabled)

    @contextmanager
    def uncompiled(self) -> Iterator[None]:
        was_enabled = _compat.is_to_static_enabled()
        try:
            paddle.jit.enable_to_static(False)
            yield
        finally:
            paddle.jit.enable_to_static(was_enabled)

    def products(self, hear: Callable[[Any, Any], None]) -> AbstractContextManager[Any]:
        return nullcontext()

    def unloadable(self, model: nn.Layer, is_packed: bool) -> set[str]:
        return set()

    def is_tensor(self, value: object) -> bool:
        return isinstance(value, Tensor)

    def as_input(self, value: Any, model: nn.Layer) -> Any:
        # Paddle's operators fetch a tensor from another device themselves.
        if not isinstance(value, np.ndarray):
            return value
        layers = (each for _, each in self.named_layers(model) if not isinstance(each, Quantizer))
        weights = (each for layer in layers for each in layer.parameters(include_sublayers=False))
        weight = next((each for each in weights if each.is_floating_point()), None)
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
