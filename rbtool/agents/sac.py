"""Soft actor-critic (Haarnoja et al., 2018), for learning online.

    y      = r + gamma * (min Qt(s', a') - alpha * log pi(a'|s')),   a' ~ pi(s')
    critic = (Q(s, a) - y)^2
    actor  = alpha * log pi(b|s) - min Q(s, b),   b ~ pi(s)
    alpha  = log alpha * (entropy - target entropy)

With continuous actions, a' and b are drawn, and the target entropy is minus the action's size.

With discrete ones (Christodoulou, 2019), a critic gives every action's value. Both expectations are
then exact sums over pi, and the target entropy is `entropy_share` * log(number of actions). That
paper's share is 0.98, and the default is lower. The sums and that number cover only the actions
that a mask allows.

Both papers halve the critic's loss, and state alpha's loss for alpha and not for its logarithm.
`SoftActorCritic` holds the networks and these formulas, which CQL and EDAC build on too.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from gymnasium import spaces
from tensordict import TensorDict
from torch import Tensor

from rbtool.agents.base import AgentOptions, BaseAgent, CriticOptions, Loss
from rbtool.agents.tether import tethered_loss
from rbtool.agents.transitions import Transitions
from rbtool.errors import InputError
from rbtool.models.heads import DiscreteHead
from rbtool.models.networks import Layer, Network
from rbtool.models.optimizers import Adam, Learner, Multiplier
from rbtool.models.policy import Policy
from rbtool.models.sampling_policy import SamplingPolicy
from rbtool.models.signature import Task
from rbtool.models.state import Stateful
from rbtool.options import Fraction, Positive

# The paper's 0.98 is so near a uniform choice that alpha, and Q with it, can grow without end.
_ENTROPY_SHARE = 0.8
# An infinite logit would give NaN in 0 * log 0, and where a terminal state allows no action.
_RULED_OUT = -1e9


@dataclass(frozen=True, kw_only=True)
class SoftOptions(CriticOptions):
    critic_lr: Positive = 1e-3
    actor_lr: Positive = 3e-4
    alpha_lr: Positive = 1e-3
    """The learning rate of the entropy's weight."""


@dataclass(frozen=True, kw_only=True)
class SACOptions(SoftOptions):
    entropy_share: Fraction | None = None
    """The entropy that a discrete actor aims for, as a share of a uniform choice's."""


class SAC(BaseAgent):
    """An actor-critic that is rewarded for its actor's entropy as well."""

    options_class = SACOptions
    options: SACOptions
    acts_in = (spaces.Box, spaces.Discrete)

    def __init__(self, task: Task, **options: Any) -> None:
        super().__init__(task, **options)
        is_discrete = isinstance(self.policy.actions, DiscreteHead)
        self.core = (DiscreteActorCritic if is_discrete else SoftActorCritic)(self, self.options)
        self.refresh_policy()

    def learn(self, steps: TensorDict) -> dict[str, Tensor]:
        batch, core = self.transitions(steps), self.core
        target = core.soft_target(batch)
        q = core.values(batch.observation, batch.action)
        td_loss = core.td_loss(q, target)
        core.critic.minimise(batch.average(td_loss).sum())

        if isinstance(core, DiscreteActorCritic):
            actor_loss = core.expected_loss(batch, self.options.entropy_share or 0.0)
        else:
            actor_loss = core.actor_loss(batch)
        return batch.critic_metrics(q, target, td_loss) | core.improve_actor(actor_loss)

    def policy_layers(self) -> Sequence[Layer]:
        return self.core.policy_layers()

    def explorer(self) -> Policy:
        return self.core.explorer(self.policy)

    def values_of(self, steps: TensorDict) -> Tensor:
        return self.core.values(*self.encoded(steps)).mean(dim=0)

    def draw_actions(self, steps: TensorDict) -> Any:
        return self.core.draw_actions(self.policy, steps)

    def rows_per_state(self) -> int:
        return 16

    def _options_for(self, task: Task, given: SACOptions) -> AgentOptions:
        is_discrete = isinstance(task.action_space, spaces.Discrete)
        if is_discrete and given.entropy_share is None:
            given = replace(given, entropy_share=_ENTROPY_SHARE)
        elif not is_discrete and given.entropy_share is not None:
            raise InputError(
                "entropy_share applies only to discrete actions, and these are continuous. "
                "Leave it out."
            )
        return super()._options_for(task, given)


