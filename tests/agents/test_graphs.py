"""Updates that are replayed as graphs give what ordinary ones give."""

import copy
import functools
import gc
from dataclasses import replace

import pytest
import torch
from gymnasium.spaces import Box, MultiDiscrete

import rbtool
from rbtool.agents.graphs import MOST_GRAPHS, REHEARSALS, AgentMakeup
from rbtool.data.steps import HAS_PAST_ACTIONS, PAST_ACTIONS
from tests.agents.support import (
    FOUR,
    LINE,
    MIXED,
    UNIT,
    FixedRandomness,
    Recorder,
    make_task,
    random_batch,
)
from tests.agents.test_contract import PIXELS
from tests.agents.test_cql import EVERY_OPTION, NESTED

# Each has a class, its actions, its options, and the number of its phases.
VARIANTS = {
    "cql": ("CQL", UNIT, {}, 1),
    "cql exact": ("CQL", UNIT, {"penalty_gradient": "exact"}, 1),
    "cql options": ("CQL", UNIT, EVERY_OPTION | {"bc_warmup_steps": 6, "reward_shift": 1}, 2),
    "cql entropy": ("CQL", UNIT, {"entropy_backup": True}, 1),
    "cql discrete": ("CQL", FOUR, {"lagrange_threshold": 1.0}, 1),
    "cql discrete, free": ("CQL", FOUR, {"reach": 1.0, "average_steps": 1}, 1),
    "cql mixed": ("CQL", MIXED, {"bc_warmup_steps": 6}, 2),
    "cql choices": ("CQL", MultiDiscrete([2, 3]), {}, 1),
    "calql": ("CalQL", UNIT, {}, 1),
    "iql": ("IQL", UNIT, {"actor_decay_steps": 16}, 1),
    "iql discrete": ("IQL", FOUR, {}, 1),
    "iql mixed": ("IQL", MIXED, {"advantage_weight": 3.0}, 1),
    "awac": ("AWAC", UNIT, {}, 1),
    "awac discrete": ("AWAC", FOUR, {}, 1),
    "awac mixed": ("AWAC", MIXED, {"advantage_weight": 1.0}, 1),
    "edac": ("EDAC", UNIT, {}, 1),
    "edac, published": ("EDAC", Box(-1, 1, (2,)), {"reach": 1.0, "average_steps": 1}, 1),
    "td3_bc, published": ("TD3BC", UNIT, {"q_weight": 2.5, "average_steps": 1}, 2),
    "td3_bc": ("TD3BC", UNIT, {"actor_every": 3}, 2),
    "rebrac": ("ReBRAC", UNIT, {}, 2),
    "sac": ("SAC", UNIT, {}, 1),
    "sac discrete": ("SAC", FOUR, {}, 1),
    "dqn": ("DQN", FOUR, {}, 1),
    "bc": ("BC", UNIT, {}, 1),
    "bc discrete": ("BC", FOUR, {}, 1),
    "bc mixed": ("BC", MIXED, {}, 1),
}
variants = pytest.mark.parametrize(
    ("name", "actions", "options", "phases"), VARIANTS.values(), ids=VARIANTS
)

devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


class MeanGap(rbtool.CQL):
    def penalty(self, batch, values):
        return values.candidates.mean(dim=1) - values.data


class Branching(rbtool.CQL):
    def penalty(self, batch, values):
        return super().penalty(batch, values) * (2 if batch.reward.mean().item() > 0 else 1)


@pytest.fixture(autouse=True)
def repeatable_convolutions(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)


def batches(task, count, rows=16):
    for seed in range(count):
        batch = random_batch(task, rows, seed)
        numbers = batch["next", "reward"][:, 0].abs()
        following = {"action": batch["action"].flip(0), "has_action": numbers[:, None] > 0.1}
        extras = {"return_to_go": numbers, "horizon": numbers, "priority_weight": numbers}
        yield batch.update({**extras, "next": following})


def plant_task(actions, **options):
    """A task with a category among its observations, and a limit on any single amount's change."""
    limit = {"max_change": [0.5]} if actions is UNIT else {}
    return make_task(
        Box(0, 2, (2,), int), actions, categories=[None, [0, 1, 2]], **limit, **options
    )


def with_past(batch, length):
    """Give each row of a batch a history, made of the rows before it."""
    rows = (torch.arange(len(batch))[:, None] - torch.arange(length)).to(batch.device)
    past = batch[rows]
    for prefix in ((), ("next",)):
        batch[*prefix, "observation"] = past[*prefix, "observation"]
        batch[prefix + PAST_ACTIONS], batch[prefix + HAS_PAST_ACTIONS] = past["action"], rows >= 0
    return batch


def twins(agent_class, task, **options):
    """An agent, and one like it that records no graphs."""
    eager = type("Eager", (agent_class,), {"cuda_graphs": False})
    return [kind(task, **{"hidden_sizes": [32, 32]} | options) for kind in (agent_class, eager)]


