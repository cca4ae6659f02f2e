"""One row of llm-compressor for bench_optimize.py, which runs this in its environment."""

import json
import sys
import time

import datasets
import text_protocol as protocol
import torch
from compressed_tensors.quantization import preset_name_to_scheme
from llmcompressor import oneshot
from llmcompressor.modifiers.gptq import GPTQModifier
from llmcompressor.modifiers.transform import SmoothQuantModifier

name, folder, preset, options = *sys.argv[1:4], json.loads(sys.argv[4])
scheme = preset_name_to_scheme(preset, ["Linear"])
if preset == "W4A16":
    scheme.weights.group_size = 32
scheme.weights.observer = options.pop("observer", scheme.weights.observer)
recipe = [SmoothQuantModifier(smoothing_strength=0.8)] if options.pop("smooth", False) else []
recipe.append(GPTQModifier(config_groups={"all": scheme}, ignore=["lm_head"], **options))
ids = torch.cat(protocol.windows(name, folder, "valid", protocol.CALIBRATION))
data = datasets.Dataset.from_dict({"input_ids": ids, "attention_mask": torch.ones_like(ids)})
model, start = protocol.load(name), time.perf_counter()
oneshot(
    model,
    dataset=data,
    recipe=recipe,
    max_seq_length=protocol.TOKENS,
    num_calibration_samples=len(ids),
)
seconds = time.perf_counter() - start
print(json.dumps([*protocol.score(model, name, folder), seconds]))
