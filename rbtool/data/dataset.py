"""A dataset: steps in a file or a folder of any format, which are read a chunk at a time.

Each reader is a subclass of `Dataset`. A `Fingerprint` tells whether a dataset's rows have changed.
"""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from rbtool.data.metadata import Metadata
from rbtool.data.spaces import Space
from rbtool.data.steps import Key, Steps, is_under
from rbtool.errors import InputError

CHUNK_BYTES = 8 << 20


@dataclass(frozen=True)
class Problem:
    """Something a user should know about their data. `kind` is stable, for scripts."""

    kind: str
    severity: Literal["info", "warning", "error"]
    message: str
    rows: Sequence[int] = ()
    """The first few rows that have the problem."""
    field: str | None = None


class Dataset(ABC):
    """Steps on disk, read a chunk at a time."""

    format: str
    """The name under which the format is shown. Every subclass sets it."""
    episodic = True
    """False where the rows were picked one by one, so that they form no episodes."""

    def __init__(self, path: Path, metadata: Metadata | None = None) -> None:
        self.path = path
        self.metadata = metadata or Metadata()
        self.notes: list[Problem] = []
        """What the reader inferred or repaired. It is complete once the chunks have been read."""

    @abstractmethod
    def chunks(self) -> Iterator[Steps]:
        """Yield all rows, oldest first, in chunks of about `CHUNK_BYTES` with the same fields."""

    def damage(self) -> list[str] | None:
        """Return a message for each file that fails its checksum, or None without checksums."""
        return None

    def inferred_schema(self) -> dict[str, Any] | None:
        """Return a schema that says how a table was read, once it has been, and else None."""
        return None

    def use_action_space(self, space: Space) -> None:  # noqa: B027
        """Name the space that the actions were taken in, before the chunks are read.

        A reader needs it only if its file holds actions scaled to [-1, 1] without their bounds.
        """

    def declare_normalized_actions(self, normalized: bool) -> None:
        """Say whether the file holds actions scaled to [-1, 1], before the chunks are read."""
        raise InputError(
            f"The schema's `normalized_actions` is for RLlib and Stable-Baselines3 data, and "
            f"{self.path} is {self.format} data. Remove it."
        )

    def require_true_steps(self) -> None:
        """Refuse the chunks that have been read, if the reader could not interpret them."""
        for note in self.notes:
            if note.severity == "error":
                raise InputError(f"{self.path}: {note.message}")

    def note(self, problem: Problem) -> None:
        """Record a problem in place of any of its kind and field, as chunks may be read twice."""
        about = problem.kind, problem.field
        self.notes = [one for one in self.notes if (one.kind, one.field) != about] + [problem]


class Fingerprint:
    """A SHA-256 of the arrays, whatever their file or chunks. Text and objects are left out."""

    def __init__(self) -> None:
        self._columns: dict[Key, Any] = {}

    def update(self, chunk: Steps) -> None:
        for key, rows in chunk.items():
            if not rows.dtype.hasobject and rows.size:
                layout = repr((key, rows.dtype.str, rows.shape[1:])).encode()
                digest = self._columns.setdefault(key, hashlib.sha256(layout))
                digest.update(np.ascontiguousarray(rows).view(np.uint8).data)

    def __str__(self) -> str:
        return self.without(())

    def without(self, roots: Sequence[Key]) -> str:
        """Return the fingerprint that the data would have without the fields under these roots."""
        kept = [key for key in self._columns if not any(is_under(key, root) for root in roots)]
        digests = (self._columns[key].digest() for key in sorted(kept))
        return hashlib.sha256(b"".join(digests)).hexdigest()


def rows_per_chunk(row_bytes: int) -> int:
    """Return how many rows of this size make a chunk of about `CHUNK_BYTES`."""
    return max(1, CHUNK_BYTES // max(1, row_bytes))
