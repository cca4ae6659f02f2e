"""Scales as one value, whatever the scheme."""

from typing import Any, NamedTuple

from .._scheme import Scheme


class Scales(NamedTuple):
    """Tensors of one kind and device, or None. The first three have the scheme's scale shape."""

    scale: Any = None
    range: Any = None
    zero_point: Any = None
    tensor_scale: Any = None

    @staticmethod
    def of(quantized: Any) -> "Scales":
        return Scales(*[getattr(quantized, name) for name in Scales._fields])

    @staticmethod
    def shapes(scheme: Scheme, groups: tuple[int, ...] = ()) -> "Scales":
        """The shape of each that the scheme has, from that of its groups."""
        by_range = scheme.arithmetic == "paddle"
        return Scales(
            None if by_range else groups,
            groups if by_range else None,
            None if scheme.symmetric else groups,
            () if scheme._has_two_levels else None,
        )

    def outermost(self) -> "Scales":
        """Those that can be kept or shared. Under a tensor scale, the rest follow from the data."""
        return self if self.tensor_scale is None else Scales(tensor_scale=self.tensor_scale)

    def given(self) -> dict[str, Any]:
        """Those that are not None, as keywords."""
        return {name: each for name, each in self._asdict().items() if each is not None}
