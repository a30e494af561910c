"""A policy acts everywhere as it did in training, or the job is refused before it starts."""

from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import wrappers
from gymnasium.spaces import Discrete

import rbtool
from rbtool import Collector, InputError, LazyTensorStorage, Policy, ReplayBuffer
from rbtool.envs.compatibility import running_wrapper
from rbtool.models.policy_file import save_policy
from rbtool.transforms import ObservationNorm, Transform
from tests.agents.support import FOUR, LINE, make_task
from tests.jobs.support import SMALL, Stateless, collected

HERE = "tests.jobs.test_preprocessing"
OFFLINE = f"{SMALL} train.steps=2"
ONLINE = f"mode=online env=cartpole agent=dqn {OFFLINE} collector.init_random_frames=50"
COLLECT = "collect collector.total_frames=200"
NORM = "{_target_:rbtool.transforms.ObservationNorm,loc:1,scale:2}"
VEC_NORM = "{_target_:rbtool.transforms.VecNorm}"
# It leaves CartPole's first observations as they are.
CLAMP = "{_target_:rbtool.transforms.RewardClipping,clamp_max:0.1,in_keys:[observation]}"
HARMLESS = ",".join(
    f"{{_target_:rbtool.transforms.{one}}}"
    for one in ("StepCounter", "RewardSum", "DoubleToFloat", "RewardClipping,clamp_max:0.5")
)


class Centred(gymnasium.ObservationWrapper):
    mean = 0.0

    def observation(self, observation):
        self.mean = 0.99 * self.mean + 0.01 * observation
        return observation - self.mean


class CentredInEpisode(Centred):
    def reset(self, **options):
        self.mean = 0.0
        return super().reset(**options)


class ReturnScaled(gymnasium.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        self.return_rms = wrappers.utils.RunningMeanStd()


class Plant(gymnasium.Wrapper):
    def reset(self, **options):
        return self.env.reset()

    def step(self, action):
        pytest.fail("The check took an action.")


class RemembersPlant(CentredInEpisode):
    def __init__(self, env):
        super().__init__(Plant(env))


class OwnNormalizer(wrappers.NormalizeObservation):
    pass


class Frozen(wrappers.NormalizeObservation):
    def __init__(self, env):
        super().__init__(env)
        self.update_running_mean = False


class SeededNoise(gymnasium.ObservationWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.random = np.random.default_rng(0)

    def observation(self, observation):
        return observation + self.random.normal(size=4)


class FreshNoise(gymnasium.ObservationWrapper):
    def observation(self, observation):
        return observation + np.random.default_rng().normal(size=4)


class Jitter(Transform):
    default_keys = ("observation",)

    def __init__(self, offset: float = 0.0):
        super().__init__()
        self.offset = offset

    def _apply_transform(self, value):
        shifted = value + 0.01 * torch.randn_like(value)
        shifted[..., 0] += self.offset
        return shifted


class Shift(Transform):
    default_keys = ("observation",)

    def _apply_transform(self, value):
        return value.roll(torch.randint(-2, 3, (2,)).tolist(), (-2, -1))


class Flipped(Transform):
    def __init__(self):
        super().__init__(in_keys_inv=["action"])

    def _inv_apply_transform(self, value):
        return 1 - value


class Guarded(Policy):
    def forward(self, observation, action_mask=None):
        return 0 if np.max(observation) > 1e6 else super().forward(observation, action_mask)


class Squashed(Policy):
    def run_network(self, leaves):
        return super().run_network(leaves).tanh()


class WithExtras(Policy):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.log_std = torch.nn.Parameter(torch.zeros(1))


class Subclassing(Stateless):
    def __init__(self, task, kind: str):
        self.policy = globals()[kind].for_task(task, [4])


@pytest.mark.parametrize(
    ("wrapper", "scaled"),
    [
        (wrappers.NormalizeObservation, "observations"),
        (wrappers.NormalizeReward, "rewards"),
        (OwnNormalizer, "observations"),
        (Centred, "observations"),
        (ReturnScaled, "rewards"),
        *((one, None) for one in (Frozen, CentredInEpisode, SeededNoise, FreshNoise)),
        (wrappers.RecordEpisodeStatistics, None),
        (RemembersPlant, None),
    ],
)
def test_running_statistics_are_found_without_an_action(wrapper, scaled):
    env = wrappers.TimeLimit(wrapper(gymnasium.make("CartPole-v1")), 9)
    assert running_wrapper(env) == (scaled and (wrapper.__name__, scaled))


@pytest.mark.parametrize("job", [COLLECT, f"train {ONLINE}"])
def test_a_normalising_wrapper_is_refused(cli, job):
    for name in ("NormalizeObservation", "NormalizeReward"):
        assert name in cli.refused(f"{job} 'env.wrappers=[{{_target_:gymnasium.wrappers.{name}}}]'")
    cli.ok(f"{job} 'env.wrappers=[{{_target_:{HERE}.CentredInEpisode}}]' out=o")


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("collector.postproc", NORM),
        ("collector.postproc", CLAMP),
        ("buffer.transforms", f"[{VEC_NORM}]"),
    ],
)
def test_online_training_on_changed_steps_is_refused(cli, key, value):
    assert f"{key} changes" in cli.refused(f"train {ONLINE} '{key}={value}' out=r")
    assert not Path("r").exists()


