"""Whether a policy is better than the behaviour in a log."""

import logging
import math
from collections.abc import Mapping
from typing import Any, Literal, TypeAlias

import numpy as np
import torch
from gymnasium import spaces

from rbtool.analysis.checks.determinism import are_determined
from rbtool.data.steps import Array
from rbtool.errors import InputError
from rbtool.evaluation.judge.effects import CONDITION, Directions, Effects
from rbtool.evaluation.judge.estimator import MEMBERS, OnProgress, Values
from rbtool.evaluation.judge.logged import Choices, Log
from rbtool.evaluation.judge.model_estimator import ModelEstimator, why_no_model
from rbtool.evaluation.judge.q_estimator import QEstimator
from rbtool.evaluation.judge.support import unsupported_share
from rbtool.evaluation.scores import t_quantile
from rbtool.models.policy import Policy
from rbtool.wording import listed

logger = logging.getLogger(__name__)

Method: TypeAlias = Literal["model", "fqe"]

LEVEL = 0.95
MOST_UNSUPPORTED, MOST_OUTSIDE = 0.1, 0.05
FEWEST_RESAMPLED = 8
_POOR_MODEL = "a learned simulator does not reproduce the log's own returns"


def judge(
    log: Log,
    policies: dict[str, Policy],
    method: Method | None,
    seed: int,
    on_progress: OnProgress,
    *,
    known_effects: Directions,
    data_doubts: Mapping[str, str],
) -> list[dict[str, Any]]:
    """Return each policy's estimate. All go by one method, on the same resamples.

    `data_doubts` holds the reasons to give no verdict that checks on the data found, by kind.
    """
    effects = Effects.learn(log, next(iter(policies.values())), known_effects)
    shared_doubts = dict(data_doubts)
    if opposite := list(effects.contradictions(known_effects)):
        shared_doubts["contradicted_effects"] = (
            f"In this log {listed(opposite)}, and the schema's `effects` says the opposite. So the "
            "actions probably answered something that the log leaves out, whose effect is "
            "mistaken for theirs. Add it to the observation, or log a period in which the actions "
            "follow only the observation and fresh random noise."
        )
    estimator = _choose(log, list(policies.values()), method, seed, on_progress)
    is_poor = isinstance(estimator, ModelEstimator) and not estimator.reproduces_log()
    estimates, is_determined = [], None
    for name, policy in policies.items():
        values, choices = estimator.values(policy, name), log.choices(policy, log.rows)
        unsupported = unsupported_share(choices, torch.Generator().manual_seed(seed))
        if is_determined is None:
            is_determined = not data_doubts and _is_determined(log, policy, choices)
        warnings = _doubts(log, values, unsupported, is_determined, is_poor) | shared_doubts
        known_error = max(values.policy_error, values.data_error)
        improvement = _interval(values.policy - values.data, known_error)
        estimates.append(
            {
                **_interval(values.policy, values.policy_error, log.possible),
                "gamma": log.gamma,
                "data_value": _interval(values.data, values.data_error, log.possible),
                "improvement": improvement,
                "verdict": "cannot tell" if warnings else _verdict(improvement, log),
                "effects": effects.directions,
                "learned": effects.sentences(),
                "condition": CONDITION,
                "converged": values.converged,
                "warnings": list(warnings.values()),
                "warning_kinds": list(warnings),
                "method": estimator.method,
                "level": LEVEL,
                "unsupported_share": unsupported,
                "outside_share": values.outside_share,
                "starts": log.starts,
                "resampled": "episodes" if log.blocks == log.episodes else "time",
                "blocks": log.blocks,
                "steps": log.steps,
            }
        )
    return estimates


def _doubts(
    log: Log, values: Values, unsupported: float, is_determined: bool, is_poor: bool
) -> dict[str, str]:
    """Each reason to give no verdict, by its kind."""
    doubts = {}
    if unsupported > MOST_UNSUPPORTED:
        doubts["unsupported_actions"] = (
            f"The policy's actions leave the data: in about {unsupported:.0%} of the logged "
            "states, nothing like them was tried."
        )
    if (values.outside_share or 0) > MOST_OUTSIDE:
        doubts["unseen_states"] = (
            f"The policy's actions lead out of the data: about {values.outside_share:.0%} of its "
            "time would be spent beyond the logged range of the observations."
        )
    if is_determined:
        doubts["determined_actions"] = (
            "The log's actions never vary for a given state, so it does not show what other "
            "actions would do."
        )
    if log.blocks < FEWEST_RESAMPLED:
        doubts["few_episodes"] = (
            f"The data has too few episodes or blocks of time, {log.blocks}, to say how another "
            "such log would differ."
        )
    if not values.converged:
        doubts["not_converged"] = "The estimate has not converged: fitting reached its limit first."
    if is_poor:
        doubts["poor_model"] = f"The estimate is unreliable: {_POOR_MODEL}. Try --method fqe."
    return doubts


def _choose(
    log: Log, policies: list[Policy], method: Method | None, seed: int, on_progress: OnProgress
) -> ModelEstimator | QEstimator:
    if method != "fqe":
        reason = why_no_model(log, policies)
        if reason and method == "model":
            raise InputError(f"--method model cannot be used, since {reason}. Use --method fqe.")
        if reason is None:
            model = ModelEstimator(log, policies[0], seed, on_progress)
            if method == "model" or model.reproduces_log():
                return model
        logger.info(f"Fitted Q evaluation is used, since {reason or _POOR_MODEL}.")
    return QEstimator(log, seed, on_progress)


def _is_determined(log: Log, policy: Policy, choices: Choices) -> bool:
    picks = np.random.default_rng(0).permutation(len(log.rows))[:20_000]
    states, actions = (one[picks].double().numpy() for one in (choices.state, choices.logged))
    if discrete := isinstance(policy.action_space, spaces.Discrete):
        actions = actions.argmax(axis=1, keepdims=True)
    return are_determined(states, actions, log.rows[picks], discrete)


def _interval(
    values: Array, known_error: float, possible: tuple[float, float] = (-math.inf, math.inf)
) -> dict[str, float]:
    """Where one more refit would fall, by Student's t. That stands for the truth's distance too."""
    chance = t_quantile(MEMBERS - 1) * values.std(ddof=1) * math.sqrt(1 + 1 / MEMBERS)
    ends = values.mean() + np.array([0, -1, 1]) * math.hypot(chance, 2 * known_error)
    return dict(zip(("value", "low", "high"), ends.clip(*possible).tolist(), strict=True))


def _verdict(improvement: dict[str, float], log: Log) -> str:
    # Without terminals, a constant added to the rewards changes nothing, so it must not count.
    level = abs(log.reward.mean().item()) * (1e-5 if log.can_end else 1e-12)
    rounding = (level + 1e-5 * log.reward.std().item()) / (1 - log.gamma)
    if improvement["low"] > rounding:
        return "better"
    return "worse" if improvement["high"] < -rounding else "cannot tell"
