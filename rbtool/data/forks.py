"""Thread locks that a forked child can take, whoever held them in its parent."""

import os
import threading
import time
import weakref
from typing import Any

_PATIENCE_SECONDS = 1.0
_RLOCK = type(threading.RLock())
_owners: "weakref.WeakValueDictionary[tuple[int, str], Any]" = weakref.WeakValueDictionary()
_forking = threading.local()


def give_lock(owner: Any, name: str) -> None:
    """Set the attribute `name` to a re-entrant lock that is free after a fork."""
    setattr(owner, name, threading.RLock())
    _owners[id(owner), name] = owner


def _before_fork() -> None:
    """Let work under way finish, so that the child sees none half done, but never hang."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    _forking.held, _forking.busy = [], []
    for (_, name), owner in _owners.copy().items():
        if isinstance(lock := getattr(owner, name), _RLOCK):
            if lock.acquire(timeout=max(0, deadline - time.monotonic())):
                _forking.held.append(lock)
            else:
                _forking.busy.append((owner, name))


def _after_fork() -> None:
    for lock in _forking.held:
        lock.release()
    _forking.held, _forking.busy = [], []


def _after_fork_in_child() -> None:
    for owner, name in _forking.busy:
        give_lock(owner, name)
    _after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork_in_child
    )
