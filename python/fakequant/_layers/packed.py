"""A whole model in a packed file."""

import json
import math
from collections.abc import Collection, Iterable
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from .. import _checks, _packed
from .._adapters import Tensor
from .._files import Array, PathLike
from .._functional import Quantized, dequantize
from .deployed import exporting, observed_scales, weight_codes, weight_quantizer
from .prepare import Models
from .quantizer import STORED, Quantizer, _from_matrix, find_quantizers
from .standalone import Standalone

_Model = TypeVar("_Model")
_Layer = TypeVar("_Layer")
_Shape = tuple[int, ...]


class Storage(Protocol):
    """How a framework's layers hold their tensors."""

    name: str

    def transient_buffers(self, layer: Any) -> Collection[str]:
        """Those that a checkpoint leaves out."""

    def tensor(self, values: Array) -> Tensor: ...

    def assign(self, target: Tensor, values: Tensor) -> None:
        """In place, and into the target's dtype."""

    def untie_weight(self, layer: Any) -> None:
        """Gives the layer a weight of its own."""


class _Saved(NamedTuple):
    """A tensor of the file, ready to be assigned."""

    values: Array
    # The tensor's own, if `values` is its view as a matrix.
    shape: _Shape
    transposed_groups: int
    was_packed: bool


def _join(layer: str, name: str) -> str:
    return f"{layer}.{name}" if layer else name


def _rounding(quantizer: Quantizer) -> dict[str, str]:
    return {"scheme": quantizer._plan.evaluation_scheme, "observer": quantizer._plan.observer}


def _decode(entry: Array | Quantized, view: Any) -> _Saved:
    if not isinstance(entry, Quantized):
        return _Saved(entry, entry.shape, 0, False)
    array = dequantize(entry)
    if view is None:
        return _Saved(array, array.shape, 0, True)
    shape = _packed.as_shape(view["shape"])
    groups = _checks.integer("transposed_groups", view["transposed_groups"], 0, 2**31)
    if len(shape) < 3 or math.prod(shape) != array.size or shape[0] % max(groups, 1):
        raise ValueError(f"codes of shape {array.shape} cannot have the view {view}")
    return _Saved(array, shape, groups, True)


def _check_names(kind: str, saved: Iterable[str], own: Iterable[str]) -> None:
    for side, lacked in ("model", set(saved) - set(own)), ("file", set(own) - set(saved)):
        if lacked:
            raise ValueError(f"the {side} lacks the {kind} {min(lacked)!r}")


def _state_shapes(name: str, quantizer: Quantizer, saved: dict[str, _Saved]) -> dict[str, _Shape]:
    """State that has no size yet takes the file's."""
    groups = quantizer._groups() or saved[_join(name, "count")].values.size
    return quantizer._state_shapes(groups)


def _check_tensors(
    saved: dict[str, _Saved], own: dict[str, Tensor], quantizers: dict[str, Quantizer]
) -> None:
    _check_names("tensor", saved, own)
    shapes = {name: tuple(tensor.shape) for name, tensor in own.items()}
    for name, quantizer in quantizers.items():
        if quantizer._observer != "dynamic":
            state = _state_shapes(name, quantizer, saved)
            shapes.update({_join(name, key): state[key] for key in STORED})
    for name, each in saved.items():
        dtype = _packed.dtype_name(name, own[name])
        if (each.values.dtype.name, each.shape) != (dtype, shapes[name]):
            raise ValueError(
                f"{name!r} is {each.values.dtype} of shape {each.shape} in the file, and "
                f"{dtype} of shape {shapes[name]} in the model"
            )


