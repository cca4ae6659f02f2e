"""Weights in blocks, in ONNX Runtime's default session."""

import fakequant.torch as fqt
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from serving.language_models import language_model
from tiny_transformers import TOKENS
from transformers.pytorch_utils import Conv1D


def session(path):
    """With the operators of its optimised graph."""
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(path.with_name("optimised.onnx"))
    options.log_severity_level = 3
    opened = onnxruntime.InferenceSession(path, options)
    return opened, [e.op_type for e in onnx.load(options.optimized_model_filepath).graph.node]


@pytest.mark.parametrize(
    "scheme", ["q4_0", "uint4:block=32", "int8:block=16", "int8:block=32,symmetric=false"]
)
@pytest.mark.parametrize("is_transposed", [False, True])
def test_linear_layers_reach_the_kernel(scheme, is_transposed, tmp_path):
    torch.manual_seed(0)
    first = Conv1D(40, 96) if is_transposed else torch.nn.Linear(96, 40)
    model = torch.nn.Sequential(first, torch.nn.ReLU(), torch.nn.Linear(40, 8))
    fqt.prepare(model, scheme, target="onnxruntime", example=(x := torch.randn(5, 96))[:2])
    assert "a side of 40" in fqt.summary(model).left["2.weight"]
    fqt.export(model, tmp_path / "m.onnx", input_names="x")
    opened, operators = session(tmp_path / "m.onnx")
    assert operators.count("MatMulNBits") == 1
    np.testing.assert_allclose(opened.run(None, {"x": x.numpy()})[0], model(x).detach(), atol=1e-5)


def test_a_decoder_with_its_cache_generates_our_tokens(tmp_path):
    model = fqt.prepare(language_model(), "int4:block=32", target="onnxruntime")
    fqt.optimize(model, [TOKENS], "scales,gptq", progress=False)
    fqt.export(model, tmp_path)
    opened, operators = session(tmp_path / "model.onnx")
    assert operators.count("MatMulNBits") == 8
    for prompt in TOKENS[:1], TOKENS[:, :1]:
        expected = model.generate(prompt, max_new_tokens=8, do_sample=False).numpy()
        ids, past = prompt.numpy(), [np.zeros((len(prompt), 2, 0, 32), np.float32)] * 2
        while ids.shape != expected.shape:
            seen = past[0].shape[2]
            positions = np.tile(np.arange(seen, ids.shape[1]), (len(ids), 1))
            feed = {"input_ids": ids[:, seen:], "attention_mask": np.ones_like(ids)}
            feed |= {"past_key_values.0.key": past[0], "past_key_values.0.value": past[1]}
            scores, *past = opened.run(None, feed | {"position_ids": positions})
            ids = np.concatenate([ids, scores[:, -1:].argmax(2)], 1)
        assert np.array_equal(ids, expected)
