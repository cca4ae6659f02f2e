"""Notices training that leaves ranges behind. Hooks on gradients run in compiled models too."""

import gc
import math
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar, Protocol

from .._tensors.adapters import Tensor

# How many passes or steps make a pattern.
_PATIENCE = 8


class Optimizers(Protocol):
    """A framework's."""

    # Their base class, or several.
    base: Any
    # The base class of its layers.
    layer: type

    def children(self, layer: Any) -> Mapping[str, Any]:
        """Also of a layer whose constructor has failed."""

    def parameters(self, optimizer: Any) -> list[Tensor]: ...

    def is_trained(self, parameter: Tensor) -> bool:
        """Whether it gets gradients in eager mode."""

    def on_backward(self, parameter: Tensor, hook: Callable[[Tensor], None]) -> Any:
        """Has each pass call the hook with the parameter, until the result's `remove`."""

    def total(self, parameter: Tensor) -> float:
        """The sum of what this rank has of it."""


def alive(kind: Any) -> list[Any]:
    # Not isinstance, which would wake lazy proxies.
    return [each for each in gc.get_objects() if issubclass(type(each), kind)]


def _notify(watch: "weakref.ref[Watch]", index: int, parameter: Tensor) -> None:
    if (found := watch()) is not None:
        found._hear(index, parameter)


class Watch(ABC):
    """Counts the backward passes that reach each of some parameters, and keeps none alive."""

    def __init__(self, parameters: Sequence[Tensor], optimizers: Optimizers) -> None:
        self._optimizers, self._passes = optimizers, [0] * len(parameters)
        self._fault: tuple[int, str] | None = None
        self._handles = [
            optimizers.on_backward(each, partial(_notify, weakref.ref(self), index))
            for index, each in enumerate(parameters)
        ]

    @abstractmethod
    def _judge(self, index: int, parameter: Tensor) -> str | None:
        """What is wrong, at a backward pass through that parameter."""

    def _hear(self, index: int, parameter: Tensor) -> None:
        if self._fault is not None:
            # No eager call has come to report it. Paddle garbles an error from a hook.
            if self._fault[0] == index:
                self.report()
        else:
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


class _Survey:
    """Every optimizer and layer. A parameter cannot ask for the one, nor a layer for its parent."""

    def __init__(self, optimizers: Optimizers) -> None:
        self._optimizers = optimizers
        self.held = {id(p) for each in alive(optimizers.base) for p in optimizers.parameters(each)}
        self._parents = {
            id(child): (name, layer)
            for layer in alive(optimizers.layer)
            for name, child in optimizers.children(layer).items()
        }

    def _lineage(self, layer: Any) -> list[tuple[str, Any]]:
        """The layers around it, nearest first, each with its name for the one before."""
        found: dict[int, tuple[str, Any]] = {}
        while id(layer) in self._parents and id(layer) not in found:
            found[id(layer)] = self._parents[id(layer)]
            layer = found[id(layer)][1]
        return list(found.values())

    def name(self, layer: Any) -> str:
        return ".".join(name for name, _ in reversed(self._lineage(layer)))

    def has_trained_neighbours(self, quantizer: Any, ranges: set[int]) -> bool:
        """An optimizer that leaves out the nearest weights too means to."""
        for _, layer in self._lineage(quantizer):
            trained = filter(self._optimizers.is_trained, layer.parameters())
            if weights := set(map(id, trained)) - ranges:
                return not weights.isdisjoint(self.held)
        return False


def name_of(layer: Any, optimizers: Optimizers | None = None) -> str:
    """For errors, since it takes long. A quantizer knows its framework's `optimizers`."""
    return _Survey(optimizers or layer._optimizers).name(layer) or "the layer"


class LearnedRange(Watch):
    """Refuses a range that stands still because the model's optimizer lacks it."""

    _all: ClassVar["weakref.WeakSet[LearnedRange]"] = weakref.WeakSet()

    def __init__(self, quantizer: Any, parameter: Tensor) -> None:
        super().__init__([parameter], quantizer._optimizers)
        self._quantizer, self._id = weakref.ref(quantizer), id(parameter)
        self._first: float | None = None
        self._next_survey: float = _PATIENCE
        self._all.add(self)

    def _judge(self, index: int, parameter: Tensor) -> str | None:
        if self._first is None:
            self._first = self._optimizers.total(parameter)
        if self._passes[0] < self._next_survey:
            return None
        if self._first != self._optimizers.total(parameter):
            self._next_survey = math.inf
            return None
        # Gradients may be accumulating, or steps too small to show. Only optimizers can tell.
        survey, faulty = _Survey(self._optimizers), None
        others = [each for each in self._all - {self} if each._optimizers is self._optimizers]
        ranges = {each._id for each in (self, *others)}
        # A survey takes time, so it serves every range that is due in this pass.
        for each in self, *(one for one in others if one._passes[0] + 1 >= one._next_survey):
            if each._id in survey.held:
                each._next_survey = math.inf
            elif faulty is None and survey.has_trained_neighbours(each._quantizer(), ranges):
                faulty = each
            else:
                each._next_survey *= 2
        if faulty is not self:
            return None
        return (
            f"no optimizer holds the learned range of {survey.name(self._quantizer())}, so it "
            "stands still. Build the optimizer after the quantizer, or call "
            "update_on_step(model, optimizer). To keep the range as it is, call freeze_observers."
        )


class Steps(Watch):
    """Refuses weights that move again and again while `stepped` is not called."""

    def __init__(
        self, parameters: Sequence[Tensor], optimizers: Optimizers, is_awaited: Callable[[], bool]
    ) -> None:
        self._is_awaited = is_awaited
        # A few from all over the model, since a later optimizer may train only a part.
        super().__init__(parameters[:: -(len(parameters) // _PATIENCE + 1)], optimizers)
        self.stepped()

    def has_heard(self) -> bool:
        """Whether there was a backward pass since `stepped`."""
        return any(self._passes)

    def stepping(self) -> None:
        """An optimizer with a closure, such as L-BFGS, moves the weights often in one step."""
        self._is_in_step = True

    def stepped(self) -> None:
        self._is_in_step = False
        self._passes = [0] * len(self._passes)
        self._totals: list[set[str]] = [set() for _ in self._passes]
        self.forgive()

    def _judge(self, index: int, parameter: Tensor) -> str | None:
        # Reading a value waits for the device, so the usual step is spared that.
        if self._passes[index] > _PATIENCE and not self._is_in_step:
            self._totals[index].add(self._optimizers.total(parameter).hex())
        if len(self._totals[index]) <= _PATIENCE // 2:
            return None
        if not self._is_awaited():
            self.stepped()
            return None
        return (
            "the model is trained by another optimizer than update_on_step was given, so its "
            "ranges stand still. Call update_on_step with the optimizer that is in use."
        )
