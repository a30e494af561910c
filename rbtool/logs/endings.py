"""What a log's rows show of its episodes' ends, beside the ids and the flags themselves."""

from collections.abc import Callable

import numpy as np

from rbtool.data.dataset import Problem
from rbtool.data.steps import Array
from rbtool.logs.row_arrays import build
from rbtool.logs.timeline import Timeline, are_interleaved, changes, moved
from rbtool.wording import counted


def before_restarts(counts: Array) -> Array:
    """True where the following count is lower, or is the lowest again."""
    lowest = np.fmin.reduce(counts)

    def part(block: slice) -> Array:
        values = counts[block.start : block.stop + 1]
        following = np.append(values[1:], np.nan)
        restarts = (following < values) | ((following == values) & (values == lowest))
        return np.asarray(restarts[: block.stop - block.start])

    return build(len(counts), part)


def counts_steps(counts: Array, restarts: Array, ends: Array) -> bool:
    """Whether a column that is only named like a step counter behaves like one.

    Args:
        ends: Those that flags or ids show. A counter of batches, say, does not restart there.
    """
    restarted = counts[1:][restarts[:-1]]
    if not len(restarted):
        return False
    stalls = np.count_nonzero((counts[1:] == counts[:-1]) & ~restarts[:-1])
    rises = np.count_nonzero(counts[1:] > counts[:-1])
    agrees = (restarts | moved(restarts, 1) | moved(restarts, -1))[:-1][ends[:-1]]
    return bool(
        10 * stalls < rises
        and np.mean(restarted == np.fmin.reduce(counts)) >= 0.8
        and 2 * agrees.sum() >= len(agrees)
    )


def marks_episodes(ids: Array, flagged: Array) -> bool:
    """Whether each id has one run of rows, and most end flags are where a run ends."""
    lasts = changes(ids)
    agrees = (lasts | moved(lasts, 1) | moved(lasts, -1))[flagged]
    has_runs = 1 < lasts.sum() <= len(ids) / 2 and not are_interleaved(ids)
    return bool(has_runs and 2 * agrees.sum() >= len(agrees))


def take_turns(ids: Array) -> bool:
    """Whether the id changes at most rows, and each comes back several times."""
    some = ids[:100_000]
    return bool(changes(some).mean() > 0.5 and 1 < len(np.unique(some)) <= len(some) / 3)


def report_stray_flags(
    timeline: Timeline,
    strays: Array,
    rewarded: Callable[[], Array | None],
    place: Callable[[int], str],
    *,
    are_episodes: bool,
) -> None:
    """Warns of end flags inside an episode.

    Args:
        are_episodes: Whether an id is surely one episode's, and not a machine's with many.
    """
    if not (count := int(strays.sum())):
        return
    flagged, after = timeline.flagged, moved(strays, 1)
    unflagged = timeline.last & ~flagged
    are_early = 2 * (after & unflagged).sum() > count
    are_late = 2 * (strays & moved(unflagged, 1)).sum() > count
    if not (are_episodes or are_early or are_late or count < (timeline.last & flagged).sum() / 2):
        return
    fix = "Remove those steps or the flag, or give each episode its own id."
    if are_early and (rewards := rewarded()) is not None and not rewards[after].any():
        fix = (
            "That row has no reward. If a vector environment only reset there, put "
            "`reset_rows: drop` in a schema, and if the flags are 1 row early, `shift_flags: 1`."
        )
    elif are_early:
        fix = "The end flags look 1 row early. Move them with `shift_flags: 1` in a schema."
    elif are_late:
        fix = "The end flags look 1 row late. Move them with `shift_flags: -1` in a schema"
        fix += "." if timeline.rows is None else ", whose `episode` is the environment's column."
    message = (
        f"An episode goes on after its end flag in {counted(count, 'row')}, first at "
        f"{place(int(after.argmax()))}. What follows was read as a new episode. {fix}"
    )
    timeline.report(after, lambda _: Problem("steps_after_terminal", "warning", message))
