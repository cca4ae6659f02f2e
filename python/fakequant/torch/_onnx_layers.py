"""Layers that `prepare` covers, and that torch's exporter does not take as they are."""

from collections.abc import Callable
from functools import partial
from typing import Any

import onnx_ir as ir
from onnxscript import opset21
from torch import nn

from .._layers.prepared import Prepared
from . import _compat


def _grouped_product(
    rows: Any, weight: Any, offs: Any, bias: Any = None, out_dtype: Any = None
) -> Any:
    """Each expert's matrix multiplies its own run of the rows."""
    op: Any = opset21
    if (len(rows.shape), len(weight.shape), bias, out_dtype) != (2, 3, None, None):
        raise NotImplementedError("a grouped product needs a matrix and a stack, and no options")

    def at(values: Any, *index: int) -> Any:
        return op.Gather(values, op.Constant(value=ir.tensor(index, ir.DataType.INT64)))

    zero, products = op.Constant(value_ints=[0]), []
    ends, start = op.Cast(offs, to=ir.DataType.INT64), zero
    for index in range(weight.shape[0]):
        end, matrix = at(ends, index), op.Squeeze(at(weight, index), zero)
        products.append(op.MatMul(op.Slice(rows, start, end, zero), matrix))
        start = end
    return op.Concat(*products, axis=0)


def translations() -> dict[Any, Callable[..., Any]]:
    return dict.fromkeys(_compat.grouped_products(), _grouped_product)


def refuse_projections(model: nn.Module) -> None:
    """Of a scratch model, when they are called. torch would write a file that cannot run."""

    def refuse(name: str, *_: Any) -> None:
        raise ValueError(f"cannot export {name or 'the model'}: ONNX's LSTM has no proj_size")

    for name, layer in model.named_modules():
        if isinstance(layer, nn.LSTM) and layer.proj_size:
            layer.register_forward_pre_hook(partial(refuse, name))


def adapt(model: nn.Module) -> list[str]:
    """Changes a scratch model. The result lists the prepared layers that a call is inside."""
    inside: list[str] = []

    def leave(*_: Any) -> None:
        inside.pop()

    for name, layer in model.named_modules():
        _compat.group_experts(layer)
        if issubclass(type(layer), Prepared):
            layer.register_forward_pre_hook(partial(lambda name, *_: inside.append(name), name))
            layer.register_forward_hook(leave)
    return inside
