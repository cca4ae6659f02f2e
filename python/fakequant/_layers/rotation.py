"""The block Hadamard transform around a quantizer.

A quantizer rotates, rounds and rotates back, so its layer computes what an engine does that
multiplies the rotated codes. The model's own tensors never change their basis.
"""

from typing import Any, NamedTuple

import numpy as np

from .. import _core
from .._scheme import Scheme
from .._tensors.adapters import Tensor
from .._tensors.arrays import Array


class Rotation(NamedTuple):
    """It is its own inverse, and computes in float32."""

    block: int
    # 1 for the last axis, and 2 for the one before.
    from_end: int

    def check(self) -> "Rotation":
        if self.block < 2 or self.block & (self.block - 1) or self.from_end not in (1, 2):
            raise ValueError(f"its rotation is damaged: {tuple(self)}")
        return self

    def of_array(self, x: Array) -> Array:
        wide = np.ascontiguousarray(x, np.float32)
        _core.hadamard(wide, -self.from_end, self.block, out := np.empty_like(wide))
        return out.astype(x.dtype, copy=False)

    def rounded(self, x: Array, scheme: Scheme) -> Array:
        """There and back, for float32 along the last axis."""
        x = np.ascontiguousarray(x)
        _core.round_rotated(x, self.block, scheme._native, out := np.empty_like(x))
        return out

    def of_tensor(self, wide: Tensor, library: Any) -> Tensor:
        """The functor's bits from a framework's operators, for gradients, traces and GPUs."""
        y = wide if self.from_end == 1 else wide.moveaxis(-2, -1)
        y = y.unflatten(-1, [-1, self.block])
        for _ in range(self.block.bit_length() - 1):
            even, odd = y[..., 0::2], y[..., 1::2]
            y = library.concat([even + odd, even - odd], -1)
        y = (y * float(np.float32(self.block**-0.5))).flatten(-2)
        return y if self.from_end == 1 else y.moveaxis(-1, -2)
