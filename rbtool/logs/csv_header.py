"""Finding a delimited file's separator and header among its first lines."""

import csv
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from rbtool.logs.numbers import PRINTED

DELIMITERS = {"\t": "tabs", ";": "semicolons", ",": "commas", "|": "bars", " ": "spaces"}
_MOST_TITLE_ROWS = 50
_VALUE = re.compile(rf"[\s\[(+\-−.,]*(\d[\d\s.,;:+\-eETZ/\[\]()]*|({PRINTED})\(.*)")  # noqa: RUF001


class Layout(NamedTuple):
    delimiter: str
    names: list[str]
    title_lines: int
    data_start: int
    """The number of lines before the data."""
    has_units: bool
    sample: list[list[str]]
    """The first rows of data."""


def split_rows(lines: Sequence[str], delimiter: str) -> list[tuple[int, list[str]]]:
    """Each row, with the number of lines before it. A quoted cell may span lines."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    rows, start = [], 0
    for cells in reader:
        rows.append((start, cells))
        start = reader.line_num
    return rows


def find_layout(lines: Sequence[str], count_known: Callable[[list[str]], int]) -> Layout | None:
    """The header is the row that has the most names, above all ones that we look for."""
    best, best_score = None, 0
    for delimiter in DELIMITERS:
        try:
            rows = [row for row in split_rows(lines, delimiter) if _filled(row[1])]
        except csv.Error:
            continue
        for position, (_, cells) in enumerate(rows[:_MOST_TITLE_ROWS]):
            below = [cells for _, cells in rows[position + 1 : position + 21]]
            names = _names(cells, delimiter)
            filled = _filled(names)
            widths = sorted(map(len, below)) or [0 if position else len(names)]
            if len(filled) < 2 or widths[len(widths) // 2] < len(filled):
                continue
            known = count_known(filled)
            if known or 2 * _count_values(filled) < len(filled):
                score = len(filled) + 3 * known if known or any(map(_count_values, below)) else 0
                if score > best_score:
                    best, best_score = (delimiter, rows, position), score
    return best and _layout(*best, len(lines))


def _layout(
    delimiter: str, rows: list[tuple[int, list[str]]], position: int, line_count: int
) -> Layout:
    start, cells = rows[position]
    below = rows[position + 1 :]
    has_units = len(below) > 1 and _are_units(below[0][1], below[1][1])
    below = below[has_units:]
    names = _names(cells, delimiter)
    if below and all(len(row) == len(names) + 1 and row[-1].strip() for _, row in below):
        # R writes no cell above its row names. Commas in numbers would widen rows too.
        firsts = [row[0].strip() for _, row in below]
        if firsts == [str(number + 1) for number in range(len(firsts))]:
            names.insert(0, "")
    data_start = below[0][0] if below else line_count
    return Layout(delimiter, names, start, data_start, has_units, [row for _, row in below])


def _are_units(cells: list[str], following: list[str]) -> bool:
    words = {cell.strip().lower() for cell in _filled(cells)}
    is_data = words & {"nan", "na", "null", "true", "false"} or cells[0].startswith("#")
    return not is_data and not _count_values(cells) and _count_values(following) > 0


def _names(cells: list[str], delimiter: str) -> list[str]:
    """NumPy writes its header as a comment."""
    names = [" ".join(cell.replace("\ufeff", "").split()) for cell in cells]
    if delimiter == " " and names[0] == "#":
        return names[1:]
    return [names[0].removeprefix("#").strip(), *names[1:]]


def _filled(cells: list[str]) -> list[str]:
    return [cell for cell in cells if cell.strip()]


def _count_values(cells: list[str]) -> int:
    return sum(bool(_VALUE.fullmatch(cell)) for cell in cells)
