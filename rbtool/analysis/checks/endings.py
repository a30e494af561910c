"""How episodes end, and whether any is there twice."""

from collections.abc import Iterator

import gymnasium
import numpy as np

from rbtool.analysis.checks.base import Check, Rows, Skipped, episodes_in, trait_severity
from rbtool.analysis.episodes import Episodes
from rbtool.analysis.summary import Summary
from rbtool.analysis.walking import Chunk
from rbtool.data.dataset import Dataset, Problem
from rbtool.data.steps import DONE, END_KEYS, OBSERVATION, TERMINATED, TRUNCATED, Array
from rbtool.wording import counted


class EndFlags(Check):
    name = "end flags"

    def __init__(self, dataset: Dataset) -> None:
        super().__init__(dataset)
        self._rows = Rows()

    def update(self, chunk: Chunk) -> None:
        if all(key in chunk.steps for key in END_KEYS):
            either = chunk.flags(TERMINATED) | chunk.flags(TRUNCATED)
            self._rows.mark(chunk, chunk.flags(DONE) != either)

    def problems(self, summary: Summary) -> Iterator[Problem]:
        if self._rows:
            message = (
                f"'next.done' disagrees with 'next.terminated' and 'next.truncated' in {self._rows}"
                ". Any of them ends an episode. Set it where either of those is set."
            )
            yield Problem("inconsistent_flags", "warning", message, self._rows.first)


class StepsAfterEnd(Check):
    name = "steps after a terminal"

    def problems(self, summary: Summary) -> Iterator[Problem]:
        episodes = episodes_in(summary)
        if rows := Rows.of(episodes.first_rows[_continuations(episodes)]):
            message = (
                f"An episode's id goes on after its end flag in {rows}. What follows was read as a "
                "new episode. Remove those steps or the flag, or give each episode its own id."
            )
            yield Problem("steps_after_terminal", "warning", message, rows.first)


class TimeLimits(Check):
    name = "time limits"

    def problems(self, summary: Summary) -> Iterator[Problem]:
        episodes = episodes_in(summary)
        limit = int(episodes.lengths.max())
        longest = episodes.finished & (episodes.lengths == limit)
        count = int(longest.sum())
        if limit < 2 or not count or episodes.truncated[longest].any():
            return
        if not episodes.terminated[longest].all():
            return
        just_short = episodes.finished & (limit - 5 <= episodes.lengths) & ~longest
        is_pile = count >= min(3, max(2, episodes.finished.sum())) and count > just_short.sum()
        is_known = limit == self._environments_limit()
        if is_pile or is_known:
            rows = Rows.of(episodes.last_rows[longest])
            finished = counted(int(episodes.finished.sum()), "episode")
            message = (
                f"A terminal comes at exactly {limit:,} steps in {count:,} of {finished}, first at "
                f"row {rows.first[0]}, and no episode is longer. If that is a time limit, values "
                f"stop short there: put `time_limit: {limit}` in a schema."
            )
            severity = "warning" if is_known else trait_severity(summary)
            yield Problem("time_limit_as_terminal", severity, message, rows.first)

    def _environments_limit(self) -> int | None:
        if (env := self.metadata.env) is None:
            return None
        spec = gymnasium.registry.get(env.id.rpartition(":")[2])  # The id may name its module.
        registered = getattr(spec, "max_episode_steps", None)
        return env.kwargs.get("max_episode_steps", registered)


class Duplicates(Check):
    name = "duplicate episodes"

    def problems(self, summary: Summary) -> Iterator[Problem]:
        episodes, observations = episodes_in(summary), summary.fields_under(OBSERVATION).values()
        if not observations:
            raise Skipped("the data has no 'observation'")
        copies = episodes.copies() & episodes.finished
        if rows := Rows.of(episodes.first_rows[copies]):
            # With few states or one start, chance and a fixed policy repeat episodes too.
            is_likely = all(field.whole for field in observations)
            is_likely |= summary.is_collected and _starts_alike(summary)
            message = (
                f"An earlier episode is repeated step for step in {rows.count:,} of "
                f"{len(copies):,} episodes, first at row {rows.first[0]}. If it was stored twice, "
                "remove the copies with `rbtool convert --dedupe`."
            )
            yield Problem(
                "duplicate_episodes", "info" if is_likely else "warning", message, rows.first
            )


def _continuations(episodes: Episodes) -> Array:
    """The episodes that have an earlier one's id."""
    order = np.argsort(episodes.ids, kind="stable")
    again = np.flatnonzero(np.diff(episodes.ids[order]) == 0)
    return order[again + 1]


def _starts_alike(summary: Summary) -> bool:
    """Whether different episodes begin the same way, or there are hardly any different ones."""
    episodes = summary.episodes
    starts = episodes.start_digests[~episodes.copies()]
    return len(starts) < 3 or len(np.unique(starts)) < len(starts)
