"""Refusing data that cannot be learned from, or that does not fit its spaces."""

import logging
import math

import numpy as np
from gymnasium import spaces

from rbtool.analysis.summary import Summary
from rbtool.data.spaces import Space, describe_space, leaf_spaces, value_bounds
from rbtool.data.steps import (
    ACTION,
    NEXT_OBSERVATION,
    OBSERVATION,
    REWARD,
    TERMINATED,
    Key,
    dotted,
    is_under,
)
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
    spans = summary.fields.get(("steps_to_next_obs",))
    if needs_rewards and spans is not None and spans.numeric and spans.high.max() > 1:
        raise InputError(
            f"The rows of {source} span several steps, as TorchRL's MultiStep writes them, and "
            f"{purpose} needs single steps. Give the folder that TorchRL's `dumps` writes, from "
            "which they are restored."
        )


def describe_misfit(summary: Summary, root: Key, space: Space) -> str | None:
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
