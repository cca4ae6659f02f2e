"""The part of an adapter that hands a tensor's memory to the native module."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from .. import _core
from .._formats import native_format
from . import layout
from .adapters import Call, Cast, Scales, Tensor, scale_dtype, scale_shape, used_scales

Order = tuple[int, ...] | None
_format = functools.lru_cache(maxsize=256)(native_format)


class Direct(ABC):
    """Runs the kernels with no autograd. A subclass supplies the framework's primitives."""

    @abstractmethod
    def dtype_name(self, dtype: Any) -> str: ...

    @abstractmethod
    def layout(self, tensor: Tensor) -> layout.Layout: ...

    @abstractmethod
    def dense_order(self, tensor: Tensor) -> Order:
        """What `layout.dense_order` gives for it."""

    @abstractmethod
    def is_dense(self, tensor: Tensor) -> bool:
        """Whether a kernel can take it as it is."""

    @abstractmethod
    def permute(self, tensor: Tensor, order: tuple[int, ...]) -> Tensor: ...

    @abstractmethod
    def empty(self, shape: tuple[int, ...], dtype: Any, like: Tensor) -> Tensor:
        """`dtype` is a name, or the framework's own."""

    @abstractmethod
    def empty_like(self, tensor: Tensor) -> Tensor:
        """A dense tensor of its shape, dtype and device."""

    @abstractmethod
    def assign(self, target: Tensor, source: Tensor) -> Tensor:
        """Copies, converting the dtype, and returns `target`."""

    def check(self, name: str, tensor: Tensor) -> None:  # noqa: B027
        """Refuses a tensor that has no values to lend."""

    def queue(self, like: Tensor) -> Any:
        """The stream and allocator for a GPU tensor, and None on the host."""
        return None

    def dense(self, tensor: Tensor) -> Tensor:
        return tensor if self.is_dense(tensor) else self._copy(self.empty_like(tensor), tensor)

    def _copy(self, target: Tensor, source: Tensor) -> Tensor:
        """As `assign`, from or to a dense tensor, and several times as fast for a transposition."""
        gathers = self.is_dense(target)
        order = self.dense_order(source if gathers else target)
        if order is None or source.dtype != target.dtype or self.queue(source) is not None:
            return self.assign(target, source)
        stored = self.permute(source if gathers else target, order)
        if not self.is_dense(stored):
            return self.assign(target, source)
        if gathers:
            _core.permute(stored, layout.inverse(order), target)
        else:
            _core.permute(source, order, stored)
        return target

    def lend(self, x: Tensor, axis: Any) -> tuple[Tensor, Any, Any]:
        """The fields of a Loan. It copies x only if no order of its axes makes it dense."""
        self.check("x", x)
        # The kernel refuses any other axis, in the caller's own terms.
        fits = axis is None or -x.ndim <= axis < x.ndim
        if fits and not self.is_dense(x) and (order := self.dense_order(x)):
            x, axis = self.permute(x, order), None if axis is None else order.index(axis % x.ndim)
        return self.dense(x), axis, self.queue(x)

    def _order(self, x: Tensor, out: Tensor, rounding: str) -> Order:
        """The order of axes that spares x a copy, as for a transposed or channels-last tensor."""
        if out is not None:
            layout.check_out(self.layout(x), self.layout(out))
        # Draws follow the row-major index.
        return None if rounding == "stochastic" or self.is_dense(x) else self.dense_order(x)

    def _permute_scales(self, scales: Scales, call: Call, order: tuple[int, ...]) -> Scales:
        """Only the scales of blocks have x's axes, unless one number stands for them all."""
        if call.scheme.block is None:
            return scales
        moved = [
            self.dense(self.permute(each, order)) if getattr(each, "ndim", 0) else each
            for each in scales[:3]
        ]
        return Scales._make((*moved, scales.tensor_scale))

    def reorder(self, x: Tensor, call: Call, out: Tensor = None) -> tuple[Order, Call]:
        """The order of axes to run in, and the call as it is in that order."""
        order = self._order(x, out, call.scheme.rounding)
        if order is None or (moved := layout.reorder_scheme(call.scheme._text, order)) is None:
            return None, call
        return order, Call(moved, self._permute_scales(call.given, call, order), *call[2:])

    def _map(
        self, x: Tensor, out: Tensor, order: Order, kernel: Callable[[Tensor, Tensor], object]
    ) -> Tensor:
        """Calls kernel(x, out) on dense tensors in that order, with copies of any that are not."""
        if order is not None:
            moved = None if out is None else self.permute(out, order)
            result = self._map(self.permute(x, order), moved, None, kernel)
            return self.permute(result, layout.inverse(order)) if out is None else out
        source = self.dense(x)
        if out is not None and self.is_dense(out):
            kernel(source, out)
            return out
        # A copy of x is ours to overwrite.
        result = self.empty_like(x) if source is x else source
        kernel(source, result)
        if out is None and result.dtype == x.dtype:
            return result
        return self._copy(self.empty(x.shape, x.dtype, x) if out is None else out, result)

    def run_cast(self, x: Tensor, cast: Cast, out: Tensor = None) -> Tensor:
        name, rounding, saturate, random = cast
        if not (self.is_dense(x) and (out is None or self.is_dense(out))):
            order = self._order(x, out, rounding)
            return self._map(x, out, order, lambda x, out: self.run_cast(x, cast, out))
        out = self.empty_like(x) if out is None else out
        _core.cast(x, _format(name), rounding, saturate, random, out, self.queue(x))
        return out

    def run_fake_quantize(
        self, x: Tensor, call: Call, out: Tensor = None, keep_non_finite: bool = False
    ) -> Tensor:
        if not (self.is_dense(x) and (out is None or self.is_dense(out))):
            (order, moved), run = self.reorder(x, call, out), self.run_fake_quantize
            return self._map(x, out, order, lambda x, out: run(x, moved, out, keep_non_finite))
        out = self.empty_like(x) if out is None else out
        scheme, given, random, _ = call
        _core.fake_quantize(
            x, scheme._native, given, random, keep_non_finite, out, None, self.queue(x)
        )
        return out

    def run_masked(self, x: Tensor, call: Call) -> tuple[Tensor, Tensor]:
        """Also gives the mask for `run_masked_gradient`."""
        if not self.is_dense(x):
            order, call = self.reorder(x, call)
            out, mask = self.run_masked(self.dense(self.permute(x, order) if order else x), call)
            back = order and layout.inverse(order)
            return (self.permute(out, back), self.permute(mask, back)) if back else (out, mask)
        out, mask = self.empty_like(x), self.empty_mask(x)
        scheme, given, random, _ = call
        _core.fake_quantize(x, scheme._native, given, random, False, out, mask, self.queue(x))
        return out, mask

    def empty_mask(self, like: Tensor) -> Tensor:
        return self.empty(like.shape, "uint8", like)

    def run_masked_gradient(self, out_grad: Tensor, mask: Tensor) -> Tensor:
        order = None if self.is_dense(mask) else self.dense_order(mask)
        mask = self.dense(self.permute(mask, order) if order else mask)

        def kernel(out_grad: Tensor, out: Tensor) -> None:
            _core.masked_gradient(out_grad, mask, out, self.queue(out))

        return self._map(out_grad, None, order, kernel)

    def run_clipped_gradient(self, x: Tensor, out_grad: Tensor, call: Call) -> Tensor:
        order, (scheme, given, random, _) = self.reorder(x, call)
        upstream = self.dense(self.permute(out_grad, order) if order else out_grad)

        def kernel(x: Tensor, out: Tensor) -> None:
            _core.clipped_gradient(x, upstream, scheme._native, given, random, out, self.queue(x))

        return self._map(x, None, order, kernel)

    def run_learned_gradient(self, x: Tensor, out_grad: Tensor, call: Call) -> tuple[Tensor, ...]:
        """The gradients of x, of the given scale or range, and of the zero point if it is given."""
        order, call = self.reorder(x, call)
        upstream = self.dense(self.permute(out_grad, order) if order else out_grad)
        native = call.scheme._native
        sums = Scales(*[None if each is None else self.empty_like(each) for each in call.given[:3]])

        def kernel(x: Tensor, out: Tensor) -> None:
            _core.learned_gradient(x, upstream, native, *call[1:], out, sums, self.queue(x))

        x_grad = self._map(x, None, order, kernel)
        if order is not None:
            sums = self._permute_scales(sums, call, layout.inverse(order))
        return x_grad, sums.range if sums.scale is None else sums.scale, sums.zero_point

    def quantize(self, x: Tensor, call: Call) -> tuple[Tensor, Scales]:
        order, call = self.reorder(x, call)
        x = self.dense(self.permute(x, order) if order else x)
        scheme, dtype = call.scheme._native, scale_dtype(self.dtype_name(x.dtype))
        shapes = used_scales(call, scale_shape(scheme, tuple(x.shape)))
        used = Scales(*[None if each is None else self.empty(each, dtype, x) for each in shapes])
        codes = self.empty(x.shape, scheme.format.code_dtype, x)
        _core.quantize(x, scheme, call.given, call.random, codes, used, self.queue(x))
        if used.zero_point is not None:
            whole = self.empty(shapes.zero_point, "int32", x)
            used = used._replace(zero_point=self.assign(whole, used.zero_point))
        if order is None:
            return codes, used
        # Row-major whatever x is, since codes go into files, and they cost less to move than x.
        back = layout.inverse(order)
        return self.dense(self.permute(codes, back)), self._permute_scales(used, call, back)

    def dequantize(self, codes: Tensor, call: Call, dtype: Any) -> Tensor:
        out = self.empty(codes.shape, dtype, codes)
        if not self.is_dense(out):
            return self.assign(out, self.dequantize(codes, call, self.dtype_name(dtype)))
        _core.dequantize(self.dense(codes), call.scheme._native, call.given, out, self.queue(codes))
        return out
