"""Checks of two ranks that each have the whole model."""

from unittest import mock

import pytest
from harness import (
    FRAMEWORK,
    RANK,
    WORLD,
    assert_ranks_agree,
    dist,
    nn,
    parallel,
    q,
    sgd,
    state_of,
    tensor,
)


def check_one_collective_serves_a_step_though_a_rank_skips_a_layer():
    layers = nn.Sequential(q.FakeQuantize("int8"), q.FakeQuantize("int8", "learned"))
    optimizer = sgd(layers.parameters())
    q.update_on_step(layers, optimizer)
    layers[0](tensor([[1.0], [-4.0]][RANK]))
    if RANK == 0:
        layers[1](tensor([3.0]))
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
        optimizer.step()
    assert [layer.range.item() for layer in layers] == [4, 3]
    assert all_reduce.call_count == 1
    with pytest.raises(ValueError, match="has no size yet"):
        q.update_on_step(q.FakeQuantize("int8:axis=0"), optimizer)

    if FRAMEWORK == "paddle":
        from paddle.quantization import QAT, QuantConfig

        # A weight's quanter that turns out to be dynamic needs no size.
        config = QuantConfig(None, q.Quanter("int8:axis=out"))
        model = QAT(config).quantize(nn.Sequential(nn.Linear(1, 2)))
        model(tensor([[1.0]]))
        q.update_on_step(model, optimizer)


def check_calibration_pools_batches_and_failures():
    layers = nn.Sequential(q.FakeQuantize("int8"), q.FakeQuantize("int8:axis=0"))
    q.calibrate(
        layers,
        [tensor([each] * 2) for each in [[1.0, 2.0], [8.0]][RANK]],
        "percentile",
        percentile=50,
        # Only the last rank reaches the second layer.
        forward=lambda layers, x: layers(x) if RANK else layers[0](x),
        progress=False,
        process_group=WORLD,
    )
    ranges = [each for layer in layers for each in layer.range.tolist()]
    assert ranges == pytest.approx([2, 8, 8], rel=0.01)
    with pytest.raises([ValueError, RuntimeError][RANK], match="batches is empty"):
        q.calibrate(layers, [tensor([1.0, 1.0])] * RANK, progress=False, process_group=WORLD)


def check_a_step_mends_learned_ranges_that_started_alone():
    layer = q.FakeQuantize("int8", "learned")
    with pytest.raises(RuntimeError, match="update_on_step"):
        layer(tensor([1.0]))
    q.calibrate(layer, [tensor([1.0 + RANK])], progress=False)
    layer(tensor([1.0]))
    optimizer = sgd(layer.parameters())
    q.update_on_step(layer, optimizer)
    optimizer.step()
    assert layer.range.item() == 2


def check_data_parallel_training():
    model = nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 1))
    overrides = {"1": {"observer": "learned"}}
    q.prepare(model, "int8:axis=out", "int8:axis=in", observer="running_max", overrides=overrides)
    wrapped, optimizer = parallel(model), sgd(model.parameters())
    start = state_of(model)
    q.calibrate(model, [tensor([[1.0, 1.0]])], progress=False)
    with pytest.raises(RuntimeError, match="never meet"):
        model(tensor([[0.0, 0.0]]))
    inner = nn.Linear(2, 2)
    _outer = parallel(inner)
    with pytest.raises(ValueError, match="call prepare before them"):
        q.prepare(inner, "int8", weight_observer="learned")
    q.update_on_step(wrapped, optimizer)
    for _ in range(2):
        for size in 2.0, 1.0:
            wrapped(tensor([[size * (RANK + 1)] * 2])).sum().backward()
        optimizer.step()
    assert_ranks_agree(state := state_of(model))
    # The largest input of the last rank, whose accumulated batches come in falling order.
    assert state["0.input_quantizer.range"] == [4, 4]
    assert state["1.weight"] != start["1.weight"]
