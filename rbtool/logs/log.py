"""A log as a dataset: the pipeline from its tables to its steps.

`Log.__init__` is the outline. The tables are parsed once, into scratch arrays, and each pass over
the chunks gathers steps from those. The rest of this file shapes the steps' fields.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from rbtool.data.dataset import Dataset, Problem
from rbtool.data.spaces import Space
from rbtool.data.steps import (
    ACTION,
    ACTION_MASK,
    DONE,
    EPISODE_ID,
    INPUTS,
    MISSING,
    NEXT_OBSERVATION,
    OBSERVATION,
    PLANNED_ACTION,
    PROPENSITY,
    REWARD,
    TERMINATED,
    TIMESTAMP,
    TRUNCATED,
    Array,
    Steps,
)
from rbtool.errors import InputError
from rbtool.logs.actions import (
    Labels,
    are_choices,
    bounded_space,
    describe_inferred_actions,
    describe_inferred_parts,
    describe_possible_switches,
    require_all_bounded,
)
from rbtool.logs.boundaries import TableRows, confirm_episode_id
from rbtool.logs.causes import (
    as_propensities,
    column_names,
    continuous_actions_error,
    mixed_actions_error,
    observed_inputs,
    require_fitting_plan,
)
from rbtool.logs.clock_columns import clock_names, clock_values, on_local_clock
from rbtool.logs.columns import LogColumns
from rbtool.logs.episode_arrays import unfold_episodes
from rbtool.logs.episodes import cut_episodes
from rbtool.logs.formula import Formula
from rbtool.logs.joins import JoinedSource
from rbtool.logs.limits import Limits
from rbtool.logs.long_tables import pivot, refuse_long_table
from rbtool.logs.names import Header
from rbtool.logs.observations import settle_categories, settle_clock
from rbtool.logs.order import order_rows
from rbtool.logs.records import Records, Slot, read_records
from rbtool.logs.resample import resample, reward_slots
from rbtool.logs.row_arrays import blocks, build
from rbtool.logs.schema import CHANCE_KEYS, Schema, SourceSchema
from rbtool.logs.side_by_side import refuse_signals_side_by_side
from rbtool.logs.table import Table
from rbtool.wording import counted, quoted_list, shown

_HARMLESS_ROUNDING = 1e-4
"""The share of a column's range by which float32 may round text."""


