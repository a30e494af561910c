"""Reading Minari's datasets, in HDF5, Arrow and Parquet."""

import json
from collections.abc import Container, Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from rbtool.data.dataset import Dataset, Problem
from rbtool.data.files import require_inside
from rbtool.data.steps import DONE, TRUNCATED, Steps, count_rows
from rbtool.errors import InputError, one_line
from rbtool.formats.common.extras import Extras
from rbtool.formats.common.gathering import gathered
from rbtool.formats.common.stored_columns import Columns, common_length, require_column
from rbtool.formats.common.tallies import RowTally
from rbtool.formats.hdf5.opening import is_hdf5, open_hdf5
from rbtool.formats.minari.arrow_episodes import arrow_episodes
from rbtool.formats.minari.episodes import OUTCOMES, ROOTS, Episode, StepReader
from rbtool.formats.minari.hdf5_episodes import EPISODE_PREFIX, MAIN_FILE, hdf5_episodes
from rbtool.formats.minari.locations import (
    DATA_FOLDER,
    METADATA_FILE,
    local_dataset,
)
from rbtool.formats.minari.metadata import read_metadata
from rbtool.wording import counted

__all__ = ["local_dataset", "open_minari"]

_OWN = {*ROOTS, *OUTCOMES}
_TELLING_ENTRIES = {"minari_version", "dataset_id", "data_format"}


def open_minari(path: Path) -> Dataset | None:
    """`path` is a dataset's folder, its data folder, or its HDF5 file."""
    if is_hdf5(path):
        with open_hdf5(path) as root:
            first, attributes = f"{EPISODE_PREFIX}0", root.attributes()
            has_episodes = root.has_group(first) and "terminations" in root.group(first)
        if not (has_episodes or "minari_version" in attributes):
            return None
        entries = _read_entries(path.parent) if path.name == MAIN_FILE else None
        return Minari(path, path, entries or attributes)
    for folder in (path / DATA_FOLDER, path) if path.is_dir() else ():
        entries = _read_entries(folder)
        data_format = (entries or {}).get("data_format", "hdf5")
        if entries and data_format in ("arrow", "parquet"):
            return Minari(path, folder, entries)
        if data_format != "hdf5":
            raise InputError(
                f"{folder / METADATA_FILE} has the data_format {data_format!r}. rbtool reads "
                "Minari's hdf5, arrow and parquet."
            )
        if (folder / MAIN_FILE).is_file():
            file = require_inside(folder, folder / MAIN_FILE)
            if entries is None:  # Up to Minari 0.4, they were the file's attributes.
                with open_hdf5(file) as root:
                    entries = root.attributes()
            return Minari(path, file, entries)
        if entries:
            raise InputError(
                f"{folder / MAIN_FILE} is missing. Copy or download the dataset again."
            )
    return None


def _read_entries(folder: Path) -> dict[str, Any] | None:
    """The content of the folder's metadata.json, if that is Minari's."""
    path = folder / METADATA_FILE
    if not path.is_file():
        return None
    is_minari = (folder / MAIN_FILE).is_file() or any(folder.glob("0/part-0.*"))
    try:
        entries = dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError, RecursionError) as error:
        entries, damage = {}, one_line(error)
    else:
        damage = ""
    if not (is_minari or entries.keys() >= _TELLING_ENTRIES):
        return None
    require_inside(folder, path)
    if damage:
        raise InputError(f"{path} is not Minari's JSON: {damage}. Copy or download it again.")
    return entries


