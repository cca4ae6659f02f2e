"""Exports a model to ONNX.

torch traces the model with a placeholder for each quantizer, and simplifies that graph. Only then
do the placeholders become QuantizeLinear and DequantizeLinear, so no simplification can touch them.
"""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.passes import common as passes
from torch import Tensor, nn
from torch.onnx import ONNXProgram

from .._export import onnx_nodes
from .._export.deployed import DeployedModel, DeployedSite
from .._export.onnx_graph import write_integers
from .._export.unrounding import same_codes
from .._graph.marks import Marking
from .._io.files import PathLike, atomic_path
from .._layers import pins
from .._layers.codes import codes_of
from .._layers.quantizer import Quantizer
from .._model.sites import find_quantizers
from .._model.targeting import sole_graph
from .._tensors.functional import Quantized
from .._tensors.scales import Scales
from . import _compat, _onnx_blocks, _onnx_layers
from ._graph import PRIMITIVES
from ._memory import check_memory
from ._prepare import MODELS, TORCH
from ._scratch import scratch
from ._shards import is_sharded

_DOMAIN = "fakequant"

# A call's arguments and keywords.
_Example = tuple[tuple[Any, ...], dict[str, Any]]


class _Site:
    """One quantizer. `meet` and then `placeholder` stand in for its `_quantize`."""

    def __init__(self, index: int, site: DeployedSite) -> None:
        self._index, self.deployed, self.quantizer = index, site, site.quantizer
        # Those of each call, since layers may share a quantizer, and compute its weight.
        self._weights: list[Quantized] = []
        self._calls = itertools.count()

    def meet(self, x: Tensor) -> Any:
        with self.deployed.naming():
            if x.dtype == torch.float64:
                raise ValueError("QuantizeLinear and DequantizeLinear take no float64")
            if self.deployed.role == "weight":
                onnx_nodes.check_weight(self.deployed.scheme)
                new = codes_of(self.quantizer, x).quantized
                is_old = self._weights and same_codes(self._weights[-1], new)
                self._weights.append(self._weights[-1] if is_old else new)
            else:
                self._scales()
        return type(self.quantizer)._quantize(self.quantizer, x)

    def _scales(self) -> Scales:
        quantizer = self.quantizer
        is_dynamic = not (quantizer._keeps_range() or quantizer._pins)
        if is_dynamic and quantizer._peers:
            raise ValueError("it shares its scales, but depends on the model's input")
        onnx_nodes.check_activation(self.deployed.scheme, is_dynamic)
        return pins.read(quantizer) if quantizer._pins else self.deployed.scales()

    def placeholder(self, x: Tensor) -> Any:
        viewed = self.quantizer._viewed(x)
        attributes: dict[str, Any] = {"index": self._index, "call": next(self._calls)}
        y = torch.onnx.ops.symbolic(
            f"{_DOMAIN}::Site", [viewed], attributes, dtype=x.dtype, shape=viewed.shape
        )
        return self.quantizer._unviewed(y, x)

    def expand(self, node: ir.Node, graph: ir.Graph, is_constant: bool) -> None:
        """Replaces a placeholder. Its constants go to the main graph."""
        (x,), (y,), call = node.inputs, node.outputs, node.attributes["call"].as_int()
        assert x is not None and y.shape is not None and y.dtype
        shape = [each if isinstance(each, int) else None for each in y.shape]
        name = self.deployed.row.path or "quantizer"
        nodes = onnx_nodes.Nodes(f"{name}.{call}" if call else name, self.deployed.scheme, shape)
        if is_constant and self._weights:
            result = nodes.weight(self._weights[call % len(self._weights)], y.dtype)
        else:
            result = nodes.activation(x, self._scales(), y.dtype)
        for each in nodes.tape.initializers:
            graph.register_initializer(each)
        assert node.graph is not None
        new = nodes.tape.nodes
        ir.convenience.replace_nodes_and_values(node.graph, node, [node], new, [y], [result])


