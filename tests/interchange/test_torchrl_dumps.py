import numpy as np
import pytest
import torch
from tensordict import TensorDict, tensorclass

from rbtool import InputError, load_dataset
from rbtool.buffers.trees import steps_to_tensordict
from rbtool.data.values import BFLOAT16
from rbtool.formats.torchrl import write_torchrl
from tests.formats.support import make_export, make_steps, notes_of, open_foreign, read_all
from tests.helpers import assert_same

pytestmark = [pytest.mark.slow, pytest.mark.interchange]
rl = pytest.importorskip("torchrl.data", reason="needs the interchange extra")
envs = pytest.importorskip("torchrl.envs")

OUTCOMES = [("next", name) for name in ("observation", "reward", "done", "terminated", "truncated")]


def cartpole():
    return envs.GymEnv("CartPole-v1", max_episode_steps=15)


def rollout(env, steps):
    torch.manual_seed(0)
    env.set_seed(0)
    return env.rollout(steps, break_when_any_done=False)


def dumped(folder, storage, *batches, buffer_class=None, **parts):
    buffer = (buffer_class or rl.TensorDictReplayBuffer)(storage=storage, **parts)
    for batch in batches:
        buffer.extend(batch)
    buffer.dumps(folder)
    return folder


def assert_holds(folder, expected):
    found = load_dataset(folder)[:]
    assert_same(found.select("observation", *OUTCOMES), expected.select("observation", *OUTCOMES))
    assert found["action"].tolist() == expected["action"].argmax(-1).tolist()
    return found


def assert_episodes_are_continuous(steps):
    for episode in steps["collector", "traj_ids"].unique():
        rows = steps[steps["collector", "traj_ids"] == episode]
        assert torch.equal(rows["observation"][1:], rows["next", "observation"][:-1])
        assert not rows["next", "done"][:-1].any()


@pytest.mark.parametrize("storage", ["LazyMemmapStorage", "LazyTensorStorage"])
@pytest.mark.parametrize("capacity", [100, 60, 45])
def test_we_read_a_ring_at_any_fill(tmp_path, storage, capacity):
    steps = rollout(cartpole(), 60)
    dumped(tmp_path, getattr(rl, storage)(capacity), *steps.split(20))
    assert_episodes_are_continuous(assert_holds(tmp_path, steps[-capacity:]))
    assert ("wrapped_ring" in notes_of(open_foreign(tmp_path))) == (capacity < 60)


@pytest.mark.parametrize("slots", [90, 40, 30, 25])
def test_we_read_environments_side_by_side(tmp_path, slots):
    steps = rollout(envs.SerialEnv(3, cartpole), 30)
    dumped(tmp_path, rl.LazyTensorStorage(3 * slots, ndim=2), *steps.split(10, 1))
    expected = steps[:, -slots:].transpose(0, 1).reshape(-1)
    assert_episodes_are_continuous(assert_holds(tmp_path, expected))
    assert ("wrapped_ring" in notes_of(open_foreign(tmp_path))) == (slots < 30)


def test_we_read_a_collectors_batches_stored_as_trajectories(tmp_path):
    collectors = pytest.importorskip("torchrl.collectors")
    env = envs.SerialEnv(2, cartpole)
    collector = collectors.Collector(env, env.rand_action, frames_per_batch=20, total_frames=60)
    batches = [batch.clone() for batch in collector]
    collector.shutdown()
    expected = torch.cat(batches).reshape(-1)
    found = assert_holds(dumped(tmp_path, rl.LazyTensorStorage(10), *batches), expected)
    assert torch.equal(found["collector", "traj_ids"], expected["collector", "traj_ids"])


@tensorclass
class Step:
    observation: torch.Tensor
    action: torch.Tensor
    next: TensorDict


@pytest.mark.parametrize("kind", ["pytree", "tensorclass"])
def test_we_read_other_containers(tmp_path, kind):
    steps = rollout(cartpole(), 30).select("observation", "action", *OUTCOMES)
    batch = Step(**steps, batch_size=[30]) if kind == "tensorclass" else steps.to_dict()
    dumped(tmp_path, rl.LazyTensorStorage(40), batch, buffer_class=rl.ReplayBuffer)
    assert_holds(tmp_path, steps)


