"""What each engine takes that loads a model's weights as codes. It needs no graph."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from .._formats import IntFormat
from .._scheme import Scheme

_FLOAT8 = "float8_e4m3fn"
_PLAIN_SCALES = ("float32", "bfloat16", "float16")


def _integers(*layouts: str) -> tuple[str, ...]:
    sides = ("", ",symmetric=false")
    return tuple(f"int{n}:{each}{side}" for n in (4, 8) for each in layouts for side in sides)


def _kind(scheme: Scheme, role: str) -> tuple[object, ...]:
    """What a file records of it. How its scales were chosen is no part of that."""
    format, axis, block = scheme.format, scheme.axis, scheme.block
    if isinstance(format, IntFormat) and not scheme.symmetric:
        format = replace(format, signed=True)
    if isinstance(block, int) and axis in ("in", -1, 1 if role == "weight" else -1):
        axis = None
    if role == "weight" and (axis, block) in ((0, None), (None, -1)):
        axis, block = "out", None
    scales = "plain" if scheme.scale_format in _PLAIN_SCALES else scheme.scale_format
    is_paddles = scheme.arithmetic == "paddle"
    return format, axis, block, scheme.symmetric, scales, scheme._has_two_levels, is_paddles


def _distance(first: Scheme, second: Scheme) -> tuple[float, ...]:
    def size(scheme: Scheme) -> float:
        block = scheme.block if isinstance(scheme.block, int) and scheme.block > 0 else None
        return math.log2(block or (2**12 if scheme.axis or scheme.block else 2**20))

    ours, theirs = first._native.format, second._native.format
    kinds = (ours.is_integer != theirs.is_integer) + (ours.is_code_book != theirs.is_code_book)
    bits = abs(ours.bits - theirs.bits)
    return bits, kinds, abs(size(first) - size(second)), first.symmetric != second.symmetric


@dataclass(frozen=True)
class Server:
    name: str
    # The schemes of weights, the usual one first.
    weights: Sequence[str]
    # By a weight's scheme, those that its layer's input may have.
    inputs: Mapping[str, Sequence[str]] = field(default_factory=dict)
    # What `include` may add, with its schemes. The first of an embedding is there by default.
    extras: Mapping[str, Sequence[str]] = field(default_factory=dict)
    # Siblings that the engine runs as one matrix, under one tensor scale or input range.
    fused: Sequence[Sequence[str]] = ()
    # "fixed" if a scheme's scales are in its own format, or else where they take the model's dtype.
    scales: str = "fixed"
    has_negative_scales: bool = True
    # The classes whose weights it takes, by name.
    layers: Sequence[str] = ("Linear",)
    # What their number of outputs must be a multiple of.
    outputs: int = 1
    takes_experts: bool = False
    takes_head: bool = False
    needs_transformers: bool = True
    # Whether `from_pretrained` loads its files, and whether packed codes then have another name.
    is_pretrained: bool = False
    renames_packed: bool = False
    # The classes of the models that it has, if not all.
    models: Sequence[str] = ()

    def scheme(self, scheme: Scheme, role: str, known: Sequence[str], dtype: str) -> Scheme:
        """The user's, as the engine computes it. Raises ValueError unless it is one of `known`."""
        schemes = [Scheme(each) for each in known]
        match = next((each for each in schemes if _kind(each, role) == _kind(scheme, role)), None)
        wanted = dtype if self.scales == "model" else match and match.scale_format
        if match is not None and match.scale_format not in _PLAIN_SCALES:
            if role != "weight" and match.scale_format == "float8_e8m0fnu":
                return replace(scheme, scale_rule="even")
            return replace(scheme, second_level="power_of_two" if match._has_two_levels else None)
        fits = wanted == "float32" or scheme.scale_format in ("float32", wanted)
        if (
            match is None
            or not fits
            or (scheme.scale_rule == "signed" and not self.has_negative_scales)
        ):
            nearest = min(schemes, key=lambda each: _distance(scheme, each), default=None)
            what = {"weight": "weights", "input": "these layers' inputs"}.get(role, role)
            advice = f"The nearest that it has is '{nearest}'." if nearest else "Leave it out."
            raise ValueError(f"{self.name} has no scheme '{scheme}' for {what}. {advice}")
        if role != "weight":
            # The engine finds these scales itself.
            is_integer = isinstance(scheme.format, IntFormat)
            scheme = replace(scheme, scale_rule="full" if is_integer else None, arithmetic=None)
        return (
            replace(scheme, scale_format=str(wanted))
            if scheme.scale_format == "float32"
            else scheme
        )

    def inputs_for(self, weight: Scheme) -> Sequence[str]:
        kinds = {_kind(Scheme(each), "weight"): own for each, own in self.inputs.items()}
        return kinds.get(_kind(weight, "weight"), ())


_INT8_INPUTS = ("int8:block=-1", "int8")
_FLOAT8_INPUTS = (f"{_FLOAT8}:block=-1", _FLOAT8)
_GGUF = ("q4_0", "q8_0", "iq4_nl", "mxfp4")
_ALL = (
    Server(
        "compressed-tensors",
        (
            *_integers("block=128", "block=64", "block=32", "axis=out"),
            *("int8", f"{_FLOAT8}:axis=out", _FLOAT8, f"{_FLOAT8}:block=128x128", "nvfp4", "mxfp4"),
        ),
        inputs={
            **dict.fromkeys(("int8:axis=out", "int8"), _INT8_INPUTS),
            **dict.fromkeys((f"{_FLOAT8}:axis=out", _FLOAT8), _FLOAT8_INPUTS),
            f"{_FLOAT8}:block=128x128": (f"{_FLOAT8}:block=128",),
            "nvfp4": ("nvfp4",),
            "mxfp4": ("mxfp4",),
        },
        extras={"kv_cache": (_FLOAT8,)},
        fused=(
            *(("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"), ("w1", "w3")),
            ("q_a_proj", "kv_a_proj_with_mqa"),
        ),
        scales="model",
        # They corrupt one of vLLM's kernels.
        has_negative_scales=False,
        takes_experts=True,
        is_pretrained=True,
        renames_packed=True,
    ),
    Server(
        "gguf",
        _GGUF,
        extras={"embedding": ("q8_0", *_GGUF)},
        takes_head=True,
        models=[f"{each}ForCausalLM" for each in ("Llama", "Mistral", "Qwen2", "Qwen3")],
    ),
    # Its kernel for AVX512-BF16 takes 32 rows at a time.
    Server("bitsandbytes", ("nf4",), layers=("Linear", "Conv1D"), outputs=32, is_pretrained=True),
    Server(
        "onnxruntime",
        _integers(*(f"block={n}" for n in (32, 16, 64, 128, 256))),
        layers=("Linear", "Conv1D"),
        takes_head=True,
        needs_transformers=False,
    ),
)
SERVERS = {each.name: each for each in _ALL}
