"""Conservative Q-learning, CQL(H), for discrete and continuous actions."""

from collections.abc import Callable, Sequence
from typing import ClassVar, Literal

from gymnasium import spaces
from tensordict import TensorDict
from torch import Tensor

from rbtool.agents.action_values import (
    ActionValues,
    discrete_values,
    exact_values,
    sampled_values,
)
from rbtool.agents.base import BaseAgent
from rbtool.agents.cql_defaults import CONTINUOUS_ONLY, DISCRETE_ONLY, with_defaults
from rbtool.agents.discrete_gradient import discrete_gradient
from rbtool.agents.double_q import DoubleQ
from rbtool.agents.loss import Loss
from rbtool.agents.mlp import Layer
from rbtool.agents.optimizer import Multiplier
from rbtool.agents.policy import Policy
from rbtool.agents.settings import RewardScale, checked_settings
from rbtool.agents.soft_actor_critic import SoftActorCritic
from rbtool.agents.task import Task
from rbtool.agents.transitions import Transitions
from rbtool.errors import InputError


class CQL(BaseAgent):
    """Double Q-learning or soft actor-critic, plus a penalty on actions that the data lacks.

    None stands for the default of the kind of action space; `settings` holds what was chosen.
    A subclass may override `penalty`, `critic_loss` and `actor_loss`. docs/cql.md has the
    equations and every option.
    """

    acts_in: ClassVar[tuple[type, ...]] = (spaces.Box, spaces.Discrete)

    def __init__(
        self,
        task: Task,
        *,
        hidden_sizes: Sequence[int] | None = None,
        gamma: float = 0.99,
        actor_lr: float | None = None,
        critic_lr: float | None = None,
        alpha_lr: float | None = None,
        polyak_rate: float = 0.005,
        conservative_weight: float | None = None,
        temperature: float = 1.0,
        lagrange_threshold: float | None = None,
        reward_scale: RewardScale = "auto",
        reward_shift: float = 0.0,
        huber_delta: float | None = None,
        action_samples: int | None = None,
        max_q_backup: bool | None = None,
        entropy_backup: bool | None = None,
        bc_warmup_steps: int | None = None,
        orthogonal_init: bool | None = None,
        penalty_gradient: Literal["sampled", "exact"] | None = None,
    ) -> None:
        discrete = isinstance(task.action_space, spaces.Discrete)
        options = with_defaults(
            locals(),
            discrete=discrete,
            custom_penalty=not _is_stock(self.penalty),
            online=task.from_scratch,
        )
        samples = checked_settings(task, options).get("action_samples")
        super().__init__(task, options, rows_per_state=6 * samples + 30 if samples else 5)
        self.settings = dict.fromkeys(CONTINUOUS_ONLY | DISCRETE_ONLY) | self.settings
        self.core = self._double_q() if discrete else self._soft_actor_critic()
        self.lagrange = None
        if lagrange_threshold is not None:
            self.lagrange = Multiplier(self.settings["critic_lr"], task.device)
        self.refresh_policy()

    def learn(self, steps: TensorDict) -> dict[str, Tensor]:
        transitions = self.transitions(steps)
        metrics = self._improve_critic(transitions)
        if self.lagrange is not None:
            metrics["lagrange"] = self.lagrange.value
            self._step_lagrange(self.lagrange, transitions, metrics)
        if isinstance(self.core, SoftActorCritic):
            metrics |= self.core.improve_actor(self.actor_loss(transitions))
        return metrics

    def critic_loss(self, batch: Transitions) -> Loss:
        """The sum over critics of TD loss + w * gap. Metrics are means over the critics."""
        sampled = self.settings["penalty_gradient"] == "sampled" and _is_stock(self.penalty)
        values = self.action_values(batch, sampled_gradient=sampled)
        td_loss = self.core.td_loss(values.data, values.target)
        gap = self.penalty(batch, values)
        excess = gap if self.lagrange is None else gap - self.settings["lagrange_threshold"]
        total = batch.average(td_loss + self._penalty_weight() * excess).sum()
        metrics = batch.critic_metrics(values.data, values.target, td_loss)
        return Loss(total, metrics | {"penalty": batch.metric(gap)})

    def penalty(self, batch: Transitions, values: ActionValues) -> Tensor:
        """[critics, B] gaps: T * logsumexp(Q / T - log density) - Q(s, a)."""
        temperature: float = self.settings["temperature"]
        scores = values.candidates / temperature - values.log_density
        return temperature * scores.logsumexp(dim=1) - values.data

    def actor_loss(self, batch: Transitions) -> Loss:
        """alpha * log pi(b|s) - min Q(s, b). Only continuous actions have an actor."""
        if not isinstance(self.core, SoftActorCritic):
            raise InputError("CQL has no actor for discrete actions, and so no actor_loss.")
        return self.core.actor_loss(batch, clone=self.updates < self.settings["bc_warmup_steps"])

    def action_values(self, batch: Transitions, *, sampled_gradient: bool = False) -> ActionValues:
        """What `critic_loss` is made from. `sampled_gradient` suits only CQL's own penalty."""
        if isinstance(self.core, DoubleQ):
            return discrete_values(self.core, batch)
        samples, floor = self.settings["action_samples"], self.candidate_floor(batch)
        if sampled_gradient:
            return sampled_values(self.core, batch, samples, floor, self.settings["temperature"])
        return exact_values(self.core, batch, samples, floor)

    def candidate_floor(self, batch: Transitions) -> Tensor | None:
        """[K, B]: the least value that each sampled action counts as in the penalty."""
        return None

    def graph_phase(self) -> bool:
        return self.updates < (self.settings["bc_warmup_steps"] or 0)

    def policy_layers(self) -> Sequence[Layer]:
        return self.core.policy_layers()

    def explorer(self) -> Policy | None:
        return self.core.explorer(self.policy) if isinstance(self.core, SoftActorCritic) else None

    def _improve_critic(self, batch: Transitions) -> dict[str, Tensor]:
        # The closed form stands for all of these, so autograd takes over if any is replaced.
        parts = self.critic_loss, self.penalty, self.action_values, self.core.q, self.core.td_loss
        is_plain = batch.mask is None and not self.policy.encoder.vision.images
        if isinstance(self.core, DoubleQ) and is_plain and _is_stock(*parts):
            weight, temperature = self._penalty_weight(), self.settings["temperature"]
            gradient, metrics = discrete_gradient(self.core, batch, weight, temperature)
            self.core.critic.step(gradient)
            return metrics
        loss = self.critic_loss(batch)
        self.core.critic.minimise(loss.total)
        return dict(loss.metrics)

    def _penalty_weight(self) -> float | Tensor:
        weight: float = self.settings["conservative_weight"]
        return weight if self.lagrange is None else weight * self.lagrange.value

    def _step_lagrange(
        self, lagrange: Multiplier, batch: Transitions, metrics: dict[str, Tensor]
    ) -> None:
        """Descend -k * w * (gap - threshold), so that k rises while the gap is too large."""
        if "penalty" not in metrics:
            raise InputError("lagrange_threshold needs a critic_loss with a 'penalty' metric.")
        # A batch has as much say as in the critic loss: none, if it has no usable row.
        excess = (
            metrics["penalty"].detach() - self.settings["lagrange_threshold"]
        ) * batch.weight.sum()
        lagrange.step(-self._penalty_weight() * excess)

    def _double_q(self) -> DoubleQ:
        if not _is_stock(self.actor_loss):
            raise InputError(
                f"{type(self).__name__} overrides actor_loss, but CQL has no actor for discrete "
                "actions. Override critic_loss or penalty instead."
            )
        return DoubleQ(self)

    def _soft_actor_critic(self) -> SoftActorCritic:
        settings = self.settings
        samples = settings["action_samples"] if settings["max_q_backup"] else 1
        return SoftActorCritic(
            self, backup_samples=samples, entropy_backup=settings["entropy_backup"]
        )


_STOCK_METHODS = frozenset(filter(callable, [*vars(CQL).values(), *vars(DoubleQ).values()]))


def _is_stock(*methods: Callable[..., object]) -> bool:
    """Whether neither a subclass nor an assignment has replaced any of these bound methods."""
    return all(getattr(method, "__func__", None) in _STOCK_METHODS for method in methods)
