"""The native observer on Paddle tensors, and what else a saved graph must stop doing."""

from __future__ import annotations

from typing import Any

import paddle
from paddle import Tensor

from .._layers.settings import Plan
from ._adapter import draw_seed
from ._compat import at_start_of_graph, in_dygraph_mode
from ._masks import clipping_gradient
from ._plugin import compiled, needs_grad, passing_gradient, run


def _unless_saved() -> Tensor:
    """A zero in the graph that is being built, which becomes empty when that graph is saved."""
    # Saving turns `is_test` on only in the outermost block, and not under an `if` or a loop.
    with at_start_of_graph():
        return run("unless_saved", "", paddle.zeros([1], "int64"))[0]


def _options(scheme: str, observer: str, mode: str, estimator: str | None = None) -> str:
    options = f"scheme={scheme};observer={observer};mode={mode}"
    return options if estimator is None else f"{options};estimator={estimator}"


def observe(
    x: Tensor, scheme: str, observer: str, mode: str, state: dict[str, Tensor]
) -> tuple[Tensor, Tensor]:
    options = _options(scheme, observer, mode)
    flag = None if mode == "evaluate" or in_dygraph_mode() else _unless_saved()
    first, zero_point = run("track", options, x, *state.values(), flag)[:2]
    return first, zero_point


def observe_sampled(
    x: Tensor, scheme: str, observer: str, mode: str, state: dict[str, Tensor]
) -> tuple[tuple[Tensor, Tensor], Any]:
    """For an eager call. It also gives a hash of x."""
    options = _options(scheme, observer, mode)
    first, zero_point, sample = compiled.execute("track_sampled", options, x, *state.values())
    return (first, zero_point), _hash(x, sample)


def _hash(x: Tensor, sample: Tensor) -> Any:
    """On the host, one that tells sparse tensors apart too."""
    return sample if (fingerprint := compiled.fingerprint(x)) is None else fingerprint


def _run_rounding(name: str, x: Tensor, plan: Plan, rule: str, mode: str, state: Any) -> list[Any]:
    """The operator's last two outputs, its values and mask, become one tensor with a gradient."""
    is_tracked = needs_grad(x)
    estimator = plan.estimator if is_tracked else "identity"
    options = _options(plan.evaluation_scheme, rule, mode, estimator)
    *others, y, mask = compiled.execute(name, options, x, *state.values())
    if is_tracked:
        y = clipping_gradient(x, y, mask) if estimator == "clipped" else passing_gradient(x, y)
    return [*others, y]


def observe_and_round(
    x: Tensor, plan: Plan, rule: str, mode: str, state: dict[str, Tensor]
) -> tuple[Tensor, tuple[Tensor, Tensor], Any]:
    """As `observe_sampled`, after x as those scales round it."""
    first, zero_point, sample, y = _run_rounding("track_and_round", x, plan, rule, mode, state)
    return y, (first, zero_point), _hash(x, sample)


def recall(x: Tensor, plan: Plan, rule: str, state: dict[str, Tensor]) -> Any:
    """Rounds x by a state whose groups have all seen data."""
    return _run_rounding("recall", x, plan, rule, "evaluate", state)[0]


def fold(extremes: Tensor, observer: str, state: dict[str, Tensor]) -> None:
    run("fold", f"observer={observer}", extremes, *state.values())


def training_seed() -> Tensor | None:
    """A seed for stochastic rounding that a saved graph withholds, so as to round to nearest."""
    return None if in_dygraph_mode() else draw_seed() + _unless_saved()
