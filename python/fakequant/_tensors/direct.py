"""The part of an adapter that calls the native module, for frameworks that lend their memory."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from .. import _core
from .._scheme import Scheme
from . import layout
from .adapters import Numbers, Random, Scales, Tensor, scale_dtype, used_shapes

Order = tuple[int, ...]


class Direct(ABC):
    """Runs the kernels with no autograd. A subclass supplies the framework's primitives."""

    is_traced = False

    @abstractmethod
    def dtype_name(self, dtype: Any) -> str: ...

    @abstractmethod
    def layout(self, tensor: Tensor) -> layout.Layout: ...

    @abstractmethod
    def dense_order(self, tensor: Tensor) -> Order | None:
        """What `layout.dense_order` gives for it."""

    @abstractmethod
    def on_host(self, tensor: Tensor) -> bool: ...

    @abstractmethod
    def is_dense(self, tensor: Tensor) -> bool:
        """Whether a kernel can take it as it is."""

    @abstractmethod
    def permute(self, tensor: Tensor, order: Order) -> Tensor: ...

    @abstractmethod
    def empty(self, shape: tuple[int, ...], dtype: Any, like: Tensor) -> Tensor:
        """`dtype` is a name, or the framework's own."""

    @abstractmethod
    def empty_like(self, tensor: Tensor) -> Tensor:
        """A dense tensor of its shape, dtype and device."""

    @abstractmethod
    def assign(self, target: Tensor, source: Tensor) -> Tensor:
        """Copies, converting the dtype, and returns `target`."""

    @abstractmethod
    def lend(self, tensor: Tensor) -> Any:
        """A dense tensor, as the native module takes it."""

    def check(self, name: str, tensor: Tensor) -> None:  # noqa: B027
        """Refuses a tensor that has no values to lend."""

    def queue(self, like: Tensor) -> Any:
        """The stream and allocator for a GPU tensor."""
        return None

    def takes_numbers(self, x: Tensor) -> bool:
        return self.on_host(x)

    def dense(self, tensor: Tensor) -> Tensor:
        return tensor if self.is_dense(tensor) else self._copy(self.empty_like(tensor), tensor)

    def _copy(self, target: Tensor, source: Tensor) -> Tensor:
        """As `assign`, from or to a dense tensor, and several times as fast for a transposition."""
        gathers = self.is_dense(target)
        order = self.dense_order(source if gathers else target) if self.on_host(source) else None
        if order is None or source.dtype != target.dtype:
            return self.assign(target, source)
        stored = self.permute(source if gathers else target, order)
        if not self.is_dense(stored):
            return self.assign(target, source)
        if gathers:
            _core.permute(self.lend(stored), layout.inverse(order), self.lend(target))
        else:
            _core.permute(self.lend(source), order, self.lend(stored))
        return target

    def _lend_all(self, tensors: Scales) -> tuple[Any, ...]:
        if type(tensors) is Numbers:
            return tensors
        return tuple([None if each is None else self.lend(self.dense(each)) for each in tensors])

    def _lend_random(self, random: Random) -> Random:
        if random.seed_tensor is None:
            return random
        return random._replace(seed_tensor=self.lend(random.seed_tensor))

    def _memory_order(self, x: Tensor, out: Tensor, rounding: str) -> Order | None:
        """The order of axes that spares x a copy, as for a transposed or channels-last tensor."""
        if out is not None:
            layout.check_out(self.layout(x), self.layout(out))
        # Draws follow the row-major index.
        return None if rounding == "stochastic" or self.is_dense(x) else self.dense_order(x)

    def _permute_scales(self, scales: Scales, scheme: Scheme, order: Order | None) -> Scales:
        """Only the scales of blocks have x's axes."""
        if order is None or scheme.block is None or type(scales) is Numbers:
            return scales
        moved = [
            None if each is None else self.dense(self.permute(each, order)) for each in scales[:3]
        ]
        return Scales._make((*moved, scales.tensor_scale))

    def _reorder(
        self, x: Tensor, scheme: Scheme, given: Scales, out: Tensor = None
    ) -> tuple[Order | None, Scheme, Scales]:
        """The order of axes to run in, with the scheme and the scales as they are in that order."""
        order = self._memory_order(x, out, scheme.rounding)
        moved = None if order is None else layout.reorder_scheme(scheme._text, order)
        if moved is None:
            return None, scheme, given
        return order, moved, self._permute_scales(given, scheme, order)

    def _map(
        self, x: Tensor, out: Tensor, order: Order | None, run: Callable[[Tensor, Tensor], object]
    ) -> Tensor:
        """Calls run(x, out) on dense tensors in that order, with copies of those that are not."""
        if order is not None:
            moved = None if out is None else self.permute(out, order)
            result = self._map(self.permute(x, order), moved, None, run)
            return self.permute(result, layout.inverse(order)) if out is None else out
        source = self.dense(x)
        if out is not None and self.is_dense(out):
            run(source, out)
            return out
        # A copy of x is ours to overwrite.
        result = self.empty_like(x) if source is x else source
        run(source, result)
        if out is None and result.dtype == x.dtype:
            return result
        return self._copy(self.empty(x.shape, x.dtype, x) if out is None else out, result)

    def run_cast(
        self,
        x: Tensor,
        format: _core.Format,
        rounding: str,
        saturate: bool,
        random: Random,
        out: Tensor,
    ) -> Tensor:
        if not (self.is_dense(x) and (out is None or self.is_dense(out))):
            order = self._memory_order(x, out, rounding)
            return self._map(
                x,
                out,
                order,
                lambda x, out: self.run_cast(x, format, rounding, saturate, random, out),
            )
        out = self.empty_like(x) if out is None else out
        draws = self._lend_random(random)
        _core.cast(self.lend(x), format, rounding, saturate, draws, self.lend(out), self.queue(x))
        return out

    def run_fake_quantize(
        self,
        x: Tensor,
        scheme: Scheme,
        given: Scales,
        random: Random,
        out: Tensor,
        keep_non_finite: bool = False,
    ) -> Tensor:
        if not (self.is_dense(x) and (out is None or self.is_dense(out))):
            order, scheme, given = self._reorder(x, scheme, given, out)
            return self._map(
                x,
                out,
                order,
                lambda x, out: self.run_fake_quantize(
                    x, scheme, given, random, out, keep_non_finite
                ),
            )
        out = self.empty_like(x) if out is None else out
        scales, draws = self._lend_all(given), self._lend_random(random)
        _core.fake_quantize(
            self.lend(x),
            scheme._native,
            scales,
            draws,
            keep_non_finite,
            self.lend(out),
            self.queue(x),
        )
        return out

    def _map_gradient(
        self,
        x: Tensor,
        out_grad: Tensor,
        order: Order | None,
        kernel: Callable[[Any, Any, Any], None],
    ) -> Tensor:
        """Calls kernel(x, out_grad, x_grad) on lent tensors."""
        upstream = self.dense(out_grad if order is None else self.permute(out_grad, order))
        return self._map(
            x, None, order, lambda x, out: kernel(self.lend(x), self.lend(upstream), self.lend(out))
        )

    def run_clipped_gradient(
        self, x: Tensor, out_grad: Tensor, scheme: Scheme, given: Scales, random: Random
    ) -> Tensor:
        order, scheme, given = self._reorder(x, scheme, given)
        scales, draws, queue = self._lend_all(given), self._lend_random(random), self.queue(x)

        def kernel(source: Any, upstream: Any, target: Any) -> None:
            _core.clipped_gradient(source, upstream, scheme._native, scales, draws, target, queue)

        return self._map_gradient(x, out_grad, order, kernel)

    def run_learned_gradient(
        self,
        x: Tensor,
        out_grad: Tensor,
        scheme: Scheme,
        given: Scales,
        random: Random,
        clipped: bool,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The gradients of x, of the given scale or range, and of the zero point if it is given."""
        order, scheme, given = self._reorder(x, scheme, given)
        scales, draws, queue = self._lend_all(given), self._lend_random(random), self.queue(x)
        grads = Scales(*[None if each is None else self.empty_like(each) for each in given[:3]])
        sums = self._lend_all(grads)

        def kernel(source: Any, upstream: Any, target: Any) -> None:
            _core.learned_gradient(
                source, upstream, scheme._native, scales, draws, clipped, target, sums, queue
            )

        x_grad = self._map_gradient(x, out_grad, order, kernel)
        if order is not None:
            grads = self._permute_scales(grads, scheme, layout.inverse(order))
        return x_grad, grads.range if given.scale is None else grads.scale, grads.zero_point

    def quantize(
        self, x: Tensor, scheme: Scheme, given: Scales, random: Random
    ) -> tuple[Tensor, Scales]:
        order, scheme, given = self._reorder(x, scheme, given)
        x = self.dense(x if order is None else self.permute(x, order))
        dtype = scale_dtype(self.dtype_name(x.dtype))
        shapes = used_shapes(scheme, x.shape, given)
        used = Scales._make(
            [None if shape is None else self.empty(shape, dtype, x) for shape in shapes]
        )
        codes = self.empty(x.shape, scheme._native.format.code_dtype, x)
        _core.quantize(
            self.lend(x),
            scheme._native,
            self._lend_all(given),
            self._lend_random(random),
            self.lend(codes),
            self._lend_all(used),
            self.queue(x),
        )
        if used.zero_point is not None:
            whole = self.empty(shapes.zero_point, "int32", x)
            used = used._replace(zero_point=self.assign(whole, used.zero_point))
        if order is None:
            return codes, used
        # Row-major whatever x is, since codes go into files, and they cost less to move than x.
        back = layout.inverse(order)
        return self.dense(self.permute(codes, back)), self._permute_scales(used, scheme, back)

    def dequantize(self, codes: Tensor, scheme: Scheme, scales: Scales, dtype: Any) -> Tensor:
        lent, queue = self._lend_all(scales), self.queue(codes)
        source = self.lend(self.dense(codes))
        out = self.empty(codes.shape, dtype, codes)
        if self.is_dense(out):
            _core.dequantize(source, scheme._native, lent, self.lend(out), queue)
            return out
        return self.assign(out, self.dequantize(codes, scheme, scales, self.dtype_name(dtype)))
