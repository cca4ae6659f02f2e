"""The quantizing layer, and its state in checkpoints and under `to`."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.fx import Proxy

from .. import _checks
from .._layers import checkpoint
from .._layers.quantizer import NOTHING_PENDING, STATE, STORED
from .._layers.standalone import Standalone
from .._layers.watch import LearnedRange, name_of
from .._model.ranks import split_refusal
from .._scheme import as_scheme
from .._tensors.adapters import Call, Scales
from .._tensors.arrays import Array
from . import _compat, _observe, _shards
from ._adapter import ADAPTER
from ._memory import check_memory, is_traced, is_transformed
from ._optimizers import OPTIMIZERS

_PLAIN_TYPES = (Tensor, nn.Parameter)


def _inference_mode(mode: bool) -> AbstractContextManager[Any]:
    # Only if needed: one that Ctrl-C leaves open resets the gradient mode when it is collected.
    is_set = mode == torch.is_inference_mode_enabled()
    return nullcontext() if is_set else torch.inference_mode(mode)


def _strided(x: Tensor) -> Tensor:
    if x.is_nested:
        raise TypeError(
            "fakequant's layer takes no nested tensor. Pad it, or exclude the layer. Of a "
            "TransformerEncoder, which nests its input, prepare the whole."
        )
    # A linear layer takes a sparse input, and gives a dense result.
    return x.to_dense()


def _widened(range: Tensor) -> Tensor:
    """Tools for sharded and mixed-precision training cast parameters by themselves."""
    return range if range.dtype is torch.float32 else range.detach().float()


def _exact(entry: Tensor) -> Tensor:
    return entry if entry.dtype is torch.float64 else entry.float()


class FakeQuantize(Standalone, _compat.StatefulModule):
    __doc__ = Standalone.__doc__
    _layer_type = nn.Module
    _library = torch
    _optimizers = OPTIMIZERS
    _shard: _shards.ShardedRange | None = None

    def __setattr__(self, name: str, value: Any) -> None:
        """FSDP2 says by this how it shards and gathers a learned range."""
        super().__setattr__(name, value)
        if name != "range" or not isinstance(value, nn.Parameter):
            return
        if self._shard is not None:
            self._shard.follow(value)
            if self._shard.is_current:
                self._watch_anew(self._shard.parameter)
        elif _shards.is_sharded(value):
            self._shard = _shards.ShardedRange(value)
        elif self._watches:
            self._watch_anew(value)

    def _watch_anew(self, parameter: Tensor) -> None:
        others = [each for each in self._watches if not isinstance(each, LearnedRange)]
        is_watched = any(getattr(each, "_id", 0) == id(parameter) for each in self._watches)
        if not is_watched and OPTIMIZERS.is_trained(parameter):
            self._watches = (LearnedRange(self, parameter), *others)

    def _allocate(self, shapes: dict[str, tuple[int, ...]]) -> None:
        first = not hasattr(self, "count")
        if self._shard is not None and shapes["range"] != self._shard.whole.shape:
            raise ValueError(
                f"fully_shard has fixed the shape of the learned range of {name_of(self)}, which "
                f"needs {shapes['range']}. Run the model once, or load its checkpoint, before it."
            )
        # State that is sized under inference_mode must still be able to train.
        with _inference_mode(False):
            device = None if first else self.count.device
            fresh = {
                name: torch.zeros(shape, dtype=torch.float32, device=device)
                for name, shape in shapes.items()
            }
            # Not a buffer, or DistributedDataParallel would overwrite it with that of rank 0.
            self.pending = fresh.pop("pending").fill_(NOTHING_PENDING)
            for name, tensor in fresh.items():
                if name != "range" or self._observer != "learned":
                    self.register_buffer(name, tensor)
                elif first:
                    self.range = nn.Parameter(tensor)
                elif self._shard is not None:
                    self._write_range(tensor)
                else:
                    self.range.data, self.range.grad = tensor, None

    def _deallocate(self) -> None:
        for name in STATE:
            delattr(self, name)

    def _fit(self, shape: Sequence[int]) -> None:
        if torch.compiler.is_compiling() or (is_traced() and _compat.makes_fake_tensors()):
            raise RuntimeError(
                "fakequant's per-channel observer must have its size before torch.compile or a "
                "trace: run the model once in evaluation mode, or give FakeQuantize its channels"
            )
        super()._fit(shape)

    def _state(self) -> dict[str, Tensor]:
        if self._shard is not None and not self._shard.is_current:
            _shards.gather([self._shard])
        return self._own_state()

    def _own_state(self) -> dict[str, Tensor]:
        """Mends what tools do that move or cast parameters and buffers by themselves."""
        buffers = _compat.own_buffers(self)
        count = buffers["count"]
        if count.dtype is not torch.float32:
            with _inference_mode(False):
                buffers.update({name: each.float() for name, each in buffers.items()})
        if self.pending.device != count.device:
            self.pending = torch.full_like(buffers["history"][0], NOTHING_PENDING)
        # Faster than attributes, which a module finds only after it has failed once.
        range = self.range if self._observer == "learned" else buffers["range"]
        return {
            "range": range if self._shard is None else self._shard.whole,
            "count": buffers["count"],
            "history": buffers["history"],
            "pending": self.pending,
            "share": buffers["share"],
        }

    def _groups(self) -> int:
        return int(_compat.own_buffers(self)["count"].shape[0])

    def _observe(self, x: Tensor, mode: str, state: Any = None) -> tuple[Tensor, Tensor]:
        original = self.pending
        is_held_weight = self._held and self._plan.role == "weight"
        if is_held_weight and self.count.device != x.device and not x.is_meta:
            # A dynamic weight's quantizer had no tensor by which to follow the model.
            self.to(x.device)
        range, *rest = (state or self._state()).values()
        wide = _widened(range)
        stores = mode in ("store", _observe.STORE_IF_STARTED)
        before = wide.clone() if stores and self._shard is not None else None
        observe = _observe.observe_traced if is_traced(x) else _observe.observe
        rule = self._settings.rule(self._observer)
        given = observe(x, self._plan.evaluation_scheme, rule, mode, wide, *rest)
        if stores and wide is not range:
            range.detach().copy_(wide)
        if before is not None and self._shard is not None:
            # The rest may be older than the parameter.
            self._shard.store(wide, where=wide != before)
        if mode == "defer" and original is not self.pending and _compat.is_replica(self):
            # DataParallel drops its copies of the layer after each call.
            original.clamp_(min=self.pending.to(original.device))
        return given

    def _whole(self, weight: Tensor, like: Tensor) -> Tensor:
        if type(weight) in _PLAIN_TYPES or not _shards.is_sharded(weight):
            return weight
        return _shards.whole(weight).to(like)

    def _change(self) -> Tensor:
        if self._shard is None:
            change: Tensor = super()._change()
            return change
        range = (self.range if self._shard.is_current else self._shard.with_gradient()).float()
        return range - self._constant(range)

    def _constant(self, tensor: Tensor) -> Tensor:
        if not is_traced() or _compat.is_script_tracing() or tensor.dtype is not torch.float32:
            return tensor.detach()
        # make_fx and torch.export drop a detach, but no gradient passes through integers.
        return tensor.view(torch.int32).view(torch.float32)

    def _start_among_ranks(self, x: Tensor) -> tuple[Tensor, Tensor]:
        if self._shard is not None and self._is_pooled:
            return self._observe(x, "store")
        if self._is_eager(x):
            return super()._start_among_ranks(x)
        return self._observe(x, _observe.STORE_IF_STARTED)

    def _is_eager(self, x: Tensor) -> bool:
        if torch.compiler.is_compiling() or _compat.is_script_tracing() or is_transformed():
            return False
        return type(x) in _PLAIN_TYPES and not x.is_meta

    def _is_plain(self, x: Tensor) -> bool:
        if is_traced(x) or type(x) not in _PLAIN_TYPES or self._shard is not None:
            return False
        check_memory("x", x)
        if self._plan.observer == "dynamic":
            return True
        buffers = _compat.own_buffers(self)
        is_cast = self._observer == "learned" and self.range.dtype is not torch.float32
        return ADAPTER.is_dense(x) and buffers["count"].device == x.device and not is_cast

    def _is_values(self, x: Tensor) -> bool:
        if is_traced(x) or type(x) not in _PLAIN_TYPES or not x.is_cpu:
            return False
        has_gradient = x.requires_grad and torch.is_grad_enabled()
        return not has_gradient and forward_ad.unpack_dual(x).tangent is None

    def _cast(self, x: Tensor, dtype: str) -> Tensor:
        wanted: torch.dtype = getattr(torch, dtype)
        return x.to(wanted)

    def _stamp(self, count: Tensor) -> object:
        return _compat.version_of(count)

    def _is_capturing(self, count: Tensor) -> bool:
        return count.is_cuda and torch.cuda.is_current_stream_capturing()

    def _recall(self, x: Tensor, state: dict[str, Tensor]) -> Any:
        plan, rule = self._plan, self._settings.rule(self._observer)
        clipped = plan.estimator == "clipped"
        return _observe.recall(x, plan.evaluation_scheme, rule, clipped, *state.values())

    def _train(self, x: Tensor) -> Any:
        plan = self._plan
        given = self._arguments(*self._observe(x, "defer" if self._deferred else "store"))
        call = Call(as_scheme(plan.scheme), Scales(**given), clipped=plan.estimator == "clipped")
        return ADAPTER.fake_quantize(x, call, None)

    def _ranks(self) -> int:
        return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1

    def _read_state(self) -> dict[str, Array]:
        state = {} if self._observer == "dynamic" else self._state()
        return {name: each.float().numpy(force=True).copy() for name, each in state.items()}

    def _write_state(self, state: dict[str, Array]) -> None:
        self._has_started = self._started_alone = False
        self._settled = None, False
        groups = len(state["count"])
        if groups != self._groups():
            self._allocate(self._state_shapes(groups))
        for name, tensor in self._own_state().items():
            with _inference_mode(tensor.is_inference()):
                tensor.detach().copy_(torch.from_numpy(state[name]))
        self._write_range(torch.from_numpy(state["range"]))

    def _write_range(self, values: Tensor) -> None:
        """To the shard, if there is one."""
        if self._shard is not None and not values.is_meta:
            self._shard.find_part()
            self._shard.store(self._shard.whole.copy_(values))

    def _add_buffer(self, name: str, values: Array) -> None:
        with _inference_mode(False):
            self.register_buffer(name, torch.from_numpy(values))

    def _pinned(self, x: Tensor) -> dict[str, Tensor]:
        pins = super()._pinned(x)
        if pins[self._pins[0]].device == x.device or not self._is_eager(x):
            return pins
        # They were made on the host.
        with _inference_mode(False):
            return Standalone._pinned(self.to(x.device), x)

    def _drop_gradient(self) -> None:
        (self.range if self._shard is None else self._shard.parameter).grad = None

    def _fold(self, extremes: Tensor) -> None:
        range, *rest = self._state().values()
        _observe.fold(extremes, self._settings.rule(self._observer), wide := _widened(range), *rest)
        if wide is not range:
            range.detach().copy_(wide)
        self._write_range(wide)

    def _note_call(self) -> None:
        if not torch.compiler.is_compiling() and not self._has_run:
            self._has_run = True

    def forward(self, x: Tensor) -> Tensor:
        if not isinstance(x, Tensor):
            if isinstance(x, Proxy) and (path := x.tracer.path_of_module(self)):
                return x.tracer.create_proxy("call_module", path, (x,), {})
            raise _checks.wrong_type("x", "a torch tensor for fakequant's layer", x)
        if type(x) not in _PLAIN_TYPES and _shards.is_sharded(x):
            raise split_refusal(self)
        if not x.is_floating_point():
            raise TypeError(f"x must be float16, bfloat16, float32 or float64, got {x.dtype}")
        if x.layout is not torch.strided or x.is_nested:
            x = _strided(x)
        self._note_call()
        y: Tensor = self._quantize(x)
        return y

    def _convert(self, apply: Callable[[Any], Any], conversion: Any) -> None:
        def keeping_dtype(tensor: Tensor) -> Tensor:
            result: Tensor = conversion(tensor)
            return result if result.dtype == tensor.dtype else tensor.to(result.device)

        was_meta = self._observer != "dynamic" and self.count.is_meta
        apply(keeping_dtype)
        if self._shard is not None:
            # A conversion may make a new parameter, or take the old one's hooks.
            self._shard.follow(self.range)
            self._watches = tuple(w for w in self._watches if not isinstance(w, LearnedRange))
        if was_meta:
            # to_empty leaves memory as it finds it.
            self._allocate(self._state_shapes(self._groups()))
        elif self._observer != "dynamic" and not self.pending.is_meta:
            self.pending = keeping_dtype(self.pending)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        checkpoint.migrate_pickled(self)
        self._watch_range()

    def get_extra_state(self) -> Tensor:
        device = "cpu" if self._observer == "dynamic" else self.count.device
        return torch.tensor(checkpoint.header(self), device=device)

    def set_extra_state(self, state: Tensor) -> None:
        """For tools that load one entry at a time."""
        if not state.is_meta:
            header = {checkpoint.HEADER: state.float().numpy(force=True)}
            checkpoint.restore(self, checkpoint.migrated(self, header))

    def _receive(self, state: dict[str, Any], prefix: str) -> None:
        found = {
            name: state[prefix + name] for name in checkpoint.ENTRIES if prefix + name in state
        }
        if _shards.is_sharded(found.get("range")) and not found["range"].is_meta:
            found["range"] = _shards.whole(found["range"])
        if any(type(each) not in _PLAIN_TYPES or each.is_meta for each in found.values()):
            return  # They have no values to check here, and torch loads them as they are.
        arrays = {name: _exact(each).numpy(force=True) for name, each in found.items()}
        checkpoint.restore(self, new := checkpoint.migrated(self, arrays))
        # torch loads them once more, which `assign=True` and the lists of keys rely on.
        if new.state:
            device = next(iter(found.values())).device
            for name in STORED if "history" in found else found.keys() & STORED:
                entry = torch.tensor(new.state[name], device=device)
                if self._shard is not None and name == "range":
                    entry = _shards.part(entry, self._shard.parameter)
                state[prefix + name] = entry
        state[prefix + checkpoint.HEADER] = torch.tensor(checkpoint.header(self), device="cpu")
