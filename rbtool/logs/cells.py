"""Reading a column's cells as numbers, vectors, labels or ids.

An empty cell becomes NaN. `parse_numbers` takes cells of any type, and hands text on to the parser
of printed vectors or to that of single numbers. The functions for labels and ids come last.
"""

import contextlib
import hashlib
from collections.abc import Sequence
from dataclasses import replace
from typing import NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rbtool.data.limits import require_size
from rbtool.data.statistics import MOST_DISTINCT
from rbtool.data.steps import Array
from rbtool.errors import InputError, nearest
from rbtool.logs.actions import Labels
from rbtool.logs.names import (
    EMPTY_AMONG_NUMBERS,
    EMPTY_WORDS,
    FALSE_WORDS,
    FAULT_WORDS,
    FAULTS_AMONG_NUMBERS,
    TRUE_WORDS,
    id_key,
    label_key,
)
from rbtool.logs.row_arrays import are_empty
from rbtool.logs.table import Cells, Table, TableColumn, plain_cells
from rbtool.wording import counted

NO_ID = 0
"""The id of a row whose cell for it is empty."""

_LETTER_PAIRS = ({"y", "n"}, {"t", "f"})
_EXPONENT = r"([eE][+-]?\d+)?"
_PLAIN = rf"^[+-]?((\d+\.?\d*|\.\d+){_EXPONENT}|inf|infinity)$"
_OTHER_MARK = {".": ",", ",": "."}
SCALAR = rf"^\s*[+\-−]?(\d{{1,3}}([.,' ]\d{{3}})+|\d*)([.,]\d*)?{_EXPONENT}\s*$"  # noqa: RUF001
"""A cell that holds one number, with any decimal mark and any mark between thousands."""

PRINTED = r"(?:np|numpy)\.\w+|tensor|array"
"""What NumPy and torch print before a value in parentheses."""
_PRINTED_SCALAR = rf"""^\s*(?:{PRINTED})\(\s*['"]?([^\[\](),'"]*)['"]?(?:,\s*\w+=.*)?\)\s*$"""

_NUMBER = r"[+-]?[\d.]+([eE][+-]?\d+)?"
_GROUPED = r"\b([1-9]\d{0,2})\.(\d{3})(?:\.(\d{3}))?(?:\.(\d{3}))?\b"
_HAS_VALUE = r"(?i)\d|true|false"
_BRACKETED = r"^\s*((array|tensor)\(\s*\[|[\[{]|\(.*[,\s])"
_UNBRACKETED = rf"^\s*{_NUMBER}([\s,;|]+{_NUMBER})+\s*$"
_WRAPPING = rf",\s*(dtype|device|requires_grad|grad_fn|shape)=[^)]*|({PRINTED})\(|[\[\](){{}}]"
_FIX = "Correct the cell, or leave the column out in a schema."


def parse_numbers(column: TableColumn, decimal: str | None = None, fix: str = _FIX) -> Array:
    """Return a column as numbers, with an axis more for each level of vectors in its cells.

    Typed cells keep their dtype, unless it takes NaN to mark the empty ones.

    Args:
        decimal: The schema's decimal mark, which overrules what the cells show.
        fix: The advice for a cell that is no number.
    """
    cells = column.cells
    if isinstance(cells, np.ndarray):
        return cells
    kind = cells.type
    if isinstance(kind, pa.FixedShapeTensorType) and not kind.permutation:
        values = parse_numbers(replace(column, cells=cells.storage), decimal, fix)
        return values.reshape(len(cells), *kind.shape)
    if isinstance(kind, pa.BaseExtensionType):
        return parse_numbers(replace(column, cells=cells.storage), decimal, fix)
    if pa.types.is_string(kind):
        # The sample is from all over the batch, since the first ones may be empty.
        sample = cells.take(np.linspace(0, len(cells) - 1, min(len(cells), 64)).astype(int))
        sample = sample.filter(matches(sample, _HAS_VALUE))
        sample = sample if len(sample) else cells.filter(matches(cells, _HAS_VALUE))[:64]
        if 2 * _hold_vectors(sample).sum() > len(sample):
            return _parse_printed_vectors(column, decimal, fix)
        return _parse_scalars(column, decimal, fix)
    if pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind):
        return _parse_lists(column, decimal, fix)
    if pa.types.is_integer(kind) or pa.types.is_floating(kind):
        return np.asarray(cells.to_numpy(zero_copy_only=False))
    if pa.types.is_boolean(kind) and not cells.null_count:
        return np.asarray(cells)
    if pa.types.is_boolean(kind) or pa.types.is_decimal(kind) or pa.types.is_null(kind):
        return np.asarray(cells.cast(pa.float64()).to_numpy(zero_copy_only=False))
    column.refuse(0, f"its cells are of the type {kind}, not numbers. {fix}")


