"""Two kinds of lock: one that keeps a folder to one writer, and thread locks that survive a fork.

A forked child has only the thread that forked, so a lock that another thread held would never be
released there. `give_lock` makes locks that are waited for before a fork, and else replaced.
"""

import os
import threading
import time
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from filelock import FileLock, Timeout

from rbtool.data.files import make_folder
from rbtool.errors import InputError

LOCK_FILE = ".rbtool.lock"
_PATIENCE_SECONDS = 1.0
_RLOCK = type(threading.RLock())
_owners: "weakref.WeakValueDictionary[tuple[int, str], Any]" = weakref.WeakValueDictionary()
_forking = threading.local()


class FolderLock:
    """Creates a folder and refuses other writers. A process that dies lets go of it.

    If nothing has been written when the context ends, the folders it created are removed again.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._lock = FileLock(folder / LOCK_FILE, timeout=0, thread_local=False)

    def __enter__(self) -> Self:
        self._created = make_folder(self.folder)
        try:
            self._lock.acquire()
        except Timeout:
            raise InputError(
                f"Another writer is saving to {self.folder}. Wait for it, or use another folder."
            ) from None
        except OSError as error:
            raise InputError(
                f"Cannot write to {self.folder}: {error.strerror}. Use another folder."
            ) from error
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(OSError):
            # Delete it while it is held, since filelock does not count a lock on a deleted file.
            (self.folder / LOCK_FILE).unlink()
        self._lock.release()
        with suppress(OSError):
            for folder in self._created:
                folder.rmdir()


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
