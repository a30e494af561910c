"""Actions that are unseen, saturated or forbidden."""

import numpy as np
from gymnasium import spaces

from rbtool.data.metadata import Metadata
from rbtool.data.steps import (
    ACTION,
    ACTION_MASK,
)
from tests.analysis.support import rows_of, walks


def test_unseen_saturated_and_forbidden_actions(found):
    steps = walks()
    steps[ACTION] = (3 * steps[ACTION]).clip(-1, 1)
    assert list(found(steps)) == ["saturated_actions"]

    steps[ACTION] = (steps[ACTION][:, 0] > 0).astype(int)
    steps[ACTION_MASK] = np.ones((len(steps[ACTION]), 4), bool)
    steps[ACTION_MASK][9] = False
    problems = found(steps, Metadata(action_space=spaces.Discrete(4)))
    assert rows_of(problems) == {"unseen_actions": [], "forbidden_actions": [9]}
    assert "actions 2, 3" in problems["unseen_actions"].message
