"""What a call from Python costs beyond its kernel: on 64 elements, on large tensors and on views.

float32 and one thread. The calls of a row take turns, so that they meet the same load.
"""

import argparse
import time
from functools import partial
from timeit import Timer

import fakequant as fq
import numpy as np

TURN_SECONDS = 0.0005
LARGE_SHAPES = [(256, 1024), (4096, 4096)]
# Each view's shape in memory, and the order of axes that makes the view of it.
VIEWS = {
    "transposed 256x1024": ((1024, 256), (1, 0)),
    "transposed 4096x4096": ((4096, 4096), (1, 0)),
    "channels-last 32x64x56x56": ((32, 56, 56, 64), (0, 3, 1, 2)),
}
SCHEMES = ["int8", "int8:axis=0", "int8:axis=1", "int4:block=32", "float8_e4m3fn:block=128x128"]


def values(shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def microseconds(calls, seconds):
    """Each call's best turn, of at least three."""
    timers = [Timer(call) for call in calls]
    counts = [max(1, int(TURN_SECONDS / min(timer.repeat(3, 1)))) for timer in timers]
    turns = []
    deadline = time.perf_counter() + seconds
    while len(turns) < 3 or time.perf_counter() < deadline:
        turns.append([1e6 * timer.timeit(n) / n for timer, n in zip(timers, counts, strict=True)])
    return [min(times) for times in zip(*turns, strict=True)]


def print_table(title, columns, rows):
    print(f"\n| {title} |", " | ".join(columns), "|")
    print("|---" * (len(columns) + 1) + "|")
    for name, cells in rows:
        print(f"| {name} |", " | ".join(cells), "|", flush=True)


def small_numpy(seconds):
    x, row_scales, block_scales = values((2, 32)), np.ones(2, "float32"), np.ones((2, 2), "float32")
    scheme, step, zero_points = fq.Scheme("int8"), np.float32(0.1), np.ones(2, "int32")
    calls = {
        "x.copy()": x.copy,
        "cast": lambda: fq.cast(x, "float8_e4m3fn"),
        "per tensor": lambda: fq.fake_quantize(x, "int8"),
        "per tensor, a Scheme": lambda: fq.fake_quantize(x, scheme),
        "per tensor, a number": lambda: fq.fake_quantize(x, "int8", scale=0.1),
        "per tensor, a NumPy scalar": lambda: fq.fake_quantize(x, "int8", scale=step),
        "per channel": lambda: fq.fake_quantize(x, "int8:axis=0"),
        "per channel, a number": lambda: fq.fake_quantize(x, "int8:axis=0", scale=0.1),
        "per channel, an array": lambda: fq.fake_quantize(x, "int8:axis=0", scale=row_scales),
        "per channel, with zero points": lambda: fq.fake_quantize(
            x, "uint8:axis=0,symmetric=false", scale=row_scales, zero_point=zero_points
        ),
        "per block": lambda: fq.fake_quantize(x, "int4:block=16"),
        "per block, an array": lambda: fq.fake_quantize(x, "int4:block=16", scale=block_scales),
        "mxfp4": lambda: fq.fake_quantize(x, "mxfp4"),
        "nvfp4": lambda: fq.fake_quantize(x, "nvfp4"),
    }
    times = microseconds(calls.values(), seconds * len(calls))
    rows = ((name, [f"{taken:.1f}"]) for name, taken in zip(calls, times, strict=True))
    print_table("NumPy, 64 elements", ["µs"], rows)


def print_beside_peers(framework, pairs, x, leaf, seconds):
    """`pairs` gives our call and the framework's own, for a tensor."""

    def cell(pair):
        ours, peer = microseconds(pair, seconds)
        return f"{ours:.1f} / {peer:.1f} ({ours / peer:.1f})"

    plain, recorded = pairs(x), pairs(leaf)
    rows = ((name, [cell(plain[name]), cell(recorded[name])]) for name in plain)
    title = f"{framework}, 64 elements: µs, ours / its own (ratio)"
    print_table(title, ["No gradient", "With a gradient"], rows)


def small_torch(seconds):
    import torch

    step, zero = torch.tensor(0.1), torch.tensor(0, dtype=torch.int32)
    steps, zeros = step.repeat(2), zero.repeat(2)

    def pairs(x):
        def by_number():
            return torch.fake_quantize_per_tensor_affine(x, 0.1, 0, -128, 127)

        def by_channel():
            return torch.fake_quantize_per_channel_affine(x, steps, zeros, 0, -128, 127)

        return {
            "cast": (lambda: fq.cast(x, "float8_e4m3fn"), by_number),
            "per tensor": (lambda: fq.fake_quantize(x, "int8"), by_number),
            "per tensor, a number": (lambda: fq.fake_quantize(x, "int8", scale=0.1), by_number),
            "per tensor, a tensor": (
                lambda: fq.fake_quantize(x, "int8", scale=step),
                lambda: torch.fake_quantize_per_tensor_affine(x, step, zero, -128, 127),
            ),
            "per channel": (lambda: fq.fake_quantize(x, "int8:axis=0"), by_channel),
            "per channel, a tensor": (
                lambda: fq.fake_quantize(x, "int8:axis=0", scale=steps),
                by_channel,
            ),
        }

    x = torch.from_numpy(values((2, 32)))
    print_beside_peers("PyTorch", pairs, x, x.clone().requires_grad_(), seconds)


def small_paddle(seconds):
    import paddle
    from fakequant.paddle import ops
    from paddle import _C_ops

    one, steps = paddle.ones([1]), paddle.ones([2])
    named = {
        "fake_quantize_dequantize_abs_max": (8, 1),
        "fake_channel_wise_quantize_dequantize_abs_max": (8, 1, 0),
        "fake_quantize_dequantize_moving_average_abs_max": (one, one, one, 0.9, 8, False, 1),
        "fake_dequantize_max_abs": (one, 127.0),
    }

    def pairs(x):
        calls = {
            name: tuple(partial(getattr(module, name), x, *rest) for module in (ops, _C_ops))
            for name, rest in named.items()
        }
        by_tensor, by_channel, *_ = (peer for _, peer in calls.values())
        return {
            "cast": (lambda: fq.cast(x, "float8_e4m3fn"), by_tensor),
            "per tensor": (lambda: fq.fake_quantize(x, "int8"), by_tensor),
            "per tensor, a number": (lambda: fq.fake_quantize(x, "int8", scale=0.1), by_tensor),
            "per channel": (lambda: fq.fake_quantize(x, "int8:axis=0"), by_channel),
            "per channel, a tensor": (
                lambda: fq.fake_quantize(x, "int8:axis=0", scale=steps),
                by_channel,
            ),
        } | calls

    x, leaf = (paddle.to_tensor(values((2, 32)), stop_gradient=stop) for stop in (True, False))
    print_beside_peers("Paddle", pairs, x, leaf, seconds)


def operations(x):
    """Calls that allocate their results."""
    yield "cast", partial(fq.cast, x, "float8_e4m3fn")
    yield "stochastic cast", partial(fq.cast, x, "float8_e4m3fn", rounding="stochastic", seed=1)
    yield "int8, a number", partial(fq.fake_quantize, x, "int8", scale=0.04)
    for scheme in SCHEMES:
        yield scheme, partial(fq.fake_quantize, x, scheme)
    for scheme in "int8:axis=0", "int4:block=32":
        yield f"quantize {scheme}", partial(fq.quantize, x, scheme)
        yield f"dequantize {scheme}", partial(fq.dequantize, fq.quantize(x, scheme))


def print_ratios(title, columns, seconds):
    """Each column maps a row's name to a call, and to the call that it is a multiple of."""

    def cell(pair):
        ours, base = microseconds(pair, seconds)
        return f"{ours / base:.2f}"

    names = next(iter(columns.values()))
    rows = ((name, [cell(column[name]) for column in columns.values()]) for name in names)
    print_table(title, list(columns), rows)


def large(framework, wrap, copy, seconds):
    columns = {}
    for shape in LARGE_SHAPES:
        x = wrap(values(shape))
        pairs = {name: (call, partial(copy, x)) for name, call in operations(x)}
        columns["x".join(map(str, shape))] = pairs
    print_ratios(f"{framework}: multiples of its own copy", columns, seconds)


def views(framework, wrap, seconds):
    columns = {}
    for title, (shape, order) in VIEWS.items():
        view = values(shape).transpose(order)
        contiguous = dict(operations(wrap(view.copy())))
        columns[title] = {name: (call, contiguous[name]) for name, call in operations(wrap(view))}
    print_ratios(f"{framework}: multiples of a contiguous tensor", columns, seconds)


def main():
    frameworks, tables = ["numpy", "torch", "paddle"], ["small", "large", "views"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--frameworks", nargs="+", choices=frameworks, default=frameworks)
    parser.add_argument("--tables", nargs="+", choices=tables, default=tables)
    parser.add_argument("--seconds", type=float, default=0.2, help="for each figure")
    arguments = parser.parse_args()
    fq.set_num_threads(1)

    for framework in arguments.frameworks:
        if framework == "numpy":
            small, wrap, copy = small_numpy, np.asarray, np.ndarray.copy
        elif framework == "torch":
            import torch

            torch.set_num_threads(1)
            small, wrap, copy = small_torch, torch.from_numpy, torch.clone
        else:
            import paddle

            small, wrap, copy = small_paddle, paddle.to_tensor, paddle.clone
        if "small" in arguments.tables:
            small(arguments.seconds)
        if "large" in arguments.tables:
            large(framework, wrap, copy, arguments.seconds)
        # Paddle copies a view before any operator sees it.
        if "views" in arguments.tables and framework != "paddle":
            views(framework, wrap, arguments.seconds)


if __name__ == "__main__":
    main()
