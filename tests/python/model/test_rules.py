"""The layers that have rules beside linear and convolution ones, and users' own rules."""

import copy
import pickle

import fakequant as fq
import numpy as np
import paddle
import pytest
import torch
from layers.frameworks import PADDLE, TORCH, each_framework, normal
from support import assert_same_bits

BLOCKS, ROWS = "int4:block=4", "int4:arithmetic=reciprocal"


def with_rounded(f, layer, rounding, chosen=lambda name: "weight" in name):
    twin = copy.deepcopy(layer)
    for name, parameter in twin.named_parameters():
        if chosen(name):
            f.assign(parameter, rounding(f.array(parameter)))
    return twin


def first(y):
    return y[0] if isinstance(y, tuple) else y


def recurrent(f, kind):
    both = {"bidirectional": True} if f is TORCH else {"direction": "bidirect"}
    if kind.endswith("Cell"):
        return getattr(f.nn, kind)(8, 4), normal(2, 8)
    simple = "RNN" if f is TORCH else "SimpleRNN"
    return getattr(f.nn, simple if kind == "RNN" else kind)(8, 4, 2, **both), normal(2, 3, 8)


@each_framework
@pytest.mark.parametrize("kind", ["LSTM", "GRU", "RNN", "LSTMCell", "GRUCell"])
def test_a_recurrent_layer_computes_and_trains_with_rounded_weights(f, kind):
    f.seed(0)
    (layer, x), _ = recurrent(f, kind), f.seed(0)
    twin = recurrent(f, kind)[0]
    for name, parameter in twin.named_parameters():
        if "weight" in name:
            f.assign(parameter, fq.fake_quantize(f.array(parameter), BLOCKS))
    f.q.prepare(layer, BLOCKS, BLOCKS)
    y, expected = first(layer(f.tensor(x))), first(twin(f.tensor(fq.fake_quantize(x, BLOCKS))))
    assert_same_bits(f.array(y), f.array(expected))
    y.sum().backward()
    expected.sum().backward()
    for ours, theirs in zip(layer.parameters(), twin.parameters(), strict=True):
        np.testing.assert_allclose(f.array(ours.grad), f.array(theirs.grad), 1e-5, 1e-6)
    summary = f.q.summary(layer)
    weights = sum(f.array(p).size for name, p in layer.named_parameters() if "weight" in name)
    assert (summary.left, summary.rounded) == ({}, weights)
    f.q.unprepare(layer)
    assert (f.array(first(layer(f.tensor(x)))) != f.array(first(twin(f.tensor(x))))).any()


@each_framework
def test_an_lstms_projection_is_rounded(f):
    layer, x = f.nn.LSTM(8, 8, proj_size=4), f.tensor(normal(2, 3, 8))
    twin = with_rounded(f, layer, lambda w: fq.fake_quantize(w, ROWS))
    f.q.prepare(layer, ROWS)
    assert_same_bits(f.array(layer(x)[0]), f.array(twin(x)[0]))
    assert f.q.summary(layer).left == {}


def test_a_packed_sequence_is_rounded_and_the_layer_can_be_copied_after_a_call():
    layer, x = torch.nn.GRU(8, 4), torch.tensor(normal(3, 2, 8))
    twin = with_rounded(TORCH, layer, lambda w: fq.fake_quantize(w, BLOCKS))
    TORCH.q.prepare(layer, BLOCKS, BLOCKS)
    pack = torch.nn.utils.rnn.pack_padded_sequence
    expected = twin(pack(fq.fake_quantize(x, BLOCKS), [3, 2]))[1]
    for _ in range(2):
        assert torch.equal(layer(pack(x, [3, 2]))[1], expected)
        layer = pickle.loads(pickle.dumps(copy.deepcopy(layer)))


@each_framework
def test_a_bilinear_layer_rounds_both_inputs(f):
    layer, a, b = f.nn.Bilinear(4, 2, 3), normal(5, 4), normal(5, 2, key=1)
    rounding = lambda w: fq.fake_quantize(w.reshape(3, 8), BLOCKS).reshape(w.shape)  # noqa: E731
    twin = with_rounded(f, layer, rounding)
    expected = twin(*(f.tensor(fq.fake_quantize(each, BLOCKS)) for each in (a, b)))
    y = f.q.prepare(layer, BLOCKS, BLOCKS)(f.tensor(a), f.tensor(b))
    assert_same_bits(f.array(y), f.array(expected))


