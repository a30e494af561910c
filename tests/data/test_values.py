import json

import numpy as np
import pytest
from gymnasium import spaces

from rbtool.data import values
from rbtool.data.spaces import space_from_json, space_to_json
from rbtool.errors import InputError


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


@pytest.mark.parametrize(
    "space",
    [
        spaces.Box(np.float32([-np.inf, 0]), np.float32([1, np.inf])),
        spaces.Box(0, 255, (4, 84, 84), np.uint8),
        spaces.Discrete(3, start=-1),
        spaces.MultiDiscrete([2, 5], start=[1, 0]),
        spaces.MultiBinary([2, 3]),
        spaces.Text(8, min_length=2, charset="abc"),
        spaces.Dict([("z", spaces.Discrete(2)), ("a", spaces.Tuple([spaces.MultiBinary(4)]))]),
    ],
)
def test_spaces_survive_strict_json(space):
    back = space_from_json(through_json(space_to_json(space)))
    assert back == space
    assert repr(back) == repr(space)


def test_unsupported_space_is_named():
    with pytest.raises(InputError, match="Graph space"):
        space_to_json(spaces.Graph(spaces.Discrete(2), None))
