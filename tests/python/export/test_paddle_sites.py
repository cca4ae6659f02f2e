"""Every kind of site deploys in Paddle: converted, loaded, and in the predictor."""

import fakequant.paddle as fqp
import numpy as np
import paddle
import pytest
from export.test_paddle_models import assert_deploys, prepared
from paddle import nn
from paddle.static import InputSpec
from paddle_plugin.helpers import assert_same, tensor
from support import varied

SEQUENCES = varied((3, 5, 4))
IDS = np.array([[1, 8, 3], [0, 2, 2]])


@pytest.fixture(autouse=True)
def _seed():
    paddle.seed(0)


def stored_bytes(model, folder, x, spec=None):
    assert_same(fqp.convert(model)(tensor(x)), model.eval()(tensor(x)))
    assert_deploys(model, folder, x, spec=spec)
    return (folder / "model.pdiparams").stat().st_size


def size(model):
    return sum(each.size for each in model.parameters() if each.ndim > 1)


class First(nn.Sequential):
    def forward(self, x):
        return self[0](x)[0]


@pytest.mark.parametrize("build", [lambda: nn.LSTM(4, 64, 2, "bidirect"), lambda: nn.GRU(4, 64)])
def test_recurrent_weights_take_a_byte(build, tmp_path):
    model = prepared(First(build()), SEQUENCES)
    spec = [InputSpec([None, None, 4])]
    assert stored_bytes(model, tmp_path, SEQUENCES, spec) < 1.5 * size(model)


@pytest.mark.parametrize(
    "build", [lambda: nn.RNN(nn.GRUCell(4, 64)), lambda: nn.LSTM(4, 256, proj_size=16)]
)
def test_a_loop_over_a_cell(build, tmp_path):
    """Paddle's default predictor never leaves such a loop, in a float model either."""
    model, x = prepared(First(build()), SEQUENCES).eval(), tensor(SEQUENCES)
    fqp.export(model, tmp_path / "model", [InputSpec([None, None, 4])])
    assert (tmp_path / "model.pdiparams").stat().st_size < 2 * size(model)
    assert_same(paddle.jit.load(str(tmp_path / "model"))(x), model(x))


@pytest.mark.parametrize("proj_size", [0, 2])
def test_an_lstm_keeps_its_items(proj_size):
    lstm = nn.LSTM(4, 3, 2, proj_size=proj_size)
    items = list(lstm)
    prepared(First(lstm), SEQUENCES, outputs="0")
    assert list(lstm) == items and len(lstm) == 2 and lstm[-1] is items[-1]


def test_an_lstm_in_a_static_program():
    twin = nn.LSTM(4, 3)
    values = [nn.initializer.Assign(each.numpy()) for each in twin.parameters()]
    names = "weight_ih_attr", "weight_hh_attr", "bias_ih_attr", "bias_hh_attr"
    attributes = {n: paddle.ParamAttr(initializer=v) for n, v in zip(names, values, strict=True)}
    expected = fqp.prepare(twin, "int3", "int3")(tensor(SEQUENCES))[0].numpy()
    main, startup = paddle.static.Program(), paddle.static.Program()
    paddle.enable_static()
    try:
        with paddle.static.program_guard(main, startup):
            lstm, late = fqp.prepare(nn.LSTM(4, 3, **attributes), "int3", "int3"), nn.GRU(4, 3)
            x = paddle.static.data("x", SEQUENCES.shape)
            y, _ = lstm(x)[0], late(x)
            with pytest.raises(ValueError, match="static program"):
                fqp.prepare(late, "int3")
        executor = paddle.static.Executor()
        executor.run(startup)
        found = executor.run(main, {"x": SEQUENCES}, [y])[0]
    finally:
        paddle.disable_static()
    np.testing.assert_allclose(found, expected, atol=1e-6)


class Mixture(nn.Layer):
    def __init__(self):
        super().__init__()
        self.stack = self.create_parameter([3, 128, 64])
        self.stack.set_value(self.stack * tensor([1, 10, 100])[:, None, None])

    def forward(self, x):
        return paddle.einsum("bti,eio->bteo", x.tile([1, 1, 32]), self.stack)


fqp.register_rule(
    Mixture, lambda _: [fqp.Site.input(), fqp.Site.weight("stack", ("expert", "in", "out"))]
)


@pytest.mark.parametrize("options", [{}, {"weight": "int4", "weight_observer": "learned"}])
def test_each_expert_keeps_its_scale(options, tmp_path):
    model = prepared(Mixture(), SEQUENCES, **options)
    assert stored_bytes(model, tmp_path, SEQUENCES) < 1.1 * size(model)


