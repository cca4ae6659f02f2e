"""Four bits for a language model: from the hub or a folder to a file for llama.cpp."""

import argparse
from pathlib import Path

import fakequant.torch as fqt
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("text", type=Path, help="UTF-8, of the kind that the model is to read")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--out", type=Path, default=Path("model.gguf"))
arguments = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(arguments.model)
ids = tokenizer(arguments.text.read_text("utf-8-sig"), return_tensors="pt", verbose=False).input_ids
model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)

fqt.prepare(model, "q4_0", target="gguf")
print(fqt.optimize(model, ids.split(512, 1)[:32]))
fqt.export(model, arguments.out)
print(f"{arguments.out}: {arguments.out.stat().st_size / 1e6:.1f} MB")
