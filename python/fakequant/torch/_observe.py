"""The native observer on torch tensors, directly and as an operator that compilers can trace."""

import itertools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils.module_tracker import ModuleTracker
from torch.utils.weak import WeakIdKeyDictionary

from .. import _core
from .._layers.calls import Calls
from .._layers.quantizer import NOTHING_PENDING, check_started
from .._scheme import as_scheme
from .._tensors.adapters import Call, scale_dtype
from . import _autograd
from ._adapter import ADAPTER
from ._memory import check_memory

# The action of a compiled graph that cannot know beforehand whether a learned range has started.
STORE_IF_STARTED = "store if started"
_TRACKER = ModuleTracker()
# By a layer's `pending`, which is how an operator in a graph knows the layer.
_CALLS = WeakIdKeyDictionary()


def _outputs(x: Tensor, scheme: str, groups: list[int]) -> tuple[Tensor, Tensor]:
    parsed = as_scheme(scheme)
    shape = () if parsed._has_two_levels else tuple(groups)
    dtype = getattr(torch, scale_dtype(ADAPTER.dtype_name(x.dtype)))
    # Not the adapter's `empty`, which needs lengths that a tracer may leave open.
    first = x.new_empty(shape, dtype=dtype)
    return first, x.new_empty((0,) if parsed.symmetric else shape, dtype=dtype)


def _once(
    x: Tensor, pending: Tensor, in_graph: bool, run: Callable[..., tuple[Tensor, Tensor]]
) -> tuple[Tensor, Tensor]:
    """`run("store")`, unless the backward pass is recomputing the call."""
    is_again, is_cpu = _TRACKER.is_bw, x.is_cpu
    if not is_cpu and torch.cuda.is_current_stream_capturing():
        # A CUDA graph replays kernels, and none of this code.
        return run("evaluate" if is_again else "store")
    if (calls := _CALLS.get(pending)) is None:
        calls = _CALLS[pending] = Calls()
    # On a GPU the observer's kernel takes it, and only a recomputed call waits for that.
    sample: Any = _core.fingerprint(x) if is_cpu else x.new_empty((), dtype=torch.int64)
    scales = run("evaluate" if is_again else "store", None if is_cpu else sample)
    if is_again:
        found = calls.recall(sample)
        return scales if found is None else _copies(found, x.device)
    if in_graph:
        # A graph reuses the memory of its results, and may own all that it allocates.
        kept = sample if is_cpu else _copies([sample], "cpu")[0]
        calls.note(kept, _copies(scales, "cpu"))
        return scales
    noted: tuple[Tensor, Tensor] = calls.note(sample, scales)
    return noted


def _copies(tensors: Iterable[Tensor], device: Any) -> Any:
    return tuple(each.to(device, copy=True, non_blocking=True) for each in tensors)


def observe(
    x: Tensor, scheme: str, observer: str, action: str, *state: Tensor, in_graph: bool = False
) -> tuple[Tensor, Tensor]:
    check_memory("x", x)
    if action == STORE_IF_STARTED:
        check_started(state[2])
        action = "store"
    parsed = as_scheme(scheme)
    native = parsed._native
    first, zero_point = _outputs(x, scheme, native.scale_shape(x.shape))
    # Channels keep their order when the axes change theirs, and blocks do not.
    if parsed.block is None and not ADAPTER.is_dense(x):
        order, moved = ADAPTER.reorder(x, Call(parsed))
        x, native = x if order is None else x.permute(order), moved.scheme._native
    x = ADAPTER.dense(x)

    def run(action: str, sample: Tensor | None = None) -> tuple[Tensor, Tensor]:
        queue = ADAPTER.queue(x)
        _core.observe(x, native, observer, action, state, first, zero_point, sample, queue)
        return first, zero_point

    if action != "store" or observer == "learned":
        return run(action)
    return _once(x, state[3], in_graph, run)


