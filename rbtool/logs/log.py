"""A log's tables as a dataset. They are parsed once, when it is opened."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from rbtool.data.dataset import Dataset, Problem
from rbtool.data.steps import (
    ACTION,
    ACTION_MASK,
    EPISODE_ID,
    MISSING,
    NEXT_OBSERVATION,
    OBSERVATION,
    REWARD,
    TIMESTAMP,
    Array,
    Steps,
    outcome_fields,
)
from rbtool.errors import InputError
from rbtool.formats.common.names import listed
from rbtool.logs import reporting
from rbtool.logs.actions import bounded_space
from rbtool.logs.arranging import Arrangement
from rbtool.logs.drafts import refuse_long_table, refuse_turns, require_roles
from rbtool.logs.dtypes import are_choices, narrowest_dtype, whole_range
from rbtool.logs.endings import before_restarts, counts_steps, marks_episodes, take_turns
from rbtool.logs.episode_arrays import with_a_row_for_each_step
from rbtool.logs.files import Table
from rbtool.logs.labels import NO_ID
from rbtool.logs.ordering import (
    Ordering,
    drop_copies,
    has_true_successors,
    order_by_counter,
    order_by_time,
)
from rbtool.logs.records import RecordReader
from rbtool.logs.resampling import pivot, resample
from rbtool.logs.rewards import compute_rewards
from rbtool.logs.roles import Assignment
from rbtool.logs.row_arrays import blocks, build, gathered
from rbtool.logs.schema import Schema
from rbtool.logs.timeline import changes
from rbtool.logs.vectors import numeric_columns
from rbtool.wording import counted, shown

_RESERVED = {"observation", "action", "action_mask", "next", "collector", "timestamp"}


class Log(Dataset):
    def __init__(self, path: Path, tables: Sequence[Table], schema: Schema) -> None:
        super().__init__(path)
        self.format, self._schema = tables[0].format, schema
        if schema.normalized_actions is not None:
            self.declare_normalized_actions(schema.normalized_actions)
        tables = pivot(tables, schema.long, schema.ignore) if schema.long else tables
        try:
            tables = with_a_row_for_each_step(tables, schema)
            self._assignment = assignment = Assignment(tables[0].header, schema)
            require_roles(assignment, schema, "action")
        except InputError:
            refuse_long_table(tables, schema)
            raise
        self._roles = roles = assignment.roles
        require_roles(assignment, schema, *["time"] * bool(schema.time or schema.long))
        require_roles(assignment, schema, *["action_mask"] * bool(roles.next_action_mask))
        if not roles.episode:
            assignment.suspect_ids([table.header for table in tables])
        if not roles.observation:
            numeric = numeric_columns(tables, assignment.ignored, is_sparse=schema.holds_readings)
            assignment.observe_the_rest(numeric.__contains__)
            require_roles(assignment, schema, "observation")
            self.notes.append(reporting.guessed_observation(roles.observation))
        if schema.holds_readings and roles.next_observation:
            raise InputError(
                f"{path} has next observations, in {listed(roles.next_observation)}, and "
                "resampling makes new ones. `ignore` those columns, or do not resample."
            )
        if not roles.step and not schema.holds_readings:
            assignment.suspect_counters(table.header for table in tables)
        if clash := _RESERVED.intersection(roles.keep):
            raise InputError(f"keep names {listed(clash)}, which is a field of every step.")
        if schema.encoding and all(table.is_typed for table in tables):
            raise InputError(f"{tables[0].source} is not text. Remove encoding from the schema.")

        reader = self._read(tables)
        self._records = records = reader.records
        self._arrays = records.arrays
        self._check_widths()
        self._choose_id()
        ordering = Ordering(None, None, [])
        if roles.time:
            ordering = order_by_time(records, reader.times, roles.time, schema)
        sums_rewards = schema.time and schema.time.rewards == "sum"
        if reader.times.is_dated and (sums_rewards or not schema.holds_readings):
            records, ordering = drop_copies(records, ordering)
        if schema.holds_readings:
            records, ordering = resample(records, assignment, ordering, schema)
        self._records, self._arrays = records, records.arrays
        ordering = order_by_counter(records, ordering, names_episodes=assignment.names_episodes)
        self._seconds, self._time_rules = ordering.seconds, reader.times.rules
        time_columns = roles.time
        if self._seconds is None:
            roles.time = []
            self._arrays.pop("unplaced", None)
        formula = assignment.formula
        self._reads_next = formula is not None and any(term.is_next for term in formula.terms)
        self._arrangement = Arrangement(
            records, assignment, ordering, schema, final_rows=self._reads_next
        )
        if not self._arrangement.timeline.kept.any():
            causes = " ".join(note.message for note in self._arrangement.notes)
            raise InputError(f"No step of {path} is left. {causes} Change the schema.")

        self.notes += reporting.describe_tables(tables, assignment)
        settled = "time_not_used" if roles.step == time_columns else None
        self.notes += [note for note in ordering.notes if note.kind != settled]
        self.notes += self._arrangement.notes
        self._recoded = {role: labels.sort() for role, labels in records.labels.items()}
        self._dtypes = {
            "observation": self._dtype_of("observation", "next_observation"),
            "action": self._describe_actions(),
            **{f"kept:{name}": self._kept_dtype(name) for name in roles.keep},
        }
        if self._dtypes["observation"] == np.float64 and not records.typed & {*roles.observation}:
            message = "Observations are float64, since float32 would blur a column's differences."
            self.notes.append(Problem("wide_observations", "info", message))
        self.metadata.observation_names = self._value_names("observation")
        self._rewards = self._find_rewards()

    def chunks(self) -> Iterator[Steps]:
        timeline = self._arrangement.timeline
        row_bytes = 2 * sum(values[0].nbytes for values in self._arrays.values())
        for block in blocks(len(self._records), row_bytes):
            positions = timeline.positions(block)
            if len(positions := positions[timeline.kept[positions]]):
                yield self._steps(positions)

    def damage(self) -> list[str] | None:
        return [] if all(table.has_checksums for table in self._records.tables) else None

    def inferred_schema(self) -> dict[str, Any]:
        labels = self.metadata.action_labels
        return reporting.as_schema(self._schema, self._assignment, self._time_rules, labels)

    def _steps(self, positions: Array) -> Steps:
        arrangement, arrays = self._arrangement, self._arrays
        timeline, is_followed = arrangement.timeline, arrangement.is_followed[positions]
        rows = arrangement.records_at(positions)
        following = arrangement.records_after(positions)
        dtype, is_stored = self._dtypes["observation"], "next_observation" in arrays
        observations = arrays["observation"][rows].astype(dtype, copy=False)
        successors = (
            arrays["next_observation"][rows] if is_stored else arrays["observation"][following]
        )
        actions = self._values("action", rows)
        steps = {
            OBSERVATION: observations,
            ACTION: actions.reshape(-1) if actions.dtype == np.int64 else actions,
            NEXT_OBSERVATION: successors.astype(dtype, copy=False).reshape(observations.shape),
            **outcome_fields(
                positions if self._rewards is None else self._rewards[positions],
                timeline.terminated[positions],
                timeline.truncated[positions],
            ),
            EPISODE_ID: arrangement.episodes[positions],
        }
        if self._rewards is None:
            del steps[REWARD]
        if not is_stored and not self._reads_next:
            steps[MISSING] = ~is_followed[:, None]
        if "lost" in arrays:
            steps[MISSING] = steps.get(MISSING, False) | (arrays["lost"][rows, None] > 0)
        if "next_action_mask" in arrays:
            steps["next", *ACTION_MASK] = arrays["next_action_mask"][rows] != 0
        elif "action_mask" in arrays:  # After an episode's last row, no action is ruled out.
            steps["next", *ACTION_MASK] = (arrays["action_mask"][following] != 0) | ~is_followed[
                :, None
            ]
        if "action_mask" in arrays:
            steps[ACTION_MASK] = arrays["action_mask"][rows] != 0
        if self._seconds is not None:
            steps[TIMESTAMP] = self._seconds[rows]
        for name in self._roles.keep:
            values = self._values(f"kept:{name}", rows)
            if labels := self._records.labels.get(f"kept:{name}"):
                values = np.array(labels.names, object)[values]
            steps[(name,)] = values.reshape(len(rows), *self._records.shapes[name])
        return steps

    def _values(self, role: str, rows: Array) -> Array:
        values = self._arrays[role][rows].astype(self._dtypes[role], copy=False)
        return self._recoded[role][values] if role in self._recoded else values

    def _read(self, tables: Sequence[Table]) -> RecordReader:
        """Parse the rows. A column such as `s1` is the successor if its values bear that out."""
        assignment, roles, schema = self._assignment, self._roles, self._schema
        may_guess = not roles.next_observation and not schema.holds_readings
        if may_guess and (columns := assignment.possible_successors()):
            roles.next_observation = columns
            with contextlib.suppress(InputError):  # Those columns may hold anything at all.
                reader = RecordReader(tables, assignment, schema)
                if has_true_successors(reader.read()):
                    assignment.recognised.append("next_observation")
                    return reader
            roles.next_observation = []
        reader = RecordReader(tables, assignment, schema)
        reader.read()
        return reader

    def _choose_id(self) -> None:
        """Takes an unusually named column as the episode's id, if its values behave like one."""
        records, assignment = self._records, self._assignment
        assignment.possible_ids, flagged = [], records.flagged()
        if "next_observation" in records.arrays or flagged.all():  # No row needs the following one.
            return
        for counts in records.counters.values():
            if counts_steps(counts, before_restarts(counts), flagged):
                return
        whole = {name: ids for name, ids in records.possible_ids.items() if (ids != NO_ID).all()}
        if fitting := [name for name, ids in whole.items() if marks_episodes(ids, flagged)]:
            name = max(fitting, key=lambda name: changes(whole[name]).sum())
            assignment.roles.episode, records.arrays["episode"] = [name], whole[name]
            assignment.recognised.append("episode")
        elif turning := [name for name, ids in whole.items() if take_turns(ids)]:
            refuse_turns(assignment, self._schema, turning[0])

    def _check_widths(self) -> None:
        for role in ("observation", "action_mask"):
            now, after = self._arrays.get(role), self._arrays.get(f"next_{role}")
            if now is not None and after is not None and now[0].size != after[0].size:
                raise InputError(
                    f"In {self.path}, the {role} has {counted(now[0].size, 'value')} and the next "
                    f"one, in {listed(getattr(self._roles, f'next_{role}'))}, has {after[0].size}. "
                    f"Name matching columns in a schema, as {role} and next_{role}."
                )

    def _dtype_of(self, *roles: str) -> np.dtype[Any]:
        is_typed = not self._records.typed.isdisjoint(getattr(self._roles, roles[0]))
        arrays = [self._arrays[role] for role in roles if role in self._arrays]
        return narrowest_dtype(*arrays, exact=is_typed)

    def _kept_dtype(self, name: str) -> np.dtype[Any]:
        values = self._arrays[f"kept:{name}"]
        whole = whole_range(values) if values.dtype == np.float64 else None
        return np.dtype(np.int64) if whole and max(map(abs, whole)) < 2**53 else values.dtype

    def _value_names(self, role: str) -> list[str] | None:
        if self._arrays[role].ndim > 2:
            return None
        return [
            f"{name}[{position}]" if self._records.shapes[name] else name
            for name in getattr(self._roles, role)
            for position in range(math.prod(self._records.shapes[name]))
        ]

    def _describe_actions(self) -> np.dtype[Any]:
        """Fills in the metadata, and gives the actions' dtype."""
        values, metadata = self._arrays["action"], self.metadata
        metadata.action_names = self._value_names("action")
        entries, labels = self._assignment.actions, self._records.labels.get("action")
        is_bounded = any(action.low for action in entries.values())
        if labels and is_bounded:
            raise InputError(
                f"The schema gives bounds for {listed(self._roles.action)}, which holds labels "
                f"such as {shown(labels.names[0])}. Give `labels` instead."
            )
        whole = whole_range(values) if values[0].size == 1 and not is_bounded else None
        is_discrete = bool(labels or (whole and are_choices(*whole)))
        if labels:
            metadata.action_labels = labels.names
            metadata.action_space = spaces.Discrete(len(labels.names))
        if whole and not (labels and labels.are_given):
            self.notes.append(reporting.inferred_actions(metadata.action_labels, is_discrete))
        if "action_mask" in self._arrays:
            self._check_masks(whole if is_discrete else None)
        if is_discrete:
            return np.dtype(np.int64)
        dtype = np.result_type(self._dtype_of("action"), np.float32)
        if is_bounded:
            covered = list(dict.fromkeys(entries.values()))
            width = {name: math.prod(self._records.shapes[name]) for name in entries}
            parts = [(one, sum(width[n] for n in entries if entries[n] is one)) for one in covered]
            metadata.action_space = bounded_space(parts, values.shape[1:], dtype)
        return dtype

    def _check_masks(self, actions: tuple[int, int] | None) -> None:
        count, labels = self._arrays["action_mask"][0].size, self._records.labels.get("action")
        fits = actions is not None and actions[0] >= 0 and actions[1] < count
        if not fits or (labels and not (labels.are_given and len(labels.names) == count)):
            raise InputError(
                f"The mask in {listed(self._roles.action_mask)} has {counted(count, 'flag')}, so "
                f"the actions in {self.path} must be 0 to {count - 1}, or as many labels, which a "
                "schema lists in the mask's order. Correct that, or `ignore` the mask."
            )
        self.metadata.action_space = spaces.Discrete(count)

    def _find_rewards(self) -> Array | None:
        """By position."""
        if formula := self._assignment.formula:
            return compute_rewards(formula, self._records, self._arrangement)
        if not self._roles.reward:
            self.notes.append(reporting.NO_REWARD)
            return None
        rewards, dtype = (
            gathered(self._arrays["reward"], self._arrangement.rows),
            self._dtype_of("reward"),
        )
        return build(len(rewards), lambda block: rewards[block].astype(dtype))
