"""An example of a model's call: an input, a tuple of its arguments, or a dict of its keywords."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from .._tensors.arrays import dtype_name, is_tensor, numpy_dtype
from .framework import Framework


@dataclasses.dataclass(frozen=True)
class Blank:
    """Stands for a tensor of zeros."""

    shape: tuple[int, ...]
    dtype: str


def _mapped(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _mapped(function, each) for key, each in value.items()}
    if type(value) in (tuple, list):
        return type(value)(_mapped(function, each) for each in value)
    return function(value)


def without_data(example: Any) -> Any:
    """What a model may keep of it."""
    return _mapped(lambda x: Blank(tuple(x.shape), dtype_name(x)) if is_tensor(x) else x, example)


def arguments(framework: Framework, model: Any, example: Any) -> tuple[list[Any], dict[str, Any]]:
    """Copies, since the model may write to its input."""

    def fresh(x: Any) -> Any:
        x = np.zeros(x.shape, numpy_dtype(x.dtype)) if isinstance(x, Blank) else x
        x = framework.as_input(x, model)
        return x.detach().clone() if framework.is_tensor(x) else x

    if isinstance(given := _mapped(fresh, example), dict):
        return [], given
    return list(given) if isinstance(given, tuple | list) else [given], {}
