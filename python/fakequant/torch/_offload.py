"""Models that accelerate has hooked. Between calls, their weights may be on the meta device."""

from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

from torch import nn

from .._layers.quantizer import Quantizer
from .._model.patterns import Named
from ._compat import ACCELERATE_FORWARD, ACCELERATE_HOOK


def _flattened(hook: Any) -> list[Any]:
    if hasattr(hook, "hooks"):
        return [each for part in hook.hooks for each in _flattened(part)]
    return [] if hook is None else [hook]


def _hooks(layer: object) -> list[Any]:
    return _flattened(vars(layer).get(ACCELERATE_HOOK))


def is_offloaded(layer: object) -> bool:
    return any(getattr(hook, "offload", False) for hook in _hooks(layer))


def resident(layer: nn.Module) -> ExitStack:
    stack = ExitStack()
    if is_offloaded(layer):
        hook = vars(layer)[ACCELERATE_HOOK]
        stack.callback(hook.post_forward, layer, None)
        hook.pre_forward(layer)
    return stack


def forward_name(layer: nn.Module) -> str:
    """Of the method that does the layer's own work."""
    return ACCELERATE_FORWARD if ACCELERATE_FORWARD in vars(layer) else "forward"


def execution_device(layers: Iterable[object]) -> Any:
    """Where the first of these layers that has such a hook runs, or None."""
    devices = (getattr(hook, "execution_device", None) for each in layers for hook in _hooks(each))
    return next((each for each in devices if each is not None), None)


def _check_loads_no_range(name: str, layer: nn.Module, quantizers: list[Quantizer]) -> None:
    for hook in _hooks(layer):
        if not (getattr(hook, "offload", False) and getattr(hook, "place_submodules", False)):
            continue
        observers = {each._observer for each in quantizers} - {"dynamic"}
        if "learned" in observers or (observers and hook.offload_buffers):
            raise ValueError(
                f"accelerate offloads {name or 'the model'} as a whole, so its quantizers cannot "
                "keep their ranges. Offload the model without preload_module_classes."
            )


def check_room(named: Named, new: list[Quantizer]) -> None:
    """A hook that loads a whole block looks for all of its tensors among the offloaded ones."""
    for name, layer in named:
        _check_loads_no_range(name, layer, new)


def onload(named: Named) -> None:
    """A range is small, and a change to an offloaded one would be lost."""
    hooked = [(name, layer) for name, layer in named if _hooks(layer)]
    for name, layer in hooked:
        within = [each for each in layer.modules() if isinstance(each, Quantizer)]
        _check_loads_no_range(name, layer, within)
    for _, layer in hooked:
        if isinstance(layer, Quantizer) and is_offloaded(layer):
            from accelerate.hooks import remove_hook_from_module  # type: ignore[import-untyped]

            device = execution_device([layer])
            remove_hook_from_module(layer).to(device)
