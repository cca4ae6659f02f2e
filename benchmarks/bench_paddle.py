"""Time fakequant's Paddle operators against the built-in ones, both called from Python."""

from __future__ import annotations

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import fakequant as fq
import paddle
from fakequant.paddle import ops
from paddle import _C_ops, _legacy_C_ops

SHAPES = [(64, 1024), (256, 1024), (1024, 1024), (4096, 4096)]
HEADLINE_SHAPE = (256, 1024)
ROUNDS = 3

Call = Callable[[], Any]


def cases(x: paddle.Tensor) -> dict[str, tuple[Call, Call]]:
    """Our call and Paddle's, for each of the twelve operators."""
    one, zero = paddle.ones([1]), paddle.zeros([1])
    scale, row_scales = x.abs().max().reshape([1]), x.abs().max(1)
    average = (scale, one, one, 0.9, 8, False, 1)
    arguments = {
        "fake_quantize_abs_max": (8, 1),
        "fake_quantize_dequantize_abs_max": (8, 1),
        "fake_channel_wise_quantize_abs_max": (8, 1, 0, False),
        "fake_channel_wise_quantize_dequantize_abs_max": (8, 1, 1),
        "fake_quantize_moving_average_abs_max": average,
        "fake_quantize_dequantize_moving_average_abs_max": average,
        "fake_quantize_range_abs_max": (scale, paddle.zeros([1], "int64"), 10000, 8, False, 1),
        "fake_dequantize_max_abs": (scale, 127.0),
        "fake_channel_wise_dequantize_max_abs": ([row_scales], [8], 0, 1),
    }
    calls: dict[str, tuple[Call, Call]] = {
        name: (partial(getattr(ops, name), x, *rest), partial(getattr(_C_ops, name), x, *rest))
        for name, rest in arguments.items()
    }

    # Eager code reaches the other three through the legacy interface.
    def builtin_scale() -> Any:
        outputs = [paddle.Tensor() for _ in range(4)]
        return _legacy_C_ops.moving_average_abs_max_scale(x, one, one, *outputs)

    calls["moving_average_abs_max_scale"] = (
        partial(ops.moving_average_abs_max_scale, x, one, one),
        builtin_scale,
    )
    for name in "quantize_linear", "dequantize_linear":
        calls[name] = (
            partial(getattr(ops, name), x, scale, zero, quant_axis=-1),
            partial(getattr(_legacy_C_ops, name), x, scale, zero, "quant_axis", -1),
        )
    return calls


def microseconds(call: Call, duration: float) -> float:
    """The median of as many calls as fit in the duration, and at least one."""
    samples: list[float] = []
    deadline = time.perf_counter() + duration
    while not samples or time.perf_counter() < deadline:
        start = time.perf_counter()
        call()
        samples.append(time.perf_counter() - start)
    return 1e6 * statistics.median(samples)


def compare(ours: Call, builtin: Call, duration: float) -> tuple[float, float]:
    """The best round of each. They take turns, so that both meet the same load."""
    rounds = [[microseconds(c, duration / ROUNDS) for c in (ours, builtin)] for _ in range(ROUNDS)]
    return min(times[0] for times in rounds), min(times[1] for times in rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=1, help="Paddle's kernels always use one")
    parser.add_argument("--seconds", type=float, default=0.1, help="for each measurement")
    parser.add_argument("--grad", action="store_true", help="let x require a gradient")
    arguments = parser.parse_args()
    fq.set_num_threads(arguments.threads)
    paddle.seed(0)

    times: dict[str, list[tuple[float, float]]] = {}
    for shape in SHAPES:
        x = paddle.randn(shape)
        calls = cases(x)
        x.stop_gradient = not arguments.grad
        for name, (ours, builtin) in calls.items():
            times.setdefault(name, []).append(compare(ours, builtin, arguments.seconds))

    isa = fq.backend_info()["isa"]
    print(f"Paddle {paddle.__version__}, float32, {isa}, threads: {arguments.threads}\n")
    print("Microseconds per call: ours / Paddle's (speed-up)\n")
    print("| Operator |", " | ".join(f"{rows}x{columns}" for rows, columns in SHAPES), "|")
    print("|---" * (len(SHAPES) + 1) + "|")
    for name, row in times.items():
        cells = (f"{ours:.0f} / {builtin:.0f} ({builtin / ours:.1f})" for ours, builtin in row)
        print(f"| `{name}` |", " | ".join(cells), "|")
    speedups = {name: [builtin / ours for ours, builtin in row] for name, row in times.items()}
    means = [statistics.geometric_mean(column) for column in zip(*speedups.values(), strict=True)]
    print("| Geometric mean |", " | ".join(f"{mean:.1f}" for mean in means), "|")

    least = min(speedups, key=lambda name: min(speedups[name]))
    print(f"\nGeometric mean at 256x1024: {means[SHAPES.index(HEADLINE_SHAPE)]:.1f} times as fast.")
    print(f"Least speed-up: {min(speedups[least]):.2f}, for {least}.")


if __name__ == "__main__":
    main()
