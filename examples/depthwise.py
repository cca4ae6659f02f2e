"""Train a depthwise network on Fashion-MNIST in Paddle, and then for an integer engine.

Each accuracy after `prepare` is that of ONNX Runtime's integer kernels, which evaluation matches.
"""

from __future__ import annotations

import argparse
import copy
from pathlib import Path

import fakequant.paddle as fqp
import paddle
from fashion_mnist import BATCH_SIZE, CALIBRATION_BATCHES, accuracy, load, train
from paddle import nn
from tqdm import tqdm

WEIGHTS = ("int7", "int4", "int3")


def unit(inputs: int, outputs: int, size: int, stride: int = 1, groups: int = 1) -> list[nn.Layer]:
    convolution = nn.Conv2D(
        inputs, outputs, size, stride, size // 2, groups=groups, bias_attr=False
    )
    return [convolution, nn.BatchNorm2D(outputs), nn.ReLU6()]


class Block(nn.Layer):
    """An inverted residual, as in MobileNetV2."""

    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        wide, self.skips = 2 * inputs, stride == 1
        layers = unit(inputs, wide, 1) + unit(wide, wide, 3, stride, wide) + unit(wide, outputs, 1)
        self.body = nn.Sequential(*layers[:-1])

    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        return x + self.body(x) if self.skips else self.body(x)


def build() -> nn.Layer:
    stem = unit(1, 16, 5, 3)
    blocks = Block(16, 16, 1), Block(16, 24, 2), Block(24, 24, 1)
    head = *unit(24, 64, 1), nn.AdaptiveAvgPool2D(1), nn.Flatten(), nn.Linear(64, 10)
    return nn.Sequential(*stem, *blocks, *head)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds train-images-idx3-ubyte.gz and the rest")
    parser.add_argument("--epochs", type=int, default=3, help="of training in float")
    parser.add_argument("--limit", type=int, help="use only this many images")
    arguments = parser.parse_args()
    if arguments.epochs < 1 or (arguments.limit is not None and arguments.limit < BATCH_SIZE):
        parser.error(f"--epochs must be at least 1, and --limit at least {BATCH_SIZE}")
    try:
        training, test = (
            load(arguments.folder, part, arguments.limit) for part in ("train", "t10k")
        )
    except (OSError, EOFError, ValueError) as error:
        parser.error(f"cannot read Fashion-MNIST from {arguments.folder}: {error}")

    paddle.seed(0)
    trained, rows = build(), {}
    steps = (arguments.epochs + 1 + len(WEIGHTS)) * (len(training.labels) // BATCH_SIZE)
    with tqdm(total=steps, unit="step") as bar:
        train(trained, training, arguments.epochs, 1e-2, 0, bar)
        for name in "float", *WEIGHTS:
            model = copy.deepcopy(trained)
            if name != "float":
                example = training.batch(slice(2))[0]
                fqp.prepare(model, f"{name}:axis=out", target="onnxruntime", example=example)
                fqp.calibrate(model, training.batches(CALIBRATION_BATCHES), progress=False)
            before = accuracy(model, test)
            train(model, training, 1, 1e-3, 1, bar)
            rows[name] = before, accuracy(model, test)

    print(f"\n{'Weights':<10}{'calibrated':>12}{'after an epoch':>16}")
    for name, (before, after) in rows.items():
        print(f"{name:<10}{before:>11.2f}%{after:>15.2f}%")


if __name__ == "__main__":
    main()
