import pytest


@pytest.fixture(autouse=True)
def quick_runs(monkeypatch):
    """Skips the picture of a run's curves, which takes longer than a few updates."""
    monkeypatch.setattr("rbtool.training.run.draw_curves", lambda *_: None)
