"""A loaded model evaluates, saves and trains on as the saved one did, however it is built."""

import copy
from pathlib import Path

import accelerate
import fakequant as fq
import fakequant.torch as fqt
import numpy as np
import paddle
import pytest
import reference
import safetensors.numpy
import stored_models
import torch
from layers.frameworks import TORCH, each_framework, images, network, normal, state_of
from support import assert_same_bits
from torch import nn

FIXTURE = Path(__file__).parents[1] / "fixtures" / "packed_model_v2.safetensors"


pytestmark = pytest.mark.filterwarnings("ignore:Validating sparse tensor")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def outputs(f, model, x):
    model.eval()
    return f.array(model(x))


def parts(path):
    return {name: each.tobytes() for name, each in safetensors.numpy.load_file(path).items()}


def packed_names(path):
    return {name for name, each in fq.load_packed(path).items() if isinstance(each, fq.Quantized)}


def round_trip(f, model, fresh, x, path):
    """Also checks that saving again gives the same tensors."""
    f.q.save_packed(model, path)
    first = parts(path)
    f.q.save_packed(f.q.load_packed(fresh, path), path)
    assert parts(path) == first
    assert_same_bits(outputs(f, fresh, x), outputs(f, model, x))
    return fresh


def linear(f, key, dtype="float32"):
    layer = f.nn.Linear(64, 48)
    f.assign(layer.weight, normal(*layer.weight.shape, key=key) ** 3 / 50)
    return layer.to(dtype=getattr(torch, dtype) if f is TORCH else dtype)


@each_framework
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("scheme", "helped"),
    [
        ("int8:axis=out", False),
        ("uint4:block=8,symmetric=false", False),
        ("uint2:block=4x4,symmetric=false,rounding=stochastic", False),
        ("mxint8", False),
        ("mxfp4:scale_rule=rceil", False),
        ("nvfp4", False),
        ("int4:block=8,scale_rule=full", False),
        ("codebook(-1,0,0.3):block=8", False),
        ("binary:block=10x12", False),
        ("ternary:block=6", False),
        ("uint4:block=8,symmetric=false,scale_rule=nudge", None),
        ("int4:block=8,rounding=toward_zero", True),
    ],
)
def test_a_loaded_weight_rounds_to_the_same_codes(f, dtype, scheme, helped, path):
    model, fresh = (f.q.prepare(linear(f, key, dtype), scheme) for key in (0, 1))
    f.q.save_packed(model, path)
    first = parts(path)
    f.q.save_packed(f.q.load_packed(fresh, path), path)
    assert parts(path) == first and "weight:original" not in first
    assert helped in (None, "weight:extremes" in first)
    model.eval(), fresh.eval()
    assert fresh.weight_quantizer.enabled
    rounded = [f.array(each.weight_quantizer(each.weight)) for each in (model, fresh)]
    np.testing.assert_array_equal(*rounded)


@each_framework
@pytest.mark.parametrize("observer", ["dynamic", "window", "learned"])
def test_ranges_and_switches_come_back_and_training_goes_on(f, observer, path):
    def build():
        options = {"weight_observer": observer, "window_size": 2, "gradient": "float8_e5m2"}
        return f.q.prepare(network(f), "uint4:axis=out", "int8", outputs="1", **options)

    model = f.q.calibrate(build(), [images(f)], "mse", weight_method="mse", progress=False)
    f.q.freeze_observers(model[3])
    model[0].input_quantizer.enabled = model[3].gradient_quantizer.enabled = False
    fresh = round_trip(f, model, build(), images(f, 1), path)
    states = [state_of(f, each) for each in (model, fresh)]
    assert {name for name in states[0] if states[0][name] != states[1][name]} == {
        "0.weight",
        "3.weight",
    }
    for each in model, fresh:
        each.train()
        each(images(f, 2, size=3)).sum().backward()
    assert_same_bits(f.array(fresh[0].bias.grad), f.array(model[0].bias.grad))
    f.sgd(fresh.parameters(), 0.01).step()
    rounded = f.array(fresh[3].weight_quantizer(fresh[3].weight))
    assert len(np.unique(rounded)) <= 3 * 16 < len(np.unique(f.array(fresh[3].weight)))


