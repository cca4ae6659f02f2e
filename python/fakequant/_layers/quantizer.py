"""A quantizer's forward pass and state. Each framework's layer supplies the primitives."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from .. import _checks, _core
from .._scheme import as_scheme
from .._tensors.adapters import Call, Tensor, adapter_for
from .._tensors.arrays import Array, dtype_name, to_array
from .._tensors.functional import fake_quantize, quantize, quantize_gradient
from .._tensors.scales import Scales
from .rotation import Rotation
from .settings import Plan, Settings
from .sharing import Peer, extremes, largest_state
from .site import Site
from .watch import LearnedRange, Optimizers, Watch

# What a checkpoint holds, and what `pending` holds where there is no data: see observer.h.
STORED = ("range", "count", "history", "share")
# In the order of the native calls.
STATE = ("range", "count", "history", "pending", "share")
# Before a field of Scales, the name of the buffer that pins it.
PINNED = "pinned_"
NOTHING_PENDING = _core.NOTHING_PENDING
# What ties a quantizer to one run of training, and so is no part of a copy.
_TRANSIENT = (
    "_deferred",
    "_step_hooks",
    "_watches",
    "_calls",
    "_has_started",
    "_started_alone",
    "_settled",
)

_WOULD_NEVER_MEET = (
    "a learned quantizer would start from each rank's own data, and the ranks' ranges would never "
    "meet. Call update_on_step(model, optimizer), or first calibrate with process_group on data "
    "that leaves no channel at 0."
)


def _as_matrix(weight: Tensor, transposed_groups: int) -> Tensor:
    """A convolution's weight as (out, everything else)."""
    rows, columns = weight.shape[0], weight.shape[1]
    if not transposed_groups:
        return weight.reshape([rows, -1])
    grouped = weight.reshape([transposed_groups, rows // transposed_groups, columns, -1])
    return grouped.moveaxis(1, 2).reshape([transposed_groups * columns, -1])


def _from_matrix(matrix: Tensor, shape: Sequence[int], transposed_groups: int) -> Tensor:
    if transposed_groups:
        grouped = [transposed_groups, shape[1], shape[0] // transposed_groups, -1]
        matrix = matrix.reshape(grouped).moveaxis(1, 2)
    return matrix.reshape(shape)


def check_started(history: Tensor) -> None:
    """For a learned range in training on several ranks, without update_on_step."""
    if not (history.reshape(-1, history.shape[-1]) > 0).any(0).all():
        raise RuntimeError(_WOULD_NEVER_MEET)


class Quantizer:
    """The part of a quantizing layer that is the same in every framework."""

    training: bool
    range: Tensor
    count: Tensor
    history: Tensor
    pending: Tensor
    share: Tensor

    _settings: Settings
    _plan: Plan
    # The observer that the state is laid out for, or "dynamic" if there is no state.
    _observer: str
    _optimizers: Optimizers
    # The framework's module.
    _library: Any
    _for_paddle = False
    # Those that share its range, itself among them.
    _peers: tuple[Peer, ...] = ()
    # False for a quanter that learns from its first input whether it has a weight.
    _knows_role = True
    # Whether any of `_step_hooks`, which are update_on_step's, is left.
    _deferred = False
    _step_hooks: tuple[Any, ...] = ()
    _watches: tuple[Watch, ...] = ()
    _has_run = False
    # Whether every learned range is known to have left 0.
    _has_started = False
    # A version of `count`, and whether every group had seen data by then.
    _settled: tuple[object, bool] = (None, False)
    # Whether one rank calibrated it after a data-parallel wrapper had made the ranks equal.
    _started_alone = False
    # Whether a hook on the model makes the ranks' states equal after each call, if it is sharded.
    _is_pooled = False
    # Whether the first `prepare` left its layer in float, so that data of that time lacks it.
    _is_late = False
    # False for a layer that only observes.
    _rounds = True
    _enabled = True
    _frozen = False
    # Whether calibration chose the range, so that following the abs-max would undo it.
    _held = False
    # The fields of Scales that a weight is pinned to: see pins.py.
    _pins: tuple[str, ...] = ()
    # Set by `optimize`. Its ranges, pins and codes are then those of the rotated tensor.
    _rotation: Rotation | None = None
    # While `calibrate` runs, this gets each input, and nothing is rounded or stored.
    _listener: Callable[[Tensor], None] | None = None

    @property
    def enabled(self) -> bool:
        """If False, the input is returned as it is. The observer still sees it."""
        return self._enabled

    @enabled.setter
    def enabled(self, value: bool) -> None:
        self._switch(_checks.flag("enabled", value), self._frozen, self._held)

    @property
    def frozen(self) -> bool:
        """If True, the range stays as it is in training too. False also frees a calibrated one."""
        return self._frozen

    @frozen.setter
    def frozen(self, value: bool) -> None:
        frozen = _checks.flag("frozen", value)
        self._switch(self._enabled, frozen, self._held and frozen)

    def _holds(self, clips: bool) -> bool:
        """Whether a calibrated range is to stay, as its method clips or does not."""
        return clips

    def _hold(self, held: bool) -> None:
        self._switch(self._enabled, self._frozen, held)

    def _switch(self, enabled: bool, frozen: bool, held: bool) -> None:
        if (enabled, frozen, held) == (self._enabled, self._frozen, self._held):
            return
        self._outdate()
        replans = held != self._held
        self._enabled, self._frozen, self._held = enabled, frozen, held
        if replans:
            self._replan(self._settings)
        # An optimizer goes on applying momentum and decay to a gradient of zeros.
        if (frozen or not enabled) and self._observer == "learned":
            self._drop_gradient()

    def _observer_if(self, held: bool) -> str:
        """What `_observer` would then be."""
        return self._settings.observer_for(self._plan.role, held)

    def _replan(self, settings: Settings) -> None:
        """Follows new settings, or `_held`. State that changes its layout is left blank."""
        layout = self._observer, self._settings.scheme.symmetric
        groups = 0 if self._observer == "dynamic" else self._groups()
        self._settings = settings
        if "_plan" in vars(self):
            self._plan = settings.replan(self._plan, self._for_paddle, self._held)
        observer = self._observer_if(self._held)
        if (observer, settings.scheme.symmetric) != layout:
            self._create_state(settings, observer, groups or None)

    def _outdate(self) -> None:
        """Comes before a change that a graph which is already built would not notice."""

    def _note_call(self) -> None:
        raise NotImplementedError

    def _drop_gradient(self) -> None:
        raise NotImplementedError

    def _allocate(self, shapes: dict[str, tuple[int, ...]]) -> None:
        """Gives the state these shapes and its first values. `range` stays the same object."""
        raise NotImplementedError

    def _deallocate(self) -> None:
        raise NotImplementedError

    def _observe(self, x: Tensor, mode: str, state: Any = None) -> tuple[Tensor, Tensor]:
        """Runs the native observer, which gives the plan's `given` and any zero point.

        `state` stands in for `_state()`.
        """
        raise NotImplementedError

    def _bounds(self, x: Tensor, axes: list[int]) -> list[Tensor]:
        return [x.amin(axes, True), x.amax(axes, True)]

    def _is_eager(self, x: Tensor) -> bool:
        """Whether x has values, and this code runs anew on each call."""
        raise NotImplementedError

    def _seed(self) -> Tensor:
        """For stochastic rounding. With None, fake_quantize draws one."""
        return None

    def _is_plain(self, x: Tensor) -> bool:
        """Whether an eager call can lend x and the state to a kernel as they are."""
        raise NotImplementedError

    def _is_values(self, x: Tensor) -> bool:
        """Whether x is on the host, and nothing traces or differentiates what is made of it."""
        raise NotImplementedError

    def _cast(self, x: Tensor, dtype: str) -> Tensor:
        raise NotImplementedError

    def _stamp(self, count: Tensor) -> object:
        """It changes when the tensor is replaced, or when the framework writes to it."""
        raise NotImplementedError

    def _is_capturing(self, count: Tensor) -> bool:
        raise NotImplementedError

    def _recall(self, x: Tensor, state: dict[str, Tensor]) -> Tensor:
        """Rounds x by a state whose groups have all seen data."""
        raise NotImplementedError

    def _train(self, x: Tensor) -> Tensor:
        """`_given` and `fake_quantize` at once, or None if that would be no faster."""
        return None

    def _ranks(self) -> int:
        raise NotImplementedError

    def _state(self) -> dict[str, Tensor]:
        raise NotImplementedError

    def _fold(self, extremes: Tensor) -> None:
        """Stores one update, and clears `pending`."""
        raise NotImplementedError

    def _read_state(self) -> dict[str, Array]:
        """A copy of every tensor of the state, `pending` included."""
        raise NotImplementedError

    def _write_state(self, state: dict[str, Array]) -> None:
        """Takes what `_read_state` gives, of any size. A learned range stays the same object."""
        raise NotImplementedError

    def _read_buffer(self, name: str) -> Array:
        return to_array(name, getattr(self, name)).copy()

    def _add_buffer(self, name: str, values: Array) -> None:
        raise NotImplementedError

    def _pinned(self, x: Tensor) -> dict[str, Tensor]:
        return {name: getattr(self, PINNED + name) for name in self._pins}

    def _take_role(self, role: Array) -> None:
        """For a quanter that learns from its first input whether it has a weight."""

    def _keeps_range(self) -> bool:
        return self._plan.observer != "dynamic"

    def _groups(self) -> int:
        """How many ranges the state has room for: 0 until it has a size."""
        return int(self.count.shape[0])

    def _lacks_size(self) -> bool:
        """Whether the observer will need state that has no size yet."""
        return self._keeps_range() and not self._groups()

    def _state_shapes(self, groups: int) -> dict[str, tuple[int, ...]]:
        return self._settings.state_shapes(self._observer, groups)

    def _create_state(self, settings: Settings, observer: str, channels: int | None = None) -> None:
        self._settings, self._observer = settings, observer
        if channels is not None:
            channels = _checks.integer("channels", channels, 1, 2**31 - 1)
        if observer != "dynamic":
            self._allocate(self._state_shapes(1 if settings.has_one_group() else channels or 0))
        elif hasattr(self, "count"):
            self._deallocate()
        self._watch_range()

    def _watch_range(self) -> None:
        is_learned = self._observer == "learned" and self._optimizers.is_trained(self.range)
        if is_learned and not self._watches:
            self._watches = (LearnedRange(self, self.range),)

    def _fit(self, shape: Sequence[int]) -> None:
        """Sizes state that has no size, for tensors of this shape."""
        if not self._lacks_size():
            return
        native = as_scheme(self._plan.scheme)._native
        # A length below 0 is one that a static graph learns only when it runs.
        sizes = {
            math.prod(native.scale_shape([guess if n < 0 else n for n in shape]))
            for guess in (0, 1)
        }
        if len(sizes) > 1:
            raise ValueError(f"x must have a known length on its channel axis, got shape {shape}")
        self._allocate(self._state_shapes(sizes.pop()))

    def _fit_channels(self, site: Site) -> None:
        """The same, if the ranges are those of the channels of a layer's input or output."""
        axis = site.axes.get("in" if site.role == "input" else "out")
        is_per_channel = self._plan.axis == axis and self._settings.scheme.block is None
        if site.channels and axis is not None and is_per_channel:
            shape = [1] * max(axis + 1, -axis)
            shape[axis] = site.channels
            self._fit(shape)

    def _viewed(self, x: Tensor) -> Tensor:
        groups = self._plan.transposed_groups
        return self._rotated(x) if groups is None else _as_matrix(x, groups)

    def _unviewed(self, viewed: Tensor, like: Tensor) -> Tensor:
        groups = self._plan.transposed_groups
        return self._rotated(viewed) if groups is None else _from_matrix(viewed, like.shape, groups)

    def _rotated(self, x: Tensor) -> Tensor:
        if (rotation := self._rotation) is None:
            return x
        wide = self._cast(x, "float32")
        if self._is_values(x):
            y = self._library.from_dlpack(rotation.of_array(to_array("x", wide)))
        else:
            y = rotation.of_tensor(wide, self._library)
        return self._cast(y, dtype_name(x))

    def _rotate(self, rotation: Rotation | None) -> None:
        if rotation != self._rotation:
            self._outdate()
            self._rotation = rotation

    def _whole(self, weight: Tensor, like: Tensor) -> Tensor:
        """A peer's weight as its own quantizer gets it, though it may be sharded now."""
        return weight

    def _change(self) -> Tensor:
        """Zero, so that the forward pass keeps the observer's bits, with the range's gradient."""
        return self.range - self._constant(self.range)

    def _constant(self, tensor: Tensor) -> Tensor:
        return tensor.detach()

    def _with_gradients(self, first: Tensor, zero_point: Tensor) -> tuple[Tensor, Tensor]:
        """The same values, tied to the learned ranges."""
        plan = self._plan
        change = self._change()
        # Each gets the gradient of the whole group, so they move as one.
        for peer in self._peers:
            if peer.quantizer is not self and peer.quantizer._moves():
                change = change + peer.quantizer._change()
        if plan.given == "range":
            return first + change.reshape(first.shape), zero_point
        above, below = change[0].reshape(first.shape), change[1].reshape(first.shape)
        # scale = (above + below) * per_step, and zero_point = lowest + below / scale.
        stretch = (above + below) * plan.per_step
        return first + stretch, zero_point + (below - (zero_point - plan.lowest) * stretch) / first

    def _moves(self) -> bool:
        """Whether a training call moves the range."""
        return not (self._frozen or self._pins) and (not self._held or self._observer == "learned")

    def _learns_from_data(self) -> bool:
        """Whether a learned range starts from what differs between ranks, as far as all know."""
        is_weight = self._knows_role and self._plan.role == "weight"
        return self._observer == "learned" and not is_weight

    def _store(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Observes a training call without update_on_step."""
        if self._observer != "learned":
            return self._store_once(x)
        if self._started_alone:
            raise RuntimeError(_WOULD_NEVER_MEET)
        if not self._has_started and self._plan.role != "weight" and self._ranks() > 1:
            return self._start_among_ranks(x)
        return self._observe(x, "store")

    def _store_once(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Not again if the backward pass recomputes the call. PyTorch's operator sees to that."""
        return self._observe(x, "store")

    def _start_among_ranks(self, x: Tensor) -> tuple[Tensor, Tensor]:
        check_started(self._read_state()["history"])
        self._has_started = True
        return self._observe(x, "store")

    def _arguments(self, first: Tensor, zero_point: Tensor) -> dict[str, Tensor]:
        if self._plan.given == "scale":
            return {"scale": first, "zero_point": zero_point}
        return {self._plan.given: first}

    def _shown(self, x: Tensor, others: Any = None) -> Tensor:
        """What decides the range of x: x itself, or the extremes of the weights that share it."""
        return extremes(self, x, others) if self._peers and self._peers[0].layer is not None else x

    def _evaluate(self, shown: Tensor) -> tuple[Tensor, Tensor]:
        return self._observe(shown, "evaluate", largest_state(self) if self._peers else None)

    def _evaluated(self, x: Tensor, others: Any = None) -> dict[str, Tensor]:
        """The arguments of fake_quantize in evaluation, for a viewed x. It has no side effect."""
        if self._pins:
            return self._pinned(x)
        shown = self._shown(x, others)
        if self._plan.observer != "dynamic":
            return self._arguments(*self._evaluate(shown))
        if shown is x:
            return {}
        return Scales.of(quantize(shown, self._plan.evaluation_scheme)).outermost().given()

    def _given(self, x: Tensor) -> dict[str, Tensor]:
        """Shows x to the observer, and returns the arguments that it has for fake_quantize."""
        plan = self._plan
        if plan.observer != "dynamic" and not self._groups():
            self._fit(x.shape)
        if plan.observer == "dynamic" or not (self.training and self._moves()):
            return self._evaluated(x)
        if self._watches and self._is_eager(x):
            for watch in self._watches:
                watch.report()
        x = self._shown(x)
        given = self._observe(x, "defer") if self._deferred else self._store(x)
        if plan.observer == "learned":
            given = self._with_gradients(*(self._evaluate(x) if self._peers else given))
        return self._arguments(*given)

    def _is_settled(self, count: Tensor) -> bool:
        """It waits for a GPU, but only once after the state has changed."""
        version = self._stamp(count)
        if version != self._settled[0] and not self._is_capturing(count):
            vars(self)["_settled"] = version, bool((count > 0).all())
        return self._settled == (version, True)

    def _in_one_call(self, x: Tensor) -> Tensor:
        """The usual eager calls, with fewer checks and launches. None for any other."""
        plan = self._plan
        if self._peers or self._pins or not self._enabled or plan.transposed_groups is not None:
            return None
        if self.training and plan.scheme != plan.evaluation_scheme:
            return None
        if not self._is_plain(x):
            return None
        if self._rotation is not None:
            is_fused = plan.observer == "dynamic" and self._rotation.from_end == 1
            if not (is_fused and dtype_name(x) == "float32" and self._is_values(x)):
                return None
            y = self._rotation.rounded(to_array("x", x), as_scheme(plan.evaluation_scheme))
            return self._library.from_dlpack(y)
        if plan.observer == "dynamic":
            call = Call(as_scheme(plan.evaluation_scheme), clipped=plan.estimator == "clipped")
            return adapter_for("x", x).fake_quantize(x, call, None)
        if not self._groups():
            return None
        if self.training and self._moves():
            if not self._settled[1]:
                # The native observer leaves a version as it is.
                vars(self).pop("_settled", None)
            return None if plan.observer == "learned" or self._watches else self._train(x)
        state = self._state()
        return self._recall(x, state) if self._is_settled(state["count"]) else None

    def _quantize(self, x: Tensor) -> Tensor:
        if self._listener is not None:
            self._listener(x)
            return x
        plan = self._plan
        scheme = plan.scheme if self.training else plan.evaluation_scheme
        if plan.role == "gradient":
            return quantize_gradient(x, scheme) if self.enabled else x
        if (y := self._in_one_call(x)) is not None:
            return y
        viewed = self._viewed(x)
        given = self._given(viewed)
        if not self.enabled:
            return x
        seed = None if scheme == plan.evaluation_scheme else self._seed()
        estimator = self._settings.estimator if self._pins else plan.estimator
        y = fake_quantize(viewed, scheme, estimator=estimator, seed=seed, **given)
        return self._unviewed(y, x)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in _TRANSIENT}

    def extra_repr(self) -> str:
        scales = "pinned" if self._pins else f"observer={self._plan.observer}"
        return f"{self._plan.scheme}, {scales}{', rotated' if self._rotation else ''}"
