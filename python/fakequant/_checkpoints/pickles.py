"""Harmless stand-ins for what pickled checkpoints call, beside their tensors."""

from collections.abc import Callable
from typing import Any

import numpy as np

from .limits import Refusal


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


STAND_INS: dict[str, Callable[..., object]] = {
    "argparse.Namespace": Record,
    "types.SimpleNamespace": Record,
    "torch.torch_version.TorchVersion": Record,
    **{f"datetime.{name}": Record for name in ("date", "datetime", "timedelta", "timezone")},
    # Python 3.13 has the second module.
    **{
        f"{module}.{name}": Record
        for module in ("pathlib", "pathlib._local")
        for name in ("PosixPath", "WindowsPath")
    },
    "collections.defaultdict": lambda *factory: {},
    # A defaultdict's factories.
    **{f"builtins.{name}": Record for name in ("dict", "float", "int", "list")},
    # Its items are appended afterwards.
    "collections.deque": lambda *arguments: [],
    "numpy.dtype": Record,
    "numpy.ndarray": Record,
    "numpy.core.multiarray.scalar": Record,
    "numpy._core.multiarray.scalar": Record,
    "numpy.core.multiarray._reconstruct": PickledArray,
    "numpy._core.multiarray._reconstruct": PickledArray,
}


def refused_call(name: str) -> Refusal:
    return Refusal(
        f"it asks to run {name}, and only weights are read; save the model's state_dict() alone"
    )


def built(leaf: object) -> object:
    return leaf.build() if isinstance(leaf, PickledArray) else leaf
