"""Opening data of any supported format, which is told from its content."""

import glob
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

from rbtool.data.dataset import Dataset
from rbtool.data.disk.manifest import MANIFEST_FILE
from rbtool.data.disk.saved_buffer import SavedBuffer
from rbtool.errors import InputError, nearest
from rbtool.formats.files import first_bytes
from rbtool.formats.time_limits import with_time_limit
from rbtool.logs.schema import Schema, apply_schema

PartKind = Literal["table", "shard"]
_PICKLE = b"\x80"
_KNOWN = (
    "a saved buffer; Minari, D4RL, d3rlpy, TorchRL, robomimic, imitation, RLlib, LeRobot or "
    "Stable-Baselines data; or a log as CSV, Parquet, JSON Lines or npz"
)


def open_dataset(
    source: str | os.PathLike[str],
    schema: Schema | None = None,
    table_schema: Schema | None = None,
    *,
    allow_pickle: bool = False,
) -> Dataset:
    """`source` is a file, a folder, a glob pattern, or the id of a local Minari dataset."""
    path = Path(source).expanduser()
    with _reading(path):
        paths = _matches(path)
    return open_paths(path, paths, schema, table_schema, allow_pickle=allow_pickle)


def open_paths(
    name: Path,
    paths: list[Path],
    schema: Schema | None = None,
    table_schema: Schema | None = None,
    *,
    allow_pickle: bool = False,
) -> Dataset:
    """The one dataset that `paths` form together."""
    with _reading(name):
        found = next(filter(_is_found, _read_as_library_data(name, paths, allow_pickle)), None)
        if found is not None:
            schema = with_time_limit(found, schema)
            return found if schema is None else apply_schema(found, schema)

        from rbtool.logs.opening import open_tables

        if (found := open_tables(name, paths, table_schema or schema)) is not None:
            return found
    raise InputError(f"{name} is not data that rbtool reads. Give {_KNOWN}.")


def part_kind(path: Path) -> PartKind | None:
    """None for whatever is a whole dataset, or is better refused when it is opened alone."""
    from rbtool.formats.demonstrations import open_demonstrations
    from rbtool.formats.hdf5.opening import is_hdf5
    from rbtool.formats.rllib.shards import is_shard
    from rbtool.logs.opening import holds_steps

    try:
        if not path.is_file() or is_hdf5(path) or open_demonstrations(path) is not None:
            return None
        if is_shard(path):
            return "shard"
        return None if first_bytes(path, 1) == _PICKLE or holds_steps(path) else "table"
    except OSError:
        return None


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"Cannot read {error.filename or path}: {error.strerror or error}. Check the path and "
            "its permissions."
        ) from error


def _matches(path: Path) -> list[Path]:
    if path.exists():
        return [path]

    from rbtool.formats.minari.locations import local_dataset

    if (folder := local_dataset(path.as_posix())) is not None:
        return [folder]
    if matches := sorted(glob.glob(str(path), recursive=True)):  # noqa: PTH207
        return [Path(match) for match in matches]
    if glob.escape(str(path)) != str(path):
        raise InputError(f"No file matches {path}. Check the pattern.")
    siblings = [entry.name for entry in path.parent.iterdir()] if path.parent.is_dir() else []
    raise InputError(f"{path} does not exist. {nearest(path.name, siblings, 'Check the path.')}")


def _read_as_library_data(
    source: Path, paths: list[Path], allow_pickle: bool
) -> Iterator[Dataset | None]:
    """Each reader gives None for content that is not its own. Few files need them all."""
    path = paths[0]
    if len(paths) == 1 and (path / MANIFEST_FILE).is_file():
        yield SavedBuffer(path, allow_pickle=allow_pickle)

    from rbtool.formats.d3rlpy.reading import open_d3rlpy
    from rbtool.formats.d4rl.reading import open_d4rl
    from rbtool.formats.demonstrations import open_demonstrations
    from rbtool.formats.imitation import open_imitation
    from rbtool.formats.lerobot.reading import open_lerobot
    from rbtool.formats.minari.reading import open_minari
    from rbtool.formats.rllib.reading import open_rllib
    from rbtool.formats.robomimic import open_robomimic
    from rbtool.formats.sb3.reading import open_sb3
    from rbtool.formats.torchrl.reading import open_torchrl

    if len(paths) == 1:
        yield open_minari(path)
        yield open_d3rlpy(path)
        yield open_robomimic(path)
        yield open_d4rl(path)
        yield open_torchrl(path)
        yield open_lerobot(path)
        yield open_demonstrations(path)
        yield open_sb3(path, allow_pickle)
    yield open_imitation(source, paths)
    yield open_rllib(source, paths, allow_pickle)


def _is_found(dataset: Dataset | None) -> bool:
    """An empty saved buffer is false."""
    return dataset is not None
