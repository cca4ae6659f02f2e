"""The model, the windows of text and the score that the language-model benchmarks share."""

from pathlib import Path

import torch
import transformers

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS, CALIBRATION, SCORED = 512, 32, 8


def load(name):
    transformers.logging.disable_progress_bar()
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()


def text_file(folder, part):
    (path,) = Path(folder).glob(f"*{part}*")
    return path


def windows(name, folder, part, count):
    """The first of that part, tokenized as one string."""
    path = text_file(folder, part)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    ids = tokenizer(path.read_text("utf-8"), return_tensors="pt", verbose=False).input_ids
    return list(ids.split(TOKENS, 1)[:count])


@torch.no_grad()
def score(model, name, folder):
    """The mean KL divergence from the float model, and the perplexity."""
    reference, divergences, losses = load(name), [], []
    for ids in windows(name, folder, "test", SCORED):
        theirs, ours = (each(ids).logits[0].log_softmax(-1) for each in (reference, model))
        divergences.append((theirs.exp() * (theirs - ours)).sum(-1).mean())
        losses.append(torch.nn.functional.nll_loss(ours[:-1], ids[0, 1:]))
    return float(torch.stack(divergences).mean()), float(torch.stack(losses).mean().exp())
