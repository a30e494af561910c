"""D4RL's HDF5 files: flat arrays, with the episodes one after another."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from rbtool.data.dataset import Dataset, Problem
from rbtool.data.episodes import EpisodeTracker
from rbtool.data.metadata import Metadata
from rbtool.data.steps import (
    ACTION,
    DONE,
    EPISODE_ID,
    MISSING,
    NEXT_OBSERVATION,
    OBSERVATION,
    REWARD,
    TERMINATED,
    TRUNCATED,
    Array,
    Key,
    Steps,
    count_rows,
    dotted,
    fields_under,
    take_rows,
)
from rbtool.formats.chunks import (
    RESERVED_NAMES,
    complete_flags,
    rows_differ,
    with_missing,
    with_successors,
)
from rbtool.formats.columns import (
    INFO,
    SUCCESSOR_MISSING,
    ExtraFields,
    StoredColumns,
    common_length,
    read_flags,
    read_rewards,
    require_column,
    require_members,
    require_successors,
    spans,
)
from rbtool.formats.export import (
    CompleteEpisodes,
    Export,
    info_paths,
    lost_metadata,
    moved_to_infos,
)
from rbtool.formats.files import DataFiles
from rbtool.formats.hdf5 import (
    Hdf5Group,
    create_hdf5,
    is_hdf5,
    is_storable,
    open_hdf5,
    single_value,
)
from rbtool.formats.notes import RowTally
from rbtool.wording import counted, quoted_list

_OWN = ("observations", "next_observations", "actions", "rewards", "terminals", "timeouts")
_MISSING: Key = ("infos", *SUCCESSOR_MISSING)
_ROWS_SAMPLED = 1000
_NO_TIMEOUTS = Problem(
    "no_timeouts",
    "warning",
    "The file has no 'timeouts', so episodes end only on 'terminals', and any that a time limit "
    "ended runs on into the next. If there was a limit, add a 'timeouts' array.",
)


def open_d4rl(files: DataFiles) -> Dataset | None:
    if not is_hdf5(files.path):
        return None
    with open_hdf5(files.path) as root:
        has_outcomes = any(name in root for name in ("rewards", "terminals", "timeouts"))
        if not (has_outcomes and ("observations" in root or "actions" in root)):
            return None
        arrays = root.group("metadata").arrays() if "metadata" in root else {}
        values = {
            "/".join(key): value
            for key, array in arrays.items()
            if (value := single_value(array)) is not None
        }
    return D4rl(files.path, Metadata(provenance=[values | {"format": "d4rl"}] if values else []))


class D4rl(Dataset):
    """Without `timeouts`, an episode also ends at a break.

    That is a row whose stored successor is not the following row's observation.
    """

    format = "d4rl"
    inferred_ends: Sequence[int] = ()

    def chunks(self) -> Iterator[Steps]:
        episodes, unflagged, inferred = EpisodeTracker(), RowTally(), []
        with open_hdf5(self.path) as root:
            arrays = _D4rlArrays(root)
            arrays.extras.report(self)
            splits_at_breaks = arrays.timeouts is None and arrays.is_continuous()
            for start, stop in spans(arrays.length, arrays.used):
                steps = arrays.read(start, stop + 1)  # The extra row follows the chunk's last.
                if splits_at_breaks:
                    breaks = arrays.find_breaks(steps)
                    inferred += (start + breaks).tolist()
                    breaks = breaks[~steps[DONE][breaks, 0]]
                    unflagged.add(start + breaks)
                    steps[TRUNCATED][breaks] = steps[DONE][breaks] = True
                elif not arrays.successors:
                    steps = with_successors(steps, steps[DONE])
                steps = take_rows(steps, slice(stop - start))
                steps[EPISODE_ID] = episodes.split(None, steps[DONE][:, 0]).episode_of_each_row
                yield steps
        self.inferred_ends = inferred
        if arrays.timeouts is None and not splits_at_breaks:
            self.note(_NO_TIMEOUTS)
        if unflagged.count:
            message = (
                f"The file has no 'timeouts'. At {counted(unflagged.count, 'row')} the successor "
                "differs from the following observation, so an episode was taken to be truncated "
                "there."
            )
            self.note(Problem("inferred_episode_ends", "info", message, unflagged.first))


class _D4rlArrays:
    """The arrays of an open file, by their roles."""

    def __init__(self, root: Hdf5Group) -> None:
        self._arrays = arrays = root.arrays()
        self._observations = require_members(arrays, "observations", root)
        self.successors = fields_under(arrays, ("next_observations",))
        self._actions = require_members(arrays, "actions", root)
        self._terminals = require_column(arrays, "terminals", root)
        self._rewards, self.timeouts = arrays.get(("rewards",)), arrays.get(("timeouts",))
        own = [array for key, array in arrays.items() if key[0] in _OWN]
        self.length = common_length([*self._observations.values(), *own])
        require_successors(self._observations, self.successors, root)

        self.extras, others = ExtraFields(), {}
        for key, array in arrays.items():
            if key[0] == "metadata":
                if array.shape not in ((), (1,)):  # Single values went into the provenance.
                    self.extras.skip(key, "metadata")
            elif key[0] in RESERVED_NAMES or key[:1] == INFO:
                self.extras.skip(key, "the step layout uses that name")
            elif key[0] not in _OWN:
                others[key] = array
        self.extras.add_episode(others, self.length)
        self.used = [*own, *(arrays[key] for key in self.extras.kept)]

    def read(self, start: int, stop: int) -> Steps:
        def read_members(root: Key, members: StoredColumns) -> Steps:
            return {root + key: column.read(start, stop) for key, column in members.items()}

        steps = read_members(OBSERVATION, self._observations) | read_members(ACTION, self._actions)
        if ACTION in steps and steps[ACTION].dtype.kind in "iu" and steps[ACTION].shape[1:] == (1,):
            steps[ACTION] = steps[ACTION][:, 0]
        steps |= read_members(NEXT_OBSERVATION, self.successors)
        if self._rewards is not None:
            steps[REWARD] = read_rewards(self._rewards, start, stop)
        flags = {TERMINATED: read_flags(self._terminals, start, stop)}
        if self.timeouts is not None:
            flags[TRUNCATED] = read_flags(self.timeouts, start, stop)
        steps |= complete_flags(flags)
        for key in self.extras.kept:
            if key == _MISSING and self.successors:
                steps = with_missing(steps, read_flags(self._arrays[key], start, stop))
            else:
                new_key = INFO + key[1:] if key[0] == "infos" else key
                steps[new_key] = self._arrays[key].read(start, stop)
        return steps

    def find_breaks(self, steps: Steps) -> Array:
        """Return the rows whose successor differs from the following row's observation."""
        differs = [
            rows_differ(steps[NEXT_OBSERVATION + key][:-1], steps[OBSERVATION + key][1:])
            for key in self._observations
        ]
        return np.flatnonzero(np.any(differs, axis=0))

    def is_continuous(self) -> bool:
        """Tell whether most rows lead on to the next, which shuffled transitions do not."""
        if not self.successors:
            return False
        continued = broken = 0
        for start, stop in spans(min(self.length, _ROWS_SAMPLED), self.used):
            steps = self.read(start, stop + 1)
            breaks = self.find_breaks(steps)
            continued += count_rows(steps) - 1 - len(breaks)
            broken += int((~steps[DONE][breaks]).sum())
        return continued >= broken


