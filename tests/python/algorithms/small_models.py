"""Models for the tests of `optimize`, with the same weights in both frameworks."""

import numpy as np
from layers.frameworks import PADDLE, normal

WIDTH = 32


def filled(f, model):
    for key, (name, parameter) in enumerate(model.named_parameters()):
        shape = list(parameter.shape)
        flips = f is PADDLE and len(shape) == 2
        values = normal(*(shape[::-1] if flips else shape), key=key)
        if len(shape) == 1:
            values = 0.2 * values + name.endswith("weight")
        else:
            values /= np.sqrt(values[0].size)
        f.assign(parameter, values.T if flips else values)
    model.eval()
    return model


def blocks(f, count=2):
    """A gated feed-forward network with skips."""
    nn = f.nn

    class Block(f.Layer):
        def __init__(self):
            super().__init__()
            self.norm, self.act = nn.LayerNorm(WIDTH), nn.GELU()
            self.gate, self.up = nn.Linear(WIDTH, 64), nn.Linear(WIDTH, 64)
            self.down = nn.Linear(64, WIDTH)

        def forward(self, x):
            y = self.norm(x)
            return x + self.down(self.act(self.gate(y)) * self.up(y))

    return filled(f, nn.Sequential(*(Block() for _ in range(count))))


def rows(f, count=4, key=0, length=128, width=WIDTH):
    """Batches whose channels are correlated, and of which a few are large."""
    mixing = normal(width, width, key=99) * 0.8 ** np.arange(width)[:, None]
    sizes = np.where(np.arange(width) % 13 == 1, 12, 1)
    return [f.tensor(normal(length, width, key=key + n) @ mixing * sizes) for n in range(count)]


def result(f, model, x):
    model.eval()
    return f.array(model(x))


def error(f, model, plain, batches):
    return sum(np.square(result(f, model, x) - result(f, plain, x)).sum() for x in batches)


def optimized(f, model, *args, **options):
    return f.q.optimize(model, *args, progress=False, **options)
