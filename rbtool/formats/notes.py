"""What several readers report about the data that they read."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from rbtool.data.dataset import Dataset, Problem
from rbtool.data.steps import Array
from rbtool.wording import quoted_list

_MOST_ROWS = 5

ENDS_NOT_RECORDED = Problem(
    "ends_not_recorded",
    "info",
    "The data does not say why its episodes ended, so they count as truncated. If they were "
    "terminal, give a schema with 'ends: terminal'.",
)
WRAPPED_RING = Problem(
    "wrapped_ring",
    "info",
    "The buffer was full, so it is read from its oldest row on. The episodes that it starts with "
    "may lack their beginning, which makes their lengths and returns partial.",
)


def ends_not_told_apart(flag: str) -> Problem:
    message = (
        f"'{flag}' does not tell terminals from time limits, so every end that it flags counts as "
        "terminal. If some were time limits, give a schema with 'time_limit'."
    )
    return Problem("ends_not_told_apart", "info", message)


def skipped_fields(names: Iterable[str], reason: str, kind: str = "skipped_fields") -> Problem:
    return Problem(kind, "info", f"Skipped {quoted_list(names, 12)}: {reason}.")


def metadata_mismatch(name: str, disagreement: str, rows: Sequence[int] = ()) -> Problem:
    message = f"{disagreement}. The data was read as it is; check that it is whole."
    return Problem("metadata_mismatch", "warning", message, rows, name)


def origin(format_name: str, path: Path, **details: object) -> dict[str, object]:
    """Return an entry for a dataset's provenance, without the details that are None."""
    recorded = {name: value for name, value in details.items() if value is not None}
    return {"format": format_name, "source": path.absolute().name, **recorded}


def inferred_ends(dataset: Dataset) -> Array:
    """Return the rows at which a reader found episodes to end, whatever the file's flags say.

    A reader that finds any keeps them in its `inferred_ends` as it reads its chunks.
    """
    return np.array(getattr(dataset, "inferred_ends", []), np.int64)


class RowTally:
    """Counts the rows that a note is about, and keeps the first few as examples."""

    def __init__(self) -> None:
        self.count = 0
        self.first: list[int] = []

    def add(self, rows: Sequence[int] | Array) -> None:
        self.count += len(rows)
        self.first += map(int, rows[: _MOST_ROWS - len(self.first)])
