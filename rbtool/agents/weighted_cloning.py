"""The actor that IQL and AWAC share, which clones the data and prefers its better actions.

    actor = -min(exp(advantage_weight * u), max_weight) * log pi(a|s)

Each agent has its own advantage, u. That is the papers' loss, which `advantage_weight` asks for. By
default u is measured against its own root mean square instead, and counts as at most that much
either way.

In pi, each choice has a softmax over its allowed options. The amounts have a Gaussian around the
tanh of the outputs, whose deviations are learned and are the same in every state.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from rbtool.agents.base import AveragingOptions, BaseAgent, CriticOptions, PositiveFraction
from rbtool.agents.transitions import Transitions
from rbtool.models.heads import ACTION_SPACES, LOG_STD_RANGE
from rbtool.models.networks import HiddenSizes, Layer
from rbtool.models.optimizers import Adam, Learner
from rbtool.models.sampling_policy import draw_around
from rbtool.options import Positive, PositiveOrZero


@dataclass(frozen=True, kw_only=True)
class WeightedCloningOptions(CriticOptions, AveragingOptions):
    hidden_sizes: HiddenSizes = (128, 128)
    critic_lr: Positive = 5e-3
    polyak_rate: PositiveFraction = 0.05
    actor_lr: Positive = 2e-3
    advantage_weight: PositiveOrZero | None = None
    """How strongly the actor prefers the better of the data's actions. With 0 it clones them.
    Without one, the advantages are measured against each other."""
    max_weight: Positive = 100.0


class WeightedCloning(BaseAgent):
    """Twin critics and that actor. A subclass makes them, and supplies the advantages."""

    options: WeightedCloningOptions
    acts_in = ACTION_SPACES

    def make_critics(self) -> None:
        twins = self.network(1, members=2, takes_action=True)
        self.critic = Learner(twins, self.options.critic_lr, self.options.polyak_rate)

    def make_actor(self) -> None:
        head, rate = self.policy.actions, self.options.actor_lr
        self.actor = self.network(head.size)
        self.actor_optimizer = Adam(self.actor.flat, rate)
        self.log_std = torch.zeros(head.amount_count, device=self.random.device, requires_grad=True)
        self.std_optimizer = Adam(self.log_std, rate)

    def improve_critics(self, batch: Transitions, target: Tensor) -> dict[str, Tensor]:
        q = self.critic.network.q(batch.observation, self.policy.actions.features(batch.action))
        td_loss = (q - target).square()
        self.critic.minimise(batch.average(td_loss).sum())
        return batch.critic_metrics(q, target, td_loss)

    def improve_actor(self, batch: Transitions, advantage: Tensor) -> dict[str, Tensor]:
        weight = self._preference(advantage.detach()).exp().clamp(max=self.options.max_weight)
        loss = -(weight * self._log_density(batch)).mean()
        at_actor, at_log_std = torch.autograd.grad(loss, (self.actor.flat, self.log_std))
        self.actor_optimizer.step(at_actor)
        self.std_optimizer.step(at_log_std)
        self.log_std.detach().clamp_(*LOG_STD_RANGE)
        return {"actor_loss": loss}

    def policy_layers(self) -> Sequence[Layer]:
        return self.actor.policy_layers()

    def values_of(self, steps: TensorDict) -> Tensor:
        observation, action = self.encoded(steps)
        return self.critic.network.q(observation, self.policy.actions.features(action)).mean(dim=0)

    def draw_actions(self, steps: TensorDict) -> Any:
        return draw_around(self.policy, steps, self.log_std.exp())

    def _preference(self, advantage: Tensor) -> Tensor:
        """Return the logarithm of each row's weight in the actor's loss."""
        if self.options.advantage_weight is not None:
            return self.options.advantage_weight * advantage
        # The largest advantages lie where the critics are still most wrong.
        usual = advantage.square().mean().sqrt().clamp(min=1e-8)
        return (advantage / usual).clamp(-1, 1)

    def _log_density(self, batch: Transitions) -> Tensor:
        """Return log pi(a|s) of the stored actions."""
        head, outputs = self.policy.actions, self.actor.at(batch.observation)
        misses = head.features(batch.action)[:, head.amounts] - outputs[:, head.amounts].tanh()
        noise = misses / self.log_std.exp()
        surprise = (0.5 * noise.square() + self.log_std + 0.5 * math.log(2 * math.pi)).sum(dim=1)
        return head.log_prob_of_choices(outputs, batch.action, batch.mask) - surprise
