"""Loads a packed file into a model."""

import dataclasses
import json
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np

from .. import _checks
from .._io import packed as _packed
from .._io.files import PathLike, version_of
from .._layers import checkpoint, pins
from .._layers.quantizer import PINNED, STORED, Quantizer
from .._layers.ranges import Ranges, all_or_nothing, clear, naming, start_from
from .._model.patterns import join
from .._model.summary import note_run
from .._scheme import Scheme, as_scheme
from .._tensors.arrays import Array, dtype_name
from .._tensors.functional import Quantized
from .._tensors.scales import Scales
from .deployed import DeployedModel, DeployedSite
from .packed_weight import Weight, plain_entry, rounding_of, weight_name
from .storage import Contents, Slot, Storage, untie


class _Described(NamedTuple):
    """A quantizer of the file."""

    scheme: Scheme
    # As from `rounding_of`.
    rounding: dict[str, Any]
    enabled: bool
    called: bool | None
    entries: dict[str, Array]


def _kind(entry: Array | Weight) -> tuple[str, tuple[int, ...]]:
    return entry.dtype.name, entry.shape


def _same(first: Array, second: Array) -> bool:
    return _kind(first) == _kind(second) and first.tobytes() == second.tobytes()


def _packed_by(entries: dict[str, Any], name: str) -> Quantized | None:
    """What the quantizer of this name gave, if that is packed."""
    weight = entries.get(weight_name(name) or "")
    if not isinstance(weight, Weight):
        return None
    index = name.rpartition(".")[2]
    return weight.parts[int(index) % len(weight.parts) if index.isdigit() else 0].quantized


def _is_gradients(quantizer: str) -> bool:
    return quantizer.endswith("gradient_quantizer")


def _described(entries: dict[str, Any], name: str, each: Any, version: int) -> _Described:
    for field in Scales._fields:
        # These are for other readers: the observer's state implies them.
        entries.pop(f"{name}:{field}", None)
    keys = () if each["observer"] == "dynamic" else STORED if version > 1 else STORED[:3]
    state = {key: plain_entry(entries, join(name, key)) for key in keys}
    for key, values in state.items():
        if values is None or values.dtype != np.float32:
            raise ValueError(f"it lacks {join(name, key)!r} in float32")
    scheme, called = as_scheme(each["scheme"]), None
    if version > 1:
        if state and not (np.isfinite(state["range"]) & (state["range"] >= 0)).all():
            raise ValueError(f"{join(name, 'range')!r} is negative or not finite")
        numbers = [_checks.integer("a header's item", n, 0, 2**23) for n in each["header"]]
        state[checkpoint.HEADER] = np.array(numbers, np.float32)
        called = None if each["called"] is None else _checks.flag("called", each["called"])
        is_pinned = checkpoint.read_header(state[checkpoint.HEADER])[1] is not None
        for field in pins.fields(scheme) if is_pinned else ():
            codes, key = _packed_by(entries, name), PINNED + field
            state[key] = getattr(codes, field) if codes else entries.pop(join(name, key))
    rounding = {"scheme": str(scheme), "observer": each["observer"]}
    rounding |= {"group": each["group"]} if "group" in each else {}
    return _Described(scheme, rounding, _checks.flag("enabled", each["enabled"]), called, state)


def _check_lacks(side: str, kind: str, names: Iterable[str], remedy: str = "") -> None:
    if lacked := list(names):
        raise ValueError(f"the {side} lacks the {kind} {min(lacked)!r}{remedy}")


