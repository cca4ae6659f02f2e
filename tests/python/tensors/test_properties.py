"""What must hold for every format, scheme, shape and layout, on cases that Hypothesis draws."""

import fakequant as fq
import ml_dtypes
import numpy as np
import reference
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes
from random_cases import random_scheme
from support import DTYPES, SPECIALS, assert_same_bits, generator, probes, randomness, varied

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)

formats = st.one_of(
    st.builds(reference.IntFormat, st.integers(2, 16), st.booleans(), st.booleans()),
    st.sampled_from(reference.FLOAT_NAMES).map(reference.parse_format),
    st.builds(
        reference.FloatFormat,
        st.integers(2, 8),
        st.integers(0, 23),
        st.integers(0, 128),
        st.sampled_from(SPECIALS),
    ).filter(lambda format: format.mantissa_bits > 0 or format.specials != "ieee"),
)
dtypes = st.sampled_from(DTYPES)
deterministic = st.sampled_from([mode for mode in reference.MODES if mode != "stochastic"])


@st.composite
def casts(draw):
    """A format, and sorted numbers: its ties and their neighbours, and any bit patterns."""
    format, dtype = draw(formats), np.dtype(draw(dtypes))
    patterns = np.frombuffer(draw(st.binary(min_size=256, max_size=256)), dtype)
    x = np.concatenate([probes(format, dtype, limit=256), patterns])
    with np.errstate(invalid="ignore"):
        x = x[~np.isnan(x)]
    return format, x[np.argsort(x.astype(np.float64))]


@st.composite
def quantizations(draw):
    """Finite values of any size, and a scheme that fits their rank."""
    shape = draw(array_shapes(max_dims=3, max_side=7)) + draw(array_shapes(max_dims=1, max_side=70))
    shape = tuple(draw(st.permutations(shape[draw(st.integers(0, len(shape) - 1)) :])))
    dtype, key = draw(dtypes), draw(st.integers(0, 2**32))
    info = ml_dtypes.finfo(dtype)
    x = np.ldexp(varied(shape, np.float64, key), draw(st.integers(info.minexp, info.maxexp - 12)))
    return x.astype(dtype), random_scheme(generator(key), len(shape))


@st.composite
def views(draw, x):
    """x's values, with its axes in any order in memory, and any gaps, direction and offset."""
    order = draw(st.permutations(range(x.ndim)))
    steps = [draw(st.sampled_from([1, 1, 1, -1, 2, -3])) for _ in order]
    padded = [x.shape[axis] * abs(step) for axis, step in zip(order, steps, strict=True)]
    offset = draw(st.integers(0, 15))
    memory = np.zeros(offset + np.prod(padded), x.dtype)[offset:].reshape(padded)
    view = memory[tuple(slice(None, None, step) for step in steps)].transpose(np.argsort(order))
    view[...] = x
    return view


def is_in_format(values, format):
    """Whether each lies within the format's range, on a whole multiple of its binade's step."""
    values = values.astype(np.float64)
    if isinstance(format, reference.books.CodeBook):
        return np.isin(values, format.values)
    exponents = 0
    if not format.is_integer:
        exponents = np.maximum(np.frexp(values)[1] - 1, 1 - format.bias) - format.mantissa_bits
    steps = np.ldexp(values, -exponents)
    return (steps == np.rint(steps)) & (float(format.min) <= values) & (values <= float(format.max))


@seeded
@given(casts(), st.sampled_from(reference.MODES))
def test_a_cast_lies_on_the_grid(case, rounding):
    format, x = case
    y = fq.cast(x, str(format), rounding=rounding, **randomness(rounding))
    assert is_in_format(y, format).all()


@seeded
@given(casts(), deterministic, st.booleans())
def test_a_cast_is_monotonic_and_idempotent(case, rounding, saturate):
    format, x = case
    y = fq.cast(x, str(format), rounding=rounding, saturate=saturate)
    assert_same_bits(fq.cast(y, str(format), rounding=rounding, saturate=saturate), y, x)
    # Without saturation, a format that has no inf overflows to NaN.
    numbers = y.astype(np.float64)
    numbers = numbers if saturate else numbers[~np.isnan(numbers)]
    assert (numbers[:-1] <= numbers[1:]).all()


@seeded
@given(quantizations())
def test_fake_quantized_values_are_those_of_valid_codes(case):
    x, scheme = case
    q = fq.quantize(x, scheme, **randomness(scheme))
    format = reference.parse_scheme(scheme).format
    assert is_in_format(format.decode(q.codes), format).all()
    # As numbers, since an integer code cannot hold the -0 of Paddle's arithmetic.
    assert np.array_equal(fq.fake_quantize(x, scheme, **randomness(scheme)), fq.dequantize(q))


@seeded
@given(quantizations(), st.data())
def test_layout_changes_nothing(case, data):
    x, text = case
    scheme, options = fq.Scheme(text), randomness(text)
    view = data.draw(views(x))
    for call in (
        lambda x, out: fq.fake_quantize(x, scheme, out=out, **options),
        lambda x, out: fq.cast(x, scheme.format, rounding=scheme.rounding, out=out, **options),
    ):
        expected = call(x, None)
        assert_same_bits(call(view, None), expected, x)
        assert_same_bits(call(view, data.draw(views(np.zeros_like(x)))), expected, x)
        in_place = data.draw(views(x))
        assert_same_bits(call(in_place, in_place), expected, x)
    assert_same_bits(
        fq.quantize(view, scheme, **options).codes, fq.quantize(x, scheme, **options).codes
    )
