"""Every name that we use and PyTorch does not promise. Check each on an upgrade."""

from collections.abc import Callable, Mapping
from typing import Any

_HANDLES_SCALING = "_step_supports_amp_scaling"


class _ScalerHooks:
    """The answer no to a GradScaler's question whether an optimizer skips steps by itself.

    That question, just before the scaler steps or skips, is all that such an optimizer hears.
    """

    def __init__(self) -> None:
        self.hooks: list[Callable[[], None]] = []

    def __bool__(self) -> bool:
        for hook in self.hooks:
            hook()
        return False

    def __reduce__(self) -> tuple[Any, ...]:
        return bool, ()  # A copy of the optimizer has no hooks.


def add_scaler_hook(optimizer: Any, hook: Callable[[], None]) -> None:
    """Has `GradScaler.step` call the hook first, if it might not call this optimizer."""
    answer = getattr(optimizer, _HANDLES_SCALING, False)
    if not isinstance(answer, _ScalerHooks) and not answer:
        setattr(optimizer, _HANDLES_SCALING, answer := _ScalerHooks())
    if isinstance(answer, _ScalerHooks) and hook not in answer.hooks:
        answer.hooks.append(hook)


def remove_scaler_hook(optimizer: Any, hook: Callable[[], None]) -> None:
    answer = vars(optimizer).get(_HANDLES_SCALING)
    if isinstance(answer, _ScalerHooks):
        answer.hooks = [each for each in answer.hooks if each != hook]
        if not answer.hooks:
            delattr(optimizer, _HANDLES_SCALING)


def skips_on_device(optimizer: Any) -> Any:
    """False, or a bool tensor. A GradScaler always calls a fused optimizer, and leaves it this."""
    found_inf = getattr(optimizer, "found_inf", None)
    return False if found_inf is None else found_inf != 0


def children(layer: Any) -> Mapping[str, Any]:
    """Also of a module whose constructor has failed, for which `named_children` raises."""
    return vars(layer).get("_modules") or {}


def recurrent_names(layer: Any) -> list[str]:
    """Of the weights and biases of an RNN, LSTM or GRU."""
    return list(layer._flat_weights_names)


def list_recurrent_weights(layer: Any) -> None:
    """Its forward reads them from a list, which this renews without a look at the old one."""
    weights = [getattr(layer, name) for name in layer._flat_weights_names]
    vars(layer).update(_flat_weights=weights, _flat_weight_refs=[None] * len(weights))