class Loading:
    """Reads the file when it is made."""

    def __init__(
        self, path: PathLike, contents: Contents, deployed: DeployedModel, storage: Storage
    ) -> None:
        self._path, self._contents, self._storage = path, contents, storage
        self._deployed = deployed
        self._names = {id(each): name for name, each in contents.quantizers.items()}
        entries, metadata = _packed.read(path)
        if "model" not in metadata:
            raise ValueError(f"{path} holds tensors but no model; fakequant.load_packed reads it")
        self._version = version_of(metadata)
        with _packed.blaming(path):
            header = json.loads(metadata["model"])
            framework = header["framework"]
            for name, view in header["views"].items():
                entries[name] = Weight.taken(entries, name, view)
            for name in [name for name, each in entries.items() if isinstance(each, Quantized)]:
                entries[name] = Weight.taken(entries, name, None)
            for name, first in header.get("same", {}).items():
                entries[name] = entries[first]._replace(extremes=None, original=None)
            self._quantizers = {
                name: _described(entries, name, each, self._version)
                for name, each in header["quantizers"].items()
            }
            self._extras = {
                name.removesuffix(":extras"): entries.pop(name)
                for name, each in list(entries.items())
                if name.endswith(":extras") and not isinstance(each, Weight)
            }
        for alias, name in contents.aliases.items():
            if alias in entries and name not in entries:
                entries[name] = entries.pop(alias)  # Before version 3.
        self._tensors: dict[str, Any] = entries
        if framework != storage.name:
            raise ValueError(f"{path} holds a {framework} model, whose layers have other layouts")

    def run(self, undo: ExitStack) -> None:
        contents, storage = self._contents, self._storage
        for name, layer in contents.layers.items():
            with naming("load into", name or "the model"):
                storage.check_loadable(layer)
                if any(each.merged for each in getattr(layer, "_adapters", ())):
                    raise ValueError("its adapter is merged. Call unmerge_adapter first.")
        try:
            self._check_quantizers()
            self._check_tensors()
            for quantizer in contents.quantizers.values():
                storage.materialize(quantizer, undo)
            with all_or_nothing(contents.quantizers.values()):
                for name, quantizer in contents.quantizers.items():
                    self._restore(name, quantizer)
                for slots in contents.tensors:
                    self._fill(slots, undo)
                for slots in contents.tensors:
                    self._check_shared(slots[0])
                # Last, as in a checkpoint: a layer may combine them with its tensors.
                for name, dumped in self._extras.items():
                    with naming("load the extra state of", name or "the model"):
                        storage.load_extras(contents.layers[name], dumped, undo)
        except ValueError as error:
            raise ValueError(f"{self._path} does not fit the model: {error}") from None

    def _check_quantizers(self) -> None:
        own, saved = self._contents.quantizers, self._quantizers
        odd = [name for name in own.keys() ^ saved.keys() if not _packed_by(self._tensors, name)]
        needed = (n for n in odd if n in saved and saved[n].enabled and not _is_gradients(n))
        late = {name for name, each in own.items() if each._is_late and self._version < 3}
        unknown = (n for n in odd if n in own and not _is_gradients(n) and n not in late)
        remedy = "; prepare it as the saved model was"
        _check_lacks("model", "quantizer", needed, remedy)
        _check_lacks("file", "quantizer", unknown, remedy)

    def _check_tensors(self) -> None:
        contents, saved = self._contents, self._tensors
        names = {slot.name for slots in contents.tensors for slot in slots}
        _check_lacks("model", "tensor", saved.keys() - names)
        for slots in contents.tensors:
            # The float values are under one of their names.
            plain = [each.name for each in slots if not isinstance(saved.get(each.name), Weight)]
            _check_lacks("file", "tensor", () if saved.keys() & plain else plain)
        for name, slot in ((each.name, each) for slots in contents.tensors for each in slots):
            if name in saved:
                dtype, shape = _kind(saved[name])
                ours = dtype_name(slot.tensor), self._storage.shape(slot.tensor)
                if ours not in ((dtype, shape), (dtype, None)):
                    raise ValueError(
                        f"{name!r} is {dtype} of shape {shape} in the file, and {ours[0]} of shape "
                        f"{ours[1]} in the model"
                    )
        extras = {name for name, each in contents.extras.items() if each}
        _check_lacks("model", "extra state of", self._extras.keys() - extras)
        if self._version > 1:
            _check_lacks("file", "extra state of", extras - self._extras.keys())

    def _restore(self, name: str, quantizer: Quantizer) -> None:
        saved, codes = self._quantizers.get(name), _packed_by(self._tensors, name)
        if saved is None:
            if self._version == 1 and codes and not quantizer._peers:
                _start_from_scales(quantizer, codes)
            elif quantizer._plan.role != "gradient":
                quantizer.enabled = False
            return
        group = rounding_of(quantizer, self._names).get("group")
        is_alike = group == saved.rounding.get("group") and _can_round_as(quantizer, saved)
        if codes and not is_alike:
            # Its weight gets the rounded values, which it would round again.
            quantizer.enabled = False
            return
        with naming("load", name):
            new = checkpoint.migrated(quantizer, saved.entries, saved.scheme.symmetric)
            checkpoint.restore(quantizer, new._replace(enabled=saved.enabled))
        theirs, ours = dict(saved.rounding), rounding_of(quantizer, self._names)
        if self._version == 1 and quantizer._plan.transposed_groups and saved.scheme.block is None:
            # The channels of a grouped transposed convolution were those of another axis.
            theirs["scheme"] = str(dataclasses.replace(saved.scheme, axis=quantizer._plan.axis))
        if theirs != ours and quantizer._plan.role != "gradient":
            raise ValueError(
                f"{name!r} has {theirs} in the file, and {ours} in the model; prepare it as the "
                "saved model was"
            )
        if saved.called is not None:
            quantizer._has_run = saved.called
            note_run([quantizer])

    def _suits(self, slot: Slot, values: Array) -> bool:
        """Whether a packed layer with this weight computes what the saved one did."""
        weight: Weight = self._tensors[slot.name]
        if not slot.is_rounded:
            return _same(values, weight.values())
        if slot.group is not None:
            return True  # It can be checked only once its peers have their values.
        ours = Weight.of(slot, self._storage.tensor(values, slot.tensor))
        # In version 1 the quantizer may have any scheme.
        return ours.has_codes_of(weight) or (
            self._version == 1 and _same(ours.values(), weight.values())
        )

    def _check_shared(self, slot: Slot) -> None:
        weight = self._tensors.get(slot.name)
        if isinstance(weight, Weight) and slot.group is not None:
            ours = DeployedSite(self._deployed, slot.rows[0]).codes()
            if not weight.has_codes_of(Weight([ours])):
                raise ValueError(f"{slot.name!r} is damaged, or is tied only in the model")

    def _find(self, slots: list[Slot]) -> Array | None:
        options = self._tensors[slots[0].name].candidates(is_shared=slots[0].group is not None)
        return next((each for each in options if all(self._suits(s, each) for s in slots)), None)

    def _own_values(self, slot: Slot) -> Array:
        if (values := self._find([slot])) is not None:
            return values
        if self._version > 1 or not slot.rows:
            raise ValueError(f"{slot.name!r} is damaged, or is tied to a tensor only in the file")
        # Version 1 lacks what it would take to round this weight again.
        slot.rows[0].quantizer.enabled = False
        weight: Weight = self._tensors[slot.name]
        return weight.values()

    def _fill(self, slots: list[Slot], undo: ExitStack) -> None:
        saved = self._tensors
        packed = [each for each in slots if isinstance(saved.get(each.name), Weight)]
        plain = [each.name for each in slots if isinstance(saved.get(each.name), np.ndarray)]
        if plain:
            values = saved[plain[0]]
            for name in plain[1:]:
                if not _same(values, saved[name]):
                    raise ValueError(f"{plain[0]!r} and {name!r} are tied only in the model")
        elif len(packed) > 1 and (values := self._find(packed)) is not None:
            packed = []
        else:
            values = self._own_values(packed.pop(0))
        for slot in packed:
            if not self._suits(slot, values):
                # It has no quantizer to round what the others need in float.
                untie(self._storage, [slot], self._own_values(slot), undo)
                slots = [each for each in slots if each is not slot]
        with naming("load", slots[0].name):
            self._storage.assign(slots, values, undo)


def _can_round_as(quantizer: Quantizer, saved: _Described) -> bool:
    """Once it has the file's symmetry, and holds a calibrated range if the file's did."""
    settings = quantizer._settings.with_symmetry(saved.scheme.symmetric)
    plans = (
        settings.replan(quantizer._plan, quantizer._for_paddle, held) for held in (False, True)
    )
    theirs = str(saved.scheme), saved.rounding["observer"]
    return any((each.evaluation_scheme, each.observer) == theirs for each in plans)


def _start_from_scales(quantizer: Quantizer, q: Quantized) -> None:
    """Version 1 has no state for the quantizer of a packed weight."""
    checkpoint.restore(quantizer, checkpoint.migrated(quantizer, {}, q.scheme.symmetric))
    if not quantizer._keeps_range():
        return
    clear(quantizer)
    if quantizer._plan.given == "range" and q.scheme.symmetric and q.tensor_scale is None:
        ranges = q.scale * q.scheme._native.format.max if q.range is None else q.range
        ranges = checkpoint.for_each_group(quantizer, np.ravel(ranges))
        if len(ranges) == quantizer._groups() and np.isfinite(ranges).all():
            start_from(quantizer, Ranges(ranges, np.ones(len(ranges), bool)))
