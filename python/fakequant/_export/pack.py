"""Saves a whole model in a packed file. `unpack.py` loads it."""

import json
from contextlib import ExitStack
from typing import Any, Generic, TypeVar

import numpy as np

from .._io import packed as _packed
from .._io.files import PathLike
from .._layers import checkpoint, pins
from .._layers.codes import has_seen_data
from .._layers.quantizer import PINNED
from .._layers.ranges import naming, ranges_of
from .._model.patterns import join
from .._model.prepare import Models
from .._model.readers import weights_read
from .._model.summary import calls
from .._tensors.arrays import check_readable, to_array
from .deployed import DeployedModel, DeployedSite, exporting
from .packed_weight import Weight, rounding_of, weight_name
from .storage import Contents, Slot, Storage
from .unpack import Loading

_Model = TypeVar("_Model")
_Layer = TypeVar("_Layer")
# The layers that hold one tensor, each with its codes.
_Packed = list[tuple[Slot, Weight]]


def _restorable(tensors: list[_Packed], storage: Storage) -> list[Weight]:
    """For each, the least that lets a loader find values which are rounded to the same codes."""
    slots, weights = [each[0][0] for each in tensors], [each[0][1] for each in tensors]

    def suffice(weights: list[Weight]) -> bool:
        options = [each.candidates(is_shared=slots[0].group is not None) for each in weights]
        for arrays in zip(*options, strict=False):
            tried = [storage.tensor(a, slot.tensor) for a, slot in zip(arrays, slots, strict=True)]
            peers = {id(slot.rows[0].quantizer): x for slot, x in zip(slots, tried, strict=True)}
            pairs = ((each, x) for packed, x in zip(tensors, tried, strict=True) for each in packed)
            if all(codes.has_codes_of(Weight.of(slot, x, peers)) for (slot, codes), x in pairs):
                return True
        return False

    if suffice(weights):
        return weights
    if suffice(helped := list(map(Weight.with_extremes, weights, slots))):
        return helped
    originals = (to_array("it", slot.given) for slot in slots)
    return [each._replace(original=x) for each, x in zip(weights, originals, strict=True)]


class _Saving:
    def __init__(self, models: Models[Any], model: Any, storage: Storage) -> None:
        named, framework = models.stored_layers(model), models.framework
        self._contents, self._storage = Contents(named, storage), storage
        if not self._contents.quantizers:
            raise ValueError("model holds no quantizer; call prepare first")
        self._deployed, self._read = DeployedModel(framework, named), weights_read(named)
        storage.pool_calls(named)
        self._called = calls(framework, models.named_layers(model))
        self._packed: set[str] = set()
        self.tensors: dict[str, Any] = {}
        self.header: dict[str, Any] = {"framework": storage.name}
        self.header |= {"views": {}, "same": {}, "quantizers": {}}

    def _add(self, name: str, value: Any) -> None:
        if self.tensors.setdefault(name, value) is not value:
            raise ValueError(f"cannot pack {name!r}: the name is taken")

    def add_quantizers(self) -> None:
        quantizers = self._contents.quantizers
        names = {id(each): name for name, each in quantizers.items()}
        watching = [q for q in quantizers.values() if q._keeps_range() and q._plan.role != "weight"]
        for name, quantizer in quantizers.items():
            for each in quantizer._state().values() if quantizer._keeps_range() else ():
                check_readable(name or "the quantizer", each)
        for name, quantizer in quantizers.items():
            state, called = checkpoint.saved(quantizer), self._called[id(quantizer)]
            described = rounding_of(quantizer, names) | {"enabled": quantizer.enabled}
            described["header"] = state.pop(checkpoint.HEADER).astype(int).tolist()
            self.header["quantizers"][name] = described | {"called": called}
            if state and not (np.isfinite(state["range"]) & (state["range"] >= 0)).all():
                # An optimizer's doing, which a loader could not tell from damage.
                state["range"] = ranges_of(quantizer._observer, state).extremes
            if weight_name(name) not in self._packed:
                state |= {PINNED + key: each for key, each in pins.read(quantizer).given().items()}
            for key, values in state.items():
                self._add(join(name, key), values)
        has_data = any(map(has_seen_data, watching))
        for site in self._deployed.sites:
            quantizer, called = site.quantizer, self._called[id(site.quantizer)]
            if site.role == "weight" or not quantizer._keeps_range():
                continue
            # Data may have reached the others and gone around this one.
            if (not has_data if called is None else called) or has_seen_data(quantizer):
                with site.naming():
                    for field, values in site.scales().given().items():
                        self._add(f"{site.row.path}:{field}", np.ravel(values))

    def _packs(self, slot: Slot) -> bool:
        """Whether the layer needs its weight only as its quantizers round it."""
        if not slot.is_rounded or id(slot.layer) in self._read:
            return False
        if not all(each.may_be_packed() for each in slot.adapters):
            return False
        # A parent may read the weight of a layer that it does not call.
        is_called = any(self._called[id(row.quantizer)] is not False for row in slot.rows)
        return is_called and id(slot.tensor) not in self._contents.overlapping

    def _packed_among(self, slots: list[Slot]) -> list[Slot]:
        # A tied tensor cannot take the values that only one of its holders needs.
        if len(slots) > 1 and any(each.group is not None or each.adapters for each in slots):
            return []
        return list(filter(self._packs, slots))

    def add_tensors(self) -> None:
        tensors = [(slots, self._packed_among(slots)) for slots in self._contents.tensors]
        merged: set[int] = set()
        for slot, packed in ((slot, packed) for slots, packed in tensors for slot in slots):
            for adapter in slot.adapters:
                with naming("export", slot.name):
                    merged.update(map(id, adapter.in_weight(slot.key, slot in packed)))
        # Those that share their scales can only be restored together.
        units: dict[int, list[list[Slot]]] = {}
        for slots, packed in tensors:
            if plain := next((each for each in slots if each not in packed), None):
                is_merged = id(plain.tensor) in merged
                with self._deployed.whole([(plain.layer, plain.key)]):
                    values = to_array(plain.name, plain.tensor)
                self._add(plain.name, np.zeros_like(values) if is_merged else values)
                if packed:
                    self._add_unit([packed], restores=False)
            elif packed[0].group is None:
                self._add_unit([packed], restores=True)
            else:
                units.setdefault(id(packed[0].group), []).append(packed)
        for unit in units.values():
            self._add_unit(unit, restores=True)

    def _codes(self, slot: Slot) -> Weight:
        check_readable(slot.name, slot.tensor)
        with exporting(slot.name, slot.rows[0].quantizer):
            return Weight.of(slot, slot.given)

    def _add_unit(self, unit: list[list[Slot]], *, restores: bool) -> None:
        with ExitStack() as stack:
            for row in (row for slots in unit for slot in slots for row in slot.rows):
                stack.enter_context(DeployedSite(self._deployed, row).whole())
            tensors = [[(slot, self._codes(slot)) for slot in slots] for slots in unit]
            for index, weight in enumerate(_restorable(tensors, self._storage) if restores else ()):
                tensors[index][0] = unit[index][0], weight
        for packed in tensors:
            for slot, weight in packed:
                self._packed.add(slot.name)
                first = next(each for each, codes in packed if codes.has_codes_of(weight))
                if first is not slot:
                    self.header["same"][slot.name] = first.name
                    continue
                entries, view = weight.stored(slot.name)
                self.header["views"] |= {} if view is None else {slot.name: view}
                for name, each in entries.items():
                    self._add(name, each)

    def add_extras(self) -> None:
        for name, extras in self._contents.extras.items():
            if extras:
                with naming("export", name or "the model"):
                    self._add(f"{name}:extras", self._storage.dump_extras(extras))


