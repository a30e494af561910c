"""Reading files that a shell's glob spelled out as the quoted pattern would be read."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rbtool.data.dataset import Dataset
from rbtool.errors import InputError
from rbtool.formats.detection import PartKind, open_paths, part_kind
from rbtool.jobs.sources import is_path, open_source
from rbtool.logs.schema import load_schema
from rbtool.wording import counted

logger = logging.getLogger(__name__)


def open_joined(sources: Sequence[Any], schema: Any, *, allow_pickle: bool) -> list[Dataset]:
    """A dataset for each source, but one for all the log files, and one for RLlib's shards."""
    groups: dict[PartKind | int, list[Any]] = {}
    for number, source in enumerate(sources):
        may_be_part = len(sources) > 1 and is_path(source)
        kind = part_kind(Path(source).expanduser()) if may_be_part else None
        groups.setdefault(kind or number, []).append(source)
    return [
        open_source(group[0], schema, allow_pickle=allow_pickle)
        if len(group) == 1
        else _open_parts([Path(one).expanduser() for one in group], schema, allow_pickle)
        for group in groups.values()
    ]


def _open_parts(files: list[Path], schema: Any, allow_pickle: bool) -> Dataset:
    seen: set[Path] = set()
    for file in files:
        if file.resolve() in seen:
            raise InputError(f"{file} is given twice, and the files form one log. Name it once.")
        seen.add(file.resolve())
    name = Path(f"{files[0]} and {counted(len(files) - 1, 'more file')}")
    rules = None if schema is None else load_schema(schema)
    dataset = open_paths(name, files, rules, allow_pickle=allow_pickle)
    logger.info(
        f"{name} are read as one log, so episodes run on from file to file. To keep unrelated "
        "logs apart, give a folder or a quoted pattern for each."
    )
    return dataset
