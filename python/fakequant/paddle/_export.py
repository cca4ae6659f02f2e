"""Saves a model that needs only Paddle."""

from __future__ import annotations

import copy
import errno
import inspect
import os
import re
import struct
import tempfile
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain, count
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from paddle import Tensor, nn
from paddle.nn.quant.format import LinearQuanterDequanter
from paddle.quantization import BaseObserver, BaseQuanter
from paddle.static import InputSpec

from .. import _checks
from .._graph.tracing import tensors_in
from .._io.files import PathLike, as_path, atomic_path
from .._model.examples import arguments
from .._model.patterns import Named
from .._model.targeting import sole_graph
from . import _engines
from ._compat import described_size, forget_failed_traces, not_to_static, old_ir, stored_parameters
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

    def __init__(self, model: nn.Layer, kept: list[int] | None) -> None:
        super().__init__()
        self.model, self._kept = model, kept
        self.eval()

    def forward(self, inputs: list[Any]) -> Any:
        return _chosen(self.model(*inputs), self._kept)


@not_to_static
def _chosen(outputs: Any, kept: list[int] | None) -> Any:
    if kept is None:
        return outputs
    tensors = list(tensors_in(outputs))
    if max(kept) >= len(tensors):
        raise ValueError(f"output_spec has {max(kept)}, but the model has {len(tensors)} outputs")
    return [tensors[each] for each in kept]


def _positions(output_spec: Any) -> list[int] | None:
    if output_spec is None:
        return None
    if not isinstance(output_spec, list | tuple) or not output_spec:
        expected = "None, or a list of positions among the model's outputs"
        raise _checks.wrong_type("output_spec", expected, output_spec)
    return [_checks.integer("each item of output_spec", each, 0, 2**31) for each in output_spec]


def _as_spec(value: Any) -> Any:
    if isinstance(value, Tensor | np.ndarray):
        return InputSpec(list(value.shape), value.dtype)
    return copy.copy(value) if isinstance(value, InputSpec) else value


def _named_specs(model: nn.Layer, input_spec: Sequence[Any]) -> list[Any]:
    """Gives each input a name of its own, since a graph takes two of one name for the same."""
    parameters = inspect.signature(PADDLE.inner_forward(model)).parameters.values()
    names = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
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
        named(each, names[n] if n < len(names) else "input") for n, each in enumerate(input_spec)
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
    if (stored := stored_parameters(graph)) is None:
        return False
    ends = list(_tensor_ends(weights)) if stored else []
    return not stored or (len(ends) == len(stored) and ends[-1] == weights.stat().st_size)


def _save(entry: _Entry, specs: list[Any], graph: Path) -> None:
    forget_failed_traces()
    try:
        paddle.jit.save(entry, str(graph.with_suffix("")), [specs])
    except ValueError:
        for layer in entry.sublayers():
            if isinstance(layer, Unconverted) and layer.reached:
                raise ValueError(layer.refusal) from None
        raise
    finally:
        forget_failed_traces()
    if not _is_whole(graph, graph.with_suffix(_WEIGHTS)):
        raise OSError(errno.EIO, "Paddle wrote only a part of the model. Is the disk full?")
    if _OUR_OPERATOR.search(graph.read_bytes()):
        raise ValueError(
            "the model calls one of fakequant's functions or operators itself, so it would "
            "need fakequant to load. Use a FakeQuantize layer there."
        )


