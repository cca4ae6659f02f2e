"""Tiny language models with tokenizers of each kind, and llama.cpp."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
import tiny_transformers
import transformers
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors, trainers

_WORDS = ["the", "a", "Cat", "dog's", "sat", "12345", "7", "on", "naïve,", "mat.", "猫", "I'LL"]
_WORDS += ["(x+y)", "run\n\n", "quickly", "", "fox"]
TEXT = " ".join(np.random.default_rng(0).choice(_WORDS, 700))
# As Llama 3's and Qwen's tokenizers split a text, but for their runs of digits.
_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}%s| ?[^\s\p{L}\p{N}]+[\r\n]*|"
    r"\s*[\r\n]+|\s+(?!\S)|\s+"
)
LLAMA_CPP = Path(os.environ.get("LLAMA_CPP", Path(__file__).parents[3] / "build/llama.cpp/bin"))
needs_llama_cpp = pytest.mark.skipif(
    not LLAMA_CPP.is_dir() and "LLAMA_CPP" not in os.environ,
    reason="run make llama.cpp, or name the folder of its programs in LLAMA_CPP",
)


def llama(program, *arguments):
    command = [LLAMA_CPP / f"llama-{program}", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stderr[-2000:]
    return done


def tokenizer(kind="smollm"):
    words, plain = (pre_tokenizers.ByteLevel(False, use_regex=each) for each in (True, False))
    steps = {
        "gpt2": [words],
        "smollm": [pre_tokenizers.Digits(True), words],
        "qwen": [pre_tokenizers.Split(Regex(_SPLIT % ""), "isolated"), plain],
        "llama3": [pre_tokenizers.Split(Regex(_SPLIT % "{1,3}"), "isolated"), plain],
        "pieces": [pre_tokenizers.Metaspace(prepend_scheme="first")],
    }[kind]
    has_pieces = kind == "pieces"
    inner = Tokenizer(models.BPE(ignore_merges=kind == "llama3"))
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.Sequence(steps), decoders.ByteLevel()
    special = ["<unk>", "<s>", "</s>"]
    trainer = trainers.BpeTrainer(
        vocab_size=330,
        special_tokens=special + [f"<0x{n:02X}>" for n in range(256 * has_pieces)],
        initial_alphabet=[] if has_pieces else words.alphabet(),
        show_progress=False,
    )
    inner.train_from_iterator([TEXT], trainer)
    if has_pieces:
        merges = [tuple(each) for each in json.loads(inner.to_str())["model"]["merges"]]
        inner = Tokenizer(models.BPE(inner.get_vocab(), merges, byte_fallback=True))
        inner.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        inner.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    names = dict(zip(("unk_token", "bos_token", "eos_token"), special, strict=True))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, **names)


def language_model(kind="llama", **options):
    sizes = {"vocab_size": 352, "hidden_size": 128, "intermediate_size": 128, "head_dim": 32}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.08}
    model = tiny_transformers.tiny(kind, **sizes | options)
    for name, each in model.named_parameters():
        if each.ndim == 1:
            each.data.normal_("norm" in name, 0.3)
    return model
