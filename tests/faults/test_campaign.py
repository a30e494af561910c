"""A seeded part of `scripts/faults`, and the moments at which it once found something.

CI runs one short test for each command that saves. The others are marked `campaign`.
"""

import errno
import signal
import subprocess
import sys
from contextlib import chdir
from pathlib import Path

import pytest

from rbtool.data.steps import EPISODE_ID, REWARD, take_rows
from scripts.fault_campaign import disks, kills, mounts, soak
from scripts.fault_campaign.clock import check_rows, stream_steps
from scripts.fault_campaign.scenarios import SCENARIOS
from scripts.fault_campaign.stage import staged
from tests.helpers import ROOT, child_environment

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="forks, and reads /proc"),
]


def last_step(stage, start):
    steps = stage.rehearsal.steps
    return max(number for number, step in enumerate(steps) if step.action.startswith(start))


def assert_sound(trials):
    assert [f"{trial.fault}: {trial.problem}" for trial in trials if trial.problem] == []


@pytest.mark.parametrize(
    "name",
    [
        "dumps-ensemble",
        pytest.param("collect-ring", marks=pytest.mark.campaign),
        pytest.param("dumps-compressed", marks=pytest.mark.campaign),
        pytest.param("convert-new", marks=pytest.mark.campaign),
    ],
)
def test_random_kills(name):
    trials = list(kills.run([SCENARIOS[name]], seed=0, count=3))
    assert len(trials) == 3
    assert_sound(trials)


def test_a_write_error_and_a_second_writer_while_appending():
    trials = list(disks.run([SCENARIOS["collect-append"]], seed=0, count=1, every_step=False))
    assert len(trials) == 2
    assert_sound(trials)


@pytest.mark.campaign
def test_a_write_error_at_each_step_of_a_commit():
    trials = list(disks.run([SCENARIOS["dumps-prioritized"]], seed=0, count=1, every_step=True))
    assert sum(trial.stopped_the_work for trial in trials) > len(trials) / 2 > 10
    assert_sound(trials)


def test_a_run_that_is_stopped_as_it_replaces_another_resumes():
    with staged(SCENARIOS["train-online-overwrite"]) as stage:
        for action in ("remove out/replay/g1", "rename out/checkpoint", "remove out/new.partial/r"):
            run = kills.kill_at(stage, last_step(stage, action))
            assert (run.ending.code, run.is_in_save) == (-signal.SIGKILL, True)
            assert stage.judge(run) is None


@pytest.mark.campaign
def test_a_run_replaces_another_on_a_disk_without_links():
    def refuse_links(_, action):
        if action.startswith("link "):
            raise OSError(errno.EPERM, "Operation not permitted")

    with staged(SCENARIOS["train-overwrite"]) as stage:
        stage.reset()
        run = stage.run(refuse_links)
        assert any(step.action.startswith("link ") for step in run.steps)
        assert (run.ending.code, stage.judge(run)) == (0, None)


@pytest.mark.campaign
def test_a_run_outlives_its_curves_and_says_how_to_go_on_after_other_errors():
    def failing(start):
        def fail(number, _):
            if number == last_step(stage, start):
                raise OSError(errno.ENOSPC, "No space left on device")

        stage.reset()
        return stage.run(fail)

    with staged(SCENARIOS["train-offline"]) as stage:
        ending = failing("write out/curves").ending
        assert (ending.code, "Warning: The curves were not drawn" in ending.output) == (0, True)
        for action in ("write out/policy-best", "write out/metrics.csv"):
            run = failing(action)
            assert run.ending.code == 1
            assert "`rbtool train --resume out` goes on from update 8." in run.ending.output
            assert stage.judge(run) is None


@pytest.mark.campaign
def test_a_foreign_folder_is_replaced_whole_or_not_at_all():
    with staged(SCENARIOS["convert-minari"]) as stage:
        for step in range(last_step(stage, "fsync") - 1, last_step(stage, "fsync") + 2):
            assert stage.judge(kills.kill_at(stage, step)) is None


def test_a_foreign_folder_comes_back_where_names_cannot_be_swapped(monkeypatch, cli):
    monkeypatch.setattr("rbtool.jobs.convert.exchange", lambda *_: False)
    with staged(SCENARIOS["convert-minari"]) as stage:
        step = last_step(stage, "rename ")
        assert_sound([disks.write_error(stage, step, lasts=False)])
        run = kills.kill_at(stage, step)
        assert not (stage.folder / "out-v0").exists()
        with chdir(stage.folder):
            assert "already exists" in cli.run("convert new out-v0 --to minari").err
        assert stage.judge(run) is None


@pytest.mark.campaign
def test_full_and_read_only_disks_and_a_full_dev_shm():
    if not mounts.can_mount():
        pytest.skip("`unshare -m` is not allowed here")
    arguments = "disks --count 3 --only dumps-prioritized convert-overwrite shm"
    command = [sys.executable, "-m", "scripts.fault_campaign", *arguments.split()]
    done = subprocess.run(
        command, capture_output=True, text=True, cwd=ROOT, env=child_environment()
    )
    assert done.returncode == 0, done.stderr
    for row in ("Full disk | 6", "Read-only disk | 2", "Full /dev/shm | 3"):
        assert row in done.stdout


@pytest.mark.campaign
def test_a_short_soak_grows_nothing():
    readings = soak.measure(seed=0, frames=100_000)
    assert readings[-1].frames >= 100_000
    assert list(soak.growth(readings)) == []
    leaking = [
        reading._replace(owner=reading.owner._replace(descriptors=number))
        for number, reading in enumerate(readings)
    ]
    assert list(soak.growth(leaking)) == ["the descriptors of the owner grew from 1 to 8"]


def test_the_campaign_sees_wrong_rows():
    steps = stream_steps(5, 3, 20)
    assert check_rows(steps) == {5: range(3, 20)}
    for message, wrong in {
        "lost, repeated": take_rows(steps, [0, 2]),
        "'next.reward' is wrong": steps | {REWARD: steps[REWARD] + 1},
        "episode ids": steps | {EPISODE_ID: steps[EPISODE_ID] * 0},
    }.items():
        with pytest.raises(AssertionError, match=message):
            check_rows(wrong)


def test_the_campaign_sees_a_save_that_is_not_atomic(monkeypatch):
    def write_in_place(path: Path, content: bytes):
        path.write_bytes(content)

    monkeypatch.setattr("rbtool.data.disk.saved_buffer.replace_file", write_in_place)
    with staged(SCENARIOS["dumps-prioritized"]) as stage:
        run = kills.kill_at(stage, last_step(stage, "write out/manifest.json"))
        assert "manifest.json is damaged" in stage.judge(run)
