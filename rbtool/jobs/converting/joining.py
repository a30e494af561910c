"""Reading files that a shell's glob spelled out as the quoted pattern would be read."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from rbtool.data.dataset import Dataset
from rbtool.errors import InputError
from rbtool.formats.hdf5.opening import is_hdf5
from rbtool.formats.npz import open_npz
from rbtool.formats.rllib.reading import open_rllib
from rbtool.formats.rllib.shards import is_shard
from rbtool.formats.schema import apply_schema, load_schema
from rbtool.formats.tables.opening import open_tables, require_libraries
from rbtool.jobs.sources import is_path, open_source
from rbtool.wording import counted

logger = logging.getLogger(__name__)

Kind = Literal["table", "shard"]
_PICKLE, _PARQUET = b"\x80", b"PAR1"


def open_joined(sources: Sequence[Any], schema: Any, *, allow_pickle: bool) -> list[Dataset]:
    """A dataset for each source, but one for all the log files, and one for RLlib's shards."""
    groups: dict[Kind | int, list[Any]] = {}
    for number, source in enumerate(sources):
        kind = _kind(Path(source).expanduser()) if len(sources) > 1 and is_path(source) else None
        groups.setdefault(kind or number, []).append(source)
    return [
        open_source(group[0], schema, allow_pickle=allow_pickle)
        if len(group) == 1
        else _open_parts([Path(one).expanduser() for one in group], kind, schema, allow_pickle)
        for kind, group in groups.items()
    ]


def _kind(path: Path) -> Kind | None:
    """None for whatever is a whole dataset, or is better refused when it is opened alone."""
    try:
        if not path.is_file() or is_hdf5(path) or open_npz(path) is not None:
            return None
        with path.open("rb") as file:
            start = file.read(len(_PARQUET))
        if is_shard(path):
            return "shard"
        is_whole = start.startswith(_PICKLE) or (start == _PARQUET and _holds_steps(path))
    except OSError:
        return None
    return None if is_whole else "table"


def _holds_steps(path: Path) -> bool:
    require_libraries(f"Reading {path} as a table")
    from rbtool.formats.tables.parquet_files import ParquetFile
    from rbtool.formats.tables.parquet_steps import open_steps

    return open_steps([ParquetFile(path)]) is not None


def _open_parts(files: list[Path], kind: Kind | int, schema: Any, allow_pickle: bool) -> Dataset:
    seen: set[Path] = set()
    for file in files:
        if file.resolve() in seen:
            raise InputError(f"{file} is given twice, and the files form one log. Name it once.")
        seen.add(file.resolve())
    name = Path(f"{files[0]} and {counted(len(files) - 1, 'more file')}")
    logger.info(
        f"{name} are read as one log, so episodes run on from file to file. To keep unrelated "
        "logs apart, give a folder or a quoted pattern for each."
    )
    rules = None if schema is None else load_schema(schema)
    if kind == "table":
        dataset = open_tables(name, files, rules)
    elif (dataset := open_rllib(name, files, allow_pickle)) is not None and rules is not None:
        dataset = apply_schema(dataset, rules)
    if dataset is None:
        raise InputError(f"{name} are not data that rbtool reads. Check the paths.")
    return dataset
