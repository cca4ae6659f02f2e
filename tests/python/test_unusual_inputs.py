"""Tensors, options and processes that are legal but rare."""

import subprocess
import sys
import textwrap

import fakequant as fq
import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd import forward_ad

VALUES = [0.3, -2.2, 7.4, 9.0, -20.0]


def ours(x):
    return fq.fake_quantize(x, "int4", scale=1.0)


def theirs(x):
    return torch.fake_quantize_per_tensor_affine(x, 1.0, 0, -8, 7)


def test_second_derivative_equals_torch():
    def second(function):
        x = torch.tensor(VALUES, requires_grad=True)
        (first,) = torch.autograd.grad((function(x) ** 2).sum(), x, create_graph=True)
        return torch.autograd.grad((first**2).sum() + x.sum(), x)[0]

    assert torch.equal(second(ours), second(theirs))


@pytest.mark.parametrize(
    ("function", "expected"),
    [(ours, [2, 2, 2, 0, 0]), (lambda x: fq.cast(x, "int4"), [2, 2, 2, 2, 2])],
)
def test_forward_mode_derivative(function, expected):
    with forward_ad.dual_level():
        x = forward_ad.make_dual(torch.tensor(VALUES), torch.full((5,), 2.0))
        assert forward_ad.unpack_dual(function(x)).tangent.tolist() == expected


def test_gradient_of_zeros_that_has_no_memory():
    x = torch.tensor(VALUES, requires_grad=True)
    ours(x).sgn().sum().backward()
    assert x.grad.tolist() == [0] * 5


def test_tensors_that_only_stand_for_data_are_refused():
    with FakeTensorMode(), pytest.raises(TypeError, match="x must be a plain tensor"):
        ours(torch.ones(100))
    for transform in (torch.func.functionalize, torch.func.vmap):
        with pytest.raises(TypeError, match="x must be a plain tensor"):
            transform(ours)(torch.ones(2, 100))
    freed = torch.ones(100)[10:]
    freed.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="x holds no data"):
        ours(freed)


def test_masked_array_is_refused():
    with pytest.raises(TypeError, match="got MaskedArray"):
        ours(np.ma.masked_greater(np.float32(VALUES), 8))


def test_out_that_overlaps_itself_is_refused():
    out = np.lib.stride_tricks.as_strided(np.zeros(4, "f4"), (2, 3), (4, 4))
    with pytest.raises(ValueError, match="share memory"):
        fq.cast(np.ones((2, 3), "f4"), "int8", out=out)


def test_out_that_holds_the_scale_is_refused():
    x = np.float32([[1, 2], [3, 4]])
    with pytest.raises(ValueError, match="out overlaps scale"):
        fq.fake_quantize(x, "int8:axis=1", scale=x[0], out=x)
    assert x.tolist() == [[1, 2], [3, 4]]


def test_keyword_that_equals_its_default_still_counts():
    assert fq.Scheme("mxfp4", scale_format="float32") == fq.Scheme("float4_e2m1fn", block=32)
    with pytest.raises(ValueError, match="symmetric is given twice"):
        fq.Scheme("uint8:symmetric=false", symmetric=True)


@pytest.mark.parametrize(
    ("name", "hint"), [("bf16", "bfloat16"), ("fp4", "float4_e2m1fn"), ("mxfp4", "fake_quantize")]
)
def test_short_name_gets_a_hint(name, hint):
    with pytest.raises(ValueError, match=hint):
        fq.cast(np.float32(VALUES), name)


def test_two_levels_refuse_a_format_that_would_overflow_them():
    with pytest.raises(ValueError, match="scale_format float8_e4m3fn needs"):
        fq.Scheme("bfloat16", block=2, scale_format="float8_e4m3fn")


def output_of(program):
    start = "import numpy as np, fakequant as fq\nx = np.full(1 << 22, 1.25)\n"
    command = [sys.executable, "-c", start + textwrap.dedent(program)]
    return subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout


def test_thread_with_a_small_stack():
    program = """
        import threading
        threading.stack_size(1 << 17)
        threading.Thread(target=lambda: print(fq.fake_quantize(x, "mxfp4").max())).start()
    """
    assert output_of(program) == "1.0\n"


def test_system_that_refuses_more_threads():
    program = """
        import pathlib, resource
        pages = int(pathlib.Path("/proc/self/statm").read_text().split()[0])
        limit = pages * resource.getpagesize() + (60 << 20)
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        fq.set_num_threads(32)
        print(fq.cast(x, "int8", out=x).max())
    """
    assert output_of(program) == "1.0\n"
