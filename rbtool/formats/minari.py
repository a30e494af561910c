"""Minari's datasets, which are read from HDF5, Arrow or Parquet, and written as HDF5.

An episode has one more observation than steps. This file opens a dataset, turns each stored
episode into steps, and ends with the writer. `minari_metadata` deals with metadata.json and with
dataset ids, and `minari_tables` with episodes in Arrow or Parquet.
"""

import io
import json
import math
import re
from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from rbtool.data.damage import DECODING_ERRORS
from rbtool.data.dataset import Dataset, Problem
from rbtool.data.files import require_inside
from rbtool.data.metadata import Metadata
from rbtool.data.spaces import Space, leaf_spaces, subspaces
from rbtool.data.steps import (
    ACTION,
    DONE,
    MISSING,
    OBSERVATION,
    REWARD,
    TERMINATED,
    TRUNCATED,
    Array,
    Key,
    Steps,
    count_rows,
    dotted,
    outcome_fields,
    without_next,
)
from rbtool.errors import InputError, one_line
from rbtool.formats.chunks import episode_chunks, rows_differ, with_missing
from rbtool.formats.columns import (
    INFO,
    SUCCESSOR_MISSING,
    Content,
    ExtraField,
    ExtraFields,
    StoredColumn,
    StoredColumns,
    common_length,
    read_flags,
    read_rewards,
    require_column,
    require_members,
    spans,
)
from rbtool.formats.export import CompleteEpisodes, EpisodePart, Export, info_paths, moved_to_infos
from rbtool.formats.files import DataFiles
from rbtool.formats.hdf5 import (
    Hdf5Group,
    NewHdf5Group,
    create_hdf5,
    is_hdf5,
    is_storable,
    open_hdf5,
)
from rbtool.formats.minari_metadata import (
    DATA_FOLDER,
    METADATA_FILE,
    create_namespaces,
    dataset_id_at,
    may_be_jpeg,
    read_metadata,
    write_metadata,
)
from rbtool.formats.minari_tables import EpisodeTable
from rbtool.formats.notes import RowTally, metadata_mismatch
from rbtool.formats.parquet import arrow_errors, import_pyarrow
from rbtool.wording import counted, quoted_list

_MAIN_FILE = "main_data.hdf5"
_EPISODE_PREFIX = "episode_"
_TUPLE_PREFIX = "_index_"
_TUPLE_MEMBER = re.compile(rf"^{_TUPLE_PREFIX}(?=\d+$)")
_ROOTS = {"observations": OBSERVATION, "actions": ACTION}
_OUTCOMES = {"rewards": REWARD, "terminations": TERMINATED, "truncations": TRUNCATED}
_OWN = {*_ROOTS, *_OUTCOMES}
_TELLING_ENTRIES = {"minari_version", "dataset_id", "data_format"}


def open_minari(files: DataFiles) -> Dataset | None:
    """Open a dataset's folder, its data folder, or its HDF5 file."""
    path = files.path
    if is_hdf5(path):
        with open_hdf5(path) as root:
            first, attributes = f"{_EPISODE_PREFIX}0", root.attributes()
            has_episodes = root.has_group(first) and "terminations" in root.group(first)
        if not (has_episodes or "minari_version" in attributes):
            return None
        entries = _read_entries(path.parent) if path.name == _MAIN_FILE else None
        return Minari(path, path, entries or attributes)
    for folder in (path / DATA_FOLDER, path) if path.is_dir() else ():
        entries, file = _read_entries(folder), folder / _MAIN_FILE
        data_format = (entries or {}).get("data_format", "hdf5")
        if entries and data_format in ("arrow", "parquet"):
            return Minari(path, folder, entries)
        if data_format != "hdf5":
            raise InputError(
                f"{folder / METADATA_FILE} has the data_format {data_format!r}. rbtool reads "
                "Minari's hdf5, arrow and parquet."
            )
        if file.is_file():
            file = require_inside(folder, file)
            if entries is None:  # Up to Minari 0.4, they were the file's attributes.
                with open_hdf5(file) as root:
                    entries = root.attributes()
            return Minari(path, file, entries)
        if entries:
            raise InputError(f"{file} is missing. Copy or download the dataset again.")
    return None


