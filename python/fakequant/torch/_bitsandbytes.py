"""NF4 for bitsandbytes."""

import torch
from bitsandbytes.functional import QuantState, get_4bit_type
from torch import Tensor
from transformers import BitsAndBytesConfig

from .._io import bits
from . import _checkpoints, _compat
from ._served import Job


def write(job: Job) -> None:
    entries: dict[str, Tensor] = {}
    for name, (site,) in job.sites.items():
        with site.naming():
            q = site.matrix()
        # It has the first of two codes in the high half of a byte.
        stream = bits.pack(q.codes.reshape(-1, 2)[:, ::-1], q.scheme._native.format)
        codes = _compat.checkpoint_entries(job.model, {name: torch.from_numpy(stream)[:, None]})
        (key,) = codes
        state = QuantState(
            torch.from_numpy(q.scale).flatten(),
            torch.Size(q.codes.shape),
            get_4bit_type("nf4", device="cpu"),
            q.scheme.block,
            "nf4",
            getattr(torch, q.dtype.name),
        )
        entries |= codes | {f"{key}.{k}": each for k, each in state.as_dict(packed=True).items()}
    config = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_compute_dtype=job.model.dtype,
        llm_int8_skip_modules=_checkpoints.float_layers(job),
    )
    _checkpoints.save(job, entries, config.to_dict())
