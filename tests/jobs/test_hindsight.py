"""Training with `buffer.hindsight`, and the example that shows it."""

import runpy

import gymnasium
import numpy as np
import pytest
import torch

import rbtool
from rbtool import InputError
from tests.helpers import ROOT
from tests.jobs import support
from tests.jobs.support import weights

EXAMPLE = runpy.run_path(str(ROOT / "docs/examples/bit_flipping.py"))
SMALL = {
    "buffer.hindsight": True,
    "agent.hidden_sizes": [8],
    "train.batch_size": 64,
    "train.steps": 4,
    "train.eval_episodes": 1,
}
ONLINE = SMALL | {"mode": "online", "collector.init_random_frames": 200, "env.num_envs": 2}

pytestmark = pytest.mark.usefixtures("cli")


class Far(EXAMPLE["BitFlipping"]):
    """Its goal is nearly the same each time, and is never reached."""

    def __init__(self):
        super().__init__(4)

    def reset(self, **arguments):
        super().reset(**arguments)
        self.goal = self.np_random.normal(0.5, 1e-4, 4).astype(np.float32)
        return self.observe(), {}


class Watched(rbtool.DQN):
    def learn(self, steps):
        support.batches.append(self.transitions(steps))
        return super().learn(steps)


def assert_learnable(batches):
    """Successes differ from failures in the agent's units, and no goal is far out."""
    assert batches
    for batch in batches:
        is_reached = batch.steps["next", "reward"].flatten() == 0
        assert ("next", "steps") not in batch.steps.keys(True)
        assert torch.equal(is_reached, batch.discount == 0)
        assert batch.reward[is_reached].min() > batch.reward[~is_reached].max() + 0.5
        assert batch.observation.abs().max() < 11


@pytest.mark.parametrize(
    "options",
    [{}, {"buffer.num_shards": 2, "sampler": "prioritized"}, {"buffer.frame_stack": 2}],
)
def test_a_run_that_never_succeeds_has_rewards_and_goals_to_learn_from(
    options, batches, pretend_ray
):
    rbtool.train(ONLINE | options, agent=Watched, env=Far, out="r")
    assert_learnable(batches)


@pytest.mark.parametrize(
    "options", [{"train.holdout": 0.2}, {"agent.history": 2}, {"buffer.frame_stack": 2}]
)
def test_so_does_one_on_data_and_its_fine_tuning(options, batches):
    rbtool.collect("collector.total_frames=400", env=Far, out="d")
    rbtool.train(SMALL | options, agent=Watched, data="d", env=Far, out="r")
    rbtool.train("train.steps=2", mode="finetune", init_from="r", agent=Watched, data="d", env=Far)
    assert len(batches) >= 6
    assert_learnable(batches)


class OwnNetwork:
    def __init__(self, task):
        encoder = task.observation_encoder()
        self.policy = torch.nn.Sequential(encoder, torch.nn.Linear(encoder.size, 4))

    def update(self, batch):
        support.batches.append(self.policy[0](batch["observation"]))
        return {}


def test_a_users_network_has_its_goals_scaled_as_they_are_sampled(batches):
    rbtool.collect("collector.total_frames=400", env=Far, out="d")
    keys = {"buffer.hindsight": True, "train.steps": 2, "train.eval_every": 0}
    rbtool.train(keys, agent=OwnNetwork, data="d", env=Far, out="r")
    assert torch.cat(batches).abs().max() < 11


def test_a_buffer_brings_its_hindsight_along(batches):
    rbtool.collect("collector.total_frames=100", env=Far, out="d")
    buffer = rbtool.ReplayBuffer.load("d", hindsight=Far(), hindsight_share=1.0)
    rbtool.train(["train.steps=2", "env=none"], agent=Watched, data=buffer, out="r")
    assert_learnable(batches)
    assert (batches[0].steps["observation", "desired_goal"] % 1 == 0).all()


def test_a_resumed_run_ends_as_an_unbroken_one():
    rbtool.collect("collector.total_frames=100", env=Far, out="d")
    for out, steps in (("whole", 4), ("broken", 2)):
        rbtool.train(SMALL | {"train.steps": steps}, agent="dqn", data="d", env=Far, out=out)
    rbtool.train("train.steps=4", resume="broken", env=Far)
    assert torch.equal(weights("broken"), weights("whole"))


def test_a_resumed_online_run_goes_on_relabelling(batches):
    rbtool.train(ONLINE, agent=Watched, env=Far, out="r")
    rbtool.train("train.steps=40", resume="r", agent=Watched, env=Far)
    assert len(batches) == 40
    assert_learnable(batches)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"env": "cartpole"}, "has no compute_reward"),
        ({"agent": "calql"}, "needs 'return_to_go'"),
        ({"sampler": "slice"}, "Sample single steps"),
        ({"env": lambda: gymnasium.wrappers.ClipReward(Far(), -0.5, 0)}, "two kinds of reward"),
    ],
)
def test_what_cannot_work_is_refused(options, cause):
    with pytest.raises(InputError, match=cause):
        rbtool.train(ONLINE, **{"agent": "dqn", "env": Far} | options, out="r")


@pytest.mark.slow
def test_the_example_learns_a_few_bits():
    assert EXAMPLE["success_rate"](seed=0, bits=4, frames=3000, episodes=20) >= 0.9
