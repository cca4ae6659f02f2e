"""Saves a model that needs only Paddle."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import paddle
from paddle import nn

from .. import _checks
from .._files import PathLike, as_path
from .._layers.deployed import atomic_files
from .._layers.prepared import Prepared
from ._convert import convert
from ._layers import PaddleQuantizer
from ._prepare import MODELS, PADDLE
from ._stock import Dequantize, QuantizeDequantize

_GRAPH = ".json"
# A graph names an operator after the number of its dialect.
_OUR_OPERATOR = re.compile(rb'"#":"\d+\.fakequant_')


def export(model: nn.Layer, path: PathLike, input_spec: Sequence[Any]) -> None:
    """Saves what `convert` makes of the model, as `path`.json and `path`.pdiparams.

    `paddle.jit.load(path)` and `paddle.inference` then run it without fakequant. Weights of up to 8
    bits take a byte each. `input_spec` lists an `InputSpec` or an example for each input.

    Raises:
        ValueError: As for `convert`. No file is then written. The model never changes.
    """
    kinds = PaddleQuantizer, Dequantize, QuantizeDequantize
    if not any(isinstance(layer, kinds) for _, layer in MODELS.named_layers(model)):
        raise ValueError("model holds no quantizer; call prepare first")
    if not isinstance(input_spec, list | tuple):
        raise _checks.wrong_type("input_spec", "a list of InputSpec or tensors", input_spec)
    prefix = as_path(path)
    if str(path).endswith("/") or not prefix.name:
        raise ValueError(f"path must end in the files' name, as in 'folder/model', got {path!r}")
    converted: nn.Layer = convert(PADDLE.unwrapped(model))
    if isinstance(converted, Prepared):
        # jit.save cannot match inputs to its forward, which takes *args.
        converted = nn.Sequential(converted)
    prefix.parent.mkdir(parents=True, exist_ok=True)
    with atomic_files(str(prefix).removesuffix(_GRAPH) + _GRAPH) as graph:
        paddle.jit.save(converted, str(graph).removesuffix(_GRAPH), list(input_spec))
        if _OUR_OPERATOR.search(graph.read_bytes()):
            raise ValueError(
                "the model calls one of fakequant's functions or operators itself, so it would "
                "need fakequant to load. Use a FakeQuantize layer there."
            )
