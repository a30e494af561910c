"""The examples in docs/examples that bring a network of their own, at a tiny size."""

import re
import runpy
import sys

import pytest

from tests.helpers import ROOT

pytestmark = pytest.mark.slow


@pytest.fixture
def run_example(cli, monkeypatch, capsys, no_curves):
    def run(name, arguments):
        monkeypatch.setattr(sys, "argv", [name, *arguments.split()])
        runpy.run_path(str(ROOT / "docs/examples" / name), run_name="__main__")
        return [float(one) for one in re.findall(r": (-?[\d.e+-]+)", capsys.readouterr().out)]

    return run


def test_the_decision_transformer_trains_and_its_export_acts_the_same(cli, run_example):
    cli.ok("collect env=pendulum collector.total_frames=400 out=data")
    score, of_data, gap = run_example("decision_transformer.py", "data --updates 5 --episodes 1")
    assert -2000 < score < 0 and -2000 < of_data < 0 and gap < 1e-4


def test_the_recurrent_dqn_trains(run_example):
    scores = run_example("recurrent_dqn.py", "--frames 1040 --episodes 2")
    assert scores and all(8 <= score <= 500 for score in scores)
