"""Reading d3rlpy's HDF5 files. They hold no successors, spaces or environment id."""

import itertools
import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from rbtool.data import limits
from rbtool.data.dataset import Dataset, Problem
from rbtool.data.steps import (
    ACTION,
    EPISODE_ID,
    MISSING,
    OBSERVATION,
    Array,
    Steps,
    outcome_fields,
    take_rows,
)
from rbtool.errors import InputError
from rbtool.formats.common.gathering import gathered
from rbtool.formats.common.stored_columns import (
    Column,
    Columns,
    block_size,
    blocks,
    common_length,
    read_choices,
    read_flags,
    read_rewards,
)
from rbtool.formats.common.successors import episode_ids, with_successors
from rbtool.formats.hdf5.groups import Group, single_value
from rbtool.formats.hdf5.opening import is_hdf5, open_hdf5
from rbtool.wording import counted


def open_d3rlpy(path: Path) -> Dataset | None:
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
    """Flat arrays, with episodes one after another."""

    format = "d3rlpy-v1"

    def chunks(self) -> Iterator[Steps]:
        with open_hdf5(self.path) as root:
            ends_name = "episode_terminals" if "episode_terminals" in root else "terminals"
            names = ["observations", "actions", "rewards", "terminals", ends_name]
            arrays = {name: root.array(name) for name in names}
            discrete = "discrete_action" in root and bool(
                single_value(root.array("discrete_action"))
            )
            length, size = common_length(arrays.values()), block_size(arrays.values())
            episodes, stray = 0, list[int]()
            for start, stop in blocks(length, size):
                span = start, stop + 1  # The extra row is the successor of the chunk's last.
                ends = read_flags(arrays[ends_name], *span)
                terminals = read_flags(arrays["terminals"], *span)
                stray += (start + np.flatnonzero((terminals & ~ends)[:size])).tolist()
                steps = {
                    OBSERVATION: arrays["observations"].read(*span),
                    ACTION: _read_actions(arrays["actions"], discrete, *span),
                    **outcome_fields(
                        read_rewards(arrays["rewards"], *span), ends & terminals, ends & ~terminals
                    ),
                    EPISODE_ID: episode_ids(ends, episodes),
                }
                steps = with_successors(steps, ends)
                episodes += int(ends[:size].sum())
                if "version" in root:
                    yield take_rows(steps, slice(size))
                else:
                    yield self._realign(steps, ends, size)
        if stray:
            message = (
                f"'terminals' flags {counted(len(stray), 'row')} before an episode's last. "
                "Only an episode's last row was taken as terminal."
            )
            self.note(Problem("terminal_before_end", "info", message, stray[:5]))

    def _realign(self, steps: Steps, ends: Array, size: int) -> Steps:
        """Up to d3rlpy 1.0.0, a step's outcome was in the following row."""
        message = (
            "The file has no version, so it was read as d3rlpy wrote up to 1.0.0: an action's "
            "reward is in the following row, and an episode's last row is its final observation."
        )
        self.note(Problem("old_d3rlpy_layout", "info", message))
        rows = np.flatnonzero(~ends[:-1][:size])
        kept = {key: column[rows] for key, column in steps.items() if key != MISSING}
        outcomes = [key for key in kept if key[0] == "next" and key[1] != "observation"]
        return kept | {key: steps[key][rows + 1] for key in outcomes}


class D3rlpyV2(Dataset):
    """A set of arrays for each episode."""

    format = "d3rlpy-v2"
    _discrete: bool | None = None

    def chunks(self) -> Iterator[Steps]:
        with open_hdf5(self.path) as root:
            count = single_value(root.array("num_episodes"))
            limits.require_size(self.path, "num_episodes", [count], 1)
            if self._discrete is None:
                self._discrete = self._is_discrete(root, count)
            pieces = (piece for episode in range(count) for piece in self._pieces(root, episode))
            yield from gathered(self, pieces)

    def _pieces(self, root: Group, episode: int) -> Iterator[tuple[int, Steps]]:
        observations = self._observations(root, f"observations_{episode}")
        actions, rewards = root.array(f"actions_{episode}"), root.array(f"rewards_{episode}")
        terminated = bool(single_value(root.array(f"terminated_{episode}")))
        columns = [*observations.values(), actions, rewards]
        length = common_length(columns)
        for start, stop in blocks(length, block_size(columns)):
            span = start, min(stop + 1, length)
            ends = np.arange(*span) == length - 1
            steps = {
                **{key: column.read(*span) for key, column in observations.items()},
                ACTION: _read_actions(actions, bool(self._discrete), *span),
                **outcome_fields(
                    read_rewards(rewards, *span), ends & terminated, ends & (not terminated)
                ),
            }
            yield episode, take_rows(with_successors(steps, ends), slice(stop - start))

    def _observations(self, root: Group, name: str) -> Columns:
        parts = list(itertools.takewhile(lambda part: f"{name}_{part}" in root, itertools.count()))
        limits.require_field_count(self.path, len(parts))
        if not parts:
            return {OBSERVATION: root.array(name)}
        return {(*OBSERVATION, str(part)): root.array(f"{name}_{part}") for part in parts}

    def _is_discrete(self, root: Group, episodes: int) -> bool:
        """The file does not say. d3rlpy goes by the first episode's values; this goes by all."""
        for episode in range(episodes):
            array = root.array(f"actions_{episode}")
            if math.prod(array.shape[1:]) != 1:
                return False
            for span in blocks(common_length([array]), block_size([array])):
                values = array.read(*span)
                if not (np.isfinite(values) & (values >= 0) & (values == np.floor(values))).all():
                    return False
        message = (
            "The file does not say whether its actions are discrete. All are whole numbers, so "
            "they were read as discrete. Training with an env goes by that env's space instead."
        )
        self.note(Problem("inferred_discrete_actions", "info", message))
        return True


def _read_actions(column: Column, discrete: bool, start: int, stop: int) -> Array:
    return read_choices(column, start, stop) if discrete else column.read(start, stop)