class SoftActorCritic(Stateful):
    """Two or more critics, a tanh-Gaussian actor and a learned weight on its entropy, alpha."""

    STATE = ("critic", "actor", "actor_optimizer", "alpha")

    def __init__(
        self, agent: BaseAgent, options: SoftOptions, *, critics: int = 2, orthogonal: bool = False
    ) -> None:
        self.head, self.random = agent.policy.actions, agent.random
        ensemble = self._new_critics(agent, critics)
        if orthogonal:
            ensemble.initialise_orthogonal(self.random.weight_generator)
        self.critic = Learner(ensemble, options.critic_lr, options.polyak_rate)
        self.actor = agent.network(self.head.distribution_size)
        self.actor_optimizer = Adam(self.actor.flat, options.actor_lr)
        self.alpha = Multiplier(options.alpha_lr, self.random.device)
        self._explorer: Policy | None = None

    def sample(self, observation: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """Return [count, B, size] actions from the actor, and their [count, B] log-densities."""
        noise = self.random.normal(count, len(observation), self.head.size)
        return self.head.sample(self.actor.at(observation), noise)

    def values(self, observation: Tensor, action: Tensor) -> Tensor:
        """Return each critic's Q(s, a) of these encoded actions, as [critics, B]."""
        return self.critic.network.q(observation, action)

    @torch.no_grad()
    def soft_target(self, batch: Transitions) -> Tensor:
        """Return SAC's own y, which has the entropy's bonus."""
        next_action, log_density = self.sample(batch.next_observation, count=1)
        return self.td_target(batch, next_action, log_density, with_entropy=True)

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
        """Step the actor, and move alpha so that the entropy approaches its target."""
        metrics = {"actor_loss": loss.total, "alpha": self.alpha.value, **loss.metrics}
        self.actor_optimizer.minimise(loss.total)
        if "entropy" in metrics:
            wanted = metrics.get("target_entropy", -self.head.size)
            self.alpha.step(metrics["entropy"].detach() - wanted)
        return metrics

    def policy_layers(self) -> Sequence[Layer]:
        """Return the actor with only its means as outputs."""
        return self.actor.policy_layers(self.head.size)

    def explorer(self, policy: Policy) -> Policy:
        """Return a policy that samples from the actor. Each call refreshes the same one."""
        self._explorer = self._explorer or SamplingPolicy(policy)
        self._explorer.load_layers(self.actor.policy_layers())
        return self._explorer

    def draw_actions(self, policy: Policy, steps: TensorDict) -> Any:
        """Sample around the policy, which may be an average, with the actor's own deviations."""
        signature, size = policy.signature, self.head.size
        leaves = signature.leaves_in(steps)
        centres = policy.run_network(leaves)
        outputs = torch.cat([centres, self.actor.at(signature.encoder(leaves))[:, size:]], dim=1)
        drawn, _ = self.head.sample(outputs, torch.randn_like(centres), signature.mask_in(steps))
        return self.head.decode(drawn)

    def _new_critics(self, agent: BaseAgent, count: int) -> Network:
        return agent.network(1, members=count, takes_action=True)


class DiscreteActorCritic(SoftActorCritic):
    """Soft actor-critic with a softmax for its actor, and critics that value every action."""

    def values(self, observation: Tensor, action: Tensor) -> Tensor:
        return (self.critic.network.at(observation) * self.head.features(action)).sum(dim=-1)

    @torch.no_grad()
    def soft_target(self, batch: Transitions) -> Tensor:
        chances, entropy = self._chances(batch.next_observation, batch.next_mask)
        next_q = self.critic.target.at(batch.next_observation).amin(dim=0)
        return batch.target((chances * next_q).sum(dim=1) + self.alpha.value * entropy)

    def expected_loss(self, batch: Transitions, entropy_share: float) -> Loss:
        """Return the actor's loss, as a sum over its actions in place of a draw."""
        with torch.no_grad():
            q = self.critic.network.at(batch.observation).amin(dim=0)
        chances, entropy = self._chances(batch.observation, batch.mask)
        loss = -((chances * q).sum(dim=1) + self.alpha.value * entropy).mean()
        allowed = torch.ones_like(q) if batch.mask is None else batch.mask.float()
        wanted = entropy_share * allowed.sum(dim=1).log().mean()
        return Loss(loss, {"entropy": entropy.mean(), "target_entropy": wanted})

    def _chances(self, observation: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return pi as [B, actions], and its [B] entropies."""
        logits = self.actor.at(observation)
        if mask is not None:
            logits = logits.where(mask, _RULED_OUT)
        log_chances = logits.log_softmax(dim=1)
        chances = log_chances.exp()
        return chances, -(chances * log_chances).sum(dim=1)

    def _new_critics(self, agent: BaseAgent, count: int) -> Network:
        return agent.network(self.head.size, members=count)
