"""Cells as numbers. An empty cell becomes NaN."""

from typing import NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rbtool.data.steps import Array
from rbtool.logs.files import Column

EMPTY_WORDS = ("", "na", "n/a", "#n/a", "nan", "null", "<na>", "nat")
_NOT_AVAILABLE = (*EMPTY_WORDS, "none", "-", "--", "?", "–", "—", "-nan")  # noqa: RUF001
_SPREADSHEET_ERRORS = ("#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!")
_TRUE, _FALSE = ("true", "yes", "y", "t", "on", "wahr"), ("false", "no", "n", "f", "off", "falsch")
_LETTER_PAIRS = ({"y", "n"}, {"t", "f"})
_EXPONENT = r"([eE][+-]?\d+)?"
_PLAIN = rf"^[+-]?((\d+\.?\d*|\.\d+){_EXPONENT}|inf|infinity)$"
_OTHER = {".": ",", ",": "."}
SCALAR = rf"^\s*[+\-−]?(\d{{1,3}}([.,' ]\d{{3}})+|\d*)([.,]\d*)?{_EXPONENT}\s*$"  # noqa: RUF001

PRINTED = r"(?:np|numpy)\.\w+|tensor|array"
"""What NumPy and torch print before a value in parentheses."""
_PRINTED_SCALAR = rf"""^\s*(?:{PRINTED})\(\s*['"]?([^\[\](),'"]*)['"]?(?:,\s*\w+=.*)?\)\s*$"""


def unwrapped(texts: pa.Array) -> pa.Array:
    """With 1.0 for np.float64(1.0) or tensor(1.0), and True for np.True_."""
    if pc.any(pc.match_substring(texts, "(")).as_py():
        texts = pc.replace_substring_regex(texts, _PRINTED_SCALAR, r"\1")
    if pc.any(pc.match_substring(texts, "e_")).as_py():
        texts = pc.replace_substring_regex(texts, r"^\s*(?:np|numpy)\.(True|False)_\s*$", r"\1")
    return texts


def matches(texts: pa.Array, pattern: str) -> Array:
    return np.asarray(pc.fill_null(pc.match_substring_regex(texts, pattern), False))


def is_in(texts: pa.Array, words: tuple[str, ...]) -> Array:
    return np.asarray(pc.is_in(texts, pa.array(words)))


def decimal_mark(texts: pa.Array) -> str | None:
    """The mark that more of these numbers prove. Neither 1,234 nor 1.234 proves one."""
    counts = {}
    for mark, other in _OTHER.items():
        fraction = rf"\d+[{mark}](\d{{1,2}}|\d{{4,}}|\d+[eE][+-]?\d+)"
        whole = rf"(0|\d{{4,}}|\d{{1,3}}([{other}' ]\d{{3}})+)[{mark}]\d+"
        grouped = rf"[1-9]\d{{0,2}}([{other}]\d{{3}}){{2,}}"
        pattern = rf"^[+\-−]?({fraction}|{whole}|{grouped})$"  # noqa: RUF001
        counts[mark] = matches(texts, pattern).sum()
    return None if counts["."] == counts[","] else max(counts, key=counts.__getitem__)


def parse_scalars(column: Column, decimal: str | None, fix: str) -> Array:
    """Text, one number a cell, as float64.

    Args:
        decimal: The schema's mark, which overrules what the cells show.
        fix: What to do about a cell that is no number.
    """
    texts = column.cells
    if not (decimal or column.table.decimal or column.table.delimiter == ","):
        refuse_doubtful_points(column, beside_semicolons=column.table.delimiter == ";")
    if (values := _parse_plain(texts, decimal or column.table.decimal)) is not None:
        return values
    texts = pc.utf8_lower(pc.utf8_trim_whitespace(unwrapped(pc.fill_null(texts, ""))))
    if not pc.all(pc.string_is_ascii(texts)).as_py():
        texts = pc.replace_substring(pc.utf8_normalize(texts, "NFKC"), "−", "-")  # noqa: RUF001
    mark = decimal or decimal_mark(texts) or column.table.decimal
    if mark is None and (unsure := matches(texts, r"^[+-]?\d{1,3},\d{3}$")).any():
        _refuse_mark(column, int(unsure.argmax()), ",")
    empty = is_in(texts, (*_NOT_AVAILABLE, *_SPREADSHEET_ERRORS))
    true, false = is_in(texts, _TRUE), is_in(texts, _FALSE)
    texts = _without_marks(texts, mark or ".")
    is_number = matches(texts, _PLAIN)
    if (wrong := ~(is_number | empty | true | false)).any():
        row = int(wrong.argmax())
        column.refuse(row, f"{column.cell(row)} is not a number. {fix}")
    values = _to_floats(pc.if_else(is_number, texts, "nan"))
    _refuse_categories(column, texts, values)
    return np.where(true | false, true, values)


