"""Working out the task from the data."""

import copy
import logging
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import batch_space

from rbtool.analysis.checks.actions import describe_unseen
from rbtool.analysis.summary import Summary, infer_action_space, infer_observation_space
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
from rbtool.data.strays import RARE_SHARE, UsualCells
from rbtool.envs.compatibility import describe_mismatch
from rbtool.envs.gymnasium_envs import Env
from rbtool.errors import InputError
from rbtool.models.signature import Task
from rbtool.training.usable import describe_misfit

logger = logging.getLogger(__name__)


def find_spaces(
    summary: Summary, env: Env | None, owner: str = "the spaces it records"
) -> tuple[Space, Space]:
    """The environment's spaces, else the recorded ones, else what the values suggest."""
    recorded, summary = summary.metadata, _without_stray_actions(summary, env)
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


def observation_cells(summary: Summary, space: Space) -> dict[Key, UsualCells]:
    """Return the figures of each Box of the observations, without stray cells."""
    return {
        key: summary.usual_cells(OBSERVATION + key)
        for key, leaf in leaf_spaces(space).items()
        if isinstance(leaf, spaces.Box)
    }


def observation_stats(
    usual: Mapping[Key, UsualCells], space: Space
) -> dict[Key, tuple[Array, Array]]:
    shapes = {key: leaf.shape or () for key, leaf in leaf_spaces(space).items()}
    return {
        key: (cells.mean.reshape(shapes[key]), cells.std.reshape(shapes[key]))
        for key, cells in usual.items()
    }


def _without_stray_actions(summary: Summary, env: Env | None) -> Summary:
    """Keep rare stray actions out of the inferred bounds, to which training then clips them.

    Frequent ones may as well be real, and discrete ones cannot be clipped, so those are refused.
    """
    kinds = {(problem.kind, problem.field): problem for problem in summary.problems}
    if (stray := kinds.get(("stray_values", dotted(ACTION)))) is None:
        return summary
    usual, field = summary.usual_cells(ACTION), copy.copy(summary.fields[ACTION])
    sample = summary.sample.steps[ACTION]
    is_rare = usual.are_stray(sample).sum(axis=0).max() <= max(1, RARE_SHARE * len(sample))
    if is_rare and not field.whole:
        field.low, field.high = usual.low.reshape(field.shape), usual.high.reshape(field.shape)
        return replace(summary, fields=summary.fields | {ACTION: field})
    if env is None and summary.metadata.action_space is None:
        raise InputError(
            f"{summary.source} records no action space, and none can be inferred. {stray.message} "
            "If they are real actions, give their bounds or labels in the schema."
        )
    return summary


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
