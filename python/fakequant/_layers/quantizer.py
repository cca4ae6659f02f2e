"""A quantizer's forward pass and state. Each framework's layer supplies the primitives."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from .. import _checks, _core
from .._adapters import Tensor
from .._files import Array
from .._functional import fake_quantize, quantize_gradient
from .._scheme import as_scheme
from .settings import Geometry, Plan, Settings

# What a checkpoint holds, and what `pending` holds where there is no data: see funcs/observer.h.
STORED = ("range", "count", "history", "share")
# In the order of the native calls.
STATE = ("range", "count", "history", "pending", "share")
NOTHING_PENDING = _core.NOTHING_PENDING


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
    # Set by update_on_step.
    _deferred = False
    _has_run = False
    # False for a layer that only observes.
    _rounds = True
    _enabled = True
    _frozen = False
    _held = False
    # While `calibrate` runs, this gets each input, and nothing is rounded or stored.
    _listener: Callable[[Tensor], None] | None = None

    @property
    def enabled(self) -> bool:
        """If False, the input is returned as it is. The observer still sees it."""
        return self._enabled

    @enabled.setter
    def enabled(self, value: bool) -> None:
        self._enabled = _checks.flag("enabled", value)
        self._stop_learning_if(not value)

    @property
    def frozen(self) -> bool:
        """If True, the range stays as it is in training too."""
        return self._frozen

    @frozen.setter
    def frozen(self, value: bool) -> None:
        self._frozen = _checks.flag("frozen", value)
        self._stop_learning_if(value)

    def _stop_learning_if(self, stops: bool) -> None:
        # An optimizer goes on applying momentum and decay to a gradient of zeros.
        if stops and self._observer == "learned":
            self._drop_gradient()

    def _drop_gradient(self) -> None:
        raise NotImplementedError

    def _allocate(self, shapes: dict[str, tuple[int, ...]]) -> None:
        """Gives the state these shapes and its first values. `range` stays the same object."""
        raise NotImplementedError

    def _observe(self, x: Tensor, mode: str) -> tuple[Tensor, Tensor]:
        """Runs the native observer, which gives the plan's `given` and any zero point."""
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
        extremes = (groups,) if self._settings.scheme.symmetric else (2, groups)
        _, has_window = _core.OBSERVERS[self._observer]
        rows = self._settings.window_size if has_window else 1
        return {
            "range": extremes,
            "count": (groups,),
            "history": (rows, *extremes),
            "pending": extremes,
            "share": (groups,),
        }

    def _create_state(self, settings: Settings, observer: str, channels: int | None = None) -> None:
        self._settings, self._observer = settings, observer
        if channels is not None:
            channels = _checks.integer("channels", channels, 1, 2**31 - 1)
        if observer != "dynamic":
            self._allocate(self._state_shapes(1 if settings.has_one_group() else channels or 0))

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

    def _fit_channels(self, geometry: Geometry) -> None:
        """The same, if the ranges are those of the channels of a layer's input or output."""
        if self._plan.axis == geometry.channel_axis and self._settings.scheme.block is None:
            self._fit(geometry.probe(self._plan.role))

    def _viewed(self, x: Tensor) -> Tensor:
        groups = self._plan.transposed_groups
        return x if groups is None else _as_matrix(x, groups)

    def _with_gradients(self, first: Tensor, zero_point: Tensor) -> tuple[Tensor, Tensor]:
        """The same values, tied to the learned ranges."""
        plan = self._plan
        # Zero, so that the forward pass keeps the observer's bits.
        change = self.range - self.range.detach()
        if plan.given == "range":
            return first + change.reshape(first.shape), zero_point
        above, below = change[0].reshape(first.shape), change[1].reshape(first.shape)
        # scale = (above + below) * per_step, and zero_point = lowest + below / scale.
        stretch = (above + below) * plan.per_step
        return first + stretch, zero_point + (below - (zero_point - plan.lowest) * stretch) / first

    def _given(self, x: Tensor) -> dict[str, Tensor]:
        """Shows x to the observer, and returns the arguments that it has for fake_quantize."""
        plan = self._plan
        if plan.observer == "dynamic":
            return {}
        if not self._groups():
            self._fit(x.shape)
        moves = self.training and not self.frozen
        mode = ("defer" if self._deferred else "store") if moves else "evaluate"
        first, zero_point = self._observe(x, mode)
        if plan.observer == "learned" and moves:
            first, zero_point = self._with_gradients(first, zero_point)
        if plan.given == "scale":
            return {"scale": first, "zero_point": zero_point}
        return {plan.given: first}

    def _quantize(self, x: Tensor) -> Tensor:
        if self._listener is not None:
            self._listener(x)
            return x
        plan = self._plan
        scheme = plan.scheme if self.training else plan.evaluation_scheme
        if plan.role == "gradient":
            return quantize_gradient(x, scheme) if self.enabled else x
        viewed = self._viewed(x)
        given = self._given(viewed)
        if not self.enabled:
            return x
        y = fake_quantize(viewed, scheme, estimator=plan.estimator, **given)
        if plan.transposed_groups is None:
            return y
        return _from_matrix(y, x.shape, plan.transposed_groups)

    def __getstate__(self) -> dict[str, Any]:
        # No optimizer steps a copy, so it must store its own updates.
        return {name: value for name, value in vars(self).items() if name != "_deferred"}

    def extra_repr(self) -> str:
        return f"{self._plan.scheme}, observer={self._plan.observer}"


def find_quantizers(named_layers: Iterable[tuple[str, Any]]) -> dict[str, Quantizer]:
    found = {name: layer for name, layer in named_layers if isinstance(layer, Quantizer)}
    if not found:
        raise ValueError("model holds no quantizer; call prepare first")
    return found


def set_switch(named_layers: Iterable[tuple[str, Any]], switch: str, value: bool) -> None:
    for quantizer in find_quantizers(named_layers).values():
        setattr(quantizer, switch, value)
