"""GGUF files, in the gguf package and in llama.cpp."""

import json

import fakequant.torch as fqt
import gguf
import numpy as np
import pytest
import torch
import transformers
from serving.language_models import TEXT, language_model, llama, needs_llama_cpp, tokenizer
from tiny_transformers import TOKENS, tiny
from tokenizers import Tokenizer, models

LLAMA3 = {"rope_type": "llama3", "rope_theta": 100.0, "factor": 8.0, "low_freq_factor": 1.0}
LLAMA3 |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 16}


@pytest.mark.parametrize("scheme", ["q4_0", "q8_0", "iq4_nl", "mxfp4"])
def test_the_gguf_package_gives_every_bit(scheme, tmp_path):
    model = language_model("qwen3", intermediate_size=48, tie_word_embeddings=True)
    fqt.prepare(model, scheme, include="embedding", target="gguf")
    fqt.optimize(model, [TOKENS], "scales,gptq", progress=False)
    fqt.export(model, tmp_path / "m.gguf", tokenizer=tokenizer())
    stored = {each.name: each for each in gguf.GGUFReader(tmp_path / "m.gguf").tensors}
    assert "output.weight" not in stored
    block = model.model.layers[0]
    layers = {"token_embd": model.lm_head, "blk.0.attn_k": block.self_attn.k_proj}
    for name, layer in (layers | {"blk.0.ffn_up": block.mlp.up_proj}).items():
        own = stored[f"{name}.weight"]
        assert own.tensor_type.name == scheme.upper()
        expected = layer.weight_quantizer(layer.weight).detach().numpy()
        assert np.array_equal(gguf.dequantize(own.data, own.tensor_type), expected)
    assert stored["blk.0.ffn_down.weight"].tensor_type.name == "F32"
    assert "multiple of 32" in fqt.summary(model).left["model.layers.0.mlp.down_proj.weight"]


def perplexity_of(path):
    """From the logits that llama.cpp has saved, since it may exit before it has printed them."""
    length, words, count = np.fromfile(path, np.int32, 3, offset=8)
    ids = np.fromfile(path, np.int32, count * length, offset=20).reshape(count, length)
    row = [("step", "f4"), ("least", "f4"), ("codes", "u2", words)]
    rows, wanted = np.fromfile(path, row, offset=20 + ids.nbytes), ids[:, length // 2 + 1 :].ravel()
    return np.exp(-np.mean(rows["least"] + rows["step"] * rows["codes"][range(len(rows)), wanted]))


@needs_llama_cpp
@pytest.mark.parametrize(
    ("kind", "splitter", "scheme", "options"),
    [
        ("llama", "smollm", "q4_0", {"tie_word_embeddings": True, "attention_bias": True}),
        ("llama", "llama3", "q8_0", {"rope_parameters": LLAMA3, "head_dim": 64}),
        ("mistral", "pieces", "iq4_nl", {"intermediate_size": 48, "dtype": torch.bfloat16}),
        ("qwen2", "qwen", "mxfp4", {}),
        ("qwen3", "gpt2", "q4_0", {"head_dim": 64}),
    ],
)
def test_llama_cpp_gives_our_tokens_and_perplexity(kind, splitter, scheme, options, tmp_path):
    own, (text, path) = tokenizer(splitter), (tmp_path / "text", tmp_path / "model.gguf")
    model = fqt.prepare(language_model(kind, **options), scheme, target="gguf")
    ids = torch.tensor(own.encode(TEXT))
    rows = ids[: 4 * 256].reshape(4, 256).clone()
    if splitter == "pieces":
        rows[:, 0] = own.bos_token_id
    # It learns these rows by heart, so that a wrong position or head would show.
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(0 if "dtype" in options else 15):
        model.train()(rows, labels=rows).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    fqt.export(model.eval(), tmp_path, tokenizer=own)

    text.write_text(odd := f"{TEXT[:300]} Ünseen 😀\t2024年  end", "utf-8")
    assert json.loads(llama("tokenize", "-m", path, "-f", text, "--ids").stdout) == own.encode(odd)
    text.write_text(TEXT, "utf-8")
    run = "-m", path, "-f", text, "-c", 256, "--chunks", 4, "-t", 1
    llama("perplexity", *run, "--save-all-logits", tmp_path / "logits")
    theirs = perplexity_of(tmp_path / "logits")
    with torch.no_grad():
        scored = model(rows).logits[:, 128:-1].flatten(0, 1).float()
    ours = torch.nn.functional.cross_entropy(scored, rows[:, 129:].flatten()).exp()
    assert theirs == pytest.approx(float(ours), rel=0.02)


def test_overwriting_keeps_a_folders_other_files(tmp_path):
    language_model().save_pretrained(tmp_path)
    model = fqt.prepare(language_model(), target="gguf")
    fqt.export(model, tmp_path, tokenizer=tokenizer(), overwrite=True)
    assert {"model.safetensors", "model.gguf"} < {each.name for each in tmp_path.iterdir()}


def test_other_architectures_and_tokenizers_are_refused_by_name(tmp_path):
    words = Tokenizer(models.WordLevel({"a": 0}))
    yarn = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 2.0}
    for model, own, message in [
        (tiny("gemma"), tokenizer(), "and not GemmaForCausalLM"),
        (language_model(rope_parameters=yarn), tokenizer(), "with yarn rotary scaling"),
        (
            language_model(),
            transformers.PreTrainedTokenizerFast(tokenizer_object=words),
            "WordLevel",
        ),
        (language_model(vocab_size=64), tokenizer(), "and the model only 64"),
        (language_model(), None, "pass tokenizer="),
    ]:
        with pytest.raises(ValueError, match=message):
            fqt.export(fqt.prepare(model, target="gguf"), tmp_path / "out", tokenizer=own)
        assert not list(tmp_path.iterdir())
