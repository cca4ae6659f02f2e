"""Checkpoints of Paddle's own QAT: `paddle.quantization.QAT` and `ImperativeQuantAware`."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import paddle
from paddle import nn

from .. import _checks
from .._layers import checkpoint
from .._layers.quantizer import Quantizer
from .._layers.ranges import naming
from .._model.sites import find_quantizers
from .._tensors.arrays import Array
from ._state import entry_array

# A moving average's range, sum of weights and weighted sum. A weight's abs-max has only the first.
QAT_ENTRIES = ("_scale", "_state", "_accum")
# Paddle's names for a quanter and ours, and the names of its wrappers around a layer.
_SYNONYMS = {
    "activation_quanter": "input_quantizer",
    "_fake_quant_input": "input_quantizer",
    "weight_quanter": "weight_quantizer",
    "_fake_quant_weight": "weight_quantizer",
    "_fake_quant_output": "quantized_output.quantizer",
    "_ma_output_scale": "quantized_output.quantizer",
    "_layer": "",
    "_observed": "",
}
_NAME_TABLE = "StructuredToParameterName@@"


def _plain(key: str) -> str:
    """The same for an entry, whoever has quantized the model."""
    return ".".join(filter(None, (_SYNONYMS.get(part, part) for part in key.split("."))))


def from_qat(quantizer: Quantizer, name: str, theirs: Mapping[str, Array]) -> dict[str, Array]:
    """Our entries for those of Paddle's quanter. `name` is the quantizer's in its model."""
    settings = quantizer._settings
    is_weight = _plain(name).endswith("weight_quantizer")
    is_dynamic = settings.observer_for("weight" if is_weight else "input") == "dynamic"
    if theirs.keys() != set(QAT_ENTRIES):
        if theirs.keys() != {"_scale"} or not is_weight:
            raise ValueError(f"the checkpoint has only its {' and '.join(theirs)}")
        if not is_dynamic:
            raise ValueError("Paddle's quanter kept no range: give it the 'dynamic' observer")
        return {checkpoint.HEADER: checkpoint.header(quantizer, "dynamic")}
    if is_dynamic:
        raise ValueError("Paddle's quanter kept a range: give it the 'moving_average' observer")
    if not (settings.has_one_group() and settings.scheme.symmetric):
        raise ValueError(
            f"Paddle's quanter kept one symmetric range, which does not suit '{settings.scheme}'"
        )
    range, count, history = (np.ravel(theirs[each]) for each in QAT_ENTRIES)
    entries = {"range": range, "count": count, "history": history[None], "share": count > 0}
    if not quantizer._knows_role:
        # The rank matters only to a channel axis.
        entries["role"] = np.array([1 if is_weight else 2, 0])
    return entries | {checkpoint.HEADER: checkpoint.header(quantizer, "moving_average")}


def _weight(like: paddle.Tensor, found: Any) -> paddle.Tensor:
    if found is None:
        raise ValueError("the checkpoint lacks it")
    if (shape := list(getattr(found, "shape", ()))) != like.shape:
        raise ValueError(f"it has shape {list(like.shape)}, and the checkpoint's {shape}")
    values = found if isinstance(found, paddle.Tensor) else paddle.to_tensor(found)
    return values.astype(like.dtype)


def load_qat(model: nn.Layer, state_dict: Mapping[str, Any]) -> None:
    """Loads the weights and ranges of a model that was trained with Paddle's own quanters.

    `model` is the same network, from `prepare` or with `Quanter`s. A checkpoint does not hold the
    bits or the `moving_rate`, so give those to them.

    - "channel_wise_abs_max" is "axis=out", or "axis=1" for a transposed convolution with groups. A
      weight's `FakeQuanterWithAbsMaxObserver` is `weight_observer="moving_average"`.
    - Plain "int8", other observers and quantizers from `outputs` start from Paddle's ranges too.
    - A global `QuantConfig` also rounds the inputs of layers such as `ReLU`. For its checkpoint,
      give the same config `Quanter`s with "moving_average"; `set_state_dict` then works too.
    - To go without an entry, such as PACT's `alpha`, delete it from the dict.

    Raises:
        ValueError: An entry is missing, left over or does not fit. The model is then unchanged.
    """
    if not isinstance(model, nn.Layer):
        raise _checks.wrong_type("model", "a paddle.nn.Layer", model)
    if not isinstance(state_dict, Mapping):
        raise _checks.wrong_type("state_dict", "a dict, as paddle.load gives", state_dict)
    if isinstance(model, paddle.DataParallel):
        (model,) = model.children()
    quantizers = find_quantizers(model.named_sublayers(include_self=True, remove_duplicate=False))
    # paddle.save adds this table of names, and only paddle.load takes it out again.
    names = [_checks.text("a key", key) for key in state_dict if key != _NAME_TABLE]
    # A quanter's entry comes before that of the observer which is wrapped around it.
    keys = {_plain(key): key for key in sorted(names, key=lambda key: "_ma_output" not in key)}
    state, given, unmatched = dict[str, Any](model.state_dict()), dict[int, Any](), []
    for key, own in state.items():
        if key.rpartition(".")[0] not in quantizers:
            with naming("load", key):
                state[key] = _weight(own, state_dict.get(keys.pop(_plain(key), "")))
    for name, quantizer in quantizers.items():
        found = {each: keys.pop(f"{_plain(name)}.{each}", None) for each in QAT_ENTRIES}
        theirs = {each: entry_array(state_dict[key]) for each, key in found.items() if key}
        if not theirs:
            if quantizer.enabled and not name.endswith("gradient_quantizer"):
                unmatched.append(name)
            continue
        with naming("load", name):
            entries = from_qat(quantizer, name, theirs)
            checkpoint.migrated(quantizer, entries)
            ranges = entries.get("range", np.zeros(0))
            if not np.array_equal(given.setdefault(id(quantizer), ranges), ranges):
                raise ValueError("the checkpoint gives the layers that share it different ranges")
        state |= {f"{name}.{each}": values for each, values in entries.items()}
    # Those observers round nothing.
    if left := [key for key in keys.values() if "_ma_output_scale." not in key]:
        is_wrapped = "._observer." in left[0]
        remedy = "Give the same QuantConfig Quanters" if is_wrapped else "Quantize the same tensors"
        raise ValueError(
            f"the model has no place for {left[0]}, and would compute other numbers. {remedy}, "
            f"or delete such entries ({len(left)} in all) to go without them."
        )
    if unmatched:
        warnings.warn(f"Paddle's model had no quanter for {', '.join(unmatched)}", stacklevel=2)
    model.set_state_dict(state)
