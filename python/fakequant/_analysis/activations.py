"""Analyzes the activations of a live model."""

import functools
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

from .._io.entries import entry_of
from .._layers.site import Site
from .._model.batches import Forward, run_batches
from .._model.framework import Framework
from .._model.patterns import join
from .._model.prepare import Models
from .._model.rules import Coverage
from .._scheme import SchemeLike
from .._tensors.arrays import is_tensor
from .probe import Probe, labelled
from .result import Analysis


def _inputs(framework: Framework, layer: Any, found: object) -> list[Site]:
    """The arguments that `prepare` rounds, or would but for a forward of the layer's own."""
    if isinstance(found, Coverage):
        return [each for each in found.sites if each.position is not None and not each.include]
    return [framework.geometry(layer).site("input")] if framework.stock_class(layer) else []


def _watch(probe: Probe, at: int, layer: Any, args: tuple[Any, ...], kwargs: Any) -> None:
    x: Any = (*args, *kwargs.values(), *[None] * at)[at]
    if not is_tensor(x):
        probe.reason = f"a {type(x).__name__}, not a tensor"
        return
    if getattr(x, "is_nested", False):
        # What torch's TransformerEncoder makes of a padded batch: its tokens, with no padding.
        x = x.values().reshape(-1, x.size(-1))
    values = probe.measure(entry_of(probe.name, x))
    if values is not None:
        probe.count(values)


class Activations:
    """`analyze`, for one framework."""

    def __init__(self, models: Models[Any]) -> None:
        self._models = models

    def analyze(
        self,
        model: Any,
        batches: Iterable[Any],
        schemes: SchemeLike | Iterable[SchemeLike],
        *,
        forward: Forward | None = None,
        progress: bool = True,
    ) -> Analysis:
        """Measures what each scheme would do to each layer's input that `prepare` rounds.

        Scales are computed from each batch. A batch is a tensor, a dict of keyword arguments, or a
        tuple that starts with either; for others, pass `forward(model, batch)`. The model runs in
        evaluation mode on its own values, and is left as it was.

        Each layer is measured alone, on the CPU, over all batches. One whose parent only borrows
        its weight is skipped.
        """
        framework, chosen = self._models.framework, labelled(schemes)
        named = self._models.named_layers(model)
        found = self._models.rules.survey(framework, named)
        for_paddle = framework.quantizer_type._for_paddle
        probes: dict[tuple[int, str], Probe] = {}
        with ExitStack() as hooks:
            for name, layer in named:
                for site in _inputs(framework, layer, found.get(id(layer))):
                    if (id(layer), site.name) in probes:
                        continue
                    probe = probes[id(layer), site.name] = Probe(join(name, site.name))
                    for label, choice in chosen.items():
                        probe.add_as_prepared(label, choice.settings, site, for_paddle)
                    watch = functools.partial(_watch, probe, site.position or 0)
                    hooks.callback(layer.register_forward_pre_hook(watch, with_kwargs=True).remove)
            if not probes:
                raise ValueError("nothing to analyze: the model has no linear or convolution layer")
            run_batches(
                framework, model, batches, forward=forward, progress=progress, title="Analyzing"
            )
        return Analysis(chosen, list(probes.values()))
