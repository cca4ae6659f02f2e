"""Linear layers as ONNX Runtime's MatMulNBits, for a model whose target that is."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .._export.deployed import DeployedModel
from .._formats import IntFormat
from .._io import bits
from .._model.serving import SERVED
from .._scheme import Scheme
from .._tensors.arrays import Array
from .._tensors.functional import Quantized
from ._prepare import MODELS, TORCH


def _rows(values: Array, q: Quantized) -> Tensor:
    """Unsigned, and each row in whole bytes."""
    format = q.scheme._native.format
    unsigned = Scheme(IntFormat(format.bits, signed=False))._native.format
    codes = values.astype(np.int16) + format.is_signed * 2 ** (format.bits - 1)
    codes = np.pad(codes, [(0, 0), (0, codes.shape[1] % (8 // format.bits))])
    return torch.from_numpy(bits.pack(codes, unsigned).reshape(len(codes), -1))


def _product(layer: Any, names: list[str], attributes: dict[str, int], input: Tensor) -> Tensor:
    operands = [input, *(getattr(layer, each) for each in names)]
    shape = (*input.shape[:-1], attributes["N"])
    y: Tensor = torch.onnx.ops.symbolic(
        "com.microsoft::MatMulNBits",
        operands,
        dict(attributes),
        dtype=input.dtype,
        shape=shape,
        version=1,
    )
    return y if layer.bias is None else y + layer.bias


def adapt(model: nn.Module) -> None:
    """Changes a scratch model."""
    for _, owner in MODELS.named_layers(model):
        if vars(owner).get(SERVED, {}).get("target") != "onnxruntime":
            continue
        for site in DeployedModel(TORCH, MODELS.named_layers(owner)).sites:
            if (layer := site.row.layer) is None or site.quantizer._rotation:
                continue
            with site.naming():
                if (q := site.matrix()).dtype != np.float32:
                    raise ValueError(f"MatMulNBits needs a model in float32, got {q.dtype}")
            (rows, columns), format = q.codes.shape, q.scheme._native.format
            operands = {
                "codes": _rows(q.codes, q).reshape(rows, q.scale.shape[1], -1),
                "scales": torch.from_numpy(q.scale),
            }
            if q.zero_point is not None:
                operands["zero_points"] = _rows(q.zero_point, q)
            for name, each in operands.items():
                layer.register_buffer(name, each.to(layer.weight.device))
            # Level 1 keeps the inputs in float32, where the engine's own fusion would round them.
            attributes = {"N": rows, "K": columns, "bits": format.bits, "accuracy_level": 1}
            attributes["block_size"] = columns // q.scale.shape[1]
            vars(layer)["forward"] = partial(_product, layer, list(operands), attributes)
