"""Quantize a Hugging Face language model in PyTorch: perplexity before and after a fine-tune."""

from __future__ import annotations

import argparse
import copy
import math
from pathlib import Path

import fakequant.torch as fqt
import torch
from torch import Tensor, nn
from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer

BATCH_SIZE = 2

# The schemes of the weights and of the activations. block=-1 gives each token its own scale.
SCHEMES: dict[str, tuple[str, str] | None] = {
    "float": None,
    "int8": ("int8:axis=out", "int8:block=-1"),
    "int4": ("int4:block=32", "int4:block=32"),
    "float8": ("float8_e4m3fn:axis=out", "float8_e4m3fn:block=-1"),
    "mxfp4": ("mxfp4", "mxfp4"),
    "nvfp4": ("nvfp4", "nvfp4"),
}


@torch.no_grad()
def perplexity(model: nn.Module, rows: Tensor) -> float:
    model.eval()
    total = sum(len(part) * model(part, labels=part).loss.item() for part in rows.split(BATCH_SIZE))
    return math.exp(total / len(rows))


def tune(model: nn.Module, rows: Tensor, steps: int, bar: tqdm) -> None:
    torch.manual_seed(0)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    model.train()
    for _ in range(steps):
        batch = rows[torch.randint(len(rows), [BATCH_SIZE])]
        model(batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        bar.update()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a UTF-8 file; its last fifth is held out")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--steps", type=int, default=20, help="of fine-tuning with each scheme")
    parser.add_argument("--context", type=int, default=128, help="tokens in each row")
    arguments = parser.parse_args()
    if arguments.steps < 1 or arguments.context < 2:
        parser.error("--steps must be at least 1, and --context at least 2")
    try:
        text = arguments.text.read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        parser.error(f"cannot read {arguments.text} as UTF-8 text: {error}")

    tokens = AutoTokenizer.from_pretrained(arguments.model)(text, verbose=False).input_ids
    count = len(tokens) // arguments.context
    if count < 5:
        parser.error(f"the text needs {5 * arguments.context} tokens, but has {len(tokens)}")
    rows = torch.tensor(tokens[: count * arguments.context]).reshape(count, -1)
    training, held_out = rows[: -(count // 5)], rows[-(count // 5) :]
    pretrained = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    # As is usual, the output layer stays in float.
    head = [
        n for n, each in pretrained.named_modules() if each is pretrained.get_output_embeddings()
    ]

    lines = []
    with tqdm(total=len(SCHEMES) * arguments.steps, unit="step") as bar:
        for name, schemes in SCHEMES.items():
            bar.set_description(name)
            model = copy.deepcopy(pretrained)
            if schemes:
                fqt.prepare(model, weight=schemes[0], activation=schemes[1], exclude=head)
            before = perplexity(model, held_out)
            tune(model, training, arguments.steps, bar)
            lines.append(f"{name:<12}{before:>10.2f}{perplexity(model, held_out):>10.2f}")
    print(f"\n{'Perplexity':<12}{'before':>10}{'after':>10}", *lines, sep="\n")


if __name__ == "__main__":
    main()
