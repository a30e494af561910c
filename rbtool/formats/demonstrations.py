"""The npz files of demonstrations that imitation and stable-baselines 2 write."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from rbtool.data.dataset import Dataset, rows_per_chunk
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
)
from rbtool.errors import InputError
from rbtool.formats.common import notes
from rbtool.formats.common.columns import (
    as_flags,
    complete_flags,
    one_per_step,
    require_equal_lengths,
)
from rbtool.formats.common.stored_columns import row_bytes
from rbtool.formats.common.successors import paired_chunks
from rbtool.formats.files import first_bytes
from rbtool.formats.npz import NpzArray, npz_names, open_npz
from rbtool.wording import counted

_IMITATION = {"obs", "acts", "indices", "terminal"}
_BASELINES = {"obs", "actions", "rewards", "episode_starts"}
_RESERVED = {OBSERVATION[0], ACTION[0], REWARD[0], EPISODE_ID[0]}


def open_demonstrations(path: Path) -> Dataset | None:
    if first_bytes(path, 4) != b"PK\x03\x04":
        return None
    names = npz_names(path)
    if names >= _IMITATION:
        return Imitation(path)
    if names == _BASELINES or names >= {*_BASELINES, "episode_returns"}:
        return StableBaselines(path)
    return None


class _Npz(Dataset):
    def __init__(self, path: Path) -> None:
        super().__init__(path, Metadata(provenance=[notes.origin(self.format, path)]))

    def _take(self, members: dict[str, NpzArray], name: str) -> NpzArray:
        if not _is_numeric(members[name]):
            raise InputError(
                f"'{name}' in {self.path} is not an array of numbers, but a pickle, text or one "
                "value. Export the data again with plain arrays."
            )
        return members.pop(name)

    def _take_columns(
        self, members: dict[str, NpzArray], names: dict[Key, str]
    ) -> dict[Key, NpzArray]:
        """The named members, and whichever others have a row for each step."""
        columns = {key: self._take(members, name) for key, name in names.items() if name in members}
        require_equal_lengths(self.path, {one.name: one.shape[0] for one in columns.values()})
        for name, member in members.items():
            if (
                _is_numeric(member)
                and member.shape[0] == columns[ACTION].shape[0]
                and name not in _RESERVED
            ):
                columns[name,] = member
        if skipped := [name for name in members if columns.get((name,)) is not members[name]]:
            self.note(notes.skipped_fields(skipped, "pickled, or not numbers for each step"))
        return columns

    def _read(self, columns: dict[Key, NpzArray], start: int, stop: int) -> Steps:
        steps = {key: member.read(start, stop) for key, member in columns.items()}
        if REWARD in steps:
            steps[REWARD] = one_per_step(self.path, columns[REWARD].name, steps[REWARD])[:, None]
        return steps


class Imitation(_Npz):
    """Each episode has one more observation than steps. `indices` splits the steps."""

    format = "imitation"

    def chunks(self) -> Iterator[Steps]:
        with open_npz(self.path) as members:
            observations = self._take(members, "obs")
            indices = one_per_step(self.path, "indices", self._take(members, "indices").whole())
            terminal = as_flags(self.path, "terminal", self._take(members, "terminal").whole(), 0)
            columns = self._take_columns(members, {ACTION: "acts", REWARD: "rews"})
            count = columns[ACTION].shape[0]
            stops = self._episode_stops(indices, count, observations.shape[0], len(terminal))
            if terminal.any():
                self.note(notes.ends_not_told_apart("terminal"))

            for start, stop in _spans(count, [observations, observations, *columns.values()]):
                rows = np.arange(start, stop)
                episodes = np.searchsorted(stops, rows, side="right").astype(np.int64)
                ends = rows + 1 == stops[episodes]
                # Each earlier episode's final observation moves this one's a row further on.
                shifted = rows + episodes
                seen = observations.read(int(shifted[0]), int(shifted[-1]) + 2)
                yield {
                    OBSERVATION: seen[shifted - shifted[0]],
                    NEXT_OBSERVATION: seen[shifted - shifted[0] + 1],
                    **self._read(columns, start, stop),
                    **complete_flags({DONE: ends, TERMINATED: ends & terminal[episodes]}),
                    EPISODE_ID: episodes,
                }

    def _episode_stops(self, indices: Array, steps: int, observations: int, flags: int) -> Array:
        stops = np.append(indices, steps)
        if not ((np.diff(stops, prepend=0) > 0) & (stops == np.floor(stops))).all():
            raise InputError(
                f"'indices' in {self.path} does not split the {counted(steps, 'row')} of 'acts' "
                "into episodes of at least one step. Export the data again."
            )
        episodes = len(stops)
        lengths = [("obs", observations, steps + episodes), ("terminal", flags, episodes)]
        for name, found, needed in lengths:
            if found != needed:
                raise InputError(
                    f"'{name}' in {self.path} has {counted(found, 'row')}, and needs {needed:,} "
                    f"for {counted(steps, 'step')} in {counted(episodes, 'episode')}. Export the "
                    "data again."
                )
        return stops.astype(np.int64)


class StableBaselines(_Npz):
    """Episodes are flagged at their start, and have no final observation or kind of end."""

    format = "stable-baselines"
    _STARTS: Key = ("episode_starts",)

    def chunks(self) -> Iterator[Steps]:
        self.note(notes.ENDS_NOT_RECORDED)
        with open_npz(self.path) as members:
            declared = None
            if "episode_returns" in members:
                declared = self._take(members, "episode_returns").whole().reshape(-1)
            names = {OBSERVATION: "obs", ACTION: "actions", REWARD: "rewards"}
            columns = self._take_columns(members, names | {self._STARTS: "episode_starts"})
            left, sums = columns[ACTION].shape[0], list[tuple[Array, Array]]()
            for steps in paired_chunks(self._numbered(columns)):
                ids, ends = steps[EPISODE_ID], steps[MISSING].copy()
                left -= len(ids)
                if not left and declared is not None and ids[-1] == len(declared):
                    ends[-1] = False  # The recording stopped before this episode had a return.
                returns = np.bincount(ids - ids[0], steps[REWARD][:, 0])
                sums.append((ids[0] + np.arange(len(returns)), returns))
                yield steps | complete_flags({TRUNCATED: ends})
        if declared is not None and sums:
            episodes, parts = (np.concatenate(column) for column in zip(*sums, strict=True))
            self._compare_returns(declared, np.bincount(episodes, parts))

    def _numbered(self, columns: dict[Key, NpzArray]) -> Iterator[Steps]:
        latest = 0
        for start, stop in _spans(
            columns[ACTION].shape[0], [columns[OBSERVATION], *columns.values()]
        ):
            steps = self._read(columns, start, stop)
            starts = as_flags(self.path, "episode_starts", steps.pop(self._STARTS), start)
            starts[0] &= start > 0
            steps[EPISODE_ID] = latest + np.cumsum(starts, dtype=np.int64)
            latest = int(steps[EPISODE_ID][-1])
            if steps[ACTION].dtype.kind in "iu" and steps[ACTION].shape[1:] == (1,):
                steps[ACTION] = steps[ACTION][:, 0]  # How it stores a Discrete action.
            yield steps

    def _compare_returns(self, declared: Array, found: Array) -> None:
        if len(found) - len(declared) not in (0, 1):
            disagreement = (
                f"has {counted(len(declared), 'episode')}, and the data has {len(found):,}"
            )
        elif (wrong := ~np.isclose(declared, found[: len(declared)], 1e-3, 1e-3)).any():
            first = int(wrong.argmax())
            disagreement = (
                f"differs from the sum of the rewards in {counted(wrong.sum(), 'episode')}, "
                f"first in episode {first}: {declared[first]:g} against {found[first]:g}"
            )
        else:
            return
        self.note(notes.metadata_mismatch("episode_returns", f"'episode_returns' {disagreement}"))


def _spans(count: int, members: Sequence[NpzArray]) -> Iterable[tuple[int, int]]:
    size = rows_per_chunk(sum(row_bytes(member.dtype, member.shape) for member in members) + 16)
    return ((start, min(start + size, count)) for start in range(0, count, size))


def _is_numeric(array: NpzArray) -> bool:
    return bool(array.shape) and array.dtype.kind in "biuf"
