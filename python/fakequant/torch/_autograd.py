"""The derivatives of the public functions, for eager calls and for traced ones alike."""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch.autograd import forward_ad

from .._tensors.adapters import NUMBER_TYPES, Call, Scales, Tensor
from ._compat import (
    has_dual_level,
    is_gradtrackingtensor,
    is_transformed,
    is_view,
    tree_flatten,
    tree_unflatten,
)

# What runs a kernel: the eager adapter on a tensor's memory, or `_library.Kernels` in a graph.
Kernels: TypeAlias = Any


def _has_tangent(tensor: Tensor) -> bool:
    return forward_ad.unpack_dual(tensor).tangent is not None


def _is_differentiated(tensor: Tensor) -> bool:
    """Whether a transform of torch.func wants its derivative, perhaps from outside another."""
    while (inner := torch.func.debug_unwrap(tensor, recurse=False)) is not tensor:
        wanted = tensor.requires_grad and torch.is_grad_enabled()
        if is_gradtrackingtensor(tensor) and (wanted or _has_tangent(tensor)):
            return True
        tensor = inner
    return False


def needs_grad(tensor: Tensor) -> bool:
    if tensor is None or type(tensor) in (int, float):
        return False
    if tensor.requires_grad and torch.is_grad_enabled():
        return True
    if is_transformed():
        return _is_differentiated(tensor)
    return has_dual_level() and _has_tangent(tensor)


class _Function(torch.autograd.Function):
    """Its `forward` has `keep` save what the derivatives need, unless `ctx` is None."""

    @staticmethod
    def keep(ctx: Any, *arguments: Any) -> None:
        pass


@functools.cache
def _for_transforms(function: type[_Function]) -> Any:
    """The form that torch.func needs, whose calls take several times as long.

    It takes the arguments' leaves and then their structure, as vmap's jvp fails on nested ones.
    """

    def forward(*flat: Any) -> Any:
        return function.forward(None, *tree_unflatten(flat[:-1], flat[-1]))

    def setup_context(ctx: Any, flat: tuple[Any, ...], output: Tensor) -> None:
        function.keep(ctx, *tree_unflatten(flat[:-1], flat[-1]))

    def backward(ctx: Any, out_grad: Tensor) -> tuple[Any, ...]:
        # Whatever has a derivative comes before whatever is nested.
        grads = function.backward(ctx, out_grad)
        return *grads, *[None] * (len(ctx.needs_input_grad) - len(grads))

    steps: list[Any] = [forward, setup_context, backward]
    methods = {each.__name__: staticmethod(each) for each in steps}
    return type(function.__name__, (function,), {"generate_vmap_rule": True, **methods})


def _apply(function: type[_Function], *arguments: Any) -> Tensor:
    if not is_transformed():
        return function.apply(*arguments)
    leaves, structure = tree_flatten(arguments)
    return _for_transforms(function).apply(*leaves, structure)


def _own(result: Tensor) -> Tensor:
    """Autograd forbids writing in place to a view that a Function returns."""
    return result.detach() if is_view(result) else result


def _save(ctx: Any, kernels: Kernels, call: Call, x: Tensor) -> None:
    if ctx is None:
        return
    given: Any
    scheme, given, random, clipped = call
    saved = [x, random.seed_tensor]
    if not NUMBER_TYPES.issuperset(map(type, given)):
        # An observer may move its scale in place before the backward pass.
        saved += [None if type(each) in NUMBER_TYPES else each.clone() for each in given]
        given = [each if type(each) in NUMBER_TYPES else None for each in given]
    ctx.rest = kernels, scheme, given, random, clipped
    ctx.save_for_backward(*saved)
    if has_dual_level():
        ctx.save_for_forward(*saved)


def _restore(ctx: Any, derivative: Tensor) -> tuple[Kernels, Call, Tensor, Tensor]:
    kernels, scheme, given, random, clipped = ctx.rest
    x, seed, *copies = ctx.saved_tensors
    if copies:
        given = Scales(*[a if b is None else b for a, b in zip(given, copies, strict=True)])
    if seed is not None:
        random = random._replace(seed_tensor=seed)
    if derivative.layout is not torch.strided:
        # As from an embedding with sparse=True.
        derivative = derivative.to_dense()
    kernels, given = kernels.for_backward(x, derivative, given)
    return kernels, Call(scheme, given, random, clipped), x, derivative


