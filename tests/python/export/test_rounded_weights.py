"""`unprepare(model, rounded=True)`."""

import copy

import numpy as np
import pytest
import reference
import torch
from export.kinds import KINDS, outputs, plain, prepared
from layers.frameworks import PADDLE, TORCH, each_framework, state_of
from torch.nn.utils import parametrizations, prune


def assert_keeps_outputs(f, model):
    expected = outputs(f, model)
    model.train()
    assert f.q.unprepare(model, rounded=True) is model
    assert not [name for name in model.state_dict() if "quantizer" in name]
    np.testing.assert_array_equal(outputs(f, model), expected)


@each_framework
@pytest.mark.parametrize("kind", KINDS)
def test_the_plain_model_computes_what_evaluation_did(f, kind):
    model = prepared(f, kind, "int3:rounding=stochastic")
    parameters = list(map(id, model.parameters()))
    assert (outputs(f, model) != outputs(f, plain(f, kind))).any()
    assert_keeps_outputs(f, model)
    assert list(map(id, model.parameters())) == parameters


@each_framework
def test_what_is_turned_off_stays_in_float(f):
    model = prepared(f, "stacked", "mxfp4")
    before = f.array(model.stack)
    model.stack_quantizer[1].enabled = model.kernel_quantizer.enabled = False
    assert_keeps_outputs(f, model)
    np.testing.assert_array_equal(f.array(model.stack)[:, 1], before[:, 1])
    expected = reference.fake_quantize(before[:, 2], "mxfp4:axis=0")
    np.testing.assert_array_equal(f.array(model.stack)[:, 2], expected)


@each_framework
@pytest.mark.parametrize("include", [(), {"embedding": "int8"}])
def test_tied_weights_part_if_their_values_do(f, include):
    model = prepared(f, "tied", "int3", include=include)
    assert_keeps_outputs(f, model)
    assert model.head.weight is not model.embedding.weight


def pruned(layer):
    return prune.l1_unstructured(layer, "weight", 0.5)


COMPUTED = [
    (TORCH, parametrizations.weight_norm),
    (TORCH, parametrizations.spectral_norm),
    (TORCH, torch.nn.utils.weight_norm),
    (TORCH, torch.nn.utils.spectral_norm),
    (TORCH, pruned),
    (PADDLE, PADDLE.nn.utils.weight_norm),
    (PADDLE, PADDLE.nn.utils.spectral_norm),
]


@pytest.mark.filterwarnings("ignore:.*weight_norm")
@pytest.mark.parametrize(("f", "compute"), COMPUTED)
def test_a_computed_weight_becomes_a_parameter_or_all_is_undone(f, compute):
    model = plain(f, "siblings")
    compute(model.q)
    f.q.prepare(model, "int4", share=[("q", "k")])
    expected, state, good = outputs(f, model), state_of(f, model), f.array(model.v.weight)
    f.assign(model.v.weight, good * np.nan)
    with pytest.raises(ValueError, match=r"cannot round v\.weight"):
        f.q.unprepare(model, rounded=True)
    f.assign(model.v.weight, good)
    assert state_of(f, model) == state
    np.testing.assert_array_equal(outputs(f, model), expected)

    assert_keeps_outputs(f, model)
    assert sorted(model.q.state_dict()) == ["bias", "weight"]
    assert type(model.q) is f.nn.Linear


def test_a_copy_keeps_its_parametrization():
    model = TORCH.q.prepare(parametrizations.weight_norm(torch.nn.Linear(16, 4)), "int4")
    twin, expected = copy.deepcopy(model), outputs(TORCH, model)
    assert_keeps_outputs(TORCH, model)
    np.testing.assert_array_equal(outputs(TORCH, twin), expected)


@each_framework
def test_a_weight_that_is_needed_both_ways_is_refused(f):
    class Both(f.Layer):
        def __init__(self):
            super().__init__()
            self.first, self.second, self.around = (f.nn.Linear(16, 16) for _ in range(3))

        def forward(self, x):
            return self.second(self.first(x)) @ self.second.weight @ self.around.weight

    model = f.q.prepare(Both(), "int4")
    outputs(f, model)
    state = state_of(f, model)
    with pytest.raises(ValueError, match=r"second\.weight: the model also reads it in float"):
        f.q.unprepare(model, rounded=True)
    assert state_of(f, model) == state
    f.q.enable_quantization(model.second, False)
    assert_keeps_outputs(f, model)
