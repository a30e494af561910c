"""Logs whose rows are readings and not even steps: long tables, and rows at uneven times."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rbtool.data.dataset import Problem
from rbtool.data.limits import require_field_count
from rbtool.data.steps import Array
from rbtool.errors import InputError
from rbtool.formats.common.names import Header, bare_key, natural_key
from rbtool.logs.empty_cells import are_empty, float_arrays
from rbtool.logs.files import Batch, Column, Table
from rbtool.logs.keys import duration_text
from rbtool.logs.labels import as_text
from rbtool.logs.numbers import matches
from rbtool.logs.ordering import Ordering
from rbtool.logs.records import FLAG_ROLES, Records
from rbtool.logs.roles import Assignment, is_reward
from rbtool.logs.row_arrays import gathered, stable_order
from rbtool.logs.schema import Long, Schema
from rbtool.logs.timeline import changes, hold_values, moved
from rbtool.wording import counted

_NAME = re.compile(r"(tag|signal|sensor|variable|metric|channel|point|field)_?(name|id)?|name|key")
_VALUE = re.compile(r"(tag_?)?val(ue)?|reading")
_BAD = r"(?i)^bad"
_OPC_GOOD, _OPC_BAD = "192", r"^[1-5]?\d$"
"""In OPC DA's codes, 192 is good, and those of bad readings are small."""
_ROUNDING = 1e-6
"""Float64 rounds today's dates to a quarter of a microsecond."""
_MOST_STEPS_PER_ROW = 1000
_ROUND_PERIODS = np.array([1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 21600, 86400])


def usual_step(steps: Array) -> float | None:
    """The usual size of these positive steps, or None if over a quarter are far from it."""
    usual = float(np.median(steps))
    return usual if np.mean(np.abs(steps - usual) < 0.45 * usual) >= 0.75 else None


def uneven_steps(pauses: Array, source: object, schema: Schema, has_rewards: bool) -> InputError:
    """The refusal of a log whose rows are these uneven numbers of seconds apart."""
    short, quarter, long = np.quantile(pauses, [0.1, 0.25, 0.9])
    nearest = _ROUND_PERIODS[np.abs(np.log(_ROUND_PERIODS / quarter)).argmin()]
    period = duration_text(nearest if quarter >= 1 else float(f"{quarter:.1g}"))
    keys = f"every: {period}, rewards: sum" if has_rewards else f"every: {period}"
    rates = " If a reward is a rate that lasts until the next row, put `hold` in place of `sum`."
    return InputError(
        f"The rows of {source} are not evenly spaced in time: most are between {short:.4g} s and "
        f"{long:.4g} s apart. In a schema, put `time: {{{keys}}}` to make even steps from "
        "the latest readings, or `time: {every: row}` if each row is one step however long it "
        f"took.{rates if has_rewards else ''}"
        f"{' Keep the other keys under `time`.' if schema.time else ''}"
    )


def logged_rewards(arrays: dict[str, Array], assignment: Assignment) -> list[Array]:
    """Return a view of the reward's column, or of each such column that the formula reads."""
    if assignment.formula is None:
        return [arrays["reward"][:, 0]] if "reward" in arrays else []
    terms = enumerate(assignment.formula.terms)
    return [arrays["terms"][:, place] for place, term in terms if is_reward(term.column)]


def long_columns(header: Header) -> Long | None:
    """The columns that are named like those of a long table, if it has both."""
    names, values = (
        [column for column in header.columns if pattern.fullmatch(bare_key(column))]
        for pattern in (_NAME, _VALUE)
    )
    return Long(names[0], values[0]) if names and values else None


def pivot(tables: Sequence[Table], long: Long, ignored: Sequence[str]) -> list[Table]:
    """Gives each signal of some long tables a column of its own, in every one of them."""
    parts = [_Pivoted(table, long, ignored) for table in tables]
    signals = sorted({signal for part in parts for signal in part.signals}, key=natural_key)
    for part in parts:
        part.header = Header(part.source, part.header.columns + signals)
    return list(parts)


