"""`optimize` on the layers of real libraries, and its result in engines."""

import copy

import fakequant.torch as fqt
import numpy as np
import onnxruntime
import paddle
import pytest
import torch
import transformers
from algorithms.small_models import WIDTH, blocks, error, filled, optimized, result, rows
from layers.frameworks import PADDLE, TORCH, each_framework, normal
from tiny_transformers import logits, tiny

SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}


def tokens(count, seed=0):
    # Few words, so that the inputs are as far from independent as a trained model's.
    ids = torch.randint(1, 9, (count, 8, 16), generator=torch.Generator().manual_seed(seed))
    return [{"input_ids": each} for each in ids]


def pictures(count, seed=0):
    return [
        {"pixel_values": torch.tensor(normal(8, 3, 16, 16, key=100 * seed + n).cumsum(2).cumsum(3))}
        for n in range(count)
    ]


def pairs(count, seed=0):
    return [each | {"decoder_input_ids": each["input_ids"][:, :9]} for each in tokens(count, seed)]


def built(kind, **options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES, **options)
    return transformers.AutoModel.from_config(config).eval()


MODELS = {
    "llama": (lambda: tiny(num_hidden_layers=2, num_key_value_heads=1), tokens),
    "gpt2": (lambda: tiny("gpt2", num_hidden_layers=2), tokens),
    "mixtral": (lambda: tiny("mixtral", num_experts_per_tok=4), tokens),
    "bert": (lambda: built("bert", intermediate_size=48, vocab_size=9), tokens),
    "t5": (lambda: built("t5", d_ff=48, d_kv=16, vocab_size=9, num_decoder_layers=2), pairs),
    "vit": (lambda: built("vit", intermediate_size=48, image_size=16, patch_size=4), pictures),
}


@pytest.mark.parametrize("kind", MODELS)
@torch.no_grad()
def test_the_models_of_transformers(kind):
    build, data = MODELS[kind]
    plain, model, (fresh,) = build(), fqt.prepare(build(), "int4:block=16"), data(1, seed=1)
    before = (model(**fresh)[0] - plain(**fresh)[0]).square().sum()
    folded = copy.deepcopy(model)
    report = optimized(TORCH, model, data(6))
    assert report.replayed
    assert report.scales_alone.keys() == ({"lm_head.weight"} if kind == "gpt2" else set())
    assert (model(**fresh)[0] - plain(**fresh)[0]).square().sum() < 0.6 * before

    assert optimized(TORCH, folded, data(2), "smooth,awq").folded
    fqt.enable_quantization(folded, False)
    torch.testing.assert_close(folded(**fresh)[0], plain(**fresh)[0], atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("implementation", ["eager", "grouped_mm"])
def test_an_expert_that_saw_no_token_is_named(implementation):
    model = tiny("mixtral", num_experts_per_tok=1)
    model.set_experts_implementation(implementation)
    batch = {"input_ids": torch.full((1, 4), 7)}
    chosen = int(model(**batch, output_router_logits=True).router_logits[0][0].argmax())
    fqt.prepare(model, "int8:block=16")
    prefix, idle = "model.layers.0.mlp.experts", {0, 1, 2, 3} - {chosen}
    names = [f"{prefix}.{key}_proj[{n}]" for key in ("gate_up", "down") for n in idle]
    assert optimized(TORCH, model, [batch], "gptq").scales_alone == dict.fromkeys(
        names, "it saw no token"
    )


@each_framework
def test_the_frameworks_own_transformer_layer(f):
    def build():
        options = {"batch_first": True} if f is TORCH else {}
        return filled(f, f.nn.TransformerEncoderLayer(WIDTH, 2, 48, **options))

    *data, fresh = (each.reshape([8, -1, WIDTH]) / 8 for each in rows(f, 7))
    model = f.q.prepare(build(), "int4:block=16")
    before = error(f, model, build(), [fresh])
    assert not optimized(f, model, data).scales_alone
    assert error(f, model, build(), [fresh]) < 0.3 * before


def test_bfloat16_goes_through_save_pretrained_and_compiles(tmp_path):
    model = fqt.prepare(tiny(dtype=torch.bfloat16), "q4_0", "mxfp8")
    assert optimized(TORCH, model, tokens(2), ["awq", "rotate", "scales", "gptq"]).replayed
    model.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert torch.equal(logits(loaded), logits(model))
    layer, x = model.model.layers[0].mlp, torch.randn(3, 32).bfloat16()
    assert torch.equal(torch.compile(layer, fullgraph=True, backend="aot_eager")(x), layer(x))


@pytest.mark.parametrize("methods", [None, ["rotate", "scales", "gptq"]])
def test_onnx_runtime_gives_evaluations_result(methods, tmp_path):
    model, data = fqt.prepare(blocks(TORCH, 1), "int4:block=16"), rows(TORCH)
    optimized(TORCH, model, data, methods)
    fqt.export_onnx(model, data[0], tmp_path / "m.onnx", input_names="x")
    (y,) = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(None, {"x": data[1].numpy()})
    np.testing.assert_allclose(y, result(TORCH, model, data[1]), atol=1e-4)


def test_a_target_keeps_the_engines_bits(tmp_path):
    def build():
        nn = torch.nn
        return filled(TORCH, nn.Sequential(nn.Linear(WIDTH, 24), nn.ReLU(), nn.Linear(24, 8)))

    *data, fresh = rows(TORCH, 6)
    model = fqt.prepare(build(), "int4:axis=out", target="onnxruntime", example=fresh)
    before = error(TORCH, fqt.calibrate(model, data, progress=False), build(), [fresh])
    optimized(TORCH, model, data)
    assert error(TORCH, model, build(), [fresh]) < 0.5 * before
    fqt.export(model, tmp_path / "m.onnx", input_names="x")
    (y,) = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(None, {"x": fresh.numpy()})
    assert np.array_equal(y, result(TORCH, model, fresh))


@pytest.mark.parametrize("scheme", ["int4:axis=out", "q4_0"])
def test_paddles_export_has_the_pins_and_refuses_a_rotation(scheme, tmp_path):
    model, data = PADDLE.q.prepare(blocks(PADDLE, 1), scheme), rows(PADDLE)
    optimized(PADDLE, model, data)
    PADDLE.q.export(model, tmp_path / "m", [data[0]])
    y = paddle.jit.load(str(tmp_path / "m"))(data[1])
    np.testing.assert_allclose(y.numpy(), result(PADDLE, model, data[1]), atol=1e-5)
    optimized(PADDLE, model, methods="rotate")
    with pytest.raises(ValueError, match=r"weight_quantizer.* is rotated"):
        PADDLE.q.export(model, tmp_path / "rotated", [data[0]])
    static = paddle.jit.to_static(copy.deepcopy(model), full_graph=True)
    np.testing.assert_allclose(static(data[1]).numpy(), result(PADDLE, model, data[1]), atol=1e-5)
