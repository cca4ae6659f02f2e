"""Notices training that leaves ranges behind. Hooks on gradients run in compiled models too."""

import gc
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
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

    def forgive(self) -> None:
        self._fault = None

    def stop(self) -> None:
        for handle in self._handles:
            handle.remove()
        self._handles, self._fault = [], None


class LearnedRanges(Watch):
    """Refuses ranges that stand still because the model's optimizer lacks them."""

    def __init__(
        self,
        ranges: dict[str, Tensor],
        beside: "list[list[weakref.ref[Tensor]]]",
        optimizers: Optimizers,
    ) -> None:
        """An optimizer that has any of `beside[i]` should have range i too."""
        super().__init__(list(ranges.values()))
        self._names, self._optimizers = list(ranges), optimizers
        self._beside = beside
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
        if not any(id(each()) in held for each in self._beside[index]):
            self._next_search *= 2
            return None
        return (
            f"no optimizer holds the learned range of {self._names[index]}, so it stands still. "
            "Build the optimizer after prepare, or call update_on_step(model, optimizer). To keep "
            "the range as it is, call freeze_observers."
        )


class Steps(Watch):
    """Refuses weights that move again and again while `stepped` is not called."""

    def __init__(self, parameters: Sequence[Tensor], is_awaited: Callable[[], bool]) -> None:
        self._is_awaited = is_awaited
        # A few from all over the model, since a later optimizer may train only a part.
        super().__init__(parameters[:: -(len(parameters) // _PATIENCE + 1)])
        self.stepped()

    def stepped(self) -> None:
        self._passes = [0] * len(self._parameters)
        self._totals: list[set[str]] = [set() for _ in self._parameters]
        self.forgive()

    def _judge(self, index: int, parameter: Tensor) -> str | None:
        # Reading a value waits for the device, so the usual step is spared that.
        if self._passes[index] > _PATIENCE:
            self._totals[index].add(_total(parameter).hex())
        if len(self._totals[index]) <= _PATIENCE // 2:
            return None
        if not self._is_awaited():
            self.stepped()
            return None
        return (
            "the model is trained by another optimizer than update_on_step was given, so its "
            "ranges stand still. Call update_on_step with the optimizer that is in use."
        )


def watch_learned(
    quantizers: dict[str, tuple[Any, Any]], parameters: Iterable[Tensor], optimizers: Optimizers
) -> None:
    """For quantizers, each with its layer, that join a model whose optimizer may exist already."""
    learned = {
        name: (each, layer)
        for name, (each, layer) in quantizers.items()
        if each._observer == "learned" and optimizers.is_trained(each.range)
    }
    if not learned:
        return
    trained = {id(each): weakref.ref(each) for each in parameters if optimizers.is_trained(each)}
    everything = list(trained.values())
    # Where a layer has weights to train, an optimizer that leaves them out means to.
    beside = [
        [trained[id(each)] for each in layer.parameters() if id(each) in trained] or everything
        for _, layer in learned.values()
    ]
    watch = LearnedRanges({name: q.range for name, (q, _) in learned.items()}, beside, optimizers)
    for quantizer, _ in learned.values():
        quantizer._watches = (*quantizer._watches, watch)
