"""Keeping a folder to one writer."""

from contextlib import suppress
from pathlib import Path
from typing import Self

from filelock import FileLock, Timeout

from rbtool.data.files import make_folder
from rbtool.errors import InputError

LOCK_FILE = ".rbtool.lock"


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
            # While it is still held. filelock does not count a lock on a deleted file.
            (self.folder / LOCK_FILE).unlink()
        self._lock.release()
        with suppress(OSError):
            for folder in self._created:
                folder.rmdir()
