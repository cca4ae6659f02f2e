"""What quantization adds to a training step, in time and peak memory, beside each peer's layers."""

from __future__ import annotations

import ctypes
import gc
import os
import re
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

os.environ["OMP_NUM_THREADS"] = "1"

import fakequant as fq
import fakequant.paddle as fqp
import fakequant.torch as fqt
import paddle
import torch
from paddle.quantization import QAT, QuantConfig
from paddle.quantization.quanters import FakeQuanterWithAbsMaxObserver
from torch.ao.nn import qat
from torch.ao.quantization import get_default_qat_qconfig
from torchao.quantization.qat import FakeQuantizedLinear, IntxFakeQuantizeConfig

ROUNDS = 60
LAYERS, WIDTH, BATCH = 4, 1024, 256
Step = Callable[[], None]
LIBC = ctypes.CDLL(None)
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3


def paddle_step(change: Callable[[Any], Any]) -> Step:
    nn = paddle.nn
    model = change(
        nn.Sequential(
            *(each for _ in range(LAYERS) for each in (nn.Linear(WIDTH, WIDTH), nn.ReLU()))
        )
    )
    optimizer = paddle.optimizer.SGD(1e-3, parameters=model.parameters())
    x = paddle.randn([BATCH, WIDTH])

    def step() -> None:
        model(x).mean().backward()
        optimizer.step()
        optimizer.clear_grad()

    return step


def torch_step(change: Callable[[Any], Any]) -> Step:
    nn = torch.nn
    model = nn.Sequential(
        *(each for _ in range(LAYERS) for each in (change(nn.Linear(WIDTH, WIDTH)), nn.ReLU()))
    )
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    x = torch.randn(BATCH, WIDTH)

    def step() -> None:
        model(x).mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def paddle_builtin(model: Any) -> Any:
    config = QuantConfig(None, None)
    quanter = FakeQuanterWithAbsMaxObserver()
    config.add_type_config([paddle.nn.Linear], activation=quanter, weight=quanter)
    return QAT(config).quantize(model)


def torch_ao(linear: Any) -> Any:
    """With the fused observers, which are its fastest."""
    linear.qconfig = get_default_qat_qconfig("x86")
    return torch.nn.Sequential(linear.qconfig.activation(), qat.Linear.from_float(linear))


def torchao(linear: Any) -> Any:
    activation = IntxFakeQuantizeConfig(torch.int8, "per_token", is_symmetric=False)
    weight = IntxFakeQuantizeConfig(torch.int4, group_size=32)
    return FakeQuantizedLinear.from_linear(linear, activation, weight)


# For each peer: the framework's step, its way to quantize, and ours for the same scheme.
CASES: dict[str, tuple[Any, Any, Any]] = {
    "Paddle's quanter": (
        paddle_step,
        paddle_builtin,
        lambda model: fqp.prepare(
            model, "int8", "int8", weight_observer="moving_average", estimator="identity"
        ),
    ),
    "torch.ao": (
        torch_step,
        torch_ao,
        lambda model: fqt.prepare(
            model, "int8:axis=out", "uint7:symmetric=false", weight_observer="moving_average"
        ),
    ),
    "torchao": (
        torch_step,
        torchao,
        lambda model: fqt.prepare(model, "int4:block=32", "int8:block=-1,symmetric=false"),
    ),
}


def best_milliseconds(steps: list[Step]) -> list[float]:
    """In turns, so that a slow spell of the machine meets them all."""
    best = [float("inf")] * len(steps)
    for _ in range(ROUNDS):
        for index, step in enumerate(steps):
            start = time.perf_counter()
            step()
            best[index] = min(best[index], 1000 * (time.perf_counter() - start))
    return best


def mebibytes(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def peak_mebibytes(step: Step) -> float:
    """How far the resident memory rises during a step."""
    step()
    gc.collect()
    LIBC.malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    start = mebibytes("VmRSS")
    step()
    return mebibytes("VmHWM") - start


def main() -> None:
    warnings.simplefilter("ignore")
    fq.set_num_threads(1)
    torch.set_num_threads(1)
    # Each tensor then goes back to the system when it is freed.
    LIBC.mallopt(M_MMAP_THRESHOLD, 2**16)
    steps = {
        name: [make(change) for change in (lambda m: m, *changes)]
        for name, (make, *changes) in CASES.items()
    }
    peaks = {name: [f"{peak_mebibytes(step):.0f}" for step in steps[name]] for name in steps}
    # From here freed memory is kept. Page faults vary from run to run, and cost the peers most.
    LIBC.mallopt(M_MMAP_THRESHOLD, 2**25)
    LIBC.mallopt(M_TRIM_THRESHOLD, 2**30)
    times = {name: best_milliseconds(each) for name, each in steps.items()}
    print(
        f"\nA training step of {LAYERS} linear layers of width {WIDTH}, batch {BATCH}, one thread"
    )
    print("| Peer | float, ms | peer adds | we add | ratio | peak MiB: float, peer, ours |")
    for name, (plain, peer, ours) in times.items():
        added = f"{peer - plain:.1f} | {ours - plain:.1f} | {(ours - plain) / (peer - plain):.2f}"
        print(f"| {name} | {plain:.1f} | {added} | {', '.join(peaks[name])} |")


if __name__ == "__main__":
    main()
