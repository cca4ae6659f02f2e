"""What only Paddle's prepared layers must fit: to_static, amp and convert."""

import fakequant.paddle as fqp
import numpy as np
import paddle
import pytest
from layers.frameworks import PADDLE, each_traced_case, images, network, state_of
from paddle import nn
from paddle.amp.auto_cast import amp_initialize
from paddle.quantization import QAT, QuantConfig
from support import assert_same_bits


@pytest.mark.parametrize("full_graph", [True, False])
@each_traced_case
def test_a_static_model_trains_as_an_eager_one(full_graph, deferred, options):
    def train(static):
        model = fqp.prepare(network(PADDLE), **options)
        optimizer = PADDLE.sgd(model.parameters(), 0.01)
        if deferred:
            fqp.update_on_step(model, optimizer)
        if static:
            paddle.jit.to_static(model, full_graph=full_graph)
        for step in range(3):
            optimizer.clear_grad()
            model(images(PADDLE, step)).sum().backward()
            optimizer.step()
        model.eval()
        return {**state_of(PADDLE, model), "output": model(images(PADDLE)).numpy()}

    static, eager = train(static=True), train(static=False)
    for name, values in eager.items():
        # Paddle's own layers round differently in a graph.
        np.testing.assert_allclose(static[name], values, rtol=1e-5, atol=1e-6, err_msg=name)


def test_amp_keeps_learned_ranges_in_float32():
    model = nn.Sequential(fqp.FakeQuantize("int4", "learned"), nn.Linear(1, 1))
    # What amp.decorate does at level O2, but only where there is a GPU.
    amp_initialize([model], "bfloat16", None)
    assert model[1].weight.dtype == paddle.bfloat16
    model[0](paddle.to_tensor([1.001]))
    y = model[0](paddle.full([3], 9, "bfloat16"))
    y.astype("float32").sum().backward()
    assert y.dtype == paddle.bfloat16
    assert_same_bits(model[0].range.numpy(), np.float32([1.001]))
    np.testing.assert_allclose(model[0].range.grad.numpy(), [3], rtol=1e-6)


@pytest.mark.parametrize("observer", ["moving_average", "learned"])
def test_convert_keeps_the_bits_of_a_prepared_model(observer, tmp_path):
    model = fqp.prepare(
        network(PADDLE),
        "int4:axis=out",
        "int8",
        gradient="mxfp4",
        observer=observer,
        weight_observer=observer,
        outputs="1",
    )
    optimizer = PADDLE.sgd(model.parameters(), 0.01)
    for step in range(2):
        model(images(PADDLE, step)).sum().backward()
        optimizer.step()
    model.eval()
    converted, x = fqp.convert(model), images(PADDLE, 5).detach()
    assert_same_bits(converted(x).numpy(), model(x).numpy())
    path = str(tmp_path / "model")
    paddle.jit.save(converted, path, [paddle.static.InputSpec([None, 4, 5, 5])])
    assert "fakequant_" not in (tmp_path / "model.json").read_text()
    np.testing.assert_allclose(paddle.jit.load(path)(x).numpy(), model(x).numpy(), rtol=1e-5)


@pytest.mark.parametrize("oddity", ["shared weight", "weight norm", "dead channel"])
def test_convert_keeps_the_bits_of_odd_layers(oddity):
    class Model(nn.Layer):
        def __init__(self):
            super().__init__()
            self.linear = nn.Linear(5, 5)

        def forward(self, x):
            y = self.linear(x)
            return y @ self.linear.weight if oddity == "shared weight" else y

    model, x = Model(), images(PADDLE).detach()
    if oddity == "weight norm":
        nn.utils.weight_norm(model.linear)
    if oddity == "dead channel":
        model.linear.weight.set_value(model.linear.weight * paddle.arange(5.0))
    fqp.prepare(model, "int4:axis=out", weight_observer="learned")
    model(x).sum().backward()
    PADDLE.sgd(model.parameters(), 0.01).step()
    model.eval()
    expected = model(x).numpy()
    assert_same_bits(fqp.convert(model, inplace=True)(x).numpy(), expected)


def test_convert_names_the_layer_and_the_scheme_that_it_refuses():
    model = fqp.prepare(network(PADDLE), "int8", overrides={"3": {"weight": "mxfp4"}})
    with pytest.raises(
        ValueError, match=r"3\.weight_quantizer: the 'mxfp4' .* cannot be converted"
    ):
        fqp.convert(model)


@pytest.mark.parametrize(
    ("scheme", "observer"), [("nvfp4", None), ("int4:block=8", None), ("int4", "learned")]
)
def test_a_quanter_does_what_prepare_does(scheme, observer):
    config, quanter = QuantConfig(None, None), fqp.Quanter(scheme, observer)
    config.add_type_config([nn.Conv2D, nn.Linear], activation=quanter, weight=quanter)
    models = [
        QAT(config).quantize(network(PADDLE)),
        fqp.prepare(network(PADDLE), scheme, scheme, observer=observer, weight_observer=observer),
    ]
    for model in models:
        optimizer = PADDLE.sgd(model.parameters(), 0.01)
        fqp.update_on_step(model, optimizer)
        for step in range(3):
            model(images(PADDLE, step)).sum().backward()
            optimizer.step()
    assert_same_bits(*(model(images(PADDLE)).numpy() for model in models))
    assert len(fqp.summary(models[0]).quantized) == 4
    assert not fqp.summary(models[0]).left
