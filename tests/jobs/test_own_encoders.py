"""The built-in agents with an encoder of the user's."""

from itertools import product
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces
from tensordict import TensorDict
from torch import nn

import rbtool
from tests.agents.support import make_task

pytestmark = pytest.mark.usefixtures("no_curves")
TINY = {"agent.hidden_sizes": [8], "train.batch_size": 16, "train.steps": 4, "train.eval_every": 0}


class Waves(nn.Module):
    """Fixed random waves, of which a layer learns a mixture."""

    def __init__(self, inputs: int = 4):
        super().__init__()
        self.register_buffer("frequencies", torch.randn(inputs, 6))
        self.gain = nn.Parameter(torch.ones(6), requires_grad=False)
        self.mix = nn.Linear(6, 5)

    def forward(self, observation):
        return self.mix(self.gain * (observation @ self.frequencies).sin())


@pytest.fixture
def cartpole(cli):
    return rbtool.collect("env=cartpole", "collector.total_frames=700", out="cartpole").out


def _batch(task, rows=16):
    def sampled(space):
        return torch.as_tensor(np.array([space.sample() for _ in range(rows)]))

    steps = {
        "observation": sampled(task.observation_space),
        "action": sampled(task.action_space),
        "return_to_go": torch.zeros(rows, 1),
        "horizon": torch.ones(rows, 1),
        ("next", "observation"): sampled(task.observation_space),
        ("next", "action"): sampled(task.action_space),
        ("next", "has_action"): torch.ones(rows, 1, dtype=torch.bool),
        ("next", "reward"): torch.randn(rows, 1),
        ("next", "terminated"): torch.zeros(rows, 1, dtype=torch.bool),
    }
    return TensorDict(steps, [rows])


@pytest.mark.parametrize(
    ("name", "is_discrete"),
    [
        *product(["BC", "CQL", "IQL", "AWAC", "SAC"], [False, True]),
        *product(["CalQL", "EDAC", "TD3BC", "ReBRAC"], [False]),
        ("DQN", True),
    ],
)
def test_an_agent_trains_a_copy_of_what_is_not_frozen(name, is_discrete):
    actions = spaces.Discrete(3) if is_discrete else spaces.Box(-1, 1, (2,))
    task, given = make_task(spaces.Box(-1, 1, (4,)), actions), Waves()
    before = {key: value.clone() for key, value in given.state_dict().items()}
    agent = getattr(rbtool, name)(task, hidden_sizes=[8], encoder=given)
    trained = agent.policy.own_encoder.network.module
    assert trained.mix.weight.equal(before["mix.weight"])

    for _ in range(4):
        agent.update(_batch(task))
    assert all(value.equal(before[key]) for key, value in given.state_dict().items())
    changed = {key for key, value in trained.state_dict().items() if not value.equal(before[key])}
    assert changed == {"mix.weight", "mix.bias"}
    observation = torch.rand(3, 4)
    features = trained(observation)
    (weight, bias), last = agent.policy.learned_layers()[1:]
    expected = nn.functional.linear(nn.functional.linear(features, weight, bias).relu(), *last)
    assert agent.policy.outputs(observation).allclose(expected)


def test_an_encoder_gets_each_part_of_an_observation_in_its_own_shape():
    class Parts(nn.Module):
        def forward(self, observation):
            return torch.cat([observation["image"][:, 0, 1], observation["room"]], dim=1)

    image = spaces.Box(0, 255, (12, 12, 3), np.uint8)
    task = make_task(spaces.Dict(image=image, room=spaces.Discrete(2)), spaces.Discrete(2))
    policy = rbtool.BC(task, hidden_sizes=[8], encoder=Parts).policy
    pixels = torch.zeros(1, 12, 12, 3, dtype=torch.uint8)
    pixels[0, 0, 1] = torch.tensor([255, 51, 0])
    assert policy.features([pixels, torch.tensor([1])])[0].tolist() == pytest.approx(
        [1, 0.2, 0, 0, 1]
    )


class _Noisy(nn.Module):
    def forward(self, observation):
        return observation + torch.randn_like(observation)


@pytest.mark.parametrize(
    ("encoder", "cause"),
    [
        (nn.Linear(7, 2), "encoder fails on a batch of observations from"),
        (nn.Flatten(0), r"must return floats of the shape \[batch, features\]"),
        (nn.Softmax(dim=0), "depend on the rest of their batch"),
        (_Noisy(), "features that are random"),
        (lambda: 3, "must make a torch.nn.Module, not int"),
        ("linear", "a torch.nn.Module, or a function that makes one"),
    ],
)
def test_an_encoder_that_cannot_work_is_refused_with_the_cause(encoder, cause):
    task = make_task(spaces.Box(-1, 1, (4,)), spaces.Discrete(2))
    with pytest.raises(rbtool.InputError, match=cause):
        rbtool.DQN(task, encoder=encoder)


def test_dropout_and_batch_norm_are_off_and_the_user_is_told(caplog):
    task = make_task(spaces.Box(-1, 1, (4,)), spaces.Discrete(2))
    encoder = nn.Sequential(nn.LazyLinear(5), nn.BatchNorm1d(5), nn.Dropout())
    policy = rbtool.DQN(task, encoder=encoder).policy.train()
    assert "always runs in evaluation mode" in caplog.text
    assert policy.outputs(torch.ones(4)).equal(policy.outputs(torch.ones(4)))


@pytest.mark.slow
def test_a_run_with_an_encoder_resumes_loads_without_its_class_and_exports(cartpole):
    keys = TINY | {"agent.encoder": Waves, "train.holdout": 0.2}
    whole = rbtool.train(keys | {"train.steps": 8}, data=cartpole, out="whole")
    rbtool.train(keys, data=cartpole, out="halves")
    with pytest.raises(rbtool.InputError, match=r"agent\.encoder"):
        rbtool.train("train.steps=8", resume="halves")
    rbtool.train({"agent.encoder": Waves, "train.steps": 8}, resume="halves")

    observations = torch.randn(20, 4)
    expected = whole.policy.outputs(observations)
    assert rbtool.load_policy("halves").outputs(observations).allclose(expected, atol=1e-6)
    rbtool.export("whole", "whole.pt2")
    actions = torch.export.load("whole.pt2").module()(observations)
    assert actions.equal(expected.argmax(dim=1))

    with pytest.raises(rbtool.InputError, match="Pass it as `encoder`"):
        rbtool.load_agent("whole")
    values = [
        rbtool.load_agent("whole", encoder=Waves()).predict_value(observations, actions)
        for _ in range(2)
    ]
    assert values[0].equal(values[1])  # The run's waves replace each new encoder's own.


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys",
    [
        "agent=model_based data=cartpole train.steps=2 agent.simulator_updates=500",
        "agent=sac mode=online env=cartpole collector.init_random_frames=20 train.steps=4",
    ],
)
def test_an_encoder_is_named_on_the_command_line(cli, cartpole, keys):
    encoder = f"agent.encoder={{_target_:{__name__}.Waves,inputs:4}}"
    cli.ok(f"train {keys} {encoder} agent.hidden_sizes=[8] train.batch_size=16 out=r")
    assert rbtool.load_policy("r").learned_layers()[0][0].shape == (8, 5)
    cli.ok("evaluate r --episodes 1")
    assert "Waves" in Path("r/config.yaml").read_text()
