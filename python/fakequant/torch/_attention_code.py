"""Reads from a module's code whether it may compute attention. Only a run can confirm it.

Quantizers must exist before the first run, for checkpoints and optimizers to find them.
"""

import dis
import functools
import inspect
import re
import sys
from collections import Counter
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import nn

from .._model.rules import own_class
from ._prepare import TORCH

MULTIHEAD = "multi_head_attention_forward"
# Kernels that show neither product.
OPAQUE = (
    *("flex_attention", "memory_efficient_attention", "varlen_attn"),
    *("flash_attn_func", "flash_attn_varlen_func", "flash_attn_qkvpacked_func"),
)
_PRODUCTS = ("@", "matmul", "mm", "bmm", "baddbmm", "einsum")
_SOFTMAXES = ("softmax", "Softmax", "log_softmax", "LogSoftmax")
_LOADS = ("GLOBAL", "ATTR", "METHOD", "SUPER_ATTR", "DEREF")
_NAMING = {"IMPORT_FROM", *(f"LOAD_{each}" for each in _LOADS)}
# Their functions go by their names, and are not read.
_FOREIGN = {"torch", "einops", "numpy", "fakequant", *sys.stdlib_module_names}

# How often some code mentions each name, and the operator @.
Names = Counter[str]


def count_products(names: Names) -> int:
    return sum(names[each] for each in _PRODUCTS)


def shows_attention(names: Names) -> bool:
    is_fused = "scaled_dot_product_attention" in names or MULTIHEAD in names
    return is_fused or (any(each in names for each in _SOFTMAXES) and count_products(names) > 1)


def is_attention(names: Names) -> bool:
    return shows_attention(names) or any(each in names for each in OPAQUE)


def resembles_attention(layer: nn.Module) -> bool:
    """Such as linear attention, or one with a softmax that is written out."""
    names = names_in(layer)
    is_named = re.search("Attention|Attn", _class(layer).__name__) is not None
    products = count_products(names)
    return is_named or products > 1 or (products > 0 and any(e in names for e in _SOFTMAXES))


def is_step(layer: nn.Module) -> bool:
    """Whether it counts as part of its parent's code, as nn.Softmax does."""
    return next(layer.parameters(), None) is None


@functools.lru_cache(maxsize=4096)
def _mentions(code: CodeType) -> Names:
    names = Counter(
        each.argval if each.opname in _NAMING else "@"
        for each in dis.get_instructions(code)
        if each.opname in _NAMING or (each.opname == "BINARY_OP" and each.argrepr in ("@", "@="))
    )
    return sum((_mentions(each) for each in code.co_consts if isinstance(each, CodeType)), names)


def _is_foreign(thing: Any) -> bool:
    name = thing.__name__ if isinstance(thing, ModuleType) else getattr(thing, "__module__", "")
    return str(name).partition(".")[0] in _FOREIGN


def _scope(function: FunctionType) -> dict[str, Any]:
    scope = {name: function.__globals__.get(name) for name in _mentions(function.__code__)}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            scope[name] = cell.cell_contents
        except ValueError:
            continue  # It is not bound yet.
    return scope


def _class(thing: Any) -> Any:
    return own_class(TORCH, thing) if isinstance(thing, nn.Module) else type(thing)


class _Reader:
    """Follows the names in the code of one module."""

    def __init__(self, layer: nn.Module, seen: dict[FunctionType, Names]) -> None:
        # Not a `forward` that a wrapper has put there.
        self._attributes = {**vars(layer), **dict(layer.named_children()), "forward": None}
        self._classes = [each for each in _class(layer).__mro__ if each is not nn.Module]
        self._seen = seen

    def read(self, function: Any) -> Names:
        if isinstance(function, staticmethod | classmethod | MethodType):
            function = function.__func__
        if not isinstance(function, FunctionType):
            return Counter()
        if function in self._seen:
            return self._seen[function]
        self._seen[function] = Counter()
        own, scope = _mentions(function.__code__), _scope(function)
        names = own + self.read(vars(function).get("__wrapped__"))
        for default in (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()):
            names += self._called(default, "") if inspect.isroutine(default) else Counter()
        owners = [each for each in scope.values() if isinstance(each, ModuleType | type)]
        owners += [_class(self._attributes[name]) for name in own if name in self._attributes]
        spaces = [{**vars(each), "forward": None} for each in owners if not _is_foreign(each)]
        for name, count in own.items():
            found = [self.read(vars(each)[name]) for each in self._classes if name in vars(each)]
            values = (each.get(name) for each in (scope, self._attributes, *spaces))
            found += [self._called(each, name) for each in values if each is not None]
            for each in found:
                names.update({key: n * count for key, n in each.items()})
        self._seen[function] = names
        return names

    def _called(self, thing: Any, name: str) -> Names:
        if isinstance(thing, functools.partial):
            return self._called(thing.func, name)
        if type(thing) is nn.Sequential or type(thing) is dict:
            parts = filter(callable, thing.values() if isinstance(thing, dict) else thing)
            return sum((self._called(each, name) for each in parts), Counter())
        if isinstance(thing, nn.Module):
            if not is_step(thing):
                return Counter()
            # One that is attention has quantizers of its own.
            names = _Reader(thing, self._seen).read(_class(thing).forward)
            return Counter() if is_attention(names) else names
        if inspect.isroutine(thing) and _is_foreign(thing):
            own = getattr(thing, "__name__", name)
            return Counter([own] if own != name else [])
        if inspect.isroutine(thing) or isinstance(thing, type) or not callable(thing):
            return self.read(thing)
        self._classes += [each for each in type(thing).__mro__ if each not in self._classes]
        return self.read(type(thing).__call__)


def names_in(layer: nn.Module) -> Names:
    """Of its `forward`, and of the methods, functions and helpers that this names."""
    return _Reader(layer, {}).read(_class(layer).forward)
