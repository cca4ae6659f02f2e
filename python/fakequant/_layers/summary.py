"""What a model has quantized, and what it has not."""

from dataclasses import dataclass
from typing import Any

from .framework import Framework
from .prepared import OUTPUT_SLOT, SLOTS, Prepared
from .quantizer import Quantizer

# Where paddle.quantization.QAT puts its quanters.
_QAT_SLOTS = {"input": "activation_quanter", "weight": "weight_quanter"}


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
        width = max(map(len, [*self.quantized, *self.left]), default=0)
        first = "Quantized" if self.confirmed else "Prepared (run the model once to confirm)"
        lines = []
        for title, rows in (first, self.quantized), ("Left in float", self.left):
            lines.append(f"{title}: {len(rows)}")
            lines += [f"  {name:{width}}  {text}" for name, text in rows.items()]
        return "\n".join(lines)


def obstacles(framework: Framework, named: list[tuple[str, Any]]) -> dict[int, str]:
    """Why `prepare` cannot quantize a layer, by its id."""
    reasons = {}
    for _, layer in named:
        stock, kind = framework.stock_class(layer), type(layer).__name__
        plain = layer._plain if isinstance(layer, Prepared) else type(layer)
        if stock is None:
            reasons[id(layer)] = f"{kind} is not a linear or convolution layer"
        elif plain.forward is not stock.forward:
            reasons[id(layer)] = f"{kind} has a forward of its own"
        elif "forward" in vars(layer) and not isinstance(layer, Prepared):
            reasons[id(layer)] = "its forward has been replaced"
    for _, parent in named:
        for child in framework.bypassed(parent):
            reasons[id(child)] = f"{type(parent).__name__} does not call it"
    return reasons


def _quantizers(layer: Any) -> dict[str, Quantizer]:
    slots = SLOTS if isinstance(layer, Prepared) else _QAT_SLOTS
    found = {role: getattr(layer, slot, None) for role, slot in slots.items()}
    if hasattr(layer, OUTPUT_SLOT):
        found["output"] = getattr(layer, OUTPUT_SLOT).quantizer
    return {
        role: each for role, each in found.items() if isinstance(each, Quantizer) and each._rounds
    }


def summarize(framework: Framework, named: list[tuple[str, Any]]) -> Summary:
    confirmed = any(each._has_run for _, layer in named for each in _quantizers(layer).values())
    reasons = obstacles(framework, named)
    quantized, left = {}, {}
    # A parametrization keeps a layer's weight in a sublayer.
    covered: tuple[str, ...] = ()
    for name, layer in named:
        prefix = name + "." if name else ""
        reason = reasons.get(id(layer), "excluded, or given no weight scheme")
        for role, quantizer in _quantizers(layer).items():
            if quantizer.enabled and (quantizer._has_run or not confirmed):
                quantized[prefix + role] = quantizer.extra_repr()
                covered += (prefix,) if role == "weight" else ()
            elif role == "weight":
                reason = "it has not been called" if quantizer.enabled else "turned off"
        if not (isinstance(layer, Quantizer) or prefix.startswith(covered)):
            own = framework.own_parameters(layer)
            left.update({prefix + each: reason for each in own if "bias" not in each.split("_")})
    return Summary(quantized, left, confirmed)
