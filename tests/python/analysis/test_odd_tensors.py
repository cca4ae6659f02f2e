"""Tensors whose memory is not simply their values are read rightly, or named."""

import functools

import fakequant as fq
import numpy as np
import paddle
import pytest
import torch
from torch._subclasses import FakeTensorMode

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")

X = np.float32([[1, -2.3, 0.4], [0, 5.1, -0.7]])


def with_bytes(count):
    x = torch.tensor(X)
    x.untyped_storage().resize_(count)
    return x


def lazy_in_paddle():
    with paddle.LazyGuard():
        return paddle.nn.Linear(2, 3).weight


def freed_in_paddle(method):
    x = paddle.to_tensor(X)
    getattr(x, method)()
    return x


def sparse_gradient():
    layer = paddle.nn.Embedding(10, 4, sparse=True)
    layer(paddle.to_tensor([1, 2])).sum().backward()
    return layer.weight.grad


# A value dangles once its program is gone.
program = functools.cache(paddle.static.Program)


def static_value():
    with paddle.pir_utils.IrGuard(), paddle.static.program_guard(program()):
        return paddle.static.data("x", [2, 3])


UNREADABLE = [
    ("masked", lambda: np.ma.masked_less(X, 0)),
    ("masked", lambda: torch.masked.masked_tensor(torch.tensor(X), torch.tensor(X > 0))),
    ("sparse", lambda: torch.tensor(X).to_sparse()),
    ("sparse", lambda: torch.tensor(X).to_sparse_csr()),
    ("nested", lambda: torch.nested.nested_tensor([torch.ones(2), torch.ones(3)])),
    ("Nested", lambda: torch.nested.nested_tensor([torch.ones(2)], layout=torch.jagged)),
    ("mkldnn", lambda: torch.tensor(X).to_mkldnn()),
    ("FakeTensor", lambda: FakeTensorMode().from_tensor(torch.tensor(X))),
    ("meta", lambda: torch.ones(2, 3, device="meta")),
    ("lazy", torch.nn.UninitializedParameter),
    ("freed", lambda: with_bytes(0)),
    ("freed", lambda: with_bytes(8)),
    ("sparse", lambda: paddle.to_tensor(X).to_sparse_coo(2)),
    ("sparse", lambda: paddle.to_tensor(X).to_sparse_csr()),
    ("sparse", sparse_gradient),
    ("lazy", lazy_in_paddle),
    ("freed", lambda: freed_in_paddle("_clear_data")),
    ("freed", lambda: freed_in_paddle("_clear_dataptr")),
    ("static", static_value),
]


@pytest.mark.parametrize(("reason", "make"), UNREADABLE, ids=[each for each, _ in UNREADABLE])
def test_what_has_no_values_to_give(reason, make):
    analysis = fq.analyze({"odd.weight": make(), "x": X}, "int8")
    assert [row.tensor for row in analysis.rows] == ["x"]
    (skipped,) = analysis.skipped
    assert skipped.tensor == "odd.weight" and reason in skipped.reason
    with pytest.raises((TypeError, ValueError), match=r"^x "):
        fq.Calibrator("int8").update(make())
    # These two stand for data in a trace, and give a result of their own kind.
    if reason not in ("meta", "FakeTensor"):
        with pytest.raises((TypeError, ValueError), match=r"^x "):
            fq.abs_percentile(make(), 50)


def test_a_negated_view():
    negated = torch.complex(torch.tensor(X), torch.tensor(X)).conj().imag
    assert fq.analyze({"x": negated}, "uint4").rows == fq.analyze({"x": -X}, "uint4").rows
    calibrator = fq.Calibrator("uint4")
    calibrator.update(negated)
    assert calibrator.result().range == -X.min()


def test_a_distributed_tensor_is_read_only_if_this_rank_has_all_of_it():
    from torch.distributed.tensor import DTensor, Replicate, Shard, init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    try:
        mesh = init_device_mesh("cpu", (2,))
        tensors = {
            name: DTensor.from_local(torch.tensor(X), mesh, [placement])
            for name, placement in (("x", Replicate()), ("part", Shard(0)))
        }
        analysis = fq.analyze(tensors, "int4")
    finally:
        torch.distributed.destroy_process_group()
    assert analysis.rows == fq.analyze({"x": X}, "int4").rows
    assert [each.reason for each in analysis.skipped] == ["sharded across ranks"]
