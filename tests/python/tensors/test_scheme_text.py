"""Schemes and formats as values and as text."""

import copy
import itertools
import pickle
import re

import fakequant as fq
import ml_dtypes
import pytest
import reference
from reference.schemes import MX_ELEMENTS
from support import assert_same_bits, custom_formats, varied

E8M0, E4M3 = "float8_e8m0fnu", "float8_e4m3fn"

SPELLINGS = [
    ("int8", fq.Scheme(fq.IntFormat(8))),
    ("uint8_narrow:symmetric=false", fq.Scheme(fq.IntFormat(8, False, True), symmetric=False)),
    ("e5m3b15_ieee", fq.Scheme(fq.FloatFormat(5, 3))),
    ("float8_e4m3fn", fq.Scheme(fq.FloatFormat(4, 3, specials="fn"))),
    ("int4:block=32", fq.Scheme(ml_dtypes.int4, block=32)),
    (" INT4 : Block = 32 ", fq.Scheme("int4", block=32)),
    ("uint8:axis=0,symmetric=false", fq.Scheme("uint8", axis=0, symmetric=False)),
    ("uint8: symmetric=False, AXIS=0", fq.Scheme("uint8", axis=0, symmetric=False)),
    ("float8_e4m3fn:block=128 X 64", fq.Scheme(E4M3, block=(128, 64))),
    ("int8:block=-1,rounding=Toward_Zero", fq.Scheme("int8", block=-1, rounding="toward_zero")),
    ("int8:axis=out", fq.Scheme("int8", axis="out")),
    ("MXFP8_E4M3", fq.Scheme(E4M3, block=32, scale_format=E8M0)),
    ("mxfp4_e2m1", fq.Scheme("float4_e2m1fn", block=32, scale_format=E8M0)),
    ("NVFP4", fq.Scheme("float4_e2m1fn", block=16, scale_format=E4M3)),
    ("mxfp4:block=16", fq.Scheme("float4_e2m1fn", block=16, scale_format=E8M0)),
    (
        "mxfp4:scale_rule=even",
        fq.Scheme("float4_e2m1fn", block=32, scale_format=E8M0, scale_rule="even"),
    ),
    *((name, fq.Scheme(of, block=32, scale_format=E8M0)) for name, of in MX_ELEMENTS.items()),
]


def many_schemes():
    places = [{}, {"axis": 0}, {"axis": -2, "block": 16}, {"block": -1}, {"block": (4, 8)}]
    places += [{"block": 32}, {"block": 16}, {"axis": "in", "block": 32}]
    scales = [{}, {"scale_format": "bfloat16"}, {"scale_format": "float16"}, {"scale_format": E4M3}]
    scales += [{"scale_format": E8M0, "scale_rule": rule} for rule in (None, "ceil", "even")]
    scales += [{"arithmetic": name} for name in ("divide", "reciprocal", "paddle")]
    formats = ["int8", "int4_narrow", "float4_e2m1fn", "e3m3b2_fnuz"]
    for format, place, scale in itertools.product(formats, places, scales):
        yield fq.Scheme(format, **place, **scale)
    for rule, rounding in itertools.product([None, "nudge"], reference.MODES):
        yield fq.Scheme("uint4", symmetric=False, scale_rule=rule, rounding=rounding)
    for format in custom_formats():
        yield fq.Scheme(str(format), axis=1)


@pytest.mark.parametrize(("text", "scheme"), SPELLINGS, ids=[text for text, _ in SPELLINGS])
def test_text_means_the_keywords(text, scheme):
    assert fq.Scheme(text) == scheme
    assert hash(fq.Scheme(text)) == hash(scheme)


HINTS = {
    "half fp16 F16 torch.float16": ["float16"],
    "bf16 bfloat paddle.bfloat16": ["bfloat16"],
    "float fp32 float64": ["float32"],
    "fp4 e2m1 FP4-E2M1 float4_e2m1fn_x2": ["float4_e2m1fn"],
    "fp8_e4m3fn e4m3fn float8e4m3fn": [E4M3, "float8_e4m3fnuz"],
    "bf8 float8_e5m2fn": ["float8_e5m2"],
    "fp6 float6": ["float6_e2m3fn", "float6_e3m2fn"],
    "mxfp6 MX-FP6": ["mxfp6_e2m3", "mxfp6_e3m2"],
    "mx_fp8 mxfp8_e4m3fn": ["mxfp8"],
    "mxint4": [f"int4:block=32,scale_format={E8M0}"],
    "nv_fp4 nvfp4_e2m1": ["nvfp4"],
    "qint8 i8 8bit int_8 8": ["int8"],
    "quint8 u8": ["uint8"],
    "int4_g128 int4-gs128 w4a16_g128 w4g128": ["int4:block=128"],
    "W4A16": ["int4:axis=out", "int4:block=128"],
    "w4a8": ["int4:axis=out", "int8"],
    "e5m3": ["e5m3b15_ieee"],
    "tf32": ["e8m10b127_ieee"],
    "NF_4 normalfloat4": ["nf4"],
    "q4_1 Q4_K_M iq4_xs": ["q4_0", "q8_0", "iq4_nl"],
    "nf3 lut4 1bit int1 uint1 bitnet": [],
}


@pytest.mark.parametrize(("spellings", "meant"), HINTS.items())
def test_another_librarys_spelling_gets_the_right_names_and_no_others(spellings, meant):
    for typed in spellings.split():
        with pytest.raises(ValueError, match=typed.lower()) as caught:
            fq.Scheme(typed)
        advice = str(caught.value).partition("; ")[2]
        assert re.findall(r"\b[a-z]+\d[\w:=,]*\b", advice) == meant, typed
    for each in meant:
        fq.Scheme(each)


def test_text_parses_back_to_an_equal_scheme():
    for scheme in many_schemes():
        text = str(scheme)
        assert fq.Scheme(text) == scheme
        assert fq.Scheme(text.upper().replace(",", " , ").replace("=", " = ")) == scheme


def test_different_schemes_differ_and_so_does_their_text():
    schemes = list(many_schemes())
    assert len(set(schemes)) == len({str(scheme) for scheme in schemes}) == len(schemes)


@pytest.mark.parametrize("name", [*MX_ELEMENTS, "nvfp4", "int4", "float8_e5m2", "int4:block=32"])
def test_the_shortest_text_is_kept(name):
    assert str(fq.Scheme(name)) == name


@pytest.mark.parametrize(
    "scheme", [fq.Scheme("int4"), fq.IntFormat(4), ml_dtypes.int4, " Int4 "], ids=repr
)
def test_a_format_is_a_scheme_with_one_scale(scheme):
    x = varied((4, 20))
    assert_same_bits(fq.fake_quantize(x, scheme), reference.fake_quantize(x, "int4"))


@pytest.mark.parametrize(
    "value",
    [fq.IntFormat(4, narrow=True), fq.FloatFormat(3, 0, 5, "fn"), fq.Scheme("mxfp4:axis=0")],
    ids=str,
)
def test_copies_are_equal(value):
    assert pickle.loads(pickle.dumps(value)) == value
    assert copy.deepcopy(value) == value


def test_the_default_bias_is_ieees():
    assert fq.FloatFormat(5, 2) == fq.FloatFormat(5, 2, bias=15) != fq.FloatFormat(5, 2, bias=16)
