import pytest

from tests.helpers import hasty_judging_settings

BRISK = {
    "rbtool.evaluation.judge.model_based.STAGES": (200, 200, 400, 800),
    "rbtool.evaluation.judge.fitted_q.round_length": lambda gamma: 20,
    "rbtool.evaluation.judge.fitted_q.MOST_ROUNDS": 30,
}


@pytest.fixture(
    params=[
        pytest.param("brisk", marks=pytest.mark.slow),
        pytest.param("full", marks=pytest.mark.campaign),
    ]
)
def each_effort(request, monkeypatch):
    """Runs a test of an estimate's accuracy with a short fit in CI, and in full as a campaign."""
    if request.param == "brisk":
        for name, value in (hasty_judging_settings() | BRISK).items():
            monkeypatch.setattr(name, value)
