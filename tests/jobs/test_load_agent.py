"""`load_agent`: a trained agent's values in the reward's own units, and samples of its actions."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from pytest import approx

import rbtool
from rbtool import InputError
from tests.jobs.support import Stateless
from tests.jobs.test_auto import LEARNER, here, log, plan  # noqa: F401
from tests.jobs.test_memory import hasty_practice  # noqa: F401
from tests.jobs.test_units import log_of
from tests.own_networks import Tally, tallies
from tests.promises import samples

pytestmark = pytest.mark.usefixtures("cli", "no_curves")

TINY = "agent.hidden_sizes=[16] train.batch_size=64 env=none"
GRID = np.random.default_rng(1).uniform(-1, 1, (20, 2))
REWARDS = np.array([[1000.0, 1200], [1100, 1900], [1500, 1000]])
SUCCESSORS = np.array([[0, 1], [0, 2], [2, 0]])


def loaded(keys, data, steps=3, **how):
    rbtool.train(*TINY.split(), *keys.split(), f"train.steps={steps}", data=data, out="r")
    return rbtool.load_agent("r", **how)


def plain_log(discrete):
    return log_of(lambda state, action: 70 + 20 * state[:, 0] * action, discrete=discrete)


def chain(can_end):
    """Three states, and every action in each. If episodes can end, action 1 in state 2 does it."""
    states, actions = np.arange(120) % 3, np.arange(120) % 2
    ends = ((states == 2) & (actions == 1) & can_end)[:, None]
    return {
        ("observation",): np.eye(3, dtype=np.float32)[states],
        ("action",): actions,
        ("next", "observation"): np.eye(3, dtype=np.float32)[SUCCESSORS[states, actions]],
        ("next", "reward"): REWARDS[states, actions][:, None],
        ("next", "terminated"): ends,
        ("next", "truncated"): ~ends,
        ("next", "done"): ends | ~ends,
    }


def true_q(can_end, shift=0):
    q, goes_on = np.zeros((3, 2)), np.array([[1, 1], [1, 1], [1, not can_end]])
    for _ in range(60):
        q = REWARDS + shift + 0.5 * goes_on * q.max(axis=1)[SUCCESSORS]
    return q


@pytest.mark.parametrize(
    ("keys", "can_end", "shift_left"),
    [
        ("", False, 0),
        ("", True, 0),
        ("agent.reward_shift=-900", False, 0),
        ("agent.reward_scale=0.002 agent.reward_shift=-2", False, 0),
        ("agent.reward_scale=0.002 agent.reward_shift=-2", True, -1000),
    ],
)
def test_values_are_the_true_ones_in_the_rewards_own_units(keys, can_end, shift_left, caplog):
    quick = "agent=dqn agent.gamma=0.5 agent.critic_lr=0.02 agent.polyak_rate=0.5"
    agent = loaded(f"{quick} {keys}", chain(can_end), steps=200)
    values = [agent.predict_value(state, [0, 1]) for state in np.eye(3)]
    np.testing.assert_allclose(values, true_q(can_end, shift_left), atol=25)
    assert ("plus agent.reward_shift" in caplog.text) == bool(shift_left)


@pytest.mark.parametrize(
    ("name", "discrete", "is_random"),
    [
        *((name, False, True) for name in ("cql", "calql", "iql", "awac", "edac", "sac")),
        *((name, False, False) for name in ("td3_bc", "rebrac")),
        *((name, True, True) for name in ("iql", "awac", "sac")),
        *((name, True, False) for name in ("cql", "dqn")),
    ],
)
def test_each_agent_gives_the_value_that_it_logs_and_samples_in_its_space(
    name, discrete, is_random
):
    data = {key: column[:64] for key, column in plain_log(discrete).items()}
    keys = f"agent={name} sampler=without_replacement train.log_every=1"
    agent, random_state = loaded(keys, data), torch.get_rng_state()
    values = agent.predict_value(data["observation",], data["action",])
    assert values.mean() == approx(
        rbtool.train("train.steps=4", resume="r", data=data).metrics["q"]
    )
    assert torch.equal(torch.get_rng_state(), random_state)

    actions = agent.sample_action(GRID)
    assert all(map(agent.policy.action_space.contains, actions))
    assert np.array_equal(actions, agent.policy(GRID)) != is_random
    torch.set_rng_state(random_state)
    assert np.array_equal(agent.sample_action(torch.tensor(GRID)).numpy(), actions)


def test_a_clone_draws_as_the_data_did_and_has_no_values():
    data = plain_log(True) | {("action",): 5 + (np.arange(500) % 5 == 0)}
    data["observation",][:] = 0
    agent = loaded("agent=bc agent.actor_lr=0.02", data, steps=150)
    torch.manual_seed(0)
    assert agent.sample_action(np.zeros((4000, 2))).mean() == approx(5.2, abs=0.04)
    with pytest.raises(InputError, match="BC has no critic"):
        agent.predict_value([0, 0], 5)


def test_the_model_based_agent_gives_its_policys_action(hasty_practice):  # noqa: F811
    agent = loaded("agent=model_based agent.run_steps=4", plain_log(False), steps=1)
    assert np.array_equal(agent.sample_action(GRID), agent.policy(GRID))
    with pytest.raises(InputError, match="ModelBased has no critic"):
        agent.predict_value([0, 0], [0])


def test_masks_rule_out_draws_and_values():
    flags = np.ones((500, 2), bool)
    masks = {("action_mask",): flags, ("next", "action_mask"): flags}
    agent = loaded("agent=sac", plain_log(True) | masks)
    assert agent.sample_action(GRID, [0, 1]).tolist() == [1] * 20
    free = agent.predict_value([0, 0], [0, 1])
    assert agent.predict_value([0, 0], [0, 1], [0, 1]).tolist() == [-np.inf, free[1]]
    with pytest.raises(InputError, match="needs an action_mask"):
        agent.sample_action(GRID)


def plant(rows=400, has_pump=False):
    """A log in which the reward is the last step's heat, plus the last step's temperature."""
    random = np.random.default_rng(0)
    temp, wind, heat = random.uniform(-1, 1, (3, rows))
    table = pd.DataFrame({"temp": temp, "wind": wind, "heat": 50 + 10 * heat})
    table["pump"], table["gain"] = random.choice(["off", "on"], rows), np.roll(heat + temp, 1)
    table.to_csv("log.csv", index=False)
    action = "[heat, pump]" if has_pump else "heat"
    Path("log.yaml").write_text(f"{{observation: [temp, wind], action: {action}, reward: gain}}")
    return table


def test_a_logs_columns_and_words_are_read_by_name_without_the_log():
    table = plant(has_pump=True)[:5]
    rbtool.train(
        *TINY.split(), "agent=awac", "train.steps=3", data="log.csv", schema="log.yaml", out="r"
    )
    Path("log.csv").unlink()
    Path("log.yaml").unlink()
    agent, shuffled = rbtool.load_agent("r"), table[table.columns[::-1]]
    actions = {"heat": table["heat"].to_numpy(), "pump": (table["pump"] == "on").to_numpy()}
    values = agent.predict_value(table[["temp", "wind"]].to_numpy(), actions)
    assert agent.predict_value(shuffled, shuffled).tolist() == values.tolist()
    row = table.iloc[2].to_dict()
    assert agent.predict_value(row, row) == approx(values[2])
    assert agent.policy.action_space.contains(agent.sample_action(row))
    assert agent.sample_action(shuffled)["pump"].shape == (5,)


def test_a_value_depends_on_the_history_as_the_system_does():
    table = plant()
    keys = "agent=td3_bc agent.gamma=0 agent.history=2 agent.critic_lr=0.02 schema=log.yaml"
    agent = loaded(keys, "log.csv", steps=200)
    before, now = table[10:30], table[11:31]
    values = agent.predict_value(now, now, earlier=[(table[9:29],) * 2, (before, before)])
    np.testing.assert_allclose(values, now["gain"], atol=0.15)
    with pytest.raises(InputError, match="has a memory"):
        agent.predict_value(now, now)
    with pytest.raises(InputError, match="oldest first"):
        agent.sample_action(now, earlier=before)


@pytest.mark.parametrize("keys", ["agent=rebrac agent.history=3", "agent=bc buffer.frame_stack=2"])
def test_a_deterministic_sample_is_the_policys_action_all_through_an_episode(keys):
    table = plant()
    limited = "action: {heat: {low: 40, high: 60, max_change: 3}}"
    Path("log.yaml").write_text(Path("log.yaml").read_text().replace("action: heat", limited))
    agent, earlier = loaded(f"{keys} schema=log.yaml", "log.csv"), []
    act = agent.policy.start()
    for row in table[:6].to_dict("records"):
        expected = act(row, applied=earlier[-1][1] if earlier else None)
        assert agent.sample_action(row, earlier=earlier) == approx(expected)
        earlier.append((row, row["heat"]))


def test_a_frame_stack_is_given_whole_or_as_earlier_steps():
    agent = loaded("agent=dqn buffer.frame_stack=2", plain_log(True))
    whole = agent.predict_value(GRID[:2], 1)
    assert whole.shape == () and agent.predict_value(GRID[1], 1, earlier=[(GRID[0], 0)]) == whole
    with pytest.raises(InputError, match="holds nan"):
        agent.predict_value([np.nan, 0], 1, earlier=[])


def test_bad_arguments_are_refused():
    agent = loaded("agent=dqn", plain_log(True))
    for call, cause in [
        (lambda: agent.predict_value(GRID, [0, 1]), "2 actions for 20 observations"),
        (lambda: agent.predict_value(GRID, 2), "no action of Discrete"),
        (lambda: agent.predict_value([1, 2, 3], 0), "has shape"),
        (lambda: rbtool.load_agent("r/policy-final.safetensors"), "needs its whole run"),
        (lambda: rbtool.load_agent("nowhere"), "no policy"),
        (lambda: rbtool.load_agent("r", "dqn"), "agent must be"),
    ]:
        with pytest.raises(InputError, match=cause):
            call()


def test_a_run_of_auto_gives_its_winner(cli, here):  # noqa: F811
    cli.ok(f"train {plan(good=LEARNER)} {log()} out=r")
    agent = rbtool.load_agent("r")
    assert agent.predict_value([[0], [0], [1], [1]], [0, 1, 0, 1]) == approx([1, 0, 0, 1], abs=0.2)
    shutil.rmtree("r/candidates/good")
    with pytest.raises(InputError, match="winner's own run"):
        rbtool.load_agent("r")


@pytest.mark.parametrize("name", samples.RUNS)
def test_a_run_of_the_first_release(name):
    agent = rbtool.load_agent(samples.SAMPLES / "0.1.0/runs" / name)
    observations = samples.observations(agent.policy)
    actions = agent.sample_action(observations)
    assert all(map(agent.policy.action_space.contains, actions))
    if name != "bc":
        values = agent.predict_value(observations, actions)
        assert values.shape == (3,) and np.isfinite(values).all() and np.ptp(values) > 0


class Tabled(Stateless):
    """Values a step at its action times a number that it learns, and always draws action 1."""

    def __init__(self, task, rate: float = 1.0):
        super().__init__(task)
        self.rate, self.worth = rate, torch.zeros(())

    def update(self, batch):
        self.worth += 1
        return {}

    def state_dict(self):
        return {"worth": self.worth}

    def load_state_dict(self, state):
        self.worth = state["worth"]

    def values_of(self, batch):
        return self.rate * self.worth * batch["action"]

    def draw_actions(self, batch):
        return torch.ones(len(batch), dtype=torch.long)


def test_a_users_class_needs_trust_or_to_be_given(monkeypatch):
    keys = f"agent._target_={__name__}.Tabled", "+agent.rate=2", "train.steps=3", "env=none"
    rbtool.train(*keys, data=plain_log(True), out="r")
    with pytest.raises(InputError, match="never imported unasked"):
        rbtool.load_agent("r")
    assert rbtool.load_agent("r", trust=True).predict_value([0, 0], [0, 1]).tolist() == [0, 6]
    given = Tabled
    monkeypatch.delattr(f"{__name__}.Tabled")
    assert rbtool.load_agent("r", given).sample_action(GRID).tolist() == [1] * 20


class Recurrent:
    def __init__(self, task):
        self.policy, self.dropout = Tally(), torch.nn.Dropout(0.9)
        self.weight = torch.ones(())

    def update(self, batch):
        self.weight += 1
        return {}

    def values_of(self, batch):
        earned = batch["earlier", "next", "reward"].sum(dim=1) if "earlier" in batch else 0
        return self.dropout(self.weight * batch["action"] + earned)


@pytest.mark.slow
def test_a_users_own_network_with_a_memory():
    data = {key: column[:, :1] for key, column in plain_log(False).items()}
    rbtool.train("train.steps=2", "env=none", agent=Recurrent, data=data, out="r")
    agent, earlier = rbtool.load_agent("r", Recurrent), [([0.1], [0.5], 2.0), ([0.2], [-0.2], 3.0)]
    expected = tallies([0.1, 0.2, 0.3], [0.5, -0.2, 0], [2, 3, 0])[-1]
    assert agent.sample_action([0.3], earlier=earlier) == approx([expected])
    assert agent.predict_value([0.3], [[0.5], [-0.5]], earlier=earlier) == approx([6.5, 3.5])
    assert agent.predict_value([0.3], [0.5], earlier=[]) == 1.5
    with pytest.raises(InputError, match=r"\(observation, action, reward\)"):
        agent.sample_action([0.3], earlier=[([0.1], [0.5])])


def test_a_variable_is_read_only_with_trust(monkeypatch):
    monkeypatch.setenv("WIDTH", "5")
    keys = "agent.hidden_sizes=['${oc.decode:${oc.env:WIDTH}}']", "train.steps=1", "env=none"
    rbtool.train(*keys, data=plain_log(True), out="r")
    with pytest.raises(InputError, match="never reads your environment"):
        rbtool.load_agent("r")
    assert rbtool.load_agent("r", trust=True).policy.hidden_sizes == (5,)


class Ranged(rbtool.DQN):
    def __init__(self, task, **options):
        super().__init__(task, **options | {"reward_scale": "return_range"})


def test_a_scale_that_came_from_the_data_is_undone_without_the_data():
    data = plain_log(True)
    data["next", "reward"][-10:] = 5000  # The best episode is held out.
    keys = f"agent._target_={__name__}.Ranged train.holdout=0.2 train.holdout_by=time"
    agent = loaded(f"{keys} agent.gamma=0 agent.critic_lr=0.5", data, steps=150, trust=True)
    assert agent.predict_value([0, 0], 0) == approx(70, abs=5)
