"""Small agents whose networks are set to functions that can be worked out by hand."""

import torch
from gymnasium.spaces import Box, Dict, Discrete
from tensordict import TensorDict
from torch.overrides import TorchFunctionMode

from rbtool.agents.cql import CQL
from rbtool.data.spaces import leaf_spaces
from rbtool.models.signature import Task

LINE = Box(-10, 10, (1,))
UNIT = Box(-1, 1, (1,))
FOUR = Discrete(4)
MIXED = Dict(level=Box(60, 90, ()), pump=Discrete(2))


def make_task(observations=LINE, actions=UNIT, *, stats=None, device="cpu", **overrides):
    rest = {"precision": "float32", "seed": 0} | overrides
    return Task(
        observation_space=observations,
        action_space=actions,
        observation_stats=stats or {},
        device=torch.device(device),
        **rest,
    )


def make_batch(observation, action, reward, next_observation, **flags):
    """From one list per field. Flags that are left out are false, or absent for `missing`."""
    rows = len(reward)
    flags = {"terminated": [False] * rows, "truncated": [False] * rows} | flags
    outcome = {name: torch.tensor(values).view(rows, 1) for name, values in flags.items()}
    outcome["done"] = outcome["terminated"] | outcome["truncated"]
    outcome["reward"] = torch.tensor(reward, dtype=torch.float64).view(rows, 1)
    outcome["observation"] = torch.tensor(next_observation, dtype=torch.float64).view(rows, 1)
    action = torch.tensor(action)
    fields = {
        "observation": torch.tensor(observation, dtype=torch.float64).view(rows, 1),
        "action": action.view(rows, 1) if action.is_floating_point() else action,
        "next": outcome,
    }
    return TensorDict(fields, [rows])


def random_batch(task, rows=32, seed=0):
    def column(space, offset):
        space.seed(seed + offset)
        return torch.stack([torch.as_tensor(space.sample()) for _ in range(rows)])

    generator = torch.Generator().manual_seed(seed)
    fields = {
        ("next", "reward"): torch.randn(rows, 1, generator=generator),
        ("next", "terminated"): torch.rand(rows, 1, generator=generator) < 0.1,
        ("next", "missing"): torch.rand(rows, 1, generator=generator) < 0.1,
    }
    for key, leaf in leaf_spaces(task.action_space).items():
        fields["action", *key] = column(leaf, 0)
    for key, leaf in leaf_spaces(task.observation_space).items():
        fields["observation", *key] = column(leaf, 1)
        fields["next", "observation", *key] = column(leaf, 2)
    return TensorDict(fields, [rows]).to(task.device)


def set_affine(network, member, slopes, offsets):
    """Make a network with one hidden layer give slopes @ inputs + offsets, for small inputs."""
    (weight, bias), (head_weight, head_bias) = network.member_layers(member)
    slopes = torch.tensor(slopes, dtype=torch.float32)
    weight.copy_(torch.eye(*weight.shape))
    bias.fill_(8)
    head_weight.copy_(slopes @ torch.eye(*weight.shape).t())
    head_bias.copy_(torch.tensor(offsets) - 8 * slopes.sum(dim=1))


class FixedRandomness:
    """Gives the k-th sample of every state the k-th listed value."""

    def __init__(self, normal, uniform):
        self.normal_values, self.uniform_values = normal, uniform

    def normal(self, *shape):
        if len(shape) == 2:
            return torch.full(shape, self.normal_values[0])
        return torch.tensor(self.normal_values[: shape[0]]).view(-1, 1, 1).expand(shape)

    def uniform(self, *shape, low=0.0):
        if low == 0:
            return torch.full(shape, 0.5)
        return torch.tensor(self.uniform_values[: shape[0]]).view(-1, 1, 1).expand(shape)


def discrete_agent(agent_class=CQL, actions=FOUR, **options):
    """Q(s, .) = s + [0, 1, 2, 3]. The target network gives s + [40, 30, 20, 10]."""
    published = {"conservative_weight": 2, "reach": 1} if issubclass(agent_class, CQL) else {}
    options = {"gamma": 0.9} | published | options
    agent = agent_class(make_task(actions=actions), hidden_sizes=[1], **options)
    set_affine(agent.core.critic.network, 0, [[1]] * 4, [0, 1, 2, 3])
    set_affine(agent.core.critic.target, 0, [[1]] * 4, [40, 30, 20, 10])
    return agent


def continuous_agent(agent_class=CQL, **options):
    """Q1 = s + 2a and Q2 = s - a + 1; the targets are s + a + 10 and s + a + 12.

    Before the tanh, the actor has mean s / 2 and deviation 1. Its noise is 0 and then 1, and the
    uniform actions are 0.5 and then -0.5.
    """
    options = {"gamma": 0.9, "action_samples": 1, "conservative_weight": 1, "reach": 1} | options
    agent = agent_class(make_task(), hidden_sizes=[2], **options)
    critic = agent.core.critic
    set_affine(critic.network, 0, [[1, 2]], [0])
    set_affine(critic.network, 1, [[1, -1]], [1])
    set_affine(critic.target, 0, [[1, 1]], [10])
    set_affine(critic.target, 1, [[1, 1]], [12])
    set_affine(agent.core.actor, 0, [[0.5], [0]], [0, 0])
    agent.core.random = FixedRandomness(normal=[0.0, 1.0], uniform=[0.5, -0.5])
    return agent


def critic_loss(agent, batch):
    return agent.critic_loss(agent.transitions(batch))


def scalars(agent, batch):
    metrics = critic_loss(agent, batch).metrics
    return {name: value for name, value in metrics.items() if name != "td_error"}


def critic_gradient(agent, batch):
    return torch.autograd.grad(critic_loss(agent, batch).total, agent.core.critic.network.flat)[0]


def td_targets(agent, batch):
    return agent.action_values(agent.transitions(batch)).target.tolist()


class Recorder(TorchFunctionMode):
    """Notes each torch function that is called, with its numbers, devices and dtypes."""

    def __init__(self):
        super().__init__()
        self.calls, self.devices, self.dtypes = [], set(), set()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        values = list(_flattened([args, list((kwargs or {}).values())]))
        self.calls.append((func, [value for value in values if isinstance(value, int | float)]))
        for value in values:
            if isinstance(value, torch.Tensor):
                self.devices.add(value.device.type)
                self.dtypes.add(value.dtype)
        return func(*args, **(kwargs or {}))


def _flattened(values):
    for value in values:
        yield from _flattened(value) if isinstance(value, list | tuple) else [value]
