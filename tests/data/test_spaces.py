"""Spaces as they are saved."""

import json

import numpy as np
import pytest
from gymnasium import spaces

from rbtool.data.spaces import space_from_json, space_to_json
from rbtool.errors import InputError


def through_json(entry):
    return json.loads(json.dumps(entry, allow_nan=False))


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
