"""Soft actor-critic (Haarnoja et al., 2018), for learning online with continuous actions.

    y      = r + gamma * (min Qt(s', a') - alpha * log pi(a'|s')),   a' ~ pi(s')
    critic = (Q(s, a) - y)^2
    actor  = alpha * log pi(b|s) - min Q(s, b),   b ~ pi(s)

`SoftActorCritic` holds the networks and these formulas, which continuous CQL builds on too.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from rbtool.agents.base import BaseAgent, CriticOptions, Loss
from rbtool.agents.tether import tethered_loss
from rbtool.agents.transitions import Transitions
from rbtool.models.networks import Layer
from rbtool.models.optimizers import Adam, Learner, Multiplier
from rbtool.models.policy import Policy
from rbtool.models.sampling_policy import SamplingPolicy
from rbtool.models.signature import Task
from rbtool.models.state import Stateful
from rbtool.options import Positive


@dataclass(frozen=True, kw_only=True)
class SACOptions(CriticOptions):
    critic_lr: Positive = 1e-3
    actor_lr: Positive = 3e-4
    alpha_lr: Positive = 1e-3
    """The learning rate of the entropy's weight."""


class SAC(BaseAgent):
    """An actor-critic that is rewarded for its actor's entropy as well."""

    options_class = SACOptions
    options: SACOptions

    def __init__(self, task: Task, **options: Any) -> None:
        super().__init__(task, **options)
        self.core = SoftActorCritic(self, self.options)
        self.refresh_policy()

    def learn(self, steps: TensorDict) -> dict[str, Tensor]:
        batch, core = self.transitions(steps), self.core
        with torch.no_grad():
            next_action, log_density = core.sample(batch.next_observation, count=1)
            target = core.td_target(batch, next_action, log_density, with_entropy=True)
        q = core.critic.network.q(batch.observation, batch.action)
        td_loss = core.td_loss(q, target)
        core.critic.minimise(batch.average(td_loss).sum())

        actor_metrics = core.improve_actor(core.actor_loss(batch))
        return batch.critic_metrics(q, target, td_loss) | actor_metrics

    def policy_layers(self) -> Sequence[Layer]:
        return self.core.policy_layers()

    def explorer(self) -> Policy:
        return self.core.explorer(self.policy)

    def rows_per_state(self) -> int:
        return 16


class SoftActorCritic(Stateful):
    """Twin critics, a tanh-Gaussian actor and a learned weight on its entropy, alpha."""

    STATE = ("critic", "actor", "actor_optimizer", "alpha")

    def __init__(self, agent: BaseAgent, options: SACOptions, *, orthogonal: bool = False) -> None:
        self.head, self.random = agent.policy.actions, agent.random
        twins = agent.network(1, members=2, takes_action=True)
        if orthogonal:
            twins.initialise_orthogonal(self.random.weight_generator)
        self.critic = Learner(twins, options.critic_lr, options.polyak_rate)
        self.actor = agent.network(self.head.distribution_size)
        self.actor_optimizer = Adam(self.actor.flat, options.actor_lr)
        self.alpha = Multiplier(options.alpha_lr, self.random.device)
        self._explorer: Policy | None = None

    def sample(self, observation: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """Return [count, B, size] actions from the actor, and their [count, B] log-densities."""
        noise = self.random.normal(count, len(observation), self.head.size)
        return self.head.sample(self.actor.at(observation), noise)

    @torch.no_grad()
    def td_target(
        self, batch: Transitions, next_actions: Tensor, log_density: Tensor, *, with_entropy: bool
    ) -> Tensor:
        """Return r + gamma * min Qt(s', a'), for the best of the [K, B, size] next actions."""
        next_q = self.critic.target.q(batch.next_observation, next_actions).amin(dim=0)
        next_value, best = next_q.max(dim=0, keepdim=True)
        if with_entropy:
            next_value = next_value - self.alpha.value * log_density.gather(0, best)
        return batch.target(next_value.squeeze(0))

    def td_loss(self, q: Tensor, target: Tensor) -> Tensor:
        return (q - target).square()

    def actor_loss(self, batch: Transitions, *, clone: bool = False, reach: float = 1.0) -> Loss:
        """Return alpha * log pi(b|s) - min Q(s, b).

        Args:
            clone: Whether log pi(a|s) replaces Q.
            reach: Below 1, the actor's mean is tethered to the data's actions.
        """
        outputs = self.actor.at(batch.observation)
        action, log_density = self.head.sample(outputs, self.random.normal(*batch.action.shape))
        if clone:
            loss = -self.head.log_prob(outputs, batch.action).mean()
        else:
            q = self.critic.network.q(batch.observation, action, frozen=True).min(dim=0).values
            centre = self.head.choose(outputs[:, : self.head.size])
            loss = tethered_loss(q, action, batch.action, reach, centre)
        entropy = -log_density.mean()
        return Loss(loss - self.alpha.value * entropy, {"entropy": entropy})

    def improve_actor(self, loss: Loss) -> dict[str, Tensor]:
        """Step the actor, and move alpha so that the entropy approaches minus the action's size."""
        metrics = {"actor_loss": loss.total, "alpha": self.alpha.value, **loss.metrics}
        self.actor_optimizer.minimise(loss.total)
        if "entropy" in metrics:
            self.alpha.step(metrics["entropy"].detach() + self.head.size)
        return metrics

    def policy_layers(self) -> Sequence[Layer]:
        """Return the actor with only its means as outputs."""
        return self.actor.policy_layers(self.head.size)

    def explorer(self, policy: Policy) -> Policy:
        """Return a policy that samples from the actor. Each call refreshes the same one."""
        self._explorer = self._explorer or SamplingPolicy(policy)
        self._explorer.load_layers(self.actor.policy_layers())
        return self._explorer
