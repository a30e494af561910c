"""JSON Lines, with an object for each row. Nested objects give dotted columns."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rbtool.data.dataset import rows_per_chunk
from rbtool.data.limits import MOST_ROW_BYTES, require_depth, require_field_count
from rbtool.errors import InputError
from rbtool.logs.files import Batch, Table, from_objects
from rbtool.logs.text_files import open_text

_BYTES_PER_CHARACTER = 8


def open_json(path: Path, encoding: str) -> Table | None:
    with open_text(path, encoding) as file:
        start = "".join("".join(filter(_is_data, file.read(4096).splitlines())).split())
    is_array = start.startswith('[{"')
    return JsonFile(path, encoding, is_array) if is_array or start.startswith('{"') else None


def _is_data(line: str) -> bool:
    return bool(line := line.strip()) and not line.startswith(("#", "//"))


class JsonFile(Table):
    format = "jsonl"
    is_typed = False

    def __init__(self, path: Path, encoding: str, is_array: bool) -> None:
        self.source = self._path = path
        self._encoding, self._is_array = encoding, is_array
        # A key may first appear in the last row.
        names: dict[str, None] = {}
        for _, records in self._blocks():
            names |= dict.fromkeys(name for record in records for name in record)
            require_field_count(path, len(names))
        super().__init__(path, list(names))

    def batches(self, columns: Sequence[str]) -> Iterator[Batch]:
        for rows, records in self._blocks():
            cells = {name: from_objects([one.get(name) for one in records]) for name in columns}
            yield Batch(cells, np.array(rows))

    def _blocks(self) -> Iterator[tuple[list[int], list[dict[str, Any]]]]:
        with open_text(self._path, self._encoding) as file:
            if self._is_array:
                entries = self._decode(file.read(MOST_ROW_BYTES), 1)
                rows = list(range(1, len(entries) + 1))
                yield rows, list(map(self._record, entries, rows))
                return
            first = 1
            while lines := file.readlines(rows_per_chunk(_BYTES_PER_CHARACTER)):
                filled = {row: line for row, line in enumerate(lines, first) if _is_data(line)}
                first += len(lines)
                if filled:
                    entries = map(self._decode, filled.values(), filled)
                    yield list(filled), list(map(self._record, entries, filled))

    def _decode(self, text: str, row: int) -> Any:
        try:
            return json.loads(text.rstrip())
        except (ValueError, RecursionError) as error:
            row += getattr(error, "lineno", 1) - 1
            raise InputError(
                f"{self.place(row)} is not JSON: {getattr(error, 'msg', 'it is too large')}. Write "
                "one whole object on each line."
            ) from error

    def _record(self, entry: Any, row: int, depth: int = 1) -> dict[str, Any]:
        if not isinstance(entry, dict):
            raise InputError(f"{self.place(row)} is not a JSON object. Write one for each step.")
        if dict not in map(type, entry.values()):
            return entry
        require_depth(self.source, depth)
        flat: dict[str, Any] = {}
        for name, value in entry.items():
            if isinstance(value, dict):
                members = self._record(value, row, depth + 1)
                flat |= {f"{name}.{member}": one for member, one in members.items()}
            else:
                flat[name] = value
        return flat
