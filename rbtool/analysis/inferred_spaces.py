"""The spaces that values suggest, for data that records none."""

import math

import numpy as np
from gymnasium import spaces

from rbtool.analysis.summary import Summary
from rbtool.data.spaces import Space
from rbtool.data.statistics import MOST_DISTINCT, FieldStatistics
from rbtool.data.steps import ACTION, OBSERVATION, Key
from rbtool.errors import InputError


def infer_observation_space(summary: Summary) -> Space:
    return _space_of(summary.fields_under(OBSERVATION))


def _space_of(fields: dict[Key, FieldStatistics]) -> Space:
    if () in fields:
        if fields[()].dtype == np.uint8:
            return spaces.Box(0, 255, fields[()].shape, np.uint8)
        return spaces.Box(-np.inf, np.inf, fields[()].shape)
    members = {
        name: _space_of({key[1:]: f for key, f in fields.items() if key[0] == name})
        for name in dict.fromkeys(key[0] for key in fields)
    }
    is_tuple = list(members) == [str(position) for position in range(len(members))]
    return spaces.Tuple(members.values()) if is_tuple else spaces.Dict(members)


def infer_action_space(summary: Summary) -> Space:
    field = summary.fields.get(ACTION)
    if field is None or not field.numeric:
        raise InputError(f"The actions in {summary.source} are not one array of numbers.")
    space: Space
    if field.dtype.kind in "biu" and math.prod(field.shape) == 1:
        start = min(0, int(field.low.min()))
        space = spaces.Discrete(int(field.high.max()) - start + 1, start=start)
        if space.n > MOST_DISTINCT:
            raise InputError(
                f"The actions in {summary.source} are whole numbers up to {field.high.max():.0f}, "
                "too many to be discrete. Pass the env, or store them as floats."
            )
    else:
        low, high = (np.asarray(bound, np.float32) for bound in (field.low, field.high))
        space = spaces.Box(low, high, field.shape)
    return space
