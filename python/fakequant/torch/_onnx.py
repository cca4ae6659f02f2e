"""Exports a model to ONNX.

torch traces a copy that has a placeholder for each quantizer, and simplifies that graph. Only then
do the placeholders become QuantizeLinear and DequantizeLinear, so no simplification can touch them.
"""

import copy
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.passes import common as passes
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from .. import _onnx_nodes
from .._files import Array, PathLike
from .._layers.deployed import (
    atomic_files,
    exporting,
    observed_scales,
    warn_of_dead_channels,
    weight_codes,
)
from .._layers.quantizer import _from_matrix, find_quantizers
from .._packed import to_array
from .._scheme import as_scheme
from ._layers import FakeQuantize
from ._prepare import MODELS, TORCH

_DOMAIN = "fakequant"


@dataclass(eq=False)
class _Site:
    name: str
    quantizer: FakeQuantize
    # A weight's codes and scales, or an observer's scales. Known once the quantizer is called.
    arrays: dict[str, Array] | None = None

    def meet(self, x: Tensor) -> None:
        plan = self.quantizer._plan
        scheme = as_scheme(plan.evaluation_scheme)
        if x.dtype == torch.float64:
            raise ValueError("QuantizeLinear and DequantizeLinear take no float64")
        if self.arrays is not None:
            return
        if plan.role == "weight":
            _onnx_nodes.check_weight(scheme)
            q = weight_codes(self.quantizer, x)
            fields = {"codes": q.codes, "scale": q.scale, "zero_point": q.zero_point}
            self.arrays = {key: to_array(each) for key, each in fields.items() if each is not None}
        else:
            is_dynamic = plan.observer == "dynamic"
            _onnx_nodes.check_activation(scheme, is_dynamic)
            self.arrays = {} if is_dynamic else observed_scales(self.quantizer)
            warn_of_dead_channels(self.name, self.quantizer)

    def expand(self, node: ir.Node, graph: ir.Graph, name: str) -> None:
        """Replaces a placeholder. Its constants go to the main graph, and start with `name`."""
        plan, (x,), (y,) = self.quantizer._plan, node.inputs, node.outputs
        assert x is not None and y.shape is not None and y.dtype and self.arrays is not None
        shape = [each if isinstance(each, int) else None for each in y.shape]
        nodes = _onnx_nodes.Nodes(name, as_scheme(plan.evaluation_scheme), shape)
        if plan.role == "weight":
            result = nodes.weight(self.arrays, y.dtype)
        else:
            result = nodes.activation(x, self.arrays, y.dtype)
        for each in nodes.tape.initializers:
            graph.register_initializer(each)
        assert node.graph is not None
        new = nodes.tape.nodes
        ir.convenience.replace_nodes_and_values(node.graph, node, [node], new, [y], [result])


class _Placeholder(nn.Module):
    def __init__(self, index: int, site: _Site) -> None:
        super().__init__()
        self._index, self._site = index, site
        self._groups = site.quantizer._plan.transposed_groups

    def forward(self, x: Tensor) -> Tensor:
        site = self._site
        if not torch.compiler.is_exporting():
            with exporting(site.name, site.quantizer):
                site.meet(x)
            return x
        viewed = site.quantizer._viewed(x)
        y = torch.onnx.ops.symbolic(
            f"{_DOMAIN}::Site", [viewed], {"index": self._index}, dtype=x.dtype, shape=viewed.shape
        )
        return y if self._groups is None else _from_matrix(y, x.shape, self._groups)


def _with_placeholders(model: nn.Module) -> tuple[nn.Module, list[_Site]]:
    """A copy in evaluation mode, which shares the model's weights."""
    quantizers = find_quantizers(MODELS.named_layers(model))
    sites: list[_Site] = []
    # What deepcopy finds here, it takes for the copy. It cannot copy a weight that a hook computed.
    copies: dict[int, Any] = {
        id(tensor): tensor
        for layer in model.modules()
        for tensor in itertools.chain(layer.parameters(False), vars(layer).values())
        if isinstance(tensor, Tensor)
    }
    for name, quantizer in quantizers.items():
        assert isinstance(quantizer, FakeQuantize)
        if not quantizer.enabled or quantizer._plan.role == "gradient":
            copies[id(quantizer)] = nn.Identity()
        elif id(quantizer) not in copies:
            sites.append(_Site(name, quantizer))
            copies[id(quantizer)] = _Placeholder(len(sites) - 1, sites[-1])
    return copy.deepcopy(model, copies).eval(), sites


def _dynamic_batch(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    shapes = torch.export.ShapesCollection()
    for each in tree_leaves((args, kwargs)):
        if isinstance(each, Tensor) and each.ndim:
            shapes[each] = {0: torch.export.Dim.AUTO}
    return shapes.dynamic_shapes(model, args, kwargs)


def _expand(model: ir.Model, sites: list[_Site]) -> None:
    calls = [0] * len(sites)
    for node in list(model.graph.all_nodes()):
        if node.domain == _DOMAIN:
            index = node.attributes["index"].as_int()
            site, call = sites[index], calls[index]
            calls[index] += 1
            with exporting(site.name, site.quantizer):
                site.expand(node, model.graph, f"{site.name}.{call}" if call else site.name)
    model.opset_imports.pop(_DOMAIN, None)
    ir.passes.Sequential(
        passes.RemoveUnusedNodesPass(),  # The float weights.
        passes.DeduplicateHashedInitializersPass(),  # Those of a layer that is called again.
        passes.NameFixPass(),
        passes.ClearMetadataAndDocStringPass(),  # Stack traces.
    )(model)


def export(
    model: nn.Module,
    args: tuple[Any, ...],
    path: PathLike,
    kwargs: dict[str, Any],
    dynamic_shapes: Any,
    input_names: Sequence[str] | None,
    output_names: Sequence[str] | None,
) -> None:
    stand_in, sites = _with_placeholders(TORCH.unwrapped(model))
    with atomic_files(path) as draft:
        # An eager call shows each quantizer its tensor, and raises a refusal unwrapped.
        with torch.no_grad(), TORCH.uncompiled():
            stand_in(*args, **kwargs)
        if dynamic_shapes is None:
            dynamic_shapes = _dynamic_batch(stand_in, args, kwargs)
        program = torch.onnx.export(
            stand_in,
            args,
            kwargs=kwargs,
            dynamic_shapes=dynamic_shapes or None,
            input_names=input_names,
            output_names=output_names,
            opset_version=_onnx_nodes.OPSET,
            verbose=False,
        )
        assert program is not None
        _expand(program.model, sites)
        program.save(draft)
