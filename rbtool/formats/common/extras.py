"""Per-step data beyond the step layout, such as infos and simulator states."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from rbtool import wording
from rbtool.data.dataset import Dataset, Problem
from rbtool.data.steps import Key, dotted
from rbtool.formats.common.stored_columns import Column
from rbtool.wording import quoted_list

INFO: Key = ("info",)
SUCCESSOR_MISSING: Key = ("successor_missing",)
"""The info that carries `next.missing` through a format that has no place for it."""
RESERVED_NAMES = ("observation", "action", "next", "collector", "info")
_MOST_NAMED = 8


class Extra(NamedTuple):
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    """Of a row."""
    surplus: int
    """How many more rows it has than its episode has steps."""


class Extras:
    """Finds the arrays that can be fields: numbers of one shape, for each step of each episode."""

    def __init__(self, most_surplus: int = 0) -> None:
        self.kept: dict[Key, Extra] = {}
        self._skipped: dict[Key, str] = {}
        self._most_surplus = most_surplus
        self._is_first = True

    def see(self, columns: Mapping[Key, Column], steps: int) -> None:
        """Take in one more episode."""
        for key in [key for key in self.kept if key not in columns]:
            self.skip(key, "not in every episode")
        for key, column in columns.items():
            if key in self._skipped:
                continue
            if reason := self._objection(key, column, steps):
                self.skip(key, reason)
            else:
                dtype = np.promote_types(self.kept.get(key, column).dtype, column.dtype)
                self.kept[key] = Extra(dtype, column.shape[1:], column.shape[0] - steps)
        self._is_first = False

    def skip(self, key: Key, reason: str) -> None:
        self.kept.pop(key, None)
        self._skipped.setdefault(key, reason)

    def report(self, dataset: Dataset) -> None:
        if self._skipped:
            names = wording.listed(
                [f"'{'/'.join(key)}' ({why})" for key, why in self._skipped.items()], _MOST_NAMED
            )
            dataset.note(Problem("skipped_fields", "info", f"These arrays were skipped: {names}."))

    def _objection(self, key: Key, column: Column, steps: int) -> str | None:
        if column.content != "numbers":
            return "not an array of numbers"
        if not column.shape:
            return "a single value"
        surplus = column.shape[0] - steps
        if not 0 <= surplus <= self._most_surplus:
            return f"length {column.shape[0]:,} for {wording.counted(steps, 'step')}"
        if self._is_first:
            return None
        if key not in self.kept:
            return "not in every episode"
        is_alike = (self.kept[key].shape, self.kept[key].surplus) == (column.shape[1:], surplus)
        return None if is_alike else "its shape varies"


def info_paths(keys: Iterable[Key]) -> dict[Key, Key]:
    """Where each field goes among a format's infos. One whose place is taken gets none."""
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


def moved_to_infos(paths: Mapping[Key, Key], target: str) -> list[str]:
    """A sentence on the fields that will read back under another name."""
    names = quoted_list(dotted(key) for key in paths if key[:1] != INFO)
    return (
        [f"These fields were put among the infos, the only place {target} has: {names}."]
        if names
        else []
    )
