"""Every operator gives the bits of Paddle's own kernel on finite float32 input."""

import fakequant as fq
import numpy as np
import paddle
import pytest
from fakequant.paddle import ops
from paddle import _C_ops
from paddle_plugin.helpers import (
    array,
    assert_same,
    builtin_linear,
    compare_all_operators,
    compare_lengths,
    compare_ties,
    every_operator,
    leaf,
    tensor,
    without_tiny,
)
from support import finite_only, probes, run_python, varied


@pytest.mark.parametrize("round_type", [0, 1])
@pytest.mark.parametrize("bits", range(2, 17))
def test_ties_and_their_neighbours(bits, round_type):
    compare_ties(bits, round_type)


def test_lengths_around_every_vector_width():
    compare_lengths()


@pytest.mark.parametrize("round_type", [0, 1])
@pytest.mark.parametrize("size", [0, 1e-44, 1e-38, 1e-31, 1e-29, 1e-7, 1e15])
def test_tiny_and_huge_ranges(size, round_type):
    compare_all_operators(varied((5, 19)) * np.float32(size), 8, round_type)


@pytest.mark.parametrize("isa", ["baseline", "avx2", "avx512"])
def test_each_instruction_set(isa):
    if isa not in fq.backend_info()["supported_isas"]:
        pytest.skip(f"this processor has no {isa}")
    source = """
import fakequant
from paddle_plugin import helpers
for bits in range(2, 17):
    for round_type in (0, 1):
        helpers.compare_ties(bits, round_type)
helpers.compare_lengths()
print(fakequant.backend_info()["isa"])
"""
    assert run_python(source, FAKEQUANT_ISA=isa) == isa


@pytest.mark.parametrize("threads", [1, 2, 7])
def test_any_number_of_threads(threads):
    before = fq.backend_info()["num_threads"]
    fq.set_num_threads(threads)
    try:
        compare_all_operators(varied((5, 201, 1027)), 8, threads % 2)
    finally:
        fq.set_num_threads(before)


def test_a_data_loader_that_forks_after_the_threads_started():
    source = """
import numpy as np, paddle, fakequant, support
from fakequant.paddle import ops

fakequant.set_num_threads(4)
x = support.varied((2048, 1024))
rounded = lambda: ops.fake_quantize_dequantize_abs_max(paddle.to_tensor(x))[0].numpy()
before = rounded()

class Checks(paddle.io.Dataset):
    def __len__(self):
        return 4
    def __getitem__(self, index):
        return np.array([np.array_equal(rounded(), before)], np.int64)

loader = paddle.io.DataLoader(Checks(), num_workers=2, timeout=60, use_shared_memory=False)
print(sum(int(batch.sum()) for batch in loader), np.array_equal(rounded(), before))
"""
    assert run_python(source) == "4 True"


@pytest.mark.parametrize(("format", "qmax"), [("float8_e4m3fn", 448), ("float8_e5m2", 57344)])
@pytest.mark.parametrize("axis", [-1, 0, 1])
def test_float8_levels(format, qmax, axis):
    row = finite_only(probes(format, np.float32))
    x = without_tiny(tensor(np.stack([row[np.abs(row) <= qmax]] * 2)))
    scale = paddle.full([1 if axis < 0 else x.shape[axis]], qmax)
    for name in "quantize_linear", "dequantize_linear":
        expected = builtin_linear(name, x, scale, quant_axis=axis, qmax=qmax)
        for keywords in {"qmax": qmax}, {"format": format, "round_type": 1}:
            assert_same(
                getattr(ops, name)(x, scale, None, quant_axis=axis, **keywords)[0], expected
            )


@pytest.mark.parametrize("round_type", [0, 1])
@pytest.mark.parametrize("qmax", [1, 5, 100, 255, 448, 57344, 65535])
def test_any_qmax(qmax, round_type):
    x, scale = tensor(varied((300,)).clip(-3, 3)), tensor([3 if qmax == 448 else 2])
    attributes = {"quant_axis": -1, "qmax": qmax, "round_type": round_type}
    assert_same(
        ops.quantize_linear(x, scale, tensor([0]), **attributes)[0],
        builtin_linear("quantize_linear", x, scale, **attributes),
    )


@pytest.mark.parametrize("only_observer", [False, True])
@pytest.mark.parametrize("axis", [-1, 0, 1])
def test_quantize_linear_in_training(axis, only_observer):
    x = tensor(varied((4, 9)))
    scale = paddle.ones([1 if axis < 0 else x.shape[axis]])
    arguments = (x, scale, 0 * scale, tensor([0.7]), tensor([1.9]))
    attributes = (axis, 8, -128, 127, 0, False, only_observer)

    def builtin(x, scale, zero_point, accum, state):
        return _C_ops.quantize_linear(x, scale, zero_point, accum, state, *attributes)[0]

    y, state, accum, out_scale = ops.quantize_linear(*arguments, *attributes)
    assert_same(y, paddle.jit.to_static(builtin, full_graph=True)(*arguments))
    # A static graph cannot fetch the other outputs, but these operators compute the same.
    if axis < 0:
        expected = _C_ops.fake_quantize_moving_average_abs_max(
            x, scale, *arguments[3:], 0.9, 8, False, 0
        )
        assert_same([out_scale, state, accum], expected[1:])
    else:
        expected = _C_ops.fake_channel_wise_quantize_abs_max(x, 8, 0, axis, False)[1]
        assert_same([out_scale, accum, state], [expected, *arguments[3:]])