def _read_entries(folder: Path) -> dict[str, Any] | None:
    """Return the content of the folder's metadata.json, if that is Minari's."""
    path = folder / METADATA_FILE
    if not path.is_file():
        return None
    has_episodes = (folder / _MAIN_FILE).is_file() or any(folder.glob("0/part-0.*"))
    try:
        entries, damage = dict(json.loads(path.read_bytes())), ""
    except (ValueError, TypeError, RecursionError) as error:
        entries, damage = {}, one_line(error)
    if not (has_episodes or entries.keys() >= _TELLING_ENTRIES):
        return None
    require_inside(folder, path)
    if damage:
        raise InputError(f"{path} is not Minari's JSON: {damage}. Copy or download it again.")
    return entries


class _StoredEpisode(NamedTuple):
    number: int
    place: object
    """Where the episode is stored, as messages say it."""
    columns: StoredColumns
    """Its arrays by their paths. A Tuple's members are named "0", "1" and so on."""
    declared_steps: int | None

    def count_steps(self) -> int:
        return common_length([require_column(self.columns, "rewards", self.place)])

    def other_columns(self) -> StoredColumns:
        return {key: column for key, column in self.columns.items() if key[0] not in _OWN}


class Minari(Dataset):
    format = "minari"
    inferred_ends: Sequence[int] = ()

    def __init__(self, path: Path, stored: Path, entries: dict[str, Any]) -> None:
        """Open a dataset whose episodes are in `stored`: an HDF5 file, or a folder of tables."""
        super().__init__(path)
        self._stored, self._entries = stored, entries
        self._time_limit = read_metadata(self, entries)
        self._infos: ExtraFields | None = None

    def chunks(self) -> Iterator[Steps]:
        infos = self._infos = self._infos or self._find_infos()
        with self._open_episodes() as episodes:
            yield from episode_chunks(self, self._read_episodes(episodes, infos))
        infos.report(self)

    @contextmanager
    def _open_episodes(self, skipping: Container[str] = ()) -> Iterator[Iterator[_StoredEpisode]]:
        if self._stored.is_dir():
            yield _table_episodes(self._stored, self._entries["data_format"], self.metadata)
        else:
            with open_hdf5(self._stored) as root:
                yield _hdf5_episodes(root, skipping)

    def _find_infos(self) -> ExtraFields:
        """Choose the infos to keep. A field must be in every episode, so this takes a pass."""
        infos = ExtraFields(most_surplus=1)
        with self._open_episodes(skipping=_OWN - {"rewards"}) as episodes:
            for episode in episodes:
                infos.add_episode(episode.other_columns(), episode.count_steps())
                for key in [key for key in infos.kept if key[0] != "infos"]:
                    infos.skip(key, "not under 'infos'")
                if not infos.kept:
                    break
        return infos

    def _read_episodes(
        self, episodes: Iterator[_StoredEpisode], infos: ExtraFields
    ) -> Iterator[tuple[int, Steps]]:
        """Yield each episode's number with its steps, and then note what was not as declared."""
        reader, misdeclared, overlong = _MinariReader(self), RowTally(), RowTally()
        count = rows = longest = 0
        unflagged = []
        for episode in episodes:
            length, start = episode.count_steps(), rows
            if not infos.kept:  # The search for infos may have stopped before this episode.
                infos.add_episode(episode.other_columns(), length)
            if episode.declared_steps not in (None, length):
                misdeclared.add([start])
            if self._time_limit and length > self._time_limit:
                overlong.add([start + self._time_limit])
            for steps in reader.steps(episode, infos.kept):
                rows += count_rows(steps)
                if rows == start + length and not steps[DONE][-1, 0]:
                    unflagged.append(rows - 1)
                    steps[TRUNCATED][-1] = steps[DONE][-1] = True
                yield episode.number, steps
            count, longest = count + 1, max(longest, length)

        self.inferred_ends = unflagged
        self._compare_total("total_episodes", count)
        self._compare_total("total_steps", rows)
        if misdeclared.count:
            message = f"In {counted(misdeclared.count, 'episode')}, 'total_steps' is not the length"
            self.note(metadata_mismatch("episode_steps", message, misdeclared.first))
        if overlong.count:
            message = (
                f"{counted(overlong.count, 'episode')} ran longer than the environment's limit of "
                f"{self._time_limit:,}, for up to {longest:,} steps. Such returns do not "
                "compare with an evaluation's, unless you raise env.kwargs.max_episode_steps."
            )
            self.note(
                Problem(
                    "metadata_mismatch", "warning", message, overlong.first, "max_episode_steps"
                )
            )
        if unflagged:
            message = (
                f"{counted(len(unflagged), 'episode')} ended with neither flag. That counts as "
                "truncated, which is how Minari marks an interrupted episode."
            )
            self.note(Problem("inferred_episode_ends", "info", message, unflagged[:5]))

    def _compare_total(self, name: str, total: int) -> None:
        if (declared := self._entries.get(name, total)) != total:
            shown = f"{declared:,}" if isinstance(declared, int) else repr(declared)
            message = f"The metadata gives '{name}' as {shown}, and the dataset holds {total:,}"
            self.note(metadata_mismatch(name, message))


