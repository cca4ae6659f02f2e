"""What the tensors of a checkpoint are to `prepare`, as far as their names and shapes tell."""

import functools
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from .._io.entries import Entry
from .._layers.site import Geometry, Site

# The layer's name, with its dot. The variants are those of pruning, weight norm and static graphs.
_WEIGHT = re.compile(
    r"(.*?)(parametrizations\.weight\.original1?|weight(_orig|_v)?|(?<=\.)w_0)", re.DOTALL
)
_KERNEL = re.compile(r"(^|\.)(w\d*|[^.]*conv[^.]*)$")
_QUANTIZER = re.compile(r"_quant(iz)?er\.[^.]+$|(^|\.)_extra_state$")
_EMBEDDING = re.compile(r"(emb(ed(dings?)?)?(_tokens|_positions)?|wte|wpe|shared)(_\d+)?\.(w_0)?$")
_TRANSPOSED = re.compile(r"deconv|conv_?(\dd)?_?t(r|ranspose)?(\b|\d|_)|transposed?_?conv", re.I)
# GPT-2's Conv1D layers, which other models have as ordinary linear layers.
_CONV1D = re.compile(r"(c_attn|q_attn|c_fc|c_proj)\.$")


class Source(NamedTuple):
    entry: Entry
    # None unless it is a layer's weight.
    site: Site | None = None
    for_paddle: bool = False


def _times_scales(codes: Entry, scales: Entry) -> np.ndarray:
    """One scale serves the tensor, a row or a tile. Tiles at the edge may be smaller."""
    values, factors = codes.load().astype(np.float32), scales.load().astype(np.float32)
    factors = factors.reshape(factors.shape + (1,) * (values.ndim - factors.ndim))
    for axis, length in enumerate(codes.shape):
        if (count := int(factors.shape[axis])) > 1:
            # Their number does not fix their length, which is a power of two if it can be.
            usual = 1 << (-(-length // count) - 1).bit_length()
            tile = usual if -(-length // usual) == count else -(-length // count)
            factors = factors.take(np.arange(length) // tile, axis)
    values *= factors
    return values


def _with_scales(entries: Sequence[Entry], named: Mapping[str, Entry]) -> list[Entry]:
    """A float8 weight means nothing without the scales that were saved beside it."""
    changed = {}
    for entry in entries:
        scales = named.get(entry.name + "_scale") or named.get(entry.name + "_scale_inv")
        if not (scales and entry.dtype.startswith("float8_")):
            continue
        fits = len(scales.shape) <= len(entry.shape) and "float" in scales.dtype
        if fits and all(0 < a <= b for a, b in zip(scales.shape, entry.shape, strict=False)):
            changed[entry] = entry._replace(load=functools.partial(_times_scales, entry, scales))
            changed[scales] = scales._replace(obstacle=f"applied to {entry.name}")
        else:
            changed[entry] = entry._replace(obstacle=f"{scales.name} does not fit it")
    return [changed.get(each, each) for each in entries]


def _is_quantizer_state(name: str, named: Mapping[str, Entry]) -> bool:
    layer = name[: name.rfind(".") + 1]
    has_state = all(layer + each in named for each in ("range", "count", "history"))
    return has_state or bool(_QUANTIZER.search(name))


class _Weight(NamedTuple):
    entry: Entry
    layer: str
    # The length of its bias, or 0.
    outputs: int

    @property
    def kind(self) -> str:
        """The name that says the most about its layer."""
        own = self.entry.paddle_name or ""
        return own if own.startswith(("linear_", "conv", "embedding_")) else self.layer

    def is_out_first(self) -> bool | None:
        """None if its bias does not tell."""
        rows, columns = self.entry.shape[:2]
        if self.outputs == rows != columns:
            return True
        groups, rest = divmod(self.outputs, columns)
        could_be_last = groups == 1 or (groups > 1 and len(self.entry.shape) > 2)
        return False if could_be_last and not rest and self.outputs != rows else None


def _weight(entry: Entry, named: Mapping[str, Entry]) -> _Weight | None:
    if len(entry.shape) < 2 or entry.reason_to_skip():
        return None
    if found := _WEIGHT.fullmatch(entry.name):
        bias = named.get(found[1] + "bias") or named.get(found[1] + "b_0")
        return _Weight(entry, found[1], bias.shape[0] if bias and len(bias.shape) == 1 else 0)
    is_kernel = len(entry.shape) > 3 and _KERNEL.search(entry.name)
    is_paddles = re.match(r"(linear|conv)\w+\.w_", entry.paddle_name or "")
    return _Weight(entry, entry.name, 0) if is_kernel or is_paddles else None


def _site(weight: _Weight, is_in_first: bool) -> Site:
    """`is_in_first` is for a linear layer whose own bias does not tell."""
    shape, out_first, groups = weight.entry.shape, weight.is_out_first(), None
    if len(shape) == 2:
        if out_first is None:
            out_first = not is_in_first or bool(_EMBEDDING.search(weight.kind))
    else:
        # By its bias, a grouped transposed convolution with as many outputs as inputs is ordinary.
        if out_first is None or (out_first and weight.outputs % shape[1] == 0):
            out_first = not _TRANSPOSED.search(weight.kind)
        groups = weight.outputs // shape[1] or (shape[0] if shape[1] == 1 else 1)
        groups = 1 if shape[0] % groups else groups
    return Geometry(-1, 0, 0, out_first, groups).site("weight")


def identify(entries: Sequence[Entry]) -> list[Source]:
    named = {each.name: each for each in entries}
    entries = [
        each._replace(obstacle="a quantizer's or other extra state")
        if _is_quantizer_state(each.name, named)
        else each
        for each in _with_scales(entries, named)
    ]
    weights = [_weight(each, named) for each in entries]
    votes = Counter(
        (bool(_CONV1D.search(each.layer)), each.is_out_first())
        for each in weights
        if each and len(each.entry.shape) == 2
    )
    # A safetensors file does not say who wrote it, but Paddle's linear weights are (in, out).
    looks_like_paddle = votes[False, False] > votes[False, True] or any(
        name.endswith("._variance") for name in named
    )
    sources = []
    for entry, weight in zip(entries, weights, strict=True):
        if weight is None:
            sources.append(Source(entry))
            continue
        for_paddle = looks_like_paddle or entry.paddle_name is not None
        is_conv1d = bool(_CONV1D.search(weight.layer)) and votes[True, False] > votes[True, True]
        sources.append(Source(entry, _site(weight, for_paddle or is_conv1d), for_paddle))
    return sources
