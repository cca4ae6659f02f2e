"""Analyzes the activations of a live model."""

import functools
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

from .._io.entries import entry_of
from .._model.batches import Forward, run_batches
from .._model.prepare import Models
from .._scheme import SchemeLike
from .._tensors.arrays import is_paddle, is_tensor
from .probe import Probe, labelled
from .result import Analysis


def _watch(probe: Probe, layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    x = (*args, *kwargs.values())[0]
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
        """Measures what each scheme would do to the input of each linear and convolution layer.

        Scales are computed from each batch. A batch is a tensor, a dict of keyword arguments, or a
        tuple that starts with either; for others, pass `forward(model, batch)`. The model runs in
        evaluation mode on its own values, and is left as it was.
        """
        framework, chosen = self._models.framework, labelled(schemes)
        probes: dict[int, Probe] = {}
        with ExitStack() as hooks:
            for name, layer in self._models.named_layers(model):
                if id(layer) in probes or not framework.stock_class(layer):
                    continue
                site = framework.geometry(layer).site("input")
                probe = probes[id(layer)] = Probe(f"{name}.input" if name else "input")
                for_paddle = any(map(is_paddle, layer.parameters()))
                for label, choice in chosen.items():
                    probe.add_as_prepared(label, choice.settings, site, for_paddle)
                watch = functools.partial(_watch, probe)
                hooks.callback(layer.register_forward_pre_hook(watch, with_kwargs=True).remove)
            if not probes:
                raise ValueError("nothing to analyze: the model has no linear or convolution layer")
            run_batches(
                framework, model, batches, forward=forward, progress=progress, title="Analyzing"
            )
        return Analysis(chosen, list(probes.values()))
