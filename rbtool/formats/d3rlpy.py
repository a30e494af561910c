"""d3rlpy's HDF5 files, which hold no successors, spaces or environment id.

Both of its layouts are read, and the newer one, 2.1, is written.
"""

import itertools
import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from gymnasium import spaces

from rbtool.data import limits
from rbtool.data.dataset import Dataset, Problem
from rbtool.data.episodes import EpisodeTracker
from rbtool.data.steps import (
    ACTION,
    END_KEYS,
    EPISODE_ID,
    MISSING,
    OBSERVATION,
    REWARD,
    TERMINATED,
    TRUNCATED,
    Array,
    Steps,
    dotted,
    outcome_fields,
    take_rows,
)
from rbtool.errors import InputError
from rbtool.formats.chunks import complete_flags, episode_chunks, with_successors
from rbtool.formats.columns import (
    StoredColumn,
    StoredColumns,
    common_length,
    one_per_step,
    read_flags,
    read_rewards,
    require_each,
    spans,
)
from rbtool.formats.export import CompleteEpisodes, EpisodePart, Export, lost_metadata
from rbtool.formats.files import DataFiles
from rbtool.formats.hdf5 import Hdf5Group, create_hdf5, is_hdf5, open_hdf5, single_value
from rbtool.formats.notes import RowTally
from rbtool.wording import counted, quoted_list

_COLUMNS = ["observations", "actions", "rewards", "terminated"]
_OLD_ALIGNMENT = Problem(
    "old_d3rlpy_layout",
    "info",
    "The file has no version, so it was read as d3rlpy wrote up to 1.0.0: an action's reward is "
    "in the following row, and an episode's last row is its final observation.",
)
_INFERRED_DISCRETE = Problem(
    "inferred_discrete_actions",
    "info",
    "The file does not say whether its actions are discrete. All are whole numbers, so they were "
    "read as discrete. Training with an env goes by that env's space instead.",
)


def open_d3rlpy(files: DataFiles) -> Dataset | None:
    path = files.path
    if not is_hdf5(path):
        return None
    with open_hdf5(path) as root:
        if "num_episodes" in root and "columns" in root:
            return D3rlpyV2(path)
        if "episode_terminals" in root or "discrete_action" in root:
            return D3rlpyV1(path)
        if "total_size" in root and "version" in root:
            raise InputError(
                f"{path} has d3rlpy's layout 2.0, which d3rlpy itself no longer reads. "
                "Export the dataset again with a current d3rlpy."
            )
    return None


class D3rlpyV1(Dataset):
    """Layout 1.0 and earlier: flat arrays, with the episodes one after another."""

    format = "d3rlpy-v1"

    def chunks(self) -> Iterator[Steps]:
        episodes, early_terminals = EpisodeTracker(), RowTally()
        with open_hdf5(self.path) as root:
            ends_name = "episode_terminals" if "episode_terminals" in root else "terminals"
            names = ["observations", "actions", "rewards", "terminals", ends_name]
            arrays = {name: root.array(name) for name in names}
            is_discrete = "discrete_action" in root and single_value(root.array("discrete_action"))
            for start, stop in spans(common_length(arrays.values()), arrays.values()):
                span, count = (start, stop + 1), stop - start  # One more row, for its successor.
                ends = read_flags(arrays[ends_name], *span)
                terminals = read_flags(arrays["terminals"], *span)
                early_terminals.add(start + np.flatnonzero((terminals & ~ends)[:count]))
                rewards = read_rewards(arrays["rewards"], *span)
                steps = {
                    OBSERVATION: arrays["observations"].read(*span),
                    ACTION: _read_actions(arrays["actions"], bool(is_discrete), *span),
                    **outcome_fields(rewards, ends & terminals, ends & ~terminals),
                }
                steps = with_successors(steps, ends)
                steps[EPISODE_ID] = episodes.split(None, ends[:count]).episode_of_each_row
                if "version" in root:
                    yield take_rows(steps, slice(count))
                else:
                    self.note(_OLD_ALIGNMENT)
                    yield _realigned(steps, np.flatnonzero(~ends[:-1]))
        if early_terminals.count:
            message = (
                f"'terminals' flags {counted(early_terminals.count, 'row')} before an episode's "
                "last. Only an episode's last row was taken as terminal."
            )
            self.note(Problem("terminal_before_end", "info", message, early_terminals.first))


def _realigned(steps: Steps, rows: Array) -> Steps:
    """Return these rows, each with the reward and the end flags of the row after it."""
    kept = {key: column[rows] for key, column in steps.items() if key != MISSING}
    return kept | {key: steps[key][rows + 1] for key in (REWARD, *END_KEYS)}


