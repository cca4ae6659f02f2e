"""Tiny networks in both frameworks, which take images of shape (n, 3, 12, 12), and the engines."""

import collections

import numpy as np
import onnx
import onnxruntime
import paddle
import torch
from layers.frameworks import TORCH, normal
from paddle import inference


class Words:
    """What the two frameworks spell differently."""

    def __init__(self, f):
        is_torch, nn = f is TORCH, f.nn
        self.F, self.nn = nn.functional, nn
        self.cat = torch.cat if is_torch else paddle.concat
        self.Norm = nn.BatchNorm2d if is_torch else nn.BatchNorm2D
        self.Norm1 = nn.BatchNorm1d if is_torch else nn.BatchNorm1D
        self.Conv1 = nn.Conv1d if is_torch else nn.Conv1D
        self.Pool = nn.AdaptiveAvgPool2d if is_torch else nn.AdaptiveAvgPool2D
        self.Max = nn.MaxPool2d if is_torch else nn.MaxPool2D
        self.Average = nn.AvgPool2d if is_torch else nn.AvgPool2D
        self.relu = (lambda: nn.ReLU(inplace=True)) if is_torch else nn.ReLU
        self.conv = lambda i, o, size=3, **more: f.Conv(i, o, size, padding=size // 2, **more)

    def head(self, channels):
        return self.Pool(1), self.nn.Flatten(), self.nn.Linear(channels, 5)


def _kinds(f):
    w = Words(f)
    nn, conv = w.nn, w.conv

    class Residual(f.Layer):
        def __init__(self, inputs, outputs):
            super().__init__()
            self.conv1, self.bn1, self.relu = conv(inputs, outputs), w.Norm(outputs), w.relu()
            self.conv2, self.bn2 = conv(outputs, outputs), w.Norm(outputs)
            same = inputs == outputs
            self.down = None if same else nn.Sequential(conv(inputs, outputs, 1), w.Norm(outputs))

        def forward(self, x):
            out = self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x)))))
            out += x if self.down is None else self.down(x)
            return self.relu(out)

    class Inverted(f.Layer):
        def __init__(self):
            super().__init__()
            expand = conv(8, 16, 1), w.Norm(16), nn.ReLU6()
            depthwise = conv(16, 16, groups=16), w.Norm(16), nn.ReLU6()
            self.body = nn.Sequential(*expand, *depthwise, conv(16, 8, 1), w.Norm(8))

        def forward(self, x):
            return x + self.body(x)

    class Functional(f.Layer):
        def __init__(self):
            super().__init__()
            self.stem, self.bn, self.first, self.second = (
                conv(3, 8),
                w.Norm(8),
                conv(8, 8),
                conv(8, 8),
            )
            self.a, self.b, self.twice, self.fc = (
                conv(8, 4, 1),
                conv(8, 4),
                conv(8, 8),
                nn.Linear(8, 5),
            )

        def forward(self, x):
            x = w.F.relu(w.F.max_pool2d(self.bn(self.stem(x)), 2))
            x = w.F.relu(x + self.first(x))
            x = w.F.relu(self.second(x) + x)
            x = w.cat([w.F.relu6(self.a(x)), self.b(x)], 1)
            x = self.twice(w.F.relu(self.twice(w.cat(x.chunk(2, 1)[::-1], 1))))
            return self.fc(w.F.adaptive_avg_pool2d(x, 1).flatten(1))

    class Rows(f.Layer):
        def __init__(self):
            super().__init__()
            self.conv, self.bn = w.Conv1(3, 6, 5, stride=4), w.Norm1(6)
            self.tokens, self.square = nn.Linear(35, 8), nn.Linear(8, 8)
            self.head = nn.Sequential(
                nn.Linear(48, 16), w.Norm1(16), nn.ReLU(), nn.Dropout(), nn.Linear(16, 5)
            )

        def forward(self, x):
            x = w.F.relu(self.tokens(self.bn(self.conv(x.reshape([-1, 3, 144])))))
            return self.head((x + self.square(x)).flatten(1))

    def stem(*more, **options):
        return conv(3, 8, **options), w.Norm(8), *more

    return {
        "resnet": lambda: nn.Sequential(
            *stem(w.relu(), w.Max(2)), Residual(8, 8), Residual(8, 16), *w.head(16)
        ),
        "mobilenet": lambda: nn.Sequential(*stem(nn.ReLU6()), Inverted(), Inverted(), *w.head(8)),
        "functional": Functional,
        "rows": Rows,
        "averaged": lambda: nn.Sequential(
            *stem(nn.ReLU(), w.Average(2), padding_mode="reflect"), conv(8, 4), nn.Flatten()
        ),
        "islands": lambda: nn.Sequential(
            *stem(nn.Hardswish()),
            conv(8, 8),
            nn.LeakyReLU(0.3),
            w.Pool(1),
            conv(8, 8, 1),
            *w.head(8)[1:],
        ),
    }


KINDS = ["resnet", "mobilenet", "functional", "rows", "averaged"]


def pictures(f, key=0, batch=8):
    return f.tensor(normal(batch, 3, 12, 12, key=key) + normal(batch, 3, 1, 1, key=key + 100))


def network(f, kind, seed=0):
    """In evaluation, with batch norms that have seen data, and have factors of both signs."""
    f.seed(seed)
    model = _kinds(f)[kind]()
    for key, layer in enumerate(layers_of(f, model)):
        if "BatchNorm" in type(layer).__name__:
            f.assign(layer.weight, normal(*layer.weight.shape, key=key))
            f.assign(layer.bias, 0.3 * normal(*layer.bias.shape, key=key + 100))
    for key in range(25):
        model(pictures(f, key))
    model.eval()
    return model


def layers_of(f, model):
    return list(model.modules()) if f is TORCH else model.sublayers(include_self=True)


def calibrated(f, model, target="onnxruntime", **options):
    f.q.prepare(model, target=target, example=pictures(f, batch=2), **options)
    return f.q.calibrate(model, [pictures(f, key, 32) for key in (1, 2)], progress=False)


def evaluated(f, model, x):
    with (torch if f is TORCH else paddle).no_grad():
        return f.array(model(x))


def decibels(reference, values):
    return 10 * np.log10(np.sum(reference**2) / (np.sum((reference - values) ** 2) + 1e-30))


def export(f, model, path, shape=(None, 3, 12, 12)):
    f.q.export(model, path, *[] if f is TORCH else [[paddle.static.InputSpec(list(shape))]])
    return path


class Session:
    """ONNX Runtime with its default settings. `operators` counts those that it runs."""

    def __init__(self, path):
        onnx.checker.check_model(path, full_check=True)
        options = onnxruntime.SessionOptions()
        options.optimized_model_filepath, options.log_severity_level = f"{path}.optimised", 3
        self._session = onnxruntime.InferenceSession(path, options)
        nodes = onnx.load(options.optimized_model_filepath, format="protobuf").graph.node
        self.operators = collections.Counter(each.op_type for each in nodes)

    def __call__(self, *inputs):
        names = [each.name for each in self._session.get_inputs()]
        return self._session.run(None, dict(zip(names, inputs, strict=True)))[0]


def in_paddle_inference(prefix, x):
    config = inference.Config(f"{prefix}.pdmodel", f"{prefix}.pdiparams")
    config.enable_onednn()
    config.enable_onednn_int8()
    predictor = inference.create_predictor(config)
    predictor.get_input_handle(predictor.get_input_names()[0]).copy_from_cpu(x)
    predictor.run()
    return predictor.get_output_handle(predictor.get_output_names()[0]).copy_to_cpu()
