"""Each storage, writer, sampler and transform, chosen from the config."""

from itertools import cycle
from pathlib import Path

import pytest
import torch

import rbtool
from rbtool import ReplayBuffer, load_policy
from rbtool.config.groups import group_options
from tests.helpers import QUICK_TRAINING, assert_same

GROUPS = group_options("collect")
CLIP = "[{_target_:rbtool.transforms.RewardClipping,clamp_max:0.25}]"


@pytest.fixture
def batches(cli, monkeypatch):
    """The batches that training gives its agent."""
    cli.ok("collect env.id=Counter-v0 env.kwargs.length=20 collector.total_frames=100 out=d")
    seen, update = [], rbtool.CQL.update
    monkeypatch.setattr(
        rbtool.CQL, "update", lambda self, batch: seen.append(batch) or update(self, batch)
    )
    return seen


@pytest.mark.parametrize(
    ("storage", "sampler"), list(zip(cycle(GROUPS["storage"]), GROUPS["sampler"]))
)
@pytest.mark.slow
def test_each_part_collects_and_trains(cli, batches, storage, sampler):
    choice = f"storage={storage} sampler={sampler}"
    line = f"collect env.id=Counter-v0 env.kwargs.length=20 collector.total_frames=100 {choice}"
    cli.ok(f"{line} out=e")
    saved = ReplayBuffer.load("e")
    assert_same(saved[:], ReplayBuffer.load("d")[:])
    for part in (saved.storage, saved.sampler):
        assert f"rbtool.{type(part).__name__}" in Path("e/config.yaml").read_text()
    cli.ok(f"{line} out=e append=true storage.max_size=150")
    assert cli.json("inspect-buffer e --strict")["steps"] == 150
    cli.ok(f"train data=d {choice} {QUICK_TRAINING}")
    assert [batch.ndim for batch in batches] == [1, 1, 1]


def test_max_value_keeps_the_best_steps(cli):
    line = "collect env=pendulum collector.total_frames=300"
    cli.ok(f"{line} out=all")
    cli.ok(f"{line} writer=max_value storage.max_size=20 out=best")
    rewards = [
        ReplayBuffer.load(name)["next", "reward"].flatten().sort()[0] for name in ("all", "best")
    ]
    assert torch.equal(rewards[0][-20:], rewards[1])
    assert cli.json("inspect-buffer best")["episodes"] == 0
    assert "form no episodes" in cli.refused("train data=best sampler=slice")
    assert "max_size" in cli.refused(f"{line} writer=max_value")
    assert "same writer" in cli.refused(f"{line} out=best append=true")


def test_prioritized_training_feeds_td_errors_back(cli, batches):
    cli.ok(f"train data=d sampler=prioritized {QUICK_TRAINING} train.steps=10")
    assert (batches[0]["priority_weight"] == 1).all()
    assert batches[-1]["priority_weight"].min() < 1


def test_n_step_uses_the_agents_gamma(cli, batches):
    cli.ok(f"train data=d buffer.n_step=2 agent.gamma=0.5 buffer.prefetch=2 {QUICK_TRAINING}")
    assert (batches[0]["next", "reward"].max(), batches[0]["next", "discount"].max()) == (1.5, 0.25)


def test_a_policy_trained_on_frame_stacks_is_evaluated_on_them(cli, batches):
    cli.ok(f"train data=d out=r buffer.frame_stack=3 {QUICK_TRAINING}")
    assert batches[0]["observation"].shape[1:] == load_policy("r").observation_space.shape == (3, 1)
    assert cli.json("evaluate r")["return"]["mean"] == 20


def test_transforms_on_samples(cli, batches):
    cli.ok(f"train data=d 'buffer.transforms={CLIP}' {QUICK_TRAINING}")
    assert (batches[0]["next", "reward"] == 0.25).all()
    norm = "'buffer.transforms=[{_target_:rbtool.transforms.ObservationNorm,loc:1,scale:2}]'"
    assert "changes 'observation'" in cli.refused(f"train data=d {norm} {QUICK_TRAINING}")
    lift = "{_target_:rbtool.transforms.UnsqueezeTransform,dim:-1,in_keys:[observation]}"
    assert "reshapes 'observation'" in cli.refused(f"train data=d 'buffer.transforms=[{lift}]'")
    typo = CLIP.replace("clamp_max", "clamp_mx")
    assert "Did you mean 'buffer.transforms.0.clamp_max'" in cli.refused(
        f"train data=d 'buffer.transforms={typo}'"
    )


@pytest.mark.parametrize("key", ["env.transforms", "buffer.write_transforms"])
def test_transforms_while_collecting(cli, key):
    cli.ok(f"collect '{key}={CLIP}' collector.total_frames=20 out=d")
    assert (ReplayBuffer.load("d")["next", "reward"] == 0.25).all()
