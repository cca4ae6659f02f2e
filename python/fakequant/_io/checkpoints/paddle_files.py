"""What `paddle.save` writes. `paddle.load` runs any code in a pickle, so it is not used."""

from pathlib import Path
from typing import Any

import numpy as np

from ..._tensors.arrays import numpy_dtype
from ..entries import Entry, entry_of
from .limits import check_limit
from .pickles import entries_in, pickled_array, target_of, unpickle
from .safetensors_files import is_safetensors, read_safetensors

# Under protocols 2 and 3, Paddle cuts a tensor of over 1 GiB into slices, and lists them here.
_SLICED = "UnpackBigParamInfor@@"
_OWN_NAMES = "StructuredToParameterName@@"


def read_paddle(path: Path, limit: int) -> list[Entry]:
    if is_safetensors(path):
        return [each._replace(paddle_name="") for each in read_safetensors(path, limit)]
    with path.open("rb") as stream:
        saved, _ = unpickle(stream)
    own_names = {}
    if isinstance(saved, dict):
        own_names = saved.pop(_OWN_NAMES, {})
        for name, cut in saved.pop(_SLICED, {}).items():
            slices: Any = [pickled_array(saved.pop(each)) for each in cut["slices"]]
            check_limit(name, sum(each.nbytes for each in slices), limit)
            saved[name] = np.concatenate(slices).reshape(cut["OriginShape"])

    def describe(name: str, node: Any) -> Entry | None:
        own_name = own_names.get(name, "")
        # In a nested checkpoint a tensor is tuple((name, array)), or eval("data", {"data": array}).
        match target_of(node), getattr(node, "arguments", None):
            case "builtins.tuple", ((str(own_name), inner),):
                node = inner
            case "builtins.eval", ("data", {"data": inner}):
                node = inner
        array = node if isinstance(node, np.ndarray) else pickled_array(node)
        if array is None:
            return None
        # Paddle gives NumPy its bfloat16 as uint16.
        if array.dtype == np.uint16:
            array = array.view(numpy_dtype("bfloat16"))
        return entry_of(name, array)._replace(paddle_name=str(own_name))

    return entries_in(saved, path.stem, describe)
