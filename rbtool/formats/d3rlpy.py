"""d3rlpy's HDF5 files. They hold no successors, spaces or environment id."""

import itertools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from rbtool.data.dataset import Dataset, Problem, rows_per_chunk
from rbtool.data.steps import (
    ACTION,
    EPISODE_ID,
    MISSING,
    OBSERVATION,
    Array,
    Key,
    Steps,
    outcome_fields,
    take_rows,
)
from rbtool.errors import InputError
from rbtool.formats.hdf5 import get_array, get_rows, is_hdf5, open_hdf5


def open_d3rlpy(path: Path) -> Dataset | None:
    if not is_hdf5(path):
        return None
    with open_hdf5(path) as file:
        if "num_episodes" in file and "columns" in file:
            return D3rlpyV2(path)
        if "episode_terminals" in file or "discrete_action" in file:
            return D3rlpyV1(path)
        if "total_size" in file and "version" in file:
            raise InputError(
                f"{path} has d3rlpy's layout 2.0, which d3rlpy itself no longer reads. "
                "Export the dataset again with a current d3rlpy."
            )
    return None


class D3rlpyV1(Dataset):
    """Flat arrays, with episodes one after another."""

    format = "d3rlpy-v1"

    def chunks(self) -> Iterator[Steps]:
        with open_hdf5(self.path) as file:
            ends_name = "episode_terminals" if "episode_terminals" in file else "terminals"
            arrays = get_rows(file, ["observations", "actions", "rewards", "terminals", ends_name])
            discrete = "discrete_action" in file and bool(get_array(file, "discrete_action")[()])
            size = _chunk_size(arrays)
            episodes, stray = 0, list[int]()
            for start in range(0, len(arrays["actions"]), size):
                # The extra row is the successor of the chunk's last.
                raw = {name: array[start : start + size + 1] for name, array in arrays.items()}
                ends = self._flags(raw, ends_name, start)
                terminals = self._flags(raw, "terminals", start)
                stray += (start + np.flatnonzero((terminals & ~ends)[:size])).tolist()
                steps = _with_successors(
                    {OBSERVATION: raw["observations"]},
                    _discrete(self.path, raw["actions"], start) if discrete else raw["actions"],
                    _one_per_row(self.path, "rewards", raw["rewards"]),
                    terminals,
                    ends,
                )
                steps[EPISODE_ID] = episodes + np.cumsum(ends) - ends
                episodes += int(ends[:size].sum())
                if "version" in file:
                    yield take_rows(steps, slice(size))
                else:
                    yield self._realign(steps, ends, size)
        if stray:
            message = (
                f"{len(stray):,} rows are flagged terminal before their episode's last row. "
                "Only an episode's last row was taken as terminal."
            )
            self.note(Problem("terminal_before_end", "info", message, stray[:5]))

    def _flags(self, raw: dict[str, Array], name: str, start: int) -> Array:
        flags = _one_per_row(self.path, name, raw[name])
        _refuse(self.path, name, flags, (flags != 0) & (flags != 1), start, "0 or 1")
        return flags.astype(bool)

    def _realign(self, steps: Steps, ends: Array, size: int) -> Steps:
        """Up to d3rlpy 1.0.0, a step's outcome was in the following row."""
        message = (
            "The file has no version, so it was read as d3rlpy wrote up to 1.0.0: an action's "
            "reward is in the following row, and an episode's last row is its final observation."
        )
        self.note(Problem("shifted_layout", "info", message))
        rows = np.flatnonzero(~ends[:-1][:size])
        kept = {key: column[rows] for key, column in steps.items() if key != MISSING}
        outcomes = [key for key in kept if key[0] == "next" and key[1] != "observation"]
        return kept | {key: steps[key][rows + 1] for key in outcomes}


