"""Makes the quantizers of sites. It changes no model."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from .._layers.experts import PerExpert
from .._layers.quantizer import Quantizer
from .._layers.settings import Plan, Settings
from .._layers.site import Site
from .._scheme import as_scheme
from .framework import Framework
from .patterns import lineage


class Builder:
    def __init__(self, framework: Framework, layers: Mapping[str, Any], is_repeat: bool) -> None:
        self._framework, self._layers, self._is_repeat = framework, layers, is_repeat
        self._plans: dict[tuple[Any, ...], tuple[Settings, Plan]] = {}
        self._devices: dict[str, Any] = {}
        self._first: dict[tuple[Any, ...], Quantizer] = {}

    def _device(self, name: str) -> Any:
        """That of the nearest layer that has a parameter."""
        if name not in self._devices:
            around = [self._layers[each] for each in lineage(name)]
            device = self._framework.device(around)
            if device is None and name:
                device = self._device(name.rpartition(".")[0])
            self._devices[name] = device
        return self._devices[name]

    def plan(self, site: Site, settings: Settings, owner: str) -> Plan:
        key = id(settings), site.role, site.transposed_groups, *site.axes.items()
        if key not in self._plans:
            for_paddle = self._framework.quantizer_type._for_paddle
            self._plans[key] = settings, settings.plan(site, for_paddle, owner=owner)
        return self._plans[key][1]

    def _one(self, name: str, site: Site, settings: Settings, shape: list[int] | None) -> Quantizer:
        plan = self.plan(site, settings, type(self._layers[name]).__name__)
        device = None if plan.observer == "dynamic" else self._device(name)
        # A framework takes several times as long to construct a layer as we take to copy one.
        key = id(plan), str(device), site.channels, *(shape or ())
        if (
            key in self._first
            and (twin := self._framework.blank_copy(self._first[key])) is not None
        ):
            return twin
        quantizer: Quantizer = self._framework.quantizer_type._planned_as(settings, plan)
        self._first[key] = quantizer
        if shape is None:
            quantizer._fit_channels(site)
        else:
            if (groups := plan.transposed_groups) is not None:
                rows = groups * shape[1] if groups else shape[0]
                shape = [rows, math.prod(shape) // rows]
            # Refuses an axis or a tile that the weight lacks, now and not in the first step.
            as_scheme(plan.scheme)._native.scale_shape(shape)
            quantizer._fit(shape)
        if device is not None:
            self._framework.move(quantizer, device)
        return quantizer

    def _build(self, name: str, site: Site, settings: Settings) -> Any:
        if site.role != "weight":
            return self._one(name, site, settings, None)
        # Only the shape, since a lazy or offloaded weight has no values.
        shape = list(getattr(self._layers[name], site.name).shape)
        if (axis := site.axes.get("expert")) is None:
            return self._one(name, site, settings, shape)
        axes = {key: at - (at > axis) for key, at in site.axes.items() if key != "expert"}
        site, experts = replace(site, axes=axes), range(shape.pop(axis))
        parts = [self._one(name, site, settings, shape) for _ in experts]
        return self._framework.experts_type(parts, axis)

    def build(self, name: str, site: Site, settings: Settings) -> Any:
        """A quantizer, or a `PerExpert`."""
        try:
            built = self._build(name, site, settings)
        except ValueError as error:
            raise ValueError(f"cannot prepare {name or 'the model'}: {error}") from None
        # A layer that has just been made is in training, though the model around it may not be.
        around = lineage(name) if self._is_repeat else [name]
        training = all(self._layers[each].training for each in around)
        for each in [built, *built] if isinstance(built, PerExpert) else [built]:
            vars(each)["training"] = training
        return built
