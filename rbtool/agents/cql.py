"""Conservative Q-learning (Kumar et al., 2020), for every kind of action.

CQL(H) is Double DQN or soft actor-critic, with a penalty on the values of actions that the data
lacks. With the weight w and the temperature T, each critic minimises

    TD loss + w * gap,   gap = T * logsumexp_k(Q(s, a_k) / T - log density(a_k)) - Q(s, a)

The candidates a_k are all the discrete actions, or continuous or mixed ones that are sampled in
equal numbers from the uniform distribution, pi(s) and pi(s').

The penalty alone does not hold a policy to the data, so a `reach` below 1 does. An actor is then
tethered, and a discrete target lets the data's own behaviour choose some next actions.

The file has the agent with its losses, and how the candidates are valued. It ends with two
shortcuts to the gradient, which save time and can be skipped on a first reading.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from tensordict import TensorDict
from torch import Tensor
from torch.nn import functional

from rbtool.agents.base import AgentOptions, BaseAgent, Loss
from rbtool.agents.cql_options import CQLOptions, defaults_for
from rbtool.agents.dqn import DoubleQ, of_stored_action
from rbtool.agents.mixed_actor import MixedActorCritic
from rbtool.agents.sac import SoftActorCritic
from rbtool.agents.transitions import Transitions
from rbtool.errors import InputError
from rbtool.models.heads import ACTION_SPACES, DiscreteHead
from rbtool.models.networks import Layer
from rbtool.models.optimizers import Adam, Multiplier
from rbtool.models.policy import Policy
from rbtool.models.signature import Task
from rbtool.models.state import Stateful

# The number of candidates, for each state and critic, that the sampled gradient goes through.
_GRADIENT_DRAWS = 2


@dataclass(frozen=True)
class ActionValues:
    """The values that the critic's loss compares."""

    data: Tensor
    """Q of the stored actions, [critics, B]."""
    candidates: Tensor
    """Q of every discrete action or of K sampled ones of another kind, [critics, K, B]."""
    log_density: Tensor
    """Each candidate's log-density under the distribution that it came from, [K, B]. For a
    discrete action it is 0, or infinite where a mask rules the action out."""
    target: Tensor
    """The TD target, [B], which has no gradient."""


