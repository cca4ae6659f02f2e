"""What the checks on two ranks need from their framework, of which a process imports just one."""

import re
import sys
from contextlib import ExitStack, chdir
from pathlib import Path
from unittest import mock

import numpy as np

FRAMEWORK, RANK, FOLDER = sys.argv[1], int(sys.argv[2]), Path(sys.argv[3])
if FRAMEWORK == "torch":
    import fakequant.torch as q
    import torch
    import torch.distributed as dist
    from torch import nn, stack, tensor

    dist.init_process_group("gloo", f"file://{FOLDER}/store", rank=RANK, world_size=2)
    Layer, parallel, WORLD = nn.Module, nn.parallel.DistributedDataParallel, dist.group.WORLD

    def sgd(parameters, momentum=0.0):
        return torch.optim.SGD(parameters, 2**-7, momentum)

    def array(x):
        return (x.full_tensor() if hasattr(x, "full_tensor") else x).detach().float().numpy()

    def parameter(values):
        return nn.Parameter(tensor(values))
else:
    import fakequant.paddle as q
    import paddle
    import paddle.distributed as dist
    from paddle import nn, stack
    from paddle import to_tensor as tensor

    dist.init_parallel_env()
    Layer, parallel, WORLD = nn.Layer, paddle.DataParallel, dist.get_group()

    def sgd(parameters, momentum=0.0):
        return paddle.optimizer.Momentum(2**-7, momentum, list(parameters))

    def array(x):
        return x.numpy()

    def parameter(values):
        fill = nn.initializer.Assign(values)
        return paddle.create_parameter(values.shape, "float32", default_initializer=fill)


def alone():
    """Within it, this process is the only rank."""
    patches = ExitStack()
    patches.enter_context(mock.patch.object(dist, "is_initialized", lambda: False))
    if FRAMEWORK == "paddle":
        patches.enter_context(mock.patch.object(dist.fleet.fleet, "_hcg", None, create=True))
    return patches


def run_manual(framework):
    page = (Path(__file__).parents[4] / "docs" / "distributed.md").read_text("utf-8")
    (block,) = re.findall(rf"^```python\n(import {framework}\n.*?)^```", page, re.M | re.S)
    with chdir(FOLDER):
        exec(block, {})
    dist.barrier()


def state_of(model):
    return {name: array(value).tolist() for name, value in model.state_dict().items()}


def assert_same(ours, theirs, context=""):
    assert ours.keys() == theirs.keys(), context
    assert not (wrong := [name for name in ours if ours[name] != theirs[name]]), (context, wrong)


def assert_ranks_agree(value):
    found = [None, None] if FRAMEWORK == "torch" else []
    dist.all_gather_object(found, value)
    assert_same(*found)


def normal(*shape, key=0):
    return np.random.default_rng(key).standard_normal(shape).astype(np.float32)


class Experts(Layer):
    def __init__(self):
        super().__init__()
        self.weight = parameter(normal(3, 32, 32) / 8)

    def forward(self, x):
        return stack([x @ each for each in self.weight.unbind(0)]).sum(0)


q.register_rule(Experts, lambda _: [q.Site.weight("weight", ("expert", "in", "out"))])


class Block(Layer):
    """Its odd widths give the ranks unequal shards."""

    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(32, 21), nn.Linear(32, 21), nn.Linear(21, 32)
        self.experts = Experts()

    def forward(self, x):
        return x + self.experts(self.down(self.gate(x).tanh() * self.up(x)))


def network(**options):
    """The same on every call and rank. It takes `batch`."""
    model = nn.Sequential(nn.Linear(16, 32), Block(), nn.Linear(32, 1))
    for key, each in enumerate(model.parameters()):
        values = tensor(normal(*each.shape, key=key) / 8)
        each.set_value(values) if FRAMEWORK == "paddle" else each.data.copy_(values)
    return q.prepare(model, **options) if options else model


def batch(step, rank):
    return tensor(normal(4, 16, key=[step, rank]) * (1 + (step + rank) % 2))


def train(model, optimizer, ranks, steps=range(3), cast=lambda x: x):
    """Accumulates the gradients of the batches of these ranks."""
    for step in steps:
        optimizer.clear_grad() if FRAMEWORK == "paddle" else optimizer.zero_grad()
        for rank in ranks:
            (model(cast(batch(step, rank))).square().mean() / len(ranks)).backward()
        optimizer.step()


SHARE = [("*.gate", "*.up")]
LEARNED = {
    "weight": "int4:axis=out",
    "activation": "uint8",
    "observer": "learned",
    "weight_observer": "learned",
}
# Each observer on weights and activations, and scales that span the shards.
CASES = [
    LEARNED,
    {**LEARNED, "weight": "uint4:axis=in", "activation": "int8:axis=in"},
    {"weight": "nvfp4", "activation": "nvfp4", "observer": "moving_average", "share": SHARE},
    {"weight": "int4:block=8x8", "activation": "int8:axis=in", "observer": "running_max"},
    {"weight": "int8", "activation": "uint8", "observer": "window", "window_size": 2}
    | {"weight_observer": "moving_average", "share": SHARE},
    {"weight": "int4:block=4,axis=out", "weight_observer": "learned"}
    | {"activation": "mxfp4", "overrides": {"0": {"weight": "int4"}}},
    {"weight": "uint4:block=8x8", "weight_observer": "running_max"}
    | {"overrides": {"1.up": {"weight_observer": "window", "window_size": 2}}},
]
