"""Arrays for fields that no space describes: a transform's, an info's or a policy's own."""

import numpy as np

from rbtool.buffers.rows import describe_difference, layout_of
from rbtool.data.steps import Steps
from rbtool.errors import InputError


class FieldArray:
    """Allocated once the first value shows its fields. `maker` is who to blame if they change."""

    def __init__(self, length: int, maker: str) -> None:
        self._length, self._maker = length, maker
        self.leaves: Steps = {}

    def __setitem__(self, t: int, fields: Steps) -> None:
        if not self.leaves:
            for key, value in fields.items():
                self.leaves[key] = np.empty((self._length, *value.shape), value.dtype)
        require_alike({key: v[None] for key, v in fields.items()}, self.leaves, self._maker)
        for key, rows in self.leaves.items():
            rows[t, ...] = fields[key]

    def __getitem__(self, t: int) -> Steps:
        return {key: rows[t, ...].copy() for key, rows in self.leaves.items()}


class RootArray(FieldArray):
    """The second value decides the layout, since the first reset's info may lack keys."""

    def __setitem__(self, t: int, fields: Steps) -> None:
        if t == 0:
            self._first = {key: value.copy() for key, value in fields.items()}
            return
        super().__setitem__(t, fields)
        for key, rows in self.leaves.items() if t == 1 else ():
            first = self._first[key]
            if first.shape == rows.shape[1:] and first.dtype.hasobject == rows.dtype.hasobject:
                rows[0, ...] = first
            else:
                rows[0, ...] = None if rows.dtype.hasobject else 0

    def __getitem__(self, t: int) -> Steps:
        return super().__getitem__(t) if t else {k: v.copy() for k, v in self._first.items()}


def require_alike(new: Steps, known: Steps, maker: str) -> None:
    if difference := describe_difference(layout_of(new), layout_of(known), "an earlier step"):
        raise InputError(f"The {maker}'s output changed: {difference}. Keep it the same.")
