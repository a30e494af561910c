"""What a schema does to the actions, rewards and NaNs of steps that are not a table."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from rbtool.data.dataset import Dataset
from rbtool.data.metadata import Metadata
from rbtool.data.steps import (
    ACTION,
    DONE,
    EPISODE_ID,
    NEXT_OBSERVATION,
    OBSERVATION,
    REWARD,
    Array,
    Key,
    Steps,
    dotted,
    is_under,
)
from rbtool.errors import InputError, nearest
from rbtool.formats.common.names import Header, label_key
from rbtool.logs.actions import bounded_space
from rbtool.logs.formula import Formula, Term, in_each_row, pick
from rbtool.logs.schema import Action
from rbtool.logs.timeline import are_finite, changes, hold_values, moved
from rbtool.wording import counted, shown


class ActionRule:
    """Bounds or labels. The schema's names for the columns become the action's names."""

    def __init__(self, entries: Sequence[Action], first: Steps, source: Dataset) -> None:
        self._path, self._labels = source.path, entries[0].labels
        if not (self._labels or entries[0].low):
            raise InputError(
                f"{source.path} is not a table, so the schema's `action` cannot pick columns. "
                "Give `low` and `high`, or `labels`, or remove it."
            )
        if ACTION not in first or (first[ACTION].dtype.kind not in "biuf" and not self._labels):
            raise InputError(f"The actions of {source.path} are not one array of numbers.")
        shape, recorded = first[ACTION].shape[1:], source.metadata.action_space
        width = math.prod(shape)
        if len(entries) not in (1, width) or (self._labels and width != 1):
            raise InputError(
                f"An action of {source.path} has {counted(width, 'value')}, and the schema "
                f"describes {len(entries)}. Give an entry for each value, or one low and high."
            )
        self._start = int(recorded.start) if isinstance(recorded, spaces.Discrete) else 0
        self._space: spaces.Box | spaces.Discrete
        if self._labels:
            self._space = spaces.Discrete(len(self._labels), start=self._start)
            if isinstance(recorded, spaces.Discrete) and recorded.n != len(self._labels):
                raise InputError(
                    f"{source.path} has {counted(int(recorded.n), 'action')}, and the schema gives "
                    f"{counted(len(self._labels), 'label')}. Give one for each."
                )
        else:
            parts = [(action, width // len(entries)) for action in entries]
            dtype = first[ACTION].dtype if first[ACTION].dtype.kind == "f" else np.float32
            self._space = bounded_space(parts, shape or (1,), dtype)
        self.metadata: dict[str, Any] = {
            "action_space": self._space,
            "action_labels": list(self._labels) or None,
        }
        names = [action.column for action in entries if action.column not in (None, "action")]
        if len(names) == width:
            self.metadata["action_names"] = names

    def apply(self, steps: Steps, numbers: Array) -> None:
        actions = given = steps[ACTION]
        if self._labels:
            if actions.dtype.hasobject:
                codes = {label_key(one): self._start + i for i, one in enumerate(self._labels)}
                actions = np.array([codes.get(label_key(str(one)), np.nan) for one in given.flat])
            wrong = ~np.isin(actions.reshape(-1), self._start + np.arange(len(self._labels)))
            if wrong.any():
                raise InputError(
                    f"{self._path}, row {numbers[wrong.argmax()]}: the schema has no label for "
                    f"the action {shown(given.flat[wrong.argmax()])}. Give one for each action."
                )
        shape = self._space.shape or ()
        steps[ACTION] = actions.astype(self._space.dtype).reshape(len(actions), *shape)


class RewardRule:
    """A formula over fields, and over the names that a flat field's values have."""

    def __init__(self, text: str, first: Steps, metadata: Metadata, path: Path) -> None:
        self._path, self._metadata = path, metadata
        self._places: dict[str, tuple[Key, tuple[int, ...]]] = {}
        named = {OBSERVATION: metadata.observation_names, ACTION: metadata.action_names}
        for key, names in named.items():
            if names and key in first and first[key].shape[1:] == (len(names),):
                self._places |= {name: (key, (i,)) for i, name in enumerate(names)}
            elif names and key in first and len(names) == 1:
                self._places[names[0]] = key, ()
        # `reward` is short for next.reward, and so on.
        self._places |= {dotted(key[1:]): (key, ()) for key in first if is_under(key, ("next",))}
        self._places |= {dotted(key): (key, ()) for key in first}
        self.formula = Formula(text, Header(path, list(self._places)))
        self.keys = [self._key(term, first) for term in self.formula.terms]
        self.reads_successor = any(is_under(key, NEXT_OBSERVATION) for key in self.keys)

    def _key(self, term: Term, first: Steps) -> Key:
        key = self._places[term.column][0]
        key = ("next", *key) if term.is_next else key
        is_text = key in first and first[key].dtype.hasobject
        if key not in first or (is_text and term.equals is None and key != ACTION):
            raise InputError(
                f"The schema's reward reads '{dotted(key)}', and {self._path} has no such numbers. "
                "Use another field."
            )
        return key

    def compute(self, steps: Steps, numbers: Array) -> Array:
        values = {
            term: self._read(term, key, in_each_row(steps[key], self._places[term.column][1]))
            for term, key in zip(self.formula.terms, self.keys, strict=True)
        }
        with np.errstate(over="ignore"):
            rewards = self.formula.compute(values, len(numbers)).astype(np.float32)
        if (wrong := ~np.isfinite(rewards)).any():
            raise InputError(
                f"{self._path}, row {numbers[wrong.argmax()]}: the reward "
                f"{shown(self.formula.text)} is {rewards[wrong.argmax()]}. Guard its divisions, "
                "roots and logarithms with max or where, or put `missing: split` in the schema."
            )
        return rewards[:, None]

    def _read(self, term: Term, key: Key, rows: Array) -> Array:
        if term.equals is None:
            return pick(term, rows)
        wanted = label_key(term.equals)
        if rows.dtype.hasobject:
            return pick(term, np.vectorize(lambda cell: label_key(str(cell)) == wanted)(rows))
        labels = (key == ACTION and self._metadata.action_labels) or []
        if wanted not in (keys := list(map(label_key, labels))):
            raise InputError(
                f"The schema's reward compares '{dotted(key)}' with {shown(term.equals)}, which is "
                f"not one of its labels. {nearest(term.equals, labels, 'Compare with a number.')}"
            )
        start = getattr(self._metadata.action_space, "start", 0)
        return pick(term, rows == start + keys.index(wanted))


