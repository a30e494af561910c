"""Valuing a policy by fitted Q evaluation, which takes any kind of observation."""

from functools import partial

import torch
from torch import Tensor

from rbtool.evaluation.judge.estimator import OnProgress, Scaling, Values
from rbtool.evaluation.judge.fitted_q import Fit, Problem, fit
from rbtool.evaluation.judge.logged import Choices, Log
from rbtool.models.policy import Policy

_ANCHORS = 1000


class QEstimator:
    """The first policy's features serve for the data's own value too."""

    method = "fqe"

    def __init__(self, log: Log, seed: int, on_progress: OnProgress) -> None:
        self._log, self._seed, self._on_progress = log, seed, on_progress
        self._of_data: dict[int | None, Fit] = {}

    def values(self, policy: Policy, name: str) -> Values:
        log = self._log
        now, starts = log.choices(policy, log.rows), log.choices(policy, log.start_rows)
        after = log.choices(policy, log.rows, successors=True)
        state, action = Scaling.of(now.state), Scaling.of(now.logged)

        def inputs(choices: Choices, of_policy: bool) -> Tensor:
            actions = choices.chosen if of_policy else choices.logged
            return torch.cat([state(choices.state), action(actions)], dim=1)

        def fitted(what: str, attention: Tensor, of_policy: bool) -> Fit:
            problem = Problem(
                inputs=inputs(now, of_policy=False),
                next_inputs=inputs(after, of_policy),
                reward=log.reward,
                discount=log.gamma * log.continues.double(),
                weights=log.resampled(log.rows) * attention,
                start_inputs=inputs(starts, of_policy),
                start_weights=log.resampled(log.start_rows),
                gamma=log.gamma,
                possible=log.possible,
            )
            return fit(problem, self._seed, partial(self._on_progress, f"Valuing {what}"))

        generator = torch.Generator().manual_seed(self._seed)
        attention = _rarity(state(now.state), generator)
        if policy.frame_stack not in self._of_data:
            # Leaving out the last steps that go on, but not those that end, would overstate ending.
            is_last = log.continues & ~log.has_next_action
            like = _nearest(state(after.state[is_last]), state(now.state), generator)
            after.logged[is_last] = now.logged[like]
            self._of_data[policy.frame_stack] = fitted("the data", attention, False)
        data = self._of_data[policy.frame_stack]
        own = fitted(name, attention * _closeness(action(now.logged), action(now.chosen)), True)
        converged = own.converged and data.converged
        return Values(own.values, data.values, converged, own.error, data.error)


def _nearest(queries: Tensor, states: Tensor, generator: torch.Generator) -> Tensor:
    """For each query, the row of a like state."""
    rows = torch.randperm(len(states), generator=generator)[: 8 * _ANCHORS]
    parts = (torch.cdist(part, states[rows]).argmin(dim=1) for part in queries.split(1024))
    return rows[torch.cat(list(parts))]


def _rarity(states: Tensor, generator: torch.Generator) -> Tensor:
    """Weights that give thinly logged states more of a critic's attention. Their mean is 1.

    A log is mostly of where its controller settles, and another policy may be elsewhere.
    """
    anchors = states[torch.randperm(len(states), generator=generator)[:_ANCHORS]]
    count = min(5, len(anchors))
    parts = (torch.cdist(part, anchors).topk(count, largest=False) for part in states.split(4096))
    distances = torch.cat([part.values.mean(dim=1) for part in parts])
    relative = (distances / distances.mean().clamp(min=1e-3)).clamp(0.05, 10)
    return relative / relative.mean()


def _closeness(logged: Tensor, chosen: Tensor) -> Tensor:
    """Weights that favour steps whose action is near the policy's. Both are standardised."""
    return (-(logged - chosen).square().mean(dim=1) / 2).exp() + 0.02
