"""Calling a policy, and the encodings inside it."""

from itertools import cycle
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.spaces import Box, Discrete
from gymnasium.vector.utils import batch_space, iterate

from rbtool.agents.cql import CQL
from rbtool.errors import InputError
from rbtool.models.encoder import ObservationEncoder
from rbtool.models.policy import Policy
from rbtool.models.policy_file import load_policy, save_policy
from tests.agents.support import make_task, random_batch

PAIR = spaces.Dict(a=Box(-1, 1, (2,)), b=spaces.Tuple([Discrete(3), spaces.MultiBinary(2)]))
OBSERVATIONS = [
    Box(-1, 1, (3,), np.float64),
    Box(0, 255, (2, 2, 3), np.uint8),
    Box(-1, 1, ()),
    Discrete(5, start=2),
    spaces.MultiDiscrete([[2, 3], [4, 2]]),
    spaces.Tuple([Discrete(4), Discrete(2)]),
    PAIR,
]
ACTIONS = [
    Discrete(3, start=-1),
    Box(0, 100, (1,)),
    Box(-0.1, 0.3, (2, 2), np.float64),
    Box(-2, 2, ()),
    Box(0, 9, (2,), np.int32),
]


def make_policy(observations, actions):
    return CQL(make_task(observations, actions), hidden_sizes=[8]).policy


@pytest.mark.parametrize(("observations", "actions"), list(zip(OBSERVATIONS, cycle(ACTIONS))))
def test_single_and_batched_calls_agree_and_fit_the_space(observations, actions):
    policy = make_policy(observations, actions)
    batched = batch_space(observations, 4)
    batched.seed(0)
    batch = batched.sample()
    singles = [policy(observation) for observation in iterate(batched, batch)]
    assert all(actions.contains(action) and action.dtype == actions.dtype for action in singles)
    np.testing.assert_allclose(policy(batch), singles, atol=1e-3)


def test_tensors_give_tensors_and_anything_else_gives_numpy():
    policy = make_policy(Box(-1, 1, (2,)), Box(-1, 1, (1,)))
    expected = policy(np.array([0.5, -0.5], np.float32))
    assert torch.equal(policy(torch.tensor([0.5, -0.5])), torch.from_numpy(expected))
    reversed_view = np.array([-0.5, 0.5])[::-1]
    reversed_view.flags.writeable = False
    for observation in ([0.5, -0.5], reversed_view):
        np.testing.assert_array_equal(policy(observation), expected, strict=True)


def test_takes_a_batchs_nested_observations():
    task = make_task(PAIR, Discrete(3))
    assert make_policy(PAIR, Discrete(3))(random_batch(task, rows=5)["observation"]).shape == (5,)


def test_discrete_action_can_be_a_dictionary_key():
    assert make_policy(Discrete(16), Discrete(4))(3) in dict.fromkeys(range(4))


@pytest.mark.parametrize("actions", ACTIONS[1:], ids=range(len(ACTIONS) - 1))
@pytest.mark.parametrize(("output", "bound"), [(-50, "low"), (50, "high")])
def test_saturated_actions_stay_inside_the_bounds(actions, output, bound):
    policy = Policy(Discrete(1), actions, [1])
    policy.layers[-1].bias.fill_(output)
    assert actions.contains(policy(0))
    np.testing.assert_allclose(policy(0), getattr(actions, bound))


def test_encoder_standardises_boxes_and_one_hot_encodes_the_rest():
    space = spaces.Dict(
        a=Box(-np.inf, np.inf, (2,)),
        b=Discrete(3, start=5),
        c=spaces.MultiDiscrete([2, 2], start=[0, 1]),
    )
    # The second dimension is constant, so it is centred but not divided.
    encoder = ObservationEncoder(space, {("a",): (np.array([1000, 7]), np.array([2, 0]))})
    features = encoder([torch.tensor([[1001.0, 8.0]]), torch.tensor([6]), torch.tensor([[1, 1]])])
    assert features.tolist() == [[0.5, 1, 0, 1, 0, 0, 1, 1, 0]]


