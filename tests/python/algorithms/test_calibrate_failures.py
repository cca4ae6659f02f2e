"""An error or Ctrl-C in calibrate leaves the model as it was."""

import gc
import itertools
import signal
import sys
from contextlib import nullcontext

import fakequant as fq
import fakequant.paddle as fqp
import fakequant.torch as fqt
import numpy as np
import paddle
import pytest
import torch
from layers.frameworks import (
    TORCH,
    calibrated,
    each_framework,
    range_of,
    state_of,
)
from support import assert_same_bits


def control_c():
    signal.raise_signal(signal.SIGINT)


def exhaust_memory():
    np.empty(2**60, np.uint8)


def three_kinds(f):
    """A trained range, a learned one with no size yet, and an update that awaits its step."""
    f.seed(0)
    layers = f.q.FakeQuantize("int8", "window"), f.q.FakeQuantize("int8:axis=1", "learned")
    model = f.nn.Sequential(*layers, f.q.prepare(f.nn.Linear(2, 1), activation="int8"))
    model[0](f.tensor([[3, 4]]))
    optimizer = f.sgd(model.parameters())
    f.q.update_on_step(model, optimizer)
    model[2](f.tensor([[20, 0]]))
    return model, optimizer


@each_framework
@pytest.mark.parametrize("moment", ["batches", "storing"])
@pytest.mark.parametrize(
    ("fail", "error"), [(control_c, KeyboardInterrupt), (exhaust_memory, MemoryError)]
)
def test_a_failure_leaves_the_model_as_it_was(f, fail, error, moment, monkeypatch):
    (model, optimizer), (twin, twins_optimizer) = three_kinds(f), three_kinds(f)

    def batches():
        yield f.tensor([[50, 60]])
        if moment == "batches":
            fail()

    if moment == "storing":
        ranges = "fakequant._algorithms.calibrate.start_from"
        store = fq._algorithms.calibrate.start_from
        monkeypatch.setattr(ranges, lambda q, r: store(q, r) if q in model else fail())
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(error):
            f.q.calibrate(model, batches(), "mse", progress=False)
    finally:
        signal.signal(signal.SIGINT, handler)
    assert state_of(f, model) == state_of(f, twin)
    x = f.tensor([[1.1, 2.3]])
    assert_same_bits(f.array(model(x)), f.array(twin(x)))
    optimizer.step()
    twins_optimizer.step()
    assert state_of(f, model) == state_of(f, twin)
    assert range_of(f, model[2].input_quantizer) == [20]


def interrupt_at_edge(index):
    """A profiler that acts as Ctrl-C just as a `with` block is entered or left."""
    edges = itertools.count()

    def profiler(frame, event, _):
        is_edge = (frame.f_code.co_name, event) in (("__enter__", "return"), ("__exit__", "call"))
        # tqdm would keep its lock.
        if is_edge and "tqdm" not in frame.f_code.co_filename and next(edges) == index:
            raise KeyboardInterrupt

    return profiler


@each_framework
def test_gradients_stay_on_wherever_control_c_falls(f, monkeypatch):
    # The compilers' own switches are not under test, and must not stay off for other tests.
    framework = (fqt if f is TORCH else fqp)._prepare.MODELS.framework
    monkeypatch.setattr(framework, "uncompiled", nullcontext)
    is_grad_enabled = (torch if f is TORCH else paddle).is_grad_enabled
    inside = []
    layer = f.q.FakeQuantize("int8")
    calibrated(f, layer, [1], forward=lambda _, x: (layer(x), inside.append(is_grad_enabled())))
    assert inside == [False]
    for index in itertools.count():
        layer = f.q.FakeQuantize("int8:axis=1", "learned")
        try:
            sys.setprofile(interrupt_at_edge(index))
            calibrated(f, layer, [[1, 2]])
            break
        except KeyboardInterrupt:
            # An interactive session keeps the traceback, and with it all that was left open.
            found = range_of(f, layer)
            assert is_grad_enabled() and layer.training
        finally:
            sys.setprofile(None)
        gc.collect(0)
        assert is_grad_enabled()
        assert range_of(f, layer) == found
        assert found in ([], [1, 2])
    assert index > 5
