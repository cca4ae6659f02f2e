"""AWQ and SmoothQuant: factors that multiply a weight's columns, and divide its inputs."""

from collections.abc import Sequence

import numpy as np

from ..._scheme import Scheme
from ..._tensors.arrays import Array
from ..._tensors.functional import fake_quantize
from .survey import Channels

# How many of a weight's rows stand for all, if each has scales of its own.
_ROWS = 128
# Factors stay this near to 1, so that float16 holds what they scale.
_LIMIT = 64


def _bounded(factors: Array, is_live: Array) -> Array:
    if not is_live.any():
        return np.ones(len(factors), np.float32)
    logs = np.log(np.where(is_live, factors, 1))
    logs = np.where(is_live, logs - logs[is_live].mean(), 0)
    bounded: Array = np.exp(logs).clip(1 / _LIMIT, _LIMIT).astype(np.float32)
    return bounded


def _by_channel(values: Array, channels: int) -> Array:
    """A convolution has several columns for each."""
    return values.reshape(len(values), channels, -1)


def _error(
    factors: Array,
    weights: Sequence[tuple[Array, Scheme, int]],
    seen: Channels,
    input: Scheme | None,
) -> float:
    """That of the layers' outputs, if the errors of their channels are independent."""
    noise = 0
    if input is not None:
        rows = seen.rows / factors
        noise = np.square(fake_quantize(rows, input) - rows).mean(0)
    total = 0.0
    for matrix, scheme, step in weights:
        scaled = (_by_channel(matrix, len(factors)) * factors[:, None]).reshape(matrix.shape)
        errors, sizes = (
            _by_channel(np.square(each), len(factors)).sum((0, 2))
            for each in (fake_quantize(scaled, scheme) - scaled, scaled)
        )
        total += step * float((errors * seen.energy / np.square(factors) + sizes * noise).sum())
    return total


def find_factors(
    methods: Sequence[str],
    weights: Sequence[tuple[Array, Scheme]],
    seen: Channels,
    input: Scheme | None,
) -> Array:
    """Of each method's family, those that leave the least error. They may all be 1.

    Each weight is a matrix, with a scheme of tiles. `input` is that of the rows of `seen`.
    """
    count, is_live = len(seen.energy), seen.energy > 0
    options = [np.ones(count, np.float32)]
    if "awq" in methods:
        options += [_bounded(seen.energy ** (n / 20), is_live) for n in range(1, 10)]
    if "smooth" in methods:
        largest = np.max([_by_channel(np.abs(each), count).max((0, 2)) for each, _ in weights], 0)
        is_live = is_live & (largest > 0)
        largest = np.where(is_live, largest, 1)
        shares = np.arange(3, 10) / 10
        options += [_bounded(seen.largest**a / largest ** (1 - a), is_live) for a in shares]
    few = []
    for matrix, scheme in weights:
        by_row = isinstance(scheme.block, tuple) and scheme.block[0] == 1
        step = -(-len(matrix) // _ROWS) if by_row else 1
        few.append((matrix[::step], scheme, step))
    return min(options, key=lambda factors: _error(factors, few, seen, input))
