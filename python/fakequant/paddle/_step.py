"""`update_on_step` for Paddle's optimizers."""

from __future__ import annotations

from functools import partial
from typing import Any

import paddle
import paddle.distributed as dist
from paddle import Tensor, nn

from .. import _checks
from .._model.step import StepHook
from . import _compat, _fleet
from ._optimizers import OPTIMIZERS
from ._prepare import MODELS


class _Followed:
    """Stands for a method of one optimizer, since Paddle's have no hooks."""

    def __init__(self, optimizer: Any, name: str) -> None:
        self._optimizer = optimizer
        self.method, self.hooks = getattr(optimizer, name), list["_PaddleStepHook"]()
        self.was_own = name in vars(optimizer)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # One of the methods may call another.
        hooks = [each for each in self.hooks if not each._is_stepping]
        skipped = _compat.skips_step(self._optimizer)
        # A closure makes calls during the step. Otherwise pool first: under Fleet's sharding a
        # step leaves the learned ranges unequal, until their owners send them.
        has_closure = any(map(callable, (*args, *kwargs.values())))
        pooled = [None if has_closure else hook._pool(skipped) for hook in hooks]
        try:
            for hook in hooks:
                hook._is_stepping = True
                hook._start_step()
            result = self.method(*args, **kwargs)
        finally:
            for hook in hooks:
                hook._is_stepping = False
        for hook, found in zip(hooks, pooled, strict=True):
            hook._finish_step(hook._pool(skipped) if found is None else found)
        return result

    def __getstate__(self) -> dict[str, Any]:
        # A copy of the optimizer steps a copy of the model, which stores its own updates.
        return {**vars(self), "hooks": []}


class _PaddleStepHook(StepHook):
    def __init__(self, model: nn.Layer, optimizer: Any, group: Any) -> None:
        self._group, self._is_stepping = group, False
        ranks = dist.get_world_size(group) if dist.is_initialized() else 1
        super().__init__(model, optimizer, MODELS, OPTIMIZERS, ranks)

    def _adopt(self, optimizer: Any, parameters: list[Tensor]) -> None:
        chain = _compat.inner_optimizers(optimizer)
        if parameters and any(isinstance(each, _compat.SHARDING_OPTIMIZERS) for each in chain):
            raise ValueError(
                "Fleet has shared out the optimizer's parameters, which lack learned ranges. Build "
                "it after prepare, or call update_on_step before fleet.distributed_optimizer."
            )
        _compat.parameter_lists(optimizer)[0].extend(parameters)

    def _install(self, optimizer: Any) -> None:
        # A wrapper passes the others on, and is stepped through its own.
        for name in filter(partial(hasattr, type(optimizer)), _compat.STEP_METHODS):
            if not isinstance(vars(optimizer).get(name), _Followed):
                setattr(optimizer, name, _Followed(optimizer, name))
            vars(optimizer)[name].hooks.append(self)

    def _uninstall(self, optimizer: Any) -> None:
        """One that another has wrapped since stays, with no quantizer to serve."""
        for name in _compat.STEP_METHODS:
            followed = vars(optimizer).get(name)
            if isinstance(followed, _Followed) and self in followed.hooks:
                followed.hooks.remove(self)
                if not followed.hooks and followed.was_own:
                    setattr(optimizer, name, followed.method)
                elif not followed.hooks:
                    delattr(optimizer, name)

    def _assign(self, target: Tensor, values: Tensor) -> None:
        paddle.assign(values, target)

    def _largest(self, tensors: list[Tensor]) -> list[Tensor]:
        return _fleet.largest(tensors, [self._group])


def update_on_step(model: nn.Layer, optimizer: Any, process_group: Any = None) -> StepHook:
    """Moves the model's observers once for each step of `optimizer`, and not on every call.

    Each step folds in the largest extremes of all training calls on all ranks. Learned ranges join
    the optimizer. The result's `remove()` undoes it.

    - A call is rounded by the stored state folded with its own x, and stores nothing. A step makes
      one collective, and a rank that skipped a layer or a step blocks nobody.
    - A step that loss scaling skips stores nothing. Pass the object that the scaler steps.
    - Learned ranges start from all ranks' abs-max. They join its first group, unless it or another
      given optimizer has them. Call this before you load its checkpoint, and with an optimizer that
      takes vectors.
    - Call it again for a new optimizer. A copy of the model stores its own updates.
    """
    if not _compat.is_optimizer(optimizer):
        raise _checks.wrong_type("optimizer", "a Paddle optimizer", optimizer)
    return _PaddleStepHook(model, optimizer, process_group)