def test_harmless_transforms_work_from_collecting_to_fine_tuning(cli):
    transforms = f"'env.transforms=[{HARMLESS}]'"
    postproc = "collector.postproc={_target_:rbtool.transforms.RewardClipping,clamp_max:0.5}"
    cli.ok(f"{COLLECT} {transforms} out=d")
    cli.ok(f"train data=d {OFFLINE} out=r")
    cli.ok(f"train mode=finetune init_from=r {OFFLINE} '{postproc}' out=tuned")
    cli.ok(f"{COLLECT} policy=checkpoint policy.path=tuned {transforms} out=again")
    assert cli.json("evaluate tuned --episodes 1")["return"]["mean"] >= 8


@pytest.mark.parametrize(
    "transforms",
    [
        NORM,
        VEC_NORM,
        CLAMP,
        NORM.replace("}", ",in_keys:[[next,observation]]}"),
        f"{NORM},{{_target_:{HERE}.Jitter}}",
        f"{{_target_:{HERE}.Jitter,offset:1}}",
    ],
)
def test_a_lasting_change_to_samples_is_refused(cli, transforms):
    collected("collector.total_frames=200")
    error = cli.refused(f"train data=d {OFFLINE} 'buffer.transforms=[{transforms}]' out=r")
    assert "observation'" in error
    assert not Path("r").exists()


def test_noise_on_samples_is_augmentation(cli):
    collected("collector.total_frames=200")
    assert not cli.ok(
        f"train data=d {OFFLINE} 'buffer.transforms=[{{_target_:{HERE}.Jitter}}]'"
    ).err.count("transform")


def test_shifted_images_are_augmentation(tmp_path):
    images = np.random.default_rng(0).integers(0, 256, (20, 12, 12), np.uint8)
    data = {"observation": images, "action": np.arange(20) % 2}
    shift = {"buffer.transforms": [{"_target_": f"{HERE}.Shift"}]}
    assert rbtool.train(shift, "agent=bc", *OFFLINE.split(), data=data, out=tmp_path / "r").updates


@pytest.mark.slow
@pytest.mark.parametrize(
    ("key", "transform"), [("env.transforms", CLAMP), ("buffer.write_transforms", NORM)]
)
def test_changed_data_trains_only_without_an_environment(cli, key, transform):
    cli.ok(f"{COLLECT} '{key}=[{transform}]' out=d")
    for env in ("auto", "cartpole"):
        assert key in cli.refused(f"train data=d env={env} {OFFLINE} out=r")
    cli.ok(f"train data=d env=none {OFFLINE} out=r")
    assert key in cli.refused("evaluate r --env CartPole-v1")
    assert key in cli.refused(f"train {ONLINE} init_from=r")
    with_policy = f"{COLLECT} policy=checkpoint policy.path=r env=cartpole"
    assert key in cli.refused(with_policy)
    cli.ok(f"{with_policy} 'env.transforms=[{transform}]'")


