"""Moves the roundings of an ONNX graph to where an engine fuses them. No value changes.

A Quantize goes up to the operator that makes its tensor, and a Dequantize down to the one that
computes with it, so that what lies between works on codes.
"""

from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from .._graph.grids import Grid

_Q, _DQ = "QuantizeLinear", "DequantizeLinear"
_MOVES = {"Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "MaxPool", "Slice", "Identity"}
# Beside a Dequantize, ONNX Runtime would round their float weights by itself.
_PRODUCTS = {"Conv", "ConvTranspose", "Gemm", "MatMul"}


class _Rounding(NamedTuple):
    grid: Grid
    # Of a Quantize: whether evaluation has the codes of the kernel that it would be fused into.
    fuses: bool = False


def like(new: ir.Value, old: Any) -> ir.Value:
    """The engine fuses some operators only if it knows their shapes."""
    new.shape, new.type = old.shape, ir.TensorType(ir.DataType.FLOAT)
    return new


def _text(node: ir.Node, name: str, default: str) -> str:
    return node.attributes.get_string(name) or default


def _is_move(node: ir.Node) -> bool:
    if node.op_type == "Resize":
        return _text(node, "mode", "nearest") == "nearest"
    if node.op_type == "Pad":
        return _text(node, "mode", "constant") != "constant" and len(node.inputs) < 4
    return node.op_type in _MOVES and not any(each.uses() for each in node.outputs[1:])


def constant(value: ir.Value | None) -> Any:
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy()


def _clamped(node: ir.Node, grid: Grid) -> Grid | None:
    """For an activation that leaves values on the grid, the codes that pass it."""
    if node.op_type == "Relu":
        return grid.within(True, None)
    if node.op_type != "Clip" or constant([*node.inputs, None][1]) != 0:
        return None
    high = [*node.inputs, None][2]
    is_idle = high is None or (
        constant(high) is not None and constant(high) >= grid.value(grid.high)
    )
    return grid.within(True, None) if is_idle else None


def _is_spatial_mean(node: Any) -> bool:
    if node.op_type != "ReduceMean" or (shape := node.inputs[0].shape) is None:
        return False
    given = constant([*node.inputs, None][1])
    axes = node.attributes.get_ints("axes", ()) if given is None else given
    return len(shape) > 2 and sorted(a % len(shape) for a in axes) == [*range(2, len(shape))]


class Roundings:
    """Until `finish`, its Quantize and Dequantize nodes lack their scales."""

    def __init__(self, graph: ir.Graph) -> None:
        self._graph = graph
        self._own: dict[ir.Node, _Rounding] = {}
        self._stored: dict[tuple[Any, ...], ir.Value] = {}

    def op(self, before: ir.Node, name: str, *inputs: Any, **attributes: Any) -> ir.Value:
        """An array among the inputs is stored."""
        values = [
            each if isinstance(each, ir.Value | None) else self.stored(each) for each in inputs
        ]
        before.prepend(node := ir.node(name, values, attributes))
        return node.outputs[0]

    def stored(self, values: Any) -> ir.Value:
        values = np.asarray(values, order="C")
        if (key := (values.dtype, values.shape, values.tobytes())) not in self._stored:
            name = f"quantized_{len(self._stored)}"
            self._stored[key] = ir.Value(name=name, const_value=ir.tensor(values, name=name))
            self._graph.register_initializer(self._stored[key])
        return self._stored[key]

    def _add(self, before: ir.Node, name: str, x: Any, rounding: _Rounding) -> ir.Value:
        y: Any = self.op(before, name, x)
        self._own[y.producer()] = rounding
        return y  # type: ignore[no-any-return]

    def _values(self, before: ir.Node, codes: Any, grid: Grid) -> ir.Value:
        return self._add(before, _DQ, codes, _Rounding(grid))

    def rounded(self, before: ir.Node, x: Any, grid: Grid, fuses: bool = False) -> ir.Value:
        y = self._values(before, self._add(before, _Q, x, _Rounding(grid, fuses)), grid)
        return like(y, x)

    def replace(self, node: ir.Node, new: ir.Value) -> None:
        """It takes the old value's place, and for the model's output also its name."""
        old = node.outputs[0]
        if old.is_graph_output():
            new = self.op(node, "Identity", new)
            new.name, new.type, new.shape = old.name, old.type, old.shape
        old.replace_all_uses_with(new, replace_graph_outputs=True)
        self._drop(node)

    def _drop(self, node: Any) -> None:
        """If nothing reads it, and then its inputs in turn."""
        waiting = [node]
        while waiting:
            node = waiting.pop()
            if (
                node
                and node.graph
                and not any(e.uses() or e.is_graph_output() for e in node.outputs)
            ):
                waiting += node.predecessors()
                node.graph.remove(node, safe=True)

    def _codes(self, value: ir.Value | None) -> tuple[ir.Value, Grid] | None:
        node: Any = value and value.producer()
        is_ours = node in self._own and node.op_type == _DQ
        return (node.inputs[0], self._own[node].grid) if is_ours else None

    def _limited(self, before: ir.Node, codes: Any, has: Grid, wanted: Grid) -> Any:
        if has.low >= wanted.low and has.high <= wanted.high:
            return codes
        return self.op(before, "Clip", codes, np.uint8(wanted.low), np.uint8(wanted.high))

    def _again(self, node: ir.Node, *first: ir.Value) -> ir.Value:
        """The same operator on other inputs."""
        # A Pad that fills in nothing may still list a float to fill in.
        inputs = [*first, *node.inputs[len(first) : 2 if node.op_type == "Pad" else None]]
        node.prepend(
            twin := ir.node(node.op_type, inputs, node.attributes, num_outputs=len(node.outputs))
        )
        return twin.outputs[0]

    def _sunk(self, node: Any) -> ir.Value | None:
        """What can stand for an operator that reads a Dequantize."""
        found: Any = [self._codes(each) for each in node.inputs]
        if (
            not found
            or found[0] is None
            or (node.op_type == "Identity" and node.outputs[0].is_graph_output())
        ):
            return None
        codes, grid = found[0]
        if node in self._own and self._own[node].grid[:2] == grid[:2]:
            return self._limited(node, codes, grid, self._own[node].grid)  # type: ignore[no-any-return]
        if node.op_type == "Shape":
            return self._again(node, codes)
        if _is_move(node):
            codes = codes if node.op_type == "Identity" else self._again(node, codes)
        elif node.op_type == "Concat" and all(each and each[1][:2] == grid[:2] for each in found):
            codes = self._again(node, *(each for each, _ in found))
            grids = [each for _, each in found]
            grid = grid._replace(low=min(e.low for e in grids), high=max(e.high for e in grids))
        elif narrower := _clamped(node, grid):
            codes, grid = self._limited(node, codes, grid, narrower), narrower
        elif _is_spatial_mean(node):
            mean = self.op(node, "GlobalAveragePool", node.inputs[0])
            return (
                mean if node.attributes.get_int("keepdims", 1) else self.op(node, "Flatten", mean)
            )
        else:
            return None
        return like(self._values(node, codes, grid), node.outputs[0])

    def _split(self, node: ir.Node, codes: ir.Value, grid: Grid) -> None:
        parts = self._again(node, codes).producer().outputs  # type: ignore[union-attr]
        for old, part in zip(node.outputs, parts, strict=True):
            if not old.is_graph_output():
                old.replace_all_uses_with(like(self._values(node, part, grid), old))
        self._drop(node)

    def _raise(self, node: Any) -> None:
        """A Quantize, as far as it goes."""
        rounding = self._own[node]
        while (maker := node.inputs[0].producer()) and maker.graph is node.graph:
            x, grid = node.inputs[0], rounding.grid
            shapes = [each for each in x.consumers() if each.op_type == "Shape"]
            if len(x.uses()) > 1 + len(shapes) or x.is_graph_output():
                return
            for each in shapes:
                each.replace_input_with(0, node.outputs[0])
            if _clamped(maker, grid) == grid:
                node.replace_input_with(0, maker.inputs[0])
                self._drop(maker)
            elif _is_move(maker) and rounding.fuses:
                codes = self._add(maker, _Q, maker.inputs[0], rounding)
                moved = self._again(maker, codes)
                self.replace(node, moved)
                node = codes.producer()
            else:
                return

    def _would_be_fused(self, reader: ir.Node) -> bool:
        """Into a kernel that evaluation does not match."""
        if reader.op_type in _PRODUCTS:
            return "integer" not in reader.meta
        after = (self._own.get(each) for each in reader.successors() if each.op_type == _Q)
        return reader not in self._own and any(each and not each.fuses for each in after)

    def _complete(self, node: Any) -> None:
        grid = self._own[node].grid
        y = self.op(
            node, node.op_type, node.inputs[0], np.float32(grid.scale), np.uint8(grid.zero_point)
        )
        if node.op_type == _Q:
            y = self._limited(node, y, grid._replace(low=0, high=255), grid)
        self.replace(node, y)

    def _nodes(self, name: str) -> list[ir.Node]:
        return [each for each in self._own if each.graph and each.op_type == name]

    def finish(self) -> None:
        for node in list(self._graph.all_nodes()):
            if node.graph and node.op_type == "Split" and (found := self._codes(node.inputs[0])):
                self._split(node, *found)
            elif node.graph and (new := self._sunk(node)) is not None:
                self.replace(node, new)
        first: dict[tuple[Any, ...], ir.Node] = {}
        for node in self._nodes(_Q):
            twin = first.setdefault((node.graph, node.inputs[0], self._own[node]), node)
            if twin is not node:
                self.replace(node, twin.outputs[0])
        for node in first.values():
            self._raise(node)
        largest = np.finfo(np.float32).max
        for node in self._nodes(_DQ):
            for reader, index in list(node.outputs[0].uses()):
                if self._would_be_fused(reader):
                    # The engine looks through no Clip.
                    fenced = self.op(reader, "Clip", node.outputs[0], -largest, largest)
                    reader.replace_input_with(index, fenced)
        for node in self._nodes(_Q) + self._nodes(_DQ):
            self._complete(node)
        self._graph.sort()