def assert_in_step(agent, twin, steps):
    # Compared only at the end, since later updates must leave earlier metrics alone.
    pairs = [(agent.update(batch), twin.update(batch.to(twin.random.device))) for batch in steps]
    torch.testing.assert_close(*zip(*pairs, strict=True), rtol=0, atol=0)
    torch.testing.assert_close(agent.state_dict(), twin.state_dict(), rtol=0, atol=0)


@variants
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("device", "observations"),
    [
        pytest.param("cpu", NESTED, id="cpu"),
        pytest.param("cuda", NESTED, id="cuda", marks=pytest.mark.gpu),
        pytest.param("cuda", PIXELS, id="pixels", marks=pytest.mark.gpu),
    ],
)
def test_graphs_change_no_result(
    name, actions, options, phases, precision, device, observations, capfd
):
    task = make_task(observations, actions, device=device, precision=precision)
    agent, eager = twins(getattr(rbtool, name), task, **options)
    steps = [batch.cpu() if n % 5 else batch for n, batch in enumerate(batches(task, 16))]
    assert_in_step(agent, eager, steps)
    assert (len(agent.graphs), len(eager.graphs)) == (phases, 0)
    assert not capfd.readouterr().err  # A kernel warns there if it must resize its output.


@variants
def test_nor_do_they_with_a_history_and_categories_on_a_cpu(name, actions, options, phases):
    task = plant_task(actions)
    agent, eager = twins(getattr(rbtool, name), task, history=3, **options)
    assert_in_step(agent, eager, [with_past(batch, 3) for batch in batches(task, 4)] * 4)
    assert len(agent.graphs) == phases


@pytest.mark.gpu
@variants
def test_nor_do_they_with_a_history_categories_and_wide_networks(name, actions, options, phases):
    task = plant_task(actions, device="cuda", precision="auto")
    agent, eager = twins(getattr(rbtool, name), task, history=3, hidden_sizes=[256, 256], **options)
    assert_in_step(agent, eager, [with_past(batch, 3) for batch in batches(task, 4, 256)] * 10)
    assert len(agent.graphs) == phases


@pytest.mark.gpu
@variants
def test_a_gpu_computes_what_a_cpu_does(name, actions, options, phases):
    if options.get("max_q_backup"):  # Rounding picks among tied actions, whose densities differ.
        options = options | {"entropy_backup": False}
    tasks = [make_task(NESTED, actions, device=device) for device in ("cpu", "cuda")]
    on_cpu, on_gpu = (twins(getattr(rbtool, name), task, **options)[1] for task in tasks)
    noise = copy.deepcopy(on_cpu.random)
    on_gpu.random.normal = lambda *shape: noise.normal(*shape).cuda()
    on_gpu.random.uniform = lambda *shape, **bounds: noise.uniform(*shape, **bounds).cuda()
    for batch in batches(tasks[0], 8):
        torch.testing.assert_close(
            on_gpu.update(batch), on_cpu.update(batch), rtol=1e-3, atol=1e-3, check_device=False
        )


@devices
def test_a_state_can_be_loaded_or_copied_between_replays(device):
    task = make_task(device=device)
    agent, eager = twins(rbtool.CQL, task)
    steps = list(batches(task, 8))
    assert_in_step(agent, eager, steps)
    earlier = copy.deepcopy(agent.state_dict())
    assert_in_step(copy.deepcopy(agent), copy.deepcopy(eager), steps)
    gc.collect()
    torch.cuda.empty_cache()
    assert_in_step(agent, eager, steps)
    for one in (agent, eager):
        one.load_state_dict(earlier)
    assert_in_step(agent, eager, steps)


@devices
def test_a_setting_that_is_changed_between_replays_takes_effect(device):
    task = make_task(device=device)
    agent, eager = twins(rbtool.CQL, task)
    assert_in_step(agent, eager, batches(task, 6))
    for one in (agent, eager):
        one.options = replace(one.options, conservative_weight=5.0)
    assert_in_step(agent, eager, batches(task, 6))
    assert len(agent.graphs) == 1


@devices
def test_batches_of_many_sizes_make_only_so_many_graphs(device):
    task = make_task(device=device)
    agent, eager = twins(rbtool.SAC, task)
    sizes = [next(batches(task, 1, rows)).cpu() for rows in range(1, MOST_GRAPHS + 3)]
    assert_in_step(agent, eager, sizes * (REHEARSALS + 3))
    assert len(agent.graphs) == MOST_GRAPHS


@devices
@pytest.mark.parametrize(
    ("agent_class", "graphs"),
    [(Branching, 0), (MeanGap, 0), (type("Recorded", (MeanGap,), {"cuda_graphs": True}), 1)],
)
def test_a_subclass_is_recorded_only_if_it_asks(agent_class, graphs, device):
    task = make_task(device=device)
    agent, eager = twins(agent_class, task)
    assert_in_step(agent, eager, batches(task, 8))
    assert len(agent.graphs) == graphs


