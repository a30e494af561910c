"""Scoring an agent while it trains: in its environment, and on held-out steps."""

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from rbtool.agents.base import Agent
from rbtool.analysis.episodes import walk
from rbtool.data.dataset import Dataset
from rbtool.data.episodes import EpisodeLinks
from rbtool.data.metadata import EnvRecipe
from rbtool.data.spaces import nest_value
from rbtool.data.statistics import as_numbers
from rbtool.data.steps import (
    ACTION,
    ACTION_MASK,
    MISSING,
    OBSERVATION,
    REWARD,
    TERMINATED,
    Key,
    concatenate,
    count_rows,
    take_rows,
)
from rbtool.envs.gymnasium_envs import Env
from rbtool.evaluation.rollouts import TRAINING_SEEDS_START, run_episodes
from rbtool.evaluation.statistics import normalized
from rbtool.models.policy import Policy
from rbtool.training.batches import TD_ERROR, flat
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


def holdout_scores(
    agent: Agent, batch: TensorDict, held_out: Sequence[Dataset]
) -> dict[str, float]:
    """Measure how often the policy takes the logged action, and the critic's mean TD error.

    Args:
        batch: A sample of the held-out steps, which may be of sequences.
        held_out: All of those steps, whose episodes a policy with a memory is shown from the start.
    """
    policy, signature = agent.policy, agent.policy.signature
    batch = batch.to(policy.encoder.mean.device)
    with torch.no_grad():
        if signature.recall:
            rows = HELD_OUT_ROWS // len(held_out)
            gaps = torch.cat([gap for one in held_out for gap in _replayed_gaps(policy, one, rows)])
        else:
            steps = flat(batch)
            chosen = policy.act(signature.leaves_in(steps), signature.mask_in(steps))
            gaps = _gaps(policy, chosen, steps.get(ACTION))
    scores = {"holdout_action_agreement": (gaps.amax(dim=1) <= AGREEING_GAP).float().mean()}
    if policy.actions.amount_count:
        scores["holdout_action_gap"] = gaps[:, policy.actions.amounts].mean()
    if "reward" in needs_of(agent) and "log" not in needs_of(agent):
        # An update reports its errors before it learns, so a copy of any agent can measure them.
        errors = copy.deepcopy(agent).update(batch).get(TD_ERROR)
        if errors is not None and (is_usable := _has_td_error(batch)).any():
            # A sequence may have one error for all its steps.
            errors = errors.reshape(len(batch), -1).expand_as(is_usable)
            scores["holdout_td_error"] = errors[is_usable].mean()
    return {name: float(score) for name, score in scores.items()}


def _has_td_error(batch: TensorDict) -> Tensor:
    """Return [B, steps] flags for the steps that are no padding, and lack no successor."""
    terminated = batch.get(TERMINATED).reshape(len(batch), -1)
    is_usable = batch.get("mask") if batch.ndim > 1 else torch.ones_like(terminated)
    lost = batch.get(MISSING, None)
    return is_usable if lost is None else is_usable & (terminated | ~lost.view_as(terminated))


def _gaps(policy: Policy, chosen: Any, logged: Any) -> Tensor:
    """Return how far apart actions are, as [B, size] shares of their ranges.

    Another option of a choice is half its range away, and so never agrees.
    """
    vectors = policy.signature.action_vectors
    return (vectors(chosen) - vectors(logged)).abs() / 2


def _replayed_gaps(policy: Policy, dataset: Dataset, most: int) -> Iterator[Tensor]:
    """Yield the gaps in a dataset's first rows, whose episodes the policy runs side by side."""
    parts, episodes, signature = [], [], policy.signature
    for chunk in takewhile(lambda chunk: chunk.first_row < most, walk(dataset)):
        parts.append(take_rows(chunk.steps, slice(most - chunk.first_row)))
        alone = chunk.first_row + np.arange(count_rows(chunk.steps))
        episodes.append((chunk.links.episodes if chunk.links else alone)[: most - chunk.first_row])
    steps, links = concatenate(parts), EpisodeLinks(np.concatenate(episodes))

    def field(key: Key, shape: tuple[int, ...]) -> Tensor:
        values = as_numbers(steps[key][rows]).reshape(len(rows), *shape)
        return torch.as_tensor(values, device=policy.encoder.mean.device)

    act, rows, past = policy.start(), np.flatnonzero(links.position == 0), dict[str, Any]()
    for position in range(links.lengths.max()):
        frames = {k: field(OBSERVATION + k, shape) for k, shape in signature.frame_shapes.items()}
        mask = field(ACTION_MASK, (-1,)) if policy.takes_mask else None
        chosen = act(nest_value(policy.observation_space, frames), mask, **past)
        leaves = signature.action_columns.leaves.items()
        logged = {key: field(ACTION + key, leaf.shape or ()) for key, leaf in leaves}
        past["applied"] = nest_value(policy.action_space, logged)
        past["reward"] = field(REWARD, ()) if REWARD in steps else None
        yield _gaps(policy, chosen, past["applied"])[links.position[rows] == position]
        rows = links.next_rows(rows)
