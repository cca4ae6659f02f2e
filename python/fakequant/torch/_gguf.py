"""One file for llama.cpp and Ollama."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import gguf
import numpy as np

from .._export.gguf_blocks import blocks
from .._export.gguf_tokenizer import Vocabulary
from .._export.unrounding import same_codes
from .._tensors.arrays import Array, to_array
from ._checkpoints import float_entries
from ._served import Job

# By transformers' name for it.
_ARCHITECTURES = {
    "llama": gguf.MODEL_ARCH.LLAMA,
    "mistral": gguf.MODEL_ARCH.LLAMA,
    "qwen2": gguf.MODEL_ARCH.QWEN2,
    "qwen3": gguf.MODEL_ARCH.QWEN3,
}
_FLOATS = {"float32": "F32", "float16": "F16", "bfloat16": "BF16"}
_HEAD, _EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"


def check(model: Any, tokenizer: Any = None) -> None:
    """Raises ValueError if llama.cpp would compute something else."""
    config, kind = model.config, type(model).__name__
    is_llama, rope = (
        _ARCHITECTURES[config.model_type] == gguf.MODEL_ARCH.LLAMA,
        config.rope_parameters,
    )
    oddities = {
        f"the activation {config.hidden_act}": config.hidden_act != "silu",
        f"{rope['rope_type']} rotary scaling": rope["rope_type"]
        not in ("default", *("llama3", "linear") * is_llama),
        "a partial rotary embedding": rope.get("partial_rotary_factor", 1) != 1,
        "a sliding window": not is_llama and config.sliding_window is not None,
        "attention biases": kind.startswith("Qwen3") and config.attention_bias,
        "heads of their own width": kind.startswith("Qwen2")
        and _head_width(model) * config.num_attention_heads != config.hidden_size,
    }
    for name in (name for name, has_it in oddities.items() if has_it):
        raise ValueError(f"gguf does not cover a {kind} with {name}")
    if tokenizer is not None:
        Vocabulary(tokenizer)


def _head_width(model: Any) -> int:
    return int(model.model.layers[0].self_attn.head_dim)


def _describe(writer: gguf.GGUFWriter, model: Any) -> None:
    config, width = model.config, _head_width(model)
    # llama.cpp has no sliding window for this architecture, so it is right only within one.
    window = getattr(config, "sliding_window", None) or config.max_position_embeddings
    writer.add_context_length(min(config.max_position_embeddings, window))
    writer.add_vocab_size(config.vocab_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(width)
    writer.add_value_length(width)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_dimension_count(width)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)


def _frequency_factors(model: Any) -> Array:
    """What llama.cpp divides each rotary frequency by. The model's own may have been cast."""
    width, rotary = _head_width(model), type(model.model.rotary_emb)(model.config)
    plain = float(model.config.rope_parameters["rope_theta"]) ** (-np.arange(0, width, 2) / width)
    factors: Array = (plain / to_array("it", rotary.inv_freq)).astype(np.float32)
    return factors


def _tensors(job: Job) -> Iterator[tuple[str, str, Array]]:
    """Each with its name in the model and its type, as rows."""
    model, sites = job.model, {name: own[0] for name, own in job.sites.items()}
    floats = float_entries(job)
    if model.lm_head.weight is model.model.embed_tokens.weight:
        if _HEAD in floats and _EMBEDDING in floats:
            del floats[_HEAD]
        elif {_HEAD, _EMBEDDING} <= sites.keys() and same_codes(
            *(sites[each].codes().quantized for each in (_HEAD, _EMBEDDING))
        ):
            del sites[_HEAD]
    for name, tensor in floats.items():
        values = to_array(name, tensor)
        if values.ndim == 1 or values.dtype.name not in _FLOATS:
            values = values.astype(np.float32)
        kind = _FLOATS[values.dtype.name]
        yield name, kind, values.view(np.uint8) if kind == "BF16" else values
    for name, site in sites.items():
        with site.naming():
            yield name, *blocks(site.codes().quantized)


def _stored(job: Job) -> Iterator[tuple[str, str, Array]]:
    """The same, as the file has them."""
    model = job.model
    architecture, width = _ARCHITECTURES[model.config.model_type], _head_width(model)
    names = gguf.get_tensor_name_map(architecture, model.config.num_hidden_layers)
    if model.config.rope_parameters["rope_type"] != "default":
        yield "rope_freqs.weight", "F32", _frequency_factors(model)
    for name, kind, rows in _tensors(job):
        if architecture == gguf.MODEL_ARCH.LLAMA and name.split(".")[-2] in ("q_proj", "k_proj"):
            # It rotates neighbouring channels, where transformers pairs the halves of a head.
            rows = (
                rows.reshape(-1, 2, width // 2, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)
            )
        if (own := names.get_name(name, (".weight", ".bias"))) is None:
            raise ValueError(f"gguf has no place for {name}")
        yield own, kind, np.ascontiguousarray(rows)


def write(job: Job) -> None:
    model = job.model
    check(model)
    if job.tokenizer is None:
        raise ValueError("a GGUF file holds its tokenizer, and the model has none: pass tokenizer=")
    architecture = _ARCHITECTURES[model.config.model_type]
    writer = gguf.GGUFWriter(job.path, gguf.MODEL_ARCH_NAMES[architecture])
    _describe(writer, model)
    ends = [e for e in np.ravel(model.generation_config.eos_token_id).tolist() if e is not None]
    Vocabulary(job.tokenizer).add_to(writer, model.config.vocab_size, ends)
    kinds: Counter[str] = Counter()
    # Each is made twice, since keeping all until the header is written would add half to the model.
    for name, kind, rows in _stored(job):
        own = gguf.GGMLQuantizationType[kind]
        writer.add_tensor_info(name, rows.shape, rows.dtype, rows.nbytes, own)
        kinds[kind] += rows.ndim > 1
    usual = kinds.most_common(1)[0][0]
    label = {"F32": "ALL_F32", "MXFP4": "MOSTLY_MXFP4_MOE"}.get(usual, f"MOSTLY_{usual}")
    writer.add_file_type(gguf.LlamaFileType[label])
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for *_, rows in _stored(job):
            writer.write_tensor_data(rows)
    finally:
        writer.close()
