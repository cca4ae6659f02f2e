"""Runs Paddle's own fake-quantization operators on our kernels."""

from __future__ import annotations

from .._checks import flag
from ._plugin import compiled


def accelerate(enabled: bool = True) -> None:
    """Replace Paddle's float32 CPU fake-quantization kernels, or with False restore them.

    Experimental. It holds for the whole process, so call it while no other thread runs Paddle. A
    static program that has already run on Paddle's kernels keeps them.

    If any kernel's signature is unexpected, it raises RuntimeError and replaces none. Ordinary data
    gives Paddle's bits, so arguments that its kernels ignore stay ignored, and `dequantize_linear`
    stays wrong in a static graph. Inf, NaN, overflow, subnormals, empty tensors and missing state
    are treated as in `ops`. Paddle still runs gradients, other dtypes, GPUs, arguments that we
    refuse, `quantize_linear` in training, `only_observer`, and the channel operator under
    `is_test`. PaddleSlim 2.6.0 was tried only through its channel-wise quanter.
    """
    compiled.accelerate(flag("enabled", enabled))
