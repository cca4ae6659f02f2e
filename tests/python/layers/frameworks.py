"""What the layers' tests need from each framework, under the same names."""

import fakequant.paddle as fqp
import fakequant.torch as fqt
import numpy as np
import paddle
import pytest
import torch
import torch.utils.checkpoint
from paddle.distributed.fleet.utils import recompute


class Torch:
    q, nn, Layer, seed = fqt, torch.nn, torch.nn.Module, staticmethod(torch.manual_seed)
    Conv, Transposed = torch.nn.Conv2d, torch.nn.ConvTranspose2d
    # The axis of a linear weight's outputs.
    out_axis = 0

    def tensor(self, values, grad=False, dtype="float32"):
        x = torch.tensor(np.asarray(values, np.float64)).to(getattr(torch, dtype))
        return x.requires_grad_(grad)

    def array(self, x):
        return (x.float() if x.dtype == torch.bfloat16 else x).detach().numpy().copy()

    def assign(self, parameter, values):
        parameter.data.copy_(self.tensor(values))

    def sgd(self, parameters, rate=0.0):
        return torch.optim.SGD(parameters, rate)

    def adamw(self, parameters):
        return torch.optim.AdamW(parameters)

    def clear(self, optimizer):
        optimizer.zero_grad(set_to_none=False)

    def checkpointed(self, layer, x):
        return torch.utils.checkpoint.checkpoint(layer, x, use_reentrant=False)

    def narrow(self, layer):
        return layer.to(torch.bfloat16)

    def load(self, target, state):
        target.load_state_dict(state, strict=True)

    def reload(self, source, target, path):
        torch.save(source.state_dict(), path)
        self.load(target, torch.load(path))


class Paddle:
    q, nn, Layer, seed = fqp, paddle.nn, paddle.nn.Layer, staticmethod(paddle.seed)
    Conv, Transposed = paddle.nn.Conv2D, paddle.nn.Conv2DTranspose
    out_axis = 1

    def tensor(self, values, grad=False, dtype="float32"):
        x = paddle.to_tensor(np.asarray(values, np.float64)).astype(dtype)
        x.stop_gradient = not grad
        return x

    def array(self, x):
        return (x.astype("float32") if x.dtype == paddle.bfloat16 else x).numpy().copy()

    def assign(self, parameter, values):
        parameter.set_value(self.tensor(values))

    def sgd(self, parameters, rate=0.0):
        return paddle.optimizer.SGD(rate, parameters=list(parameters))

    def adamw(self, parameters):
        return paddle.optimizer.AdamW(parameters=parameters)

    def clear(self, optimizer):
        optimizer.clear_grad()

    def checkpointed(self, layer, x):
        return recompute(layer, x)

    def narrow(self, layer):
        return layer.to(dtype="bfloat16")

    def load(self, target, state):
        assert target.set_state_dict(state) == ([], [])

    def reload(self, source, target, path):
        paddle.save(source.state_dict(), str(path))
        self.load(target, paddle.load(str(path)))


TORCH, PADDLE = Torch(), Paddle()
each_framework = pytest.mark.parametrize("f", [TORCH, PADDLE], ids=["torch", "paddle"])
each_traced_case = pytest.mark.parametrize(
    ("deferred", "options"),
    [
        (False, {"weight": "mxfp4", "activation": "int8:axis=in", "outputs": {"1": "uint8"}}),
        (False, {"activation": "uint4:symmetric=false", "observer": "learned"}),
        (
            True,
            {
                "weight": "int4:axis=out",
                "weight_observer": "learned",
                "activation": "int8",
                "gradient": "float8_e5m2",
            },
        ),
    ],
)


def state_of(f, layer):
    """Apart from the switches."""
    entries = layer.state_dict().items()
    return {name: f.array(each).tolist() for name, each in entries if "_extra_state" not in name}


def calibrated(f, layer, *batches, **options):
    return f.q.calibrate(layer, [f.tensor(each) for each in batches], progress=False, **options)


def range_of(f, layer):
    return f.array(layer.range).tolist()


def gradients_of(f, model):
    return {name: f.array(value.grad).tolist() for name, value in model.named_parameters()}


def normal(*shape, key=0):
    return np.random.default_rng(key).standard_normal(shape).astype(np.float32)


def network(f):
    """Takes images of shape (n, 4, 5, 5), and has the same weights on every call."""
    nn = f.nn
    model = nn.Sequential(f.Conv(4, 6, 3), nn.ReLU(), nn.Flatten(), nn.Linear(54, 3))
    for key, parameter in enumerate(model.parameters()):
        f.assign(parameter, 0.3 * normal(*parameter.shape, key=key))
    return model


def images(f, key=0, size=1.0, batch=2):
    return f.tensor(size * normal(batch, 4, 5, 5, key=key), grad=True)


def with_quanters(factory, method, plain=None):
    """`network` as Paddle's QAT or PTQ quantizes it."""
    config = paddle.quantization.QuantConfig(None, None)
    kinds = [paddle.nn.Conv2D, paddle.nn.Linear]
    config.add_type_config(kinds, factory("int8:axis=in"), factory("int4:axis=out"))
    model = network(PADDLE) if plain is None else plain
    model.eval() if method is paddle.quantization.PTQ else model.train()
    return method(config).quantize(model)
