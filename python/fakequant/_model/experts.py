"""The rule of experts that are kept as one parameter, and of their routers.

No class is common to them, so a layer's code, or else its sizes, must tell its layout.
"""

import inspect
import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from .._layers.site import Site
from .framework import Framework
from .products import products
from .rules import INNER_INPUT, own_class

# Attributes that hold a size. Not hidden_size, which some mean as the one and some as the other.
_WIDTH = re.compile(r"in(put)?_(features|size|dim)|d_model|(model_|embed_)?dim|n_embd")
_INNER = re.compile(r"(moe_)?(intermediate|inter|ffn|ffn_hidden)_(size|dim)|d_ff")
_OUTPUTS = re.compile(r"out(put)?_(features|size|dim)")
_COUNT = re.compile(r"(\w+_)?(n|num)_(\w+_)?experts?")
_DOWN = re.compile(r"down|out|2$|2_|^w_?o$")
_ROUTER = re.compile(r"rout|gat(e|ing)", re.IGNORECASE)
_INPUTS = re.compile(r"x|h|inputs?|tokens|hidden(_states?)?")

_UNTOLD = "the scheme needs to know its axes, which the layer does not tell; see register_rule"
DOWN_INPUT = replace(INNER_INPUT, name="down_input")

Shapes = Mapping[str, Sequence[int]]


class _Reading(NamedTuple):
    """One way to take a layer's stacks of matrices."""

    # By name, whether the axes of a matrix are (out, in).
    out_first: dict[str, bool]
    # The one that takes the result of the others, if there are several.
    down: str | None
    # The length of the experts' input, and that of their first product or of down's input.
    width: int
    inner: int

    @property
    def is_uniform(self) -> bool:
        return len(set(self.out_first.values())) == 1


def _readings(stacks: Shapes) -> list[_Reading]:
    """Those in which one matrix stands alone, or two or three form a feed-forward block."""
    found = []
    for flags in itertools.product((True, False), repeat=len(stacks)) if len(stacks) < 4 else ():
        out_first = dict(zip(stacks, flags, strict=True))
        ends = {n: (s[2], s[1]) if out_first[n] else (s[1], s[2]) for n, s in stacks.items()}
        for name, (inner, width) in ends.items():
            ups = [each for other, each in ends.items() if other != name]
            if not ups:
                found.append(_Reading(out_first, None, *ends[name]))
            elif set(ups) == {(width, inner)} or ups == [(width, 2 * inner)]:
                found.append(_Reading(out_first, name, width, inner))
    return found


def _sizes(layer: Any, names: re.Pattern[str]) -> set[int]:
    return {size for key, size in vars(layer).items() if type(size) is int and names.fullmatch(key)}


def _bias_names(weight: str) -> set[str]:
    swapped = weight.replace("weight", "bias"), re.sub("^w", "b", weight)
    return {f"{weight}_bias", *swapped} - {weight}


def _agreed(
    layer: Any, shapes: Shapes, readings: list[_Reading], widths: set[int]
) -> list[_Reading]:
    """The readings that nothing in the layer speaks against."""
    for each in readings[:]:
        inners = _sizes(layer, _INNER if each.down else _OUTPUTS)
        outputs = {
            shapes[bias][-1] == shapes[name][1 if is_first else 2]
            for name, is_first in each.out_first.items()
            for bias in _bias_names(name) & shapes.keys()
        }
        if False in outputs or widths - {each.width} or inners - {each.inner}:
            readings.remove(each)
    # Where sizes leave a choice, the matrices of a block lie alike, and a name tells the last.
    readings = [each for each in readings if each.is_uniform] or readings
    return [each for each in readings if _DOWN.search(each.down or "")] or readings


def _weight(name: str, out_first: bool | None, *leading: str) -> Site:
    if out_first is None:
        return Site.weight(name, (*leading, None, None), obstacle=_UNTOLD)
    return Site.weight(name, (*leading, "out", "in") if out_first else (*leading, "in", "out"))


def _only(values: Any) -> Any:
    distinct = set(values)
    return distinct.pop() if len(distinct) == 1 else None


