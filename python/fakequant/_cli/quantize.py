"""`fakequant quantize`."""

import argparse
import importlib
import json
from importlib.util import find_spec

from .._model.servers import SERVERS
from .analyze import nonempty

SUMMARY = "Quantize a language model of transformers, and write what an engine loads."


def _count(text: str) -> int:
    if not text.strip().isdigit() or int(text) < 2:
        raise argparse.ArgumentTypeError(f"expected a whole number from 2 up, got {text!r}")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=nonempty, metavar="MODEL", help="a folder, or a name on the Hugging Face hub")
    add("--target", required=True, type=lambda text: text.strip().lower(), choices=SERVERS)
    add("--scheme", help="of the weights, such as nvfp4 or q4_0 (default: the target's usual one)")
    add("--activation", metavar="SCHEME", help="of the layers' inputs (default: float)")
    add("--embedding", metavar="SCHEME", help="of gguf's embedding and head (default: q8_0)")
    add("--data", type=nonempty, metavar="TEXT", help="UTF-8; without it, only scales are searched")
    add("--windows", type=_count, default=32, help="how many to calibrate on (default: 32)")
    add("--tokens", type=_count, default=512, help="in each window (default: 512)")
    add("--out", required=True, type=nonempty, metavar="DIR", help="or a .gguf or .onnx file")
    add("--overwrite", action="store_true", help="replace an earlier output")
    add("--trust-remote-code", action="store_true", help="run the model's own code, if it has any")


def run(arguments: argparse.Namespace) -> str:
    if not (find_spec("torch") and find_spec("transformers")):
        raise ImportError("quantize needs torch and transformers: pip install torch transformers")
    # Only now, since the other commands need no framework.
    result = importlib.import_module("fakequant.torch._quantize").quantize(arguments)
    if arguments.json:
        return json.dumps(result, indent=2)
    before, after = (result["bytes"][key] / 1e6 for key in ("before", "after"))
    lines = [f"Wrote {arguments.out}: {after:.1f} MB, from {before:.1f} MB", result["report"]]
    lines += [f"Left in float: {name}: {why}" for name, why in result["left"].items()]
    if result["scores"]:
        lines.append(f"\n{'Held-out text':<16}{'perplexity':>12}{'divergence':>12}")
    for name, each in result["scores"].items():
        lines.append(f"{name:<16}{each['perplexity']:>12.2f}{each['divergence']:>12.4f}")
    return "\n".join(lines)
