"""Valuing a policy by fitted Q evaluation, which takes any kind of observation."""

from functools import partial

import torch
from torch import Tensor

from rbtool.agents.policy import Policy
from rbtool.evaluation.judging.estimator import OnProgress, Scaling, Values
from rbtool.evaluation.judging.fitted_q import Fit, Problem, fit
from rbtool.evaluation.judging.logged import Choices, Log
from rbtool.evaluation.judging.support import closeness, rarity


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
            used = attention > 0
            problem = Problem(
                inputs=inputs(now, of_policy=False)[used],
                next_inputs=inputs(after, of_policy)[used],
                reward=log.reward[used],
                discount=log.gamma * log.continues[used].double(),
                weights=(log.resampled(log.rows) * attention)[:, used],
                start_inputs=inputs(starts, of_policy),
                start_weights=log.resampled(log.start_rows),
                gamma=log.gamma,
                possible=log.possible,
            )
            return fit(problem, self._seed, partial(self._on_progress, f"Valuing {what}"))

        attention = rarity(state(now.state), torch.Generator().manual_seed(self._seed))
        if policy.frame_stack not in self._of_data:
            is_known = log.has_next_action | ~log.continues
            self._of_data[policy.frame_stack] = fitted("the data", attention * is_known, False)
        data = self._of_data[policy.frame_stack]
        own = fitted(name, attention * closeness(action(now.logged), action(now.chosen)), True)
        return Values(own.values, data.values, own.converged and data.converged)
