import statistics

import numpy as np
import pytest

from rbtool.analysis.inspection import summarize
from rbtool.data.statistics import spread
from rbtool.data.steps import EPISODE_ID, OBSERVATION, REWARD, outcome_fields
from tests.analysis.support import Chunked


def outcomes(rewards, terminated, truncated):
    flags = (np.isin(np.arange(len(rewards)), rows) for rows in (terminated, truncated))
    return outcome_fields(np.float32(rewards), *flags)


@pytest.mark.parametrize("size", [1, 2, 3, 8])
def test_interleaved_episodes_in_chunks_of_any_size(size):
    # Id 7 is used again after its episode has ended. Row 3 is both terminated and truncated.
    steps = outcomes([1, 10, 2, 20, 100, 3, 5, 200], terminated=[3], truncated=[3, 5])
    steps[EPISODE_ID] = np.array([7, 2, 7, 2, 9, 7, 7, 9])
    report = summarize(Chunked(steps, size)).to_json()
    counts = [
        report[name] for name in ("episodes", "unfinished_episodes", "terminated", "truncated")
    ]
    assert counts == [2, 2, 1, 1]
    assert report["return"] == {"mean": 18, "std": 12, "min": 6, "max": 30}
    assert report["length"] == {"mean": 2.5, "std": 0.5, "min": 2, "max": 3}


def test_end_flags_alone_divide_episodes():
    report = summarize(Chunked(outcomes([1, 2, 3, 4], [0], [2]), 2)).to_json()
    assert (report["episodes"], report["unfinished_episodes"], report["return"]["max"]) == (2, 1, 5)


def test_statistics_stay_exact_far_from_zero():
    values = 1e9 + np.random.default_rng(0).normal(size=(1000, 3))
    field = summarize(Chunked({OBSERVATION: values}, 64)).fields[OBSERVATION]
    np.testing.assert_allclose(field.std, values.std(0), rtol=1e-6)
    np.testing.assert_allclose(field.mean, values.mean(0), rtol=1e-14)
    assert field.to_json()["std"] == pytest.approx(values.std())


def test_non_finite_rows_are_named_and_left_out_of_the_statistics():
    values = np.float32([[1, 1], [np.nan, 9], [3, 3], [9, -np.inf]])
    summary = summarize(Chunked({OBSERVATION: values}, 3))
    (problem,) = summary.problems
    assert (problem.kind, problem.severity, problem.rows) == ("non_finite", "error", [1, 3])
    assert summary.to_json()["fields"]["observation"]["mean"] == 2
    assert any("no episode ids" in check for check in summary.skipped_checks)


def test_a_return_that_overflows_is_reported():
    steps = outcomes([0, 0, 0], [0, 2], []) | {REWARD: np.array([[1], [1e308], [1e308]])}
    (problem,) = summarize(Chunked(steps, 3)).problems
    assert (problem.kind, problem.rows) == ("non_finite", [1])


def test_without_successors_only_terminal_steps_are_transitions():
    steps = outcomes([1, 2, 3, 4], terminated=[0], truncated=[2]) | {OBSERVATION: np.arange(4.0)}
    assert summarize(Chunked(steps, 3)).transitions == 1


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("size", [1, 2, 4])
@pytest.mark.parametrize(
    "values",
    [[1.7e308] * 4, [1, 2, 1.7e308, -1.6e308], [1e308, 1.5e308, 3, 4], [1e139, 0, 1e141, 0]],
)
def test_statistics_of_huge_values(values, size):
    def exact(numbers):
        figures = {"mean": statistics.mean(numbers), "std": statistics.pstdev(numbers)}
        return pytest.approx(figures | {"min": min(numbers), "max": max(numbers)})

    small = [0.0, 0.0, 0.5, 0.5]
    field = summarize(Chunked({OBSERVATION: np.array([values, small]).T}, size)).fields[OBSERVATION]
    for one in (field, field.merged(field)):
        assert one.std.tolist() == pytest.approx([statistics.pstdev(values), 0.25])
        pooled = {name: one.to_json()[name] for name in ("mean", "std", "min", "max")}
        assert pooled == exact(values + small)
    assert spread(np.array(values)) == exact(values)
    assert spread(np.float32([1e38, 3e38])) == exact([1e38, 3e38])


@pytest.mark.parametrize(("rows", "width", "kept"), [(50_000, 1, 20_000), (5000, 1024, 2048)])
def test_the_sample_is_bounded_and_the_same_in_any_chunks(rows, width, kept):
    steps = {OBSERVATION: np.arange(rows)[:, None] * np.ones(width)}
    first, second = (summarize(Chunked(steps, size), thorough=False).sample for size in (700, rows))
    assert len(set(first.rows)) == kept
    assert first.rows.tolist() == second.rows.tolist() == second.steps[OBSERVATION][:, 0].tolist()
