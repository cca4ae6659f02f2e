"""The quantizers of experts that are kept as one parameter."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from .._scheme import as_scheme
from .._tensors.adapters import Tensor
from .._tensors.functional import fake_quantize
from .quantizer import Quantizer
from .settings import Plan


def _for_all(plan: Plan) -> str | None:
    """The scheme that rounds a stack of matrices as the plan does each, if there is one."""
    scheme = as_scheme(plan.scheme)
    is_alone = plan.scheme != plan.evaluation_scheme or plan.transposed_groups is not None
    if plan.observer != "dynamic" or plan.given == "tensor_scale" or is_alone:
        return None
    if scheme.axis is None:
        return str(replace(scheme, axis=0) if scheme.block is None else scheme)
    axis = int(scheme.axis) % 2
    if scheme.block is None:
        return str(replace(scheme, axis=2 - axis, block=-1))
    return str(replace(scheme, axis=1 + axis))


class PerExpert:
    """A list of layers, with a quantizer for each expert."""

    # The framework's module.
    _library: Any
    __getitem__: Any
    __iter__: Any

    def __init__(self: Any, quantizers: Iterable[Any], axis: int) -> None:
        super().__init__(quantizers)  # type: ignore[call-arg]
        self.axis: int = axis
        self._scheme = _for_all(self[0]._plan) if axis == 0 else None

    def forward(self: Any, weight: Tensor) -> Tensor:
        quantizers = [self[index] for index in range(len(self))]
        if self._scheme and weight.ndim == 3 and all(_is_stateless(each) for each in quantizers):
            # One call, and no copy to stack the parts.
            for each in quantizers:
                each._note_call()
            return fake_quantize(weight, self._scheme, estimator=self[0]._plan.estimator)
        parts = weight.unbind(self.axis)
        rounded = [each(parts[index]) for index, each in enumerate(quantizers)]
        return self._library.stack(rounded, self.axis)


def _is_stateless(each: Any) -> bool:
    """Whether it would round by its scheme alone. An exporter may have replaced it."""
    if not isinstance(each, Quantizer) or "_quantize" in vars(each):
        return False
    return each.enabled and not (each._held or each._pins or each._listener)
