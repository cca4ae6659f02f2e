"""The operators `torch.ops.fakequant.*`, which stand for the public functions in traced graphs.

`cast`, `fake_quantize` and `quantize_gradient` are differentiable. A compiler expands them, with
the formulas of eager calls, into the others, each of which runs a kernel and has no autograd.
Scales are float32, or float64 for such an x. The kernels check shapes and repeat single numbers,
so that a graph holds nothing that depends on a length.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from .._adapters import Random, Scales, Tensor, shaped
from .._formats import native_format
from .._scheme import Scheme, as_scheme
from . import _autograd
from ._memory import Memory, check_memory, draw_seed

F = TypeVar("F", bound=Callable[..., Any])

OPERATORS = torch.ops.fakequant

_LIBRARY = torch.library.Library("fakequant", "FRAGMENT")
_MEMORY = Memory()

_RANDOM = "SymInt seed=0, Tensor? seed_tensor=None, SymInt offset=0, int random_bits=23"
_CAST = f"str format, str rounding, bool saturate, {_RANDOM}"
_SCHEME = (
    "str scheme, Tensor? scale=None, Tensor? range=None, Tensor? zero_point=None, "
    f"Tensor? tensor_scale=None, {_RANDOM}"
)


def random_arguments(random: Random) -> tuple[Any, ...]:
    """An operator's integers are signed."""
    seed, seed_tensor, offset, bits = random
    seed = seed - 2**64 if seed >= 2**63 else seed
    return seed, seed_tensor, offset - 2**64 if offset >= 2**63 else offset, bits


def scheme_arguments(scheme: Scheme, given: Scales, random: Random) -> tuple[Any, ...]:
    return scheme._text, *given, *random_arguments(random)


def _random(seed: int = 0, seed_tensor: Tensor = None, offset: int = 0, bits: int = 23) -> Random:
    seed = seed + 2**64 if seed < 0 else seed
    return Random(seed, seed_tensor, offset + 2**64 if offset < 0 else offset, bits)


def _read(scheme: str, *rest: Any) -> tuple[Scheme, Scales, Random]:
    """The dispatcher leaves out the last arguments where they have their defaults."""
    return as_scheme(scheme), Scales(*rest[:4]), _random(*rest[4:])


def _open(x: Tensor, arguments: tuple[Any, ...]) -> tuple[Scheme, Scales, Random]:
    check_memory("x", x)
    scheme, given, random = _read(*arguments)
    if len(arguments) > 1:
        given = shaped(_MEMORY.broadcast, x, scheme, given)
    return scheme, given, random


def _define(schema: str, fake: Callable[..., Any] | None, *tags: torch.Tag) -> Callable[[F], F]:
    """With `fake`, which makes its outputs, a kernel's operator; else one made of others."""

    def register(function: F) -> F:
        name = _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag, *tags))
        if fake is None:
            _LIBRARY.impl(name, function, "CompositeImplicitAutograd")
        else:
            _LIBRARY.impl(name, function, "CompositeExplicitAutograd")
            torch.library.register_fake(f"fakequant::{name}", fake, lib=_LIBRARY)
        return function

    return register


def _like_x(x: Tensor, *_: Any) -> Tensor:
    return torch.empty_like(x)


def _laid_out_like(x: Tensor, result: Tensor) -> Tensor:
    """Keeps the promise of `_like_x`. A kernel may have needed row-major order."""
    if result.stride() == x.stride():
        return result
    promised = _like_x(x)
    return result if result.stride() == promised.stride() else promised.copy_(result)


# Not torch.randint itself, which Inductor would replace with a generator of its own.
_define(
    "draw_seed(Tensor like) -> Tensor",
    lambda like: like.new_empty((), dtype=torch.int64),
    torch.Tag.nondeterministic_seeded,
)(draw_seed)


@_define("copy_with_seed(Tensor x, Tensor seed) -> Tensor", _like_x)
def _copy_with_seed(x: Tensor, seed: Tensor) -> Tensor:
    """With no use in the forward pass, a seed's draw would be dropped or put off."""
    return _like_x(x).copy_(x)


@_define(f"cast_kernel(Tensor x, {_CAST}) -> Tensor", _like_x)
def _cast_kernel(x: Tensor, format: str, rounding: str, saturate: bool, *random: Any) -> Tensor:
    check_memory("x", x)
    result = _MEMORY.run_cast(x, native_format(format), rounding, saturate, _random(*random), None)
    return _laid_out_like(x, result)


