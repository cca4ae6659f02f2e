"""Our Q4_0 file beside llama-quantize's, as llama.cpp scores them. All have a Q8_0 embedding."""

import argparse
import re
import subprocess
import tempfile
from pathlib import Path

import fakequant.torch as fqt
import text_protocol as protocol


def llama(folder, program, *arguments, find=""):
    """It may exit before it has printed all, so it gets a few tries."""
    command = [Path(folder, f"llama-{program}"), *map(str, arguments)]
    for _ in range(5):
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=True)
        if found := re.search(find, done.stdout + done.stderr, re.S):
            return found.groups()
    raise RuntimeError(done.stderr[-2000:])


def write_float(name, path):
    model = fqt.prepare(protocol.load(name), target="gguf")
    fqt.enable_quantization(model, False)
    fqt.export(model, path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a folder with WikiText-2's valid and test parts, as text")
    parser.add_argument("programs", help="the folder of llama.cpp's programs")
    parser.add_argument("--model", default=protocol.MODEL)
    options = parser.parse_args()
    valid, test = (protocol.text_file(options.data, each) for each in ("valid", "test"))
    with tempfile.TemporaryDirectory() as name:
        folder, size = Path(name), ("-c", protocol.TOKENS)
        plain, logits, matrix = (folder / each for each in ("float.gguf", "logits", "imatrix.gguf"))

        def run(*arguments, **keywords):
            return llama(options.programs, *arguments, **keywords)

        def score(title, path):
            command = "-m", path, *size, "--kl-divergence-base", logits, "--kl-divergence"
            figures = r"Mean PPL\(Q\) +: +([\d.]+).*?Mean +KLD: +([\d.]+)"
            perplexity, divergence = map(float, run("perplexity", *command, find=figures))
            megabytes = path.stat().st_size / 1e6
            print(
                f"| {title} | {megabytes:.2f} | {divergence:.4f} | {perplexity:.2f} |", flush=True
            )

        write_float(options.model, plain)
        scored = "-f", test, *size, "--chunks", protocol.SCORED
        run("perplexity", "-m", plain, *scored, "--save-all-logits", logits)
        run(
            "imatrix",
            "-m",
            plain,
            "-f",
            valid,
            *size,
            "--chunks",
            protocol.CALIBRATION,
            "-o",
            matrix,
        )
        print("| Q4_0 by | MB | KL divergence | Perplexity |\n|---|---|---|---|")
        for title, more in ("llama-quantize", ()), ("with a matrix", ("--imatrix", matrix)):
            types = "--pure", "--token-embedding-type", "q8_0"
            run("quantize", *types, *more, plain, folder / "theirs.gguf", "Q4_0")
            score(title, folder / "theirs.gguf")
        model = fqt.prepare(protocol.load(options.model), "q4_0", target="gguf")
        batches = protocol.windows(options.model, options.data, "valid", protocol.CALIBRATION)
        fqt.optimize(model, batches, progress=False)
        fqt.export(model, folder / "ours.gguf")
        score("fakequant", folder / "ours.gguf")
        run("quantize", plain, folder / "half.gguf", "F16")
        for path in folder / "half.gguf", folder / "ours.gguf":
            command = "-m", path, "-p", 0, "-n", 64, "-t", 1, "-o", "json"
            (rate,) = run("bench", *command, find=r'"avg_ts": ([\d.]+)')
            print(f"{path.name}: {path.stat().st_size / 1e6:.0f} MB, {float(rate):.0f} tokens/s")


if __name__ == "__main__":
    main()
