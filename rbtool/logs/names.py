"""Matching the names of columns, labels and ids, however people spell them."""

import difflib
import math
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache

from rbtool.errors import InputError
from rbtool.wording import quoted_list, shown

EMPTY_WORDS = ("", "na", "n/a", "#n/a", "nan", "null", "<na>", "nat")
FAULT_WORDS = (
    *("#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!", "#spill!", "#calc!"),
    *("i/o timeout", "bad input", "no data", "comm fail", "pt created", "scan off", "calc failed"),
    *("intf shut", "out of serv"),
)
"""What spreadsheets and historians write in place of a value."""
EMPTY_AMONG_NUMBERS = (*EMPTY_WORDS, "none", "-", "--", "?", "–", "—", "-nan")  # noqa: RUF001
FAULTS_AMONG_NUMBERS = (*FAULT_WORDS, "bad", "shutdown", "configure", "over range", "under range")
"""The further words of these two could be labels in a column of words."""
TRUE_WORDS = ("true", "yes", "y", "t", "on", "wahr")
FALSE_WORDS = ("false", "no", "n", "f", "off", "falsch")

_UNIT = re.compile(r"\s*(\([^()]*\)|\[[^\[\]]*[^\d\[\]][^\[\]]*\])\s*$")
_INVISIBLE = re.compile(r"\x1b\[[\d;]*m|[\0\u200b\ufeff]")
_WHOLE_NUMBER = re.compile(r"^(-?\d+)[.,]0*$")


class Header:
    """A table's column names, which can be looked up in other spellings too."""

    def __init__(self, source: object, columns: Sequence[str]) -> None:
        self.source, self.columns = source, list(columns)
        # The columns by their names, from the exact spelling to the most lenient one.
        spellings: list[Callable[[str], str]] = [str, _folded, name_key, bare_key]
        self._indexes: list[dict[str, list[str]]] = [{} for _ in spellings]
        for column in columns:
            for index, spelling in zip(self._indexes, spellings, strict=True):
                index.setdefault(spelling(column), []).append(column)

    def find(self, name: str) -> str | None:
        """Return the column of that name, which may be in another letter case or have a unit."""
        wanted = (name, _folded(name), name_key(name), name_key(name))
        for index, key in zip(self._indexes, wanted, strict=True):
            if key and (found := index.get(key)):
                if len(found) > 1:
                    raise InputError(
                        f"{self.source} has {len(found)} columns that could be {shown(name)}: "
                        f"{quoted_list(found)}. Give each a name of its own."
                    )
                return found[0]
        return None

    def matching(self, pattern: str) -> list[str]:
        """Return the columns that match a name in which `*` stands for any text."""
        if "*" not in pattern or pattern in self._indexes[0]:
            return [column] if (column := self.find(pattern)) else []
        for spelling in (_folded, lambda name: re.sub(r"[^\w*]+", "_", _folded(name))):
            expression = re.compile(".*".join(map(re.escape, re.split(r"\*+", spelling(pattern)))))
            if found := [one for one in self.columns if expression.fullmatch(spelling(one))]:
                return in_vector_order(found)
        return []

    def require(self, key: str, patterns: Iterable[str]) -> list[str]:
        """Return the columns that a key of the schema names, and refuse a name that has none."""
        columns: list[str] = []
        for pattern in patterns:
            if not (found := self.matching(pattern)):
                raise InputError(
                    f"{self.source} has no column {shown(pattern)}, which the schema gives as "
                    f"{key}. {self.suggest(pattern)}"
                )
            columns += found
        return list(dict.fromkeys(columns))

    def suggest(self, name: str, otherwise: str | None = None) -> str:
        """Return a sentence that offers the nearest column, compared without units."""
        close = difflib.get_close_matches(bare_key(name), self._indexes[-1], n=1)
        if close:
            return f"Did you mean {shown(self._indexes[-1][close[0]][0])}?"
        return otherwise or f"It has {quoted_list(self.columns, 20)}."


@lru_cache(maxsize=1 << 16)
def name_key(name: str) -> str:
    """Return a key that is the same for 'Next Obs[0]' and 'next_obs_0'."""
    words = re.sub(r"(?<=\w)'", "_next_", _folded(name))
    return re.sub(r"[\W_]+", "_", words).strip("_")


def bare_key(name: str) -> str:
    """Return a name's key without its unit, which is the same for 'Temp (°C)' and 'temp'."""
    return name_key(_UNIT.sub("", name))


def visible(text: str) -> str:
    """Return text without colour codes, padding and characters that have no width."""
    return _INVISIBLE.sub("", text).strip()


def label_key(label: str) -> str:
    """Return a key that is the same for ' Idle.' and 'idle', and for '1.0' and '1'."""
    return _WHOLE_NUMBER.sub(r"\1", _folded(visible(label))).removesuffix(".")


def id_key(text: str) -> str:
    """Return a key that is the same for '1.0' and '1'. Letter case tells generated ids apart."""
    return _WHOLE_NUMBER.sub(r"\1", visible(text))


def natural_key(name: str) -> list[str | int]:
    """Return a sort key under which 2 comes before 10."""
    parts = re.split(r"([0-9]{1,30})", name)
    return [int(part) if position % 2 else part for position, part in enumerate(parts)]


def in_vector_order(columns: Sequence[str]) -> list[str]:
    """Sort columns by their numbers, if their names differ in nothing else."""
    if len({re.sub(r"\d+", "", name_key(column)) for column in columns}) > 1:
        return list(columns)
    return sorted(columns, key=lambda column: natural_key(name_key(column)))


def _folded(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def as_amounts(labels: Sequence[str]) -> list[float] | None:
    """Return labels such as 0, 50 and 100 as numbers, and None for any others."""
    try:
        amounts = [float(label) for label in labels]
    except ValueError:
        return None
    return amounts if all(map(math.isfinite, amounts)) else None
