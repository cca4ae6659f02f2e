"""LoRA from peft. The layer inside an adapter has the quantizers, and rounds the merged weight."""

import sys
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from .._layers.prepared import OUTPUT_SLOT, Derived, Prepared, Shown, prepared_class
from .._model.patterns import Named
from .._model.rules import Coverage, own_class
from ._prepare import MODELS, TORCH

_TUNERS = "peft.tuners.tuners_utils"
_LORA = ("Linear", "Embedding", "Conv1d", "Conv2d", "Conv3d", "ParamWrapper")
_REMEDY = "merge it into the model first, or exclude the layer"


def is_adapter(layer: object) -> bool:
    return isinstance(layer, getattr(sys.modules.get(_TUNERS), "BaseTunerLayer", ()))


class Adapted(Derived):
    """Comes before the class of a LoRA layer, which would add its product after the rounding."""

    def _target(self) -> str:
        return getattr(self, "parameter_name", "weight")

    def _own(self: Any, names: Iterable[str]) -> list[str]:
        return [each for each in names if each in self.lora_A or each in self.lora_embedding_A]

    def _applied(self: Any) -> list[str]:
        return [] if self.disable_adapters or self.merged else self._own(self.active_adapters)

    def _delta(self: Any, adapter: str) -> Any:
        if adapter in self.lora_A and self.lora_A[adapter].weight.is_meta:
            # They are not called, which is what would bring offloaded factors back.
            with ExitStack() as stack:
                for factors in self.lora_A, self.lora_B:
                    stack.enter_context(TORCH.resident(factors[adapter]))
                return self.get_delta_weight(adapter)
        return self.get_delta_weight(adapter)

    def _with(self: Any, weight: Tensor, adapters: list[str]) -> Any:
        device = weight.device.type
        if device != "meta" and torch.is_autocast_enabled(device):
            with torch.autocast(device, enabled=False):
                return self._with(weight, adapters)
        merged = weight
        for adapter in adapters:
            if reason := _obstacle(self, adapter):
                raise ValueError(f"cannot round the merged weight: {reason}")
            delta = self._delta(adapter)
            merged = merged + delta
            if self.use_dora.get(adapter):
                is_in_out = getattr(self, "fan_in_fan_out", False) or adapter not in self.lora_A
                axes = [0] if is_in_out else [*range(1, weight.ndim)]
                norm = torch.linalg.vector_norm((weight + delta).detach(), dim=axes, keepdim=True)
                merged = self.lora_magnitude_vector[adapter].weight.view_as(norm) / norm * merged
            merged = merged.to(weight.dtype)
        return merged

    def merged_weight(self, name: str, weight: Tensor) -> Any:
        return self._with(weight, self._applied()) if name == self._target() else weight

    def _for_reader(self: Any) -> Any:
        base = self.get_base_layer()
        return Shown(self, base) if hasattr(base, "weight_quantizer") else self

    def _beside(self: Any, adapter: str, x: Tensor) -> Any:
        """What no weight holds: the adapter's bias, and the change that dropout makes."""
        first = self.lora_A[adapter]
        x = x.to(first.weight.dtype)
        change = self.lora_dropout[adapter](x) - x
        if not self.use_dora.get(adapter):
            return self.lora_B[adapter](first(change)) * self.scaling[adapter]
        base = self.get_base_layer()
        delta = (self._with(base.weight, [adapter]) - base.weight).to(x.dtype)
        if delta.ndim > 2:
            return self.conv_fn(change, delta, None, base.stride, base.padding, base.dilation)
        return change @ (delta if self.fan_in_fan_out else delta.T)

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if kwargs.pop("adapter_names", None) is not None:
            raise ValueError(
                "a prepared layer rounds one merged weight, so it takes no adapter_names; "
                "run a batch for each adapter"
            )
        if self.disable_adapters and self.merged:
            self.unmerge()
        base, name = self.get_base_layer(), self._target()
        if isinstance(base, Prepared) and name in dict(base._weights):
            y = self.base_layer(*args, **kwargs)
        else:
            path = "base_layer." * _depth(self.base_layer) + name
            weight = {path: self.merged_weight(name, getattr(base, name))}
            y = torch.func.functional_call(self.base_layer, weight, args, kwargs)
        for adapter in self._applied():
            dropout = self.lora_dropout[adapter] if adapter in self.lora_A else None
            if (isinstance(dropout, nn.Dropout) and dropout.training) or self.lora_bias[adapter]:
                y = y + self._beside(adapter, [*args, *kwargs.values()][0]).to(y.dtype)
        return y

    def merge(self: Any, safe_merge: bool = False, adapter_names: Any = None) -> None:
        """peft has several orders of operations, and a last bit can change a weight's code."""
        base, name = self.get_base_layer(), self._target()
        adapters = self._own(self.active_adapters if adapter_names is None else adapter_names)
        with torch.no_grad():
            exact = None if self.merged else self._with(getattr(base, name), adapters)
        self._plain.merge(self, safe_merge, adapter_names)
        if exact is not None:
            getattr(base, name).data.copy_(exact)

    def fold(self: Any, undo: ExitStack) -> None:
        """Merges the adapters in use, so that the parameter is all that the layer rounds."""
        if adapters := self._applied():
            base = self.get_base_layer()
            for each in base.parameters(recurse=False):
                undo.callback(each.data.copy_, each.detach().clone())
            undo.callback(self.merged_adapters.clear)
            self.merge(adapter_names=adapters)

    def is_additive(self: Any) -> bool:
        """Whether it changes no weight once its second factors are 0."""
        return not any(map(self.use_dora.get, self._own(self.active_adapters)))

    def may_be_packed(self: Any) -> bool:
        """Whether the merged weight can stand for the parameter: no adapter waits for its turn."""
        return self.is_additive() and (self.merged or set(self.r) <= set(self._applied()))

    def in_weight(self: Any, name: str, is_merged: bool) -> list[Tensor]:
        """The factors that must be 0 beside the layer's parameter, or beside its merged weight."""
        if name != self._target():
            return []
        if self.merged and not self.is_additive():
            raise ValueError(
                "its DoRA adapter is merged. Call unmerge_adapter or merge_and_unload."
            )
        found = []
        held = {*self.merged_adapters, *self._own(self.active_adapters)} if self.merged else ()
        for adapter in held or (self._applied() if is_merged else ()):
            if adapter not in self.lora_A:
                found.append(self.lora_embedding_B[adapter])
            else:
                second = self.lora_B[adapter]
                found += second.parameters() if self.merged else [second.weight]
        return found

    def unload_and_optionally_merge_module(
        self: Any, merge: bool, safe_merge: bool, adapter_names: Any
    ) -> Any:
        layer = self
        while is_adapter(layer):
            if merge:
                layer.merge(safe_merge, adapter_names)
            layer = layer.base_layer
        vars(layer).pop("_adapters", None)
        return layer