class CQL(BaseAgent):
    """The CQL agent. A subclass may override `penalty`, `critic_loss` and `actor_loss`."""

    options_class = CQLOptions
    options: CQLOptions
    acts_in: ClassVar[tuple[type, ...]] = ACTION_SPACES

    def __init__(self, task: Task, **options: Any) -> None:
        super().__init__(task, **options)
        self.core: DoubleQ | SoftActorCritic
        if not isinstance(head := self.policy.actions, DiscreteHead):
            core_class = MixedActorCritic if head.choices else SoftActorCritic
            self.core = core_class(self, self.options, orthogonal=self.options.orthogonal_init)
        elif self._overrides("actor_loss"):
            raise InputError(
                f"{type(self).__name__} overrides actor_loss, but CQL has no actor for discrete "
                "actions. Override critic_loss or penalty instead."
            )
        else:
            self.core = DoubleQ(self, self.options)
        self.behaviour = None
        if isinstance(self.core, DoubleQ) and self.options.reach < 1:
            self.behaviour = Behaviour(self)
        self.lagrange = None
        if self.options.lagrange_threshold is not None:
            self.lagrange = Multiplier(self.options.critic_lr, task.device)
        self.refresh_policy()

    def learn(self, steps: TensorDict) -> dict[str, Tensor]:
        batch = self.transitions(steps)
        metrics = self._improve_critic(batch)
        if self.behaviour is not None:
            self.behaviour.learn(batch)
        if self.lagrange is not None:
            metrics["lagrange"] = self.lagrange.value
            self.lagrange.step(self._lagrange_gradient(batch, metrics))
        if isinstance(self.core, SoftActorCritic):
            metrics |= self.core.improve_actor(self.actor_loss(batch))
        return metrics

    def critic_loss(self, batch: Transitions) -> Loss:
        """Return TD loss + w * gap, summed over the critics. The metrics are means over them."""
        is_sampled = self.options.penalty_gradient == "sampled" and not self._overrides("penalty")
        values = self.action_values(batch, sampled_gradient=is_sampled)
        td_loss = self.core.td_loss(values.data, values.target)
        gap = self.penalty(batch, values)
        total = batch.average(td_loss + self._penalty_weight() * self._excess(gap)).sum()
        metrics = batch.critic_metrics(values.data, values.target, td_loss)
        return Loss(total, metrics | {"penalty": batch.metric(gap)})

    def penalty(self, batch: Transitions, values: ActionValues) -> Tensor:
        """Return the [critics, B] gaps: T * logsumexp(Q / T - log density) - Q(s, a)."""
        temperature = self.options.temperature
        scores = values.candidates / temperature - values.log_density
        return temperature * scores.logsumexp(dim=1) - values.data

    def actor_loss(self, batch: Transitions) -> Loss:
        """Return SAC's loss with a tether to the data, or a cloning loss in warm-up."""
        if not isinstance(self.core, SoftActorCritic):
            raise InputError("CQL has no actor for discrete actions, and so no actor_loss.")
        is_warming_up = self.updates < self.options.bc_warmup_steps
        return self.core.actor_loss(batch, clone=is_warming_up, reach=self.options.reach)

    def action_values(self, batch: Transitions, *, sampled_gradient: bool = False) -> ActionValues:
        """Value the stored actions and the candidates.

        Args:
            sampled_gradient: Whether to estimate the gradient of continuous candidates from a few
                of them. That is several times faster, and is right only for CQL's own penalty.
        """
        if isinstance(self.core, DoubleQ):
            return _discrete_values(self.core, batch, self._discrete_target(self.core, batch))
        actions, log_density, target = _propose_candidates(self.core, batch, self.options)
        floor = self.candidate_floor(batch)
        if sampled_gradient:
            data, candidates = _q_with_sampled_gradient(
                self.core, batch, actions, log_density, floor, self.options.temperature
            )
        else:
            stored_and_candidates = torch.cat([batch.action.unsqueeze(0), actions])
            q = self.core.critic.network.q(batch.observation, stored_and_candidates)
            data, candidates = q[:, 0], _at_least(q[:, 1:], floor)
        return ActionValues(data, candidates, log_density, target)

    def candidate_floor(self, batch: Transitions) -> Tensor | None:
        """Return the least value that each continuous candidate counts as, [K, B]. See Cal-QL."""
        return None

    def policy_layers(self) -> Sequence[Layer]:
        return self.core.policy_layers()

    def explorer(self) -> Policy | None:
        return self.core.explorer(self.policy) if isinstance(self.core, SoftActorCritic) else None

    def values_of(self, steps: TensorDict) -> Tensor:
        return self.core.values(*self.encoded(steps)).mean(dim=0)

    def draw_actions(self, steps: TensorDict) -> Any:
        """Sample from the actor. Discrete CQL has none, and takes its best action."""
        if isinstance(self.core, SoftActorCritic):
            return self.core.draw_actions(self.policy, steps)
        signature = self.policy.signature
        return self.policy.act(signature.leaves_in(steps), signature.mask_in(steps))

    def graph_phase(self) -> bool:
        return self.updates < (self.options.bc_warmup_steps or 0)

    def rows_per_state(self) -> int:
        samples = self.options.action_samples
        return 6 * samples + 30 if samples else 5

    def _improve_critic(self, batch: Transitions) -> dict[str, Tensor]:
        critic = self.core.critic
        if isinstance(self.core, DoubleQ) and self._has_closed_form(batch):
            weight, temperature = self._penalty_weight(), self.options.temperature
            target = self._discrete_target(self.core, batch)
            gradient, metrics = _discrete_gradient(self.core, batch, target, weight, temperature)
            critic.optimizer.step(gradient)
            critic.move_target()
            return metrics
        loss = self.critic_loss(batch)
        critic.minimise(loss.total)
        return dict(loss.metrics)

    @torch.no_grad()
    def _discrete_target(self, core: DoubleQ, batch: Transitions) -> Tensor:
        """Return the TD target of a policy that leaves 1 - `reach` of its choices to the data.

        A wholly greedy one could mend any slip later, so that its values would barely tell a good
        action from a poor one, and their errors would decide.
        """
        next_q, greedy = core.look_ahead(batch)
        if self.behaviour is None:
            return batch.target(greedy)
        usual = (self.behaviour.next_chances(batch) * next_q.t()).sum(dim=0)
        return batch.target(usual.lerp(greedy, self.options.reach))

    def _has_closed_form(self, batch: Transitions) -> bool:
        """Return whether `_discrete_gradient` gives the gradient of this agent's `critic_loss`."""
        is_changed = any(map(self._overrides, ("critic_loss", "penalty", "action_values")))
        is_dense = not (self.policy.encoder.vision.images or self.policy.own_encoder)
        return is_dense and not is_changed and batch.mask is None

    def _penalty_weight(self) -> float | Tensor:
        weight = self.options.conservative_weight
        return weight if self.lagrange is None else weight * self.lagrange.value

    def _excess(self, gap: Tensor) -> Tensor:
        """Return how far the gap is above `lagrange_threshold`, or the gap itself without one."""
        threshold = self.options.lagrange_threshold
        return gap if threshold is None else gap - threshold

    def _lagrange_gradient(self, batch: Transitions, metrics: dict[str, Tensor]) -> Tensor:
        """Return the gradient of -k * w * (gap - threshold) at log k, the learned multiplier."""
        if "penalty" not in metrics:
            raise InputError("lagrange_threshold needs a critic_loss with a 'penalty' metric.")
        # A batch has as much say as in the critic's loss, which is none if it has no usable row.
        excess = self._excess(metrics["penalty"].detach()) * batch.weight.sum()
        return -self._penalty_weight() * excess

    def _options_for(self, task: Task, given: CQLOptions) -> AgentOptions:
        chosen = defaults_for(task, given)
        if self._overrides("penalty") and "penalty_gradient" in chosen:
            chosen["penalty_gradient"] = "exact"
        elif self._overrides("penalty") and given.penalty_gradient == "sampled":
            raise InputError(
                "penalty_gradient=sampled is right only for CQL's own penalty, which this "
                "agent overrides. Set it to exact or leave it out."
            )
        return super()._options_for(task, replace(given, **chosen))

    def _overrides(self, method: str) -> bool:
        """Return whether a subclass or an assignment has replaced one of CQL's methods."""
        return getattr(getattr(self, method), "__func__", None) is not _CQL_METHODS[method]


