"""What a check is, and the means with which checks word their findings.

To add a check, subclass `Check`, list it in `inspection.CHECKS`, and give each of its kinds of
problem a row in docs/inspecting.md.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import ClassVar, Literal, Self

import numpy as np

from rbtool.analysis.episodes import Chunk, Episodes
from rbtool.analysis.summary import Summary
from rbtool.data.action_parts import value_names
from rbtool.data.dataset import Dataset, Problem
from rbtool.data.statistics import FIRST_ROWS
from rbtool.data.steps import ACTION, OBSERVATION, Array, Key, dotted
from rbtool.wording import listed


class Check(ABC):
    """A check sees every chunk in `update`, and then says in `problems` what it has found."""

    name: ClassVar[str]
    """The check's name in the list of skipped checks."""
    is_costly: ClassVar[bool] = False
    """Whether the check takes so long that training leaves it out."""
    needs_true_ends: ClassVar[bool] = False
    """Whether its advice would be wrong if the episodes were cut in the wrong places."""

    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset
        self.faulty = FaultyRows()
        """A place for `update` to mark the rows at fault."""

    def update(self, chunk: Chunk) -> None:  # noqa: B027
        """Look at the next chunk. A check that needs only the summary does nothing here."""

    @abstractmethod
    def problems(self, summary: Summary) -> Iterator[Problem]:
        """Yield the problems found, and raise `CheckSkipped` for what could not be checked."""


class CheckSkipped(Exception):
    """The data lacks what a check needs. The message says what."""


class FaultyRows:
    """How many rows have some fault, and the numbers of the first few.

    As text, it reads "row 7" or "12 rows, first at row 7".
    """

    def __init__(self) -> None:
        self.count = 0
        self.first: list[int] = []

    @classmethod
    def of(cls, rows: Array) -> Self:
        faulty = cls()
        faulty.add(rows)
        return faulty

    def add(self, rows: Array) -> None:
        self.count += len(rows)
        self.first = sorted(self.first + np.sort(rows)[:FIRST_ROWS].tolist())[:FIRST_ROWS]

    def mark(self, chunk: Chunk, flags: Array) -> None:
        """Add the chunk's rows in which any flag is set."""
        self.add(chunk.first_row + rows_with_any(flags))

    def __bool__(self) -> bool:
        return self.count > 0

    def __str__(self) -> str:
        first = f"row {self.first[0]}"
        return first if self.count == 1 else f"{self.count:,} rows, first at {first}"


def rows_with_any(flags: Array) -> Array:
    """Return the rows with any flag set. Where few are, this is far quicker than `any`."""
    rows = np.flatnonzero(flags) // max(1, flags[:1].size)
    return rows[np.diff(rows, prepend=-1) > 0]


def require_episodes(summary: Summary) -> Episodes:
    """Return the episodes, or skip the check if the rows form none."""
    if not summary.episodic:
        raise CheckSkipped("the writer picked single rows, which form no episodes")
    if not len(summary.episodes.lengths):
        raise CheckSkipped("the rows have no episode ids or end flags")
    return summary.episodes


def require_field(summary: Summary, root: Key) -> None:
    """Skip the check unless the data has a field at or under `root`."""
    if not summary.fields_under(root):
        raise CheckSkipped(f"the data has no '{dotted(root)}'")


def warning_unless_collected(summary: Summary) -> Literal["info", "warning"]:
    """Return the severity of a finding that suggests a fault only in a log.

    In data that rbtool collected, the same finding comes from the task or from the policy.
    """
    return "info" if summary.is_collected else "warning"


def name_dimensions(summary: Summary, dimensions: Mapping[Key, Sequence[int]]) -> str:
    """List some dimensions of some fields, by their recorded names if they have any."""
    metadata, names = summary.metadata, []
    recorded = {OBSERVATION: metadata.observation_names, ACTION: metadata.action_names}
    for key, field in summary.fields_under(ACTION).items():
        if key and field.numeric:
            recorded[ACTION + key] = value_names(key, field.mean.size, None)
    for key, numbers in dimensions.items():
        known, size = recorded.get(key) or (), summary.fields[key].mean.size
        if len(known) == size:
            names += [f"'{known[number]}'" for number in numbers]
        elif len(numbers) < size:
            names.append(f"'{dotted(key)}'[{listed(list(map(str, numbers)))}]")
        else:
            names.append(f"'{dotted(key)}'")
    return listed(names, 5)
