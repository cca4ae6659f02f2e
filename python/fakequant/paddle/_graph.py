"""What a graph for an integer engine needs of Paddle."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import paddle
from paddle import Tensor, nn
from paddle.distributed.fleet.layers.mpu.mp_layers import ColumnParallelLinear, RowParallelLinear
from paddle.incubate.nn import FusedLinear

from .._graph.primitives import Norm
from .._graph.runtime import Graph, Hook, run_in_graph
from .._layers.site import Geometry
from .._tensors.arrays import Array
from . import _compat

TRANSPOSED = (nn.Conv1DTranspose, nn.Conv2DTranspose, nn.Conv3DTranspose)
LINEAR = (nn.Linear, paddle.compat.nn.Linear, FusedLinear, ColumnParallelLinear, RowParallelLinear)
_NORMS = (nn.BatchNorm, nn.BatchNorm1D, nn.BatchNorm2D, nn.BatchNorm3D, nn.SyncBatchNorm)

for _function in run_in_graph, Hook.__call__:
    _compat.not_to_static(_function)


class _Primitives:
    containers: tuple[str, ...] = ("onnx", "pdmodel")

    def geometry(self, layer: Any) -> Geometry:
        if isinstance(layer, LINEAR):
            out_first = isinstance(layer, paddle.compat.nn.Linear) or (
                isinstance(layer, FusedLinear) and bool(layer.transpose_weight)
            )
            inputs, outputs = layer.weight.shape[:: -1 if out_first else 1]
            return Geometry(-1, inputs, outputs, out_first)
        layout, inputs, outputs, groups = _compat.convolution(layer)
        axis = -1 if layout.endswith("C") else 1
        return Geometry(axis, inputs, outputs, not isinstance(layer, TRANSPOSED), groups)

    def obstacle(self, layer: Any, container: str) -> str | None:
        if container != "pdmodel" or isinstance(layer, LINEAR):
            return None
        is_plain = _compat.convolution(layer)[0] == "NCHW" and _compat.pads_with_zeros(layer)
        return None if is_plain else "the engine's int8 convolution is NCHW, and pads with zeros"

    def norm(self, layer: Any) -> Norm | None:
        if not isinstance(layer, _NORMS):
            return None
        return Norm(*_compat.statistics(layer), layer.weight, layer.bias)

    def hook(self, layer: Any, side: str, hook: Callable[..., Any], always: bool = False) -> Any:
        if side == "in":
            return layer.register_forward_pre_hook(hook, with_kwargs=True)
        return layer.register_forward_post_hook(hook, prepend=not always, always_call=always)

    def unhook(self, layer: Any, hooks: Sequence[Callable[..., Any]]) -> None:
        _compat.remove_hooks(layer, *hooks)

    def is_grad_enabled(self) -> bool:
        return paddle.is_grad_enabled()

    def has_gradient(self, x: Tensor) -> bool:
        return not x.stop_gradient

    def tracked(self, x: Tensor) -> Tensor:
        if x.stop_gradient:
            x = x.detach()
            x.stop_gradient = False
        return x.clone()

    def operation(self, node: Any) -> tuple[str, list[Any], tuple[Any, Any] | None]:
        return node.name(), node.next_functions, None

    def tensor(self, values: Array, like: Tensor) -> Tensor:
        return paddle.to_tensor(np.ascontiguousarray(values), place=like.place)

    def cast(self, x: Tensor, dtype: Any) -> Tensor:
        return x.astype(dtype)

    def is_on_host(self, x: Tensor) -> bool:
        return bool(x.place.is_cpu_place())

    @contextmanager
    def exactly(self) -> Iterator[None]:
        with paddle.no_grad(), paddle.amp.auto_cast(False):
            yield

    def uncompiled(self, function: Callable[..., Any], *args: Any) -> Any:
        if not paddle.in_dynamic_mode():
            raise ValueError(
                "a model that has a target evaluates only eagerly; fakequant.paddle.export saves it"
            )
        return function(*args)

    def overwrite(self, x: Any, values: Tensor) -> None:
        # A static graph has no such operator, and trains with the values as they were.
        if paddle.in_dynamic_mode():
            x.data = values.detach().astype(x.dtype).clone()

    def leaky_relu(self, x: Tensor, slope: float) -> Tensor:
        return nn.functional.leaky_relu(x, slope)


PRIMITIVES = _Primitives()


class QuantizedGraph(Graph, nn.Layer):
    _primitives = PRIMITIVES
