"""Saves a whole model in a packed file. `unpack.py` loads it."""

import json
import math
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any, Generic, TypeVar

import numpy as np

from .._io import packed as _packed
from .._io.files import PathLike
from .._layers import checkpoint
from .._layers.quantizer import Quantizer
from .._layers.ranges import naming, ranges_of
from .._model.prepare import Models
from .._model.summary import calls
from .._tensors.adapters import Tensor
from .._tensors.arrays import check_readable, is_tensor, local, obstacle_of, to_array
from .deployed import DeployedModel, exporting, has_seen_data, observed_scales
from .readers import weights_read
from .storage import Contents, Slot, Storage, Weight, codes_of, join, rounding_of, weight_quantizer
from .unpack import Loading
from .unrounding import extremes_of, same_codes

_Model = TypeVar("_Model")
_Layer = TypeVar("_Layer")


def _attributes(layer: Any, storage: Storage) -> Iterator[Tensor]:
    """The tensors that a layer holds and a checkpoint leaves out."""
    yield from (layer._buffers.get(key) for key in storage.transient_buffers(layer))
    for key, value in vars(layer).items():
        if key not in ("_parameters", "_buffers"):
            each = value.values() if isinstance(value, dict) else value
            yield from each if isinstance(value, dict | list | tuple) else [value]


def _overlapping(contents: Contents, storage: Storage) -> set[int]:
    """The ids of the tensors whose memory can be read in another way than as themselves."""
    tensors = [slots[0].tensor for slots in contents.tensors]
    tensors += [each for layer in contents.layers.values() for each in _attributes(layer, storage)]
    spans = [
        (local(each).data_ptr(), math.prod(each.shape) * each.element_size(), id(each))
        for each in tensors
        if is_tensor(each) and not isinstance(each, np.ndarray) and not obstacle_of(each)
    ]
    found: set[int] = set()
    end = last = 0
    for start, size, key in sorted(spans):
        if size and start < end:
            found.update((key, last))
        if start + size > end:
            end, last = start + size, key
    return found


def _restorable(weight: Weight, original: Tensor, packed: list[Any], storage: Storage) -> Weight:
    """With the least that lets a loader find values which each quantizer rounds to its codes."""

    def suffices(weight: Weight) -> bool:
        tensors = (storage.tensor(values, original) for values in weight.candidates())
        return any(all(same_codes(q, codes_of(by, x)) for by, q in packed) for x in tensors)

    if suffices(weight):
        return weight
    viewed = to_array("it", packed[0][0]._viewed(original.detach()))
    helped = weight._replace(extremes=extremes_of(viewed, weight.codes.scheme))
    return helped if suffices(helped) else weight._replace(original=to_array("it", original))


