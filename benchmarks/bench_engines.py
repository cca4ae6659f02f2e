"""Pretrained models in ONNX Runtime and Paddle Inference: float, quantize_static's, and ours.

quantize_static gets the same weight range and calibration data. Of its settings, the one whose
logits are closest to float is timed. All run on one thread, with a batch of one, in turns.
"""

import argparse
import logging
import tempfile
import time
from pathlib import Path

import fakequant.paddle as fqp
import fakequant.torch as fqt
import numpy as np
import onnxruntime as ort
import paddle
import timm
import torch
import transformers
from onnxruntime import quantization
from paddle import inference
from sklearn.datasets import load_sample_images

RESNETS = {"resnet18": "resnet18.a1_in1k", "resnet50": "resnet50.a1_in1k"}
BERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
SAMPLES, TOKENS, SECONDS = 32, 128, 6
METHODS = ("abs_max", "percentile", "mse")


def images(count, seed):
    """Crops of scikit-learn's two photographs."""
    random, photos = np.random.default_rng(seed), load_sample_images().images
    for index in range(count):
        photo, size = photos[index % 2], random.integers(150, 420)
        top, left = (random.integers(n - size) for n in photo.shape[:2])
        crop = torch.tensor(photo[top : top + size, left : left + size]).permute(2, 0, 1)[None]
        crop = torch.nn.functional.interpolate(crop / 255, 224, mode="bilinear", antialias=True)
        mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[
            ..., None, None
        ]
        yield ((crop - mean) / deviation).contiguous().numpy()


