"""How steps follow each other, and how episodes end."""

from rbtool.data.steps import (
    ACTION,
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
from tests.analysis.support import interleaved, rows_of, walks


def test_clean_data_has_no_problem(found):
    assert found(walks()) == found(interleaved(walks())) == {}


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


def test_timestamps_that_repeat_or_jump(found):
    steps = walks()
    steps[TIMESTAMP][20:] -= 60
    steps[TIMESTAMP][70:] += 3600
    steps[TIMESTAMP][111:] += 9999  # Between two episodes.
    assert rows_of(found(steps)) == {"timestamp_repeats": [20], "timestamp_jumps": [70]}
