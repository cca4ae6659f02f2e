"""`fakequant quantize`."""

import json
import resource
import signal

import gguf
import onnxruntime
import pytest
import torch
from fakequant._cli.main import main
from serving.language_models import TEXT, language_model, tokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer


@pytest.fixture
def quantize(tmp_path, capsys):
    language_model(dtype=torch.bfloat16).save_pretrained(tmp_path / "model")
    tokenizer().save_pretrained(tmp_path / "model")
    (tmp_path / "text.txt").write_text(TEXT, "utf-8-sig", newline="\r\n")

    def run(*options, data="text.txt", out="out"):
        paths = ["--out", tmp_path / out, *(["--data", tmp_path / data] if data else [])]
        capsys.readouterr()
        status = main(list(map(str, ["quantize", tmp_path / "model", *paths, *options])))
        printed = capsys.readouterr()
        return status, printed.err if status else printed.out

    return run


def test_the_folder_loads_and_has_the_perplexity_that_was_printed(quantize, tmp_path):
    options = "--target", "compressed-tensors", "--scheme", "NVFP4", "--tokens", 64, "--windows", 12
    status, printed = quantize(*options, "--json")
    assert status == 0
    result = json.loads(printed)
    scores = result["scores"]
    assert scores["float"]["divergence"] == 0
    assert scores["optimized"]["divergence"] < 0.6 * scores["rounded"]["divergence"]
    assert result["bytes"]["after"] == sum(e.stat().st_size for e in (tmp_path / "out").iterdir())
    text = (tmp_path / "text.txt").read_text("utf-8-sig")
    rows = torch.tensor(AutoTokenizer.from_pretrained(tmp_path / "out").encode(text)[768:1024])
    with torch.no_grad():
        loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
        loss = loaded(rows.reshape(4, 64), labels=rows.reshape(4, 64)).loss
    assert scores["optimized"]["perplexity"] == pytest.approx(float(loss.exp()), rel=2e-3)


def test_without_data_it_searches_scales(quantize, tmp_path):
    status, printed = quantize("--target", "gguf", data=None, out="m.gguf")
    assert status == 0
    assert "Methods: scales\n" in printed
    assert "perplexity" not in printed
    assert (
        gguf.GGUFReader(tmp_path / "m.gguf").get_field("general.architecture").contents() == "llama"
    )
    assert "exists" in quantize("--target", "gguf", data=None, out="m.gguf")[1]
    assert quantize("--target", "gguf", "--overwrite", data=None, out="m.gguf")[0] == 0


@pytest.mark.parametrize(
    ("options", "paths", "message"),
    [
        (["--scheme", "nf4"], {}, "The nearest that it has is"),
        (["--scheme", "int8", "--activation", "int8"], {"data": None}, "needs --data"),
        ([], {"data": "absent"}, "cannot read"),
        ([], {"data": "model/model.safetensors"}, "as UTF-8"),
        ([], {"out": "text.txt/out"}, "cannot write"),
        (["--overwrite"], {"out": "model"}, "it is the model itself"),
    ],
)
def test_mistakes(quantize, tmp_path, options, paths, message):
    status, printed = quantize("--target", "compressed-tensors", *options, **paths)
    assert status == 1
    assert message in printed
    assert not (tmp_path / "out").exists()


def test_a_models_own_code_is_not_run_unasked(quantize, tmp_path):
    folder = tmp_path / "model"
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    (folder / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": classes}))
    status, printed = quantize("--target", "gguf")
    assert status == 1
    assert "trust" in printed
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("target", ["gguf", "compressed-tensors", "bitsandbytes"])
def test_a_full_disk_leaves_nothing(quantize, tmp_path, target):
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.getsignal(signal.SIGXFSZ)
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (60_000, limits[1]))
    try:
        status, printed = quantize("--target", target, data=None)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert status == 1
    assert "cannot write" in printed
    assert sorted(each.name for each in tmp_path.iterdir()) == ["model", "text.txt"]


def test_ctrl_c_after_the_weights_leaves_nothing(quantize, tmp_path, monkeypatch):
    def interrupt(_, folder):
        assert (folder / "model.safetensors").exists()
        raise KeyboardInterrupt

    monkeypatch.setattr(type(tokenizer()), "save_pretrained", interrupt)
    assert quantize("--target", "compressed-tensors", data=None)[0] == 128 + signal.SIGINT
    assert sorted(each.name for each in tmp_path.iterdir()) == ["model", "text.txt"]


def test_onnx_runtime_gets_a_folder_with_the_tokenizer(quantize, tmp_path):
    assert quantize("--target", "onnxruntime", data=None)[0] == 0
    session = onnxruntime.InferenceSession(tmp_path / "out" / "model.onnx")
    assert "past_key_values.0.key" in [each.name for each in session.get_inputs()]
    assert AutoTokenizer.from_pretrained(tmp_path / "out").encode("a") == tokenizer().encode("a")
