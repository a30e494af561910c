"""Advantage-weighted actor-critic (Nair et al., 2020), which values its own actor's actions.

    y      = r + gamma * min Qt(s', a'),   a' ~ pi(s')
    critic = (Q(s, a) - y)^2
    u      = min Q(s, a) - min Q(s, b),   b ~ pi(s)
    actor  = -min(exp(advantage_weight * u), max_weight) * log pi(a|s)

The paper's lambda is 1 / `advantage_weight`. It departs from the paper in these ways:

- By default u is measured against the batch's other advantages, as `weighted_cloning` describes.
- The weights have a cap, and are not normalised over the batch.
- A drawn amount is clipped to its bounds before the critics see it.
- Online it explores with the collector's noise, and not by drawing from pi.
"""

from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from rbtool.agents.weighted_cloning import WeightedCloning, WeightedCloningOptions
from rbtool.models.signature import Task


class AWAC(WeightedCloning):
    """Clones the data's actions, weighted by how far they beat the actor's own."""

    options_class = WeightedCloningOptions

    def __init__(self, task: Task, **options: Any) -> None:
        super().__init__(task, **options)
        self.make_critics()
        self.make_actor()
        self.refresh_policy()

    def learn(self, steps: TensorDict) -> dict[str, Tensor]:
        batch, critic = self.transitions(steps), self.critic
        with torch.no_grad():
            next_action = self._draw(batch.next_observation, batch.next_mask)
            target = batch.target(critic.target.q(batch.next_observation, next_action).amin(dim=0))
        metrics = self.improve_critics(batch, target)

        with torch.no_grad():
            stored = self.policy.actions.features(batch.action)
            both = torch.stack([stored, self._draw(batch.observation, batch.mask)])
            stored_q, own_q = critic.network.q(batch.observation, both).amin(dim=0)
        return metrics | self.improve_actor(batch, stored_q - own_q)

    def _draw(self, observation: Tensor, mask: Tensor | None) -> Tensor:
        """Return the features of one action from pi in each state."""
        head, outputs = self.policy.actions, self.actor.at(observation)
        noise = self.random.normal(*outputs.shape)
        return head.features(head.sample_around(outputs, self.log_std.exp(), noise, mask))
