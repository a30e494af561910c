"""Double Q-learning, for discrete actions."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from rbtool.agents.critic import Critic
from rbtool.agents.mlp import MLP, Layer
from rbtool.agents.policy import Policy
from rbtool.agents.randomness import Randomness
from rbtool.agents.transitions import Transitions


class DoubleQ:
    """One network that gives every action's value. Values are [1, ..., B], as for one critic."""

    def __init__(
        self,
        policy: Policy,
        dtype: torch.dtype,
        random: Randomness,
        *,
        lr: float,
        polyak_rate: float,
    ) -> None:
        sizes = (policy.encoder.size, *policy.hidden_sizes, policy.actions.size)
        self.critic = Critic(MLP(sizes, 1, dtype, random), lr, polyak_rate)

    def q(self, observation: Tensor) -> Tensor:
        """[1, actions, B]."""
        return self.critic.network(observation).transpose(1, 2).contiguous()

    @torch.no_grad()
    def td_target(self, batch: Transitions) -> Tensor:
        """r + gamma * Qt(s', argmax Q(s', .))."""
        best = self.critic.network(batch.next_observation).max(dim=2, keepdim=True).indices
        next_q = self.critic.target(batch.next_observation).gather(2, best).view(-1)
        return torch.addcmul(batch.reward, batch.discount, next_q)

    def td_loss(self, q: Tensor, target: Tensor) -> Tensor:
        return functional.huber_loss(q, target.expand_as(q), reduction="none")

    def policy_layers(self) -> Sequence[Layer]:
        """The averaged weights, whose greedy action is far steadier than the latest weights'."""
        return self.critic.target.layers[0]
