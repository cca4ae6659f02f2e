"""Quantization-aware training in Paddle, and then a model that Paddle Inference runs in int8."""

import argparse

import fakequant.paddle as fqp
import paddle
from paddle import inference, nn
from sklearn.datasets import load_digits

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--out", default="deploy/digits", help="the files' name, without its ending")
arguments = parser.parse_args()

pixels, digits = load_digits(return_X_y=True)
x, y = paddle.to_tensor(pixels.reshape(-1, 1, 8, 8) / 16, "float32"), paddle.to_tensor(digits)
paddle.seed(0)
model = nn.Sequential(nn.Conv2D(1, 16, 3), nn.ReLU(), nn.Flatten(), nn.Linear(576, 10))

fqp.prepare(model, target="paddle", example=x[:2])
optimizer = paddle.optimizer.Adam(0.01, parameters=model.parameters())
for _ in range(100):
    batch = paddle.randint(1500, shape=[64])
    nn.functional.cross_entropy(model(x[batch]), y[batch]).backward()
    optimizer.step()
    optimizer.clear_grad()
fqp.export(model, arguments.out, [paddle.static.InputSpec([None, 1, 8, 8])])

config = inference.Config(f"{arguments.out}.pdmodel", f"{arguments.out}.pdiparams")
config.enable_onednn()
config.enable_onednn_int8()
engine = inference.create_predictor(config)
engine.get_input_handle(engine.get_input_names()[0]).copy_from_cpu(x[1500:].numpy())
engine.run()
served = engine.get_output_handle(engine.get_output_names()[0]).copy_to_cpu()
accuracy = (served.argmax(1) == digits[1500:]).mean()
print(f"Held-out accuracy in Paddle Inference: {accuracy:.1%}")
