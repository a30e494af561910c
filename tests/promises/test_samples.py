"""What any release saved opens whole, for good. To pass, migrate: never write a sample anew."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import rbtool
from rbtool.training.checkpoint import Checkpoint
from tests.helpers import assert_same
from tests.promises import samples
from tests.promises.samples import CAPACITY, WRITTEN


@pytest.fixture(params=sorted(path.name for path in samples.SAMPLES.iterdir()), autouse=True)
def release(request, tmp_path, monkeypatch):
    """The working folder is a copy of what that release wrote."""
    monkeypatch.chdir(shutil.copytree(samples.SAMPLES / request.param, tmp_path / "copy"))


def by_number(buffer):
    rows = buffer.storage[:]
    return rows[rows["n"].argsort()]


def test_this_version_has_samples():
    assert (samples.SAMPLES / rbtool.__version__).is_dir(), "Run python -m tests.promises.samples"


@pytest.mark.parametrize("name", ["plain", "frames", "zstd", "ranked"])
def test_a_buffer_has_its_rows_and_parts_and_takes_more(name):
    pytest.importorskip("zstandard")
    path, parts = f"buffers/{name}", samples.buffers()[name]
    buffer = rbtool.ReplayBuffer.load(path)
    assert_same(by_number(buffer), samples.steps()[-CAPACITY:])
    for role in {"storage", "writer", "sampler"} & set(parts):
        assert type(getattr(buffer, role)) is type(parts[role])
    assert buffer.sample().numel() == 4

    newest = samples.steps()[-1]
    newest["n"] = torch.tensor(WRITTEN)
    buffer.add(newest)
    buffer.dumps(path)
    numbers = by_number(rbtool.ReplayBuffer.load(path))["n"]
    assert numbers.tolist() == list(range(WRITTEN + 1))[-CAPACITY:]


def test_priorities_and_options_are_kept():
    batch = rbtool.ReplayBuffer.load("buffers/plain").sample(64)
    weights = samples.PRIORITIES[batch["index"]] ** (-0.5 * 0.25)
    torch.testing.assert_close(batch["priority_weight"], weights)
    assert set(batch["next", "reward"].flatten().tolist()) == {1, 1.5}


def test_a_pass_goes_on_where_it_was():
    pytest.importorskip("zstandard")
    assert [len(batch) for batch in rbtool.ReplayBuffer.load("buffers/zstd")] == [CAPACITY - 4]


def test_python_objects_are_kept():
    buffer = rbtool.ReplayBuffer.load("buffers/items")
    assert repr([buffer[0], buffer[1]]) == repr(samples.items())


def test_an_ensemble_has_its_members_and_weights():
    ensemble = rbtool.ReplayBufferEnsemble.load("buffers/ensemble")
    assert [*ensemble[0][:]["n"], *ensemble[1][:]["n"]] == list(range(WRITTEN))
    assert ensemble.sampler.p[0] == 3 * ensemble.sampler.p[1]


def test_collected_data_is_sound_and_takes_more():
    rbtool.collect("collector.total_frames=8", env="pendulum", out="data/pendulum", append=True)
    report = rbtool.inspect_buffer("data/pendulum", strict=True)
    assert (report["steps"], report["episodes"]) == (40, 4)
    assert [one for one in report["problems"] if one["severity"] == "error"] == []


@pytest.mark.parametrize("name", samples.RUNS)
def test_a_run_acts_as_it_did_and_resumes(name):
    run = Path("runs", name)
    policy = rbtool.load_policy(run)
    expected = json.loads(Path(samples.ACTIONS_FILE).read_text())[name]
    np.testing.assert_allclose(policy(samples.observations(policy)), expected, atol=1e-5)
    assert rbtool.load_policy(run, "best").metadata["checkpoint"] == "best"

    # With no update to make, resuming restores the agent and saves it again.
    saved = Checkpoint.load(run).state["agent"]
    assert rbtool.train(resume=run).updates == 4
    torch.testing.assert_close(Checkpoint.load(run).state["agent"], saved, rtol=0, atol=0)
    longer = {"agent.actor_decay_steps": 8} if name == "iql" else {}
    assert rbtool.train({"train.steps": 8, **longer}, resume=run).updates == 8