def parameter(f, values):
    if f is TORCH:
        return torch.nn.Parameter(f.tensor(values))
    made = paddle.create_parameter(values.shape, "float32")
    f.assign(made, values)
    return made


def tied(f, how):
    class Head(f.Layer):
        def __init__(self, table):
            super().__init__()
            self.table = table

        def forward(self, x):
            return x @ self.table.T

    class Body(f.Layer):
        def __init__(self):
            super().__init__()
            self.tokens = f.nn.Embedding(6, 8)

        def forward(self, ids):
            return self.tokens(ids).tanh()

    class Model(f.Layer):
        def __init__(self):
            super().__init__()
            self.body = Body()
            if how == "linear":
                self.head = (torch.nn if f is TORCH else paddle.compat.nn).Linear(8, 6, bias=False)
                self.head.weight = self.body.tokens.weight
            elif how == "own":
                self.head = Head(self.body.tokens.weight)

    class Called(Model):
        def forward(self, ids):
            return self.head(self.body(ids))

    class Read(Model):
        def forward(self, ids):
            return self.body(ids) @ self.body.tokens.weight.T

    model = Read() if how == "read" else Called()
    f.assign(model.body.tokens.weight, normal(6, 8))
    return model, f.tensor([[0, 5, 2]], dtype="int64")


@each_framework
@pytest.mark.parametrize("how", ["linear", "own", "read"])
def test_a_tied_head_sees_the_rounded_embedding(f, how):
    (model, ids), twin = tied(f, how), tied(f, how)[0]
    f.assign(twin.body.tokens.weight, fq.fake_quantize(normal(6, 8), f"{ROWS},axis=0"))
    f.q.prepare(model, f"{ROWS},axis=out", include="embedding")
    assert_same_bits(f.array(model(ids)), f.array(twin(ids)))
    summary = f.q.summary(model)
    assert (summary.left, summary.parameters, summary.rounded_share) == ({}, 48, 1)
    f.q.unprepare(model)
    assert_same_bits(f.array(model(ids)), f.array(tied(f, how)[0](ids)))


@each_framework
def test_a_tied_weight_that_is_also_used_in_float_does_not_count_as_rounded(f):
    summary = f.q.summary(f.q.prepare(tied(f, "linear")[0], "int4"))
    assert list(summary.left) == ["body.tokens.weight"]
    assert "Rounded: 0.0% of 48 parameters" in str(summary)


@each_framework
def test_the_learned_ranges_of_a_tied_weight_stay_equal(f):
    model, ids = tied(f, "linear")
    f.q.prepare(model, "int3:axis=out", weight_observer="learned", include=["embedding"])
    optimizer = f.sgd(model.parameters(), 0.01)
    for _ in range(3):
        f.clear(optimizer)
        model(ids).square().mean().backward()
        optimizer.step()
    ours, theirs = (
        f.array(each.weight_quantizer.range) for each in (model.body.tokens, model.head)
    )
    np.testing.assert_allclose(ours, theirs, 1e-6)
    assert np.abs(ours - np.abs(f.array(model.head.weight)).max(1)).max() > 1e-3


@each_framework
@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"include": "embeddings"}, ValueError, "include takes embedding, attention"),
        ({"include": 3}, TypeError, "include must be"),
        ({"include": "kv_cache"}, ValueError, "needs a scheme"),
        ({"include": {"kv_cache": "int8"}}, ValueError, "kv_cache.* no layer"),
        ({"include": "embedding", "exclude": "body"}, ValueError, "embedding.* no layer"),
    ],
)
def test_an_include_that_would_do_nothing_is_refused(f, options, error, message):
    model = tied(f, "linear")[0]
    with pytest.raises(error, match=message):
        f.q.prepare(model, "int8", **options)
    assert not f.q.summary(model).quantized


@each_framework
def test_an_embedding_can_have_a_scheme_of_its_own(f):
    model = f.q.prepare(tied(f, "linear")[0], BLOCKS, include={"embedding": "int8:block=8"})
    quantized = f.q.summary(model).quantized
    assert [text[:4] for text in quantized.values()] == ["int8", "int4"]


def own_layer(f, shape, *sites):
    class Own(f.Layer):
        def __init__(self):
            super().__init__()
            self.kernel = parameter(f, normal(*shape) * np.arange(1, 1 + shape[-1]))
            self.calls = 0

        def forward(self, scale, x):
            self.calls += 1
            return scale * self.product(x)

        def product(self, x):
            return x @ self.kernel

    f.q.register_rule(Own, lambda layer: sites)
    return Own()


