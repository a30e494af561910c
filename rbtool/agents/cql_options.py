"""CQL's options, and their defaults, which depend on the kind of action and on the mode."""

from dataclasses import dataclass
from typing import Any, Literal

from rbtool.agents.base import AveragingOptions, PositiveFraction
from rbtool.agents.dqn import DQNOptions
from rbtool.agents.sac import SoftOptions
from rbtool.errors import InputError
from rbtool.models.heads import DiscreteHead, action_head
from rbtool.models.networks import HiddenSizes
from rbtool.models.signature import Task
from rbtool.options import Count, CountOrZero, Finite, Positive, PositiveOrZero

BY_TASK: Any = None
"""The default of an option whose value depends on the task, as the tables below say."""


@dataclass(frozen=True, kw_only=True)
class CQLOptions(DQNOptions, SoftOptions, AveragingOptions):
    hidden_sizes: HiddenSizes = BY_TASK
    average_steps: Count = BY_TASK
    polyak_rate: PositiveFraction = BY_TASK
    critic_lr: Positive = BY_TASK
    """The learning rate of the critics, and of the Lagrange multiplier."""
    conservative_weight: PositiveOrZero = BY_TASK
    """The penalty's weight, w."""
    reach: PositiveFraction = BY_TASK
    """How far the policy may go from the data's behaviour. With 1, only the penalty holds it."""
    temperature: Positive = 1.0
    lagrange_threshold: Finite | None = None
    """If this is set, a learned multiplier on the penalty rises while the gap is above it."""

    # This applies only to a Discrete action.
    huber_delta: Positive = BY_TASK

    # These apply only to continuous and mixed actions, which have an actor.
    actor_lr: Positive = BY_TASK
    alpha_lr: Positive = BY_TASK
    action_samples: Count = BY_TASK
    """The number of candidates from each of the three distributions."""
    max_q_backup: bool = BY_TASK
    """Whether the TD target takes the best of `action_samples` next actions."""
    entropy_backup: bool = BY_TASK
    """Whether the TD target has SAC's entropy bonus."""
    bc_warmup_steps: CountOrZero = BY_TASK
    """The number of updates for which the actor clones the data."""
    orthogonal_init: bool = BY_TASK
    """Whether the critics start with orthogonal weights."""
    penalty_gradient: Literal["sampled", "exact"] = BY_TASK
    """Whether the gradient goes through a few of the candidates, or through all of them."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.lagrange_threshold is not None and self.conservative_weight == 0:
            raise InputError(
                "lagrange_threshold has no effect with conservative_weight=0. Leave one out."
            )


_DISCRETE_DEFAULTS: dict[str, Any] = {
    "hidden_sizes": (128, 128),
    "average_steps": 1000,
    "critic_lr": 1e-3,
    "polyak_rate": 0.02,
    "conservative_weight": 1.0,
    "reach": 0.5,
    "huber_delta": 100.0,
}
_CONTINUOUS_DEFAULTS: dict[str, Any] = {
    "hidden_sizes": (128, 128),
    "average_steps": 1000,
    "critic_lr": 5e-3,
    "polyak_rate": 0.05,
    "conservative_weight": 0.2,
    "reach": 0.5,
    "actor_lr": 2e-3,
    "alpha_lr": 3e-3,
    "action_samples": 2,
    "max_q_backup": False,
    "entropy_backup": False,
    "bc_warmup_steps": 0,
    "orthogonal_init": False,
    "penalty_gradient": "sampled",
}
# From scratch there is no behaviour to stay near, and fresh data corrects wrong values.
_ONLINE: dict[str, Any] = {
    "average_steps": 1,
    "critic_lr": 1e-3,
    "polyak_rate": 0.005,
    "reach": 1.0,
}
_ONLINE_DISCRETE_DEFAULTS: dict[str, Any] = {
    **_DISCRETE_DEFAULTS,
    **_ONLINE,
    "conservative_weight": 2.0,
}
_ONLINE_CONTINUOUS_DEFAULTS: dict[str, Any] = {
    **_CONTINUOUS_DEFAULTS,
    **_ONLINE,
    "hidden_sizes": (256, 256),
    "conservative_weight": 0.1,
    "actor_lr": 3e-4,
    "action_samples": 10,
}
_ENTROPY_OPTIONS = ("alpha_lr", "entropy_backup")


def defaults_for(task: Task, given: CQLOptions) -> dict[str, Any]:
    """Return a value for each option that was left to the task. Refuse any that cannot apply."""
    head = action_head(task.action_space)
    if isinstance(head, DiscreteHead):
        defaults = _ONLINE_DISCRETE_DEFAULTS if task.from_scratch else _DISCRETE_DEFAULTS
    else:
        defaults = _ONLINE_CONTINUOUS_DEFAULTS if task.from_scratch else _CONTINUOUS_DEFAULTS
    if not head.amount_count:
        defaults = {name: one for name, one in defaults.items() if name not in _ENTROPY_OPTIONS}
    for name in _DISCRETE_DEFAULTS | _CONTINUOUS_DEFAULTS:
        if name not in defaults and getattr(given, name) is not None:
            theirs = "discrete" if name in _DISCRETE_DEFAULTS else "continuous"
            ours = (
                "discrete" if theirs == "continuous" else "mixed" if head.choices else "continuous"
            )
            raise InputError(
                f"{name} applies only to {theirs} actions, and these are {ours}. Leave it out."
            )
    return {name: value for name, value in defaults.items() if getattr(given, name) is None}
