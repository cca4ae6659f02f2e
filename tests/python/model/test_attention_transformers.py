"""Attention of transformers and timm, against a function that is written out and plugged in."""

import copy

import fakequant as fq
import fakequant.torch as fqt
import pytest
import torch
import transformers
from torch.testing import assert_close
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoModelForSeq2SeqLM
from transformers.masking_utils import eager_mask

BLOCKS = "int4:block=2"
SIZES = {"vocab_size": 32, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4}
GROUPED = {**SIZES, "intermediate_size": 8, "num_key_value_heads": 2, "head_dim": 4}
MODELS = {
    "llama": (AutoModelForCausalLM, GROUPED),
    "gemma2": (AutoModelForCausalLM, {**GROUPED, "sliding_window": 3}),
    "gpt2": (AutoModelForCausalLM, SIZES),
    "bert": (AutoModel, {**SIZES, "intermediate_size": 8}),
    "t5": (
        AutoModelForSeq2SeqLM,
        {**SIZES, "d_kv": 4, "d_ff": 8, "num_decoder_layers": 2, "decoder_start_token_id": 0},
    ),
}
TOKENS = torch.tensor([[5, 9, 3, 7, 4], [0, 0, 8, 6, 11]])
INPUTS = {"input_ids": TOKENS, "attention_mask": (TOKENS > 0).long()}


def rounded(x, axis=-1):
    return fq.fake_quantize(x, f"{BLOCKS},axis={axis}")


def by_hand(module, q, k, v, mask, scaling, softcap=None, position_bias=None, **_):
    k, v = (each.repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (k, v))
    scores = rounded(q) @ rounded(k).mT * scaling
    scores = scores if softcap is None else (scores / softcap).tanh() * softcap
    scores = sum((each for each in (position_bias, mask) if each is not None), scores)
    return (rounded(scores.softmax(-1)) @ rounded(v, -2)).transpose(1, 2).contiguous(), None


transformers.AttentionInterface.register("by_hand", by_hand)
transformers.AttentionMaskInterface.register("by_hand", eager_mask)


def build(name, implementation):
    torch.manual_seed(0)
    kind, sizes = MODELS[name]
    config = AutoConfig.for_model(name, **sizes, pad_token_id=0, eos_token_id=None)
    return kind.from_config(config, attn_implementation=implementation).eval()


@pytest.mark.parametrize(
    ("name", "implementation"),
    [(n, i) for n in MODELS for i in ("eager", "sdpa") if (n, i) != ("gemma2", "sdpa")],
)
def test_products(name, implementation):
    model = fqt.prepare(build(name, implementation), include={"attention": BLOCKS})
    inputs = {"input_ids": TOKENS} | ({"decoder_input_ids": TOKENS[:, :3]} if name == "t5" else {})
    assert_close(model(**inputs)[0], build(name, "by_hand")(**inputs)[0])
    assert len(fqt.summary(model).quantized) == 4 * (6 if name == "t5" else 2)


@pytest.mark.parametrize(
    ("name", "implementation", "options"),
    [
        ("llama", "sdpa", {}),
        ("llama", "eager", {"cache_implementation": "static"}),
        ("gemma2", "eager", {"num_beams": 2}),
        ("t5", "sdpa", {"num_beams": 2}),
    ],
)
def test_generation_is_the_same_without_a_cache(name, implementation, options):
    model = build(name, implementation)
    fqt.prepare(model, include={"kv_cache": "int4:axis=1", "attention": "int12:axis=1"})
    fqt.calibrate(model, [INPUTS | {"labels": TOKENS}], progress=False)
    common = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    cached = model.generate(**INPUTS, **common, **options)
    beams = options.get("num_beams", 1)
    uncached = model.generate(**INPUTS, **common, num_beams=beams, use_cache=False)
    assert_close(cached.logits, uncached.logits, atol=1e-4, rtol=1e-3)
    assert not any(n.startswith("encoder") and "cache" in n for n in fqt.summary(model).quantized)


def test_the_cache_holds_rounded_keys_after_the_rotary_step():
    model, caches = build("llama", "sdpa"), [transformers.DynamicCache() for _ in range(2)]
    model(TOKENS, cache=caches[0])
    fqt.prepare(model, include={"kv_cache": BLOCKS})
    for part in TOKENS.split(3, 1):
        model(part, cache=caches[1])
    plain, found = (each.layers[0] for each in caches)
    assert_close((found.keys, found.values), (rounded(plain.keys), rounded(plain.values)))


def test_a_compiled_model_has_no_graph_break():
    model = build("llama", "sdpa")
    del model.model.layers[1]
    fqt.prepare(model, include={"attention": "int8", "kv_cache": "int8"})
    compiled = torch.compile(copy.deepcopy(model), fullgraph=True, backend="eager")
    assert_close(compiled(TOKENS).logits, model(TOKENS).logits)


def test_refusals():
    with pytest.raises(ValueError, match="'kv_cache' applies to no layer"):
        fqt.prepare(build("bert", "sdpa"), activation="int8", include="kv_cache")
    with pytest.raises(ValueError, match=r"layers.0.self_attn: .* by 'by_hand'"):
        fqt.prepare(build("llama", "by_hand"), activation="int8", include="attention")
    model = fqt.prepare(build("llama", "sdpa"), activation="int8", include="attention")
    model.set_attn_implementation("by_hand")
    with pytest.raises(ValueError, match="LlamaAttention computes attention by 'by_hand'"):
        model(TOKENS)
