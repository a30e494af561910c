"""Making even steps from rows that are readings: rows at uneven times, and long tables."""

from dataclasses import replace

import numpy as np

from rbtool.data.steps import Array
from rbtool.errors import InputError
from rbtool.logs.columns import is_reward
from rbtool.logs.episodes import TIME_ROUNDING
from rbtool.logs.readings import Lacks, Readings
from rbtool.logs.records import FLAG_ROLES, Records, Slot
from rbtool.logs.row_arrays import Spool, blocks, build, find_rows, map_rows, run_ends, take
from rbtool.logs.schema import duration_text
from rbtool.wording import counted, quoted_list

_MOST_STEPS_PER_ROW = 1000
_ROUND_PERIODS = np.array(
    [1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 21600, 43200, 86400]
)


def resample(records: Records) -> Records:
    """Make a record for each multiple of `time.every`, or else for each time that the log has."""
    readings, schema = Readings(records), records.columns.schema
    keys, moments = schema.time_keys, readings.moments
    seconds = take(readings.seconds, moments)
    flags = {role: _flags(readings, role) for role in FLAG_ROLES if role in records.arrays}
    flagged = np.any([np.zeros(len(moments), bool), *flags.values()], axis=0)
    stops = take(readings.ends_id, moments) | flagged | _before_gaps(seconds, keys.max_gap)
    rewards = _take_rewards(records)

    # Each step shows one moment.
    if keys.period:
        shown, times = _even_steps(seconds, stops, flagged, keys.period, records.source)
    else:
        shown, times = build(len(moments), lambda one: np.arange(one.start, one.stop)), seconds
    if not len(shown):
        raise InputError(
            f"The rows of {records.source} span no multiple of `time.every`. Give a shorter one."
        )
    picks = take(moments, shown)
    origins = take(readings.rows, picks)
    arrays = {name: take(values, origins) for name, values in records.arrays.items()}
    lacks = readings.fill(arrays, picks, times)
    doubts = [(problem, marks[~lacks.unread]) for problem, marks in readings.doubts()]

    if early := int(lacks.unread.sum()):  # At the start, some signals have no reading yet.
        if not len(whole := find_rows(len(shown), lambda block: ~lacks.unread[block])):
            raise InputError(
                f"No step of {records.source} has a reading of {quoted_list(readings.unread)}. "
                "Give a shorter `time.every`, or leave out the columns that are seldom read."
            )
        shown, times, origins = (take(one, whole) for one in (shown, times, origins))
        arrays = {name: take(values, whole) for name, values in arrays.items()}
        lacks = Lacks(*(marks[~lacks.unread] for marks in lacks))
    arrays |= {role: (flags[role][shown] & run_ends(shown)).astype(np.int8) for role in flags}
    steps = replace(
        records, arrays=arrays, starts=[0], seconds=times, order=None, origins=(records, origins)
    )
    for slot, logged in rewards:
        sums = _sum_into_steps(logged, readings, shown, stops)
        _settle_rewards(steps, slot, sums)
        lacks.bad[:] |= np.isinf(slot.of(arrays)[:, 0])
    steps.unusable += readings.unusable(lacks)
    steps.note("resampled", _describe(readings, len(steps), early))
    steps.doubts += doubts
    return steps


def usual_step(steps: Array) -> float | None:
    """Return the usual size of these positive steps, or None if over a quarter are far from it."""
    usual = float(np.median(steps))
    return usual if np.mean(np.abs(steps - usual) < 0.45 * usual) >= 0.75 else None


def suitable_period(pauses: Array) -> float:
    """Return a round number of seconds that is about as long as the shorter of these pauses."""
    if not 1 <= (quarter := float(np.quantile(pauses, 0.25))) <= _ROUND_PERIODS[-1]:
        return float(f"{quarter:.1g}") if quarter < 1 else round(quarter / 86400) * 86400.0
    return float(_ROUND_PERIODS[np.abs(np.log(_ROUND_PERIODS / quarter)).argmin()])


def uneven_rows_error(records: Records, pauses: Array) -> InputError:
    """Return the refusal of a log whose rows are these uneven numbers of seconds apart."""
    short, long = np.quantile(pauses, [0.1, 0.9])
    keys, advice = f"every: {duration_text(suitable_period(pauses))}", ""
    if reward_slots(records):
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


def reward_slots(records: Records) -> list[Slot]:
    """Return the source's own column of rewards, or each such column that the formula reads."""
    return [
        slot
        for slot in records.slots()
        if slot.array == "reward" or (slot.array == "terms" and is_reward(slot.column))
        if slot.column not in records.columns.foreign
    ]


