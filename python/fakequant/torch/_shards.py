"""Tensors of which FSDP2 leaves each rank a part."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.module_tracker import ModuleTracker

_TRACKER = ModuleTracker()


def is_sharded(tensor: object) -> bool:
    # The module is slow to import, and whoever has made a DTensor has done so.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def whole(tensor: Any) -> Tensor:
    """A collective, if it is sharded. It passes no gradient."""
    found: Tensor = tensor.detach().full_tensor() if is_sharded(tensor) else tensor
    return found


def part(values: Tensor, like: Any) -> Any:
    """A DTensor that is laid out as `like`, of values that every rank has."""
    distribute = sys.modules["torch.distributed.tensor"].distribute_tensor
    return distribute(values, like.device_mesh, like.placements, src_data_rank=None)


def largest(tensors: Sequence[Tensor], groups: Iterable[Any]) -> list[Tensor]:
    """The maximum of each over the ranks, by one collective for each process group."""
    joined = torch.cat([each.flatten().to(tensors[0].device) for each in tensors])
    for group in groups:
        dist.all_reduce(joined, dist.ReduceOp.MAX, group)
    parts = joined.split([each.numel() for each in tensors])
    return [one.view(t.shape).to(t.device) for one, t in zip(parts, tensors, strict=True)]


class ShardedRange:
    """A learned range whose parameter is sharded, and a whole copy for the observer.

    What FSDP gathers would not do: it may have lost precision, and any write to it is lost.
    """

    def __init__(self, parameter: Any) -> None:
        self.parameter, self.mesh = parameter, parameter.device_mesh
        # Whether `whole` is known to hold the parameter's values.
        self.is_current = False
        with torch.inference_mode(False):
            self.whole = torch.zeros(
                parameter.shape, dtype=torch.float32, device=self.mesh.device_type
            )
            indices = torch.arange(self.whole.numel(), device=self.whole.device)
            # Where this rank's part lies.
            self._indices = part(indices.view(parameter.shape), parameter).to_local()
        self.find_part()

    def find_part(self) -> None:
        """FSDP moves it at times. A plain tensor is what torch.compile can write to."""
        with torch.no_grad():
            self._own: Tensor = self.parameter.to_local().data

    def follow(self, parameter: Tensor) -> None:
        """FSDP has put this on the layer, as it does on all ranks together around a call."""
        self.is_current = not is_sharded(parameter)
        if not self.is_current:
            # Of another mesh, it is what `reshard_after_forward=N` keeps for a while.
            if parameter.device_mesh == self.mesh:  # type: ignore[attr-defined]
                self.parameter = parameter
        elif _TRACKER.is_bw:
            pass  # A recomputed call rounds as it did.
        elif parameter.dtype is torch.float32:
            self.find_part()
            self.whole.copy_(parameter.detach())
        else:
            gather([self])

    def spread(self) -> Tensor:
        """This rank's part in its place, amid -inf."""
        self.find_part()
        own = self._own.to(self.whole)
        return torch.full_like(self.whole, -torch.inf).put_(self._indices, own)

    def store(self, values: Tensor, where: Tensor | None = None) -> None:
        """Writes this rank's part of whole values to the parameter."""
        new = values.take(self._indices).to(self._own)
        if where is not None:
            new = new.where(where.take(self._indices).to(new.device), self._own)
        self._own.copy_(new)

    def with_gradient(self) -> Tensor:
        """All of it outside its own unit's call. The gradient is averaged, as FSDP's is."""
        partial = [sys.modules["torch.distributed.tensor"].Partial()] * self.mesh.ndim
        summed: Tensor = self.parameter.full_tensor(grad_placements=partial)
        return summed / self.mesh.size()  # type: ignore[no-any-return]


def gather(ranges: Sequence[ShardedRange]) -> None:
    """Renews their whole copies, by one collective for each axis of a mesh."""
    for mesh in dict.fromkeys(each.mesh for each in ranges):
        alike = [each for each in ranges if each.mesh == mesh]
        found = largest([each.spread() for each in alike], mesh.get_all_groups())
        for each, values in zip(alike, found, strict=True):
            each.whole.copy_(values)


@contextmanager
def gathered(ranges: Iterable[ShardedRange | None]) -> Iterator[None]:
    """In the block, they are read and written through their whole copies at no further cost."""
    found = [(each, each.is_current) for each in ranges if each is not None]
    gather([each for each, _ in found])
    try:
        for each, _ in found:
            each.is_current = True
        yield
    finally:
        for each, was_current in found:
            each.is_current = was_current
