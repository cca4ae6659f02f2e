"""Each example, on a tiny model or for a few steps."""

import math
import os
import runpy
import subprocess
import sys
from pathlib import Path

import gguf
import pytest
from serving import language_models
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import (
    GPT2Config,
    GPT2LMHeadModel,
    PreTrainedTokenizerFast,
    ResNetConfig,
    ResNetForImageClassification,
)

EXAMPLES = Path(__file__).parents[2] / "examples"
# Where Debian's dataset-fashion-mnist puts it.
FASHION_MNIST = os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist")
ROWS = ["float", "int8", "int4", "float8", "mxfp4", "nvfp4"]
CALIBRATED = [
    f"int{bits}-{each}" for bits in (8, 4) for each in ("abs_max", "percentile", "mse", "kl")
]


@pytest.fixture
def run(monkeypatch, capsys):
    def table(script, *arguments):
        monkeypatch.syspath_prepend(EXAMPLES)
        monkeypatch.setattr(sys, "argv", [script, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / script), run_name="__main__")
        rows = [line.replace("%", "").split() for line in capsys.readouterr().out.splitlines()]
        rows = [row for row in rows if row and row[0] in [*ROWS, *CALIBRATED, "int7", "int3"]]
        return {name: [float(each) for each in figures] for name, *figures in rows}

    return table


needs_fashion_mnist = pytest.mark.skipif(
    not Path(FASHION_MNIST).is_dir() and "FASHION_MNIST" not in os.environ,
    reason="install dataset-fashion-mnist, or name its folder in FASHION_MNIST",
)


@needs_fashion_mnist
def test_depthwise(run):
    table = run("depthwise.py", FASHION_MNIST, "--limit", 1280)
    assert list(table) == ["float", "int7", "int4", "int3"]
    assert abs(table["int7"][0] - table["float"][0]) < 4
    assert table["int3"][1] > max(table["int3"][0], 30)


@needs_fashion_mnist
def test_fashion_mnist(run):
    table = run("fashion_mnist.py", FASHION_MNIST, "--limit", 640, "--seeds", 1)
    assert list(table) == ROWS + CALIBRATED
    # Chance is 10.
    assert all(figures[-1] > 40 for figures in table.values())
    few = run("fashion_mnist.py", FASHION_MNIST, "--limit", 640, "--seeds", 1, "--rows", "int4-mse")
    assert few == {"int4-mse": table["int4-mse"]}


def test_language_model(run, tmp_path):
    words = ["one", "two", "three", "four"]
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(tmp_path)
    config = GPT2Config(
        vocab_size=4, n_embd=64, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    )
    GPT2LMHeadModel(config).save_pretrained(tmp_path)
    text = tmp_path / "text.txt"
    text.write_text(" ".join(words * 20), "utf-8-sig")
    table = run("language_model.py", text, "--model", tmp_path, "--context", 8, "--steps", 5)
    assert list(table) == ROWS
    assert all(1 < after < before < math.inf for before, after in table.values())


def printed(script, *arguments):
    command = [sys.executable, EXAMPLES / script, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    return done.stdout


def test_paddle_qat(tmp_path):
    assert float(printed("paddle_qat.py", "--out", tmp_path / "m").split()[-1].rstrip("%")) > 85


def test_int8_engine(tmp_path):
    config = ResNetConfig(embedding_size=8, hidden_sizes=[16], depths=[1])
    ResNetForImageClassification(config).save_pretrained(tmp_path)
    output = printed("int8_engine.py", "--model", tmp_path, "--out", tmp_path / "m.onnx")
    assert output.endswith("same bits: True\n")


def test_four_bits(tmp_path):
    language_models.language_model().save_pretrained(tmp_path)
    language_models.tokenizer().save_pretrained(tmp_path)
    (text := tmp_path / "text").write_text(language_models.TEXT, "utf-8")
    assert "gptq" in printed(
        "four_bits.py", text, "--model", tmp_path, "--out", tmp_path / "m.gguf"
    )
    kinds = {each.tensor_type.name for each in gguf.GGUFReader(tmp_path / "m.gguf").tensors}
    assert kinds == {"Q4_0", "Q8_0", "F32"}


@pytest.mark.parametrize("script", ["depthwise.py", "fashion_mnist.py", "language_model.py"])
def test_missing_data_is_named(script, run, tmp_path, capsys):
    with pytest.raises(SystemExit):
        run(script, tmp_path / "absent")
    assert "cannot read" in capsys.readouterr().err
