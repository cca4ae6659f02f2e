"""The quantizing layer, and its state in checkpoints."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import Tensor, nn

from .._layers import checkpoint
from .._layers.calls import Calls
from .._layers.quantizer import NOTHING_PENDING, PINNED, STATE, STORED
from .._layers.standalone import Standalone
from .._model.ranks import split_refusal
from .._tensors.adapters import FLOAT_DTYPES
from .._tensors.arrays import Array
from . import _fleet, _graphs
from ._compat import (
    ExactState,
    force_dynamic,
    in_dygraph_mode,
    incoming_checkpoint,
    is_capturing,
    is_in_backward,
    is_tracing,
    not_to_static,
    own_buffers,
    own_parameters,
)
from ._deployable import Deployable
from ._observe import fold, observe, observe_and_round, observe_sampled, recall, training_seed
from ._optimizers import OPTIMIZERS
from ._plugin import check_tensor, dtype_name, keeping_dtypes
from ._qat import QAT_ENTRIES, from_qat
from ._state import Receiver, derived_entry, entry_array, overwrite


def in_static_mode() -> bool:
    """Whether the user builds a program, whose tensors get values only when it runs."""
    return not paddle.in_dynamic_mode() and not is_tracing()


def check_input(x: Any) -> None:
    """The operators check this too, but only after the state has been given its size."""
    check_tensor("x", x)
    dtype = dtype_name(x.dtype)
    if dtype not in FLOAT_DTYPES:
        raise TypeError(f"x must be float16, bfloat16, float32 or float64, got {dtype}")


class PaddleQuantizer(Deployable, ExactState):
    """What FakeQuantize shares with the layers of `Quanter` and `Observer`."""

    _library = paddle
    _for_paddle = True
    _optimizers = OPTIMIZERS
    _calls: Calls | None = None
    # Its entries in a checkpoint.
    _entries: tuple[str, ...] = checkpoint.ENTRIES

    def _tensor(self, name: str) -> Tensor:
        """Part of the state itself, even while a static graph is being built."""
        buffers = own_buffers(self)
        tensor: Tensor = buffers[name] if name in buffers else own_parameters(self)[name]
        return tensor

    def _groups(self) -> int:
        return int(self._tensor("count").shape[0])

    def _allocate(self, shapes: dict[str, tuple[int, ...]]) -> None:
        for name, shape in shapes.items():
            value = NOTHING_PENDING if name == "pending" else 0
            is_learned = name == "range" and self._observer == "learned"
            if in_static_mode():
                # A program has no buffers. Its startup program fills parameters.
                fill = nn.initializer.Constant(value)
                options = paddle.ParamAttr(initializer=fill, trainable=is_learned)
                own_parameters(self)[name] = self.create_parameter(list(shape), options, "float32")
                continue
            if name not in own_buffers(self) and name not in own_parameters(self):
                if is_learned:
                    zeros = nn.initializer.Constant()
                    self.range = self.create_parameter([1], None, "float32", False, zeros)
                else:
                    self.register_buffer(name, paddle.zeros([1], "float32"), name in STORED)
            overwrite(self._tensor(name), np.full(shape, value, np.float32))

    def _deallocate(self) -> None:
        for name in STATE:
            delattr(self, name)

    def _outdate(self) -> None:
        _graphs.outdate(self)

    def _note_call(self) -> None:
        if not self._has_run:
            self._has_run = True
        if not paddle.in_dynamic_mode():
            _graphs.note_trace(self)

    def _is_eager(self, x: Tensor) -> bool:
        return isinstance(x, Tensor) and paddle.in_dynamic_mode()

    def _store_once(self, x: Tensor) -> tuple[Tensor, Tensor]:
        if not self._is_eager(x):
            return self._observe(x, "store")
        mode = "evaluate" if is_in_backward() else "store"
        rule, scheme = self._settings.rule(self._observer), self._plan.evaluation_scheme
        scales, sample = observe_sampled(x, scheme, rule, mode, self._state())
        if mode == "store":
            return self._own_calls().note(sample, scales)
        return self._own_calls().recall(sample) or scales

    def _own_calls(self) -> Calls:
        if self._calls is None:
            self._calls = Calls()
        return self._calls

    def _is_plain(self, x: Tensor) -> bool:
        return isinstance(x, Tensor) and in_dygraph_mode()

    def _is_values(self, x: Tensor) -> bool:
        if not self._is_plain(x) or not x.place.is_cpu_place():
            return False
        return x.stop_gradient or not paddle.is_grad_enabled()

    def _cast(self, x: Tensor, dtype: Any) -> Tensor:
        return x.astype(dtype)

    def _stamp(self, count: Tensor) -> object:
        return count.data_ptr(), count.inplace_version

    def _is_capturing(self, count: Tensor) -> bool:
        return count.place.is_gpu_place() and is_capturing()

    def _recall(self, x: Tensor, state: dict[str, Tensor]) -> Any:
        y = recall(x, self._plan, self._settings.rule(self._observer), state)
        # Every operator on the state counts as a write.
        vars(self)["_settled"] = self._stamp(state["count"]), True
        return y

    def _train(self, x: Tensor) -> Tensor | None:
        if is_in_backward():
            return None
        mode, rule = "defer" if self._deferred else "store", self._settings.rule(self._observer)
        y, scales, sample = observe_and_round(x, self._plan, rule, mode, self._state())
        if mode == "store":
            self._own_calls().note(sample, scales)
        return y

    def _start_among_ranks(self, x: Tensor) -> tuple[Tensor, Tensor]:
        is_pooled = self._is_pooled and _fleet.groups()
        return self._observe(x, "store") if is_pooled else super()._start_among_ranks(x)

    def _switch(self, enabled: bool, frozen: bool, held: bool) -> None:
        changes = (enabled and not frozen) != (self._enabled and not self._frozen)
        super()._switch(enabled, frozen, held)
        if changes and self._observer == "learned" and _fleet.groups():
            # Fleet makes up a gradient of zeros, to which an optimizer adds momentum and decay.
            self.range.stop_gradient = frozen or not enabled

    def _seed(self) -> Tensor | None:
        return training_seed()

    def _ranks(self) -> int:
        return dist.get_world_size() if dist.is_initialized() else 1

    def _state(self) -> dict[str, Tensor]:
        if self._observer != "learned" and in_dygraph_mode():
            # Faster than attributes, which a layer finds only after it has failed once.
            buffers = own_buffers(self)
            return {name: buffers[name] for name in STATE}
        return {name: getattr(self, name) for name in STATE}

    def _bounds(self, x: Tensor, axes: list[int]) -> list[Tensor]:
        # Paddle reduces no half-precision tensor on a CPU.
        return super()._bounds(x if x.dtype == paddle.float64 else x.astype("float32"), axes)

    def _observe(self, x: Tensor, mode: str, state: Any = None) -> tuple[Tensor, Tensor]:
        rule = self._settings.rule(self._observer)
        return observe(x, self._plan.evaluation_scheme, rule, mode, state or self._state())

    def _read_state(self) -> dict[str, Array]:
        own = own_buffers(self) | own_parameters(self)
        return {name: np.array(each) for name, each in own.items() if name not in checkpoint.PINS}

    def _add_buffer(self, name: str, values: Array) -> None:
        self.register_buffer(name, paddle.to_tensor(values))

    def _write_state(self, state: dict[str, Array]) -> None:
        self._has_started = self._started_alone = False
        self._settled = None, False
        for name, values in state.items():
            overwrite(self._tensor(name), values)

    def _drop_gradient(self) -> None:
        if isinstance(range := self._tensor("range"), Tensor):
            range.clear_gradient(False)

    def _fold(self, extremes: Tensor) -> None:
        fold(extremes, self._settings.rule(self._observer), self._state())

    def _with_gradients(self, first: Tensor, zero_point: Tensor) -> tuple[Tensor, Tensor]:
        with keeping_dtypes():
            return super()._with_gradients(first, zero_point)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        checkpoint.migrate_pickled(self)
        self._watch_range()

    def _load(self, entries: dict[str, Array], _: object = None) -> None:
        checkpoint.restore(self, checkpoint.migrated(self, entries))

    def _load_header(self, values: Array) -> None:
        """For loaders that set each entry of the model's own state_dict."""
        new = checkpoint.migrated(self, {checkpoint.HEADER: values})
        gets_pins = new.pins.given() and not self._pins
        if gets_pins or self._observer == "dynamic" != self._observer_if(new.held):
            raise ValueError(
                f"the checkpoint has a calibrated range or pinned scales for {self._describe()}, "
                "which has no entry for them yet. Load it with set_state_dict."
            )
        checkpoint.restore(self, new)

    def _receive(self, state: dict[str, Any], prefix: str, found: Mapping[str, Any]) -> None:
        """Has `set_state_dict` take all that a checkpoint of any version has for this layer."""
        entries = {name: entry_array(each) for name, each in found.items()}
        own = {name: state.pop(prefix + name) for name in self._entries if prefix + name in state}
        shapes: dict[str, Any] = {name: list(each.shape) for name, each in entries.items()}
        try:
            if "_scale" in entries:
                entries = from_qat(self, prefix, entries)
            new = checkpoint.migrated(self, entries)
        except ValueError as error:
            # Paddle skips them as it does a weight of another shape, and its warning shows this.
            shapes = {name: [str(error)] for name in found}
        else:
            if self._observer_if(new.held) == "dynamic":
                shapes = {name: each for name, each in shapes.items() if name not in STORED}
            else:
                # So that they are listed as missing.
                optional = *entries, "share", *checkpoint.PINS
                shapes |= {name: [] for name in own if name not in optional}
            shapes |= {PINNED + n: [] for n in new.pins.given() if PINNED + n not in entries}
        for index, (name, shape) in enumerate(shapes.items()):
            load = partial(self._load, entries) if index == 0 else lambda _: None
            state[prefix + name] = Receiver(getattr(own.get(name), "name", ""), shape, load)

    def _edit_state(self, state: dict[str, Any], prefix: str) -> None:
        if (incoming := incoming_checkpoint()) is None:
            header = paddle.to_tensor(checkpoint.header(self))
            state[prefix + checkpoint.HEADER] = derived_entry(header, self._load_header)
            return
        source, by_structure = incoming
        keys = {name: prefix + name for name in (*self._entries, *QAT_ENTRIES)}
        if not by_structure:
            keys = {name: state[key].name for name, key in keys.items() if key in state}
        found = {name: source[key] for name, key in keys.items() if key in source}
        if self._is_late and not found and by_structure and checkpoint.is_version_1(source):
            self._load(checkpoint.turned_off(self))
            for name in self._entries:
                state.pop(prefix + name, None)
        else:
            self._receive(state, prefix, found)


@force_dynamic
class FakeQuantize(Standalone, PaddleQuantizer):
    __doc__ = Standalone.__doc__
    _layer_type = nn.Layer

    @not_to_static
    def forward(self, x: Tensor) -> Tensor:
        if isinstance(x, Tensor) and _fleet.is_split(x):
            raise split_refusal(self)
        check_input(x)
        self._note_call()
        y: Tensor = self._quantize(x)
        return y
