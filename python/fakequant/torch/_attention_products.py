"""Finds attention's two products among the operations of a module, and rounds their operands."""

import string
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from .._layers.prepared import Shown
from .._model.attention import LEAVE_OUT
from . import _compat
from ._attention_math import Operands, dot_product_attention
from ._attention_projections import multi_head_attention

# What a tensor is made from. A result is of the highest kind among its arguments.
_CONSTANT, _ACTIVATION, _SCORES, _PROBABILITIES = range(4)
# Its kind, and a bit for each product of queries and keys that has gone into it.
_Mark = tuple[int, int]

# Where each function takes its two factors.
_FACTORS = {
    **dict.fromkeys(("matmul", "__matmul__", "linalg_matmul"), (0, ("input", "other"))),
    "mm": (0, ("input", "mat2")),
    "bmm": (0, ("input", "mat2")),
    "baddbmm": (1, ("batch1", "batch2")),
}
# These make activations, even of a learned query. The last makes room for some.
_LAYERS = ("linear", "addmm", "conv1d", "conv2d", "conv3d", "empty")
# These take only a type or a shape from their second argument.
_CASTS = ("to", "type_as", "expand_as", "view_as", "reshape_as")


def _tensors(values: Any) -> list[Tensor]:
    found = []
    for each in values:
        if isinstance(each, Tensor):
            found.append(each)
        elif isinstance(each, (list, tuple)):
            found += _tensors(each)
    return found


def _rounded_weights(layer: Any) -> list[Tensor]:
    """Those that a call finds in place of parameters: its own, and of sublayers that it reads."""
    if isinstance(layer, Shown):
        return []  # It rounds anew whenever it is asked.
    found = [getattr(layer, name) for name, _ in getattr(layer, "_weights", ())]
    for name in getattr(layer, "_read", ()):
        found += _rounded_weights(getattr(layer, name))
    return found


def _einsum_orders(equation: str, ranks: tuple[int, int]) -> list[list[int]] | None:
    """For each factor, the order of axes that is (shared, its own, summed). None if no product."""
    inputs, _, output = equation.replace(" ", "").partition("->")
    spare = "".join([each for each in string.ascii_letters if each not in equation])
    terms = []
    for term, rank in zip(inputs.split(","), ranks, strict=True):
        terms.append(term.replace("...", spare[len(spare) - (rank - len(term) + 3) :]))
    both = [each for each in terms[0] if each in terms[1]]
    shared = [each for each in both if each in spare or each in output]
    summed = [each for each in both if each not in shared]
    if len(summed) != 1:
        return None
    orders = [[*shared, *[each for each in term if each not in both], *summed] for term in terms]
    return [[terms[side].index(each) for each in orders[side]] for side in (0, 1)]


def _matmul_orders(ranks: tuple[int, int]) -> list[list[int]] | None:
    first, second = ranks
    if min(first, second) < 2:
        return None
    return [list(range(first)), [*range(second - 2), second - 1, second - 2]]


