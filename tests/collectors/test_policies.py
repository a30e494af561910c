import copy

import numpy as np
import pytest
import torch
from torch import nn

from rbtool import Collector
from rbtool.collectors.numpy_layers import with_numpy_layers
from tests.collectors.support import collect
from tests.helpers import Counter


class Doubled(nn.Linear):
    def forward(self, values):
        return super().forward(values) * 2


def mlp():
    return nn.Sequential(nn.Linear(3, 8), nn.ReLU(inplace=True), nn.Linear(8, 1), nn.Tanh())


def changed(change):
    policy = mlp()
    change(policy)
    return policy


def halve_output(module, inputs, output):
    return output / 2


POLICIES = {
    "plain": mlp,
    "no bias": lambda: nn.Sequential(nn.Identity(), nn.Tanh(), nn.Linear(3, 1, bias=False)),
    "other layers": lambda: nn.Sequential(nn.Linear(3, 8), nn.GELU(), nn.Linear(8, 1)),
    "large": lambda: nn.Sequential(nn.Linear(3, 400), nn.Linear(400, 400), nn.Linear(400, 1)),
    "subclass": lambda: nn.Sequential(nn.Linear(3, 8), Doubled(8, 1)),
    "hook": lambda: changed(lambda net: net.register_forward_hook(halve_output)),
    "layer's hook": lambda: changed(lambda net: net[2].register_forward_hook(halve_output)),
    "replaced forward": lambda: changed(lambda net: setattr(net[1], "forward", torch.sin)),
    "parametrized": lambda: changed(lambda net: nn.utils.parametrizations.orthogonal(net[2])),
}


def assert_acted(policy, steps):
    torch.testing.assert_close(steps["action"], policy(steps["observation"]).detach())


@pytest.mark.parametrize("num_envs", [1, 3])
@pytest.mark.parametrize("name", POLICIES)
def test_a_sequential_acts_as_it_does_in_torch(name, num_envs):
    policy = POLICIES[name]()
    assert_acted(policy, collect("Pendulum-v1", 12, policy, num_envs=num_envs))


def test_numpy_stands_in_only_where_it_can():
    example = np.ones(3, np.float32)
    assert isinstance(with_numpy_layers(mlp(), example)(example), np.ndarray)
    assert with_numpy_layers(mlp().double(), example) is None
    assert with_numpy_layers(mlp(), np.ones((10_000, 3), np.float32)) is None
    with torch.autocast("cpu"):
        assert with_numpy_layers(mlp(), example) is None
    with nn.modules.module.register_module_forward_hook(halve_output):
        assert with_numpy_layers(mlp(), example) is None


def take_optimiser_step(policy):
    policy(torch.ones(3)).backward()
    torch.optim.SGD(policy.parameters(), 0.5).step()


@pytest.mark.parametrize(
    "change",
    [
        take_optimiser_step,
        lambda net: net.load_state_dict(mlp().state_dict()),
        lambda net: net.load_state_dict(mlp().state_dict(), assign=True),
        lambda net: setattr(net[0], "weight", nn.Parameter(torch.randn(8, 3))),
        lambda net: setattr(net[2].bias, "data", torch.ones(1)),
        lambda net: net[2].register_forward_hook(halve_output),
        lambda net: net.append(nn.ReLU()).share_memory(),
    ],
)
def test_every_change_to_the_weights_is_seen(change):
    policy = mlp()
    collector = Collector("Pendulum-v1", policy, frames_per_batch=4)
    collector.next()
    change(policy)
    assert_acted(policy, collector.next())


def test_batch_norm_is_left_unchanged_and_optimiser_steps_are_seen():
    policy = nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 1))
    before, buffers = copy.deepcopy(policy.state_dict()), list(policy.buffers())
    collector = Collector("Pendulum-v1", policy, frames_per_batch=4, num_envs=4)
    collector.next()
    torch.testing.assert_close(policy.state_dict(), before)
    assert policy.training
    assert list(map(id, policy.buffers())) == list(map(id, buffers))
    policy(torch.randn(9, 3)).sum().backward()
    torch.optim.SGD(policy.parameters(), 0.5).step()
    assert_acted(policy.eval(), collector.next())


def test_a_policy_s_own_changes_to_a_buffer_outlast_a_batch():
    class Tally(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.tensor(0))

        def forward(self, observation):
            self.calls = self.calls + 1
            return {"action": 0, "calls": self.calls}

    policy = Tally()
    assert collect(Counter, 5, policy, batch=2)["calls"].tolist() == [1, 2, 3, 4, 5]
    assert policy.calls == 0


def test_a_module_with_keys_is_given_a_tensordict():
    class Keyed(nn.Module):
        in_keys, out_keys = ("observation",), ("action",)

        def forward(self, step):
            return step.set("action", (step["observation"][0] == 1).long())

    assert collect(Counter, 3, Keyed())["action"].tolist() == [0, 1, 0]
