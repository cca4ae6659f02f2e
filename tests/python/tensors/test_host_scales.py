"""What is done on the host for scales that go to a GPU. A CPU tensor stands in for the GPU's."""

import fakequant as fq
import numpy as np
import pytest
import torch
from fakequant._tensors import functional
from fakequant._tensors.adapters import Call, Scales
from fakequant._tensors.host_scales import HostScales
from fakequant.torch import _adapter


@pytest.fixture
def convert(monkeypatch):
    """Prepares scales as for a call on a GPU, and runs no kernel on x."""
    x = torch.ones(2, 16)
    monkeypatch.setattr(type(_adapter.ADAPTER), "is_on_gpu", lambda _, value: value is x)
    return lambda scheme, **given: functional._converted(
        _adapter.ADAPTER, x, "float32", Call(fq.Scheme(scheme), Scales(**given))
    )


@pytest.mark.parametrize(
    ("scheme", "given", "message"),
    [
        ("int8", {"scale": 0}, "scale must be finite and positive, got 0"),
        ("int8:axis=0", {"scale": np.float32([1, -1])}, "got -1 at index 1"),
        ("int4:block=16", {"range": torch.tensor(float("nan"))}, "range must be finite"),
        ("uint8:symmetric=false", {"scale": 1, "zero_point": 256}, "whole number from 0 to 255"),
        ("nvfp4", {"tensor_scale": 0.0}, "tensor_scale must be finite"),
    ],
)
def test_bad_values_are_refused_on_the_host(convert, scheme, given, message):
    with pytest.raises(ValueError, match=message):
        convert(scheme, **given)


@pytest.mark.parametrize(
    ("scheme", "given"),
    [
        ("q4_0:block=16", {"scale": [[-1.0], [0.0]]}),
        ("int8:symmetric=false,axis=0", {"scale": 0.5, "zero_point": np.array([-128, 127])}),
        ("int8:arithmetic=paddle", {"range": 0}),
        ("nvfp4", {"tensor_scale": 2, "scale": 3}),
    ],
)
def test_good_values_pass(convert, scheme, given):
    converted = convert(scheme, **given).given.given()
    for name, value in given.items():
        assert (converted[name].numpy() == value).all()


def test_values_are_copied_once_for_each_device_until_they_change():
    scales, uploads, values = HostScales(), [], np.float32([1, 2])

    def upload(array):
        uploads.append(array.tolist())
        return len(uploads)

    assert [scales.copy(values, device, upload) for device in (0, 0, 1, 0)] == [1, 1, 2, 1]
    values[1] = 3
    assert scales.copy(values, 0, upload) == 3
    large = np.ones(2**22, np.float32)
    assert [scales.copy(large, 0, upload) for _ in range(2)] == [4, 5]


def test_only_scales_that_are_ready_skip_the_conversion():
    x, scheme = torch.ones(2, 3), fq.Scheme("int8:axis=0")
    others = [1.0, torch.ones(2).double(), torch.ones(()), torch.ones(4)[::2]]
    others.append(torch.ones(2, device="meta"))
    found = [_adapter._are_ready(x, Call(scheme, Scales(s))) for s in (torch.ones(2), *others)]
    assert found == [True] + [False] * 5
