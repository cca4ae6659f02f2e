"""`fakequant analyze` on GPT-2's checkpoint: its time against reading the file, and its memory."""

import math
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable

from huggingface_hub import hf_hub_download
from safetensors import safe_open

ROUNDS = 5
SCHEMES = ("int8:axis=0", "int4:block=32", "nvfp4")
# The peak of the resident set, in which a file's mapped pages count too.
PEAK = """
import re, sys
{}
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1], file=sys.stderr)
"""


def peak_bytes(code: str, *arguments: str) -> int:
    """Runs the code in a new interpreter, on one thread."""
    result = subprocess.run(
        [sys.executable, "-c", PEAK.format(code), *arguments],
        env=os.environ | {"FAKEQUANT_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"},
        capture_output=True,
        check=True,
    )
    return 1024 * int(result.stderr)


def analyze(path: str, *options: str) -> int:
    code = "from fakequant._cli.main import main; assert main() == 0"
    return peak_bytes(code, "analyze", path, *(f"--scheme={each}" for each in SCHEMES), *options)


def read_tensors(path: str) -> None:
    with safe_open(path, "numpy") as file:
        for name in file.offset_keys():
            file.get_tensor(name)


def read_bytes(path: str) -> None:
    buffer = bytearray(2**20)
    with open(path, "rb", buffering=0) as file:
        while file.readinto(buffer):
            pass


def main() -> None:
    path = hf_hub_download("openai-community/gpt2", "model.safetensors")
    with safe_open(path, "numpy") as file:
        largest = 4 * max(math.prod(file.get_slice(n).get_shape()) for n in file.offset_keys())
    with tempfile.TemporaryDirectory() as folder:
        jobs: dict[str, Callable[[], int | None]] = {
            "read with safetensors": lambda: read_tensors(path),
            "read the bytes alone": lambda: read_bytes(path),
            "analyze": lambda: analyze(path),
            "analyze --report": lambda: analyze(path, "--report", f"{folder}/report.html"),
        }
        seconds, peaks = dict.fromkeys(jobs, math.inf), dict.fromkeys(jobs, 0)
        for _ in range(ROUNDS):
            for name, job in jobs.items():
                start = time.perf_counter()
                peaks[name] = max(peaks[name], job() or 0)
                seconds[name] = min(seconds[name], time.perf_counter() - start)

    interpreter = peak_bytes("")
    print(f"GPT-2 from the page cache, on one thread, under {', '.join(SCHEMES)}.")
    print("Times of analyze include starting Python. Memory is above a bare interpreter's.\n")
    print("| Job | Seconds | Reads with safetensors | Reads of the bytes | Largest tensors |")
    print("|---|---|---|---|---|")
    tensors, raw, *_ = seconds.values()
    for name, spent in seconds.items():
        memory = f"{(peaks[name] - interpreter) / largest:.2f}" if peaks[name] else ""
        print(f"| {name} | {spent:.2f} | {spent / tensors:.1f} | {spent / raw:.1f} | {memory} |")


if __name__ == "__main__":
    main()
