"""Turns a float ONNX model into the one that an engine runs in integers.

A framework's own exporter writes the float model, in which LeakyRelus of absurd slopes mark the
points and the integer layers. Every exporter has that operator, and none simplifies it.
"""

from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from .._graph.deployed import DeployedGraph, IntegerLayer
from .._graph.marks import ENTRY, EXIT, POINT, read_mark
from .onnx_codes import Roundings, constant, like


class _Writing:
    def __init__(self, graph: ir.Graph, deployed: DeployedGraph) -> None:
        self._deployed, self._plan = deployed, deployed.plan
        self.roundings = Roundings(graph)
        self._op = self.roundings.op
        self._entries: dict[int, ir.Value] = {}

    def _operands(self, before: ir.Node, layer: IntegerLayer) -> tuple[ir.Value, ir.Value]:
        codes, zeros = layer.codes, np.zeros(len(layer.codes), np.int8)
        if layer.bits > self._deployed.target.signed_weight_bits:
            # Unsigned weights take a slower kernel, which cannot saturate.
            codes, zeros = (each.view(np.uint8) ^ 128 for each in (codes, zeros))
        weight = self._op(before, "DequantizeLinear", codes, layer.scales, zeros, axis=0)
        # An engine folds it, and the file saves a vector.
        units = self._op(before, "Mul", np.float32(layer.input.scale), layer.scales)
        return weight, self._op(before, "DequantizeLinear", layer.bias, units, axis=0)

    def _product(self, before: ir.Node, name: str, x: Any, layer: IntegerLayer, **more: Any) -> Any:
        x = self.roundings.rounded(before, x, layer.input)
        y: Any = self._op(before, name, x, *self._operands(before, layer), **more)
        y.producer().meta["integer"] = True
        return y if layer.output is None else self.roundings.rounded(before, y, layer.output, True)

    def _convolution(self, mark: Any, layer: IntegerLayer) -> Any:
        """The exporter's own node has the strides and the padding."""
        node = mark.inputs[0].producer()
        while node.op_type != "Conv":
            node = node.inputs[0].producer()
        attributes = {name: each.value for name, each in node.attributes.items()}
        # A convolution along one axis may have been given a second.
        rank = len(attributes.get("strides", layer.codes.shape[2:])) + 2
        shape = (*layer.codes.shape[:2], *[1] * (rank - layer.codes.ndim), *layer.codes.shape[2:])
        layer = layer._replace(codes=layer.codes.reshape(shape))
        y = self._product(node, "Conv", node.inputs[0], layer, **attributes)
        self.roundings.replace(node, like(y, node.outputs[0]))
        return mark.inputs[0]

    def _linear(self, mark: Any, x: Any, rank: int, layer: IntegerLayer) -> Any:
        """Only Gemm takes a bias in integers, and it takes only matrices."""
        if rank == 2:
            return self._product(mark, "Gemm", x, layer, transB=1)
        x = self.roundings.rounded(mark, x, layer.input)
        rows = self._op(mark, "Flatten", x, axis=rank - 1)
        outer = self._op(mark, "Shape", x, end=-1)
        shape = self._op(mark, "Concat", outer, np.array([len(layer.codes)]), axis=0)
        y = self._product(mark, "Gemm", rows, layer, transB=1)
        return like(self._op(mark, "Reshape", y, shape, allowzero=1), mark.outputs[0])

    def _point(self, mark: Any, index: int) -> Any:
        point, x = self._plan.points[index], mark.inputs[0]
        readers = [each for each in x.uses() if each.node is not mark]
        y = self.roundings.rounded(mark, x, self._deployed.grid(index), "float" not in point.maker)
        for node, at in readers if point.in_place else ():
            node.replace_input_with(at, y)
        if point.in_place and x.is_graph_output():
            mark.graph.outputs[mark.graph.outputs.index(x)] = out = self._op(mark, "Identity", y)
            out.name, out.type, out.shape, x.name = x.name, x.type, x.shape, None
        return y

    def expand(self, mark: Any, kind: int, index: int) -> None:
        if kind == ENTRY:
            self._entries[index] = mark.outputs[0]
            return
        if kind == POINT:
            y = self._point(mark, index)
        elif (layer := self._deployed.layer(index)).geometry.groups is None:
            y = self._linear(mark, self._entries[index], self._plan.calls[index].rank, layer)
        else:
            y = self._convolution(mark, layer)
        self.roundings.replace(mark, y)


def _marks(model: ir.Model) -> list[tuple[Any, int, int]]:
    nodes = (each for each in model.graph.all_nodes() if each.op_type == "LeakyRelu")
    marks = ((each, read_mark(each.attributes.get_float("alpha", 0.0))) for each in nodes)
    return [(node, *found) for node, found in marks if found]


def _plain_flatten(roundings: Roundings, node: Any) -> None:
    """Paddle2ONNX reshapes to (batch, -1), which an empty batch leaves undefined."""
    joined = node.inputs[1].producer() if node.op_type == "Reshape" else None
    if joined and joined.op_type == "Concat" and len(joined.inputs) == 2:
        first = joined.inputs[0].producer()
        shape = first.inputs[0].producer() if first and first.op_type == "Slice" else None
        if shape and shape.op_type == "Shape" and shape.inputs[0] is node.inputs[0]:
            numbers = [constant(each) for each in (*first.inputs[1:3], joined.inputs[1])]
            if not shape.attributes and list(map(np.ravel, numbers)) == [[0], [1], [-1]]:
                roundings.replace(node, roundings.op(node, "Flatten", node.inputs[0]))


def write_integers(model: ir.Model, deployed: DeployedGraph) -> None:
    """In place."""
    passes.RemoveUnusedNodesPass()(model)  # What is folded.
    writing = _Writing(model.graph, deployed)
    for node in list(model.graph):
        if node.graph:
            _plain_flatten(writing.roundings, node)
    for mark in _marks(model):
        writing.expand(*mark)
    for node, kind, _ in _marks(model):
        assert kind not in (POINT, EXIT)
        writing.roundings.replace(node, node.inputs[0])
    model.graph.sort()
    writing.roundings.finish()
    ir.passes.Sequential(
        passes.IdentityEliminationPass(),
        passes.RemoveUnusedNodesPass(),
        passes.NameFixPass(),
        passes.ClearMetadataAndDocStringPass(),
    )(model)
