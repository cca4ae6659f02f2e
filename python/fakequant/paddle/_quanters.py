"""The layers that `Quanter` and `Observer` build."""

from __future__ import annotations

from typing import Any

import numpy as np
import paddle
from paddle import Tensor, nn
from paddle.quantization import BaseObserver

from .._layers.settings import Settings
from .._layers.site import Site
from .._tensors.adapters import FLOAT_DTYPES
from .._tensors.arrays import Array
from ._compat import force_dynamic, not_to_static, own_buffers
from ._deployable import Convertible
from ._layers import PaddleQuantizer, check_input, in_static_mode
from ._plugin import TENSOR_TYPES, dtype_name
from ._prepare import PADDLE
from ._state import overwrite

_UNKNOWN, _WEIGHT, _INPUT = range(3)


class RangeLayer(PaddleQuantizer, Convertible):
    """What quanters and observers share: a role, and the questions that Paddle's `convert` asks.

    Paddle builds the quanter of a weight and that of an input by the same call, so each learns
    which it is from its first input.
    """

    # The role, and the rank of the first input. Both are 0 before it.
    role: Tensor
    _knows_role = False
    _entries = ("role", *PaddleQuantizer._entries)

    def __init__(self, layer: nn.Layer, settings: Settings) -> None:
        super().__init__()
        # In a tuple, or Paddle would adopt the layer and list its parameters a second time.
        self._owner = (layer,)
        # The parameter last seen as the weight. Paddle swaps the owner for another layer, so the
        # owner misses a weight that is replaced later.
        self._live_weight: tuple[Tensor, ...] = ()
        self._planned = False
        if not in_static_mode():
            self.register_buffer("role", paddle.zeros([2], "int64"))
        # Built before the role is known, so that a checkpoint's keys never change.
        self._create_state(settings, settings.observer_for("input"))

    def _observer_if(self, held: bool) -> str:
        if (observer := self._settings.observer_for("input")) != "dynamic":
            return observer
        is_input = "_plan" in vars(self) and self._plan.role != "weight"
        return self._settings.observer_for("input" if is_input else "weight", held)

    def _keeps_range(self) -> bool:
        """True also while the role is unknown."""
        return "_plan" not in vars(self) or super()._keeps_range()

    def _weight(self) -> Any:
        if self._live_weight:
            return self._live_weight[0]
        return getattr(self._owner[0], "weight", None)

    def _is_like_weight(self, x: Tensor) -> bool:
        weight = self._weight()
        # An input can be a parameter too, but seldom one of the weight's shape.
        is_parameter = isinstance(x, nn.Parameter) or getattr(x, "is_parameter", False)
        return x is weight or (is_parameter and weight is not None and x.shape == weight.shape)

    def _plan_for(self, is_weight: bool) -> None:
        layer, role = self._owner[0], "weight" if is_weight else "input"
        owner = type(layer).__name__
        if PADDLE.stock_class(layer):
            site = PADDLE.geometry(layer).site(role)
            self._plan = self._settings.plan(site, True, self._held, owner)
            return
        try:
            self._plan = self._settings.plan(Site(role, role), True, self._held, owner)
        except ValueError as error:
            raise ValueError(
                f"{error}. Use QuantConfig.add_type_config to give this quanter to linear and "
                "convolution layers only"
            ) from None

    def _lets_through(self, x: Tensor) -> bool:
        """A global QuantConfig wraps every layer, and some take token ids or masks."""
        if not isinstance(x, TENSOR_TYPES) or dtype_name(x.dtype) in FLOAT_DTYPES:
            return False
        owner = self._owner[0]
        return not PADDLE.stock_class(owner) and type(owner).__module__ != nn.ReLU.__module__

    def _meet(self, x: Tensor) -> None:
        """Learns the role from the first input."""
        check_input(x)
        self._note_call()
        if x.ndim not in self._input_ranks:
            self._input_ranks |= {x.ndim}
        if not self._planned:
            self._plan_for(self._is_like_weight(x))
            self._fit(self._viewed(x).shape)
            self._planned = True
            self._store_role(self._plan.role == "weight", x.ndim)
        is_weight = self._plan.role == "weight"
        if is_weight and isinstance(x, nn.Parameter) and x is not self._weight():
            self._live_weight = (x,)

    def _store_role(self, is_weight: bool, rank: int) -> None:
        role = _WEIGHT if is_weight else _INPUT
        if "role" in own_buffers(self):
            overwrite(own_buffers(self)["role"], np.array([role, rank], np.int64))

    def _load(self, entries: dict[str, Array], _: object = None) -> None:
        super()._load(entries)
        if "role" in entries:
            self._load_role(entries["role"])

    def _load_role(self, role: Array) -> None:
        # An average of checkpoints may fall just short of a whole number.
        role = np.rint(role).astype(np.int64)
        # A checkpoint from before any data leaves the role: a built graph would never relearn it.
        if role[0] != _UNKNOWN:
            overwrite(own_buffers(self)["role"], role)
            self._planned = False

    def _take_role(self, role: Array) -> None:
        if role.shape != (2,) or role[0] not in (_UNKNOWN, _WEIGHT, _INPUT) or role[1] < 0:
            raise ValueError(f"a role must be 0, 1 or 2, and then a rank, got {role}")
        if role[0] == _UNKNOWN:
            return
        self._load_role(role)
        # Sized by its layer, so that ranges for other channels are refused now.
        weight, layer = self._recall_role(), self._owner[0]
        if weight is not None:
            self._fit(self._viewed(weight).shape)
        elif PADDLE.stock_class(layer):
            self._fit_channels(PADDLE.geometry(layer).site("input"))

    def _confirm_role(self, weight: Tensor | None) -> None:
        """Takes the role from the layer that holds this one: of `weight`, or else of an input."""
        if int(self.role.numpy()[0]) == (_WEIGHT if weight is None else _INPUT):
            mistake = "an input for the weight" if weight is None else "the weight for an input"
            raise ValueError(
                f"{self._describe()} took {mistake}. Give each layer its weight before quantizing "
                "the model, and do not start with an input that is a parameter of the same shape."
            )
        if weight is not None:
            self._store_role(True, weight.ndim)
            self._live_weight = (weight,)

    def _recall_role(self) -> Tensor | None:
        """Plans by the stored role, and returns the weight if this is a weight's quanter."""
        role = int(self.role.numpy()[0])
        if role == _UNKNOWN:
            raise ValueError(f"{self._describe()} has seen no data: run the model first")
        self._plan_for(role == _WEIGHT)
        return self._weight() if role == _WEIGHT else None

    def _describe(self) -> str:
        return f"the '{self._settings.scheme}' quanter of {self._owner[0].full_name()}"

    def extra_repr(self) -> str:
        observer = self._plan.observer if "_plan" in vars(self) else self._settings.observer
        return f"{self._settings.scheme}, observer={observer}"


@force_dynamic
class QuanterLayer(RangeLayer):
    """Rounds its input. Only a call in training mode moves the range."""

    @not_to_static
    def forward(self, x: Tensor) -> Tensor:
        if self._lets_through(x):
            return x
        self._meet(x)
        y: Tensor = self._quantize(x)
        return y


@force_dynamic
class ObserverLayer(RangeLayer, BaseObserver):
    """Returns its input, and records its range in either mode, since PTQ runs in evaluation."""

    _rounds = False

    @not_to_static
    def forward(self, x: Tensor) -> Tensor:
        if self._lets_through(x):
            return x
        self._meet(x)
        if self._listener is not None:
            self._listener(x)
        elif self._keeps_range() and self._moves():
            self._observe(self._viewed(x), "store")
        return x

    def _holds(self, clips: bool) -> bool:
        # It would go on recording while the model is tested. A weight's follows the weight.
        return clips or ("_plan" in vars(self) and self._plan.role != "weight")

    def cal_thresholds(self) -> None:
        """Nothing is left to compute: every call keeps the range up to date."""
