"""Aligning data with a policy: its columns in the policy's order, its actions by their labels."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from gymnasium import spaces

from rbtool.data.action_parts import labels_of
from rbtool.data.dataset import Dataset
from rbtool.data.metadata import Metadata
from rbtool.data.spaces import leaf_spaces, space_of_leaves
from rbtool.data.steps import (
    ACTION,
    ACTION_MASK,
    NEXT_OBSERVATION,
    OBSERVATION,
    UNOBSERVED,
    Array,
    Key,
    Steps,
    dotted,
)
from rbtool.logs.categories import categories_of


def with_names(dataset: Dataset, wanted: Metadata) -> Dataset:
    """Return the dataset with its observations and actions numbered as in `wanted`.

    That changes it only if it has the wanted columns in another order, or some of the labels.
    Any further columns become `UNOBSERVED` fields, with one for each label of a category.
    """
    own = dataset.metadata
    columns = _positions(wanted.observation_names, own.observation_names)
    keys = [key[1:] for key in _action_keys(dataset)]
    actions = {
        key: found
        for key in keys
        if (found := _positions(*(labels_of(one.action_labels, key) for one in (own, wanted))))
    }
    if columns is None and not actions:
        return dataset
    return _Aligned(dataset, wanted, columns, actions)


def _action_keys(dataset: Dataset) -> list[Key]:
    """Return the fields of the action that may have labels."""
    space, labels = dataset.metadata.action_space, dataset.metadata.action_labels
    if not isinstance(labels, dict):
        return [ACTION]
    return (
        [(*ACTION, name) for name in labels] if space is None else list(leaf_spaces(space, ACTION))
    )


def _positions(names: list[str] | None, among: list[str] | None) -> list[int] | None:
    """Return the place of each name among others, or None if they are equal or one is absent."""
    if names and among and names != among and set(names) <= set(among):
        return [among.index(name) for name in names]
    return None


class _Aligned(Dataset):
    def __init__(
        self,
        data: Dataset,
        wanted: Metadata,
        columns: list[int] | None,
        actions: dict[Key, list[int]],
    ) -> None:
        super().__init__(data.path, replace(data.metadata))
        self.format, self.episodic = data.format, data.episodic
        self.schema = getattr(data, "schema", None)
        self._data, self._columns, self._actions = data, columns, actions
        space = data.metadata.action_space
        self._leaves = {} if space is None else leaf_spaces(space)
        labels = {key: labels_of(wanted.action_labels, key) or [] for key in actions}
        self._labels = len(labels.get((), ()))
        if columns is not None:
            self.metadata.observation_names = wanted.observation_names
            self.metadata.observation_space = None
            self.metadata.observation_labels = {
                one.name: list(one.labels) for one in categories_of(self.metadata)
            } or None
        self._categories = {one.name: one for one in categories_of(data.metadata)}
        if isinstance(own := self.metadata.action_labels, dict):
            self.metadata.action_labels = own | {dotted(key): one for key, one in labels.items()}
        elif actions:
            self.metadata.action_labels = wanted.action_labels
        if actions and (self._leaves or () in actions):
            choices = {key: spaces.Discrete(len(one)) for key, one in labels.items()}
            self.metadata.action_space = space_of_leaves(self._leaves | choices, is_sorted=False)

    def chunks(self) -> Iterator[Steps]:
        for chunk in self._data.chunks():
            yield self._rearranged(dict(chunk))
        self.notes = self._data.notes

    def damage(self) -> list[str] | None:
        return self._data.damage()

    def _as_fields(self, name: str, values: Array) -> dict[str, Array]:
        if (category := self._categories.get(name)) is None:
            return {name: values}
        flags = category.one_hot(values).astype(np.float32)
        return dict(zip(category.flag_names, flags.T, strict=True))

    def _rearranged(self, steps: Steps) -> Steps:
        if self._columns is not None:
            for key in {OBSERVATION, NEXT_OBSERVATION} & steps.keys():
                for column, name in enumerate(self._data.metadata.observation_names or ()):
                    if column not in self._columns:
                        for own, values in self._as_fields(name, steps[key][:, column]).items():
                            steps[*key[:-1], *UNOBSERVED, own] = values[:, None]
                steps[key] = steps[key][:, self._columns]
        for key, numbers in self._actions.items():
            start = getattr(self._leaves.get(key), "start", 0)
            steps[ACTION + key] = np.array(numbers)[steps[ACTION + key] - start]
        if () in self._actions:
            for key in {ACTION_MASK, ("next", *ACTION_MASK)} & steps.keys():
                masks = np.zeros((len(steps[key]), self._labels), bool)
                masks[:, self._actions[()]] = steps[key]
                steps[key] = masks
        return steps
