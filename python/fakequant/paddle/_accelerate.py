"""Runs Paddle's own fake-quantization operators on our kernels."""

from __future__ import annotations

from .._checks import flag
from ._plugin import compiled


def accelerate(enabled: bool = True) -> None:
    """Replace Paddle's float32 CPU fake-quantization kernels, or with False restore them.

    Experimental. It holds for the whole process, so call it while no other thread runs Paddle. A
    static program that has already run on Paddle's kernels keeps them.
    """
    compiled.accelerate(flag("enabled", enabled))
