"""What the writer of a format is given, and ways to fit it to a format that can hold less."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rbtool.data.dataset import Dataset
from rbtool.data.metadata import Metadata
from rbtool.data.spaces import Space, leaf_spaces
from rbtool.data.statistics import as_numbers
from rbtool.data.steps import (
    ACTION,
    DONE,
    EPISODE_ID,
    MISSING,
    OBSERVATION,
    REWARD,
    TERMINATED,
    TRUNCATED,
    Array,
    Key,
    Layout,
    Steps,
    count_rows,
    dotted,
    is_under,
    outcome_fields,
    take_rows,
)
from rbtool.data.values import BFLOAT16
from rbtool.errors import InputError
from rbtool.formats.chunks import paired_chunks, rows_differ
from rbtool.formats.columns import INFO, SUCCESSOR_MISSING
from rbtool.wording import counted, quoted_list

_OUTCOMES = (REWARD, TERMINATED, TRUNCATED, DONE, MISSING)


@dataclass(frozen=True)
class Export:
    """Steps to write, episode after episode, with episode ids that count from 0.

    They have an observation and an action, and any other field may be absent. The last step of
    an unfinished episode has no end flag.
    """

    data: Dataset
    destination: Path
    """Where the result will end up. The writer itself works at a scratch path."""
    fields: Layout
    lengths: Array
    """The number of steps in each episode."""
    observation_space: Space
    """Both spaces are inferred from the values where `data.metadata` has none."""
    action_space: Space


class EpisodePart(NamedTuple):
    """Consecutive steps of one episode."""

    episode: int
    start: int
    """The position of the first of these steps in the episode."""
    steps: Steps
    is_last: bool


class CompleteEpisodes:
    """An export for a format that needs successors, rewards and an end to each episode.

    Whatever the steps lack is filled in. The counts of what had to be changed are valid once the
    chunks have been read.
    """

    def __init__(self, export: Export, title: str, *, closes_last_episode: bool = True) -> None:
        """Prepare an export for the format that messages call `title`."""
        self._export, self._title = export, title
        self._closes_last_episode = closes_last_episode
        self._last_rows = np.cumsum(export.lengths) - 1
        self.observations = self._keys_under(OBSERVATION, export.observation_space)
        self.actions = self._keys_under(ACTION, export.action_space)
        successors = [("next", *key) for key in self.observations]
        self._has_successors = all(key in export.fields for key in successors)
        self.may_lack_successors = MISSING in export.fields or not self._has_successors
        own = {*self.observations, *self.actions, *successors, *_OUTCOMES, EPISODE_ID}
        self.extras = [key for key in export.fields if key not in own]
        for key in _OUTCOMES:
            if key in export.fields and np.prod(shape := export.fields[key][1]) != 1:
                raise InputError(
                    f"'{dotted(key)}' has rows of shape {list(shape)}, and {title} holds one "
                    "value per step. Convert to an rbtool buffer."
                )
        self.unfinished = self.early_ends = self.lost_successors = self.discontinuities = 0

    def chunks(self) -> Iterator[Steps]:
        chunks = self._numbered_chunks()
        self.unfinished = self.early_ends = self.lost_successors = self.discontinuities = 0
        start, previous = 0, None
        for steps in chunks if self._has_successors else paired_chunks(chunks):
            rows = start + np.arange(count_rows(steps))
            is_last = rows == self._last_rows[steps[EPISODE_ID]]
            steps = self._with_outcomes(steps, is_last, rows)
            self._count_discontinuities(steps, is_last, previous)
            start, previous = start + len(rows), None if is_last[-1] else steps
            yield steps

    def parts(self) -> Iterator[EpisodePart]:
        """Yield each episode whole, or in several parts if it runs over the end of a chunk."""
        episode = start = 0
        for chunk in self.chunks():
            row, rows = 0, count_rows(chunk)
            while row < rows:
                left = int(self._export.lengths[episode]) - start
                count = min(left, rows - row)
                steps = take_rows(chunk, slice(row, row + count))
                yield EpisodePart(episode, start, steps, is_last=count == left)
                row += count
                episode, start = (episode + 1, 0) if count == left else (episode, start + count)

    def last_flags(self, *keys: Key) -> Array:
        """Return, for each of these flags, its value on the last step of each episode."""
        flags = np.zeros((len(keys), len(self._last_rows)), bool)
        for steps in self.chunks():
            ids = steps[EPISODE_ID]
            latest = np.flatnonzero(np.diff(ids, append=-1))
            flags[:, ids[latest]] = [steps[key][latest, 0] for key in keys]
        return flags

    def is_numeric(self, key: Key) -> bool:
        dtype = self._export.fields[key][0]
        return dtype.kind in "biuf" or dtype == BFLOAT16

    def require_numbers(self, keys: Iterable[Key]) -> None:
        for key in keys:
            if not self.is_numeric(key):
                raise InputError(
                    f"'{dotted(key)}' is not an array of numbers, so {self._title} cannot hold "
                    "it. Drop that field, or convert to an rbtool buffer."
                )

    def losses(self, dropped: Iterable[Key]) -> list[str]:
        """Return a sentence on the fields that the writer dropped, and on each thing filled in."""
        title, fields, losses = self._title, self._export.fields, []
        if names := quoted_list(map(dotted, dropped)):
            losses.append(
                f"These fields were dropped, since {title} has no place for them: {names}."
            )
        if REWARD not in fields:
            losses.append(
                f"The data has no rewards, and {title} needs them, so each was written as 0. "
                "Use the result for behaviour cloning only."
            )
        if TERMINATED not in fields:
            losses.append("The data does not say which steps are terminal, so none was marked so.")
        if self.unfinished:
            losses.append(
                f"{title} cannot leave an episode open, so it holds "
                f"{counted(self.unfinished, 'unfinished episode')} as truncated."
            )
        if any(dtype == BFLOAT16 for dtype, _ in fields.values()):
            losses.append(f"{title} has no bfloat16, so such values were written as float32.")
        return losses

    def _keys_under(self, root: Key, space: Space) -> list[Key]:
        """Return the fields of the observation or the action, in the order of its space."""
        stored = [key for key in self._export.fields if is_under(key, root)]
        if not stored:
            raise InputError(f"The data has no '{root[0]}', and {self._title} needs one.")
        declared = [key for key in leaf_spaces(space, root) if key in stored]
        return list(dict.fromkeys(declared + stored))

    def _numbered_chunks(self) -> Iterator[Steps]:
        start = 0
        for steps in filter(count_rows, self._export.data.chunks()):
            rows = start + np.arange(count_rows(steps))
            start += len(rows)
            steps = {key: as_numbers(values) for key, values in steps.items()}
            if DONE in steps:
                steps[DONE] = steps[DONE].astype(bool, copy=False)
            yield steps | {EPISODE_ID: np.searchsorted(self._last_rows, rows)}

    def _with_outcomes(self, steps: Steps, is_last: Array, rows: Array) -> Steps:
        terminated, truncated, done, missing = (
            steps.get(key, np.zeros(len(rows))).astype(bool).reshape(-1)
            for key in (TERMINATED, TRUNCATED, DONE, MISSING)
        )
        truncated |= done & ~terminated
        unfinished = is_last & ~(terminated | truncated)
        if not self._closes_last_episode:
            unfinished &= rows != self._last_rows[-1]
        self.unfinished += int(unfinished.sum())
        self.early_ends += int(((terminated | truncated) & ~is_last).sum())
        self.lost_successors += int(missing.sum())
        rewards = steps.get(REWARD, np.zeros(len(rows), np.float32))
        outcomes = outcome_fields(rewards, terminated, truncated | unfinished)
        return steps | outcomes | {MISSING: missing[:, None]}

    def _count_discontinuities(self, steps: Steps, is_last: Array, previous: Steps | None) -> None:
        """Count the known successors that are not the following observation of their episode."""
        within, across = np.zeros(len(is_last) - 1, bool), False
        for key in self.observations:
            within |= rows_differ(steps["next", *key][:-1], steps[key][1:])
            if previous is not None and not previous[MISSING][-1, 0]:
                across |= bool(rows_differ(previous["next", *key][-1:], steps[key][:1])[0])
        is_comparable = ~(is_last | steps[MISSING][:, 0])[:-1]
        self.discontinuities += int((within & is_comparable).sum()) + across


def info_paths(keys: Iterable[Key]) -> dict[Key, Key]:
    """Give each field a path among a format's infos. A field whose path is taken gets none."""
    paths: dict[Key, Key] = {}
    arrays, groups = {SUCCESSOR_MISSING}, set[Key]()
    for key in keys:
        path = key[1:] if key[:1] == INFO and key != INFO else key
        parents = {path[:depth] for depth in range(1, len(path))}
        if path not in arrays and path not in groups and not parents & arrays:
            paths[key] = path
            arrays.add(path)
            groups |= parents
    return paths


def moved_to_infos(keys: Iterable[Key], title: str) -> list[str]:
    """Return a sentence on the fields that will read back as infos, if there are any."""
    if names := quoted_list(dotted(key) for key in keys if key[:1] != INFO):
        return [f"These fields were put among the infos, the only place {title} has: {names}."]
    return []


def lost_metadata(metadata: Metadata, title: str) -> list[str]:
    """Return a sentence on the recorded metadata, for a format that has no place for any."""
    parts = {
        "observation space": metadata.observation_space is not None,
        "action space": metadata.action_space is not None,
        "environment": metadata.env,
        "column names": metadata.observation_names or metadata.action_names,
        "the labels of categories": metadata.observation_labels,
        "action labels": metadata.action_labels,
        "reference scores": metadata.reference_scores,
        "provenance": metadata.provenance,
    }
    names = ", ".join(name for name, is_recorded in parts.items() if is_recorded)
    return [f"{title} has no place for this metadata: {names}."] if names else []
