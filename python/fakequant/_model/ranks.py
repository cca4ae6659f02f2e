"""Keeps the ranges equal on the ranks that share a sharded model. No engine syncs buffers."""

from collections.abc import Iterable
from typing import Any

from .._layers.quantizer import Quantizer
from .._layers.watch import name_of

TENSOR_PARALLEL = (
    "the layer is split by tensor parallelism, which fakequant does not support: the parts "
    "would get different scales. Exclude it, or shard the model by data parallelism alone."
)


def split_refusal(quantizer: Quantizer) -> ValueError:
    """For a layer that was split after `prepare`."""
    return ValueError(
        f"{name_of(quantizer)} got a distributed tensor. Outside the model's call, gather it "
        f"first. Within the call, {TENSOR_PARALLEL}"
    )


def observing(layers: Iterable[Any]) -> list[Quantizer]:
    """Those whose state a training call may have moved by this rank's own data."""
    return [
        each
        for each in layers
        if isinstance(each, Quantizer)
        and each._observer != "dynamic"
        and (each._plan.role != "weight" or not each._knows_role)
        and each.training
        and each._moves()
        and not each._deferred
        and each._groups()
    ]
