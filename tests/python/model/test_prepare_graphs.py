"""Changes reach the graphs that were built before them."""

import copy

import fakequant.paddle as fqp
import fakequant.torch as fqt
import numpy as np
import paddle
import pytest
import torch
from layers.frameworks import PADDLE, TORCH, images, network, normal
from paddle import nn

each_mode = pytest.mark.parametrize("full_graph", [True, False])


def assert_close(actual, expected):
    # Paddle's own layers round differently in a graph.
    np.testing.assert_allclose(actual.numpy(), expected.numpy(), rtol=1e-4, atol=1e-5)


def encoder():
    """One of Paddle's own layers, which even a partial graph takes in whole."""
    paddle.seed(0)
    return nn.Sequential(nn.TransformerEncoderLayer(4, 1, 4, dropout=0.0))


@pytest.mark.parametrize(("full_graph", "wrapped"), [(True, "function"), (False, "model")])
def test_a_static_graph_follows_changes_to_a_sublayer(full_graph, wrapped):
    eager, model, x = encoder(), encoder(), PADDLE.tensor(normal(2, 3, 4))

    def function(x):
        return model(x)

    call = paddle.jit.to_static(model if wrapped == "model" else function, full_graph=full_graph)
    call(x)
    for change in [
        lambda layer: fqp.prepare(layer, "int2", "int3", observer="running_max"),
        lambda layer: fqp.freeze_observers(layer.linear1),
        lambda layer: fqp.enable_quantization(layer.linear2, False),
        fqp.unprepare,
    ]:
        x = x * 2
        change(eager[0])
        change(model[0])
        assert_close(call(x), eager(x))
        for ours, theirs in zip(model.buffers(), eager.buffers(), strict=True):
            assert_close(ours, theirs)


@each_mode
def test_a_bare_static_layer_is_prepared_and_unprepared(full_graph):
    layer, x = nn.Conv2D(4, 2, 3), images(PADDLE)
    plain, rounded = layer(x), fqp.prepare(copy.deepcopy(layer), "int2", outputs={"": "int3"})(x)
    paddle.jit.to_static(layer, full_graph=full_graph)(x)
    assert_close(fqp.prepare(layer, "int2", outputs={"": "int3"})(x), rounded)
    assert isinstance(layer.forward, paddle.jit.api.StaticFunction)
    assert_close(fqp.unprepare(layer)(x), plain)


def test_saving_takes_the_switches_of_the_moment(tmp_path):
    layer, x = nn.Linear(4, 2), PADDLE.tensor(normal(3, 4))
    plain, path = layer(x), str(tmp_path / "layer")
    rounded = fqp.prepare(layer, "int2").eval()(x)
    paddle.jit.save(layer, path, [paddle.static.InputSpec([None, 4])])
    assert_close(paddle.jit.load(path)(x), rounded)
    paddle.jit.to_static(layer, full_graph=True)(x)
    fqp.enable_quantization(layer, False)
    paddle.jit.save(layer, path)
    assert_close(paddle.jit.load(path)(x), plain)


@pytest.fixture
def static_mode():
    paddle.enable_static()
    main, startup = paddle.static.Program(), paddle.static.Program()
    with paddle.static.program_guard(main, startup):
        yield main, startup
    paddle.disable_static()


def test_a_static_program_rounds_and_refuses_what_it_would_miss(static_mode):
    main, startup = static_mode
    values = nn.initializer.Assign(np.float32([[1.0], [0.3]]))
    late, layer = nn.Linear(2, 1), nn.Linear(2, 1, paddle.ParamAttr(initializer=values))
    fqp.prepare(layer, "int2", "int8", observer="dynamic")
    x = paddle.static.data("x", [None, 2])
    y, _ = layer(x), late(x)
    for change in (
        lambda: fqp.enable_quantization(layer, False),
        lambda: fqp.unprepare(layer),
        lambda: fqp.prepare(late, "int8"),
    ):
        with pytest.raises(ValueError, match="static program"):
            change()
    assert set(fqp.summary(layer).quantized) == {"input", "weight"}
    executor = paddle.static.Executor()
    executor.run(startup)
    assert executor.run(main, {"x": np.ones((1, 2), "float32")}, [y])[0].tolist() == [[1]]


@pytest.mark.parametrize(
    "options", [{"weight": "int2"}, {"outputs": {"0.1": "int2"}}, {"outputs": {"0": "int2"}}]
)
def test_torch_compile_follows_prepare_and_unprepare(options):
    class Model(torch.nn.Sequential):
        def forward(self, x):
            return self[0](x) + self[0][-1](self[0][:-1](x))

    model, x = Model(network(TORCH)), images(TORCH)
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    plain = compiled(x)
    fqt.prepare(model, observer="dynamic", **options)
    assert torch.equal(compiled(x), model(x))
    assert not torch.equal(compiled(x), plain)
    fqt.unprepare(compiled)
    assert torch.equal(compiled(x), plain)


def test_torch_exports_a_bare_layer_by_its_own_arguments():
    layer, x = fqt.prepare(torch.nn.Linear(4, 2), "int2"), TORCH.tensor(normal(3, 4))
    shapes = {"input": {0: torch.export.Dim("batch")}}
    program = torch.export.export(layer, (x,), dynamic_shapes=shapes)
    assert torch.equal(program.module()(x[:2]), layer(input=x[:2]))


def test_each_kind_of_layer_has_its_own_share_of_compiled_graphs():
    x = images(TORCH)
    for index in range(torch._dynamo.config.recompile_limit + 1):
        layer = fqt.prepare(type(f"Kind{index}", (torch.nn.Conv2d,), {})(4, 2, 3), "int4")
        assert torch.equal(torch.compile(layer, fullgraph=True, backend="eager")(x), layer(x))
