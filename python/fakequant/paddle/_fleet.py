"""Models that Fleet trains with `sharding_degree`. Every rank has all the weights."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import paddle
import paddle.distributed as dist
from paddle import Tensor, nn
from paddle.distributed import fleet

from .._layers.quantizer import STORED, Quantizer
from .._model.ranks import TENSOR_PARALLEL, observing
from . import _compat


def groups() -> list[Any]:
    """The process groups that together span the ranks that share a model. None without sharding."""
    ranks = _compat.hybrid_ranks(fleet.fleet)
    if ranks is None or ranks.get_sharding_parallel_world_size() == 1:
        return []
    found = ranks.get_sharding_parallel_group(), ranks.get_data_parallel_group()
    return [each for each in found if each.nranks > 1]


def largest(tensors: Sequence[Tensor], groups: Iterable[Any]) -> list[Tensor]:
    """The maximum of each over the ranks, by one collective for each process group."""
    with paddle.amp.auto_cast(enable=False):
        joined = paddle.concat([each.detach().flatten() for each in tensors])
        for group in groups:
            dist.all_reduce(joined, dist.ReduceOp.MAX, group)
        parts = joined.split([int(each.size) for each in tensors])
        return [part.reshape(each.shape) for part, each in zip(parts, tensors, strict=True)]


def is_split(tensor: Tensor) -> bool:
    return tensor.is_dist() and not all(p.is_replicated() for p in tensor.placements or ())


def check_not_split(layer: nn.Layer) -> None:
    own = [each for each in _compat.own_parameters(layer).values() if isinstance(each, Tensor)]
    # Fleet's layers have `is_mp`. `is_distributed` alone also marks a whole expert.
    if own and (vars(layer).get("is_mp") is True or any(each.is_dist() for each in own)):
        raise ValueError(TENSOR_PARALLEL)


def watch(model: nn.Layer) -> None:
    """Has the ranks pool what they observe, if Fleet turns out to shard."""
    if dist.get_world_size() > 1:
        layers = model.sublayers(include_self=True)
        stateful = [q for q in layers if isinstance(q, Quantizer) and q._observer != "dynamic"]
        for each in stateful:
            each._is_pooled = True
        if stateful:
            model.register_forward_post_hook(after_call)


@_compat.force_dynamic
def after_call(model: nn.Layer, inputs: Any, output: Any) -> Any:
    """Equal states that each took in one x have as their maximum the state that took in all."""
    if not (model.training and paddle.in_dynamic_mode() and (found := groups())):
        return
    states = [each._state() for each in observing(model.sublayers())]
    if tensors := [state[name] for state in states for name in STORED]:
        for tensor, values in zip(tensors, largest(tensors, found), strict=True):
            # Not through the parameter, whose version the backward pass checks.
            paddle.assign(values, tensor.data)
