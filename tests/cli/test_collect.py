import json
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from rbtool import ReplayBuffer
from rbtool.interrupts import STOP_SIGNALS
from rbtool.jobs import collect
from tests.helpers import Counter, assert_same, child_environment, faults


def rows(folder):
    return ReplayBuffer.load(folder)[:]


@pytest.mark.parametrize("storage", ["tensor", "memmap"])
def test_collect_then_inspect(cli, storage):
    outcome = cli.ok(
        f"collect env.id=Counter-v0 env.kwargs.length=4 env.num_envs=2 storage={storage} "
        "collector.total_frames=42 collector.frames_per_batch=5 commit_seconds=0 out=d"
    )
    assert "42 steps" in outcome.out
    report = cli.json("inspect-buffer d --strict")
    assert (report["steps"], report["episodes"], report["unfinished_episodes"]) == (42, 10, 2)
    assert report["return"] == {"mean": 4, "std": 0, "min": 4, "max": 4}
    assert report["env"] == {
        "id": "Counter-v0",
        "kwargs": {"length": 4},
        "wrappers": [],
        "vector": None,
    }
    assert faults(report) == []
    assert "10 finished" in cli.ok("inspect-buffer d").out


def test_the_saved_config_gives_the_same_data(cli):
    cli.ok(
        "collect env=pendulum seed=3 collector.total_frames=300 --out 'a, é=${b}' overwrite=true"
    )
    again = "collect --config-dir 'a, é=${b}' --config-name config"
    assert "already holds" in cli.refused(again)
    cli.ok(f"{again} out=again")
    assert_same(rows("a, é=${b}"), rows("again"))


@pytest.mark.parametrize("options", ["", "storage.max_size=1000"])
def test_append_adds_new_episodes_and_keeps_the_old(cli, options):
    cli.ok(f"collect collector.total_frames=100 out=d {options}")
    first = rows("d")
    cli.ok(f"collect collector.total_frames=100 out=d append=true {options}")
    both = rows("d")
    assert_same(both[:100], first)
    assert both["collector", "traj_ids"][100] > first["collector", "traj_ids"].max()
    assert not torch.equal(both["observation"][100], first["observation"][0])
    assert len(cli.json("inspect-buffer d")["provenance"]) == 2
    assert "Pendulum-v1" in cli.refused("collect env=pendulum out=d append=true")


def test_max_size_keeps_the_newest(cli):
    cli.ok("collect collector.total_frames=250 collector.frames_per_batch=30 out=all")
    cli.ok(
        "collect collector.total_frames=250 collector.frames_per_batch=30 out=ring "
        "storage.max_size=50 commit_seconds=0"
    )
    assert_same(rows("ring"), rows("all")[200:])


def test_without_max_size_only_unsaved_rows_are_in_memory(cli, monkeypatch):
    held, real = [], collect.commit_parts
    monkeypatch.setattr(collect, "_MOST_UNSAVED_BYTES", 5000)
    monkeypatch.setattr(
        collect,
        "commit_parts",
        lambda parts, *rest, **more: (
            held.append(len(parts["storage"])) or real(parts, *rest, **more)
        ),
    )
    for _ in range(2):
        cli.ok("collect collector.total_frames=500 collector.frames_per_batch=50 out=d append=true")
    assert 50 < max(held) < 200
    assert len(rows("d")) == 1000


def test_out_is_replaced_only_when_asked_and_only_if_ours(cli):
    cli.ok("collect collector.total_frames=20 out=d")
    Path("d/notes.txt").write_text("mine")
    assert "overwrite=true" in cli.refused("collect out=d")
    cli.refused("collect out=d overwrite=true env.id=Nope-v0")
    assert len(rows("d")) == 20
    cli.ok("collect collector.total_frames=5 out=d overwrite=true")
    assert (len(rows("d")), Path("d/notes.txt").read_text()) == (5, "mine")
    assert "left as it is" in cli.refused("collect out=. overwrite=true")


