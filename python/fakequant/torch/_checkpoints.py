"""A folder of transformers in which some weights are codes."""

from typing import Any

from safetensors import SafetensorError
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from . import _compat
from ._loading import rearranged
from ._served import Job
from ._transformers import QUANTIZER_ENTRY, add_to_json


def float_entries(job: Job) -> dict[str, Tensor]:
    """Under the model's own names."""
    state = job.model.state_dict().items()
    return {k: each for k, each in state if k not in job.sites and not QUANTIZER_ENTRY.search(k)}


def float_layers(job: Job) -> list[str]:
    """The linear layers that a loader would otherwise expect codes for."""
    kinds = nn.Linear, Conv1D
    linear = (name for name, each in job.model.named_modules() if isinstance(each, kinds))
    return [name for name in linear if f"{name}.weight" not in job.sites]


def save(job: Job, entries: dict[str, Tensor], config: dict[str, Any]) -> None:
    """`entries` are under the file's names already, and the model's float tensors join them."""
    model, floats = job.model, float_entries(job)
    # In a quantized file, transformers takes experts or filters that lie apart for codes.
    apart = rearranged(model)
    stacks = {
        name: floats.pop(name) for name in list(floats) if name in apart and floats[name].ndim == 3
    }
    entries = _compat.checkpoint_entries(model, floats) | stacks | entries
    try:
        save_pretrained = type(model).save_pretrained
        save_pretrained(model, job.path.parent, state_dict=entries, save_original_format=False)
    except SafetensorError as error:
        raise OSError(str(error)) from None
    add_to_json(job.path, "quantization_config", config)
