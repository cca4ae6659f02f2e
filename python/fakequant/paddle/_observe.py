"""The native observer on Paddle tensors, and what else a saved graph must stop doing."""

from __future__ import annotations

import paddle
from paddle import Tensor

from ._adapter import draw_seed
from ._plugin import run


def observe(
    x: Tensor, scheme: str, observer: str, mode: str, state: dict[str, Tensor]
) -> tuple[Tensor, Tensor]:
    options = f"scheme={scheme};observer={observer};mode={mode}"
    first, zero_point = run("track", options, False, x=x, **state)[:2]
    return first, zero_point


def fold(extremes: Tensor, observer: str, state: dict[str, Tensor]) -> None:
    run("fold", f"observer={observer}", False, extremes=extremes, **state)


def training_seed() -> Tensor | None:
    """A seed for stochastic rounding that a saved graph withholds, so as to round to nearest."""
    if paddle.in_dynamic_mode():
        return None
    return run("training_seed", "", False, seed=draw_seed().reshape([1]))[0]