def write_d4rl(export: Export, path: Path) -> list[str]:
    # An unflagged tail is how D4RL itself leaves an unfinished last episode.
    data = CompleteEpisodes(export, "D4RL", closes_last_episode=False)
    data.require_numbers([*data.observations, *data.actions])
    successors = [("next", *key) for key in data.observations]
    infos = info_paths(key for key in data.extras if data.is_numeric(key) and is_storable(key))
    length, start = int(export.lengths.sum()), 0
    with create_hdf5(path) as root:
        for steps in data.chunks():
            arrays: dict[Key, Array] = {
                ("observations",): _joined(steps, data.observations),
                ("next_observations",): _joined(steps, successors),
                ("actions",): _joined(steps, data.actions),
                ("rewards",): steps[REWARD][:, 0],
                ("terminals",): steps[TERMINATED][:, 0],
                ("timeouts",): steps[TRUNCATED][:, 0],
                **{("infos", *place): steps[key] for key, place in infos.items()},
            }
            if data.may_lack_successors:
                arrays["infos", *SUCCESSOR_MISSING] = steps[MISSING][:, 0]
            for place, rows in arrays.items():
                root.write(place, rows, start, length)
            start += count_rows(steps)

    losses = data.losses(dropped=(key for key in data.extras if key not in infos))
    for root_key, members in ((OBSERVATION, data.observations), (ACTION, data.actions)):
        if members != [root_key]:
            losses.append(
                f"D4RL holds one array of {root_key[0]}s, so these were flattened and joined in "
                f"one dtype, in this order: {quoted_list(dotted(key) for key in members)}."
            )
    if data.lost_successors:
        losses.append(
            f"No successor is known for {counted(data.lost_successors, 'step')}, so "
            "'next_observations' repeats the observation there. 'infos/successor_missing' flags "
            "that, which only rbtool heeds."
        )
    if data.early_ends:
        losses.append(
            f"The data has {counted(data.early_ends, 'end flag')} before an episode's last step. "
            "D4RL has no episode ids, so it ends an episode at each."
        )
    return losses + moved_to_infos(infos, "D4RL") + lost_metadata(export.data.metadata, "D4RL")


def _joined(steps: Steps, keys: list[Key]) -> Array:
    """Return the fields as one array, flattened and side by side unless there is only the one."""
    if keys in ([OBSERVATION], [NEXT_OBSERVATION], [ACTION]):
        return steps[keys[0]]
    return np.concatenate([steps[key].reshape(len(steps[key]), -1) for key in keys], axis=1)
