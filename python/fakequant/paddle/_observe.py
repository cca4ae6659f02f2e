"""The native observer on Paddle tensors, and what else a saved graph must stop doing."""

from __future__ import annotations

import paddle
from paddle import Tensor

from ._adapter import draw_seed
from ._compat import at_start_of_graph, in_dygraph_mode
from ._plugin import run


def _unless_saved() -> Tensor:
    """A zero in the graph that is being built, which becomes empty when that graph is saved."""
    # Saving turns `is_test` on only in the outermost block, and not under an `if` or a loop.
    with at_start_of_graph():
        return run("unless_saved", "", paddle.zeros([1], "int64"))[0]


def observe(
    x: Tensor, scheme: str, observer: str, mode: str, state: dict[str, Tensor]
) -> tuple[Tensor, Tensor]:
    options = f"scheme={scheme};observer={observer};mode={mode}"
    flag = None if mode == "evaluate" or in_dygraph_mode() else _unless_saved()
    first, zero_point = run("track", options, x, *state.values(), flag)[:2]
    return first, zero_point


def fold(extremes: Tensor, observer: str, state: dict[str, Tensor]) -> None:
    run("fold", f"observer={observer}", extremes, *state.values())


def training_seed() -> Tensor | None:
    """A seed for stochastic rounding that a saved graph withholds, so as to round to nearest."""
    return None if in_dygraph_mode() else draw_seed() + _unless_saved()
