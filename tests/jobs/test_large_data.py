"""Pixels through the commands, and data that outgrows memory."""

import subprocess
import sys
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import rbtool
from rbtool.data.disk.array_file import ArrayFileAppender
from rbtool.data.disk.saved_buffer import FolderWriter, SavedBuffer
from rbtool.data.metadata import Metadata
from rbtool.data.steps import ACTION, EPISODE_ID, NEXT_OBSERVATION, OBSERVATION, outcome_fields
from tests.helpers import assert_same, child_environment, faults
from tests.jobs.support import SMALL, weights

pytest.importorskip("zstandard")


class Dot(gymnasium.Env):
    """A bright pixel that the actions move."""

    observation_space = spaces.Box(0, 255, (64, 64), np.uint8)
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = self.np_random.integers(64, size=2)
        return self.draw(), {}

    def step(self, action):
        self.place[action] = (self.place[action] + 1) % 64
        return self.draw(), float(action), False, False, {}

    def draw(self):
        frame = np.zeros((64, 64), np.uint8)
        frame[*self.place] = 255
        return frame


if "Dot-v0" not in gymnasium.registry:
    gymnasium.register("Dot-v0", Dot, max_episode_steps=10)

COLLECT = "collect env.id=Dot-v0 env.num_envs=2 collector.total_frames=100"
STORAGES = {"plain": "storage.store_once=false", "frames": "", "zstd": "storage=compressed"}


def encoding(folder):
    return next(c.encoding for c in SavedBuffer(folder).manifest.columns if c.key == OBSERVATION)


def test_every_encoding_gives_the_same_report_and_policy(cli, tmp_path):
    reports = []
    for name, storage in STORAGES.items():
        cli.ok(f"{COLLECT} {storage} out={name}")
        assert encoding(tmp_path / name) == name
        reports.append(cli.json(f"inspect-buffer {name} --strict")["fields"])
        cli.ok(f"train data={name} {SMALL} train.steps=2 buffer.frame_stack=2 out=run-{name}")
        assert weights(f"run-{name}").equal(weights("run-plain")) and reports[-1] == reports[0]


@pytest.mark.slow
def test_appending_keeps_the_encoding_unless_another_is_asked_for(cli, tmp_path):
    found = []
    for storage in ("", "storage=compressed", "", "storage.store_once=false"):
        cli.ok(f"{COLLECT} {storage} out=mixed append=true")
        cli.ok(f"{COLLECT} storage.store_once=false out=plain append=true")
        found.append(encoding(tmp_path / "mixed"))
        assert_same(rbtool.load_dataset("mixed")[:], rbtool.load_dataset("plain")[:])
    assert found == ["frames", "zstd", "zstd", "plain"]


@pytest.mark.slow
def test_an_estimate_reads_frames(cli, hasty_judging):
    cli.ok(f"{COLLECT} collector.total_frames=300 storage=compressed out=data")
    cli.ok(f"train data=data {SMALL} train.steps=2 env=none out=run")
    assert np.isfinite(cli.json("evaluate run --data data")["estimate"]["value"])


@pytest.mark.slow
@pytest.mark.parametrize("storage", ["tensor", "compressed"])
def test_a_checkpoint_writes_only_new_rows_and_the_samplers_state(cli, monkeypatch, storage):
    written, append = {}, ArrayFileAppender.append

    def counted(self, rows):
        written[self.saved.file] = written.get(self.saved.file, 0) + len(rows)
        append(self, rows)

    monkeypatch.setattr(ArrayFileAppender, "append", counted)
    cli.ok(
        f"train mode=online agent=dqn env.id=Dot-v0 {SMALL} storage={storage} sampler=prioritized "
        "collector.init_random_frames=40 train.steps=20 train.checkpoint_every=5 out=run"
    )
    cli.ok("train --resume run train.steps=40")
    manifest = SavedBuffer(Path("run/replay")).manifest
    assert manifest.generation == 1 and manifest.sequence >= 8
    for column in manifest.columns:
        assert all(written[saved.file] == saved.rows for saved in column.files)
    assert {name.partition(".")[0] for name in manifest.arrays} == {"sampler"}


@pytest.mark.slow
@pytest.mark.parametrize(("storage", "most"), [("tensor", 7500), ("compressed", 400)])
def test_pong_fits_its_budget_in_memory_and_on_disk(cli, tmp_path, storage, most):
    pytest.importorskip("ale_py")
    cli.ok(f"collect env=pong collector.total_frames=500 storage={storage} out=pong")
    assert sum(file.stat().st_size for file in (tmp_path / "pong").iterdir()) < 500 * most
    assert faults(cli.json("inspect-buffer pong")) == []
    buffer = rbtool.ReplayBuffer.load("pong", frame_stack=4)
    buffer.extend(buffer[:1])  # Takes the rows into memory.
    assert buffer.storage.row_bytes() < most
    assert buffer.sample(2)["next", "observation"].shape == (2, 4, 84, 84)


def write_noise(folder, steps, side=128):
    def chunks():
        frames = np.random.default_rng(0).integers(256, size=(101, side, side), dtype=np.uint8)
        flags = np.arange(100) == 99
        for episode in range(steps // 100):
            frames[:, 0, :8] = np.array([episode]).view(np.uint8)
            yield {
                OBSERVATION: frames[:-1],
                NEXT_OBSERVATION: frames[1:],
                ACTION: np.arange(100) % 2,
                EPISODE_ID: np.full(100, episode),
                **outcome_fields(np.arange(100, dtype=np.float32) % 2, flags, ~flags & flags),
            }

    with FolderWriter(folder) as writer:
        writer.commit(chunks(), metadata=Metadata())


CAP = 1 << 30


@pytest.mark.campaign
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux counts mappings toward the cap")
def test_training_on_three_times_the_memory_that_the_process_may_use(tmp_path):
    write_noise(tmp_path / "data", 200_000)
    assert sum(file.stat().st_size for file in (tmp_path / "data").iterdir()) > 3 * CAP
    train = f"train data=data storage=memmap {SMALL} train.steps=5 device=cpu out=run"
    line = f"ulimit -d {CAP >> 10} && exec {sys.executable} -m rbtool {train}"
    try:
        done = subprocess.run(
            ["bash", "-c", line], cwd=tmp_path, env=child_environment(), capture_output=True
        )
    finally:
        for file in (tmp_path / "data").iterdir():
            file.unlink()
    assert done.returncode == 0, done.stderr
    assert rbtool.load_policy(tmp_path / "run").metadata["updates"] == 5
