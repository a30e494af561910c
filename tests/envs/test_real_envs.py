"""MuJoCo, Atari, native vector environments and EnvPool, run for real."""

import gymnasium
import pytest
import torch

from rbtool import InputError, ReplayBuffer, load_dataset
from rbtool.data.metadata import EnvRecipe
from rbtool.envs.recipes import as_resumed, make_env, versioned
from tests.collectors.support import collect, episodes
from tests.helpers import QUICK_TRAINING, assert_same, faults


def assert_continuous(steps):
    for episode in episodes(steps):
        assert torch.equal(episode["observation"][1:], episode["next", "observation"][:-1])
        assert not episode["next", "done"][:-1].any()


@pytest.mark.parametrize("env", ["hopper", "halfcheetah", "walker2d"])
@pytest.mark.slow
def test_the_mujoco_presets(cli, env):
    pytest.importorskip("mujoco")
    cli.ok(f"collect env={env} collector.total_frames=200 collector.info_keys=[x_velocity] out=d")
    steps = ReplayBuffer.load("d")[:]
    assert_continuous(steps)
    assert steps["next", "x_velocity"].abs().sum() > 0
    assert faults(cli.json("inspect-buffer d --strict")) == []


@pytest.mark.slow
def test_the_atari_preset(cli):
    pytest.importorskip("ale_py")
    cli.ok("collect env=pong collector.total_frames=100 out=d")
    steps = ReplayBuffer.load("d")[:]
    assert (steps["observation"].shape, steps["observation"].dtype) == ((100, 84, 84), torch.uint8)
    assert_continuous(steps)


@pytest.mark.slow
def test_native_atari(cli):
    pytest.importorskip("ale_py")
    line = "env.id=ALE/Pong-v5 env.vector=native env.num_envs=2 collector.total_frames=100"
    cli.ok(f"collect {line} env.kwargs.max_num_frames_per_episode=100 out=d")
    steps = ReplayBuffer.load("d")[:]
    assert steps["observation"].shape == (100, 4, 84, 84)
    assert steps["next", "truncated"].sum() >= 2
    assert_continuous(steps)


@pytest.mark.parametrize(
    "line",
    [
        "env.id=ALE/SpaceInvaders-v5 env.vector=native",
        "env.id=SpaceInvaders-v5 env.vector=envpool",
    ],
)
@pytest.mark.slow
def test_vector_atari_gives_the_games_own_score(cli, line):
    pytest.importorskip("envpool" if "envpool" in line else "ale_py")
    cli.ok(f"collect {line} collector.total_frames=300 out=d")
    rewards = ReplayBuffer.load("d")["next", "reward"]
    assert rewards[rewards > 0].min() >= 5


@pytest.mark.slow
def test_native_atari_records_whether_it_clips():
    pytest.importorskip("ale_py")
    recipe = EnvRecipe("ALE/Pong-v5", vector="native")
    with make_env(recipe) as env:
        recorded = versioned(recipe, env)
    assert recorded.kwargs == as_resumed(recorded).kwargs == {"reward_clipping": False}
    assert as_resumed(recipe).kwargs == {"reward_clipping": True}


@pytest.mark.parametrize("options", ["", "env.vector=native env.wrappers=[]"])
@pytest.mark.slow
def test_the_atari_preset_skips_four_frames(cli, options):
    pytest.importorskip("ale_py")
    keys = "collector.info_keys=[episode_frame_number]"
    cli.ok(f"collect env=pong {options} {keys} collector.total_frames=10 out=d")
    assert (ReplayBuffer.load("d")["next", "episode_frame_number"].flatten().diff() == 4).all()


@pytest.mark.parametrize("vector", ["native", "envpool"])
@pytest.mark.slow
def test_a_vector_implementation_collects_and_evaluates(cli, vector):
    if vector == "envpool":
        pytest.importorskip("envpool")
    for out, seed in (("a", 0), ("b", 0), ("c", 1)):
        line = f"env.vector={vector} env.num_envs=8 collector.total_frames=500 seed={seed}"
        cli.ok(f"collect {line} out={out}")
    a, b, c = (load_dataset(out)[:] for out in "abc")
    assert_continuous(a)
    assert (a["next", "reward"] == 1).all()
    assert_same(a, b)
    assert len(torch.cat([a["observation"][:8], c["observation"][:8]]).unique(dim=0)) == 16
    cli.ok(f"train data=a {QUICK_TRAINING} out=r")
    reports = [cli.json("evaluate r --episodes 3") for _ in range(2)]
    assert reports[0] == reports[1]
    assert reports[0]["env"]["vector"] == vector


@pytest.mark.slow
def test_an_envpool_that_answers_in_part_is_refused():
    envpool = pytest.importorskip("envpool")
    with pytest.raises(InputError, match="batch_size"):
        collect(envpool.make_gymnasium("CartPole-v1", num_envs=4, batch_size=2), 4)


def test_a_native_environment_cannot_take_a_step_limit():
    with pytest.raises(InputError, match="time limit of its own"):
        collect(gymnasium.make_vec("CartPole-v1", 2), 4, max_frames_per_traj=2)