class _Pivoted(Table):
    """A long table, row for row. A signal's column is empty in the rows of other signals."""

    def __init__(self, table: Table, long: Long, ignored: Sequence[str]) -> None:
        self._table, header = table, table.header
        self._name, self._value = header.require("long", [long.name, long.value])
        self._quality = header.find("quality")
        if any(self._quality in header.matching(pattern) for pattern in ignored):
            self._quality = None
        self._own = [self._name, self._value, *filter(None, [self._quality])]
        super().__init__(table.source, [name for name in header.columns if name not in self._own])
        self.format, self.is_typed, self.layout = table.format, table.is_typed, table.layout
        self.decimal, self.delimiter = table.decimal, table.delimiter
        self.has_checksums = table.has_checksums

        self.signals: set[str] = set()
        self._bad = _BAD
        for batch in table.batches(self._own):
            self.signals.update(filter(None, self._texts(batch, self._name).unique().to_pylist()))
            require_field_count(table.source, len(self.signals))
            if self._quality and matches(self._texts(batch, self._quality), f"^{_OPC_GOOD}$").any():
                self._bad = f"{_BAD}|{_OPC_BAD}"

    def batches(self, columns: Sequence[str]) -> Iterator[Batch]:
        shared = [name for name in columns if name in self._table.header.columns]
        bad_rows = []
        for batch in self._table.batches(list(dict.fromkeys(self._own + shared))):
            names, values = self._texts(batch, self._name), batch.cells[self._value]
            values = pa.array(values.tolist()) if isinstance(values, np.ndarray) else values
            if self._quality:
                is_bad = matches(self._texts(batch, self._quality), self._bad)
                names = pc.if_else(is_bad, "", names)
                bad_rows += batch.rows[is_bad].tolist()
            cells = {
                name: batch.cells[name]
                if name in shared
                else pc.if_else(pc.equal(names, name), values, None)
                for name in columns
            }
            yield Batch(cells, batch.rows)
        self.skipped = dict(self._table.skipped)
        if bad_rows:
            self.skipped["bad-quality"] = [len(bad_rows), bad_rows[0]]

    def _texts(self, batch: Batch, name: str) -> pa.Array:
        return as_text(Column(self._table, name, batch.cells[name], batch.rows))


