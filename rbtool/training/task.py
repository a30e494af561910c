"""Working out the task from the data, and refusing data that cannot be trained on."""

import logging
import math
from dataclasses import replace

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import batch_space

from rbtool.agents.task import Task
from rbtool.analysis.checks.actions import describe_unseen
from rbtool.analysis.inferred_spaces import infer_action_space, infer_observation_space
from rbtool.analysis.summary import Summary
from rbtool.data.spaces import Space, describe_space, leaf_spaces, value_bounds
from rbtool.data.steps import (
    ACTION,
    ACTION_MASK,
    NEXT_OBSERVATION,
    OBSERVATION,
    REWARD,
    TERMINATED,
    Array,
    Key,
    dotted,
    is_under,
)
from rbtool.envs.matching import describe_mismatch
from rbtool.envs.recipes import Env
from rbtool.errors import InputError

logger = logging.getLogger(__name__)


def require_usable(summary: Summary, needs_rewards: bool, purpose: str) -> None:
    source = summary.source
    used = [OBSERVATION, ACTION, *[NEXT_OBSERVATION, REWARD, TERMINATED] * needs_rewards]
    unused = {
        dotted(key) for key in summary.fields if not any(is_under(key, root) for root in used)
    }
    for problem in summary.problems:
        if problem.severity == "error" and problem.field not in unused:
            raise InputError(f"{source} cannot be used for {purpose}: {problem.message}")
    empty = f"{source} holds no transitions for {purpose}. Collect some first."
    if not summary.steps:
        raise InputError(empty)
    for root in used:
        fields = summary.fields_under(root)
        if not fields:
            suits_bc = purpose == "training" and root not in (OBSERVATION, ACTION)
            fix = "Add it, or use agent=bc" if suits_bc else "Add it"
            raise InputError(f"{source} has no '{dotted(root)}', which {purpose} needs. {fix}.")
        if root in (REWARD, TERMINATED) and any(math.prod(f.shape) != 1 for f in fields.values()):
            raise InputError(
                f"'{dotted(root)}' in {source} has several values in a row, and {purpose} needs "
                "one step per row. Write steps to the buffer, not whole trajectories."
            )
    if needs_rewards and not summary.transitions:  # An absent field is the likelier cause.
        raise InputError(empty)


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
        or _misfit(summary, OBSERVATION, observations)
        or _misfit(summary, NEXT_OBSERVATION, observations)
        or _misfit(summary, ACTION, actions)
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


def _misfit(summary: Summary, root: Key, space: Space) -> str | None:
    fields, leaves = summary.fields_under(root), leaf_spaces(space)
    if root == NEXT_OBSERVATION and not fields:
        return None
    if fields.keys() != leaves.keys():
        names = ", ".join(f"'{dotted(root + key)}'" for key in fields)
        return f"it has {names}, and the space is {describe_space(space)}"
    for key, leaf in leaves.items():
        field, name = fields[key], f"'{dotted(root + key)}'"
        if leaf.shape is None:
            continue
        one_value = math.prod(field.shape) == math.prod(leaf.shape) == 1
        if not field.numeric or not (field.shape == leaf.shape or one_value):
            found = f"{field.dtype} of shape {list(field.shape)}"
            return f"its {name} is {found}, and the space is {describe_space(leaf)}"
        # Environments often exceed their own bounds on observations, which nothing relies on.
        if isinstance(leaf, spaces.Box) and root != ACTION:
            continue
        if not isinstance(leaf, spaces.Box) and not field.whole:
            return f"its {name} holds fractions, and the space is {describe_space(leaf)}"
        low, high = value_bounds(leaf)
        if np.any(field.low < low) or np.any(field.high > high):
            found = f"its {name} runs from {field.low.min():.4g} to {field.high.max():.4g}"
            if not isinstance(leaf, spaces.Box) or summary.metadata.action_space is None:
                return f"{found}, outside {describe_space(leaf)}"
            logger.warning(f"In {summary.source}, {found}: training clips it to its space.")
    return None
