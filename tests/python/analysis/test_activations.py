"""`analyze` on live models and on each framework's tensors."""

import fakequant as fq
import ml_dtypes
import numpy as np
import pytest
import reference
import torch
from layers.frameworks import Torch, each_framework

RANDOM = np.random.default_rng(0)
BATCHES = [RANDOM.standard_t(3, (n, 8, 3, 3)).astype(np.float32) for n in (2, 5)]


def small_model(f):
    nn = f.nn
    return nn.Sequential(f.Conv(8, 4, 2), nn.Dropout(0.5), nn.Flatten(), nn.Linear(16, 3))


@each_framework
@pytest.mark.parametrize(
    "scheme, on_convolution, on_linear",
    [
        ("int4:axis=in", "int4:axis=1", "int4:axis=1"),
        ("mxfp4:block=4", "mxfp4:block=4,axis=1", "mxfp4:block=4"),
    ],
)
def test_each_layers_input_is_measured_over_all_batches(f, scheme, on_convolution, on_linear):
    model = small_model(f)
    hidden = [f.array(model[0](f.tensor(x))).reshape(len(x), -1) for x in BATCHES]
    analysis = f.q.analyze(model, [(f.tensor(x), "label") for x in BATCHES], scheme, progress=False)
    rows = {row.tensor: row for row in analysis.rows}
    assert rows.keys() == {"0.input", "3.input"}
    for name, inputs, resolved in (
        ("0.input", BATCHES, on_convolution),
        ("3.input", hidden, on_linear),
    ):
        results = [reference.simulate(each, resolved) for each in inputs]
        x = np.concatenate(inputs).astype(np.float64)
        y = np.concatenate([each.output for each in results])
        row = rows[name]
        assert row.snr_db == pytest.approx(10 * np.log10(np.sum(x**2) / np.sum((x - y) ** 2)))
        assert row.clipped == np.mean(~np.concatenate([each.inside for each in results]))
        assert (row.flushed, row.values) == (np.mean(y == 0), x.size)


@each_framework
@pytest.mark.parametrize("scheme", ["int8", "uint4", "uint4:symmetric=true"])
def test_an_input_is_measured_as_prepare_rounds_it(f, scheme):
    # Half of them are at ties, where the arithmetics part.
    x = np.float32([np.arange(-254, 255) / 254 * 0.3])
    layer = f.nn.Linear(x.size, 2)
    (row,) = f.q.analyze(layer, [x], scheme, progress=False).rows
    y = f.array(f.q.prepare(layer, None, scheme, observer="dynamic").input_quantizer(f.tensor(x)))
    x = x.astype(np.float64)
    assert row.snr_db == pytest.approx(10 * np.log10(np.sum(x**2) / np.sum((x - y) ** 2)), abs=1e-9)
    assert row.scheme == scheme


@each_framework
def test_the_model_is_left_as_it_was_even_after_an_error(f, tmp_path):
    model = f.q.prepare(small_model(f), "int8", "int8")
    model(f.tensor(BATCHES[0]))
    model[0].eval()
    before = {name: f.array(each) for name, each in model.state_dict().items()}
    f.q.analyze(model, BATCHES, "int4", progress=False).save_report(tmp_path / "r.html")
    with pytest.raises(TypeError, match="a batch must be"):
        f.q.analyze(model, [BATCHES[1], None], "int4", progress=False)
    assert [layer.training for layer in model.children()] == [False, True, True, True]
    assert not any(layer._forward_pre_hooks for layer in model.children())
    assert all(np.array_equal(f.array(v), before[k]) for k, v in model.state_dict().items())
    assert (tmp_path / "r.html").read_text("utf-8").count("<figure>") == 2


@each_framework
def test_layers_that_do_not_run_or_do_not_fit_are_listed(f):
    def forward(model, batch):
        model[3](**{"input": f.tensor(batch)})

    analysis = f.q.analyze(
        small_model(f), [np.ones((2, 16))], ["int8", "int8:axis=2"], forward=forward, progress=False
    )
    assert [(row.tensor, row.scheme) for row in analysis.rows] == [("3.input", "int8")]
    skipped = [(each.tensor, each.scheme, each.reason[:10]) for each in analysis.skipped]
    assert skipped == [("0.input", None, "not called"), ("3.input", "int8:axis=2", "axis must ")]
    with pytest.raises(ValueError, match="no linear or convolution layer"):
        f.q.analyze(f.nn.ReLU(), BATCHES, "int8")


@each_framework
def test_a_batch_with_no_finite_value_is_counted(f, tmp_path):
    x = BATCHES[0].reshape(-1, 8)
    analysis = f.q.analyze(f.nn.Linear(8, 2), [x * np.nan, x, x * np.inf], "int4", progress=False)
    (row,) = analysis.rows
    assert (row.values, row.non_finite) == (3 * x.size, 2 * x.size)
    assert row.snr_db == pytest.approx(fq.analyze({"x": x}, "int4").rows[0].snr_db)
    analysis.save_report(tmp_path / "r.html")
    assert f"({2 * x.size} NaN or inf left out)" in (tmp_path / "r.html").read_text("utf-8")


@each_framework
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float8_e4m3fn"])
def test_a_frameworks_tensors_give_numpys_figures(f, dtype):
    x = BATCHES[1].reshape(5, -1).astype(getattr(ml_dtypes, dtype, dtype))
    tensor = f.tensor(x.T, grad=True, dtype=dtype).T
    assert fq.analyze({"x": tensor}, "mxfp4").rows == fq.analyze({"x": x}, "mxfp4").rows


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_a_padded_batch_in_torchs_encoder():
    model = torch.nn.TransformerEncoder(torch.nn.TransformerEncoderLayer(8, 2, batch_first=True), 1)
    padding = torch.tensor([[False, False, True], [False, False, False]])
    batch = {"src": torch.randn(2, 3, 8), "src_key_padding_mask": padding}
    rows = Torch.q.analyze(model, [batch], "int8", progress=False).rows
    assert {row.tensor: row.values for row in rows} == {
        "layers.0.linear1.input": 5 * 8,
        "layers.0.linear2.input": 5 * 2048,
    }
