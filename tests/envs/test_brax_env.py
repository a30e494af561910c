"""BraxEnv's own methods, on a task that can be checked by hand."""

import copy

import numpy as np
import pytest
import torch
from gymnasium import spaces
from tensordict.nn import TensorDictModule

from rbtool import BraxEnv, InputError, LazyTensorStorage, ReplayBuffer
from tests.helpers import assert_same

pytestmark = [pytest.mark.brax, pytest.mark.slow]
envs = pytest.importorskip("brax.envs")

import jax  # noqa: E402

from rbtool.envs.brax_dynamics import to_jax, to_torch  # noqa: E402
from tests.envs.brax_support import Walk, assert_walks  # noqa: E402

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def walk(batch_size=(5,), **options):
    return BraxEnv("walk", batch_size=batch_size, **{"episode_length": 4, "seed": 0, **options})


def stand_still(observation):
    return torch.zeros_like(observation[..., :1])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("batch", [(), (5,), (5, 4)])
def test_a_rollout_has_true_steps_in_any_batch_shape(batch, device):
    env = walk(batch, device=device)
    assert env.observation_space == spaces.Box(-np.inf, np.inf, (2,))
    assert env.action_space == spaces.Box(-1, 1, (1,))
    steps = env.rollout(40, break_when_any_done=False)
    assert (steps.shape, steps.names[-1]) == ((*batch, 40), "time")
    assert steps["observation"].shape == (*batch, 40, 2)
    assert steps["next", "reward"].shape == steps["next", "done"].shape == (*batch, 40, 1)
    assert {value.device.type for value in steps.values(True, True)} == {device}
    assert_walks(steps, limit=4)


def test_a_seed_repeats_everything_and_shares_nothing_with_the_next():
    env = walk()
    first = env.rollout(9, break_when_any_done=False)
    assert not torch.isin(env.reset()["observation"][:, 0], first["observation"]).any()
    env.set_seed(0)
    again = env.rollout(9, break_when_any_done=False)
    assert_same(first.exclude("collector"), again.exclude("collector"))
    assert not torch.isin(walk(seed=1).reset()["observation"][:, 0], first["observation"]).any()
    starts = []
    for seed in (3, 3, 4):
        torch.manual_seed(seed)
        starts.append(walk(seed=None).reset()["observation"].tolist())
    assert starts[0] == starts[1] != starts[2]


def test_a_step_depends_on_its_argument_alone():
    env = walk()
    start = env.reset().set("action", torch.full((5, 1), 0.25, dtype=torch.float64))
    first = env.step(start.clone())
    env.rollout(3)
    assert_same(env.step(start), first)
    start["state", "pipeline_state", "x"] = torch.arange(5.0)
    assert env.step(start)["next", "reward"][:, 0].tolist() == [0.25, 1.25, 2.25, 3.25, 4.25]


def test_random_keys_in_a_state_survive_the_way_through_torch():
    state = walk(()).rollout(2, stand_still)["next", "state", "info"]
    key = jax.random.wrap_key_data(state["raw"][0].numpy().astype(np.uint32))
    expected = jax.random.key_data(jax.random.split(jax.random.split(key)[0])[0])
    assert state["typed"][1].numpy().astype(np.uint32).tolist() == expected.tolist()


def test_a_reset_with_a_mask_keeps_the_others():
    env = walk()
    before = env.rollout(2, stand_still)[:, -1]["next"]
    mask = torch.tensor([True, False, False, True, False])
    after = env.reset(before.clone().set("_reset", mask[:, None]))
    assert after["observation"][:, 1].tolist() == [0, 2, 2, 0, 2]
    assert_same(after["state"][~mask], before["state"][~mask])


def test_a_rollout_stops_at_the_first_end_or_goes_on_from_a_step():
    env = walk()
    assert env.rollout(10, stand_still).shape == (5, 4)
    first = env.rollout(3, TensorDictModule(stand_still, ["observation"], ["action"]))
    options = {"auto_reset": False, "tensordict": first[:, -1]["next"]}
    more = env.rollout(3, stand_still, break_when_any_done=False, **options)
    assert more["observation"][0, :, 1].tolist() == [3, 0, 1]


def test_rollouts_go_into_a_buffer_as_separate_episodes():
    env, buffer = walk((5, 4)), ReplayBuffer(storage=LazyTensorStorage(1000))
    for _ in range(2):
        steps = env.rollout(6, break_when_any_done=False)
        buffer.extend(steps.exclude("state", ("next", "state")))
    assert len(buffer) == 240
    assert_walks(buffer[:], limit=4)


