"""Soft actor-critic, for continuous actions."""

from collections.abc import Sequence

import torch
from torch import Tensor

from rbtool.agents.critic import Critic, score_actions
from rbtool.agents.gaussian import SquashedGaussian
from rbtool.agents.loss import Loss
from rbtool.agents.mlp import MLP, Layer
from rbtool.agents.optimizer import Adam, Multiplier
from rbtool.agents.policy import Policy
from rbtool.agents.randomness import Randomness
from rbtool.agents.transitions import Transitions


class SoftActorCritic:
    """Twin critics, a tanh-Gaussian actor and a learned entropy weight, alpha."""

    def __init__(
        self,
        policy: Policy,
        dtype: torch.dtype,
        random: Randomness,
        *,
        actor_lr: float,
        critic_lr: float,
        alpha_lr: float,
        polyak_rate: float,
        backup_samples: int,
        entropy_backup: bool,
    ) -> None:
        features, hidden, dimensions = policy.encoder.size, policy.hidden_sizes, policy.actions.size
        twins = MLP((features + dimensions, *hidden, 1), 2, dtype, random)
        self.critic = Critic(twins, critic_lr, polyak_rate)
        self.actor = MLP((features, *hidden, 2 * dimensions), 1, dtype, random)
        self.actor_optimizer = Adam(self.actor.flat, actor_lr)
        self.alpha = Multiplier(alpha_lr, random.device)
        self.dimensions = dimensions
        self.backup_samples = backup_samples
        self.entropy_backup = entropy_backup
        self.random = random

    def distribution(self, observation: Tensor) -> SquashedGaussian:
        return SquashedGaussian.from_outputs(self.actor(observation).squeeze(0))

    def sample(self, observation: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """[count, B, dimensions] actions from the actor, and their [count, B] log-densities."""
        noise = self.random.normal(count, len(observation), self.dimensions)
        return self.distribution(observation).sample(noise)

    def q(self, observation: Tensor, actions: Tensor, *, frozen: bool = False) -> Tensor:
        """[2, K, B], for K actions in each state."""
        return score_actions(self.critic.network, observation, actions, frozen=frozen)

    @torch.no_grad()
    def td_target(self, batch: Transitions, next_actions: Tensor, log_density: Tensor) -> Tensor:
        """r + gamma * min Qt(s', a'), for the best of the first `backup_samples` next actions."""
        count = self.backup_samples
        next_q = score_actions(self.critic.target, batch.next_observation, next_actions[:count])
        next_value, best = next_q.amin(dim=0).max(dim=0, keepdim=True)
        if self.entropy_backup:
            next_value = next_value - self.alpha.value * log_density.gather(0, best)
        return torch.addcmul(batch.reward, batch.discount, next_value.squeeze(0))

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
        *hidden, (weight, bias) = self.actor.layers[0]
        return [*hidden, (weight[: self.dimensions], bias[: self.dimensions])]