@each_framework
def test_a_learned_range_that_fell_below_zero_is_saved_but_a_damaged_one_refused(f, path):
    model, fresh = (f.q.prepare(network(f), "int8", "int8", observer="learned") for _ in range(2))
    model(images(f))
    f.assign(model[0].input_quantizer.range, [-1])
    round_trip(f, model, fresh, images(f, 1), path)
    with safetensors.safe_open(path, "numpy") as file:
        stored, metadata = safetensors.numpy.load_file(path), file.metadata()
    for part in "range", "history":
        for value in -1, np.nan:
            name = f"3.input_quantizer.{part}"
            damaged = stored | {name: np.full_like(stored[name], value)}
            safetensors.numpy.save_file(damaged, path, metadata)
            with pytest.raises(ValueError, match=r"3\.input_quantizer.* negative or not finite"):
                f.q.load_packed(fresh, path)


def decoded(h, layer):
    return h @ layer.weight


def readers(f):
    """Classes whose code sees the float weight of `first`, and only of that."""

    class Base(f.Layer):
        def __init__(self):
            super().__init__()
            self.first, self.second = f.nn.Linear(8, 8), f.nn.Linear(8, 8)
            self.init_weights()

        def init_weights(self):
            f.assign(self.second.weight, normal(8, 8))

        def forward(self, x):
            x = x.to(self.second.weight.dtype)
            return self.more(self.second(self.first(x)))

    class Direct(Base):
        def more(self, h):
            return h @ self.first.weight

    class ByFunction(Base):
        def more(self, h):
            return decoded(h, self.first)

    class ByProperty(Base):
        @property
        def matrix(self):
            return sum(each.weight for each in [self.first])

        def more(self, h):
            return h @ self.matrix

    class ByListing(Base):
        def more(self, h):
            return h * sum(each.sum() for each in self.first.parameters())

    class Decoder(f.Layer):
        def forward(self, h, layer):
            return h @ layer.weight

    class ByChild(Base):
        def __init__(self):
            super().__init__()
            self.decoder = Decoder()

        def more(self, h):
            return self.decoder(h, self.first)

    class ByAlias(Base):
        def __init__(self):
            super().__init__()
            self.kept = [self.first.weight.detach()[:]]

        def more(self, h):
            return h @ self.kept[0]

    class ByHook(Base):
        def __init__(self):
            super().__init__()
            hook = "register_forward_hook" if f is TORCH else "register_forward_post_hook"
            getattr(self.first, hook)(lambda layer, _, y: y @ getattr(layer, "weight", 0))

        def more(self, h):
            return h

    class Unregistered(f.Layer):
        def __init__(self, layer):
            super().__init__()
            self.layers = [layer]

        def forward(self, h):
            return h @ self.layers[0].weight

    class ByReference(Base):
        def __init__(self):
            super().__init__()
            self.decoder = Unregistered(self.first)

        def more(self, h):
            return self.decoder(h)

    class ByUnpacking(Base):
        def more(self, h):
            matrix, _ = self.first.parameters()
            return h @ matrix / h.shape[0]

    class ByState(Base):
        def more(self, h):
            return h @ self.first.state_dict()["weight"]

    simple = Direct, ByFunction, ByProperty, ByListing, ByUnpacking, ByState
    return *simple, ByChild, ByReference, ByAlias, ByHook


@each_framework
@pytest.mark.parametrize("case", range(10))
def test_a_weight_that_other_code_reads_stays_in_float(f, case, path):
    model, fresh = (f.q.prepare(readers(f)[case](), "int4") for _ in range(2))
    round_trip(f, model, fresh, f.tensor(normal(2, 8)), path)
    assert packed_names(path) == {"second.weight"}
    with pytest.raises(ValueError, match=r"lacks the quantizer 'first\.weight_quantizer'"):
        f.q.load_packed(readers(f)[case](), path)


