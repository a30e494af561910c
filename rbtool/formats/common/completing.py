"""Steps for a format that needs a successor, a reward and an end for each episode."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from rbtool.data.dataset import Dataset
from rbtool.data.metadata import Metadata
from rbtool.data.spaces import leaf_spaces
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
    Steps,
    count_rows,
    dotted,
    is_under,
    outcome_fields,
)
from rbtool.data.values import BFLOAT16
from rbtool.errors import InputError
from rbtool.formats.common.successors import paired_chunks, rows_differ
from rbtool.formats.writing import Export, Piece
from rbtool.wording import counted, quoted_list

_OUTCOMES = (REWARD, TERMINATED, TRUNCATED, DONE, MISSING)


class Completed(Dataset):
    """An export with what it lacks filled in. The counts hold once its chunks have been read."""

    def __init__(self, export: Export, target: str, *, closes_last_episode: bool = True) -> None:
        """`target` is the format's name, for messages."""
        super().__init__(export.data.path, export.data.metadata)
        self._export, self._target = export, target
        self._closes_last_episode = closes_last_episode
        self._last_rows = np.cumsum(export.lengths) - 1
        self.observations = self._members(OBSERVATION)
        self.actions = self._members(ACTION)
        successors = [("next", *key) for key in self.observations]
        self._has_successors = all(key in export.fields for key in successors)
        self.may_lack_successors = MISSING in export.fields or not self._has_successors
        own = {*self.observations, *self.actions, *successors, *_OUTCOMES, EPISODE_ID}
        self.extras = [key for key in export.fields if key not in own]
        for key in _OUTCOMES:
            if key in export.fields and np.prod(shape := export.fields[key][1]) != 1:
                raise InputError(
                    f"'{dotted(key)}' has rows of shape {list(shape)}, and {target} holds one "
                    "value per step. Convert to an rbtool buffer."
                )
        self.unfinished = self.early_ends = self.lost_successors = self.discontinuities = 0

    def chunks(self) -> Iterator[Steps]:
        chunks = self._numbered(filter(count_rows, self._export.data.chunks()))
        self.unfinished = self.early_ends = self.lost_successors = self.discontinuities = 0
        start, previous = 0, None
        for steps in chunks if self._has_successors else paired_chunks(chunks):
            rows = start + np.arange(count_rows(steps))
            is_last = rows == self._last_rows[steps[EPISODE_ID]]
            steps = self._with_outcomes(steps, is_last, rows)
            self._count_discontinuities(steps, is_last, previous)
            start, previous = start + len(rows), None if is_last[-1] else steps
            yield steps

    def pieces(self) -> Iterator[Piece]:
        return replace(self._export, data=self).pieces()

    def last_flags(self, *keys: Key) -> Array:
        """For each of these flags, its value on each episode's last step."""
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
                    f"'{dotted(key)}' is not an array of numbers, so {self._target} cannot hold "
                    "it. Drop that field, or convert to an rbtool buffer."
                )

    def losses(self, dropped: Iterable[Key]) -> list[str]:
        """What every such format has to say, given the fields that it left out."""
        target, fields, losses = self._target, self._export.fields, []
        if names := quoted_list(map(dotted, dropped)):
            losses.append(
                f"These fields were dropped, since {target} has no place for them: {names}."
            )
        if REWARD not in fields:
            losses.append(
                f"The data has no rewards, and {target} needs them, so each was written as 0. "
                "Use the result for behaviour cloning only."
            )
        if TERMINATED not in fields:
            losses.append("The data does not say which steps are terminal, so none was marked so.")
        if self.unfinished:
            losses.append(
                f"{target} cannot leave an episode open, so it holds "
                f"{counted(self.unfinished, 'unfinished episode')} as truncated."
            )
        if any(dtype == BFLOAT16 for dtype, _ in fields.values()):
            losses.append(f"{target} has no bfloat16, so such values were written as float32.")
        return losses

    def _members(self, root: Key) -> list[Key]:
        """In the order of their space."""
        export = self._export
        space = export.observation_space if root == OBSERVATION else export.action_space
        stored = [key for key in export.fields if is_under(key, root)]
        declared = [key for key in leaf_spaces(space, root) if key in stored]
        if not stored:
            raise InputError(f"The data has no '{root[0]}', and {self._target} needs one.")
        return list(dict.fromkeys(declared + stored))

    def _numbered(self, chunks: Iterable[Steps]) -> Iterator[Steps]:
        start = 0
        for steps in chunks:
            rows = start + np.arange(count_rows(steps))
            start += len(rows)
            steps = {key: _widened(values) for key, values in steps.items()}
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
        """Known successors that are not the following observation of their episode."""
        within, across = np.zeros(len(is_last) - 1, bool), False
        for key in self.observations:
            within |= rows_differ(steps["next", *key][:-1], steps[key][1:])
            if previous is not None and not previous[MISSING][-1, 0]:
                across |= bool(rows_differ(previous["next", *key][-1:], steps[key][:1])[0])
        self.discontinuities += (
            int((within & ~(is_last | steps[MISSING][:, 0])[:-1]).sum()) + across
        )


def undescribed(metadata: Metadata, target: str) -> list[str]:
    """A sentence on the metadata that a format with no place for any leaves out."""
    parts = {
        "observation space": metadata.observation_space is not None,
        "action space": metadata.action_space is not None,
        "environment": metadata.env,
        "column names": metadata.observation_names or metadata.action_names,
        "action labels": metadata.action_labels,
        "reference scores": metadata.reference_scores,
        "provenance": metadata.provenance,
    }
    names = ", ".join(name for name, is_recorded in parts.items() if is_recorded)
    return [f"{target} has no place for this metadata: {names}."] if names else []


def _widened(values: Array) -> Array:
    if values.dtype != BFLOAT16:
        return values
    return (values.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
