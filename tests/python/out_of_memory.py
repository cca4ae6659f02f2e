"""Repeats calls with more and more room, so that each of their allocations is refused in turn."""

import contextlib
import importlib
import os
import pickle
import resource
from functools import partial
from pathlib import Path

import fakequant as fq
import numpy as np
from support import assert_same_bits, varied

KIB, MIB = 2**10, 2**20
# The first two need scratch memory for each of their groups.
SCHEMES = ["uint4:axis=1,symmetric=false", "int4:block=3x2", "nvfp4:rounding=stochastic"]
X = varied((4, 2**17))


@contextlib.contextmanager
def room_for(size):
    limits = resource.getrlimit(resource.RLIMIT_AS)
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)


def attempt(room, function, *arguments, **keywords):
    """The result, or None if memory ran out."""
    try:
        with room_for(room):
            return function(*arguments, **keywords)
    except MemoryError:
        return None
    except RuntimeError as error:
        if "DefaultCPUAllocator" not in str(error):  # torch's own error
            raise
        return None


def sweep(succeeds):
    least = next(room for room in range(256 * KIB, 128 * MIB, MIB) if succeeds(room))
    assert least > MIB, "nothing was refused"


def fills(out, x, scheme, expected, room):
    result = attempt(room, fq.fake_quantize, x, scheme, seed=1, out=out)
    assert_same_bits(out, np.zeros_like(X) if result is None else expected, context=f"in {room}")
    return result is not None


def check_functions(tensor):
    for scheme in SCHEMES:
        x, expected = tensor(X), fq.fake_quantize(X, scheme, seed=1)
        strided, out = tensor(np.repeat(X, 2, axis=1))[:, ::2], tensor(np.zeros_like(X))
        # Paddle's OpenMP hangs if it has no memory to start in.
        assert_same_bits(fq.fake_quantize(strided, scheme, seed=1), expected)
        sweep(partial(fills, out, strided, scheme, expected))
        assert_same_bits(fq.fake_quantize(x, scheme, seed=1), expected)


def check_layer(make, tensor):
    """The observer has seen all of a failed call's input or none of it."""

    def state(layer):
        return [np.asarray(each).tobytes() for each in layer.state_dict().values()]

    def started():
        layer = make(SCHEMES[0], "moving_average")
        layer(first)
        return layer

    first, second = tensor(X), tensor(2 * X)
    unlimited = started()
    before, expected, after = state(unlimited), unlimited(second), state(unlimited)

    def succeeds(room):
        layer = started()
        result = attempt(room, layer, second)
        assert state(layer) in (before, after)
        if state(layer) == before:
            assert_same_bits(layer(second), np.asarray(expected))
        return result is not None

    sweep(succeeds)


def check_calibrator():
    """A failed update has counted nothing."""
    x, calibrator = X.reshape(-1, 256), fq.Calibrator("int8:axis=1", "percentile")
    calibrator.update(x)
    before, larger = pickle.dumps(calibrator), np.repeat(2 * x, 2, axis=1)[:, ::2]

    def update():
        calibrator.update(larger)
        return True

    def succeeds(room):
        done = attempt(room, update)
        assert (pickle.dumps(calibrator) == before) == (done is None)
        return done

    sweep(succeeds)


def check_threads():
    """Each child starts a pool, whose threads need stacks, and then tables of their own."""
    expected = fq.fake_quantize(X, "mxfp4")
    stack = resource.getrlimit(resource.RLIMIT_STACK)[0]
    fq.set_num_threads(2)
    for room in range(stack - 64 * KIB, stack + 512 * KIB, 48 * KIB):
        if os.fork() == 0:
            fills(np.zeros_like(X), X, "mxfp4", expected, room)
            assert fills(np.zeros_like(X), X, "mxfp4", expected, 1024 * MIB)
            os._exit(0)
        assert os.wait()[1] == 0, f"with {room - stack} bytes more than a stack"


def check(part):
    fq.set_num_threads(1)
    if part == "threads":
        check_threads()
    elif part == "numpy":
        check_functions(np.array)
        check_calibrator()
    else:
        tensor = getattr(
            importlib.import_module(part), "tensor" if part == "torch" else "to_tensor"
        )
        layer = importlib.import_module(f"fakequant.{part}").FakeQuantize
        check_functions(tensor)
        check_layer(layer, tensor)
