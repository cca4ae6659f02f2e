"""update_on_step: accumulation, recomputation and loss scaling, in both frameworks."""

import copy
import functools
import gc
import weakref

import numpy as np
import paddle
import pytest
import torch
from accelerate import Accelerator
from accelerate.optimizer import AcceleratedOptimizer
from layers.frameworks import PADDLE, TORCH, each_framework, gradients_of, images, network, state_of


def stepped(f, observer="moving_average", **options):
    model = f.q.prepare(f.nn.Linear(1, 1), activation="int8", observer=observer, **options)
    optimizer = f.sgd([model.weight])
    return model, optimizer, f.q.update_on_step(model, optimizer)


def range_of(f, model):
    return f.array(model.input_quantizer.range).item()


@each_framework
@pytest.mark.parametrize("observer", ["moving_average", "running_max", "window", "learned"])
def test_a_step_folds_in_the_largest_call_once(f, observer):
    model, optimizer, _ = stepped(f, observer, window_size=2)
    eager = f.q.FakeQuantize("int8", observer, window_size=2)
    for sizes in [1, 5, 2], [3], [], [1, 0.5], [0.25]:
        before = state_of(f, model)
        for size in sizes:
            x = f.tensor([size, 0.3 * size, 0.1])
            expected = copy.deepcopy(eager)(x)
            assert f.array(model.input_quantizer(x)).tolist() == f.array(expected).tolist()
        assert state_of(f, model) == before
        optimizer.step()
        eager(f.tensor(sizes))
        assert state_of(f, model.input_quantizer) == state_of(f, eager)


@each_framework
@pytest.mark.parametrize("observer", ["moving_average", "learned"])
@pytest.mark.parametrize("rounding", ["nearest_even", "stochastic"])
def test_recomputation_changes_nothing(f, observer, rounding):
    def train(call):
        scheme = f"int4:rounding={rounding}"
        model = f.q.prepare(network(f), scheme, scheme, gradient=scheme, observer=observer)
        optimizer = f.sgd(model.parameters(), 0.01)
        f.q.update_on_step(model, optimizer)
        f.seed(0)
        for step in range(2):
            f.clear(optimizer)
            first, second = (call(model, images(f, step, size)) for size in (1, 3))
            (first * second).sum().backward()
            optimizer.step()
        return state_of(f, model), gradients_of(f, model)

    assert train(f.checkpointed) == train(lambda model, x: model(x))


@each_framework
def test_learned_ranges_join_the_optimizer_once(f):
    model, optimizer, _ = stepped(f, "learned")
    optimizer = f.sgd([model.weight], 1.0)
    for _ in range(2):
        f.q.update_on_step(model, optimizer)
    model.input_quantizer(f.tensor([8]))
    optimizer.step()
    model.input_quantizer(f.tensor([100])).sum().backward()
    optimizer.step()
    # The clipped value is the range, so its gradient is 1.
    assert range_of(f, model) == pytest.approx(7)


@each_framework
def test_calls_from_before_freezing_still_count(f):
    model, optimizer, _ = stepped(f)
    model(f.tensor([[3]]))
    f.q.freeze_observers(model)
    model(f.tensor([[9]]))
    optimizer.step()
    assert range_of(f, model) == 3


@each_framework
def test_a_copy_and_a_removed_hook_store_every_call(f):
    model, _, hook = stepped(f)
    twin = copy.deepcopy(model)
    hook.remove()
    for each in twin, model:
        each(f.tensor([[3]]))
        assert range_of(f, each) == 3


def train(f, model, optimizers, size, count=1):
    for _ in range(count):
        model(f.tensor([[size]])).sum().backward()
        for each in optimizers:
            each.step()
            f.clear(each)


@each_framework
def test_another_optimizer_is_refused_until_it_is_named(f):
    model, _old, _ = stepped(f, "running_max")
    optimizer = f.sgd(model.parameters(), 0.01)
    with pytest.raises(RuntimeError, match="another optimizer than update_on_step was given"):
        train(f, model, [optimizer], 3, count=20)
    f.q.update_on_step(model, optimizer)
    train(f, model, [optimizer], 5, count=20)
    assert range_of(f, model) == 5


