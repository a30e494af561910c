"""The table of formats. A new format needs a file of its own and an entry in `FORMATS`.

Readers and writers are named by strings, so that each is imported only when it is tried.
"""

from dataclasses import dataclass
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING

from rbtool.formats.files import DataFiles

if TYPE_CHECKING:
    from rbtool.data.dataset import Dataset
    from rbtool.formats.export import Export


@dataclass(frozen=True)
class Format:
    """How to read and write a format. Functions are named as "module:function" in this package."""

    reader: str
    """Takes `DataFiles` and returns a `Dataset`, or None if the content is of another format."""
    writer: str | None = None
    """Takes an `Export` and a path to create. Returns warnings on what it could not store."""
    writes_folder: bool = False
    suffixes: tuple[str, ...] = ()
    """A target with one of these suffixes needs no `--to`, unless formats share the suffix."""
    has_shards: bool = False
    """Whether several files can form one dataset. Other readers are only given a single path."""
    may_merge_end_flags: bool = False
    """Whether one flag may cover terminals and time limits, so that a limit is worth seeking."""

    def read(self, files: DataFiles) -> "Dataset | None":
        if len(files.paths) > 1 and not self.has_shards:
            return None
        dataset: Dataset | None = resolve_name(f"rbtool.formats.{self.reader}")(files)
        return dataset

    def write(self, export: "Export", path: Path) -> list[str]:
        losses: list[str] = resolve_name(f"rbtool.formats.{self.writer}")(export, path)
        return losses


_HDF5 = (".h5", ".hdf5")

# Readers are tried in this order. d3rlpy's first layout looks like D4RL's, so it comes earlier.
FORMATS = {
    "minari": Format("minari:open_minari", "minari:write_minari", writes_folder=True),
    "d3rlpy": Format("d3rlpy:open_d3rlpy", "d3rlpy:write_d3rlpy", suffixes=_HDF5),
    "robomimic": Format("robomimic:open_robomimic"),
    "d4rl": Format("d4rl:open_d4rl", "d4rl:write_d4rl", suffixes=_HDF5),
    "torchrl": Format(
        "torchrl:open_torchrl",
        "torchrl:write_torchrl",
        writes_folder=True,
        may_merge_end_flags=True,
    ),
    "lerobot": Format("lerobot:open_lerobot"),
    "imitation": Format("imitation:open_imitation_npz", may_merge_end_flags=True),
    "stable-baselines": Format("imitation:open_stable_baselines"),
    "sb3": Format("sb3:open_sb3", may_merge_end_flags=True),
    "imitation-huggingface": Format(
        "imitation:open_hugging_face", has_shards=True, may_merge_end_flags=True
    ),
    "rllib": Format("rllib:open_rllib", has_shards=True, may_merge_end_flags=True),
    "parquet": Format(
        "parquet_steps:open_parquet_steps",
        "parquet_steps:write_parquet_steps",
        suffixes=(".parquet", ".pq"),
    ),
}


def recognise(files: DataFiles) -> "tuple[Format, Dataset] | None":
    """Return the first format whose reader takes the files, and the dataset that it opened."""
    for format in FORMATS.values():
        if (dataset := format.read(files)) is not None:
            return format, dataset
    return None


def writable_formats() -> list[str]:
    return [name for name, format in FORMATS.items() if format.writer]
