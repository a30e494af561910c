"""Proposing the keys that say how a plant's files are laid out, for `--write-schema`.

Tables with the same columns are one source. The largest source is the log, and the others are
joined to it. A proposal is only a guess, so it goes into a draft for a person to check.
"""

import contextlib
import json
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from rbtool.data.steps import Array
from rbtool.errors import InputError
from rbtool.logs.cells import are_filled, distinct_texts, parse_ids
from rbtool.logs.columns import QUALITY_OR_MODE, LogColumns, is_step_counter, time_columns
from rbtool.logs.long_tables import guess_long, pivot
from rbtool.logs.names import Header, bare_key, label_key, name_key
from rbtool.logs.resample import suitable_period, usual_step
from rbtool.logs.schema import SECONDS, Schema, TimeSchema, duration_text
from rbtool.logs.table import Table, TableBatch, TableColumn
from rbtool.logs.times import TimeReader
from rbtool.wording import counted, shown

_SAMPLED_ROWS, _FEWEST_PAUSES, _MOST_WORDS = 20_000, 10, 30
_CLOCK_SPANS = {"hour": 2 * SECONDS["d"], "weekday": 14 * SECONDS["d"]}
"""How long a log must be, to show a rhythm by each part of the clock."""
_ALIKE = 0.75
"""Two tables of one source share more than this part of their columns."""
_Part = tuple[Path, Table]
_GOOD = re.compile(r"good.*|ok|valid|192")
_MANUAL = re.compile(r"i?man|manu[ae]l(ly)?|hand")


@dataclass
class Proposal:
    """Keys to add to a schema, and sentences on them for whoever checks the draft."""

    keys: dict[str, Any] = field(default_factory=dict)
    remarks: list[str] = field(default_factory=list)
    clock: list[str] = field(default_factory=list)
    """The parts of `clock` that the times allow. Only a person knows whether they matter."""


def propose(tables: Sequence[_Part], schema: Schema, folder: Path | None) -> Proposal:
    """Propose the keys that the schema lacks.

    Args:
        tables: Every table of the data, with its file.
        folder: The folder that holds them, if the data is a folder.
    """
    sources = [_Source(parts, schema) for parts in _group_by_columns(tables)]
    if schema.join or schema.file or not sources:
        return Proposal()
    log = max(sources, key=_Source.likeness) if sources[1:] else sources[0]
    proposal = Proposal(clock=[] if schema.clock else log.clock_parts())
    files = {path for path, _ in tables}
    others = [one for one in sources if one is not log and one.time and log.time]
    if folder and files - {path for one in (log, *others) for path in one.files}:
        proposal.keys["file"] = _file_key(log.files, files, folder)
    proposal.keys |= log.layout()
    if not schema.time_keys.every and (period := log.period()):
        proposal.keys.setdefault("time", {})["every"] = duration_text(period)
        proposal.remarks.append(
            "time.every is a guess from the rows' times. Make it the controller's period, and add "
            "time.max_gap if the logger was ever down."
        )
    if not schema.where and (conditions := dict(log.conditions())):
        proposal.keys["where"] = " and ".join(conditions)
        proposal.remarks += conditions.values()
    for source in others:
        _propose_join(proposal, source, log, files, folder)
    if time := proposal.keys.get("time"):
        proposal.keys["time"] = time | schema.time_keys.to_keys()
    proposal.keys = {
        key: value
        for key, value in proposal.keys.items()
        if value != schema.to_keys().get(key) and (key == "time" or not getattr(schema, key))
    }
    return proposal


def _group_by_columns(tables: Sequence[_Part]) -> list[list[_Part]]:
    """Group the tables of each source. A later export may have gained a few columns."""
    groups: dict[frozenset[str], list[_Part]] = {}
    for path, table in tables:
        own = frozenset(map(name_key, table.header.columns))
        alike = (keys for keys in groups if len(keys & own) > _ALIKE * len(keys | own))
        groups.setdefault(next(alike, own), []).append((path, table))
    return list(groups.values())


def _propose_join(
    proposal: Proposal, source: "_Source", log: "_Source", files: set[Path], folder: Path | None
) -> None:
    entries = proposal.keys.setdefault("join", {})
    entry, table = source.layout(), source.tables[0]
    if source.files != log.files:
        base = folder or Path(os.path.commonpath([path.absolute().parent for path in files]))
        entry = {"file": _file_key(source.files, files, base)} | entry
    is_sheet = source.files == log.files and table.sheet
    stem = name_key(str(table.sheet) if is_sheet else source.files[0].stem)
    name = re.sub(r"[\d_]+$", "", stem) or "source"
    name += str(len(entries) + 1) if name in entries else ""
    entries[name] = entry
    if len(source.pauses) >= _FEWEST_PAUSES and not source.long:
        longer = suitable_period(np.quantile(source.pauses, [0.9]))
        entry.setdefault("time", {})["max_age"] = duration_text(3 * longer)
    clock, own_clock = source.sample[0], log.sample[0]
    if clock.is_dated and own_clock.has_clock and not clock.has_clock:
        entry["delay"] = "1d"
        proposal.remarks.append(f"join.{name} has dates alone, so a day's values wait for its end.")
    else:
        proposal.remarks.append(f"join.{name} needs `delay` if values are known after their times.")
    if clock.has_local != own_clock.has_local:
        key = f"join.{name}.time" if clock.has_local else "time"
        proposal.remarks.append(
            f"Add {key}.zone, such as Europe/Berlin: only some times have a zone."
        )