def _recall(x: Tensor, arguments: Any, mask: Tensor | None = None) -> Tensor:
    out: Tensor = ADAPTER.empty_like(x)
    _core.recall(x, *arguments, out, mask, ADAPTER.queue(x))  # type: ignore[call-arg]
    return out


def _recall_masked(x: Tensor, arguments: Any) -> tuple[Tensor, Tensor]:
    mask = ADAPTER.empty_mask(x)
    return _recall(x, arguments, mask), mask


def recall(x: Tensor, scheme: str, observer: str, clipped: bool, *state: Tensor) -> Any:
    """Rounds a dense x by a state whose groups have all seen data."""
    arguments = as_scheme(scheme)._native, observer, state
    if clipped and _autograd.needs_grad(x):
        return _autograd.masked(x, ADAPTER, _recall_masked, arguments)
    return _autograd.straight_through(x, _recall, arguments)


def _store(
    x: Tensor,
    scheme: str,
    observer: str,
    # Not "mode", which clashes with an argument of torch's own.
    action: str,
    range: Tensor,
    count: Tensor,
    history: Tensor,
    pending: Tensor,
    # A program that was exported with version 1 of the state has none.
    share: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    state = range, count, history, pending, torch.zeros_like(count) if share is None else share
    return observe(x, scheme, observer, action, *state, in_graph=True)


def _peek(
    x: Tensor,
    scheme: str,
    observer: str,
    action: str,
    range: Tensor,
    count: Tensor,
    history: Tensor,
    share: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """For the actions that store nothing. It also returns what "defer" would add to `pending`."""
    pending = torch.full_like(range, NOTHING_PENDING)
    return *_store(x, scheme, observer, action, range, count, history, pending, share), pending


# "defer" goes through `_peek`, so no graph changes `pending` here, or passes a copy of it.
_store_operator = torch.library.custom_op(
    "fakequant::observe", _store, mutates_args=("range", "count", "history", "share")
)
# A checkpointed graph may run this again, which it could not do with inputs that count as changed.
_peek_operator = torch.library.custom_op("fakequant::peek", _peek, mutates_args=())
# Their results take no part in autograd. A `detach` would not do, since tracers drop it.
_LIBRARY = torch.library.Library("fakequant", "FRAGMENT")
for _name, _key in itertools.product(("observe", "peek"), ("AutogradCPU", "AutogradCUDA")):
    _LIBRARY.impl(_name, torch.library.fallthrough_kernel, _key)


@_store_operator.register_fake
def _fake_observe(x: Tensor, scheme: str, *rest: object) -> tuple[Tensor, Tensor]:
    parsed = as_scheme(scheme)
    if parsed.block is None and isinstance(parsed.axis, int):
        # Leaves the other lengths open.
        return _outputs(x, scheme, [x.shape[parsed.axis]])
    whole = parsed.block is None or parsed._has_two_levels
    return _outputs(x, scheme, [] if whole else parsed._native.scale_shape(list(map(int, x.shape))))


@_peek_operator.register_fake
def _fake_peek(
    x: Tensor, scheme: str, observer: str, action: str, range: Tensor, *rest: object
) -> tuple[Tensor, Tensor, Tensor]:
    first, zero_point = _fake_observe(x, scheme)
    return first, zero_point, torch.empty_like(range)


def observe_traced(
    x: Tensor, scheme: str, observer: str, action: str, *state: Tensor
) -> tuple[Tensor, Tensor]:
    range, count, history, pending, share = state
    arguments = x.detach(), scheme, observer, action, range.detach(), count, history
    if action in ("store", STORE_IF_STARTED):
        first, zero_point = _store_operator(*arguments, pending, share)
        return first, zero_point
    first, zero_point, extremes = _peek_operator(*arguments, share)
    if action == "defer":
        pending.clamp_(min=extremes)
    return first, zero_point


def fold(extremes: Tensor, observer: str, *state: Tensor) -> None:
    _core.fold(extremes, observer, state, ADAPTER.queue(extremes))
