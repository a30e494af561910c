"""How the runs of a sweep become agents and tasks, and which of their scores are pooled."""

import logging
from dataclasses import replace

import pytest
from pytest import approx

from rbtool.evaluation.tables import tables_of
from tests.evaluation.scored_runs import compared, seeds


def report_of(*groups):
    return compared(*groups)[1]


def names(entries):
    return [one["name"] for one in entries]


def overall(report):
    return {one["name"]: one["iqm"] and one["iqm"]["value"] for one in report["agents"]}


def test_agents_on_one_task_with_unequal_seeds():
    report = report_of(seeds("rbtool.BC", [1, 3]), seeds("rbtool.CQL", [2, 4, 6, 100]))
    assert overall(report) == {"BC": 2, "CQL": 5}
    (pair,) = report["improvements"]
    assert (pair["agent"], pair["over"], pair["value"]) == ("CQL", "BC", 7 / 8)
    scores = tables_of(report)[0]
    assert "its final policy's mean over 5 episodes" in scores.caption
    assert scores.rows[:2] == [("Agent", "A-v0"), ("BC", "2.00 [1.00, 3.00] (n=2)")]


def test_a_swept_option_names_its_agents_and_a_tuned_one_does_not(caplog):
    caplog.set_level(logging.INFO)
    groups = [
        seeds("CQL", [1], env, config={"agent.w": w, "agent.twice_w": 2 * w, "train.steps": steps})
        for env, steps in (("A-v0", 10), ("B-v0", 20))
        for w in (1, 5)
    ]
    report = report_of(*groups, seeds("BC", [1], config={"train.steps": 3}))
    assert names(report["agents"]) == ["CQL w=1", "CQL w=5", "BC"]
    assert report["agents"][0]["settings"] == {"agent.w": 1}
    assert "CQL w=1 counts as one agent, although its train.steps differs" in caplog.text


def test_classes_of_one_name_stay_apart():
    report = report_of(seeds("rbtool.CQL", [1]), seeds("mine.CQL", [2]))
    assert names(report["agents"]) == ["rbtool.CQL", "mine.CQL"]


def test_objects_of_one_name_stay_apart_where_their_seeds_repeat(caplog):
    config = {"agent.encoder._target_": "<given>.Sequential()"}
    report = report_of(seeds("CQL", [1, 3], config=config), seeds("CQL", [10, 30], config=config))
    assert overall(report) == {"CQL": 2, "CQL variant=2": 20}
    assert "its Sequential() may be another of that name" in caplog.text


@pytest.mark.parametrize("second_seed", [0, 1])
def test_lone_seeds_that_only_a_digest_keeps_apart_get_a_warning(second_seed, caplog):
    (first,), (second,) = (seeds("CQL", [1], config={"digest.env.id": one}) for one in "ab")
    report = report_of([first], [replace(second, seed=second_seed)])
    assert names(report["agents"]) == ["CQL digest.env.id=a", "CQL digest.env.id=b"]
    assert ("do not count as seeds of one agent" in caplog.text) == bool(second_seed)


def test_returns_without_reference_scores_are_not_pooled(caplog):
    report = report_of(
        *(seeds("X", [10, 20], "A-v0"), seeds("X", [-900, -800], "B-v0")),
        *(seeds("Y", [30, 40], "A-v0"), seeds("Y", [-850, -700], "B-v0")),
    )
    assert overall(report) == {"X": None, "Y": None}
    assert "No score over all tasks includes A-v0, B-v0" in caplog.text
    assert report["improvements"][0]["value"] == (1 + 3 / 4) / 2


def test_only_normalised_tasks_are_pooled(caplog):
    report = report_of(
        seeds("X", [1, 3], "A-v0", reference_scores=[0, 10]),
        seeds("X", [-500, 0], "B-v0", reference_scores=[-1000, 0]),
        seeds("X", [1e6, 2e6], "C-v0"),
        seeds("Y", [5, 7], "A-v0"),  # The environment's reference scores serve it too.
    )
    assert [task["pooled"] for task in report["tasks"]] == [True, True, False]
    assert overall(report) == {"X": approx((30 + 50) / 2), "Y": None}
    assert "includes C-v0," in caplog.text
    assert "Y has no run on B-v0" in caplog.text
    assert report["improvements"][0]["tasks"] == ["A-v0"]
    assert [[cell.split(" [")[0] for cell in row] for row in tables_of(report)[0].rows] == [
        ["Task", "X", "Y"],
        ["A-v0 (normalised)", "20.0", "60.0"],
        ["B-v0 (normalised)", "75.0", "-"],
        ["C-v0", "1500000", "-"],
        ["All normalised tasks", "40.0", "-"],
    ]


def test_reference_scores_that_disagree_are_not_used(caplog):
    report = report_of(
        seeds("X", [5], reference_scores=[0, 10]), seeds("Y", [6], reference_scores=[0, 100])
    )
    assert (overall(report), report["tasks"][0]["measure"]) == ({"X": 5, "Y": 6}, "return")
    assert "different reference scores" in caplog.text


def test_the_datasets_of_one_environment_are_tasks_on_one_scale():
    report = report_of(
        seeds("X", [1, 2], config={"data": "/home/me/medium/steps.h5"}),
        seeds("X", [8, 9], config={"data": "/home/me/expert/steps.h5"}),
    )
    assert names(report["tasks"]) == ["A-v0, medium/steps.h5", "A-v0, expert/steps.h5"]
    assert overall(report) == {"X": 5}


def test_one_dataset_at_two_paths_is_one_task_which_online_runs_share():
    first, second = (seeds("X", [1, 2], config={"data": path}) for path in ("/a", "/b"))
    offline = [replace(run, fingerprints=("f",)) for run in (first[0], second[1])]
    report = report_of(offline, seeds("Y", [3, 4], config={"mode": "online"}))
    assert [(one["task"], one["n"]) for one in report["groups"]] == [("A-v0", 2), ("A-v0", 2)]


def test_an_unfinished_run_is_never_pooled_with_finished_ones():
    report = report_of(seeds("X", [5, 6]), seeds("X", [0], "B-v0", config={"stopped_at": 30}))
    assert names(report["agents"]) == ["X", "X stopped_at=30"]
    assert report["improvements"] == []


def test_runs_judged_on_data_are_compared_by_their_estimates():
    report = report_of(
        seeds("X", [1, 3], None, config={"data": "old"}),
        seeds("X", [4, 6], None, config={"data": "new"}),
    )
    assert report["tasks"] == [{"name": "plant.csv", "measure": "estimate", "pooled": True}]
    assert overall(report) == {"X data=old": 2, "X data=new": 5}
    assert "judge's error" in tables_of(report)[0].caption


def test_a_success_rates_interval_stays_a_rate():
    report = report_of(seeds("X", [1, 2], success=[0.0, 0.5]), seeds("Y", [1], success=[0.0]))
    assert report["groups"][0]["success_rate"] == {"n": 2, "mean": 0.25, "low": 0, "high": 1}
    assert tables_of(report)[1].rows[1:] == [("X", "25.0 [0.0, 100.0] (n=2)"), ("Y", "0.0 (n=1)")]
