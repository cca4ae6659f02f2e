"""Notices training that leaves ranges behind. Hooks on gradients run in compiled models too."""

import gc
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, Protocol

from .._adapters import Tensor

# How many passes or steps make a pattern.
_PATIENCE = 8


class Optimizers(Protocol):
    """A framework's."""

    base: type

    def parameters(self, optimizer: Any) -> list[Tensor]: ...

    def is_trained(self, parameter: Tensor) -> bool:
        """Whether it gets gradients in eager mode."""


def _total(tensor: Tensor) -> float:
    return float(tensor.detach().double().sum())


def _notify(watch: "weakref.ref[Watch]", index: int, gradient: Tensor) -> None:
    if (alive := watch()) is not None:
        alive._hear(index)


class Watch(ABC):
    """Counts the backward passes that reach each of some parameters, and keeps none alive."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self._parameters = [weakref.ref(each) for each in parameters]
        self._passes = [0] * len(parameters)
        self._fault: tuple[int, str] | None = None
        self._handles = [
            each.register_hook(partial(_notify, weakref.ref(self), index))
            for index, each in enumerate(parameters)
        ]

    @abstractmethod
    def _judge(self, index: int, parameter: Tensor) -> str | None:
        """What is wrong, at a backward pass through that parameter."""

    def _hear(self, index: int) -> None:
        if self._fault is not None:
            # No eager call has come to report it. Paddle garbles an error from a hook.
            if self._fault[0] == index:
                self.report()
        elif (parameter := self._parameters[index]()) is not None:
            self._passes[index] += 1
            if (message := self._judge(index, parameter)) is not None:
                self._fault = index, message

    def report(self) -> None:
        if self._fault is not None:
            (_, message), self._fault = self._fault, None
            raise RuntimeError(message)

    def stop(self) -> None:
        for handle in self._handles:
            handle.remove()
        self._handles, self._fault = [], None


class LearnedRanges(Watch):
    """Refuses ranges that stand still because the model's optimizer lacks them."""

    def __init__(
        self, ranges: dict[str, Tensor], others: Iterable[Tensor], optimizers: Optimizers
    ) -> None:
        super().__init__(list(ranges.values()))
        self._names, self._optimizers = list(ranges), optimizers
        self._others = [weakref.ref(each) for each in others]
        self._first: dict[int, float] = {}
        self._learning: set[int] = set()
        self._next_search = _PATIENCE

    def _judge(self, index: int, parameter: Tensor) -> str | None:
        if index in self._learning:
            return None
        if index not in self._first:
            self._first[index] = _total(parameter)
        if self._passes[index] < self._next_search:
            return None
        if self._first[index] != _total(parameter):
            self._learning.add(index)
            return None
        # Gradients may be accumulating, or steps too small to show. Only optimizers can tell, and
        # a parameter has no way to ask for its own.
        base = self._optimizers.base
        alive = (each for each in gc.get_objects() if issubclass(type(each), base))
        held = {id(each) for found in alive for each in self._optimizers.parameters(found)}
        self._learning.update(i for i, each in enumerate(self._parameters) if id(each()) in held)
        if index in self._learning:
            return None
        if not any(id(each()) in held for each in self._others):
            self._next_search *= 2
            return None
        return (
            f"no optimizer holds the learned range of {self._names[index]}, so it stands still. "
            "Build the optimizer after prepare, or call update_on_step(model, optimizer). To keep "
            "the range as it is, call freeze_observers."
        )


class Steps(Watch):
    """Refuses weights that move again and again while `stepped` is not called."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        # A few from all over the model, since a later optimizer may train only a part.
        super().__init__(parameters[:: -(len(parameters) // _PATIENCE + 1)])
        self.stepped()

    def stepped(self) -> None:
        self._passes = [0] * len(self._parameters)
        self._totals: list[set[str]] = [set() for _ in self._parameters]
        self._fault = None

    def _judge(self, index: int, parameter: Tensor) -> str | None:
        # Reading a value waits for the device, so the usual step is spared that.
        if self._passes[index] > _PATIENCE:
            self._totals[index].add(_total(parameter).hex())
        if len(self._totals[index]) <= _PATIENCE // 2:
            return None
        return (
            "the model is trained by another optimizer than update_on_step was given, so its "
            "ranges stand still. Call update_on_step with the optimizer that is in use."
        )


def watch_learned(
    quantizers: dict[str, Any], parameters: Iterable[Tensor], optimizers: Optimizers
) -> None:
    """For quantizers that join a model late, perhaps after its optimizer was built."""
    learned = {
        name: each
        for name, each in quantizers.items()
        if each._observer == "learned" and optimizers.is_trained(each.range)
    }
    if learned:
        others = filter(optimizers.is_trained, parameters)
        watch = LearnedRanges({name: q.range for name, q in learned.items()}, others, optimizers)
        for quantizer in learned.values():
            quantizer._watches = (*quantizer._watches, watch)