class Listing(rbtool.CQL):
    def penalty(self, batch, values):
        return super().penalty(batch, values) * batch.reward.abs().tolist()[0]


class Optimising(rbtool.CQL):
    def __init__(self, task, **options):
        super().__init__(task, **options)
        self.mean_reward = torch.zeros((), requires_grad=True)
        self.descent = torch.optim.SGD([self.mean_reward], 0.1)

    def penalty(self, batch, values):
        self.descent.zero_grad()
        (batch.reward - self.mean_reward).square().mean().backward()
        self.descent.step()
        return super().penalty(batch, values) * self.mean_reward.detach().exp()


@pytest.mark.parametrize("agent_class", [Branching, Listing, Optimising])
def test_a_cpu_runs_as_written_what_it_cannot_replay(agent_class):
    task = make_task()
    agent, eager = twins(type("Asking", (agent_class,), {"cuda_graphs": True}), task)
    for batch in batches(task, 12):
        torch.testing.assert_close(agent.update(batch), eager.update(batch), rtol=0, atol=0)
    assert len(agent.graphs) == 0


def test_an_agent_is_recorded_again_once_a_hook_has_gone():
    task = make_task()
    agent = rbtool.BC(task, hidden_sizes=[2])
    with agent.actor.flat.register_hook(torch.zeros_like):
        for batch in batches(task, 6):
            agent.update(batch)
        assert len(agent.graphs) == 0
    for _ in range(100):
        agent.update(batch)
    assert len(agent.graphs) == 1


@variants
@pytest.mark.parametrize("history", [None, 2])
def test_within_a_phase_every_update_is_the_same_program(name, actions, options, phases, history):
    task = plant_task(actions) if history else make_task(NESTED, actions)
    # A rate is set outside the part that is recorded.
    options = {key: value for key, value in options.items() if key != "actor_decay_steps"}
    agent, seen = getattr(rbtool, name)(task, hidden_sizes=[8], history=history, **options), {}
    agent.graphs = None
    makeup = AgentMakeup(agent, ignored=["updates"])
    for batch in batches(task, 7, rows=2):
        phase, batch = agent.graph_phase(), with_past(batch, history) if history else batch
        with Recorder() as trace:
            agent.update(batch)
        assert seen.setdefault(phase, trace.calls) == trace.calls
    assert makeup.is_built_in() and makeup.describes(agent)
    assert len(seen) == phases


@variants
def test_no_update_reads_a_value_back_or_uses_a_tensor_of_the_host(name, actions, options, phases):
    task = plant_task(actions, device="meta")  # A meta tensor has no values to read.
    options = {key: value for key, value in options.items() if key != "actor_decay_steps"}
    agent = getattr(rbtool, name)(task, hidden_sizes=[8], history=2, **options)
    batch = with_past(next(batches(plant_task(actions), 1)), 2).to("meta")
    for agent.updates in (0, 7):
        with Recorder() as seen:
            agent.update(batch)
        assert seen.devices == {"meta"}


@pytest.mark.parametrize(
    ("change", "stays_built_in"),
    [
        (lambda agent: setattr(agent, "options", replace(agent.options, temperature=2.0)), True),
        (lambda agent: setattr(agent.core.critic.optimizer, "lr", 0.1), True),
        (lambda agent: agent.policy.double().float(), True),
        (lambda agent: agent.core.actor.flat.requires_grad_(False), True),
        (lambda agent: setattr(agent, "penalty", lambda batch, values: values.data), False),
        (lambda agent: setattr(agent.core, "random", FixedRandomness([], [])), False),
        (lambda agent: agent.policy.encoder.register_forward_hook(print), False),
        (lambda agent: agent.core.actor.flat.register_hook(print), False),
    ],
)
def test_any_assignment_changes_the_makeup(change, stays_built_in):
    agent = rbtool.CQL(make_task(LINE), hidden_sizes=[2])
    makeup = AgentMakeup(agent, ignored=[])
    change(agent)
    assert not makeup.describes(agent)
    assert AgentMakeup(agent, ignored=[]).is_built_in() == stays_built_in


def test_neither_a_subclass_nor_a_patched_class_is_built_in(monkeypatch):
    assert not AgentMakeup(MeanGap(make_task()), ignored=[]).is_built_in()
    disguised = functools.wraps(rbtool.CQL.penalty)(lambda self, batch, values: values.data)
    monkeypatch.setattr(rbtool.CQL, "penalty", disguised)
    assert not AgentMakeup(rbtool.CQL(make_task()), ignored=[]).is_built_in()


@variants
@pytest.mark.usefixtures("onednn_for_every_product")
def test_replays_equal_ordinary_updates_on_onednn(name, actions, options, phases):
    task = make_task(LINE, actions)
    agent, twin = twins(getattr(rbtool, name), task, **options)
    assert_in_step(agent, twin, batches(task, 16))
    assert len(agent.graphs) == phases
