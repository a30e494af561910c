from pathlib import Path

import pytest
import torch

from rbtool import MultiAsyncCollector, load_dataset, load_policy
from tests.helpers import QUICK_TRAINING, assert_same, faults

pytestmark = pytest.mark.usefixtures("no_curves")

WRAPPER = """
import gymnasium

class Halved(gymnasium.ObservationWrapper):
    def observation(self, observation):
        return observation / 2
"""


@pytest.mark.slow
def test_workers_collect_and_append(cli):
    cli.ok(
        "collect collector=sync collector.num_workers=1 collector.total_frames=250 "
        "env.num_envs=2 out=d"
    )
    cli.ok(
        "collect collector=async collector.num_workers=1 collector.total_frames=99 out=d "
        "append=true"
    )
    report = cli.json("inspect-buffer d --strict")
    assert (report["steps"], faults(report)) == (349, [])
    ids = load_dataset("d")["collector", "traj_ids"]
    assert ids[250:].min() > ids[:250].max()


@pytest.mark.slow
def test_a_worker_frees_its_environment_before_it_exits(capfd):
    pytest.importorskip("ale_py")  # It reports what is left.
    with MultiAsyncCollector("ale_py:ALE/Pong-v5", num_workers=1, frames_per_batch=2) as collector:
        collector.next()
    assert "leaked" not in capfd.readouterr().err


@pytest.mark.slow
def test_a_worker_s_failure_keeps_the_steps(cli):
    line = "env.id=tests.helpers:Counter-v0 env.kwargs.fail_at=50 collector.frames_per_batch=40"
    outcome = cli.run(f"collect {line} collector=async collector.num_workers=1 out=d")
    assert outcome.code == 1
    assert "Traceback" in outcome.err
    assert "Worker 0 raised RuntimeError: the motor is on fire" in outcome.err.splitlines()[-1]
    assert len(load_dataset("d")) == 50


@pytest.mark.parametrize(
    ("keys", "stored"),
    [
        ("{success:false}", "success"),
        ("{episode:{r:0.0}}", ("episode", "r")),
        ("{episode.r:0.0}", "episode.r"),
    ],
)
def test_info_keys_can_have_defaults(cli, keys, stored):
    wrapper = "'env.wrappers=[{_target_:gymnasium.wrappers.RecordEpisodeStatistics}]'"
    cli.ok(f"collect collector.total_frames=2e2 {wrapper} 'collector.info_keys={keys}' out=d")
    after = load_dataset("d")[:]["next"]
    assert torch.equal(after[stored] > 0, after["done"][:, 0] & (stored != "success"))


@pytest.mark.slow
def test_total_episodes_lifts_the_default_limit_on_frames(cli):
    cli.ok("collect collector.total_episodes=600 out=d")
    report = cli.json("inspect-buffer d")
    assert (report["episodes"], report["unfinished_episodes"]) == (600, 0)
    assert report["steps"] > 10_000


@pytest.mark.parametrize("frames", ["null", pytest.param("3", marks=pytest.mark.slow)])
def test_a_checkpoint_collects_with_noise(cli, frames):
    cli.ok("collect env=pendulum collector.total_frames=400 out=d")
    cli.ok(f"train data=d {QUICK_TRAINING} buffer.frame_stack={frames} out=r")
    line = "collect env=auto policy=checkpoint policy.path=r collector.total_frames=400"
    cli.ok(f"{line} out=exact")
    cli.ok(f"{line} policy.noise=0.1 out=noisy")
    policy, errors = load_policy("r"), []
    for out in ("exact", "noisy"):
        data = load_dataset(out)
        seen = data["observation"][:200]
        if policy.frame_stack:
            seen = seen[(torch.arange(200)[:, None] + torch.arange(-2, 1)).clamp(min=0)]
        errors.append((data["action"][:200] - policy(seen)).std().item())
    assert errors == pytest.approx([0, 0.2], abs=0.03)
    assert "env=auto" in cli.refused("collect policy=checkpoint policy.path=r")


