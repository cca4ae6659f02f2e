"""Tensors that are not plain, and the casts of AMP."""

import fakequant as fq
import fakequant.paddle as fqp
import numpy as np
import paddle
import paddle.distributed as dist
import pytest
import reference
from fakequant.paddle import ops
from paddle import nn
from paddle.amp.auto_cast import amp_initialize
from paddle.base import core
from paddle_plugin.helpers import array, assert_same, leaf, tensor
from support import varied


def lazy(x):
    with paddle.LazyGuard():
        ones = nn.initializer.Constant(1)
        parameter = nn.Layer().create_parameter(x.shape, dtype=x.dtype, default_initializer=ones)
    parameter.stop_gradient = x.stop_gradient
    return parameter


def freed(x):
    x._clear_data()
    return x


def sparse(x):
    return x.to_sparse_coo(x.ndim)


def distributed(x):
    return dist.shard_tensor(x, dist.ProcessMesh([0]), [dist.Replicate()])


def matrix(make=tensor):
    return make([[1, 2], [3, 4]])


def one(dtype=np.float32):
    return tensor([1], dtype)


CALLS = [
    ("x", lambda odd: fq.cast(odd(matrix()), "int4")),
    ("x", lambda odd: fq.fake_quantize(odd(matrix(leaf)), "int4", scale=0.5)),
    ("x", lambda odd: fq.quantize_gradient(odd(matrix(leaf)), "int4")),
    ("x", lambda odd: fqp.FakeQuantize("int4:axis=0")(odd(matrix()))),
    ("out", lambda odd: fq.cast(matrix(), "int4", out=odd(matrix()))),
    ("scale", lambda odd: fq.fake_quantize(matrix(), "int4", scale=odd(one()))),
    ("scale", lambda odd: fq.fake_quantize(matrix(), "int4", scale=odd(leaf([1])))),
    ("range", lambda odd: fq.quantize(matrix(), "int4", range=odd(one(np.float64)))),
    ("seed", lambda odd: fq.cast(matrix(), "int4", rounding="stochastic", seed=odd(one(np.int64)))),
    (
        "in_scales",
        lambda odd: ops.fake_quantize_range_abs_max(
            matrix(), one(), one(np.int64), 2, in_scales=odd(tensor([1, 1]))
        ),
    ),
]


@pytest.mark.parametrize(
    ("odd", "error", "message"),
    [
        (lazy, ValueError, "holds no data.*initialize"),
        (freed, ValueError, "holds no data.*freed"),
        (sparse, TypeError, "must be a dense tensor.*to_dense"),
        (distributed, TypeError, "must be a dense tensor.*unshard_dtensor"),
    ],
)
def test_a_tensor_that_cannot_be_read_is_named(odd, error, message):
    for name, call in CALLS:
        with pytest.raises(error, match=f"^{name} {message}"):
            call(odd)


def test_an_input_that_is_freed_before_the_backward_pass_is_named():
    x = 2 * matrix(leaf)
    y = fq.fake_quantize(x, "int4", scale=leaf(0.5))
    x._clear_data()
    with pytest.raises((ValueError, RuntimeError, OSError), match="x holds no data"):
        y.sum().backward()


def test_strided_scales_get_their_gradient():
    x, results = tensor(varied((2, 9))), []
    for source, view in (leaf([0.5, 0.25]), slice(None)), (leaf([0.5, 9, 0.25]), slice(0, 3, 2)):
        y = fq.fake_quantize(x, "int4:axis=0", scale=source[view])
        y.sum().backward()
        results.append([y, source.grad[view]])
    assert_same(*results)


@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("observer", ["running_max", "learned"])
def test_layers_under_the_casts_of_amp(observer, dtype, level):
    """AMP is off on the CPU. O1 hands a layer halves, and O2 also halves the parameters."""
    model = nn.Sequential(fqp.FakeQuantize("int8:axis=0", observer))
    model(tensor([[0.1234567], [3]]))
    ranges = array(model[0].range).copy()
    if level == "O2":
        amp_initialize([model], dtype, None)
    x = tensor([[0.1, -0.03], [1, 2.7]]).astype(dtype)
    x.stop_gradient = False
    y = model(x)
    y.astype("float32").sum().backward()
    assert_same(model[0].range, ranges)
    assert_same(y, reference.fake_quantize(array(x), "int8:axis=0,arithmetic=paddle", range=ranges))
    assert_same(x.grad, paddle.ones([2, 2]).astype(dtype))
    assert observer != "learned" or model[0].range.grad.dtype == paddle.float32


@pytest.mark.parametrize("level", [core.AmpLevel.O2, core.AmpLevel.OD], ids=str)
@pytest.mark.parametrize("dtype", [paddle.float32, paddle.bfloat16], ids=str)
def test_eager_amp_leaves_a_result_that_has_a_gradient(dtype, level, monkeypatch):
    """auto_cast refuses the CPU, so this sets what it would."""
    x = leaf([3, 1]).astype(dtype)
    amp = core._get_amp_attrs()
    with monkeypatch.context() as patch:
        for name, value in ("level", level), ("dtype", "bfloat16"):
            patch.setattr(amp, f"_amp_{name}", value)
        patch.setattr(amp, "_use_promote", False)
        y = fq.cast(x, "int8")
        assert amp._amp_level == level
    assert y.dtype == dtype


def test_amp_without_promotion_leaves_scales_in_float32():
    """A graph gets AMP's casts on the CPU too."""

    def function(x, scale):
        with paddle.amp.auto_cast(level="O2", dtype="bfloat16", use_promote=False):
            return fq.fake_quantize(x, "int8:axis=0", scale=scale)

    x = varied((2, 9))
    expected = reference.fake_quantize(x, "int8", scale=np.float32(0.1234567))
    for scale in tensor(0.1234567), leaf(0.1234567):
        assert_same(paddle.jit.to_static(function, full_graph=True)(tensor(x), scale), expected)
