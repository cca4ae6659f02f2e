"""What each method of `optimize` gains, in both frameworks, and what it leaves behind."""

import copy

import fakequant as fq
import numpy as np
import pytest
import reference
from algorithms.small_models import WIDTH, blocks, error, filled, optimized, result, rows
from layers.frameworks import PADDLE, TORCH, each_framework, normal, state_of

SCHEMES = ["int4:block=16", "uint3:block=8", "q4_0", "mxfp4", "nvfp4", "nf4", "int3:axis=out"]
ALL = ["smooth", "awq", "rotate", "scales", "gptq"]


def gain(f, build, scheme, methods, data, fresh, **options):
    """The error on fresh batches, as a share of rounding's."""
    plain, model = build(), f.q.prepare(build(), scheme, **options)
    before = error(f, model, plain, fresh)
    report = optimized(f, model, data, methods)
    assert report.replayed
    return error(f, model, plain, fresh) / before


@pytest.mark.parametrize("scheme", SCHEMES)
def test_the_default_loses_far_less_than_rounding_and_alike_in_both_frameworks(scheme):
    shares = [
        gain(f, lambda f=f: blocks(f), scheme, None, rows(f, 8), rows(f, 2, key=50))
        for f in (TORCH, PADDLE)
    ]
    assert shares[0] < 0.3
    assert shares[1] == pytest.approx(shares[0], rel=0.2)


@each_framework
@pytest.mark.parametrize(
    ("methods", "most"),
    [("scales", 0.8), ("awq", 0.8), ("gptq", 0.4), (" GPTQ, scales", 0.3), (ALL, 0.3)],
)
def test_each_method_gains(f, methods, most):
    data, fresh = rows(f), rows(f, 2, key=50)
    assert gain(f, lambda: blocks(f), "int4:block=16", methods, data, fresh) < most


@each_framework
@pytest.mark.parametrize("methods", ["smooth", "rotate", None])
def test_outliers_in_rounded_inputs_cost_less(f, methods):
    options = {"activation": "int4:block=-1"}
    data, fresh = rows(f), rows(f, 2, key=50)
    assert gain(f, lambda: blocks(f), "int8:axis=out", methods, data, fresh, **options) < 0.6


@each_framework
def test_gptq_gives_the_codes_of_the_papers_update_by_the_inverse_hessian(f):
    layer, data = f.q.prepare(filled(f, f.nn.Linear(WIDTH, 24)), "int4:block=8"), rows(f)
    as_rows = (lambda w: w) if f is TORCH else np.transpose
    weight = as_rows(f.array(layer.weight)).astype(np.float64)
    scale = reference.simulate(weight.astype(np.float32), "int4:block=8").scale.repeat(8, 1)
    x = np.concatenate([f.array(each) for each in data]).astype(np.float64)
    hessian = x.T @ x
    energy = np.diag(hessian)
    hessian += np.diag((0.005 + 2.5 * WIDTH / len(x)) * (0.3 * energy + 0.7 * np.median(energy)))
    inverse, codes = np.linalg.inv(hessian), np.empty_like(weight)
    for at in np.argsort(-energy):
        codes[:, at] = np.rint(weight[:, at] / scale[:, at]).clip(-8, 7)
        missed = weight[:, at] - codes[:, at] * scale[:, at]
        weight -= np.outer(missed, inverse[at]) / inverse[at, at]
        inverse -= np.outer(inverse[:, at], inverse[at]) / inverse[at, at]
    optimized(f, layer, data, "gptq")
    np.testing.assert_allclose(as_rows(f.array(layer.weight)), codes * scale, rtol=1e-6)


@each_framework
def test_a_later_layer_makes_up_for_an_earlier_one(f):
    """With 16 bits it has no error of its own, so only the refit can lower that of the model."""

    def build():
        return filled(f, f.nn.Sequential(f.nn.Linear(WIDTH, 96), f.nn.Linear(96, 8)))

    data, fresh = rows(f, 16), rows(f, 2, key=50)
    errors = []
    for options in {"exclude": "1"}, {"overrides": {"1": {"weight": "int16:axis=out"}}}:
        model = f.q.prepare(build(), "int2:axis=out", **options)
        optimized(f, model, data, "gptq")
        errors.append(error(f, model, build(), fresh))
    assert errors[1] < 0.5 * errors[0]


