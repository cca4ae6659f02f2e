"""The operators `torch.ops.fakequant.*`, which stand for the public functions in traced graphs.

`cast`, `fake_quantize` and `quantize_gradient` are differentiable, with the formulas of eager
calls, and stay whole in a graph so that it can be trained. Only torch.compile, which traces the
backward pass as well, expands them into the `_kernel`s, which have no autograd and cost less.
Scales are float32, or float64 for such an x. The kernels check shapes and repeat single numbers,
so that a graph holds nothing that depends on a length.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from .._scheme import Scheme, as_scheme
from .._tensors import percentile as _percentile
from .._tensors.adapters import Call, Cast, Random, Scales, Tensor, scale_dtype, shaped, used_scales
from . import _autograd, _compat
from ._memory import Memory, check_memory, draw_seed, dtype_name, is_transformed

F = TypeVar("F", bound=Callable[..., Any])

OPERATORS = torch.ops.fakequant

_LIBRARY = torch.library.Library("fakequant", "FRAGMENT")
_MEMORY = Memory()

_RANDOM = "SymInt seed=0, Tensor? seed_tensor=None, SymInt offset=0, int random_bits=23"
_CAST = f"str format, str rounding, bool saturate, {_RANDOM}"
_SCALES = "Tensor? scale=None, Tensor? range=None, Tensor? zero_point=None"
_SCHEME = f"str scheme, {_SCALES}, Tensor? tensor_scale=None, {_RANDOM}"


def random_arguments(random: Random) -> tuple[Any, ...]:
    """An operator's integers are signed."""
    seed, seed_tensor, offset, bits = random
    seed = seed - 2**64 if seed >= 2**63 else seed
    return seed, seed_tensor, offset - 2**64 if offset >= 2**63 else offset, bits


def scheme_arguments(call: Call) -> tuple[Any, ...]:
    return call.scheme._text, *call.given, *random_arguments(call.random)


def _random(seed: int = 0, seed_tensor: Tensor = None, offset: int = 0, bits: int = 23) -> Random:
    seed = seed + 2**64 if seed < 0 else seed
    return Random(seed, seed_tensor, offset + 2**64 if offset < 0 else offset, bits)


def _read(arguments: tuple[Any, ...], clipped: bool = False) -> Call:
    """The dispatcher leaves out the last arguments where they have their defaults."""
    return Call(as_scheme(arguments[0]), Scales(*arguments[1:5]), _random(*arguments[5:]), clipped)


def _open(x: Tensor, arguments: tuple[Any, ...], clipped: bool = False) -> Call:
    check_memory("x", x)
    call = _read(arguments, clipped)
    if len(arguments) == 1:
        return call
    given = call.given.given()
    for name, each in given.items():
        check_memory(name, each)
        given[name] = _MEMORY.dense(each)
    return Call(call.scheme, shaped(_MEMORY, x, call.scheme, Scales(**given)), *call[2:])


def _for_each(operator: Any, info: Any, axes: tuple[Any, ...], *arguments: Any) -> Any:
    """vmap's rule. Each item of the batch has its own ranges and draws, as it would alone."""

    def item(index: int) -> Any:
        pairs = zip(arguments, axes, strict=True)
        return operator(
            *[each if axis is None else each.select(axis, index) for each, axis in pairs]
        )

    results = [item(index) for index in range(info.batch_size)]
    if not results:
        raise ValueError("vmap needs a batch that is not empty for fakequant's operators")
    if isinstance(results[0], tuple):
        return tuple(map(torch.stack, zip(*results, strict=True))), 0
    return torch.stack(results), 0


def _define(schema: str, fake: Callable[..., Any], *tags: torch.Tag) -> Callable[[F], F]:
    """An operator that runs a kernel. `fake` makes its outputs, without their values."""

    def register(function: F) -> F:
        name = _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag, *tags))
        # Where torch.compile has given up on a caller, it would trace the kernel.
        _LIBRARY.impl(name, _compat.never_compiled(function), "CompositeExplicitAutograd")
        torch.library.register_fake(f"fakequant::{name}", fake, lib=_LIBRARY)
        rule = functools.partial(_for_each, getattr(OPERATORS, name))
        torch.library.register_vmap(f"fakequant::{name}", rule, lib=_LIBRARY)
        return function

    return register


def _like_x(x: Tensor, *_: Any) -> Tensor:
    return torch.empty_like(x)


def _checked_like_x(x: Tensor, *arguments: Any) -> Tensor:
    scheme, given, *_ = _read(arguments)
    if all(type(n) is int for each in (x, *given) if each is not None for n in each.shape):
        shaped(_MEMORY, x, scheme, given)
    return _like_x(x)


def _laid_out_like(x: Tensor, result: Tensor) -> Tensor:
    """Keeps the promise of `_like_x`. A kernel may have needed row-major order."""
    if result.stride() == x.stride():
        return result
    promised = torch.empty_like(x, dtype=result.dtype)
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


