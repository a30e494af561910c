from types import SimpleNamespace

import pytest
import torch

from rbtool.evaluation.judge.doubts import Doubt
from rbtool.evaluation.judge.limit_findings import LIMIT_KINDS, LimitFinding
from rbtool.evaluation.judge.verdict import Interval
from rbtool.training.selection import CandidateRecord, Selection, standing


def judged(overreach=0.0, extreme=0.0, fine=200, method="model", known=False, **found):
    """Record candidates, each given as its improvement, its low end and its doubts' kinds."""
    selection = Selection([CandidateRecord(name, "Agent", 1) for name in found])
    for name, (value, low, *kinds) in found.items():
        improvement = Interval(value, low, 2 * value - low)
        verdict = SimpleNamespace(
            steps=SimpleNamespace(reward=torch.tensor([-1.0, 0, 1]), horizon=10),
            estimate=SimpleNamespace(
                extreme_share=extreme, overreach=overreach * (name != "clone")
            ),
            improvement=improvement,
            rounding=1e-9,
            grounds=SimpleNamespace(has_known_effects=known),
            doubts=[Doubt(k, "") for k in kinds],
            limits=[
                LimitFinding("temp <= 85", kind.removesuffix("_limit"), 0.0)
                for kind in kinds
                if kind in LIMIT_KINDS
            ],
        )
        estimate = {"improvement": improvement._asdict(), "warning_kinds": kinds, "method": method}
        selection[name].take(1, standing(verdict, fine), estimate)
    return selection


def winner(*arguments, **found):
    selection = judged(*arguments, **found)
    selection.choose(found)
    return selection.winner


def test_the_highest_bound_wins_and_not_the_highest_estimate():
    assert winner(clone=(0, -2), bold=(4, -3), sure=(3, 1)) == "sure"


def test_a_hidden_cause_bars_no_rival_once_the_log_bears_out_the_known_effects():
    found = {"clone": (0, -2, "unobserved_cause"), "rival": (5, 4, "unobserved_cause")}
    assert winner(known=True, **found) == "rival"
    selection = judged(**found)
    selection.choose(found)
    assert selection.winner == "clone" and "`effects`" in selection.reason


def test_a_lack_of_time_is_not_called_a_lack_of_evidence():
    selection = judged(clone=(0, -2), rival=(5, 4))
    selection.choose(["clone"])
    assert selection.winner == "clone" and selection.reason.startswith("There was no time")


def test_a_large_likely_gain_beats_a_sure_gain_of_next_to_nothing():
    assert winner(clone=(0, -1), likely=(11, -4), idle=(0.1, -1)) == "likely"


@pytest.mark.parametrize(
    ("leader", "finalists"),
    [((10, 8), ["a", "b"]), ((100, 98), ["a"]), ((100, 98, "poor_model"), ["b", "c"])],
)
def test_finalists_are_the_best_few_that_are_not_far_behind(leader, finalists):
    selection = judged(clone=(0, -1), a=leader, b=(7, 5), c=(6, 5))
    selection.drop_all_but(2)
    assert selection.finalists == finalists


@pytest.mark.parametrize(
    ("rival", "kept"),
    [
        ((1, -1), "rival"),
        ((1, -4), "clone"),
        ((-0.5, -1), "clone"),
        ((1e-12, -1), "clone"),
        ((5, 4, "determined_actions", "not_converged"), "rival"),
        ((5, 4, "not_converged", "unobserved_cause"), "clone"),
        ((float("nan"), float("nan")), "clone"),
    ],
)
def test_a_rival_must_be_favoured_to_beat_the_clone(rival, kept):
    assert winner(clone=(0, -2), rival=rival) == kept


@pytest.mark.parametrize(
    ("overreach", "fine", "kept"), [(0.0001, 200, "rival"), (0.1, 200, "clone"), (0.1, 0, "rival")]
)
def test_a_gain_that_comes_from_pressing_on_the_logs_limits_does_not_count(overreach, fine, kept):
    assert winner(overreach, fine=fine, clone=(0, -2), rival=(5, 4)) == kept


@pytest.mark.parametrize(("extreme", "kept"), [(0.0, "rival"), (0.5, "clone"), (None, "clone")])
def test_untried_actions_count_only_within_the_logged_range_of_a_simulator(extreme, kept):
    assert winner(extreme=extreme, clone=(0, -2), rival=(5, 4, "unsupported_actions")) == kept


@pytest.mark.parametrize(
    ("rival", "overreach", "kept"),
    [((5, -1), 0, "clone"), ((5, 1), 0, "rival"), ((24, 14), 0.005, "clone")],
)
def test_by_fitted_q_evaluation_the_whole_interval_must_beat_twice_the_fine(rival, overreach, kept):
    assert winner(overreach, method="fqe", clone=(0, -2), rival=rival) == kept


def test_a_dropped_candidate_wins_if_the_finalist_falls_behind_it():
    selection = judged(clone=(0, -1), steady=(60, 55), bold=(100, 90))
    selection.drop_all_but(2)
    assert selection.finalists == ["bold"]
    selection["bold"].bound = 15
    selection.choose(["clone", "bold"])
    assert (selection.winner, selection["steady"].status) == ("steady", "kept")


@pytest.mark.parametrize("kind", LIMIT_KINDS)
def test_a_candidate_that_may_break_a_limit_cannot_win(kind):
    selection = judged(clone=(0, -1), bold=(90, 80, kind), careful=(5, 4))
    selection.choose(["clone", "bold", "careful"])
    assert selection.winner == "careful" and "'temp <= 85'" in selection["bold"].reason


@pytest.mark.parametrize(
    ("kind", "kept"), [("broken_limit", "rival"), ("uncertain_limit", "clone")]
)
def test_a_clone_that_breaks_a_limit_sets_no_bar(kind, kept):
    assert winner(clone=(9, 8, kind), rival=(5, 4)) == kept


@pytest.mark.parametrize(
    ("gain", "kind", "kept"),
    [(-5, "not_converged", "clone"), (5, "broken_limit", "clone"), (5, "uncertain_limit", "rival")],
)
def test_a_winner_gives_way_if_held_out_steps_show_it_worse_or_breaking_a_limit(gain, kind, kept):
    selection = Selection([CandidateRecord(name, "Agent", 1) for name in ("clone", "rival")])
    selection.keep("rival", "It is ahead.")
    improvement = Interval(gain, gain - 1, gain + 1)._asdict()
    selection.close({"verdict": "cannot tell", "improvement": improvement, "warning_kinds": [kind]})
    assert (selection.winner, selection.verdict_of) == (kept, "rival")
