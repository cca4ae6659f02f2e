"""Runs a model on batches as data loaders give them, and leaves it in the mode that it was in."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np

from .. import _checks
from .framework import Framework

EMPTY = "batches is empty; an iterator can be used only once"
# Called with the model and one batch.
Forward = Callable[[Any, Any], object]


def evaluate(framework: Framework, model: Any, work: Callable[[], None]) -> None:
    """Calls `work` in evaluation mode, eager and without gradients, and restores the modes."""
    had_gradients = framework.is_grad_enabled()
    modes = [(layer, layer.training) for _, layer in framework.named_layers(model)]

    def restore() -> None:
        framework.set_grad_enabled(had_gradients)
        for layer, training in modes:
            layer.training = training

    try:
        # Not eval(), which a layer may override with something that a flag cannot undo.
        for layer, _ in modes:
            layer.training = False
        framework.set_grad_enabled(False)
        with framework.uncompiled():
            work()
        # Not in a finally or a context manager, where Ctrl-C would stop it halfway.
        restore()
    except BaseException:
        restore()
        raise


def _takes_a_second_input(model: Any) -> bool:
    # The class's own, since hooks and compilers put wrappers on the object.
    forward = getattr(model, "_plain", type(model)).forward
    signature = inspect.signature(getattr(forward, "dygraph_function", forward))
    try:
        signature.bind_partial(model, "first", "second")
    except TypeError:
        return False
    return True


def _call(framework: Framework, model: Any, batch: Any) -> None:
    if isinstance(batch, tuple | list) and batch:
        if len(batch) > 1 and not isinstance(batch[0], Mapping) and _takes_a_second_input(model):
            raise ValueError(
                f"a batch of {len(batch)} items is ambiguous: the others may be labels, or more "
                f"inputs of {type(model).__name__}.forward. Say which, with "
                "forward=lambda model, batch: model(batch[0]) or model(*batch)."
            )
        batch = batch[0]
    if isinstance(batch, Mapping):
        model(**{name: framework.as_input(each, model) for name, each in batch.items()})
    elif framework.is_tensor(batch) or isinstance(batch, np.ndarray):
        model(framework.as_input(batch, model))
    else:
        raise TypeError(
            "a batch must be a tensor, a NumPy array, a dict of keyword arguments, or a tuple or "
            f"list that starts with one of those, got {type(batch).__name__}. For anything else "
            "pass forward=lambda model, batch: ..."
        )


def _length(batches: Any) -> int | None:
    try:
        return len(batches)
    except (TypeError, ValueError):  # Paddle's loader of a stream raises the second.
        return None


def caller(
    framework: Framework, model: Any, batches: Any, forward: Forward | None
) -> Callable[[Any], object]:
    """What runs the model on one batch. Of a tuple or a list it gets the first item."""
    # Looping over one batch would give its rows or its keys.
    is_one = framework.is_tensor(batches) or isinstance(batches, np.ndarray | Mapping | str)
    if is_one or not (isinstance(batches, Iterable) or hasattr(batches, "__getitem__")):
        raise _checks.wrong_type("batches", "an iterable of batches, such as [x]", batches)
    if forward is None:
        # A data-parallel wrapper would start collectives that other ranks may not join.
        return partial(_call, framework, framework.unwrapped(model))
    if not callable(forward):
        raise _checks.wrong_type("forward", "None or a function of (model, batch)", forward)
    return partial(forward, model)


def run_batches(
    framework: Framework,
    model: Any,
    batches: Iterable[Any],
    *,
    forward: Forward | None,
    progress: bool,
    title: str,
    goes_on: Callable[[bool], bool] = bool,
) -> None:
    """`goes_on` says whether any rank has a batch, given whether this one has.

    The ranks of a sharded model call it together, so one that has none repeats its last.
    """
    from tqdm import tqdm

    run, hidden = caller(framework, model, batches, forward), not _checks.flag("progress", progress)

    def work() -> None:
        last = []
        for batch in batches:
            last = [batch]
            goes_on(True)
            run(batch)
            bar.update()
        if not last:
            raise ValueError(EMPTY)
        while goes_on(False):
            run(last[0])

    with tqdm(desc=title, total=_length(batches), unit="batch", disable=hidden) as bar:
        try:
            evaluate(framework, model, work)
        finally:
            if framework.shard_groups(model):
                framework.onload(framework.named_layers(model))
