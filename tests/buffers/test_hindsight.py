"""Hindsight replay, on rows that each achieve their own number."""

import pickle

import gymnasium
import numpy as np
import pytest
import torch
from tensordict import TensorDict

import rbtool
from rbtool import InputError, LazyTensorStorage, ReplayBuffer
from rbtool.data.episode_index import EpisodeIndex
from tests.helpers import assert_same


class Reach(gymnasium.Env):
    def compute_reward(self, achieved, desired, info):
        return (achieved == desired).all(-1) - 1.0


class Stop(Reach):
    def compute_terminated(self, achieved, desired, info):
        return (achieved == desired).all(-1)


class StopUnvectorised(Reach):
    def compute_terminated(self, achieved, desired, info):
        return bool(np.linalg.norm(achieved - desired) < 0.5)


def steps(ids, start=0, cut=(), crashed=()):
    """Row n achieves [n], and its own goal [-1] is never reached."""
    n = torch.arange(start, start + len(ids))
    truncated, terminated = (torch.isin(n, torch.tensor(one))[:, None] for one in (cut, crashed))
    goal = torch.full((len(n), 1), -1.0)
    following = {
        "observation": {"achieved_goal": n[:, None].float(), "desired_goal": goal},
        "reward": goal,
        "terminated": terminated,
        "truncated": truncated,
        "done": terminated | truncated,
    }
    observation = {"achieved_goal": n[:, None] - 0.5, "desired_goal": goal}
    fields = {"n": n, "episode": torch.tensor(ids), "observation": observation, "next": following}
    return TensorDict(fields, [len(n)])


def filled(env, rows, kind=ReplayBuffer, storage=LazyTensorStorage, **options):
    buffer = kind(storage=storage(), hindsight=env, seed=0, **options)
    buffer.extend(rows)
    return buffer


def outcomes(batch, *more):
    """Return the distinct tuples of a row, its goal, its reward, and whether it terminates."""
    goal = batch["observation", "desired_goal"]
    assert torch.equal(goal, batch["next", "observation", "desired_goal"])
    assert torch.equal(
        batch["next", "done"], batch["next", "terminated"] | batch["next", "truncated"]
    )
    columns = [batch["n"], goal, *(batch["next", key] for key in ("reward", "terminated", *more))]
    return set(zip(*(column.flatten().tolist() for column in columns), strict=True))


@pytest.mark.parametrize("storage", [LazyTensorStorage, rbtool.ListStorage])
@pytest.mark.parametrize("env", [Reach, Stop, StopUnvectorised])
def test_goals_rewards_and_ends_are_those_of_the_later_steps(env, storage):
    rows = steps([0, 1, 0, 1], cut=[2], crashed=[3])
    buffer = filled(gymnasium.Wrapper(env()), rows, storage=storage)
    stops = env is not Reach
    as_stored = {(n, -1, -1, n == 3) for n in range(4)}
    reached = {(n, n, 0, stops or n == 3) for n in range(4)}
    assert outcomes(buffer.sample(300)) == as_stored | reached | {(0, 2, -1, 0), (1, 3, -1, 0)}
    assert torch.equal(buffer[:]["next", "reward"], rows["next", "reward"])


@pytest.mark.parametrize(("share", "relabelled"), [(None, 0.8), (0.25, 0.25), (0, 0), (1, 1)])
def test_the_share_is_kept_and_the_later_steps_are_equally_likely(share, relabelled):
    batch = filled(Reach(), steps([0] * 4), hindsight_share=share).sample(40_000)
    goals = batch["observation", "desired_goal"][batch["n"] == 0].flatten().long()
    shares = (goals + 1).bincount(minlength=5) / len(goals)
    assert shares.tolist() == pytest.approx([1 - relabelled, *[relabelled / 4] * 4], abs=0.02)


@pytest.mark.parametrize("max_size", [None, 1, 7, 300])
@pytest.mark.parametrize("end_chance", [0.005, 0.7])
def test_later_rows_are_those_of_a_walk_however_rows_are_written(max_size, end_chance):
    rng, index, written = np.random.default_rng(0), EpisodeIndex(max_size, 0), 0
    for write in range(120):
        count = rng.integers(1, min(max_size or 20, 20) + 1)
        index.append(rng.choice(3, count, p=[0.7, 0.28, 0.02]), rng.random(count) < end_chance)
        written += count
        if write > 40:  # It begins on a ring that has wrapped.
            slots = np.arange(min(written, max_size or written))[-300:]
            draws = rng.random(len(slots))
            window, lengths = index.forward(slots, 400)
            expected = window[np.arange(len(slots)), (draws * lengths).astype(int)]
            assert (index.random_later(slots, draws) == expected).all()


def test_goals_follow_a_growing_episode_over_the_seam():
    buffer = filled(Reach(), steps([0, 1, 0]), storage=lambda: LazyTensorStorage(4))
    buffer.sample(1)
    buffer.extend(steps([1, 0, 1], start=3))
    pairs = {(n, goal) for n, goal, *_ in outcomes(buffer.sample(300)) if goal > n}
    assert pairs == {(2, 4), (3, 5)}


