"""The sampled gradient of the penalty is the exact one on average."""

import pytest
import torch
from gymnasium.spaces import Box

from rbtool.agents.action_values import systematic_draws
from rbtool.agents.cql import CQL
from rbtool.agents.randomness import Randomness
from tests.agents.support import make_task, random_batch


class SameProposals(Randomness):
    """Repeats one set of proposals, and starts the draws from them at a chosen offset."""

    def __init__(self, offset):
        super().__init__(0, torch.device("cpu"))
        self.offset = offset

    def uniform(self, *shape, low=0.0):
        return torch.full(shape, self.offset) if low == 0 else super().uniform(*shape, low=low)


@pytest.mark.parametrize("temperature", [1.0, 0.2])
def test_mean_over_offsets_is_the_exact_gradient(temperature):
    task = make_task(Box(-1, 1, (3,)), Box(-1, 1, (2,)))
    agent = CQL(task, hidden_sizes=[16, 16], temperature=temperature)
    # Steep critics, so that the softmax is far from uniform.
    agent.core.critic.network.weights.mul_(3)
    batch = agent.transitions(random_batch(task, rows=8))

    def gradient(offset, sampled):
        agent.core.random = SameProposals(offset)
        values = agent.action_values(batch, sampled_gradient=sampled)
        gap = agent.penalty(batch, values).sum()
        return torch.autograd.grad(gap, agent.core.critic.network.flat)[0]

    exact = gradient(0.0, sampled=False)
    draws = torch.stack([gradient((i + 0.5) / 400, sampled=True) for i in range(400)])
    assert (draws[0] - exact).norm() > 0.1 * exact.norm()
    assert (draws.mean(dim=0) - exact).norm() < 0.01 * exact.norm()


def test_systematic_draws():
    shares = torch.tensor([0.0, 0.1, 0.6, 0.0, 0.3]).view(1, 5, 1).expand(1, 5, 3)
    offsets = torch.tensor([[[0.0, 0.5, 1 - 2**-24]]])
    assert systematic_draws(shares, offsets, 2).tolist() == [[[1, 2, 2], [2, 4, 4]]]
