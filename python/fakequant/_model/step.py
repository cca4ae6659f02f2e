"""Moves observers once for each optimizer step, by what every call on every rank has seen."""

import weakref
from abc import ABC, abstractmethod
from typing import Any

from .._layers.quantizer import NOTHING_PENDING, Quantizer
from .._layers.watch import Optimizers, Steps
from .._tensors.adapters import Tensor
from .prepare import Models
from .sites import with_state


class StepHook(ABC):
    """What `update_on_step` returns."""

    def __init__(
        self,
        model: Any,
        optimizer: Any,
        models: Models[Any],
        optimizers: Optimizers,
        ranks: int,
    ) -> None:
        stateful = with_state(models.named_layers(model))
        for name, quantizer in stateful.items():
            if ranks > 1 and quantizer._lacks_size():
                raise ValueError(
                    f"the state of {name or 'the layer'} has no size yet, so ranks cannot share "
                    "it. Run the model once in evaluation mode, or give FakeQuantize `channels`."
                )
        for quantizer in stateful.values():
            if not quantizer._deferred:
                quantizer._outdate()
        # A weight whose range is held has the same one on every rank, and loses it when freed.
        self._quantizers = [q for q in stateful.values() if q._observer_if(False) != "dynamic"]
        # The model refers to this hook, and must not keep an old optimizer's state alive.
        self._optimizer = weakref.ref(optimizer)
        self._optimizers, self._ranks = optimizers, ranks
        self._adopt(optimizer, self._orphans())
        self._install(optimizer)
        self._model, self._named_layers = weakref.ref(model), models.named_layers
        trained = list(filter(optimizers.is_trained, model.parameters()))
        self._watch = Steps(trained, optimizers, self._is_awaited)
        for each in self._quantizers:
            for watch in each._watches:
                watch.forgive()
            each._step_hooks, each._deferred = (*each._step_hooks, self), True
            each._watches = (*each._watches, self._watch)
        self._note_step()

    @abstractmethod
    def _adopt(self, optimizer: Any, parameters: list[Tensor]) -> None: ...

    @abstractmethod
    def _install(self, optimizer: Any) -> None:
        """Has `_start_step` called before each step, and `_finish_step` after it."""

    @abstractmethod
    def _uninstall(self, optimizer: Any) -> None: ...

    @abstractmethod
    def _largest(self, tensors: list[Tensor]) -> list[Tensor]:
        """The maximum of each over the ranks, by one collective."""

    @abstractmethod
    def _assign(self, target: Tensor, values: Tensor) -> None: ...

    def _peers(self) -> set["StepHook"]:
        return {self, *(hook for each in self._quantizers for hook in each._step_hooks)}

    def _held(self) -> set[int]:
        optimizer = self._optimizer()
        return set() if optimizer is None else set(map(id, self._optimizers.parameters(optimizer)))

    def _orphans(self) -> list[Tensor]:
        """The learned ranges that neither this optimizer has, nor one that works beside it."""
        own = self._held()
        # An optimizer that shares a parameter with this one has been replaced by it.
        held = own.union(*filter(own.isdisjoint, (hook._held() for hook in self._peers())))
        ranges = [each.range for each in self._quantizers if each._observer == "learned"]
        return [each for each in ranges if id(each) not in held]

    def _present(self) -> list[Quantizer]:
        """Those that are still in the model."""
        model = self._model()
        present = set() if model is None else {id(each) for _, each in self._named_layers(model)}
        return [each for each in self._quantizers if id(each) in present]

    def _is_awaited(self) -> bool:
        """Whether any range that is free to move has data to take in."""
        moving = (each for each in self._present() if each.training and each._moves())
        return any((each.pending >= 0).any() for each in moving)

    def _start_step(self) -> None:
        for hook in self._peers():
            hook._watch.stepping()

    def _note_step(self) -> None:
        for hook in self._peers():
            hook._watch.stepped()

    def _pool(self, skipped: Tensor = False) -> list[tuple[Quantizer, Tensor]]:
        """What each quantizer has seen on any rank. `skipped` may be a bool on the device.

        A skipped step has its collective too, since another rank may not have skipped it.
        """
        quantizers = [each for each in self._quantizers if each._groups()]
        pending = [each._state()["pending"] for each in quantizers]
        if skipped is not False:
            pending = [self._emptied(each, skipped) for each in pending]
        if pending and self._ranks > 1:
            # Equal gradients never mend a difference, as between ranks that calibrated alone.
            learned = [each for each in quantizers if each._learns_from_data()]
            states = [each._state() for each in learned]
            shared = [s[name].detach() for s in states for name in ("range", "count", "history")]
            largest = self._largest(pending + shared)
            pending = largest[: len(pending)]
            for target, values in zip(shared, largest[len(pending) :], strict=True):
                self._assign(target, values)
            for each in learned:
                each._started_alone = False
        return list(zip(quantizers, pending, strict=True))

    def _finish_step(self, pooled: list[tuple[Quantizer, Tensor]]) -> None:
        self._note_step()
        for quantizer, extremes in pooled:
            quantizer._fold(extremes)

    @staticmethod
    def _emptied(pending: Tensor, skipped: Tensor) -> Tensor:
        if skipped is True:
            return pending.fill_(NOTHING_PENDING)
        return pending.masked_fill(skipped.to(pending.device), NOTHING_PENDING)

    def _remove_if_idle(self) -> None:
        if self._model() is not None and not self._present():
            self.remove()

    def remove(self) -> None:
        """Goes back to storing an update on every training call, once no other hook is left."""
        last = [each for each in self._quantizers if each._step_hooks == (self,)]
        for each in last:
            each._outdate()
        if (optimizer := self._optimizer()) is not None:
            self._uninstall(optimizer)
        self._watch.stop()
        for each in self._quantizers:
            each._step_hooks = tuple(hook for hook in each._step_hooks if hook is not self)
            each._watches = tuple(watch for watch in each._watches if watch is not self._watch)
        for each in last:
            each._deferred = False
            if each._groups():
                each._state()["pending"].fill_(NOTHING_PENDING)
        self._quantizers = []
