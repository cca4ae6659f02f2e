"""A mistake raises ValueError or TypeError, and says what was given and what is allowed."""

import fakequant as fq
import numpy as np
import pytest
import torch

X = np.ones((4, 6), np.float32)
LEAF, LEARNED = torch.ones(4, 6, requires_grad=True), torch.ones((), requires_grad=True)
E8M0, E4M3 = "float8_e8m0fnu", "float8_e4m3fn"


def case(function, *arguments, says, **keywords):
    """A call, and the words, separated by spaces, that its message must hold."""
    shown = [f"{type(a).__name__}" if hasattr(a, "ndim") else repr(a) for a in arguments]
    label = f"{function.__name__}({', '.join([*shown, *keywords])})"
    return pytest.param(lambda: function(*arguments, **keywords), says.split(), id=label)


def check(error, call, words):
    with pytest.raises(error) as caught:
        call()
    assert [word for word in words if word not in str(caught.value)] == [], str(caught.value)


MISSPELT = [
    case(fq.cast, X, "float8_e4m3nf", says="float8_e4m3nf float8_e4m3fn"),
    case(fq.cast, X, "bfloat61", says="bfloat61 bfloat16"),
    case(fq.cast, X, "itn8", says="itn8 int8"),
    case(fq.cast, X, "e4m3", says="float8_e4m3fn float8_e4m3fnuz float8_e4m3b11fnuz"),
    case(fq.cast, X, "fp8", says="float8_e4m3fn float8_e5m2"),
    case(fq.cast, X, "int8", rounding="nearest", says="rounding nearest_even"),
    case(fq.cast, X, "int8", rounding="stocastic", says="stocastic stochastic"),
    case(fq.FloatFormat, 4, 3, specials="fnu", says="specials fnuz"),
    case(fq.fake_quantize, X, "mxpf4", says="mxpf4 mxfp4"),
    case(fq.fake_quantize, X, "nvpf4", says="nvpf4 nvfp4"),
    case(fq.fake_quantize, X, "fp8:axis=0", says="float8_e4m3fn float8_e5m2"),
    case(fq.fake_quantize, X, "int4:blok=32", says="blok block"),
    case(fq.fake_quantize, X, "mxfp4:scale_rule=flor", says="flor floor"),
    case(fq.Scheme, "int4", arithmetic="recip", says="arithmetic reciprocal"),
    case(fq.Scheme, "int4", scale_format="bfloat", says="scale_format bfloat16"),
    case(fq.fake_quantize, torch.ones(2), "int4", estimator="cliped", says="cliped clipped"),
    case(fq.fake_quantize, X, "int4", estimator="cliped", says="cliped clipped"),
]

BAD_FORMATS = [
    case(fq.IntFormat, 1, says="bits 1 2 16"),
    case(fq.IntFormat, 17, says="bits 17 2 16"),
    case(fq.IntFormat, 2**40, says="bits"),
    case(fq.cast, X, "int17", says="17 16"),
    case(fq.FloatFormat, 1, 3, says="exponent_bits 1 2 8"),
    case(fq.FloatFormat, 9, 3, says="exponent_bits 9 2 8"),
    case(fq.FloatFormat, 4, 24, says="mantissa_bits 24 23"),
    case(fq.FloatFormat, 4, -1, says="mantissa_bits -1 23"),
    case(fq.FloatFormat, 4, 3, bias=129, says="bias 129 128"),
    case(fq.FloatFormat, 4, 3, bias=-1, says="bias -1 128"),
    case(fq.FloatFormat, 4, 0, says="ieee mantissa"),
    case(fq.cast, X, E8M0, says=f"{E8M0} scale"),
    case(fq.fake_quantize, X, E8M0, says=f"{E8M0} scale"),
    case(fq.cast, X, "", says="format"),
]

BAD_SCHEMES = [
    case(fq.Scheme, "int4", block=0, says="block 0"),
    case(fq.Scheme, "int4", block=-2, says="block -2"),
    case(fq.Scheme, "int4", block=(4, 0), says="block 0"),
    case(fq.Scheme, "int4", block=(2, 2, 2), says="block"),
    case(fq.Scheme, "int4", axis=0, block=(2, 2), says="axis"),
    case(fq.Scheme, E4M3, symmetric=False, says="symmetric integer"),
    case(fq.Scheme, "uint8_narrow", says="symmetric"),
    case(fq.Scheme, "int4", scale_rule="nudge", says="scale_rule nudge"),
    case(fq.Scheme, "int4", scale_rule="floor", says="scale_rule floor"),
    case(fq.Scheme, "int4", scale_format=E8M0, scale_rule="cover", says="scale_rule cover"),
    case(fq.Scheme, "int4", scale_format=E8M0, symmetric=False, says="symmetric"),
    case(fq.Scheme, "int4", scale_format=E4M3, symmetric=False, says="symmetric"),
    case(fq.Scheme, "int4", scale_format="float8_e5m2", says="scale_format float8_e5m2"),
    case(fq.Scheme, "int4", arithmetic="paddle", symmetric=False, says="paddle symmetric"),
    case(fq.Scheme, "int4", arithmetic="paddle", scale_format="float16", says="paddle float32"),
    case(fq.Scheme, "bfloat16", arithmetic="paddle", says="arithmetic 65535 bfloat16"),
    case(fq.fake_quantize, X, "int4:block", says="block"),
    case(fq.fake_quantize, X, "int4:block=", says="block"),
    case(fq.fake_quantize, X, "int4:block=3.5", says="block 3.5"),
    case(fq.fake_quantize, X, "int4:block=99999999999999999999", says="block"),
    case(fq.fake_quantize, X, "int4:axis=0,axis=1", says="axis"),
    case(fq.fake_quantize, X, "int4:symmetric=maybe", says="symmetric maybe"),
]