@each_framework
def test_a_users_rule_covers_a_layer(f):
    Site = f.q.Site
    layer = own_layer(f, (8, 3), Site.input(1), Site.weight("kernel", ("in", "out")))
    kernel, x = layer.kernel, normal(2, 8)
    rounded = fq.fake_quantize(f.array(kernel), f"{BLOCKS},axis=0")
    expected = f.array(2 * (f.tensor(fq.fake_quantize(x, BLOCKS)) @ f.tensor(rounded)))
    f.q.prepare(layer, BLOCKS, BLOCKS)
    assert_same_bits(f.array(layer(2, f.tensor(x))), expected)
    assert_same_bits(f.array(layer(x=f.tensor(x), scale=2)), expected)
    assert layer.kernel is kernel and layer.calls == 2
    assert list(f.q.summary(layer).quantized) == ["input_1", "kernel"]


@each_framework
@pytest.mark.parametrize(
    ("site", "message"),
    [
        (lambda Site: Site.weight("other", ("in", "out")), "'other', which it lacks"),
        (lambda Site: Site.weight("kernel", ("expert", "in", "out")), "more axes"),
        (lambda Site: "kernel", "must give a list of Site"),
    ],
)
def test_a_bad_rule_is_refused_by_the_layers_name(f, site, message):
    model = f.nn.Sequential(f.nn.Linear(2, 2), own_layer(f, (8, 3), site(f.q.Site)))
    with pytest.raises(ValueError, match=f"cannot prepare 1: .*{message}"):
        f.q.prepare(model, "int8")
    assert not f.q.summary(model).quantized


@each_framework
@pytest.mark.parametrize("observer", ["dynamic", "running_max"])
@pytest.mark.parametrize(
    ("scheme", "each"),
    [
        (ROWS, ROWS),
        (f"{ROWS},axis=out", f"{ROWS},axis=1"),
        (f"{ROWS},axis=in", f"{ROWS},axis=0"),
        ("uint4:block=4", "uint4:block=4,axis=0,symmetric=false"),
        ("float8_e4m3fn:block=(4,2)", "float8_e4m3fn:block=(4,2)"),
        ("nvfp4", "nvfp4:axis=0"),
    ],
)
def test_each_expert_has_scales_of_its_own(f, scheme, each, observer):
    layer = own_layer(f, (3, 18, 5), f.q.Site.weight("kernel", ("expert", "in", "out")))
    kernel = f.array(layer.kernel) * np.float32([1, 7, 100])[:, None, None]
    f.assign(layer.kernel, kernel)
    rounded = np.stack([fq.fake_quantize(expert, each) for expert in kernel])
    f.q.prepare(layer, scheme, weight_observer=observer)
    assert_same_bits(f.array(layer(1, f.tensor(np.eye(18)))) + 0, rounded + 0)
    assert f.q.summary(layer).rounded_share == 1


@each_framework
def test_the_same_call_prepares_a_layer_that_has_appeared(f):
    model = f.q.prepare(f.nn.Sequential(f.nn.Linear(8, 8)), BLOCKS, "int8", outputs="0")
    x = f.tensor(normal(2, 8))
    model(x)
    old, seen = model[0].input_quantizer, f.array(model[0].input_quantizer.range)
    model.append(f.nn.Linear(8, 2))
    assert list(f.q.summary(model).left) == ["1.weight"]
    with pytest.raises(ValueError, match="0 is prepared already"):
        f.q.prepare(model, "int8", "int8")
    f.q.prepare(model, BLOCKS, "int8", outputs=["0", "1"])
    assert model[0].input_quantizer is old and f.array(old.range) == seen
    model(x)
    assert len(f.q.summary(model).quantized) == 6
    with pytest.raises(ValueError, match="prepared already"):
        f.q.prepare(model, BLOCKS, "int8")


@each_framework
def test_a_layer_that_has_appeared_in_evaluation_learns_no_range_from_test_data(f):
    model = f.q.prepare(f.nn.Sequential(f.nn.Linear(8, 8)), None, "int8")
    model.eval()
    model.append(f.nn.Linear(8, 2))
    f.q.prepare(model, None, "int8")(f.tensor(normal(2, 8)))
    assert not f.array(model[1].input_quantizer.count).any()


