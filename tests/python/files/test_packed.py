"""Packed tensors keep their bits, in our loader and in one that follows the manual."""

import dataclasses
import json
import math
import re
from pathlib import Path

import fakequant as fq
import ml_dtypes
import numpy as np
import pytest
import reference
import safetensors.numpy
from support import BFLOAT16, assert_same_bits, each_dtype, generator, run_python, varied

FIXTURE = Path(__file__).parents[1] / "fixtures" / "packed_v1.safetensors"
# The fixture holds these, of `ramp()`, under their own text.
SCHEMES = [
    "int8",
    "int2:axis=0",
    "int3:block=8,scale_format=float16",
    "int4_narrow:block=2x8,scale_format=bfloat16",
    "uint5:block=8,symmetric=false",
    "int12:axis=1,symmetric=false",
    "uint16",
    "int4:axis=0,arithmetic=paddle",
    "float8_e5m2:block=-1",
    "bfloat16",
    "mxfp4",
    "mxfp6_e3m2",
    "mxint8",
    "nvfp4",
]
FLOATS = {
    (5, 2): "float8_e5m2",
    (8, 7): "bfloat16",
    (2, 1): "float4_e2m1fn",
    (3, 2): "float6_e3m2fn",
}


def ramp():
    return (np.arange(-50, 55, dtype=np.float32) ** 3 / 1024).reshape(3, 35)


def raw(path):
    with safetensors.safe_open(path, "numpy") as file:
        return safetensors.numpy.load_file(path), file.metadata()


