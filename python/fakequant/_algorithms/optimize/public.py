"""The public function that makes rounded weights lose less."""

import math
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from ... import _checks
from ..._export.storage import Storage
from ..._model.batches import EMPTY, Forward, caller, evaluate
from ..._model.prepare import Models
from .driver import Driver
from .held_out import HeldOut
from .runner import Runner
from .weights import Parameters, find_hosts

_Layer = TypeVar("_Layer")

# In the order in which they are applied.
METHODS = ("smooth", "awq", "rotate", "scales", "gptq")
_NEED_DATA = ("smooth", "awq", "gptq")


@dataclass(frozen=True)
class Optimized:
    """What `optimize` did. Print it for a report."""

    # Empty if the check found rounding better, and the model went back to that.
    methods: tuple[str, ...]
    # By name, why a weight got searched scales alone. An expert's ends in its index: "up[3]".
    scales_alone: dict[str, str] = field(default_factory=dict)
    # By the name of each layer that got factors, that of the weight which took their inverse.
    folded: dict[str, str] = field(default_factory=dict)
    # If it checked itself: the squared error of the model's result over that result's energy,
    # before and after.
    errors: tuple[float, float] | None = None

    # False if the model's layers could not be replayed, which costs time and GPTQ's refit.
    replayed: bool = True

    def __str__(self) -> str:
        lines = [f"Methods: {', '.join(self.methods) or 'none, since rounding was better'}"]
        if self.errors:
            lines.append("Error in the check: {:.3g} before, {:.3g} after".format(*self.errors))
        if not self.replayed:
            lines.append("Each layer needed whole runs of the model, and got no refit")
        if self.folded:
            lines.append(f"Layers with factors: {len(self.folded)}")
        lines += [f"Scales alone for {name}: {why}" for name, why in self.scales_alone.items()]
        return "\n".join(lines)


def _named(methods: Any) -> tuple[str, ...]:
    if isinstance(methods, str):
        methods = methods.split(",")
    if not isinstance(methods, Iterable):
        raise _checks.wrong_type("methods", "None, a name or a list of names", methods)
    names = [_checks.text("each item of methods", each).strip().lower() for each in methods]
    for name in (each for each in names or [""] if each not in METHODS):
        raise ValueError(f"methods must be None, or some of {', '.join(METHODS)}, got {name!r}")
    return tuple(each for each in METHODS if each in names)


class Optimizing(Generic[_Layer]):
    """The public function, for one framework."""

    def __init__(self, models: Models[_Layer], storage: Storage) -> None:
        self._models, self._storage = models, storage

    def optimize(
        self,
        model: _Layer,
        batches: Iterable[Any] | None = None,
        methods: str | Iterable[str] | None = None,
        *,
        forward: Forward | None = None,
        progress: bool = True,
    ) -> Optimized:
        """Gives a prepared model's weights the values and scales that lose least, and pins those.

        It works in place. After an error or Ctrl-C, each layer is as it was or finished.

        To go on, call it again: the search starts from any pins. NaN or inf in a batch is an error
        that names the layer. Sharded and offloaded models are refused.

        A weight gets searched scales alone, and the result names it, if it saw no token; if it is
        tied, read in float too, computed or under LoRA; if no product with it can be seen, as of an
        embedding, a fused recurrent layer or Paddle's stacked experts; or if its scheme does not
        round to nearest.

        Factors come from a sixteenth of the batches, at least two. A calibrated input that is
        scaled or rotated gets its abs-max, so call `calibrate` afterwards for another method. No
        fold or rotation touches a frozen quantizer, weights that share more than a tensor scale, or
        a model for an int8 engine. None also folds nothing into pinned weights or inputs whose
        range clips.

        Args:
            batches: As for `calibrate`. "scales" and "rotate" can do without.
            methods: Some of "scales", "gptq", "awq", "smooth" and "rotate", in any order. None is
                the best that adds nothing at run time. It holds out a sixteenth of the batches,
                and goes back to rounding if that is better on them.
            forward: Called as `forward(model, batch)`, for batches of any other kind.
            progress: Whether to show a progress bar.
        """
        from tqdm import tqdm

        framework, named = self._models.framework, self._models.stored_layers(model)
        chosen = None if methods is None else _named(methods)
        hidden = not _checks.flag("progress", progress)
        call = caller(framework, model, () if batches is None else batches, forward)
        if framework.shard_groups(model):
            raise ValueError("cannot optimize a sharded model: call optimize before you shard it")
        if not (hosts := find_hosts(framework, named)):
            raise ValueError("model holds no quantized weight; call prepare first")
        data = [] if batches is None else [each for each in batches]  # noqa: C416 (no len is needed)
        if not data and batches is not None and not isinstance(batches, list | tuple):
            raise ValueError(EMPTY)
        for name in (each for each in chosen or () if each in _NEED_DATA and not data):
            raise ValueError(f"the method {name!r} needs batches, and got none")
        has_inputs = any(each.input_quantizer is not None for each in hosts)
        best = ("smooth",) * has_inputs + ("scales", "gptq") if data else ("scales",)
        runner, parameters = Runner(framework, named, call), Parameters(named, self._storage)
        driver = Driver(runner, hosts, parameters, chosen or best, is_careful=chosen is None)
        errors: list[tuple[float, float] | None] = [None]

        def work() -> None:
            if chosen or not data:
                with runner.attached():
                    return driver.run(data, bar.update)
            with runner.attached(), tempfile.TemporaryFile() as file:
                count = max(len(data) // 16, 1)
                check = HeldOut(runner, hosts, parameters, data[-count:], file)
                driver.before_fold = check.remember
                driver.run(data[:-count] or data, bar.update)
                errors[0] = check.finish()

        with tqdm(desc="Optimizing", total=len(hosts), unit="layer", disable=hidden) as bar:
            evaluate(framework, model, work)
        if errors[0] and errors[0][1] == math.inf:
            return Optimized((), errors=(errors[0][0],) * 2)
        return Optimized(
            chosen or best, driver.rounding.scales_alone, driver.folded, errors[0], driver.replayed
        )
