"""The rule of any module that computes attention in its own code."""

import inspect
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from types import MethodType
from typing import Any

import torch

from .._model.attention import CACHE, LEAVE_OUT, PRODUCTS, SITES, check_ranges, note_call
from .._model.rules import REPLACED, Coverage, own_class
from . import _attention_code as code
from . import _compat
from ._attention_math import Operands
from ._attention_products import apart, watched
from ._prepare import MODELS, TORCH

# Those of transformers that compute with PyTorch's own functions.
_IMPLEMENTATIONS = (None, "eager", "sdpa", "paged|eager", "paged|sdpa")
_CACHE_NAMES = ("cache", "past_key_values", "past_key_value", "layer_past")
_CACHE_TYPE = re.compile(r"transformers\.cache_utils\.\w*Cache\b")


def _check_implementation(layer: Any) -> None:
    chosen = _compat.attention_implementation(layer)
    if chosen not in _IMPLEMENTATIONS:
        raise ValueError(
            f"{type(layer).__name__} computes attention by {chosen!r}, whose operands cannot be "
            "rounded. Call the model's set_attn_implementation('sdpa')."
        )


@dataclass(frozen=True)
class RunAttention:
    # The argument of `forward` that takes a cache of transformers, if any.
    keyword: str | None = None
    position: int | None = None

    def __call__(self, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        operands = Operands(layer, is_cached=self.keyword is not None)
        if not (operands.is_cached and operands.has("key_cache")):
            return _attend(operands, args, kwargs)
        from . import _attention_cache as caches

        if (at := self.position) is not None and at < len(args):
            args = (*args[:at], caches.rounding(operands, args[at]), *args[at + 1 :])
        else:
            # It may come under a former name.
            given = [key for key, each in kwargs.items() if isinstance(each, caches.Cache)]
            keyword = given[0] if given and self.keyword not in given else str(self.keyword)
            kwargs[keyword] = caches.rounding(operands, kwargs.get(keyword))
        y = _attend(operands, args, kwargs)
        return tuple(caches.unwrapped(each) for each in y) if type(y) is tuple else y


def _attend(operands: Operands, args: Any, kwargs: Any) -> Any:
    layer = operands.layer
    if operands.has("query") or (operands.has("key_cache") and not operands.is_cached):
        _check_implementation(layer)
        y = watched(operands, True, args, kwargs)
    else:
        y = apart(layer._plain.forward, layer, *args, **kwargs)
    if not torch.compiler.is_compiling():
        note_call(layer)
    return y


def _cache_argument(kind: Any, is_of_transformers: bool) -> tuple[str, int | None] | None:
    for at, each in enumerate([*inspect.signature(kind.forward).parameters.values()][1:]):
        is_named = is_of_transformers and each.name in _CACHE_NAMES
        if is_named or _CACHE_TYPE.search(str(each.annotation)):
            return each.name, None if each.kind is each.KEYWORD_ONLY else at
    return None


def _sites(layer: Any, names: code.Names) -> Coverage:
    kind = own_class(TORCH, layer)
    is_of_transformers = any(each.__module__.startswith("transformers.") for each in kind.__mro__)
    is_encoder = getattr(layer, "is_decoder", None) is False and not getattr(layer, "is_causal", 0)
    argument = _cache_argument(kind, is_of_transformers) if "update" in names else None
    if argument is None or is_encoder:
        # Only transformers says which modules have a cache. Another may keep one out of sight.
        return Coverage(PRODUCTS if is_of_transformers else SITES, RunAttention())
    if hasattr(layer, "kv_lora_rank"):
        # It caches latents, from which it computes other keys and values.
        products = [replace(each, unless=None) for each in PRODUCTS]
        return Coverage([*products, *CACHE], RunAttention(*argument))
    return Coverage(SITES, RunAttention(*argument))


def _is_apart(layer: Any, names: code.Names) -> bool:
    """Whether its products are its own, and not those of any attention around it."""
    return code.is_attention(names) or (code.count_products(names) > 0 and not code.is_step(layer))


def _attention(layer: Any) -> Coverage | None:
    if not code.is_attention(names := code.names_in(layer)):
        return Coverage((), RunAttention()) if _is_apart(layer, names) else None
    found = _sites(layer, names)

    def check(quantizers: Mapping[str, Any]) -> None:
        check_ranges(quantizers)
        for slot in (f"{site.name}_quantizer" for site in found.sites):
            if hasattr(layer, slot):
                raise ValueError(f"it has an attribute {slot} already")
        if TORCH.inner_forward(layer) != MethodType(type(layer).forward, layer):
            raise ValueError(f"{REPLACED}. {LEAVE_OUT}")
        if "query" in quantizers or ("key_cache" in quantizers and found.run == RunAttention()):
            _check_implementation(layer)
            if not code.shows_attention(names):
                kernel = next(each for each in code.OPAQUE if each in names)
                raise ValueError(
                    f"it computes attention by {kernel}, whose operands cannot be rounded. Use "
                    "scaled_dot_product_attention, or exclude it."
                )

    inner = [each for each in layer.modules() if each is not layer]
    inner = [each for each in inner if _is_apart(each, code.names_in(each))]
    return found._replace(brings=inner, check=check)


MODELS.rules.attention = _attention
MODELS.rules.resembles_attention = code.resembles_attention
