"""`update_on_step` for Paddle's optimizers."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import paddle
import paddle.distributed as dist
from paddle import Tensor, nn

from .. import _checks
from .._layers.step import StepHook
from ._prepare import MODELS


class _PaddleStepHook(StepHook):
    def __init__(self, model: nn.Layer, optimizer: Any, group: Any) -> None:
        self._optimizer, self._group = optimizer, group
        ranks = dist.get_world_size(group) if dist.is_initialized() else 1
        super().__init__(MODELS.named_layers(model), ranks)

    def _adopt(self, parameters: list[Tensor]) -> None:
        # Fleet's optimizers, and LookAhead, wrap the one that holds the parameters.
        optimizer = getattr(self._optimizer, "_inner_opt", self._optimizer)
        optimizer = getattr(optimizer, "inner_optimizer", optimizer)
        groups = optimizer._param_groups
        lists = [each["params"] for each in groups] if isinstance(groups[0], dict) else [groups]
        known = {id(each) for listed in lists for each in listed}
        lists[0].extend(each for each in parameters if id(each) not in known)

    def _install(self) -> None:
        # Paddle's optimizers have no hooks.
        for name in "step", "minimize":
            setattr(self._optimizer, name, self._followed(getattr(self._optimizer, name)))

    def _uninstall(self) -> None:
        """The wrappers stay, with no quantizer to serve: another may have wrapped them since."""

    def _followed(self, step: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(step)
        def followed(*args: Any, **kwargs: Any) -> Any:
            result = step(*args, **kwargs)
            # A GradScaler sets this, and the optimizer has already waited for it.
            if self._optimizer._get_auxiliary_var("found_inf"):
                self._discard()
            else:
                self._finish_step()
            return result

        return followed

    def _largest(self, tensors: list[Tensor]) -> list[Tensor]:
        with paddle.amp.auto_cast(enable=False):
            joined = paddle.concat([each.flatten() for each in tensors])
            dist.all_reduce(joined, dist.ReduceOp.MAX, self._group)
            return list(joined.split([int(each.size) for each in tensors]))


def update_on_step(model: nn.Layer, optimizer: Any, process_group: Any = None) -> StepHook:
    """Moves the model's observers once for each step of `optimizer`, and not on every call.

    Each step folds in the largest extremes of all training calls on all ranks, so `recompute`,
    gradient accumulation and several ranks need nothing more. Learned ranges join the optimizer.
    The result's `remove()` undoes it.
    """
    if not hasattr(optimizer, "_get_auxiliary_var"):
        raise _checks.wrong_type("optimizer", "a Paddle optimizer", optimizer)
    return _PaddleStepHook(model, optimizer, process_group)
