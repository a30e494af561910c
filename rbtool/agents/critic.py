"""A value network with its optimiser and its slowly following target copy."""

import copy

import torch
from torch import Tensor

from rbtool.agents.mlp import MLP
from rbtool.agents.optimizer import Adam


class Critic:
    def __init__(self, network: MLP, lr: float, polyak_rate: float) -> None:
        self.network = network
        self.target = copy.deepcopy(network)
        self.target.flat.requires_grad_(False)
        self.optimizer = Adam(network.flat, lr)
        self.polyak_rate = polyak_rate

    def minimise(self, loss: Tensor) -> None:
        self.step(*torch.autograd.grad(loss, self.network.flat))

    def step(self, gradient: Tensor) -> None:
        """Take one step, and move the target towards the new weights."""
        self.optimizer.step(gradient)
        self.target.weights.lerp_(self.network.weights, self.polyak_rate)


def score_actions(
    network: MLP, observation: Tensor, actions: Tensor, *, frozen: bool = False
) -> Tensor:
    """Q(s, a) as [critics, K, B], from [B, features] and K continuous actions for each state.

    `actions` is [K, B, dimensions], or [critics, K, B, dimensions] to give each critic its own.
    """
    states = observation.to(network.dtype).expand(*actions.shape[:-1], -1)
    rows = torch.cat([states, actions.to(network.dtype)], dim=-1).flatten(-3, -2)
    return network(rows, frozen=frozen).view(network.members, -1, len(observation))
