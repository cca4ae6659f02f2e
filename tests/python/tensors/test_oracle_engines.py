"""The named schemes of GGUF and bitsandbytes, against those packages."""

import sys

import fakequant as fq
import gguf
import ml_dtypes
import numpy as np
import pytest
from support import (
    BFLOAT16,
    assert_same_bits,
    generator,
    to_numpy,
    to_torch,
    varied,
    with_neighbours,
)


def weights(dtype=np.float32):
    x = varied((256, 512), dtype)
    x[3, 64:128] = 0
    x[4] = np.abs(x[4])
    return x


def awkward(dtype):
    """Rows of 200, which no block divides, of every size that the dtype holds."""
    info = ml_dtypes.finfo(dtype)
    powers = np.linspace(info.minexp - info.nmant, info.maxexp, 64).astype(int)
    x = np.ldexp(generator().uniform(-0.99, 0.99, (64, 200)), powers[:, None]).astype(dtype)
    x[:, :64] = 0
    x[:, 64:68] = np.abs(x).max(1, keepdims=True) * np.array([1, -1, -1, 1], dtype)
    x[::5, 130], x[::7, 170] = np.inf, -np.inf
    return x


def saturated(values, dtype):
    most = float(ml_dtypes.finfo(dtype).max)
    return np.clip(values, -most, most).astype(dtype)


@pytest.fixture
def bitsandbytes(monkeypatch):
    # On some processors, importing bitsandbytes would download a kernel with this package.
    monkeypatch.setitem(sys.modules, "kernels", None)
    import torch
    from bitsandbytes import functional

    with torch.compiler.set_stance("force_eager"):
        yield functional


def nf4_bytes(q):
    pairs = q.codes.reshape(-1, 2)
    return pairs[:, :1] << 4 | pairs[:, 1:]


def gguf_type(name):
    return gguf.GGMLQuantizationType[name.upper()]


def gguf_blocks(q, name):
    """A float16, then 32 codes. Byte j of 4-bit ones holds codes j and j + 16."""
    codes = np.pad(q.codes, [(0, 0), (0, -q.codes.shape[1] % 32)])
    codes = (codes + (8 if name == "q4_0" else 0)).view(np.uint8).reshape(-1, 32)
    if name != "q8_0":
        codes = codes[:, :16] | codes[:, 16:] << 4
    scales = q.scale.astype(np.float16).reshape(-1, 1).view(np.uint8)
    return np.hstack([scales, codes]).reshape(len(q.codes), -1)


@pytest.mark.parametrize("name", ["q8_0", "q4_0", "iq4_nl"])
@pytest.mark.parametrize("size", [1e-7, 1e-4, 1, 1e7])
def test_gguf_stores_our_values(name, size):
    x = weights() * np.float32(size)
    stored = gguf.dequantize(gguf_blocks(fq.quantize(x, name), name), gguf_type(name))
    assert_same_bits(fq.fake_quantize(x, name), stored, x)
    assert not stored[3, 64:128].any()


@pytest.mark.parametrize("name", ["q8_0", "q4_0", "iq4_nl"])
@pytest.mark.parametrize("dtype", [np.float32, np.float16, BFLOAT16])
def test_gguf_stores_our_values_of_awkward_input(name, dtype):
    x = awkward(dtype)
    stored = gguf.dequantize(gguf_blocks(fq.quantize(x, name), name), gguf_type(name))
    assert_same_bits(fq.fake_quantize(x, name), saturated(stored[:, :200], dtype), x)


@pytest.mark.parametrize("name", ["q8_0", "q4_0"])
def test_ggufs_quantizer_keeps_our_values(name):
    x = weights().reshape(-1, 32)
    x[::3, 0], x[::3, 1] = np.abs(x[::3]).max(1), -np.abs(x[::3]).max(1)
    x = x[np.abs(x).max(1) > 2.0**-7]
    blocks = gguf.quantize(fq.fake_quantize(x, name), gguf_type(name))
    assert_same_bits(gguf_blocks(fq.quantize(x, name), name), blocks)