class PackedModels(Generic[_Layer]):
    """The public functions, for one framework."""

    def __init__(self, models: Models[_Layer], storage: Storage) -> None:
        self._models, self._storage = models, storage

    def save_packed(self, model: _Layer, path: PathLike) -> None:
        """Writes a prepared model to one safetensors file, whole or not at all.

        Quantized weights are stored as the packed codes that evaluation uses, and all else that a
        checkpoint keeps as it is.

        A weight stays in float, and the loading model needs its quantizer, if it is computed,
        turned off or never called, if another tensor shares its memory, or if the layers' own code
        also reads it. One that is tied to a float weight is stored both ways, and tied ones that
        are rounded alike once. PyTorch's extra state must suit `torch.load(weights_only=True)`.

        Under LoRA the codes are the merged weight's, and the second factor is stored as 0, so the
        loading model needs the same adapters, unmerged. With DoRA, a tied weight or an unused
        adapter, all stay in float.

        Raises:
            ValueError: An observer has seen no data, a tensor has no values, or a weight holds a
                NaN that has no code.
        """
        saving = _Saving(self._models, model, self._storage)
        saving.add_tensors()
        saving.add_quantizers()
        saving.add_extras()
        header = json.dumps(saving.header, separators=(",", ":"))
        is_rotated = any("rotation" in each for each in saving.header["views"].values())
        _packed.write(path, saving.tensors, {"model": header}, 4 if is_rotated else 3)

    def load_packed(self, model: _Model, path: PathLike) -> _Model:
        """Loads a packed model in place, and returns it. It then evaluates to the saved one's bits.

        The model needs the saved one's quantizers, though it may lack those of packed weights and
        of gradients. Tensors that have no values yet, as on the meta device, get them.

        It must have the same framework and dtype, and not be offloaded yet. Weights get their
        rounded values, though a few may move within their step so that the quantizer finds the same
        scales. A weight's quantizer with another scheme, observer or sharing is turned off, so as
        not to round them again, until `enable_quantization`.

        Raises:
            ValueError: The file is damaged, or does not fit. The model is then unchanged, as it is
                after any other error or Ctrl-C.
        """
        models, named = self._models, self._models.stored_layers(model)
        contents = Contents(named, self._storage)
        loading = Loading(path, contents, DeployedModel(models.framework, named), self._storage)
        with ExitStack() as undo:
            loading.run(undo)
            undo.pop_all()
        return model
