"""What a model has quantized, and what it has not."""

from collections.abc import Iterable
from dataclasses import dataclass
from types import MethodType
from typing import Any

from .._io.text import printable
from .._layers.prepared import OUTPUT_SLOT, SLOTS, Prepared
from .._layers.quantizer import Quantizer
from .framework import Framework, Named, inside

# What a quantizer rounds, by its place in a layer: ours, and those of Paddle's two kinds of QAT.
_ROLES = {
    **{slot: role for role, slot in SLOTS.items()},
    f"{OUTPUT_SLOT}.quantizer": "output",
    **dict.fromkeys(("activation_quanter", "_fake_quant_input"), "input"),
    **dict.fromkeys(("weight_quanter", "_fake_quant_weight"), "weight"),
}
# The parameters that weight_norm, spectral_norm and pruning compute a weight from.
_WEIGHT_PARTS = ("weight", "weight_g", "weight_v", "weight_orig")
_REPLACED = "its forward has been replaced"


@dataclass(frozen=True)
class Summary:
    """Print it for a table."""

    quantized: dict[str, str]
    """From a name such as "fc.weight" or "fc.input" to its scheme and observer."""
    left: dict[str, str]
    """From the name of each weight that stays in float to the reason. Biases are not listed."""
    confirmed: bool
    """Whether the model has run. Only then can `left` hold a layer that its parent goes around."""

    def __str__(self) -> str:
        width = max((len(printable(name)) for name in [*self.quantized, *self.left]), default=0)
        first = "Quantized" if self.confirmed else "Prepared (run it once, uncompiled, to confirm)"
        lines = []
        for title, rows in (first, self.quantized), ("Left in float", self.left):
            lines.append(f"{title}: {len(rows)}")
            lines += [f"  {printable(name):{width}}  {text}" for name, text in rows.items()]
        return "\n".join(map(printable, lines))


def obstacles(framework: Framework, named: Named) -> dict[int, str]:
    """Why `prepare` cannot quantize a layer, by its id."""
    reasons = {}
    for _, layer in named:
        stock, kind = framework.stock_class(layer), type(layer).__name__
        if isinstance(layer, Prepared):
            stock = type(layer)
        if reason := framework.obstacle(layer):
            reasons[id(layer)] = reason
        elif stock is None:
            reasons[id(layer)] = f"{kind} is not a linear or convolution layer"
        elif type(layer).forward is not stock.forward:
            reasons[id(layer)] = f"{kind} has a forward of its own"
        elif framework.inner_forward(layer) != MethodType(stock.forward, layer):
            reasons[id(layer)] = _REPLACED
    for _, parent in named:
        for child in framework.bypassed(parent):
            reasons[id(child)] = f"{type(parent).__name__} does not call it"
    return reasons


def note_run(layers: Iterable[Any]) -> None:
    """The model has run, though it may have gone around all of its quantizers."""
    for layer in layers:
        if isinstance(layer, Quantizer):
            vars(layer)["_model_has_run"] = True


def calls(framework: Framework, named: Named) -> dict[int, bool | None]:
    """Whether the model calls each quantizer, by its id. None if that is not known yet."""
    quantizers = [(name, layer) for name, layer in named if isinstance(layer, Quantizer)]
    has_run = any(each._has_run or "_model_has_run" in vars(each) for _, each in quantizers)
    found = {id(each): (each._has_run if has_run else None) for _, each in quantizers}
    # A compiled call leaves no trace, so there only an eager one tells.
    compiled = {id(part) for _, layer in named for part in framework.compiled_parts(layer)}
    for name, layer in named:
        if id(layer) in compiled:
            within = [each for _, each in inside(quantizers, [name])]
            if not any(each._has_run for each in within):
                found.update(dict.fromkeys(map(id, within)))
    return found


def _tensor_name(name: str) -> str:
    """What the quantizer of this name rounds. One that the user placed goes by its own."""
    for slot, role in _ROLES.items():
        if f".{name}".endswith(f".{slot}"):
            return name.removesuffix(slot) + role
    return name


def _weight_name(name: str) -> str:
    """The tensor that the parameter of this name is, or is a part of."""
    parts = name.split(".")
    if "parametrizations" in parts[:-2]:
        at = parts.index("parametrizations")
        return ".".join([*parts[:at], parts[at + 1]])
    return ".".join([*parts[:-1], "weight"]) if parts[-1] in _WEIGHT_PARTS else name


def summarize(framework: Framework, named: Named) -> Summary:
    called, reasons = calls(framework, named), obstacles(framework, named)
    quantized, idle, layers = {}, {}, dict(named)
    # The quantizers and their parts, whose parameters are no weights.
    internal: set[str] = set()
    for name, layer in named:
        path = name.rpartition(".")[0]
        if name and path in internal:
            internal.add(name)
            continue
        tensor = _tensor_name(name)
        if isinstance(layer, Quantizer):
            if not layer._rounds:
                idle[tensor] = "only observed"
            elif not layer.enabled:
                idle[tensor] = "turned off"
            elif not layer._has_run and reasons.get(id(layers[path])) == _REPLACED:
                idle[tensor] = _REPLACED
            elif called[id(layer)] is False:
                idle[tensor] = "it has not been called"
            else:
                quantized[tensor] = layer.extra_repr()
        elif text := framework.rounding(layer):
            quantized[tensor] = text
        else:
            continue
        internal.add(name)

    left = {}
    for name, layer in named:
        for own in () if name in internal else framework.own_parameters(layer):
            parameter = f"{name}.{own}" if name else own
            weight = _weight_name(parameter)
            owner, _, last = weight.rpartition(".")
            if weight in quantized or "bias" in last.split("_"):
                continue
            usual = "excluded, or given no weight scheme" if last == "weight" else "not the weight"
            left[parameter] = idle.get(weight) or reasons.get(id(layers.get(owner, layer)), usual)
    return Summary(quantized, left, bool(quantized or idle) and None not in called.values())
