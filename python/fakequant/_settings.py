"""The process's threads and backends, and where the C++ library is installed."""

from pathlib import Path
from typing import Any

from . import _checks, _core


def set_num_threads(n: int) -> None:
    """Sets the most CPU threads that one call may use. Results never depend on it."""
    _core.set_num_threads(_checks.integer("n, the number of threads,", n, 1, 1024))


def get_num_threads() -> int:
    """The most CPU threads that one call may use."""
    return _core.get_num_threads()


def backend_info() -> dict[str, Any]:
    """Says what this build can run here.

    `isa` is the instruction set in use, one of `supported_isas`. `cuda` and `hip` each say whether
    that backend was `built`, and how many `devices` it sees.
    """
    gpus = {"cuda": _core.cuda_status(), "hip": _core.hip_status()}
    return {
        "isa": _core.isa(),
        "supported_isas": _core.supported_isas(),
        "num_threads": _core.get_num_threads(),
        **{name: {"built": built, "devices": count} for name, (built, count) in gpus.items()},
    }


def get_include() -> str:
    """The folder of the C++ headers, for `#include <fakequant/fakequant.h>`.

    The library is in the folder above it.
    """
    # An editable install leaves this file in the checkout, and installs only what is built.
    return str(Path(_core.__file__).with_name("include"))


def get_cmake_dir() -> str:
    """The folder of the CMake package, to pass as `-Dfakequant_DIR`."""
    return str(Path(_core.__file__).with_name("cmake"))
