"""`optimize` on data and models that are not what it hopes for."""

import copy

import numpy as np
import pytest
from algorithms.small_models import WIDTH, blocks, error, filled, optimized, result, rows
from layers.frameworks import each_framework, normal, state_of


def layers_of(f, model):
    """By layer, its entries."""
    found = {}
    for key, values in state_of(f, model).items():
        found.setdefault(".".join(key.split(".")[:2]), {})[key] = values
    return found


@each_framework
@pytest.mark.parametrize("kind", ["dead", "copies", "one row", "zeros", "huge", "tiny"])
def test_dead_channels_and_singular_hessians(f, kind):
    x = f.array(rows(f, 1)[0])
    x = {
        "dead": x * (np.arange(WIDTH) % 3 > 0),
        "copies": x[:, :1].repeat(WIDTH, 1),
        "one row": x[:1],
        "zeros": 0 * x,
        "huge": 1e12 * x,
        "tiny": 1e-12 * x,
    }[kind]
    plain = filled(f, f.nn.Sequential(f.nn.Linear(WIDTH, 16), f.nn.ReLU(), f.nn.Linear(16, 16)))
    model = f.q.prepare(copy.deepcopy(plain), "int4:block=8")
    data, others = [f.tensor(x)], rows(f, 1, key=7)
    before = error(f, model, plain, data), error(f, model, plain, others)
    optimized(f, model, data, ["awq", "scales", "gptq"])
    assert error(f, model, plain, data) <= before[0]
    # A weight that these batches never used still serves others.
    assert error(f, model, plain, others) < 10 * before[1]


@each_framework
@pytest.mark.parametrize("methods", [None, "scales", ["awq", "gptq"]])
@pytest.mark.parametrize("at", [0, 2, 3])
def test_nan_names_the_layer_and_changes_nothing(f, methods, at):
    model, data = f.q.prepare(blocks(f), "int4:block=16"), rows(f)
    before = state_of(f, model)
    data[at][5, 3] = np.nan
    with pytest.raises(ValueError, match=r"optimize 0\.gate: .*NaN"):
        optimized(f, model, data, methods)
    assert state_of(f, model) == before


@each_framework
def test_after_ctrl_c_each_layer_is_as_it_was_or_finished(f):
    data, methods, runs = rows(f, 2, length=32), ["awq", "rotate", "scales", "gptq"], 0

    def attempt(limit):
        def forward(model, batch):
            nonlocal runs
            if (runs := runs + 1) == limit:
                raise KeyboardInterrupt
            model(batch)

        optimized(f, model, data, methods, forward=forward)

    before = layers_of(f, model := f.q.prepare(blocks(f), "int4:block=16"))
    attempt(0)
    after, counts = layers_of(f, model), set()
    for limit in range(1, runs + 1, 2):
        model, runs = f.q.prepare(blocks(f), "int4:block=16"), 0
        model.train()
        with pytest.raises(KeyboardInterrupt):
            attempt(limit)
        found = layers_of(f, model)
        assert all(each in (before[name], after[name]) for name, each in found.items())
        counts.add(sum(each == after[name] for name, each in found.items()))
        assert model.training
        assert "forward" not in vars(model)
    # A block's layers are tied by their folds.
    assert counts == {0, 4}


@each_framework
def test_the_default_goes_back_to_rounding_if_that_is_better(f):
    """The batch that it holds out is the only one whose channels do not move together."""
    model = f.q.prepare(filled(f, f.nn.Linear(WIDTH, 16)), "int4:block=16")
    data = [f.tensor(normal(4096, 1, key=key) * np.ones(WIDTH)) for key in range(3)]
    data.append(f.tensor(normal(256, WIDTH)))
    expected, report = result(f, model, data[-1]), optimized(f, model, data)
    assert report.methods == ()
    assert "rounding was better" in str(report)
    assert np.array_equal(result(f, model, data[-1]), expected)