class Tied(nn.Layer):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(64, 256), paddle.compat.nn.Linear(256, 64)
        self.head.weight = self.table.weight

    def forward(self, ids):
        return self.head(self.table(ids))


class ReadsItsTable(nn.Layer):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(64, 256)

    def forward(self, ids):
        return paddle.matmul(self.table(ids), self.table.weight, transpose_y=True)


@pytest.mark.parametrize(
    ("kind", "include", "each"),
    [(Tied, "embedding", 1), (Tied, (), 5), (ReadsItsTable, "embedding", 1)],
)
def test_a_tied_embedding_is_stored_once_in_each_form(kind, include, each, tmp_path):
    model = prepared(kind(), IDS, include=include)
    assert stored_bytes(model, tmp_path, IDS) // size(model) == each


class Gated(nn.Layer):
    def __init__(self):
        super().__init__()
        self.gate, self.up = nn.Linear(4, 6), nn.Linear(4, 6)
        self.up.weight.set_value(9 * self.up.weight)

    def forward(self, x):
        return self.gate(x) * self.up(3 * x)


@pytest.mark.parametrize("observer", [None, "running_max", "learned"])
def test_siblings_keep_their_shared_ranges(observer, tmp_path):
    options = {"observer": observer, "weight_observer": observer, "share": [("gate", "up")]}
    stored_bytes(prepared(Gated(), SEQUENCES, weight="int4", **options), tmp_path, SEQUENCES)


class Decoder(nn.Layer):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiHeadAttention(4, 2)

    def forward(self, x):
        cache = self.attention.gen_cache(x[:, :3], type=nn.MultiHeadAttention.Cache)
        _, cache = self.attention(x[:, :3], cache=cache)
        return self.attention(x[:, 3:], cache=cache)[0]


@pytest.mark.parametrize("include", ["all", {"kv_cache": "float8_e4m3fn:axis=1"}])
def test_attentions_operands_and_cache(include, tmp_path):
    stored_bytes(prepared(Decoder(), SEQUENCES, include=include), tmp_path, SEQUENCES)


class SelfAttention(nn.Sequential):
    def forward(self, x):
        return self[0](x, x, x)[0]


def test_fused_projections_are_right_on_every_run_of_the_predictor(tmp_path):
    attention = paddle.compat.nn.MultiheadAttention(4, 2, batch_first=True)
    attention.in_proj_bias.set_value(varied((12,)))
    model = prepared(SelfAttention(attention), SEQUENCES)
    engine, x = assert_deploys(model, tmp_path, SEQUENCES), tensor(SEQUENCES)
    first = engine.run([x])[0].numpy()
    for _ in range(4):
        assert_same(engine.run([x])[0], tensor(first))


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"include": {"kv_cache": "int4:block=2"}}, "key_cache"),
        ({"weight": "nf4"}, "q_proj.weight"),
    ],
)
def test_blocks_and_code_books_are_refused(options, name):
    model = prepared(Decoder(), SEQUENCES, **options)
    with pytest.raises(ValueError, match=rf"^attention\.{name}_quantizer: .* cannot be converted"):
        fqp.convert(model)


class Branches(nn.Layer):
    """As PaddleOCR's blocks, which keep their branches once they are merged."""

    def __init__(self):
        super().__init__()
        self.left, self.right = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        return self.merged(x) if hasattr(self, "merged") else self.left(x) + self.right(x)

    def rep(self):
        self.merged = nn.Linear(4, 4)
        self.merged.weight.set_value(self.left.weight + self.right.weight)


def test_merged_branches_are_prepared_calibrated_and_saved(tmp_path):
    model = prepared(nn.Sequential(Branches()), SEQUENCES)
    model[0].rep()
    twin = nn.Linear(4, 4)
    twin.weight.set_value(model[0].merged.weight)
    for each in model, twin:
        fqp.prepare(each, "int4:axis=out", "int4")
    with pytest.warns(UserWarning, match="never reached 0.left"):
        fqp.calibrate(model, [tensor(SEQUENCES)], progress=False)
    fqp.calibrate(twin, [tensor(SEQUENCES)], progress=False)
    assert_same(model.eval()(tensor(2 * SEQUENCES)), twin.eval()(tensor(2 * SEQUENCES)))
    stored_bytes(model, tmp_path, SEQUENCES)


def test_a_range_that_is_shared_with_a_computed_weight_is_refused():
    model = Gated()
    nn.utils.weight_norm(model.up)
    prepared(model, SEQUENCES, weight="int4", share=[("gate", "up")])
    with pytest.raises(ValueError, match=r"^gate\.weight_quantizer: .* computed on each call"):
        fqp.convert(model)
