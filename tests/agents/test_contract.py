"""What the training loop relies on in every agent."""

import copy
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces

import rbtool
from rbtool.agents.bc import BCOptions
from rbtool.config.groups import built_in_options
from rbtool.config.targets import locate, parameters_of
from rbtool.models.policy_file import save_policy
from rbtool.options import Fraction
from tests.agents.support import FOUR, LINE, UNIT, Recorder, make_task, random_batch

CONTINUOUS = ("CQL", "CalQL", "IQL", "AWAC", "EDAC", "TD3BC", "ReBRAC", "BC", "SAC")
AGENTS = [
    *((name, UNIT) for name in CONTINUOUS),
    *((name, FOUR) for name in ("CQL", "BC", "DQN", "IQL", "AWAC", "SAC")),
]
PIXELS = spaces.Dict(image=spaces.Box(0, 255, (12, 14, 3), np.uint8), speed=LINE)
agents = pytest.mark.parametrize(("name", "actions"), AGENTS)


def full_batch(task):
    batch, ones = random_batch(task, rows=8), torch.ones(8, device=task.device)
    following = {"action": batch["action"], "has_action": ones[:, None].bool()}
    return batch.update({"return_to_go": ones, "horizon": ones, "next": following})


def build(name, task):
    return getattr(rbtool, name)(task, hidden_sizes=[8])


@agents
@pytest.mark.parametrize("observations", [LINE, PIXELS], ids=["vector", "pixels"])
def test_state_carries_on_exactly_and_the_policy_is_saved(name, actions, observations, tmp_path):
    task = make_task(observations, actions)
    agent, twin = build(name, task), build(name, make_task(observations, actions, seed=1))
    batch, first = full_batch(task), copy.deepcopy(agent.policy.state_dict())
    original = batch.clone()
    for _ in range(3):
        agent.update(batch)
    twin.load_state_dict(copy.deepcopy(agent.state_dict()))
    for _ in range(3):
        torch.testing.assert_close(twin.update(batch), agent.update(batch), rtol=0, atol=0)
    assert (batch == original).all()
    for key, weights in agent.policy.named_parameters():
        assert not torch.equal(weights, first[key]), f"{key} did not learn"

    save_policy(agent.policy, tmp_path / "policy", {})
    loaded = rbtool.load_policy(tmp_path / "policy")
    assert torch.equal(loaded(batch["observation"]), agent.policy(batch["observation"]))


@agents
def test_update_stays_on_its_device(name, actions):
    task = make_task(PIXELS, actions, device="meta")
    agent, batch = build(name, task), full_batch(task)
    with Recorder() as seen:
        agent.update(batch)
    assert seen.devices == {"meta"}


@pytest.mark.parametrize(("name", "actions"), [pair for pair in AGENTS if pair[0] != "BC"])
def test_rows_of_weight_0_teach_the_critic_nothing(name, actions):
    task = make_task(actions=actions)
    agent, batch = build(name, task), full_batch(task).set("priority_weight", torch.zeros(8))
    critic = getattr(agent, "core", agent).critic.network
    before = critic.weights.clone()
    assert agent.update(batch)["td_error"].shape == (8,)
    assert torch.equal(critic.weights, before)


NODES = {
    name: node
    for name, node in built_in_options("agent").items()
    if name not in ("auto", "model_based")
}


@pytest.mark.parametrize("node", NODES.values(), ids=NODES)
def test_each_config_lists_every_option_at_its_default(node):
    options = dict(node)
    agent_class = locate(options.pop("_target_"), "agent")
    assert options.keys() == parameters_of(agent_class)[0].keys() - {"task"}
    task = make_task(actions=UNIT if spaces.Box in agent_class.acts_in else FOUR)
    assert agent_class(task, **options).settings == agent_class(task).settings
    assert agent_class(task).settings.keys() == options.keys() - {"encoder"}


@agents
def test_bfloat16_gives_nearly_the_same_first_update(name, actions):
    exact, rough = (make_task(actions=actions, precision=one) for one in ("float32", "bfloat16"))
    metrics = [build(name, task).update(full_batch(task)) for task in (exact, rough)]
    torch.testing.assert_close(*metrics, rtol=0.05, atol=0.05)


@pytest.mark.parametrize(
    ("name", "actions"), [("DQN", UNIT), ("TD3BC", FOUR), ("CalQL", FOUR), ("EDAC", FOUR)]
)
def test_the_wrong_kind_of_action_is_refused(name, actions):
    with pytest.raises(rbtool.InputError, match=f"{name} cannot act in .* Use agent="):
        build(name, make_task(actions=actions))


@dataclass(frozen=True, kw_only=True)
class NewOptions(BCOptions):
    strength: Fraction = 0.5


class NewAgent(rbtool.BC):
    options_class = NewOptions


def test_a_new_agent_needs_only_its_options_and_its_class(cli):
    cli.ok("collect collector.total_frames=30 out=d")
    line = f"train data=d env=none train.steps=2 agent._target_={__name__}.NewAgent"
    assert "strength must be a number from 0 to 1" in cli.refused(f"{line} agent.strength=2")
    cli.ok(f"{line} agent.strength=0.25 out=r")
    assert "strength: 0.25" in Path("r/config.yaml").read_text()


def test_a_subclass_gets_its_own_state_saved():
    class WithExtras(rbtool.CQL):
        def __init__(self, task, strength):
            super().__init__(task, hidden_sizes=[2])
            self.extras, self.count, self.strength = [torch.nn.Linear(1, 1)], 0, strength

    agent, twin = WithExtras(make_task(), strength=1), WithExtras(make_task(), strength=2)
    agent.count = 5
    twin.load_state_dict(agent.state_dict())
    assert (twin.count, twin.strength, twin.extras[0].bias) == (5, 2, agent.extras[0].bias)
