"""Working out the task from the data."""

import logging
from dataclasses import replace

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import batch_space

from rbtool.agents.task import Task
from rbtool.analysis.checks.actions import describe_unseen
from rbtool.analysis.inferred_spaces import infer_action_space, infer_observation_space
from rbtool.analysis.summary import Summary
from rbtool.data.spaces import Space, describe_space, leaf_spaces
from rbtool.data.steps import (
    ACTION,
    ACTION_MASK,
    NEXT_OBSERVATION,
    OBSERVATION,
    Array,
    Key,
    dotted,
)
from rbtool.envs.matching import describe_mismatch
from rbtool.envs.recipes import Env
from rbtool.errors import InputError
from rbtool.training.usable import describe_misfit

logger = logging.getLogger(__name__)


def find_spaces(
    summary: Summary, env: Env | None, owner: str = "the spaces it records"
) -> tuple[Space, Space]:
    """The environment's spaces, else the recorded ones, else what the values suggest."""
    recorded = summary.metadata
    if env is None:
        observations, actions = recorded.observation_space, recorded.action_space
        if observations is None:
            observations = infer_observation_space(summary)
        if actions is None:
            actions = infer_action_space(summary)
            logger.warning(
                f"{summary.source} records no action space, so {describe_space(actions)} was "
                "inferred from its actions. Pass env=... to use an environment's own, or give "
                "the bounds in a schema."
            )
    else:
        owner = env.spec.id if env.spec else "the environment"
        observations, actions = env.observation_space, env.action_space
    misfit = (
        (env and describe_mismatch(recorded, env))
        or describe_misfit(summary, OBSERVATION, observations)
        or describe_misfit(summary, NEXT_OBSERVATION, observations)
        or describe_misfit(summary, ACTION, actions)
    )
    if misfit:
        fix = "Pick the env that made the data, or env=none." if env else "Correct the data."
        raise InputError(f"{summary.source} does not fit {owner}: {misfit}. {fix}")
    if isinstance(actions, spaces.Discrete) and (unseen := describe_unseen(summary, actions)):
        logger.warning(f"{summary.source}: {unseen}")
    return observations, actions


def observation_stats(summary: Summary, space: Space) -> dict[Key, tuple[Array, Array]]:
    fields = summary.fields_under(OBSERVATION)
    return {
        key: (np.reshape(fields[key].mean, leaf.shape), np.reshape(fields[key].std, leaf.shape))
        for key, leaf in leaf_spaces(space).items()
        if isinstance(leaf, spaces.Box)
    }


def has_masks(summary: Summary, actions: Space, needs_successors: bool) -> bool:
    """Whether the steps say, beside their observations, which actions were allowed."""
    field = summary.fields.get(ACTION_MASK)
    if field is None or not isinstance(actions, spaces.Discrete):
        return False
    for key in (ACTION_MASK, *[("next", *ACTION_MASK)] * needs_successors):
        if key not in summary.fields or summary.fields[key].shape != (actions.n,):
            raise InputError(
                f"{summary.source} has action masks, so it needs {actions.n} flags a step in "
                f"'{dotted(key)}'. Correct that field, or drop 'action_mask'."
            )
    return True


def with_frame_stack(task: Task, frames: int | None) -> Task:
    if frames is None:
        return task
    stats = {
        key: (np.stack([mean] * frames), np.stack([std] * frames))
        for key, (mean, std) in task.observation_stats.items()
    }
    space = batch_space(task.observation_space, frames)
    return replace(task, observation_space=space, observation_stats=stats)
