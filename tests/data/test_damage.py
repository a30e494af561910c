"""Saved content is held to exact types."""

from collections.abc import Sequence
from typing import Literal, NotRequired

import numpy as np
import pytest
from typing_extensions import TypedDict

from rbtool import InputError
from rbtool.data.damage import SavedCount, blaming, expect
from rbtool.options import Finite


class Record(TypedDict):
    count: SavedCount
    kind: NotRequired[Literal["a", "b"]]
    names: NotRequired[Sequence[str]]
    score: NotRequired[Finite | None]
    rows: NotRequired[np.ndarray]


def test_unknown_keys_and_any_text_are_allowed():
    record = {"count": 2, "names": ("\ud800",), "score": 1, "rows": np.ones(1), "\ud800": 0}
    expect(record, Record, "record")


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("count", 2.0),
        ("count", True),
        ("count", 2**63),
        ("kind", []),
        ("kind", "\ud800"),
        ("names", "text"),
        ("score", np.ones(1)),
        ("score", 10**400),
        ("score", float("inf")),
        ("rows", [1]),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_value_of_another_type_is_damage(key, value):
    message = rf"^save is damaged: record\.{key} must be .*\. Restore it from a copy\.$"
    with pytest.raises(InputError, match=message), blaming("save"):
        expect({"count": 1, key: value}, Record, "record")


def test_a_missing_key_is_damage():
    with pytest.raises(InputError, match=r"it lacks record\.count"):
        expect({}, Record, "record")