def _rehearse(container: str, model: nn.Layer, example: Any) -> None:
    args, kwargs = arguments(PADDLE, model, example)
    call = inspect.signature(PADDLE.inner_forward(model)).bind(*args, **kwargs)
    if kwargs:
        call.apply_defaults()

    def save(graph: Path, needed: str) -> None:
        copied = copy.deepcopy(model)
        try:
            _save(_Entry(copied, None), _named_specs(copied, call.args), graph)
        except OSError:
            raise
        except Exception as error:
            cause = str(error).strip().splitlines()[-1].strip()
            raise ValueError(
                f"{needed} cannot trace this model, as shown above. {cause}"
            ) from error

    with tempfile.TemporaryDirectory() as folder:
        save(graph := Path(folder, "m.json"), "export needs jit.save, which")
        _engines.check_operators(graph, container)
        if container == "pdmodel":
            # Paddle has dropped many of its functions from the old IR, `matmul` among them.
            with old_ir():
                needed = "unlike 'onnxruntime', the target 'paddle' needs Paddle's old IR, which"
                save(graph.with_suffix(".pdmodel"), needed)


MODELS.rehearsals |= {each: partial(_rehearse, each) for each in ("onnx", "pdmodel")}


def _check_quantizers(named: Named) -> None:
    for name, layer in named:
        if isinstance(layer, LinearQuanterDequanter):
            raise ValueError(
                f"{name} comes from Paddle's converter, and is wrong once saved. Give "
                "fakequant.paddle.export the model as it was before that."
            )
    kinds = PaddleQuantizer, BaseObserver, Dequantize, QuantizeDequantize
    if not any(isinstance(layer, kinds) for _, layer in named):
        raise ValueError("model holds no quantizer; call prepare first")


def export(
    model: nn.Layer,
    path: PathLike,
    input_spec: Sequence[Any],
    *,
    output_spec: Sequence[int] | None = None,
) -> None:
    """Saves the model so that it runs without fakequant. It never changes.

    A model for ONNX Runtime needs a `path` that ends in .onnx. One for the target "paddle" becomes
    `path`.pdmodel and `path`.pdiparams. Any other is saved as `convert` makes it, in `path`.json
    and `path`.pdiparams. All files are replaced or none.

    `input_spec` lists an `InputSpec` or an example for each input, and `output_spec` the positions
    of the output tensors to keep.

    An input takes its spec's name, or else that of `forward`'s argument, with _1, _2... if it is
    taken. Positions count through lists and dicts. It needs eager mode, and for ONNX the extra
    `paddle-onnx`. Without a target, a weight is stored in one byte a value, or two above 8 bits;
    one that holds NaN or is computed stays in float32.

    Raises:
        ValueError: As for `convert`, for a layer that evaluation reaches.
        OSError: A file cannot be written whole.
    """
    check_eager()
    _check_quantizers(named := MODELS.stored_layers(model))
    if not isinstance(input_spec, list | tuple):
        raise _checks.wrong_type("input_spec", "a list of InputSpec or tensors", input_spec)
    prefix, kept, graph = as_path(path), _positions(output_spec), sole_graph(named)
    if os.fspath(path).endswith("/") or not prefix.name:
        raise ValueError(f"path must end in the files' name, as in 'folder/model', got {path!r}")
    suffix = f".{graph._target.container}" if graph else _GRAPH
    if (prefix.suffix.lower() == ".onnx") != (suffix == ".onnx"):
        raise ValueError(
            "a path ends in .onnx if, and only if, prepare was given the target 'onnxruntime', "
            f"got {path!r} for {f'the target {graph._target.name!r}' if graph else 'no target'}"
        )
    copied = copy.deepcopy(PADDLE.unwrapped(model))
    specs = _named_specs(copied, input_spec)
    if graph:
        write = partial(_engines.write, copied, partial(_save, _Entry(copied, kept), specs))
    else:
        copied = nn.Sequential(copied) if isinstance(copied, PaddleQuantizer) else copied
        replace_quantizers(copied, will_trace=True)
        _round_foreign_weights(copied)
        write = partial(_save, _Entry(copied, kept), specs)
    prefix.parent.mkdir(parents=True, exist_ok=True)
    whole = prefix if suffix == ".onnx" else str(prefix).removesuffix(suffix) + suffix
    with atomic_path(whole) as draft:
        write(draft)