class Watcher(TorchFunctionMode):
    """Serves one call of one module.

    A product of two activations is taken for that of queries and keys before its softmax is seen,
    so each tensor's descent is followed, and `strays` tells of a product that was not.
    """

    def __init__(self, operands: Operands, follows_products: bool) -> None:
        super().__init__()
        self.operands, self.is_paused = operands, False
        self.strays = self._products = 0
        self._follows_products = follows_products
        # Weak, since scores are large. A compiled graph holds nothing for it.
        self._marks: Any = {} if torch.compiler.is_compiling() else WeakTensorKeyDictionary()
        self._recomputation = _compat.recomputation()
        if follows_products:
            # A buffer of more axes may be a cache.
            tables = [each for each in operands.layer.buffers() if each.ndim < 3]
            for each in (*operands.layer.parameters(), *_rounded_weights(operands.layer), *tables):
                self._marks[each] = (_CONSTANT, 0)

    def _mark(self, x: Tensor) -> _Mark:
        return self._marks.get(x) or (_CONSTANT if isinstance(x, nn.Parameter) else _ACTIVATION, 0)

    def _check_not_recomputed(self) -> None:
        if self.operands.layer.training and _compat.recomputation() != self._recomputation:
            raise RuntimeError(
                f"{type(self.operands.layer).__name__} checkpoints its own attention, which would "
                "be recomputed in float. Checkpoint the whole module, or exclude it."
            )

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if self.is_paused:
            return func(*args, **kwargs)
        if func is functional.scaled_dot_product_attention:
            self._check_not_recomputed()
            # Its mask may hold the scores of relative positions.
            self.strays &= ~self._descent("", args, kwargs)[1]
            return dot_product_attention(self.operands, *args, **kwargs)
        if func is functional.multi_head_attention_forward:
            self._check_not_recomputed()
            return multi_head_attention(self.operands, *args, **kwargs)
        if not self._follows_products:
            return func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        y, mark = None, None
        if name in _FACTORS or name == "einsum":
            y, mark = self._product(func, name, args, kwargs)
        if mark is None:
            y = func(*args, **kwargs)
        results = _tensors([args[0] if name == "__setitem__" else y])
        if not results:
            return y
        mark = mark or self._descent(name, args, kwargs)
        for each in results:
            # Indices and masks that come from scores are no scores.
            is_lost = mark[0] > _ACTIVATION and not each.is_floating_point()
            own = (_ACTIVATION, 0) if is_lost else mark
            if own != self._mark(each):
                self._marks[each] = own
        return y

    def _descent(self, name: str, args: Any, kwargs: Any) -> _Mark:
        kind, products = _ACTIVATION if name in _LAYERS else _CONSTANT, 0
        for each in _tensors(args[:1] if name in _CASTS else [*args, *kwargs.values()]):
            mark = (_CONSTANT, 0) if each.dtype is torch.bool else self._mark(each)
            kind, products = max(kind, mark[0]), products | mark[1]
        if "softmax" in name:
            # That of anything else, such as a router's, gives weights that are not attention's.
            kind = _PROBABILITIES if kind >= _SCORES else _CONSTANT
        return kind, products

    def _product(self, func: Any, name: str, args: Any, kwargs: Any) -> tuple[Any, _Mark | None]:
        """The result and its mark, if it is one of attention's."""
        if name == "einsum":
            start, given, rest = 1, [args[0], *_tensors(args[1:])], kwargs
            if len(given) != 3 or not isinstance(given[0], str):
                return None, None
            orders = _einsum_orders(given[0], (given[1].ndim, given[2].ndim))
        else:
            start, keywords = _FACTORS[name]
            given = [*args, *[kwargs[key] for key in keywords if key in kwargs]]
            rest = {key: each for key, each in kwargs.items() if key not in keywords}
            if len(given) < start + 2:
                return None, None
            orders = _matmul_orders((given[start].ndim, given[start + 1].ndim))
        first, second = self._mark(given[start]), self._mark(given[start + 1])
        if orders is None or not given[start].is_floating_point():
            return None, None
        if first[0] == second[0] == _ACTIVATION:
            roles, bit = ("query", "key"), 1 << self._products
            self._products += 1
            self.strays |= bit
            # What baddbmm adds may be scores too.
            mark = _SCORES, bit | self._descent(name, args, kwargs)[1]
        elif sorted((first[0], second[0])) == [_ACTIVATION, _PROBABILITIES]:
            roles = (
                ("value", "probabilities")
                if first[0] == _ACTIVATION
                else ("probabilities", "value")
            )
            self.strays &= ~(first[1] | second[1])
            mark = _ACTIVATION, 0
        else:
            return None, None
        self._check_not_recomputed()
        for side in (0, 1):
            given[start + side] = self._rounded(roles[side], given[start + side], orders[side])
        return func(*given, **rest), mark

    def _rounded(self, role: str, x: Tensor, order: list[int]) -> Tensor:
        if role == "value" and len(order) > 1:
            order = [*order[:-2], order[-1], order[-2]]
        rounded = self.operands.rounded(role, x.permute(order))
        return rounded.permute([order.index(axis) for axis in range(len(order))])


def _watched(operands: Operands, follows_products: bool, args: Any, kwargs: Any) -> Any:
    layer, watcher = operands.layer, Watcher(operands, follows_products)
    with watcher:
        y = layer._plain.forward(layer, *args, **kwargs)
    if watcher.strays:
        raise RuntimeError(
            f"{type(layer).__name__} was taken for attention, but multiplies two activations that "
            f"are neither queries and keys nor probabilities and values. {LEAVE_OUT}"
        )
    return y


def watched(operands: Operands, follows_products: bool, args: Any, kwargs: Any) -> Any:
    """Calls the layer's own `forward`, and rounds the operands of attention in it."""
    return apart(_watched, operands, follows_products, args, kwargs)


def apart(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Hides a call from the watchers of the modules around it. It may enter one of its own."""
    return _compat.with_passing_effects(_pausing, function, args, kwargs)


def _pausing(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    outer = [m for m in _compat.function_modes() if isinstance(m, Watcher) and not m.is_paused]
    for each in outer:
        each.is_paused = True
    try:
        return function(*args, **kwargs)
    finally:
        for each in outer:
            each.is_paused = False
