"""Awkward models and failing disks: a saved Paddle model is right in both engines, or absent."""

import os
import resource
import signal

import fakequant.paddle as fqp
import numpy as np
import paddle
import pytest
from paddle import inference, nn
from paddle.jit.dy2static import parameter_recorder
from paddle.quantization.quanters import FakeQuanterWithAbsMaxObserver
from paddle.static import InputSpec
from paddle_plugin.helpers import array, assert_same, quantized, tensor
from support import varied

X = varied((3, 4))


def predictor(prefix):
    config = inference.Config(f"{prefix}.json", f"{prefix}.pdiparams")
    config.disable_glog_info()
    return inference.create_predictor(config)


def assert_deploys(model, folder, *inputs, spec=None):
    prefix, inputs = folder / "model", [tensor(each) for each in inputs]
    expected = array(model.eval()(*inputs))
    fqp.export(model, prefix, spec or [InputSpec([None, *each.shape[1:]]) for each in inputs])
    engine = predictor(prefix)
    # Twice, in case a run writes over a constant.
    for y in paddle.jit.load(str(prefix))(*inputs), *engine.run(inputs), *engine.run(inputs):
        np.testing.assert_allclose(array(y), expected, atol=1e-5 * np.abs(expected).max())
    return engine


def prepared(model, *inputs, weight="int4:axis=out", activation="int4", **options):
    fqp.prepare(model, weight, activation, **options)(*map(tensor, inputs))
    return model


@pytest.fixture(autouse=True)
def _seed():
    paddle.seed(0)


class Residual(nn.Sequential):
    def forward(self, x):
        return super().forward(x) + x


@pytest.mark.parametrize(
    ("weight", "activation", "observer"),
    [("int4:axis=out", "int4:axis=in", "dynamic"), ("float8_e5m2", "float8_e4m3fn", None)],
)
def test_convolutions_batch_norm_and_a_shortcut(weight, activation, observer, tmp_path):
    block = Residual(nn.Conv2D(8, 8, 1), nn.BatchNorm2D(8))
    model = nn.Sequential(nn.Conv2D(3, 8, 2), block, nn.Conv2DTranspose(8, 6, 2, groups=2))
    x = varied((2, 3, 3, 3))
    prepared(model, x, weight=weight, activation=activation, observer=observer)
    assert_deploys(model, tmp_path, x)


@pytest.mark.parametrize("norm", [nn.utils.weight_norm, nn.utils.spectral_norm])
def test_a_weight_that_is_computed_on_each_call(norm, tmp_path):
    x = varied((2, 4, 3))
    assert_deploys(prepared(norm(nn.Conv1DTranspose(4, 6, 2, groups=2)), x), tmp_path, x)


class Queries(nn.Layer):
    def __init__(self):
        super().__init__()
        self.queries, self.linear = self.create_parameter([2, 5]), nn.Linear(5, 4)

    def forward(self, x):
        return x @ self.linear(self.queries).T


def test_an_input_that_is_a_constant(tmp_path):
    assert_deploys(prepared(Queries(), X), tmp_path, X)


def test_paddles_quanter_of_a_weight(tmp_path):
    theirs = FakeQuanterWithAbsMaxObserver(bit_length=3)
    model = quantized(nn.Sequential(nn.Linear(4, 2)), fqp.Quanter("int4"), theirs)
    model(tensor(X))
    assert_deploys(model, tmp_path, X)


class Difference(nn.Layer):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 2)

    def forward(self, left, right):
        return self.linear(left) - self.linear(right)


@pytest.mark.parametrize(
    ("example", "names"),
    [
        (lambda: tensor(X), ["left", "right"]),
        (lambda: X, ["left", "right"]),
        (lambda: InputSpec([None, 4]), ["left", "right"]),
        (lambda: InputSpec([None, 4], name="x"), ["x", "x_1"]),
    ],
)
def test_one_example_for_two_inputs(example, names, tmp_path):
    engine = assert_deploys(prepared(Difference(), X, X), tmp_path, X, -X, spec=[example()] * 2)
    assert engine.get_input_names() == names


def test_the_models_own_hooks(tmp_path):
    model = prepared(nn.Linear(4, 2), X)
    model.register_forward_pre_hook(lambda _, xs, named: ((-xs[0],), named), with_kwargs=True)
    assert_deploys(model, tmp_path, X)


