"""What a language model loses to rounding, to `optimize` and to llm-compressor's GPTQ.

Each runs on one thread. llm-compressor gets a row for its default settings and for each of the
others that its case lists.
"""

import argparse
import json
import os
import subprocess
import time
from pathlib import Path

import fakequant as fq
import fakequant.torch as fqt
import text_protocol as protocol
import torch
from threadpoolctl import threadpool_limits

ROTATED = ("rotate", "scales", "gptq")
# The schemes of weights and inputs, the methods, and llm-compressor's preset and settings.
CASES = {
    "int4": ("int4:block=32", None, None, "W4A16", [{}, {"observer": "imatrix_mse"}]),
    "q4_0": ("q4_0", None, None, None, []),
    "nvfp4": ("nvfp4", None, None, "NVFP4A16", [{}, {"observer": "nvfp4_expanded_imatrix"}]),
    "mxfp4": ("mxfp4", None, None, "MXFP4A16", [{}]),
    "q4_0-rotate": ("q4_0", None, ROTATED, None, []),
    "mxfp4-rotate": ("mxfp4", None, ROTATED, None, []),
    "nvfp4-inputs": ("nvfp4", "nvfp4", None, "NVFP4", [{}]),
    "int8-inputs": ("int8:axis=out", "int8:block=-1", None, "W8A8", [{"smooth": True}]),
}


def show(case, who, divergence, perplexity, seconds):
    print(f"| {case} | {who} | {divergence:.4f} | {perplexity:.2f} | {seconds:.0f} |", flush=True)


def ours(case, options):
    weight, activation, methods, *_ = CASES[case]
    model = fqt.prepare(protocol.load(options.model), weight, activation, exclude="lm_head")
    if methods is None:
        show(case, "rounding", *protocol.score(model, options.model, options.data), 0)
    batches = protocol.windows(options.model, options.data, "valid", protocol.CALIBRATION)
    start = time.perf_counter()
    fqt.optimize(model, batches, methods, progress=False)
    seconds = time.perf_counter() - start
    show(case, "optimize", *protocol.score(model, options.model, options.data), seconds)


def theirs(case, options):
    *_, preset, choices = CASES[case]
    script = Path(__file__).with_name("peer_llm_compressor.py")
    for settings in map(json.dumps, choices):
        command = [options.peer, script, options.model, options.data, preset, settings]
        done = subprocess.run(
            command, env=os.environ | {"OMP_NUM_THREADS": "1"}, capture_output=True, text=True
        )
        if done.returncode:
            raise RuntimeError(done.stderr[-2000:])
        show(case, f"llm-compressor {settings}", *json.loads(done.stdout.splitlines()[-1]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a folder with WikiText-2's valid and test parts, as text")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--model", default=protocol.MODEL)
    parser.add_argument("--peer", help="the Python that has llm-compressor")
    parser.add_argument("--only-peer", action="store_true")
    options = parser.parse_args()
    torch.set_num_threads(1)
    fq.set_num_threads(1)
    print("| Case | By | KL divergence | Perplexity | Seconds |\n|---|---|---|---|---|")
    with threadpool_limits(1):
        for case in options.cases:
            if not options.only_peer:
                ours(case, options)
            if options.peer:
                theirs(case, options)


if __name__ == "__main__":
    main()
