"""A second opinion on a simulator's value of a policy, from a method that needs no simulator.

That method is least-squares temporal difference learning: a linear critic on fixed, random features
of the logged steps. Its own bias is too large for a verdict. So it values the policy twice, from
what followed each held-out step in the log, and from what the simulator says would follow. Its bias
is the same both times, and the difference is the simulator's error where this policy would meet it.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from rbtool.evaluation.judge.estimator import Disagreement
from rbtool.models.simulator import Simulator, Situation

_RANDOM_FEATURES = 128
_FREQUENCY = 1.5
_STEADYING = 0.3
"""This share of 1 - gamma damps the directions in which the Bellman equation is nearly singular."""


@torch.no_grad()
def second_opinion(
    simulator: Simulator,
    act: Callable[[Tensor, Tensor | None, Tensor | None], Tensor],
    starts: Tensor,
    rows: Tensor,
    blocks: Tensor,
    gamma: float,
    generator: torch.Generator,
) -> Disagreement:
    """Return by how much the log's own steps put the policy's value above the simulator's.

    Args:
        act: Gives the policy's action at logged rows, or after them if it is given the successors
            and the rewards.
        starts: The rows whose states are valued.
        rows: The [members, count] rows that each member has not seen.
        blocks: A number for each of those, which is the same for rows that are not independent.
    """
    steps, now = simulator.steps, simulator.start(rows)
    action = steps.action[rows]
    size = simulator.features(now, action).shape[2]
    # The state and the action matter most, however long the memory is.
    present = steps.state.shape[1] + action.shape[2]
    spread = torch.full((size, 1), 1 / math.sqrt(size))
    spread[:present] = _FREQUENCY / math.sqrt(present)
    frequencies = spread * torch.randn(size, _RANDOM_FEATURES, generator=generator)
    phases = 2 * math.pi * torch.rand(_RANDOM_FEATURES, generator=generator)

    def features(situation: Situation, action: Tensor) -> Tensor:
        plain = simulator.features(situation, action).flatten(0, 1)
        waves = torch.addmm(phases, plain, frequencies).cos_()
        return functional.pad(torch.cat([plain, waves], dim=1), (1, 0), value=1)

    def following(successor: Tensor, reward: Tensor, going_on: Tensor) -> Tensor:
        after = features(simulator.after(now, action, successor), act(rows, successor, reward))
        return after * (gamma * going_on.flatten()[:, None]).float()

    going_on = ~steps.terminated[rows]
    simulated = simulator.step(now, action, generator)
    taken = features(now, action).double()
    logged = steps.successor[rows].where(going_on[..., None], now.state)
    in_log = following(logged, steps.reward[rows], going_on)
    drawn = simulated.situation.state, simulated.reward_going_on
    in_simulator = following(*drawn, 1 - simulated.ending)
    first = features(simulator.start(starts), act(starts, None, None)).mean(dim=0).double()

    # Without terminals, a constant added to the rewards changes nothing, so it must not count.
    rewards = steps.reward[rows].flatten()
    rewards = rewards - rewards.mean() * going_on.all()
    gram = taken.T @ taken / len(taken)
    sizes, directions = torch.linalg.eigh(gram)
    whitening = directions / (sizes.clamp(min=0) + 1e-4).sqrt()
    bellman = whitening.T @ (gram - taken.T @ in_log.double() / len(taken)) @ whitening
    damping = (_STEADYING * (1 - gamma)) ** 2 * torch.eye(len(gram))
    inverse = whitening @ torch.linalg.solve(bellman.T @ bellman + damping, bellman.T) @ whitening.T
    critic = inverse @ (rewards @ taken) / len(taken)
    visits = taken @ (first @ inverse)

    surprises = (steps.reward[rows] - simulated.reward).flatten()
    surprises += (in_log - in_simulator).double() @ critic
    return Disagreement.of_mean((visits * surprises).numpy(), blocks.flatten().numpy())
