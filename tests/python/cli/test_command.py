"""The command line as a program, and its page."""

import errno
import os
import subprocess
import sys
import sysconfig
from html.parser import HTMLParser
from pathlib import Path

import fakequant as fq
import ml_dtypes
import numpy as np
import pytest
from fakequant import _core
from safetensors.numpy import save_file

X = np.float32([7.5, 6.5, 0.125, 0])
HOSTILE = '</title></svg><script>alert("1")</script><img src=x>{{ 7 * 7 }}&amp;'


def test_both_entry_points_run():
    script = Path(sysconfig.get_path("scripts"), "fakequant")
    for program in [script], [sys.executable, "-m", "fakequant"]:
        output = subprocess.check_output([*program, "--version"], text=True)
        assert output == f"fakequant {fq.__version__}\n"


def test_formats_agree_with_numpy_and_ml_dtypes(command):
    formats = {each["name"]: each for each in command.json("formats")}
    assert {"int4", "uint16", "float8_e4m3fn", "float4_e2m1fn"} <= formats.keys()
    for name, limits in formats.items():
        dtype = getattr(ml_dtypes, name, None) or getattr(np, name, None)
        if dtype is not None:
            info = (ml_dtypes.iinfo if "int" in name else ml_dtypes.finfo)(dtype)
            for key in "bits", "min", "max", "smallest_normal", "smallest_subnormal", "eps":
                assert limits[key] == (float(getattr(info, key)) if hasattr(info, key) else None)
    _, line = command.output("formats", "FLOAT4_E2M1FN").splitlines()
    assert " ".join(line.split()) == "float4_e2m1fn none 4 2 1 1 -6 6 1 0.5 0.5"
    assert "ambiguous" in command.refusal("formats", "fp8")


def test_the_table(command):
    np.savez("m.npz", odd=np.float32([[3, np.nan], [3, 3]]), x=X[None], n=np.arange(2))
    assert command.output("analyze", "m.npz", "--scheme", "uint2").splitlines() == [
        "Tensor  Shape  Scheme  SNR (dB)  Clipped  Flushed  Bits/value",
        "x       1x4    uint2       19.9        0   25.00%      10.000",
        "odd     2x2    uint2      exact        0        0      10.000",
        "(all)          uint2       20.9        0   14.29%      10.000",
        "",
        "Left out of  NaN or inf",
        "odd                   1",
        "",
        "Skipped  Scheme  Reason",
        "n        all     integer (int64)",
    ]


def test_only(command):
    np.savez("m.npz", **{"a.weight": X, "a.bias": X, "b": X})
    rows = command.json("analyze", "m.npz", "--only", "*.weight", "--only", "b")["rows"]
    assert {row["tensor"] for row in rows} == {"a.weight", "b"}
    assert "'weight' matches no name" in command.refusal("analyze", "m.npz", "--only", "weight")


def test_a_bad_scheme_is_named_before_the_file_is_opened(command):
    assert "mxfp4" in command.refusal("analyze", "gone.npy", "--scheme", "mxfp5")


def test_an_empty_path_is_not_the_current_folder(command, capsys):
    np.save("m.npy", X)
    with pytest.raises(SystemExit, match="2"):
        command.run("analyze", "")
    assert "expected a path" in capsys.readouterr().err


def test_names_cannot_steer_the_terminal(command):
    name = "a\x1b[2J\nb\u202e权重"
    save_file({name: X}, "m.safetensors")
    assert r"a\x1b[2J\nb\u202e权重" in command.output("analyze", "m.safetensors")
    assert command.json("analyze", "m.safetensors")["rows"][0]["tensor"] == name


def test_a_closed_pipe_and_an_ascii_terminal_end_quietly(command):
    # In a new process, NumPy does not yet know bfloat16.
    save_file({"é": X.astype(ml_dtypes.bfloat16)}, "m.safetensors")
    reader, writer = os.pipe()
    os.close(reader)
    result = subprocess.run(
        [sys.executable, "-m", "fakequant", "analyze", "m.safetensors", "--report", "r.html"],
        stdout=writer,
        stderr=subprocess.PIPE,
        env=os.environ | {"PYTHONIOENCODING": "ascii"},
    )
    os.close(writer)
    assert (result.returncode, result.stderr) == (141, b"")
    assert "é" in Path("r.html").read_text("utf-8")


