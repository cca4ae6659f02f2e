"""Keeps static graphs in step with the layers that they were built from.

`to_static` keeps a graph for each kind of input, and never asks whether the layers have changed.
The graphs of layers that change are dropped here, so the next call builds them anew.
"""

from __future__ import annotations

import gc
from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import paddle
from paddle import nn

from .._layers.quantizer import Quantizer
from ._compat import drop_graphs, is_read_by_program, is_tracing, was_traced

_Programs = WeakKeyDictionary[Any, WeakSet[Quantizer]]
# The quantizers in each program of to_static, and in each that the user built in static mode.
_TRACED: _Programs = WeakKeyDictionary()
_BUILT: _Programs = WeakKeyDictionary()


def note_trace(quantizer: Quantizer) -> None:
    """The quantizer is running while a static graph is built."""
    programs = _TRACED if is_tracing() else _BUILT
    programs.setdefault(paddle.static.default_main_program(), WeakSet()).add(quantizer)


def _holding(programs: _Programs, quantizer: Quantizer) -> list[Any]:
    return [program for program, quantizers in programs.items() if quantizer in quantizers]


def outdate(quantizer: Quantizer) -> None:
    """The quantizer is about to change in a way that its graphs would not follow."""
    if _holding(_BUILT, quantizer):
        gc.collect()  # The user may have let go of the program.
    if _holding(_BUILT, quantizer):
        raise ValueError(
            "this quantizer is in a static program, which would not follow the change. "
            "Make the change first, and then build the program."
        )
    if stale := _holding(_TRACED, quantizer):
        drop_graphs(lambda graph: any(graph.main_program is each for each in stale))
        for program in stale:
            del _TRACED[program]


def outdate_layers(named: Sequence[tuple[str, nn.Layer]]) -> None:
    """Some of these layers are about to gain or lose quantizers."""
    parameters: set[int] = set()
    for name, layer in named:
        own = layer.parameters(include_sublayers=False)
        parameters.update(map(id, own))
        if any(is_read_by_program(each) for each in own if not isinstance(each, paddle.Tensor)):
            raise ValueError(
                f"{name or 'the model'} is in a static program, which would not follow the change. "
                "Call prepare before the model is called."
            )
        if isinstance(layer, Quantizer):
            outdate(layer)

    def is_stale(graph: Any) -> bool:
        return not parameters or any(id(each) in parameters for each in graph.parameters[0])

    # The search takes time.
    may_be_traced = len(named) == 1 or any(was_traced(layer) for _, layer in named)
    drop_graphs(is_stale if may_be_traced else None)
