"""Takes a model through its stages, and changes each wholly or not at all."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np

from ..._graph.biases import set_shifts
from ..._layers.codes import has_seen_data, scheme_of
from ..._layers.quantizer import Quantizer
from ..._layers.ranges import Ranges, all_or_nothing, clear, start_from
from ..._layers.rotation import Rotation
from ..._scheme import Scheme
from ..._tensors.arrays import Array, to_array
from .factors import find_factors
from .folds import Fold, Folding
from .listening import Listening
from .rounding import Rounding
from .runner import Runner, set_float
from .survey import Stage, Survey
from .weights import Host, Parameters

_LONGEST_ROTATION = 128


def _has_range(quantizer: Quantizer | None) -> bool:
    return quantizer is not None and quantizer._keeps_range() and has_seen_data(quantizer)


def _of_rows(host: Host) -> Scheme | None:
    """The scheme of its input, for a matrix whose columns are the channels."""
    if host.input_quantizer is None or host.geometry is None:
        return None
    scheme = scheme_of(host.input_quantizer)
    if scheme.axis is None or isinstance(scheme.block, tuple):
        return scheme
    return replace(scheme, axis=int(scheme.axis == host.geometry.channel_axis))


class Driver:
    def __init__(
        self,
        runner: Runner,
        hosts: list[Host],
        parameters: Parameters,
        methods: Sequence[str],
        is_careful: bool,
    ) -> None:
        """With `is_careful` it folds nothing that would undo pins or a range that clips."""
        self._runner, self._hosts, self._parameters = runner, hosts, parameters
        self._methods, self._is_careful = methods, is_careful
        # By the name of each layer that got factors, that of the weight which took their inverse.
        self.folded: dict[str, str] = {}
        self.rounding = Rounding(methods, parameters)
        # Those that a fold has changed and that are not rounded yet, and all whose input it has.
        self._waiting: set[Host] = set()
        self._scaled: set[Host] = set()
        self.replayed = True
        # Is told of a fold before it is made.
        self.before_fold: Callable[[Fold], None] = lambda fold: None

    def _may_move(self, host: Host) -> bool:
        """Whether its weight and input can take other scales than they have."""
        quantizers = [each.quantizer for each in host.weights] + [host.input_quantizer]
        for each in (each for each in quantizers if each is not None):
            # A tensor scale is the only one that a group can find again, and it must be dynamic.
            can_follow = each._plan.given == "tensor_scale" and not each._keeps_range()
            if each.frozen or (each._peers and each._plan.role == "weight" and not can_follow):
                return False
            if self._is_careful and (each._pins or (each._held and each._plan.role != "weight")):
                return False
        return not self._runner.graphs

    def _folds(self, survey: Survey, folding: Folding) -> dict[Stage, list[Fold]]:
        """By the stage before which each is made."""

        def may_change(layer: Any) -> bool:
            host = survey.hosts.get(id(layer))
            is_free = not self._parameters.obstacle(layer, "weight")
            return is_free and (host is None or self._may_move(host))

        stages = [e for e in survey.stages if all(may_change(host.layer) for host in e.hosts)]
        of_layer = {id(host.layer): each for each in survey.stages for host in each.hosts}
        found: dict[Stage, list[Fold]] = {}
        for fold in folding.find(stages, may_change):
            found.setdefault(of_layer.get(id(fold.source), fold.stage), []).append(fold)
        return found

    def _factors(self, stage: Stage) -> Array | None:
        weights = [(w.matrix(), w.tiles()) for host in stage.hosts for w in host.weights]
        tiled = [(matrix, tiles.scheme) for matrix, tiles in weights if tiles is not None]
        if stage.channels is None or len(tiled) < len(weights):
            return None
        factors = find_factors(self._methods, tiled, stage.channels, _of_rows(stage.hosts[0]))
        return factors if (factors != 1).any() else None

    def _rotate(self, host: Host, has_data: bool) -> bool:
        if not host.is_linear or not self._may_move(host):
            return False
        assert host.geometry is not None
        width, (weight,) = host.geometry.in_channels, host.weights
        if (block := min(width & -width, _LONGEST_ROTATION)) < 2:
            return False
        weight.quantizer._rotate(Rotation(block, 1 if weight.out_first else 2))
        # Without data, a range that it has could not be found again.
        if host.input_quantizer is not None and (has_data or not _has_range(host.input_quantizer)):
            host.input_quantizer._rotate(Rotation(block, 1))
        return True

    def _drop_shifts(self, stage: Stage, undo: ExitStack) -> None:
        """They made up for errors that the weights no longer have."""
        for graph in self._runner.graphs:
            old = to_array("it", graph.bias_shifts).copy()
            new, starts = old.copy(), graph._links.starts
            for index, call in enumerate(graph._plan.calls):
                if any(graph._layer(call.layer) is host.layer for host in stage.hosts):
                    new[starts[index] : starts[index + 1]] = 0
            undo.callback(set_shifts, graph, old)
            set_shifts(graph, new)

    def _fold(self, fold: Fold, folding: Folding, undo: ExitStack) -> bool:
        if (factors := self._factors(fold.stage)) is None:
            return False
        self.before_fold(fold)
        folding.apply(fold, factors, undo)
        self.folded |= {each.name: fold.slots[0].name for each in fold.stage.hosts}
        self._scaled.update(fold.stage.hosts)
        self._waiting.update(fold.stage.hosts, (e for e in self._hosts if e.layer is fold.source))
        return True

    def _finish(self, stage: Stage, listening: Listening, undo: ExitStack) -> None:
        is_seen, stale = stage.reach >= 0, []
        weights = [each.quantizer for host in stage.hosts for each in host.weights]
        inputs = [each.input_quantizer for each in stage.hosts if each.input_quantizer is not None]
        undo.enter_context(all_or_nothing(weights + inputs))
        for host in stage.hosts:
            is_rotated = "rotate" in self._methods and self._rotate(host, is_seen)
            if is_rotated or host in self._waiting:
                self.rounding.forget(host.weights)
            has_moved = is_seen and (is_rotated or host in self._scaled)
            if has_moved and _has_range(host.input_quantizer):
                stale.append(host.input_quantizer)
                clear(host.input_quantizer)
        statistics = listening.collect(stage, stale) if is_seen else []
        for each in stale:
            extremes = np.array(to_array("it", each.pending), np.float32)
            start_from(each, Ranges(extremes, np.atleast_2d(extremes)[0] >= 0))
        self.rounding.finish(stage.hosts, statistics, undo)
        self._drop_shifts(stage, undo)
        set_float(weights, False)
        listening.finished.update(stage.hosts)
        self._waiting.difference_update(stage.hosts)

    def run(self, batches: list[Any], advance: Callable[[int], object]) -> None:
        """`advance` is told how many layers have been finished."""
        runner, has_factors = self._runner, not {"awq", "smooth"}.isdisjoint(self._methods)
        self.rounding.has_data = bool(batches)
        set_float(runner.quantizers, True)
        survey = Survey(runner, self._hosts, batches, has_factors)
        folding = Folding(runner, survey, self._parameters)
        folds = self._folds(survey, folding) if has_factors else {}
        listening = Listening(runner, survey, batches, "gptq" in self._methods)
        with ExitStack() as undo:
            for stage in [Stage([each]) for each in survey.unseen] + survey.stages:
                for fold in folds.get(stage, ()):
                    if self._fold(fold, folding, undo):
                        listening.scaled.add(id(fold.source))
                self._finish(stage, listening, undo)
                if not self._waiting:
                    undo.pop_all()
                advance(len(stage.hosts))
        self.replayed = listening.replays or not batches
