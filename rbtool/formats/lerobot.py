"""LeRobot's datasets, v2 and v3: Parquet tables of frames, described by a `meta` folder.

They hold no final observations, and their videos are not read.
"""

import glob
import json
import math
import re
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np

from rbtool.data import limits
from rbtool.data.dataset import Dataset, Problem
from rbtool.data.steps import (
    ACTION,
    DONE,
    END_KEYS,
    EPISODE_ID,
    MISSING,
    OBSERVATION,
    REWARD,
    TERMINATED,
    TIMESTAMP,
    TRUNCATED,
    Array,
    Key,
    Steps,
    dotted,
)
from rbtool.errors import InputError, one_line
from rbtool.formats.chunks import RESERVED_NAMES, complete_flags, even_chunks, paired_chunks
from rbtool.formats.columns import as_flags, one_per_step
from rbtool.formats.files import DataFiles, damaged, in_number_order, read_json_object
from rbtool.formats.notes import (
    ENDS_NOT_RECORDED,
    RowTally,
    metadata_mismatch,
    origin,
    skipped_fields,
)
from rbtool.formats.parquet import ParquetReader, batch_arrays
from rbtool.wording import counted, quoted_list

_INFO_FILE = "meta/info.json"
_NUMERIC = re.compile(r"bool|u?int(8|16|32|64)|float(16|32|64)")
_FLAGS: dict[Key, Key] = {key: ("stored", key[-1]) for key in END_KEYS}
"""The keys that the stored flags have until it is known which rows end their episodes."""
_SCALARS = {"episode_index": EPISODE_ID, "timestamp": TIMESTAMP, dotted(REWARD): REWARD}
_SCALARS |= {dotted(key): stored for key, stored in _FLAGS.items()}
_SUCCESS: Key = ("next", "success")


def open_lerobot(files: DataFiles) -> Dataset | None:
    path = files.path
    if not (path / _INFO_FILE).is_file():
        return None
    info = read_json_object(path / _INFO_FILE)
    if "codebase_version" not in info:
        return None
    if not str(info["codebase_version"]).startswith(("v2.", "v3.")):
        raise InputError(
            f"{path} has LeRobot's layout {info['codebase_version']!r}, and rbtool reads v2 and "
            "v3. Convert it with LeRobot's own scripts."
        )
    return LeRobot(path, info)