class Log(Dataset):
    """The steps of a person's own tables, read as their schema says.

    Args:
        joined: The tables of each entry under the schema's `join`.
    """

    def __init__(
        self,
        path: Path,
        tables: Sequence[Table],
        schema: Schema,
        joined: Mapping[str, Sequence[Table]],
    ) -> None:
        super().__init__(path)
        self.format, self.schema = tables[0].format, schema
        if schema.normalized_actions is not None:
            self.declare_normalized_actions(schema.normalized_actions)

        # Name the columns, and parse them.
        tables, columns, sources = _name_columns(tables, joined, schema)
        others = [(source.tables, source.columns(columns)) for source in sources]
        records, *joined_records = read_records((tables, columns), others)
        self._tables = [*tables, *(table for source in sources for table in source.tables)]
        confirm_episode_id(records)

        # Order the rows, make steps of readings, and add what other sources knew by then.
        order_rows(records)
        if schema.holds_readings:
            records = resample(records)
        for source, own in zip(sources, joined_records, strict=True):
            source.add_to(records, own)
        _require_use_of_reward_rule(records, joined_records)
        self._records, self._columns, self._roles = records, columns, columns.roles

        # Cut episodes.
        self._reads_next = bool(columns.formula and any(t.is_next for t in columns.formula.terms))
        self._timeline = cut_episodes(TableRows(records), schema, reads_next=self._reads_next)
        self._episodes = self._timeline.number_episodes()
        self.metadata.observation_labels = settle_categories(records) or None
        self.notes += [*_describe_files(tables, columns), *columns.describe(tables)]
        self.notes += [note for source in others for note in _describe_files(*source)]
        self.notes += [*records.notes, *self._timeline.problems()]

        # Settle the steps' fields, and compute their rewards.
        self._label_codes = {place: labels.sort() for place, labels in records.labels.items()}
        self._dtypes = {f"kept:{name}": self._kept_dtype(name) for name in self._roles.keep}
        self._settle_observations()
        self._settle_actions()
        self._settle_inputs()
        self._settle_plan()
        self._check_propensities()
        self._rewards = self._find_rewards()
        if schema.limits and (first := next(self.chunks(), None)):
            Limits(schema.limits, first, self.metadata, path)

    def chunks(self) -> Iterator[Steps]:
        row_bytes = 2 * sum(values[0].nbytes for values in self._records.arrays.values())
        for block in blocks(len(self._records), row_bytes):
            positions = self._timeline.positions(block)
            if (kept := self._timeline.kept[positions]).any():
                yield self._steps(positions[kept], self._episodes[block][kept])

    def damage(self) -> list[str] | None:
        return [] if all(table.has_checksums for table in self._tables) else None

    def inferred_schema(self) -> dict[str, Any]:
        labels = {name: own.names for name, own in self._action_labels().items()}
        words = {name: own.names for name, own in self._records.words.items()}
        entries = self._columns.as_schema(self._records.times.keys, labels, words)
        sheet, *other_sheets = {table.sheet for table in self._records.tables}
        if sheet and not other_sheets:
            entries.setdefault("sheet", sheet)
        blank = dict.fromkeys(self._columns.blank_keys())
        if self._dtypes["action"] != np.int64:
            blank.pop("propensity", None)
        return entries | blank

    def _steps(self, positions: Array, episodes: Array) -> Steps:
        records, arrays, timeline = self._records, self._records.arrays, self._timeline
        rows, following = timeline.rows_at(positions), timeline.rows_after(positions)
        lost = timeline.lost[positions, None]
        observations = self._values("observation", rows)
        if "next_observation" in arrays:
            successors = self._values("next_observation", rows).reshape(observations.shape)
        else:
            successors = self._values("observation", following)
        if self.metadata.clock:
            now, then = self._clocks(positions)
            observations, successors = np.hstack([observations, now]), np.hstack([successors, then])
        steps = {OBSERVATION: observations, **self._actions(rows), NEXT_OBSERVATION: successors}
        if self._rewards is not None:
            steps[REWARD] = self._rewards[positions].reshape(-1, 1)
        steps[TERMINATED] = timeline.terminated[positions, None]
        steps[TRUNCATED] = timeline.truncated[positions, None]
        steps[DONE] = steps[TERMINATED] | steps[TRUNCATED]
        steps[EPISODE_ID] = episodes
        if "next_observation" not in arrays and not self._reads_next:
            steps[MISSING] = lost
        if "next_missing" in arrays:
            steps[MISSING] = steps.get(MISSING, False) | (arrays["next_missing"][rows, None] > 0)

        if "next_action_mask" in arrays:
            steps["next", *ACTION_MASK] = arrays["next_action_mask"][rows] != 0
        elif "action_mask" in arrays:  # After an episode's last row, no action is ruled out.
            steps["next", *ACTION_MASK] = (arrays["action_mask"][following] != 0) | lost
        if "action_mask" in arrays:
            steps[ACTION_MASK] = arrays["action_mask"][rows] != 0
        if records.seconds is not None:
            steps[TIMESTAMP] = records.seconds[rows]
        if "propensity" in arrays:
            steps[PROPENSITY] = self._propensities(rows)
        if "planned_action" in arrays:
            steps[PLANNED_ACTION] = self._values("planned_action", rows).reshape(
                steps[ACTION].shape
            )
        for name in self._roles.inputs:
            values = self._values(f"input:{name}", rows).reshape(len(rows), -1)
            for column, own in enumerate(column_names((name,), records.shapes[name], None)):
                steps[*INPUTS, own] = values[:, [column]]
        for name in self._roles.keep:
            values = self._values(f"kept:{name}", rows)
            if labels := records.labels.get(place := (f"kept:{name}", name)):
                values = np.array(labels.names, object)[self._label_codes[place][values]]
            steps[(name,)] = values.reshape(len(rows), *records.shapes[name])
        return steps

    def _clocks(self, positions: Array) -> list[Array]:
        """Return the clock's columns for these steps, and for their successors."""
        timeline, seconds, clock = self._timeline, self._records.seconds, self.metadata.clock
        assert seconds is not None and clock is not None
        now, then = seconds[timeline.rows_at(positions)], seconds[timeline.rows_after(positions)]
        if "next_observation" in self._records.arrays:
            # An episode's last step is taken to last as long as the one before it.
            last = 2 * now - seconds[timeline.rows_before(positions)]
            then = np.where(then > now, then, last)
        local = (on_local_clock(times, clock["zone"]) for times in (now, then))
        return [clock_values(clock["parts"], times) for times in local]

    def _values(self, role: str, rows: Array) -> Array:
        return self._records.arrays[role][rows].astype(self._dtypes[role], copy=False)

    def _actions(self, rows: Array) -> Steps:
        """Return the action as one field, or as a field for each column if it is mixed."""
        if not self._parts:
            values, place = self._values("action", rows), ("action", self._roles.action[0])
            values = self._label_codes[place][values] if place in self._label_codes else values
            return {ACTION: values.reshape(-1) if values.dtype == np.int64 else values}
        fields = {}
        for slot in self._parts:
            values = slot.of(self._records.arrays)[rows]
            if (codes := self._label_codes.get(("action", slot.column))) is None:
                fields[*ACTION, slot.column] = values.astype(self._dtypes["action"])
            else:
                fields[*ACTION, slot.column] = codes[values[:, 0].astype(np.int64)]
        return fields

    def _action_labels(self) -> dict[str, Labels]:
        found = self._records.labels
        return {one: found["action", one] for one in self._roles.action if ("action", one) in found}

    def _find_rewards(self) -> Array | None:
        """Return the reward at each position of the timeline, or None if the log has none."""
        count, timeline = len(self._records), self._timeline
        if formula := self._columns.formula:
            return build(count, lambda block: self._compute_rewards(formula, block), 128)
        if not self._roles.reward:
            message = (
                "No column is named like a reward, so the log is fit for agent=bc only. A schema's "
                "`reward` names a column, or computes one."
            )
            self.notes.append(Problem("no_reward", "info", message))
            return None
        self._dtypes["reward"] = self._float_dtype("reward")
        return build(count, lambda block: self._values("reward", timeline.rows_at(_range(block))))

    def _compute_rewards(self, formula: Formula, block: slice) -> Array:
        records, timeline = self._records, self._timeline
        positions, values = _range(block), {}
        rows, following = timeline.rows_at(positions), timeline.rows_after(positions)
        before = timeline.rows_before(positions)
        for place, term in enumerate(formula.terms):
            own = following if term.is_next else before if term.is_previous else rows
            values[term] = records.arrays["terms"][own, place]
        return formula.compute(values, timeline.kept[block], lambda i: records.place(int(rows[i])))

    def _settle_observations(self) -> None:
        dtype = self._float_dtype("observation", "next_observation")
        self._dtypes |= {"observation": dtype, "next_observation": dtype}
        names = self._value_names("observation")
        self.metadata.clock = settle_clock(self._records, names)
        self.metadata.observation_names = names and names + clock_names(self.metadata.clock)
        if dtype == np.float64 and self._records.typed.isdisjoint(self._roles.observation):
            message = "Observations are float64, since float32 would blur a column's differences."
            self.notes.append(Problem("wide_observations", "info", message))

    def _settle_actions(self) -> None:
        """Decide whether the actions are discrete, and set their dtype, names and space."""
        records, metadata = self._records, self.metadata
        values, labelled = records.arrays["action"], self._action_labels()
        slots = [slot for slot in records.slots() if slot.array == "action"]
        amounts = {
            one: self._columns.action_entry(one)
            for one in self._roles.action
            if one not in labelled
        }
        require_all_bounded(amounts)
        self._parts = slots if labelled and len(slots) > 1 else []
        """The columns of a mixed action, each of which becomes a field of its own."""
        if len(slots) > 1:
            self._note_switches(
                [
                    one
                    for one in slots
                    if one.column in amounts and not amounts[one.column].is_amount
                ]
            )
        if self._parts:
            self._settle_parts(labelled)
            return

        labels = next(iter(labelled.values()), None)
        entries = (self._columns.schema.action or {}).values()
        is_bounded = any(entry.low for entry in entries)
        is_amount = any(entry.is_amount for entry in entries)
        if labels and is_amount:
            raise InputError(
                f"The schema gives {'bounds' if is_bounded else 'max_change'} for "
                f"{quoted_list(self._roles.action)}, which holds labels such as "
                f"{shown(labels.names[0])}. Give `labels` instead."
            )
        whole = _whole_range(values) if values[0].size == 1 and not is_amount else None
        is_discrete = bool(labels or (whole and are_choices(*whole)))
        dtype = np.int64 if is_discrete else np.result_type(self._float_dtype("action"), np.float32)
        self._dtypes["action"] = np.dtype(dtype)
        metadata.action_names = self._value_names("action")
        if labels:
            metadata.action_labels = labels.names
            metadata.action_space = spaces.Discrete(len(labels.names))
        elif is_bounded:
            metadata.action_space = self._bounded_space(self._roles.action, values.shape[1:])
        if whole and not (labels and labels.are_given):
            self.notes.append(
                describe_inferred_actions(labels.names if labels else None, is_discrete)
            )
        if "action_mask" in records.arrays:
            metadata.action_space = self._masked_space(whole if is_discrete else None)

    def _settle_parts(self, labelled: Mapping[str, Labels]) -> None:
        """Describe an action of several columns with a choice among them, which is a Dict."""
        arrays, metadata = self._records.arrays, self.metadata
        for key in (key for key in CHANCE_KEYS if key in arrays):
            raise mixed_actions_error(key, self.path)
        if "action_mask" in arrays:
            raise InputError(
                f"The mask in {quoted_list(self._roles.action_mask)} is for an action of one "
                f"choice, and that of {self.path} has several parts. `ignore` the mask."
            )
        dtype = self._dtypes["action"] = np.result_type(self._float_dtype("action"), np.float32)
        metadata.action_labels = {name: labels.names for name, labels in labelled.items()}
        if seen := {name: own.names for name, own in labelled.items() if not own.are_given}:
            self.notes.append(describe_inferred_parts(seen))

        amounts = [slot for slot in self._parts if slot.column not in labelled]
        leaves: dict[str, Space] = {
            name: spaces.Discrete(len(labels.names)) for name, labels in labelled.items()
        }
        if amounts and not self._columns.action_entry(amounts[0].column).low:
            return  # Training infers the bounds, from all the data that it is given.
        if amounts:
            bounds = self._bounded_space([slot.column for slot in amounts], (-1,))
            ends = np.cumsum([slot.span.stop - slot.span.start for slot in amounts])[:-1]
            lows, highs = np.split(bounds.low, ends), np.split(bounds.high, ends)
            for slot, low, high in zip(amounts, lows, highs, strict=True):
                leaves[slot.column] = spaces.Box(low, high, dtype=dtype.type)
        metadata.action_space = spaces.Dict([(one, leaves[one]) for one in self._roles.action])

    def _note_switches(self, slots: Sequence[Slot]) -> None:
        arrays = self._records.arrays
        if names := [slot.column for slot in slots if _whole_range(slot.of(arrays)) == (0, 1)]:
            self.notes.append(describe_possible_switches(names))

    def _settle_inputs(self) -> None:
        """Refuse an input that names nothing, and set the dtypes of those that are not observed."""
        arrays, header = self._records.arrays, self._columns.header
        shape = arrays["observation"].shape[1:]
        observed = self.metadata.observation_names or column_names(OBSERVATION, shape, None)
        header.require(
            "inputs", (n for n in self.schema.inputs if not observed_inputs([n], observed))
        )
        for name in self._roles.inputs:
            values = arrays[f"input:{name}"]
            if not column_names((name,), values.shape[1:], None):
                raise InputError(
                    f"The input {shown(name)} has {counted(values[0].size, 'value')} in each row "
                    f"of {self.path}, which is too many. Take it out of `inputs`."
                )
            dtype = _narrowest_dtype([values], exact=name in self._records.typed)
            self._dtypes[f"input:{name}"] = np.result_type(dtype, np.float32)

    def _settle_plan(self) -> None:
        arrays, dtype = self._records.arrays, self._dtypes["action"]
        if "planned_action" in arrays:
            planned, taken = (arrays[role][0].size for role in ("planned_action", "action"))
            require_fitting_plan(planned, taken, self.path, is_discrete=dtype == np.int64)
            self._dtypes["planned_action"] = dtype

    def _check_propensities(self) -> None:
        if not self._roles.propensity:
            return
        if self._dtypes["action"] != np.int64:
            raise continuous_actions_error(self.path)
        for block in blocks(len(self._records)):
            self._propensities(self._timeline.rows_at(_range(block)[self._timeline.kept[block]]))

    def _propensities(self, rows: Array) -> Array:
        records, name = self._records, shown(self._roles.propensity[0])
        return as_propensities(
            records.arrays["propensity"][rows],
            lambda index: f"{records.place(int(rows[index]))}, column {name}",
        )

    def _bounded_space(self, columns: Sequence[str], shape: tuple[int, ...]) -> spaces.Box:
        widths: dict[str | None, int] = {}
        for name in columns:
            key = self._columns.action_keys[name]
            widths[key] = widths.get(key, 0) + math.prod(self._records.shapes[name])
        entries = self._columns.schema.action or {}
        parts = [(key, entries[key], width) for key, width in widths.items()]
        return bounded_space(parts, shape, self._dtypes["action"])

    def _masked_space(self, actions: tuple[int, int] | None) -> spaces.Discrete:
        """Return a space with an action for each flag of the mask, if that fits the actions."""
        count = self._records.arrays["action_mask"][0].size
        labels = next(iter(self._action_labels().values()), None)
        fits = actions is not None and actions[0] >= 0 and actions[1] < count
        if not fits or (labels and not (labels.are_given and len(labels.names) == count)):
            raise InputError(
                f"The mask in {quoted_list(self._roles.action_mask)} has {counted(count, 'flag')}, "
                f"so the actions in {self.path} must be 0 to {count - 1}, or as many labels, which "
                "a schema lists in the mask's order. Correct that, or `ignore` the mask."
            )
        return spaces.Discrete(count)

    def _value_names(self, role: str) -> list[str] | None:
        """Name each value of a flat vector, such as `temp` or `state[0]`."""
        shapes = self._records.shapes
        if self._records.arrays[role].ndim > 2:
            return None
        return [
            f"{name}[{position}]" if shapes[name] else name
            for name in getattr(self._roles, role)
            for position in range(math.prod(shapes[name]))
        ]

    def _float_dtype(self, *roles: str) -> np.dtype[Any]:
        records = self._records
        is_typed = not records.typed.isdisjoint(getattr(self._roles, roles[0]))
        arrays = [records.arrays[role] for role in roles if role in records.arrays]
        return _narrowest_dtype(arrays, exact=is_typed)

    def _kept_dtype(self, name: str) -> np.dtype[Any]:
        values = self._records.arrays[f"kept:{name}"]
        whole = _whole_range(values) if values.dtype == np.float64 else None
        return np.dtype(np.int64) if whole and max(map(abs, whole)) < 2**53 else values.dtype