def test_ctrl_c_keeps_the_old_page(command, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    np.save("m.npy", X)
    Path("r.html").write_text("old")
    monkeypatch.setattr(_core, "count_on_grid", interrupt)
    assert command.run("analyze", "m.npy", "--report", "r.html") == (130, "", "")
    assert Path("r.html").read_text() == "old"
    assert sorted(os.listdir()) == ["m.npy", "r.html"]


@pytest.mark.parametrize("report", ["gone/r.html", ".", "m.npy", "link.html", "m.npy/r.html"])
def test_a_page_that_cannot_be_saved_is_refused_before_the_work(command, monkeypatch, report):
    np.save("m.npy", X)
    Path("link.html").symlink_to("m.npy")
    monkeypatch.setattr(_core, "measure_error", pytest.fail)
    assert f"cannot write {report}: " in command.refusal("analyze", "m.npy", "--report", report)
    assert np.array_equal(np.load("m.npy"), X)


def test_a_page_replaces_only_a_page(command):
    np.save("m.npy", X)
    for name in "config.json", "tokenizer.model", "README.md":
        Path(name).write_text("precious")
        Path(f"{name}.html").symlink_to(name)
        for report in name, f"{name}.html":
            assert f"write {report}: " in command.refusal("analyze", "m.npy", "--report", report)
            with pytest.raises(ValueError, match="not a page"):
                fq.analyze({"x": X}, "int8").save_report(report)
        assert Path(name).read_text() == "precious"
    for scheme in "int3", "int5":
        command.output("analyze", "m.npy", "--scheme", scheme, "--report", "page")
        assert scheme in Page("page").texts


def test_a_failed_write_is_named(command, monkeypatch):
    def fail(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    np.save("m.npy", X)
    monkeypatch.setattr(os, "fsync", fail)
    assert "write r.html: No space" in command.refusal("analyze", "m.npy", "--report", "r.html")
    assert os.listdir() == ["m.npy"]


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(Path(path).read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts.append(data.strip())

    def all(self, tag):
        return [attributes for name, attributes in self.tags if name == tag]


def test_the_page_is_self_contained_and_names_stay_text(command):
    tensors = {HOSTILE: X, "odd": np.float32([1, np.nan, 0.3]), HOSTILE + "!": np.arange(2)}
    save_file(tensors, "<b>.safetensors")
    command.output(
        "analyze", "<b>.safetensors", "--scheme=mxfp4", "--scheme=int8", "--report=r.html"
    )
    page = Page("r.html")
    assert {HOSTILE, HOSTILE + "!", "<b>.safetensors"} <= set(page.texts)
    assert not {"script", "img", "link", "b"} & {tag for tag, _ in page.tags}
    assert all(each["href"].startswith("#") for each in page.all("a"))
    assert "://" not in Path("r.html").read_text("utf-8")
    assert len(page.all("rect")) == len(page.all("figure")) == 2 * 2
    assert "15.9 dB, 25.00% clipped, 25.00% flushed" in page.texts


@pytest.mark.parametrize("x", [np.arange(3), np.zeros(3), np.float64([127, 1e-200]), X])
def test_the_page_takes_any_result(tmp_path, x):
    schemes = ["int2", "uint16", "bfloat16", "float32", "e2m0b1_none", "int8:axis=3", "nvfp4"]
    analysis = fq.analyze({"x": x}, schemes)
    analysis.save_report(tmp_path / "r.html", title="Mine")
    page = Page(tmp_path / "r.html")
    assert "Mine" in page.texts
    assert len(page.all("figure")) == len(analysis.rows)
    assert not any("nan" in each["d"] or "inf" in each["d"] for each in page.all("path"))
