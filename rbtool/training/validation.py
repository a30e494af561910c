"""Scoring an agent while it trains: in its environment, and on held-out steps."""

import copy
from collections.abc import Callable
from dataclasses import dataclass

import torch
from tensordict import TensorDict

from rbtool.agents.base import Agent
from rbtool.data.metadata import EnvRecipe
from rbtool.data.steps import ACTION, MISSING, TERMINATED
from rbtool.envs.gymnasium_envs import Env
from rbtool.evaluation.rollouts import TRAINING_SEEDS_START, run_episodes
from rbtool.evaluation.statistics import normalized
from rbtool.models.policy import Policy
from rbtool.training.batches import TD_ERROR
from rbtool.training.buffers import needs_of

HELD_OUT_ROWS = 2048
"""The size of the one fixed sample on which held-out scores are measured."""
AGREEING_GAP = 0.1
"""Continuous actions agree where each is within this share of its range."""


@dataclass(frozen=True)
class TrainingEnv:
    """A run's environment, with the recipe that makes more of it."""

    recipe: EnvRecipe
    env: Env
    reference_scores: list[float] | None
    """The returns that normalise to 0 and to 100."""

    def scorer(
        self,
        episodes: int,
        on_episode: Callable[[int], None] = lambda done: None,
    ) -> Callable[[Policy], dict[str, float]]:
        """Return a function that scores a policy, from the same seeds each time."""
        seeds = range(TRAINING_SEEDS_START, TRAINING_SEEDS_START + episodes)

        def score(policy: Policy) -> dict[str, float]:
            returns, successes = run_episodes(policy, self.env, seeds, on_episode)
            scores = {"eval_return": returns.mean(), "eval_return_std": returns.std()}
            if self.reference_scores:
                scores["eval_normalized_return"] = normalized(returns, self.reference_scores).mean()
            if successes is not None:
                scores["eval_success_rate"] = successes.mean()
            return {name: float(value) for name, value in scores.items()}

        return score


def holdout_scores(agent: Agent, batch: TensorDict) -> dict[str, float]:
    """Measure how often the policy takes the logged action, and the critic's mean TD error."""
    policy, signature = agent.policy, agent.policy.signature
    batch = batch.to(policy.encoder.mean.device)
    with torch.no_grad():
        leaves = signature.leaves_in(batch)
        chosen = signature.action_vectors(policy.act(leaves, signature.mask_in(batch)))
    # Another option of a choice is half its range away, and so never agrees.
    gaps = (chosen - signature.action_vectors(batch.get(ACTION))).abs() / 2
    scores = {"holdout_action_agreement": (gaps.amax(dim=1) <= AGREEING_GAP).float().mean()}
    if policy.actions.amount_count:
        scores["holdout_action_gap"] = gaps[:, policy.actions.amounts].mean()
    if "reward" in needs_of(agent) and "log" not in needs_of(agent):
        # An update reports its errors before it learns, so a copy of any agent can measure them.
        errors = copy.deepcopy(agent).update(batch).get(TD_ERROR)
        lost = batch.get(MISSING, None)
        usable = len(batch) - (0 if lost is None else int((lost & ~batch.get(TERMINATED)).sum()))
        if errors is not None and usable:
            scores["holdout_td_error"] = errors.sum() / usable
    return {name: float(score) for name, score in scores.items()}
