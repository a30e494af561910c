"""Reading D4RL's HDF5 files: flat arrays, with episodes one after another."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from rbtool.data.dataset import Dataset, Problem
from rbtool.data.metadata import Metadata
from rbtool.data.steps import (
    ACTION,
    DONE,
    EPISODE_ID,
    NEXT_OBSERVATION,
    OBSERVATION,
    REWARD,
    TERMINATED,
    TRUNCATED,
    Array,
    Key,
    Steps,
    take_rows,
)
from rbtool.formats.common.extras import INFO, RESERVED_NAMES, SUCCESSOR_MISSING, Extras
from rbtool.formats.common.stored_columns import (
    Columns,
    block_size,
    blocks,
    columns_under,
    common_length,
    read_flags,
    read_rewards,
    require_column,
    require_members,
    require_successors,
)
from rbtool.formats.common.successors import episode_ids, rows_differ, with_missing, with_successors
from rbtool.formats.common.tallies import RowTally
from rbtool.formats.hdf5.groups import Group, single_value
from rbtool.formats.hdf5.opening import is_hdf5, open_hdf5
from rbtool.wording import counted

_OWN = ("observations", "next_observations", "actions", "rewards", "terminals", "timeouts")
_MISSING: Key = ("infos", *SUCCESSOR_MISSING)
_SAMPLE_ROWS = 1000


def open_d4rl(path: Path) -> Dataset | None:
    if not is_hdf5(path):
        return None
    with open_hdf5(path) as root:
        has_outcomes = any(name in root for name in ("rewards", "terminals", "timeouts"))
        if not (has_outcomes and ("observations" in root or "actions" in root)):
            return None
        arrays = root.group("metadata").arrays() if "metadata" in root else {}
        values = {
            "/".join(key): value
            for key, array in arrays.items()
            if (value := single_value(array)) is not None
        }
    return D4rl(path, Metadata(provenance=[values | {"format": "d4rl"}] if values else []))


class D4rl(Dataset):
    format = "d4rl"

    def __init__(self, path: Path, metadata: Metadata) -> None:
        super().__init__(path, metadata)
        self.inferred_ends: list[int] = []

    def chunks(self) -> Iterator[Steps]:
        breaks, inferred = RowTally(), []
        with open_hdf5(self.path) as root:
            file = _File(root)
            file.extras.report(self)
            splits_at_breaks = file.timeouts is None and file.is_continuous()
            episodes = 0
            for start, stop in blocks(file.length, file.block_size):
                # The extra row follows the chunk's last.
                steps, count = file.read(start, stop + 1), stop - start
                ends = steps[DONE][:, 0]
                if splits_at_breaks:
                    broken = file.continuity(steps)[0]
                    inferred += (start + np.flatnonzero(broken)).tolist()
                    broken &= ~ends
                    breaks.add(broken, start)
                    steps[TRUNCATED][broken] = True
                    ends |= broken
                elif not file.successors:
                    steps = with_successors(steps, ends)
                steps[EPISODE_ID] = episode_ids(ends, episodes)
                episodes += int(ends[:count].sum())
                yield take_rows(steps, slice(count))
            if file.timeouts is None and not splits_at_breaks:
                self.note(Problem("no_timeouts", "warning", _NO_TIMEOUTS))
        self.inferred_ends = inferred
        if breaks.count:
            message = (
                f"The file has no 'timeouts'. At {counted(breaks.count, 'row')} the successor "
                "differs from the following observation, so an episode was taken to be truncated "
                "there."
            )
            self.note(Problem("inferred_episode_ends", "info", message, breaks.first))


_NO_TIMEOUTS = (
    "The file has no 'timeouts', so episodes end only on 'terminals', and any that a time limit "
    "ended runs on into the next. If there was a limit, add a 'timeouts' array."
)


class _File:
    """The arrays of an open file, by their roles."""

    def __init__(self, root: Group) -> None:
        self._arrays = arrays = root.arrays()
        self._observations = require_members(arrays, "observations", root)
        self.successors = columns_under(arrays, "next_observations")
        self._actions = require_members(arrays, "actions", root)
        self._terminals = require_column(arrays, "terminals", root)
        self._rewards, self.timeouts = arrays.get(("rewards",)), arrays.get(("timeouts",))
        own = [array for key, array in arrays.items() if key[0] in _OWN]
        self.length = common_length([*self._observations.values(), *own])
        require_successors(self._observations, self.successors, root)
        self.extras = Extras()
        others = {key: array for key, array in arrays.items() if key[0] not in _OWN}
        for key, array in list(others.items()):
            if key[0] == "metadata":
                del others[key]
                if array.shape not in ((), (1,)):
                    self.extras.skip(key, "metadata")
            elif key[0] in RESERVED_NAMES:
                self.extras.skip(key, "the step layout uses that name")
        self.extras.see(others, self.length)
        self.block_size = block_size([*own, *(arrays[key] for key in self.extras.kept)])

    def read(self, start: int, stop: int) -> Steps:
        terminated = read_flags(self._terminals, start, stop)[:, None]
        truncated = np.zeros_like(terminated)
        if self.timeouts is not None:
            truncated = read_flags(self.timeouts, start, stop)[:, None]
        steps = _read_members(OBSERVATION, self._observations, start, stop)
        steps |= _read_members(ACTION, self._actions, start, stop)
        if ACTION in steps and steps[ACTION].dtype.kind in "iu" and steps[ACTION].shape[1:] == (1,):
            steps[ACTION] = steps[ACTION][:, 0]
        steps |= _read_members(NEXT_OBSERVATION, self.successors, start, stop)
        if self._rewards is not None:
            steps[REWARD] = read_rewards(self._rewards, start, stop)[:, None]
        steps |= {TERMINATED: terminated, TRUNCATED: truncated, DONE: terminated | truncated}
        for key in self.extras.kept:
            if key == _MISSING and self.successors:
                steps = with_missing(steps, read_flags(self._arrays[key], start, stop))
            else:
                steps[_extra_key(key)] = self._arrays[key].read(start, stop)
        return steps

    def continuity(self, steps: Steps) -> tuple[Array, Array]:
        """Where the successor differs from the following row's observation, and where not."""
        broken, continued = np.zeros((2, len(steps[DONE])), bool)
        for key in self._observations:
            successors, following = steps[NEXT_OBSERVATION + key], steps[OBSERVATION + key]
            broken[:-1] |= rows_differ(successors[:-1], following[1:])
        continued[:-1] = ~broken[:-1]
        return broken, continued

    def is_continuous(self) -> bool:
        """False where breaks say nothing of episodes, as in shuffled transitions."""
        if not self.successors:
            return False
        balance = 0
        for start, stop in blocks(min(self.length, _SAMPLE_ROWS), self.block_size):
            steps = self.read(start, stop + 1)
            broken, continued = self.continuity(steps)
            balance += int(continued.sum()) - int((broken & ~steps[DONE][:, 0]).sum())
        return balance >= 0


def _read_members(root: Key, members: Columns, start: int, stop: int) -> Steps:
    return {root + key: column.read(start, stop) for key, column in members.items()}


def _extra_key(path: Key) -> Key:
    """Members of `infos` go under "info", and any other array keeps its name."""
    return INFO + path[1:] if path[0] == "infos" else path