def _parse_printed_vectors(column: TableColumn, decimal: str | None, fix: str) -> Array:
    """Read vectors as Python, NumPy and torch print them. A printed matrix becomes flat."""
    texts = pc.fill_null(column.cells, "")
    if (shortened := matches(texts, r"\.\.\.")).any():
        column.refuse(
            int(shortened.argmax()),
            "the vector was printed with '...' for some of its values. Write it with tolist().",
        )
    empty = is_in(pc.utf8_lower(pc.utf8_trim_whitespace(texts)), (*EMPTY_WORDS, "none"))
    # Between digits, a comma is a decimal mark only if something else separates the numbers.
    sample = texts[:1000]
    is_decimal = (matches(sample, r"\d,\d") & matches(sample, r"\d\s*[;\s]\s*-?\d|\d, ")).any()
    if decimal == "," or is_decimal:
        if decimal == ",":
            texts = pc.replace_substring_regex(texts, _GROUPED, r"\1\2\3\4")
        texts = pc.replace_substring_regex(texts, r"(\d),(\d)", r"\1.\2")
    if matches(texts, r"[a-df-z]").any():
        texts = pc.replace_substring_regex(texts, _WRAPPING, " ")
    for mark in "[](){},;|":
        texts = pc.replace_substring(texts, mark, " ")
    texts = pc.if_else(empty, None, pc.utf8_trim_whitespace(texts))
    lists = pc.utf8_split_whitespace(texts)
    if not (decimal or is_decimal or column.table.decimal) and matches(sample, ";").any():
        rows = column.rows[np.asarray(pc.list_parent_indices(lists))]
        items = replace(column, cells=lists.flatten(), rows=rows)
        _refuse_doubtful_points(items, beside_semicolons=True)
    return _parse_lists(replace(column, cells=lists), ".", fix)


def _parse_lists(column: TableColumn, decimal: str | None, fix: str) -> Array:
    """Read cells that are lists of one length. An empty cell becomes a row of NaN."""
    lengths = np.asarray(pc.fill_null(pc.list_value_length(column.cells), 0))
    if not (filled := lengths > 0).any():
        return np.full(len(lengths), np.nan)
    sizes, counts = np.unique(lengths[filled], return_counts=True)
    width = int(sizes[counts.argmax()])
    if (wrong := filled & (lengths != width)).any():
        row = int(wrong.argmax())
        found = counted(lengths[row], "value")
        column.refuse(row, f"the vector has {found}, and most have {width}. Correct the cell.")
    require_size(column.table.source, column.name, [len(lengths), width], 8)
    rows = np.repeat(column.rows[filled], width)
    items = replace(column, cells=plain_cells(column.cells.flatten()), rows=rows)
    values = parse_numbers(items, decimal, fix)
    values = values.reshape(-1, width, *values.shape[1:])
    if filled.all():
        return values
    padded = np.full((len(lengths), *values.shape[1:]), np.nan, np.result_type(values, np.float32))
    padded[filled] = values
    return padded