def test_a_dict_observation_nests():
    env = walk(as_dict=True)
    assert env.observation_space["t"].dtype == np.int32
    steps = env.rollout(3, lambda seen: {"action": 0 * seen["x"][:, None], "age": seen["t"]})
    assert steps["age"][0].tolist() == [0, 1, 2]
    assert steps["next", "observation", "t"][0].tolist() == [1, 2, 3]


def test_brax_s_own_batching_and_auto_reset_are_taken_off():
    given = envs.create("walk", episode_length=3, batch_size=7)
    assert_walks(BraxEnv(given, batch_size=5, seed=0).rollout(20, break_when_any_done=False), 3)
    assert BraxEnv(Walk(), episode_length=2).rollout(9, stand_still).shape == (2,)


def test_actions_repeat():
    steps = walk((), action_repeat=2).rollout(9, stand_still)
    assert steps["next", "observation"][:, 1].tolist() == [2, 4]


def test_a_copy_goes_on_alike():
    env = walk()
    env.reset()
    assert_same(copy.deepcopy(env).rollout(3), env.rollout(3))


@pytest.mark.parametrize("device", DEVICES)
def test_gradients_pass_through_steps_and_stop_at_a_reset(device):
    push = torch.zeros((), device=device, requires_grad=True)

    def policy(observation):
        return push.expand(5, 1)

    options = {"break_when_any_done": False}
    steps = walk(requires_grad=True, device=device).rollout(6, policy, **options)
    steps["next", "reward"].sum().backward()
    assert push.grad == 5 * (1 + 2 + 3 + 4 + 1 + 2)
    assert not walk(device=device).rollout(2, policy)["next", "reward"].requires_grad


@pytest.mark.parametrize("device", DEVICES)
def test_dlpack_copies_nothing(device):
    tensor = torch.arange(64.0, device=device).view(16, 4).clone()
    assert to_jax(tensor).unsafe_buffer_pointer() == tensor.data_ptr()
    array = to_jax(tensor) + 1
    assert to_torch(array).data_ptr() == array.unsafe_buffer_pointer()
    for awkward in (tensor.T, tensor[1:], tensor[:, 1], tensor[0, 0].expand(1, 1)):
        assert torch.equal(to_torch(to_jax(awkward) + 0), awkward)


def test_too_new_a_mujoco_is_named(monkeypatch):
    def load(path):
        raise AttributeError("'MjModel' object has no attribute 'geom_solmix'")

    monkeypatch.setattr("brax.io.mjcf.load", load)
    monkeypatch.setattr("mujoco.__version__", "4.2.0")
    with pytest.raises(InputError, match="needs mujoco<4"):
        BraxEnv("reacher")


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: BraxEnv("antt"), "Did you mean 'ant'"),
        (lambda: BraxEnv("no_such_module:ant"), "No module named"),
        (lambda: BraxEnv(Walk), "no Brax environment"),
        (lambda: BraxEnv("swimmer", backend="spring"), "Unsupported backend"),
        (lambda: BraxEnv("reacher", backend="x"), "Choose from: generalized, mjx, positional"),
        (lambda: walk(egde=2), "egde"),
        (lambda: walk((5, 0)), "batch_size"),
        (lambda: walk(episode_length=0), "episode_length"),
        (lambda: walk(device="meta"), "Use cpu or cuda"),
        (lambda: walk(seed=-1), "seed"),
        (lambda: BraxEnv(Walk(), edge=2), "needs a task's name"),
        (lambda: BraxEnv(envs.create("walk"), episode_length=5), "EpisodeWrapper already"),
        (lambda: BraxEnv(envs.Wrapper(envs.create("walk"))), "AutoResetWrapper"),
        (lambda: walk().step(walk().reset()), "'action' set"),
        (lambda: walk().step(walk().reset().set("action", torch.zeros(5, 2))), r"shape \[5, 1\]"),
        (lambda: walk().step(walk().rollout(1)[:, 0].exclude("state")), "what reset gave"),
        (lambda: walk().reset(walk().reset().set("_reset", torch.ones(5))), "must be bool"),
        (lambda: walk().rollout(2, lambda seen: torch.zeros(1)), "one action for each"),
        (lambda: walk().rollout(2, auto_reset=False), "tensordict"),
        (lambda: walk().rollout(0), "max_steps"),
    ],
)
def test_bad_input_gets_one_line(mistake, message):
    with pytest.raises(InputError, match=message) as refusal:
        mistake()
    assert "\n" not in str(refusal.value)