def _hdf5_episodes(root: Hdf5Group, skipping: Container[str]) -> Iterator[_StoredEpisode]:
    for number, name in root.numbered(_EPISODE_PREFIX):
        group = root.group(name)
        columns = {
            tuple(_TUPLE_MEMBER.sub("", part) for part in path): array
            for path, array in group.arrays(skipping).items()
        }
        yield _StoredEpisode(number, group, columns, group.count_attribute("total_steps"))


def _declared_leaves(metadata: Metadata) -> dict[Key, Space]:
    """Return the space of each field of the observation and the action, as far as it is known."""
    leaves: dict[Key, Space] = {}
    for root, space in [(OBSERVATION, metadata.observation_space), (ACTION, metadata.action_space)]:
        if space is not None:
            leaves |= leaf_spaces(space, root)
    return leaves


class _MinariReader:
    """Turns stored episodes into steps, with their values shaped as the dataset's spaces say."""

    def __init__(self, dataset: Dataset) -> None:
        self._dataset = dataset
        self._leaves = _declared_leaves(dataset.metadata)
        self._images = {key for key, leaf in self._leaves.items() if may_be_jpeg(leaf)}
        self._has_compared = False

    def steps(self, episode: _StoredEpisode, infos: dict[Key, ExtraField]) -> Iterator[Steps]:
        columns, place = episode.columns, episode.place
        observations, actions = (self._members(episode, name) for name in _ROOTS)
        rewards, terminations, truncations = (require_column(columns, n, place) for n in _OUTCOMES)
        length = common_length([rewards, terminations, truncations])
        common_length([rewards, *actions.values()], allow_text=True)
        if (rows := common_length(observations.values(), allow_text=True)) != length + 1:
            raise InputError(
                f"{place} has {counted(rows, 'observation')} for {counted(length, 'action')}, and "
                "Minari stores one more, the final observation. Export the dataset again."
            )
        if not self._has_compared:
            self._compare_with_spaces(observations | actions)
        used = [*observations.values(), *actions.values(), *(columns[path] for path in infos)]
        for start, stop in spans(length, used):
            steps: Steps = {}
            for key, column in observations.items():
                values = self._fitted(key, column.read(start, stop + 1))
                steps[key], steps["next", *key] = values[:-1], values[1:]
            for key, column in actions.items():
                steps[key] = self._fitted(key, column.read(start, stop))
            steps |= outcome_fields(
                read_rewards(rewards, start, stop),
                read_flags(terminations, start, stop),
                read_flags(truncations, start, stop),
            )
            for path, info in infos.items():
                steps = _with_info(steps, path[1:], info, columns[path], start, stop)
            yield steps

    def _members(self, episode: _StoredEpisode, name: str) -> StoredColumns:
        members: StoredColumns = {}
        for path, column in require_members(episode.columns, name, episode.place).items():
            key = _ROOTS[name] + path
            # The metadata's flag is newer than the encoding, so only the stored shape can tell.
            is_byte_matrix = len(column.shape) == 2 and column.dtype == np.uint8
            if key in self._images and (column.content == "bytes" or is_byte_matrix):
                column = _JpegColumn(column, self._leaves[key].shape or ())
                message = "Images are stored as JPEG, so they differ slightly from what was seen."
                self._dataset.note(Problem("lossy_images", "info", message, field=dotted(key)))
            members[key] = column
        return members

    def _fitted(self, key: Key, rows: Array) -> Array:
        """Return rows in their space's shape, and in its dtype where that loses nothing."""
        leaf = self._leaves.get(key)
        if leaf is None or leaf.shape is None or leaf.dtype is None or rows.dtype.hasobject:
            return rows
        if rows.shape[1:] != leaf.shape and math.prod(rows.shape[1:]) == math.prod(leaf.shape):
            rows = rows.reshape(len(rows), *leaf.shape)
        if rows.dtype != leaf.dtype:
            is_whole = rows.dtype.kind != "f" and leaf.dtype.kind == "f"
            rows = rows.astype(leaf.dtype if is_whole else np.promote_types(rows.dtype, leaf.dtype))
        return rows

    def _compare_with_spaces(self, members: StoredColumns) -> None:
        self._has_compared = True
        declared_roots = {key[0] for key in self._leaves}
        for key in members.keys() | self._leaves.keys():
            leaf, column = self._leaves.get(key), members.get(key)
            if key[0] not in declared_roots:
                continue
            if leaf is None:
                cause = "is stored, but is not in the declared space"
            elif column is None:
                cause = "is in the declared space, but is not stored"
            elif math.prod(column.shape[1:]) != math.prod(leaf.shape or ()):
                stored, declared = list(column.shape[1:]), list(leaf.shape or ())
                cause = f"has the shape {stored}, and its space declares {declared}"
            else:
                continue
            message = f"'{dotted(key)}' {cause}. Correct the space in the dataset's metadata."
            self._dataset.note(Problem("metadata_mismatch", "warning", message, field=dotted(key)))