@each_framework
def test_layers_without_tokens_and_tied_ones_get_scales_alone(f):
    class Routed(f.Layer):
        def __init__(self):
            super().__init__()
            for name in "first", "usual", "rare", "never", "tied", "twin":
                setattr(self, name, f.nn.Linear(WIDTH, WIDTH))
            self.twin.weight = self.tied.weight

        def forward(self, x):
            expert = self.rare if len(x) == 100 else self.usual
            return self.twin(self.tied(expert(self.first(x))))

    model = f.q.prepare(filled(f, Routed()), "int4:block=16")
    before = state_of(f, model)
    report = optimized(f, model, rows(f, 3) + rows(f, 1, length=100), "gptq")
    tied = dict.fromkeys(["tied.weight", "twin.weight"], "it is tied to another tensor")
    assert report.scales_alone == {"never.weight": "it saw no token", **tied}
    assert "never.weight" in str(report)
    after = state_of(f, model)
    changed = {name for name, each in before.items() if each != after[name]}
    assert changed == {"first.weight", "usual.weight", "rare.weight"}
    assert "never.weight_quantizer.pinned_scale" in after


@each_framework
@pytest.mark.parametrize("kind", ["far skip", "in place", "twice", "side channel"])
def test_models_that_are_no_plain_chain(f, kind):
    notes = {}

    class Inner(f.Layer):
        def __init__(self):
            super().__init__()
            self.fc = f.nn.Linear(WIDTH, WIDTH)

        def forward(self, x):
            y = notes[id(self)] = self.fc(x)
            return y.add_(x) if kind == "in place" else y

    class Model(f.Layer):
        def __init__(self):
            super().__init__()
            self.a, self.b, self.c, self.d = Inner(), Inner(), Inner(), Inner()

        def forward(self, x):
            notes.clear()
            first = self.a(x)
            y = self.c(self.b(first))
            if kind == "twice":
                y = self.c(self.b(y))
            extra = {"far skip": first, "side channel": notes.get(id(self.a), 0 * x)}.get(kind, 0)
            return self.d(y + extra)

    plain, model = filled(f, Model()), f.q.prepare(filled(f, Model()), "int4:block=16")
    before = error(f, model, plain, fresh := rows(f, 2, key=50))
    assert optimized(f, model, rows(f, 8), ["scales", "gptq"]).replayed == (kind != "side channel")
    assert error(f, model, plain, fresh) < 0.3 * before


@each_framework
def test_a_finished_block_does_not_run_again(f):
    """Each of its two stages runs in float and rounded, and the first batch a few times more."""
    model, calls = f.q.prepare(blocks(f, 6), "int4:block=16"), []
    forward = model[0].act.forward
    model[0].act.forward = lambda x: calls.append(0) or forward(x)
    optimized(f, model, rows(f, 10, length=8), "gptq")
    assert len(calls) <= 4 * 10 + 4
    assert model[0].act.forward.__name__ == "<lambda>"


@each_framework
def test_bad_arguments(f):
    model, data = f.q.prepare(blocks(f, 1), "int4"), rows(f, 1)
    for arguments, kind, message in [
        ((model, data, "gtpq"), ValueError, "some of smooth, awq, .* got 'gtpq'"),
        ((model, data, []), ValueError, "methods must be None, or some of"),
        ((model, data, 3), TypeError, "methods must be"),
        ((model, None, "gptq"), ValueError, "'gptq' needs batches"),
        ((model, iter([])), ValueError, "batches is empty"),
        ((model, data[0]), TypeError, "an iterable of batches"),
        ((blocks(f, 1), data), ValueError, "call prepare first"),
    ]:
        with pytest.raises(kind, match=message):
            optimized(f, *arguments)


@each_framework
def test_progress_counts_layers(f, capsys):
    f.q.optimize(f.q.prepare(blocks(f), "int4"), rows(f, 2))
    assert "6/6" in capsys.readouterr().err
