"""Logs whose rows are readings and not steps: rows at uneven times, and long tables.

`resample` makes even steps from such rows. A long table, with a row for each reading of each
signal, is first given a column for each signal by `pivot`.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rbtool.data.limits import require_field_count
from rbtool.data.steps import Array
from rbtool.errors import InputError
from rbtool.logs.cells import as_text, matches
from rbtool.logs.columns import LogColumns, is_reward, yaml_name
from rbtool.logs.episodes import TIME_ROUNDING
from rbtool.logs.names import Header, bare_key, natural_key
from rbtool.logs.records import FLAG_ROLES, Records
from rbtool.logs.row_arrays import group_rows, hold_values, run_ends, shifted, take
from rbtool.logs.schema import LongSchema, Schema, UnnamedColumnsError, duration_text
from rbtool.logs.table import Table, TableBatch, TableColumn
from rbtool.wording import counted, quoted_list

_MOST_STEPS_PER_ROW = 1000
_ROUND_PERIODS = np.array([1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 21600, 86400])

_NAME = re.compile(r"(tag|signal|sensor|variable|metric|channel|point|field)_?(name|id)?|name|key")
_VALUE = re.compile(r"(tag_?)?val(ue)?|reading")
_BAD_QUALITY = r"(?i)^bad"
# In the quality codes of OPC DA, 192 is good, and those of bad readings are small.
_OPC_GOOD, _OPC_BAD = "^192$", r"^[1-5]?\d$"


def resample(records: Records) -> Records:
    """Make a record for each multiple of `time.every`, or else for each time that the log has.

    Each value is the latest one at or before that time, so none comes from the future.
    """
    assert records.seconds is not None
    arrays, schema, keys = records.arrays, records.columns.schema, records.columns.schema.time_keys
    rows, ends_id = _readings_by_id(records)
    holds = bool(schema.long) or schema.missing != "split"
    if keys.rewards and not _logged_rewards(records):
        raise InputError(
            f"{records.source} has no reward column. Remove `time.rewards` from the schema."
        )
    rewards = [column[rows] for column in _logged_rewards(records)]
    if holds:
        rewards = _hold_readings(records, rows, ends_id, rewards)

    # From here on there is one entry for each time, whose last row has all that was known by then.
    latest = np.flatnonzero(run_ends(records.seconds[rows]) | ends_id)
    earliest = np.append(0, latest[:-1] + 1)
    flags = {
        role: np.logical_or.reduceat(arrays[role][rows] > 0, earliest)
        for role in FLAG_ROLES
        if role in arrays
    }
    rewards = [np.add.reduceat(values, earliest) for values in rewards]
    rows, ends_id = rows[latest], ends_id[latest]
    seconds = records.seconds[rows]
    flagged = np.any([np.zeros_like(ends_id), *flags.values()], axis=0)
    gaps = np.diff(seconds, append=seconds[-1]) > (keys.max_gap or np.inf) + TIME_ROUNDING
    stops = ends_id | flagged | gaps

    # Each step picks the entry that holds its values.
    picks, times = np.arange(len(rows)), seconds
    if keys.period:
        picks, times = _even_steps(seconds, stops, flagged, keys.period, records.source)
    if holds:  # At the start, some signals have no reading yet.
        is_whole = ~records.lack_values()[rows[picks]]
        picks, times = picks[is_whole], times[is_whole]
    if not len(picks):
        raise InputError(
            f"No step of {records.source} has a reading of every column that is used. Give a "
            "shorter `time.every`, or leave out the columns that are seldom read."
        )

    origins = rows[picks]
    fields = {name: take(values, origins) for name, values in arrays.items()}
    fields |= {role: (flags[role][picks] & run_ends(picks)).astype(np.int8) for role in flags}
    fields["bare"] = np.zeros(len(picks), bool)
    steps = replace(
        records, arrays=fields, starts=[0], seconds=times, order=None, origins=(records, origins)
    )
    _settle_rewards(steps, [_sum_into_steps(values, picks, stops) for values in rewards])
    steps.note("resampled", _describe(schema, len(records), times - seconds[picks]))
    return steps


def uneven_rows_error(records: Records, pauses: Array) -> InputError:
    """Return the refusal of a log whose rows are these uneven numbers of seconds apart."""
    short, quarter, long = np.quantile(pauses, [0.1, 0.25, 0.9])
    nearest = _ROUND_PERIODS[np.abs(np.log(_ROUND_PERIODS / quarter)).argmin()]
    keys = f"every: {duration_text(nearest if quarter >= 1 else float(f'{quarter:.1g}'))}"
    advice = ""
    if _logged_rewards(records):
        keys += ", rewards: sum"
        advice = (
            " If a reward is a rate that lasts until the next row, put `hold` in place of `sum`."
        )
    if records.columns.schema.time:
        advice += " Keep the other keys under `time`."
    return InputError(
        f"The rows of {records.source} are not evenly spaced in time: most are between "
        f"{short:.4g} s and {long:.4g} s apart. In a schema, put `time: {{{keys}}}` to make even "
        "steps from the latest readings, or `time: {every: row}` if each row is one step however "
        f"long it took.{advice}"
    )


def _readings_by_id(records: Records) -> tuple[Array, Array]:
    """Return the rows that have a time and an id, id after id, and mark each id's last one."""
    arrays = records.arrays
    rows = np.arange(len(records)) if records.order is None else records.order
    rows = rows[~(arrays["without_time"] | arrays.get("without_id", False))[rows]]
    if not len(rows):
        raise InputError(f"No row of {records.source} has both a time and an id. Fill them in.")
    grouping, is_last = group_rows(None if records.ids is None else records.ids[rows], len(rows))
    return take(rows, grouping), is_last


