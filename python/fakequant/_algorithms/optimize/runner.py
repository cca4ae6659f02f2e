"""Runs a model with a function around every layer's call, and compares what passes."""

import copy
import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from ..._graph.runtime import graphs_in
from ..._layers.experts import PerExpert
from ..._layers.quantizer import Quantizer
from ..._model.framework import Framework
from ..._model.patterns import Named
from ..._tensors.adapters import FLOAT_DTYPES, Tensor
from ..._tensors.arrays import Array, dtype_name, is_tensor, to_array

# Stands in for a layer's `forward`. It gets the layer, that method, and its args and kwargs.
Around = Callable[[Any, Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]


class Stop(Exception):
    """Ends a run of the model."""


def is_float(value: Any) -> bool:
    is_ours = is_tensor(value) and not isinstance(value, np.ndarray)
    return is_ours and dtype_name(value) in FLOAT_DTYPES and not getattr(value, "is_nested", False)


@functools.lru_cache(64)
def _places(size: int, count: int) -> Array:
    return np.arange(size) if size <= count else np.random.default_rng(0).integers(0, size, count)


def sample(x: Tensor, count: int = 256) -> Array:
    """The same elements of any tensor of its size."""
    values = to_array("it", x)
    found: Array = values.flat[_places(values.size, count)].astype(np.float64)
    return found


def are_close(first: Array, second: Array, tolerance: float) -> bool:
    if first.shape != second.shape:
        return False
    # Masked logits are infinite.
    known = np.isfinite(second)
    return bool(
        np.linalg.norm((first - second)[known]) <= tolerance * np.linalg.norm(second[known])
    )


def mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """A copy of a layer's arguments or result, with `function` of each leaf."""
    if isinstance(value, Mapping):
        twin: Any = copy.copy(value)
        for key, each in value.items():
            twin[key] = mapped(function, each)
        return twin
    if isinstance(value, tuple | list):
        items = [mapped(function, each) for each in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return function(value)


def plainly(_: Any, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    return forward(*args, **kwargs)


def _ignore(x: Tensor) -> None:
    """A quantizer that has a listener rounds nothing."""


def set_float(quantizers: list[Quantizer], is_float: bool) -> None:
    for each in quantizers:
        vars(each)["_listener"] = _ignore if is_float else None


class Runner:
    def __init__(self, framework: Framework, named: Named, call: Callable[[Any], object]) -> None:
        self.framework, self.primitives = framework, framework.graph_type._primitives
        layers = {id(layer): layer for _, layer in named}.values()
        self.quantizers = [each for each in layers if isinstance(each, Quantizer)]
        self.layers = [
            e for e in layers if not isinstance(e, Quantizer) and framework.is_callable(e)
        ]
        self.graphs = list(graphs_in(named).values())
        self.points = {each for graph in self.graphs for each in graph._quantizers()}
        self._call = call
        self._around: Around = plainly
        self._blanks: dict[tuple[Any, ...], Tensor] = {}

    def _wrapper(self, layer: Any) -> Callable[..., Any]:
        forward = layer.forward

        @functools.wraps(forward)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if not isinstance(layer, PerExpert):
                return self._around(layer, forward, args, kwargs)
            if any(each._listener is None for each in layer):
                return forward(*args)
            for each in layer:
                each._note_call()
            # A copy would not be known for the weight in its products.
            return args[0]

        return wrapper

    @contextmanager
    def attached(self) -> Iterator[None]:
        """It leaves no wrapper or listener behind."""
        own = [(vars(layer), vars(layer).get("forward")) for layer in self.layers]

        def detach() -> None:
            for attributes, forward in own:
                attributes.pop("forward", None)
                attributes.update({} if forward is None else {"forward": forward})
            for each in self.quantizers:
                vars(each).pop("_listener", None)

        try:
            for layer in self.layers:
                vars(layer)["forward"] = self._wrapper(layer)
            yield
            # Not in a finally, where Ctrl-C would stop it halfway.
            detach()
        except BaseException:
            detach()
            raise

    def run(self, batch: Any, around: Around) -> None:
        self._around = around
        try:
            with suppress(Stop):
                self._call(batch)
        finally:
            self._around = plainly

    def blank(self, x: Any) -> Any:
        """NaN in the shape of a tensor that nothing is to read. It takes no memory."""
        if not is_float(x):
            return x
        if (kind := (tuple(x.shape), dtype_name(x))) not in self._blanks:
            nan = self.primitives.tensor(np.full([1] * x.ndim, np.nan, np.float32), x)
            self._blanks[kind] = self.primitives.cast(nan, kind[1]).expand(x.shape)
        return self._blanks[kind]
