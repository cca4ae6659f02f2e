"""compressed-tensors and bitsandbytes, in their own libraries and in transformers."""

import json

import fakequant.torch as fqt
import pytest
import torch
from bitsandbytes.functional import QuantState, dequantize_4bit
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationConfig
from safetensors.torch import load_file
from serving.language_models import language_model, tokenizer
from tiny_transformers import TOKENS, logits
from transformers import AutoModelForCausalLM, AutoTokenizer

TARGET, FLOAT8 = "compressed-tensors", "float8_e4m3fn"
WEIGHTS = [
    *(None, "int4:block=32,symmetric=false", "uint4:block=64", "int4:axis=out", "int8:block=32"),
    *("uint8:axis=out", "int8", FLOAT8, f"{FLOAT8}:axis=out", f"{FLOAT8}:block=128x128"),
    *("nvfp4", "mxfp4"),
]
_SMALL_EXPERTS = {
    "num_experts": 4,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 64,
}


def rounded(model):
    layers = [e for e in model.named_modules() if getattr(e[1], "weight_quantizer", None)]
    return {name: each.weight_quantizer(each.weight).detach() for name, each in layers}


def parts(folder, layer):
    entries = load_file(folder / "model.safetensors").items()
    return {k.removeprefix(f"{layer}."): each for k, each in entries if k.startswith(f"{layer}.")}


def assert_close(ours, theirs, share):
    assert (ours.float() - theirs.float()).norm() <= share * ours.float().norm()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("weight", WEIGHTS)
def test_its_own_decompression_gives_every_bit(weight, dtype, tmp_path):
    model = fqt.prepare(language_model(dtype=dtype), weight, target=TARGET)
    if dtype == torch.bfloat16:
        fqt.optimize(model, [TOKENS], ["awq", "scales", "gptq"], progress=False)
    fqt.export(model, tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    (scheme,) = QuantizationConfig.model_validate(config).config_groups.values()
    expected = rounded(model)
    assert len(expected) >= 5
    for name, values in expected.items():
        found = BaseCompressor.get_value_from_registry(scheme.format).decompress(
            parts(tmp_path, name), scheme
        )
        assert torch.equal(found["weight"].to(dtype), values)
    if dtype == torch.bfloat16:
        assert torch.equal(logits(AutoModelForCausalLM.from_pretrained(tmp_path)), logits(model))


@pytest.mark.parametrize(
    ("weight", "options"),
    [
        ("int8:axis=out", {"activation": "int8:block=-1"}),
        ("int8:axis=out", {"activation": "int8"}),
        (FLOAT8, {"activation": FLOAT8}),
        (f"{FLOAT8}:axis=out", {"activation": f"{FLOAT8}:block=-1"}),
        (f"{FLOAT8}:block=128x128", {"activation": f"{FLOAT8}:block=128"}),
        ("nvfp4", {"activation": "nvfp4"}),
        ("mxfp4", {"activation": "mxfp4"}),
        (
            "int4:block=32",
            {"overrides": {"*.mlp": {"weight": "int8:axis=out"}}, "exclude": "*.o_proj"},
        ),
    ],
)
def test_transformers_rounds_the_inputs_as_we_do(weight, options, tmp_path):
    dtype = torch.bfloat16 if "fp4" in weight else torch.float32
    model = fqt.prepare(language_model(dtype=dtype), weight, target=TARGET, **options)
    model.train()(TOKENS)
    fqt.export(model.eval(), tmp_path)
    loaded, report = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    logits(loaded)  # It decompresses in its first call.
    x = torch.randn(1, 50, 128, generator=torch.Generator().manual_seed(0)).to(dtype)
    for name in "model.layers.0.self_attn.q_proj", "model.layers.0.mlp.up_proj":
        # In bfloat16 it rounds each quotient too, so that a few codes differ.
        share = 0.04 if weight == "nvfp4" else 1e-3
        assert_close(model.get_submodule(name)(x), loaded.get_submodule(name)(x), share)


def test_fused_layers_share_their_tensor_scales_and_a_row_ignores_its_batch(tmp_path):
    model = language_model()
    model.model.layers[0].self_attn.k_proj.weight.data *= 9
    fqt.prepare(model, "nvfp4", "nvfp4", target=TARGET)
    with pytest.raises(ValueError, match=r"input_quantizer.* has seen no data"):
        fqt.export(model, tmp_path / "new" / "out")
    assert not list(tmp_path.iterdir())
    fqt.calibrate(model, [TOKENS], progress=False)
    fqt.optimize(model, [TOKENS, TOKENS.flip(0)], progress=False)
    fqt.export(model, tmp_path)
    q, k, v = (parts(tmp_path, f"model.layers.0.self_attn.{each}_proj") for each in "qkv")
    for key in "weight_global_scale", "input_global_scale":
        assert q[key] == k[key] == v[key]
    layer, x = model.model.layers[0].mlp.up_proj.input_quantizer, torch.randn(2, 128)
    assert torch.equal(layer(x[:1]), layer(x * torch.tensor([[1], [9]]))[:1])


def test_the_caches_scales(tmp_path):
    model = fqt.prepare(
        language_model(), "int8:axis=out", include={"kv_cache": FLOAT8}, target=TARGET
    )
    fqt.export(fqt.calibrate(model, [TOKENS], progress=False), tmp_path)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path)
    with torch.no_grad():
        ours, theirs = (each(TOKENS).past_key_values.layers[0] for each in (model, loaded))
    assert len(ours.keys.unique()) < 256
    assert_close(ours.keys, theirs.keys, 1e-6)
    assert_close(ours.values, theirs.values, 1e-6)
    model.model.layers[0].self_attn.key_cache_quantizer.enabled = False
    with pytest.raises(ValueError, match="every cache or none"):
        fqt.export(model, tmp_path / "part")


