"""`train` uses all that a buffer or a schema from Python says, or refuses it."""

from pathlib import Path

import numpy as np
import pytest
import torch
import yaml

import rbtool
from rbtool import InputError, ReplayBuffer
from rbtool.transforms import RewardScaling
from tests.jobs.support import WATCHED

QUICK = [WATCHED, "agent.hidden_sizes=[8]", "train.steps=2", "env=none"]


@pytest.fixture
def rows(cli):
    """60 steps, each with its number as its reward."""
    with rbtool.Collector("CartPole-v1", frames_per_batch=60, seed=0) as collector:
        steps = collector.next()
    steps["next", "reward"] = torch.arange(60.0)[:, None]
    return steps


def filled(rows, size=None, **options):
    buffer = ReplayBuffer(storage=rbtool.LazyTensorStorage(size), **options)
    for start in range(0, len(rows), 10):
        buffer.extend(rows[start : start + 10])
    return buffer


def rewards(batch):
    return set(batch["next", "reward"].flatten().tolist())


def config_of(run):
    return yaml.safe_load(Path(run, "config.yaml").read_text())


class Third:
    def sample(self, storage, batch_size):
        return torch.full((batch_size,), 3), {}


def test_the_options_are_used_and_recorded(rows, batches):
    buffer = filled(rows, n_step=2, gamma=0.5, frame_stack=3, batch_size=7, sampler=Third())
    run = rbtool.train(QUICK[1:], data=buffer, out="plain")
    config = config_of(run)
    assert (config["buffer"]["n_step"], config["agent"]["gamma"]) == (2, 0.5)
    with pytest.raises(InputError, match=r"by 0\.5, and the agent by 0\.9"):
        rbtool.train(QUICK, "agent.gamma=0.9", data=buffer)
    rbtool.train(QUICK, data=buffer, out="watched")
    assert batches[-1]["observation"].shape == (7, 3, 4)
    assert rewards(batches[-1]) == {3 + 0.5 * 4}
    rbtool.train(QUICK, "agent.gamma=0.25", "buffer.n_step=2", "train.batch_size=5", data=buffer)
    assert (len(batches[-1]), rewards(batches[-1])) == (5, {3 + 0.25 * 4})


def test_the_transform_runs_and_a_write_transform_does_not_run_again(rows, batches):
    def doubled(batch):
        return batch.clone().set(("next", "reward"), 2 * batch["next", "reward"])

    scaling = RewardScaling(loc=1, scale=10)
    buffer = filled(rows, transform=scaling, write_transform=doubled, sampler=Third())
    rbtool.train(QUICK, data=buffer, out="r")
    assert rewards(batches[-1]) == rewards(buffer.sample(1)) == {61}
    with pytest.raises(InputError, match="same parts"):
        rbtool.train("train.steps=3", data=filled(doubled(rows)), resume="r", trust=True)
    rbtool.train("train.steps=3", data=buffer, resume="r", trust=True)
    assert (len(batches), rewards(batches[-1])) == (3, {61})


@pytest.mark.parametrize("size", [None, 45])
def test_priorities_follow_their_rows_and_the_buffer_is_left_alone(rows, batches, size):
    buffer = filled(rows, size, sampler=rbtool.PrioritizedSampler(alpha=1))
    priorities = (buffer[:]["next", "reward"].flatten() == 50).double()
    buffer.update_priority(torch.arange(len(buffer)), priorities)
    run = rbtool.train(QUICK, data=buffer, out="r")
    assert rewards(batches[0]) == {50}
    assert torch.equal(buffer.sampler.priorities, priorities)
    assert config_of(run)["sampler"]["alpha"] == 1
    with pytest.raises(InputError, match="sampler=prioritized"):
        rbtool.train(QUICK, "train.holdout=0.3", data=buffer)
    rbtool.train(QUICK, "train.holdout=0.3", data=buffer, sampler="prioritized")


def test_a_custom_sampler_is_refused_if_the_rows_are_reordered(rows, batches):
    wrapped = filled(rows, 45, sampler=Third())
    with pytest.raises(InputError, match="wrapped around"):
        rbtool.train(QUICK, data=wrapped)
    with pytest.raises(InputError, match="only some rows"):
        rbtool.train(QUICK, "train.holdout=0.3", data=filled(rows, sampler=Third()))
    rbtool.train(QUICK, f"sampler._target_={__name__}.Third", data=wrapped)
    assert rewards(batches[-1]) == {18}


@pytest.mark.slow
def test_slices_and_returns_to_go_work_from_a_list_storage(cli):
    buffer = ReplayBuffer(sampler=rbtool.SliceSampler(slice_len=4), batch_size=8, prefetch=1)
    with rbtool.Collector("Pendulum-v1", frames_per_batch=60, seed=0) as collector:
        buffer.extend(collector.next())
    run = rbtool.train(QUICK[1:], data=buffer, agent="calql")
    assert (run.updates, config_of(run)["sampler"]["slice_len"]) == (2, 4)


def test_what_cannot_be_used_is_refused(rows):
    plain, ahead = filled(rows), filled(rows, n_step=2)
    ensemble = rbtool.ReplayBufferEnsemble(plain, filled(rows))
    for data, message in [
        (filled(rows, collate_fn=lambda batch: batch), "collate_fn"),
        ([plain, ahead], "differ in their n_step"),
        ([plain, filled(rows, sampler=rbtool.PrioritizedSampler())], "Only some"),
        (ensemble, r"data=ensemble\.members"),
    ]:
        with pytest.raises(InputError, match=message):
            rbtool.train(QUICK, data=data)
    rbtool.train(QUICK, "buffer.n_step=2", data=[plain, ahead])
    rbtool.train(QUICK, "train.data_weights=[1,3]", data=ensemble.members)


def test_a_schema_may_be_a_dict(cli, batches):
    count = np.arange(30)
    log = {"temp (°C)": count * 0.5, "valve, main": count % 2, "cost": count + 1.0}
    schema = {"observation": ("temp (°C)",), "action": "valve, main", "reward": "-cost"}
    run = rbtool.train(QUICK, data=log, schema=schema, out="r")
    assert rewards(batches[-1]) <= set(-log["cost"])
    assert config_of(run)["schema"] == schema | {"observation": ["temp (°C)"]}
    again = rbtool.train({"schema": schema, "train.steps": 3}, data=log, resume="r", trust=True)
    assert again.updates == 3


def test_fine_tuning_transforms_the_fresh_steps_too(rows, batches):
    buffer = filled(rows, transform=RewardScaling(loc=100, scale=1))
    rbtool.train(QUICK, data=buffer, out="a")
    keys = {"mode": "finetune", "env": "cartpole", "train.eval_every": 0, "train.steps": 2}
    rbtool.train(keys, data=buffer, init_from="a", trust=True, out="b")
    assert min(rewards(batches[-1])) >= 100
