"""Locks that a forked process can use."""

import os
import threading
import weakref
from contextlib import AbstractContextManager, ExitStack

_locks: weakref.WeakSet[AbstractContextManager[bool]] = weakref.WeakSet()
# Reentrant, as are the locks: a signal's handler may fork.
_registry = threading.RLock()
_held = ExitStack()


def fork_safe_lock() -> AbstractContextManager[bool]:
    """A fork waits for it, so the child finds it free, and nothing that it guards half changed."""
    lock = threading.RLock()
    with _registry:
        _locks.add(lock)
    return lock


def _take_all() -> None:
    _held.enter_context(_registry)
    for lock in list(_locks):
        _held.enter_context(lock)


def _release_all() -> None:
    _held.pop_all().close()


os.register_at_fork(before=_take_all, after_in_parent=_release_all, after_in_child=_release_all)