@each_framework
def test_the_refit_before_a_skip_is_weighted_least_squares(f):
    """It is wide enough for several strips and panels, and its bias is not to be refitted."""

    class Block(f.Layer):
        def __init__(self):
            super().__init__()
            self.up, self.down = f.nn.Linear(WIDTH, 400), f.nn.Linear(400, WIDTH)

        def forward(self, x):
            return x + self.down(self.up(x).tanh())

    def build():
        return filled(f, f.nn.Sequential(Block(), f.nn.LayerNorm(WIDTH)))

    plain, data = build()[0], rows(f)
    model = f.q.prepare(build(), "int3:axis=out", overrides={"0.down": {"weight": "int16"}})
    optimized(f, model, data, "gptq")
    as_rows = (lambda w: w) if f is TORCH else np.transpose
    weight, hessian, pull = as_rows(f.array(plain.down.weight)).astype(np.float64), 0, 0
    for batch in data:
        ours, theirs = (np.tanh(result(f, each.up, batch)) for each in (model[0], plain))
        sizes = np.square(result(f, plain, batch)).mean(1, keepdims=True)
        weighted = (ours / (sizes + 1e-4 * np.median(sizes))).astype(np.float64)
        hessian, pull = hessian + weighted.T @ ours, pull + weighted.T @ (theirs - ours) @ weight.T
    energy = np.diag(hessian)
    hessian += np.diag((0.005 + 2.5 * 400 / 512) * (0.3 * energy + 0.7 * np.median(energy)))
    change = np.linalg.solve(hessian, pull).T
    found = as_rows(f.array(model[0].down.weight)) - weight
    assert np.linalg.norm(found - change) < 0.01 * np.linalg.norm(change)


@each_framework
@pytest.mark.parametrize("method", ["awq", "smooth"])
def test_folds_are_found_by_what_runs_and_keep_the_float_result(f, method):
    model, x = f.q.prepare(blocks(f), "int4:block=16", "int4:block=-1"), rows(f, 1, key=9)[0]
    folded = optimized(f, model, rows(f), method).folded
    sources = {"gate": "norm", "up": "norm", "down": "up"}
    assert folded == {f"{n}.{k}": f"{n}.{v}.weight" for n in (0, 1) for k, v in sources.items()}
    f.q.enable_quantization(model, False)
    np.testing.assert_allclose(result(f, model, x), result(f, blocks(f), x), atol=1e-4)


@each_framework
def test_nothing_is_folded_into_a_norm_that_a_skip_reads_too(f):
    class After(f.Layer):
        def __init__(self):
            super().__init__()
            self.norm, self.fc = f.nn.LayerNorm(WIDTH), f.nn.Linear(WIDTH, WIDTH)

        def forward(self, x):
            x = self.norm(x)
            return x + self.fc(x)

    model = f.q.prepare(filled(f, After()), "int4:block=16")
    assert optimized(f, model, rows(f), "awq").folded == {}
    assert np.array_equal(f.array(model.norm.weight), f.array(filled(f, After()).norm.weight))


@each_framework
def test_a_range_follows_the_inputs_that_a_fold_has_scaled(f):
    model, data = f.q.prepare(blocks(f, 1), "int8:axis=out", "int8"), rows(f)
    f.q.calibrate(model, data, progress=False)
    assert optimized(f, model, data, "smooth").folded
    largest = max(np.abs(f.array(model[0].norm(x))).max() for x in data)
    np.testing.assert_allclose(f.array(model[0].up.input_quantizer.range), [largest], rtol=1e-6)


@each_framework
@pytest.mark.parametrize("kind", ["strided", "grouped", "depthwise", "transposed"])
@pytest.mark.parametrize("scheme", ["int3:axis=out", "int3:block=8", "int3"])
def test_convolutions(f, kind, scheme):
    def build():
        middle = {
            "strided": lambda: f.Conv(8, 12, 3, stride=2, padding=1, padding_mode="reflect"),
            "grouped": lambda: f.Conv(8, 12, 3, groups=2, dilation=2),
            "depthwise": lambda: f.Conv(8, 8, 3, groups=8),
            "transposed": lambda: f.Transposed(8, 12, 3, groups=2),
        }
        return filled(f, f.nn.Sequential(f.Conv(3, 8, 1), f.nn.ReLU(), middle[kind]()))

    smooth = [normal(4, 3, 12, 12, key=key).cumsum(2).cumsum(3) / 8 for key in range(5)]
    *data, fresh = map(f.tensor, smooth)
    assert gain(f, build, scheme, ["awq", "scales", "gptq"], data, [fresh], exclude="0") < 0.4