def _with_info(
    steps: Steps, path: Key, info: ExtraField, column: StoredColumn, start: int, stop: int
) -> Steps:
    """Add an info to the steps. One that has no row for the reset describes only successors."""
    if path == SUCCESSOR_MISSING and info.surplus:
        return with_missing(steps, read_flags(column, start + 1, stop + 1))
    rows = column.read(start, stop + info.surplus).astype(info.dtype, copy=False)
    key = INFO + path
    if info.surplus:
        return steps | {key: rows[:-1], ("next", *key): rows[1:]}
    return steps | {("next", *key): rows}


class _JpegColumn:
    """A `StoredColumn` of JPEG images, which are decoded as they are read."""

    dtype: np.dtype[Any] = np.dtype(np.uint8)
    content: Content = "numbers"

    def __init__(self, encoded: StoredColumn, shape: tuple[int, ...]) -> None:
        self._encoded = encoded
        self.source, self.name = encoded.source, encoded.name
        self.shape = (*encoded.shape[:1], *shape)

    def read(self, start: int, stop: int) -> Array:
        from PIL import Image, UnidentifiedImageError

        encoded = self._encoded.read(start, stop)
        frames = np.empty((len(encoded), *self.shape[1:]), np.uint8)
        for row, data in enumerate(encoded):
            try:
                with Image.open(io.BytesIO(bytes(data)), formats=["JPEG"]) as image:
                    if (image.height, image.width) != self.shape[1:3]:
                        raise ValueError(f"it is {image.height} by {image.width}")
                    frames[row] = np.asarray(image).reshape(self.shape[1:])
            except (OSError, ValueError, Image.DecompressionBombError) as error:
                is_unknown = isinstance(error, UnidentifiedImageError)
                cause = "" if is_unknown else f": {one_line(error)}"
                raise InputError(
                    f"Row {start + row} of '{self.name}' in {self.source} is not a JPEG image of "
                    f"shape {list(self.shape[1:])}{cause}. Copy or download the dataset again."
                ) from error
        return frames


