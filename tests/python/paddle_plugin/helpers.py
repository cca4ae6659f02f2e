"""Paddle's own kernels behind the signatures of ours, and small models."""

import numpy as np
import paddle
from fakequant.paddle import ops
from paddle import _C_ops, _legacy_C_ops, nn
from paddle.quantization import QAT, QuantConfig
from support import BFLOAT16, assert_same_bits, varied, with_neighbours


def tensor(values, dtype=None):
    """Float32 unless `values` is an array or `dtype` says otherwise."""
    values = np.asarray(values, dtype or getattr(values, "dtype", np.float32))
    # Paddle's name for bfloat16 in NumPy is uint16.
    return paddle.to_tensor(values.view(np.uint16) if values.dtype == BFLOAT16 else values)


def array(x):
    return x.numpy().view(BFLOAT16) if x.dtype == paddle.bfloat16 else x.numpy()


def leaf(values):
    x = tensor(values)
    x.stop_gradient = False
    return x


def as_list(outputs):
    return list(outputs) if isinstance(outputs, (list, tuple)) else [outputs]


def assert_same(actual, expected, context=""):
    """Compares tensors, or sequences of them, with tensors, arrays or lists of float32."""
    __tracebackhide__ = True
    if isinstance(actual, paddle.Tensor):
        expected = expected if isinstance(expected, paddle.Tensor) else tensor(expected)
        assert_same_bits(array(actual), array(expected), context=context)
        return
    for index, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        if theirs is None:
            assert ours is None, context
        else:
            assert_same(ours, theirs, f"{context}, output {index}")


def without_tiny(x):
    """Paddle's legacy interface flushes subnormals, so it is no oracle for values near them."""
    return paddle.where(x.abs() < 1e-30, 0 * x, x)


def builtin_linear(name, x, scale, **attributes):
    pairs = [item for pair in attributes.items() for item in pair]
    return getattr(_legacy_C_ops, name)(x, scale, paddle.zeros_like(scale), *pairs)


def builtin_average_scale(x, accum, state, rate):
    outputs = [paddle.Tensor() for _ in range(4)]
    return _legacy_C_ops.moving_average_abs_max_scale(
        x, accum, state, *outputs, "moving_rate", rate
    )