@each_framework
@pytest.mark.parametrize("change", ["freeze_observers", "unprepare"])
def test_another_optimizer_is_welcome_where_no_range_awaits_a_step(f, change):
    model, _old, _ = stepped(f)
    model(f.tensor([[3]]))
    getattr(f.q, change)(model)
    f.assign(model.bias, [0])
    train(f, model, [f.sgd(model.parameters(), 1.0)], 3, count=30)
    assert f.array(model.bias).tolist() == [-30]


@each_framework
def test_the_many_calls_of_a_closure_are_one_step(f):
    model = f.q.prepare(network(f), "int8", "int8")
    weights = list(model.parameters())
    optimizer = (
        torch.optim.LBFGS(weights, 0.01)
        if f is TORCH
        else paddle.optimizer.LBFGS(0.01, parameters=weights)
    )
    f.q.update_on_step(model, optimizer)
    losses = []

    def closure():
        f.clear(optimizer)
        losses.append(model(images(f)).square().mean())
        losses[-1].backward()
        return losses[-1]

    optimizer.step(closure)
    assert len(losses) > 16
    assert f.array(model[0].input_quantizer.count) == 1


@each_framework
def test_unprepare_takes_the_hook_along_with_the_last_quantizer(f):
    model = f.q.prepare(network(f), "int8", "int8")
    optimizer = f.sgd(model.parameters())
    f.q.update_on_step(model, optimizer)
    quantizer = weakref.ref(model[0].input_quantizer)
    f.q.unprepare(model[3])
    model(images(f))
    assert f.array(quantizer().count) == 0
    f.q.unprepare(model)
    gc.collect()
    assert quantizer() is None


@each_framework
def test_long_accumulation_is_not_taken_for_another_optimizer(f):
    model, optimizer, _ = stepped(f, "running_max")
    train(f, model, [], 3, count=30)
    optimizer.step()
    assert range_of(f, model) == 3


@each_framework
@pytest.mark.parametrize("removed", [0, 1])
def test_one_of_two_hooks_can_go(f, removed):
    model, optimizer, first = stepped(f)
    hooks = [first, f.q.update_on_step(model, optimizer)]
    hooks.pop(removed).remove()
    model(f.tensor([[3]]))
    assert range_of(f, model) == 0
    optimizer.step()
    assert range_of(f, model) == 3
    hooks[0].remove()
    assert "step" not in vars(optimizer)


@each_framework
def test_two_optimizers_side_by_side_step_a_learned_range_once(f):
    model = f.q.prepare(f.nn.Linear(1, 1), activation="int8", observer="learned")
    optimizers = [f.sgd([each], 1.0) for each in (model.weight, model.bias)]
    for each in optimizers:
        f.q.update_on_step(model, each)
    for size in 8, 100:
        model.input_quantizer(f.tensor([size])).sum().backward()
        for each in optimizers:
            each.step()
        for each in optimizers:
            f.clear(each)
    assert range_of(f, model) == pytest.approx(7)


@each_framework
def test_a_copied_optimizer_steps_the_copied_model(f):
    model = f.q.prepare(f.nn.Linear(1, 1), activation="int8")
    optimizer = f.sgd(model.parameters(), 0.1)
    f.q.update_on_step(model, optimizer)
    twin, twins_optimizer = copy.deepcopy((model, optimizer))
    before = state_of(f, model)
    model(f.tensor([[9]])).sum().backward()
    train(f, twin, [twins_optimizer], 3)
    assert state_of(f, model) == before
    assert range_of(f, twin) == 3 and state_of(f, twin)["bias"] != before["bias"]