def decode_by_the_manual(stored, name, description):
    """Uses nothing of fakequant's."""
    scheme, shape = reference.parse_scheme(description["scheme"]), description["shape"]
    format = scheme.format

    def stream(part, shape):
        number, b = int.from_bytes(stored[name + part].tobytes(), "little"), format.bits
        assert stored[name + part].shape == (math.ceil(math.prod(shape) * b / 8),)
        codes = np.reshape([number >> i * b & 2**b - 1 for i in range(math.prod(shape))], shape)
        if format.is_integer:
            return (codes - (format.min < 0) * (codes >> b - 1 << b)).astype(np.float32)
        dtype = np.dtype(getattr(ml_dtypes, FLOATS[format.exponent_bits, format.mantissa_bits]))
        return codes.astype(f"u{dtype.itemsize}").view(dtype).astype(np.float32)

    def spread(groups):
        if scheme.block is None and scheme.axis is not None:
            return np.expand_dims(groups, 1 - scheme.axis)
        tile = scheme.block if isinstance(scheme.block, tuple) else (1, scheme.block)
        for axis, length in enumerate(tile if scheme.block else ()):
            groups = groups.take(np.arange(shape[axis]) // (length % 2**31), axis)
        return groups

    codes = stream(":codes", shape)
    if name + ":range" in stored:
        return codes * spread(stored[name + ":range"]) / np.float32(format.max)
    step = stored[name + ":scale"]
    if step.dtype.kind == "u":
        step = step.view(getattr(ml_dtypes, scheme.scale_format))
    step = step.astype(np.float32) * stored.get(name + ":tensor_scale", np.float32(1))
    if name + ":zero_point" in stored:
        codes = codes - spread(stream(":zero_point", step.shape))
    return codes * spread(step)


def test_the_manual_suffices_to_read_a_file(tmp_path):
    fq.save_packed({each: fq.quantize(ramp(), each) for each in SCHEMES}, tmp_path / "p")
    stored, metadata = raw(tmp_path / "p")
    assert (metadata["fakequant.kind"], metadata["fakequant.version"]) == ("packed", "3")
    index = json.loads(metadata["tensors"])
    assert list(index) == SCHEMES
    for name, description in index.items():
        actual = decode_by_the_manual(stored, name, description)
        np.testing.assert_array_equal(actual, fq.fake_quantize(ramp(), name), name, strict=True)


def test_the_first_version_still_opens_without_a_framework():
    run_python(f"""
import sys
sys.modules.update(torch=None, paddle=None)
import fakequant
fakequant.load_packed({str(FIXTURE)!r})
""")
    loaded = fq.load_packed(FIXTURE)
    assert_same_bits(loaded["plain"], ramp())
    for scheme in SCHEMES:
        np.testing.assert_array_equal(
            fq.dequantize(loaded[scheme]), reference.fake_quantize(ramp(), scheme), strict=True
        )


def assert_round_trip(tensors, path):
    fq.save_packed(tensors, path)
    loaded = fq.load_packed(path)
    assert list(loaded) == list(tensors)
    for name, q in tensors.items():
        np.testing.assert_equal(vars(loaded[name]), vars(q), name)
        assert_same_bits(fq.dequantize(loaded[name]), fq.dequantize(q), context=name)


@each_dtype
@pytest.mark.parametrize("shape", [(5, 37), (2, 3, 33), (0, 4)])
def test_every_field_comes_back(dtype, shape, tmp_path):
    x = varied(shape, dtype)
    schemes = [*SCHEMES, *(fq.IntFormat(bits) for bits in range(2, 17))]
    schemes += [fq.FloatFormat(8, 10), fq.FloatFormat(8, 23), fq.FloatFormat(2, 0, None, "none")]
    assert_round_trip({str(each): fq.quantize(x, each) for each in schemes}, tmp_path / "p")


def test_unusual_scales_come_back(tmp_path):
    x = np.float32([[0, 0], [1e-40, 0], [3e38, 1], [np.inf, 1]])
    tensors = {each: fq.quantize(x, each) for each in ("mxfp8", "nvfp4", SCHEMES[2], SCHEMES[3])}
    for scheme in "mxfp4", "nvfp4", "int8:scale_format=float16":
        tensors["given " + scheme] = fq.quantize(ramp(), scheme, scale=0.1)
    tensors["scalar"] = fq.quantize(np.array(0.3, np.float32), "int4:scale_format=float8_e8m0fnu")
    assert_round_trip(tensors, tmp_path / "p")
    stored = raw(tmp_path / "p")[0]
    assert [stored[name + ":scale"].itemsize for name in tensors] == [1, 1, 2, 2, 4, 4, 4, 1]


def test_plain_tensors_come_back(tmp_path):
    tensors = {"a:b é": ramp().T, "bits": ramp() > 0, "n": np.int64(3), "e": np.ones((0, 2))}
    tensors |= {"narrow": ramp().astype(BFLOAT16), "one": np.array(-0.0, BFLOAT16)}
    fq.save_packed(tensors, tmp_path / "p")
    for name, actual in fq.load_packed(tmp_path / "p").items():
        assert_same_bits(actual, tensors.pop(name))
    assert not tensors


def test_complex_and_float8_take_the_second_version(tmp_path):
    tensors = {"z": np.complex64([[1 + 2j, 3j], [4, 5]]).T, "one": np.array(1 - 1j)}
    tensors["narrow"] = np.array([1, -2], ml_dtypes.float8_e4m3fn)
    fq.save_packed(tensors, tmp_path / "p")
    stored, metadata = raw(tmp_path / "p")
    assert metadata["fakequant.version"] == "2"
    assert {name: each.tolist() for name, each in stored.items()} == {
        "z": [[[1, 2], [4, 0]], [[0, 3], [5, 0]]],
        "one": [1, -1],
        "narrow": [0x38, 0xC0],
    }
    for name, actual in fq.load_packed(tmp_path / "p").items():
        np.testing.assert_array_equal(actual, tensors[name], strict=True)


@pytest.mark.parametrize("value", [-1, np.nan, np.inf])
@pytest.mark.parametrize("part", ["int8:scale", f"{SCHEMES[7]}:range", "nvfp4:tensor_scale"])
def test_a_damaged_scale_is_refused(part, value, tmp_path):
    stored, metadata = raw(FIXTURE)
    stored[part][...] = value
    safetensors.numpy.save_file(stored, tmp_path / "p", metadata)
    with pytest.raises(ValueError, match=f"damaged: {part.split(':')[0]}.* must be finite"):
        fq.load_packed(tmp_path / "p")


@pytest.mark.parametrize(
    ("scheme", "bits"),
    [("mxfp4", 4.25), ("nvfp4", 4.5), ("mxfp6_e2m3", 6.25), (SCHEMES[2], 5), (SCHEMES[4], 9.625)],
)
def test_bits_for_each_value(scheme, bits, tmp_path):
    fq.save_packed({"w": fq.quantize(varied((256, 256)), scheme)}, tmp_path / "p")
    assert 0 < (tmp_path / "p").stat().st_size - bits * 256 * 256 / 8 < 512


def test_a_refusal_writes_nothing(tmp_path):
    q = fq.quantize(ramp(), "int4:axis=0")
    for tensors, error, message in (
        (q, TypeError, "tensors must be a dict"),
        ({1: q}, TypeError, "each name in tensors must be a string"),
        ({"w": [1.0]}, TypeError, "'w' must be a NumPy array"),
        ({"w": np.array(["a"])}, TypeError, "'w' must be one of .* got str"),
        ({"w": np.ma.ones(2)}, ValueError, "'w' .* masked"),
        ({"w": dataclasses.replace(q, scale=-q.scale)}, ValueError, "'w': its scale must be"),
        ({"w": q, "w:codes": ramp()}, ValueError, "'w:codes' is taken"),
        ({"w": dataclasses.replace(q, codes=q.codes * 2)}, ValueError, "'w': .* code that int4"),
        ({"w": dataclasses.replace(q, scale=None)}, ValueError, "'w': .* needs a scale"),
        ({"w": dataclasses.replace(q, scale=q.scale[1:])}, ValueError, r"'w': .* shape \(3,\)"),
    ):
        with pytest.raises(error, match=message):
            fq.save_packed(tensors, tmp_path / "p")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("key", "old", "new", "message"),
    [
        ("fakequant.version", "1", "99", "needs a newer fakequant"),
        ("fakequant.kind", "packed", "other", "not a 'packed' file"),
        ("tensors", "[3, 35]", f"[{2**40}, {2**40}]", "'plain' must be float32 of shape"),
        ("tensors", '"scheme": "int8"', '"scheme": "int7"', r"must be uint8 of shape \(92,\)"),
        ("tensors", '"int8":', '"other":', "lacks 'other:codes'"),
    ],
)
def test_a_wrong_header_is_named(key, old, new, message, tmp_path):
    stored, metadata = raw(FIXTURE)
    metadata[key] = metadata[key].replace(old, new, 1)
    safetensors.numpy.save_file(stored, tmp_path / "p", metadata)
    with pytest.raises(ValueError, match=message):
        fq.load_packed(tmp_path / "p")


def test_a_damaged_file_loads_or_is_refused_by_name(tmp_path):
    rng, path, data = generator("fuzz"), tmp_path / "p", FIXTURE.read_bytes()
    stored, metadata = raw(FIXTURE)
    values = list(re.finditer(r'"[^"]*"|\d+|\[.*?\]', metadata["tensors"]))
    oddities = ["null", "-1", "1e400", "[]", "{}", "true", '"mxfp4"', '"int8:axis=out"', str(2**70)]
    oddities += ["[0, 281474976710656]", '"float64"', '"bfloat16"', "[" * 5000, '"\\ud800"']
    refused = 0
    for case in range(600):
        if case % 3:
            at, text = values[rng.integers(len(values))], metadata["tensors"]
            text = text[: at.start()] + rng.choice(oddities) + text[at.end() :]
            safetensors.numpy.save_file(stored, path, {**metadata, "tensors": text})
        else:
            at = rng.integers(len(data))
            path.write_bytes(data[:at] + (rng.bytes(1) + data[at + 1 :] if case % 2 else b""))
        try:
            fq.load_packed(path)
        except ValueError as error:
            assert str(path) in str(error)
            refused += 1
    assert 400 < refused < 600