def _sites(model: nn.Module) -> list[_Site]:
    find_quantizers(named := MODELS.named_layers(model))
    first = {each.quantizer: each for each in reversed(DeployedModel(TORCH, named).sites)}
    return [_Site(index, each) for index, each in enumerate(first.values())]


@contextmanager
def _evaluating(
    model: nn.Module, sites: list[_Site], method: Callable[[_Site, Tensor], Tensor]
) -> Iterator[None]:
    """The model in evaluation mode, with `method` for each site and no other quantizer."""
    for name, parameter in model.named_parameters():
        if not parameter.is_meta and not is_sharded(parameter):
            check_memory(name, parameter)
    with scratch(model), TORCH.uncompiled():
        for name, parameter in model.named_parameters():
            if parameter.is_meta:
                raise ValueError(f"cannot export {name}: it is on the meta device; load it first")
        model.eval()
        for layer in model.modules():
            if isinstance(layer, Quantizer):
                vars(layer)["_quantize"] = lambda x: x
        for site in sites:
            vars(site.quantizer)["_quantize"] = partial(method, site)
        yield


def _apart(example: _Example) -> _Example:
    """Copies, since torch takes a tensor that is given twice for one input, and may write to it."""
    copies: _Example = _compat.map_tensors(lambda x: x.detach().clone(), example)
    return copies


def _dynamic_batch(model: nn.Module, example: _Example) -> Any:
    shapes = torch.export.ShapesCollection()
    for each in _compat.tensors_in(example):
        if each.ndim:
            shapes[each] = {0: torch.export.Dim.AUTO}
    return shapes.dynamic_shapes(model, *example)


def _expand(model: ir.Model, sites: list[_Site]) -> None:
    # What depends on an input, as even a weight can.
    varying: set[ir.Value | None] = set(model.graph.inputs)
    placeholders = []
    for node in model.graph.all_nodes():
        is_constant = varying.isdisjoint(node.inputs)
        if not is_constant:
            varying.update(node.outputs)
        if node.domain == _DOMAIN:
            placeholders.append((node, is_constant))
    for node, is_constant in placeholders:
        site = sites[node.attributes["index"].as_int()]
        with site.deployed.naming():
            site.expand(node, model.graph, is_constant)
    model.opset_imports.pop(_DOMAIN, None)
    ir.passes.Sequential(
        passes.RemoveUnusedNodesPass(),  # The float weights.
        passes.DeduplicateHashedInitializersPass(),  # Those of a layer that is called again.
        passes.NameFixPass(),
        passes.ClearMetadataAndDocStringPass(),  # Stack traces.
    )(model)


def _close_axes(program: ONNXProgram) -> None:
    """Declares a length that a loop in Python has fixed. A longer input would be cut short."""
    assert program.exported_program is not None
    bounds = program.exported_program.range_constraints.items()
    fixed = {str(name): int(each.lower) for name, each in bounds if each.lower == each.upper}
    for each in program.model.graph.inputs:
        if each.shape is not None:
            each.shape = ir.Shape([fixed.get(str(n), n) for n in each.shape])


