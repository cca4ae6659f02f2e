"""peft's LoRA, whose merged weight is rounded."""

import copy
import pickle

import fakequant.torch as fqt
import peft
import pytest
import torch
from tiny_transformers import TOKENS, logits, tiny, train_once
from torch import nn

SCHEMES = "int4:axis=out", "int8"
QKV = [("*.q_proj", "*.k_proj", "*.v_proj")]


def lora(targets=("q_proj", "v_proj"), **options):
    return peft.LoraConfig(r=4, target_modules=targets, init_lora_weights=False, **options)


def adapted(model, config):
    torch.manual_seed(1)
    model = peft.get_peft_model(model, config)
    for name, each in model.named_parameters():
        if "magnitude" in name:
            each.data *= torch.rand_like(each) + 0.5
    return model.eval()


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("prepared_first", [False, True])
@pytest.mark.parametrize(
    ("kind", "config", "options"),
    [
        ("llama", lora(lora_dropout=0.1, use_rslora=True), {}),
        ("llama", lora(), {"weight": "nvfp4", "share": QKV}),
        ("llama", lora(["q_proj"]), {"weight": None, "outputs": {"*.q_proj": "int4"}}),
        ("llama", lora(["embed_tokens"], modules_to_save=["lm_head"]), {"include": "embedding"}),
        ("mamba", lora(["dt_proj", "x_proj"]), {}),
        ("gpt2", lora(["c_attn"], fan_in_fan_out=True), {}),
        ("mixtral", lora([], target_parameters=["experts.gate_up_proj", "experts.down_proj"]), {}),
    ],
)
def test_the_result_is_that_of_merging_first(kind, config, options, prepared_first):
    def prepare(model):
        return fqt.prepare(model, **{"weight": SCHEMES[0]} | options)

    expected = logits(prepare(adapted(tiny(kind), copy.deepcopy(config)).merge_and_unload()))
    model = adapted(prepare(tiny(kind)) if prepared_first else tiny(kind), copy.deepcopy(config))
    model = model if prepared_first else prepare(model)
    assert torch.equal(logits(model), expected)
    assert torch.equal(logits(pickle.loads(pickle.dumps(model))), expected)
    assert torch.equal(logits(model.merge_and_unload()), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("use_dora", [False, True])
def test_switching_and_merging_adapters(dtype, use_dora):
    base = logits(fqt.prepare(tiny().to(dtype), *SCHEMES))
    model = fqt.prepare(adapted(tiny().to(dtype), lora(use_dora=use_dora)), *SCHEMES)
    first = logits(model)
    with model.disable_adapter():
        assert torch.equal(logits(model), base)
    model.add_adapter("second", lora(["q_proj", "up_proj"]))
    assert torch.equal(logits(model), first)
    model.base_model.set_adapter(["default", "second"])
    both = logits(model)
    assert not torch.equal(both, first)
    assert torch.equal(logits(copy.deepcopy(model).unload()), base)
    model.merge_adapter(safe_merge=True)
    assert torch.equal(logits(model), both)


@pytest.mark.parametrize("options", [{}, {"use_dora": True}, {"lora_bias": True}])
def test_with_rounding_off_training_is_that_of_peft(options):
    layers = nn.Embedding(64, 6), nn.Conv1d(9, 4, 3, padding=1), nn.Linear(6, 5)
    targets = ["1", "2"] if "lora_bias" in options else ["0", "1", "2"]
    plain = adapted(nn.Sequential(*layers).double(), lora(targets, lora_dropout=0.3, **options))
    model = fqt.prepare(copy.deepcopy(plain), *SCHEMES, include="embedding")
    fqt.enable_quantization(model, False)
    results = []
    for each in plain, model:
        torch.manual_seed(0)
        (y := each.train()(TOKENS)).square().sum().backward()
        results.append([y, {n: p.grad for n, p in each.named_parameters() if p.grad is not None}])
    assert all("lora_" in name for name in results[1][1])
    torch.testing.assert_close(*results)


def test_calibrate_summary_and_unprepare_see_the_merged_weight():
    plain = adapted(tiny(), lora())
    model, merged = copy.deepcopy(plain), copy.deepcopy(plain).merge_and_unload()
    for each in model, merged:
        fqt.prepare(each, *SCHEMES)
        fqt.calibrate(each, [{"input_ids": TOKENS}], weight_method="mse", progress=False)
    assert torch.equal(logits(model), logits(merged))
    found = fqt.summary(model)
    assert len(found.quantized) == len(fqt.summary(merged).quantized)
    assert all("merged" in why for name, why in found.left.items() if "lora_" in name)
    rounded = [fqt.unprepare(each, rounded=True) for each in (copy.deepcopy(model), merged)]
    assert torch.equal(*map(logits, rounded))
    assert torch.equal(logits(fqt.unprepare(model)), logits(plain))
    assert "save_pretrained" not in vars(model)


def test_what_is_no_change_of_one_weight_is_refused():
    other = peft.IA3Config(target_modules=["q_proj"], feedforward_modules=[])
    model = peft.get_peft_model(tiny(), other)
    with pytest.raises(ValueError, match=r"self_attn\.q_proj: peft\.tuners\.ia3.*merge it"):
        fqt.prepare(model, "int8")
    fqt.prepare(model, "int8", exclude="*.q_proj")
    with pytest.raises(ValueError, match=r"prepared Linear: peft\.tuners\.ia3"):
        peft.get_peft_model(fqt.prepare(tiny(), "int8"), other)
    with pytest.raises(ValueError, match="q_proj: adapter 'default' is a ALora"):
        fqt.prepare(
            adapted(tiny(), lora(alora_invocation_tokens=[1], task_type="CAUSAL_LM")), "int8"
        )
    with pytest.raises(ValueError, match="no adapter_names"):
        fqt.prepare(adapted(tiny(), lora()), "int8")(TOKENS, adapter_names=["default"] * 3)


@pytest.mark.filterwarnings("ignore:Unexpected keyword", "error:Found (unexpected|missing)")
@pytest.mark.parametrize("safe", [True, False])
def test_a_saved_adapter_gives_the_model_that_was_evaluated(tmp_path, safe):
    model = adapted(tiny(), lora(modules_to_save=["lm_head"]))
    train_once(fqt.prepare(model, "nvfp4", "int8", observer="learned", share=QKV))
    model.save_pretrained(tmp_path, safe_serialization=safe)
    for name in "default", "other":
        loaded = peft.PeftModel.from_pretrained(tiny(), tmp_path, adapter_name=name)
        assert torch.equal(logits(loaded), logits(model))
    if safe:
        with pytest.raises(RuntimeError, match="mismatch"):
            tiny().load_adapter(str(tmp_path))  # It would give the float model.
    with pytest.raises(ValueError, match="prepared otherwise"):
        peft.PeftModel.from_pretrained(fqt.prepare(tiny(), "int8"), tmp_path)
    model.merge_and_unload().save_pretrained(tmp_path / "merged")
    assert torch.equal(logits(type(tiny()).from_pretrained(tmp_path / "merged")), logits(loaded))