def _file_key(own: Sequence[Path], files: set[Path], folder: Path) -> str | list[str]:
    """Return a pattern that matches these files and no others, or else their names."""

    def relative(path: Path) -> str:
        return path.absolute().relative_to(folder.absolute()).as_posix()

    names = list(map(relative, own))
    if len(names) == 1:
        return names[0]
    pattern = re.split(r"[\d_-]*\d", names[0])[0].removesuffix(own[0].suffix) + f"*{own[0].suffix}"
    return pattern if files.intersection(folder.glob(pattern)) == set(own) else names


class _Source:
    """Some tables with the same columns, and what their cells show."""

    def __init__(self, parts: Sequence[_Part], schema: Schema) -> None:
        self.files = list(dict.fromkeys(path for path, _ in parts))
        self.tables, self._schema = [table for _, table in parts], schema
        self._header = header = self.tables[0].header
        self._has_action = any(header.matching(name) for name in schema.action or () if name)
        self._roles = None
        with contextlib.suppress(InputError):  # Reading it says which names clash.
            self._roles = LogColumns(header, Schema()).roles
            self._has_action |= bool(self._roles.action)
        self._fits_long = bool(schema.long and header.find(schema.long.name))
        self.long = schema.long if self._fits_long else None
        if not (self._fits_long or self._has_action):
            self.long = guess_long(header)
        given = [name for name in map(header.find, schema.time_keys.column) if name]
        self._named_time = given or time_columns(header)

    def likeness(self) -> tuple[bool, bool, bool, int]:
        """Return a key that is highest for the source that sets the steps."""
        is_named = any(table.sheet in self._schema.sheet for table in self.tables)
        return is_named, self._fits_long or self._has_action, bool(self.time), self._count_rows()

    def layout(self) -> dict[str, Any]:
        """Return the keys that its tables cannot be read without."""
        keys: dict[str, Any] = {}
        sheets = list(dict.fromkeys(table.sheet for table in self.tables if table.sheet))
        if len(sheets) * len(self.files) == len(self.tables):  # Each file has all of them.
            keys["sheet"] = sheets if sheets[1:] else sheets[0]
        if self.long:
            keys["long"] = self.long.to_keys()
        if self.time and not self._named_time:
            keys["time"] = TimeSchema(column=tuple(self.time)).to_keys()
        return keys

    def period(self) -> float | None:
        """Return a time between steps, if the rows are readings and not steps already."""
        if not len(pauses := self.pauses) or not (self.long or self._holds_readings()):
            return None
        usual = float(np.median(pauses))
        is_exact = np.isclose(pauses, usual).mean() >= 0.75
        return round(usual, 6) if is_exact else suitable_period(pauses)

    def clock_parts(self) -> list[str]:
        """Return the parts of the clock that vary from row to row, and go round at least twice."""
        clock, seconds = self.sample
        if not (clock.is_dated and len(self.pauses)):
            return []
        is_partial = len(seconds) >= _SAMPLED_ROWS or len(self.tables) > 1
        span, pause = np.inf if is_partial else self.pauses.sum(), np.median(self.pauses)
        return [part for part, least in _CLOCK_SPANS.items() if 2 * pause < least <= span]

    def conditions(self) -> Iterator[tuple[str, str]]:
        """Yield a condition and a remark for each column that marks bad or manual rows."""
        for name, counts in self._count_words().items():
            if any(Header("", [name]).matching(one) for one in self._schema.action or () if one):
                continue
            words = [word for word in counts if word]
            good = [word for word in words if _GOOD.fullmatch(label_key(word))]
            manual = [word for word in words if _MANUAL.fullmatch(label_key(word))]
            if not (good or 0 < len(manual) < len(words)) or len(counts) > _MOST_WORDS:
                continue
            chosen = manual or good
            listed = ", ".join(json.dumps(word, ensure_ascii=False) for word in chosen)
            tests = ("!=", "not in") if manual else ("==", "in")
            test = f"{tests[1]} ({listed})" if chosen[1:] else f"{tests[0]} {listed}"
            count = sum(counts[word] for word in counts if (word in chosen) == bool(manual))
            column = name if re.fullmatch(r"[^\W\d][\w.]*", name) else f"`{' '.join(name.split())}`"
            rows = f"{count:,} of the {counted(counts.total(), 'row')}"
            remark = f"where rules out {rows} of {shown(name)}."
            yield f"{column} {test}", remark

    @cached_property
    def time(self) -> list[str]:
        """The columns of the time: by their names, or else the first that holds dates."""
        if self._named_time or not (batch := self._first_batch):
            return self._named_time
        dates, clocks = [], []
        for name in self._header.columns:
            with contextlib.suppress(InputError):
                reader = TimeReader(TimeSchema(), self._schema.decimal)
                reader.read([self._column(batch, name).only(np.arange(len(batch.rows)) < 100)])
                if reader.is_dated and not reader.keys.unit:
                    if reader.has_clock:
                        return [name]
                    dates.append(name)
                clocks += [name] if reader.is_time_of_day else []
        return dates[:1] + clocks[:1] if dates else []

    @cached_property
    def sample(self) -> tuple[TimeReader, Array]:
        """The first times of the signal that is read most often, and what read them."""
        # Their spacing shows even if the day and the month are in doubt.
        tries = self._schema.time_keys, TimeSchema(), TimeSchema(day_first=True)
        for keys in tries if self.time else ():
            with contextlib.suppress(InputError):
                reader = TimeReader(keys, self._schema.decimal)
                if sum(len(reader.read(columns)) for columns in self._time_cells()):
                    return reader, reader.finish()[0]
        return TimeReader(TimeSchema(), None), np.zeros(0)

    @cached_property
    def pauses(self) -> Array:
        seconds = self.sample[1]
        return np.diff(np.unique(seconds[np.isfinite(seconds)]))

    @cached_property
    def _first_batch(self) -> TableBatch | None:
        return next(self.tables[0].batches(self._header.columns), None)

    @cached_property
    def _filled(self) -> dict[str, float]:
        """The share of the first rows in which each column but the time has a value."""
        batch, names = self._first_batch, [n for n in self._header.columns if n not in self.time]
        return {one: are_filled(self._column(batch, one)).mean() for one in names} if batch else {}

    def _holds_readings(self) -> bool:
        """Tell whether its rows are uneven or mostly empty, and are no simulator's steps."""
        (clock, seconds), pauses = self.sample, self.pauses
        restarts = not clock.is_dated and (np.diff(seconds) < 0).any()
        is_counted = any(map(is_step_counter, self._header.columns))
        if restarts or is_counted or (self._roles and self._roles.next_observation):
            return False
        is_uneven = len(pauses) >= _FEWEST_PAUSES and not usual_step(pauses)
        return (is_uneven and float(np.median(pauses)) >= 1) or self._is_sparse()

    def _is_sparse(self) -> bool:
        """Tell whether most cells are empty, as where only changes are logged."""
        return bool(self._filled) and bool(np.mean(list(self._filled.values())) < 0.6)

    def _time_cells(self) -> Iterator[list[TableColumn]]:
        """Yield the times of the busiest signal, in the rows of one id."""
        ids = self._roles.episode if self._roles else []
        if self.long:
            name = self._header.require("long", [self.long.name])[0]
            counts = Counter[str]()
            for batch in self.tables[0].batches([name]):
                counts.update(_count_texts(self._column(batch, name)))
            busiest = max(counts, key=counts.__getitem__, default="")
        else:
            name = max(self._filled, key=self._filled.__getitem__, default=self.time[0])
        found, first_id = 0, None
        for batch in self.tables[0].batches(list(dict.fromkeys([name, *self.time, *ids]))):
            if self.long:
                texts, indices = distinct_texts(self._column(batch, name))
                kept = np.array([text == busiest for text in texts])[indices]
            else:
                kept = are_filled(self._column(batch, name))
            if ids and kept.any():
                own = parse_ids([self._column(batch, one) for one in ids])
                first_id = own[kept][0] if first_id is None else first_id
                kept &= own == first_id
            if kept.any():
                yield [self._column(batch, one).only(kept) for one in self.time]
            if (found := found + int(kept.sum())) >= _SAMPLED_ROWS:
                return

    def _count_words(self) -> dict[str, Counter[str]]:
        """Count the words of each column or signal that is named like a quality or a mode."""
        tables = pivot(self.tables, self.long, ()) if self.long else self.tables
        counts = defaultdict[str, Counter[str]](Counter)
        for table in tables:
            names = [
                one for one in table.full_header().columns if QUALITY_OR_MODE.search(bare_key(one))
            ]
            for batch in table.batches(names) if names else ():
                for name in (one for one in names if len(counts[one]) <= _MOST_WORDS):
                    with contextlib.suppress(InputError):  # It holds vectors.
                        counts[name].update(_count_texts(self._column(batch, name)))
        if not self.long and self._is_sparse():  # An empty cell is no reading there.
            for own in counts.values():
                del own[""]
        return counts

    def _count_rows(self) -> int:
        return sum(
            len(batch.rows) for one in self.tables for batch in one.batches(one.header.columns[:1])
        )

    def _column(self, batch: TableBatch, name: str) -> TableColumn:
        return TableColumn(self.tables[0], name, batch.cells[name], batch.rows)


def _count_texts(column: TableColumn) -> dict[str, int]:
    texts, indices = distinct_texts(column)
    return dict(zip(texts, np.bincount(indices, minlength=len(texts)).tolist(), strict=True))
