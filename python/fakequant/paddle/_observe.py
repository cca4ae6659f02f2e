"""The native observer on Paddle tensors."""

from __future__ import annotations

from paddle import Tensor

from ._plugin import run


def observe(
    x: Tensor, scheme: str, observer: str, mode: str, state: dict[str, Tensor]
) -> tuple[Tensor, Tensor]:
    options = f"scheme={scheme};observer={observer};mode={mode}"
    first, zero_point = run("track", options, False, x=x, **state)[:2]
    return first, zero_point


def fold(extremes: Tensor, observer: str, state: dict[str, Tensor]) -> None:
    run("fold", f"observer={observer}", False, extremes=extremes, **state)
