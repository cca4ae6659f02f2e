"""transformers' files, Trainer and generate, and torch.compile on its models."""

import copy
import json
from pathlib import Path

import fakequant as fq
import fakequant.torch as fqt
import numpy as np
import peft
import pytest
import torch
import transformers
from support import run_python
from tiny_transformers import TOKENS, logits, tiny, train_once
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from transformers import AutoModelForCausalLM

QKV = [("*.q_proj", "*.k_proj", "*.v_proj")]
EVERYTHING = {"observer": "learned", "include": "all", "share": QKV, "outputs": "model.norm"}


def assert_same_state(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("kind", "options", "saving"),
    [
        ("llama", EVERYTHING | {"weight_observer": "learned"}, {"max_shard_size": "4KB"}),
        ("mixtral", {"weight_observer": "running_max", "gradient": "int8", "moving_rate": 0.5}, {}),
        ("gpt2", {"overrides": {"*.mlp": {"weight": "nvfp4"}}, "exclude": "lm_head"}, {}),
        ("dbrx", {}, {}),
        ("mamba", {}, {}),
    ],
)
def test_from_pretrained_gives_the_model_that_was_saved(tmp_path, kind, options, saving):
    model = fqt.prepare(tiny(kind, tie_word_embeddings=kind != "dbrx"), "int4", "uint8", **options)
    layers = [each for each in model.modules() if isinstance(each, fqt.FakeQuantize)]
    train_once(model).zero_grad()
    layers[-1].frozen, layers[-2].enabled = True, False
    model.save_pretrained(tmp_path, **saving)
    loaded, report = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    assert torch.equal(logits(loaded), logits(model))
    assert fqt.summary(loaded).quantized == fqt.summary(model).quantized
    for each in model, loaded:
        for _ in range(2):
            torch.manual_seed(0)
            torch.optim.SGD(train_once(each).parameters(), 0.01).step()
    assert_same_state(loaded, model)


@pytest.mark.parametrize(
    ("kind", "options", "own"),
    [
        ("mamba", {}, {}),
        ("lfm2", {"layer_types": ["conv"]}, {}),
        ("xlnet", {"d_head": 16, "d_inner": 8}, dict.fromkeys("qkvor", 1)),
    ],
)
def test_weights_that_no_linear_layer_multiplies_are_rounded(kind, options, own):
    """`own` has the axis of the heads, for parameters of other layers."""
    expected = copy.deepcopy(model := tiny(kind, tie_word_embeddings=False, **options))
    for layer in expected.modules():
        if isinstance(layer, torch.nn.Linear | torch.nn.Conv1d):
            layer.weight.data = fq.fake_quantize(layer.weight.data, "int3")
        for name, each in layer.named_parameters(recurse=False):
            for head in each.data.unbind(own[name]) if name in own else ():
                head.copy_(fq.fake_quantize(head, "int3"))
    torch.testing.assert_close(logits(fqt.prepare(model, "int3")), logits(expected))
    assert "it has not been called" not in fqt.summary(model).left.values()
    torch.testing.assert_close(logits(fqt.unprepare(model, rounded=True)), logits(expected))


def test_a_folder_of_version_1_gives_its_logits():
    folder = Path(__file__).parents[1] / "fixtures" / "pretrained_v1"
    y = AutoModelForCausalLM.from_pretrained(folder)(torch.arange(8)[None]).logits
    torch.testing.assert_close(y, torch.tensor(np.load(folder / "logits.npy")))


def test_a_layer_that_is_read_and_called_keeps_its_input_rounded():
    model = fqt.prepare(tiny("mamba"), "int8", "int8")
    logits(train_once(model))
    assert "backbone.layers.0.mixer.x_proj.input" in fqt.summary(model).quantized


def test_other_dtypes_devices_and_heads(tmp_path):
    model = fqt.prepare(tiny("mixtral"), "int4:axis=out", "int8:axis=1", exclude="*.mlp")
    fqt.prepare(model.model.layers[0].mlp, "int4:axis=out", "int8")
    fqt.calibrate(model, [TOKENS], weight_method="mse", progress=False)
    fqt.pin_scales(model.lm_head).weight.data *= 1.5
    model.save_pretrained(tmp_path)
    places = {"model": "disk", "lm_head": "cpu"}
    loaded = type(model).from_pretrained(tmp_path, device_map=places, offload_folder=tmp_path / "o")
    assert torch.equal(logits(loaded), logits(model))
    body = transformers.AutoModel.from_pretrained(tmp_path)
    assert torch.equal(body(TOKENS)[0], model.model(TOKENS)[0])
    narrow = type(model).from_pretrained(tmp_path, dtype=torch.bfloat16)
    assert_same_state(narrow, model.bfloat16())


@pytest.mark.parametrize("part", ["model", "model.layers.0.mlp", "lm_head"])
def test_a_part_that_was_prepared_alone_is_saved_too(tmp_path, part):
    model = copy.deepcopy(tiny())
    twin, before = type(model)(model.config), model.config.to_dict()
    fqt.prepare(model.get_submodule(part), "int3")
    assert model.config.to_dict() == before
    copy.deepcopy(model).save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path)
    assert torch.equal(logits(loaded), logits(model))
    for plain in twin, fqt.unprepare(model), fqt.unprepare(loaded):
        plain.save_pretrained(tmp_path)
        assert "fake" not in (tmp_path / "config.json").read_text()