@pytest.mark.parametrize("full_graph", [True, False])
def test_paddles_static_graphs_round_the_same(full_graph):
    class Model(paddle.nn.Layer):
        def __init__(self):
            super().__init__()
            self.text = tied(PADDLE, "read")[0]
            self.gru = paddle.nn.GRU(6, 8)
            self.own = own_layer(PADDLE, (2, 8, 3), PADDLE.q.Site.weight("kernel", axes))

        def forward(self, ids):
            return self.own(1.0, self.gru(self.text(ids))[0])

    axes = ("expert", "in", "out")
    model, ids = PADDLE.q.prepare(Model(), BLOCKS, include="all"), tied(PADDLE, "read")[1]
    expected = model(ids).numpy()
    y = paddle.jit.to_static(model, full_graph=full_graph)(ids)
    np.testing.assert_allclose(y.numpy(), expected, 1e-5, 1e-5)
    y.sum().backward()
    assert model.gru.weight_ih_l0.grad.abs().sum() > 0


def subclass(f, how):
    functional = f.nn.functional

    class Cast(f.nn.Linear):
        def forward(self, x):
            return functional.linear(x.to(self.weight.dtype), self.weight, self.bias)

    class Squashed(f.nn.Linear):
        def forward(self, x):
            return super().forward(x.tanh())

    class Masked(f.nn.Linear):
        def forward(self, x):
            return functional.linear(x, self.weight * (self.weight > 0).to(x.dtype), self.bias)

    return {"all": Cast, "weight": Squashed, "nothing": Masked}[how](8, 4)


@each_framework
@pytest.mark.parametrize("how", ["all", "weight", "nothing"])
def test_a_subclass_is_rounded_as_far_as_its_forward_shows(f, how):
    layer, x = subclass(f, how), normal(3, 8)
    rounded = lambda values: fq.fake_quantize(values, ROWS)  # noqa: E731
    twin = with_rounded(f, layer, np.copy if how == "nothing" else rounded)
    expected = twin(f.tensor(rounded(x) if how == "all" else x))
    model = f.q.prepare(f.nn.Sequential(layer, f.nn.Linear(4, 4)), ROWS, ROWS, observer="dynamic")
    assert_same_bits(f.array(layer(f.tensor(x))), f.array(expected))
    model(f.tensor(x))
    left = {"all": [], "weight": ["0.input"], "nothing": ["0.weight"]}[how]
    assert list(f.q.summary(model).left) == left


@each_framework
def test_a_subclass_that_sums_over_another_axis_stays_in_float(f):
    class Plain(f.nn.Linear):
        def forward(self, x):
            return x @ self.weight

    class Transposed(f.nn.Linear):
        def forward(self, x):
            return x @ self.weight.T.to(x.dtype)

    class Flagged(paddle.nn.Linear):
        def forward(self, x):
            return paddle.matmul(x, self.weight, transpose_y=True)

    class Upward(torch.nn.Conv1d):
        def forward(self, x):
            return torch.nn.functional.conv_transpose1d(x, self.weight)

    last = Upward(4, 4, 1) if f is TORCH else Flagged(4, 4)
    model = f.q.prepare(f.nn.Sequential(Plain(4, 4), Transposed(4, 4), last), BLOCKS)
    assert list(f.q.summary(model).quantized) == ["1.weight" if f is TORCH else "0.weight"]


def test_a_subclass_that_changes_its_weight_in_its_own_product_stays_in_float():
    class Standardized(torch.nn.Conv1d):
        def forward(self, x):
            return self._conv_forward(x.float(), self.weight, self.bias)

        def _conv_forward(self, x, weight, bias):
            return torch.nn.functional.conv1d(x, weight / weight.std(), bias)

    model = TORCH.q.prepare(torch.nn.Sequential(Standardized(4, 4, 1), torch.nn.Linear(4, 4)), ROWS)
    assert list(TORCH.q.summary(model).left) == ["0.weight"]


@each_framework
def test_a_weight_that_is_also_read_in_float_does_not_count_as_rounded(f):
    class Autoencoder(f.Layer):
        def __init__(self):
            super().__init__()
            self.encoder = f.nn.Linear(8, 8)

        def forward(self, x):
            return self.encoder(x) @ self.encoder.weight

    summary = f.q.summary(f.q.prepare(Autoencoder(), ROWS))
    assert summary.left == {"encoder.weight": "Autoencoder also reads it, in float"}
    assert summary.rounded == 0
