"""Demonstrations for imitation learning, in three layouts.

- The `imitation` library's npz files, which it wrote before it moved to Hugging Face datasets.
- Its Hugging Face datasets, which have a row for each episode.
- The npz files of stable-baselines 2.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from rbtool.data.dataset import Dataset
from rbtool.data.episodes import EpisodeTracker
from rbtool.data.files import require_inside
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
from rbtool.errors import InputError
from rbtool.formats.chunks import RESERVED_NAMES, complete_flags, episode_chunks, with_successors
from rbtool.formats.columns import (
    StoredColumns,
    as_flags,
    common_length,
    equal_length,
    one_per_step,
    spans,
)
from rbtool.formats.files import DataFiles, damaged, in_number_order, read_json_object
from rbtool.formats.notes import (
    ENDS_NOT_RECORDED,
    ends_not_told_apart,
    metadata_mismatch,
    origin,
    skipped_fields,
)
from rbtool.formats.npz import NpzArray, is_npz, npz_names, open_npz
from rbtool.formats.parquet import ParquetReader, arrow_errors, batch_arrays, is_parquet, validated
from rbtool.wording import counted, quoted_list

_IMITATION_ARRAYS = {"obs", "acts", "indices", "terminal"}
_BASELINES_ARRAYS = {"obs", "actions", "rewards", "episode_starts"}
_HUGGING_FACE_COLUMNS = {"obs", "acts", "terminal"}
_STATE_FILE, _SPLITS_FILE = "state.json", "dataset_dict.json"


def open_imitation_npz(files: DataFiles) -> Dataset | None:
    if is_npz(files.path) and npz_names(files.path) >= _IMITATION_ARRAYS:
        return ImitationNpz(files.path)
    return None


class _Demonstrations(Dataset):
    def __init__(self, path: Path) -> None:
        super().__init__(path, Metadata(provenance=[origin(self.format, path)]))


class ImitationNpz(_Demonstrations):
    """Each episode has one more observation than steps, and `indices` splits the steps."""

    format = "imitation"

    def chunks(self) -> Iterator[Steps]:
        with open_npz(self.path) as arrays:
            observations = _take(arrays, "obs")
            indices = one_per_step(self.path, "indices", _take(arrays, "indices").whole())
            terminal = as_flags(self.path, "terminal", _take(arrays, "terminal").whole(), 0)
            columns = _take_columns(self, arrays, {ACTION: "acts", REWARD: "rews"})
            count = columns[ACTION].shape[0]
            stops = self._episode_stops(indices, count, observations.shape[0], len(terminal))
            if terminal.any():
                self.note(ends_not_told_apart("terminal"))

            for start, stop in spans(count, [observations, *columns.values()]):
                rows = np.arange(start, stop)
                episodes = np.searchsorted(stops, rows, side="right").astype(np.int64)
                ends = rows + 1 == stops[episodes]
                # Each earlier episode's final observation moves this one's a row further on.
                shifted = rows + episodes
                seen = observations.read(int(shifted[0]), int(shifted[-1]) + 2)
                yield {
                    OBSERVATION: seen[shifted - shifted[0]],
                    NEXT_OBSERVATION: seen[shifted - shifted[0] + 1],
                    **_read_columns(columns, start, stop),
                    **complete_flags({DONE: ends, TERMINATED: ends & terminal[episodes]}),
                    EPISODE_ID: episodes,
                }

    def _episode_stops(self, indices: Array, steps: int, observations: int, flags: int) -> Array:
        """Return the row after each episode's last step, and check the other arrays' lengths."""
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


def open_hugging_face(files: DataFiles) -> Dataset | None:
    """Open a folder from `save_to_disk`, a download from the Hub, or its Parquet files."""
    paths = files.paths
    if len(paths) == 1 and files.path.is_dir():
        folder = _only_split(files.path)
        if (folder / _STATE_FILE).is_file() and (folder / "dataset_info.json").is_file():
            return HuggingFaceEpisodes(files.name, _arrow_files(folder))
        paths = [*folder.glob("[!.]*.parquet"), *folder.glob("data/[!.]*.parquet")]
    if not paths or not all(map(is_parquet, paths)):
        return None
    schema = ParquetReader(paths[0]).schema
    has_columns = {*schema.names} >= {*_HUGGING_FACE_COLUMNS, "infos"}
    # A log of single steps may have the same names, but no list of infos in a row.
    if not has_columns or schema.field("infos").type.num_fields != 1:
        return None
    return HuggingFaceEpisodes(files.name, sorted(paths, key=in_number_order))


class HuggingFaceEpisodes(_Demonstrations):
    format = "imitation"

    def __init__(self, path: Path, files: list[Path]) -> None:
        super().__init__(path)
        self._files = files

    def chunks(self) -> Iterator[Steps]:
        return episode_chunks(self, enumerate(self._episodes()))

    def _episodes(self) -> Iterator[Steps]:
        for file in self._files:
            for batch in _record_batches(file):
                names = batch.schema.names
                if not {*names} >= _HUGGING_FACE_COLUMNS:
                    raise InputError(
                        f"{self.path} is a Hugging Face dataset with {quoted_list(names)}, "
                        "and not imitation's 'obs', 'acts' and 'terminal'. If it is a log of "
                        "steps, write it as Parquet with `datasets.load_from_disk(FOLDER)"
                        ".to_parquet(FILE)`, and give that file."
                    )
                for row in range(len(batch)):
                    yield self._steps(file, batch.slice(row, 1))

    def _steps(self, file: Path, episode: Any) -> Steps:
        observations, actions = (_read_cell(file, episode, name) for name in ("obs", "acts"))
        steps = {
            OBSERVATION: observations[:-1],
            ACTION: actions,
            NEXT_OBSERVATION: observations[1:],
        }
        lengths = {"acts": len(actions), "obs, less its final row": len(observations) - 1}
        if "rews" in episode.schema.names:
            steps[REWARD] = one_per_step(file, "rews", _read_cell(file, episode, "rews"))[:, None]
            lengths["rews"] = len(steps[REWARD])
        length = equal_length(f"an episode of {file}", lengths)
        is_terminal, timed_out = bool(episode["terminal"][0].as_py()), _timed_out(episode)
        if is_terminal and timed_out is None:
            self.note(ends_not_told_apart("terminal"))
        kind_of_end = TERMINATED if is_terminal and not timed_out else TRUNCATED
        return steps | complete_flags({kind_of_end: np.arange(length) == length - 1})


def _only_split(folder: Path) -> Path:
    """Return the one dataset in a saved `DatasetDict`, or the folder itself if it is none."""
    if not (folder / _SPLITS_FILE).is_file():
        return folder
    splits = sorted(file.parent for file in folder.glob(f"*/{_STATE_FILE}"))
    if len(splits) > 1:
        raise InputError(
            f"{folder} holds several Hugging Face datasets. Name one, such as {splits[0]}."
        )
    return splits[0] if splits else folder


def _arrow_files(folder: Path) -> list[Path]:
    """Return the files that the dataset's state lists. Its folder may also hold caches."""
    match read_json_object(folder / _STATE_FILE):
        case {"_data_files": [*entries]} if all(isinstance(one, dict) for one in entries):
            return [require_inside(folder, folder / str(one.get("filename"))) for one in entries]
    raise damaged(folder / _STATE_FILE, "it lists no data files")