@_define(f"cast(Tensor x, {_CAST}) -> Tensor", _like_x)
@_define(f"cast_kernel(Tensor x, {_CAST}) -> Tensor", _like_x)
def _cast_kernel(x: Tensor, format: str, rounding: str, saturate: bool, *random: Any) -> Tensor:
    check_memory("x", x)
    return _laid_out_like(
        x, _MEMORY.run_cast(x, Cast(format, rounding, saturate, _random(*random)))
    )


@_define(f"fake_quantize_kernel(Tensor x, bool keep_non_finite, {_SCHEME}) -> Tensor", _like_x)
def _fake_quantize_kernel(x: Tensor, keep_non_finite: bool, *arguments: Any) -> Tensor:
    return _laid_out_like(
        x, _MEMORY.run_fake_quantize(x, _open(x, arguments), None, keep_non_finite)
    )


def _with_mask(x: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return _like_x(x), torch.empty_like(x, dtype=torch.uint8)


@_define(f"masked_kernel(Tensor x, {_SCHEME}) -> (Tensor, Tensor)", _with_mask)
def _masked_kernel(x: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    out, mask = _MEMORY.run_masked(x, _open(x, arguments))
    return _laid_out_like(x, out), _laid_out_like(x, mask)


@_define(
    f"fake_quantize(Tensor x, bool clipped, {_SCHEME}) -> Tensor",
    lambda x, clipped, *arguments: _checked_like_x(x, *arguments),
)
def _fake_quantize_forward(x: Tensor, clipped: bool, *arguments: Any) -> Tensor:
    return _fake_quantize_kernel(x, False, *arguments)


@_define(f"quantize_gradient(Tensor x, {_SCHEME}) -> Tensor", _checked_like_x)
def _quantize_gradient_forward(x: Tensor, *arguments: Any) -> Tensor:
    _open(x, arguments)
    return _like_x(x).copy_(x)


@_define(f"clipped_gradient_kernel(Tensor x, Tensor out_grad, {_SCHEME}) -> Tensor", _like_x)
def _clipped_gradient_kernel(x: Tensor, out_grad: Tensor, *arguments: Any) -> Tensor:
    return _laid_out_like(x, _MEMORY.run_clipped_gradient(x, out_grad, _open(x, arguments)))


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
    x_grad, *grads = _MEMORY.run_learned_gradient(x, out_grad, _open(x, arguments, clipped))
    sums = []
    for source, grad in zip(_learned(Scales(*arguments[1:5])), grads, strict=True):
        if source is None:
            grad = x.new_empty(0)
        elif grad.shape != source.shape:
            # Summed here, since a compiler would add in an order of its own.
            grad = grad.sum().reshape(source.shape)
        sums.append(grad.contiguous())
    return _laid_out_like(x, x_grad) if clipped else x.new_empty(0), *sums


def _scale_type(x: Tensor) -> Any:
    return getattr(torch, scale_dtype(dtype_name(x.dtype)))


def _groups(x: Tensor, scheme: Scheme) -> tuple[int, ...]:
    """The scales' shape, for lengths that a tracer may have left open."""
    axis: Any = scheme.axis
    shape, block = list(x.shape), scheme.block
    # Refuses an axis that x lacks.
    scheme._native.scale_shape([1] * x.ndim)
    if block is None:
        return () if axis is None else (shape[axis],)
    runs = dict(enumerate(block, -2)) if isinstance(block, tuple) else {axis: block}
    for each, run in runs.items():
        each = -1 if each is None else each
        shape[each] = 1 if run == -1 else (shape[each] + run - 1) // run
    return tuple(shape)


def _quantize_outputs(x: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    call = _read(arguments)
    shapes = used_scales(call, _groups(x, call.scheme))
    dtypes = _scale_type(x), _scale_type(x), torch.int32, _scale_type(x)
    codes = x.new_empty(x.shape, dtype=getattr(torch, call.scheme._native.format.code_dtype))
    return codes, *[
        x.new_empty(0) if shape is None else x.new_empty(shape, dtype=dtype)
        for shape, dtype in zip(shapes, dtypes, strict=True)
    ]


@_define(
    f"quantize(Tensor x, {_SCHEME}) -> (Tensor, Tensor, Tensor, Tensor, Tensor)", _quantize_outputs
)
def _quantize(x: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    """The codes and the four scales. One that does not apply is empty."""
    codes, used = _MEMORY.quantize(x, _open(x, arguments))
    return codes, *[x.new_empty(0) if each is None else each for each in used]


@_define(
    f"dequantize(Tensor codes, str dtype, str scheme, {_SCALES}) -> Tensor",
    lambda codes, dtype, *_: codes.new_empty(codes.shape, dtype=getattr(torch, dtype)),
)
def _dequantize(codes: Tensor, dtype: str, *arguments: Any) -> Tensor:
    return _MEMORY.dequantize(codes, _open(codes, arguments), dtype)


_define(
    "abs_percentile(Tensor x, float percentile, int? axis) -> Tensor",
    lambda x, _, axis: x.new_empty(_groups(x, Scheme("int8", axis=axis)), dtype=_scale_type(x)),
)(_percentile.from_memory)

# Their results take no part in autograd. A `detach` would not do, since tracers drop it.
for _name in "quantize", "dequantize", "abs_percentile":
    _LIBRARY.impl(_name, torch.library.fallthrough_kernel, "Autograd")


def _is_expanded() -> bool:
    return torch.compiler.is_compiling() and not torch.compiler.is_exporting()


def _without_autograd(x: Tensor, operator: Any, *arguments: Any) -> Tensor:
    with _compat.below_autograd():
        return operator(x, *arguments)


class Kernels:
    """The operators, as `_autograd` calls them."""

    straight_through = staticmethod(_autograd.straight_through)

    def for_backward(self, x: Tensor, derivative: Tensor, given: Scales) -> tuple[Any, Scales]:
        return self, given

    @property
    def makes_masks(self) -> bool:
        """Any other graph keeps the whole operator, and so x."""
        return _is_expanded() and not is_transformed()

    def run_masked(self, x: Tensor, call: Call) -> tuple[Tensor, Tensor]:
        return OPERATORS.masked_kernel(x, *scheme_arguments(call))  # type: ignore[no-any-return]

    def apply_mask(self, derivative: Tensor, mask: Tensor) -> Tensor:
        return torch.where(mask != 0, derivative, 0)

    def run_copy(self, x: Tensor, call: Call) -> Tensor:
        arguments, seed = scheme_arguments(call), call.random.seed_tensor
        if not _is_expanded():
            return _without_autograd(x, OPERATORS.quantize_gradient, *arguments)
        _checked_like_x(x, *arguments)
        return x.clone() if seed is None else OPERATORS.copy_with_seed(x, seed)

    def run_fake_quantize(
        self, x: Tensor, call: Call, out: None = None, keep_non_finite: bool = False
    ) -> Tensor:
        if keep_non_finite or _is_expanded():
            return OPERATORS.fake_quantize_kernel(x, keep_non_finite, *scheme_arguments(call))
        return _without_autograd(x, OPERATORS.fake_quantize, call.clipped, *scheme_arguments(call))

    def run_clipped_gradient(self, x: Tensor, out_grad: Tensor, call: Call) -> Tensor:
        return OPERATORS.clipped_gradient_kernel(x, out_grad, *scheme_arguments(call))

    def run_learned_gradient(self, x: Tensor, out_grad: Tensor, call: Call) -> tuple[Tensor, ...]:
        arguments = call.clipped, *scheme_arguments(call)
        x_grad, step, zero = OPERATORS.learned_gradient_kernel(x, out_grad, *arguments)
        zero = None if call.given.zero_point is None else zero
        return x_grad if call.clipped else out_grad, step, zero


KERNELS = Kernels()


def _cast(x: Tensor, *arguments: Any) -> Tensor:
    operator = OPERATORS.cast_kernel if _is_expanded() else OPERATORS.cast
    return _autograd.straight_through(x, _without_autograd, operator, *arguments)


def _fake_quantize(x: Tensor, clipped: bool, *arguments: Any) -> Tensor:
    return _autograd.fake_quantize(KERNELS, x, _read(arguments, clipped))


def _quantize_gradient(x: Tensor, *arguments: Any) -> Tensor:
    return _autograd.quantize_gradient(KERNELS, x, _read(arguments))


def _is_transformed(arguments: tuple[Any, ...]) -> bool:
    """Whether torch.func wants a derivative, which it takes only from outside an operator."""
    return is_transformed() and any(map(_autograd.needs_grad, filter(torch.is_tensor, arguments)))


def _differentiable(name: str, formula: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Gives an operator its derivatives, and returns what calls it."""

    def in_autograd(*arguments: Any) -> Tensor:
        if _is_transformed(arguments):
            raise NotImplementedError(
                f"torch.func cannot differentiate fakequant::{name} in a compiled or exported "
                "graph: transform the function itself, uncompiled"
            )
        return formula(*arguments)

    def call(*arguments: Any) -> Tensor:
        if not torch.compiler.is_compiling() and _is_transformed(arguments):
            return formula(*arguments)
        return getattr(OPERATORS, name)(*arguments)

    _LIBRARY.impl(name, in_autograd, "Autograd")
    return call


cast = _differentiable("cast", _cast)
fake_quantize = _differentiable("fake_quantize", _fake_quantize)
quantize_gradient = _differentiable("quantize_gradient", _quantize_gradient)