@pytest.mark.parametrize("kind", ["mixtral", "qwen3_moe"])
@pytest.mark.parametrize("weight", ["int4:block=32", f"{FLOAT8}:axis=out", "mxfp4", "nvfp4"])
def test_experts(kind, weight, tmp_path):
    sizes = {"num_experts": 3, "moe_intermediate_size": 32} if kind == "qwen3_moe" else {}
    model = fqt.prepare(language_model(kind, dtype=torch.bfloat16, **sizes), weight, target=TARGET)
    left = fqt.summary(model).left
    assert ("model.layers.0.mlp.experts.down_proj" in left) == (weight == "nvfp4")
    assert "model.layers.0.mlp.gate.weight" in left
    fqt.export(model, tmp_path)
    assert torch.equal(logits(AutoModelForCausalLM.from_pretrained(tmp_path)), logits(model))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_bitsandbytes(dtype, tmp_path):
    model = language_model(dtype=dtype, intermediate_size=96, tie_word_embeddings=True)
    fqt.optimize(fqt.prepare(model, target="bitsandbytes"), [TOKENS], "scales,gptq", progress=False)
    assert "multiple of 64" in fqt.summary(model).left["model.layers.0.mlp.down_proj.weight"]
    fqt.export(model, tmp_path, tokenizer=tokenizer())
    expected = rounded(model)
    assert len(expected) == 6
    for name, values in expected.items():
        stored = parts(tmp_path, name)
        codes = stored.pop("weight")
        assert torch.equal(dequantize_4bit(codes, QuantState.from_dict(stored, "cpu")), values)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path, device_map="cpu")
    # With AVX512-BF16 its kernel computes in bfloat16.
    assert_close(logits(model), logits(loaded), 0.03)
    assert AutoTokenizer.from_pretrained(tmp_path).encode("a cat") == tokenizer().encode("a cat")