def _hold_vectors(texts: pa.Array) -> Array:
    return matches(texts, _BRACKETED) | (matches(texts, _UNBRACKETED) & ~matches(texts, SCALAR))


def _parse_scalars(column: TableColumn, decimal: str | None, fix: str) -> Array:
    """Read text with one number in each cell as float64. True and false are 1 and 0."""
    texts = column.cells
    if not (decimal or column.table.decimal or column.table.delimiter == ","):
        _refuse_doubtful_points(column, beside_semicolons=column.table.delimiter == ";")
    if (values := _parse_plain(texts, decimal or column.table.decimal)) is not None:
        return values
    texts = pc.utf8_lower(pc.utf8_trim_whitespace(_unwrapped(pc.fill_null(texts, ""))))
    if not pc.all(pc.string_is_ascii(texts)).as_py():
        texts = pc.replace_substring(pc.utf8_normalize(texts, "NFKC"), "−", "-")  # noqa: RUF001
    mark = decimal or decimal_mark(texts) or column.table.decimal
    if mark is None and (unsure := matches(texts, r"^[+-]?\d{1,3},\d{3}$")).any():
        _refuse_mark(column, int(unsure.argmax()), ",")
    empty = is_in(texts, (*EMPTY_AMONG_NUMBERS, *FAULTS_AMONG_NUMBERS))
    true, false = is_in(texts, TRUE_WORDS), is_in(texts, FALSE_WORDS)
    texts = _without_marks(texts, mark or ".")
    is_number = matches(texts, _PLAIN)
    column.refuse_any(~(is_number | empty | true | false), f"is not a number. {fix}")
    values = _to_floats(pc.if_else(is_number, texts, "nan"))
    _refuse_categories(column, texts, values)
    return np.where(true | false, true, values)


def _parse_plain(texts: pa.Array, mark: str | None) -> Array | None:
    """Read cells quickly, or return None unless each is a bare number or empty."""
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
    """Rewrite numbers with a decimal point, and with nothing between the thousands."""
    separator = f"[{_OTHER_MARK[mark]}' ]"
    grouped = matches(texts, rf"^[+-]?[1-9]\d{{0,2}}({separator}\d{{3}})+([{mark}]\d*)?$")
    if grouped.any():
        texts = pc.if_else(grouped, pc.replace_substring_regex(texts, separator, ""), texts)
    return pc.replace_substring(texts, ",", ".") if mark == "," else texts


def _to_floats(cells: pa.Array) -> Array:
    return np.asarray(cells.cast(pa.float64()).to_numpy(zero_copy_only=False))


def decimal_mark(texts: pa.Array) -> str | None:
    """Return the decimal mark that more of these cells prove. 1,234 and 1.234 prove neither."""
    counts = {}
    for mark, other in _OTHER_MARK.items():
        fraction = rf"\d+[{mark}](\d{{1,2}}|\d{{4,}}|\d+[eE][+-]?\d+)"
        whole = rf"(0|\d{{4,}}|\d{{1,3}}([{other}' ]\d{{3}})+)[{mark}]\d+"
        grouped = rf"[1-9]\d{{0,2}}([{other}]\d{{3}}){{2,}}"
        pattern = rf"^[+\-−]?({fraction}|{whole}|{grouped})$"  # noqa: RUF001
        counts[mark] = matches(texts, pattern).sum()
    return None if counts["."] == counts[","] else max(counts, key=counts.__getitem__)


