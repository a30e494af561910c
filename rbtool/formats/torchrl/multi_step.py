"""Undoing TorchRL's `MultiStep` and `MultiStepTransform`, to give single steps again.

They replace each reward by a discounted sum, and everything else under `next`, except the end
flags, by its value several steps later. They keep the step's own reward under another name.
"""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from rbtool.data.steps import (
    ACTION_MASK,
    END_KEYS,
    EPISODE_ID,
    MISSING,
    OBSERVATION,
    REWARD,
    Array,
    Key,
    Steps,
    is_under,
)
from rbtool.errors import InputError
from rbtool.formats.common.successors import paired_chunks, rows_differ

SPAN: Key = ("steps_to_next_obs",)
"""How many steps later the values under `next` are from."""
OWN_REWARD: Key = ("next", "original_reward")
_LATER = "multi-step successor"
"""The root under which the stored successors wait while the true ones are found."""


def single_step_keys(keys: dict[Key, Key]) -> dict[Key, Key]:
    """Change the new key of each entry, leaving out those that describe several steps."""
    kept = {}
    for old, new in keys.items():
        if new == OWN_REWARD:
            kept[old] = REWARD
        elif new[0] == "next" and (is_under(new[1:], OBSERVATION) or new[1:] == ACTION_MASK):
            kept[old] = (_LATER, *new[1:])
        elif new in END_KEYS or not (new[0] == "next" or new in (("gamma",), ("nonterminal",))):
            kept[old] = new
    return kept


def single_steps(path: Path, chunks: Iterable[Steps]) -> Iterator[Steps]:
    """Each successor is the following observation, or the stored one if that is one step away."""
    for steps in paired_chunks(chunks):
        spans = steps.pop(SPAN).reshape(-1)
        later = {("next", *key[1:]): steps.pop(key) for key in [*steps] if key[0] == _LATER}
        later = {key: rows for key, rows in later.items() if key in steps}
        _require_order(path, steps, later, spans)
        is_own = (spans == 1) & bool(later)
        for key, rows in later.items():
            steps[key][is_own] = rows[is_own]
        steps[MISSING] = steps[MISSING] & ~is_own[:, None]
        yield steps


def cannot_undo(path: Path, cause: str) -> InputError:
    return InputError(
        f"{path} holds multi-step transitions from TorchRL's MultiStep or MultiStepTransform, and "
        f"{cause}, so its single steps cannot be restored. Collect the data without that "
        "transform, and train with buffer.n_step for the same effect."
    )


def _require_order(path: Path, steps: Steps, later: Steps, spans: Array) -> None:
    """In their original order, the rows lead to each stored successor in the stated steps."""
    rows = np.flatnonzero((spans > 1) & (np.arange(len(spans)) + spans < len(spans)))
    targets, ids = rows + spans[rows], steps[EPISODE_ID]
    is_checked = (ids[rows] == ids[targets]) & ~steps[MISSING][targets - 1, 0]
    rows, targets = rows[is_checked], targets[is_checked]
    for key, successors in later.items():
        if 2 * rows_differ(successors[rows], steps[key[1:]][targets]).sum() > len(rows):
            raise cannot_undo(path, "its rows are not in the order of their steps")
