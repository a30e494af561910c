"""Aligning data with a policy: its columns in the policy's order, its actions by their labels."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from gymnasium import spaces

from rbtool.data.dataset import Dataset
from rbtool.data.metadata import Metadata
from rbtool.data.steps import ACTION, ACTION_MASK, NEXT_OBSERVATION, OBSERVATION, UNOBSERVED, Steps


def with_names(dataset: Dataset, wanted: Metadata) -> Dataset:
    """Return the dataset with its observations and actions numbered as in `wanted`.

    That changes it only if it has the wanted columns in another order, or some of the labels.
    Any further columns become `UNOBSERVED` fields.
    """
    own = dataset.metadata
    columns = _positions(wanted.observation_names, own.observation_names)
    actions = _positions(own.action_labels, wanted.action_labels)
    if columns is None and actions is None:
        return dataset
    return _Aligned(dataset, wanted, columns, actions)


def _positions(names: list[str] | None, among: list[str] | None) -> list[int] | None:
    """Return the place of each name among others, or None if they are equal or one is absent."""
    if names and among and names != among and set(names) <= set(among):
        return [among.index(name) for name in names]
    return None


class _Aligned(Dataset):
    def __init__(
        self, data: Dataset, wanted: Metadata, columns: list[int] | None, actions: list[int] | None
    ) -> None:
        super().__init__(data.path, replace(data.metadata))
        self.format, self.episodic = data.format, data.episodic
        self.schema = getattr(data, "schema", None)
        self._data, self._columns, self._actions = data, columns, actions
        self._start = getattr(data.metadata.action_space, "start", 0)
        self._labels = len(wanted.action_labels or ())
        if columns is not None:
            self.metadata.observation_names = wanted.observation_names
            self.metadata.observation_space = None
        if actions is not None:
            self.metadata.action_labels = wanted.action_labels
            self.metadata.action_space = spaces.Discrete(self._labels)

    def chunks(self) -> Iterator[Steps]:
        for chunk in self._data.chunks():
            yield self._rearranged(dict(chunk))
        self.notes = self._data.notes

    def damage(self) -> list[str] | None:
        return self._data.damage()

    def _rearranged(self, steps: Steps) -> Steps:
        if self._columns is not None:
            for key in {OBSERVATION, NEXT_OBSERVATION} & steps.keys():
                for column, name in enumerate(self._data.metadata.observation_names or ()):
                    if column not in self._columns:
                        steps[*key[:-1], *UNOBSERVED, name] = steps[key][:, [column]]
                steps[key] = steps[key][:, self._columns]
        if self._actions is not None:
            steps[ACTION] = np.array(self._actions)[steps[ACTION] - self._start]
            for key in {ACTION_MASK, ("next", *ACTION_MASK)} & steps.keys():
                masks = np.zeros((len(steps[key]), self._labels), bool)
                masks[:, self._actions] = steps[key]
                steps[key] = masks
        return steps