def _name_columns(
    tables: Sequence[Table], joined: Mapping[str, Sequence[Table]], schema: Schema
) -> tuple[Sequence[Table], LogColumns, list[JoinedSource]]:
    """Give the tables a column for each signal and a row for each step, and then their roles."""
    if schema.long:
        tables = pivot(tables, schema.long, schema.ignore)
    sources: list[JoinedSource] = []
    foreign: list[str] = []
    for name, entry in (schema.join or {}).items():
        taken = tables[0].full_header().columns + foreign
        sources.append(JoinedSource(name, joined[name], entry, schema, taken))
        foreign += sources[-1].names
    try:
        tables = unfold_episodes(tables, schema)
        header = Header(tables[0].source, tables[0].header.columns + foreign)
        columns = LogColumns(header, schema, tables[0].signals, foreign)
        columns.require("action")
    except InputError:
        refuse_long_table(tables, schema)  # If that is the cause, it has the better advice.
        raise
    columns.complete(tables, lambda: {name for one in sources for name in one.numeric_columns()})
    refuse_signals_side_by_side(tables[0], columns)
    return tables, columns, sources


def _require_use_of_reward_rule(records: Records, joined: Sequence[Records]) -> None:
    schema = records.columns.schema
    resampled = [records, *joined] if schema.holds_readings else joined
    if schema.time_keys.rewards and not any(map(reward_slots, resampled)):
        raise InputError(
            f"{records.source} has no reward column to resample. Remove `time.rewards` from the "
            "schema."
        )