def _flags(readings: Readings, role: str) -> Array:
    """Mark the moments at which any row has a flag."""
    flags, marks = readings.records.arrays[role], np.zeros(len(readings.moments), bool)
    positions = find_rows(len(readings.rows), lambda block: flags[readings.rows[block]] > 0)
    marks[np.searchsorted(readings.moments, positions)] = True
    return marks


def _before_gaps(seconds: Array, longest: float | None) -> Array:
    def marks(block: slice) -> Array:
        part = seconds[block.start : block.stop + 1]
        pauses = np.diff(part, append=part[-1])[: block.stop - block.start]
        return pauses > (longest or np.inf) + TIME_ROUNDING

    return build(len(seconds), marks)


def _take_rewards(records: Records) -> list[tuple[Slot, Array]]:
    """Return each column of rewards, with 0 for the rows that have no reading of it."""
    schema, rewards = records.columns.schema, []
    for slot in reward_slots(records):
        logged = column = slot.of(records.arrays)[:, 0]
        if schema.holds_values:
            logged = map_rows(lambda values: np.where(np.isnan(values), 0, values), column)
        if schema.time_keys.rewards == "sum":  # A sum waits for no first reading.
            column[:] = logged
        rewards.append((slot, logged))
    return rewards


def _even_steps(
    seconds: Array, stops: Array, flagged: Array, period: float, source: object
) -> tuple[Array, Array]:
    """Return, for each step, the place in `seconds` of its latest moment, and its own time."""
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
    if not count:
        return lasts[:0], seconds[:0]
    places, times = Spool(), Spool()
    for first, last, low, high in zip(firsts, lasts, lows, highs, strict=True):
        for block in blocks(int(high - low + 1)):
            own = period * (low + np.arange(block.start, block.stop))
            known = np.searchsorted(seconds[first : last + 1], own + 2 * TIME_ROUNDING, "right")
            places.append(first + known - 1)
            times.append(own)
    return places.finish(), times.finish()


def _sum_into_steps(rewards: Array, readings: Readings, shown: Array, stops: Array) -> Array:
    """Add each row's reward to the first step that shows it, or else to its episode's last step.

    Args:
        shown: The moment that each step shows.
        stops: Which moments are the last of an episode.
    """
    lasts = np.flatnonzero(stops)
    bounds = np.append(0, np.searchsorted(shown, lasts, "right"))
    sums = build(len(shown), lambda block: np.zeros(block.stop - block.start))
    for block in blocks(len(readings.rows)):
        values = rewards[readings.rows[block]]
        earned = np.flatnonzero(values)
        moments = np.searchsorted(readings.moments, block.start + earned)
        episodes = np.searchsorted(lasts, moments)
        first, end = bounds[episodes], bounds[episodes + 1]
        steps = np.minimum(np.searchsorted(shown, moments), end - 1)
        np.add.at(sums, steps[first < end], values[earned][first < end])
    return sums


def _settle_rewards(steps: Records, slot: Slot, sums: Array) -> None:
    """Replace the held rewards by their sums, if the schema says so. It must, where they differ."""
    rule, held = steps.columns.schema.time_keys.rewards, slot.of(steps.arrays)[:, 0]
    if rule == "sum":
        held[:] = sums
    elif rule is None and not np.array_equal(held, sums, equal_nan=True):
        raise InputError(
            f"{steps.source} does not show how its rewards are to be resampled. In the schema, "
            "put `rewards: sum` under `time` if each logged reward was earned once, or "
            "`rewards: hold` if it is a rate that lasts until the next reading."
        )


def _describe(readings: Readings, steps: int, early: int) -> str:
    """Say what resampling did, given how many steps came before some column's first reading."""
    keys = readings.records.columns.schema.time_keys
    spacing = f"{duration_text(keys.period)} apart" if keys.period else "one for each time"
    message = (
        f"{counted(len(readings.records), 'row')} were resampled to {steps:,}, {spacing}. Each "
        f"holds the latest value of every column.{readings.describe_ages()}"
    )
    if keys.rewards == "sum":
        message += " Only the rewards were summed."
    if early:
        message += (
            f" It left out {counted(early, 'step')} before the first reading of "
            f"{quoted_list(readings.unread)}."
        )
    if keys.period and not keys.max_gap:
        message += " If the logger was ever down, give `time.max_gap`."
    return message
