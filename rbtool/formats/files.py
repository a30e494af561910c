"""The files that a reader is given, and ways to look into them before their format is known."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from rbtool.errors import InputError, one_line

_MOST_JSON_BYTES = 64 << 20


@dataclass(frozen=True)
class DataFiles:
    """The files or folders that a user named as one dataset."""

    name: Path
    """What the user gave: a path, a glob pattern or a Minari id."""
    paths: list[Path]
    allow_pickle: bool = False

    @classmethod
    def at(cls, path: Path, allow_pickle: bool = False) -> Self:
        return cls(path, [path], allow_pickle)

    @property
    def path(self) -> Path:
        """The first path, which is the only one unless the format has shards."""
        return self.paths[0]


def first_bytes(path: Path, count: int) -> bytes:
    """Return the start of a file, or no bytes if the path is not a file."""
    if not path.is_file():
        return b""
    with path.open("rb") as file:
        return file.read(count)


def read_json_object(path: Path) -> dict[str, Any]:
    if path.stat().st_size > _MOST_JSON_BYTES:
        raise damaged(path, f"it is larger than {_MOST_JSON_BYTES >> 20} MiB")
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise damaged(path, one_line(error)) from error
    if not isinstance(content, dict):
        raise damaged(path, "it holds no JSON object")
    return content


def damaged(source: object, cause: str) -> InputError:
    """Return the error for another library's damaged file, which that library can save again."""
    return InputError(f"{source} is damaged: {cause.rstrip('.')}. Copy or save it again.")


def in_number_order(path: Path) -> list[tuple[str, int]]:
    """Return a sort key under which file 2 comes before file 10."""
    runs = re.findall(r"([^0-9]*)([0-9]*)", path.as_posix())
    return [(text, int(digits or -1)) for text, digits in runs]
