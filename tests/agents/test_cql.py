"""What the training loop relies on: settings, seeds, spaces, devices, and that it learns."""

import json

import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.spaces import Box, Discrete

from rbtool.agents.base import Agent
from rbtool.agents.cql import CQL
from rbtool.errors import InputError
from tests.agents.support import FOUR, UNIT, Recorder, make_batch, make_task, random_batch

NESTED = spaces.Dict(
    image=Box(0, 255, (2, 2), np.uint8),
    parts=spaces.Tuple([Discrete(3, start=1), spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(2)]),
    speed=Box(-1, 1, (), np.float64),
)
EVERY_OPTION = {
    "lagrange_threshold": 1.0,
    "max_q_backup": True,
    "entropy_backup": True,
    "bc_warmup_steps": 1,
}
VARIANTS = {
    "discrete": (FOUR, {}),
    "discrete lagrange": (FOUR, {"lagrange_threshold": 1.0}),
    "sampled": (UNIT, {}),
    "options": (Box(0, 5, (2, 2), np.float64), EVERY_OPTION),
    "exact": (UNIT, {"penalty_gradient": "exact"}),
}
variants = pytest.mark.parametrize(("actions", "options"), VARIANTS.values(), ids=VARIANTS)
precisions = pytest.mark.parametrize("precision", ["float32", "bfloat16"])


def trained_weights(task, updates=3, **options):
    agent = CQL(task, **options)
    batch = random_batch(task, rows=128)
    for _ in range(updates):
        agent.update(batch)
    return torch.nn.utils.parameters_to_vector(agent.policy.parameters())


@variants
def test_update_leaves_the_batch_and_earlier_metrics_alone(actions, options):
    task = make_task(NESTED, actions)
    agent = CQL(task, hidden_sizes=[8], **options)
    assert isinstance(agent, Agent)
    batch = random_batch(task)
    original = batch.clone()
    metrics = agent.update(batch)
    td_error = metrics.pop("td_error")
    errors = td_error.tolist()
    values = {name: value.item() for name, value in metrics.items()}
    agent.update(batch)
    assert td_error.tolist() == errors
    assert td_error.shape == batch.shape
    assert not td_error.requires_grad

    expected = {"td_loss", "penalty", "q"}
    expected |= {"actor_loss", "alpha", "entropy"} if isinstance(actions, Box) else set()
    expected |= {"lagrange"} if "lagrange_threshold" in options else set()
    assert set(metrics) == expected
    assert all(value.shape == () and not value.requires_grad for value in metrics.values())
    assert {name: value.item() for name, value in metrics.items()} == values
    assert np.isfinite(list(values.values())).all()
    assert (batch == original).all()


@variants
@precisions
def test_seed_and_settings_fix_the_weights(actions, options, precision):
    task = make_task(actions=actions, precision=precision)
    options = options | {"hidden_sizes": [64, 64]}
    global_state = torch.get_rng_state()
    settings = json.loads(json.dumps(dict(CQL(task, **options).settings)))
    weights = trained_weights(task, **options)
    assert torch.equal(weights, trained_weights(task, **settings))
    other_seed = make_task(actions=actions, precision=precision, seed=1)
    assert not torch.equal(weights, trained_weights(other_seed, **options))
    assert torch.equal(torch.get_rng_state(), global_state)


@variants
@precisions
def test_update_stays_on_its_device(actions, options, precision):
    # A meta tensor has no values, so reading one back to the host would raise.
    task = make_task(NESTED, actions, device="meta", precision=precision)
    agent, batch = CQL(task, hidden_sizes=[8, 8], reward_shift=1, **options), random_batch(task)
    ones = torch.ones(32, 1, device="meta")
    extras = {"priority_weight": ones[:, 0], "next": {"discount": ones, "steps": ones.long()}}
    extended = batch.clone().update(extras)
    with Recorder() as seen:
        agent.update(batch)
        agent.update(extended)
        agent.policy(batch["observation"])
    assert seen.devices == {"meta"}
    assert (torch.bfloat16 in seen.dtypes) == (precision == "bfloat16")


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@variants
@precisions
def test_update_on_cuda_never_waits_for_the_device(actions, options, precision):
    task = make_task(NESTED, actions, device="cuda", precision=precision)
    agent, batch = CQL(task, **options), random_batch(task)
    agent.update(batch)
    torch.cuda.set_sync_debug_mode("error")
    try:
        metrics = agent.update(batch)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(value.is_cuda and value.isfinite().all() for value in metrics.values())
    assert actions.contains(agent.policy(NESTED.sample()))


