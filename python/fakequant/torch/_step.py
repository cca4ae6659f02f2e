"""`update_on_step` for PyTorch's optimizers."""

import functools
from typing import Any
from weakref import WeakSet

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from .. import _checks
from .._layers.step import StepHook
from ._prepare import MODELS

_HOOKS: "WeakSet[_TorchStepHook]" = WeakSet()


@functools.cache
def _watch_loss_scaling() -> None:
    """A GradScaler skips a step by not calling the optimizer, so no hook would hear of it."""
    step = torch.amp.GradScaler.step

    @functools.wraps(step)
    def watched(scaler: Any, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        before = {hook: hook._steps for hook in _HOOKS if hook._optimizer is optimizer}
        result = step(scaler, optimizer, *args, **kwargs)
        for hook, steps in before.items():
            if hook._steps == steps:
                hook._discard()
        return result

    torch.amp.GradScaler.step = watched  # type: ignore[method-assign, assignment]


class _TorchStepHook(StepHook):
    def __init__(self, model: nn.Module, optimizer: Optimizer, group: Any) -> None:
        self._optimizer, self._group, self._steps = optimizer, group, 0
        distributed = dist.is_available() and dist.is_initialized()
        super().__init__(
            MODELS.named_layers(model), dist.get_world_size(group) if distributed else 1
        )

    def _adopt(self, parameters: list[Tensor]) -> None:
        groups = self._optimizer.param_groups
        known = {id(each) for group in groups for each in group["params"]}
        # A new group would break a scheduler that has counted them.
        group = min(groups, key=lambda each: each.get("weight_decay", 0))
        for parameter in parameters:
            if id(parameter) not in known:
                if "param_names" in group:
                    group["param_names"].append(f"learned_range_{len(group['params'])}")
                group["params"].append(parameter)

    def _install(self) -> None:
        _watch_loss_scaling()
        _HOOKS.add(self)
        self._handle = self._optimizer.register_step_post_hook(self._after_step)

    def _uninstall(self) -> None:
        _HOOKS.discard(self)
        self._handle.remove()

    @torch.compiler.disable
    def _after_step(self, optimizer: Optimizer, *arguments: Any) -> None:
        self._steps += 1
        # A fused optimizer is always called, and skips the step on the device.
        found_inf = getattr(optimizer, "found_inf", None)
        self._finish_step(None if found_inf is None else found_inf != 0)

    def _largest(self, tensors: list[Tensor]) -> list[Tensor]:
        joined = torch.cat([each.flatten().to(tensors[0].device) for each in tensors])
        dist.all_reduce(joined, dist.ReduceOp.MAX, self._group)
        parts = joined.split([each.numel() for each in tensors])
        return [part.to(each.device) for part, each in zip(parts, tensors, strict=True)]


def update_on_step(model: nn.Module, optimizer: Optimizer, process_group: Any = None) -> StepHook:
    """Moves the model's observers once for each step of `optimizer`, and not on every call.

    Each step folds in the largest extremes of all training calls on all ranks, so checkpointing,
    gradient accumulation and several ranks need nothing more. Learned ranges join the optimizer.
    The result's `remove()` undoes it.
    """
    if not isinstance(optimizer, Optimizer):
        raise _checks.wrong_type("optimizer", "a torch optimizer", optimizer)
    return _TorchStepHook(model, optimizer, process_group)
