"""The sites of attention. Each quantizer is given (batch, heads, tokens, channels)."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from .._layers.prepared import Prepared
from .._layers.site import Site
from .patterns import Named, join, lineage

LEAVE_OUT = "Leave it out with overrides={name: {'attention': None, 'kv_cache': None}}."


def _site(name: str, summed: int, include: str, unless: str | None = None) -> Site:
    return Site("input", name, {"in": summed, "head": 1}, include=include, unless=unless)


PRODUCTS = (
    _site("query", -1, "attention"),
    _site("key", -1, "attention", unless="key_cache"),
    _site("probabilities", -1, "attention"),
    _site("value", -2, "attention", unless="value_cache"),
)
# Blocks of both lie within a token, which later ones must not change.
CACHE = (_site("key_cache", -1, "kv_cache"), _site("value_cache", -1, "kv_cache"))
SITES = (*PRODUCTS, *CACHE)
_SLOTS = tuple(f"{site.name}_quantizer" for site in SITES)


def check_ranges(quantizers: Mapping[str, Any]) -> None:
    """Refuses an observer that would keep a range for each token, since their number varies."""
    for site in SITES:
        quantizer = quantizers.get(site.name)
        if quantizer is None or not quantizer._keeps_range() or quantizer._settings.has_one_group():
            continue
        steady = (1,) if site.name == "probabilities" else (1, 3)
        if quantizer._settings.scheme.block is not None or quantizer._plan.axis % 4 not in steady:
            raise ValueError(
                f"'{quantizer._settings.scheme}' would keep ranges for each token of attention's "
                f"{site.name}. Choose observer='dynamic', or a scheme with one range or one for "
                f"each head, as in include={{{site.include!r}: 'int8:axis=head'}}."
            )


def _quantizers(layer: Any) -> list[tuple[Site, Any]]:
    slots = _SLOTS if isinstance(layer, Prepared) else ()
    found = zip(SITES, (getattr(layer, slot, None) for slot in slots), strict=False)
    return [(site, each) for site, each in found if each is not None]


def note_call(layer: Any) -> None:
    """After an eager call of a layer that was taken for attention."""
    for _, quantizer in _quantizers(layer):
        vars(quantizer)["_layer_has_run"] = True


def _was_missed(quantizer: Any) -> bool:
    return "_layer_has_run" in vars(quantizer) and not getattr(quantizer, "_has_run", True)


def missed(named: Named) -> dict[str, str]:
    """For `summary`: the operands of layers that have run without showing them."""
    return {
        join(name, site.name): f"{type(layer).__name__} has run, and no such tensor was found"
        for name, layer in named
        for site, quantizer in _quantizers(layer)
        if _was_missed(quantizer)
    }


def passed_over(named: Named, resembles: Callable[[Any], bool]) -> dict[str, str]:
    """For `summary`, if any attention is rounded: the layers that may compute some in float."""
    covered = {name for name, layer in named if _quantizers(layer)}
    found, around = {}, {each for name in covered for each in lineage(name)}
    # From the inside out, so that a wrapper is not listed too.
    for name, layer in reversed(named) if covered else ():
        if name not in around and covered.isdisjoint(lineage(name)) and resembles(layer):
            why = "is excluded, or shows no softmax between two products"
            found[join(name, "attention")] = f"{type(layer).__name__} {why}"
            around.update(lineage(name))
    return dict(reversed(found.items()))


def check_found(layers: Iterable[Any]) -> None:
    """After a model's first run, refuses an `include` that has had no effect."""
    outcomes: dict[str | None, dict[bool, str]] = {}
    for layer in layers:
        for site, quantizer in _quantizers(layer):
            outcomes.setdefault(site.include, {})[_was_missed(quantizer)] = type(layer).__name__
    for include, kinds in outcomes.items():
        if False not in kinds:
            raise RuntimeError(
                f"include={include!r} has had no effect: {kinds[True]} was taken for attention, "
                "but computed none that could be found. Prepare without it."
            )
