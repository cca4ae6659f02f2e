"""The process's threads and backends."""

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
