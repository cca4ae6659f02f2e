"""The part of an adapter that calls the native module, for frameworks that lend their memory."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from . import _core, _layout
from ._adapters import Random, Scales, Tensor, scale_dtype, used_shapes
from ._scheme import Scheme

Order = tuple[int, ...]


class Direct(ABC):
    """Runs the kernels with no autograd. A subclass supplies the framework's primitives."""

    @abstractmethod
    def dtype_name(self, dtype: Any) -> str: ...

    @abstractmethod
    def layout(self, tensor: Tensor) -> _layout.Layout: ...

    @abstractmethod
    def is_dense(self, tensor: Tensor) -> bool:
        """Whether a kernel can take it as it is."""

    @abstractmethod
    def dense(self, tensor: Tensor) -> Tensor: ...

    @abstractmethod
    def permute(self, tensor: Tensor, order: Order) -> Tensor: ...

    @abstractmethod
    def empty(self, shape: tuple[int, ...], dtype: Any, like: Tensor) -> Tensor:
        """`dtype` is a name, or the framework's own."""

    @abstractmethod
    def assign(self, target: Tensor, source: Tensor) -> Tensor:
        """Copies, converting the dtype, and returns `target`."""

    @abstractmethod
    def lend(self, tensor: Tensor) -> Any:
        """A dense tensor, as the native module takes it."""

    def queue(self, like: Tensor) -> Any:
        """The stream and allocator for a GPU tensor."""
        return None

    def _lend_all(self, tensors: Scales) -> tuple[Any, ...]:
        if tensors.scale is None is tensors.range is tensors.zero_point is tensors.tensor_scale:
            return tensors
        return tuple(None if each is None else self.lend(self.dense(each)) for each in tensors)

    def _lend_random(self, random: Random) -> Random:
        if random.seed_tensor is None:
            return random
        return random._replace(seed_tensor=self.lend(random.seed_tensor))

    def _map(self, x: Tensor, out: Tensor, kernel: Callable[[Any, Any], None]) -> Tensor:
        """Calls kernel(x, out) on dense tensors, with copies only of those that are not."""
        if out is None:
            out = self.empty(x.shape, x.dtype, x)
        if self.is_dense(out):
            kernel(self.lend(self.dense(x)), self.lend(out))
            return out
        result = self.empty(x.shape, self.dtype_name(x.dtype), x)
        kernel(self.lend(self.dense(x)), self.lend(result))
        return self.assign(out, result)

    def _memory_order(self, x: Tensor, out: Tensor, rounding: str) -> Order | None:
        """The order of axes that spares x a copy, as for a transposed or channels-last tensor."""
        if self.is_dense(x) and (out is None or self.is_dense(out)):
            return None
        layout = self.layout(x)
        if out is not None:
            _layout.check_out(layout, self.layout(out))
        # Draws follow the row-major index.
        order = None if rounding == "stochastic" else _layout.dense_order(layout)
        return None if order == tuple(range(len(layout.shape))) else order

    def _map_in_order(
        self, x: Tensor, out: Tensor, order: Order | None, kernel: Callable[[Any, Any], None]
    ) -> Tensor:
        if order is None:
            return self._map(x, out, kernel)
        moved = None if out is None else self.permute(out, order)
        result = self._map(self.permute(x, order), moved, kernel)
        return self.permute(result, _layout.inverse(order)) if out is None else out

    def _plan(
        self, x: Tensor, scheme: Scheme, given: Scales, out: Tensor
    ) -> tuple[Order | None, _core.Scheme, tuple[Any, ...]]:
        """The order of axes to run in, with the scheme and the scales as they are in that order."""
        order = self._memory_order(x, out, scheme.rounding)
        moved = None if order is None else _layout.reorder_scheme(scheme, order)
        if order is None or moved is None:
            return None, scheme._native, self._lend_all(given)
        if scheme.block is not None:
            per_block = (None if each is None else self.permute(each, order) for each in given[:3])
            given = Scales._make((*per_block, given.tensor_scale))
        return order, moved._native, self._lend_all(given)

    def run_cast(
        self,
        x: Tensor,
        format: _core.Format,
        rounding: str,
        saturate: bool,
        random: Random,
        out: Tensor,
    ) -> Tensor:
        draws, queue = self._lend_random(random), self.queue(x)

        def kernel(source: Any, target: Any) -> None:
            _core.cast(source, format, rounding, saturate, draws, target, queue)

        return self._map_in_order(x, out, self._memory_order(x, out, rounding), kernel)

    def run_fake_quantize(
        self,
        x: Tensor,
        scheme: Scheme,
        given: Scales,
        random: Random,
        out: Tensor,
        keep_non_finite: bool = False,
    ) -> Tensor:
        order, native, scales = self._plan(x, scheme, given, out)
        draws, queue = self._lend_random(random), self.queue(x)

        def kernel(source: Any, target: Any) -> None:
            _core.fake_quantize(source, native, scales, draws, keep_non_finite, target, queue)

        return self._map_in_order(x, out, order, kernel)

    def run_clipped_gradient(
        self, x: Tensor, out_grad: Tensor, scheme: Scheme, given: Scales, random: Random
    ) -> Tensor:
        order, native, scales = self._plan(x, scheme, given, None)
        upstream = self.dense(out_grad if order is None else self.permute(out_grad, order))
        draws, queue = self._lend_random(random), self.queue(x)

        def kernel(source: Any, target: Any) -> None:
            _core.clipped_gradient(
                source, self.lend(upstream), native, scales, draws, target, queue
            )

        return self._map_in_order(x, None, order, kernel)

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
        order, native, scales = self._plan(x, scheme, given, None)
        upstream = self.dense(out_grad if order is None else self.permute(out_grad, order))
        draws, queue = self._lend_random(random), self.queue(x)
        shape = tuple(native.scale_shape(upstream.shape))
        dtype = scale_dtype(self.dtype_name(x.dtype))
        grads = [None if each is None else self.empty(shape, dtype, x) for each in given[:3]]
        sums = self._lend_all(Scales(*grads))

        def kernel(source: Any, target: Any) -> None:
            _core.learned_gradient(
                source, self.lend(upstream), native, scales, draws, clipped, target, sums, queue
            )

        x_grad = self._map_in_order(x, None, order, kernel)
        if order is not None and scheme.block is not None:
            back = _layout.inverse(order)
            grads = [
                None if each is None else self.dense(self.permute(each, back)) for each in grads
            ]
        return x_grad, grads[1] if given.scale is None else grads[0], grads[2]

    def quantize(
        self, x: Tensor, scheme: Scheme, given: Scales, random: Random
    ) -> tuple[Tensor, Scales]:
        dtype = scale_dtype(self.dtype_name(x.dtype))
        shapes = used_shapes(scheme, x.shape, given)
        used = Scales._make(
            None if shape is None else self.empty(shape, dtype, x) for shape in shapes
        )
        codes = self.empty(x.shape, scheme._native.format.code_dtype, x)
        _core.quantize(
            self.lend(self.dense(x)),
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
        return codes, used

    def dequantize(self, codes: Tensor, scheme: Scheme, scales: Scales, dtype: Any) -> Tensor:
        lent, queue = self._lend_all(scales), self.queue(codes)
        source = self.lend(self.dense(codes))
        out = self.empty(codes.shape, dtype, codes)
        if self.is_dense(out):
            _core.dequantize(source, scheme._native, lent, self.lend(out), queue)
            return out
        return self.assign(out, self.dequantize(codes, scheme, scales, self.dtype_name(dtype)))
