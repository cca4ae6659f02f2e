"""fakequant for PyTorch: layers for quantization-aware training.

After this import, the functions of tensors trace with no graph break under `torch.compile` and
`torch.export`, with dynamic shapes, any strides, autocast and checkpointing.

- They become `torch.ops.fakequant.*`, which keep their gradients, give eager's bits and the strides
  of `empty_like`, and are not fused. `make_fx`, TorchScript's tracer and dispatch modes see the
  same; `torch.fx.symbolic_trace` records the function or layer.
- Inductor may reorder calls that draw a seed, unless its `fallback_random` is set.
- An error found while tracing comes inside the compiler's own. With dynamic shapes,
  `quantize_gradient` checks its scales' shapes in the backward pass.
- `torch.func` works. `vmap` quantizes each item alone, and refuses an observer that is training.
"""

from .._algorithms.calibrate import Calibrating as _Calibrating
from .._algorithms.optimize.public import Optimizing as _Optimizing
from .._analysis.activations import Activations as _Activations
from .._export.pinning import Pinning as _Pinning
from .._layers.site import Site

# The adapter is imported now so that torch.compile finds fakequant's operators.
from . import _adapter, _attention, _attention_multihead, _rules, _transformers, _transformers_rules  # noqa: F401
from ._export import export, export_onnx
from ._layers import FakeQuantize
from ._packed import PACKED as _PACKED
from ._packed import STORAGE as _STORAGE
from ._packed import UNPREPARING as _UNPREPARING
from ._prepare import MODELS as _MODELS
from ._step import update_on_step

_CALIBRATING = _Calibrating(_MODELS)
_PINNING = _Pinning(_MODELS)

analyze = _Activations(_MODELS).analyze
prepare = _MODELS.prepare
unprepare = _UNPREPARING.unprepare
pin_scales = _PINNING.pin_scales
unpin_scales = _PINNING.unpin_scales
register_rule = _MODELS.register_rule
summary = _MODELS.summary
freeze_observers = _MODELS.freeze_observers
enable_quantization = _MODELS.enable_quantization
calibrate = _CALIBRATING.calibrate
optimize = _Optimizing(_MODELS, _STORAGE).optimize
save_calibration = _CALIBRATING.save_calibration
load_calibration = _CALIBRATING.load_calibration
save_packed = _PACKED.save_packed
load_packed = _PACKED.load_packed

__all__ = [
    "FakeQuantize",
    "Site",
    "analyze",
    "calibrate",
    "enable_quantization",
    "export",
    "export_onnx",
    "freeze_observers",
    "load_calibration",
    "load_packed",
    "optimize",
    "pin_scales",
    "prepare",
    "register_rule",
    "save_calibration",
    "save_packed",
    "summary",
    "unpin_scales",
    "unprepare",
    "update_on_step",
]
