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


class Mixture(nn.Layer):
    def __init__(self):
        super().__init__()
        self.stack = self.create_parameter([3, 4, 2048])
        self.stack.set_value(self.stack * tensor([1, 10, 100])[:, None, None])

    def forward(self, x):
        return paddle.einsum("bti,eio->bteo", x, self.stack)


fqp.register_rule(
    Mixture, lambda _: [fqp.Site.input(), fqp.Site.weight("stack", ("expert", "in", "out"))]
)


@pytest.mark.parametrize("options", [{}, {"weight_observer": "learned"}])
def test_each_expert_keeps_its_scale(options, tmp_path):
    model = prepared(Mixture(), SEQUENCES, weight="int4", **options)
    assert stored_bytes(model, tmp_path, SEQUENCES) < 1.1 * size(model)


class Tied(nn.Layer):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(64, 256), paddle.compat.nn.Linear(256, 64)
        self.head.weight = self.table.weight

    def forward(self, ids):
        return self.head(self.table(ids))


@pytest.mark.parametrize(("include", "each"), [("embedding", 1), ((), 5)])
def test_a_tied_embedding_is_stored_once_in_each_form(include, each, tmp_path):
    model = prepared(Tied(), IDS, include=include)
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


def test_a_cache_in_blocks_is_refused():
    model = prepared(Decoder(), SEQUENCES, include={"kv_cache": "int4:block=2"})
    with pytest.raises(ValueError, match=r"^attention\.key_cache_quantizer: .* cannot be conv"):
        fqp.convert(model)


def test_a_range_that_is_shared_with_a_computed_weight_is_refused():
    model = Gated()
    nn.utils.weight_norm(model.up)
    prepared(model, SEQUENCES, weight="int4", share=[("gate", "up")])
    with pytest.raises(ValueError, match=r"^gate\.weight_quantizer: .* computed on each call"):
        fqp.convert(model)
