"""EDAC (An et al., 2021): soft actor-critic with N critics, whose slopes are made to differ.

    y         = r + gamma * (min_i Qt_i(s', a') - alpha * log pi(a'|s')),   a' ~ pi(s')
    diversity = sum over i != j of cos(dQ_i/da, dQ_j/da), over N - 1, at the stored action
    critics   = sum_i (Q_i(s, a) - y)^2 + diversity_weight * diversity
    actor     = alpha * log pi(b|s) - min_i Q_i(s, b),   b ~ pi(s)

Critics that slope in different directions disagree just beside the data, so their minimum falls
there. The paper's eta is `diversity_weight`, and with 0 this is its SAC-N. An action of one value
has cosines of 1 or -1 alone, which have no gradient, so there it is SAC-N in any case.

It departs from the paper in two ways. By default `tether` holds the actor near the data, since the
minimum alone takes far more critics and updates to do that; `reach=1` lets go. And the critics
start as any other network does.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import torch
from tensordict import TensorDict
from torch import Tensor
from torch.nn import functional

from rbtool.agents.base import AveragingOptions, BaseAgent, PositiveFraction
from rbtool.agents.sac import SoftActorCritic, SoftOptions
from rbtool.agents.transitions import Transitions
from rbtool.models.networks import HiddenSizes, Layer, require_memory
from rbtool.models.policy import Policy
from rbtool.models.signature import Task
from rbtool.options import Positive, PositiveOrZero, Range

# A critic has its weights, their gradient, two Adam moments and a target.
_COPIES_OF_A_CRITIC = 5


@dataclass(frozen=True, kw_only=True)
class EDACOptions(SoftOptions, AveragingOptions):
    hidden_sizes: HiddenSizes = (128, 128)
    critic_lr: Positive = 5e-3
    polyak_rate: PositiveFraction = 0.05
    actor_lr: Positive = 2e-3
    alpha_lr: Positive = 3e-3
    critics: Annotated[int, Range(2, 10_000)] = 5
    """The number of critics, N."""
    diversity_weight: PositiveOrZero = 1.0
    reach: PositiveFraction = 0.5
    """How far the actor may go among the data's actions. With 1, only the critics hold it."""


class EDAC(BaseAgent):
    """Trusts the lowest of many critics, which agree on the data and on little else."""

    options_class = EDACOptions
    options: EDACOptions

    def __init__(self, task: Task, **options: Any) -> None:
        super().__init__(task, **options)
        copies = _COPIES_OF_A_CRITIC * (self.options.critics + 1)
        require_memory(self.policy.signature, self.options.hidden_sizes, task.device, copies)
        self.core = SoftActorCritic(self, self.options, critics=self.options.critics)
        self.refresh_policy()

    def learn(self, steps: TensorDict) -> dict[str, Tensor]:
        batch, core, options = self.transitions(steps), self.core, self.options
        target = core.soft_target(batch)
        q, slopes = self._q_and_slopes(batch)
        td_loss, diversity = core.td_loss(q, target), alignment(slopes)
        total = td_loss.sum(dim=0) + options.diversity_weight * diversity
        core.critic.minimise(batch.average(total))

        metrics = batch.critic_metrics(q, target, td_loss) | {"diversity": batch.metric(diversity)}
        return metrics | core.improve_actor(core.actor_loss(batch, reach=options.reach))

    def policy_layers(self) -> Sequence[Layer]:
        return self.core.policy_layers()

    def explorer(self) -> Policy:
        return self.core.explorer(self.policy)

    def values_of(self, steps: TensorDict) -> Tensor:
        return self.core.values(*self.encoded(steps)).mean(dim=0)

    def draw_actions(self, steps: TensorDict) -> Any:
        return self.core.draw_actions(self.policy, steps)

    def rows_per_state(self) -> int:
        return 9 * self.options.critics + 4

    def _q_and_slopes(self, batch: Transitions) -> tuple[Tensor, Tensor]:
        """Return Q(s, a) as [critics, B], and dQ/da as [critics, B, size], both with gradients."""
        critics = self.core.critic.network
        # Each critic gets its own copy of the action, so that their slopes are not added up.
        actions = batch.action.repeat(critics.members, 1, 1, 1).requires_grad_()
        q = critics.q(batch.observation, actions).squeeze(1)
        is_learned = self.options.diversity_weight > 0
        (slopes,) = torch.autograd.grad(
            q.sum(), actions, retain_graph=True, create_graph=is_learned
        )
        return q, slopes.squeeze(1)


def alignment(slopes: Tensor) -> Tensor:
    """Return the [B] sums of the cosines of all pairs of [N, B, size] slopes, over N - 1."""
    directions = functional.normalize(slopes, dim=-1, eps=1e-10)
    # The square of a sum holds every pair's product, and each term's own square.
    pairs = directions.sum(dim=0).square() - directions.square().sum(dim=0)
    return pairs.sum(dim=-1) / (len(slopes) - 1)
