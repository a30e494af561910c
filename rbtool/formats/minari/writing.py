"""Writing a Minari dataset in HDF5, with images kept raw."""

import json
import math
from pathlib import Path

import numpy as np
from gymnasium import spaces

from rbtool.data.spaces import Space, leaf_spaces, subspaces
from rbtool.data.steps import MISSING, REWARD, TERMINATED, TRUNCATED, Array, Key, Steps, dotted
from rbtool.errors import InputError
from rbtool.formats.common.completing import Completed
from rbtool.formats.common.extras import SUCCESSOR_MISSING, info_paths, moved_to_infos
from rbtool.formats.common.successors import rows_differ
from rbtool.formats.hdf5.writing import NewGroup, create_hdf5, is_storable
from rbtool.formats.minari.episodes import OUTCOMES, ROOTS
from rbtool.formats.minari.hdf5_episodes import EPISODE_PREFIX, MAIN_FILE, TUPLE_PREFIX
from rbtool.formats.minari.locations import (
    DATA_FOLDER,
    METADATA_FILE,
    create_namespaces,
    dataset_id_at,
)
from rbtool.formats.minari.metadata import write_metadata
from rbtool.formats.writing import Export, Piece
from rbtool.wording import counted, quoted_list


def write_minari(export: Export, path: Path) -> list[str]:
    data = Completed(export, "Minari")
    dataset_id = dataset_id_at(export.data.path.parent / export.name)
    entries, losses = write_metadata(export, dataset_id)
    if not dataset_id.endswith(export.name):
        losses.append(
            f"Minari needs an id such as name-v0, so this dataset's is {dataset_id}. Give the "
            "folder that name if you move it among Minari's datasets."
        )
    writer = _EpisodeWriter(export, data)
    folder = path / DATA_FOLDER
    folder.mkdir(parents=True)
    with create_hdf5(folder / MAIN_FILE) as root:
        for piece in data.pieces():
            length = int(export.lengths[piece.episode])
            if piece.start == 0:
                group = root.new_group(f"{EPISODE_PREFIX}{piece.episode}")
                group.set_count("id", piece.episode)
                group.set_count("total_steps", length)
            writer.write(group, piece, length)
    entries["dataset_size"] = round((folder / MAIN_FILE).stat().st_size / 1e6, 1)
    (folder / METADATA_FILE).write_text(json.dumps(entries), encoding="utf-8")
    create_namespaces(dataset_id)
    return writer.losses() + losses


class _EpisodeWriter:
    """Observations and infos have a row for each step, and one for the episode's end."""

    def __init__(self, export: Export, data: Completed) -> None:
        self._export, self._data = export, data
        self._shapes: dict[Key, tuple[int, ...]] = {}
        self._observations = self._places(
            "observations", export.observation_space, data.observations
        )
        self._actions = self._places("actions", export.action_space, data.actions)
        usable = [key for key in data.extras if data.is_numeric(key) and is_storable(key)]
        # A field and its counterpart under "next" share one array.
        self._infos = info_paths(dict.fromkeys(_without_next(key) for key in usable))
        self._kept = {key for key in usable if _without_next(key) in self._infos}
        for key in self._infos:
            if self._is_paired(key) and export.fields[key] != export.fields["next", *key]:
                self._kept.remove(("next", *key))
        self._overwritten: dict[Key, None] = {}
        self._latest: Steps = {}

    def write(self, group: NewGroup, piece: Piece, length: int) -> None:
        steps, start = piece.steps, piece.start
        for key, place in self._observations.items():
            rows = _with_last(steps[key], steps["next", *key], piece.is_last)
            group.write(place, self._shaped(key, rows), start, length + 1)
        for key, place in self._actions.items():
            group.write(place, self._shaped(key, steps[key]), start, length)
        for name, key in zip(OUTCOMES, (REWARD, TERMINATED, TRUNCATED), strict=True):
            group.write((name,), steps[key][:, 0], start, length)
        for key, place in self._infos.items():
            self._write_info(group, key, ("infos", *place), piece, length)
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

    def _write_info(self, group: NewGroup, key: Key, place: Key, piece: Piece, length: int) -> None:
        steps, start = piece.steps, piece.start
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
        group.write(place, _with_last(before, after, piece.is_last), start, length + 1)

    def _is_paired(self, key: Key) -> bool:
        return key in self._kept and ("next", *key) in self._kept

    def _shaped(self, key: Key, rows: Array) -> Array:
        if rows.dtype.hasobject and not all(
            isinstance(text, str) and "\0" not in text for text in rows.flat
        ):
            raise InputError(
                f"'{dotted(key)}' holds a value that is not text, or a NUL character, which "
                "Minari cannot store. Drop that field, or convert to an rbtool buffer."
            )
        return rows.reshape(len(rows), *self._shapes[key])

    def _places(self, name: str, space: Space, keys: list[Key]) -> dict[Key, Key]:
        """Where each field goes. Minari reads by the space, so the two must agree."""
        root = ROOTS[name]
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
    prefix = TUPLE_PREFIX if isinstance(space, spaces.Tuple) else ""
    return (prefix + path[0], *_stored_path((subspaces(space) or {})[path[0]], path[1:]))


def _without_next(key: Key) -> Key:
    return key[1:] if key[0] == "next" and len(key) > 1 else key


def _with_last(rows: Array, successors: Array, is_last: bool) -> Array:
    return np.concatenate([rows, successors[-1:]], dtype=rows.dtype) if is_last else rows


def _write_after_reset(
    group: NewGroup, place: Key, reset: Array, rows: Array, start: int, length: int
) -> None:
    """Each of `rows` goes with its step's successor, and `reset` with the first observation."""
    if start == 0:
        group.write(place, np.concatenate([reset, rows]), 0, length + 1)
    else:
        group.write(place, rows, start + 1, length + 1)
