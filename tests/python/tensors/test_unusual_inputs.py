"""Tensors, options and processes that are legal but rare."""

import dataclasses
import subprocess
import sys
import textwrap

import fakequant as fq
import numpy as np
import pytest
import torch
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


def shrunk(x, size):
    x.untyped_storage().resize_(size)
    return x


def masked():
    return torch.masked.masked_tensor(torch.ones(4, 4), torch.eye(4, dtype=torch.bool))


def nested(layout):
    return torch.nested.nested_tensor([torch.ones(2, 4), torch.ones(3, 4)], layout=layout)


@pytest.mark.filterwarnings("ignore:The PyTorch API of")
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: shrunk(torch.ones(100)[10:], 0), "has been freed"),
        (lambda: shrunk(torch.ones(100)[10:], 396), "has been freed"),
        (lambda: shrunk(torch.ones(10, 10)[:, ::3].T, 396), "has been freed"),
        (lambda: torch.eye(4).to_sparse(), "strided tensor .* got layout torch.sparse_coo"),
        (lambda: torch.eye(4).to_mkldnn(), "strided tensor"),
        (lambda: nested(torch.strided), "got a nested one"),
        (lambda: nested(torch.jagged), "got a nested one"),
        (masked, "plain tensor, got a MaskedTensor"),
        (torch.nn.UninitializedParameter, "lazy layer must run"),
    ],
)
def test_a_tensor_without_plain_values_is_refused_as_any_argument(make, message):
    x = torch.ones(4, 4)
    for call in (
        ours,
        lambda odd: fq.cast(odd, "int4"),
        lambda odd: fq.fake_quantize(odd, "int4:axis=0", scale=torch.ones(4)),
        lambda odd: fq.quantize(odd, "int4"),
        lambda odd: fq.quantize_gradient(odd, "int4"),
        lambda odd: fq.abs_percentile(odd, 50),
        lambda odd: fq.cast(x, "int4", out=odd),
        lambda odd: fq.fake_quantize(x, "int4", out=odd),
        lambda odd: fq.fake_quantize(x, "int4", scale=odd),
        lambda odd: fq.quantize(x, "int4", range=odd),
        lambda odd: fq.dequantize(dataclasses.replace(fq.quantize(x, "int4"), scale=odd)),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            call(make())


def test_freed_codes_seeds_and_saved_inputs_are_refused():
    q = fq.quantize(torch.ones(8), "int4")
    with pytest.raises(ValueError, match=r"q\.codes holds no data"):
        fq.dequantize(dataclasses.replace(q, codes=shrunk(q.codes, 7)))
    with pytest.raises(ValueError, match="seed holds no data"):
        fq.cast(torch.ones(8), "int4", rounding="stochastic", seed=shrunk(torch.tensor(1), 0))
    x = torch.ones(8, requires_grad=True)
    y = fq.fake_quantize(x, "int4", scale=torch.ones((), requires_grad=True))
    shrunk(x, 4)
    with pytest.raises(ValueError, match="backward pass reads, holds no data"):
        y.sum().backward()


def test_scales_of_another_kind_must_have_their_values_too():
    freed, hidden = shrunk(torch.ones(5), 4), np.ma.masked_less(VALUES, 0)
    for x, scale in (np.float32(VALUES), freed), (torch.tensor(VALUES), hidden):
        with pytest.raises(ValueError, match="scale must be a dense tensor that holds data"):
            fq.fake_quantize(x, "int4:axis=0", scale=scale)


def test_dequantize_refuses_a_tensor_scale_that_it_would_ignore():
    q = dataclasses.replace(fq.quantize(np.float32(VALUES), "int4"), tensor_scale=2.0)
    with pytest.raises(ValueError, match="tensor_scale needs a scheme in two levels"):
        fq.dequantize(q)


def test_negated_and_lazily_cloned_tensors_have_their_values():
    x = torch.tensor(VALUES)
    negated = torch.complex(x, -x).conj().imag
    for each in negated, torch._neg_view(-x), torch._lazy_clone(x):
        assert torch.equal(ours(each), theirs(x))
        assert fq.quantize(each, "int4", scale=1.0).codes.tolist() == theirs(x).tolist()
        assert torch.equal(fq.cast(torch.tensor(VALUES), "int4", out=each), theirs(x))
        assert torch.equal(x, torch.tensor(VALUES))
    assert torch.equal(
        fq.fake_quantize(x, "int4", scale=torch._neg_view(-torch.ones(()))), theirs(x)
    )


def test_sparse_gradient_of_an_embedding():
    table = torch.tensor(VALUES)[:, None].requires_grad_()
    rounded = fq.quantize_gradient(ours(table), "int4", scale=1.0)
    rows = torch.nn.functional.embedding(torch.tensor([0, 0, 4]), rounded, sparse=True)
    (0.7 * rows).sum().backward()
    assert table.grad.flatten().tolist() == [1, 0, 0, 0, 0]


def test_masked_array_is_refused():
    with pytest.raises(TypeError, match="got MaskedArray"):
        ours(np.ma.masked_greater(np.float32(VALUES), 8))
    with pytest.raises(ValueError, match=r"scale must be .* masked"):
        fq.fake_quantize(
            np.float32([1, 2]), "int8:axis=0", scale=np.ma.masked_less(np.float32([1, 2]), 2)
        )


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