def test_two_runs_in_one_second_get_two_folders(cli, monkeypatch):
    monkeypatch.setattr(time, "strftime", lambda _: "-now")
    for _ in range(2):
        cli.ok("collect collector.total_frames=5")
    assert sorted(path.name for path in Path("data").iterdir()) == [
        "cartpole-v1-now",
        "cartpole-v1-now-2",
    ]


@pytest.mark.parametrize(("key", "code"), [("fail_at", 1), ("exit_at", 1), ("interrupt_at", 130)])
def test_every_step_before_a_stop_is_kept(cli, key, code):
    outcome = cli.run(f"collect env.id=Counter-v0 env.kwargs.{key}=50 out=d")
    assert outcome.code == code
    assert "50 steps" in outcome.out + outcome.err
    assert "Goodbye" not in outcome.out
    assert len(rows("d")) == 50


@pytest.mark.slow
@pytest.mark.parametrize(
    "number",
    [
        signal.SIGHUP,
        pytest.param(signal.SIGINT, marks=pytest.mark.campaign),
        pytest.param(signal.SIGKILL, marks=pytest.mark.campaign),
    ],
)
def test_a_real_signal_leaves_a_whole_buffer(cli, number):
    command = "collect collector.total_frames=100000000 commit_seconds=0.02 out=d"
    with subprocess.Popen(
        [sys.executable, "-m", "rbtool", *command.split()],
        env=child_environment(),
        preexec_fn=lambda: [signal.signal(one, signal.SIG_DFL) for one in STOP_SIGNALS],
    ) as process:
        while process.poll() is None and not Path("d/config.yaml").exists():
            time.sleep(0.01)
        committed = json.loads(Path("d/manifest.json").read_text())["live"][1]
        process.send_signal(number)
    assert process.returncode == (-number if number == signal.SIGKILL else 130)
    kept = cli.json("inspect-buffer d --strict")["steps"]
    assert kept >= committed > 0
    cli.ok("collect collector.total_frames=10 out=d append=true")
    assert cli.json("inspect-buffer d --strict")["steps"] == kept + 10


def test_a_sweep_runs_every_job_and_reports_failures(cli):
    outcome = cli.run("collect -m collector.total_frames=0,10,-5 out=sweep")
    assert outcome.code == 1
    assert outcome.err.count("Error: collector.total_frames") == 2
    assert "3 jobs, 2 failed" in outcome.out
    assert {path.name for path in Path("sweep").iterdir()} == {"1", "jobs.txt", "sweep.json"}


def test_appending_never_shrinks_a_buffer(cli):
    cli.ok("collect collector.total_frames=50 out=2024_01_02")
    assert "keep only 10" in cli.refused("collect out=2024_01_02 append=true storage.max_size=10")
    assert "own out" in cli.refused("collect -m seed=0,1 out=2024_01_02")


def test_columns_that_lost_their_manifest_are_not_taken_for_leftovers(cli):
    cli.ok("collect collector.total_frames=50 out=d")
    for name in ("manifest.json", "config.yaml"):
        Path("d", name).unlink()
    assert "left as it is" in cli.refused("collect out=d")


def test_a_slow_environment_is_committed_within_a_batch(cli, monkeypatch):
    committed, step = [], Counter.step

    def slow_step(env, action):
        time.sleep(0.02)
        committed.append(Path("d/manifest.json").exists())
        return step(env, action)

    monkeypatch.setattr(Counter, "step", slow_step)
    cli.ok("collect env.id=Counter-v0 collector.total_frames=20 commit_seconds=0 out=d")
    assert committed[-1]


def test_an_appending_runs_config_gives_its_own_rows_again(cli):
    for _ in range(2):
        cli.ok("collect collector.total_frames=30 out=d append=true")
    cli.ok("collect --config-dir d --config-name config out=again")
    assert torch.equal(rows("again")["observation"], rows("d")["observation"][30:])
    assert "+device=" in cli.refused("collect --config-dir d --config-name config device=cpu")
    cli.ok("collect --config-dir d --config-name config +storage=memmap out=third")
