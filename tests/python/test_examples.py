"""A few steps of each training example."""

import math
import os
import runpy
import sys
from pathlib import Path

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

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


@pytest.mark.parametrize("script", ["depthwise.py", "fashion_mnist.py", "language_model.py"])
def test_missing_data_is_named(script, run, tmp_path, capsys):
    with pytest.raises(SystemExit):
        run(script, tmp_path / "absent")
    assert "cannot read" in capsys.readouterr().err
