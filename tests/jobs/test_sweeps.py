"""Sweeps, under Hydra's own launcher and under those that run jobs in other processes."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from hydra.core.hydra_config import HydraConfig

from rbtool import CQL, ReplayBuffer
from tests.helpers import child_environment
from tests.jobs.support import SMALL

JOBLIB = "hydra/launcher=joblib hydra.launcher.n_jobs=2"
SUBMITIT = "hydra/launcher=submitit_local"
SWEEP = f"train -m data=d out=s {SMALL} train.steps=2 seed=0,1"


@pytest.fixture(autouse=True)
def data(cli, monkeypatch):
    monkeypatch.setattr("rbtool.training.run.draw_curves", lambda *_: None)
    cli.ok("collect collector.total_frames=90 out=d")


def test_runs_that_differ_only_by_seed_are_grouped(cli):
    table = cli.ok(f"{SWEEP} agent.gamma=0.5,0.9").out.partition("differ only by seed")[2]
    assert [line.split()[:2] for line in table.splitlines()[2:]] == [
        ["agent.gamma=0.5", "2"],
        ["agent.gamma=0.9", "2"],
    ]
    assert {path.name for path in Path("s").iterdir()} == {*"0123", "jobs.txt", "sweep.json"}
    report = cli.json("evaluate s --episodes 2")
    first = report["groups"][0]
    assert (first["settings"], first["runs"]) == ({"agent.gamma": 0.5}, ["s/0", "s/2"])
    assert first["mean"] == sum(report["runs"][n]["return"]["mean"] for n in (0, 2)) / 2
    assert first["low"] <= first["mean"] <= first["high"]
    assert "agent.gamma=0.9" in cli.ok("evaluate s/0 s/1 --episodes 1").out


@pytest.mark.slow
def test_each_seed_is_finetuned_from_its_own_run_and_grouped(cli):
    cli.ok(SWEEP)
    cli.ok("train -m seed=0,1 mode=finetune 'init_from=s/${seed}' train.steps=2 out=t")
    assert [group["n"] for group in cli.json("evaluate t --episodes 1")["groups"]] == [2]


@pytest.mark.slow
def test_jobs_of_an_overwritten_sweep_are_not_counted(cli):
    cli.ok(SWEEP)
    cli.ok(SWEEP.replace("seed=0,1", "seed=1 overwrite=true"))
    assert [run["run"] for run in cli.json("evaluate s --episodes 1")["runs"]] == ["s/0"]


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["", pytest.param(JOBLIB, marks=pytest.mark.campaign)])
def test_sigterm_lets_running_jobs_save_and_starts_no_more(launcher):
    pytest.importorskip("hydra_plugins.hydra_joblib_launcher")
    line = f"{SWEEP},2 {launcher}".replace("train.steps=2", "train.steps=1000000")
    running = ["s/0", "s/1"] if launcher else ["s/0"]
    command = [sys.executable, "-m", "rbtool", *line.split()]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        while process.poll() is None and not all(
            Path(job, "metrics.csv").exists() for job in running
        ):
            time.sleep(0.1)
        process.terminate()
        table = process.communicate(timeout=120)[0]
    assert (process.returncode, table.count("not run")) == (130, 3 - len(running))
    assert all(Path(job, "checkpoint.safetensors").exists() for job in running)


@pytest.mark.campaign
def test_a_launcher_in_other_processes_reports_every_job():
    pytest.importorskip("hydra_plugins.hydra_joblib_launcher")
    line = f"{SWEEP} agent.gamma=0.5,2 {JOBLIB}"
    done = run_in_new_process(line)
    assert (done.returncode, done.stderr.count("Error: agent.gamma")) == (1, 2), done.stderr
    assert "Sweep of 4 jobs, 2 failed" in done.stdout
    assert sorted(path.name for path in Path("s").iterdir()) == ["0", "2", "jobs.txt", "sweep.json"]


class FaultByJob(CQL):
    """SIGUSR2 is submitit's warning of the time limit."""

    def update(self, batch):
        if "SUBMITIT_EXECUTOR" in os.environ and self.updates == 2:
            for fault in ([signal.SIGKILL], [signal.SIGUSR2], [])[HydraConfig.get().job.num]:
                signal.raise_signal(fault)
        return super().update(batch)


def run_in_new_process(line):
    command = [sys.executable, "-m", "rbtool", *line.split()]
    return subprocess.run(command, capture_output=True, text=True, env=child_environment())


@pytest.mark.slow
def test_submitit_runs_each_job_and_shows_a_failed_ones_error(cli):
    pytest.importorskip("hydra_plugins.hydra_submitit_launcher")
    done = cli.run(f"collect -m collector.total_frames=50,-5 out=s {SUBMITIT}")
    assert (done.code, len(ReplayBuffer.load("s/0"))) == (1, 50), done.err
    assert "Sweep of 2 jobs, 1 failed" in done.out
    assert "collector.total_frames must be" in done.err


@pytest.mark.campaign
def test_submitit_jobs_that_are_killed_or_out_of_time_stop_no_others(cli):
    pytest.importorskip("hydra_plugins.hydra_submitit_launcher")
    done = run_in_new_process(
        f"train -m data=d out=s {SMALL} agent._target_={__name__}.FaultByJob "
        f"train.steps=4 seed=0,1,2 {SUBMITIT}"
    )
    statuses = [line.split()[2] for line in done.stdout.splitlines() if line.startswith("  s/")]
    assert (done.returncode, statuses) == (1, ["killed", "interrupted", "done"]), done.stderr
    assert "Traceback" not in done.stderr
    assert len(list(Path(done.stderr.partition("logs are in ")[2].split()[0]).glob("*/*.err"))) == 3
    cli.ok("train --resume s/1 --trust")
    assert Path("s/jobs.txt").read_text() == "0\n1\n2\n"