def test_exploration_comes_from_the_config(cli):
    Path("zero.py").write_text("def make():\n    return lambda observation: 0\n")
    noise = "{_target_:rbtool.EpsilonGreedy,eps_init:1,eps_end:0,annealing_num_steps:100}"
    cli.ok(f"collect policy._target_=zero.make 'collector.exploration={noise}' out=d")
    actions = load_dataset("d")["action"]
    assert (bool(actions[:100].any()), bool(actions[100:].any())) == (True, False)


def test_wrappers_travel_with_the_data_but_are_imported_only_when_trusted(cli):
    Path("halving.py").write_text(WRAPPER)
    own = "'env.wrappers=[{_target_:halving.Halved}]'"
    cli.ok("collect collector.total_frames=50 out=plain")
    cli.ok(f"collect collector.total_frames=50 {own} out=d")
    assert torch.equal(load_dataset("d")["observation"] * 2, load_dataset("plain")["observation"])
    assert "halving.Halved" in cli.ok(f"train data=d {QUICK_TRAINING} out=blind").err
    assert "env.wrappers" in cli.refused("train data=d env=cartpole")
    cli.ok(f"train data=d {own} {QUICK_TRAINING} out=r")
    assert "--trust" in cli.refused("evaluate r --env CartPole-v1")
    assert cli.json("evaluate r --episodes 1 --trust")["env"]["wrappers"]
    cli.ok("collect --config-dir d --config-name config out=again")
    assert_same(load_dataset("d")[:], load_dataset("again")[:])


def test_gymnasium_s_wrappers_need_no_trust(cli):
    wrapper = "{_target_:gymnasium.wrappers.FrameStackObservation,stack_size:2}"
    cli.ok(f"collect collector.total_frames=50 'env.wrappers=[{wrapper}]' out=d")
    cli.ok(f"train data=d {QUICK_TRAINING} out=r")
    assert cli.json("evaluate r --episodes 1")["episodes"] == 1


def test_changing_shapes_are_saved_commit_after_commit(cli):
    Path("growing.py").write_text(
        "import gymnasium\ngymnasium.register('Growing-v0', 'tests.collectors.support:Growing')\n"
    )
    line = "env.id=growing:Growing-v0 storage=list commit_seconds=0 collector.frames_per_batch=1"
    cli.ok(f"collect {line} collector.total_frames=7 out=d")
    data = load_dataset("d")
    assert [len(data[row]["observation"]) for row in range(7)] == [1, 2, 3, 1, 2, 3, 1]
    assert cli.json("inspect-buffer d")["episodes"] == 2


def test_appending_needs_the_same_transforms(cli):
    scaled = "'env.transforms=[{_target_:rbtool.transforms.RewardScaling,loc:0,scale:2}]'"
    cli.ok(f"collect collector.total_frames=9 {scaled} out=d")
    assert "env.transforms" in cli.refused("collect out=d append=true")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("policy=checkpoint", "policy.path"),
        ("policy=checkpoint policy.path=nowhere", "no policy at nowhere"),
        ("env=auto", "needs an environment"),
        ("env=pendulum env.vector=native", "no native vector"),
        ("env.vector=fast", "must be native, envpool"),
        ("'env.wrappers=[{_target_:gymnasium.wrappers.Nope}]'", "env.wrappers.0"),
        ("+collector.split_trajs=true", "split_trajs"),
        ("collector=sync collector.num_workers=0", "collector.num_workers"),
        ("collector.info_keys=[speed]", "no 'speed'"),
        ("buffer.n_step=3", "belongs to train"),
    ],
)
def test_bad_input_gets_one_line(cli, line, message):
    assert message in cli.refused(f"collect {line}")


@pytest.mark.parametrize("group", ["buffer", "collector"])
@pytest.mark.parametrize(
    ("rest", "shown"),
    [
        (".resources.simulator=1", "simulator: 1"),
        (".accelerator_type=A100", "accelerator_type: A100"),
        ("={scheduling_strategy:DEFAULT}", "scheduling_strategy: DEFAULT"),
        ("=[{num_cpus:2},{num_cpus:3}]", "- num_cpus: 3"),
    ],
)
def test_rays_options_need_no_plus(cli, group, rest, shown):
    assert shown in cli.ok(f"collect collector=ray {group}.remote_configs{rest} --cfg job").out
