"""What a model has quantized, and what it has not."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from .._graph.runtime import graphs_in
from .._io.text import printable
from .._layers.experts import PerExpert
from .._layers.quantizer import Quantizer
from . import attention
from .framework import Framework
from .patterns import Named, inside, join, lineage
from .readers import read_in_float
from .rules import REPLACED, Coverage, Rules
from .serving import with_reasons
from .sites import table, tensor_name
from .targeting import obstacle

# The parameters that weight_norm, spectral_norm and pruning compute a weight from.
_WEIGHT_PARTS = ("weight", "weight_g", "weight_v", "weight_orig")
_NOT_IN_GRAPH = "excluded, or not called for the example"


@dataclass(frozen=True)
class Summary:
    """Print it for a table."""

    quantized: dict[str, str]
    """From a name such as "fc.weight" or "fc.input" to its scheme and observer."""
    left: dict[str, str]
    """From each weight that stays in float to the reason. Bias vectors are not listed."""
    confirmed: bool
    """Whether the model has run. Only then can `left` hold a layer that its parent goes around."""
    parameters: int
    """How many values the model's parameters hold, biases too. A tied one counts once."""
    rounded: int
    """How many of them are rounded wherever they are used."""
    islands: dict[str, str] = field(default_factory=dict)
    """With a target: from each operator that the engine runs in float to the reason."""

    @property
    def rounded_share(self) -> float:
        return self.rounded / max(self.parameters, 1)

    def __str__(self) -> str:
        names = [*self.quantized, *self.left, *self.islands]
        width = max((len(printable(name)) for name in names), default=0)
        first = "Quantized" if self.confirmed else "Prepared (run it once, uncompiled, to confirm)"
        lines = []
        parts = [(first, self.quantized), ("Left in float", self.left)]
        for title, rows in parts + [("Float islands", self.islands)] * bool(self.islands):
            lines.append(f"{title}: {len(rows)}")
            lines += [f"  {printable(name):{width}}  {text}" for name, text in rows.items()]
        lines.append(f"Rounded: {self.rounded_share:.1%} of {self.parameters:,} parameters")
        return "\n".join(map(printable, lines))


def note_run(layers: Iterable[Any]) -> None:
    """The model has run, though it may have gone around all of its quantizers."""
    layers = list(layers)
    for layer in layers:
        if isinstance(layer, Quantizer):
            vars(layer)["_model_has_run"] = True
    attention.check_found(layers)


def calls(framework: Framework, named: Named) -> dict[int, bool | None]:
    """Whether the model calls each quantizer, by its id. None if that is not known yet."""
    quantizers = [(name, layer) for name, layer in named if isinstance(layer, Quantizer)]
    has_run = any(each._has_run or "_model_has_run" in vars(each) for _, each in quantizers)
    found = {id(each): (each._has_run if has_run else None) for _, each in quantizers}
    # A compiled call leaves no trace, so there only an eager one tells.
    compiled = {id(part) for _, layer in named for part in framework.compiled_parts(layer)}
    within: dict[str, list[Quantizer]] = {n: [] for n, layer in named if id(layer) in compiled}
    for name, quantizer in quantizers if within else ():
        for each in within.keys() & lineage(name):
            within[each].append(quantizer)
    for group in within.values():
        if not any(each._has_run for each in group):
            found.update(dict.fromkeys(map(id, group)))
    return found


def _weight_name(name: str) -> str:
    """The tensor that the parameter of this name is, or is a part of."""
    parts = name.split(".")
    if "parametrizations" in parts[:-2]:
        at = parts.index("parametrizations")
        return ".".join([*parts[:at], parts[at + 1]])
    return ".".join([*parts[:-1], "weight"]) if parts[-1] in _WEIGHT_PARTS else name


def _is_bias(key: str) -> bool:
    return "bias" in key.split("_")


def _reason(found: Coverage | str | None, layer: Any, key: str) -> str:
    if _is_bias(key):
        return "it is a bias"
    if not isinstance(found, Coverage):
        return found or f"{type(layer).__name__} has no rule; see register_rule"
    site = next((each for each in found.sites if each.name == key), None)
    if site is None:
        return f"the rule of {type(layer).__name__} does not name it"
    if site.obstacle:
        return site.obstacle
    if site.include:
        return f"excluded, or include= lacks {site.include!r}"
    return "excluded, or given no weight scheme"


