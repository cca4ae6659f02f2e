"""Writes a model that has a target, for Paddle Inference or for ONNX Runtime."""

from __future__ import annotations

import itertools
import subprocess
import sys
import tempfile
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from paddle import Tensor, nn

from .._graph.deployed import DeployedGraph, IntegerLayer
from .._graph.evaluation import with_tensors
from .._graph.grids import Grid
from .._graph.marks import Marking
from .._layers.prepared import GRAPH_SLOT
from .._layers.quantizer import Quantizer
from .._tensors.arrays import Array
from . import _compat
from ._fences import add_fences
from ._graph import PRIMITIVES

# In opset 17, Shape takes an end and layer norm is one operator.
_CONVERT = """
import sys, paddle2onnx
paddle2onnx.export(*sys.argv[1:], opset_version=17, enable_optimize=False, optimize_tool=None)
"""
# Paddle 3.3 stores their numbers in float64, of which Paddle2ONNX 2.1 makes garbage.
_READ_AS_FLOAT32 = (
    *("leaky_relu", "softplus", "group_norm", "pad3d", "logit"),
    *(f"{each}_interp" for each in ("nearest", "linear", "bilinear", "bicubic", "trilinear")),
)
# Saves the model with its graph at that path.
Save = Callable[[Path], None]


def check_operators(graph: Path, container: str) -> None:
    """Refuses a saved graph that would be misread: for a pool or a resizing, by its sizes."""
    program = _compat.saved_program(graph)
    for op in program.global_block().ops:
        name = op.name().removeprefix("pd_op.")
        if container == "pdmodel" and name == "pad":
            raise ValueError(
                "Paddle Inference crashes on padding that is given for every axis. Give it for the "
                "spatial axes alone."
            )
        if container == "onnx" and op.attrs().get("approximate") and name == "gelu":
            raise ValueError(
                "Paddle2ONNX takes an approximate GELU for the exact one. Write it out."
            )
        if container == "onnx" and op.attrs().get("adaptive"):
            fault, order = "Paddle2ONNX misreads an adaptive pool", 1
        elif container == "pdmodel" and name == "nearest_interp":
            fault, order = "Paddle Inference misreads a nearest interpolation", -1
        else:
            continue
        shapes = list(op.operand_source(0).shape), list(op.result(0).shape)
        if any(
            large % small
            for large, small in zip(*shapes[::order], strict=True)
            if min(large, small) > 0
        ):
            raise ValueError(
                f"{fault} from {shapes[0]} to {shapes[1]}. It needs each size "
                f"{'before' if order > 0 else 'after'} to be a multiple of the other."
            )


def _write_onnx(graph: Any, deployed: DeployedGraph, save: Save, path: Path) -> None:
    if find_spec("paddle2onnx") is None or find_spec("onnx_ir") is None:
        raise ImportError(
            "ONNX from Paddle needs Paddle2ONNX: pip install 'fakequant[paddle-onnx]'"
        )
    import onnx_ir as ir
    from onnx_ir.passes.common import ShapeInferencePass

    from .._export.onnx_graph import write_integers

    vars(graph)["_writer"] = Marking(PRIMITIVES)
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, f"model.{each}") for each in ("json", "pdiparams", "onnx")]
        save(files[0])
        check_operators(files[0], "onnx")
        _compat.narrow_attributes(files[0], _READ_AS_FLOAT32)
        # In a process of its own, since it aborts on an operator that it lacks.
        done = subprocess.run(
            [sys.executable, "-c", _CONVERT, *files], capture_output=True, text=True
        )
        if done.returncode or not files[2].stat().st_size:
            said = (done.stdout + done.stderr).partition("C++ Traceback")[0].strip("-\n ")
            raise ValueError(f"Paddle2ONNX cannot convert the model:\n{said[-2000:]}")
        model = ir.load(files[2])
    write_integers(model := ShapeInferencePass()(model).model, deployed)
    ir.save(model, path)


