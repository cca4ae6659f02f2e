"""Int8 for an engine: a pretrained image classifier, as ONNX Runtime's integer kernels run it."""

import argparse
from pathlib import Path

import fakequant.torch as fqt
import numpy as np
import onnxruntime
import torch
from sklearn.datasets import load_sample_images
from transformers import AutoModelForImageClassification

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="microsoft/resnet-50")
parser.add_argument("--out", type=Path, default=Path("model.onnx"))
arguments = parser.parse_args()

# Two photographs keep this short. Calibrate on some hundred of your own.
photos = np.stack(load_sample_images().images)[:, 100:324, 200:424] / 255
photos = (photos - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
x = torch.tensor(photos, dtype=torch.float32).permute(0, 3, 1, 2).contiguous()
model = AutoModelForImageClassification.from_pretrained(arguments.model)

fqt.prepare(model, target="onnxruntime", example=x)
fqt.calibrate(model, [x], method="mse")
fqt.export(model, arguments.out, input_names="x")

(served,) = onnxruntime.InferenceSession(arguments.out).run(None, {"x": x.numpy()})
with torch.no_grad():
    is_same = np.array_equal(served, model(x).logits)
print(f"{arguments.out}: {arguments.out.stat().st_size / 1e6:.1f} MB, same bits: {is_same}")