@each_framework
@pytest.mark.parametrize("second", [None, "int4", "int3:block=2"])
def test_tied_weights_stay_tied(f, second, path):
    def build():
        model = f.nn.Sequential(f.nn.Linear(8, 8), f.nn.Linear(8, 8))
        model[1].weight = model[0].weight
        return f.q.prepare(model, "int4", overrides={"1": {"weight": second}})

    fresh = round_trip(f, build(), build(), f.tensor(normal(2, 8)), path)
    assert fresh[0].weight is fresh[1].weight
    assert ("0.weight:original" in parts(path)) == (second == "int3:block=2")


@each_framework
@pytest.mark.filterwarnings("ignore:the batches never reached")
def test_a_head_that_only_training_reaches_needs_no_data(f, path):
    class Model(f.Layer):
        def __init__(self):
            super().__init__()
            self.body, self.head = f.nn.Linear(8, 8), f.nn.Linear(8, 2)

        def forward(self, x):
            return self.head(self.body(x)) if self.training else self.body(x)

    model, fresh, resumed = (f.q.prepare(Model(), "int4", "int8") for _ in range(3))
    x = f.tensor(normal(2, 8))
    round_trip(f, f.q.calibrate(model, [x], progress=False), fresh, x, path)
    f.reload(model, resumed, path.with_suffix(".pt"))
    round_trip(f, resumed, f.q.prepare(Model(), "int4", "int8"), x, path)


@each_framework
def test_a_computed_weight_comes_back(f, path):
    def build():
        norm = nn.utils.parametrizations.weight_norm if f is TORCH else paddle.nn.utils.weight_norm
        return f.q.prepare(norm(f.nn.Linear(8, 4)), "int4")

    round_trip(f, build(), build(), f.tensor(normal(2, 8)), path)


@each_framework
def test_buffers_of_every_dtype_come_back(f, path):
    def build(value):
        layer = f.q.prepare(f.nn.Linear(2, 2), "int8")
        for dtype in "complex64", "complex128", "float8_e4m3fn", "float8_e5m2", "bool", "int16":
            values = f.tensor([value, 2 * value])
            values = values.to(getattr(torch, dtype)) if f is TORCH else values.astype(dtype)
            layer.register_buffer(f"of_{dtype}", values)
        layer.register_buffer("codes", fq.quantize(f.tensor([value]), "uint16", scale=1).codes)
        layer.register_buffer("cache", f.tensor([value]), False)
        return layer

    fresh = round_trip(f, build(3), build(0), f.tensor(normal(1, 2)), path)
    assert fresh.of_complex64.tolist() == [3, 6] and fresh.codes.tolist() == [3]
    assert fq.load_packed(path)["of_float8_e5m2"].tolist() == [3, 6]
    assert fresh.cache.tolist() == [0]


