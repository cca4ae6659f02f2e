"""Files that each library wrote give the figures of the tensors in them. Bad ones give a line."""

import argparse
import collections
import datetime
import decimal
import http
import io
import json
import optparse
import os
import pickle
import random
import sys
import tracemalloc
import zipfile
from pathlib import Path, PurePosixPath

import fakequant as fq
import ml_dtypes
import numpy as np
import paddle
import pytest
import safetensors.numpy
import safetensors.torch
import torch
from torch.utils import serialization

RANDOM = np.random.default_rng(0)
TENSORS = {
    "fc.weight": RANDOM.standard_normal((8, 40), np.float32),
    "fc.bias": RANDOM.standard_normal(8).astype(np.float16),
    "steps": np.arange(3),
    "scalar": np.array(2.0),
    "empty": np.ones((0, 2), np.float32),
}
WEIGHT = TENSORS["fc.weight"]
LEGACY = {"_use_new_zipfile_serialization": False}


def each_as(convert):
    return {name: convert(each) for name, each in TENSORS.items()}


def deflate(path):
    with zipfile.ZipFile(io.BytesIO(Path(path).read_bytes())) as source:
        rewrite(path, {name: source.read(name) for name in source.namelist()}, zipfile.ZIP_DEFLATED)


def rewrite(path, members, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, data in members.items():
            archive.writestr(name, data)


WRITERS = {
    "m.safetensors": lambda path: safetensors.numpy.save_file(TENSORS, path),
    "m.npz": lambda path: np.savez(path, **TENSORS),
    "compressed.npz": lambda path: np.savez_compressed(path, **TENSORS),
    "m.bin": lambda path: torch.save(each_as(torch.tensor), path),
    "compressed.pth": lambda path: (torch.save(each_as(torch.tensor), path), deflate(path)),
    "legacy.pt": lambda path: torch.save(each_as(torch.tensor), path, **LEGACY),
    "m.pdparams": lambda path: paddle.save(each_as(paddle.to_tensor), path),
    "old.pdparams": lambda path: paddle.save(each_as(paddle.to_tensor), path, protocol=2),
    "m.npy": lambda path: np.save(path, WEIGHT),
}


def assert_holds(command, path, tensors):
    found = command.json("analyze", path, "--scheme", "int4:block=16")
    expected = json.loads(fq.analyze(tensors, "int4:block=16").to_json())
    assert found["rows"] == expected["rows"] != []
    assert sorted(map(str, found["skipped"])) == sorted(map(str, expected["skipped"]))


@pytest.mark.parametrize("name", WRITERS)
def test_each_format(command, name):
    WRITERS[name](name)
    tensors = {"m": WEIGHT} if name == "m.npy" else TENSORS
    assert_holds(command, name, tensors)
    shouted = Path(name).rename(Path(name).with_suffix(Path(name).suffix.upper()))
    assert_holds(command, shouted, tensors)


@pytest.mark.parametrize("name", WRITERS)
def test_truncated_empty_and_mislabelled_files(command, name):
    WRITERS[name](name)
    whole = Path(name).read_bytes()
    for length in 3, 20, len(whole) // 2, len(whole) - 1:
        Path(name).write_bytes(whole[:length])
        assert f"cannot read {name}: it " in command.refusal("analyze", name)
    Path(name).write_bytes(b"")
    assert "it is empty" in command.refusal("analyze", name)
    for other in {".safetensors", ".npy", ".npz", ".pt", ".pdparams", ".json", ".onnx"}:
        own = Path(name).suffix.replace(".pth", ".pt").replace(".bin", ".pt")
        if other != own and (own, other) != (".safetensors", ".pdparams"):
            Path("wrong" + other).write_bytes(whole)
            assert "wrong" + other in command.refusal("analyze", "wrong" + other)


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_narrow_dtypes(command, monkeypatch, dtype):
    tensors = {"a": WEIGHT[0], "w": WEIGHT.astype(getattr(ml_dtypes, dtype))}
    saved = {"a": torch.tensor(WEIGHT[0]), "w": torch.tensor(WEIGHT).to(getattr(torch, dtype))}
    torch.save(saved, "m.pt")
    safetensors.torch.save_file(saved, "m.safetensors")
    narrow = paddle.to_tensor(tensors["w"].astype(np.float32)).astype(dtype)
    paddle.save({"a": paddle.to_tensor(WEIGHT[0]), "w": narrow}, "m.pdparams", safetensors=True)
    Path("plain.pdparams").write_bytes(pickle.dumps(tensors))
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.setitem(sys.modules, "paddle", None)
    for name in "m.pt", "m.safetensors", "m.pdparams", "plain.pdparams":
        assert_holds(command, name, tensors)
    np.savez_compressed("m.npz", w=tensors["w"].T, a=WEIGHT)
    known = tensors["w"].T.view("V1" if dtype == "float8_e4m3fn" else dtype)
    assert_holds(command, "m.npz", {"w": known, "a": WEIGHT})


def test_paddles_bfloat16(command):
    narrow = WEIGHT.astype(ml_dtypes.bfloat16)
    paddle.save({"w": paddle.to_tensor(narrow.astype(np.float32)).astype("bfloat16")}, "m.pdparams")
    assert_holds(command, "m.pdparams", {"w": narrow})


def test_nested_checkpoints(command):
    extras = {"epoch": 3, "best": np.float64(0.9), "args": argparse.Namespace(out=Path("runs"))}
    extras |= {"mean": WEIGHT[0], "by_number": {0: None}}
    extras |= {"at": datetime.datetime.now(datetime.UTC), "version": torch.__version__}
    expected = {"model.w": WEIGHT.T, "moments.0": WEIGHT[1], "mean": WEIGHT[0]}
    for save, tensor, name in (
        (torch.save, lambda x: torch.nn.Parameter(torch.from_numpy(x)), "m.pt"),
        (paddle.save, paddle.to_tensor, "m.pdparams"),
    ):
        save({"model": {"w": tensor(WEIGHT.T)}, "moments": [tensor(WEIGHT[1])], **extras}, name)
        assert_holds(command, name, expected)
        save(tensor(WEIGHT), name)
        assert_holds(command, name, {"m": WEIGHT})


def test_tensors_in_other_containers(command):
    weight = torch.tensor(WEIGHT)
    saved = {"last": collections.deque([0.5], 20), "all": collections.defaultdict(int, w=weight)}
    torch.save(saved | {"kept": collections.deque([weight])}, "m.pt")
    assert_holds(command, "m.pt", {"all.w": WEIGHT, "kept.0": WEIGHT})


def test_no_tensor_is_lost_to_a_name_that_repeats(command):
    for save, tensor, name in (
        (torch.save, torch.tensor, "m.ckpt"),
        (paddle.save, paddle.to_tensor, "m.pdparams"),
    ):
        save({"a.b": tensor(WEIGHT), "a": {"b": tensor(WEIGHT[:2])}}, name)
        rows = command.json("analyze", name, "--scheme=int8")["rows"]
        assert sorted((row["tensor"], row["values"]) for row in rows) == [("a.b", 80), ("a.b", 320)]


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_every_pickle_protocol_and_view(command, protocol):
    x = torch.tensor(WEIGHT)
    noted = x.clone()
    noted.note = "an attribute"
    views = {"turned": x.T, "part": x[2:, 5::3], "repeated": x[0].expand(3, 40), "noted": noted}
    views |= {"negated": torch.complex(x, x).conj().imag, "parameter": torch.nn.Parameter(x)}
    arrays = {name: each.detach().resolve_neg().numpy() for name, each in views.items()}
    arrays["axes"] = views["axes"] = WEIGHT.reshape(2, 4, 40).transpose(1, 2, 0)
    for options in {}, LEGACY:
        torch.save(views, "m.pth.tar", pickle_protocol=protocol, **options)
        assert_holds(command, "m.pth.tar", arrays)
    Path("m.pdparams").write_bytes(pickle.dumps(arrays, protocol))
    assert_holds(command, "m.pdparams", arrays)


def test_a_legacy_file_that_ends_within_an_empty_storage(command):
    torch.save({"empty": torch.ones(0), "w": WEIGHT}, "m.pt", **LEGACY)
    Path("m.pt").write_bytes(Path("m.pt").read_bytes()[:-1])
    assert "it is truncated" in command.refusal("analyze", "m.pt")


def test_an_archive_without_checksums(command):
    with serialization.config.patch("save.compute_crc32", False):
        torch.save(torch.tensor(WEIGHT), "m.pt")
    assert_holds(command, "m.pt", {"m": WEIGHT})


def test_objects_beside_the_weights_are_passed_over_and_tensors_inside_them_are_listed(command):
    others = {
        "arguments": optparse.Values({"out": PurePosixPath("runs"), "names": {"a"}}),
        "by_kind": {http.HTTPStatus.OK: decimal.Decimal(1), "dtype": torch.float16},
        "random": (random.getstate(), range(3), b"", bytearray(2)),
        "weights": collections.Counter(w=torch.tensor(WEIGHT[0])),
        "model": torch.nn.Linear(2, 2),
    }
    for protocol in 2, 4:
        torch.save(others | {"w": torch.tensor(WEIGHT)}, "m.ckpt", pickle_protocol=protocol)
        found = command.json("analyze", "m.ckpt", "--scheme=int8")
        assert [row["tensor"] for row in found["rows"]] == ["w"]
        assert {each["tensor"]: each["reason"] for each in found["skipped"]} == {
            "weights": "inside a collections.Counter",
            "model": "inside a torch.nn.modules.linear.Linear",
        }
    torch.save(others["model"], "m.pt")
    assert "state_dict()" in command.refusal("analyze", "m.pt")


@pytest.mark.parametrize("names", [["pytorch_model.bin"], ["m-1-of-2.bin", "m-2-of-2.bin"]])
def test_a_trainers_folder(command, names):
    Path("checkpoint-5").mkdir()
    for name in names:
        torch.save({name: torch.tensor(WEIGHT)}, f"checkpoint-5/{name}")
    beside = "training_args.bin optimizer.pt scheduler.pt scaler.pt rng_state.pth rng_state_0.pth"
    for name in *beside.split(), "m.pdopt", "optimizer-1-of-2.safetensors", "data.tar":
        torch.save(torch.ones(3), f"checkpoint-5/{name}")
    assert_holds(command, "checkpoint-5", dict.fromkeys(names, WEIGHT))
    assert "such as checkpoint-5" in command.refusal("analyze", ".")


def test_paddles_other_ways_to_store_a_tensor(command):
    slices = {"w@@.0": WEIGHT.ravel()[:100], "w@@.1": WEIGHT.ravel()[100:]}
    cut = {"w": {"OriginShape": WEIGHT.shape, "slices": list(slices)}}
    Path("m.pdparams").write_bytes(pickle.dumps({**slices, "UnpackBigParamInfor@@": cut}, 2))
    assert np.array_equal(paddle.load("m.pdparams", return_numpy=True)["w"], WEIGHT)
    assert_holds(command, "m.pdparams", {"w": WEIGHT})
    owner = paddle.to_tensor(WEIGHT)
    paddle.save([owner.value().get_tensor()], "m.pdparams")
    assert_holds(command, "m.pdparams", {"0": WEIGHT})


def test_tensors_without_dense_values_are_skipped(command):
    torch.save({"s": torch.eye(3).to_sparse(), "m": torch.ones(3, device="meta")}, "m.pt")
    np.savez("m.npz", things=np.array([{}, None]), words=np.array(["a"]))
    for name, reasons in ("m.pt", ["sparse", "no val"]), ("m.npz", ["dtype "] * 2):
        assert [each["reason"][:6] for each in command.json("analyze", name)["skipped"]] == reasons


class Calls:
    def __init__(self, *call):
        self.call = call

    def __reduce__(self):
        return self.call


@pytest.mark.parametrize("call", [(os.mkdir, ("ran",)), (eval, ("open('ran', 'w')", {}))])
def test_pickles_run_nothing(command, call):
    torch.save({"w": Calls(*call)}, "m.pt")
    Path("m.pdparams").write_bytes(pickle.dumps({"w": Calls(*call)}))
    assert "only weights are read" in command.refusal("analyze", "m.pt")
    assert "cannot read" in command.refusal("analyze", "m.pdparams")
    torch.save({"w": Calls(*call), "x": torch.ones(2)}, "m.pt")
    Path("m.pdparams").write_bytes(pickle.dumps({"w": Calls(*call), "x": WEIGHT}))
    for name in "m.pt", "m.pdparams":
        assert {row["tensor"] for row in command.json("analyze", name)["rows"]} == {"x"}
    assert not Path("ran").exists()


def test_a_header_that_claims_more_than_the_file_holds(command):
    header = io.BytesIO()
    claim = {"descr": "<f4", "fortran_order": False, "shape": (2**20, 2**8)}
    np.lib.format.write_array_header_1_0(header, claim)
    Path("m.npy").write_bytes(header.getvalue() + bytes(8))
    rewrite("m.npz", {"w.npy": header.getvalue() + bytes(8)})
    for name in "m.npy", "m.npz":
        assert "claims 1,073,741,824 bytes, and holds 8" in command.refusal("analyze", name)

    text = json.dumps({"w": {"dtype": "F32", "shape": [2**28], "data_offsets": [0, 2**30]}})
    for length in len(text), 2**60:
        Path("m.safetensors").write_bytes(length.to_bytes(8, "little") + text.encode() + bytes(8))
        assert "truncated" in command.refusal("analyze", "m.safetensors")
    for length in 2**30, 2**60:
        Path("m.pdparams").write_bytes(
            b"\x80\x04" + pickle.BINBYTES8 + length.to_bytes(8, "little")
        )
        assert "cannot read" in command.refusal("analyze", "m.pdparams")

    torch.save({"a": torch.ones(100), "b": torch.ones(500)}, "m.pt")
    with zipfile.ZipFile("m.pt") as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    rewrite("m.pt", members | {"m/data/0": bytes(8)})
    assert "claims 400 bytes" in command.refusal("analyze", "m.pt")


@pytest.mark.parametrize("name", WRITERS)
def test_the_size_limit_is_exact_and_adjustable(command, name):
    WRITERS[name](name)
    assert "over the limit of 1,279" in command.refusal("analyze", name, "--max-tensor-size=1279")
    assert command.json("analyze", name, "--max-tensor-size=1.25KiB")["rows"]


def test_the_size_limit_comes_before_decompression(command):
    np.savez_compressed("m.npz", w=np.zeros(2**22, np.float32))
    torch.save(torch.zeros(2**22), "m.pt")
    deflate("m.pt")
    tracemalloc.start()
    try:
        for name in "m.npz", "m.pt":
            message = command.refusal("analyze", name, "--max-tensor-size", "1 MB")
            assert "takes 16,777,216 bytes, over the limit of 1,000,000" in message
        assert tracemalloc.get_traced_memory()[1] < 2**21
    finally:
        tracemalloc.stop()


def test_the_default_limit_stops_a_tensor_that_only_strides_make_large(command):
    torch.save(torch.ones(1).expand(2**20, 2**20), "m.pt")
    assert "over the limit of 4,294,967,296" in command.refusal("analyze", "m.pt")


def write_shards(weight_map=None):
    Path("m").mkdir(exist_ok=True)
    shards = {name: f"model-0000{i}-of-00005.safetensors" for i, name in enumerate(TENSORS, 1)}
    for name, shard in shards.items():
        safetensors.numpy.save_file({name: TENSORS[name]}, Path("m", shard))
    index = Path("m/model.safetensors.index.json")
    index.write_text(json.dumps({"weight_map": shards | (weight_map or {})}))
    return index


def test_shards(command):
    index = write_shards()
    Path("m/._model.safetensors").write_text("what macOS adds")
    Path("m/training_args.bin").write_text("no weights")
    assert_holds(command, index, TENSORS)
    assert_holds(command, "m", TENSORS)
    index.unlink()
    assert_holds(command, "m", TENSORS)


def test_shards_that_do_not_add_up(command):
    for weight_map, message in [
        ({"lost": "model-00001-of-00005.safetensors"}, "lacks 'lost'"),
        ({"lost": "gone.safetensors"}, "gone.safetensors: there is no such file"),
        ({"lost": "../m.safetensors"}, "outside its folder"),
        ({"lost": 3}, "damaged"),
    ]:
        assert message in command.refusal("analyze", write_shards(weight_map))
    write_shards().unlink()
    safetensors.numpy.save_file(TENSORS, "m/whole.safetensors")
    assert "whole.safetensors both hold" in command.refusal("analyze", "m")
    Path("m/whole.safetensors").unlink()
    Path("m/model-00002-of-00005.safetensors").unlink()
    assert "holds 4 of 5 shards" in command.refusal("analyze", "m")


def test_paths_that_are_no_checkpoint(command):
    assert "holds no checkpoint" in command.refusal("analyze", ".")
    assert "no such file" in command.refusal("analyze", "a\nb.npy")
    Path("config.json").write_text("{}")
    assert "no weight_map" in command.refusal("analyze", "config.json")
    Path("a.pt").write_text("version https://git-lfs.github.com/spec/v1\n")
    assert "git lfs pull" in command.refusal("analyze", "a.pt")
    torch.save({"epoch": 1}, "b.pt")
    assert "holds no tensors" in command.refusal("analyze", "b.pt")
    assert "name one: a.pt, b.pt" in command.refusal("analyze", ".")