@pytest.mark.parametrize(
    ("hardware", "hidden_sizes", "expected"),
    [(True, [256, 256], "bfloat16"), (False, [256, 256], "float32"), (True, [16, 16], "float32")],
)
def test_auto_precision(monkeypatch, hardware, hidden_sizes, expected):
    monkeypatch.setattr("rbtool.models.networks.has_bfloat16", lambda device: hardware)
    assert CQL(make_task(precision="auto"), hidden_sizes=hidden_sizes).precision == expected


def test_auto_precision_is_float32_where_onednn_is_switched_off(monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": True})
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    assert CQL(make_task(precision="auto"), hidden_sizes=[256, 256]).precision == "float32"


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("hidden_sizes", []),
        ("hidden_sizes", [8, 0]),
        ("hidden_sizes", 8),
        ("hidden_sizes", [1_000_000, 1_000_000]),
        ("gamma", 1.5),
        ("gamma", None),
        ("actor_lr", 0),
        ("critic_lr", float("nan")),
        ("alpha_lr", -1),
        ("polyak_rate", 2),
        ("conservative_weight", -1),
        ("temperature", 0),
        ("lagrange_threshold", float("inf")),
        ("reward_scale", 0),
        ("reward_shift", float("nan")),
        ("action_samples", 0),
        ("max_q_backup", "yes"),
        ("bc_warmup_steps", -1),
        ("penalty_gradient", "fast"),
        ("learning_rate", 0.1),
        ("huber_delta", 1.0),
    ],
)
def test_bad_option_is_named(name, value):
    with pytest.raises(InputError, match=name):
        CQL(make_task(), **{name: value})


@pytest.mark.parametrize(
    "option", [{"actor_lr": 1e-3}, {"max_q_backup": False}, {"penalty_gradient": "sampled"}]
)
def test_continuous_option_is_refused_for_discrete_actions(option):
    (name,) = option
    assert CQL(make_task(actions=FOUR)).settings[name] is None
    with pytest.raises(InputError, match=f"{name} applies only to continuous"):
        CQL(make_task(actions=FOUR), **option)


@pytest.mark.parametrize(
    ("task", "cause"),
    [
        (make_task(actions=Box(0, np.inf, (1,))), "finite bounds"),
        (make_task(actions=spaces.Text(4)), "Text"),
        (make_task(spaces.Dict(note=spaces.Text(4))), r"observation\.note.*Text"),
        (make_task(stats={(): (np.zeros(1), np.full(1, np.nan))}), "observation_stats"),
        (make_task(precision="float16"), "precision"),
        (make_task(seed=-1), "seed"),
    ],
)
def test_unsupported_task_is_refused(task, cause):
    with pytest.raises(InputError, match=cause):
        CQL(task)


def one_step_policy(task, observations, actions, rewards, updates):
    agent = CQL(task, hidden_sizes=[32, 32], critic_lr=3e-3, polyak_rate=0.05)
    columns = (column.tolist() for column in (observations, actions, rewards, observations))
    data = make_batch(*columns, terminated=[True] * len(rewards))
    for rows in np.random.default_rng(0).integers(len(rewards), size=(updates, 64)):
        agent.update(data[torch.from_numpy(rows)])
    return agent.policy


@pytest.mark.slow
def test_learns_to_act_in_the_environments_units():
    actions = np.linspace(0, 100, 500)
    task = make_task(actions=Box(0, 100, (1,)))
    policy = one_step_policy(task, np.zeros(500), actions, -np.abs(actions - 70) / 5, 700)
    assert policy([0.0]) == pytest.approx([70], abs=5)


@pytest.mark.parametrize(("first", "step"), [(1.7e9, 10), (1e40, 1e39)])
def test_tells_apart_observations_that_float32_cannot(first, step):
    observations, actions = first + step * np.array([0, 0, 1, 1]), np.array([0, 1, 0, 1])
    stats = {(): (observations.mean(), observations.std())}
    task = make_task(Box(0, np.inf, (1,), np.float64), Discrete(2), stats=stats)
    policy = one_step_policy(task, observations, actions, np.array([1, 0, 0, 1]), 150)
    assert policy([[first], [first + step]]).tolist() == [0, 1]


def test_tells_apart_observations_near_1000_in_bfloat16():
    # bfloat16 itself has steps of 4 there.
    observations, actions = np.array([1000, 1000, 1000.5, 1000.5]), np.array([0, 1, 0, 1])
    stats = {(): (np.array([1000.25]), np.array([0.25]))}
    task = make_task(Box(0, 2000, (1,)), Discrete(2), stats=stats, precision="bfloat16")
    policy = one_step_policy(task, observations, actions, np.array([1, 0, 0, 1]), 150)
    assert policy([[1000], [1000.5]]).tolist() == [0, 1]
