"""What `fakequant quantize` does."""

import argparse
import math
import tempfile
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._io.files import as_path, check_new
from .._layers.settings import Settings
from .._model.servers import SERVERS
from .._model.serving import SERVED
from .._model.sites import table
from . import calibrate, enable_quantization, export, optimize, prepare
from ._prepare import MODELS
from ._served import draft_of, writer_of

_HELD_OUT = 4
_ROWS = 2048
# No tokenizer makes fewer tokens of ordinary text, so the rest of a long file is not read.
_CHARACTERS_PER_TOKEN = 32


class _Rehearsed(Exception):
    """Takes a draft back."""


class _WideProducts(TorchFunctionMode):
    """Most processors take ten times as long for a product in half precision."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not torch.nn.functional.linear or kwargs or args[1].ndim != 2:
            return func(*args, **kwargs or {})
        x, weight, bias = args[0], args[1], args[2] if args[2:] else None
        wide, y = x.float(), x.new_empty(*x.shape[:-1], len(weight))
        # In parts, since a head in float32 can be as large as the rest of the model.
        for at in range(0, len(weight), _ROWS):
            rows = slice(at, at + _ROWS)
            own = None if bias is None else bias[rows].float()
            y[..., rows] = func(wide, weight[rows].float(), own)
        return y


def _text(arguments: argparse.Namespace) -> str:
    try:
        with as_path(arguments.data).open(encoding="utf-8-sig") as file:
            return file.read(
                (arguments.windows + _HELD_OUT) * arguments.tokens * _CHARACTERS_PER_TOKEN
            )
    except (OSError, UnicodeError) as error:
        raise ValueError(f"cannot read {arguments.data} as UTF-8 text: {error}") from None


def _windows(
    text: str, tokenizer: Any, arguments: argparse.Namespace, model: Any
) -> tuple[list[Tensor], list[Tensor]]:
    """Those to calibrate on, and those that follow them."""
    ids = tokenizer(text, return_tensors="pt", verbose=False).input_ids.to(model.device)
    if ids.shape[1] < 16:
        raise ValueError(f"{arguments.data} has {ids.shape[1]} tokens, and needs thousands")
    longest = getattr(model.config, "max_position_embeddings", None) or arguments.tokens
    length = min(arguments.tokens, longest, ids.shape[1] // 4)
    windows = [each for each in ids.split(length, 1) if each.shape[1] == length]
    held = min(_HELD_OUT, len(windows) // 4)
    count = min(arguments.windows, len(windows) - held)
    return windows[:count], windows[count : count + held]


def _score(model: Any, windows: list[Tensor], folder: Path) -> dict[str, float]:
    """The first call leaves the logits in the folder, for later ones to compare with."""
    losses, divergences = [], []
    for index, ids in enumerate(windows):
        logits, path = model(ids, use_cache=False).logits[0, :-1].cpu(), folder / f"{index}.pt"
        if not path.exists():
            torch.save(logits, path)
        parts = (each.split(32) for each in (logits, torch.load(path, mmap=True), ids[0, 1:].cpu()))
        for ours, theirs, wanted in zip(*parts, strict=True):
            ours, theirs = ours.float().log_softmax(-1), theirs.float().log_softmax(-1)
            losses += torch.nn.functional.nll_loss(ours, wanted, reduction="none").tolist()
            divergences += (theirs.exp() * (theirs - ours)).nan_to_num().sum(-1).tolist()
    return {
        "perplexity": math.exp(sum(losses) / len(losses)),
        "divergence": sum(divergences) / len(losses),
    }


def _size(path: Path) -> int:
    return sum(each.stat().st_size for each in (path, *path.glob("*")) if each.is_file())


def quantize(arguments: argparse.Namespace) -> dict[str, Any]:
    target, out, source = arguments.target, as_path(arguments.out), as_path(arguments.model)
    if source.exists() and out.exists() and source.samefile(out):
        raise ValueError(f"cannot write {out}: it is the model itself")
    check_new(out, arguments.overwrite)
    # So that no work is done for a model that cannot be saved.
    with suppress(_Rehearsed), draft_of(target, out):
        raise _Rehearsed
    writer, text = writer_of(target), None if arguments.data is None else _text(arguments)
    server, options = SERVERS[target], {"trust_remote_code": arguments.trust_remote_code}
    scheme = arguments.scheme or server.weights[0]
    # Before the model is loaded.
    server.scheme(
        Settings.checked(scheme, None, 1, None).scheme, "weight", server.weights, "float32"
    )
    name = source if source.exists() else arguments.model
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, **options)
    dtype = torch.float32 if target == "onnxruntime" else "auto"
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype, **options)
    if getattr(model.config, "quantization_config", None):
        raise ValueError(f"{name} is quantized already")
    size = sum(each.nbytes for each in model.parameters())
    include = {"embedding": arguments.embedding} if arguments.embedding else ()
    prepare(model, scheme, arguments.activation, include=include, target=target)
    if hasattr(writer, "check"):
        writer.check(model, tokenizer)
    has_ranges = any(row.quantizer._keeps_range() for row in table(MODELS.named_layers(model)))
    if has_ranges and text is None:
        raise ValueError(f"--activation {arguments.activation} keeps a range, so it needs --data")

    model.to("cuda" if torch.cuda.is_available() else "cpu")
    is_slow = model.device.type == "cpu" and model.dtype != torch.float32
    scores: dict[str, dict[str, float]] = {}
    with (
        torch.no_grad(),
        _WideProducts() if is_slow else nullcontext(),
        tempfile.TemporaryDirectory() as folder,
    ):
        if text is None:
            report = optimize(model)
        else:
            windows, held = _windows(text, tokenizer, arguments, model)
            batches = [{"input_ids": each, "use_cache": False} for each in windows]
            if has_ranges:
                calibrate(model, batches)
            for key, is_rounded in ("float", False), ("rounded", True):
                enable_quantization(model, is_rounded)
                scores[key] = _score(model, held, Path(folder))
            report = optimize(model, batches)
            scores["optimized"] = _score(model, held, Path(folder))
    export(model, out, tokenizer=tokenizer, overwrite=arguments.overwrite)
    sizes, left = {"before": size, "after": _size(out)}, vars(model)[SERVED]["left"]
    return {"bytes": sizes, "scores": scores, "report": str(report), "left": left}
