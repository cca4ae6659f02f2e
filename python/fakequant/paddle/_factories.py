"""The factories that `paddle.quantization.QuantConfig` takes."""

from __future__ import annotations

from paddle.quantization.factory import QuanterFactory

from .._scheme import SchemeLike
from ._config import Config
from ._quanters import ObserverLayer, QuanterLayer


class Quanter(QuanterFactory):
    """Fake-quantizes a weight or a layer's input, for `paddle.quantization.QAT`.

    Args:
        scheme: A signed, symmetric scheme, per tensor or per channel. Its axis may be "out" or
            "in".
        observer: Where the range comes from: "dynamic", "moving_average", "running_max" or
            "window". The default is "dynamic" for a weight and "moving_average" for an input.
        window_size: How many updates the "window" observer remembers.
        estimator: "identity" or "clipped". The default is "identity" with the "dynamic" observer
            and "clipped" with the others.
    """

    def __init__(
        self,
        scheme: SchemeLike,
        observer: str | None = None,
        *,
        window_size: int = 10000,
        estimator: str | None = None,
    ) -> None:
        super().__init__(config=Config.checked(scheme, observer, window_size, estimator))

    def _get_class(self) -> type[QuanterLayer]:
        return QuanterLayer


class Observer(QuanterFactory):
    """Records a range and changes nothing, for `paddle.quantization.PTQ`.

    It records in training and evaluation mode alike. The arguments are `Quanter`'s.
    """

    def __init__(
        self, scheme: SchemeLike, observer: str | None = "running_max", *, window_size: int = 10000
    ) -> None:
        super().__init__(config=Config.checked(scheme, observer, window_size, None))

    def _get_class(self) -> type[ObserverLayer]:
        return ObserverLayer