def _logged_rewards(records: Records) -> list[Array]:
    """Return a view of the reward's column, or of each such column that the formula reads."""
    arrays, formula = records.arrays, records.columns.formula
    if formula is None:
        return [arrays["reward"][:, 0]] if "reward" in arrays else []
    return [arrays["terms"][:, i] for i, term in enumerate(formula.terms) if is_reward(term.column)]


def _hold_readings(
    records: Records, rows: Array, ends_id: Array, rewards: list[Array]
) -> list[Array]:
    """Fill each empty cell with the latest reading, and return the rewards with 0 for theirs."""
    rewards = [np.where(np.isfinite(values), values, 0) for values in rewards]
    if records.columns.schema.time_keys.rewards == "sum":  # A sum waits for no first reading.
        for column, values in zip(_logged_rewards(records), rewards, strict=True):
            column[rows] = values
    for values in records.float_arrays():
        hold_values(values, shifted(ends_id, 1), rows)
    return rewards


def _even_steps(
    seconds: Array, stops: Array, flagged: Array, period: float, source: object
) -> tuple[Array, Array]:
    """Return, for each step, the place in `seconds` of its latest reading, and its own time."""
    lasts = np.flatnonzero(stops)
    firsts = np.append(0, lasts[:-1] + 1)
    lows = np.ceil((seconds[firsts] - TIME_ROUNDING) / period)
    # An end flag between two steps is seen at the later one.
    highs = np.where(
        flagged[lasts],
        np.ceil((seconds[lasts] - TIME_ROUNDING) / period),
        np.floor((seconds[lasts] + TIME_ROUNDING) / period),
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
        known = np.searchsorted(seconds[first : last + 1], times[-1] + 2 * TIME_ROUNDING, "right")
        picks.append(first + known - 1)
    return np.concatenate(picks), np.concatenate(times)


def _sum_into_steps(rewards: Array, picks: Array, stops: Array) -> Array:
    """Add each time's reward to the first step that shows it, or else to its episode's last step.

    Args:
        picks: The place in `rewards` of each step's latest reading.
        stops: Which times are the last of an episode.
    """
    episodes = np.cumsum(shifted(stops, 1))
    first, end = (np.searchsorted(episodes[picks], episodes, side) for side in ("left", "right"))
    steps = np.minimum(np.searchsorted(picks, np.arange(len(rewards))), end - 1)
    has_steps = first < end
    return np.bincount(steps[has_steps], rewards[has_steps], minlength=len(picks))


def _settle_rewards(steps: Records, sums: list[Array]) -> None:
    """Replace the held rewards by their sums, if the schema says so. It must, where they differ."""
    rule = steps.columns.schema.time_keys.rewards
    for held, summed in zip(_logged_rewards(steps), sums, strict=True):
        if rule == "sum":
            held[:] = summed
        elif rule is None and not np.array_equal(held, summed, equal_nan=True):
            raise InputError(
                f"{steps.source} does not show how its rewards are to be resampled. In the schema, "
                "put `rewards: sum` under `time` if each logged reward was earned once, or "
                "`rewards: hold` if it is a rate that lasts until the next reading."
            )


def _describe(schema: Schema, rows: int, ages: Array) -> str:
    """Say what resampling did, given the age of each step's latest reading."""
    keys = schema.time_keys
    spacing = f"{duration_text(keys.period)} apart" if keys.period else "one for each time"
    message = (
        f"{counted(rows, 'row')} were resampled to {len(ages):,}, {spacing}. Each holds the latest "
        "value of every column."
    )
    if keys.rewards == "sum":
        message += " Only the rewards were summed."
    if keys.period and not keys.max_gap:
        message += (
            f" The log was silent for up to {ages.max():.4g} s. If the logger was down then, give "
            "`time.max_gap`."
        )
    return message


def pivot(tables: Sequence[Table], long: LongSchema, ignored: Sequence[str]) -> list[Table]:
    """Give every one of some long tables a column for each signal that any of them has."""
    parts = [_PivotedTable(table, long, ignored) for table in tables]
    signals = sorted({signal for part in parts for signal in part.signals}, key=natural_key)
    for part in parts:
        part.header = Header(part.source, part.header.columns + signals)
    return list(parts)


def refuse_long_table(tables: Sequence[Table], schema: Schema) -> None:
    """Advise the `long` key, if the tables have columns that are named as if they need it."""
    names, values = (
        [column for column in tables[0].header.columns if pattern.fullmatch(bare_key(column))]
        for pattern in (_NAME, _VALUE)
    )
    if schema.long or not (names and values):
        return
    long = LongSchema(name=names[0], value=values[0])
    header = pivot(tables, long, ())[0].header
    # The schema may name signals that are not there, so the draft starts anew.
    drafted = Schema(long=long, time=schema.time, decimal=schema.decimal, encoding=schema.encoding)
    raise UnnamedColumnsError(
        f"{header.source} looks like a long table, with a row for each reading of a signal.",
        f"In a schema, put `long: {{name: {yaml_name(long.name)}, value: {yaml_name(long.value)}}}`"
        ", the time between steps as in `time: {every: 1min}`, and the signals that are the "
        f"`action` and the `observation`. It then has {quoted_list(header.columns, 20)}.",
        LogColumns(header, drafted).draft("action"),
    )


class _PivotedTable(Table):
    """A long table, row for row. A signal's column is empty in the rows of other signals."""

    def __init__(self, table: Table, long: LongSchema, ignored: Sequence[str]) -> None:
        self._table, header = table, table.header
        self._name, self._value = header.require("long", [long.name, long.value])
        self._quality = header.find("quality")
        if any(self._quality in header.matching(pattern) for pattern in ignored):
            self._quality = None
        self._own = [self._name, self._value, *filter(None, [self._quality])]
        super().__init__(table.source, [name for name in header.columns if name not in self._own])
        self.format, self.is_typed, self.oddities = table.format, table.is_typed, table.oddities
        self.decimal, self.delimiter = table.decimal, table.delimiter
        self.has_checksums = table.has_checksums

        self.signals: set[str] = set()
        self._bad_quality = _BAD_QUALITY
        for batch in table.batches(self._own):
            self.signals.update(filter(None, self._texts(batch, self._name).unique().to_pylist()))
            require_field_count(table.source, len(self.signals))
            if self._quality and matches(self._texts(batch, self._quality), _OPC_GOOD).any():
                self._bad_quality = f"{_BAD_QUALITY}|{_OPC_BAD}"

    def batches(self, columns: Sequence[str]) -> Iterator[TableBatch]:
        self.skipped = {}
        shared = [name for name in columns if name in self._table.header.columns]
        for batch in self._table.batches(list(dict.fromkeys(self._own + shared))):
            signals, values = self._texts(batch, self._name), batch.cells[self._value]
            values = pa.array(values.tolist()) if isinstance(values, np.ndarray) else values
            if self._quality:
                is_bad = matches(self._texts(batch, self._quality), self._bad_quality)
                signals = pc.if_else(is_bad, "", signals)
                self.skip("bad-quality", batch.rows[is_bad])
            cells = {name: batch.cells[name] for name in shared}
            for name in set(columns) - set(shared):
                cells[name] = pc.if_else(pc.equal(signals, name), values, None)
            yield TableBatch(cells, batch.rows)
        self.skipped = self._table.skipped | self.skipped

    def _texts(self, batch: TableBatch, name: str) -> pa.Array:
        return as_text(TableColumn(self._table, name, batch.cells[name], batch.rows))
