"""PyTorch's optimizers, as the watches on training need to know them."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from . import _compat
from ._shards import is_sharded


class _Torch:
    base: type = Optimizer
    layer: type = nn.Module

    def children(self, layer: Any) -> Mapping[str, Any]:
        return _compat.children(layer)

    def parameters(self, optimizer: Any) -> list[Tensor]:
        groups = getattr(optimizer, "param_groups", [])
        return [each for group in groups for each in group["params"]]

    def is_trained(self, parameter: Tensor) -> bool:
        return parameter.requires_grad and not (is_lazy(parameter) or parameter.is_inference())

    def on_backward(self, parameter: Tensor, hook: Callable[[Tensor], None]) -> Any:
        # The only kind of hook that FSDP2 calls for a shard.
        return parameter.register_post_accumulate_grad_hook(hook)

    def total(self, parameter: Any) -> float:
        own = parameter.detach()
        return float((own.to_local() if is_sharded(own) else own).double().sum())


OPTIMIZERS = _Torch()