def _describe_files(tables: Sequence[Table], columns: LogColumns) -> Iterator[Problem]:
    is_joined = isinstance(columns.schema, SourceSchema)
    if len(tables) > 1:
        order = "time" if columns.roles.time else "name"
        parts = counted(len(tables), "sheet" if tables[0].sheet else "file")
        whole = f"the source of {tables[0].source}" if is_joined else "one log"
        yield Problem(
            "joined_files", "info", f"{parts} were read as {whole}, in the order of {order}."
        )
    elif tables[0].sheet and not columns.schema.sheet:
        message = f"The table is {tables[0].source}. A schema's `sheet` names another."
        yield Problem("chosen_sheet", "info", message)
    if oddities := dict.fromkeys(oddity for table in tables for oddity in table.oddities):
        what = tables[0].source if is_joined else "The table"
        yield Problem("table_layout", "info", f"{what} was read with {', '.join(oddities)}.")
    skipped = []
    for kind in dict.fromkeys(kind for table in tables for kind in table.skipped):
        having = [table for table in tables if kind in table.skipped]
        count = sum(table.skipped[kind][0] for table in having)
        first = having[0].place(having[0].skipped[kind][1])
        skipped.append(f"{counted(count, f'{kind} row')}, first at {first}")
    if skipped:
        yield Problem("skipped_rows", "info", f"These are not steps: {'; '.join(skipped)}.")


