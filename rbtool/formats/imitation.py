"""imitation's Hugging Face datasets, which have a row for each episode. `npz` reads older files."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from rbtool.data.dataset import Dataset
from rbtool.data.files import require_inside
from rbtool.data.metadata import Metadata
from rbtool.data.steps import (
    ACTION,
    DONE,
    NEXT_OBSERVATION,
    OBSERVATION,
    REWARD,
    TERMINATED,
    Array,
    Steps,
)
from rbtool.errors import InputError, missing_extra, one_line
from rbtool.formats.common import notes
from rbtool.formats.common.columns import complete_flags, one_per_step, require_equal_lengths
from rbtool.formats.common.gathering import gathered
from rbtool.formats.files import damaged, in_number_order, read_json_object
from rbtool.formats.parquet import ParquetReader, batch_arrays, is_parquet, validated
from rbtool.wording import quoted_list

_STATE_FILE, _SPLITS_FILE = "state.json", "dataset_dict.json"
_COLUMNS = {"obs", "acts", "terminal"}


def open_imitation(source: Path, paths: list[Path]) -> Dataset | None:
    """`paths` are a folder from `save_to_disk`, a download from the Hub, or its Parquet files."""
    first = paths[0]
    if len(paths) == 1 and (first / _SPLITS_FILE).is_file():
        splits = sorted(file.parent for file in first.glob(f"*/{_STATE_FILE}"))
        if len(splits) > 1:
            raise InputError(
                f"{first} holds several Hugging Face datasets. Name one, such as {splits[0]}."
            )
        first = splits[0] if splits else first
    if len(paths) == 1 and all((first / n).is_file() for n in (_STATE_FILE, "dataset_info.json")):
        return HuggingFaceEpisodes(source, _arrow_files(first))
    if len(paths) == 1 and first.is_dir():
        paths = [*first.glob("[!.]*.parquet"), *first.glob("data/[!.]*.parquet")]
    if not paths or not all(map(is_parquet, paths)):
        return None
    schema = ParquetReader(paths[0]).schema
    # A log of single steps may have the same names, but no list of infos in a row.
    if not {*schema.names} >= {*_COLUMNS, "infos"} or schema.field("infos").type.num_fields != 1:
        return None
    return HuggingFaceEpisodes(source, sorted(paths, key=in_number_order))


class HuggingFaceEpisodes(Dataset):
    format = "imitation"

    def __init__(self, path: Path, files: list[Path]) -> None:
        super().__init__(path, Metadata(provenance=[notes.origin(self.format, path)]))
        self._files = files

    def chunks(self) -> Iterator[Steps]:
        return gathered(self, enumerate(self._episodes()))

    def _episodes(self) -> Iterator[Steps]:
        for file in self._files:
            for batch in _batches(file):
                if not {*batch.schema.names} >= _COLUMNS:
                    raise InputError(
                        f"{self.path} is a Hugging Face dataset with "
                        f"{quoted_list(batch.schema.names)}, "
                        "and not imitation's 'obs', 'acts' and 'terminal'. If it is a log of "
                        "steps, write it as Parquet with `datasets.load_from_disk(FOLDER)"
                        ".to_parquet(FILE)`, and give that file."
                    )
                for row in range(len(batch)):
                    yield self._steps(file, batch.slice(row, 1))

    def _steps(self, file: Path, episode: Any) -> Steps:
        observations, actions = (_rows(file, episode, name) for name in ("obs", "acts"))
        steps = {
            OBSERVATION: observations[:-1],
            ACTION: actions,
            NEXT_OBSERVATION: observations[1:],
        }
        lengths = {"acts": len(actions), "obs, less its final row": len(observations) - 1}
        if "rews" in episode.schema.names:
            steps[REWARD] = one_per_step(file, "rews", _rows(file, episode, "rews"))[:, None]
            lengths["rews"] = len(steps[REWARD])
        require_equal_lengths(f"an episode of {file}", lengths)
        is_terminal, timed_out = bool(episode["terminal"][0].as_py()), _timed_out(episode)
        if is_terminal and timed_out is None:
            self.note(notes.ends_not_told_apart("terminal"))
        ends = np.arange(len(actions)) == len(actions) - 1
        return steps | complete_flags(
            {DONE: ends, TERMINATED: ends & (is_terminal and not timed_out)}
        )


def _arrow_files(folder: Path) -> list[Path]:
    """Only those that the state lists, since the folder may also hold caches."""
    match read_json_object(folder / _STATE_FILE):
        case {"_data_files": [*entries]} if all(isinstance(one, dict) for one in entries):
            return [require_inside(folder, folder / str(one.get("filename"))) for one in entries]
    raise damaged(folder / _STATE_FILE, "it lists no data files")


def _batches(path: Path) -> Iterator[Any]:
    if is_parquet(path):
        yield from ParquetReader(path).batches()
        return
    try:
        import pyarrow as pa
    except ImportError as error:
        raise missing_extra(f"Reading {path}", "tables") from error
    try:
        with pa.memory_map(str(path)) as source:
            yield from map(validated, pa.ipc.open_stream(source))
    except (pa.ArrowException, OSError) as error:
        raise damaged(path, one_line(error)) from error


def _rows(file: Path, episode: Any, name: str) -> Array:
    rows = batch_arrays(file, episode.select([name])).get((name,))
    if rows is None or rows.ndim < 2 or not rows.size or rows.dtype.kind not in "biuf":
        raise InputError(
            f"In an episode of {file}, '{name}' is not a list of numbers of one shape. Save the "
            "trajectories again with imitation.data.serialize.save."
        )
    return np.asarray(rows[0])


def _timed_out(episode: Any) -> bool | None:
    """What the last step's info says, if it was kept. An info is jsonpickle, read as plain JSON."""
    try:
        timed_out = json.loads(episode["infos"][0][-1].as_py())["TimeLimit.truncated"]
    except (LookupError, RecursionError, TypeError, ValueError):
        return None
    return timed_out if isinstance(timed_out, bool) else None