def refuse_doubtful_points(column: Column, *, beside_semicolons: bool) -> None:
    """Refuses 1.234 where it may well mean 1234, and no other cell shows the decimal mark.

    That is beside semicolons, which usually go with decimal commas, or beside a number such as 987.
    """
    if not pc.any(pc.match_substring(column.cells, ".")).as_py():
        return
    texts = pc.utf8_trim_whitespace(column.cells)
    unsure = matches(texts, r"^[+-]?[1-9]\d{0,2}\.\d{3}$")
    if not unsure.any() or decimal_mark(texts):
        return
    if beside_semicolons or matches(texts, r"^[+-]?\d{1,3}$").any():
        _refuse_mark(column, int(unsure.argmax()), ".")


def _refuse_mark(column: Column, row: int, mark: str) -> NoReturn:
    column.refuse(
        row,
        f"the {'point' if mark == '.' else 'comma'} in {column.cell(row)} could mark decimals or "
        f'thousands. In a schema, put `decimal: "{mark}"` if it marks decimals, or '
        f'`decimal: "{_OTHER[mark]}"` if it marks thousands.',
    )


def _refuse_categories(column: Column, texts: pa.Array, numbers: Array) -> None:
    """Letters stand for true and false only in a column of Y and N, or of T and F."""
    is_letter = is_in(texts, ("y", "n", "t", "f"))
    if not is_letter.any():
        return
    column.letters.update(texts.filter(is_letter).unique().to_pylist())
    has_amounts = not np.isin(numbers[~np.isnan(numbers)], (0, 1)).all()
    if has_amounts or not any(column.letters <= pair for pair in _LETTER_PAIRS):
        row = int(is_letter.argmax())
        column.refuse(
            row,
            f"{column.cell(row)} is not a number, and the column holds more than Y and N, or T "
            "and F. Give each category its own column of 0 and 1, or leave the column out with "
            "`ignore` in a schema.",
        )


def _parse_plain(texts: pa.Array, mark: str | None) -> Array | None:
    """The fast way, for cells that are each a bare number or empty."""
    if mark == ",":
        if pc.any(pc.match_substring(texts, ".")).as_py():
            return None
        texts = pc.replace_substring(texts, ",", ".")
    if pc.min(pc.binary_length(texts)).as_py() == 0:
        texts = pc.if_else(pc.equal(texts, ""), None, texts)
    try:
        _to_floats(texts[:64])  # A cast is slow to fail on many cells.
        return _to_floats(texts)
    except pa.ArrowInvalid:
        return None


def _without_marks(texts: pa.Array, mark: str) -> pa.Array:
    """With a decimal point, and nothing between the thousands."""
    separator = f"[{_OTHER[mark]}' ]"
    grouped = matches(texts, rf"^[+-]?[1-9]\d{{0,2}}({separator}\d{{3}})+([{mark}]\d*)?$")
    if grouped.any():
        texts = pc.if_else(grouped, pc.replace_substring_regex(texts, separator, ""), texts)
    return pc.replace_substring(texts, ",", ".") if mark == "," else texts


def _to_floats(cells: pa.Array) -> Array:
    return np.asarray(cells.cast(pa.float64()).to_numpy(zero_copy_only=False))
