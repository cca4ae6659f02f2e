"""A model with weights in blocks as ONNX. A language model takes and gives its cache."""

from typing import Any

import torch
from torch import Tensor, nn

from .._model.examples import arguments
from ._export import export_onnx
from ._prepare import TORCH
from ._served import Job


class _WithCache(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor, position_ids: Tensor, past: list[Tensor]
    ) -> tuple[Tensor, ...]:
        from transformers import DynamicCache

        cache: Any = DynamicCache()
        for index in range(len(past) // 2):
            cache.update(past[2 * index], past[2 * index + 1], index)
        result = self.model(
            input_ids,
            attention_mask=attention_mask,
            position_ids=position_ids,
            past_key_values=cache,
            use_cache=True,
        )
        return result.logits, *(each for own in cache.layers for each in (own.keys, own.values))


def _write_decoder(job: Job) -> None:
    model, device = job.model, job.model.device
    ids = torch.zeros(2, 8, dtype=torch.int64, device=device)
    with torch.no_grad():
        layers = getattr(model(ids[:, :5], use_cache=True).get("past_key_values"), "layers", ())
    past = [getattr(own, key, None) for own in layers for key in ("keys", "values")]
    if not past or any(each is None for each in past):
        raise ValueError(f"{type(model).__name__} keeps no plain keys and values; pass example=")
    batch, new, old = (torch.export.Dim.DYNAMIC for _ in range(3))
    names = [f"{n}.{kind}" for n in range(len(layers)) for kind in ("key", "value")]
    positions = torch.arange(5, 8, device=device).repeat(2, 1)
    export_onnx(
        _WithCache(model),
        (ids[:, 5:], torch.ones_like(ids), positions, past),
        job.path,
        dynamic_shapes=(*[{0: batch, 1: new}] * 3, [{0: batch, 2: old}] * len(past)),
        input_names=["input_ids", "attention_mask", "position_ids"]
        + [f"past_key_values.{each}" for each in names],
        output_names=["logits", *(f"present.{each}" for each in names)],
    )


def write(job: Job) -> None:
    model = job.model
    if job.example is not None:
        args, kwargs = arguments(TORCH, model, job.example)
        export_onnx(model, args, job.path, kwargs=kwargs, **job.options)
    elif hasattr(model, "generate") and not (model.config.is_encoder_decoder or job.options):
        _write_decoder(job)
    else:
        raise ValueError("export needs example=, for any model but a causal one of transformers")