@each_framework
def test_without_data_scales_are_searched_and_the_weights_stay(f):
    layer = f.q.prepare(filled(f, f.nn.Linear(WIDTH, 24)), "uint4:block=16")
    weight = f.array(layer.weight)
    before = np.square(f.array(layer.weight_quantizer(layer.weight)) - weight).sum()
    assert optimized(f, layer).methods == ("scales",)
    assert np.array_equal(f.array(layer.weight), weight)
    assert np.square(f.array(layer.weight_quantizer(layer.weight)) - weight).sum() < 0.85 * before


@each_framework
@pytest.mark.parametrize(
    ("scheme", "methods", "dtype"),
    [("nvfp4", None, "float32"), ("q4_0", ALL, "float32"), ("uint4:block=16", ALL, "float64")],
)
def test_checkpoints_packed_files_and_training_keep_the_result(f, scheme, methods, dtype, tmp_path):
    def build():
        model = blocks(f)
        model.to(dtype=getattr(f.tensor([0], dtype=dtype), "dtype"))  # noqa: B009
        return f.q.prepare(model, scheme, "mxfp8", share=[("*.gate", "*.up")] * (not methods))

    model, data = build(), [f.tensor(f.array(each), dtype=dtype) for each in rows(f)]
    optimized(f, model, data, methods)
    expected = result(f, model, data[0])
    f.reload(model, twin := build(), tmp_path / "state")
    f.q.save_packed(model, tmp_path / "packed")
    for each in twin, f.q.load_packed(build(), tmp_path / "packed"), copy.deepcopy(model):
        assert np.array_equal(result(f, each, data[0]), expected)
    assert "forward" not in {name for _, each in model.named_children() for name in vars(each)}

    pins = {key: each for key, each in state_of(f, model).items() if "pinned" in key}
    model.train()
    (model(data[0]) ** 2).mean().backward()
    f.sgd(model.parameters(), 1e-3).step()
    assert not np.array_equal(result(f, model, data[0]), expected)
    assert pins
    assert pins.items() <= state_of(f, model).items()


@each_framework
def test_shared_scales_stay_shared(f):
    for scheme, field in ("nvfp4", "tensor_scale"), ("uint4", "scale"):
        model = f.q.prepare(blocks(f, 1), scheme, share=[("*.gate", "*.up")])
        optimized(f, model, rows(f), ALL)
        gate, up = (state_of(f, each.weight_quantizer) for each in (model[0].gate, model[0].up))
        assert gate[f"pinned_{field}"] == up[f"pinned_{field}"]


@each_framework
def test_a_second_call_moves_nothing(f):
    model, data = f.q.prepare(blocks(f), "q4_0"), rows(f)
    optimized(f, model, data)
    expected = result(f, model, data[0])
    optimized(f, model, data, ["scales", "gptq"])
    assert np.array_equal(result(f, model, data[0]), expected)


@each_framework
def test_rotation_is_that_of_an_engine_with_and_without_gradients(f, tmp_path):
    from scipy.linalg import hadamard

    def build():
        return filled(f, f.nn.Linear(192, 8))

    layer, x = f.q.prepare(build(), "int4:block=32", "mxfp4"), normal(5, 192)
    optimized(f, layer, methods="rotate")
    matrix = np.kron(np.eye(3), hadamard(64) / 8)
    weight = f.array(layer.weight) if f is TORCH else f.array(layer.weight).T
    operands = (x, "mxfp4"), (weight, "int4:block=32")
    left, right = (reference.fake_quantize(np.float32(e @ matrix), s) for e, s in operands)
    plain = result(f, layer, f.tensor(x))
    np.testing.assert_allclose(plain, left @ right.T + f.array(layer.bias), atol=1e-5)

    y = layer(tracked := f.tensor(x, grad=True))
    assert np.array_equal(f.array(y), plain)
    y.sum().backward()
    np.testing.assert_allclose(f.array(tracked.grad)[0], right.sum(0) @ matrix, atol=1e-5)

    f.q.save_packed(only := f.q.prepare(build(), "int4:block=32"), tmp_path / "before")
    optimized(f, only, methods="rotate")
    f.q.save_packed(only, tmp_path / "after")
    expected = result(f, only, f.tensor(x))
    for each in f.q.load_packed(build(), tmp_path / "after"), f.q.unprepare(only, rounded=True):
        assert np.array_equal(result(f, each, f.tensor(x)), expected)
    assert fq.load_packed(tmp_path / "after")["weight"].scheme.block == 32
