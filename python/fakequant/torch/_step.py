"""`update_on_step` for PyTorch's optimizers."""

import functools
from typing import Any
from weakref import WeakSet

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from .. import _checks
from .._model.step import StepHook
from ._optimizers import OPTIMIZERS
from ._prepare import MODELS

_HOOKS: "WeakSet[_TorchStepHook]" = WeakSet()


@functools.cache
def _watch_loss_scaling() -> None:
    """A GradScaler skips a step by not calling the optimizer, so no hook would hear of it."""
    step = torch.amp.GradScaler.step

    @functools.wraps(step)
    def watched(scaler: Any, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        inner = _innermost(optimizer)
        hooks = sorted((each for each in _HOOKS if each._optimizer() is inner), key=_age)
        before = {hook: hook._steps for hook in hooks}
        result = step(scaler, optimizer, *args, **kwargs)
        for hook, steps in before.items():
            if hook._steps == steps:
                hook._finish_step(skipped=True)
        return result

    torch.amp.GradScaler.step = watched  # type: ignore[method-assign, assignment]


def _age(hook: "_TorchStepHook") -> int:
    """Every rank must run the hooks' collectives in one order."""
    return hook._handle.id


def _innermost(optimizer: Any) -> Any:
    """accelerate, Lightning and timm wrap the optimizer that runs the hooks."""
    for each in vars(optimizer).values():
        if isinstance(each, Optimizer) and each.param_groups is optimizer.param_groups:
            return _innermost(each)
    return optimizer


class _TorchStepHook(StepHook):
    def __init__(self, model: nn.Module, optimizer: Optimizer, group: Any) -> None:
        self._group, self._steps = group, 0
        distributed = dist.is_available() and dist.is_initialized()
        ranks = dist.get_world_size(group) if distributed else 1
        super().__init__(model, optimizer, MODELS, OPTIMIZERS, ranks)

    def _adopt(self, optimizer: Optimizer, parameters: list[Tensor]) -> None:
        # A new group would break a scheduler that has counted them.
        group = min(optimizer.param_groups, key=lambda each: each.get("weight_decay", 0))
        for parameter in parameters:
            if "param_names" in group:
                group["param_names"].append(f"learned_range_{len(group['params'])}")
            group["params"].append(parameter)

    def _install(self, optimizer: Optimizer) -> None:
        _watch_loss_scaling()
        self._first_handle = optimizer.register_step_pre_hook(self._before_step)
        self._handle = optimizer.register_step_post_hook(self._after_step)
        _HOOKS.add(self)

    def _uninstall(self, optimizer: Optimizer) -> None:
        _HOOKS.discard(self)
        self._first_handle.remove()
        self._handle.remove()

    @torch.compiler.disable
    def _before_step(self, *arguments: Any) -> None:
        self._start_step()

    @torch.compiler.disable
    def _after_step(self, optimizer: Optimizer, *arguments: Any) -> None:
        self._steps += 1
        # A fused optimizer is always called, and skips the step on the device.
        found_inf = getattr(optimizer, "found_inf", None)
        self._finish_step(False if found_inf is None else found_inf != 0)

    def _largest(self, tensors: list[Tensor]) -> list[Tensor]:
        joined = torch.cat([each.flatten().to(tensors[0].device) for each in tensors])
        dist.all_reduce(joined, dist.ReduceOp.MAX, self._group)
        parts = joined.split([each.numel() for each in tensors])
        return [part.to(each.device) for part, each in zip(parts, tensors, strict=True)]

    def _assign(self, target: Tensor, values: Tensor) -> None:
        target.copy_(values.reshape(target.shape))


def update_on_step(model: nn.Module, optimizer: Optimizer, process_group: Any = None) -> StepHook:
    """Moves the model's observers once for each step of `optimizer`, and not on every call.

    Each step folds in the largest extremes of all training calls on all ranks. Learned ranges join
    the optimizer. The result's `remove()` undoes it.
    """
    if not isinstance(optimizer, Optimizer):
        raise _checks.wrong_type("optimizer", "a torch optimizer", optimizer)
    return _TorchStepHook(model, _innermost(optimizer), process_group)