def _depth(layer: Any) -> int:
    return 1 + _depth(layer.base_layer) if is_adapter(layer) else 0


def _foreign(layer: Any) -> str | None:
    """Why no adapter of this layer is a change of one weight."""
    lora = sys.modules["peft.tuners.lora.layer"]
    kind = own_class(TORCH, layer)
    if any(kind.forward is getattr(lora, name, nn.Module).forward for name in _LORA):
        return None
    return f"{kind.__module__}.{kind.__name__} is no LoRA layer that fakequant can merge; {_REMEDY}"


def _obstacle(layer: Any, adapter: str) -> str | None:
    base = layer.get_base_layer()
    if adapter in layer.lora_variant and not layer.use_dora.get(adapter):
        return f"adapter {adapter!r} is a {type(layer.lora_variant[adapter]).__name__}; {_REMEDY}"
    if getattr(base, "groups", 1) > 1:
        return "peft cannot merge into a convolution that has groups; exclude the layer"
    if layer.lora_bias[adapter] and hasattr(base, OUTPUT_SLOT):
        return f"outputs= cannot reach the lora_bias of adapter {adapter!r}; {_REMEDY}"
    return None


def _check(named: Named, changing: set[int]) -> None:
    for name, layer in named if _TUNERS in sys.modules else ():
        if is_adapter(layer) and id(layer.get_base_layer()) in changing:
            reasons = (
                [_foreign(layer)] if _foreign(layer) else (_obstacle(layer, a) for a in layer.r)
            )
            for reason in filter(None, reasons):
                raise ValueError(f"cannot prepare {name or 'the model'}: {reason}")


def adapt(layer: Any, inside: Any) -> None:
    """Has an adapter follow whether the layer inside it is prepared."""
    base = TORCH.unwrapped(inside)
    if not isinstance(base, Derived):
        vars(base).pop("_adapters", None)
        if isinstance(layer, Adapted):
            TORCH.set_class(layer, layer._plain)
        return
    if reason := _foreign(layer):
        raise ValueError(
            f"cannot put an adapter around a prepared {base._plain.__name__}: {reason}"
        )
    if not isinstance(layer, Adapted):
        TORCH.set_class(layer, prepared_class(TORCH.own_class(layer), (Adapted,)))
    if layer not in (known := vars(base).get("_adapters", ())):
        vars(base)["_adapters"] = (*known, layer)


def _follow(named: Named) -> None:
    for _, layer in named if _TUNERS in sys.modules else ():
        if is_adapter(layer):
            adapt(layer, layer.base_layer)


def _factors(layer: Any) -> Coverage:
    own = (getattr(layer, name, None) for name in layer.adapter_layer_names)
    inside = [each for part in own if isinstance(part, nn.Module) for each in part.modules()]
    return Coverage(
        (), absorbs=inside, why="it is an adapter's, and is merged into its layer's weight"
    )


MODELS.rules.add(_factors, f"{_TUNERS}.BaseTunerLayer", any_forward=True)
MODELS.checks.append(_check)
MODELS.followers.append(_follow)
