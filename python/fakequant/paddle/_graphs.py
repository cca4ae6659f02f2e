"""Keeps static graphs in step with the quantizers that they were built from."""

from .._layers.quantizer import Quantizer


def note_trace(quantizer: Quantizer) -> None:
    """The quantizer is running while a static graph is built."""


def outdate(quantizer: Quantizer) -> None:
    """The quantizer is about to change in a way that its graphs would not follow."""
