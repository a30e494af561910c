"""A policy that samples its actions, for collecting."""

from collections.abc import Sequence

import torch
from tensordict.nn import InteractionType
from tensordict.nn.probabilistic import interaction_type
from torch import Tensor

from rbtool.agents.gaussian import SquashedGaussian
from rbtool.agents.policy import Dense, Policy


class Explorer(Policy):
    """Its last layer gives a Gaussian's mean and log-deviation. It draws from torch's generator."""

    def __init__(self, like: Policy) -> None:
        super().__init__(like.observation_space, like.action_space, like.hidden_sizes)
        self.layers[-1] = Dense((2 * self.actions.size, self.hidden_sizes[-1]))
        self.encoder, self.metadata = like.encoder, like.metadata
        self.to(like.encoder.mean.device)

    def act(self, leaves: Sequence[Tensor], action_mask: Tensor | None = None) -> Tensor:
        pi = SquashedGaussian.from_outputs(self._network(leaves))
        if interaction_type() not in (None, InteractionType.RANDOM):
            return self.actions(pi.mean)
        return self.actions(pi.mean + pi.log_std.exp() * torch.randn_like(pi.mean))