def _inputs_left(named: Named, found: dict[int, Coverage | str]) -> dict[str, str]:
    return {
        join(name, site.name): site.obstacle
        for name, layer in named
        for site in getattr(found.get(id(layer)), "sites", ())
        if site.obstacle and site.role == "input"
    }


def _quantized(
    framework: Framework, named: Named, found: dict[int, Coverage | str]
) -> tuple[dict[str, str], dict[str, str], bool]:
    """By tensor: how it is rounded, and why its quantizer does nothing. Then `confirmed`."""
    called, layers = calls(framework, named), dict(named)
    quantized, idle = {}, {}
    for row in table(named):
        quantizer, holder = row.quantizer, layers[row.path.rpartition(".")[0]]
        if not quantizer._rounds:
            idle[row.name] = "only observed"
        elif not quantizer.enabled:
            idle[row.name] = "turned off"
        elif not quantizer._has_run and found.get(id(row.layer or holder)) == REPLACED:
            idle[row.name] = REPLACED
        elif called[id(quantizer)] is False:
            idle[row.name] = "it has not been called"
        else:
            quantized[row.name] = quantizer.extra_repr()
    rounding: set[str] = set()
    for name, layer in named:
        if (text := framework.rounding(layer)) and rounding.isdisjoint(lineage(name)):
            holder = name.rpartition(".")[0]
            at = holder if isinstance(layers[holder], PerExpert) else name
            quantized[tensor_name(at, layers)] = text
            rounding.add(name)
    quantized = {name: text for name, text in quantized.items() if name not in idle}
    return quantized, idle, bool(quantized or idle) and None not in called.values()


def summarize(framework: Framework, rules: Rules, named: Named) -> Summary:
    found, layers = with_reasons(named, rules.survey(framework, named)), dict(named)
    quantized, idle, confirmed = _quantized(framework, named, found)
    islands, folded = dict[str, str](), set[int]()
    for at, graph in graphs_in(named).items():
        islands |= {join(at, name): why for name, why in graph._plan.islands.items()}
        folded |= {id(graph._layer(each.norm)) for each in graph._plan.calls if each.norm}
        for _, layer in inside(named, [at]):
            if isinstance(own := found.get(id(layer)), Coverage) and "_in_graph" not in vars(layer):
                found[id(layer)] = obstacle(framework, graph._target, layer, own) or _NOT_IN_GRAPH
    # The parameters of quantizers are no weights.
    internal = {n for n, each in named if isinstance(each, Quantizer) or framework.rounding(each)}
    holders: dict[int, list[str]] = {}
    sizes, is_matrix = {}, {}
    for name, layer in named:
        if internal.isdisjoint(lineage(name)):
            for key, parameter in framework.own_parameters(layer).items():
                holders.setdefault(id(parameter), []).append(join(name, key))
                shape = framework.shape(parameter)
                sizes[id(parameter)] = math.prod(shape)
                is_matrix[id(parameter)] = sum(each > 1 for each in shape) > 1

    left, rounded, readers = {}, 0, read_in_float(named)
    for parameter, names in holders.items():
        in_use = [name.rpartition(".")[0] for name in names if _weight_name(name) in quantized]
        is_rounded = bool(in_use)
        for name in names:
            weight = _weight_name(name)
            owner, _, key = weight.rpartition(".")
            # A layer may list a sublayer's parameter, as a Paddle LSTM does those of its cells.
            is_alias = any(at in lineage(owner) or owner in lineage(at) for at in in_use)
            is_alias = is_alias and not isinstance(found.get(id(layers.get(owner))), Coverage)
            if weight in quantized and (reader := readers.get(id(layers.get(owner)))):
                left[name], is_rounded = f"{reader} also reads it, in float", False
            is_alias |= id(layers.get(owner)) in folded
            if weight in quantized or is_alias or (_is_bias(key) and not is_matrix[parameter]):
                continue
            layer = layers.get(owner, layers[name.rpartition(".")[0]])
            left[name] = idle.get(weight) or _reason(found.get(id(layer)), layer, key)
            is_rounded = False
        rounded += sizes[parameter] * is_rounded
    left |= attention.missed(named) | attention.passed_over(named, rules.resembles_attention)
    if any(name.rpartition(".")[2] == "input" for name in quantized):
        left |= _inputs_left(named, found)
    return Summary(quantized, left, confirmed, sum(sizes.values()), rounded, islands)
