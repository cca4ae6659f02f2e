"""Finds the weights that transformers would fail to load as codes, by trying without data."""

import copy
import re
from typing import Any

import torch
from torch import Tensor, nn

from . import _compat


def _blanks(model: Any) -> dict[str, Tensor]:
    return {name: torch.empty(each.shape, device="meta") for name, each in model.named_parameters()}


def rearranged(model: Any) -> set[str]:
    """The parameters that its files have cut, joined or permuted."""
    stored = _compat.checkpoint_entries(model, blanks := _blanks(model))
    same = set(map(id, stored.values()))
    return {name for name, each in blanks.items() if id(each) not in same}


def _is_taken_apart(model: Any, name: str, stack: Tensor) -> bool:
    parts = _compat.checkpoint_entries(model, {name: stack}).values()
    return all(each.shape[1:] == stack.shape[2:] for each in parts)


def _initialized(model: Any) -> set[str]:
    """The weights that it looks for after loading, when packed codes have taken their place."""
    found: set[str] = set()
    with torch.device("meta"):
        twin = type(model)(copy.deepcopy(model.config))
        names = {each: name for name, each in twin.named_modules() if isinstance(each, nn.Linear)}
        weights = {each: each.weight for each in names}
        for each in names:
            del each.weight
        while True:
            try:
                twin.initialize_weights()
                return found
            except AttributeError as error:
                layer: Any = error.obj
                if error.name != "weight" or layer not in weights:
                    raise
                layer.weight = weights.pop(layer)
                found.add(f"{names[layer]}.weight")


def unloadable(model: Any, is_packed: bool) -> set[str]:
    blanks, wide = _blanks(model), _compat.kept_in_float32(model)
    stacks = {name: each for name, each in blanks.items() if each.ndim == 3}
    # Of all its conversions, only the stacking of experts knows codes from floats.
    found = rearranged(model) - stacks.keys()
    found |= {name for name, each in stacks.items() if not _is_taken_apart(model, name, each)}
    found |= {name for name in blanks if any(re.search(rf"{each}\b", name) for each in wide)}
    return found | _initialized(model) if is_packed else found