def test_accelerates_optimizer_steps_once_for_each_accumulation():
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    model = TORCH.q.prepare(torch.nn.Linear(1, 1), activation="int8")
    model, optimizer = accelerator.prepare(model, TORCH.sgd(model.parameters()))
    TORCH.q.update_on_step(model, optimizer)
    for size, expected in (5, 0), (1, 5):
        with accelerator.accumulate(model):
            train(TORCH, model, [optimizer], size)
        assert range_of(TORCH, model) == expected


@pytest.mark.parametrize(
    "kind", ["torch", "fused", "clipped", "wrapped", "accelerate", "paddle", "minimize"]
)
def test_a_step_that_loss_scaling_skips_stores_nothing(kind):
    f = PADDLE if kind in ("paddle", "minimize") else TORCH
    model = f.q.prepare(f.nn.Linear(1, 1), None, "int8", observer="running_max")
    if f is TORCH:
        optimizer = torch.optim.Adam(model.parameters(), fused=kind == "fused")
        scaler = torch.amp.GradScaler("cpu")
    else:
        optimizer = paddle.optimizer.Adam(parameters=model.parameters())
        scaler = cpu_scaler()
    if kind in ("wrapped", "accelerate"):
        Accelerator(cpu=True)
        optimizer = AcceleratedOptimizer(optimizer, scaler=None if kind == "wrapped" else scaler)
    f.q.update_on_step(model, optimizer)
    for size, factor, expected in (1, 1, 1), (100, np.inf, 1), (2, 1, 2), (100, np.inf, 2):
        # As transformers' Trainer does, and not through the optimizer.
        model.zero_grad()
        loss = scaler.scale(model(f.tensor([[size]])).sum() * factor)
        loss.backward()
        if kind == "clipped":
            scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_value_(model.parameters(), 1)
        if kind == "minimize":
            scaler.minimize(optimizer, loss)
        elif kind == "accelerate":
            optimizer.step()
            assert optimizer.step_was_skipped == (factor != 1)
        else:
            scaler.step(optimizer)
            scaler.update()
        assert range_of(f, model) == expected


def test_a_step_without_the_scaler_follows_one_that_it_skipped():
    model, optimizer, _ = stepped(TORCH, "running_max")
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(model(TORCH.tensor([[100]])).sum() * np.inf).backward()
    scaler.step(optimizer)
    model.zero_grad()
    train(TORCH, model, [optimizer], 3)
    assert range_of(TORCH, model) == 3


def traces(*objects):
    """Their attributes, with a copy of each collection of hooks."""
    return [
        {name: copy.copy(each) if "hooks" in name else id(each) for name, each in vars(one).items()}
        for one in objects
    ]


@each_framework
@pytest.mark.parametrize("undo", ["remove", "unprepare"])
def test_nothing_stays_patched_or_hooked(f, undo):
    model = f.nn.Linear(1, 1)
    optimizer = f.sgd(model.parameters())
    # As a scheduler of PyTorch, or Paddle's sharding, does.
    optimizer.step = functools.partial(optimizer.step)
    scaler = (torch if f is TORCH else paddle).amp.GradScaler
    before = traces(optimizer, type(optimizer), scaler)
    f.q.prepare(model, "int8", "int8")
    hook = f.q.update_on_step(model, optimizer)
    assert traces(type(optimizer), scaler) == before[1:]
    hook.remove() if undo == "remove" else f.q.unprepare(model)
    assert traces(optimizer, type(optimizer), scaler) == before
    # Neither the optimizer nor a parameter's hooks refer to it.
    watch, hook = weakref.ref(hook._watch), weakref.ref(hook)
    gc.collect()
    assert hook() is watch() is None
    assert f is PADDLE or not model.weight._post_accumulate_grad_hooks


def cpu_scaler():
    """Paddle turns a scaler off when it is made on a CPU, though its kernels run there."""
    tracer = paddle.base.framework._dygraph_tracer()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(type(tracer._expected_place), "is_gpu_place", lambda place: True)
        # Lowering the scale fails in Paddle itself with this NumPy.
        return paddle.amp.GradScaler(decr_every_n_nan_or_inf=10)