def _refuse_doubtful_points(column: TableColumn, *, beside_semicolons: bool) -> None:
    """Refuse 1.234 where it may well mean 1234, and no other cell shows the decimal mark.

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


def _refuse_mark(column: TableColumn, row: int, mark: str) -> NoReturn:
    column.refuse(
        row,
        f"the {'point' if mark == '.' else 'comma'} in {column.cell(row)} could mark decimals or "
        f'thousands. In a schema, put `decimal: "{mark}"` if it marks decimals, or '
        f'`decimal: "{_OTHER_MARK[mark]}"` if it marks thousands.',
    )


def _refuse_categories(column: TableColumn, texts: pa.Array, numbers: Array) -> None:
    """Refuse single letters, unless the column holds only Y and N, or only T and F."""
    is_letter = is_in(texts, ("y", "n", "t", "f"))
    if not is_letter.any():
        return
    column.letters.update(texts.filter(is_letter).unique().to_pylist())
    has_amounts = not np.isin(numbers[~np.isnan(numbers)], (0, 1)).all()
    if has_amounts or not any(column.letters <= pair for pair in _LETTER_PAIRS):
        column.refuse_any(
            is_letter,
            "is not a number, and the column holds more than Y and N, or T and F. In a schema, "
            "list it under `categories` if it is observed, or leave it out with `ignore`.",
        )


def numeric_columns(tables: Sequence[Table], ignored: list[str], *, is_sparse: bool) -> set[str]:
    """Return the columns that start with numbers. A stray word in one is refused when it is read.

    Args:
        is_sparse: Look beyond the first batch, since a signal's first reading may come late.
    """
    unseen = [name for name in tables[0].header.columns if name not in ignored]
    numeric = set()
    for table in tables:
        names = [name for name in unseen if name in table.header.columns]
        for batch in table.batches(names) if names else ():
            for name in [name for name in unseen if name in batch.cells]:
                if len(cells := _filled_cells(batch.cells[name])):
                    unseen.remove(name)
                    if _starts_with_numbers(TableColumn(table, name, cells, batch.rows)):
                        numeric.add(name)
            if not (is_sparse and unseen):
                return numeric
    return numeric


def _filled_cells(cells: Cells) -> Cells:
    if isinstance(cells, np.ndarray):
        return cells
    if pa.types.is_string(cells.type):
        return cells.filter(pc.not_equal(cells, ""))
    return cells.drop_null()


def _starts_with_numbers(column: TableColumn) -> bool:
    for start in range(0, min(len(column.cells), 30), 10):
        some = replace(column, cells=column.cells[start : start + 10])
        some = replace(some, rows=column.rows[: len(some.cells)])
        with contextlib.suppress(InputError):
            if not np.isnan(parse_numbers(some, column.table.decimal or ".")).all():
                return True
    return False


def holds_labels(column: TableColumn) -> bool:
    """Tell whether most of a column's filled cells are words."""
    if isinstance(column.cells, np.ndarray) or not pa.types.is_string(column.cells.type):
        return False
    texts = pc.utf8_lower(as_text(column))
    texts = texts.filter(~is_in(texts, (*EMPTY_WORDS, *FAULT_WORDS)))
    numbers = matches(texts, SCALAR) | _hold_vectors(texts) | is_in(texts, ("true", "false"))
    return bool(2 * numbers.sum() < len(texts))


def equals_label(column: TableColumn, label: str) -> Array:
    """Return 1 where a cell holds the label, 0 where it holds another, and NaN if it is empty.

    An empty label asks whether the cell is empty.
    """
    texts, indices = distinct_texts(column)
    wanted, keys = label_key(label), map(label_key, texts)
    found = [
        key == wanted or (np.nan if wanted and key in ("", *FAULT_WORDS) else 0) for key in keys
    ]
    return np.array(found, float)[indices]


def are_filled(column: TableColumn) -> Array:
    cells = column.cells
    if isinstance(cells, np.ndarray):
        return ~are_empty(cells)
    if pa.types.is_string(cells.type):
        return matches(cells, r"\S")
    return ~np.asarray(cells.is_null(nan_is_null=True))


def are_faults(column: TableColumn, among: Array) -> Array:
    """Mark those of some cells that say that a value was wanted, and could not be had."""
    faults = np.zeros_like(among)
    if among.any() and not isinstance(column.cells, np.ndarray) and column.cells.type == "string":
        texts = pc.utf8_lower(pc.utf8_trim_whitespace(column.cells.filter(among)))
        faults[among] = is_in(texts, FAULTS_AMONG_NUMBERS)
    return faults


