"""Attention of transformers, against a function that is written out and plugged in."""

import copy
import functools
import pickle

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
SIZES |= {"intermediate_size": 8, "pad_token_id": 0, "eos_token_id": None}
GROUPED = {"num_key_value_heads": 2, "head_dim": 4}
LATENT = {"kv_lora_rank": 6, "q_lora_rank": 6, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4}
T5 = {"d_kv": 4, "d_ff": 8, "num_decoder_layers": 2, "decoder_start_token_id": 0}
MODELS = {
    "llama": (AutoModelForCausalLM, GROUPED),
    "mixtral": (AutoModelForCausalLM, {**GROUPED, "num_local_experts": 2, "sliding_window": 3}),
    "deepseek_v3": (AutoModelForCausalLM, {**LATENT, "v_head_dim": 4, "num_key_value_heads": 4}),
    "gpt2": (AutoModelForCausalLM, {}),
    "bert": (AutoModel, {}),
    "vit": (AutoModel, {"image_size": 8, "patch_size": 4}),
    "t5": (AutoModelForSeq2SeqLM, T5),
}
TOKENS = torch.tensor([[5, 9, 3, 7, 4], [0, 0, 8, 6, 11]])
INPUTS = {"input_ids": TOKENS, "attention_mask": (TOKENS > 0).long()}
LOGITS = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}


def rounded(x, axis=-1):
    return fq.fake_quantize(x, f"{BLOCKS},axis={axis}")


def same(x, axis=-1):
    return x


def by_hand(operand, cached, module, q, k, v, mask, scaling, position_bias=None, **_):
    k, v = (cached(each).repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (k, v))
    scores = operand(q) @ operand(k).mT * scaling
    scores = sum((each for each in (position_bias, mask) if each is not None), scores)
    return (operand(scores.softmax(-1)) @ operand(v, -2)).transpose(1, 2).contiguous(), None


for include, how in {"attention": (rounded, same), "kv_cache": (same, rounded)}.items():
    transformers.AttentionInterface.register(f"own_{include}", functools.partial(by_hand, *how))
    transformers.AttentionMaskInterface.register(f"own_{include}", eager_mask)


def build(name, implementation, **sizes):
    torch.manual_seed(0)
    kind, own = MODELS[name]
    config = AutoConfig.for_model(name, **SIZES | own | sizes)
    return kind.from_config(config, attn_implementation=implementation).eval()


@pytest.mark.parametrize("name", MODELS)
def test_products(name):
    inputs = {"input_ids": TOKENS} | ({"decoder_input_ids": TOKENS[:, :3]} if name == "t5" else {})
    reference = build(name, "own_attention")
    inputs = {"pixel_values": torch.randn(2, 3, 8, 8)} if name == "vit" else inputs
    for implementation in "eager", "sdpa":
        model = fqt.prepare(build(name, implementation), include={"attention": BLOCKS})
        assert_close(model(**inputs)[0], reference(**inputs)[0])
        assert len(fqt.summary(model).quantized) == 4 * (6 if name == "t5" else 2)


@pytest.mark.parametrize("name", ["llama", "mixtral", "gpt2"])
def test_generation_with_each_cache_and_with_none(name):
    expected = build(name, "own_kv_cache").generate(**INPUTS, **LOGITS).logits
    model = fqt.prepare(build(name, "sdpa"), include={"kv_cache": BLOCKS})
    for options in {}, {"cache_implementation": "static"}, {"use_cache": False}:
        assert_close(model.generate(**INPUTS, **LOGITS, **options).logits, expected)


@pytest.mark.parametrize("name", ["llama", "t5"])
def test_calibrated_ranges_of_heads_serve_with_and_without_a_cache(name):
    include = {"kv_cache": "int4:axis=head", "attention": "int12:axis=head"}
    model, loaded = (fqt.prepare(build(name, "sdpa"), include=include) for _ in range(2))
    fqt.calibrate(model, [INPUTS | {"labels": TOKENS}], progress=False)
    loaded.load_state_dict(model.state_dict())
    cached = model.generate(**INPUTS, **LOGITS, num_beams=2)
    uncached = loaded.generate(**INPUTS, **LOGITS, num_beams=2, use_cache=False)
    assert_close(cached.logits, uncached.logits, atol=1e-4, rtol=1e-3)
    assert not any(n.startswith("encoder") and "cache" in n for n in fqt.summary(model).quantized)


@pytest.mark.parametrize(("name", "operands"), [("llama", 4), ("deepseek_v3", 6)])
def test_the_cache_holds_rounded_values_after_the_rotary_step(name, operands):
    model, caches = build(name, "sdpa"), [transformers.DynamicCache() for _ in range(2)]
    model(TOKENS, cache=caches[0])
    fqt.prepare(model, include={"kv_cache": BLOCKS, "attention": BLOCKS})
    for part in TOKENS.split(3, 1):
        model(part, cache=caches[1])
    plain, found = (each.layers[0] for each in caches)
    assert_close((found.keys, found.values), (rounded(plain.keys), rounded(plain.values)))
    # Keys and values that are computed from latents need rounding of their own.
    assert len(fqt.summary(model).quantized) == 2 * operands


def test_gradient_checkpointing_changes_no_gradient_and_no_range():
    model = fqt.prepare(build("llama", "eager"), include={"all": "int8"}).train()
    twin = pickle.loads(pickle.dumps(model))
    twin.activation_checkpointing_enable()
    found = []
    for each in model, twin:
        each(**INPUTS, labels=TOKENS).loss.backward()
        found.append((each.state_dict(), [weight.grad for weight in each.parameters()]))
    assert_close(*found)


def test_a_compiled_model_has_no_graph_break():
    model = build("llama", "sdpa", num_hidden_layers=1)
    fqt.prepare(model, include={"attention": "int8", "kv_cache": "int8"})
    compiled = torch.compile(copy.deepcopy(model), fullgraph=True, backend="eager")
    assert_close(compiled(TOKENS).logits, model(TOKENS).logits)


def test_refusals():
    with pytest.raises(ValueError, match="'kv_cache' applies to no layer"):
        fqt.prepare(build("bert", "sdpa"), activation="int8", include="kv_cache")
    with pytest.raises(ValueError, match=r"layers.0.self_attn: .* by 'own_kv_cache'"):
        fqt.prepare(build("llama", "own_kv_cache"), activation="int8", include="attention")
    model = fqt.prepare(build("llama", "sdpa"), activation="int8", include="attention")
    model.set_attn_implementation("own_kv_cache")
    with pytest.raises(ValueError, match="LlamaAttention computes attention by 'own_kv_cache'"):
        model(TOKENS)