def test_every_code_lowers_the_error_to_ggufs():
    x = generator().standard_normal((512, 512)).astype(np.float32)
    kind = gguf_type("q4_0")
    theirs = np.linalg.norm(gguf.dequantize(gguf.quantize(x, kind), kind) - x)
    plain = "int4:block=32,scale_format=float16"
    ratios = {plain: 1.13, f"{plain},scale_rule=full": 1.10, "q4_0": 1, "iq4_nl": 0.93}
    for scheme, ratio in ratios.items():
        ours = np.linalg.norm(fq.fake_quantize(x, scheme) - x)
        assert ours / theirs == pytest.approx(ratio, abs=0.007), scheme


@pytest.mark.parametrize("name", ["q8_0", "q4_0", "iq4_nl", "nf4", "binary", "ternary"])
def test_nan_has_no_code_and_moves_no_scale(name):
    x = weights()[0]
    expected = fq.fake_quantize(x[:-1], name)
    x[-1] = np.nan
    assert_same_bits(fq.fake_quantize(x, name), np.append(expected, x[-1]))
    with pytest.raises(ValueError, match="NaN"):
        fq.quantize(x, name)


@pytest.mark.parametrize("name", ["q8_0", "q4_0"])
@pytest.mark.parametrize("dtype", [np.float32, BFLOAT16])
def test_ggufs_quantizer_differs_only_at_ties(name, dtype):
    x = weights(dtype).astype(np.float32).reshape(-1, 32)
    # Below, a scale is subnormal in float16 and has fewer bits.
    x = x[np.abs(x).max(1) > 2.0**-7]
    blocks = gguf.quantize(x, gguf_type(name))
    their_scale = blocks[:, :2].copy().view(np.float16).astype(np.float32)
    scale = fq.quantize(x, name).scale
    assert_same_bits(np.abs(scale), np.abs(their_scale))
    has_one_extreme = x.max(1) != -x.min(1)
    assert (scale == their_scale)[has_one_extreme].all()

    ours = fq.fake_quantize(x, name, scale=their_scale)
    theirs = gguf.dequantize(blocks, gguf_type(name))
    steps = np.abs(x.astype(np.float64) / their_scale)
    near_tie = np.abs(steps % 1 - 0.5) <= steps * 2.0**-11 + 1e-6
    assert (ours == theirs)[~near_tie].all()
    assert near_tie.mean() < 0.06
    assert (np.abs(ours - x) <= np.abs(theirs - x) + 1e-5 * np.abs(scale)).all()


def test_iq4_nl_has_ggufs_table():
    assert fq.Scheme("iq4_nl").format.values == gguf.quants.IQ4_NL.kvalues


@pytest.mark.parametrize("dtype", [np.float32, np.float16, BFLOAT16])
def test_nf4_is_bitsandbytes(dtype, bitsandbytes):
    x = weights(dtype)
    table = bitsandbytes.get_4bit_type("nf4", device="cpu").numpy()
    ties = with_neighbours((table[1:] + table[:-1]) / 2, dtype)
    x[: len(ties), :64] = 1
    x[: len(ties), 1] = ties
    packed, state = bitsandbytes.quantize_4bit(to_torch(x), blocksize=64, quant_type="nf4")
    theirs = bitsandbytes.dequantize_4bit(packed, state)
    q = fq.quantize(x, "nf4")
    assert_same_bits(nf4_bytes(q), packed.numpy())
    assert_same_bits(q.scale.ravel(), state.absmax.numpy())
    assert_same_bits(fq.fake_quantize(x, "nf4"), to_numpy(theirs), x)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, BFLOAT16])
def test_bitsandbytes_stores_our_values_of_awkward_input(dtype, bitsandbytes):
    # Its blocks run over the flattened tensor, and the last of these is short.
    x = awkward(dtype)[1:].reshape(1, -1)
    q = fq.quantize(x, "nf4")
    _, state = bitsandbytes.quantize_4bit(to_torch(x), blocksize=64, quant_type="nf4")
    state.absmax = to_torch(q.scale.ravel())
    stored = bitsandbytes.dequantize_4bit(to_torch(nf4_bytes(q)), state)
    assert_same_bits(fq.fake_quantize(x, "nf4"), to_numpy(stored), x)