class _Identity(_Function):
    """Applies `function`, and passes derivatives on as they are."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, function: Callable[..., Tensor], *rest: Any) -> Tensor:
        return _own(function(x, *rest))

    @staticmethod
    def backward(ctx: Any, out_grad: Tensor) -> tuple[Tensor, ...]:
        return out_grad, *[None] * (len(ctx.needs_input_grad) - 1)

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: None) -> Tensor:
        return tangent


def straight_through(x: Tensor, function: Callable[..., Tensor], *rest: Any) -> Tensor:
    """torch.func must find any other tensor in `rest`, and not in a closure."""
    return _apply(_Identity, x, function, *rest) if needs_grad(x) else function(x, *rest)


def _mask(kernels: Kernels, call: Call, x: Tensor, derivative: Tensor) -> Tensor:
    """Zeroes a derivative where x was clamped."""
    if needs_grad(derivative):
        return _apply(_Clipped, derivative, kernels, call, x.detach())
    return kernels.run_clipped_gradient(x, derivative, call)


class _Clipped(_Function):
    """Quantizes `value` or, given x, masks `value` as one of x's derivatives.

    That mask is the derivative of both, so every order of derivative comes out right.
    """

    @staticmethod
    def keep(ctx: Any, *arguments: Any) -> None:
        value, kernels, call, x = arguments
        _save(ctx, kernels, call, value if x is None else x)

    @staticmethod
    def forward(ctx: Any, value: Tensor, kernels: Kernels, call: Call, x: Tensor) -> Tensor:
        _save(ctx, kernels, call, value if x is None else x)
        if x is None:
            return _own(kernels.run_fake_quantize(value, call))
        return _own(_mask(kernels, call, x, value))

    @staticmethod
    def backward(ctx: Any, out_grad: Tensor) -> tuple[Tensor, ...]:
        return _mask(*_restore(ctx, out_grad)), None, None, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: Tensor) -> Tensor:
        return _mask(*_restore(ctx, tangent))


class _Masked(_Function):
    """Applies `function`, which also gives the mask that derivatives then go through."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, kernels: Kernels, function: Callable[..., Any], argument: Any
    ) -> Tensor:
        out, mask = function(x, argument)
        ctx.kernels = kernels
        ctx.save_for_backward(mask)
        if has_dual_level():
            ctx.save_for_forward(mask)
        return _own(out)

    @staticmethod
    def backward(ctx: Any, out_grad: Tensor) -> tuple[Tensor, ...]:
        return _Masked.jvp(ctx, out_grad), None, None, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: None) -> Tensor:
        # A sparse one comes from an embedding with sparse=True.
        dense = tangent if tangent.layout is torch.strided else tangent.to_dense()
        return ctx.kernels.apply_mask(dense, *ctx.saved_tensors)


masked = _Masked.apply


class _Last(_Function):
    """Ties a gradient to its sources, or it would pass for a constant in a second derivative."""

    @staticmethod
    def forward(ctx: Any, gradient: Tensor, *sources: Tensor) -> Tensor:
        return gradient.detach()

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> None:
        raise NotImplementedError("the gradient of a learned scale or zero point has no derivative")


class _Learned(_Function):
    """LSQ. `step` is the call's scale or range, and `zero_point` its zero point."""

    @staticmethod
    def keep(ctx: Any, *arguments: Any) -> None:
        x, _, _, kernels, call = arguments
        _save(ctx, kernels, call, x)

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, step: Tensor, zero_point: Tensor, kernels: Kernels, call: Call
    ) -> Tensor:
        _save(ctx, kernels, call, x)
        return _own(kernels.run_fake_quantize(x, call))

    @staticmethod
    def backward(ctx: Any, out_grad: Tensor) -> tuple[Tensor, ...]:
        kernels, call, x, out_grad = _restore(ctx, out_grad)
        if not torch.is_grad_enabled():
            return *kernels.run_learned_gradient(x, out_grad, call), None, None
        with torch.no_grad():
            _, *sums = kernels.run_learned_gradient(x, out_grad, call._replace(clipped=False))
        if not is_transformed():
            sums = [None if each is None else each.requires_grad_() for each in sums]
        tied = (None if each is None else _apply(_Last, each, x, out_grad) for each in sums)
        return _mask(kernels, call, x, out_grad) if call.clipped else out_grad, *tied, None, None

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> None:
        raise NotImplementedError(
            "forward-mode derivatives need a constant scale, range and zero_point; detach them"
        )


class _QuantizeGradient(_Function):
    @staticmethod
    def keep(ctx: Any, *arguments: Any) -> None:
        _save(ctx, arguments[1], arguments[2], None)

    @staticmethod
    def forward(ctx: Any, x: Tensor, kernels: Kernels, call: Call) -> Tensor:
        _save(ctx, kernels, call, None)
        # Were memory shared, an in-place ReLU on the result would change x behind autograd's back.
        return kernels.run_copy(x, call)

    @staticmethod
    def backward(ctx: Any, out_grad: Tensor) -> tuple[Tensor, None, None]:
        kernels, call, _, out_grad = _restore(ctx, out_grad)
        return straight_through(out_grad, kernels.run_fake_quantize, call, None, True), None, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: None) -> Tensor:
        return tangent.clone()


def _check_constant(name: str, tensor: Tensor, reason: str) -> None:
    if needs_grad(tensor):
        raise ValueError(f"{name} requires a gradient, but {reason}; detach it")


def check_tensor_scale(given: Scales) -> None:
    _check_constant("tensor_scale", given.tensor_scale, "it cannot be learned")


def check_gradient_scales(given: Scales) -> None:
    for name, tensor in zip(Scales._fields, given, strict=True):
        if tensor is not None:
            _check_constant(name, tensor, "quantize_gradient's scales are constants")


def fake_quantize(kernels: Kernels, x: Tensor, call: Call) -> Tensor:
    if not NUMBER_TYPES.issuperset(map(type, call.given)):
        check_tensor_scale(call.given)
        scale, range, zero_point, _ = call.given
        step = range if scale is None else scale
        if needs_grad(step) or needs_grad(zero_point):
            return _apply(_Learned, x, step, zero_point, kernels, call)
    if call.clipped and needs_grad(x):
        if kernels.makes_masks:
            return masked(x, kernels, kernels.run_masked, call)
        return _apply(_Clipped, x, kernels, call, None)
    return kernels.straight_through(x, kernels.run_fake_quantize, call)


def quantize_gradient(kernels: Kernels, x: Tensor, call: Call) -> Tensor:
    check_gradient_scales(call.given)
    if not needs_grad(x):
        return kernels.run_copy(x, call)
    return _apply(_QuantizeGradient, x, kernels, call)
