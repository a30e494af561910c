"""What is learned does not depend on the units of rewards or observations, or on a stray cell."""

from functools import cache

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from pytest import approx

import rbtool
from rbtool import InputError
from rbtool.config.compose import ConfigRequest, resolve
from rbtool.config.schemas import TrainConfig
from rbtool.jobs.train import run_train
from tests.jobs.support import metrics, weights

TINY = ("agent.hidden_sizes=[16]", "train.batch_size=32", "train.eval_every=0")
GRID = np.random.default_rng(1).uniform(-1, 1, (1000, 2))


def log_of(reward_of, *, rows=500, discrete=True, ends="truncated"):
    """Episodes of ten steps, in which random actions do not move the random observations."""
    random = np.random.default_rng(0)
    states = random.uniform(-1, 1, (rows + 1, 2)).astype(np.float32)
    actions = random.integers(2, size=rows) if discrete else random.uniform(-1, 1, (rows, 1))
    done = (np.arange(rows) % 10 == 9)[:, None]
    return {
        ("observation",): states[:-1].copy(),
        ("action",): actions,
        ("next", "observation"): states[1:].copy(),
        ("next", "reward"): reward_of(states[:-1], actions.ravel()).astype(float)[:, None],
        ("next", "terminated"): done & (ends == "terminal"),
        ("next", "truncated"): done & (ends == "truncated"),
        ("next", "done"): done,
    }


def trained(out, *overrides, data=None):
    # A discrete policy is the target network, which would hardly move in so few updates.
    follow = [] if "agent=bc" in overrides else ["agent.polyak_rate=0.1"]
    config = composed(*TINY, *follow, "train.steps=20", *overrides).with_keys({"out": str(out)})
    return run_train(config, [] if data is None else [data])


@cache
def composed(*overrides):
    """Composing a config takes longer than one of these runs, so each is composed once."""
    return resolve(ConfigRequest(TrainConfig, overrides))


def assert_same_policy(first, second):
    torch.testing.assert_close(weights(first), weights(second), rtol=0, atol=2e-4)


@pytest.mark.parametrize(
    ("options", "discrete"),
    [
        *((f"agent={name}", False) for name in ("cql", "calql", "iql", "td3_bc", "rebrac", "sac")),
        *((f"agent={name}", False) for name in ("awac", "edac")),
        ("agent=cql", True),
        ("agent=sac sampler=prioritized buffer.n_step=3", True),
        ("agent=dqn sampler=prioritized buffer.n_step=3", True),
    ],
)
@pytest.mark.parametrize(
    ("factor", "constant", "ends"), [(1e3, 0, "terminal"), (1e-3, 7, "truncated")]
)
def test_the_units_of_rewards_change_only_the_reported_values(
    tmp_path, options, discrete, factor, constant, ends
):
    data = log_of(lambda state, action: state[:, 0] * action + 0.3, discrete=discrete, ends=ends)
    other = data | {("next", "reward"): data["next", "reward"] * factor + constant}
    first = trained(tmp_path / "first", *options.split(), data=data)
    second = trained(tmp_path / "second", *options.split(), data=other)
    assert_same_policy(first, second)
    assert second.metrics["q"] - constant * 100 == approx(first.metrics["q"] * factor, rel=1e-3)
    assert second.metrics["td_loss"] == approx(first.metrics["td_loss"] * factor**2, rel=1e-3)


@pytest.mark.slow
def test_a_value_is_reported_as_the_discounted_sum_of_the_datas_rewards(tmp_path):
    data = log_of(lambda state, action: 5000 + 1000 * action)
    options = "agent=dqn", "agent.gamma=0.5", "train.holdout=0.2"
    run = trained(tmp_path / "run", *options, "train.steps=500", data=data)
    assert run.metrics["q"] == approx(5500 + 6000, rel=0.01)
    assert 1 < run.metrics["holdout_td_error"] < 200


def test_a_number_for_the_scale_is_used_as_it_is(tmp_path):
    data = log_of(lambda state, action: state[:, 0] * action)
    scaled = data | {("next", "reward"): data["next", "reward"] * 8}
    first = trained(tmp_path / "first", "agent.reward_scale=8", data=data)
    assert_same_policy(first, trained(tmp_path / "same", "agent.reward_scale=1", data=scaled))
    other = trained(tmp_path / "other", "agent.reward_scale=1", data=data)
    assert not torch.allclose(weights(first), weights(other), atol=1e-3)