class Classifier(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.model = transformers.AutoModelForSequenceClassification.from_pretrained(BERT)

    def forward(self, ids):
        return self.model(ids).logits


def passages(text):
    tokenizer = transformers.AutoTokenizer.from_pretrained(BERT)
    ids = tokenizer(Path(text).read_text(), add_special_tokens=False, verbose=False)["input_ids"]
    starts = np.linspace(0, len(ids) - TOKENS, 2 * SAMPLES).astype(int)
    ends = tokenizer.cls_token_id, tokenizer.sep_token_id
    rows = [np.array([[ends[0], *ids[at : at + TOKENS - 2], ends[1]]]) for at in starts]
    return rows[:SAMPLES], rows[SAMPLES:]


def in_onnxruntime(path):
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    session = ort.InferenceSession(path, options)
    return lambda x: session.run(None, {"x": x})[0]


def in_paddle_inference(prefix, graph):
    config = inference.Config(f"{prefix}.{graph}", f"{prefix}.pdiparams")
    config.disable_glog_info()
    config.set_cpu_math_library_num_threads(1)
    config.enable_onednn()
    if graph == "pdmodel":
        config.enable_onednn_int8()
    predictor = inference.create_predictor(config)

    def run(x):
        predictor.get_input_handle(predictor.get_input_names()[0]).copy_from_cpu(x)
        predictor.run()
        return predictor.get_output_handle(predictor.get_output_names()[0]).copy_to_cpu()

    return run


def logits(run, batches):
    return np.concatenate([np.asarray(run(each)) for each in batches])


def decibels(reference, values):
    with np.errstate(divide="ignore"):
        return 10 * np.log10(np.sum(reference**2) / np.sum((reference - values) ** 2))


def latencies(runs, x):
    """The tenth percentile, since a busy machine only ever adds time."""
    times, deadline = [[] for _ in runs], time.perf_counter() + SECONDS
    while time.perf_counter() < deadline:
        for run, taken in zip(runs, times, strict=True):
            start = time.perf_counter()
            run(x)
            taken.append(time.perf_counter() - start)
    return [1e3 * np.percentile(each, 10) for each in times]


class Reader(quantization.CalibrationDataReader):
    def __init__(self, batches):
        self._batches = iter(batches)

    def get_next(self):
        return next(({"x": each} for each in self._batches), None)


def theirs(source, batches, is_text, vnni):
    """Yields a name and a file for each of quantize_static's settings."""
    quantization.quant_pre_process(source, ready := f"{source}.ready", skip_symbolic_shape=True)
    methods = [quantization.CalibrationMethod[each] for each in ("MinMax", "Percentile", "Entropy")]
    products = ["MatMul", "Gemm"]
    # For a transformer it is best to round only what the products read.
    only_products = {
        "op_types_to_quantize": products,
        "extra_options": {"OpTypesToExcludeOutputQuantization": products, "MatMulConstBOnly": True},
    }
    for method in methods:
        quantization.quantize_static(
            ready,
            path := f"{source}.{method.name}.onnx",
            Reader(batches),
            per_channel=True,
            reduce_range=not vnni,
            activation_type=quantization.QuantType.QUInt8,
            calibrate_method=method,
            **(only_products if is_text else {}),
        )
        yield method.name, path


def report(model, rows, held_out, evaluated):
    """A row is a name, a function and a file. The first is float's, and the last is ours."""
    results = [logits(run, held_out) for _, run, _ in rows]
    times = latencies([run for _, run, _ in rows], held_out[0])
    for index, (name, _, path) in enumerate(rows):
        cells = [f"{times[index]:.1f}", f"{times[index] / times[0]:.2f}"]
        cells += [f"{Path(path).stat().st_size / 1e6:.2f}"]
        cells += [f"{decibels(results[0], results[index]):.1f}" if index else ""]
        same, near = np.mean(results[index] == evaluated), decibels(evaluated, results[index])
        cells += [f"{same:.0%} equal, {near:.1f} dB" * (index == len(rows) - 1)]
        print(f"| {model} | {name} | {' | '.join(cells)} |", flush=True)


def best_calibration(library, model, as_tensor, batches, reference):
    """As quantize_static's is chosen, but by the calibration data alone."""

    def score(method):
        library.calibrate(model, batches, method, progress=False)
        return decibels(reference, logits(lambda x: model(as_tensor(x)), batches))

    library.calibrate(model, batches, method := max(METHODS, key=score), progress=False)
    return method


@torch.no_grad()
def compare_onnx(name, model, batches, held_out, folder, vnni):
    source, example = f"{folder}/{name}.onnx", torch.from_numpy(batches[0])
    shapes = [{1: torch.export.Dim.AUTO}] if name == "bert" else {}
    options = {"input_names": ["x"], "external_data": False, "verbose": False}
    torch.onnx.export(model, (example,), source, dynamic_shapes=shapes or None, **options)
    plain = in_onnxruntime(source)
    expected = logits(plain, held_out)
    method, path = max(
        theirs(source, batches, name == "bert", vnni),
        key=lambda each: decibels(expected, logits(in_onnxruntime(each[1]), held_out)),
    )
    fqt.prepare(model, target="onnxruntime" + "-vnni" * vnni, example=example)
    chosen = best_calibration(fqt, model, torch.from_numpy, batches, logits(plain, batches))
    fqt.export(model, ours := f"{folder}/ours.onnx", input_names=["x"], dynamic_shapes=shapes)
    files = {"float": source, f"quantize_static, {method}": path, f"fakequant, {chosen}": ours}
    rows = [(label, in_onnxruntime(file), file) for label, file in files.items()]
    report(name, rows, held_out, logits(lambda x: model(torch.from_numpy(x)), held_out))


def paddle_twin(name):
    """Paddle's own ResNet, with timm's weights."""
    model, state = getattr(paddle.vision.models, name)(), {}
    for key, values in timm.create_model(RESNETS[name], pretrained=True).state_dict().items():
        key = key.replace("running_mean", "_mean").replace("running_var", "_variance")
        state[key] = values.numpy().T if key == "fc.weight" else values.numpy()
    model.set_state_dict({key: state[key] for key in model.state_dict()})
    model.eval()
    return model


@paddle.no_grad()
def compare_paddle(name, batches, held_out, folder):
    spec = [paddle.static.InputSpec([None, 3, 224, 224])]
    paddle.jit.save(paddle_twin(name), f"{folder}/float", spec)
    plain = in_paddle_inference(f"{folder}/float", "json")
    model = fqp.prepare(paddle_twin(name), target="paddle", example=batches[0])
    chosen = best_calibration(fqp, model, paddle.to_tensor, batches, logits(plain, batches))
    fqp.export(model, f"{folder}/ours", spec)
    ours = in_paddle_inference(f"{folder}/ours", "pdmodel")
    rows = [("float", plain, f"{folder}/float.pdiparams")]
    rows += [(f"fakequant, {chosen}", ours, f"{folder}/ours.pdiparams")]
    evaluated = logits(lambda x: model(paddle.to_tensor(x)), held_out)
    report(f"{name} in Paddle Inference", rows, held_out, evaluated)


def main():
    names = [*RESNETS, "bert", *(f"paddle-{each}" for each in RESNETS)]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help=f"some of {', '.join(names)}")
    parser.add_argument("--text", default="/usr/share/common-licenses/GPL-3", help="for BERT")
    parser.add_argument("--vnni", action="store_true", help="use all 8 bits in ONNX Runtime")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    pictures = [list(images(SAMPLES, seed)) for seed in (0, 1)]
    print("| Model | Quantizer | ms | Of float | MB | dB from float | Engine against evaluation |")
    for name in arguments.models or names:
        with tempfile.TemporaryDirectory() as folder:
            if name == "bert":
                data = passages(arguments.text)
                compare_onnx(name, Classifier().eval(), *data, folder, arguments.vnni)
            elif name in RESNETS:
                model = timm.create_model(RESNETS[name], pretrained=True).eval()
                compare_onnx(name, model, *pictures, folder, arguments.vnni)
            else:
                compare_paddle(name.removeprefix("paddle-"), *pictures, folder)


if __name__ == "__main__":
    main()
