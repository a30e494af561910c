"""The row that a vector environment's next-step autoreset leaves after each episode's end."""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from rbtool.data.dataset import Problem
from rbtool.data.steps import Array
from rbtool.errors import InputError
from rbtool.logs.timeline import Timeline, moved
from rbtool.wording import counted


class Evidence(NamedTuple):
    """What tells a reset from a step, by position. Each is None where the data lacks it."""

    rewarded: Array | None
    observations: Array | None
    """As fingerprints, like `successors`, which are stored ones."""
    successors: Array | None


def fingerprints(rows: Array) -> Array:
    """A number for each row, which is the same for rows that are equal as float32."""
    with np.errstate(over="ignore"):
        bits = rows.reshape(len(rows), -1).astype(np.float32).view(np.uint32)
    weights = np.random.default_rng(0).integers(1 << 63, size=bits.shape[1], dtype=np.uint64)
    return np.asarray(bits @ weights)


def are_rewarded(rewards: Array) -> Array:
    """An empty reward is none."""
    return np.asarray((np.abs(rewards) > 0).reshape(len(rewards), -1).any(axis=1))


def drop_reset_rows(
    timeline: Timeline, evidence: Evidence, source: object, place: Callable[[int], str]
) -> tuple[Array, Array]:
    """Gives the positions of ends, and of the rows that hold their final observations.

    Args:
        place: Words where a position is in the source.
    """
    ends, rows = _rows_after_ends(timeline)
    if not len(rows):
        raise InputError(f"No row of {source} follows an end flag. Remove reset_rows.")
    fits = ~timeline.flagged[rows]
    if evidence.rewarded is not None:
        fits &= ~evidence.rewarded[rows]
    if evidence.observations is not None and evidence.successors is not None:
        fits &= np.isin(evidence.observations[rows], evidence.successors[ends])
    steps = rows[~fits]
    if 2 * len(steps) > len(rows):
        raise InputError(
            f"{place(int(steps[0]))} follows an end but is no reset, like most such rows: it has a "
            "reward, a flag, or an observation other than the final one. Remove reset_rows, or if "
            "environments take turns, name the column that tells them apart as `episode`."
        )

    message = f"`reset_rows: drop` dropped {counted(int(fits.sum()), 'row')} after an end."
    if len(steps):
        message += (
            f" It kept {len(steps):,} with a reward, a flag or a new observation, first at "
            f"{place(int(steps[0]))}."
        )
    # Regrouped by episode, a log starts with each environment's first, which follows no reset.
    is_regrouped = not fits[0] and timeline.last[ends[0]]
    ends, rows = ends[fits], rows[fits]
    timeline.set_aside(ends, rows)
    if is_regrouped:
        message += " Episodes seem out of their logged order, so none got its final observation."
    problem = Problem("reset_rows_dropped", "info", message)
    timeline.report(timeline.marks(ends), lambda _: problem)
    return (ends[:0], rows[:0]) if is_regrouped else (ends, rows)


def _rows_after_ends(timeline: Timeline) -> tuple[Array, Array]:
    """Each end, and the following row of its environment."""
    flagged, last = timeline.flagged, timeline.last
    within = np.flatnonzero(flagged & ~last)
    if 2 * len(within) >= flagged.sum():  # The row has the id of the episode that ended.
        return within, within + 1
    if timeline.rows is None:
        ends = np.flatnonzero(flagged[:-1])
        return ends, ends + 1
    # Environments take turns, so new ids appear in the order in which old ones ended.
    starts = moved(last, 1)
    starts[0] = True
    events = np.flatnonzero(starts | last)
    waiting: deque[int] = deque()
    pairs = []
    for position in events[np.argsort(timeline.rows[events])].tolist():
        if starts[position] and waiting:
            pairs.append((waiting.popleft(), position))
        if last[position]:
            waiting.append(position)
    ends, rows = np.array(pairs, np.int64).reshape(-1, 2).T
    return ends, rows
