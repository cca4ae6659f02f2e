"""Any text is a scheme that reads back from its own spelling, or else a ValueError."""

import fakequant as fq
import numpy as np
import pytest
from random_cases import pick, random_scheme
from support import generator

PIECES = [
    *":,=()x-+_. \t\n0123456789",
    *["axis", "block", "symmetric", "rounding", "scale_format", "scale_rule", "arithmetic"],
    *["none", "true", "false", "in", "out", "even", "nudge", "paddle", "mxfp4", "nvfp4", "fp8"],
    *["int", "float", "e4m3", "_narrow", "float8_e8m0fnu", "1e9", "0x10"],
    *[str(2**power - less) for power in (31, 63, 64, 200) for less in (0, 1)],
    # NUL, then what is not ASCII: a letter, a digit, a space, a byte order mark and an emoji.
    *"\0\xe9\u0664\xa0\ufeff\U0001f600",
    # What Python makes of a byte that is not UTF-8, and half of a surrogate pair.
    *"\udcff\ud800",
]


def mutated(rng):
    text = pick(rng, [random_scheme(rng, 3), random_scheme(rng, 3), "mxfp4:axis=out", "int8"])
    for _ in range(rng.integers(1, 4)):
        start = rng.integers(len(text) + 1)
        stop = start + pick(rng, [0, 0, 1, 1, 5])
        piece = pick(rng, ["", pick(rng, PIECES), pick(rng, PIECES), text[start:].upper()])
        text = text[:start] + piece * pick(rng, [1] * 15 + [2, 900]) + text[stop:]
    return text


def test_mutated_text():
    rng, parsed = generator("text"), 0
    for _ in range(3000):
        text = mutated(rng)
        try:
            scheme = fq.Scheme(text)
        except ValueError as error:
            # Not a subclass such as UnicodeError, which would name no argument.
            assert type(error) is ValueError, ascii(text)
            continue
        parsed += 1
        again = fq.Scheme(str(scheme))
        assert (again, str(again)) == (scheme, str(scheme)), ascii(text)
    assert 100 < parsed < 2000


READERS = {
    "scheme": fq.Scheme,
    "format": fq.finfo,
    "rounding": lambda text: fq.cast(np.ones(1), "int8", rounding=text),
    "specials": lambda text: fq.FloatFormat(4, 3, specials=text),
    "keyword": lambda text: fq.Scheme("int8", axis=text),
}


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("int8\0", r"int8\\x00"),
        ("int8\udcff", r"printable ASCII, got '.*int8\\xed"),
        ("\ufeffint8", r"\\xef\\xbb\\xbfint8"),
        ("9" * 10**7, "at most 1000 characters"),
    ],
    ids=["nul", "surrogate", "invisible", "long"],
)
def test_the_message_shows_what_is_wrong(reader, text, cause):
    with pytest.raises(ValueError, match=cause):
        READERS[reader](text)