def test_n_step_returns_stop_at_the_new_goal():
    options = {"n_step": 2, "gamma": 0.5, "hindsight_share": 1}
    batch = filled(Stop(), steps([0, 0, 0], cut=[2]), **options).sample(300)
    assert outcomes(batch, "steps", "discount") == {
        *((n, n, 0, True, 1, 0) for n in range(3)),
        (0, 1, -1, True, 2, 0),
        (1, 2, -1, True, 2, 0),
        (0, 2, -1.5, False, 2, 0.25),
    }
    reached = batch["next", "observation", "achieved_goal"]
    assert torch.equal(reached, batch["n"][:, None] + batch["next", "steps"] - 1.0)
    batch = filled(Reach(), steps([0, 0]), **options).sample(100)
    assert outcomes(batch) == {(0, 0, -0.5, False), (0, 1, -1, False), (1, 1, 0, False)}


@pytest.mark.parametrize("store_once", [False, True])
def test_every_frame_of_a_stack_gets_the_goal(store_once):
    storage = LazyTensorStorage(store_once=store_once)
    batch = filled(Stop(), steps([0] * 5), storage=lambda: storage, frame_stack=3).sample(100)
    goals = batch["observation", "desired_goal"]
    assert goals.shape == (100, 3, 1) and (goals == goals[:, :1]).all()
    assert torch.equal(goals, batch["next", "observation", "desired_goal"])
    assert torch.equal(batch["next", "reward"] == 0, goals[:, 0] == batch["n"][:, None])


def test_a_stand_in_for_a_successor_is_no_goal_and_keeps_its_own():
    rows = steps([0, 0], cut=[1]).set(("next", "missing"), torch.tensor([[False], [True]]))
    assert {one[:2] for one in outcomes(filled(Stop(), rows).sample(200))} == {
        (0, -1),
        (0, 0),
        (1, -1),
    }


def test_stored_infos_reach_the_environment():
    class Costly:
        def compute_reward(self, achieved, desired, info):
            return (achieved == desired).all(-1) - info["cost"]

    batch = filled(Costly(), steps([0]).set(("next", "cost"), torch.ones(1))).sample(50)
    assert outcomes(batch) == {(0, -1, -1, False), (0, 0, 0, False)}
    with pytest.raises(InputError, match=r"KeyError: 'cost'.*info_keys"):
        filled(Costly(), steps([0])).sample(1)


def test_shards_relabel_by_their_own_episodes(pretend_ray):
    rows, sampler = steps([0, 1, 0, 1]), rbtool.PrioritizedSampler()
    with filled(Stop(), rows, rbtool.RemoteReplayBuffer, num_shards=2, sampler=sampler) as remote:
        assert outcomes(remote.sample(300)) == outcomes(filled(Stop(), rows).sample(300))


def test_a_save_gives_the_same_samples_once_it_has_the_environment_again(tmp_path):
    buffer = filled(Stop(), steps([0, 1] * 10), hindsight_share=0.5)
    buffer.sample(8)
    buffer.dumps(tmp_path)
    copies = ReplayBuffer.load(tmp_path, hindsight=Stop()), pickle.loads(pickle.dumps(buffer))
    expected = buffer.sample(64)
    for other in copies:
        assert_same(other.sample(64), expected)
    with pytest.warns(UserWarning, match=r"hindsight \(Stop\)"):
        assert (ReplayBuffer.load(tmp_path).sample(64)["next", "reward"] == -1).all()


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: ReplayBuffer(hindsight=object()), "has no compute_reward"),
        (lambda: ReplayBuffer(hindsight_share=0.5), "is for hindsight"),
        (lambda: ReplayBuffer(hindsight=Reach(), hindsight_share=4), "hindsight_share"),
        (lambda: ReplayBuffer(hindsight=Reach(), sampler=rbtool.SliceSampler()), "single steps"),
        (
            lambda: ReplayBuffer(hindsight=Reach(), writer=rbtool.MaxValueWriter()),
            "hindsight needs",
        ),
        (lambda: filled(Reach(), steps([0]).exclude("observation")).sample(1), "desired_goal"),
        (
            lambda: filled(Reach(), steps([0]).set(("next", "reward"), torch.ones(1, 1))).sample(1),
            "has the reward 1, and compute_reward gives -1",
        ),
    ],
)
def test_what_cannot_work_is_refused(make, cause):
    with pytest.raises(InputError, match=cause):
        make()


@pytest.mark.parametrize("given", [Reach, lambda: Reach(), "Reach-v0", True])
def test_what_only_stands_for_an_environment_is_refused(given):
    with pytest.raises(InputError, match="hindsight must be a finished environment"):
        ReplayBuffer(hindsight=given)


@pytest.mark.parametrize("ignored", ["achieved_goal", "desired_goal"])
def test_a_reward_that_reads_the_environments_state_is_warned_of(ignored):
    class Stateful(Reach):
        def compute_reward(self, achieved, desired, info):
            read = desired if ignored == "achieved_goal" else achieved
            return super().compute_reward(read, -7.0, info)

    with pytest.warns(UserWarning, match="ignores that argument"):
        filled(Stateful(), steps([0] * 20)).sample(4)


def test_a_reward_for_one_step_stays_right_where_a_batch_is_as_long_as_a_goal():
    class ByCell(Reach):
        def compute_reward(self, achieved, desired, info):
            return (achieved[0] == desired[0]) * (achieved[1] == desired[1]) - 1.0

    rows = steps([0] * 6)
    for key in rows.keys(include_nested=True, leaves_only=True):
        if key[-1].endswith("_goal"):
            rows[key] = rows[key].repeat(1, 2)
    buffer = filled(ByCell(), rows, hindsight_share=1.0)
    batch = torch.cat([buffer.sample(2) for _ in range(30)])
    is_reached = batch["observation", "desired_goal"][:, 0] == batch["n"]
    assert torch.equal(batch["next", "reward"][:, 0], is_reached.float() - 1) and is_reached.any()