class D3rlpyV2(Dataset):
    """A set of arrays for each episode."""

    format = "d3rlpy-v2"

    def chunks(self) -> Iterator[Steps]:
        with open_hdf5(self.path) as file:
            episodes = range(int(get_array(file, "num_episodes")[()]))
            discrete = self._is_discrete(file, episodes)
            first_row, layout = 0, None
            for episode in episodes:
                for steps in self._episode(file, episode, discrete, first_row):
                    found = {key: (rows.dtype, rows.shape[1:]) for key, rows in steps.items()}
                    if found != (layout := layout or found):
                        raise InputError(
                            f"Episode {episode} of {self.path} differs from the first in its "
                            "shapes or dtypes. Export episodes of one kind to each file."
                        )
                    first_row += len(steps[ACTION])
                    yield steps

    def _episode(self, file: Any, episode: int, discrete: bool, first_row: int) -> Iterator[Steps]:
        name, actions, rewards = (f"{n}_{episode}" for n in ("observations", "actions", "rewards"))
        parts = itertools.takewhile(lambda part: f"{name}_{part}" in file, itertools.count())
        members: dict[Key, str] = {(*OBSERVATION, str(part)): f"{name}_{part}" for part in parts}
        members = members or {OBSERVATION: name}
        arrays = get_rows(file, [*members.values(), actions, rewards])
        terminated = bool(get_array(file, f"terminated_{episode}")[()])
        length, size = len(arrays[actions]), _chunk_size(arrays)
        for start in range(0, length, size):
            raw = {name: array[start : start + size + 1] for name, array in arrays.items()}
            ends = np.arange(start, start + len(raw[actions])) == length - 1
            steps = _with_successors(
                {key: raw[member] for key, member in members.items()},
                _discrete(self.path, raw[actions], first_row + start) if discrete else raw[actions],
                _one_per_row(self.path, rewards, raw[rewards]),
                ends & terminated,
                ends,
            )
            steps[EPISODE_ID] = np.full(len(ends), episode)
            yield take_rows(steps, slice(size))

    def _is_discrete(self, file: Any, episodes: range) -> bool:
        """The file does not say. d3rlpy goes by the first episode's values; this goes by all."""
        for episode in episodes:
            array = get_array(file, f"actions_{episode}")
            if math.prod(array.shape[1:]) != 1 or array.dtype.kind not in "biuf":
                return False
            actions = array[()]
            if not (np.isfinite(actions) & (actions >= 0) & (actions == np.floor(actions))).all():
                return False
        message = (
            "The file does not say whether its actions are discrete. All are whole numbers, so "
            "they were read as discrete. Training with an env goes by that env's space instead."
        )
        self.note(Problem("inferred_discrete_actions", "info", message))
        return True


def _with_successors(
    observations: Steps, actions: Array, rewards: Array, terminals: Array, ends: Array
) -> Steps:
    """Pair each row with the one after it. A row with none keeps its own observation."""
    missing = ends.copy()
    missing[-1] = True
    successors = np.arange(len(ends)) + ~missing
    return {
        **observations,
        ACTION: actions,
        **{("next", *key): rows[successors] for key, rows in observations.items()},
        **outcome_fields(rewards, ends & terminals, ends & ~terminals),
        MISSING: missing[:, None],
    }


def _chunk_size(arrays: dict[str, Any]) -> int:
    return rows_per_chunk(
        2 * sum(a.dtype.itemsize * math.prod(a.shape[1:]) for a in arrays.values())
    )


def _discrete(path: Path, actions: Array, start: int) -> Array:
    actions = _one_per_row(path, "actions", actions)
    wrong = ~np.isfinite(actions) | (actions != np.floor(actions))
    _refuse(path, "actions", actions, wrong, start, "a whole number")
    return actions.astype(np.int64)


def _one_per_row(path: Path, name: str, rows: Array) -> Array:
    if rows.size != len(rows):
        raise InputError(
            f"'{name}' in {path} has rows of shape {list(rows.shape[1:])}, not one value per "
            "step. Export the dataset again."
        )
    return rows.reshape(-1)


def _refuse(path: Path, name: str, rows: Array, wrong: Array, start: int, expected: str) -> None:
    if wrong.any():
        row = int(wrong.argmax())
        found = "NaN" if np.isnan(rows[row]) else rows[row]
        raise InputError(
            f"'{name}' in {path} is {found} at row {start + row}, not {expected}. Correct that row."
        )
