"""Writing d3rlpy's layout 2.1: a set of arrays for each episode."""

from pathlib import Path

import numpy as np
from gymnasium import spaces

from rbtool.data.steps import ACTION, MISSING, OBSERVATION, REWARD, TERMINATED, Array, dotted
from rbtool.errors import InputError
from rbtool.formats.common.completing import Completed, undescribed
from rbtool.formats.hdf5.writing import create_hdf5
from rbtool.formats.writing import Export, Piece
from rbtool.wording import counted, quoted_list

_COLUMNS = ["observations", "actions", "rewards", "terminated"]
_EXTRA_ROW = (
    "{} got one more row for the final observation, with the last action repeated and a reward of "
    "0. d3rlpy does not train on it, but it reads back as a step."
)
_NO_FINAL_OBSERVATION = "{} lost the final observation, which d3rlpy omits."
_NO_LAST_TRANSITION = (
    "In {} the final observation is unknown, so d3rlpy will not train on the last step."
)
_REPLACED_SUCCESSOR = (
    "In {} the successor is unknown, or is not the following observation. d3rlpy takes the "
    "following observation all the same."
)
_EARLY_END = "d3rlpy has no place for {} before an episode's last step."


def write_d3rlpy(export: Export, path: Path) -> list[str]:
    data = Completed(export, "d3rlpy")
    data.require_numbers([*data.observations, *data.actions])
    if data.actions != [ACTION]:
        raise InputError(
            "d3rlpy holds one array of actions, and these are a Dict or a Tuple. Keep one part as "
            "'action', or convert to Minari."
        )
    # An array's length depends on how its episode ends, which takes a pass of its own to learn.
    terminated, missing = data.last_flags(TERMINATED, MISSING)
    has_extra_row = ~terminated & ~missing
    space = export.action_space
    first_action = int(space.start) if isinstance(space, spaces.Discrete) else None
    looks_discrete = True
    with create_hdf5(path) as root:
        root.write(("columns",), np.array(_COLUMNS, object))
        root.write(("num_episodes",), np.array(len(export.lengths)))
        root.write(("version",), np.array("2.1", object))
        for piece in data.pieces():
            episode, actions = piece.episode, _matrix(piece.steps[ACTION])
            if first_action is not None:
                actions = actions.astype(np.int64) - first_action
            if episode == 0:
                looks_discrete &= bool((actions == np.round(actions)).all())
            length = int(export.lengths[episode] + has_extra_row[episode])
            is_extended = piece.is_last and bool(has_extra_row[episode])
            for name, rows in _arrays(data, piece, actions, is_extended).items():
                root.write((name,), rows, piece.start, length)
            if piece.is_last:
                root.write((f"terminated_{episode}",), np.array(terminated[episode]))

    losses = data.losses(dropped=data.extras)
    losses += _layout_losses(export, data, first_action, looks_discrete)
    counts = [
        (_EXTRA_ROW, has_extra_row.sum(), "truncated episode"),
        (_NO_FINAL_OBSERVATION, (terminated & ~missing).sum(), "terminated episode"),
        (_NO_LAST_TRANSITION, (~terminated & missing).sum(), "truncated episode"),
        (_REPLACED_SUCCESSOR, data.discontinuities + data.lost_successors - missing.sum(), "step"),
        (_EARLY_END, data.early_ends, "end flag"),
    ]
    losses += [sentence.format(counted(count, noun)) for sentence, count, noun in counts if count]
    return losses + undescribed(data.metadata, "d3rlpy")


def _arrays(data: Completed, piece: Piece, actions: Array, is_extended: bool) -> dict[str, Array]:
    """With `is_extended`, one more row holds the final observation."""
    steps, name = piece.steps, f"observations_{piece.episode}"
    arrays = {}
    for part, key in enumerate(data.observations):
        rows = steps[key]
        if is_extended:
            rows = np.concatenate([rows, steps["next", *key][-1:]])
        is_whole = key == OBSERVATION
        arrays[name if is_whole else f"{name}_{part}"] = rows if rows.ndim > 1 else _matrix(rows)
    rewards = steps[REWARD]
    if is_extended:
        actions = np.concatenate([actions, actions[-1:]])
        rewards = np.concatenate([rewards, np.zeros_like(rewards[-1:])])
    return arrays | {f"actions_{piece.episode}": actions, f"rewards_{piece.episode}": rewards}


def _layout_losses(
    export: Export, data: Completed, first_action: int | None, looks_discrete: bool
) -> list[str]:
    losses = []
    as_tuple = [(*OBSERVATION, str(part)) for part in range(len(data.observations))]
    if data.observations not in ([OBSERVATION], as_tuple):
        losses.append(
            "d3rlpy has no names for an observation's parts, so they became a tuple in this "
            f"order: {quoted_list(dotted(key) for key in data.observations)}."
        )
    if len(shape := export.fields[ACTION][1]) > 1:
        losses.append(f"d3rlpy's actions are vectors, so the shape {list(shape)} was flattened.")
    if first_action:
        losses.append(
            f"d3rlpy counts actions from 0, so action {first_action} became 0, and so on."
        )
    if first_action is None and looks_discrete:
        losses.append(
            "The first episode's actions are all whole numbers, so d3rlpy will take them for "
            "discrete. Give its ReplayBuffer action_space=ActionSpace.CONTINUOUS."
        )
    return losses


def _matrix(rows: Array) -> Array:
    return rows.reshape(len(rows), -1)
