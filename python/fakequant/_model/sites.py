"""The table of a model's sites: every quantizer, with the tensor that it rounds."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from .._layers.experts import PerExpert
from .._layers.prepared import GRAPH_SLOT, OUTPUT_SLOT, Prepared
from .._layers.quantizer import Quantizer
from .._tensors.adapters import Tensor
from .patterns import Named, join

# The quantizers that no rule placed: of outputs, and of Paddle's two kinds of QAT.
_ROLES = {
    f"{OUTPUT_SLOT}.quantizer": "output",
    **dict.fromkeys(("activation_quanter", "_fake_quant_input"), "input"),
    **dict.fromkeys(("weight_quanter", "_fake_quant_weight"), "weight"),
}


class Row(NamedTuple):
    """One quantizer, under one of its names."""

    # Of the tensor, such as "fc.weight". A quantizer that the user placed goes by its own.
    name: str
    # Of the quantizer, such as "fc.weight_quantizer".
    path: str
    quantizer: Quantizer
    # For a weight of a prepared layer: the layer, and its attribute.
    layer: Any = None
    key: str = ""
    # For one expert of that weight: the axis of the experts, and which it is.
    part: tuple[int, int] | None = None

    def weight(self) -> Tensor:
        """What the quantizer is given."""
        whole = self.layer._float_weight(self.key)
        return whole if self.part is None else whole.unbind(self.part[0])[self.part[1]]


def tensor_name(path: str, layers: dict[str, Any]) -> str:
    """What the layer at `path` rounds, if it rounds anything."""
    parent, _, slot = path.rpartition(".")
    if path and isinstance(layers[parent], Prepared):
        for anchor in layers[parent]._anchors:
            if anchor.slot == slot:
                return join(parent, anchor.name)
    if parent.rpartition(".")[2] == GRAPH_SLOT:
        return join(parent.rpartition(".")[0], slot.replace("/", "."))
    for slot, role in _ROLES.items():
        if f".{path}".endswith(f".{slot}"):
            return path.removesuffix(slot) + role
    return path


def table(named: Named) -> list[Row]:
    """In the order of the layers. A layer that has several names has rows under each."""
    layers, rows = dict(named), []
    for path, quantizer in named:
        if not isinstance(quantizer, Quantizer):
            continue
        at, part = path, None
        holder, _, index = path.rpartition(".")
        if isinstance(layers[holder], PerExpert):
            at, part = holder, (layers[holder].axis, int(index))
        name, layer = tensor_name(at, layers), layers[at.rpartition(".")[0]]
        key = name.rpartition(".")[2]
        if name != at and isinstance(layer, Prepared) and quantizer._plan.role == "weight":
            rows.append(Row(name, path, quantizer, layer, key, part))
        else:
            rows.append(Row(name, path, quantizer))
    return rows


def find_quantizers(named: Iterable[tuple[str, Any]]) -> dict[str, Quantizer]:
    """By their paths."""
    if not (rows := table(list(named))):
        raise ValueError("model holds no quantizer; call prepare first")
    return {row.path: row.quantizer for row in rows}


def distinct(named: Iterable[tuple[str, Any]]) -> dict[str, Quantizer]:
    """The same, but one that has several paths goes by the first."""
    first: dict[int, tuple[str, Quantizer]] = {}
    for path, quantizer in find_quantizers(named).items():
        first.setdefault(id(quantizer), (path, quantizer))
    return dict(first.values())


def with_state(named: Iterable[tuple[str, Any]]) -> dict[str, Quantizer]:
    """Those that have room for ranges."""
    return {path: each for path, each in distinct(named).items() if each._observer != "dynamic"}
