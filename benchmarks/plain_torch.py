"""Schemes in a few lines of PyTorch, for torch.compile. On finite data each gives our bits."""

import torch

LEAST_SCALE = 2.0**-126


def integers(x, top):
    # Unlike `round`, this leaves a zero no sign, as an integer code has none.
    return (x.clamp(-top - 1, top) + 1.5 * 2**23) - 1.5 * 2**23


def e2m1(x):
    x = x.clamp(-6, 6)
    size = x.abs()
    coarse = torch.where(size < 4, x.round(), (x * 0.5).round() * 2)
    return torch.where(size < 2, (x * 2).round() * 0.5, coarse)


def e4m3(x):
    x = x.clamp(-448, 448)
    # The sum has no bits below the format's spacing. A cast to float8 compiles to slower code.
    magic = power_of_two(x).clamp(min=2.0**-6) * (1.5 * 2**20)
    return torch.copysign((x + magic) - magic, x)


def power_of_two(x):
    return (x.view(torch.int32) & 0x7F800000).view(torch.float32)


def widened(function):
    """Computes in float32, and gives x's dtype and shape."""
    return lambda x: function(x.float()).to(x.dtype).view(x.shape)


def given_scale(step):
    return widened(lambda x: integers(x * (1 / step), 127) * step)


def abs_max(dims, top=127, block=None):
    def run(x):
        x = x if block is None else x.view(-1, block)
        scale = (x.abs().amax(dims, keepdim=True) / top).clamp(min=LEAST_SCALE)
        return integers(x / scale, top) * scale

    return widened(run)


def paddle_int8(dims):
    def run(x):
        largest = x.abs().amax(dims, keepdim=True)
        return (x * (127 * (1 / largest))).round().clamp(-128, 127) * largest / 127

    return widened(run)


def mx(elements, top_power):
    def run(x):
        x = x.view(-1, 32)
        scale = (power_of_two(x.abs().amax(1, keepdim=True)) / top_power).clamp(min=LEAST_SCALE)
        return elements(x * (1 / scale)) * scale

    return widened(run)


@widened
def nvfp4(x):
    x = x.view(-1, 16)
    largest = x.abs().amax(1, keepdim=True)
    outer = largest.max() / (448 * 6)
    inner = e4m3((largest / 6 / outer).clamp(min=2.0**-6))
    return e2m1(x * ((1 / outer) / inner)) * (outer * inner)
