"""ONNX files of every kind of layer that `prepare` covers."""

import fakequant.torch as fqt
import numpy as np
import onnx
import pytest
import torch
import transformers
from export.kinds import KINDS, batch, prepared
from export.test_onnx import Each, run
from layers.frameworks import TORCH, normal
from torch import nn


def stored(path):
    """The names of the codes, and of any matrix in float."""
    tensors = onnx.load(path).graph.initializer
    matrices = [each for each in tensors if each.data_type == each.FLOAT and len(each.dims) > 1]
    floats = [each.name for each in matrices if "weight" in each.name or "proj" in each.name]
    codes = [each.name for each in tensors if each.name.endswith(".codes")]
    return codes, [name for name in floats if "quantizer" not in name]


def test_each_kind_in_one_file(tmp_path):
    models = [prepared(TORCH, kind, "int4", "uint8", key) for key, kind in enumerate(KINDS)]
    models[-1] = prepared(TORCH, "attention", "int4", "uint8", include="all")
    pinned = fqt.prepare(nn.Linear(16, 4), "uint4:block=8")
    models.append(fqt.pin_scales(pinned, {"weight": {"scale": 0.01, "zero_point": 3}}))
    model = Each(models).eval()
    fqt.export_onnx(model, batch(TORCH), tmp_path / "m.onnx")
    x = torch.from_numpy(normal(5, 3, 16))
    for actual, expected in zip(run(tmp_path / "m.onnx", x), model(x), strict=True):
        # The engine has float kernels of its own. A wrong code would be off by far more.
        np.testing.assert_allclose(actual, expected.detach(), rtol=1e-5, atol=2e-6)
    codes, floats = stored(tmp_path / "m.onnx")
    assert not floats
    assert len([name for name in codes if name.startswith(f"{KINDS.index('tied')}.")]) == 1


def test_experts_of_transformers_take_any_routing(tmp_path):
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            sizes = {"hidden_size": 16, "intermediate_size": 8, "num_local_experts": 4}
            config = transformers.MixtralConfig(**sizes, experts_implementation="eager")
            self.moe = transformers.models.mixtral.modeling_mixtral.MixtralSparseMoeBlock(config)

        def forward(self, x):
            return self.moe(x)

    model = Block().eval()
    for key, parameter in enumerate(model.parameters()):
        TORCH.assign(parameter, 0.2 * normal(*parameter.shape, key=key))
    fqt.export_onnx(fqt.prepare(model, "int4:block=8"), batch(TORCH), tmp_path / "m.onnx")
    # Equal tokens leave two experts without any.
    for x in torch.from_numpy(normal(5, 3, 16, key=9)), torch.ones(1, 3, 16):
        (actual,) = run(tmp_path / "m.onnx", x)
        np.testing.assert_allclose(actual, model(x).detach(), rtol=1e-5, atol=2e-6)
    codes, floats = stored(tmp_path / "m.onnx")
    assert (len(codes), floats) == (9, [])


class Choosing(nn.Linear):
    def forward(self, x):
        return x @ self.weight if x.sum() > 0 else x


@pytest.mark.parametrize(
    ("layer", "reason"), [(nn.LSTM(16, 8, proj_size=4), "proj_size"), (Choosing(16, 16), "trace")]
)
def test_what_onnx_lacks_is_refused_by_name(layer, reason, tmp_path):
    fqt.register_rule(Choosing, lambda _: [fqt.Site.weight("weight", ("in", "out"))])
    model = fqt.prepare(nn.Sequential(nn.ReLU(), layer), "int8")
    with pytest.raises(ValueError, match=f"cannot export 1: .*{reason}"):
        fqt.export_onnx(model, batch(TORCH), tmp_path / "m.onnx")
    assert not list(tmp_path.iterdir())
