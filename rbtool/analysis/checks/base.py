"""What the checks share."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import ClassVar, Literal

import numpy as np

from rbtool.analysis.episodes import Episodes
from rbtool.analysis.summary import Summary
from rbtool.analysis.walking import Chunk
from rbtool.data.dataset import Dataset, Problem
from rbtool.data.statistics import FIRST_ROWS
from rbtool.data.steps import ACTION, OBSERVATION, Array, Key, dotted
from rbtool.wording import listed


class Skipped(Exception):
    """The data lacks what a check needs. The message says what."""


class Check(ABC):
    """It sees every chunk, and then says what it found."""

    name: ClassVar[str]

    def __init__(self, dataset: Dataset) -> None:
        self.metadata = dataset.metadata

    def update(self, chunk: Chunk) -> None:  # noqa: B027
        """A check that the summary alone decides needs none."""

    @abstractmethod
    def problems(self, summary: Summary) -> Iterator[Problem]: ...


class Rows:
    """A count of the rows with some fault, and the first of them."""

    def __init__(self) -> None:
        self.count = 0
        self.numbers: Array = np.zeros(0, np.int64)

    @classmethod
    def of(cls, numbers: Array) -> "Rows":
        rows = cls()
        rows.add(numbers)
        return rows

    def add(self, numbers: Array) -> None:
        if len(numbers):
            self.count += len(numbers)
            self.numbers = np.sort(np.append(self.numbers, numbers))[:FIRST_ROWS]

    def mark(self, chunk: Chunk, faulty: Array) -> None:
        """`faulty` has a flag, or an array of them, for each row."""
        self.add(chunk.first_row + rows_with_any(faulty))

    @property
    def first(self) -> list[int]:
        return self.numbers.tolist()

    def __bool__(self) -> bool:
        return self.count > 0

    def __str__(self) -> str:
        first = f"row {self.numbers[0]}"
        return first if self.count == 1 else f"{self.count:,} rows, first at {first}"


def rows_with_any(flags: Array) -> Array:
    """Far quicker than `any` along a short axis, where few are set."""
    rows = np.flatnonzero(flags) // max(1, flags[:1].size)
    return rows[np.diff(rows, prepend=-1) > 0]


def episodes_in(summary: Summary) -> Episodes:
    if not summary.episodic:
        raise Skipped("the writer picked single rows, which form no episodes")
    if not len(summary.episodes.lengths):
        raise Skipped("the rows have no episode ids or end flags")
    return summary.episodes


def trait_severity(summary: Summary) -> Literal["info", "warning"]:
    """For what would be a fault of logging, but in collected data is the task's or the policy's."""
    return "info" if summary.is_collected else "warning"


def dimension_names(summary: Summary, dimensions: Mapping[Key, Sequence[int]]) -> str:
    given = {OBSERVATION: summary.metadata.observation_names, ACTION: summary.metadata.action_names}
    names = []
    for key, numbers in dimensions.items():
        known, size = given.get(key) or (), summary.fields[key].mean.size
        if len(known) == size:
            names += [f"'{known[number]}'" for number in numbers]
        else:
            some = f"[{listed(list(map(str, numbers)))}]" * (len(numbers) < size)
            names.append(f"'{dotted(key)}'{some}")
    return listed(names, 5)