@pytest.mark.parametrize(
    ("target", "kind", "options", "left"),
    [
        # Its initializer looks for the weight, unless that keeps its name.
        (TARGET, "gpt_bigcode", {}, "transformer.h.0.mlp.c_proj.weight"),
        # Its files join q, k and v.
        (TARGET, "param2moe", _SMALL_EXPERTS, "model.layers.0.self_attn.q_proj.weight"),
        # They stack the experts.
        (TARGET, "granitemoe", {}, "model.layers.0.block_sparse_moe.experts.down_proj"),
        # They cut a filter in three.
        (TARGET, "olmo_hybrid", {"num_hidden_layers": 2}, "lm_head.weight"),
        # Its forward reads the weight.
        ("bitsandbytes", "mamba", {}, "backbone.layers.0.mixer.out_proj.weight"),
        # It has one output.
        (
            "bitsandbytes",
            "qwen2_moe",
            _SMALL_EXPERTS,
            "model.layers.0.mlp.shared_expert_gate.weight",
        ),
        ("bitsandbytes", "gpt2", {}, "lm_head.weight"),
    ],
)
def test_what_transformers_cannot_load_as_codes_stays_in_float(
    target, kind, options, left, tmp_path
):
    model = fqt.prepare(language_model(kind, **options), target=target)
    assert left in fqt.summary(model).left
    fqt.export(model, tmp_path)
    loaded, report = AutoModelForCausalLM.from_pretrained(
        tmp_path, device_map="cpu", output_loading_info=True
    )
    assert not any(report.values())
    assert_close(logits(model), logits(loaded), 1e-5 if target == TARGET else 0.03)


def test_only_packed_codes_hide_a_weight_and_llama_4_is_refused():
    model = fqt.prepare(language_model("gpt_bigcode"), FLOAT8, target=TARGET)
    assert "transformer.h.0.mlp.c_proj" in rounded(model)
    with pytest.raises(ValueError, match="does not cover Llama 4"):
        fqt.prepare(language_model("llama4_text"), target=TARGET)


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        (TARGET, {"weight": "int4:block=48"}, "nearest that it has is 'int4:block=64'"),
        (TARGET, {"weight": "q4_0"}, "nearest that it has is 'int4:block=32'"),
        (
            TARGET,
            {"weight": "int8:axis=out", "activation": "uint8"},
            "nearest that it has is 'int8'",
        ),
        (
            TARGET,
            {"weight": "nvfp4", "activation": "nvfp4", "observer": "dynamic"},
            "keeps a range",
        ),
        ("gguf", {"weight": "nvfp4"}, "nearest that it has is 'mxfp4'"),
        ("gguf", {"weight": "nf4"}, "nearest that it has is 'iq4_nl'"),
        ("gguf", {"activation": "int8"}, "inputs. Leave it out"),
        ("gguf", {"include": "kv_cache"}, "cannot round what include='kv_cache'"),
        ("bitsandbytes", {"weight": "int4:block=64"}, "nearest that it has is 'nf4'"),
        ("onnxruntime", {"weight": "mxfp4"}, "nearest that it has is 'int4:block=32'"),
        ("vllm", {}, "one of .*compressed-tensors, gguf"),
    ],
)
def test_what_a_target_lacks_is_refused(target, options, message):
    with pytest.raises(ValueError, match=message):
        fqt.prepare(model := language_model(), target=target, **options)
    assert not any(isinstance(each, fqt.FakeQuantize) for each in model.modules())


def test_a_target_outlives_save_pretrained_and_nothing_is_overwritten_unasked(tmp_path):
    model = fqt.prepare(language_model(), "int4:block=32", target=TARGET)
    model.save_pretrained(tmp_path / "trained", max_shard_size="200KB")
    again = AutoModelForCausalLM.from_pretrained(tmp_path / "trained")
    (notes := tmp_path / "trained" / "notes.txt").write_text("mine")
    with pytest.raises(FileExistsError, match="trained exists"):
        fqt.export(again, tmp_path / "trained")
    fqt.export(again, tmp_path / "trained", overwrite=True)
    assert notes.read_text() == "mine"
    assert_close(logits(model), logits(AutoModelForCausalLM.from_pretrained(notes.parent)), 1e-6)

    with pytest.raises(ValueError, match="cannot hold its scales"):
        fqt.export(again.bfloat16(), tmp_path / "cast")
    fqt.optimize(model, methods="rotate", progress=False)
    with pytest.raises(ValueError, match="has no rotation"):
        fqt.export(model, tmp_path / "rotated")
    with pytest.raises(ValueError, match="has no target"):
        fqt.export(fqt.unprepare(model), tmp_path / "plain")
    assert [each.name for each in tmp_path.iterdir()] == ["trained"]
