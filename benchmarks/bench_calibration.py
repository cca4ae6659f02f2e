"""Calibration at 4096x4096 in float32, on one thread: an update, a result, and memory.

Torch's HistogramObserver has one histogram for the tensor, which is less work than one per channel.
"""

import mmap
import statistics
import time
from functools import partial
from pathlib import Path

import fakequant as fq
import torch
from torch.ao.quantization import HistogramObserver
from tqdm import tqdm

SHAPE = (4096, 4096)
ROUNDS = 7
SCHEMES = ["int8", "int8:axis=0", "int8:axis=1"]
CASES = [(scheme, method) for method in ("percentile", "mse", "kl") for scheme in SCHEMES]
CASES += [("uint8:axis=1,symmetric=false", "percentile"), ("int8:axis=1", "abs_max")]


def seconds(run):
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def medians(*runs):
    """In turns, so that a busy machine slows them alike. The first round only warms up."""
    rounds = [[seconds(run) for run in runs] for _ in range(ROUNDS + 1)]
    return [statistics.median(times) for times in zip(*rounds[1:], strict=True)]


def time_updates(name, x, cases):
    copy = partial(torch.empty_like(x).copy_, x)
    unit, theirs = medians(copy, partial(HistogramObserver(), x))
    peer = theirs / unit
    print(f"\n{name}: a copy takes {unit * 1e3:.1f} ms, and HistogramObserver {peer:.1f} copies\n")
    print("| Scheme | Method | Update, in copies | Speedup | Result, in ms |")
    print("|---|---|---|---|---|")
    for scheme, method in tqdm(cases, leave=False, disable=None):
        calibrator = fq.Calibrator(scheme, method)
        unit, ours = medians(copy, partial(calibrator.update, x))
        copies = ours / unit
        cells = f"{copies:.1f} | {peer / copies:.1f}"
        tqdm.write(f"| {scheme} | {method} | {cells} | {seconds(calibrator.result) * 1e3:.0f} |")


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


def measure_memory(x, batches=5):
    before = resident_bytes()
    calibrator = fq.Calibrator("int8:axis=1", "mse")
    print()
    for seen in range(1, 10 * batches + 1):
        calibrator.update(x.mul_(1.1))
        if seen in (batches, 10 * batches):
            grown = (resident_bytes() - before) / 2**20
            print(f"mse for {x.shape[1]} channels, after {seen} growing batches: {grown:.1f} MiB")


def main():
    torch.set_num_threads(1)
    fq.set_num_threads(1)
    x = torch.randn(SHAPE, generator=torch.Generator().manual_seed(0))
    time_updates("Gaussian", x, CASES)
    time_updates("After ReLU", x.relu(), CASES[:3])
    measure_memory(x)


if __name__ == "__main__":
    main()