class LeRobot(Dataset):
    format = "lerobot"

    def __init__(self, path: Path, info: dict[str, Any]) -> None:
        super().__init__(path)
        self._info, self._features = info, _read_features(path, info)
        self._files = _find_data_files(path, info)
        numeric = [name for name, feature in self._features.items() if feature.is_numeric]
        self._keys = _step_keys(numeric)
        by_key = {key: self._features.get(name) for name, key in self._keys.items()}
        observation, action = by_key.get(OBSERVATION), by_key.get(ACTION)
        self.metadata.observation_names = observation.names if observation else None
        self.metadata.action_names = action.names if action else None
        details = {name: info.get(name) for name in ("codebase_version", "robot_type", "fps")}
        self.metadata.provenance.append(origin(self.format, path, **details))

        skipped = [name for name in self._features if name not in {*self._keys, "index"}]
        if videos := [name for name in skipped if self._features[name].dtype in ("video", "image")]:
            self.note(skipped_fields(videos, "video is not decoded", "skipped_videos"))
        if others := [name for name in skipped if name not in videos]:
            self.note(skipped_fields(others, "not numbers, or a name that steps reserve"))
        self._flags = [key for key, stored in _FLAGS.items() if stored in by_key]
        if not self._flags:
            self.note(ENDS_NOT_RECORDED)

    def chunks(self) -> Iterator[Steps]:
        lengths, early_ends, row = Counter[int](), RowTally(), 0
        for steps in paired_chunks(even_chunks(self._frames(self._keys.values()))):
            ends = steps[MISSING][:, 0]
            flags = {
                key: as_flags(self.path, dotted(key), steps.pop(_FLAGS[key]), row)
                for key in self._flags
            }
            if self._flags == [DONE]:
                is_terminal = np.isin(steps[EPISODE_ID], self._terminal_episodes)
                flags[TERMINATED] = flags[DONE] & is_terminal
            stored = complete_flags(flags or {DONE: np.zeros_like(ends)})
            steps |= {key: flag & ends[:, None] for key, flag in stored.items()}
            steps[TRUNCATED] |= ends[:, None] & ~stored[DONE]
            steps[DONE] = ends[:, None].copy()

            early_ends.add(row + np.flatnonzero(stored[DONE][:, 0] & ~ends))
            episodes, counts = np.unique(steps[EPISODE_ID], return_counts=True)
            lengths.update(dict(zip(episodes.tolist(), counts.tolist(), strict=True)))
            row += len(ends)
            yield steps
        if early_ends.count:
            message = (
                f"An end is flagged in {counted(early_ends.count, 'row')} before an episode's "
                "last. Only an episode's last row was taken as its end."
            )
            self.note(Problem("terminal_before_end", "info", message, early_ends.first))
        self._compare_totals(lengths)

    @cached_property
    def _terminal_episodes(self) -> list[int]:
        """The episodes whose `next.done` is a terminal, where no other flag says so.

        LeRobot's recorders set `next.done` at every end, time limits too, so by itself it shows no
        terminal. A success does. Only its replay buffer leaves the flag off at time limits.
        """
        done: dict[int, bool] = {}
        succeeded: dict[int, bool] = {}
        paid_at_end, paid_earlier = set[int](), set[int]()
        for frames in self._frames([EPISODE_ID, _FLAGS[DONE], REWARD, _SUCCESS]):
            ids, is_done = frames[EPISODE_ID], frames[_FLAGS[DONE]] != 0
            # Later frames overwrite earlier ones, which leaves each episode's last.
            done.update(zip(ids.tolist(), is_done.tolist(), strict=True))
            if _SUCCESS in frames:
                success = frames[_SUCCESS].reshape(len(ids), -1)[:, 0] != 0
                succeeded.update(zip(ids.tolist(), success.tolist(), strict=True))
            elif REWARD in frames:
                is_paid = frames[REWARD][:, 0] != 0
                paid_at_end.update(ids[is_paid & is_done].tolist())
                paid_earlier.update(ids[is_paid & ~is_done].tolist())
        if not all(list(done.values())[:-1]):  # The last may only have been interrupted.
            return list(done)
        terminal = [episode for episode, success in succeeded.items() if success]
        # A task that pays only as it ends records its successes that way.
        terminal += [] if paid_earlier else sorted(paid_at_end)
        message = (
            "LeRobot sets 'next.done' at time limits too, so only a success counts as terminal "
            f"({len(terminal):,} of {counted(len(done), 'episode')}), and other ends as truncated. "
            "If those were terminal too, give a schema with 'ends: terminal'."
        )
        self.note(Problem(ENDS_NOT_RECORDED.kind, "info", message))
        return terminal

    def _frames(self, wanted: Collection[Key]) -> Iterator[Steps]:
        keys = {name: key for name, key in self._keys.items() if key in wanted}
        for path in self._files:
            file = ParquetReader(path)
            if absent := [name for name in self._keys if name not in file.schema.names]:
                raise InputError(
                    f"{path} lacks {quoted_list(absent)}, which {_INFO_FILE} lists. Download it "
                    "again, or correct the features."
                )
            for batch in file.batches(list(keys)):
                arrays = batch_arrays(path, batch)
                yield {
                    key: self._shaped(path, name, arrays.get((name,))) for name, key in keys.items()
                }

    def _shaped(self, path: Path, name: str, rows: Array | None) -> Array:
        """Return a column in its feature's dtype and shape, so that all files agree."""
        if rows is None or rows.dtype.kind not in "biuf":
            raise InputError(
                f"'{name}' in {path} has empty values, text, or rows of several shapes. Give it "
                "numbers of one shape in every frame."
            )
        key = self._keys[name]
        if key in _SCALARS.values():
            rows = one_per_step(path, name, rows)
            if key == REWARD:
                is_double = self._features[name].dtype == "float64"
                return rows.astype(np.float64 if is_double else np.float32)[:, None]
            return rows.astype(np.int64 if key == EPISODE_ID else np.float64)

        feature = self._features[name]
        if rows.size != len(rows) * math.prod(feature.shape):
            raise InputError(
                f"'{name}' in {path} has rows of shape {list(rows.shape[1:])}, and {_INFO_FILE} "
                f"declares {list(feature.shape)}. Correct the feature's shape."
            )
        if not np.can_cast(rows.dtype, feature.dtype, "same_kind"):
            with np.errstate(invalid="ignore"):
                if (rows.astype(feature.dtype) != rows).any():
                    raise InputError(
                        f"'{name}' in {path} holds {rows.dtype} values, and {_INFO_FILE} declares "
                        f"{feature.dtype}. Correct the feature's dtype."
                    )
        # LeRobot declares the shape [1] for any scalar, such as a counter or a discrete action.
        is_scalar = feature.shape == (1,) and not feature.dtype.startswith("float")
        return rows.astype(feature.dtype).reshape(len(rows), *(() if is_scalar else feature.shape))

    def _compare_totals(self, lengths: Counter[int]) -> None:
        for name, found in [("total_frames", lengths.total()), ("total_episodes", len(lengths))]:
            if (declared := self._info.get(name, found)) != found:
                message = f"{_INFO_FILE} gives {name} as {declared!r}, and the data has {found}"
                self.note(metadata_mismatch(name, message))
        given = _declared_lengths(self.path)
        if wrong := sorted(one for one, length in given.items() if lengths[one] != length):
            message = (
                f"The listed length is wrong for {counted(len(wrong), 'episode')}, first episode "
                f"{wrong[0]}, with {counted(lengths[wrong[0]], 'frame')} for {given[wrong[0]]:,}"
            )
            self.note(metadata_mismatch("length", message))


