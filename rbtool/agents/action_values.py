"""The Q-values that a conservative critic loss compares: stored actions against candidates."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from rbtool.agents.double_q import DoubleQ
from rbtool.agents.soft_actor_critic import SoftActorCritic
from rbtool.agents.transitions import Transitions

# Candidates per state and critic that the sampled gradient passes through.
GRADIENT_DRAWS = 2


@dataclass(frozen=True)
class ActionValues:
    data: Tensor
    """[critics, B]: Q of the stored action."""
    candidates: Tensor
    """[critics, K, B]: Q of every discrete action, or of K sampled continuous ones."""
    log_density: Tensor
    """[K, B]: of each candidate under the distribution that it came from; 0 if discrete, or
    infinite where a mask rules the action out."""
    target: Tensor
    """[B]: the TD target, which has no gradient."""


def discrete_values(core: DoubleQ, batch: Transitions) -> ActionValues:
    candidates = core.q(batch.observation)
    data = candidates.gather(1, batch.action.view(1, 1, -1)).squeeze(1)
    log_density = candidates.new_zeros(candidates.shape[1:])
    if batch.mask is not None:
        log_density = log_density.where(batch.mask.t(), torch.inf)
    return ActionValues(data, candidates, log_density, core.td_target(batch))


def exact_values(
    core: SoftActorCritic, batch: Transitions, samples: int, floor: Tensor | None
) -> ActionValues:
    """Backpropagates through every candidate, so it suits any function of them.

    Args:
        floor: [K, B], the least value that each candidate counts as.
    """
    actions, log_density, target = _propose(core, batch, samples)
    q = core.q(batch.observation, torch.cat([batch.action.unsqueeze(0), actions]))
    return ActionValues(q[:, 0], _at_least(q[:, 1:], floor), log_density, target)


def sampled_values(
    core: SoftActorCritic,
    batch: Transitions,
    samples: int,
    floor: Tensor | None,
    temperature: float,
) -> ActionValues:
    """The same values as `exact_values`, with a gradient that suits only CQL's logsumexp.

    That gradient is the softmax-weighted mean of the candidates' gradients, so the mean over a few
    draws from the softmax estimates it without bias. All other candidates skip the backward pass.
    """
    actions, log_density, target = _propose(core, batch, samples)
    with torch.no_grad():
        scores = _at_least(core.q(batch.observation, actions), floor)
        shares = (scores / temperature - log_density).softmax(dim=1)
        offsets = core.random.uniform(len(scores), 1, scores.shape[2])
        drawn = systematic_draws(shares, offsets, GRADIENT_DRAWS)
        states = torch.arange(len(target), device=target.device)
        rows = drawn * len(target) + states
        drawn_actions = functional.embedding(rows, actions.flatten(0, 1))
    stored = batch.action.expand(len(scores), 1, -1, -1)
    q = core.q(batch.observation, torch.cat([stored, drawn_actions], dim=1))
    drawn_floor = None if floor is None else floor.take(rows)
    drawn_q = _at_least(q[:, 1:], drawn_floor).mean(dim=1, keepdim=True)
    # Adds zero to every score, and gives each of them the draws' gradient.
    candidates = scores + (drawn_q - drawn_q.detach())
    return ActionValues(q[:, 0], candidates, log_density, target)


def systematic_draws(shares: Tensor, offsets: Tensor, count: int) -> Tensor:
    """[critics, count, B] indices into [critics, K, B] probabilities, at evenly spaced quantiles.

    `offsets` is [critics, 1, B], uniform in [0, 1).
    """
    quantiles = (offsets + torch.arange(count, device=shares.device).view(-1, 1)) / count
    edges = shares[:, :-1].cumsum(dim=1)
    return (edges.unsqueeze(1) <= quantiles.unsqueeze(2)).sum(dim=2)


def _at_least(q: Tensor, floor: Tensor | None) -> Tensor:
    return q if floor is None else q.maximum(floor)


@torch.no_grad()
def _propose(
    core: SoftActorCritic, batch: Transitions, samples: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Uniform, pi(s) and pi(s') actions, their log-densities, and the TD target from the last."""
    both_states = torch.cat([batch.observation, batch.next_observation])
    actions, log_density = core.sample(both_states, samples)
    now, after = actions.chunk(2, dim=1)
    log_now, log_after = log_density.chunk(2, dim=1)
    uniform = core.random.uniform(*now.shape, low=-1.0)
    log_uniform = torch.full_like(log_now, -core.dimensions * math.log(2))
    return (
        torch.cat([uniform, now, after]),
        torch.cat([log_uniform, log_now, log_after]),
        core.td_target(batch, after, log_after),
    )
