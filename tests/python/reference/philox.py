"""Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011), on arrays of counters."""

import numpy as np

WORD = 2**32 - 1
MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
KEY_STEPS = (0x9E3779B9, 0xBB67AE85)


def philox(counter, key):
    """Four output words from four counter words and two key words."""
    a, b, c, d = (np.asarray(word, np.uint64) for word in counter)
    for _ in range(10):
        left, right = a * MULTIPLIERS[0], c * MULTIPLIERS[1]
        a, b, c, d = (
            (right >> 32) ^ b ^ key[0],
            right & WORD,
            (left >> 32) ^ d ^ key[1],
            left & WORD,
        )
        key = [(word + step) & WORD for word, step in zip(key, KEY_STEPS, strict=True)]
    return a, b, c, d


def draws(shape, seed, offset=0):
    """The 32-bit draw of each element of a row-major array."""
    size = int(np.prod(shape))
    first, skip = divmod(offset, 4)
    quads = np.arange((skip + size + 3) // 4, dtype=np.uint64) + np.uint64(first)
    words = philox((quads & WORD, quads >> 32, 0, 0), (seed & WORD, seed >> 32))
    return np.stack(words, axis=-1).ravel()[skip : skip + size].reshape(shape)
