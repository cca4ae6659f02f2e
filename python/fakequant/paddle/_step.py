"""`update_on_step` for Paddle's optimizers."""

from __future__ import annotations

from typing import Any

import paddle
import paddle.distributed as dist
from paddle import Tensor, nn

from .. import _checks
from .._model.step import StepHook
from . import _compat
from ._optimizers import OPTIMIZERS
from ._prepare import MODELS

_METHODS = ("step", "minimize")


class _Followed:
    """Stands for a method of one optimizer, since Paddle's have no hooks."""

    def __init__(self, optimizer: Any, name: str) -> None:
        self._optimizer = optimizer
        self.method, self.hooks = getattr(optimizer, name), list[StepHook]()
        self.was_own = name in vars(optimizer)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        for hook in self.hooks:
            hook._start_step()
        result = self.method(*args, **kwargs)
        for hook in self.hooks:
            hook._finish_step(hook._pool(_compat.skips_step(self._optimizer)))
        return result

    def __getstate__(self) -> dict[str, Any]:
        # A copy of the optimizer steps a copy of the model, which stores its own updates.
        return {**vars(self), "hooks": []}


class _PaddleStepHook(StepHook):
    def __init__(self, model: nn.Layer, optimizer: Any, group: Any) -> None:
        self._group = group
        ranks = dist.get_world_size(group) if dist.is_initialized() else 1
        super().__init__(model, optimizer, MODELS, OPTIMIZERS, ranks)

    def _adopt(self, optimizer: Any, parameters: list[Tensor]) -> None:
        _compat.parameter_lists(optimizer)[0].extend(parameters)

    def _install(self, optimizer: Any) -> None:
        for name in _METHODS:
            if not isinstance(vars(optimizer).get(name), _Followed):
                setattr(optimizer, name, _Followed(optimizer, name))
            vars(optimizer)[name].hooks.append(self)

    def _uninstall(self, optimizer: Any) -> None:
        """One that another has wrapped since stays, with no quantizer to serve."""
        for name in _METHODS:
            followed = vars(optimizer).get(name)
            if isinstance(followed, _Followed) and self in followed.hooks:
                followed.hooks.remove(self)
                if not followed.hooks and followed.was_own:
                    setattr(optimizer, name, followed.method)
                elif not followed.hooks:
                    delattr(optimizer, name)

    def _assign(self, target: Tensor, values: Tensor) -> None:
        paddle.assign(values.reshape(target.shape), target)

    def _largest(self, tensors: list[Tensor]) -> list[Tensor]:
        with paddle.amp.auto_cast(enable=False):
            joined = paddle.concat([each.flatten() for each in tensors])
            dist.all_reduce(joined, dist.ReduceOp.MAX, self._group)
            return list(joined.split([int(each.size) for each in tensors]))


def update_on_step(model: nn.Layer, optimizer: Any, process_group: Any = None) -> StepHook:
    """Moves the model's observers once for each step of `optimizer`, and not on every call.

    Each step folds in the largest extremes of all training calls on all ranks. Learned ranges join
    the optimizer. The result's `remove()` undoes it.
    """
    if not _compat.is_optimizer(optimizer):
        raise _checks.wrong_type("optimizer", "a Paddle optimizer", optimizer)
    return _PaddleStepHook(model, optimizer, process_group)
