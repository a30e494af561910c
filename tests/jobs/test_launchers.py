import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from hydra.core.hydra_config import HydraConfig

from rbtool import CQL, ReplayBuffer
from tests.helpers import child_environment
from tests.jobs.support import SMALL

pytestmark = pytest.mark.slow

SUBMITIT = "hydra/launcher=submitit_local"


class FaultByJob(CQL):
    """SIGUSR2 is submitit's warning of the time limit."""

    def update(self, batch):
        if "SUBMITIT_EXECUTOR" in os.environ and self.updates == 2:
            for fault in ([signal.SIGKILL], [signal.SIGUSR2], [])[HydraConfig.get().job.num]:
                signal.raise_signal(fault)
        return super().update(batch)


@pytest.fixture(autouse=True)
def plugins(cli):
    pytest.importorskip("hydra_plugins.hydra_joblib_launcher")
    pytest.importorskip("hydra_plugins.hydra_submitit_launcher")


def sweep(line):
    command = [sys.executable, "-m", "rbtool", *line.split()]
    return subprocess.run(command, capture_output=True, text=True, env=child_environment())


@pytest.mark.parametrize("launcher", ["hydra/launcher=joblib hydra.launcher.n_jobs=2", SUBMITIT])
def test_collect_runs_each_job_and_shows_a_failed_ones_error(launcher):
    done = sweep(f"collect -m collector.total_frames=50,-5 out=s {launcher}")
    assert (done.returncode, len(ReplayBuffer.load("s/0"))) == (1, 50), done.stderr
    assert "Sweep of 2 jobs, 1 failed" in done.stdout
    assert "collector.total_frames must be" in done.stderr


def test_submitit_jobs_that_are_killed_or_out_of_time_stop_no_others(cli):
    cli.ok("collect collector.total_frames=90 out=d")
    done = sweep(
        f"train -m data=d out=s {SMALL} agent._target_=tests.jobs.test_launchers.FaultByJob "
        f"train.steps=4 seed=0,1,2 {SUBMITIT}"
    )
    statuses = [line.split()[2] for line in done.stdout.splitlines() if line.startswith("  s/")]
    assert (done.returncode, statuses) == (1, ["killed", "interrupted", "done"]), done.stderr
    assert "Traceback" not in done.stderr
    assert len(list(Path(done.stderr.partition("logs are in ")[2].split()[0]).glob("*/*.err"))) == 3
    cli.ok("train --resume s/1 --trust")
    assert Path("s/jobs.txt").read_text() == "0\n1\n2\n"
