"""Tiny random models of transformers."""

import torch
import transformers

TOKENS = torch.randint(1, 64, (3, 9), generator=torch.Generator().manual_seed(0))
_COMMON = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
_LOCAL = {"num_local_experts": 4, "num_experts_per_tok": 2}
_OWN = {
    "mixtral": _LOCAL,
    "granitemoe": _LOCAL,
    "phimoe": _LOCAL,
    # Both projections are square or twice as wide, as in the real model.
    "gpt_oss": _LOCAL | {"intermediate_size": 32, "head_dim": 16},
    "llama4_text": _LOCAL | {"intermediate_size_mlp": 32, "head_dim": 16},
    "qwen3_moe": {"num_experts": 32, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "nemotron_h": {
        "n_routed_experts": 4,
        "moe_intermediate_size": 16,
        "moe_shared_expert_intermediate_size": 16,
        "layers_block_type": ["moe"],
    },
    "jetmoe": _LOCAL | {"kv_channels": 16},
    "deepseek_v3": {
        "n_routed_experts": 32,
        "moe_intermediate_size": 16,
        "first_k_dense_replace": 0,
        "kv_lora_rank": 16,
        "q_lora_rank": 16,
    },
    "dbrx": {
        "d_model": 32,
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8},
        "ffn_config": {"ffn_hidden_size": 48, "moe_num_experts": 4, "moe_top_k": 2},
    },
}


def tiny(kind="llama", seed=0, **options):
    config = transformers.AutoConfig.for_model(kind, **_COMMON | _OWN.get(kind, {}) | options)
    torch.manual_seed(seed)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


@torch.no_grad()
def logits(model):
    return model.eval()(input_ids=TOKENS, use_cache=False).logits


def train_once(model):
    model.train()(input_ids=TOKENS, labels=TOKENS, use_cache=False).loss.backward()
    return model.eval()
