"""Logs that state a planned action: with honest jitter, and with something else in its place."""

import numpy as np
import pytest

from rbtool.analysis.inspection import summarize
from rbtool.data.steps import ACTION, EPISODE_ID, OBSERVATION, PLANNED_ACTION
from tests.analysis.support import Chunked

ROWS = 3000
_RANDOM = np.random.default_rng(0)
SEEN, NOISE = _RANDOM.normal(size=(2, ROWS))
CAUSE = np.convolve(_RANDOM.normal(size=ROWS), np.full(25, 0.2), "same")
PLAN = 0.3 * SEEN + 0.5 * CAUSE


def messages(plan, jitter, episode_length=ROWS):
    """Gives the findings on causes. The first of the two actions is always honest."""
    plans = np.column_stack([PLAN, plan])
    actions = (plans + np.column_stack([0.3 * NOISE[::-1], jitter])).clip(-1, 1)
    steps = {OBSERVATION: SEEN[:, None], ACTION: actions, PLANNED_ACTION: plans}
    steps[EPISODE_ID] = np.arange(ROWS) // episode_length
    problems = summarize(Chunked(steps, 1000)).problems
    kinds = "contradicted_plan", "unobserved_cause"
    return [one.message for one in problems if one.kind in kinds]


@pytest.mark.parametrize(
    ("plan", "jitter"),
    [
        (2 * PLAN, 0.5 * NOISE),
        (np.sign(PLAN), 0.5 * NOISE),
        (PLAN, 0.2 * np.exp(NOISE)),
        (PLAN, 0.3 * NOISE * (SEEN > 1)),
    ],
    ids=["often clipped", "on or off", "skewed", "in some states"],
)
def test_a_lasting_cause_that_acts_through_the_plan_is_not_reported(plan, jitter):
    assert messages(plan, jitter) == []


@pytest.mark.parametrize(
    ("plan", "jitter", "fault"),
    [
        (2 * PLAN, 0 * NOISE, "is always 0"),
        (0.3 * PLAN, 0 * NOISE + 0.1, "is the same in nearly every step"),
        (PLAN, 0.2 * NOISE + 0.1 * np.abs(SEEN), "from the state and the plan"),
        (PLAN + 0.3 * NOISE, -0.3 * NOISE, "from the state and the plan"),
        (PLAN, 0.3 * NOISE[: ROWS // 2].repeat(2), "from the past"),
        (0.3 * SEEN, 0.2 * NOISE + 0.1 * CAUSE[::-1], "from the past"),
    ],
    ids=["only clipped", "offset", "feedback", "noisy record", "held", "bypassed"],
)
def test_a_difference_that_is_no_fresh_jitter_is_reported(plan, jitter, fault):
    (message,) = messages(plan, jitter)
    assert fault in message and "'action'[1]" in message


def test_a_plan_is_checked_where_episodes_have_one_step():
    assert messages(PLAN, 0.3 * NOISE, episode_length=1) == []
    assert messages(PLAN, 0.2 * (NOISE + SEEN), episode_length=1)