@pytest.mark.parametrize("dtype", [np.int8, np.float64])
def test_dequantize_linear_of_other_dtypes(dtype):
    x = tensor(np.arange(-128, 128).reshape(4, 64), dtype)
    scale = tensor([0.3, 1, 7, 0], np.float64 if dtype == np.float64 else np.float32)
    expected = builtin_linear("dequantize_linear", x, scale)
    assert_same(ops.dequantize_linear(x, scale, None)[0], expected)


def test_only_observer_copies():
    x = tensor(varied((4, 9)))
    for operator in ops.quantize_linear, ops.dequantize_linear:
        y = operator(x, paddle.ones([4]), None, only_observer=True)[0]
        assert_same(y, x)
        assert y.data_ptr() != x.data_ptr()


def test_a_moving_average_over_many_steps():
    ours = theirs = (tensor([0.001]), tensor([1]), tensor([1]))
    for step in range(50):
        x = tensor(varied((7, 9), key=step))
        _, *ours = ops.fake_quantize_moving_average_abs_max(x, ours[0], ours[2], ours[1])
        _, *theirs = _C_ops.fake_quantize_moving_average_abs_max(
            x, theirs[0], theirs[2], theirs[1], 0.9, 8, False, 1
        )
    assert_same(ours, theirs)


def test_is_test_returns_the_state_that_was_given():
    x, scale, accum, state = tensor([1, 9]), tensor([2]), tensor([3]), tensor([4])
    outputs = ops.fake_quantize_moving_average_abs_max(x, scale, accum, state, is_test=True)
    assert_same(outputs, [[64, 127], [2], [4], [3]])
    outputs = ops.moving_average_abs_max_scale(x, accum, state, is_test=True)
    assert_same(outputs, [x, None, [4], [3]])


def test_the_two_round_types():
    x, scale = tensor([0.5, 2.5, -200]), tensor([127])
    for round_type, expected in enumerate([[0, 2, -128], [1, 3, -127]]):
        outputs = ops.quantize_linear(x, scale, None, quant_axis=-1, round_type=round_type)
        assert_same(outputs[0], expected)


def test_gradients_are_copies_where_paddle_has_them():
    upstream = tensor(varied((3, 5), key=1))
    for name in ops.__all__:
        x = leaf(varied((3, 5)))
        out, *others = every_operator(x)[name]
        # With no gradient to record, a call takes a shorter way to the same body.
        assert_same([out, *others], every_operator(x.detach())[name], name)
        assert all(other.stop_gradient for other in others), name
        copies = "quantize_dequantize" in name or name == "moving_average_abs_max_scale"
        assert out.stop_gradient != copies, name
        if copies:
            out.backward(upstream)
            assert_same(x.grad, upstream, name)


def test_a_gradient_is_not_clipped():
    x = leaf([0.5, -9])
    out = ops.fake_quantize_dequantize_moving_average_abs_max(x, tensor([1]), is_test=True)[0]
    (out * tensor([2, 3])).sum().backward()
    assert_same(x.grad, [2, 3])


@pytest.mark.parametrize(
    "view",
    [lambda x: x.T, lambda x: x[:, 2:7], lambda x: x[::2, ::3], lambda x: x[3:]],
    ids=["transposed", "columns", "steps", "offset"],
)
def test_views(view):
    values = varied((9, 21))
    expected = every_operator(tensor(np.ascontiguousarray(view(values))))
    x = tensor(values)
    for name, outputs in every_operator(view(x)).items():
        assert_same(outputs, expected[name], name)
    assert np.array_equal(array(x), values)


def test_no_temporary_the_size_of_the_input():
    source = """
import re, paddle
from fakequant.paddle import ops

def peak():
    return 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])

def run(x):
    one, rows = paddle.ones([1]), paddle.ones([x.shape[0]])
    ops.fake_quantize_dequantize_abs_max(x)
    ops.fake_channel_wise_quantize_dequantize_abs_max(x, quant_axis=1)
    ops.fake_quantize_dequantize_moving_average_abs_max(x, one, one, one)
    ops.fake_quantize_range_abs_max(x, one, paddle.zeros([1], "int64"))
    ops.moving_average_abs_max_scale(x, one, one)
    ops.fake_channel_wise_dequantize_max_abs(x, [rows])
    ops.quantize_linear(x, rows, None)

run(paddle.ones([512, 512]))
x = paddle.ones([4096, 8192])
before = peak()
run(x)
print((peak() - before) / (4 * x.size))
"""
    # One is the output.
    assert 0.9 < float(run_python(source)) < 1.1