def _trace(
    model: nn.Module, example: _Example, dynamic_shapes: Any, names: dict[str, Any]
) -> ONNXProgram:
    graph = sole_graph(MODELS.named_layers(model))
    sites, deployed = ([], graph._deployed()) if graph else (_sites(model), None)
    # An eager call shows each quantizer its tensor, and raises a refusal unwrapped.
    with _evaluating(model, sites, _Site.meet), torch.no_grad():
        _onnx_layers.refuse_projections(model)
        args, kwargs = _apart(example)
        model(*args, **kwargs)
    with _evaluating(model, sites, _Site.placeholder):
        inside = _onnx_layers.adapt(model)
        _onnx_blocks.adapt(model)
        if graph:
            vars(graph)["_writer"] = Marking(PRIMITIVES)
        args, kwargs = _apart(example)
        if dynamic_shapes is None:
            dynamic_shapes = _dynamic_batch(model, (args, kwargs))
        try:
            program = torch.onnx.export(
                model,
                # Given no keywords, torch takes a last argument that is a dict for them.
                args if kwargs else (*args, {}),
                kwargs=kwargs,
                dynamo=True,
                dynamic_shapes=dynamic_shapes or None,
                opset_version=onnx_nodes.OPSET,
                custom_translation_table=_onnx_layers.translations(),
                verbose=False,
                **names,
            )
        except torch.onnx.OnnxExporterError as error:
            if inside:
                raise ValueError(
                    f"cannot export {inside[-1] or 'the model'}: torch.export cannot trace its "
                    "forward, for the reason above"
                ) from error
            if "torch.ops.fakequant." not in str(error):
                raise
            raise ValueError(
                "cannot export a forward that calls a function of fakequant itself: use a "
                "FakeQuantize layer"
            ) from error
        assert program is not None
        if deployed is None:
            _expand(program.model, sites)
    if deployed is not None:
        write_integers(program.model, deployed)
    _close_axes(program)
    return program


def _open_axes(program: ONNXProgram) -> list[list[int]]:
    """Those of each input that may have any length."""
    shapes = [each.shape or () for each in program.model.graph.inputs]
    return [[axis for axis, n in enumerate(each) if not isinstance(n, int)] for each in shapes]


def _lengthened(example: _Example, open_axes: list[list[int]]) -> _Example | None:
    """The example, repeated along each open axis of length 1. None if there is none."""
    tensors = _compat.tensors_in(example)
    if len(tensors) != len(open_axes):
        return None
    # Unlike any other, so that an input that is meant to broadcast does not come to fit.
    lengths = {n for x in tensors for n in x.shape}
    length = next(n for n in itertools.count(2) if n not in lengths)
    shapes = [
        tuple(length if n == 1 and axis in axes else n for axis, n in enumerate(x.shape))
        for x, axes in zip(tensors, open_axes, strict=True)
    ]
    if shapes == [x.shape for x in tensors]:
        return None
    rest = iter(shapes)
    longer: _Example = _compat.map_tensors(lambda x: x.expand(next(rest)), example)
    return longer


def _more_general(first: ONNXProgram, second: ONNXProgram) -> ONNXProgram:
    """The second, unless it has fixed an axis that was lengthened. Then the first, with that 1."""
    if _open_axes(second) == _open_axes(first):
        return second
    for ours, theirs in zip(first.model.graph.inputs, second.model.graph.inputs, strict=True):
        pairs = zip(ours.shape or (), theirs.shape or (), strict=True)
        ours.shape = ir.Shape([1 if isinstance(b, int) and a != b else a for a, b in pairs])
    return first


def export(
    model: nn.Module, example: _Example, path: PathLike, dynamic_shapes: Any, **names: Any
) -> None:
    model = TORCH.unwrapped(model)
    if isinstance(dynamic_shapes, torch.export.ShapesCollection):
        # It knows tensors by their identity, which copies lose.
        dynamic_shapes = dynamic_shapes.dynamic_shapes(model, *example)
    # A file has the model's own dtypes. ONNX Runtime has no kernels for those of autocast.
    on_cpu, on_gpu = (torch.autocast(kind, enabled=False) for kind in ("cpu", "cuda"))
    with atomic_path(path) as draft, on_cpu, on_gpu:
        program = _trace(model, example, dynamic_shapes, names)
        # torch leaves a length of 1 open in the inputs, and yet can fix it further on.
        if longer := _lengthened(example, _open_axes(program)):
            with suppress(Exception):  # The model need not take any other length.
                program = _more_general(program, _trace(model, longer, dynamic_shapes, names))
        program.save(draft)
