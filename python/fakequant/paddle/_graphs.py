"""Keeps static graphs in step with the layers that they were built from.

`to_static` keeps a graph for each kind of input, and never asks whether the layers have changed.
The graphs of layers that change are dropped here, so the next call builds them anew.
"""

from __future__ import annotations

import gc
from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import paddle
from paddle import nn
from paddle.base.dygraph.base import in_to_static_mode
from paddle.jit.dy2static.program_translator import ProgramCache
from paddle.jit.sot.opcode_translator.executor.executor_cache import OpcodeExecutorCache
from paddle.jit.sot.symbolic.compile_cache import CompileSIRCache

from .._layers.quantizer import Quantizer

_Programs = WeakKeyDictionary[Any, WeakSet[Quantizer]]
# The quantizers in each program of to_static, and in each that the user built in static mode.
_TRACED: _Programs = WeakKeyDictionary()
_BUILT: _Programs = WeakKeyDictionary()


def note_trace(quantizer: Quantizer) -> None:
    """The quantizer is running while a static graph is built."""
    programs = _TRACED if in_to_static_mode() else _BUILT
    programs.setdefault(paddle.static.default_main_program(), WeakSet()).add(quantizer)


def _holding(programs: _Programs, quantizer: Quantizer) -> list[Any]:
    return [program for program, quantizers in programs.items() if quantizer in quantizers]


def _drop_partial_graphs() -> None:
    """Those of full_graph=False, which Paddle keeps by code object and not by model."""
    OpcodeExecutorCache().clear()
    CompileSIRCache().clear()


def _drop_full_graphs(is_stale: Callable[[Any], bool]) -> None:
    # A layer does not know the functions that call it, but every cache refers to its class.
    for cache in gc.get_referrers(ProgramCache):
        if type(cache) is ProgramCache and any(map(is_stale, cache.concrete_programs())):
            # Under a key that no call has. With an empty cache, jit.save would need input_spec.
            latest = next(reversed(cache._caches.values()))
            cache.clear()
            cache._caches[None] = latest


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
        _drop_partial_graphs()
        _drop_full_graphs(lambda graph: any(graph.main_program is each for each in stale))
        for program in stale:
            del _TRACED[program]


def outdate_layers(named: Sequence[tuple[str, nn.Layer]]) -> None:
    """Some of these layers are about to gain or lose quantizers."""
    parameters: set[int] = set()
    for name, layer in named:
        own = layer.parameters(include_sublayers=False)
        parameters.update(map(id, own))
        if not all(each.use_empty() for each in own if not isinstance(each, paddle.Tensor)):
            raise ValueError(
                f"{name or 'the model'} is in a static program, which would not follow the change. "
                "Call prepare before the model is called."
            )
        if isinstance(layer, Quantizer):
            outdate(layer)
    _drop_partial_graphs()
    # The search takes time, and tracing leaves one of these marks on a model or its sublayers.
    if len(named) == 1 or any(layer._built or layer._original_funcs for _, layer in named):
        _drop_full_graphs(
            lambda graph: (
                not parameters or any(id(each) in parameters for each in graph.parameters[0])
            )
        )
