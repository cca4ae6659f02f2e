"""Moves observers once for each optimizer step, by what every call on every rank has seen."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

from .._adapters import Tensor
from .quantizer import NOTHING_PENDING
from .ranges import with_state


class StepHook(ABC):
    """What `update_on_step` returns."""

    def __init__(self, named_layers: Iterable[tuple[str, Any]], ranks: int) -> None:
        stateful = with_state(named_layers)
        for name, quantizer in stateful.items():
            if ranks > 1 and quantizer._lacks_size():
                raise ValueError(
                    f"the state of {name or 'the layer'} has no size yet, so ranks cannot share "
                    "it. Run the model once in evaluation mode, or give FakeQuantize `channels`."
                )
        self._quantizers = list(stateful.values())
        self._ranks = ranks
        self._adopt([each.range for each in self._quantizers if each._observer == "learned"])
        self._install()
        for quantizer in self._quantizers:
            quantizer._deferred = True

    @abstractmethod
    def _adopt(self, parameters: list[Tensor]) -> None:
        """Adds those that the optimizer lacks."""

    @abstractmethod
    def _install(self) -> None:
        """Has `_finish_step` called after each step."""

    @abstractmethod
    def _uninstall(self) -> None: ...

    @abstractmethod
    def _largest(self, tensors: list[Tensor]) -> list[Tensor]:
        """The maximum of each over the ranks, by one collective."""

    def _finish_step(self, skipped: Tensor = None) -> None:
        """`skipped` is a bool that only the device knows, if it is given."""
        quantizers = [each for each in self._quantizers if each._groups()]
        pending = [each.pending for each in quantizers]
        if pending and self._ranks > 1:
            pending = self._largest(pending)
        for quantizer, extremes in zip(quantizers, pending, strict=True):
            if skipped is None:
                quantizer._fold(extremes)
            else:
                quantizer._fold(extremes.masked_fill(skipped.to(extremes.device), NOTHING_PENDING))

    def _discard(self) -> None:
        for quantizer in self._quantizers:
            if quantizer._groups():
                quantizer.pending.fill_(NOTHING_PENDING)

    def remove(self) -> None:
        """Goes back to storing an update on every training call."""
        self._uninstall()
        self._discard()
        for quantizer in self._quantizers:
            quantizer._deferred = False
        self._quantizers = []
