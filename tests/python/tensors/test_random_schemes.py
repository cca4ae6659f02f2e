"""Seeded random combinations of every option, for the pairs that no other test thought of."""

import fakequant as fq
import pytest
import reference
from random_cases import random_input, random_scheme
from support import assert_same_bits, generator, randomness


@pytest.mark.parametrize("batch", range(20))
def test_random_schemes(batch):
    rng = generator(batch)
    for _ in range(100):
        x = random_input(rng)
        scheme = random_scheme(rng, x.ndim)
        options = randomness(scheme, seed=batch)
        expected = reference.fake_quantize(x, scheme, **options)
        assert_same_bits(fq.fake_quantize(x, scheme, **options), expected, x, scheme)
