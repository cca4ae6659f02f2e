"""The rules of transformers' layers, which need no import of it."""

import sys
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from .._layers.site import Site
from .._model.experts import DOWN_INPUT, expert_sites
from .._model.products import products
from .._model.rules import INNER_INPUT, Coverage, own_class
from . import _compat
from ._prepare import MODELS, TORCH


def _classes(*names: str) -> list[str]:
    return [f"transformers.models.{each.split('.')[0]}.modeling_{each}" for each in names]


def run_experts(layer: Any, *args: Any, **kwargs: Any) -> Any:
    if (quantizer := layer.down_input_quantizer) is None:
        return layer._plain.forward(layer, *args, **kwargs)
    moe = sys.modules["transformers.integrations.moe"]
    _compat.follow_gate(layer, quantizer)
    # Only these two compute all that the down projection takes in one call, which we can follow.
    weight = layer.down_proj
    is_aligned = not any(n * weight.element_size() % 16 for n in weight.shape[1:])
    can_group = is_aligned and weight.dtype != torch.float64
    wants_batches = _compat.experts_implementation(layer) == "batched_mm"
    if can_group and not wants_batches:
        return moe.grouped_mm_experts_forward(layer, *args, **kwargs)
    return moe.batched_mm_experts_forward(layer, *args, **kwargs)


def _interchangeable(layer: Any) -> Coverage:
    """Experts that have transformers' several implementations."""
    axes = ("expert", "in", "out") if layer.is_transposed else ("expert", "out", "in")
    inner, width = (layer.down_proj.shape[axes.index(each)] for each in ("in", "out"))
    names = "gate_up_proj" if layer.has_gate else "up_proj", "down_proj"
    sites = [Site.input(0, -1, width), *(Site.weight(name, axes) for name in names)]
    down = replace(DOWN_INPUT, channels=inner, obstacle=None)
    return Coverage([*sites, down, Site.gradient(-1, width)], run_experts)


def _multiplied(layer: Any) -> list[Site]:
    """The matrices that its code multiplies. Tables of positions and segments are no weights."""
    kind, own = own_class(TORCH, layer), TORCH.own_parameters(layer)
    ranks = {name: each.ndim for name, each in own.items() if "embed" not in name}
    if not kind.__module__.startswith("transformers.") or {2, 3}.isdisjoint(ranks.values()):
        return []
    return [
        Site.weight(name, ("expert", *axes)[-ranks[name] :])
        for name, axes in products(kind).items()
        if ranks.get(name) in (2, 3)
    ]


def _any(layer: Any) -> Coverage | list[Site] | None:
    if {"has_gate", "has_bias", "is_transposed"} <= vars(layer).keys():
        # A subclass may have a forward of its own, which no implementation can stand in for.
        is_stock = hasattr(own_class(TORCH, layer).forward, "__wrapped__")
        if is_stock and getattr(getattr(layer, "down_proj", None), "ndim", 0) == 3:
            return _interchangeable(layer)
        return expert_sites(TORCH, layer, not layer.is_transposed)
    if found := expert_sites(TORCH, layer):
        return found
    return [INNER_INPUT, *weights] if (weights := _multiplied(layer)) else None


def run_batched(layer: Any, hidden_states: Tensor) -> Any:
    """Llama 4 gives every expert an equal share of the rows."""
    if layer.down_input_quantizer is None:
        return layer._plain.forward(layer, hidden_states)
    shares = hidden_states.reshape(layer.num_experts, -1, layer.hidden_size)
    gate, up = (shares @ layer.gate_up_proj).chunk(2, -1)
    inside = layer.down_input_quantizer(layer.act_fn(gate) * up)
    return (inside @ layer.down_proj).flatten(0, 1)


def _batched(layer: Any) -> Coverage:
    _, inner, width = layer.down_proj.shape
    weights = [Site.weight(name, ("expert", "in", "out")) for name in ("gate_up_proj", "down_proj")]
    down = replace(DOWN_INPUT, channels=inner, obstacle=None)
    sites = [Site.input(0, -1, width), *weights, down, Site.gradient(-1, width)]
    return Coverage(sites, run_batched)


def _dbrx_experts(layer: Any) -> Coverage:
    sites = [Site.input(0, -1, layer.hidden_size), Site("sublayer", "mlp"), DOWN_INPUT]
    return Coverage(sites, serves=[layer.mlp])


def _dbrx_weights(layer: Any) -> list[Site]:
    """Each is one matrix, in which the experts lie one below the other."""
    axes = {"w1": ("out", "in"), "v1": ("out", "in"), "w2": ("in", "out")}
    return [Site.weight(*each) for each in axes.items()]


def _features_last(layer: Any) -> list[Site]:
    """Whatever its stock class takes, and whatever it returns."""
    geometry = replace(TORCH.geometry(layer), channel_axis=-1)
    return [geometry.site("input"), geometry.site("weight")]


MODELS.rules.add(_any, nn.Module, any_forward=True)
MODELS.rules.add(_batched, *_classes("llama4.Llama4TextExperts"))
MODELS.rules.add(_dbrx_experts, *_classes("dbrx.DbrxExperts"))
MODELS.rules.add(_dbrx_weights, *_classes("dbrx.DbrxExpertGLU"))
# Its argument may be indices.
MODELS.rules.add(
    lambda layer: [INNER_INPUT, TORCH.geometry(layer).site("weight")],
    *_classes("ovis2_5.Ovis2_5VisualEmbeddingProjection"),
)
# These have a forward of their own, which multiplies the first argument by the weight as it is.
MODELS.rules.add(
    lambda layer: TORCH.geometry(layer).sites(),
    *_classes(
        "dory.DoryLMHead",
        "ergo.ErgoLinearWithFP32Output",
        "falcon.FalconLinear",
        "gemma4.Gemma4AudioCausalConv1d",
        "moonshine_streaming.MoonshineStreamingCausalConv1d",
        "muse_spark.MuseSparkAudioCausalConv1d",
        "nemotron_asr_streaming.NemotronAsrStreamingEncoderCausalConv1d",
        "nemotron_asr_streaming.NemotronAsrStreamingEncoderCausalConv2D",
        "perceiver.Conv2dSamePadding",
        "voxtral_realtime.VoxtralRealtimeCausalConv1d",
    ),
)
MODELS.rules.add(
    _features_last,
    *_classes(
        "cohere_asr_v2.CohereAsrV2EncoderCTCHead",
        "deepseek_v4.DeepseekV4GroupedLinear",
        "idefics.IdeficsDecoupledLinear",
        "lasr.LasrEncoderCTCHead",
        "llama4.Llama4Router",
        "parakeet.ParakeetEncoderCTCHead",
        "phimoe.PhimoeTopKRouter",
    ),
)
