"""Stochastic rounding: which draw each element gets, and what it does with it."""

import fakequant as fq
import numpy as np
import pytest
import reference
import torch
from reference.philox import draws
from support import assert_same_bits, each_dtype, to_numpy, to_torch, varied


def cast(x, format="int8", **options):
    return fq.cast(x, format, rounding="stochastic", **options)


@pytest.mark.parametrize("seed", [0, 1, 2**32 - 1, 2**32, 2**63 + 12345, 2**64 - 1])
@pytest.mark.parametrize("offset", [0, 1, 2, 3, 61, 2**32 - 9, 2**34 - 101, 2**62 + 3])
def test_seed_and_offset_use_both_words(seed, offset):
    x = varied((3, 101))
    expected = reference.cast(x, "int8", rounding="stochastic", seed=seed, offset=offset)
    assert_same_bits(cast(x, seed=seed, offset=offset), expected, x)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("random_bits", range(1, 24))
def test_the_threshold_is_exact(random_bits, dtype):
    """Puts each value within a quarter, a half or a whole unit of its own draw."""
    top = (draws((2048,), 5) >> (32 - random_bits)).astype(np.float64)
    for nudge in (0, 0.25, 0.5, 0.75, 1):
        position = (top + nudge) / 2**random_bits
        for name, x in [
            ("int8", position),
            ("float4_e2m1fn", -position / 2),
            ("float8_e5m2", 4 + position),
        ]:
            x = x.astype(dtype)
            options = {"seed": 5, "random_bits": random_bits}
            expected = reference.cast(x, name, rounding="stochastic", **options)
            assert_same_bits(cast(x, name, **options), expected, x, name)


@each_dtype
@pytest.mark.parametrize(("start", "stop"), [(0, 5), (1, 70), (7, 8), (130, 1000)])
def test_a_slice_with_its_offset_equals_that_part_of_the_whole(start, stop, dtype):
    x = varied((1000,), dtype)
    whole = cast(x, "float4_e2m1fn", seed=3)
    assert_same_bits(cast(x[start:stop], "float4_e2m1fn", seed=3, offset=start), whole[start:stop])


@pytest.mark.parametrize("options", ["axis=0", "block=16", "block=-1,symmetric=false"])
def test_a_shard_of_rows_equals_those_rows_of_the_whole(options):
    x, scheme = varied((9, 45)), f"int4:{options},rounding=stochastic"
    shard = fq.fake_quantize(x[5:], scheme, seed=3, offset=5 * 45)
    assert_same_bits(shard, fq.fake_quantize(x, scheme, seed=3)[5:])


def test_schemes_take_random_bits():
    x, scheme = varied((9, 70)), "mxfp4:rounding=stochastic"
    options = {"seed": 2**40 + 1, "offset": 3, "random_bits": 3}
    expected = reference.fake_quantize(x, scheme, **options)
    assert_same_bits(fq.fake_quantize(x, scheme, **options), expected, x)


@pytest.mark.parametrize(("name", "value"), [("int4", -2.7), ("float8_e4m3fn", 17.3)])
def test_the_mean_is_the_input(name, value):
    rounded = cast(np.full(400_000, value, np.float32), name, seed=1)
    near, far = np.unique(rounded).tolist()
    assert near < value < far
    assert rounded.mean(dtype=np.float64) == pytest.approx(value, abs=0.004 * (far - near))


def test_no_seed_draws_one_from_numpy():
    x = np.full(256, 0.5, np.float32)
    np.random.seed(1)  # noqa: NPY002
    first, second = cast(x), cast(x)
    np.random.seed(1)  # noqa: NPY002
    assert_same_bits(cast(x), first)
    assert not np.array_equal(first, second)


def test_no_seed_draws_one_from_torch():
    x = torch.full((256,), 0.5)
    torch.manual_seed(1)
    first, second = cast(x), cast(x)
    torch.manual_seed(1)
    assert torch.equal(cast(x), first)
    assert not torch.equal(first, second)


def test_a_tensor_may_hold_the_seed():
    x, seed = varied((200,)), 2**40 + 7
    actual = cast(to_torch(x), seed=torch.tensor(seed))
    assert_same_bits(to_numpy(actual), reference.cast(x, "int8", rounding="stochastic", seed=seed))
