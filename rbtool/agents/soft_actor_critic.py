"""Soft actor-critic, for continuous actions."""

from collections.abc import Sequence

import torch
from torch import Tensor

from rbtool.agents.base import BaseAgent
from rbtool.agents.explorer import Explorer
from rbtool.agents.gaussian import SquashedGaussian
from rbtool.agents.learner import Learner
from rbtool.agents.loss import Loss
from rbtool.agents.mlp import Layer
from rbtool.agents.optimizer import Adam, Multiplier
from rbtool.agents.policy import Policy
from rbtool.agents.state import Stateful
from rbtool.agents.transitions import Transitions


class SoftActorCritic(Stateful):
    """Twin critics, a tanh-Gaussian actor and a learned entropy weight, alpha."""

    STATE = ("critic", "actor", "actor_optimizer", "alpha")

    def __init__(self, agent: BaseAgent, *, backup_samples: int, entropy_backup: bool) -> None:
        settings, self.dimensions = agent.settings, agent.policy.actions.size
        twins = agent.network(1, members=2, takes_action=True)
        if settings.get("orthogonal_init"):
            twins.make_orthogonal(agent.random)
        self.critic = Learner(twins, settings["critic_lr"], settings["polyak_rate"])
        self.actor = agent.network(2 * self.dimensions)
        self.actor_optimizer = Adam(self.actor.flat, settings["actor_lr"])
        self.alpha = Multiplier(settings["alpha_lr"], agent.random.device)
        self.backup_samples = backup_samples
        self.entropy_backup = entropy_backup
        self.random = agent.random
        self._explorer: Explorer | None = None

    def distribution(self, observation: Tensor) -> SquashedGaussian:
        return SquashedGaussian.from_outputs(self.actor.at(observation).squeeze(0))

    def sample(self, observation: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """[count, B, dimensions] actions from the actor, and their [count, B] log-densities."""
        noise = self.random.normal(count, len(observation), self.dimensions)
        return self.distribution(observation).sample(noise)

    def q(self, observation: Tensor, actions: Tensor, *, frozen: bool = False) -> Tensor:
        """[2, K, B], for K actions in each state."""
        return self.critic.network.q(observation, actions, frozen=frozen)

    @torch.no_grad()
    def td_target(self, batch: Transitions, next_actions: Tensor, log_density: Tensor) -> Tensor:
        """r + gamma * min Qt(s', a'), for the best of the first `backup_samples` next actions."""
        count = self.backup_samples
        next_q = self.critic.target.q(batch.next_observation, next_actions[:count])
        next_value, best = next_q.amin(dim=0).max(dim=0, keepdim=True)
        if self.entropy_backup:
            next_value = next_value - self.alpha.value * log_density.gather(0, best)
        return batch.target(next_value.squeeze(0))

    def td_loss(self, q: Tensor, target: Tensor) -> Tensor:
        return (q - target).square()

    def actor_loss(self, batch: Transitions, *, clone: bool) -> Loss:
        """alpha * log pi(b|s) - min Q(s, b). To `clone`, log pi(a|s) takes the place of Q."""
        pi = self.distribution(batch.observation)
        actions, log_density = pi.sample(self.random.normal(1, *batch.action.shape))
        if clone:
            gain = pi.log_prob(batch.action)
        else:
            gain = self.q(batch.observation, actions, frozen=True).min(dim=0).values
        entropy = -log_density.mean()
        total = -self.alpha.value * entropy - gain.mean()
        return Loss(total, {"entropy": entropy})

    def improve_actor(self, loss: Loss) -> dict[str, Tensor]:
        """Step the actor, and move alpha so that the entropy approaches -dimensions."""
        metrics = {"actor_loss": loss.total, "alpha": self.alpha.value, **loss.metrics}
        self.actor_optimizer.minimise(loss.total)
        if "entropy" in metrics:
            self.alpha.step(metrics["entropy"].detach() + self.dimensions)
        return metrics

    def policy_layers(self) -> Sequence[Layer]:
        """The actor without its log-std outputs."""
        return self.actor.policy_layers(self.dimensions)

    def explorer(self, policy: Policy) -> Explorer:
        self._explorer = self._explorer or Explorer(policy)
        self._explorer.load_layers(self.actor.policy_layers())
        return self._explorer
