"""Choosing episodes by their return and length."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from rbtool.analysis.episodes import Episodes
from rbtool.data.steps import Array
from rbtool.errors import InputError, require_count, require_number, require_positive

REASONS = {
    "dedupe": "repeated",
    "min_length": "too short",
    "max_length": "too long",
    "no_return": "without a final return",
    "min_return": "with too low a return",
    "max_return": "with too high a return",
    "top": "below the top",
}


def describe_dropped(dropped: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {REASONS[reason]}" for reason, count in dropped.items())


@dataclass(frozen=True, kw_only=True)
class Filters:
    min_return: float | None = None
    max_return: float | None = None
    min_length: int | None = None
    max_length: int | None = None
    top: float | None = None
    """The share of episodes to keep, the highest returns first, once the other filters are done."""
    dedupe: bool = False

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            option = "--" + name.replace("_", "-")
            if value is not None and name.endswith("return"):
                require_number(option, value)
            elif value is not None and name.endswith("length"):
                require_count(option, value)
        if self.top is not None:
            require_positive("--top", self.top)
            require_number("--top", self.top, 0, 1)

    @property
    def by_return(self) -> bool:
        return (self.min_return, self.max_return, self.top) != (None, None, None)

    def select(self, episodes: Episodes) -> tuple[Array, dict[str, int]]:
        """Whether each episode stays, and how many went for each of `REASONS`."""
        returns, lengths = episodes.returns, episodes.lengths
        if self.by_return and not np.isfinite(returns).any():
            raise InputError("The data has no rewards, so there is no return to filter by.")
        reasons = {
            "dedupe": self.dedupe and episodes.copies(),
            "min_length": self.min_length is not None and lengths < self.min_length,
            "max_length": self.max_length is not None and lengths > self.max_length,
            "no_return": self.by_return and ~(episodes.finished & np.isfinite(returns)),
            "min_return": self.min_return is not None and returns < self.min_return,
            "max_return": self.max_return is not None and returns > self.max_return,
        }
        kept, dropped = np.ones(len(lengths), bool), {}
        for reason, applies in reasons.items():
            dropped[reason] = int((kept & applies).sum())
            kept &= np.logical_not(applies)
        if self.top is not None:
            ranked = np.flatnonzero(kept)[np.argsort(-returns[kept], kind="stable")]
            rest = ranked[math.ceil(round(self.top * len(ranked), 9)) :]
            kept[rest], dropped["top"] = False, len(rest)
        return kept, {reason: count for reason, count in dropped.items() if count}