_CQL_METHODS = dict(vars(CQL))


class Behaviour(Stateful):
    """A clone of the data's discrete actions, which gives the chance of each."""

    STATE = ("network", "optimizer")

    def __init__(self, agent: CQL) -> None:
        self.head = agent.policy.actions
        self.network = agent.network(self.head.size)
        self.optimizer = Adam(self.network.flat, agent.options.critic_lr)

    def learn(self, batch: Transitions) -> None:
        logits = self.network.at(batch.observation)
        self.optimizer.minimise(self.head.cloning_loss(logits, batch.action, batch.mask))

    def next_chances(self, batch: Transitions) -> Tensor:
        """Return the [actions, B] chances in s', among the actions that are allowed there."""
        logits = self.network.at(batch.next_observation)
        if batch.next_mask is not None:
            # This is finite, since a terminal state may allow no action at all.
            logits = logits.where(batch.next_mask, torch.finfo(logits.dtype).min)
        return logits.t().contiguous().softmax(dim=0)


def _discrete_values(core: DoubleQ, batch: Transitions, target: Tensor) -> ActionValues:
    q = core.q(batch.observation)
    log_density = q.new_zeros(q.shape[1:])
    if batch.mask is not None:
        log_density = log_density.where(batch.mask.t(), torch.inf)
    return ActionValues(of_stored_action(q, batch), q, log_density, target)


