import subprocess
import sys
from pathlib import Path

import pytest

from tests.jobs.support import SMALL

SWEEP = f"train -m data=d out=s {SMALL} train.steps=2 seed=0,1"


@pytest.fixture(autouse=True)
def data(cli):
    cli.ok("collect collector.total_frames=90 out=d")


def test_runs_that_differ_only_by_seed_are_grouped(cli):
    table = cli.ok(f"{SWEEP} agent.gamma=0.5,0.9").out.partition("differ only by seed")[2]
    assert [line.split()[:2] for line in table.splitlines()[2:]] == [
        ["agent.gamma=0.5", "2"],
        ["agent.gamma=0.9", "2"],
    ]
    assert sorted(path.name for path in Path("s").iterdir()) == ["0", "1", "2", "3"]
    report = cli.json("evaluate s --episodes 2")
    first = report["groups"][0]
    assert (first["settings"], first["runs"]) == ({"agent.gamma": 0.5}, ["s/0", "s/2"])
    assert first["mean"] == sum(report["runs"][n]["return"]["mean"] for n in (0, 2)) / 2
    assert first["low"] <= first["mean"] <= first["high"]
    assert "agent.gamma=0.9" in cli.ok("evaluate s/0 s/1 --episodes 1").out

    cli.ok("train -m init_from=s/0,s/2 train.steps=1 train.eval_every=0 out=t")
    assert "differ in agent.gamma" in cli.refused("train -m init_from=s/0,s/1")


@pytest.mark.slow
def test_a_launcher_in_other_processes_reports_every_job():
    pytest.importorskip("hydra_plugins.hydra_joblib_launcher")
    line = f"{SWEEP} agent.gamma=0.5,2 hydra/launcher=joblib hydra.launcher.n_jobs=2"
    done = subprocess.run(
        [sys.executable, "-m", "rbtool", *line.split()], capture_output=True, text=True
    )
    assert (done.returncode, done.stderr.count("Error: agent.gamma")) == (1, 2), done.stderr
    assert "Sweep of 4 jobs, 2 failed" in done.stdout
    assert sorted(path.name for path in Path("s").iterdir()) == ["0", "2"]
