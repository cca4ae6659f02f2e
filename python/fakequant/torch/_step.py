"""`update_on_step` for PyTorch's optimizers."""

import weakref
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from .. import _checks
from .._layers.quantizer import NOTHING_PENDING, Quantizer
from .._model.step import StepHook
from . import _compat, _fsdp, _shards
from ._optimizers import OPTIMIZERS
from ._prepare import MODELS


def _unwrapping(optimizer: Any) -> list[Optimizer]:
    """accelerate, Lightning and timm wrap the optimizer that runs the hooks. It comes last."""
    for each in vars(optimizer).values():
        if isinstance(each, Optimizer) and each.param_groups is optimizer.param_groups:
            return [optimizer, *_unwrapping(each)]
    return [optimizer]


def _has_overflowed(optimizer: Optimizer | None) -> bool:
    gradients = (each.grad for each in OPTIMIZERS.parameters(optimizer))
    # Ranks that share a DTensor skip a step together.
    own = [each for each in gradients if type(each) is Tensor and not each.is_sparse]
    return not nn.utils.get_total_norm(own, float("inf")).isfinite()


class _TorchStepHook(StepHook):
    def __init__(self, model: nn.Module, optimizer: Optimizer, group: Any) -> None:
        _fsdp.reshard(MODELS.named_layers(model))
        optimizers = _unwrapping(optimizer)
        self._group, self._wrapping = group, weakref.WeakSet(optimizers)
        # What the step that a GradScaler is deciding on would fold in.
        self._set_aside: list[tuple[Quantizer, Tensor]] = []
        distributed = dist.is_available() and dist.is_initialized()
        ranks = dist.get_world_size(group) if distributed else 1
        super().__init__(model, optimizers[-1], MODELS, OPTIMIZERS, ranks)

    def _adopt(self, optimizer: Optimizer, parameters: list[Tensor]) -> None:
        # A new group would break a scheduler that has counted them.
        group = min(optimizer.param_groups, key=lambda each: each.get("weight_decay", 0))
        for parameter in parameters:
            if "param_names" in group:
                group["param_names"].append(f"learned_range_{len(group['params'])}")
            group["params"].append(parameter)

    def _install(self, optimizer: Optimizer) -> None:
        self._handles = [
            optimizer.register_step_pre_hook(self._before_step),
            optimizer.register_step_post_hook(self._after_step),
        ]
        for each in self._wrapping:
            _compat.add_scaler_hook(each, self._before_scaler)

    def _uninstall(self, optimizer: Optimizer) -> None:
        for handle in self._handles:
            handle.remove()
        for each in self._wrapping:
            _compat.remove_scaler_hook(each, self._before_scaler)

    @torch.compiler.disable
    def _before_scaler(self) -> None:
        """A GradScaler skips a step by not calling the optimizer, so no other hook may follow."""
        self._note_step()
        self._set_aside = []
        with self._gathered():
            if self._ranks > 1 and _has_overflowed(self._optimizer()):
                # Other ranks may take the step.
                self._finish_step(self._pool(skipped=True))
                return
            for quantizer, extremes in self._pool():
                self._set_aside.append((quantizer, extremes.clone()))
                quantizer.pending.fill_(NOTHING_PENDING)

    @torch.compiler.disable
    def _before_step(self, *arguments: Any) -> None:
        self._start_step()

    @torch.compiler.disable
    def _after_step(self, optimizer: Optimizer, *arguments: Any) -> None:
        # After a later backward pass, it is that of a step that was skipped.
        pooled, self._set_aside = [] if self._watch.has_heard() else self._set_aside, []
        with self._gathered():
            self._finish_step(pooled or self._pool(_compat.skips_on_device(optimizer)))

    def _gathered(self) -> AbstractContextManager[None]:
        return _shards.gathered(each._shard for each in self._quantizers)  # type: ignore[attr-defined]

    def _largest(self, tensors: list[Tensor]) -> list[Tensor]:
        return _shards.largest(tensors, [self._group])

    def _assign(self, target: Tensor, values: Tensor) -> None:
        target.copy_(values)


def update_on_step(model: nn.Module, optimizer: Optimizer, process_group: Any = None) -> StepHook:
    """Moves the model's observers once for each step of `optimizer`, and not on every call.

    Each step folds in the largest extremes of all training calls on all ranks. Learned ranges join
    the optimizer. The result's `remove()` undoes it.

    - A call is rounded by the stored state folded with its own x, and stores nothing. A step makes
      one collective, and a rank that skipped a layer or a step blocks nobody.
    - A step that loss scaling skips stores nothing. Pass the object that the scaler steps.
    - Learned ranges start from all ranks' abs-max. They join the group with the least weight decay,
      unless it or another given optimizer has them. Call this before you load its checkpoint, and
      with an optimizer that takes vectors.
    - Call it again for a new optimizer. A copy of the model stores its own updates.
    """
    if not isinstance(optimizer, Optimizer):
        raise _checks.wrong_type("optimizer", "a torch optimizer", optimizer)
    return _TorchStepHook(model, optimizer, process_group)
