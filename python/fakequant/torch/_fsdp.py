"""Models that `fully_shard` has taken over."""

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from .._layers.prepared import Prepared
from .._layers.quantizer import Quantizer
from .._layers.watch import name_of
from .._model.patterns import Named
from .._model.ranks import TENSOR_PARALLEL, observing
from . import _compat
from ._layers import FakeQuantize
from ._optimizers import OPTIMIZERS
from ._shards import is_sharded, largest, whole


def unit_type() -> Any:
    """What the class of a sharded module derives from. Whoever has one has imported it."""
    return getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ())


def units(layers: Iterable[nn.Module]) -> list[Any]:
    kind = unit_type()
    return [each for each in layers if isinstance(each, kind)] if kind else []


def groups(layers: Iterable[nn.Module]) -> list[Any]:
    """The process groups that together span the ranks of a sharded model. None for another."""
    layers = list(layers)
    meshes = [mesh for unit in units(layers) for mesh in _compat.meshes(unit)]
    # These may be all that shows of a unit around the layers.
    meshes += [q._shard.mesh for q in layers if isinstance(q, FakeQuantize) and q._shard]
    mesh = max(meshes, key=lambda each: each.size(), default=None)
    return mesh.get_all_groups() if mesh is not None and mesh.size() > 1 else []


def reshard(named: Named) -> None:
    """The root keeps its whole parameters after a call, and they are not the ones that train."""
    for unit in units(layer for _, layer in named):
        if _compat.was_interrupted(unit):
            unit.reset_iter_state()
        unit.reshard()


@contextmanager
def resident(layer: nn.Module) -> Iterator[None]:
    """Gives it the whole of its own parameters, in their own dtype, which `unshard` would not."""
    own = _compat.own_parameters(layer)
    parts = {name: each for name, each in own.items() if is_sharded(each)}
    try:
        own.update({name: nn.Parameter(whole(each), False) for name, each in parts.items()})
        yield
    finally:
        own.update(parts)


def whole_copies(model: nn.Module) -> dict[int, Any]:
    """What a copy of the model is to have in place of FSDP's objects, by their ids."""
    reshard(list(model.named_modules()))
    layers = list(filter(_compat.is_managed, model.modules()))
    ties = [each for unit in units(layers) for each in _compat.fsdp_parts(unit)]
    ties += [each._shard for each in layers if isinstance(each, Quantizer)]
    found: dict[int, Any] = dict.fromkeys(map(id, ties))
    for each in filter(is_sharded, model.parameters() if layers else ()):
        found[id(each)] = nn.Parameter(whole(each).clone(), each.requires_grad)
    return found


def pool_calls(named: Named) -> None:
    """What has run decides the order in which a file's tensors are gathered."""
    quantizers = [each for _, each in named if isinstance(each, Quantizer)]
    for group in groups(layer for _, layer in named):
        ranks: list[Any] = [None] * dist.get_world_size(group)
        dist.all_gather_object(ranks, [each._has_run for each in quantizers], group)
        for each, *has_run in zip(quantizers, *ranks, strict=True):
            each._has_run = any(has_run)


def _is_split(layer: nn.Module) -> bool:
    if "torch.distributed.tensor" not in sys.modules or not dist.is_initialized():
        return False
    parameters: list[Any] = list(filter(is_sharded, layer.parameters(recurse=False)))
    # FSDP shards along the last axis of its mesh, and tensor parallelism adds one after that.
    others = (each for parameter in parameters for each in parameter.placements[:-1])
    is_fsdps = _compat.is_managed(layer) and all(each.is_replicate() for each in others)
    return bool(parameters) and not is_fsdps


def check_not_split(layer: nn.Module) -> None:
    if _is_split(layer):
        raise ValueError(TENSOR_PARALLEL)


def check_new_parameter(layer: nn.Module, parameter: Any) -> None:
    # FSDP comes here before it marks a layer, but only through a `__setattr__` of the layer's own.
    may_be_fsdps = _compat.is_managed(layer) or type(layer).__setattr__ is not nn.Module.__setattr__
    if is_sharded(parameter) and not may_be_fsdps:
        raise ValueError(f"{name_of(layer, OPTIMIZERS)}: {TENSOR_PARALLEL}")


def check_still_whole(model: nn.Module) -> None:
    """transformers splits layers without a word, and lends their calls plain tensors."""
    for name, layer in model.named_modules():
        if _is_split(layer) and isinstance(layer, Prepared):
            raise ValueError(f"{name or 'the model'}: {TENSOR_PARALLEL}")


def check_room(named: Named, new: list[Quantizer]) -> None:
    if any(each._observer == "learned" for each in new):
        for name, layer in named:
            if _compat.is_managed(layer):
                raise ValueError(
                    f"fully_shard has taken over {name or 'the model'}, and would not average the "
                    "gradients of learned ranges that are added now; call prepare before it"
                )


def watch(model: nn.Module) -> None:
    """Has the ranks pool what they observe, if the model turns out to be sharded."""
    is_started = dist.is_available() and dist.is_initialized()
    ranks = dist.get_world_size() if is_started else int(os.getenv("WORLD_SIZE") or 1)
    stateful = [q for q in model.modules() if isinstance(q, Quantizer) and q._observer != "dynamic"]
    if ranks > 1 and stateful:
        model.register_forward_hook(after_call)
        for each in stateful:
            each._is_pooled = True


def after_call(model: nn.Module, inputs: Any, output: Any) -> None:
    # Data-parallel models compile with no break in the graph.
    if model.training and (_compat.is_managed(model) or not torch.compiler.is_compiling()):
        _pool(model)


@torch.compiler.disable
def _pool(model: nn.Module) -> None:
    """Equal states that each took in one x have as their maximum the state that took in all."""
    if not (unit_type() and unit_type().__subclasses__()):
        return  # Nothing in this process is sharded, which spares a walk of the model.
    layers = list(model.modules())
    quantizers: list[Any] = observing(layers)
    if not quantizers or not (found := groups(layers)):
        return
    # `data`, since a compiled backward pass refuses inputs whose version has moved.
    states = [{name: each.data for name, each in q.named_buffers()} for q in quantizers]
    pooled = iter(largest([each for state in states for each in state.values()], found))
    for quantizer, state in zip(quantizers, states, strict=True):
        for name, tensor in state.items():
            values = next(pooled)
            if name == "history" and quantizer._shard is not None:
                # A learned range has started from another rank's data.
                quantizer._shard.store(values[0], where=values[0] != tensor[0])
            tensor.copy_(values)
