"""fakequant for PyTorch: layers for quantization-aware training."""

from .._layers.analyze import Activations as _Activations

# The adapter is imported now so that torch.compile finds fakequant's operators.
from . import _adapter  # noqa: F401
from ._layers import FakeQuantize
from ._prepare import MODELS as _MODELS
from ._step import update_on_step

analyze = _Activations(_MODELS).analyze
prepare = _MODELS.prepare
unprepare = _MODELS.unprepare
summary = _MODELS.summary
freeze_observers = _MODELS.freeze_observers
enable_quantization = _MODELS.enable_quantization
calibrate = _MODELS.calibrate
save_calibration = _MODELS.save_calibration
load_calibration = _MODELS.load_calibration

__all__ = [
    "FakeQuantize",
    "analyze",
    "calibrate",
    "enable_quantization",
    "freeze_observers",
    "load_calibration",
    "prepare",
    "save_calibration",
    "summary",
    "unprepare",
    "update_on_step",
]
