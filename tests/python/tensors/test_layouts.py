"""The result depends on an array's values and shape, never on how they lie in memory."""

from itertools import permutations

import fakequant as fq
import numpy as np
import pytest
import reference
import torch
from support import assert_same_bits, each_dtype, randomness, to_numpy, to_torch, varied

SCHEMES = [
    "int4:rounding=stochastic",
    "uint4:axis=1,symmetric=false",
    "mxfp4:rounding=stochastic",
    "nvfp4",
    "int4:block=2x8",
]


def spaced(x):
    view = np.zeros(tuple(2 * length + 1 for length in x.shape), x.dtype)[1::2, 1::2, 1::2]
    view[...] = x
    return view


def shifted(x, offset):
    view = np.zeros(x.nbytes + offset, np.uint8)[offset:].view(x.dtype).reshape(x.shape)
    view[...] = x
    return view


def record_field(x):
    """Strides that are no multiple of the element's size."""
    view = np.zeros(x.shape, [("pad", np.uint8), ("value", x.dtype)])["value"]
    view[...] = x
    return view


# Each gives a new array with the same values.
LAYOUTS = {
    "contiguous": np.copy,
    "fortran": np.asfortranarray,
    "channels_last": lambda x: x.transpose(0, 2, 1).copy().transpose(0, 2, 1),
    "padded_rows": lambda x: np.concatenate([x, x], axis=-1)[..., : x.shape[-1]],
    "spaced": spaced,
    "reversed": lambda x: x[::-1, :, ::-1].copy()[::-1, :, ::-1],
    "off_vector_boundary": lambda x: shifted(x, x.itemsize),
    "unaligned": lambda x: shifted(x, 1),
    "record_field": record_field,
}
each_layout = pytest.mark.parametrize("layout", LAYOUTS)


def calls(x):
    """Pairs of a function of (x, out=) and its right result."""
    options = {"rounding": "stochastic", "seed": 7}
    yield (
        lambda x, **out: fq.cast(x, "float4_e2m1fn", **options, **out),
        reference.cast(x, "float4_e2m1fn", **options),
    )
    for scheme in SCHEMES:
        yield (
            lambda x, s=scheme, **out: fq.fake_quantize(x, s, **randomness(s), **out),
            reference.fake_quantize(x, scheme, **randomness(scheme)),
        )


@each_dtype
@each_layout
def test_input(layout, dtype):
    x = varied((3, 5, 37), dtype)
    view = LAYOUTS[layout](x)
    view.flags.writeable = False
    for call, expected in calls(x):
        result = call(view)
        assert_same_bits(result, expected, x)
        assert result.flags.writeable
    assert_same_bits(fq.dequantize(fq.quantize(view, "nvfp4")), reference.fake_quantize(x, "nvfp4"))
    assert_same_bits(view, x)


@each_dtype
@each_layout
def test_out(layout, dtype):
    x = varied((3, 5, 37), dtype)
    for call, expected in calls(x):
        out = LAYOUTS[layout](np.zeros_like(x))
        assert call(x, out=out) is out
        assert_same_bits(out, expected, x)


@each_dtype
@each_layout
def test_in_place(layout, dtype):
    x = varied((3, 5, 37), dtype)
    for call, expected in calls(x):
        view = LAYOUTS[layout](x)
        assert call(view, out=view) is view
        assert_same_bits(view, expected, x)


def test_in_place_on_a_large_array():
    x = varied((3, 301, 515))
    for call, expected in calls(x):
        copy = x.copy()
        assert_same_bits(call(copy, out=copy[...]), expected, x)


def test_a_strided_out_leaves_its_gaps_alone():
    x, buffer = varied((4, 40)), np.full((4, 80), 99, np.float32)
    fq.fake_quantize(x, "mxfp4", out=buffer[:, ::2])
    assert np.all(buffer[:, 1::2] == 99)


@each_dtype
@pytest.mark.parametrize("shape", [(3, 17, 1, 149), (131, 2, 133), (260, 1030)], ids=str)
def test_every_order_of_axes(shape, dtype):
    """The lengths cut the squares and tiles of a transposition short."""
    x, options = varied(shape, dtype), {"rounding": "stochastic", "seed": 7}
    for order in permutations(range(x.ndim)):
        view = x.transpose(order)
        dense = view.copy()
        expected = fq.cast(dense, "float8_e5m2", **options)
        assert_same_bits(fq.cast(view, "float8_e5m2", **options), expected)
        out = np.zeros_like(x).transpose(order)
        assert_same_bits(fq.cast(dense, "float8_e5m2", out=out, **options), expected)
        assert_same_bits(fq.quantize(view, "int8").codes, fq.quantize(dense, "int8").codes)