def test_a_model_from_a_saved_config_is_described_anew(tmp_path):
    fqt.prepare(tiny(), "int8").save_pretrained(tmp_path)
    model = AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(tmp_path))
    fqt.prepare(model, "int3").save_pretrained(tmp_path)
    assert torch.equal(logits(type(model).from_pretrained(tmp_path)), logits(model))


def test_rounded_weights_are_saved_in_the_original_layout(tmp_path):
    model = fqt.prepare(tiny("mixtral").bfloat16(), "int4:block=16")
    with pytest.raises(ValueError, match="push_to_hub"):
        model.save_pretrained(tmp_path, distributed_checkpoint=True)
    model.save_pretrained(tmp_path)
    expected = logits(loaded := type(model).from_pretrained(tmp_path))
    fqt.unprepare(loaded, rounded=True).save_pretrained(tmp_path)
    assert b"experts.3.w2.weight" in (tmp_path / "model.safetensors").read_bytes()
    assert torch.equal(logits(type(model).from_pretrained(tmp_path)), expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 99}, "newer fakequant"),
        ({"settings": []}, "damaged"),
        ({"layers": {"model.norm": {"weight": 0}}}, "weight of model.norm .* register_rule"),
        ({"layers": {"lm_head": {"input": 0}}}, "lm_head.input_quantizer: the checkpoint lacks"),
    ],
)
def test_a_description_that_does_not_fit_is_refused(tmp_path, change, message):
    fqt.prepare(tiny(), "int4").save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    config["quantization_config"] |= change
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match=message):
        AutoModelForCausalLM.from_pretrained(tmp_path)


def test_a_fresh_process_never_gets_the_float_model(tmp_path, monkeypatch):
    model = train_once(fqt.prepare(tiny(), "int4", "int8"))
    model.save_pretrained(tmp_path)
    source = f"""
import sys, torch, fakequant.torch
assert "transformers" not in sys.modules
from transformers import LlamaForCausalLM
model = LlamaForCausalLM.from_pretrained({str(tmp_path)!r})
print(model(torch.tensor({TOKENS.tolist()})).logits.sum().item())
"""
    assert float(run_python(source)) == logits(model).sum().item()
    # As in a process that has not imported us.
    monkeypatch.delitem(transformers.quantizers.auto.AUTO_QUANTIZATION_CONFIG_MAPPING, "fakequant")
    with pytest.raises(ValueError, match=r"import fakequant\.torch"):
        AutoModelForCausalLM.from_pretrained(tmp_path)


def trainer(folder, kind, has_lora, **options):
    model = tiny(kind)
    if has_lora:
        model = peft.get_peft_model(
            model, peft.LoraConfig(target_modules=["q_proj"], lora_dropout=0.1)
        )
    overrides = {"*.self_attn": {"observer": "learned", "weight_observer": "learned"}}
    fqt.prepare(model, "int4:axis=out", "int8", overrides=overrides)
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=4,
        save_steps=2,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=2,
        activation_checkpointing=True,
        learning_rate=0.01,
        weight_decay=0.1,
        use_cpu=True,
        disable_tqdm=True,
        **options,
    )
    data = [{"input_ids": row, "labels": row} for row in torch.cat([TOKENS, TOKENS.flip(1)])]
    return transformers.Trainer(model, arguments, train_dataset=data, eval_dataset=data[:1])


@pytest.mark.parametrize(("kind", "has_lora"), [("mixtral", False), ("llama", True)])
def test_trainer_resumes_bit_for_bit_and_restores_the_best(tmp_path, kind, has_lora):
    whole, resumed = (trainer(tmp_path / name, kind, has_lora) for name in "ab")
    whole.train()
    resumed.train(resume_from_checkpoint=str(early := tmp_path / "a" / "checkpoint-2"))
    assert_same_state(resumed.model, whole.model)

    best = {"metric_for_best_model": "epoch", "greater_is_better": False, "eval_steps": 2}
    picky = trainer(
        tmp_path / "c", kind, has_lora, load_best_model_at_end=True, eval_strategy="steps", **best
    )
    picky.compute_metrics = lambda _: {"epoch": picky.state.global_step}
    picky.train()
    if has_lora:
        loaded = peft.PeftModel.from_pretrained(tiny(kind), early)
    else:
        loaded = AutoModelForCausalLM.from_pretrained(early)
    assert_same_state(picky.model, loaded)
    assert not torch.equal(logits(loaded), logits(whole.model))


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_generate_gives_the_tokens_of_whole_passes(kind):
    model, expected = train_once(fqt.prepare(tiny(kind), "int4:block=16", "int8")), TOKENS
    for _ in range(4):
        expected = torch.cat([expected, model(expected).logits[:, -1:].argmax(-1)], 1)
    mask = torch.ones_like(TOKENS)
    assert torch.equal(model.generate(TOKENS, attention_mask=mask, max_new_tokens=4), expected)


def test_compiles_whole_for_training_and_evaluation():
    eager = tiny("mixtral")
    # Not the whole layer: with `kernels` installed, not even the float model's would compile.
    eager.model.layers[0].mlp = checkpoint_wrapper(eager.model.layers[0].mlp)
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    eager = peft.get_peft_model(eager, config)
    # More layers of the same kind would only take longer.
    fqt.prepare(eager, "int4:block=16", "int8", exclude=["*.[kvo]_proj", "*.lm_head"])
    model = copy.deepcopy(eager)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    train_once(compiled), train_once(eager)
    torch.testing.assert_close(model.state_dict(), eager.state_dict())
    torch.testing.assert_close(*([p.grad for p in each.parameters()] for each in (model, eager)))
    torch.testing.assert_close(logits(compiled), logits(eager))
