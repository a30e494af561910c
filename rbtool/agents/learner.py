"""A network with its optimiser and its slowly following target copy."""

import copy

import torch
from torch import Tensor

from rbtool.agents.network import Network
from rbtool.agents.optimizer import Adam
from rbtool.agents.state import Stateful


class Learner(Stateful):
    STATE = ("network", "target", "optimizer")

    def __init__(self, network: Network, lr: float, polyak_rate: float) -> None:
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
        self.follow()

    def follow(self) -> None:
        self.target.weights.lerp_(self.network.weights, self.polyak_rate)