class _Saving:
    def __init__(self, contents: Contents, storage: Storage, called: dict[int, Any]) -> None:
        self._contents, self._storage, self._called = contents, storage, called
        self.tensors: dict[str, Any] = {}
        self.header: dict[str, Any] = {"framework": storage.name, "views": {}, "quantizers": {}}

    def _add(self, name: str, value: Any) -> None:
        if self.tensors.setdefault(name, value) is not value:
            raise ValueError(f"cannot pack {name!r}: the name is taken")

    def add_quantizers(self) -> None:
        quantizers = self._contents.quantizers
        watching = [q for q in quantizers.values() if q._keeps_range() and q._plan.role != "weight"]
        for name, quantizer in quantizers.items():
            for each in quantizer._state().values() if quantizer._keeps_range() else ():
                check_readable(name or "the quantizer", each)
        has_data = any(map(has_seen_data, watching))
        for name, quantizer in quantizers.items():
            state, called = checkpoint.saved(quantizer), self._called[id(quantizer)]
            described: dict[str, Any] = {**rounding_of(quantizer), "enabled": quantizer.enabled}
            described["header"] = state.pop(checkpoint.HEADER).astype(int).tolist()
            self.header["quantizers"][name] = described | {"called": called}
            if state and not (np.isfinite(state["range"]) & (state["range"] >= 0)).all():
                # An optimizer's doing, which a loader could not tell from damage.
                state["range"] = ranges_of(quantizer._observer, state).extremes
            for key, values in state.items():
                self._add(join(name, key), values)
            # Data may have reached the others and gone around this one.
            needs_data = not has_data if called is None else called
            is_active = quantizer.enabled and quantizer in watching
            if is_active and (needs_data or has_seen_data(quantizer)):
                with exporting(name, quantizer):
                    for field, values in observed_scales(quantizer)._asdict().items():
                        if values is not None:
                            self._add(f"{name}:{field}", values)

    def _packer(self, slot: Slot, read: set[int]) -> Quantizer | None:
        """The quantizer, if the layer needs its weight only as that rounds it."""
        quantizer = weight_quantizer(slot.layer)
        if quantizer is None or slot.key != "weight" or id(slot.layer) in read:
            return None
        # A parent may read the weight of a layer that it does not call.
        return quantizer if quantizer.enabled and self._called[id(quantizer)] is not False else None

    def add_tensors(self, deployed: DeployedModel, read: set[int]) -> None:
        overlapping = _overlapping(self._contents, self._storage)
        for slots in self._contents.tensors:
            is_alone = id(slots[0].tensor) not in overlapping
            packers = [self._packer(each, read) if is_alone else None for each in slots]
            with deployed.whole([(slots[0].layer, slots[0].key)]):
                self._add_shared(slots, packers)

    def _add_shared(self, slots: list[Slot], packers: list[Quantizer | None]) -> None:
        tensor, weights, packed = slots[0].tensor, {}, []
        check_readable(slots[0].name, tensor)
        plain = [slot.name for slot, packer in zip(slots, packers, strict=True) if packer is None]
        if plain:
            self._add(plain[0], to_array(plain[0], tensor))
        for slot, quantizer in zip(slots, packers, strict=True):
            if quantizer is None:
                continue
            with exporting(slot.name, quantizer):
                codes, groups = codes_of(quantizer, tensor), quantizer._plan.transposed_groups
            packed.append((quantizer, codes))
            weights[slot.name] = Weight(codes, tuple(tensor.shape), groups)
            self._add(slot.name, codes)
            if groups is not None:
                view = {"shape": list(tensor.shape), "transposed_groups": groups}
                self.header["views"][slot.name] = view
        if not plain:
            name = slots[0].name
            weight = _restorable(weights[name], tensor, packed, self._storage)
            for part in "extremes", "original":
                if (values := getattr(weight, part)) is not None:
                    self._add(f"{name}:{part}", values)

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

        Raises:
            ValueError: An observer has seen no data, a tensor has no values, or a weight holds a
                NaN that has no code.
        """
        named, framework = self._models.stored_layers(model), self._models.framework
        contents = Contents(named, self._storage)
        if not contents.quantizers:
            raise ValueError("model holds no quantizer; call prepare first")
        framework.onload(named)
        called = calls(framework, self._models.named_layers(model))
        saving = _Saving(contents, self._storage, called)
        saving.add_tensors(DeployedModel(framework, named), weights_read(named))
        saving.add_quantizers()
        saving.add_extras()
        header = json.dumps(saving.header, separators=(",", ":"))
        _packed.write(path, saving.tensors, {"model": header})

    def load_packed(self, model: _Model, path: PathLike) -> _Model:
        """Loads a packed model in place, and returns it. It then evaluates to the saved one's bits.

        The model needs the saved one's quantizers, though it may lack those of packed weights and
        of gradients. Tensors that have no values yet, as on the meta device, get them.

        Raises:
            ValueError: The file is damaged, or does not fit. The model is then unchanged, as it is
                after any other error or Ctrl-C.
        """
        named = self._models.stored_layers(model)
        loading = Loading(path, Contents(named, self._storage), self._storage)
        with ExitStack() as undo:
            loading.run(undo)
            undo.pop_all()
        return model