def test_a_quantizer_as_the_model(tmp_path):
    model = fqp.FakeQuantize("int3", "dynamic")
    assert_deploys(model, tmp_path, X)


class TwoHeads(nn.Layer):
    def __init__(self):
        super().__init__()
        self.main, self.extra, self.uses_extra = nn.Linear(4, 2), nn.Linear(4, 2), False

    def forward(self, x):
        return self.extra(x) if self.uses_extra else self.main(x)


def test_a_layer_without_data_is_refused_only_if_it_is_called(tmp_path):
    model, x = fqp.prepare(TwoHeads(), "int4", "int4"), tensor(X)
    with pytest.raises(ValueError, match=r"^main\.input_quantizer: .* has seen no data"):
        fqp.convert(model)
    model(x)
    assert_deploys(model, tmp_path, X)
    converted = fqp.convert(model)
    assert_same(converted(x), model(x))
    model.uses_extra = converted.uses_extra = True
    for attempt in lambda: converted(x), lambda: fqp.export(model, tmp_path / "other", [x]):
        with pytest.raises(ValueError, match=r"^extra\.input_quantizer: .* has seen no data"):
            attempt()


class Recurrent(nn.Layer):
    def __init__(self):
        super().__init__()
        self.cell, self.linear = nn.LSTM(4, 4), nn.Linear(4, 2)

    def forward(self, x):
        return self.linear(self.cell(x)[0])


def test_a_parameter_that_paddle_does_not_store_is_not_missed(tmp_path):
    assert_deploys(prepared(Recurrent(), X[None]), tmp_path, X[None])


def contents(folder):
    return {each.name: each.read_bytes() for each in folder.iterdir()}


def test_a_full_disk_leaves_the_old_model(tmp_path):
    def export():
        model = fqp.prepare(nn.Linear(256, 256), "int8")
        fqp.export(model, tmp_path / "v1.5", [InputSpec([None, 256])])

    export()
    before, limits = contents(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    try:
        # In the graph, within the weights, and at their last byte.
        for size in 100, 40000, len(before["v1.5.pdiparams"]) - 1:
            resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
            with pytest.raises(OSError, match=r"cannot write .*v1\.5\.json"):
                export()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert contents(tmp_path) == before


def test_links_keep_pointing_to_the_model(tmp_path):
    for name, target in ("model.json", "graph"), ("model.pdiparams", "weights"):
        (tmp_path / target).write_text("earlier")
        (tmp_path / name).symlink_to(target)
    assert_deploys(prepared(nn.Linear(4, 2), X), tmp_path, X)
    assert sorted(os.listdir(tmp_path)) == ["graph", "model.json", "model.pdiparams", "weights"]
    assert b"earlier" not in contents(tmp_path).values()


class Fails(nn.Linear):
    def forward(self, x):
        super().forward(x)
        raise KeyError("in the trace")


def test_a_failed_trace_leaves_nothing_for_the_next_program_at_its_address(tmp_path, monkeypatch):
    monkeypatch.setattr(parameter_recorder, "_program_hash", lambda program: 0)
    left = parameter_recorder._global_parameter_recorder.tensor2value
    model = fqp.prepare(nn.Sequential(nn.Linear(4, 4)), "int8")
    with pytest.raises(Exception, match="in the trace"):
        fqp.export(nn.Sequential(model, Fails(4, 4)), tmp_path / "m", [InputSpec([None, 4])])
    assert not left
    with pytest.raises(Exception, match="in the trace"):
        paddle.jit.save(Fails(4, 4), str(tmp_path / "m"), [InputSpec([None, 4])])
    assert left
    assert_deploys(model, tmp_path, X)


def test_static_mode_is_refused(tmp_path):
    model, path = fqp.prepare(nn.Sequential(nn.Linear(4, 4)), "int8"), tmp_path / "m"
    fqp.save_packed(model, path)
    paddle.enable_static()
    try:
        for function in fqp.save_packed, fqp.load_packed:
            with pytest.raises(ValueError, match="disable_static"):
                function(model, path)
        with pytest.raises(ValueError, match="disable_static"):
            fqp.convert(model)
        with pytest.raises(ValueError, match="disable_static"):
            fqp.export(model, path, [InputSpec([None, 4])])
    finally:
        paddle.disable_static()
