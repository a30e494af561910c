"""Finding and opening the small files of other libraries' datasets."""

import json
import re
from pathlib import Path
from typing import Any

from rbtool.errors import InputError, one_line

_MOST_JSON_BYTES = 64 << 20


def first_bytes(path: Path, count: int) -> bytes:
    """Empty for anything but a file."""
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
    return InputError(f"{source} is damaged: {cause.rstrip('.')}. Copy or save it again.")


def in_number_order(path: Path) -> list[tuple[str, int]]:
    """A sort key under which file 2 comes before file 10."""
    runs = re.findall(r"([^0-9]*)([0-9]*)", path.as_posix())
    return [(text, int(digits or -1)) for text, digits in runs]