def _table_episodes(folder: Path, suffix: str, metadata: Metadata) -> Iterator[_StoredEpisode]:
    """Yield the episodes of an Arrow or Parquet dataset, which has a numbered folder for each."""
    pa = import_pyarrow(f"A Minari dataset in {suffix.capitalize()}")
    leaves = _declared_leaves(metadata)
    shapes = {(f"{key[0]}s", *key[1:]): leaf.shape or () for key, leaf in leaves.items()}
    names = [entry.name for entry in folder.iterdir() if re.fullmatch("[0-9]+", entry.name)]
    for name in sorted(names, key=int):
        path = require_inside(folder, folder / name / f"part-0.{suffix}")
        if not path.exists():
            raise InputError(f"{path} is missing. Copy or download the dataset again.")
        with arrow_errors(path), pa.memory_map(str(path)) as source:
            table = EpisodeTable(path, source)
            columns = table.columns(table.schema, (), shapes)
            yield _StoredEpisode(int(name), path, columns, _declared_steps(folder, name))


def _declared_steps(folder: Path, name: str) -> int | None:
    path = require_inside(folder, folder / name / METADATA_FILE)
    try:
        return int(json.loads(path.read_bytes())["total_steps"])
    except (OSError, *DECODING_ERRORS):
        return None


def write_minari(export: Export, path: Path) -> list[str]:
    data = CompleteEpisodes(export, "Minari")
    dataset_id = dataset_id_at(export.destination)
    entries, losses = write_metadata(export, dataset_id)
    if not dataset_id.endswith(export.destination.name):
        losses.append(
            f"Minari needs an id such as name-v0, so this dataset's is {dataset_id}. Give the "
            "folder that name if you move it among Minari's datasets."
        )
    writer = _MinariWriter(export, data)
    folder = path / DATA_FOLDER
    folder.mkdir(parents=True)
    with create_hdf5(folder / _MAIN_FILE) as root:
        for part in data.parts():
            length = int(export.lengths[part.episode])
            if part.start == 0:
                group = root.new_group(f"{_EPISODE_PREFIX}{part.episode}")
                group.set_count_attribute("id", part.episode)
                group.set_count_attribute("total_steps", length)
            writer.write(group, part, length)
    entries["dataset_size"] = round((folder / _MAIN_FILE).stat().st_size / 1e6, 1)
    (folder / METADATA_FILE).write_text(json.dumps(entries), encoding="utf-8")
    create_namespaces(dataset_id)
    return writer.losses() + losses


