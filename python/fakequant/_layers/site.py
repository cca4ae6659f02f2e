"""A site: a place in a layer where a tensor is rounded."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from .. import _checks

_WEIGHT_AXES = ("out", "in", "expert")


@dataclass(frozen=True)
class Site:
    """A tensor of a layer, as a rule names it: see `register_rule`."""

    # "weight", "input", "output" or "gradient". A "sublayer" is one whose weight the layer reads.
    role: str = "input"
    # Of a weight, its attribute. The quantizer is the sublayer `{name}_quantizer`.
    name: str = "input"
    # Where the axes "in", "out", "expert" and "head" lie, for those that it has.
    axes: Mapping[str, int] = field(default_factory=dict)
    # The length of an input's "in" or an output's "out", if the layer fixes it.
    channels: int | None = None
    # Which argument of `forward` an input is. None if the rule's `run` calls its quantizer.
    position: int | None = None
    # Set for a convolution's weight: 0, or the groups of a transposed convolution.
    transposed_groups: int | None = None
    # What `prepare`'s `include` must hold, for a site that is not rounded by default.
    include: str | None = None
    # Why it stays in float. A weight does only under a scheme that needs to know its axes.
    obstacle: str | None = None
    # An earlier site of the same tensor. If that has the same scheme, this one is not needed.
    unless: str | None = None

    @classmethod
    def weight(cls, name: str, axes: Sequence[str | None], **options: Any) -> "Site":
        """The parameter `name`. `axes` calls each of its axes "out", "in", "expert" or None.

        The layer sums over "in". Each expert gets scales of its own.
        """
        named = {axis: index for index, axis in enumerate(axes) if axis is not None}
        if not named.keys() <= set(_WEIGHT_AXES) or len(named) != sum(map(bool, axes)):
            raise ValueError(
                f"axes must hold each of {_WEIGHT_AXES} at most once, or None, got {axes!r}"
            )
        return cls("weight", _checks.text("name", name), named, **options)

    @classmethod
    def input(
        cls, position: int = 0, axis: int = -1, channels: int | None = None, name: str = ""
    ) -> "Site":
        """The argument of `forward` at `position`, which has `channels` channels on `axis`."""
        position = _checks.integer("position", position, 0, 255)
        name = name or (f"input_{position}" if position else "input")
        return cls("input", name, {"in": axis}, channels, position)

    @classmethod
    def gradient(cls, axis: int = -1, channels: int | None = None) -> "Site":
        """The gradient of the layer's output, or of the first of several."""
        return cls("gradient", "gradient", {"out": axis}, channels)


@dataclass(frozen=True)
class Geometry:
    """How a linear or convolution layer lays out its tensors."""

    # The axis of the channels, in the input and the output.
    channel_axis: int
    in_channels: int
    out_channels: int
    # Whether the weight's axes start (out, in), and not (in, out).
    out_first: bool
    # None for a linear layer.
    groups: int | None = None

    def site(self, role: str) -> Site:
        if role == "input":
            return Site(role, role, {"in": self.channel_axis}, self.in_channels, position=0)
        if role != "weight":
            return Site(role, role, {"out": self.channel_axis}, self.out_channels)
        axes = {"out": 0, "in": 1} if self.out_first else {"in": 0, "out": 1}
        view = None if self.groups is None else 0 if self.out_first else self.groups
        return Site(role, role, axes, transposed_groups=view)

    def sites(self) -> list[Site]:
        return [self.site(role) for role in ("input", "weight", "gradient")]