BAD_ARGUMENTS = [
    case(fq.fake_quantize, X, "int4:axis=2", says="axis 2"),
    case(fq.fake_quantize, X, "int4:axis=-3", says="axis -3"),
    case(fq.fake_quantize, X, "int4:axis=out", says="axis out"),
    case(fq.fake_quantize, X[0], "int4:block=2x2", says="2"),
    case(fq.fake_quantize, X[0, 0, ...], "mxfp4", says="axis"),
    case(fq.fake_quantize, X, "int4:axis=0", scale=X[0], says="scale 4 6"),
    case(fq.fake_quantize, X, "int4:block=3", scale=X[:2, :4], says="scale 4 2"),
    case(fq.fake_quantize, X, "int4", scale=1, range=1, says="scale range"),
    case(fq.fake_quantize, X, "int4:arithmetic=paddle", scale=1, says="paddle range"),
    case(fq.fake_quantize, X, "int4:symmetric=false", range=1, says="range symmetric"),
    case(fq.fake_quantize, X, "int4:symmetric=false", scale=1, says="zero_point"),
    case(fq.fake_quantize, X, "int4:symmetric=false", zero_point=1, says="zero_point scale"),
    case(fq.fake_quantize, X, "int4", scale=1, zero_point=1, says="zero_point symmetric"),
    case(fq.fake_quantize, X, "int4", tensor_scale=1, says="tensor_scale"),
    case(fq.cast, X, "int4", rounding="stochastic", random_bits=0, says="random_bits 0 23"),
    case(fq.cast, X, "int4", rounding="stochastic", random_bits=24, says="random_bits 24 23"),
    case(fq.cast, X, "int4", rounding="stochastic", offset=-1, says="offset -1"),
    case(fq.cast, X, "int4", rounding="stochastic", seed=2**64, says="seed"),
    case(fq.cast, X, "int4", out=X.T.copy(), says="out 4 6"),
    case(fq.cast, X, "int4", out=np.frombuffer(X.tobytes(), X.dtype).reshape(4, 6), says="out"),
    case(fq.quantize_gradient, X, "int4:axis=2", says="axis 2"),
    case(fq.quantize_gradient, LEAF, "itn4", says="itn4 int4"),
    case(fq.quantize_gradient, LEAF, "int4:axis=2", says="axis 2 4 6"),
    case(fq.quantize_gradient, LEAF, "int4:axis=out", says="axis out"),
    case(fq.quantize_gradient, LEAF, "int4:axis=0", scale=X[0], says="scale 4 6"),
    case(fq.quantize_gradient, LEAF, "int4", scale=1, range=1, says="scale range"),
    case(fq.quantize_gradient, LEAF, "int4:symmetric=false", scale=1, says="zero_point"),
    case(fq.quantize_gradient, LEAF, "int4", tensor_scale=1, says="tensor_scale"),
    case(fq.quantize_gradient, LEAF, "int4", scale=LEARNED, says="scale gradient detach"),
    case(fq.fake_quantize, LEAF, "nvfp4", tensor_scale=LEARNED, says="tensor_scale gradient"),
    case(fq.fake_quantize, LEAF, "int4", scale=1, zero_point=LEARNED, says="zero_point symmetric"),
    case(fq.fake_quantize, LEAF, "int4:symmetric=false", zero_point=LEARNED, says="scale"),
    case(fq.fake_quantize, torch.ones(2), "int4", scale=LEARNED, out=torch.ones(2), says="out"),
    case(fq.set_num_threads, -1, says="-1"),
]

BAD_TYPES = [
    case(fq.cast, [1.0, 2.0], "int4", says="x list"),
    case(fq.cast, X.astype(np.int32), "int4", says="x int32 float32"),
    case(fq.cast, X.astype(np.complex64), "int4", says="x complex64 float32"),
    case(fq.fake_quantize, torch.ones(2, dtype=torch.int64), "int4", says="x int64 float32"),
    case(fq.cast, X, 8, says="format int"),
    case(fq.cast, X, None, says="format None"),
    case(fq.fake_quantize, X, 8, says="scheme int"),
    case(fq.cast, X, "int4", rounding=1, says="rounding"),
    case(fq.cast, X, "int4", rounding="stochastic", seed=1.5, says="seed"),
    case(fq.cast, X, "int4", out=X.astype(np.float64), says="out float64 float32"),
    case(fq.cast, X, "int4", out=torch.ones(4, 6), says="out"),
    case(fq.fake_quantize, X, "int4", scale="1", says="scale str"),
    case(fq.quantize_gradient, [1.0], "int4", says="x list"),
    case(fq.IntFormat, 4.0, says="bits float"),
    case(fq.FloatFormat, "4", 3, says="exponent_bits str"),
    case(fq.Scheme, "int4", axis=1.0, says="axis float"),
    case(fq.Scheme, "int4", block=2.5, says="block float"),
    case(fq.dequantize, X, says="ndarray"),
]


@pytest.mark.parametrize(("call", "words"), MISSPELT)
def test_a_misspelt_name_gets_the_nearest_valid_ones(call, words):
    check(ValueError, call, words)


@pytest.mark.parametrize(("call", "words"), [*BAD_FORMATS, *BAD_SCHEMES, *BAD_ARGUMENTS])
def test_a_bad_value(call, words):
    check(ValueError, call, words)


@pytest.mark.parametrize(("call", "words"), BAD_TYPES)
def test_a_bad_type(call, words):
    check(TypeError, call, words)