class Pairs(nn.Layer):
    """A writer for the old IR: see Evaluation. Each operator needs tensors of its own."""

    def __init__(self, deployed: DeployedGraph) -> None:
        super().__init__()
        self._deployed, self._count = deployed, itertools.count()
        signs = {(each.group, each.is_positive) for each in deployed.plan.points}
        # Where the engine fuses an add, the sum gets the other operand's sign, whether that fits.
        self._unfused = {
            own
            for a, b, total in deployed.plan.adds
            for own, other in ((a, b), (b, a))
            if any((other, sign) in signs and (total, not sign) in signs for sign in (False, True))
        }

    def _stored(self, values: Array) -> Any:
        with _compat.eagerly():
            tensor = paddle.to_tensor(np.ascontiguousarray(values))
        tensor.name = name = f"quantized_{next(self._count)}"
        self.register_buffer(name, tensor)
        return getattr(self, name)

    def _operator(self, name: str, x: Tensor, ranges: Array, axis: int = -1) -> Any:
        scale, zero = (self._stored(each.astype(np.float32)) for each in (ranges, 0 * ranges))
        inputs, limits = {"X": x, "Scale": scale, "ZeroPoint": zero}, {"qmin": -128, "qmax": 127}
        return _compat.old_operator(name, inputs, "Y", quant_axis=axis, bit_length=8, **limits)

    def _pair(self, x: Tensor, grid: Grid) -> Any:
        # The engine gives a tensor that follows a ReLU all 255 steps by itself.
        range = np.array([grid.value(255)])
        return self._operator(
            "dequantize_linear", self._operator("quantize_linear", x, range), range
        )

    def _fenced(self, x: Tensor, grid: Grid) -> Tensor:
        """The engine fuses no add across a clip, and hands no range back through one."""
        return x.clip(grid.value(grid.low), grid.value(grid.high))

    def point(self, index: int, x: Tensor) -> Any:
        point, grid = self._deployed.plan.points[index], self._deployed.grid(index)
        is_operand = (
            point.maker == "layer" and not point.is_positive and point.group in self._unfused
        )
        if is_operand or point.maker == "float mean":
            return self._fenced(x, grid)
        # It wants the pair after a fused activation, and an integer layer puts its own.
        return x if point.clamps or point.maker == "float" else self._pair(x, grid)

    def _convolved(self, convolve: Any, x: Tensor, integers: IntegerLayer, axis: int) -> Any:
        codes, bias = integers.codes, (integers.bias * integers.units).astype(np.float32)
        codes = self._stored(codes if codes.ndim > 2 else codes[..., None, None])
        weight = self._operator("dequantize_linear", codes, 127 * integers.scales, 0)
        # It fuses a bias only in this form.
        inputs = {"X": convolve(self._pair(x, integers.input), weight), "Y": self._stored(bias)}
        return _compat.old_operator("elementwise_add", inputs, "Out", axis=axis)

    def _linear(self, x: Tensor, integers: IntegerLayer) -> Any:
        """As a convolution, since the engine takes a matrix's scales from the wrong elements."""
        outputs, inputs = integers.codes.shape
        outer = [n if n >= 0 else paddle.shape(x)[at] for at, n in enumerate(x.shape[:-1])]
        x = x.reshape([1, -1, 1, inputs]).transpose([0, 3, 1, 2])
        if integers.input.zero_point == 0:
            x = nn.functional.relu(x)  # Or it may spend a bit on a sign.
        y = self._convolved(nn.functional.conv2d, x, integers, 1)
        return y.transpose([0, 2, 3, 1]).reshape([*outer, outputs])

    def layer(self, index: int, layer: Any, x: Tensor) -> Any:
        integers, call = self._deployed.layer(index), self._deployed.plan.calls[index]
        if (geometry := integers.geometry).groups is None:
            y = self._linear(x, integers)
        else:
            convolve = lambda x, weight: with_tensors(layer, weight, None, x)  # noqa: E731
            y = self._convolved(convolve, x, integers, geometry.channel_axis)
        if call.point is None:
            return y
        point = self._deployed.plan.points[call.point]
        # This result replaces all up to its point, and so an activation there.
        if point.is_positive and not point.clamps:
            y = nn.functional.relu(y)
        return self.point(call.point, y)


def write(model: Any, save: Save, path: Path) -> None:
    """It changes the model, which is a copy."""
    graph = getattr(model, GRAPH_SLOT)
    deployed = graph._deployed()
    layers = [deployed.layer(index) for index in range(len(deployed.plan.calls))]
    vars(deployed)["layer"] = layers.__getitem__
    for parent in model.sublayers(include_self=True):
        for name, child in list(parent.named_children()):
            if isinstance(child, Quantizer):
                setattr(parent, name, nn.Identity())
    if deployed.target.container == "onnx":
        _write_onnx(graph, deployed, save, path)
        return
    graph.pairs = vars(graph)["_writer"] = Pairs(deployed)
    with _compat.old_ir():
        save(path)
    add_fences(path)
    path.with_suffix(".pdiparams.info").unlink(missing_ok=True)
