"""Whether a policy is better than the behaviour in a log."""

import logging
import math
from typing import Any, Literal, TypeAlias

import numpy as np
import torch
from gymnasium import spaces

from rbtool.agents.policy import Policy
from rbtool.analysis.determinism import are_determined
from rbtool.data.steps import Array
from rbtool.errors import InputError
from rbtool.evaluation.judging.estimator import MEMBERS, OnProgress
from rbtool.evaluation.judging.logged import Choices, Log
from rbtool.evaluation.judging.model_estimator import ModelEstimator, why_no_model
from rbtool.evaluation.judging.q_estimator import QEstimator
from rbtool.evaluation.judging.support import unsupported_share
from rbtool.evaluation.scores import t_quantile

logger = logging.getLogger(__name__)

Method: TypeAlias = Literal["model", "fqe"]

LEVEL = 0.95
MOST_UNSUPPORTED = 0.1
FEWEST_RESAMPLED = 8
_POOR_MODEL = "a learned simulator does not reproduce the log's own returns"


def judge(
    log: Log, policies: dict[str, Policy], method: Method | None, seed: int, on_progress: OnProgress
) -> list[dict[str, Any]]:
    """Each policy's estimate. All go by one method, on the same resamples."""
    estimator = _choose(log, list(policies.values()), method, seed, on_progress)
    is_poor = isinstance(estimator, ModelEstimator) and not estimator.reproduces_log()
    estimates, is_determined = [], None
    for name, policy in policies.items():
        values, choices = estimator.values(policy, name), log.choices(policy, log.rows)
        unsupported = unsupported_share(choices, torch.Generator().manual_seed(seed))
        if is_determined is None:
            is_determined = _is_determined(log, policy, choices)
        doubts = {
            f"The policy's actions leave the data: in about {unsupported:.0%} of the logged "
            "states, nothing like them was tried.": unsupported > MOST_UNSUPPORTED,
            "The log's actions never vary for a given state, so it does not show what other "
            "actions would do.": is_determined,
            f"The data is only {log.blocks} episodes or stretches of time, too few to say how "
            "another such log would differ.": log.blocks < FEWEST_RESAMPLED,
            "The estimate has not converged: it was still moving when fitting stopped.": (
                not values.converged
            ),
            f"The estimate is unreliable: {_POOR_MODEL}. Try --method fqe.": is_poor,
        }
        warnings = [message for message, holds in doubts.items() if holds]
        improvement = _interval(values.policy - values.data, values.policy_error)
        estimates.append(
            {
                **_interval(values.policy, values.policy_error, log.possible),
                "gamma": log.gamma,
                "data_value": _interval(values.data, values.data_error, log.possible),
                "improvement": improvement,
                "verdict": "cannot tell" if warnings else _verdict(improvement, values.policy),
                "converged": values.converged,
                "warnings": warnings,
                "method": estimator.method,
                "level": LEVEL,
                "unsupported_share": unsupported,
                "starts": log.starts,
                "resampled": "episodes" if log.blocks == log.episodes else "blocks of time",
                "blocks": log.blocks,
                "steps": log.steps,
            }
        )
    return estimates


def _choose(
    log: Log, policies: list[Policy], method: Method | None, seed: int, on_progress: OnProgress
) -> ModelEstimator | QEstimator:
    if method != "fqe":
        reason = next(filter(None, (why_no_model(log, policy) for policy in policies)), None)
        if reason and method == "model":
            raise InputError(f"--method model cannot be used, since {reason}. Remove it.")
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


def _verdict(improvement: dict[str, float], values: Array) -> str:
    rounding = 1e-5 * float(np.abs(values).max())
    if improvement["low"] > rounding:
        return "better"
    return "worse" if improvement["high"] < -rounding else "cannot tell"