@torch.no_grad()
def _propose_candidates(
    core: SoftActorCritic, batch: Transitions, options: CQLOptions
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the [K, B, size] candidates and their log-densities, and the TD target.

    The target is made here, because it reuses the candidates from pi(s') as its next actions.
    """
    both_states = torch.cat([batch.observation, batch.next_observation])
    actions, log_density = core.sample(both_states, options.action_samples)
    current, following = actions.chunk(2, dim=1)
    log_current, log_following = log_density.chunk(2, dim=1)
    uniform = core.head.nearest(core.random.uniform(*current.shape, low=-1.0))
    log_uniform = torch.full_like(log_current, -core.head.log_volume)

    next_actions = following if options.max_q_backup else following[:1]
    return (
        torch.cat([uniform, current, following]),
        torch.cat([log_uniform, log_current, log_following]),
        core.td_target(batch, next_actions, log_following, with_entropy=options.entropy_backup),
    )


def _q_with_sampled_gradient(
    core: SoftActorCritic,
    batch: Transitions,
    actions: Tensor,
    log_density: Tensor,
    floor: Tensor | None,
    temperature: float,
) -> tuple[Tensor, Tensor]:
    """Return Q of the stored actions and of the candidates, with a cheap gradient for the latter.

    The gradient of a logsumexp is the softmax-weighted mean of its terms' gradients. So the mean
    over a few draws from that softmax estimates it without bias, and the other candidates can
    skip the backward pass.
    """
    critics = core.critic.network
    with torch.no_grad():
        scores = _at_least(critics.q(batch.observation, actions), floor)
        shares = (scores / temperature - log_density).softmax(dim=1)
        states = len(batch.observation)
        offsets = core.random.uniform(critics.members, 1, states)
        drawn = systematic_draws(shares, offsets, _GRADIENT_DRAWS)
        rows = drawn * states + torch.arange(states, device=drawn.device)
        drawn_actions = functional.embedding(rows, actions.flatten(0, 1))
    stored = batch.action.expand(critics.members, 1, -1, -1)
    q = critics.q(batch.observation, torch.cat([stored, drawn_actions], dim=1))
    drawn_floor = None if floor is None else floor.take(rows)
    drawn_q = _at_least(q[:, 1:], drawn_floor).mean(dim=1, keepdim=True)
    # This adds zero to every score, and gives each of them the draws' gradient.
    return q[:, 0], scores + (drawn_q - drawn_q.detach())


def systematic_draws(shares: Tensor, offsets: Tensor, count: int) -> Tensor:
    """Draw [critics, count, B] indices at evenly spaced quantiles of [critics, K, B] shares.

    Args:
        offsets: [critics, 1, B] uniform numbers in [0, 1), which place the first quantile.
    """
    quantiles = (offsets + torch.arange(count, device=shares.device).view(-1, 1)) / count
    edges = shares[:, :-1].cumsum(dim=1)
    return (edges.unsqueeze(1) <= quantiles.unsqueeze(2)).sum(dim=2)


def _at_least(q: Tensor, floor: Tensor | None) -> Tensor:
    return q if floor is None else q.maximum(floor)


def _discrete_gradient(
    core: DoubleQ, batch: Transitions, target: Tensor, weight: float | Tensor, temperature: float
) -> tuple[Tensor, dict[str, Tensor]]:
    """Return the gradient and the metrics of the discrete `critic_loss`, without autograd.

    At Q(s, k), the gradient is w * softmax(Q / T)[k], plus clip(Q(s, a) - y) - w where k is a.
    This only saves time: autograd's own work would be a large part of so small an update.
    """
    network = core.critic.network
    with torch.inference_mode():
        outputs, trace = network.forward_pass(batch.observation)
        q, stored = outputs[0].t().contiguous(), batch.action.view(1, -1)
        stored_q, scores = q.gather(0, stored), q / temperature
        error = stored_q - target
        huber_slope = error.clamp(-core.huber_delta, core.huber_delta)

        at_q = scores.softmax(dim=0).mul_(weight).scatter_add_(0, stored, huber_slope - weight)
        gradient = network.backward_pass(trace, at_q.mul_(batch.weight).t().unsqueeze(0))

        huber = huber_slope * error.sub(huber_slope, alpha=0.5)
        gap = scores.log_softmax(dim=0).gather(0, stored).mul_(-temperature)
    td_loss, penalty, mean_q = (torch.cat([huber, gap, stored_q]) @ batch.metric_weight).unbind()
    td_error = error[0].abs() * batch.usable
    return gradient, {"td_loss": td_loss, "penalty": penalty, "q": mean_q, "td_error": td_error}
