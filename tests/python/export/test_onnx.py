"""In ONNX Runtime's default session, exported models compute what evaluation does."""

import copy
import threading

import accelerate
import fakequant as fq
import fakequant.torch as fqt
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from support import assert_same_bits, probes, varied
from torch import nn

INTEGERS = ["int2", "int4", "uint4", "int4_narrow", "int8", "uint8", "int12", "int16", "uint16"]
FLOATS = ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"]
NUDGE = "symmetric=false,scale_rule=nudge"
# The last block is short, and one is longer than its axis.
GROUPED = [
    "int4:axis=1",
    "int8_narrow:axis=-1",
    "uint8:symmetric=false",
    "int4:axis=2,symmetric=false",
    "uint3:block=4,symmetric=false",
    f"uint8:axis=1,{NUDGE}",
    "int4:block=4",
    "int16:block=4,axis=1",
    "int8:block=-1",
    "uint8:block=64",
    "float8_e4m3fn:axis=1",
    "float8_e5m2:block=4",
    "int8:arithmetic=reciprocal",
    "uint8:axis=1,symmetric=false,arithmetic=reciprocal",
    "int8:rounding=stochastic",
    "int4:block=4,scale_rule=full",
]


def run(path, *inputs, setting=None):
    onnx.checker.check_model(path, full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    if setting:
        options.add_session_config_entry(f"session.{setting}", "1")
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    names = [each.name for each in session.get_inputs()]
    return session.run(None, {name: x.numpy() for name, x in zip(names, inputs, strict=True)})


def tensor(shape, key=0):
    return torch.from_numpy(varied(shape, key=key))


class Each(nn.ModuleList):
    """Many cases in one export, since each export takes a while."""

    def forward(self, x):
        return [layer(x) for layer in self]


def assert_exports(layers, example, inputs, path):
    model = Each(layers).eval()
    fqt.export_onnx(model, example, path)
    for x in inputs:
        for layer, actual in zip(model, run(path, x), strict=True):
            assert_same_bits(actual, layer(x).detach().numpy(), context=repr(layer))


def observed(scheme, x, observer="running_max"):
    layer = fqt.FakeQuantize(scheme, observer)
    layer(x)
    return layer


def test_every_tie_and_extreme_of_each_format(tmp_path):
    layers, values = [], []
    for format in INTEGERS + FLOATS:
        largest = torch.tensor([float(fq.finfo(format).max)])
        layers += [observed(format, largest), observed(format, 0.37 * largest)]
        values.append(probes(format, np.float32, 256))
    x = torch.from_numpy(np.concatenate(values))
    x = torch.cat([x, 0.37 * x])
    assert_exports(layers, x[:3], [x], tmp_path / "m.onnx")


def awkward():
    """Dead, one-sided, tiny, huge and infinite groups, and one whose lowest code overflows."""
    x = tensor((7, 6, 10), 3)
    x[0], x[1], x[2] = 0, x[1].abs(), -x[2].abs()
    x[3] *= 1e-40
    x[4, 0, :2] = torch.tensor([torch.inf, -torch.inf])
    x[5, 1, :2] = torch.tensor([2e38, -2e38])
    x[5, 2, :3] = torch.tensor([torch.nan, 3.4e38, -torch.inf])
    return x


def test_ranges_that_each_input_decides(tmp_path):
    schemes = [*GROUPED, "int8", "uint4", "int8:axis=0", f"int16:block=-1,{NUDGE}", FLOATS[1]]
    layers = [fqt.FakeQuantize(scheme, "dynamic") for scheme in schemes]
    inputs = [tensor((300, 6, 10)), *awkward().split(1)]
    assert_exports(layers, tensor((2, 6, 10)), inputs, tmp_path / "m.onnx")


def test_ranges_that_observers_keep(tmp_path):
    x = tensor((7, 6, 10))
    x[:, 2] = 0
    narrow_scales = ["int8:scale_format=float16", "int8:axis=1,scale_format=float8_e8m0fnu"]
    # The dead channel has the scale 0.
    signed = [
        f"{FLOATS[0]}:axis=1,scale_rule=signed,arithmetic={a}" for a in ("divide", "reciprocal")
    ]
    layers = [observed(scheme, x) for scheme in GROUPED + narrow_scales + signed]
    layers += [observed("int4", x, each) for each in ("moving_average", "window", "learned")]
    model = Each(layers).eval()
    fqt.export_onnx(model, x, tmp_path / "m.onnx", dynamic_shapes={})
    for other in 2 * tensor((7, 6, 10), 1), awkward():
        for layer, actual in zip(model, run(tmp_path / "m.onnx", other), strict=True):
            assert_same_bits(actual, layer(other).detach().numpy(), context=repr(layer))


class Weight(nn.Module):
    """Gives a layer's weight as the layer sees it."""

    def __init__(self, layer, scheme, observer=None):
        super().__init__()
        self.layer = fqt.prepare(layer, scheme, weight_observer=observer)
        self(None)

    def forward(self, unused):
        return self.layer.weight_quantizer(self.layer.weight)


def test_weights_as_codes_and_float16(tmp_path):
    torch.manual_seed(0)
    others = [
        "q4_0",
        "ternary",
        "int8:block=4x3",
        "mxint8",
        "mxfp8",
        "int4:block=4,scale_format=float16,rounding=up",
    ]
    schemes = [each.replace("axis=2", "axis=0") for each in GROUPED] + INTEGERS + FLOATS + others
    layers = [Weight(nn.Linear(11, 7), scheme) for scheme in schemes]
    layers.append(Weight(nn.Linear(11, 7), "int4:axis=out", "learned"))
    layers[-1].layer.weight_quantizer.range.data *= 0.5
    for scheme in "int4:block=8", "int8:axis=out", "uint4:block=2x8,symmetric=false":
        layers.append(Weight(nn.Conv2d(4, 6, 3), scheme))
        layers.append(Weight(nn.ConvTranspose2d(4, 6, 3, groups=2), scheme))
    layers.append(Weight(nn.Linear(5, 3).half(), "int8"))
    # Weights ignore the input, so it can show that float16 rounds once and saturates.
    x = torch.cat([tensor((500,)), torch.tensor([-65504, 65504])]).half()
    layers += [observed("int4", torch.tensor([6e4])), observed("int12", x[:500])]
    assert_exports(layers, x, [x], tmp_path / "m.onnx")
    stored = onnx.load(tmp_path / "m.onnx").graph.initializer
    assert not [each.name for each in stored if each.name.endswith("weight")]


def test_export_gives_what_was_trained(tmp_path):
    model = nn.Conv2d(1, 1, 1, bias=False)
    model.weight.data.fill_(127)
    fqt.prepare(model, "int8", "int8")
    x, expected = torch.tensor([[[[0.5, 1.5, 200]]]]), np.float32([[[[0, 254, 16129]]]])
    assert_same_bits(model(x.clamp(max=127)).detach().numpy(), expected)
    fqt.export_onnx(model, x, tmp_path / "m.onnx", dynamic_shapes={})
    assert_same_bits(run(tmp_path / "m.onnx", x)[0], expected)


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Dropout(0.5), nn.Flatten()
        self.features = nn.Sequential(*layers, nn.Linear(72, 256))
        self.twice = nn.utils.parametrizations.weight_norm(nn.Linear(256, 256))
        self.head, self.unused = nn.Linear(256, 10), nn.Linear(3, 3)

    def forward(self, x):
        return self.head(self.twice(self.twice(self.features(x)).relu()))


def test_a_whole_model(tmp_path):
    torch.manual_seed(0)
    model = fqt.prepare(
        Network(),
        "int8:axis=out",
        "uint8:symmetric=false",
        gradient="mxfp4",
        overrides={"twice": {"weight": "int4:block=32", "activation": "int8:block=-1"}},
        outputs="features.2",
    )
    model.head.input_quantizer.enabled = False
    x, path = tensor((64, 3, 5, 5)), tmp_path / "m.onnx"
    model(x)
    state = copy.deepcopy(model.state_dict())
    compiled = torch.compile(model, backend="eager")
    fqt.export_onnx(compiled, x[:2], path, input_names="images", output_names=["logits"])
    assert all(layer.training for layer in model.modules())
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)

    assert path.stat().st_size < 0.25 * sum(each.nbytes for each in model.parameters())
    graph = onnx.load(path).graph
    assert [graph.input[0].name, graph.output[0].name] == ["images", "logits"]
    assert [node.op_type for node in graph.node].count("QuantizeLinear") == 5
    expected = model.eval()(x).argmax(1).tolist()
    assert len(set(expected)) > 2
    assert run(path, x)[0].argmax(1).tolist() == expected


