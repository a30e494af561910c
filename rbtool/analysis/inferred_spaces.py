"""The spaces that values suggest, for data that records none."""

import math

import numpy as np
from gymnasium import spaces

from rbtool.analysis.summary import Summary
from rbtool.data.spaces import Space, space_of_leaves
from rbtool.data.statistics import MOST_DISTINCT, FieldStatistics
from rbtool.data.steps import ACTION, ACTION_MASK, OBSERVATION
from rbtool.data.values import BFLOAT16
from rbtool.errors import InputError


def infer_observation_space(summary: Summary) -> Space:
    fields = summary.fields_under(OBSERVATION)
    return space_of_leaves({key: _space_of(field) for key, field in fields.items()})


def _space_of(field: FieldStatistics) -> Space:
    if field.dtype.hasobject:
        raise InputError(
            "The observations hold text or objects, and the data records no space for them. "
            "Leave that part out with `rbtool convert --drop`."
        )
    if field.dtype == np.uint8:
        return spaces.Box(0, 255, field.shape, np.uint8)
    is_wide = field.dtype != BFLOAT16 and not np.can_cast(field.dtype, np.float32)
    return spaces.Box(-np.inf, np.inf, field.shape, np.float64 if is_wide else np.float32)


def infer_action_space(summary: Summary) -> Space:
    field = summary.fields.get(ACTION)
    if field is None or not field.numeric:
        raise InputError(f"The actions in {summary.source} are not one array of numbers.")
    space: Space
    if field.dtype.kind in "biu" and math.prod(field.shape) == 1:
        # Actions may be numbered from 1. A mask has a flag for each action from 0 on.
        start = int(field.low.min())
        if any(key[-1:] == ACTION_MASK for key in summary.fields):
            start = min(0, start)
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