def test_data_that_a_collector_changed_in_python_is_refused(tmp_path):
    buffer = ReplayBuffer(storage=LazyTensorStorage())
    options = {"replay_buffer": buffer, "transform": ObservationNorm(1.0, 2.0)}
    with Collector("CartPole-v1", frames_per_batch=50, **options) as collector:
        collector.next()
    with pytest.raises(InputError, match="a collector's transform"):
        rbtool.train("env=cartpole", "train.steps=1", data=buffer, out=tmp_path / "r")


def test_a_trained_policy_collects_on_raw_observations(cli):
    cli.ok(f"train {ONLINE} out=r")
    line = f"{COLLECT} policy=checkpoint policy.path=r"
    for transform in (NORM, VEC_NORM, CLAMP, f"{{_target_:{HERE}.Flipped}}"):
        assert "write_transforms" in cli.refused(f"{line} 'env.transforms=[{transform}]' out=d")
        assert not Path("d").exists()
    cli.ok(f"{line} 'buffer.write_transforms=[{NORM}]'")


def saved_unchecked(cli, monkeypatch, options):
    """Make the run `r` as a release did that had none of these checks."""
    with monkeypatch.context() as patch:
        patch.setattr("rbtool.config.training.require_no_running_statistics", lambda *_: None)
        patch.setattr("rbtool.training.online.require_raw_postproc", lambda *_: None)
        patch.setattr("rbtool.training.batches._only_augments", lambda *_: True)
        cli.ok(f"train {ONLINE} {options} out=r")
    cli.ok("train --resume r train.steps=4")
    assert rbtool.load_policy("r").metadata["updates"] == 4


@pytest.mark.slow
def test_a_saved_run_resumes_with_its_transforms(cli, monkeypatch):
    saved_unchecked(cli, monkeypatch, f"'collector.postproc={NORM}' 'buffer.transforms=[{NORM}]'")
    assert "collector.postproc" in cli.refused(f"train data=r/replay {OFFLINE}")


@pytest.mark.slow
def test_a_saved_run_without_its_statistics_is_not_deployed(cli, monkeypatch):
    wrapper = "{_target_:gymnasium.wrappers.NormalizeObservation}"
    saved_unchecked(cli, monkeypatch, f"'env.wrappers=[{wrapper}]'")
    uses = "evaluate r", "export r p.pt2", "train data=r/replay", "train mode=online init_from=r"
    for line in uses:
        assert "NormalizeObservation" in cli.refused(line)


@pytest.mark.slow
def test_a_saved_run_is_scored_in_true_rewards(cli, monkeypatch):
    wrapper = "{_target_:gymnasium.wrappers.NormalizeReward}"
    saved_unchecked(cli, monkeypatch, f"'env.wrappers=[{wrapper}]' env.kwargs.max_episode_steps=5")
    assert cli.json("evaluate r --episodes 2")["return"]["mean"] == 5
    cli.ok(f"{COLLECT} policy=checkpoint policy.path=r env=auto out=d")
    assert (ReplayBuffer.load("d")["next", "reward"] == 1).all()
    assert "env=none" in cli.refused("train data=r/replay")
    cli.ok(f"train data=r/replay env=none {OFFLINE}")


@pytest.mark.parametrize(("kind", "cause"), [("Guarded", "forward"), ("Squashed", "differ")])
def test_a_policy_that_its_file_cannot_repeat_is_refused(cli, kind, cause):
    collected("collector.total_frames=200")
    line = f"train data=d agent._target_={HERE}.Subclassing train.steps=2 out=r"
    assert cause in cli.refused(f"{line} +agent.kind={kind}")
    assert not Path("r").exists()
    cli.ok(f"{line} +agent.kind=WithExtras")
    assert type(rbtool.load_policy("r")) is Policy