class Tempting(nn.Module):
    """Has what ONNX Runtime would fuse, merge or move if a quantizer touched it."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.clip = nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.ReLU6()
        self.sum, self.pool, self.mean = nn.Identity(), nn.MaxPool2d(2), nn.AvgPool2d(2, 1)
        self.up, self.tokens = nn.ConvTranspose2d(4, 4, 2), nn.Identity()
        self.wide, self.relu, self.head = nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 3)

    def forward(self, x):
        image = self.sum(self.clip(self.norm(self.conv(x))) + x)
        tokens = self.tokens(self.up(self.mean(self.pool(image))).flatten(2).mT)
        hidden = self.relu(self.wide(tokens))
        parts = tokens.mT, self.head(hidden), self.head(hidden[:, 0])
        return torch.cat([each.flatten(1) for each in parts], 1)


def test_the_optimiser_changes_no_number(tmp_path):
    torch.manual_seed(0)
    schemes = [
        ("int8:axis=out", "uint8:symmetric=false"),
        ("int4:axis=out", "int4"),
        ("float8_e4m3fn", "float8_e4m3fn"),
        ("int8", "int8:block=-1"),
        ("int4:block=16", None),
        (None, "int8"),
    ]
    outputs = ["conv", "clip", "sum", "pool", "mean", "up", "tokens", "relu", "head"]
    model = Each(fqt.prepare(Tempting(), w, a, outputs=outputs if a else ()) for w, a in schemes)
    x = torch.randn(16, 4, 6, 6)
    model(x)
    fqt.export_onnx(model.eval(), x, tmp_path / "m.onnx")
    for setting in None, "x64quantprecision", "disable_quant_qdq":
        actual = run(tmp_path / "m.onnx", x, setting=setting)
        for pair, ours, theirs in zip(schemes, model(x), actual, strict=True):
            # A sum in another order may move a rare value by a step.
            same = np.isclose(theirs, ours.detach(), rtol=1e-5, atol=1e-6)
            assert same.mean() > 0.99, (pair, setting)


def assert_runs_alike(model, path, *inputs, tensors=None):
    (actual,) = run(path, *(tensors or inputs))
    np.testing.assert_allclose(actual, model.eval()(*inputs).detach(), rtol=1e-4, atol=1e-5)


def test_float16_is_rounded_between_layers(tmp_path):
    model = nn.Sequential(fqt.FakeQuantize("int12"), nn.Linear(1, 1), fqt.FakeQuantize("int12"))
    model[1].weight.data.fill_(0.7)
    model[1].bias.data.zero_()
    x = torch.linspace(-3, 3, 500).half()[:, None]
    model.half()(x)
    fqt.export_onnx(model.eval(), x, tmp_path / "m.onnx")
    np.testing.assert_array_equal(run(tmp_path / "m.onnx", x)[0], model(x).detach())


def test_a_transformer_from_an_example_of_one_row(tmp_path):
    torch.manual_seed(0)
    model = fqt.prepare(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), "int8", "int4")
    x = torch.randn(4, 5, 8)
    model(x)
    fqt.export_onnx(model, x[:1], tmp_path / "m.onnx")
    assert_runs_alike(model, tmp_path / "m.onnx", x)


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.made, self.training_head = (nn.Linear(4, 4) for _ in range(4))
        self.register_buffer("calls", torch.zeros(()))
        self.lock = threading.Lock()

    def forward(self, x, others):
        self.calls += 1
        y = self.a(x.mul_(2)) - self.b(others["left"]) + self.a(others["right"][0]) * self.calls
        y = y + torch.func.functional_call(self.made, {"weight": x.T @ x}, (x,))
        return self.training_head(y) if self.training else fq.quantize_gradient(y, "int4")


def test_inputs_stay_apart_and_nothing_changes(tmp_path):
    torch.manual_seed(0)
    model = fqt.prepare(Awkward(), "int4", overrides={"training_head": {"activation": "int8"}})
    model.b.weight_quantizer = model.a.weight_quantizer
    model.a.register_forward_hook(lambda layer, inputs, y: y + model.b(y))
    x, path = torch.ones(2, 4), tmp_path / "m.onnx"
    fqt.export_onnx(model, (x, {"left": x, "right": [x[:]]}), path)
    assert model.calls == 0
    assert (x == 1).all()
    first, left, right = torch.randn(3, 5, 4)
    others = {"left": left, "right": [right]}
    assert_runs_alike(model, path, first.clone(), others, tensors=(first, left, right))


def test_an_export_under_autocast_keeps_the_models_dtype(tmp_path):
    model, x = fqt.prepare(nn.Linear(4, 2), "int8").eval(), tensor((3, 4))
    with torch.autocast("cpu"):
        fqt.export_onnx(model, x, tmp_path / "model.onnx")
    assert_runs_alike(model, tmp_path / "model.onnx", x)


def test_an_offloaded_model(tmp_path):
    torch.manual_seed(0)
    model, x = fqt.prepare(nn.Sequential(nn.Linear(4, 4)), "int4", "int4"), torch.randn(3, 4)
    model(x)
    fqt.export_onnx(accelerate.cpu_offload(model, "cpu"), x, tmp_path / "m.onnx")
    assert model[0].weight.is_meta
    assert_runs_alike(model, tmp_path / "m.onnx", x)


def test_a_bare_quantizer_of_one_block_beside_an_old_data_file(tmp_path):
    model, x = fqt.FakeQuantize("int4:block=32"), tensor((8,))
    (tmp_path / "m.onnx.data").write_text("another model's")
    fqt.export_onnx(model, x, tmp_path / "m.onnx", dynamic_shapes={})
    assert_runs_alike(model, tmp_path / "m.onnx", x)
    assert (tmp_path / "m.onnx.data").read_text() == "another model's"


@pytest.mark.parametrize("rows", [1, 2])
def test_a_loop_over_rows_fixes_their_number(rows, tmp_path):
    class Rows(nn.Sequential):
        def forward(self, x):
            return torch.stack([self[0](row) for row in x])

    fqt.export_onnx(
        Rows(fqt.FakeQuantize("int4", "dynamic")), tensor((rows, 3)), tmp_path / "m.onnx"
    )
    with pytest.raises(Exception, match=f"Got: 3 Expected: {rows}"):
        run(tmp_path / "m.onnx", tensor((3, 3)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weight": "mxfp4"}, r"weight_quantizer \('mxfp4'\).* not to float4_e2m1fn"),
        ({"weight": "nf4"}, r"weight_quantizer \('nf4'\).* not to nf4_codebook"),
        ({"activation": "ternary:block=2"}, "input_quantizer .* the scale_rule mean"),
        ({"weight": "int8:arithmetic=paddle"}, "weight_quantizer .* paddle arithmetic"),
        ({"activation": "int8"}, "input_quantizer .* has seen no data"),
        ({"activation": "int8:rounding=up"}, "input_quantizer .* nearest_even, not up"),
        ({"activation": "int8:block=2x2"}, "input_quantizer .* no tiles"),
        ({"activation": "mxint8"}, "input_quantizer .* cannot compute float8_e8m0fnu scales"),
        (
            {"activation": "int4:block=2,scale_format=float8_e4m3fn"},
            "input_quantizer .* two levels",
        ),
        ({"activation": "int4:block=2,arithmetic=reciprocal"}, "input_quantizer .* reciprocal"),
        ({"activation": "int4:block=2,axis=0"}, "input_quantizer .* length must be fixed"),
    ],
)
def test_a_refusal_names_the_layer_and_writes_nothing(options, message, tmp_path):
    model, path = fqt.prepare(nn.Sequential(nn.Linear(4, 4)), **options), tmp_path / "m.onnx"
    path.write_text("earlier")
    with pytest.raises(ValueError, match=r"cannot export 0\." + message):
        fqt.export_onnx(model, torch.ones(4, 4), path)
    assert [each.read_text() for each in tmp_path.iterdir()] == ["earlier"]


def test_a_learned_channel_that_has_seen_only_zeros(tmp_path):
    layer = observed("int8:axis=1", torch.tensor([[7.0, 0], [-7, 0]]), "learned")
    x = torch.tensor([[torch.nan, 1], [torch.inf, 1]])
    assert_exports([layer], x, [x], tmp_path / "m.onnx")


def test_wrong_arguments(tmp_path):
    model, x, path = fqt.prepare(nn.Linear(4, 4), "int8"), torch.ones(2, 4), tmp_path / "m.onnx"
    with pytest.raises(TypeError, match="args must be a tensor"):
        fqt.export_onnx(model, x.numpy(), path)
    with pytest.raises(ValueError, match="holds no quantizer"):
        fqt.export_onnx(nn.Linear(4, 4), x, path)
    with pytest.raises(ValueError, match="weight: it is on the meta device"):
        fqt.export_onnx(copy.deepcopy(model).to("meta"), x, path)
    with pytest.raises(ValueError, match=r"weight_quantizer .* no float64"):
        fqt.export_onnx(model.double(), x.double(), path)