def _record_batches(path: Path) -> Iterator[Any]:
    if is_parquet(path):
        yield from ParquetReader(path).batches()
        return
    with arrow_errors(path):
        import pyarrow as pa

        with pa.memory_map(str(path)) as source:
            yield from map(validated, pa.ipc.open_stream(source))


def _read_cell(file: Path, episode: Any, name: str) -> Array:
    rows = batch_arrays(file, episode.select([name])).get((name,))
    if rows is None or rows.ndim < 2 or not rows.size or rows.dtype.kind not in "biuf":
        raise InputError(
            f"In an episode of {file}, '{name}' is not a list of numbers of one shape. Save the "
            "trajectories again with imitation.data.serialize.save."
        )
    return np.asarray(rows[0])


def _timed_out(episode: Any) -> bool | None:
    """Return what the last step's info says, if it was kept. Infos are jsonpickle, read as JSON."""
    try:
        timed_out = json.loads(episode["infos"][0][-1].as_py())["TimeLimit.truncated"]
    except (LookupError, RecursionError, TypeError, ValueError):
        return None
    return timed_out if isinstance(timed_out, bool) else None


def open_stable_baselines(files: DataFiles) -> Dataset | None:
    names = npz_names(files.path) if is_npz(files.path) else set()
    if names == _BASELINES_ARRAYS or names >= {*_BASELINES_ARRAYS, "episode_returns"}:
        return StableBaselines(files.path)
    return None


