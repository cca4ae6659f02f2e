"""The named schemes of GGUF and bitsandbytes, against those packages."""

import sys

import fakequant as fq
import gguf
import numpy as np
import pytest
from support import BFLOAT16, assert_same_bits, to_numpy, to_torch, varied, with_neighbours


def weights(dtype=np.float32):
    x = varied((256, 512), dtype)
    x[3, 64:128] = 0
    x[4] = np.abs(x[4])
    return x


def gguf_type(name):
    return gguf.GGMLQuantizationType[name.upper()]


def gguf_blocks(q, name):
    """A float16, then 32 codes. Byte j of 4-bit ones holds codes j and j + 16."""
    codes = (q.codes + (8 if name == "q4_0" else 0)).view(np.uint8).reshape(-1, 32)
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
def test_nf4_is_bitsandbytes(dtype, monkeypatch):
    # On some processors, importing bitsandbytes would download a kernel with this package.
    monkeypatch.setitem(sys.modules, "kernels", None)
    import torch
    from bitsandbytes import functional

    x = weights(dtype)
    table = functional.get_4bit_type("nf4", device="cpu").numpy()
    ties = with_neighbours((table[1:] + table[:-1]) / 2, dtype)
    x[: len(ties), :64] = 1
    x[: len(ties), 1] = ties
    with torch.compiler.set_stance("force_eager"):
        packed, state = functional.quantize_4bit(to_torch(x), blocksize=64, quant_type="nf4")
        theirs = functional.dequantize_4bit(packed, state)
    q = fq.quantize(x, "nf4")
    pairs = q.codes.reshape(-1, 2)
    assert_same_bits(pairs[:, :1] << 4 | pairs[:, 1:], packed.numpy())
    assert_same_bits(q.scale.ravel(), state.absmax.numpy())
    assert_same_bits(fq.fake_quantize(x, "nf4"), to_numpy(theirs), x)
