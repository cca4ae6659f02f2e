"""A tiny model of each kind of layer that `prepare` covers. All take (batch, 3, 16)."""

import paddle
import torch
from layers.frameworks import PADDLE, TORCH, normal

SIBLINGS = [("q", "k", "v")]


def _classes(f):
    nn, library = f.nn, torch if f is TORCH else paddle
    first = {"batch_first": True} if f is TORCH else {}

    def parameter(layer, *shape):
        return nn.Parameter(torch.empty(shape)) if f is TORCH else layer.create_parameter(shape)

    class Recurrent(f.Layer):
        def __init__(self):
            super().__init__()
            both = {"bidirectional": True} if f is TORCH else {"direction": "bidirect"}
            self.lstm, self.gru = nn.LSTM(16, 8, 2, **first, **both), nn.GRU(16, 16, **first)

        def forward(self, x):
            return self.gru(self.lstm(x)[0])[0]

    class Cells(f.Layer):
        def __init__(self):
            super().__init__()
            self.cell, self.both = nn.GRUCell(16, 16), nn.Bilinear(16, 16, 4)

        def forward(self, x):
            state = self.cell(x[:, 0])
            return self.both(state if f is TORCH else state[0], x[:, 1])

    class Stacked(f.Layer):
        def __init__(self):
            super().__init__()
            self.stack, self.kernel = parameter(self, 16, 3, 32), parameter(self, 32, 8)

        def forward(self, x):
            return library.einsum("bei,ieo->beo", x, self.stack) @ self.kernel

    class Siblings(f.Layer):
        def __init__(self):
            super().__init__()
            self.q, self.k, self.v = (nn.Linear(16, 16) for _ in range(3))

        def forward(self, x):
            return self.q(x) * self.k(x) + self.v(x)

    class Tied(f.Layer):
        def __init__(self):
            super().__init__()
            self.embedding = nn.Embedding(24, 16)
            self.head = (nn if f is TORCH else library.compat.nn).Linear(16, 24)
            self.head.weight = self.embedding.weight

        def forward(self, x):
            return self.head(self.embedding(x.argmax(-1)) + x)

    class Read(Tied):
        def __init__(self):
            super().__init__()
            del self.head

        def forward(self, x):
            return (self.embedding(x.argmax(-1)) + x) @ self.embedding.weight.T

    class Attention(f.Layer):
        def __init__(self):
            super().__init__()
            kind = nn.MultiheadAttention if f is TORCH else nn.MultiHeadAttention
            self.attention = kind(16, 2, **first)

        def forward(self, x):
            y = self.attention(x, x, x)
            return y[0] if f is TORCH else y

    weight = f.q.Site.weight
    sites = [weight("stack", ("in", "expert", "out")), weight("kernel", ("in", "out"))]
    f.q.register_rule(Stacked, lambda _: [f.q.Site.input(), *sites])
    kinds = Recurrent, Cells, Stacked, Siblings, Tied, Read, Attention
    return {each.__name__.lower(): each for each in kinds}


_CLASSES = {f: _classes(f) for f in (TORCH, PADDLE)}
KINDS = list(_CLASSES[TORCH])
_OPTIONS = {
    "siblings": {"share": SIBLINGS},
    "tied": {"include": "embedding"},
    "read": {"include": "embedding"},
}


def plain(f, kind, key=0):
    model = _CLASSES[f][kind]()
    for index, parameter in enumerate(model.parameters()):
        size = 0.1 * (1 + index % 3)
        f.assign(parameter, size * normal(*parameter.shape, key=100 * key + index))
    model.eval()
    return model


def prepared(f, kind, weight, activation=None, key=0, **options):
    """With any observers started."""
    model = f.q.prepare(plain(f, kind, key), weight, activation, **_OPTIONS.get(kind, {}) | options)
    model.train()
    model(batch(f, key + 1))
    model.eval()
    return model


def batch(f, key=0):
    return f.tensor(normal(2, 3, 16, key=key))


def outputs(f, model):
    model.eval()
    return f.array(model(batch(f)))