def _router(layer: Any, name: str, shape: Sequence[int], out_first: bool | None) -> Site:
    if out_first is None:
        counts, widths = _sizes(layer, _COUNT), _sizes(layer, _WIDTH)
        out_first = _only(i == 0 for i in (0, 1) if shape[i] in counts or shape[1 - i] in widths)
    return _weight(name, out_first)


def _input(framework: Framework, layer: Any, width: int | None, inside: Shapes) -> Site:
    """The first argument, unless it may pass through a sublayer on its way."""
    names = [*inspect.signature(own_class(framework, layer).forward).parameters, ""]
    if _INPUTS.fullmatch(names[1]) and not inside:
        return Site.input(0, -1, width)
    return INNER_INPUT


def _inside(framework: Framework, layer: Any) -> Shapes:
    """The shapes of its sublayers' parameters."""
    return {
        f"{name}.{key}": framework.shape(each)
        for name, child in framework.named_layers(layer)[1:]
        for key, each in framework.own_parameters(child).items()
        if "quantizer" not in name and "bias" not in key
    }


def _told(framework: Framework, layer: Any) -> dict[str, bool]:
    """By name, whether the layer's code takes a matrix as (out, in)."""
    found = products(own_class(framework, layer), framework.quantizer_type._for_paddle)
    return {name: axes.index("out") < axes.index("in") for name, axes in found.items()}


def expert_sites(
    framework: Framework, layer: Any, out_first: bool | None = None
) -> list[Site] | None:
    """None if the layer holds neither. `out_first` is for a layer whose library says it."""
    shapes = {key: framework.shape(each) for key, each in framework.own_parameters(layer).items()}
    biases = {bias for key in shapes for bias in _bias_names(key)}
    weights = {
        key: shape
        for key, shape in shapes.items()
        if len(shape) in (2, 3) and min(shape[-2:]) > 1 and key not in biases and "bias" not in key
    }
    if not weights or not framework.is_callable(layer):
        return None
    kind, counts = own_class(framework, layer).__name__, _sizes(layer, _COUNT)
    stacks = {key: shape for key, shape in weights.items() if len(shape) == 3}
    if not stacks:
        (name, shape), *others = weights.items()
        routes = counts & set(shape) or "router" in kind.lower() or hasattr(layer, "top_k")
        if others or not routes or not _ROUTER.search(f"{kind} {name}"):
            return None
        site = _router(layer, name, shape, _told(framework, layer).get(name))
        width = shape[site.axes["in"]] if site.axes else None
        return [_input(framework, layer, width, _inside(framework, layer)), site]

    count, readings = _only(shape[0] for shape in stacks.values()), _readings(stacks)
    is_block = any(each.down and each.is_uniform and each.width != each.inner for each in readings)
    is_named = re.search("[Ee]xpert|Mo[Ee]", " ".join([kind, *stacks]))
    if count is None or (counts and count not in counts):
        return None
    inside = _inside(framework, layer)
    routers = {
        key: shape
        for key, shape in {**weights, **inside}.items()
        if len(shape) == 2 and count in shape and _ROUTER.search(key)
    }
    if not (counts or is_named or is_block or any("rout" in key for key in routers)):
        return None
    widths = _sizes(layer, _WIDTH) | {sum(shape) - count for shape in routers.values()}
    told = _told(framework, layer) | ({} if out_first is None else dict.fromkeys(stacks, out_first))
    readings = [r for r in readings if all(told.get(k, v) == v for k, v in r.out_first.items())]
    readings = _agreed(layer, shapes, readings, widths)
    sites = [_input(framework, layer, _only(each.width for each in readings), inside)]
    for name in stacks:
        guess = _only(each.out_first[name] for each in readings)
        sites.append(_weight(name, told.get(name, guess), "expert"))
    for name in filter(weights.__contains__, routers):
        guess = _only(i == 0 for i in (0, 1) if weights[name][i] == count)
        sites.append(_weight(name, told.get(name, guess)))
    return sites + [DOWN_INPUT] * (len(stacks) > 1)
