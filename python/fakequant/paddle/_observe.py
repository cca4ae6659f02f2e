"""The native observer on Paddle tensors, and what else a saved graph must stop doing."""

from __future__ import annotations

import paddle
from paddle import Tensor
from paddle.base import core
from paddle.base.framework import in_dygraph_mode

from ._adapter import draw_seed
from ._plugin import run


def _unless_saved() -> Tensor:
    """A zero in the graph that is being built, which becomes empty when that graph is saved."""
    point = core.pir.get_current_insertion_point()
    # Saving turns `is_test` on only in the outermost block, and not under an `if` or a loop.
    core.pir.set_insertion_point(paddle.static.default_main_program().global_block().ops[0])
    try:
        return run("unless_saved", "", False, x=paddle.zeros([1], "int64"))[0]
    finally:
        core.pir.set_insertion_point(point)


def observe(
    x: Tensor, scheme: str, observer: str, mode: str, state: dict[str, Tensor]
) -> tuple[Tensor, Tensor]:
    options = f"scheme={scheme};observer={observer};mode={mode}"
    flag = None if mode == "evaluate" or in_dygraph_mode() else _unless_saved()
    first, zero_point = run("track", options, False, x=x, **state, unless_saved=flag)[:2]
    return first, zero_point


def fold(extremes: Tensor, observer: str, state: dict[str, Tensor]) -> None:
    run("fold", f"observer={observer}", False, extremes=extremes, **state)


def training_seed() -> Tensor | None:
    """A seed for stochastic rounding that a saved graph withholds, so as to round to nearest."""
    return None if in_dygraph_mode() else draw_seed() + _unless_saved()
