"""Undoes `prepare`, and may leave the rounded values in the weights."""

from contextlib import ExitStack
from typing import Any, Generic, TypeVar

import numpy as np

from .. import _checks
from .._layers.ranges import naming
from .._model.patterns import Named
from .._model.prepare import Models
from .._model.readers import weights_read
from .._model.rules import REPLACED
from .._model.sites import Row
from .._model.summary import calls
from .._tensors.arrays import Array, to_array
from .deployed import DeployedModel, DeployedSite, weight_rows
from .storage import Contents, Slot, Storage, untie

_Model = TypeVar("_Model")
_Layer = TypeVar("_Layer")


def _rounded(deployed: DeployedModel, rows: list[Row]) -> Array:
    sites = [DeployedSite(deployed, row) for row in rows]
    with sites[0].whole(), naming("round", rows[0].name):
        parts = [
            site.codes().values() if site.quantizer.enabled else to_array("it", site.row.weight())
            for site in sites
        ]
    return parts[0] if rows[0].part is None else np.stack(parts, rows[0].part[0])


class Unpreparing(Generic[_Layer]):
    """The public function, for one framework."""

    def __init__(self, models: Models[_Layer], storage: Storage) -> None:
        self._models, self._storage = models, storage

    def unprepare(self, model: _Model, *, rounded: bool = False) -> _Model:
        """Undoes `prepare` in place, and returns the model. After an error it is unchanged.

        Its weights stay as they are now. With `rounded` they take the values that evaluation gives
        them, so that the plain model computes what it did with only its weights quantized.

        A weight that is tied to one rounded otherwise then gets a parameter of its own, which
        transformers' `tie_weights` would join again. A computed one becomes a plain parameter, and
        LoRA is merged. It refuses a weight that the model also reads in float, and a sharded one
        that would need a new parameter.
        """
        with ExitStack() as undo:
            if _checks.flag("rounded", rounded):
                self._round(model, undo)
            self._models.unprepare(model)
            undo.pop_all()
        return model

    def _applied(self, model: Any, named: Named) -> dict[str, list[Row]]:
        """The weights that evaluation rounds."""
        framework = self._models.framework
        called = calls(framework, self._models.named_layers(model))
        read = weights_read(named, only_calls=True)
        covered, found = self._models.rules.survey(framework, named), {}
        for name, rows in weight_rows(named).items():
            key, enabled = id(rows[0].layer), [row for row in rows if row.quantizer.enabled]
            is_idle = all(called[id(row.quantizer)] is False for row in enabled)
            # Else it only waits for its turn, as an expert that got no token does.
            if not enabled or (is_idle and (key in read or covered.get(key) == REPLACED)):
                continue
            if key in read:
                raise ValueError(
                    f"cannot round {name}: the model also reads it in float, and one parameter "
                    "cannot be both. Exclude the layer, or turn it off with enable_quantization."
                )
            found[name] = rows
        return found

    def _round(self, model: Any, undo: ExitStack) -> None:
        storage, named = self._storage, self._models.stored_layers(model)
        applied = self._applied(model, named)
        for name, (row, *_) in applied.items():
            with naming("round", name):
                storage.check_loadable(row.layer)
                storage.keep_computed(row.layer, row.key, undo)
        named = self._models.stored_layers(model)
        deployed = DeployedModel(self._models.framework, named)
        # All before any changes, since weights may share their scales or their memory.
        values = {name: _rounded(deployed, rows) for name, rows in applied.items()}
        for slots in Contents(named, storage).tensors:
            for slot in (each for each in slots if each.adapters and each.name in values):
                if len(slots) > 1:
                    untie(storage, [slot], values[slot.name], undo)
                for adapter in slot.adapters:
                    adapter.fold(undo)
        contents = Contents(named, storage)
        for slots in contents.tensors:
            self._assign(slots, values, id(slots[0].tensor) in contents.overlapping, undo)
        for name in values:
            raise ValueError(
                f"cannot round {name}: the layer computes it, so no parameter could hold the "
                "result. Exclude the layer, or turn it off with enable_quantization."
            )

    def _assign(
        self, slots: list[Slot], values: dict[str, Array], overlaps: bool, undo: ExitStack
    ) -> None:
        """Those that are tied stay so as far as their values agree."""
        alike: dict[bytes | None, tuple[Array | None, list[Slot]]] = {}
        for slot in slots:
            own = values.pop(slot.name, None)
            key = None if own is None else b"" if len(slots) == 1 else own.tobytes()
            alike.setdefault(key, (own, []))[1].append(slot)
        for own, holders in alike.values():
            if own is not None:
                with naming("round", holders[0].name):
                    if overlaps or len(alike) > 1:
                        untie(self._storage, holders, own, undo)
                    else:
                        self._storage.assign(holders, own, undo)
