"""PyTorch's layers, as `prepare` needs to know them."""

import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from types import MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from .._layers.checkpoint import is_version_1, turned_off
from .._layers.experts import PerExpert
from .._layers.prepared import OUTPUT_SLOT, Derived, Prepared, quantize_output
from .._layers.quantizer import Quantizer
from .._layers.sequential import SameItems
from .._layers.site import Geometry
from .._model.patterns import Named
from .._model.prepare import Models
from .._model.summary import note_run
from . import _compat, _fsdp, _loading, _offload
from ._graph import PRIMITIVES, QuantizedGraph
from ._layers import FakeQuantize

STOCK = (
    *(nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d),
    *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
)


class QuantizedOutput(nn.Module):
    """Holds the quantizer that a hook calls."""

    def __init__(self, quantizer: Any) -> None:
        super().__init__()
        self.quantizer = quantizer
        self.training = quantizer.training

    def forward(self, x: Tensor) -> Tensor:
        return x


class Experts(PerExpert, nn.ModuleList):
    _library = torch


class _SameItems(SameItems):
    def _sublayers(self) -> dict[str, Any]:
        return _compat.own_sublayers(self)


class Unsplit:
    """`parallelize_module` registers the parts of a weight. FSDP2 goes around this method."""

    def register_parameter(self: Any, name: str, param: Any) -> None:
        _fsdp.check_new_parameter(self, param)
        super().register_parameter(name, param)  # type: ignore[misc]


def _keep_slow_path(module: nn.Module, inputs: Any) -> None:
    """A TransformerEncoderLayer that has any hook calls its sublayers."""


def _note_first_run(model: nn.Module, inputs: Any, output: Any) -> None:
    if not torch.compiler.is_compiling():
        _fsdp.check_still_whole(model)
        note_run(model.modules())
        _compat.remove_hooks(model, _note_first_run)