def value_keys(first: Steps, reward: RewardRule | None) -> list[Key]:
    """The fields that training reads, where they can hold NaN."""
    roots = [OBSERVATION, ACTION, NEXT_OBSERVATION, *(reward.keys if reward else [REWARD])]
    return [
        key
        for key, rows in first.items()
        if rows.dtype.kind == "f" and any(is_under(key, root) for root in roots)
    ]


class Holder:
    """Repeats an episode's latest finite value, across chunks."""

    def __init__(self, keys: Sequence[Key]) -> None:
        self._successors = [k for k in keys if is_under(k, NEXT_OBSERVATION) and k[1:] in keys]
        self._keys = [key for key in keys if key not in self._successors]
        self._latest: dict[int, Steps] = {}
        self.rows = 0
        """How many were filled."""

    def fill(self, steps: Steps) -> Array:
        """Changes the steps, and gives which of them are whole now."""
        order = np.argsort(steps[EPISODE_ID], kind="stable")
        ids, lasts = steps[EPISODE_ID][order], changes(steps[EPISODE_ID][order])
        starts = np.append(True, moved(lasts, 1)[1:])
        was_whole = self._are_whole(steps)
        if not was_whole.all():
            for key in self._keys:
                steps[key] = values = np.array(steps[key], order="C")
                for row in order[starts & ~was_whole[order]]:
                    if latest := self._latest.get(int(steps[EPISODE_ID][row])):
                        values[row] = np.where(np.isfinite(values[row]), values[row], latest[key])
                hold_values(values, starts, order)
            for key in self._successors:  # The value before a successor is its observation.
                steps[key] = np.where(np.isfinite(steps[key]), steps[key], steps[key[1:]])
        for episode, row in zip(ids[lasts].tolist(), order[lasts], strict=True):
            self._latest.pop(episode, None)
            if not steps[DONE][row, 0]:
                self._latest[episode] = {key: np.array(steps[key][row]) for key in self._keys}
        is_whole = self._are_whole(steps)
        self.rows += int((is_whole & ~was_whole).sum())
        return is_whole

    def _are_whole(self, steps: Steps) -> Array:
        whole = np.ones(len(steps[EPISODE_ID]), bool)
        for key in (*self._keys, *self._successors):
            whole &= are_finite(steps[key])
        return whole
