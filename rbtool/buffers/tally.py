"""A count of steps and episodes, such as those that a worker has written."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from rbtool.data.steps import DONE, Steps, count_rows


@dataclass(frozen=True, order=True)
class Tally:
    steps: int = 0
    episodes: int = 0
    """The finished ones."""

    @classmethod
    def of(cls, steps: Steps) -> Self:
        return cls(count_rows(steps), int(np.count_nonzero(steps.get(DONE, ()))))

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(self.steps + other.steps, self.episodes + other.episodes)

    def __sub__(self, other: "Tally") -> "Tally":
        return Tally(self.steps - other.steps, self.episodes - other.episodes)
