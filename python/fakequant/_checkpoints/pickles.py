"""Harmless stand-ins for what pickled checkpoints call, beside their tensors."""

from typing import Any

import numpy as np


class Record:
    """Keeps what an object would have been built from, and does nothing with it."""

    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class PickledArray(Record):
    def build(self) -> np.ndarray:
        """A view of the pickled bytes, which must be as many as the shape needs."""
        _, shape, pickled_dtype, is_fortran, data = self.state
        dtype = np.dtype(pickled_dtype.arguments[0]).newbyteorder(pickled_dtype.state[1])
        if dtype.kind not in "biufc":
            return np.empty(0, dtype)
        # Python 2 wrote bytes as text.
        raw = data.encode("latin1") if isinstance(data, str) else data
        return np.frombuffer(raw, dtype).reshape(shape, order="F" if is_fortran else "C")


STAND_INS: dict[str, type[Record]] = {
    "argparse.Namespace": Record,
    "pathlib.PosixPath": Record,
    "pathlib.WindowsPath": Record,
    "numpy.dtype": Record,
    "numpy.ndarray": Record,
    "numpy.core.multiarray.scalar": Record,
    "numpy._core.multiarray.scalar": Record,
    "numpy.core.multiarray._reconstruct": PickledArray,
    "numpy._core.multiarray._reconstruct": PickledArray,
}


def built(leaf: object) -> object:
    return leaf.build() if isinstance(leaf, PickledArray) else leaf
