"""Stands between a module of transformers and its cache. Only such a module imports this."""

from typing import Any

from torch import Tensor
from transformers import Cache as Cache
from transformers import DynamicCache, EncoderDecoderCache

from ._attention_math import Operands


class _Rounding:
    """Rounds keys and values on their way into a cache, or into none."""

    def __init__(self, operands: Operands, cache: Any) -> None:
        self._operands, self._cache = operands, cache

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        keys = self._operands.by_heads("key_cache", key_states)
        values = self._operands.by_heads("value_cache", value_states)
        if self._cache is None:
            return keys, values
        return self._cache.update(keys, values, *args, **kwargs)

    def __bool__(self) -> bool:
        return bool(self._cache)

    def __getattr__(self, name: str) -> Any:
        if self._cache is not None:
            return getattr(self._cache, name)
        return getattr(DynamicCache(config=getattr(self._operands.layer, "config", None)), name)


class _RoundingBoth(_Rounding, EncoderDecoderCache):
    """Also the absent cache, since a cross-attention module may take no other kind."""

    def __init__(self, operands: Operands, cache: Any) -> None:
        _Rounding.__init__(self, operands, cache)
        self.is_updated = {} if cache is None else cache.is_updated
        for name in ("self_attention_cache", "cross_attention_cache"):
            setattr(self, name, _Rounding(operands, getattr(cache, name, None)))


def rounding(operands: Operands, cache: Any) -> Any:
    is_both = cache is None or isinstance(cache, EncoderDecoderCache)
    return (_RoundingBoth if is_both else _Rounding)(operands, cache)


def unwrapped(value: Any) -> Any:
    """A module may return its cache."""
    return value._cache if isinstance(value, _Rounding) else value