@pytest.mark.slow
def test_a_rare_crash_outweighs_a_steady_gain(tmp_path):
    """Action 1 mostly earns twice as much, and on average loses."""
    crashes = np.arange(2000) % 50 == 0
    data = log_of(lambda state, action: np.where(action, 1 - 101.0 * crashes, 0.5), rows=2000)
    run = trained(
        tmp_path / "run", "train.steps=300", "train.batch_size=256", "agent.gamma=0.5", data=data
    )
    assert run.policy(GRID).mean() < 0.25
    assert "stray_values" not in [one["kind"] for one in rbtool.inspect_buffer(data)["problems"]]


class Aim(gymnasium.Env):
    """Pays for the action that matches the first value's sign, in units of the caller's choice."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float64)
    action_space = spaces.Discrete(2)

    def __init__(self, factor=1.0, constant=0.0, size=1.0, quiet=0, faint=0.0, glitch=None):
        self.factor, self.constant, self.size, self.glitch = factor, constant, size, glitch
        self.quiet, self.faint = quiet, faint
        """For so many steps, rewards and the second value are only this share of their size."""
        self.steps = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._observe(), {}

    def step(self, action):
        reward = self._loudness() * (action == (self.state[0] > 0)) * self.factor + self.constant
        self.steps += 1
        return self._observe(), reward, False, self.steps % 10 == 0, {}

    def _loudness(self):
        return self.faint if self.steps < self.quiet else 1.0

    def _observe(self):
        self.state = self.np_random.uniform(-1, 1, 2) * [1, self._loudness()]
        return self.state * self.size if self.steps != self.glitch else np.full(2, -9999.0)


gymnasium.register("UnitsAim-v0", Aim)


def trained_online(out, *overrides, **kwargs):
    given = [f"+env.kwargs.{name}={value}" for name, value in kwargs.items()]
    online = "mode=online", "env.id=UnitsAim-v0", "collector.init_random_frames=100"
    return trained(out, *online, "train.steps=60", *given, *overrides)


@pytest.mark.parametrize("start", [{}, {"quiet": 150}, {"quiet": 150, "faint": 1e-9}])
def test_online_the_units_of_rewards_make_no_difference_even_after_a_silent_start(tmp_path, start):
    first = trained_online(tmp_path / "first", **start)
    second = trained_online(tmp_path / "second", factor=1024, constant=-2048, **start)
    assert_same_policy(first, second)
    assert all(abs(float(row["q"])) < 200 for row in metrics(first))


def test_online_the_units_of_observations_make_no_difference(tmp_path):
    first, second = trained_online(tmp_path / "a"), trained_online(tmp_path / "b", size=2**-10)
    torch.testing.assert_close(first.policy.outputs(GRID), second.policy.outputs(GRID * 2**-10))


def test_online_a_value_that_wakes_up_late_is_scaled_anew_and_a_glitch_is_not(tmp_path):
    options = "train.steps=30", "train.updates_per_frame=0.03"
    run = trained_online(tmp_path / "run", *options, quiet=150, faint=1e-6, glitch=55)
    assert run.policy.encoder.scale.tolist() == approx([0.58, 0.3], abs=0.25)


@pytest.mark.slow
@pytest.mark.parametrize("agent", ["cql", "bc"])
def test_a_stray_cell_leaves_the_policy_as_good(tmp_path, agent):
    data = log_of(lambda state, action: action == (state[:, 0] > 0))
    if agent == "bc":
        data["action",] = (data["observation",][:, 0] > 0).astype(int)
    options = f"agent={agent}", "train.steps=400"
    clean = trained(tmp_path / "clean", *options, data=data).policy
    data["observation",][70, 0] = data["next", "observation"][69, 0] = -9999
    policy = rbtool.load_policy(trained(tmp_path / "run", *options, data=data))
    with_it, without = ((one(GRID) == (GRID[:, 0] > 0)).mean() for one in (policy, clean))
    assert with_it > without - 0.02 > 0.75
    assert torch.equal(policy.outputs([-9999.0, 0.5]), policy.outputs([-50.0, 0.5]))


def test_a_stray_action_stretches_no_bounds(tmp_path):
    data = log_of(lambda state, action: state[:, 0] * action, discrete=False)
    data["action",][70] = -9999
    run = trained(tmp_path / "run", "agent=bc", data=data)
    assert run.policy.action_space.low == approx(-1, abs=0.02)

    choices = log_of(lambda state, action: state[:, 0] * action)
    choices["action",] = choices["action",].astype(float)
    choices["action",][70] = -9999
    with pytest.raises(InputError, match="-9999 in row 70 of 'action'"):
        trained(tmp_path / "refused", data=choices)


def test_data_under_which_all_policies_are_equal_is_refused_with_a_way_out(tmp_path):
    steps, states = np.arange(60), np.arange(60) % 6
    log = {"obs": states, "action": steps % 2, "reward": np.ones(60), "next_obs": states + 1}
    with pytest.raises(InputError, match=r"reward 1 and none is terminal.*`ends: terminal`"):
        trained(tmp_path / "run", data=log)
    assert not (tmp_path / "run").exists()
    assert trained(tmp_path / "clone", "agent=bc", data=log).updates == 20
    (tmp_path / "schema.yaml").write_text("ends: terminal")
    assert trained(tmp_path / "run", f"schema={tmp_path}/schema.yaml", data=log).updates == 20


def test_rewards_that_no_update_can_use_do_not_count(tmp_path):
    data = log_of(lambda state, action: np.arange(500) % 10 == 9)
    data["next", "missing"] = data["next", "done"]
    with pytest.raises(InputError, match="reward 0 and none is terminal"):
        trained(tmp_path / "run", data=data)


def test_rewards_are_measured_as_the_transforms_leave_them(tmp_path):
    data = log_of(lambda state, action: 1e-3 * state[:, 0] * action, rows=512)
    first = trained(tmp_path / "first", data=data)
    idle = "{_target_:rbtool.transforms.RewardClipping,clamp_min:-10,clamp_max:10}"
    louder = "{_target_:rbtool.transforms.RewardScaling,loc:0,scale:1024}"
    transformed = trained(tmp_path / "second", f"buffer.transforms=[{idle},{louder}]", data=data)
    assert_same_policy(first, transformed)


def test_a_frequent_far_action_is_refused_until_it_has_bounds(tmp_path):
    steps = np.arange(500)
    log = {"obs": np.sin(steps), "action": np.where(steps % 5, steps % 7 / 2, 100), "reward": steps}
    with pytest.raises(InputError, match="give their bounds"):
        trained(tmp_path / "run", "agent=bc", data=log)
    schema = {"action": {"action": {"low": 0, "high": 100}}}
    run = rbtool.train(*TINY, "agent=bc", "train.steps=1", data=log, schema=schema, out=tmp_path)
    assert run.policy.action_space.high == 100
    problems = rbtool.inspect_buffer(log, schema=schema)["problems"]
    assert "stray_values" not in [one["kind"] for one in problems]


def test_a_run_may_lie_in_its_folder_of_logs(tmp_path):
    rows = (f"{step % 7},{step % 2},{step % 3}" for step in range(50))
    (tmp_path / "log.csv").write_text("\n".join(["obs,action,reward", *rows]))
    run = trained(tmp_path / "runs" / "first", f"data={tmp_path}")
    assert rbtool.train("train.steps=21", resume=run).updates == 21


def test_a_run_that_starts_from_another_measures_its_own_data(tmp_path):
    data = log_of(lambda state, action: state[:, 0] * action)
    start = f"init_from={trained(tmp_path / 'start', data=data).out}"
    smaller = data | {("next", "reward"): data["next", "reward"] / 1000}
    first = trained(tmp_path / "first", start, data=data)
    assert_same_policy(first, trained(tmp_path / "second", start, data=smaller))


@pytest.mark.parametrize("options", ["agent=iql", "agent=calql buffer.n_step=2 train.holdout=0.2"])
def test_a_reward_that_is_computed_from_a_stray_cell_is_left_out(tmp_path, options):
    temp, heat = np.random.default_rng(0).uniform(50, 70, (2, 500))
    temp[70] = -9999
    schema = {"observation": ["temp"], "action": ["heat"], "reward": "-abs(next.temp - 60)"}
    arguments = *TINY, *options.split(), "train.steps=20"
    run = rbtool.train(*arguments, data={"temp": temp, "heat": heat}, schema=schema, out=tmp_path)
    assert run.data_return == approx(-5 * 499, rel=0.1)
    assert run.metrics["td_loss"] < 100


def test_a_stray_cell_also_spoils_the_next_reward_that_reads_it_with_prev(tmp_path):
    temp, heat = np.random.default_rng(0).uniform(50, 70, (2, 500))
    temp[70] = -9999
    schema = {"observation": ["temp"], "action": ["heat"], "reward": "-abs(prev.temp - 60)"}
    arguments = *TINY, "agent=iql", "train.steps=1"
    run = rbtool.train(*arguments, data={"temp": temp, "heat": heat}, schema=schema, out=tmp_path)
    assert run.data_return == approx(-5 * 499, rel=0.1)
