"""What exporters share: above all the codes and scales of evaluation, read with no side effect."""

import dataclasses
from contextlib import AbstractContextManager

import numpy as np

from .._layers.prepared import Prepared
from .._layers.quantizer import Quantizer
from .._layers.ranges import naming
from .._scheme import as_scheme
from .._tensors.adapters import Tensor
from .._tensors.arrays import to_array
from .._tensors.functional import Quantized, quantize


def exporting(name: str, quantizer: Quantizer) -> AbstractContextManager[None]:
    """Names the layer and its scheme in a refusal."""
    return naming("export", f"{name} ('{quantizer._settings.scheme}')".lstrip())


def weight_quantizer(layer: object) -> Quantizer | None:
    return getattr(layer, "weight_quantizer", None) if isinstance(layer, Prepared) else None


def _codes(quantizer: Quantizer, x: Tensor) -> Quantized:
    return quantize(x, quantizer._plan.evaluation_scheme, **quantizer._evaluated(x))


def weight_codes(quantizer: Quantizer, weight: Tensor) -> Quantized:
    """Those of a convolution's weight are a matrix, if its plan has that view."""
    return _codes(quantizer, quantizer._viewed(weight.detach()))


def has_seen_data(quantizer: Quantizer) -> bool:
    seen = to_array("count", quantizer.count) > 0
    return bool(seen.size and seen.all())


def observed_scales(quantizer: Quantizer) -> dict[str, Tensor]:
    """Quantized's fields for an observer's ranges, as vectors with an item for each range."""
    if not has_seen_data(quantizer):
        raise ValueError(
            "it has seen no data, in some channel or all: train or calibrate the model first"
        )
    # A stand-in with the same state, whose groups are the items of a vector.
    scheme = dataclasses.replace(as_scheme(quantizer._plan.evaluation_scheme), axis=0, block=None)
    flat = object.__new__(type(quantizer))
    plan = dataclasses.replace(quantizer._plan, evaluation_scheme=str(scheme))
    vars(flat).update(vars(quantizer), _plan=plan)
    q = _codes(flat, quantizer.count * 0)
    two_levels = plan.given == "tensor_scale"
    names = ["tensor_scale"] if two_levels else ["scale", "range", "zero_point"]
    fields = {name: getattr(q, name) for name in names}
    return {key: np.ravel(to_array(key, each)) for key, each in fields.items() if each is not None}
