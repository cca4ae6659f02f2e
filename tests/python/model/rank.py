"""One of three ranks: rank.py FRAMEWORK RANK FOLDER writes what it ends up with to the folder."""

import json
import re
import sys
from pathlib import Path
from unittest import mock

framework, rank, folder = sys.argv[1], int(sys.argv[2]), Path(sys.argv[3])
if framework == "torch":
    import fakequant.torch as q
    import torch
    import torch.distributed as dist
    from torch import nn, tensor

    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=3)
    torch.manual_seed(0)
    parallel = nn.parallel.DistributedDataParallel

    def sgd(parameters):
        return torch.optim.SGD(parameters, 0.01)
else:
    import fakequant.paddle as q
    import paddle
    import paddle.distributed as dist
    from paddle import nn
    from paddle import to_tensor as tensor

    dist.init_parallel_env()
    paddle.seed(0)
    parallel = paddle.DataParallel

    def sgd(parameters):
        return paddle.optimizer.SGD(0.01, parameters=list(parameters))


def state_of(model):
    return {name: value.tolist() for name, value in model.state_dict().items()}


results = {}
layers = nn.Sequential(q.FakeQuantize("int8"), q.FakeQuantize("int8", "learned"))
optimizer = sgd(layers.parameters())
q.update_on_step(layers, optimizer)
if rank < 2:
    for layer in layers:
        layer(tensor([[1.0], [-4.0]][rank]))
with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
    optimizer.step()
results["ranges"] = [layer.range.item() for layer in layers]
results["collectives"] = all_reduce.call_count

if framework == "torch":
    # Only the last rank's scaler skips the step.
    layer = q.prepare(nn.Linear(1, 1), activation="int8")
    stepper, scaler = sgd(layer.parameters()), torch.amp.GradScaler("cpu")
    q.update_on_step(layer, stepper)
    scaler.scale(layer(tensor([1.0 + rank])) * [1, 1, torch.inf][rank]).backward()
    scaler.step(stepper)
    assert layer.input_quantizer.range == 2

try:
    q.update_on_step(q.FakeQuantize("int8:axis=0"), optimizer)
except ValueError as error:
    results["refusal"] = str(error)

if framework == "paddle":
    # A weight's quanter that turns out to be dynamic needs no size.
    config = paddle.quantization.QuantConfig(None, q.Quanter("int8:axis=out"))
    model = paddle.quantization.QAT(config).quantize(nn.Sequential(nn.Linear(1, 2)))
    model(tensor([[1.0]]))
    q.update_on_step(model, optimizer)

# Only the last rank reaches the second layer.
layers = nn.Sequential(q.FakeQuantize("int8"), q.FakeQuantize("int8:axis=0"))
q.calibrate(
    layers,
    [tensor([[1.0, 1.0], [2.0, 2.0], [8.0, 8.0]][rank])],
    "percentile",
    percentile=50,
    forward=lambda layers, x: layers(x) if rank == 2 else layers[0](x),
    progress=False,
    process_group=dist.group.WORLD if framework == "torch" else dist.get_group(),
)
results["calibrated"] = [each for layer in layers for each in layer.range.tolist()]

# Each rank learns of a failure on one.
group = dist.group.WORLD if framework == "torch" else dist.get_group()
try:
    q.calibrate(layers, [tensor([1.0, 1.0])] * rank, progress=False, process_group=group)
except (ValueError, RuntimeError) as error:
    results["failure"] = re.search("batches is empty", str(error))[0]

layer = q.FakeQuantize("int8", "learned")
try:
    layer(tensor([1.0]))
except RuntimeError as error:
    results["unstarted"] = str(error)
q.calibrate(layer, [tensor([1.0 + rank])], progress=False)
layer(tensor([1.0]))
optimizer = sgd(layer.parameters())
q.update_on_step(layer, optimizer)
optimizer.step()
results["calibrated alone"] = layer.range.item()

model = nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 1))
overrides = {"1": {"observer": "learned"}}
q.prepare(model, "int8:axis=out", "int8:axis=in", observer="running_max", overrides=overrides)
results["start"] = state_of(model)
wrapped, optimizer = parallel(model), sgd(model.parameters())
q.calibrate(model, [tensor([[1.0, 1.0]])], progress=False)
try:
    model(tensor([[0.0, 0.0]]))
except RuntimeError as error:
    results["unpooled"] = str(error)
inner = nn.Linear(2, 2)
outer = parallel(inner)
try:
    q.prepare(inner, "int8", weight_observer="learned")
except ValueError as error:
    results["wrapped"] = str(error)
q.update_on_step(wrapped, optimizer)
for _ in range(2):
    for size in 2.0, 1.0:
        wrapped(tensor([[size * (rank + 1)] * 2])).sum().backward()
    optimizer.step()
results["parallel"] = state_of(model)
(folder / f"{rank}.json").write_text(json.dumps(results))
dist.barrier()