class Stateful(nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor
        self.register_buffer("graph", (torch.eye(48) * factor).to_sparse())

    def get_extra_state(self):
        return {"factor": self.factor}

    def set_extra_state(self, state):
        self.factor = state["factor"]
        if self.factor == 13:
            raise KeyboardInterrupt

    def forward(self, x):
        return self.factor * x @ self.graph.to_dense()


def with_extra_state(factor):
    model = fqt.prepare(nn.Sequential(linear(TORCH, factor), Stateful(factor)), "int4", "int8")
    model(torch.ones(1, 64) * factor)
    return model


def test_extra_state_and_sparse_buffers_come_back(path):
    model, fresh, x = with_extra_state(3), with_extra_state(1), torch.ones(1, 64)
    fqt.save_packed(model, path)
    assert_same_bits(outputs(TORCH, fqt.load_packed(fresh, path), x), outputs(TORCH, model, x))
    model[1].factor = Path()
    with pytest.raises(ValueError, match=r"cannot export 1: .*weights_only"):
        fqt.save_packed(model, path)


def test_ctrl_c_at_the_end_of_a_load_changes_nothing(path):
    fqt.save_packed(with_extra_state(13), path)
    model, x = with_extra_state(1), torch.ones(1, 64)
    before = outputs(TORCH, model, x)
    with pytest.raises(KeyboardInterrupt):
        fqt.load_packed(model, path)
    assert_same_bits(outputs(TORCH, model, x), before)


@each_framework
def test_a_model_without_values_is_filled(f, path):
    def build():
        model = f.nn.Sequential(f.nn.Linear(8, 8), f.nn.LayerNorm(8), f.nn.Linear(8, 8))
        model[2].bias = model[0].bias
        return f.q.prepare(model, "uint4:axis=out", "int8", weight_observer="learned")

    model, x = build(), f.tensor(normal(4, 8))
    model(x)
    with torch.device("meta") if f is TORCH else paddle.LazyGuard():
        empty = build()
    with pytest.raises(ValueError, match=r"0\.weight .* no values"):
        f.q.save_packed(empty, path)
    round_trip(f, model, empty, x, path)
    assert empty[2].bias is empty[0].bias
    empty.train()
    empty(x).sum().backward()
    assert all(each.grad is not None for each in empty.parameters())


def test_a_lazy_layer_is_filled_and_a_buffer_that_no_file_holds_is_named(path):
    model, x = fqt.prepare(linear(TORCH, 0), "int4"), torch.ones(1, 64)
    round_trip(TORCH, model, copy.deepcopy(model), x, path)
    assert torch.equal(fqt.load_packed(nn.LazyLinear(48), path)(x), model(x))
    empty = nn.Linear(64, 48, device="meta")
    empty.register_buffer("angles", torch.ones(1, device="meta"), persistent=False)
    with pytest.raises(ValueError, match="buffer 'angles' is on the meta device"):
        fqt.load_packed(empty, path)


@pytest.mark.parametrize("whole", [None, ["Sequential"]])
def test_an_offloaded_model_is_saved_but_not_loaded_into(whole, path):
    model, fresh = (fqt.prepare(network(TORCH), "uint4:axis=out", "int8") for _ in range(2))
    model(x := images(TORCH))
    expected = outputs(TORCH, model, x)
    fqt.save_packed(accelerate.cpu_offload(model, "cpu", preload_module_classes=whole), path)
    assert model[0].weight.is_meta
    assert_same_bits(outputs(TORCH, fqt.load_packed(fresh, path), x), expected)
    with pytest.raises(ValueError, match="before you offload"):
        fqt.load_packed(model, path)
    assert_same_bits(outputs(TORCH, model, x), expected)


@each_framework
@pytest.mark.parametrize("case", ["unsigned", "grouped"])
def test_files_of_the_first_version_load_with_their_quantizers_on(f, case):
    name, folder = stored_models.name_of(f), stored_models.FOLDER
    model = stored_models.build(f, case)
    f.q.load_packed(model, folder / f"{case}.{name}.packed.safetensors")
    with np.load(folder / "outputs.npz") as recorded:
        np.testing.assert_allclose(
            stored_models.evaluate(f, model), recorded[f"{name}.{case}"], 1e-5, 1e-5
        )
    assert model[0].weight_quantizer.enabled and model[3].weight_quantizer.enabled


def test_the_second_version_still_opens():
    """It has weights of n / 8 for n from -6, a frozen input range of 2, and a factor of 3."""
    scheme = "int4:block=4,rounding=toward_zero"
    model = nn.Sequential(nn.Linear(12, 1, bias=False), Stateful(1))
    fqt.load_packed(fqt.prepare(model, scheme, "int8"), FIXTURE)
    weight = reference.fake_quantize(np.arange(-6, 6, dtype=np.float32) / 8, scheme)
    assert_same_bits(TORCH.array(model[0].weight_quantizer(model[0].weight))[0], weight)
    assert model[0].input_quantizer.frozen and model[0].input_quantizer.range.tolist() == [2]
    assert model[1].factor == model[1].graph.to_dense()[0, 0] == 3
