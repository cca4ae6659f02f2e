"""`.pdparams`. `paddle.load` runs whatever a pickle tells it to, so it is not used."""

import pickle
from collections import OrderedDict
from pathlib import Path
from typing import Any

import numpy as np

from .._analysis.entries import Entry, entries_in, leaves, numpy_dtype
from .limits import check_limit
from .pickles import STAND_INS, built, refused_call

# Under protocols 2 and 3, Paddle cuts a tensor of over 1 GiB into slices, and lists them here.
_SLICED = "UnpackBigParamInfor@@"

_CALLS: dict[str, Any] = {
    **STAND_INS,
    "collections.OrderedDict": OrderedDict,
    # Protocol 2 has no bytes.
    "_codecs.encode": lambda text, _: text.encode("latin1"),
    "builtins.bytes": lambda: b"",
    # In a nested checkpoint a tensor is tuple((name, array)), or eval("data", {"data": array}).
    "builtins.tuple": lambda pair: pair[1],
    "builtins.eval": lambda name, variables: variables[name],
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        call = f"{module.replace('__builtin__', 'builtins')}.{name}"
        if call not in _CALLS:
            raise refused_call(call)
        return _CALLS[call]


def _restored(leaf: object) -> object:
    value = built(leaf)
    # Paddle has no uint16 of its own.
    if isinstance(value, np.ndarray) and value.dtype == np.uint16:
        return value.view(numpy_dtype("bfloat16"))
    return value


def read_paddle(path: Path, limit: int) -> list[Entry]:
    with path.open("rb") as stream:
        saved = _Unpickler(stream, encoding="latin1").load()
    if isinstance(saved, dict):
        for name, cut in saved.pop(_SLICED, {}).items():
            slices = [saved.pop(each).build() for each in cut["slices"]]
            check_limit(name, sum(each.nbytes for each in slices), limit)
            saved[name] = np.concatenate(slices).reshape(cut["OriginShape"])
    return entries_in((name or path.stem, _restored(leaf)) for name, leaf in leaves(saved))
