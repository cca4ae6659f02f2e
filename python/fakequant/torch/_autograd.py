"""The derivatives of the public functions, for eager calls and for traced ones alike."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
from torch._C._functorch import is_gradtrackingtensor
from torch.autograd import forward_ad
from torch.utils._pytree import tree_flatten, tree_unflatten

from .._scheme import Scheme
from .._tensors.adapters import Numbers, Random, Scales, Tensor
from ._memory import is_transformed


class Kernels(Protocol):
    """What runs a kernel: on a tensor's memory, as `Direct` does, or as an operator in a graph."""

    def for_backward(self, x: Tensor, derivative: Tensor, given: Scales) -> tuple[Any, Scales]:
        """The kernels that can take this derivative, and the scales as those take them."""

    def run_copy(self, x: Tensor, scheme: Scheme, given: Scales, random: Random) -> Tensor:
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


def _quantize(x: Tensor, call: _Call, keep_non_finite: bool = False) -> Tensor:
    kernels, scheme, given, random = call
    return kernels.run_fake_quantize(x, scheme, given, random, None, keep_non_finite)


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
    if tensor is None:
        return False
    if tensor.requires_grad and torch.is_grad_enabled():
        return True
    if is_transformed():
        return _is_differentiated(tensor)
    return forward_ad._current_level >= 0 and _has_tangent(tensor)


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
    return result.detach() if result._is_view() else result


def _save(ctx: Any, call: _Call, x: Tensor) -> None:
    if ctx is None:
        return
    kernels, scheme, given, random = call
    if type(given) is Numbers:
        ctx.rest, saved = call, [x]
    else:
        seed = random.seed_tensor
        ctx.rest = kernels, scheme, None, random
        # An observer may move its scale in place before the backward pass.
        saved = [x, *[None if each is None else each.clone() for each in given], seed]
    ctx.save_for_backward(*saved)
    if forward_ad._current_level >= 0:
        ctx.save_for_forward(*saved)


def _restore(ctx: Any, derivative: Tensor) -> tuple[_Call, Tensor, Tensor]:
    kernels, scheme, given, random = ctx.rest
    x, *tensors = ctx.saved_tensors
    if given is None:
        given = Scales(*tensors[:4])
        if tensors[4] is not None:
            random = random._replace(seed_tensor=tensors[4])
    if derivative.layout is not torch.strided:
        # As from an embedding with sparse=True.
        derivative = derivative.to_dense()
    kernels, given = kernels.for_backward(x, derivative, given)
    return _Call(kernels, scheme, given, random), x, derivative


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


def _mask(call: _Call, x: Tensor, derivative: Tensor) -> Tensor:
    """Zeroes a derivative where x was clamped."""
    if needs_grad(derivative):
        return _apply(_Clipped, derivative, call, x.detach())
    kernels, scheme, given, random = call
    return kernels.run_clipped_gradient(x, derivative, scheme, given, random)


class _Clipped(_Function):
    """Quantizes `value` or, given x, masks `value` as one of x's derivatives.

    That mask is the derivative of both, so every order of derivative comes out right.
    """

    @staticmethod
    def keep(ctx: Any, *arguments: Any) -> None:
        value, call, x = arguments
        _save(ctx, call, value if x is None else x)

    @staticmethod
    def forward(ctx: Any, value: Tensor, call: _Call, x: Tensor) -> Tensor:
        _Clipped.keep(ctx, value, call, x)
        return _own(_quantize(value, call) if x is None else _mask(call, x, value))

    @staticmethod
    def backward(ctx: Any, out_grad: Tensor) -> tuple[Tensor, None, None]:
        return _mask(*_restore(ctx, out_grad)), None, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: Tensor) -> Tensor:
        return _mask(*_restore(ctx, tangent))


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
        x, _, _, call, ctx.clipped = arguments
        _save(ctx, call, x)

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, step: Tensor, zero_point: Tensor, call: _Call, clipped: bool
    ) -> Tensor:
        if ctx is not None:
            _Learned.keep(ctx, x, step, zero_point, call, clipped)
        return _own(_quantize(x, call))

    @staticmethod
    def backward(ctx: Any, out_grad: Tensor) -> tuple[Tensor, ...]:
        call, x, out_grad = _restore(ctx, out_grad)
        kernels, scheme, given, random = call
        if not torch.is_grad_enabled():
            grads = kernels.run_learned_gradient(x, out_grad, scheme, given, random, ctx.clipped)
            return *grads, None, None
        with torch.no_grad():
            _, *sums = kernels.run_learned_gradient(x, out_grad, scheme, given, random, False)
        if not is_transformed():
            sums = [None if each is None else each.requires_grad_() for each in sums]
        tied = (None if each is None else _apply(_Last, each, x, out_grad) for each in sums)
        return _mask(call, x, out_grad) if ctx.clipped else out_grad, *tied, None, None

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> None:
        raise NotImplementedError(
            "forward-mode derivatives need a constant scale, range and zero_point; detach them"
        )


class _QuantizeGradient(_Function):
    @staticmethod
    def keep(ctx: Any, *arguments: Any) -> None:
        _save(ctx, arguments[1], None)

    @staticmethod
    def forward(ctx: Any, x: Tensor, call: _Call) -> Tensor:
        _save(ctx, call, None)
        # Were memory shared, an in-place ReLU on the result would change x behind autograd's back.
        return call.kernels.run_copy(x, *call[1:])

    @staticmethod
    def backward(ctx: Any, out_grad: Tensor) -> tuple[Tensor, None]:
        call, _, out_grad = _restore(ctx, out_grad)
        return straight_through(out_grad, _quantize, call, True), None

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


def fake_quantize(
    kernels: Kernels, x: Tensor, scheme: Scheme, given: Scales, random: Random, clipped: bool
) -> Tensor:
    if type(given) is not Numbers:
        check_tensor_scale(given)
        step = given.range if given.scale is None else given.scale
        if needs_grad(step) or needs_grad(given.zero_point):
            call = _Call(kernels, scheme, given, random)
            return _apply(_Learned, x, step, given.zero_point, call, clipped)
    if not needs_grad(x):
        return kernels.run_fake_quantize(x, scheme, given, random, None)
    call = _Call(kernels, scheme, given, random)
    return _apply(_Clipped, x, call, None) if clipped else _apply(_Identity, x, _quantize, call)


def quantize_gradient(
    kernels: Kernels, x: Tensor, scheme: Scheme, given: Scales, random: Random
) -> Tensor:
    check_gradient_scales(given)
    if not needs_grad(x):
        return kernels.run_copy(x, scheme, given, random)
    return _apply(_QuantizeGradient, x, _Call(kernels, scheme, given, random))