def _step_keys(names: list[str]) -> dict[str, Key]:
    """Return each column's key. Several observations or actions nest, and one stands alone."""
    keys = {name: key for name, key in _SCALARS.items() if name in names}
    keys["episode_index"] = EPISODE_ID
    for root, alias in [(OBSERVATION, "state"), (ACTION, "actions"), (REWARD, "reward")]:
        prefix = f"{dotted(root)}."
        parts = [name for name in names if name.startswith(prefix) and root != REWARD]
        if dotted(root) in names:
            keys[dotted(root)] = root
        elif len(parts) > 1:
            keys |= {name: (*root, name.removeprefix(prefix)) for name in parts}
        elif parts or alias in names:
            keys[parts[0] if parts else alias] = root
    for name in names:
        if name not in keys and name not in {"index", dotted(MISSING), *RESERVED_NAMES}:
            is_outcome = name.startswith("next.") and not name.startswith("next.observation")
            keys[name] = ("next", name.removeprefix("next.")) if is_outcome else (name,)
    return keys


@dataclass(frozen=True)
class _LeRobotFeature:
    dtype: str
    shape: tuple[int, ...]
    names: list[str] | None
    """The name of each value, if the feature is a vector."""

    @property
    def is_numeric(self) -> bool:
        return bool(_NUMERIC.fullmatch(self.dtype))


def _read_features(folder: Path, info: dict[str, Any]) -> dict[str, _LeRobotFeature]:
    source, entries = folder / _INFO_FILE, info.get("features")
    if not isinstance(entries, dict) or not all(isinstance(e, dict) for e in entries.values()):
        raise damaged(source, "it lists no features")
    limits.require_field_count(source, len(entries))
    features = {}
    for name, entry in entries.items():
        shape = entry["shape"] if isinstance(entry.get("shape"), list) else []
        feature = _LeRobotFeature(str(entry.get("dtype")), tuple(shape), _value_names(entry, shape))
        if feature.is_numeric:
            limits.require_size(source, name, [0, *shape], 4)
        features[name] = feature
    return features


def _find_data_files(folder: Path, info: dict[str, Any]) -> list[Path]:
    """Return the files that fit the path template, which is matched and never filled in."""
    template = str(info.get("data_path") or "data/{chunk}/{file}.parquet")
    pattern = re.sub(r"(\{[^{}]*\}|\*)+", "*", template)
    place = PureWindowsPath(pattern)  # It knows both kinds of separator, and drives.
    if place.anchor or ".." in place.parts or not place.parts:
        raise InputError(
            f"The data_path {template!r} in {folder / _INFO_FILE} leads outside the dataset. Make "
            "it relative to the dataset's folder."
        )
    files = _visible_files(folder, pattern)
    if not files:
        raise InputError(f"{folder} has no file like {template}. Download the dataset's data too.")
    return files


def _declared_lengths(folder: Path) -> dict[int, int]:
    """Return each episode's listed length, from Parquet files in v3 and JSON Lines in v2."""
    lines = folder / "meta" / "episodes.jsonl"
    entries = []
    for path in _visible_files(folder, "meta/episodes/**/*.parquet"):
        for batch in ParquetReader(path).batches(["episode_index", "length"]):
            entries += batch.to_pylist()
    try:
        if not entries and lines.is_file():
            with lines.open("rb") as stream:
                entries = [json.loads(line) for line in stream if not line.isspace()]
        return {int(entry["episode_index"]): int(entry["length"]) for entry in entries}
    except (KeyError, OverflowError, RecursionError, TypeError, ValueError) as error:
        cause = f"its list of episodes cannot be read ({one_line(error)})"
        raise damaged(folder / "meta", cause) from error


def _visible_files(folder: Path, pattern: str) -> list[Path]:
    """Return the matching files, without hidden ones such as the `._*` that macOS adds."""
    names = glob.glob(pattern, root_dir=folder, recursive=True)  # noqa: PTH207
    return sorted(filter(Path.is_file, (folder / name for name in names)), key=in_number_order)


def _value_names(entry: dict[str, Any], shape: list[Any]) -> list[str] | None:
    """Return the names of a vector's values, which may be grouped, as in {"motors": [...]}."""
    names = entry.get("names")
    groups = list(names.values()) if isinstance(names, dict) else names
    if not isinstance(groups, list):
        return None
    flat = [name for group in groups for name in (group if isinstance(group, list) else [group])]
    return flat if shape == [len(flat)] and all(isinstance(name, str) for name in flat) else None
