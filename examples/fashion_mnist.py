"""Train on Fashion-MNIST in Paddle, then quantize: accuracy before and after further training.

A row such as int4-mse takes its ranges from that calibration method, and is not trained further.
"""

from __future__ import annotations

import argparse
import copy
import gzip
import statistics
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import fakequant.paddle as fqp
import numpy as np
import paddle
from paddle import nn
from tqdm import tqdm

BATCH_SIZE = 128
CALIBRATION_BATCHES = 16

# The schemes of the weights and of the activations. Every layer's input is at least 0 here.
SCHEMES: dict[str, tuple[str, str] | None] = {
    "float": None,
    "int8": ("int8:axis=out", "int8"),
    "int4": ("int4:axis=out", "uint4"),
    "float8": ("float8_e4m3fn:axis=out", "float8_e4m3fn"),
    "mxfp4": ("mxfp4", "mxfp4"),
    "nvfp4": ("nvfp4", "nvfp4"),
}
METHODS = ("abs_max", "percentile", "mse", "kl")
ROWS = [*SCHEMES, *(f"{name}-{method}" for name in ("int8", "int4") for method in METHODS)]


@dataclass
class Data:
    images: np.ndarray
    labels: np.ndarray

    def batch(self, rows: np.ndarray | slice) -> tuple[paddle.Tensor, paddle.Tensor]:
        images = self.images[rows].astype(np.float32) / 255
        return paddle.to_tensor(images), paddle.to_tensor(self.labels[rows].astype(np.int64))

    def batches(self, limit: int | None = None) -> Iterator[tuple[paddle.Tensor, paddle.Tensor]]:
        for start in range(0, len(self.labels), BATCH_SIZE)[:limit]:
            yield self.batch(slice(start, start + BATCH_SIZE))


def read_idx(folder: Path, name: str, header: int) -> np.ndarray:
    """The bytes after the header. The file may have been unpacked."""
    packed = folder / f"{name}.gz"
    content = (
        gzip.decompress(packed.read_bytes()) if packed.exists() else (folder / name).read_bytes()
    )
    return np.frombuffer(content, np.uint8, offset=header)


def load(folder: Path, part: str, limit: int | None) -> Data:
    labels = read_idx(folder, f"{part}-labels-idx1-ubyte", 8)
    images = read_idx(folder, f"{part}-images-idx3-ubyte", 16).reshape(len(labels), 1, 28, 28)
    return Data(images[:limit], labels[:limit])


def build() -> nn.Layer:
    return nn.Sequential(
        nn.Conv2D(1, 16, 5, stride=2, padding=2),
        nn.ReLU(),
        nn.Conv2D(16, 32, 3, stride=2, padding=1),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(32 * 7 * 7, 64),
        nn.ReLU(),
        nn.Linear(64, 10),
    )


def train(model: nn.Layer, data: Data, epochs: int, rate: float, seed: int, bar: tqdm) -> None:
    steps = len(data.labels) // BATCH_SIZE
    schedule = paddle.optimizer.lr.CosineAnnealingDecay(rate, T_max=epochs * steps)
    optimizer = paddle.optimizer.Adam(schedule, parameters=model.parameters())
    generator = np.random.default_rng(seed)
    model.train()
    for _ in range(epochs):
        order = generator.permutation(len(data.labels))[: steps * BATCH_SIZE]
        for rows in order.reshape(steps, BATCH_SIZE):
            images, labels = data.batch(rows)
            nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
            optimizer.clear_grad()
            schedule.step()
            bar.update()


@paddle.no_grad()
def count_correct(model: nn.Layer, batches: Iterable[tuple[paddle.Tensor, paddle.Tensor]]) -> int:
    return sum(int((model(images).argmax(1) == labels).sum()) for images, labels in batches)


def accuracy(model: nn.Layer, data: Data) -> float:
    model.eval()
    return 100 * count_correct(model, data.batches()) / len(data.labels)


def quantized(trained: nn.Layer, row: str, data: Data) -> nn.Layer:
    name, _, method = row.partition("-")
    model, schemes = copy.deepcopy(trained), SCHEMES[name]
    if schemes is None:
        return model
    fqp.prepare(model, weight=schemes[0], activation=schemes[1])
    batches = data.batches(CALIBRATION_BATCHES)
    if method:
        return fqp.calibrate(model, batches, method, progress=False)
    # Calls in training mode give the observers their ranges.
    model.train()
    count_correct(model, batches)
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds train-images-idx3-ubyte.gz and the rest")
    parser.add_argument("--epochs", type=int, default=4, help="of training in float")
    parser.add_argument("--tuning-epochs", type=int, default=1, help="of training with each scheme")
    parser.add_argument("--seeds", type=int, default=3, help="how many runs to average")
    parser.add_argument("--limit", type=int, help="use only this many images")
    parser.add_argument(
        "--rows", nargs="+", choices=ROWS, default=ROWS, metavar="ROW", help="any of %(choices)s"
    )
    arguments = parser.parse_args()
    if min(arguments.epochs, arguments.tuning_epochs, arguments.seeds) < 1:
        parser.error("--epochs, --tuning-epochs and --seeds must be at least 1")
    if arguments.limit is not None and arguments.limit < BATCH_SIZE:
        parser.error(f"--limit must be at least one batch, {BATCH_SIZE}")
    try:
        training, test = (
            load(arguments.folder, part, arguments.limit) for part in ("train", "t10k")
        )
    except (OSError, EOFError, ValueError) as error:
        parser.error(f"cannot read Fashion-MNIST from {arguments.folder}: {error}")

    before: dict[str, list[float]] = {row: [] for row in arguments.rows}
    after: dict[str, list[float]] = {row: [] for row in before if row in SCHEMES}
    epochs = arguments.seeds * (arguments.epochs + len(after) * arguments.tuning_epochs)
    with tqdm(total=epochs * (len(training.labels) // BATCH_SIZE), unit="step") as bar:
        for seed in range(arguments.seeds):
            paddle.seed(seed)
            trained = build()
            bar.set_description(f"seed {seed}")
            train(trained, training, arguments.epochs, 3e-3, seed, bar)
            for row in before:
                bar.set_description(f"seed {seed}, {row}")
                model = quantized(trained, row, training)
                before[row].append(accuracy(model, test))
                if row in after:
                    train(model, training, arguments.tuning_epochs, 5e-4, seed, bar)
                    after[row].append(accuracy(model, test))

    print(f"\n{f'Mean of {arguments.seeds} seeds':<18}{'before':>9}{'after':>9}")
    for row in before:
        means = [statistics.mean(column[row]) for column in (before, after) if row in column]
        print(f"{row:<18}" + "".join(f"{mean:>8.2f}%" for mean in means))


if __name__ == "__main__":
    main()
