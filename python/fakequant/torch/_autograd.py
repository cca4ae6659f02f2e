"""The derivatives of the public functions, for eager calls and for traced ones alike."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
from torch.autograd import forward_ad

from .._adapters import Numbers, Random, Scales, Tensor
from .._scheme import Scheme


class Kernels(Protocol):
    """What runs a kernel: on a tensor's memory, as `Direct` does, or as an operator in a graph."""

    def run_copy(self, x: Tensor, random: Random) -> Tensor:
        """The forward pass of `quantize_gradient`."""

    def run_fake_quantize(
        self,
        x: Tensor,
        scheme: Scheme,
        given: Scales,
        random: Random,
        out: None,
        keep_non_finite: bool = False,
    ) -> Tensor: ...

    def run_clipped_gradient(
        self, x: Tensor, out_grad: Tensor, scheme: Scheme, given: Scales, random: Random
    ) -> Tensor: ...

    def run_learned_gradient(
        self,
        x: Tensor,
        out_grad: Tensor,
        scheme: Scheme,
        given: Scales,
        random: Random,
        clipped: bool,
    ) -> tuple[Tensor, Tensor, Tensor]: ...


class _Call(NamedTuple):
    """One argument for all that has no derivative, as autograd spends time on each."""

    kernels: Kernels
    scheme: Scheme
    given: Scales
    random: Random

    def quantize(self, x: Tensor, keep_non_finite: bool = False) -> Tensor:
        kernels, scheme, given, random = self
        return kernels.run_fake_quantize(x, scheme, given, random, None, keep_non_finite)


def needs_grad(tensor: Tensor) -> bool:
    if tensor is None:
        return False
    if tensor.requires_grad and torch.is_grad_enabled():
        return True
    return forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None


def _own(result: Tensor) -> Tensor:
    """Autograd forbids writing in place to a view that a Function returns."""
    return result.detach() if result._is_view() else result


def _save(ctx: Any, call: _Call, x: Tensor) -> None:
    kernels, scheme, given, random = call
    if type(given) is Numbers:
        ctx.rest, saved = call, [x]
    else:
        ctx.rest = kernels, scheme, None, random
        # An observer may move its scale in place before the backward pass.
        saved = [x, *[None if each is None else each.clone() for each in given]]
    ctx.save_for_backward(*saved)
    if forward_ad._current_level >= 0:
        ctx.save_for_forward(*saved)


def _restore(ctx: Any) -> tuple[_Call, Tensor]:
    kernels, scheme, numbers, random = ctx.rest
    x, *tensors = ctx.saved_tensors
    return _Call(kernels, scheme, numbers or Scales(*tensors), random), x


class _Identity(torch.autograd.Function):
    """Applies `function`, and passes derivatives on as they are."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
        return _own(function(x))

    @staticmethod
    def backward(ctx: Any, out_grad: Tensor) -> tuple[Tensor, None]:
        return out_grad, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _: None) -> Tensor:
        return tangent


def straight_through(x: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
    return _Identity.apply(x, function) if needs_grad(x) else function(x)


def _mask(call: _Call, x: Tensor, derivative: Tensor) -> Tensor:
    """Zeroes a derivative where x was clamped."""
    if needs_grad(derivative):
        return _Clipped.apply(derivative, call, x.detach())
    kernels, scheme, given, random = call
    return kernels.run_clipped_gradient(x, derivative, scheme, given, random)


class _Clipped(torch.autograd.Function):
    """Quantizes `value` or, given x, masks `value` as one of x's derivatives.

    That mask is the derivative of both, so every order of derivative comes out right.
    """

    @staticmethod
    def forward(ctx: Any, value: Tensor, call: _Call, x: Tensor) -> Tensor:
        _save(ctx, call, value if x is None else x)
        return _own(call.quantize(value) if x is None else _mask(call, x, value))

    @staticmethod
    def backward(ctx: Any, out_grad: Tensor) -> tuple[Tensor, None, None]:
        return _mask(*_restore(ctx), out_grad), None, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: Tensor) -> Tensor:
        return _mask(*_restore(ctx), tangent)


class _AlreadyClipped(_Clipped):
    """For a result that a kernel has filled. It is in a tuple, or autograd would make it a view."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, call: _Call, results: tuple[Tensor]) -> Tensor:  # type: ignore[override]
        _save(ctx, call, x)
        return results[0]


def record_clipped(
    kernels: Kernels, x: Tensor, scheme: Scheme, given: Scales, random: Random, result: Tensor
) -> Tensor:
    return _AlreadyClipped.apply(x, _Call(kernels, scheme, given, random), (result,))


class _Last(torch.autograd.Function):
    """Ties a gradient to a source, so that it cannot pass for a constant in a second derivative."""

    @staticmethod
    def forward(ctx: Any, gradient: Tensor, source: Tensor) -> Tensor:
        return gradient.detach()

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> None:
        raise NotImplementedError("the gradient of a learned scale or zero point has no derivative")


class _Learned(torch.autograd.Function):
    """LSQ. `step` is the call's scale or range, and `zero_point` its zero point."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, step: Tensor, zero_point: Tensor, call: _Call, clipped: bool
    ) -> Tensor:
        _save(ctx, call, x)
        ctx.clipped = clipped
        return _own(call.quantize(x))

    @staticmethod
    def backward(ctx: Any, out_grad: Tensor) -> tuple[Tensor, ...]:
        call, x = _restore(ctx)
        kernels, scheme, given, random = call
        if not torch.is_grad_enabled():
            grads = kernels.run_learned_gradient(x, out_grad, scheme, given, random, ctx.clipped)
            return *grads, None, None
        with torch.no_grad():
            _, *sums = kernels.run_learned_gradient(x, out_grad, scheme, given, random, False)
        source = x if x.requires_grad else out_grad
        tied = (
            None if each is None else _Last.apply(each.requires_grad_(), source) for each in sums
        )
        return _mask(call, x, out_grad) if ctx.clipped else out_grad, *tied, None, None

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> None:
        raise NotImplementedError(
            "forward-mode derivatives need a constant scale, range and zero_point; detach them"
        )


class _QuantizeGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, call: _Call) -> Tensor:
        _save(ctx, call, None)
        # Were memory shared, an in-place ReLU on the result would change x behind autograd's back.
        return call.kernels.run_copy(x, call.random)

    @staticmethod
    def backward(ctx: Any, out_grad: Tensor) -> tuple[Tensor, None]:
        call, _ = _restore(ctx)
        return straight_through(out_grad, lambda grad: call.quantize(grad, True)), None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _: None) -> Tensor:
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


def fake_quantize(
    kernels: Kernels, x: Tensor, scheme: Scheme, given: Scales, random: Random, clipped: bool
) -> Tensor:
    if type(given) is not Numbers:
        check_tensor_scale(given)
        step = given.range if given.scale is None else given.scale
        if needs_grad(step) or needs_grad(given.zero_point):
            call = _Call(kernels, scheme, given, random)
            return _Learned.apply(x, step, given.zero_point, call, clipped)
    if not needs_grad(x):
        return kernels.run_fake_quantize(x, scheme, given, random, None)
    call = _Call(kernels, scheme, given, random)
    return _Clipped.apply(x, call, None) if clipped else _Identity.apply(x, call.quantize)


def quantize_gradient(
    kernels: Kernels, x: Tensor, scheme: Scheme, given: Scales, random: Random
) -> Tensor:
    check_gradient_scales(given)
    if not needs_grad(x):
        return kernels.run_copy(x, random)
    return _QuantizeGradient.apply(x, _Call(kernels, scheme, given, random))
