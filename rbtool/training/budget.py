"""The wall time that a run may take. Moments are those of `time.monotonic`, in any process."""

import logging
import math
import time
from dataclasses import dataclass

from rbtool.logs.schema import duration_text

logger = logging.getLogger(__name__)

_SECONDS_TO_SAVE = 3.0
_SCORING_SHARE = 0.05
_MOST_SECONDS_TO_SCORE = 30.0


@dataclass(frozen=True)
class Budget:
    """So many seconds from a start. With None, there is no bound."""

    seconds: float | None
    started: float

    def __str__(self) -> str:
        return f"train.budget={duration_text(self.seconds) if self.seconds else 'null'}"

    @property
    def scoring_ends(self) -> float:
        """The moment after which there is only time to save the run, and to exit."""
        if self.seconds is None:
            return math.inf
        return self.started + max(self.seconds - _SECONDS_TO_SAVE, self.seconds / 2)

    @property
    def work_ends(self) -> float:
        """The moment that also leaves time to score the final policy."""
        return self.scoring_ends - min(_SCORING_SHARE * (self.seconds or 0), _MOST_SECONDS_TO_SCORE)

    def after(self, share: float) -> float:
        """Return the moment at which this share of the time that is left for work has passed."""
        return part_way(self.work_ends, share)

    def warn_if_exceeded(self) -> None:
        taken = time.monotonic() - self.started
        if self.seconds is not None and taken > self.seconds:
            logger.warning(
                f"{self} is too small. The run took {math.ceil(taken):,} s, since it cannot cut "
                "short loading, its least training or saving."
            )


def part_way(end: float, share: float) -> float:
    """Return the moment at which a share of the time from now to `end` has passed."""
    now = time.monotonic()
    return now + share * (end - now)