class StableBaselines(_Demonstrations):
    """Episodes are flagged at their start, and have no final observation or kind of end."""

    format = "stable-baselines"
    _STARTS: Key = ("episode_starts",)

    def chunks(self) -> Iterator[Steps]:
        self.note(ENDS_NOT_RECORDED)
        episodes, returns = EpisodeTracker(), np.zeros(0)
        with open_npz(self.path) as arrays:
            declared = None
            if "episode_returns" in arrays:
                declared = _take(arrays, "episode_returns").whole().reshape(-1)
            names = {OBSERVATION: "obs", ACTION: "actions", REWARD: "rewards"}
            columns = _take_columns(self, arrays, names | {self._STARTS: "episode_starts"})
            count = columns[ACTION].shape[0]
            for start, stop in spans(count, columns.values()):
                steps = _read_columns(columns, start, stop + 1)  # One more row, for its successor.
                if steps[ACTION].dtype.kind in "iu" and steps[ACTION].shape[1:] == (1,):
                    steps[ACTION] = steps[ACTION][:, 0]  # That is how it stores a Discrete action.
                starts = as_flags(self.path, "episode_starts", steps.pop(self._STARTS), start)
                ends = np.append(starts[1:], True)
                steps = take_rows(with_successors(steps, ends), slice(stop - start))
                ends = ends[: stop - start]
                ids = steps[EPISODE_ID] = episodes.split(None, ends).episode_of_each_row
                if stop == count and declared is not None and ids[-1] == len(declared):
                    ends[-1] = False  # The recording stopped before this episode had a return.
                returns = np.pad(returns, (0, episodes.episodes - len(returns)))
                np.add.at(returns, ids, steps[REWARD][:, 0])
                yield steps | complete_flags({TRUNCATED: ends})
        if declared is not None and count:
            self._compare_returns(declared, returns)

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
        self.note(metadata_mismatch("episode_returns", f"'episode_returns' {disagreement}"))


def _take(arrays: dict[str, NpzArray], name: str) -> NpzArray:
    """Remove an array from those of an npz file, and return it if it holds numbers."""
    array = arrays.pop(name)
    if not _is_numeric(array):
        raise InputError(
            f"'{name}' in {array.source} is not an array of numbers, but a pickle, text or one "
            "value. Export the data again with plain arrays."
        )
    return array


def _take_columns(
    dataset: Dataset, arrays: dict[str, NpzArray], names: dict[Key, str]
) -> StoredColumns:
    """Return the named arrays under their keys, and any others that have a row for each step."""
    columns: StoredColumns = {
        key: _take(arrays, name) for key, name in names.items() if name in arrays
    }
    length, skipped = common_length(columns.values()), []
    for name, array in arrays.items():
        if _is_numeric(array) and array.shape[0] == length and name not in RESERVED_NAMES:
            columns[name,] = array
        else:
            skipped.append(name)
    if skipped:
        dataset.note(skipped_fields(skipped, "pickled, or not numbers for each step"))
    return columns


def _read_columns(columns: StoredColumns, start: int, stop: int) -> Steps:
    steps = {key: column.read(start, stop) for key, column in columns.items()}
    if rewards := columns.get(REWARD):
        steps[REWARD] = one_per_step(rewards.source, rewards.name, steps[REWARD])[:, None]
    return steps


def _is_numeric(array: NpzArray) -> bool:
    return bool(array.shape) and array.content == "numbers"