def test_every_save_is_compared_with_the_live_policy(tmp_path):
    policy = Policy.for_task(make_task(LINE, FOUR), [4])
    policy.register_forward_hook(lambda module, inputs, actions: 3 - actions)
    with pytest.raises(InputError, match="actions differ"):
        save_policy(policy, tmp_path / "policy", {})
    assert not list(tmp_path.iterdir())


def shift_in_place(steps):
    steps["observation"] += 1
    return steps


@pytest.mark.parametrize("change", [ObservationNorm(1.0, 5.0), shift_in_place])
@pytest.mark.parametrize("place", ["write_transform", "add", "transform", "postproc"])
def test_changed_steps_that_the_user_writes_are_refused(tmp_path, place, change):
    in_collector = place in ("transform", "postproc")
    on_write, options = (None, {place: change}) if in_collector else (change, {})
    buffer = ReplayBuffer(storage=LazyTensorStorage(), write_transform=on_write)
    with Collector("CartPole-v1", frames_per_batch=50, total_frames=50, **options) as collector:
        batch = next(iter(collector))
    if place == "add":
        for step in batch.unbind(0):
            buffer.add(step)
    else:
        buffer.extend(batch)
    buffer.dumps(tmp_path / "data")
    for data in (buffer, tmp_path / "data"):
        with pytest.raises(InputError, match="not the environment's own"):
            rbtool.train("env=cartpole", *OFFLINE.split(), data=data, out=tmp_path / "run")


def test_a_harmless_or_failed_write_leaves_no_mark():
    steps = {"observation": torch.ones(3, 2), "reward": torch.ones(3)}
    scaling = ObservationNorm(1.0, 5.0, in_keys=["reward"])
    buffer = ReplayBuffer(storage=LazyTensorStorage(), write_transform=scaling)
    buffer.extend(steps)
    other = ReplayBuffer(storage=buffer.storage, write_transform=shift_in_place)
    with pytest.raises(InputError):
        other.extend({"observation": torch.ones(3, 5)})
    assert buffer.metadata.provenance == other.metadata.provenance == []


@pytest.mark.parametrize(
    ("node", "is_lost"),
    [
        ("{_target_: rbtool.transforms.ObservationNorm, loc: 1, scale: 2}", True),
        ("{_target_: rbtool.transforms.ObservationNorm, in_keys: [[next, reward]]}", False),
        ("{_target_: rbtool.transforms.DoubleToFloat, in_keys: [observation]}", False),
    ],
)
def test_a_transform_that_an_earlier_run_lost_is_named(tmp_path, caplog, node, is_lost):
    policy = Policy(gymnasium.make("CartPole-v1").observation_space, Discrete(2), [4])
    save_policy(policy, tmp_path / "policy-final.safetensors", {})
    (tmp_path / "config.yaml").write_text(f"buffer: {{transforms: [{node}]}}")
    assert "return" in rbtool.evaluate(tmp_path, env="CartPole-v1", episodes=1)
    assert ("in buffer.transforms" in caplog.text) == is_lost
    if is_lost:
        with pytest.raises(InputError, match=r"ObservationNorm in buffer\.transforms"):
            rbtool.export(tmp_path / "policy-final.safetensors", tmp_path / "policy.pt2")


def test_a_policy_whose_outputs_are_not_its_layers_is_refused(tmp_path):
    class Scaled(Policy):
        factor = 1

        def outputs(self, observation):
            return self.factor * super().outputs(observation)

    policy = Scaled.for_task(make_task(LINE, FOUR), [4])
    save_policy(policy, tmp_path / "same.safetensors", {})
    policy.factor = -1
    with pytest.raises(InputError, match="overrides outputs"):
        save_policy(policy, tmp_path / "other.safetensors", {})