class _MinariWriter:
    """Writes episodes, whose observations and infos have a last row for the episode's end."""

    def __init__(self, export: Export, data: CompleteEpisodes) -> None:
        self._export, self._data = export, data
        self._shapes: dict[Key, tuple[int, ...]] = {}
        self._observations = self._places(
            "observations", export.observation_space, data.observations
        )
        self._actions = self._places("actions", export.action_space, data.actions)
        usable = [key for key in data.extras if data.is_numeric(key) and is_storable(key)]
        # A field and its counterpart under "next" share one array.
        self._infos = info_paths(dict.fromkeys(without_next(key) for key in usable))
        self._kept = {key for key in usable if without_next(key) in self._infos}
        for key in self._infos:
            if self._is_paired(key) and export.fields[key] != export.fields["next", *key]:
                self._kept.remove(("next", *key))
        self._overwritten: dict[Key, None] = {}
        self._latest: Steps = {}

    def write(self, group: NewHdf5Group, part: EpisodePart, length: int) -> None:
        steps, start = part.steps, part.start
        for key, place in self._observations.items():
            rows = _with_final_row(steps[key], steps["next", *key], part.is_last)
            group.write(place, self._shaped(key, rows), start, length + 1)
        for key, place in self._actions.items():
            group.write(place, self._shaped(key, steps[key]), start, length)
        for name, key in _OUTCOMES.items():
            group.write((name,), steps[key][:, 0], start, length)
        for key, place in self._infos.items():
            self._write_info(group, key, ("infos", *place), part, length)
        if self._data.may_lack_successors:
            flags = steps[MISSING][:, 0]
            _write_after_reset(
                group, ("infos", *SUCCESSOR_MISSING), np.zeros(1, bool), flags, start, length
            )

    def losses(self) -> list[str]:
        data = self._data
        losses = data.losses(dropped=(key for key in data.extras if key not in self._kept))
        if data.lost_successors:
            losses.append(
                f"No successor is known for {counted(data.lost_successors, 'step')}. Where Minari "
                "needs a final observation, the last one is repeated. 'infos/successor_missing' "
                "flags that, which only rbtool heeds."
            )
        if data.discontinuities:
            losses.append(
                f"In {counted(data.discontinuities, 'step')} the successor differs from the "
                "following observation. Minari stores each observation once, so that replaced it."
            )
        if names := quoted_list(f"next.{dotted(key)}" for key in self._overwritten):
            losses.append(
                f"Where they differ from the following step's values, those replace {names}."
            )
        if names := quoted_list(dotted(key) for key in self._infos if not self._is_paired(key)):
            losses.append(
                "Minari's infos have one more row than an episode has steps, so the value at one "
                f"end of each episode is repeated in {names}."
            )
        return losses + moved_to_infos(self._infos, "Minari")

    def _write_info(
        self, group: NewHdf5Group, key: Key, place: Key, part: EpisodePart, length: int
    ) -> None:
        steps, start = part.steps, part.start
        if key not in self._kept:
            after = steps["next", *key]
            _write_after_reset(group, place, after[:1], after, start, length)
            return
        before = after = steps[key]
        if self._is_paired(key):
            after = steps["next", *key]
            is_broken = start > 0 and rows_differ(self._latest[key], before[:1])[0]
            if is_broken or rows_differ(after[:-1], before[1:]).any():
                self._overwritten[key] = None
            self._latest[key] = after[-1:]
        group.write(place, _with_final_row(before, after, part.is_last), start, length + 1)

    def _is_paired(self, key: Key) -> bool:
        """Tell whether a field is kept both for steps and for their successors."""
        return key in self._kept and ("next", *key) in self._kept

    def _shaped(self, key: Key, rows: Array) -> Array:
        objects = rows.flat if rows.dtype.hasobject else ()
        if not all(isinstance(text, str) and "\0" not in text for text in objects):
            raise InputError(
                f"'{dotted(key)}' holds a value that is not text, or a NUL character, which "
                "Minari cannot store. Drop that field, or convert to an rbtool buffer."
            )
        return rows.reshape(len(rows), *self._shapes[key])

    def _places(self, name: str, space: Space, keys: list[Key]) -> dict[Key, Key]:
        """Return each field's path. Minari reads by the space, so the two must agree."""
        root = _ROOTS[name]
        leaves = leaf_spaces(space, root)
        for key in [*keys, *leaves]:
            if key not in keys or key not in leaves or not self._fits(key, leaves[key]):
                raise InputError(
                    f"'{dotted(key)}' does not match the data's {root[0]} space, by which Minari "
                    "would read it. Correct the space, or convert to an rbtool buffer."
                )
            if not is_storable(key):
                raise InputError(f"HDF5 cannot name an array '{dotted(key)}'. Rename that field.")
            if not isinstance(leaves[key], spaces.Text):
                self._data.require_numbers([key])
            self._shapes[key] = leaves[key].shape or ()
        return {key: (name, *_stored_path(space, key[1:])) for key in keys}

    def _fits(self, key: Key, leaf: Space) -> bool:
        return math.prod(self._export.fields[key][1]) == math.prod(leaf.shape or ())


def _stored_path(space: Space, path: Key) -> Key:
    if not path:
        return ()
    prefix = _TUPLE_PREFIX if isinstance(space, spaces.Tuple) else ""
    return (prefix + path[0], *_stored_path((subspaces(space) or {})[path[0]], path[1:]))


def _with_final_row(rows: Array, successors: Array, is_last: bool) -> Array:
    return np.concatenate([rows, successors[-1:]], dtype=rows.dtype) if is_last else rows


def _write_after_reset(
    group: NewHdf5Group, place: Key, reset: Array, rows: Array, start: int, length: int
) -> None:
    """Write rows that go with the steps' successors, after one for the first observation."""
    if start == 0:
        group.write(place, np.concatenate([reset, rows]), 0, length + 1)
    else:
        group.write(place, rows, start + 1, length + 1)