def _range(block: slice) -> Array:
    return np.arange(block.start, block.stop)


def _narrowest_dtype(arrays: list[Array], *, exact: bool) -> np.dtype[Any]:
    """Return float32 if it keeps these values: exactly, or else well within each column's range."""
    if (dtype := np.result_type(*arrays)) != np.float64:
        return dtype
    low, high, error = np.inf, -np.inf, 0.0
    for part in (part for values in arrays for part in _finite_parts(values)):
        with np.errstate(over="ignore"):
            error = np.fmax(error, np.fmax.reduce(np.abs(part - part.astype(np.float32))))
        if exact and np.any(error):
            return dtype
        low, high = np.fmin(low, np.fmin.reduce(part)), np.fmax(high, np.fmax.reduce(part))
    with np.errstate(over="ignore"):
        matters = np.isinf(error) | ((high > low) & (error > _HARMLESS_ROUNDING * (high - low)))
    return dtype if matters.any() else np.dtype(np.float32)


def _whole_range(values: Array) -> tuple[int, int] | None:
    """Return the lowest and the highest value, if all are whole numbers."""
    low, high = np.inf, -np.inf
    for part in _finite_parts(values):
        if (np.abs(part - np.round(part)) > 0).any():
            return None
        low = np.fmin(low, np.fmin.reduce(part, axis=None))
        high = np.fmax(high, np.fmax.reduce(part, axis=None))
    return (int(low), int(high)) if low <= high else None


def _finite_parts(values: Array) -> Iterator[Array]:
    """Yield blocks of flat rows, with NaN for whatever is not finite."""
    for block in blocks(len(values), 4 * values[0].nbytes):
        part = values[block].reshape(block.stop - block.start, -1)
        yield np.where(np.isfinite(part), part, np.nan)
