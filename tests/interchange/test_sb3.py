import gymnasium
import numpy as np
import pytest

from tests.formats.support import notes_of, open_foreign, read_all

pytestmark = [pytest.mark.slow, pytest.mark.interchange]
sb3 = pytest.importorskip("stable_baselines3", reason="needs the interchange extra")


class Recorder(gymnasium.Wrapper):
    """Keeps each step as the environment saw it."""

    def __init__(self, env, log):
        super().__init__(env)
        self.log = log

    def reset(self, **options):
        self.observation, info = super().reset(**options)
        return self.observation, info

    def step(self, action):
        successor, reward, terminated, truncated, info = super().step(action)
        ends = terminated, truncated and not terminated
        self.log.append((self.observation, np.array(action), successor, reward, *ends))
        self.observation = successor
        return successor, reward, terminated, truncated, info


def record(path, algorithm, env_id, wrap=lambda env: env, policy="MlpPolicy", **options):
    """80 steps of two environments: the dataset, and what happened, field by field."""
    log = []

    def make():
        return Recorder(wrap(gymnasium.make(env_id, max_episode_steps=15)), log)

    envs = sb3.common.vec_env.DummyVecEnv([make, make])
    options = {"buffer_size": 100, "policy_kwargs": {"net_arch": [4]}} | options
    model = getattr(sb3, algorithm)(policy, envs, learning_starts=100, seed=0, **options)
    model.learn(80).save_replay_buffer(path)
    return open_foreign(path, True), [np.array(column) for column in zip(*log, strict=True)]


@pytest.mark.parametrize("size", [100, 50])
@pytest.mark.parametrize(
    ("algorithm", "env_id"),
    [("SAC", "Pendulum-v1"), ("DQN", "CartPole-v1"), ("DQN", "FrozenLake-v1")],
)
def test_we_read_what_the_environments_did(tmp_path, algorithm, env_id, size):
    data, columns = record(tmp_path / "buffer.pkl", algorithm, env_id, buffer_size=size)
    seen, actions, successors, rewards, terminated, truncated = (rows[-size:] for rows in columns)
    steps = read_all(data)
    np.testing.assert_array_equal(steps["observation",], seen, strict=True)
    np.testing.assert_array_equal(steps["action",], actions, strict=True)
    np.testing.assert_array_equal(steps["next", "observation"], successors, strict=True)
    np.testing.assert_array_equal(steps["next", "reward"][:, 0], np.float32(rewards))
    np.testing.assert_array_equal(steps["next", "terminated"][:, 0], terminated)
    np.testing.assert_array_equal(steps["next", "truncated"][:, 0], truncated)
    assert data.metadata.action_space == gymnasium.make(env_id).action_space
    for episode in np.unique(steps["collector", "traj_ids"]):
        rows = np.flatnonzero(steps["collector", "traj_ids"] == episode)
        np.testing.assert_array_equal(seen[rows[1:]], successors[rows[:-1]])


@pytest.mark.parametrize(("size", "valid"), [(100, 80), (50, 48)])
def test_we_read_a_buffer_that_stores_each_observation_once(tmp_path, size, valid):
    options = {"replay_buffer_kwargs": {"handle_timeout_termination": False}, "buffer_size": size}
    path = tmp_path / "buffer.pkl"
    data, columns = record(path, "DQN", "CartPole-v1", optimize_memory_usage=True, **options)
    seen, _, successors, _, terminated, truncated = (rows[-valid:] for rows in columns)
    steps = read_all(data)
    known = ~steps["next", "missing"][:, 0]
    np.testing.assert_array_equal(steps["observation",], seen)
    np.testing.assert_array_equal(steps["next", "observation"][known], successors[known])
    np.testing.assert_array_equal(known[:-2], ~(terminated | truncated)[:-2])
    assert "ends_not_told_apart" in notes_of(data)


def test_we_read_dict_observations(tmp_path):
    def wrap(env):
        return gymnasium.wrappers.TimeAwareObservation(env, flatten=False)

    data, columns = record(tmp_path / "buffer.pkl", "DQN", "CartPole-v1", wrap, "MultiInputPolicy")
    steps = read_all(data)
    for name in ("obs", "time"):
        expected = [successor[name] for successor in columns[2]]
        np.testing.assert_array_equal(steps["next", "observation", name], expected)
