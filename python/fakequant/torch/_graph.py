"""What a graph for an integer engine needs of PyTorch."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from .._graph.primitives import Norm
from .._graph.runtime import Graph
from .._layers.site import Geometry
from .._tensors.arrays import Array
from . import _compat

_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


class _Primitives:
    containers: tuple[str, ...] = ("onnx",)

    def geometry(self, layer: Any) -> Geometry:
        if _compat.is_lazy(layer):
            raise ValueError("a lazy layer must run once first")
        if isinstance(layer, nn.Linear):
            return Geometry(-1, layer.in_features, layer.out_features, out_first=True)
        if not hasattr(layer, "kernel_size"):
            return Geometry(-1, layer.weight.shape[0], layer.nf, out_first=False)
        # From the end, since the batch's axis may be absent.
        axis, channels = -1 - len(layer.kernel_size), (layer.in_channels, layer.out_channels)
        return Geometry(axis, *channels, out_first=not layer.transposed, groups=layer.groups)

    def obstacle(self, layer: Any, container: str) -> str | None:
        return None

    def norm(self, layer: Any) -> Norm | None:
        if not isinstance(layer, _NORMS) or layer.running_mean is None:
            return None
        return Norm(layer.running_mean, layer.running_var, layer.eps, layer.weight, layer.bias)

    def hook(self, layer: Any, side: str, hook: Callable[..., Any], always: bool = False) -> Any:
        if side == "in":
            return layer.register_forward_pre_hook(hook, with_kwargs=True)
        return layer.register_forward_hook(hook, prepend=not always, always_call=always)

    def unhook(self, layer: Any, hooks: Sequence[Callable[..., Any]]) -> None:
        _compat.remove_hooks(layer, *hooks)

    def is_grad_enabled(self) -> bool:
        return torch.is_grad_enabled() and not torch.is_inference_mode_enabled()

    def has_gradient(self, x: Tensor) -> bool:
        return x.requires_grad

    def tracked(self, x: Tensor) -> Tensor:
        return (x if x.requires_grad else x.detach().requires_grad_()).clone()

    def operation(self, node: Any) -> tuple[str, list[Any], tuple[Any, Any] | None]:
        return node.name(), [each for each, _ in node.next_functions], _compat.bounds_of(node)

    def tensor(self, values: Array, like: Tensor) -> Tensor:
        return torch.from_numpy(values).to(like.device)

    def cast(self, x: Tensor, dtype: str) -> Tensor:
        wanted: torch.dtype = getattr(torch, dtype)
        return x.to(wanted)

    def is_on_host(self, x: Tensor) -> bool:
        return x.is_cpu

    @contextmanager
    def exactly(self) -> Iterator[None]:
        on_cpu, on_gpu = (torch.autocast(kind, enabled=False) for kind in ("cpu", "cuda"))
        with torch.no_grad(), on_cpu, on_gpu:
            yield

    def uncompiled(self, function: Callable[..., Any], *args: Any) -> Any:
        if torch.compiler.is_exporting() or _compat.is_script_tracing():
            raise RuntimeError("only fakequant.torch.export can trace a model that has a target")
        is_compiled = torch.compiler.is_compiling() or _compat.has_compiler()
        return (torch.compiler.disable(function) if is_compiled else function)(*args)

    def overwrite(self, x: Tensor, values: Tensor) -> None:
        x.data = values.detach().to(x.dtype, copy=True)

    def leaky_relu(self, x: Tensor, slope: float) -> Tensor:
        return nn.functional.leaky_relu(x, slope)


PRIMITIVES = _Primitives()


class QuantizedGraph(Graph, nn.Module):
    _primitives = PRIMITIVES
