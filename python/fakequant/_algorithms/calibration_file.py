"""Saves and loads a model's ranges. docs/files.md gives the file's layout."""

import json

import numpy as np

from .._graph.biases import SHIFTS, check_shifts, set_shifts
from .._graph.runtime import graphs_in
from .._io.files import PathLike, load_tensors, save_tensors
from .._layers.checkpoint import for_each_group
from .._layers.quantizer import Quantizer
from .._layers.ranges import (
    Ranges,
    all_or_nothing,
    clear,
    naming,
    ranges_of,
    start_from,
)
from .._model.patterns import Named
from .._model.sites import distinct, with_state
from .._scheme import as_scheme
from .._tensors.arrays import Array, to_array

# Version 2 adds `held`, and version 3 a graph's `bias_shifts`.
_KIND, _VERSION = "calibration", 3


def _key(layer: str, part: str) -> str:
    return f"{layer}.{part}" if layer else part


def save(named_layers: Named, path: PathLike) -> None:
    tensors, schemes, has_data, version = {}, {}, False, 1
    for name, quantizer in with_state(named_layers).items():
        state = quantizer._read_state()
        ranges = ranges_of(quantizer._observer, state)
        tensors[_key(name, "range")], tensors[_key(name, "seen")] = ranges
        if "role" in state:
            tensors[_key(name, "role")] = state["role"]
        if quantizer._held:
            tensors[_key(name, "held")], version = np.array([True]), 2
        # Before any axis is resolved, which is the same in both frameworks.
        schemes[name] = str(quantizer._settings.scheme)
        has_data |= bool(ranges.seen.any())
    if not has_data:
        raise ValueError(
            "nothing to save: every quantizer is dynamic or has seen no data; call calibrate first"
        )
    for name, graph in graphs_in(named_layers).items():
        tensors[_key(name, SHIFTS)], version = to_array(SHIFTS, graph.bias_shifts), 3
    metadata = {"schemes": json.dumps(schemes), "layers": "all"}
    save_tensors(path, _KIND, version, tensors, metadata)


def _schemes(path: PathLike, metadata: dict[str, str]) -> dict[str, str]:
    try:
        schemes = json.loads(metadata.get("schemes", ""))
    except (ValueError, RecursionError):
        schemes = None
    if not isinstance(schemes, dict) or not all(isinstance(each, str) for each in schemes.values()):
        raise ValueError(f"{path} is damaged: its list of layers and schemes cannot be read")
    return schemes


def _take(tensors: dict[str, Array], key: str, dtype: type, rank: int) -> Array:
    if key not in tensors:
        raise ValueError(f"the file lacks {key!r}")
    found = tensors.pop(key)
    if found.dtype != dtype or found.ndim != rank:
        raise ValueError(
            f"{key!r} must be {np.dtype(dtype)} of rank {rank}, got {found.dtype} of shape "
            f"{found.shape}"
        )
    return found


def _load_layer(name: str, quantizer: Quantizer, scheme: str, tensors: dict[str, Array]) -> None:
    wanted = quantizer._settings.scheme
    if not scheme.isascii() or not quantizer._settings.matches(scheme):
        raise ValueError(f"its scheme is '{wanted}', and the file's is {scheme!a}")
    if as_scheme(scheme) != wanted:
        wanted = as_scheme(scheme)
        quantizer._outdate()
        quantizer._replan(quantizer._settings.with_symmetry(wanted.symmetric))
    is_held = (
        _key(name, "held") in tensors and _take(tensors, _key(name, "held"), np.bool_, 1).any()
    )
    quantizer._hold(bool(is_held))
    if quantizer._observer == "dynamic":
        raise ValueError("the file has ranges for it, where the model keeps none")
    if _key(name, "role") in tensors:
        quantizer._take_role(_take(tensors, _key(name, "role"), np.int64, 1))
    seen = _take(tensors, _key(name, "seen"), np.bool_, 1)
    extremes = _take(tensors, _key(name, "range"), np.float32, 1 if wanted.symmetric else 2)
    seen, extremes = for_each_group(quantizer, seen), for_each_group(quantizer, extremes)
    groups = quantizer._groups() or len(seen)
    if len(seen) not in (0, groups):
        raise ValueError(f"it has {groups} ranges, and the file has {len(seen)}")
    shape = quantizer._state_shapes(len(seen))["range"]
    if extremes.shape != shape:
        raise ValueError(f"the file's range must have shape {shape}, got {extremes.shape}")
    if not (np.isfinite(extremes) & (extremes >= 0)).all():
        raise ValueError("the file has a range that is negative or not finite")
    if len(seen):
        quantizer._hold(quantizer._holds(bool(is_held)))
        start_from(quantizer, Ranges(extremes, seen))
    else:
        clear(quantizer)


def load(named_layers: Named, path: PathLike) -> None:
    tensors, metadata = load_tensors(path, _KIND, _VERSION)
    schemes = _schemes(path, metadata)
    # A dynamic weight has state only while it holds a calibrated range.
    everyone = distinct(named_layers)
    quantizers = {
        name: each
        for name, each in everyone.items()
        if each._observer_if(held=name in schemes) != "dynamic"
    }
    # A file from before `prepare` covered these layers is of a model that had them in float.
    late = {name for name, each in everyone.items() if each._is_late and "layers" not in metadata}
    in_float = late if late & quantizers.keys() and late.isdisjoint(schemes) else set()
    quantizers = {name: each for name, each in quantizers.items() if name not in in_float}
    faults = [f"has no ranges for {name!r}" for name in quantizers if name not in schemes][:1]
    for name in [name for name in schemes if name not in quantizers][:1]:
        faults.append(f"has ranges for {name!r}, where the model keeps none")
    if faults:
        raise ValueError(f"{path} does not fit the model: it {', and '.join(faults)}")
    with all_or_nothing(everyone.values()):
        for name in everyone.keys() - quantizers.keys():
            everyone[name]._hold(False)
            everyone[name].enabled &= name not in in_float
        for name, quantizer in quantizers.items():
            with naming(f"load {path} into", name):
                _load_layer(name, quantizer, schemes[name], tensors)
        shifts = {}
        for name, graph in graphs_in(named_layers).items():
            with naming(f"load {path} into", name or "the model"):
                shifts[graph] = _take(tensors, _key(name, SHIFTS), np.float32, 1).copy()
                check_shifts(graph, shifts[graph])
        if tensors:
            raise ValueError(f"{path} is damaged: {min(tensors)!r} belongs to no layer")
        for graph, values in shifts.items():
            set_shifts(graph, values)