@_define(f"fake_quantize_kernel(Tensor x, bool keep_non_finite, {_SCHEME}) -> Tensor", _like_x)
def _fake_quantize_kernel(x: Tensor, keep_non_finite: bool, *arguments: Any) -> Tensor:
    scheme, given, random = _open(x, arguments)
    result = _MEMORY.run_fake_quantize(x, scheme, given, random, None, keep_non_finite)
    return _laid_out_like(x, result)


@_define(f"clipped_gradient_kernel(Tensor x, Tensor out_grad, {_SCHEME}) -> Tensor", _like_x)
def _clipped_gradient_kernel(x: Tensor, out_grad: Tensor, *arguments: Any) -> Tensor:
    return _laid_out_like(x, _MEMORY.run_clipped_gradient(x, out_grad, *_open(x, arguments)))


def _learned(given: Scales) -> tuple[Tensor, Tensor]:
    return given.range if given.scale is None else given.scale, given.zero_point


def _learned_outputs(x: Tensor, _: Tensor, clipped: bool, *arguments: Any) -> tuple[Tensor, ...]:
    """An output that does not apply is empty."""
    sources = _learned(Scales(*arguments[1:5]))
    sums = (x.new_empty(0) if each is None else each.new_empty(each.shape) for each in sources)
    return _like_x(x) if clipped else x.new_empty(0), *sums


@_define(
    f"learned_gradient_kernel(Tensor x, Tensor out_grad, bool clipped, {_SCHEME})"
    " -> (Tensor, Tensor, Tensor)",
    _learned_outputs,
)
def _learned_gradient_kernel(
    x: Tensor, out_grad: Tensor, clipped: bool, *arguments: Any
) -> tuple[Tensor, ...]:
    x_grad, *grads = _MEMORY.run_learned_gradient(x, out_grad, *_open(x, arguments), clipped)
    sums = []
    for source, grad in zip(_learned(Scales(*arguments[1:5])), grads, strict=True):
        if source is None:
            grad = x.new_empty(0)
        elif grad.shape != source.shape:
            # Summed here, since a compiler would add in an order of its own.
            grad = grad.sum().reshape(source.shape)
        sums.append(grad.contiguous())
    return _laid_out_like(x, x_grad) if clipped else x.new_empty(0), *sums


class _Kernels:
    """The kernels' operators, as `_autograd` calls them."""

    def run_copy(self, x: Tensor, random: Random) -> Tensor:
        seed = random.seed_tensor
        return x.clone() if seed is None else OPERATORS.copy_with_seed(x, seed)

    def run_fake_quantize(
        self,
        x: Tensor,
        scheme: Scheme,
        given: Scales,
        random: Random,
        out: None,
        keep_non_finite: bool = False,
    ) -> Tensor:
        arguments = scheme_arguments(scheme, given, random)
        return OPERATORS.fake_quantize_kernel(x, keep_non_finite, *arguments)

    def run_clipped_gradient(
        self, x: Tensor, out_grad: Tensor, scheme: Scheme, given: Scales, random: Random
    ) -> Tensor:
        arguments = scheme_arguments(scheme, given, random)
        return OPERATORS.clipped_gradient_kernel(x, out_grad, *arguments)

    def run_learned_gradient(
        self,
        x: Tensor,
        out_grad: Tensor,
        scheme: Scheme,
        given: Scales,
        random: Random,
        clipped: bool,
    ) -> tuple[Tensor, Tensor, Tensor]:
        arguments = scheme_arguments(scheme, given, random)
        x_grad, step, zero = OPERATORS.learned_gradient_kernel(x, out_grad, clipped, *arguments)
        return x_grad if clipped else out_grad, step, None if given.zero_point is None else zero


_KERNELS = _Kernels()


@_define(f"cast(Tensor x, {_CAST}) -> Tensor", None)
def _cast(x: Tensor, *arguments: Any) -> Tensor:
    return _autograd.straight_through(x, lambda x: OPERATORS.cast_kernel(x, *arguments))


@_define(f"fake_quantize(Tensor x, bool clipped, {_SCHEME}) -> Tensor", None)
def _fake_quantize(x: Tensor, clipped: bool, *arguments: Any) -> Tensor:
    return _autograd.fake_quantize(_KERNELS, x, *_read(*arguments), clipped)


@_define(f"quantize_gradient(Tensor x, {_SCHEME}) -> Tensor", None)
def _quantize_gradient(x: Tensor, *arguments: Any) -> Tensor:
    scheme, given, random = _read(*arguments)
    # No kernel runs before the backward pass, so check now, unless a length is a symbol.
    if all(type(n) is int for each in (x, *given) if each is not None for n in each.shape):
        shaped(_MEMORY.broadcast, x, scheme, given)
    return _autograd.quantize_gradient(_KERNELS, x, scheme, given, random)