def parse_ids(columns: list[TableColumn]) -> Array:
    """Return a hash of each row's cells, since a table of all ids would grow with the data."""
    ids, empty = np.zeros(len(columns[0].rows), np.int64), np.zeros(len(columns[0].rows), bool)
    for column in columns:
        texts, indices = distinct_texts(column)
        keys = [id_key(text) for text in texts]
        hashes = b"".join(hashlib.blake2b(key.encode(), digest_size=8).digest() for key in keys)
        ids = ids * 1_000_003 + np.frombuffer(hashes, np.int64)[indices]
        empty |= np.array([key.lower() in ("", "nan") for key in keys])[indices]
    return np.where(empty, NO_ID, ids)


def encode_labels(column: TableColumn, labels: Labels) -> Array:
    """Return each cell's number among the labels, which gain new ones unless they are given."""
    texts, indices = distinct_texts(column)
    for position, text in enumerate(texts):
        if np.isnan(labels.code(text)) and label_key(text) not in (*EMPTY_WORDS, *FAULT_WORDS):
            if labels.are_given:
                fix = nearest(text, labels.names, "Correct the cell, or add the label.")
                column.refuse_any(indices == position, f"is not among the schema's labels. {fix}")
            if len(labels.names) >= MOST_DISTINCT:
                row = int((indices == position).argmax())
                column.refuse(row, f"over {MOST_DISTINCT:,} labels differ. Name another column.")
            labels.add(text)
    return np.array([labels.code(text) for text in texts], float)[indices]


def as_text(column: TableColumn) -> pa.Array:
    """Return cells of any type as trimmed text, with "" for an empty one."""
    cells = column.cells
    if isinstance(cells, np.ndarray):
        if cells.size != len(cells):
            column.refuse(0, f"a cell has the shape {list(cells.shape[1:])}. Give one value a row.")
        cells = pa.array(cells.reshape(-1).astype(cells.dtype.newbyteorder("=")), from_pandas=True)
    elif cells.type.num_fields:
        column.refuse(0, f"{column.cell(0)} is not one value. Give one value a row.")
    try:
        cells = cells.cast(pa.string())
    except pa.ArrowException:
        try:
            texts = [None if cell is None else str(cell) for cell in cells.to_pylist()]
        except (ValueError, LookupError, OverflowError):
            column.refuse(0, f"its type, {cells.type}, cannot be read as text. Save it as text.")
        cells = pa.array(texts, pa.string())
    return pc.utf8_trim_whitespace(_unwrapped(pc.fill_null(cells, "")))


def distinct_texts(column: TableColumn) -> tuple[list[str], Array]:
    """Return a column's different texts, and the index of each row's text among them."""
    encoded = as_text(column).dictionary_encode()
    return encoded.dictionary.to_pylist(), np.asarray(encoded.indices)


def _unwrapped(texts: pa.Array) -> pa.Array:
    """Replace np.float64(1.0) and tensor(1.0) by 1.0, and np.True_ by True."""
    if pc.any(pc.match_substring(texts, "(")).as_py():
        texts = pc.replace_substring_regex(texts, _PRINTED_SCALAR, r"\1")
    if pc.any(pc.match_substring(texts, "e_")).as_py():
        texts = pc.replace_substring_regex(texts, r"^\s*(?:np|numpy)\.(True|False)_\s*$", r"\1")
    return texts


def matches(texts: pa.Array, pattern: str) -> Array:
    """Mark the cells in which a regular expression is found."""
    return np.asarray(pc.fill_null(pc.match_substring_regex(texts, pattern), False))


def is_in(texts: pa.Array, words: tuple[str, ...]) -> Array:
    return np.asarray(pc.is_in(texts, pa.array(words)))
