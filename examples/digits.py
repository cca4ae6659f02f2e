"""Train a small convolutional network on handwritten digits, in float and fake-quantized.

Then run it in Paddle Inference, in float and in int8.
"""

from __future__ import annotations

import argparse
import copy
import statistics
import tempfile
import time
import timeit
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import fakequant.paddle as fqp
import numpy as np
import paddle
from paddle import inference, nn
from paddle.quantization import QAT, QuantConfig
from paddle.quantization.factory import QuanterFactory
from paddle.quantization.quanters import FakeQuanterWithAbsMaxObserver
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm import tqdm

BATCH_SIZE = 64

# The quanters for inputs and for weights. Ours give each output channel its own range.
QUANTERS: dict[str, tuple[QuanterFactory, QuanterFactory] | None] = {
    "float": None,
    "int8": (fqp.Quanter("int8"), fqp.Quanter("int8:axis=out")),
    "int4": (fqp.Quanter("int4"), fqp.Quanter("int4:axis=out")),
    "float8": (fqp.Quanter("float8_e4m3fn"), fqp.Quanter("float8_e4m3fn:axis=out")),
    "int8, Paddle's quanter": (FakeQuanterWithAbsMaxObserver(), FakeQuanterWithAbsMaxObserver()),
}


@dataclass
class Digits:
    images: paddle.Tensor
    labels: paddle.Tensor


def load() -> tuple[Digits, Digits]:
    """The training and the test images, 8 by 8 pixels from 0 to 1."""
    pixels, labels = load_digits(return_X_y=True)
    images = (pixels / 16).astype(np.float32).reshape(-1, 1, 8, 8)
    parts = train_test_split(images, labels, test_size=0.3, random_state=0, stratify=labels)
    train_images, test_images, train_labels, test_labels = map(paddle.to_tensor, parts)
    return Digits(train_images, train_labels), Digits(test_images, test_labels)


def build(quanters: tuple[QuanterFactory, QuanterFactory] | None) -> nn.Layer:
    model = nn.Sequential(
        nn.Conv2D(1, 16, 3, padding=1),
        nn.ReLU(),
        nn.Conv2D(16, 32, 3, stride=2, padding=1),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(32 * 4 * 4, 64),
        nn.ReLU(),
        nn.Linear(64, 10),
    )
    if quanters is None:
        return model
    config = QuantConfig(activation=None, weight=None)
    config.add_type_config([nn.Conv2D, nn.Linear], activation=quanters[0], weight=quanters[1])
    return QAT(config).quantize(model)


def train(model: nn.Layer, data: Digits, epochs: int, progress: tqdm) -> list[float]:
    """Train in place, and return the seconds that each step took."""
    batches = len(data.labels) // BATCH_SIZE
    rate = paddle.optimizer.lr.CosineAnnealingDecay(3e-3, T_max=epochs * batches)
    optimizer = paddle.optimizer.Adam(rate, parameters=model.parameters())
    seconds = []
    for _ in range(epochs):
        order = paddle.randperm(len(data.labels))
        for batch in order[: batches * BATCH_SIZE].reshape([batches, BATCH_SIZE]):
            images, labels = data.images[batch], data.labels[batch]
            start = time.perf_counter()
            nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
            optimizer.clear_grad()
            seconds.append(time.perf_counter() - start)
            rate.step()
        progress.update()
    model.eval()
    return seconds


def accuracy(model: nn.Layer, data: Digits) -> float:
    with paddle.no_grad():
        return 100 * float(np.mean(model(data.images).argmax(1).numpy() == data.labels.numpy()))


def predictor(graph: Path) -> Callable[[np.ndarray], np.ndarray]:
    """Paddle Inference on one thread. It runs a .pdmodel in int8."""
    config = inference.Config(str(graph), str(graph.with_suffix(".pdiparams")))
    config.disable_glog_info()
    config.enable_onednn()
    if graph.suffix == ".pdmodel":
        config.enable_onednn_int8()
    engine = inference.create_predictor(config)

    def run(images: np.ndarray) -> np.ndarray:
        engine.get_input_handle(engine.get_input_names()[0]).copy_from_cpu(images)
        engine.run()
        return engine.get_output_handle(engine.get_output_names()[0]).copy_to_cpu()

    return run


def deploy(model: nn.Layer, training: Digits, test: Digits, folder: Path) -> None:
    """Saves a float model and its int8 form, and runs both in the engine."""
    spec = [paddle.static.InputSpec([None, 1, 8, 8])]
    paddle.jit.save(copy.deepcopy(model), str(folder / "digits"), spec)
    fqp.prepare(model, target="paddle", example=training.images[:2])
    fqp.calibrate(model, [training.images], progress=False)
    fqp.export(model, folder / "digits_int8", spec)

    graphs = {"float": folder / "digits.json", "int8": folder / "digits_int8.pdmodel"}
    engines = {name: predictor(graph) for name, graph in graphs.items()}
    images, labels = test.images.numpy(), test.labels.numpy()
    print(f"\nSaved to {folder}.")
    print(
        f"{'In Paddle Inference':<24}{'accuracy':>10}{'KB':>8}{f'ms for {len(images)} images':>20}"
    )
    for name, run in engines.items():
        right = np.mean(run(images).argmax(1) == labels)
        size = graphs[name].with_suffix(".pdiparams").stat().st_size
        seconds = min(timeit.repeat(partial(run, images), number=1, repeat=50))
        print(f"{name:<24}{right:>10.2%}{size / 1000:>8.0f}{1000 * seconds:>20.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=15)
    parser.add_argument("--seeds", type=int, default=3, help="how many runs to average")
    parser.add_argument("--save", type=Path, help="a folder for the models (default: a new one)")
    arguments = parser.parse_args()
    if arguments.epochs < 1 or arguments.seeds < 1:
        parser.error("--epochs and --seeds must be at least 1")

    training, test = load()
    models = {}
    scores: dict[str, list[float]] = {name: [] for name in QUANTERS}
    seconds: dict[str, list[float]] = {name: [] for name in QUANTERS}
    total = len(QUANTERS) * arguments.seeds * arguments.epochs
    with tqdm(total=total, unit="epoch") as progress:
        # In turns, so that a slow spell of the machine does not fall on one row alone.
        for seed in range(arguments.seeds):
            for name, quanters in QUANTERS.items():
                progress.set_description(name)
                paddle.seed(seed)
                models[name] = build(quanters)
                seconds[name] += train(models[name], training, arguments.epochs, progress)
                scores[name].append(accuracy(models[name], test))

    print(f"\n{f'Mean of {arguments.seeds} seeds':<24}{'accuracy':>10}{'best ms per step':>18}")
    for name in QUANTERS:
        print(f"{name:<24}{statistics.mean(scores[name]):>9.2f}%{1000 * min(seconds[name]):>18.2f}")
    folder = arguments.save or Path(tempfile.mkdtemp(prefix="fakequant-"))
    deploy(models["float"], training, test, folder)


if __name__ == "__main__":
    main()
