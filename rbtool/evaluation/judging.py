"""Whether a policy is better than the behaviour in a log, from the log alone."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from rbtool.agents.policy import Policy
from rbtool.analysis.determinism import are_determined
from rbtool.data.steps import Array
from rbtool.errors import InputError
from rbtool.evaluation.fitted_q import MEMBERS, Fit, Problem, fit
from rbtool.evaluation.logged import Log
from rbtool.evaluation.scores import t_quantile
from rbtool.evaluation.support import closeness, rarity, unsupported_share

LEVEL = 0.95
MOST_UNSUPPORTED = 0.1
FEWEST_TRANSITIONS, FEWEST_RESAMPLED = 20, 8

OnRound = Callable[[str, int, int], None]
"""Told what is being valued, the rounds done, and the rounds expected."""


class _Inputs(NamedTuple):
    """Standardised. Each pair is of the logged actions and of the policy's."""

    states: Tensor
    actions: tuple[Tensor, Tensor]

    def with_actions(self, of_policy: bool) -> Tensor:
        return torch.cat([self.states, self.actions[of_policy]], dim=1)


class Judge:
    """Every value is fitted on the same resamples, so that their differences are sharper.

    The policies must see the same observations; the first one's features serve for the data too.
    """

    def __init__(self, log: Log, gamma: float, seed: int, on_round: OnRound) -> None:
        self.log, self.gamma, self._seed, self._on_round = log, gamma, seed, on_round
        self._is_known = log.has_next_action | ~log.continues
        if self._is_known.sum() < FEWEST_TRANSITIONS:
            raise InputError(
                f"Judging needs {FEWEST_TRANSITIONS} steps that are terminal or are followed by "
                f"another, and the data has {self._is_known.sum()}. Give more data."
            )
        # The Bayesian bootstrap, in which no resample loses a rare stretch altogether.
        draws = np.random.default_rng(seed).exponential(size=(MEMBERS, log.blocks))
        self._resamples = torch.from_numpy(draws).float()
        self._behaviour: dict[int | None, tuple[Fit, bool]] = {}

    def estimate(self, policy: Policy, name: str) -> dict[str, Any]:
        log, generator = self.log, torch.Generator().manual_seed(self._seed)
        now = log.choices(policy, log.rows)
        others = log.choices(policy, log.rows, successors=True), log.choices(policy, log.start_rows)
        state, action = _standardiser(now.state), _standardiser(now.logged)
        inputs = [
            _Inputs(state(one.state), (action(one.logged), action(one.chosen)))
            for one in (now, *others)
        ]
        attention = rarity(inputs[0].states, generator)
        if policy.frame_stack not in self._behaviour:
            values = self._fit("the data", inputs, attention * self._is_known, of_policy=False)
            self._behaviour[policy.frame_stack] = values, self._is_determined(policy, inputs[0])
        behaviour, is_determined = self._behaviour[policy.frame_stack]
        attention = attention * closeness(*inputs[0].actions)
        own = self._fit(name, inputs, attention, of_policy=True)

        unsupported = unsupported_share(now, inputs[0].states, generator)
        converged = own.converged and behaviour.converged
        warnings = self._warnings(unsupported, is_determined, converged)
        improvement = _interval(own.values - behaviour.values)
        return {
            **_interval(own.values, *own.possible),
            "gamma": self.gamma,
            "data_value": _interval(behaviour.values, *behaviour.possible),
            "improvement": improvement,
            "verdict": "cannot tell" if warnings else _verdict(improvement, own.values),
            "converged": converged,
            "warnings": warnings,
            "level": LEVEL,
            "backups": own.backups,
            "unsupported_share": unsupported,
            "starts": log.starts,
            "resampled": "episodes" if log.blocks == log.episodes else "blocks of time",
            "blocks": log.blocks,
            "steps": log.steps,
        }

    def _fit(self, what: str, inputs: list[_Inputs], attention: Tensor, of_policy: bool) -> Fit:
        log, (now, after, starts) = self.log, inputs
        used = attention > 0
        problem = Problem(
            inputs=now.with_actions(of_policy=False)[used],
            next_inputs=after.with_actions(of_policy)[used],
            reward=log.reward[used],
            discount=self.gamma * log.continues[used].double(),
            weights=(self._resamples[:, log.block[log.rows]] * attention)[:, used],
            start_inputs=starts.with_actions(of_policy),
            start_weights=self._resamples[:, log.block[log.start_rows]],
            gamma=self.gamma,
        )
        return fit(problem, self._seed, lambda done, total: self._on_round(what, done, total))

    def _is_determined(self, policy: Policy, now: _Inputs) -> bool:
        picks = np.random.default_rng(0).permutation(len(now.states))[:20_000]
        states, actions = (
            values[picks].double().numpy() for values in (now.states, now.actions[0])
        )
        if discrete := isinstance(policy.action_space, spaces.Discrete):
            actions = actions.argmax(axis=1, keepdims=True)
        return are_determined(states, actions, self.log.rows[picks], discrete)

    def _warnings(self, unsupported: float, is_determined: bool, converged: bool) -> list[str]:
        found = {
            f"The policy's actions leave the data: in about {unsupported:.0%} of the logged "
            "states, nothing like them was tried.": unsupported > MOST_UNSUPPORTED,
            "The log's actions never vary for a given state, so it does not show what other "
            "actions would do.": is_determined,
            f"The data is only {self.log.blocks} episodes or stretches of time, too few to say "
            "how another such log would differ.": self.log.blocks < FEWEST_RESAMPLED,
            "The estimate has not converged: it was still moving when fitting stopped.": (
                not converged
            ),
        }
        return [message for message, holds in found.items() if holds]


def _standardiser(values: Tensor) -> Callable[[Tensor], Tensor]:
    std, mean = torch.std_mean(values, dim=0)
    # Rare values would otherwise become huge.
    std = torch.maximum(std, (values - mean).abs().amax(dim=0) / 10)
    return lambda others: (others - mean) / std.where(std > 1e-6, 1.0)


def _interval(values: Array, least: float = -math.inf, most: float = math.inf) -> dict[str, float]:
    """Where one more refit would fall, by Student's t. That stands for the truth's distance too."""
    mean = float(values.mean())
    radius = t_quantile(MEMBERS - 1) * float(values.std(ddof=1)) * math.sqrt(1 + 1 / MEMBERS)
    ends = np.clip([mean, mean - radius, mean + radius], least, most).tolist()
    return dict(zip(("value", "low", "high"), ends, strict=True))


def _verdict(improvement: dict[str, float], values: Array) -> str:
    rounding = 1e-5 * float(np.abs(values).max())
    if improvement["low"] > rounding:
        return "better"
    return "worse" if improvement["high"] < -rounding else "cannot tell"
