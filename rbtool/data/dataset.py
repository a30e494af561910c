"""The interface that every reader of saved data offers."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from rbtool.data.metadata import Metadata
from rbtool.data.spaces import Space
from rbtool.data.steps import Key, Steps
from rbtool.errors import InputError

CHUNK_BYTES = 8 << 20


def rows_per_chunk(row_bytes: int) -> int:
    return max(1, CHUNK_BYTES // max(1, row_bytes))


@dataclass(frozen=True)
class Problem:
    """Something a user should know about their data. `kind` is stable, for scripts."""

    kind: str
    severity: Literal["info", "warning", "error"]
    message: str
    rows: Sequence[int] = ()
    """The first rows affected."""
    field: str | None = None


class Dataset(ABC):
    """Steps on disk, read a chunk at a time."""

    format: str
    episodic = True
    """False where the rows were picked one by one, so that they form no episodes."""

    def __init__(self, path: Path, metadata: Metadata | None = None) -> None:
        self.path = path
        self.metadata = metadata or Metadata()
        self.notes: list[Problem] = []
        """What the reader inferred or repaired; complete once the chunks have been read."""

    @abstractmethod
    def chunks(self) -> Iterator[Steps]:
        """All rows, oldest first, in chunks of about `CHUNK_BYTES` that agree in their fields."""

    def damage(self) -> list[str] | None:
        """One message for each file that fails its checksum. None if no checksums are known."""
        return None

    def inferred_schema(self) -> dict[str, Any] | None:
        """For a table whose chunks have been read: a schema that says how. Otherwise None."""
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
        """Once the chunks have been read, refuse them if the reader could not interpret them."""
        for note in self.notes:
            if note.severity == "error":
                raise InputError(f"{self.path}: {note.message}")

    def note(self, problem: Problem) -> None:
        """It replaces any note of its kind and field, so chunks may be read again."""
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
        digests = (self._columns[key].digest() for key in sorted(self._columns))
        return hashlib.sha256(b"".join(digests)).hexdigest()
