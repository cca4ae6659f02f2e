"""The clipped gradient of an eager call, from the mask that its kernel wrote."""

from functools import partial

from paddle import Tensor

from . import _compat
from ._plugin import compiled, needs_grad, passing_gradient


def _masked(mask: Tensor, gradient: Tensor) -> Tensor:
    values: Tensor = compiled.execute("masked_gradient", "", gradient, mask)[0]
    # The mask is its own derivative.
    return clipping_gradient(gradient, values, mask) if needs_grad(gradient) else values


def clipping_gradient(x: Tensor, values: Tensor, mask: Tensor) -> Tensor:
    """`values`, whose gradient goes to x where the mask is set."""
    hook = partial(_masked, mask)
    return _compat.with_inner_hook(passing_gradient(x, values), hook)  # type: ignore[no-any-return]
