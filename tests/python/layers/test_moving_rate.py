"""`moving_rate` reaches the observer by every route."""

import numpy as np
import pytest
import torch
from layers.frameworks import TORCH, each_framework


def average(rate, values):
    weights = rate ** np.arange(len(values))[::-1]
    return np.dot(weights, values) / weights.sum()


@each_framework
@pytest.mark.parametrize("on_step", [False, True])
def test_prepare_and_an_override_set_the_rate(f, on_step):
    model = f.nn.Sequential(f.nn.Linear(1, 1), f.nn.Linear(1, 1))
    f.q.prepare(model, None, "int8", moving_rate=0.5, overrides={"1": {"moving_rate": 0.99}})
    optimizer = f.sgd(model.parameters())
    if on_step:
        f.q.update_on_step(model, optimizer)
    for value in 8, 1, 2:
        sum(layer(f.tensor([[value]])) for layer in model).sum().backward()
        optimizer.step()
    ranges = [f.array(layer.input_quantizer.range)[0] for layer in model]
    np.testing.assert_allclose(ranges, [average(each, [8, 1, 2]) for each in (0.5, 0.99)], 1e-6)


@each_framework
def test_a_calibrated_range_is_a_settled_average(f):
    layer = f.q.FakeQuantize("int8", moving_rate=0.75)
    f.q.calibrate(layer, [f.tensor([8])], progress=False)
    layer(f.tensor([4]))
    assert f.array(layer.range).tolist() == [0.75 * 8 + 0.25 * 4]


def test_a_compiled_layer_keeps_the_rate():
    layer = TORCH.q.FakeQuantize("int8", moving_rate=0.5)
    compiled = torch.compile(layer, backend="eager", fullgraph=True)
    for value in 8, 2:
        compiled(TORCH.tensor([value]))
    assert layer.range.item() == average(0.5, [8, 2])


@pytest.mark.parametrize("rate", [-0.1, 1, 1 - 1e-9, float("nan")])
def test_a_rate_is_from_0_to_below_1(rate):
    with pytest.raises(ValueError, match="moving_rate must be at least 0 and less than 1"):
        TORCH.q.FakeQuantize("int8", moving_rate=rate)