def test_we_skip_text_and_read_a_max_value_writers_rows(tmp_path):
    steps = TensorDict(score=torch.arange(5.0), label=list("abcde"), batch_size=[5])
    dumped(tmp_path / "text", rl.LazyTensorStorage(5), steps)
    assert "'label'" in notes_of(open_foreign(tmp_path / "text"))["skipped_fields"]
    writer = rl.TensorDictMaxValueWriter(rank_key="score")
    dumped(tmp_path / "best", rl.LazyTensorStorage(3), steps.exclude("label"), writer=writer)
    data = open_foreign(tmp_path / "best")
    assert sorted(read_all(data)["score",]) == [2, 3, 4]
    assert not data.episodic


@pytest.mark.parametrize(("name", "words"), [("Flat", "flat"), ("Nested", "nested"), ("H5", "H5")])
def test_other_checkpointers_are_refused_by_name(tmp_path, name, words):
    checkpointer = getattr(rl, f"{name}StorageCheckpointer")()
    dumped(tmp_path, rl.LazyMemmapStorage(30), rollout(cartpole(), 30), checkpointer=checkpointer)
    with pytest.raises(InputError, match=f"{words}.* checkpointer"):
        load_dataset(tmp_path)


@pytest.mark.parametrize("storage", ["LazyMemmapStorage", "LazyTensorStorage"])
@pytest.mark.parametrize("buffer_class", ["ReplayBuffer", "TensorDictReplayBuffer"])
def test_torchrl_loads_what_we_write(tmp_path, storage, buffer_class):
    steps = make_steps() | {
        ("odd / name", "50%"): np.arange(30, dtype=np.uint8).reshape(5, 2, 3),
        ("half",): np.arange(0x3F80, 0x3F85, dtype=np.uint16).view(BFLOAT16),
        ("wide",): np.arange(5, dtype=np.uint32),
    }
    write_torchrl(make_export(steps), tmp_path / "dump")
    buffer = getattr(rl, buffer_class)(storage=getattr(rl, storage)(5))
    buffer.loads(tmp_path / "dump")
    expected = steps_to_tensordict(steps)
    assert_same(buffer[:].exclude("index"), expected)
    assert buffer.sample(3).batch_size == (3,)


def multi_step(steps):
    return rl.MultiStep(gamma=0.9, n_steps=3)(steps)


@pytest.mark.parametrize("capacity", [100, 45])
def test_multi_step_rows_are_read_as_single_steps(tmp_path, capacity):
    steps = rollout(cartpole(), 60)
    dumped(tmp_path, rl.LazyTensorStorage(capacity), *map(multi_step, steps.split(20)))
    found = assert_holds(tmp_path, steps[-capacity:])
    assert not found["next", "missing"].any()
    assert not {"gamma", "steps_to_next_obs"} & set(found.keys())


def test_the_multi_step_transform_holds_back_the_last_successor(tmp_path):
    steps = rollout(cartpole(), 60)
    stop = next(row for row in range(50, 57) if not steps["next", "done"][row - 1]) + 3
    transform = envs.MultiStepTransform(n_steps=3, gamma=0.9)
    dumped(tmp_path, rl.LazyTensorStorage(100), *steps[:stop].split(20), transform=transform)
    found = load_dataset(tmp_path)[:]
    assert found["next", "missing"][:, 0].tolist() == [False] * (stop - 4) + [True]
    assert_same(found[:-1].select(*OUTCOMES), steps[: stop - 4].select(*OUTCOMES))


@pytest.mark.parametrize("ndim", [1, 2])
def test_multi_step_rows_of_several_environments(tmp_path, ndim):
    steps = rollout(envs.SerialEnv(2, cartpole), 40)
    storage = rl.LazyTensorStorage(100, ndim=ndim)
    dumped(tmp_path, storage, multi_step(steps))
    assert_holds(tmp_path, steps.reshape(-1))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda rows: rows.exclude(("next", "original_reward")), "lacks 'next.original_reward'"),
        (lambda rows: rows.exclude("steps_to_next_obs"), "lacks 'steps_to_next_obs'"),
        (lambda rows: rows[torch.randperm(len(rows))], "not in the order"),
    ],
)
def test_multi_step_rows_that_cannot_be_undone_are_refused(tmp_path, change, cause):
    dumped(tmp_path, rl.LazyTensorStorage(100), change(multi_step(rollout(cartpole(), 60))))
    with pytest.raises(InputError, match=cause):
        load_dataset(tmp_path)