def resample(
    records: Records, assignment: Assignment, ordering: Ordering, schema: Schema
) -> tuple[Records, Ordering]:
    """Makes a row for each multiple of `time.every`, or else for each time that the log has.

    Each value is the latest one at or before that time, so none comes from the future.
    """
    assert ordering.seconds is not None
    arrays, source = records.arrays, records.tables[0].source
    rows = np.arange(len(records)) if ordering.order is None else ordering.order
    rows = rows[~(arrays["unplaced"] | arrays.get("without_id", False))[rows]]
    ids = arrays["episode"][rows] if "episode" in arrays else np.zeros(len(rows), np.int8)
    by_id = stable_order(ids)
    rows, ends_id = rows[by_id], changes(ids[by_id])
    holds = bool(schema.long) or schema.missing != "split"
    rule = schema.time and schema.time.rewards
    columns = logged_rewards(arrays, assignment)
    if rule and not columns:
        raise InputError(f"{source} has no reward column. Remove `time.rewards` from the schema.")
    rewards = [column[rows] for column in columns]
    if holds:  # An empty cell is no reading, and so it adds nothing to a sum.
        rewards = [np.where(np.isfinite(values), values, 0) for values in rewards]
        for column, values in zip(columns, rewards, strict=True) if rule == "sum" else ():
            column[rows] = values
    for values in float_arrays(records) if holds else ():
        hold_values(values, moved(ends_id, 1), rows)

    # The last row of each time now has all that was known by then.
    latest = np.flatnonzero(changes(ordering.seconds[rows]) | ends_id)
    earliest = np.append(0, latest[:-1] + 1)
    flags = {
        role: np.logical_or.reduceat(arrays[role][rows] > 0, earliest)
        for role in FLAG_ROLES
        if role in arrays
    }
    rows, ends_id = rows[latest], ends_id[latest]
    seconds = times = ordering.seconds[rows]
    picks = np.arange(len(rows))
    flagged = np.any([np.zeros_like(ends_id), *flags.values()], axis=0)
    longest = (schema.time and schema.time.max_gap) or np.inf
    stops = ends_id | flagged | (np.diff(seconds, append=seconds[-1]) > longest + _ROUNDING)
    if schema.period:
        picks, times = _grid(seconds, stops, flagged, schema, source)
    if holds:  # At the start, some signals have no reading yet.
        is_whole = ~are_empty(records)[rows[picks]]
        picks, times = picks[is_whole], times[is_whole]
    if not len(picks):
        raise InputError(
            f"No step of {source} has a reading of every column that is used. Give a shorter "
            "`time.every`, or leave out the columns that are seldom read."
        )

    origins = rows[picks]
    steps = {name: gathered(values, origins) for name, values in arrays.items()}
    steps |= {role: (flag[picks] & changes(picks)).astype(np.int8) for role, flag in flags.items()}
    steps["bare"] = np.zeros(len(picks), bool)
    for held, values in zip(logged_rewards(steps, assignment), rewards, strict=True):
        sums = _sum_into_steps(np.add.reduceat(values, earliest), picks, stops)
        if rule == "sum":
            held[:] = sums
        elif rule is None and not np.array_equal(held, sums, equal_nan=True):
            raise InputError(
                f"{source} does not show how its rewards are to be resampled. In the schema, put "
                "`rewards: sum` under `time` if each logged reward was earned once, or "
                "`rewards: hold` if it is a rate that lasts until the next reading."
            )
    spacing = f"{duration_text(schema.period)} apart" if schema.period else "one for each time"
    message = (
        f"{counted(len(records), 'row')} were resampled to {len(picks):,}, {spacing}. Each holds "
        "the latest value of every column."
    )
    if rule == "sum":
        message += " Only the rewards were summed."
    if schema.period and not (schema.time and schema.time.max_gap):
        message += (
            f" The log was silent for up to {(times - seconds[picks]).max():.4g} s. If the logger "
            "was down then, give `time.max_gap`."
        )
    notes = [*ordering.notes, Problem("resampled", "info", message)]
    resampled = replace(records, arrays=steps, starts=[0], origins=(records, origins))
    return resampled, Ordering(times, None, notes)


def _sum_into_steps(rewards: Array, picks: Array, stops: Array) -> Array:
    """Add each time's reward to the first step that shows it, or else to its episode's last step.

    Args:
        picks: The place in `rewards` of each step's latest reading.
        stops: Which times are the last of an episode.
    """
    episodes = np.cumsum(moved(stops, 1))
    first, end = (np.searchsorted(episodes[picks], episodes, side) for side in ("left", "right"))
    steps = np.minimum(np.searchsorted(picks, np.arange(len(rewards))), end - 1)
    has_steps = first < end
    return np.bincount(steps[has_steps], rewards[has_steps], minlength=len(picks))


def _grid(
    seconds: Array, stops: Array, flagged: Array, schema: Schema, source: object
) -> tuple[Array, Array]:
    """For each step, the place in `seconds` of its latest reading, and its own time."""
    assert schema.period is not None
    period, lasts = schema.period, np.flatnonzero(stops)
    firsts = np.append(0, lasts[:-1] + 1)
    lows = np.ceil((seconds[firsts] - _ROUNDING) / period)
    # An end flag between two steps is seen at the later one.
    highs = np.where(
        flagged[lasts],
        np.ceil((seconds[lasts] - _ROUNDING) / period),
        np.floor((seconds[lasts] + _ROUNDING) / period),
    )
    if (count := (highs - lows + 1).sum()) > _MOST_STEPS_PER_ROW * len(seconds):
        raise InputError(
            f"`every: {duration_text(period)}` would make {count:,.0f} steps from the "
            f"{counted(len(seconds), 'time')} of {source}. Give a longer `time.every`, or a "
            "`time.max_gap` that leaves out the long pauses."
        )
    picks, times = [], []
    for first, last, low, high in zip(firsts, lasts, lows, highs, strict=True):
        times.append(period * np.arange(low, high + 1))
        known = np.searchsorted(seconds[first : last + 1], times[-1] + 2 * _ROUNDING, "right")
        picks.append(first + known - 1)
    return np.concatenate(picks), np.concatenate(times)
