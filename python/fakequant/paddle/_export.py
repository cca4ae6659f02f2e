"""Saves a model that needs only Paddle."""

from __future__ import annotations

import copy
import errno
import inspect
import json
import os
import re
import struct
from collections.abc import Iterator, Sequence
from itertools import chain, count
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from paddle import Tensor, nn
from paddle.nn.quant.format import LinearQuanterDequanter
from paddle.quantization import BaseQuanter
from paddle.static import InputSpec

from .. import _checks
from .._io.files import PathLike, as_path, atomic_path
from ._compat import described_size, forget_failed_traces, stored_parameters
from ._convert import check_eager, replace_quantizers, weight_name
from ._layers import PaddleQuantizer
from ._prepare import MODELS, PADDLE
from ._stock import Dequantize, QuantizeDequantize, Unconverted, frozen_parameter

_GRAPH, _WEIGHTS = ".json", ".pdiparams"
# A graph names an operator after the number of its dialect.
_OUR_OPERATOR = re.compile(rb'"#":"\d+\.fakequant_')
# Before each tensor's description: a version, no levels of detail, a version, and its length.
_HEADER = struct.Struct("=IQIi")


class _Entry(nn.Layer):
    """Calls the model as a user would. jit.save passes over some hooks, and refuses *args."""

    def __init__(self, model: nn.Layer) -> None:
        super().__init__()
        self.model = model

    def forward(self, inputs: list[Any]) -> Any:
        return self.model(*inputs)


def _as_spec(value: Any) -> Any:
    if isinstance(value, Tensor | np.ndarray):
        return InputSpec(list(value.shape), value.dtype)
    return copy.copy(value) if isinstance(value, InputSpec) else value


def _named_specs(model: nn.Layer, input_spec: Sequence[Any]) -> list[Any]:
    """Gives each input a name of its own, since a graph takes two of one name for the same."""
    parameters = inspect.signature(PADDLE.inner_forward(model)).parameters.values()
    arguments = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    taken: set[str] = set()

    def named(value: Any, name: str) -> Any:
        if isinstance(value, dict):
            return {key: named(each, str(key)) for key, each in value.items()}
        if isinstance(value, list | tuple):
            items = [named(each, f"{name}_{n}") for n, each in enumerate(value)]
            return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
        spec = _as_spec(value)
        if isinstance(spec, InputSpec):
            stem = spec.name or name
            choices = chain([stem], (f"{stem}_{n}" for n in count(1)))
            spec.name = next(each for each in choices if each not in taken)
            taken.add(spec.name)
        return spec

    return [
        named(each, arguments[n] if n < len(arguments) else "input")
        for n, each in enumerate(input_spec)
    ]


def _round_foreign_weights(model: nn.Layer) -> None:
    """Rounds them once and for all: the predictor fails to fold Paddle's quanter of a weight."""
    for parent in model.sublayers(include_self=True):
        for name, child in list(parent.named_children()):
            if isinstance(child, BaseQuanter) and (held := weight_name(parent, name)):
                setattr(parent, held, frozen_parameter(child(getattr(parent, held))))
                setattr(parent, name, nn.Identity())


def _tensor_ends(weights: Path) -> Iterator[int]:
    """Where each tensor of the file ends, going by its header."""
    with weights.open("rb") as file:
        while len(header := file.read(_HEADER.size)) == _HEADER.size:
            length = _HEADER.unpack(header)[-1]
            if len(text := file.read(length)) < length:
                return
            yield file.seek(described_size(text), os.SEEK_CUR)


def _is_whole(graph: Path, weights: Path) -> bool:
    """Paddle's writers report no error, and its reader misses a last tensor that is cut short."""
    try:
        json.loads(graph.read_bytes())
    except ValueError:
        return False
    if not (stored := stored_parameters(str(graph))):
        return True
    ends = list(_tensor_ends(weights))
    return len(ends) == len(stored) and ends[-1] == weights.stat().st_size


def _save(model: nn.Layer, prefix: str, specs: list[Any]) -> None:
    forget_failed_traces()
    try:
        paddle.jit.save(_Entry(model).eval(), prefix, [specs])
    except ValueError:
        for layer in model.sublayers():
            if isinstance(layer, Unconverted) and layer.reached:
                raise ValueError(layer.refusal) from None
        raise
    finally:
        forget_failed_traces()
    graph = Path(prefix + _GRAPH)
    if not _is_whole(graph, Path(prefix + _WEIGHTS)):
        raise OSError(errno.EIO, "Paddle wrote only a part of the model. Is the disk full?")
    if _OUR_OPERATOR.search(graph.read_bytes()):
        raise ValueError(
            "the model calls one of fakequant's functions or operators itself, so it would "
            "need fakequant to load. Use a FakeQuantize layer there."
        )


def export(model: nn.Layer, path: PathLike, input_spec: Sequence[Any]) -> None:
    """Saves what `convert` makes of the model, as `path`.json and `path`.pdiparams.

    `paddle.jit.load(path)` and `paddle.inference` then run it without fakequant. Weights of up to 8
    bits take a byte each. `input_spec` lists an `InputSpec` or an example for each input. Both
    files are replaced or neither, and the model never changes.

    Raises:
        ValueError: As for `convert`, for a layer that evaluation reaches.
        OSError: A file cannot be written whole.
    """
    check_eager()
    named = MODELS.stored_layers(model)
    for name, layer in named:
        if isinstance(layer, LinearQuanterDequanter):
            raise ValueError(
                f"{name} comes from Paddle's converter, and is wrong once saved. Give "
                "fakequant.paddle.export the model as it was before that."
            )
    kinds = PaddleQuantizer, Dequantize, QuantizeDequantize
    if not any(isinstance(layer, kinds) for _, layer in named):
        raise ValueError("model holds no quantizer; call prepare first")
    if not isinstance(input_spec, list | tuple):
        raise _checks.wrong_type("input_spec", "a list of InputSpec or tensors", input_spec)
    prefix = as_path(path)
    if os.fspath(path).endswith("/") or not prefix.name:
        raise ValueError(f"path must end in the files' name, as in 'folder/model', got {path!r}")
    converted = copy.deepcopy(PADDLE.unwrapped(model))
    specs = _named_specs(converted, input_spec)
    if isinstance(converted, PaddleQuantizer):
        converted = nn.Sequential(converted)
    replace_quantizers(converted, will_trace=True)
    _round_foreign_weights(converted)
    prefix.parent.mkdir(parents=True, exist_ok=True)
    with atomic_path(str(prefix).removesuffix(_GRAPH) + _GRAPH) as graph:
        _save(converted, str(graph).removesuffix(_GRAPH), specs)
