"""Plain values as they are saved."""

import json

import numpy as np
import pytest

from rbtool.data import values


def through_json(entry):
    return json.loads(json.dumps(entry, allow_nan=False))


@pytest.mark.parametrize(
    "value",
    [
        None,
        2**70,
        "é",
        b"\xff",
        (0.7, float("inf")),
        {1: [2, (3,)], "$x": {"$tuple": 1}},
        np.int8(3),
    ],
)
def test_values_keep_their_types(value):
    assert repr(values.from_json(through_json(values.to_json(value)))) == repr(value)


def test_arrays_keep_dtype_and_shape():
    array = np.array([[1.5, np.nan]], np.float16)
    back = values.from_json(through_json(values.to_json(array)))
    np.testing.assert_array_equal(back, array, strict=True)


def test_other_objects_are_not_plain():
    with pytest.raises(values.NotPlainError, match="set"):
        values.to_json([{1}])
