"""A schema's bounds and labels, for the actions of data that is no table."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from rbtool.data.dataset import Dataset
from rbtool.data.spaces import Space, leaf_spaces, space_of_leaves
from rbtool.data.steps import ACTION, Array, Key, Steps, dotted, fields_under, is_under
from rbtool.errors import InputError
from rbtool.logs.actions import Labels, bounded_space, require_all_bounded
from rbtool.logs.names import Header
from rbtool.logs.schema import ActionSchema
from rbtool.wording import counted, shown

Entries = Mapping[str | None, ActionSchema]


class _Leaf(NamedTuple):
    """One field of the repaired action, and the values of the source's that it is made from."""

    origin: Key
    columns: slice
    space: Space
    labels: Labels

    def take(self, steps: Steps) -> Array:
        rows = steps[ACTION + self.origin]
        return rows.reshape(len(rows), -1)[:, self.columns]


class ActionRepair:
    """Gives actions a space. An array of several values, some with labels, becomes a Dict."""

    def __init__(self, entries: Entries, first: Steps, source: Dataset) -> None:
        self._path, self._fields = source.path, fields_under(first, ACTION)
        recorded, names = source.metadata.action_space, source.metadata.action_names
        self._recorded = {} if recorded is None else leaf_spaces(recorded)
        labels: Any = {}
        if self._fields.keys() - {()}:
            self._leaves, labels = self._of_fields(entries), source.metadata.action_labels
        elif len(entries) > 1 and any(entry.labels for entry in entries.values()):
            self._leaves, names = self._of_columns(entries), None
        else:
            self._leaves = {(): self._of_array(entries)}
            given = [name for name in entries if name not in (None, "action")]
            names = given if len(given) == self._fields[()][0].size else names
        labels = dict(labels or {})
        labels |= {
            dotted(key): own for key, one in self._leaves.items() if (own := one.labels.names)
        }

        self.space = space_of_leaves(
            {key: leaf.space for key, leaf in self._leaves.items()}, is_sorted=False
        )
        self.metadata: dict[str, Any] = {
            "action_space": self.space,
            "action_names": names,
            "action_labels": labels.get("", labels) or None,
        }
        """What changes in the source's metadata. The schema's names become the action's."""

    def convert(self, steps: Steps, place: Callable[[int], str]) -> Steps:
        """Return steps whose actions have the space's dtypes and shapes, with labels as numbers."""
        actions = {key: _converted(leaf, steps, place) for key, leaf in self._leaves.items()}
        return _with_actions(steps, actions)

    def with_new_fields(self, steps: Steps) -> Steps:
        """Return steps that are laid out as converted ones are, but whose actions are all 0."""
        rows = len(next(iter(self._fields.values())))
        actions = {
            key: np.zeros((rows, *(leaf.space.shape or ())), leaf.space.dtype)
            for key, leaf in self._leaves.items()
        }
        return _with_actions(steps, actions)

    def _of_array(self, entries: Entries) -> _Leaf:
        """Describe an action that stays one array: a choice, or amounts."""
        require_all_bounded(entries)
        entry = next(iter(entries.values()))
        self._require_described(entry, ())
        width = self._require_entry_for_each(entries)
        if entry.labels:
            return self._leaf((), slice(None), entry)
        shape, dtype = self._fields[()].shape[1:], _float_dtype(self._fields[()])
        parts = [(name, bounds, width // len(entries)) for name, bounds in entries.items()]
        return _Leaf((), slice(None), bounded_space(parts, shape or (1,), dtype), Labels())

    def _of_columns(self, entries: Entries) -> dict[Key, _Leaf]:
        """Make a part of each of an array's values, under the name of its entry."""
        for entry in entries.values():
            self._require_described(entry, ())
        self._require_entry_for_each(entries)
        return {
            (str(name),): self._leaf((), slice(column, column + 1), entry)
            for column, (name, entry) in enumerate(entries.items())
        }

    def _of_fields(self, entries: Entries) -> dict[Key, _Leaf]:
        """Describe an action that is in parts already. Entries go by the parts' names."""
        keys = {dotted(key): key for key in self._fields}
        header = Header(f"The action of {self._path}", list(keys))
        found: dict[Key, ActionSchema] = {}
        for name, entry in entries.items():
            found |= {keys[part]: entry for part in header.require("action", [name or "*"])}
        leaves = {}
        for key in self._recorded if self._recorded.keys() == self._fields.keys() else self._fields:
            entry = found.get(key, ActionSchema())
            if key in self._recorded and not (entry.labels or entry.low):
                leaves[key] = _Leaf(key, slice(None), self._recorded[key], Labels())
            else:
                self._require_described(entry, key)
                leaves[key] = self._leaf(key, slice(None), entry)
        return leaves

    def _leaf(self, origin: Key, columns: slice, entry: ActionSchema) -> _Leaf:
        field, recorded = self._fields[origin], self._recorded.get(origin)
        shape = field.shape[1:] if columns == slice(None) else (1,)
        width, count = math.prod(shape), len(entry.labels)
        if not entry.labels:
            parts = [(dotted(origin), entry, width)]
            return _Leaf(
                origin, columns, bounded_space(parts, shape, _float_dtype(field)), Labels()
            )
        if width != 1:
            raise InputError(
                f"'{dotted(ACTION + origin)}' of {self._path} has {width} values, and `labels` are "
                "for one. Give an entry for each value, or one low and high."
            )
        if isinstance(recorded, spaces.Discrete) and recorded.n != count:
            raise InputError(
                f"{self._path} has {counted(int(recorded.n), 'action')}, and the schema gives "
                f"{counted(count, 'label')}. Give one for each."
            )
        start = int(recorded.start) if isinstance(recorded, spaces.Discrete) else 0
        return _Leaf(origin, columns, spaces.Discrete(count, start=start), Labels(entry.labels))

    def _require_described(self, entry: ActionSchema, key: Key) -> None:
        if not (entry.labels or entry.low):
            part = f" for '{dotted(key)}'" if key else ""
            raise InputError(
                f"{self._path} is not a table, so the schema's `action` cannot pick columns. Give "
                f"`low` and `high`, or `labels`{part}, or remove it."
            )
        if key not in self._fields or not (self._fields[key].dtype.kind in "biuf" or entry.labels):
            raise InputError(f"The actions of {self._path} are not one array of numbers.")

    def _require_entry_for_each(self, entries: Entries) -> int:
        """Return the number of values in the action's one array, if the entries fit that."""
        width = self._fields[()][0].size
        if len(entries) not in (1, width):
            raise InputError(
                f"An action of {self._path} has {counted(width, 'value')}, and the schema "
                f"describes {len(entries)}. Give an entry for each value, or one low and high."
            )
        return int(width)


def _converted(leaf: _Leaf, steps: Steps, place: Callable[[int], str]) -> Array:
    actions = given = leaf.take(steps)
    space = leaf.space
    if isinstance(space, spaces.Discrete):
        if given.dtype.hasobject:
            actions = space.start + np.array([leaf.labels.code(str(one)) for one in given.flat])
        if (wrong := ~np.isin(actions.reshape(-1), space.start + np.arange(space.n))).any():
            row = int(wrong.argmax())
            raise InputError(
                f"{place(row)}: the schema has no label for the action "
                f"{shown(given.flat[row])}. Give one for each action."
            )
    return actions.astype(space.dtype).reshape(len(given), *space.shape or ())


def _with_actions(steps: Steps, actions: Steps) -> Steps:
    """Return the steps with these fields of an action, in the place of their own."""
    changed: Steps = {}
    for key, rows in steps.items():
        own = {ACTION + part: values for part, values in actions.items()}
        changed |= own if is_under(key, ACTION) else {key: rows}
    return changed


def _float_dtype(field: Array) -> Any:
    return field.dtype if field.dtype.kind == "f" else np.float32
