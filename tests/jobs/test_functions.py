"""The commands as Python functions."""

from pathlib import Path

import hydra
import numpy as np
import pytest
import torch
from hydra.core.global_hydra import GlobalHydra

import rbtool
from tests.jobs.support import SMALL, weights

QUICK = [*SMALL.split(), "train.steps=2"]


@pytest.fixture
def data(cli):
    return rbtool.collect("env=cartpole", {"collector.total_frames": 90}, out=Path("a b,c=d"))


def test_they_do_what_the_commands_do(cli, data):
    run = rbtool.train(QUICK, data=data, seed=3, agent={"gamma": 0.5})
    cli.ok(f"train --data '{data.out}' {' '.join(QUICK)} seed=3 agent.gamma=0.5 out=r")
    assert torch.equal(weights(run), weights("r"))
    assert (run.updates, run.final_return) == (2, run.metrics["eval_return"])
    assert rbtool.evaluate("r", episodes=2) == cli.json("evaluate r --episodes 2")
    assert rbtool.inspect_buffer(data)["return"] == data.returns
    assert rbtool.train("train.steps=3", resume=run).updates == 3
    with pytest.raises(rbtool.InputError, match=r"Did you mean 'train\.steps'"):
        rbtool.train("train.step=3", data=data)


@pytest.mark.parametrize("kind", ["buffer", "list storage", "tensordict", "arrays"])
def test_data_in_memory(data, kind):
    source = rbtool.load_dataset(data)
    rows = source[:]
    if kind == "list storage":
        source = rbtool.ReplayBuffer()
        source.extend(rows)
    elif kind == "tensordict":
        source = rows
    elif kind == "arrays":
        source = {key: value.numpy() for key, value in rows.flatten_keys(".").items()}
    assert rbtool.inspect_buffer(source)["return"] == data.returns
    run = rbtool.train(QUICK, data=source, env="cartpole")
    assert torch.equal(weights(run), weights(rbtool.train(QUICK, data=data)))
    with pytest.raises(rbtool.InputError, match="in memory"):
        rbtool.train(resume=run)
    assert rbtool.train("train.steps=3", resume=run, data=source).updates == 3


def test_bc_takes_data_with_no_rewards(cli):
    steps = {"observation": np.float32([[0], [1]] * 8), "action": np.array([1, 0] * 8)}
    run = rbtool.train(QUICK, "train.steps=80", "agent.actor_lr=0.02", agent="bc", data=steps)
    assert run.policy([[0], [1]]).tolist() == [1, 0]
    with pytest.raises(rbtool.InputError, match="agent=bc"):
        rbtool.train(data=steps)
    with pytest.raises(rbtool.InputError, match="'action' has 3 rows, and 'observation' has 16"):
        rbtool.train(data=steps | {"action": np.zeros(3)})


def test_inside_another_hydra_app_with_its_own_yaml(cli, data):
    Path("mine/agent").mkdir(parents=True)
    Path("mine/agent/tiny.yaml").write_text("_target_: rbtool.BC\nhidden_sizes: [3]\n")
    Path("mine/theirs.yaml").write_text("answer: 42\n")
    with hydra.initialize_config_dir(str(Path("mine").absolute()), version_base="1.2"):
        theirs, state = GlobalHydra.instance().hydra, torch.get_rng_state()
        run = rbtool.train("train.steps=1", agent="tiny", env="none", data=data, config_dir="mine")
        assert run.policy.hidden_sizes == (3,)
        assert GlobalHydra.instance().hydra is theirs and hydra.compose("theirs").answer == 42
        assert hydra.version.getbase() == hydra.version._get_version("1.2")
        assert torch.equal(torch.get_rng_state(), state)
