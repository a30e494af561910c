import numpy as np
import pytest
from gymnasium import spaces

from rbtool.analysis.inspection import summarize
from rbtool.data.metadata import Metadata
from rbtool.data.steps import (
    ACTION,
    ACTION_MASK,
    DONE,
    EPISODE_ID,
    MISSING,
    NEXT_OBSERVATION,
    OBSERVATION,
    TERMINATED,
    TIMESTAMP,
    TRUNCATED,
    concatenate,
)
from tests.analysis.support import ENDS, Chunked, interleaved, recorded, walks


@pytest.fixture(params=[7, 1000])
def found(request):
    def problems(steps, metadata=None):
        summary = summarize(Chunked(steps, request.param, metadata or recorded()))
        return {problem.kind: problem for problem in summary.problems}

    return problems


def rows_of(problems):
    return {kind: list(problem.rows) for kind, problem in problems.items()}


def test_clean_data_has_no_problem(found):
    assert found(walks()) == found(interleaved(walks())) == {}


@pytest.mark.parametrize("has_ids", [False, True])
@pytest.mark.parametrize(("shift", "advice"), [(1, "shift_flags: -1"), (-1, "shift_flags: 1")])
def test_shifted_flags_name_the_true_ends(found, has_ids, shift, advice):
    steps = walks()
    steps[TERMINATED] = steps[DONE] = np.roll(steps[DONE], shift)
    if not has_ids:
        del steps[EPISODE_ID]
    problem = found(steps)["misplaced_end_flags"]
    assert problem.rows == ENDS[:5].tolist()
    assert advice in problem.message


def test_a_wrong_successor_among_interleaved_episodes(found):
    steps = interleaved(walks())
    steps[NEXT_OBSERVATION][100, 2] += 0.01
    assert rows_of(found(steps)) == {"successor_mismatch": [100]}


def test_steps_after_a_terminal(found):
    steps = walks()
    steps[TERMINATED][10] = steps[DONE][10] = True
    assert rows_of(found(steps)) == {"steps_after_terminal": [11]}


def test_flags_that_disagree(found):
    steps = walks()
    steps[DONE][49] = False
    assert rows_of(found(steps)) == {"inconsistent_flags": [49]}


def test_time_limits_stored_as_terminals(found):
    steps = walks([40, 12, 40, 40, 31])
    problem = found(steps)["time_limit_as_terminal"]
    assert (problem.rows, problem.severity) == ([39, 91, 131], "warning")
    assert "time_limit: 40" in problem.message
    steps[TRUNCATED] = steps[DONE].copy()
    assert found(steps) == {}


def test_terminals_without_a_reset(found):
    steps = walks([400])
    del steps[EPISODE_ID]
    steps[TERMINATED][[30, 100, 220, 390]] = steps[DONE][[30, 100, 220, 390]] = True
    assert rows_of(found(steps)) == {"terminal_without_reset": [30, 100, 220, 390]}


def test_a_reset_stored_as_the_successor(found):
    steps = walks()
    steps[TERMINATED], steps[TRUNCATED] = steps[TRUNCATED], steps[TERMINATED]
    steps[NEXT_OBSERVATION][ENDS[:-1]] = steps[OBSERVATION][ENDS[:-1] + 1]
    (problem,) = found(steps).values()
    assert (problem.kind, problem.rows[:2]) == ("reset_as_successor", [49, 110])


def test_only_missing_successors_that_matter_are_counted(found):
    steps = walks()
    steps[MISSING] = steps[DONE].copy()
    steps[TERMINATED][49], steps[TRUNCATED][49] = False, True
    assert rows_of(found(steps)) == {"missing_successors": [49]}


def test_duplicates(found):
    steps = concatenate([walks(), walks(seed=1), walks([50])])
    steps[ACTION][-50:] = steps[ACTION][:50]
    for key in (OBSERVATION, NEXT_OBSERVATION):
        steps[key][-50:] = steps[key][:50]
    del steps[EPISODE_ID], steps[TIMESTAMP]
    assert rows_of(found(steps))["duplicate_episodes"] == [930]
    steps[OBSERVATION][940, :2] *= -1
    assert "duplicate_episodes" not in found(steps)


def test_values_outside_their_space_and_spaces_that_do_not_fit(found):
    steps = walks()
    steps[ACTION][[8, 300]] = 1.5
    assert rows_of(found(steps)) == {"outside_space": [8, 300]}
    wrong = Metadata(spaces.Box(-50, 50, (4,)))
    assert list(found(steps, wrong)) == ["metadata_mismatch"]


@pytest.mark.parametrize(("arrange", "row"), [(dict, 120), (interleaved, 56)])
def test_constant_and_frozen_signals_go_by_their_names(found, arrange, row):
    steps, metadata = walks(), recorded()
    metadata.observation_names = ["flow", "temp", "level"]
    steps[OBSERVATION][:, 0] = steps[NEXT_OBSERVATION][:, 0] = 4
    steps[OBSERVATION][120:150, 1] = steps[NEXT_OBSERVATION][119:149, 1] = 0.5
    problems = found(arrange(steps), metadata)
    assert rows_of(problems) == {"constant_dimensions": [0], "frozen_signal": [row]}
    assert "'flow'" in problems["constant_dimensions"].message
    assert "up to 30 steps in 'temp'," in problems["frozen_signal"].message


def test_timestamps_that_repeat_or_jump(found):
    steps = walks()
    steps[TIMESTAMP][20:] -= 60
    steps[TIMESTAMP][70:] += 3600
    steps[TIMESTAMP][111:] += 9999  # Between two episodes.
    assert rows_of(found(steps)) == {"timestamp_repeats": [20], "timestamp_jumps": [70]}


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


@pytest.mark.parametrize("discrete", [False, True])
@pytest.mark.parametrize("is_varied", [False, True])
def test_actions_that_the_observation_determines(discrete, is_varied):
    random = np.random.default_rng(0)
    states = random.normal(size=(5000, 4))
    actions = np.tanh(states[:, 0] + 0.5 * np.sin(states[:, 1]) - 0.3 * states[:, 3]) / 2
    if discrete:
        actions = ((actions > 0) ^ (is_varied & (random.random(5000) < 0.03))).astype(int)
    else:
        actions += is_varied * random.normal(0, 0.03, 5000)
    problems = summarize(Chunked({OBSERVATION: states, ACTION: actions}, 1000)).problems
    assert [one.kind for one in problems] == ["deterministic_actions"] * (not is_varied)