def _complete_version_1(model: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """A hook on the model, since torch shows each quantizer only its own entries."""
    for name, each in model.named_modules(remove_duplicate=False) if is_version_1(state) else ():
        at = f"{prefix}{name}."
        if isinstance(each, Quantizer) and each._is_late and f"{at}range" not in state:
            state.update({at + key: torch.tensor(value) for key, value in turned_off(each).items()})


class _Torch:
    quantizer_type, experts_type, graph_type = FakeQuantize, Experts, QuantizedGraph
    late_classes: tuple[type, ...] = ()

    def named_layers(self, model: nn.Module) -> Named:
        return list(model.named_modules(remove_duplicate=False))

    def own_parameters(self, layer: nn.Module) -> dict[str, Any]:
        return dict(layer.named_parameters(recurse=False, remove_duplicate=False))

    def shape(self, parameter: Any) -> Sequence[int]:
        return (0,) if nn.parameter.is_lazy(parameter) else parameter.shape

    def stock_class(self, layer: nn.Module) -> Any:
        # A model that holds a Conv1D has imported it.
        utilities = sys.modules.get("transformers.pytorch_utils")
        classes = (*STOCK, utilities.Conv1D) if utilities else STOCK
        return next((each for each in classes if isinstance(layer, each)), None)

    def geometry(self, layer: Any) -> Geometry:
        return PRIMITIVES.geometry(layer)

    def obstacle(self, layer: nn.Module) -> str | None:
        _fsdp.check_not_split(layer)
        if isinstance(layer, torch.jit.ScriptModule):
            return "it is TorchScript; prepare the model that it was made from"
        return None

    def rounding(self, layer: nn.Module) -> str | None:
        return None

    def bypassed(self, parent: nn.Module) -> Iterable[Any]:
        # Older versions of torch lack the loss.
        if isinstance(parent, getattr(nn, "LinearCrossEntropyLoss", ())):
            return parent.children()
        return [parent.out_proj] if isinstance(parent, nn.MultiheadAttention) else []

    def is_callable(self, layer: nn.Module) -> bool:
        return not self.obstacle(layer) and type(layer).forward is not nn.Module.forward

    def compiled_parts(self, layer: nn.Module) -> Iterable[Any]:
        methods = {
            name
            for owner in (layer, *type(layer).__mro__)
            for name, each in vars(owner).items()
            if _compat.is_compiled_function(each)
        }
        if "forward" in methods or _compat.is_compiled_in_place(layer):
            return [layer]
        return layer.children() if methods else []

    def inner_forward(self, layer: nn.Module) -> Any:
        return getattr(layer, _offload.forward_name(layer))

    def own_class(self, layer: nn.Module) -> type:
        if _fsdp.unit_type() in type(layer).__bases__:
            kind = type(layer).__bases__[-1]
            return kind.__bases__[0] if parametrize.is_parametrized(layer) else kind
        return parametrize.type_before_parametrizations(layer)

    def set_class(self, layer: Any, own: type) -> None:
        old, name = type(layer), _offload.forward_name(layer)
        follows = vars(layer).get(name) == MethodType(old.forward, layer)
        is_unit = _fsdp.unit_type() in old.__bases__
        if parametrize.is_parametrized(layer):
            # torch needs its class to be the outermost. A copy, since copied layers share theirs.
            members = vars(old.__bases__[-1] if is_unit else old)
            own = type(f"Parametrized{own.__name__}", (own,), dict(members))
        if is_unit:
            own = type(f"FSDP{own.__name__}", (_fsdp.unit_type(), own), dict(vars(old)))
        layer.__class__ = own
        if follows and name == "forward":
            del layer.forward
        elif follows:
            setattr(layer, name, MethodType(type(layer).forward, layer))

    def output_mixins(self, layer: nn.Module) -> tuple[type, ...]:
        if isinstance(layer, torch.fx.GraphModule):
            return ()  # It keeps its code in a class of its own.
        return (_SameItems if isinstance(layer, nn.Sequential) else Derived,)

    def before_change(self, named: Named, new: list[Quantizer]) -> None:
        _offload.check_room(named, new)
        _fsdp.check_room(named, new)
        if _compat.IS_OLD and _compat.has_compiler():
            torch.compiler.reset()  # Its guards miss the new class of a layer with no parameters.

    def has_replicas(self, layer: nn.Module) -> bool:
        return isinstance(layer, nn.parallel.DistributedDataParallel)

    def onload(self, named: Named) -> None:
        _offload.onload(named)
        _fsdp.reshard(named)

    def shard_groups(self, model: nn.Module) -> list[Any]:
        return _fsdp.groups(model.modules())

    def watch_ranks(self, model: nn.Module) -> None:
        _fsdp.watch(model)

    def resident(self, layer: nn.Module) -> AbstractContextManager[Any]:
        stack = _offload.resident(layer)
        stack.enter_context(_fsdp.resident(layer))
        return stack

    def watch_first_run(self, model: nn.Module) -> None:
        model.register_forward_hook(_note_first_run)

    def device(self, around: list[Any]) -> Any:
        parameter = next(around[0].parameters(), None)
        if parameter is None:
            return None
        device = _offload.execution_device(around) if parameter.is_meta else None
        return parameter.device if device is None else device

    def blank_copy(self, quantizer: Any) -> Any:
        if quantizer._observer == "learned":
            return None
        twin = _compat.unused_copy(quantizer)
        if quantizer._observer != "dynamic":
            vars(twin)["pending"] = quantizer.pending.clone()
        return twin

    def add(self, layer: nn.Module, name: str, sublayer: Any) -> None:
        layer.add_module(name, sublayer)

    def move(self, quantizer: Any, device: Any) -> None:
        if quantizer.pending.device != device:
            quantizer.to(device)

    def attach_output(self, layer: nn.Module, quantizer: Quantizer) -> None:
        layer.add_module(OUTPUT_SLOT, QuantizedOutput(quantizer))
        layer.register_forward_hook(quantize_output)

    def detach_output(self, layer: nn.Module) -> None:
        delattr(layer, OUTPUT_SLOT)
        _compat.remove_hooks(layer, quantize_output)

    def close_shortcuts(self, named: Named) -> None:
        model: nn.Module = named[0][1]
        if any(isinstance(each, Quantizer) and each._is_late for each in model.modules()):
            self.unwrapped(model).register_load_state_dict_pre_hook(_complete_version_1)
        if isinstance(model, Prepared):
            # It may be part of a transformer that we are not shown.
            model.register_forward_pre_hook(_keep_slow_path)
        for layer in dict.fromkeys(layer for _, layer in named):
            if not isinstance(layer, nn.TransformerEncoder | nn.TransformerEncoderLayer):
                continue
            if not any(isinstance(each, Prepared | QuantizedOutput) for each in layer.modules()):
                continue
            layer.register_forward_pre_hook(_keep_slow_path)
            if getattr(layer, "use_nested_tensor", False):
                vars(layer).update(use_nested_tensor=False, _used_nested_tensor=True)

    def open_shortcuts(self, named: Named) -> None:
        for _, layer in named:
            _compat.remove_hooks(layer, _keep_slow_path, _note_first_run, _fsdp.after_call)
            _compat.remove_load_hook(layer, _complete_version_1)
            if layer.__dict__.pop("_used_nested_tensor", False):
                layer.use_nested_tensor = True

    def unwrapped(self, model: Any) -> Any:
        if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
            return self.unwrapped(model.module)
        tuners = sys.modules.get("peft.tuners.tuners_utils")
        if tuners and isinstance(model, tuners.BaseTunerLayer):
            return model.get_base_layer()  # What is left of it after merging.
        inner = _compat.inside_compiled(model)
        return model if inner is None else self.unwrapped(inner)

    def is_grad_enabled(self) -> bool:
        return torch.is_grad_enabled()

    def set_grad_enabled(self, enabled: bool) -> None:
        torch.set_grad_enabled(enabled)

    def uncompiled(self) -> AbstractContextManager[Any]:
        return torch.compiler.set_stance("force_eager") if _compat.has_compiler() else nullcontext()

    def products(self, hear: Callable[[Any, Any], None]) -> AbstractContextManager[Any]:
        return _compat.watching_products(hear)

    def unloadable(self, model: nn.Module, is_packed: bool) -> set[str]:
        return _loading.unloadable(model, is_packed)

    def is_tensor(self, value: object) -> bool:
        return isinstance(value, Tensor)

    def as_input(self, value: Any, model: nn.Module) -> Any:
        layers = (each for each in model.modules() if not isinstance(each, Quantizer))
        weights = (each for layer in layers for each in layer.parameters(recurse=False))
        weight = next((each for each in weights if each.is_floating_point()), None)
        if isinstance(value, np.ndarray):
            # A copy, since torch refuses negative strides and the model may write to its input.
            value = torch.from_numpy(value.copy())
            if weight is not None and value.is_floating_point():
                value = value.to(weight.dtype)
        # The hooks of an offloaded model move its inputs.
        if not isinstance(value, Tensor) or weight is None or weight.is_meta:
            return value
        return value.to(weight.device)

    def gather(self, value: Any, process_group: Any) -> list[Any]:
        values = [None] * torch.distributed.get_world_size(process_group)
        torch.distributed.all_gather_object(values, value, process_group)
        return values


TORCH = _Torch()
MODELS = Models(TORCH, nn.Module)
