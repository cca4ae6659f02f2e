"""How a FakeQuantize is built, by a user or by `prepare`."""

from typing import Any, Self

from .._scheme import SchemeLike
from .quantizer import Quantizer
from .settings import Plan, Settings
from .site import Site


class Standalone(Quantizer):
    """Rounds its input by `scheme`.

    - Observers skip inf and NaN. A channel that has seen only zeros has the range 0.
    - An asymmetric scheme tracks both ends. For NVFP4 it tracks the tensor's scale, which cannot be
      learned. Other blocks keep a range each, so the tensor's shape must not change.
    - A window has at most 2^24 updates, and may take 1 GiB at 4 bytes for each range and update.
    - A learned range keeps at least 1/128 of its start, and goes back to that start if a step takes
      it past 0. Build the optimizer after it, or call `update_on_step`: training raises after eight
      backward passes if the optimizer of the weights beside it lacks it.
    - A sparse PyTorch input is made dense.

    Args:
        observer: Where the range comes from: "dynamic", "moving_average", "running_max", "window"
            or "learned". The default is "dynamic" for blocks, and otherwise "moving_average".
        moving_rate: The share of the "moving_average" observer's past that outlasts an update.
        window_size: How many updates the "window" observer remembers.
        estimator: "identity" or "clipped". The default is "identity" with the "dynamic" observer,
            and "clipped" with the others.
        channels: How many ranges a per-channel observer keeps. Without it, the first input or a
            checkpoint decides.
    """

    # The framework's base class.
    _layer_type: Any

    def __init__(
        self,
        scheme: SchemeLike,
        observer: str | None = None,
        *,
        moving_rate: float = 0.9,
        window_size: int = 10000,
        estimator: str | None = None,
        channels: int | None = None,
    ) -> None:
        settings = Settings.checked(scheme, observer, window_size, estimator, moving_rate)
        self._set_up(settings, settings.plan(Site(), self._for_paddle), channels)

    @classmethod
    def _planned_as(cls, settings: Settings, plan: Plan) -> Self:
        layer = cls.__new__(cls)
        layer._set_up(settings, plan, None)
        return layer

    def _set_up(self, settings: Settings, plan: Plan, channels: int | None) -> None:
        self._layer_type.__init__(self)
        self._plan = plan
        self._create_state(settings, self._plan.observer, channels)
