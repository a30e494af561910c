"""Finding the time limit in data whose library stores one flag for terminals and time limits."""

from collections import Counter
from dataclasses import replace

from rbtool.data.dataset import Dataset, Problem
from rbtool.data.steps import DONE, EPISODE_ID
from rbtool.logs.schema import Schema
from rbtool.wording import counted

_FORMATS_WITH_ONE_FLAG = ("imitation", "rllib", "sb3", "torchrl")
_ROUND = 50
"""Limits are round numbers. An expert that always reaches its goal in 13 steps has met none."""
_FEWEST_EPISODES, _NEAR = 3, 5


def with_time_limit(dataset: Dataset, schema: Schema | None) -> Schema | None:
    """Add `time_limit` to the schema if episodes pile up at a round length that none exceeds."""
    rules = schema or Schema()
    is_settled = rules.time_limit or rules.terminated is False
    moves_ends = rules.shift_flags or rules.reset_rows
    if is_settled or moves_ends or dataset.format not in _FORMATS_WITH_ONE_FLAG:
        return schema
    lengths, finished = Counter[int](), set[int]()
    for steps in dataset.chunks() if dataset.episodic else ():
        has_one_flag = any(note.kind == "ends_not_told_apart" for note in dataset.notes)
        if not has_one_flag or EPISODE_ID not in steps or steps[EPISODE_ID].ndim > 1:
            return schema
        lengths.update(steps[EPISODE_ID].tolist())
        finished.update(steps[EPISODE_ID][steps[DONE][:, 0]].tolist())

    limit = max(lengths.values(), default=0)
    counts = Counter(lengths[episode] for episode in finished)
    just_short = sum(counts[length] for length in range(limit - _NEAR, limit))
    if limit % _ROUND or counts[limit] < _FEWEST_EPISODES or counts[limit] <= just_short:
        return schema
    if rules.ends == "terminal":
        # It has kept those ends terminal, and has more to do only if some episode is unfinished.
        return rules if len(finished) < len(lengths) else replace(rules, ends=None)
    message = (
        f"One flag covers terminals and time limits. Since {counted(counts[limit], 'episode')} "
        f"ended at exactly {limit:,} steps and none is longer, that was taken as a time limit. If "
        "the task itself ends there, put `ends: terminal` in a schema."
    )
    dataset.note(Problem("inferred_time_limit", "info", message))
    return replace(rules, time_limit=limit)
