"""What each engine needs."""

from dataclasses import dataclass, replace

from .. import _checks
from .._formats import IntFormat
from .._layers.settings import Settings
from .._scheme import Scheme


@dataclass(frozen=True)
class Target:
    name: str
    # What `export` writes: "onnx" or "pdmodel".
    container: str
    # The usual schemes.
    weight: str
    activation: str
    has_zero_points: bool = True
    # Whether a mean has the range of what it averages.
    shares_means: bool = False
    # Without VNNI, x86 adds pairs of products in 16 bits, so signed weights must stay within 64.
    signed_weight_bits: int = 7

    def weights(self, settings: Settings, axis: int | None, out_axis: int) -> Settings:
        """The same in every framework, or ValueError. `axis` is the scheme's, from the front."""
        scheme = settings.scheme
        format = scheme.format
        is_int8 = isinstance(format, IntFormat) and format.signed and format.bits <= 8
        is_plain = scheme.symmetric and scheme.block is None and scheme.arithmetic != "paddle"
        if not (is_int8 and is_plain and axis in (None, out_axis)) or scheme._has_two_levels:
            raise ValueError(
                f"{self.name} cannot run the weight scheme '{scheme}'. It takes int2 to int8, "
                f"symmetric, per tensor or with axis=out, such as '{self.weight}'."
            )
        return replace(settings, scheme=replace(scheme, arithmetic=scheme.arithmetic or "divide"))

    def activations(self, settings: Settings | None, is_positive: bool = False) -> Settings:
        """The same. A tensor that is never negative gets all 256 codes."""
        schemes = [Scheme("int8"), *[Scheme("uint8", symmetric=False)] * self.has_zero_points]
        if settings is None or settings.scheme not in schemes:
            raise ValueError(
                f"{self.name} cannot run the activation scheme '{settings and settings.scheme}'. "
                f"It takes {' and '.join(repr(str(each.format)) for each in schemes)}, per tensor."
            )
        if settings.observer == "dynamic":
            raise ValueError(f"{self.name} needs an observer that keeps a range, not 'dynamic'")
        scheme = settings.scheme
        if scheme.symmetric or is_positive:
            scheme = Scheme("uint8" if is_positive else "int8", symmetric=True, arithmetic="divide")
        return replace(settings, scheme=scheme, is_open=False)


_ALL = (
    Target("onnxruntime", "onnx", "int7:axis=out", "uint8"),
    Target("onnxruntime-vnni", "onnx", "int8:axis=out", "uint8", signed_weight_bits=8),
    Target("paddle", "pdmodel", "int8:axis=out", "int8", has_zero_points=False, shares_means=True),
)
TARGETS = {each.name: each for each in _ALL}


def target_named(name: object, containers: tuple[str, ...], others: tuple[str, ...]) -> Target:
    """Among those whose files a framework can write. `others` need no graph."""
    known = [each.name for each in _ALL if each.container in containers]
    if (key := _checks.text("target", name).strip().lower()) not in known:
        names = ", ".join(dict.fromkeys([*known, *others]))
        raise ValueError(f"target must be one of {names} for this model, got {name!r}")
    return TARGETS[key]