class Minari(Dataset):
    format = "minari"

    def __init__(self, path: Path, stored: Path, entries: dict[str, Any]) -> None:
        """`stored` is the HDF5 file, or the folder of the episodes' tables."""
        super().__init__(path)
        self._stored, self._entries = stored, entries
        self._time_limit = read_metadata(self, entries)
        self._extras: Extras | None = None
        self.inferred_ends: list[int] = []

    def chunks(self) -> Iterator[Steps]:
        extras = self._extras = self._extras or self._survey()
        with self._episodes() as episodes:
            yield from gathered(self, self._pieces(episodes, extras))
        extras.report(self)

    def _episodes(self, skipping: Container[str] = ()) -> AbstractContextManager[Iterator[Episode]]:
        if self._stored.is_dir():
            return arrow_episodes(self._stored, self._entries["data_format"], self.metadata)
        return hdf5_episodes(self._stored, skipping)

    def _survey(self) -> Extras:
        """A field must be in every episode, so infos take a pass of their own."""
        extras = Extras(most_surplus=1)
        with self._episodes(skipping=_OWN - {"rewards"}) as episodes:
            for episode in episodes:
                extras.see(_extras_of(episode), _length(episode))
                for key in [key for key in extras.kept if key[0] != "infos"]:
                    extras.skip(key, "not under 'infos'")
                if not extras.kept:
                    break
        return extras

    def _pieces(self, episodes: Iterator[Episode], extras: Extras) -> Iterator[tuple[int, Steps]]:
        reader = StepReader(self)
        misdeclared, overlong, unflagged = RowTally(), RowTally(), RowTally()
        count = rows = longest = 0
        inferred = []
        for episode in episodes:
            length, start = _length(episode), rows
            if not extras.kept:  # The survey may have stopped before this episode.
                extras.see(_extras_of(episode), length)
            if episode.declared_steps() not in (None, length):
                misdeclared.add_row(start)
            if self._time_limit and length > self._time_limit:
                overlong.add_row(start + self._time_limit)
            for steps in reader.steps(episode, extras.kept):
                rows += count_rows(steps)
                if rows == start + length and not steps[DONE][-1, 0]:
                    unflagged.add_row(rows - 1)
                    inferred.append(rows - 1)
                    steps[TRUNCATED] = steps[TRUNCATED].copy()
                    steps[TRUNCATED][-1] = steps[DONE][-1] = True
                yield episode.number, steps
            count, longest = count + 1, max(longest, length)
        self.inferred_ends = inferred
        self._compare_totals(episodes=count, steps=rows)
        if misdeclared.count:
            message = (
                f"In {counted(misdeclared.count, 'episode')}, 'total_steps' is not the length. "
                "The steps were read as they are stored. Check that the dataset is whole."
            )
            self._note_mismatch("episode_steps", message, misdeclared.first)
        if overlong.count:
            message = (
                f"{counted(overlong.count, 'episode')} ran longer than the environment's limit of "
                f"{self._time_limit:,}, for up to {longest:,} steps. Such returns do not "
                "compare with an evaluation's, unless you raise env.kwargs.max_episode_steps."
            )
            self._note_mismatch("max_episode_steps", message, overlong.first)
        if unflagged.count:
            message = (
                f"{counted(unflagged.count, 'episode')} ended with neither flag. That counts as "
                "truncated, which is how Minari marks an interrupted episode."
            )
            self.note(Problem("inferred_episode_ends", "info", message, unflagged.first))

    def _compare_totals(self, **totals: int) -> None:
        for name, total in totals.items():
            if (declared := self._entries.get(f"total_{name}", total)) != total:
                shown = f"{declared:,}" if isinstance(declared, int) else repr(declared)
                message = (
                    f"The metadata gives 'total_{name}' as {shown}, and the dataset holds "
                    f"{total:,}. Check that it is whole."
                )
                self._note_mismatch(f"total_{name}", message)

    def _note_mismatch(self, name: str, message: str, rows: Sequence[int] = ()) -> None:
        self.note(Problem("metadata_mismatch", "warning", message, rows, name))


def _length(episode: Episode) -> int:
    return common_length([require_column(episode.columns, "rewards", episode.place)])


def _extras_of(episode: Episode) -> Columns:
    return {key: column for key, column in episode.columns.items() if key[0] not in _OWN}
