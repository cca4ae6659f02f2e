"""The factories that `paddle.quantization.QuantConfig` takes."""

from __future__ import annotations

from paddle.quantization.factory import QuanterFactory

from .._layers.settings import Settings
from .._scheme import SchemeLike
from ._quanters import ObserverLayer, QuanterLayer


class Quanter(QuanterFactory):
    """Fake-quantizes a weight or a layer's input, for `paddle.quantization.QAT`.

    The arguments are those of `FakeQuantize`, except that the scheme's axis may be "out" or "in",
    and a weight's observer is "dynamic" by default.

    A global `QuantConfig` also wraps layers with no named axes, such as `ReLU`, so give one with
    "axis=in" to `add_type_config`. Its first input tells whether it has a weight: a parameter of
    the weight's shape is one, so a weight can be replaced or tied after `QAT.quantize`.
    """

    def __init__(
        self,
        scheme: SchemeLike,
        observer: str | None = None,
        *,
        moving_rate: float = 0.9,
        window_size: int = 10000,
        estimator: str | None = None,
    ) -> None:
        settings = Settings.checked(scheme, observer, window_size, estimator, moving_rate)
        super().__init__(settings=settings)

    def _get_class(self) -> type[QuanterLayer]:
        return QuanterLayer


class Observer(QuanterFactory):
    """Records a range and changes nothing, for `paddle.quantization.PTQ`.

    It records in training and evaluation mode alike. The arguments are `Quanter`'s.

    `calibrate` or `freeze_observers` stops it. It cannot learn.
    """

    def __init__(
        self,
        scheme: SchemeLike,
        observer: str | None = "running_max",
        *,
        moving_rate: float = 0.9,
        window_size: int = 10000,
    ) -> None:
        settings = Settings.checked(scheme, observer, window_size, None, moving_rate)
        if settings.observer == "learned":
            raise ValueError("observer 'learned' needs gradients, so it needs a Quanter and QAT")
        super().__init__(settings=settings)

    def _get_class(self) -> type[ObserverLayer]:
        return ObserverLayer
