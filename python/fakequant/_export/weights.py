"""The public functions that make a weight's scales, or its rounded values, final."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from typing import Any, Generic, TypeVar

import numpy as np

from .. import _checks
from .._layers import pins
from .._layers.ranges import all_or_nothing, naming
from .._model.patterns import Named
from .._model.prepare import Models
from .._model.readers import weights_read
from .._model.rules import REPLACED
from .._model.sites import Row, table
from .._model.summary import calls
from .._tensors.arrays import Array, is_tensor, to_array
from .._tensors.functional import Quantized, quantize
from .._tensors.scales import Scales
from .deployed import DeployedModel, DeployedSite
from .storage import Contents, Slot, Storage, untie

_Model = TypeVar("_Model")
_Layer = TypeVar("_Layer")


def _weights(named: Named) -> dict[str, list[Row]]:
    found: dict[str, list[Row]] = {}
    for row in table(named):
        if row.layer is not None:
            found.setdefault(row.name, []).append(row)
    return found


def _completed(site: DeployedSite, given: Any) -> Scales:
    """What is not given follows from the weight, as in `quantize`."""
    if given is None:
        return Scales.of(site.codes().quantized)
    if isinstance(given, Quantized):
        if given.scheme != site.scheme:
            raise ValueError(f"its scheme is '{site.scheme}', got scales of '{given.scheme}'")
        given = Scales.of(given).given()
    if not isinstance(given, Mapping) or not given.keys() <= set(Scales._fields):
        expected = f"a Quantized, or a dict with some of {', '.join(Scales._fields)}"
        raise _checks.wrong_type(f"the scales of {site.row.name}", expected, given)
    given = {key: to_array(key, each) if is_tensor(each) else each for key, each in given.items()}
    with site.whole():
        weight = to_array("it", site.quantizer._viewed(site.row.weight().detach()))
        return Scales.of(quantize(weight, site.scheme, **given))


def _asked(weights: dict[str, list[Row]], scales: Any) -> Iterator[tuple[Row, Any]]:
    if not isinstance(scales, Mapping):
        raise _checks.wrong_type("scales", "a dict from names of weights to their scales", scales)
    for name, given in scales.items():
        if name not in weights:
            raise ValueError(f"the model has no quantized weight {name!r}; summary lists them")
        rows = weights[name]
        if rows[0].part is None or given is None:
            given = [given] * len(rows)
        if not isinstance(given, list | tuple) or len(given) != len(rows):
            raise ValueError(f"{name} holds {len(rows)} experts, and takes a list of that length")
        yield from zip(rows, given, strict=True)


def _check_groups(weights: dict[str, list[Row]]) -> None:
    """What a group shares is its tensor scale, if it has one, and else all."""

    def shared(quantizer: Any) -> list[Any]:
        own = pins.read(quantizer)
        parts = own if own.tensor_scale is None else [own.tensor_scale]
        return [None if each is None else each.tolist() for each in parts]

    for name, (row, *_) in weights.items():
        if any(shared(peer.quantizer) != shared(row.quantizer) for peer in row.quantizer._peers):
            raise ValueError(f"{name} shares its scales, so its group must be pinned as one")


class Weights(Generic[_Layer]):
    """The public functions, for one framework."""

    def __init__(self, models: Models[_Layer], storage: Storage) -> None:
        self._models, self._storage = models, storage

    def pin_scales(self, model: _Model, scales: Mapping[str, Any] | None = None) -> _Model:
        """Has weights keep exactly these scales in training, checkpoints and exports.

        `scales` maps a name such as "fc.weight" to a `Quantized`, to a dict of `quantize`'s scale
        keywords, or to None for the scales that it has now; for experts, to a list of those. The
        default is None for every weight. It returns the model, which after an error is unchanged.
        """
        named = self._models.stored_layers(model)
        weights, deployed = _weights(named), DeployedModel(self._models.framework, named)
        if not weights:
            raise ValueError("model holds no quantized weight; call prepare first")
        found = []
        for row, given in _asked(weights, dict.fromkeys(weights) if scales is None else scales):
            site = DeployedSite(deployed, row)
            with naming("pin", row.path):
                pins.check(site.scheme, completed := _completed(site, given))
            found.append((row.quantizer, completed))
        self._pin(weights, found)
        return model

    def unpin_scales(self, model: _Model) -> _Model:
        """Lets the scales of a model or one layer follow the weights again, and returns it."""
        weights = _weights(self._models.stored_layers(model))
        self._pin(weights, [(row.quantizer, Scales()) for rows in weights.values() for row in rows])
        return model

    def _pin(self, weights: dict[str, list[Row]], found: list[tuple[Any, Scales]]) -> None:
        with all_or_nothing(quantizer for quantizer, _ in found):
            for quantizer, scales in found:
                pins.write(quantizer, scales)
            _check_groups(weights)

    def unprepare(self, model: _Model, *, rounded: bool = False) -> _Model:
        """Undoes `prepare` in place, and returns the model. After an error it is unchanged.

        Its weights stay as they are now. With `rounded` they take the values that evaluation gives
        them, so that the plain model computes what it did with only its weights quantized.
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
        for name, rows in _weights(named).items():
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
        contents = Contents(self._models, named, storage)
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


def _rounded(deployed: DeployedModel, rows: list[Row]) -> Array:
    sites = [DeployedSite(deployed, row) for row in rows]
    with sites[0].whole(), naming("round", rows[0].name):
        parts = [
            site.codes().values() if site.quantizer.enabled else to_array("it", site.row.weight())
            for site in sites
        ]
    return parts[0] if rows[0].part is None else np.stack(parts, rows[0].part[0])
