"""Measures a model's error on batches that `optimize` does not use, and can take it back."""

import math
from contextlib import ExitStack
from dataclasses import replace
from typing import IO, Any

import numpy as np

from ..._export.storage import Slot
from ..._graph.biases import set_shifts
from ..._graph.tracing import tensors_in
from ..._io import bits
from ..._layers import pins
from ..._layers.codes import Codes, codes_of
from ..._layers.ranges import all_or_nothing, naming
from ..._tensors.arrays import Array, to_array
from ..._tensors.scales import Scales
from .folds import Fold
from .rounding import write_weights
from .runner import Runner, is_float, sample, set_float
from .survey import check_finite, first_argument
from .weights import Host, Parameters, Weight

# How many values of each batch's result are compared.
_VALUES = 2**18


class _Rounded:
    """A weight's packed codes and its scales, in a file: they would add a third to the model."""

    def __init__(self, weight: Weight, file: IO[bytes]) -> None:
        with naming("optimize", weight.name):
            codes = codes_of(weight.quantizer, weight.row.weight())
        q, self._file, self._at = codes.quantized, file, file.tell()
        arrays = Scales.of(q).given() | {"codes": bits.pack(q.codes, q.scheme._native.format)}
        for each in arrays.values():
            np.save(file, each)
        self._shape = q.codes.shape
        self._fields: dict[str, Any] = dict.fromkeys(arrays)
        self._codes = codes._replace(quantized=replace(q, **self._fields))

    def codes(self) -> Codes:
        self._file.seek(self._at)
        q, arrays = self._codes.quantized, {name: np.load(self._file) for name in self._fields}
        codes = bits.unpack(arrays["codes"], math.prod(self._shape), q.scheme._native.format)
        arrays["codes"] = codes.reshape(self._shape)
        return self._codes._replace(quantized=replace(q, **arrays))


class HeldOut:
    def __init__(
        self,
        runner: Runner,
        hosts: list[Host],
        parameters: Parameters,
        batches: list[Any],
        file: IO[bytes],
    ) -> None:
        """`file` is for scratch."""
        self._runner, self._parameters, self._batches = runner, parameters, batches
        self._hosts = {id(each.layer): each for each in hosts}
        set_float(runner.quantizers, True)
        self._reference = self._results(checks=True)
        self._before = self._error()
        self._weights = {each: _Rounded(each, file) for host in hosts for each in host.weights}
        inputs = (host.input_quantizer for host in hosts)
        self._inputs = {each: each._read_state() for each in inputs if each is not None}
        self._shifts = {each: to_array("it", each.bias_shifts).copy() for each in runner.graphs}
        self._folded: dict[str, tuple[Slot, Array]] = {}

    def remember(self, fold: Fold) -> None:
        """Keeps what a fold is about to change, other than quantized weights."""
        for slot in (each for each in fold.slots if not each.is_rounded):
            self._folded.setdefault(slot.name, (slot, to_array("it", slot.tensor).copy()))

    def _results(self, checks: bool = False) -> list[Array]:
        """Of each batch, the largest tensor that the last of the outermost layers first gave."""
        depth, found = 0, []
        outermost: dict[int, Array] = {}

        def around(layer: Any, forward: Any, args: Any, kwargs: Any) -> Any:
            nonlocal depth
            host, x = self._hosts.get(id(layer)), first_argument(args, kwargs)
            if checks and host is not None and host.geometry and is_float(x):
                check_finite(host.name, to_array("it", x))
            depth += 1
            result = forward(*args, **kwargs)
            depth -= 1
            if not depth and (tensors := list(filter(is_float, tensors_in(result)))):
                largest = max(tensors, key=lambda each: np.prod(each.shape))
                outermost.setdefault(id(layer), sample(largest, _VALUES))
            return result

        for batch in self._batches:
            self._runner.run(batch, around)
            found.append([np.zeros(0), *outermost.values()][-1])
            outermost.clear()
        return found

    def _error(self) -> float:
        set_float(self._runner.quantizers, False)
        error = energy = 0.0
        for ours, theirs in zip(self._results(), self._reference, strict=True):
            # A detector may give another number of boxes, and a masked logit is infinite.
            ours = ours if ours.shape == theirs.shape else np.zeros_like(theirs)
            known = np.isfinite(theirs)
            error += float(np.square(ours[known] - theirs[known]).sum())
            energy += float(np.square(theirs[known]).sum())
        return error / energy if energy else error

    def finish(self) -> tuple[float, float]:
        """The errors before and after. Unless it has done well, the model is as it was rounded."""
        after = self._error()
        if not after <= self._before and not np.isnan(self._before):
            self._retreat()
            return self._before, np.inf
        return self._before, after

    def _retreat(self) -> None:
        parameters = self._parameters
        with ExitStack() as undo:
            quantizers = [*(each.quantizer for each in self._weights), *self._inputs]
            undo.enter_context(all_or_nothing(quantizers))
            for weight, old in self._weights.items():
                pins.write(weight.quantizer, Scales.of(old.codes().quantized))
            for host in self._hosts.values():
                own = (e for e in host.weights if not parameters.obstacle(e.row.layer, e.row.key))
                write_weights(
                    parameters, {each: self._weights[each].codes().values() for each in own}, undo
                )
            for slot, values in self._folded.values():
                parameters.assign(slot, values, undo)
            for quantizer, state in self._inputs.items():
                if state:
                    quantizer._write_state(state)
            for graph, shifts in self._shifts.items():
                set_shifts(graph, shifts)
            undo.pop_all()
