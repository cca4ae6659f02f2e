"""ONNX files of every kind of layer that `prepare` covers."""

import fakequant.torch as fqt
import numpy as np
import onnx
import peft
import pytest
import torch
import transformers
from export.kinds import KINDS, batch, plain, prepared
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
    models = [prepared(TORCH, kind, "int4", "uint4", key) for key, kind in enumerate(KINDS)]
    models[-1] = prepared(TORCH, "attention", "int4", "uint4", include="all")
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


def test_a_language_model_with_experts_and_lora_at_any_length(tmp_path):
    class Logits(nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.inner = inner

        def forward(self, ids):
            return self.inner(ids, use_cache=False).logits

    torch.manual_seed(0)
    config = transformers.MixtralConfig(
        vocab_size=32,
        hidden_size=16,
        intermediate_size=8,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=1,
        num_local_experts=4,
        initializer_range=0.2,
        tie_word_embeddings=True,
        experts_implementation="eager",
    )
    lora = peft.LoraConfig(r=2, init_lora_weights=False, target_modules=["q_proj"])
    model = Logits(peft.get_peft_model(transformers.MixtralForCausalLM(config), lora)).eval()
    # Products of codes alone would lie on ties, which the engine's last bits would decide.
    for name, parameter in model.named_parameters():
        if "norm" in name:
            nn.init.uniform_(parameter, 0.5, 1.5)
    include = {"embedding": "int4", "attention": "int4:axis=1", "kv_cache": "int4:block=4"}
    fqt.prepare(model, "int4", include=include, share=[("*.k_proj", "*.v_proj")])
    example, free = torch.randint(32, (2, 5)), torch.export.Dim.AUTO
    fqt.calibrate(model, [example], progress=False)
    fqt.export_onnx(model, example, tmp_path / "m.onnx", dynamic_shapes=({0: free, 1: free},))
    # Equal tokens leave two experts without any.
    for ids in torch.randint(32, (3, 7)), torch.full((1, 2), 3):
        (actual,) = run(tmp_path / "m.onnx", ids)
        np.testing.assert_allclose(actual, model(ids).detach(), rtol=1e-5, atol=1e-5)
    codes, floats = stored(tmp_path / "m.onnx")
    # The embedding and its head, four projections, the router, and two matrices of each expert.
    assert (len(codes), floats) == (1 + 4 + 1 + 8, [])


class Choosing(nn.Linear):
    def forward(self, x):
        return x @ self.weight if x.sum() > 0 else x


@pytest.mark.parametrize(
    ("layer", "scheme", "message"),
    [
        (nn.LSTM(16, 8, proj_size=4), "int8", "1: .*proj_size"),
        (Choosing(16, 16), "int8", "1: .*trace"),
        (nn.GRU(16, 8), "nf4", r"1\.weight_ih_l0_quantizer .*save_packed"),
        (plain(TORCH, "stacked"), "mxfp4", r"1\.stack_quantizer\.0 .*save_packed"),
    ],
)
def test_what_onnx_lacks_is_refused_by_name(layer, scheme, message, tmp_path):
    fqt.register_rule(Choosing, lambda _: [fqt.Site.weight("weight", ("in", "out"))])
    model = fqt.prepare(nn.Sequential(nn.ReLU(), layer), scheme)
    with pytest.raises(ValueError, match=f"cannot export {message}"):
        fqt.export_onnx(model, batch(TORCH), tmp_path / "m.onnx")
    assert not list(tmp_path.iterdir())