@pytest.mark.parametrize(
    ("observation", "cause"),
    [
        ({"a": [0, 0, 0], "b": (0, [0, 1])}, r"observation\.a' has shape \(3,\)"),
        ({"a": 0, "b": (0, [0, 1])}, r"observation\.a' has shape \(\)"),
        ({"a": [[0, 0]], "b": (0, [0, 1])}, "different batch shapes"),
        ({"a": [0, 0], "b": (0,)}, r"observation\.b\.1' is missing"),
        ({"a": ["x", "y"], "b": (0, [0, 1])}, "not an array of numbers"),
        (np.zeros(2), r"observation\.a' is missing"),
    ],
)
def test_wrong_observation_is_refused(observation, cause):
    with pytest.raises(InputError, match=cause):
        make_policy(PAIR, Discrete(2))(observation)


def test_policy_is_the_actors_current_mean():
    task = make_task(actions=Box(-1, 1, (2,)), stats={(): (np.array([3.0]), np.array([2.0]))})
    agent, batch = CQL(task, hidden_sizes=[8], actor_lr=0.1), random_batch(task)
    policy = agent.policy
    agent.update(batch)
    mean = agent.core.actor.at((batch["observation"] - 3) / 2)[:, :2]
    torch.testing.assert_close(policy(batch["observation"]), mean.tanh())


@pytest.mark.parametrize("dtype", [np.float64, np.int32, np.int64])
def test_wide_observations_are_centred_before_they_are_rounded(dtype, tmp_path):
    space = spaces.Dict(a=Box(0, 2e9, (1,), dtype), b=Discrete(1))
    stats = {("a",): (np.array([1_700_000_050]), np.array([50]))}
    save_policy(Policy(space, Discrete(2), [1], stats), tmp_path / "policy", {})
    times = torch.from_numpy(np.array([[1_700_000_000], [1_700_000_100]], dtype))
    features = load_policy(tmp_path / "policy").encoder([times, torch.zeros(2)])
    assert features.dtype == torch.float32
    assert features.tolist() == [[-1, 1], [1, 1]]


def test_rounding_in_a_huge_constant_stays_small():
    stats = {(): (np.nextafter([1e40], 0), np.zeros(1))}
    encoder = ObservationEncoder(Box(0, np.inf, (1,), np.float64), stats)
    assert encoder([torch.tensor([[1e40]], dtype=torch.float64)]).abs() < 0.1


@pytest.mark.parametrize(
    ("space", "valid", "invalid"),
    [
        (Discrete(16), [0, 15, 3.0, [1, 2]], [99, 16, -1, 1.5, np.nan, np.inf, [1, 16]]),
        (Discrete(3, start=-1), [-1, 1], [-2, 2]),
        (spaces.MultiDiscrete([2, 5]), [[1, 4]], [[4, 1], [[0, 0], [0, 5]]]),
        (spaces.MultiBinary(2), [[True, False]], [[0, 2], [0.5, 0]]),
        (Box(-1, 1, (1,)), [[5.0]], [[np.nan], [-np.inf], [1e40], np.float16([np.inf])]),
    ],
)
def test_values_outside_the_space_are_refused(space, valid, invalid):
    policy = make_policy(space, Discrete(2))
    for observation in valid:
        policy(observation)
    for observation in invalid:
        with pytest.raises(InputError, match="'observation' holds"):
            policy(observation)


@pytest.mark.parametrize("hidden_sizes", [[], [0], [1_000_000, 1_000_000]])
def test_bad_hidden_sizes_are_refused(hidden_sizes):
    with pytest.raises(InputError, match="hidden_sizes"):
        Policy.for_task(make_task(), hidden_sizes)


def test_the_manuals_own_agent_learns_and_is_saved(tmp_path):
    manual = (Path(__file__).parents[2] / "docs" / "extending.md").read_text()
    example = manual.split("## An agent")[1].split("```python")[1].split("```")[0]
    names = {"Policy": Policy}
    exec(example.replace("from rbtool import Policy", ""), names)
    task = make_task(Discrete(3), Discrete(3, start=1))
    agent, batch = names["Cloning"](task), random_batch(task)
    batch["action"] = 3 - batch["observation"]
    for _ in range(100):
        agent.update(batch)
    save_policy(agent.policy, tmp_path / "policy", {})
    assert load_policy(tmp_path / "policy")([0, 1, 2]).tolist() == [3, 2, 1]