@pytest.mark.parametrize("wrap", [np.asarray, to_torch], ids=["numpy", "torch"])
@pytest.mark.parametrize("layout", ["fortran", "channels_last"])
@pytest.mark.parametrize("scheme", [*SCHEMES, "uint12:block=4,symmetric=false"])
def test_codes_and_scales_of_a_view_are_row_major(scheme, layout, wrap):
    x, options = varied((3, 18, 37)), randomness(scheme)
    q = fq.quantize(wrap(LAYOUTS[layout](x)), scheme, **options)
    assert_same_bits(fq.dequantize(q), reference.fake_quantize(x, scheme, **options))
    for field in q.codes, q.scale, q.zero_point:
        assert field is None or np.asarray(field).flags.c_contiguous


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_byte_swapped(dtype):
    x, foreign = varied((3, 5, 37), dtype), np.dtype(dtype).newbyteorder()
    for call, expected in calls(x):
        swapped = x.astype(foreign)
        assert_same_bits(call(swapped).astype(dtype), expected, x)
        assert call(swapped, out=swapped) is swapped
        assert_same_bits(swapped.astype(dtype), expected, x)


def test_a_broadcast_input():
    x = np.broadcast_to(varied((5, 1)), (3, 5, 37))
    for call, expected in calls(x.copy()):
        assert_same_bits(call(x), expected, x)


@each_dtype
@pytest.mark.parametrize("rank", [0, 1, 2, 5, 9, 12])
def test_any_rank(rank, dtype):
    x = varied((2,) * rank, dtype).T
    assert_same_bits(fq.cast(x, "float4_e2m1fn"), reference.cast(x, "float4_e2m1fn"))
    for scheme in ["int4", *(f"int4:axis={axis}" for axis in range(rank))]:
        expected = reference.fake_quantize(x, scheme)
        assert_same_bits(fq.fake_quantize(x, scheme), expected)
        assert_same_bits(fq.dequantize(fq.quantize(x, scheme)), expected)
        assert_same_bits(to_numpy(fq.fake_quantize(to_torch(x), scheme)), expected)


@pytest.mark.parametrize("shape", [(0, 0), (0, 40), (40, 0), (2, 0, 3)], ids=str)
@pytest.mark.parametrize("scheme", [*SCHEMES, "int8:axis=0", "int8:block=-1"])
def test_empty(scheme, shape):
    x, options = np.zeros(shape, np.float32), randomness(scheme)
    assert_same_bits(fq.cast(x, "int4"), x)
    assert_same_bits(fq.fake_quantize(x, scheme, **options), x)
    assert fq.fake_quantize(torch.zeros(shape), scheme, **options).shape == shape
    q = fq.quantize(x, scheme, **options)
    assert_same_bits(q.scale, reference.simulate(x, scheme, **options).scale)
    assert_same_bits(fq.dequantize(q), x)


@each_dtype
@pytest.mark.parametrize("layout", ["contiguous", "fortran", "channels_last", "spaced"])
def test_torch_views(layout, dtype):
    x = varied((3, 5, 37), dtype)
    for call, expected in calls(x):
        view, out = to_torch(LAYOUTS[layout](x)), to_torch(LAYOUTS[layout](np.zeros_like(x)))
        assert_same_bits(to_numpy(call(view)), expected, x)
        assert call(view, out=out) is out
        assert_same_bits(to_numpy(out), expected, x)
        assert call(view, out=view) is view
        assert_same_bits(to_numpy(view), expected, x)


def test_a_torch_view_with_a_pending_negation():
    x = torch.tensor([1 + 2.4j, 3 - 4.6j]).conj().imag
    assert x.is_neg()
    assert fq.cast(x, "int4").tolist() == [-2, 5]


def test_writing_in_place_is_seen_by_autograd():
    weight, x = torch.ones(4, requires_grad=True), torch.full((4,), 0.3)
    loss = (weight * x).sum()
    fq.cast(x, "int4", out=x)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


@pytest.mark.parametrize("wrap", [np.asarray, to_torch], ids=["numpy", "torch"])
@pytest.mark.parametrize("function", [fq.cast, fq.fake_quantize])
@pytest.mark.parametrize(
    "views",
    [
        lambda a: (a[:-1], a[1:]),
        lambda a: (a[1:], a[:-1]),
        lambda a: (a[:32], a[::2]),
        lambda a: (a.reshape(8, 8), a.reshape(8, 8).T),
    ],
    ids=["ahead", "behind", "other_stride", "transposed"],
)
def test_partial_overlap_is_refused(views, function, wrap):
    buffer = varied((64,))
    x, out = views(wrap(buffer))
    with pytest.raises(ValueError, match="overlap"):
        function(x, "int4", out=out)
    assert_same_bits(buffer, varied((64,)))


def test_neighbours_in_one_buffer_do_not_overlap():
    buffer = varied((64,))
    fq.cast(buffer[:32], "int4", out=buffer[32:])
    assert_same_bits(buffer[32:], reference.cast(buffer[:32], "int4"))


def test_an_out_that_overlaps_itself_is_refused():
    with pytest.raises(ValueError, match="out"):
        fq.cast(torch.ones(4, 3), "int4", out=torch.zeros(3).expand(4, 3))