class PackedModels(Generic[_Layer]):
    """The public functions, for one framework."""

    def __init__(self, models: Models[_Layer], storage: Storage) -> None:
        self._models, self._storage = models, storage

    def _layers(self, model: object) -> dict[str, Any]:
        """Each under its first name."""
        unique: dict[int, tuple[str, Any]] = {}
        for name, layer in self._models.stored_layers(model):
            if isinstance(layer, Quantizer) and not isinstance(layer, Standalone):
                raise ValueError(f"{name} is a quanter, but a packed model must come from prepare")
            unique.setdefault(id(layer), (name, layer))
        return dict(unique.values())

    def _unpacked(
        self, layers: dict[str, Any], packed: dict[str, Any]
    ) -> tuple[dict[str, Tensor], dict[str, Quantizer]]:
        """The tensors and quantizers that a file holds beside the weights of `packed` layers."""
        replaced = {id(weight_quantizer(layer)) for layer in packed.values()}
        tensors: dict[int, tuple[str, Tensor]] = {}
        quantizers = {}
        for name, layer in layers.items():
            held = {**layer._parameters, **layer._buffers}
            if isinstance(layer, Quantizer):
                if id(layer) in replaced or layer._plan.role == "gradient":
                    continue
                quantizers[name] = layer
            transient = self._storage.transient_buffers(layer)
            for key, tensor in held.items():
                if not (tensor is None or key in transient or _join(name, key) in packed):
                    tensors.setdefault(id(tensor), (_join(name, key), tensor))
        return dict(tensors.values()), quantizers

    def save_packed(self, model: _Layer, path: PathLike) -> None:
        """Writes a prepared model to one safetensors file, whole or not at all.

        Quantized weights are stored as the packed codes that evaluation uses, activations as their
        ranges and scales, and other parameters and buffers as they are.

        Raises:
            ValueError: An observer has seen no data, or a weight holds a NaN that has no code.
        """
        layers = self._layers(model)
        has_run = any(each._has_run for each in find_quantizers(layers.items()).values())

        def is_used(quantizer: Quantizer) -> bool:
            # As in `summary`: a parent may read a layer's weight without calling it.
            return quantizer.enabled and (quantizer._has_run or not has_run)

        packed, views = {}, {}
        tensors: dict[str, Any] = {}
        for name, layer in layers.items():
            quantizer, key = weight_quantizer(layer), _join(name, "weight")
            # A weight that is computed on each call, as by weight_norm, is rounded on each call.
            if quantizer is not None and is_used(quantizer) and "weight" in layer._parameters:
                with exporting(key, quantizer):
                    packed[key], tensors[key] = layer, weight_codes(quantizer, layer.weight)
                if (groups := quantizer._plan.transposed_groups) is not None:
                    views[key] = {"shape": list(layer.weight.shape), "transposed_groups": groups}
        plain, quantizers = self._unpacked(layers, packed)
        described = {}
        for name, quantizer in quantizers.items():
            plan = quantizer._plan
            described[name] = {**_rounding(quantizer), "enabled": quantizer.enabled}
            if is_used(quantizer) and plan.observer != "dynamic" and plan.role != "weight":
                with exporting(name, quantizer):
                    scales = observed_scales(quantizer)
                tensors.update({f"{name}:{field}": each for field, each in scales.items()})
        header = {"framework": self._storage.name, "views": views, "quantizers": described}
        _packed.write(path, tensors | plain, {"model": json.dumps(header)})

    def _read(self, path: PathLike) -> tuple[dict[str, _Saved], dict[str, tuple[Any, bool]]]:
        """The model's tensors, and each quantizer's rounding and switch."""
        entries, metadata = _packed.read(path)
        if "model" not in metadata:
            raise ValueError(f"{path} holds tensors but no model; fakequant.load_packed reads it")
        with _packed.blaming(path):
            header = json.loads(metadata["model"])
            framework = header["framework"]
            described = {
                name: (
                    {key: each[key] for key in ("scheme", "observer")},
                    _checks.flag("enabled", each["enabled"]),
                )
                for name, each in header["quantizers"].items()
            }
            saved = {
                name: _decode(entry, header["views"].get(name))
                for name, entry in entries.items()
                # Activations' scales are for other readers: the observers' state implies them.
                if ":" not in name or name.rpartition(":")[0] not in described
            }
        if framework != self._storage.name:
            raise ValueError(f"{path} holds a {framework} model, whose layers have other layouts")
        return saved, described

    def load_packed(self, model: _Model, path: PathLike) -> _Model:
        """Loads a packed model in place, and returns it. It then evaluates to the saved one's bits.

        The model needs the same quantizers of activations. Packed weights take their rounded
        values, and their own quantizers, if the model has them, are turned off.

        Raises:
            ValueError: The file is damaged, or does not fit. The model is then unchanged.
        """
        layers = self._layers(model)
        saved, described = self._read(path)
        codes = {name for name, each in saved.items() if each.was_packed}
        packed = {
            _join(name, "weight"): layer
            for name, layer in layers.items()
            if _join(name, "weight") in codes and layer._parameters.get("weight") is not None
        }

        def targets() -> dict[str, Tensor]:
            weights = {key: layer.weight for key, layer in packed.items()}
            return self._unpacked(layers, packed)[0] | weights

        plain, quantizers = self._unpacked(layers, packed)
        try:
            _check_names("quantizer", described, quantizers)
            for name, quantizer in quantizers.items():
                if (theirs := described[name][0]) != (ours := _rounding(quantizer)):
                    raise ValueError(f"{name!r} has {theirs} in the file, and {ours} in the model")
            _check_tensors(saved, targets(), quantizers)
        except ValueError as error:
            raise ValueError(f"{path} does not fit the model: {error}") from None

        taken = set(map(id, plain.values()))
        for layer in packed.values():
            # Whatever shares the weight had it in float, or rounded in another way.
            if id(layer.weight) in taken:
                self._storage.untie_weight(layer)
            taken.add(id(layer.weight))
            if (replaced := weight_quantizer(layer)) is not None:
                replaced.enabled = False
        for name, quantizer in quantizers.items():
            quantizer.enabled = described[name][1]
            if quantizer._observer != "dynamic" and not quantizer._groups():
                quantizer._allocate(_state_shapes(name, quantizer, saved))
        # Found again, since untying and allocating make new tensors.
        for name, target in targets().items():
            values, shape, transposed_groups, _ = saved[name]
            if values.dtype.name == "bfloat16":
                values = values.astype("float32")  # The frameworks take no such array.
            if values.size:
                source = _from_matrix(self._storage.tensor(values), shape, transposed_groups)
                self._storage.assign(target, source)
        return model