def ties(bits, span):
    """Every level and midpoint (a sample, if many) within ±span, and the floats beside each."""
    qmax = 2 ** (bits - 1) - 1
    halves = np.arange(2 * qmax + 1)
    if len(halves) > 600:
        halves = np.concatenate([halves[:200], halves[200 :: len(halves) // 200], halves[-200:]])
    x = with_neighbours(halves / 2 * span / qmax, np.float32)
    return x[np.abs(x) <= np.float32(span)]


def compare_all_operators(values, bits, round_type):
    """Checks each output that Paddle defines, for every operator. `values` has two or more axes."""
    context = f"shape {values.shape}, {bits} bits, round_type {round_type}"
    x, qmax = tensor(values), 2 ** (bits - 1) - 1
    # Half the abs-max, so that a given scale clips, and keeps half of the ties.
    scale, accum, state = tensor([np.abs(values).max() / 2]), tensor([0.7]), tensor([1.9])

    def check(name, *arguments, outputs=None):
        ours = as_list(getattr(ops, name)(x, *arguments))[:outputs]
        theirs = as_list(getattr(_C_ops, name)(x, *arguments))[:outputs]
        assert_same(ours, theirs, f"{name}, {context}")

    def check_linear(scale, axis):
        attributes = {"quant_axis": axis, "qmax": qmax, "round_type": round_type}
        inputs = without_tiny(x), without_tiny(scale)
        for name in "quantize_linear", "dequantize_linear":
            ours = getattr(ops, name)(*inputs, None, **attributes)[0]
            assert_same(ours, builtin_linear(name, *inputs, **attributes), f"{name}, {context}")

    for kind in "quantize", "quantize_dequantize":
        check(f"fake_{kind}_abs_max", bits, round_type)
        name = f"fake_{kind}_moving_average_abs_max"
        check(name, scale, accum, state, 0.8, bits, False, round_type)
        check(name, scale, None, None, 0.8, bits, True, round_type, outputs=1)
    # Paddle's window is uninitialised, which only a new maximum in a window of one hides.
    first = tensor([0], np.int64)
    check("fake_quantize_range_abs_max", scale, first, 1, bits, False, round_type)
    assert_same(
        ops.fake_quantize_range_abs_max(x, 4 * scale, first, 2, bits, False, round_type)[:2],
        [
            _C_ops.fake_quantize_range_abs_max(x, 4 * scale, None, 2, bits, True, round_type)[0],
            4 * scale,
        ],
        context,
    )
    check("fake_quantize_range_abs_max", scale, None, 4, bits, True, round_type, outputs=1)
    assert_same(
        ops.moving_average_abs_max_scale(x, accum, state, 0.8),
        builtin_average_scale(x, accum, state, 0.8),
        context,
    )
    check("fake_dequantize_max_abs", scale, float(qmax))
    check_linear(scale, -1)

    for axis in 0, 1:
        scales = tensor(np.abs(varied((values.shape[axis],))))
        check("fake_channel_wise_quantize_abs_max", bits, round_type, axis, False)
        check("fake_channel_wise_quantize_dequantize_abs_max", bits, round_type, axis)
        check("fake_channel_wise_dequantize_max_abs", [scales], [bits], axis, 1)
        check_linear(scales, axis)
    for axis in range(1, values.ndim):
        scales = tensor(np.abs(varied((values.shape[axis],))))
        check("fake_channel_wise_dequantize_max_abs", [scales, scale], [bits, 18 - bits], 0, axis)


def compare_ties(bits, round_type):
    for span in 2 ** (bits - 1) - 1, 0.731:
        row = ties(bits, span)
        # Each row and each column holds the abs-max, so the ties stay ties for every channel.
        compare_all_operators(np.stack([row, np.full_like(row, span)]), bits, round_type)


def compare_lengths():
    lengths = [*range(1, 19), 31, 32, 33, 47, 63, 64, 65, 127, 128, 129, 255, 257, 1025]
    for index, length in enumerate(lengths):
        for shape in (1, length), (length, 3), (2, 3, length):
            compare_all_operators(varied(shape), 2 + index % 15, index % 2)


def every_operator(x, dtype=None):
    """Calls of all twelve on a matrix, by name. `dtype` is that of the scales and state."""
    dtype = dtype or ("float64" if x.dtype == paddle.float64 else "float32")
    one, rows = paddle.ones([1], dtype), paddle.full([x.shape[0]], 2, dtype)
    arguments = {
        "fake_quantize_moving_average_abs_max": (one, one, one),
        "fake_quantize_dequantize_moving_average_abs_max": (one, one, one),
        "fake_quantize_range_abs_max": (one, paddle.zeros([1], "int64"), 3),
        "moving_average_abs_max_scale": (one, one),
        "fake_dequantize_max_abs": (one, 127),
        "fake_channel_wise_dequantize_max_abs": ([rows],),
        "quantize_linear": (rows, None, one, one),
        "dequantize_linear": (rows, None, one, one),
    }
    return {name: as_list(getattr(ops, name)(x, *arguments.get(name, ()))) for name in ops.__all__}


def small_network():
    paddle.seed(0)
    return nn.Sequential(nn.Conv2D(3, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(4 * 3 * 3, 5))


def images(key=0, batch=6):
    return tensor(varied((batch, 3, 5, 5), key=key))


def quantized(model, activation, weight, method=QAT):
    config = QuantConfig(activation=None, weight=None)
    config.add_type_config([nn.Conv2D, nn.Linear], activation=activation, weight=weight)
    return method(config).quantize(model)


def train(model, steps=3):
    optimizer = paddle.optimizer.SGD(0.01, parameters=model.parameters())
    for step in range(steps):
        model(images(step)).square().mean().backward()
        optimizer.step()
        optimizer.clear_grad()
    return model


def save_and_load(layer, folder, shape):
    path = str(folder / "model")
    paddle.jit.save(layer, path, [paddle.static.InputSpec(shape)])
    return paddle.jit.load(path)
