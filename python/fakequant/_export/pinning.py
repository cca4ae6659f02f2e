"""The public functions that make a weight's scales final."""

from collections.abc import Iterator, Mapping
from typing import Any, Generic, TypeVar

from .. import _checks
from .._layers import pins
from .._layers.ranges import all_or_nothing, naming
from .._model.prepare import Models
from .._model.sites import Row
from .._tensors.arrays import is_tensor, to_array
from .._tensors.functional import Quantized, quantize
from .._tensors.scales import Scales
from .deployed import DeployedModel, DeployedSite, weight_rows

_Model = TypeVar("_Model")
_Layer = TypeVar("_Layer")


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


def _pin(weights: dict[str, list[Row]], found: list[tuple[Any, Scales]]) -> None:
    def shared(quantizer: Any) -> list[Any]:
        return [each.tolist() for each in pins.read(quantizer).outermost().given().values()]

    with all_or_nothing(quantizer for quantizer, _ in found):
        for quantizer, scales in found:
            pins.write(quantizer, scales)
        for name, (row, *_) in weights.items():
            peers = row.quantizer._peers
            if any(shared(peer.quantizer) != shared(row.quantizer) for peer in peers):
                raise ValueError(f"{name} shares its scales, so its group must be pinned as one")


class Pinning(Generic[_Layer]):
    """The public functions, for one framework."""

    def __init__(self, models: Models[_Layer]) -> None:
        self._models = models

    def pin_scales(self, model: _Model, scales: Mapping[str, Any] | None = None) -> _Model:
        """Has weights keep exactly these scales in training, checkpoints and exports.

        `scales` maps a name such as "fc.weight" to a `Quantized`, to a dict of `quantize`'s scale
        keywords, or to None for the scales that it has now; for experts, to a list of those. The
        default is None for every weight. It returns the model, which after an error is unchanged.

        A `Quantized` has the scheme that `summary` shows. Weights that share a range are pinned
        together.
        """
        named = self._models.stored_layers(model)
        weights, deployed = weight_rows(named), DeployedModel(self._models.framework, named)
        if not weights:
            raise ValueError("model holds no quantized weight; call prepare first")
        found = []
        for row, given in _asked(weights, dict.fromkeys(weights) if scales is None else scales):
            site = DeployedSite(deployed, row)
            with naming("pin", row.path):
                pins.check(site.scheme, completed := _completed(site, given))
            found.append((row.quantizer, completed))
        _pin(weights, found)
        return model

    def unpin_scales(self, model: _Model) -> _Model:
        """Lets the scales of a model or one layer follow the weights again, and returns it."""
        weights = weight_rows(self._models.stored_layers(model))
        _pin(weights, [(row.quantizer, Scales()) for rows in weights.values() for row in rows])
        return model