class D3rlpyV2(Dataset):
    """Layout 2.1: a set of arrays for each episode."""

    format = "d3rlpy-v2"
    _is_discrete: bool | None = None

    def chunks(self) -> Iterator[Steps]:
        with open_hdf5(self.path) as root:
            count = single_value(root.array("num_episodes"))
            limits.require_size(self.path, "num_episodes", [count], 1)
            if self._is_discrete is None:
                self._is_discrete = _has_only_whole_actions(root, count)
            if self._is_discrete:
                self.note(_INFERRED_DISCRETE)
            parts = ((n, steps) for n in range(count) for steps in self._read_episode(root, n))
            yield from episode_chunks(self, parts)

    def _read_episode(self, root: Hdf5Group, episode: int) -> Iterator[Steps]:
        observations = _observation_arrays(root, f"observations_{episode}")
        actions, rewards = root.array(f"actions_{episode}"), root.array(f"rewards_{episode}")
        terminated = bool(single_value(root.array(f"terminated_{episode}")))
        columns = [*observations.values(), actions, rewards]
        length = common_length(columns)
        for start, stop in spans(length, columns):
            span = start, min(stop + 1, length)
            ends = np.arange(*span) == length - 1
            steps = {key: column.read(*span) for key, column in observations.items()}
            steps[ACTION] = _read_actions(actions, bool(self._is_discrete), *span)
            steps[REWARD] = read_rewards(rewards, *span)
            steps |= complete_flags({TERMINATED if terminated else TRUNCATED: ends})
            yield take_rows(with_successors(steps, ends), slice(stop - start))


def _observation_arrays(root: Hdf5Group, name: str) -> StoredColumns:
    """Return an episode's observations. The parts of a tuple have a number after the name."""
    parts = list(itertools.takewhile(lambda part: f"{name}_{part}" in root, itertools.count()))
    limits.require_field_count(root.source, len(parts))
    if not parts:
        return {OBSERVATION: root.array(name)}
    return {(*OBSERVATION, str(part)): root.array(f"{name}_{part}") for part in parts}


def _has_only_whole_actions(root: Hdf5Group, episodes: int) -> bool:
    """Tell whether actions look discrete. d3rlpy goes by the first episode, and this by all."""
    for episode in range(episodes):
        array = root.array(f"actions_{episode}")
        if math.prod(array.shape[1:]) != 1:
            return False
        for span in spans(common_length([array]), [array]):
            actions = array.read(*span)
            if not (_is_whole(actions) & (actions >= 0)).all():
                return False
    return True


def _read_actions(column: StoredColumn, is_discrete: bool, start: int, stop: int) -> Array:
    actions = column.read(start, stop)
    if not is_discrete:
        return actions
    actions = one_per_step(column.source, column.name, actions)
    require_each(column.source, column.name, actions, _is_whole(actions), start, "a whole number")
    return actions.astype(np.int64)


def _is_whole(values: Array) -> Array:
    is_whole: Array = np.isfinite(values) & (values == np.floor(values))
    return is_whole


# What writing can lose. Each sentence takes a count with its noun.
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
    data = CompleteEpisodes(export, "d3rlpy")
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
        for part in data.parts():
            episode, actions = part.episode, _matrix(part.steps[ACTION])
            if first_action is not None:
                actions = actions.astype(np.int64) - first_action
            if episode == 0:
                looks_discrete &= bool((actions == np.round(actions)).all())
            length = int(export.lengths[episode] + has_extra_row[episode])
            is_extended = part.is_last and bool(has_extra_row[episode])
            for name, rows in _episode_arrays(data, part, actions, is_extended).items():
                root.write((name,), rows, part.start, length)
            if part.is_last:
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
    return losses + lost_metadata(export.data.metadata, "d3rlpy")


def _episode_arrays(
    data: CompleteEpisodes, part: EpisodePart, actions: Array, is_extended: bool
) -> dict[str, Array]:
    """Return a part's arrays by name. With `is_extended`, a last row has the final observation."""
    steps, name = part.steps, f"observations_{part.episode}"
    arrays = {}
    for position, key in enumerate(data.observations):
        rows = steps[key]
        if is_extended:
            rows = np.concatenate([rows, steps["next", *key][-1:]])
        suffix = "" if key == OBSERVATION else f"_{position}"
        arrays[name + suffix] = rows if rows.ndim > 1 else _matrix(rows)
    rewards = steps[REWARD]
    if is_extended:
        actions = np.concatenate([actions, actions[-1:]])
        rewards = np.concatenate([rewards, np.zeros_like(rewards[-1:])])
    return arrays | {f"actions_{part.episode}": actions, f"rewards_{part.episode}": rewards}


def _layout_losses(
    export: Export, data: CompleteEpisodes, first_action: int | None, looks_discrete: bool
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
