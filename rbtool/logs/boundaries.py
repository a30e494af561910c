"""Where a table's episodes begin and end, beyond what its flags say.

A table shows that by its ids, its step counter, its files, rows without an action, gaps in time
and breaks between successors. `TableRows` hands all of this to `cut_episodes`.
"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from rbtool.data.dataset import Problem
from rbtool.data.episodes import group_by_id
from rbtool.data.steps import Array
from rbtool.errors import InputError
from rbtool.logs.cells import NO_ID
from rbtool.logs.columns import is_reward, yaml_name
from rbtool.logs.episodes import ResetSigns, Timeline, UncutRows, UnflaggedEnds
from rbtool.logs.order import before_restarts, counts_steps
from rbtool.logs.records import EMPTY_CELL, EMPTY_FLAG, END_ROLES, FLAG_ROLES, Records
from rbtool.logs.resample import uneven_rows_error, usual_step
from rbtool.logs.row_arrays import (
    are_finite,
    are_nonzero,
    build,
    fingerprints,
    hold_values,
    map_rows,
    run_ends,
    shifted,
    take,
)
from rbtool.logs.schema import CHANCE_KEYS, UnnamedColumnsError
from rbtool.wording import counted, quoted_list, shown

_FEWEST_PAUSES = 10
"""The fewest pauses between rows that show how far apart a log's rows usually are."""
_LONGEST_STEP = 1.75
"""A pause of over this many usual steps is more than a clock's jitter: a row was lost."""
_FASTEST_CLOCK = 1.0
"""Episodes with steps of fewer seconds are a simulator's, whose wall clock means nothing."""


def confirm_episode_id(records: Records) -> None:
    """Take an unusually named column as the episodes' id, if its values behave like one."""
    columns, flagged, candidates = records.columns, records.flagged(), records.possible_ids
    columns.possible_ids, records.possible_ids = [], {}
    candidates = {name: ids for name, ids in candidates.items() if (ids != NO_ID).all()}
    if not candidates or "next_observation" in records.arrays or flagged.all():
        return  # With next observations or episodes of one step, no row needs the following one.
    if any(counts_steps(one, before_restarts(one), flagged) for one in records.counters.values()):
        return
    if fitting := [name for name, ids in candidates.items() if _marks_episodes(ids, flagged)]:
        name = max(fitting, key=lambda name: run_ends(candidates[name]).sum())
        columns.roles.episode, records.arrays["episode"] = [name], candidates[name]
        columns.recognised.append("episode")
    elif turning := [name for name, ids in candidates.items() if _take_turns(ids)]:
        raise UnnamedColumnsError(
            f"The values of {shown(turning[0])} take turns in {records.source}, so its rows may "
            "be those of several episodes.",
            f"In a schema, put `episode: {yaml_name(turning[0])}` if each value has its own, and "
            f"otherwise `ignore: {yaml_name(turning[0])}`.",
            columns.draft("episode"),
        )


def _marks_episodes(ids: Array, flagged: Array) -> bool:
    """Tell whether each id has one run of rows, and most end flags are where a run ends."""
    lasts = run_ends(ids)
    agrees = (lasts | shifted(lasts, 1) | shifted(lasts, -1))[flagged]
    has_runs = 1 < lasts.sum() <= len(ids) / 2 and not _are_interleaved(ids)
    return bool(has_runs and 2 * agrees.sum() >= len(agrees))


def _take_turns(ids: Array) -> bool:
    """Tell whether the id changes at most rows, and each id comes back several times."""
    some = ids[:100_000]
    return bool(run_ends(some).mean() > 0.5 and 1 < len(np.unique(some)) <= len(some) / 3)


def _are_interleaved(ids: Array) -> bool:
    return len(ids) > 0 and group_by_id(ids, len(ids))[0] is not None


class TableRows(UncutRows):
    """A log's records, as `cut_episodes` sees them."""

    empty_value = "an empty cell"

    def __init__(self, records: Records) -> None:
        self._records, self._arrays = records, records.arrays
        self._columns, self._schema = records.columns, records.columns.schema
        self.source, self.seconds = records.source, records.seconds
        self.observations = records.arrays["observation"]
        self.timeline = Timeline(len(records), records.ids, records.order, self._may_interleave())
        self._has_end_flags = not self._arrays.keys().isdisjoint(END_ROLES)
        self._read_flags()

    def place(self, position: int) -> str:
        return self._records.place(int(self.timeline.rows_at(np.array(position))))

    def reset_signs(self) -> ResetSigns:
        return ResetSigns(
            self._of_each_row("reward", are_nonzero),
            self._of_each_row("observation", are_finite),
            self._of_each_row("observation", fingerprints),
            self._of_each_row("next_observation", fingerprints),
        )

    def mark_ends(self) -> None:
        self._mark_counter_restarts()
        if self._is_each_file_an_episode():
            self.timeline.last[np.array(self._records.starts) - 1] = True
        has_opening_rows = self._pair_with_rows_before()
        self._set_aside_final_rows(is_reported=not has_opening_rows)
        self._report_stray_flags()

    def find_other_ends(self) -> UnflaggedEnds:
        self._truncate_at_lost_rows()
        ends, roles, arrays = self.timeline.last, self._columns.roles, self._arrays
        if roles.step:
            where = f"where {shown(roles.step[0])} restarts or the rows end"
        elif "episode" in arrays:
            where = "where the id or the log ends"
        elif self._ends_at_breaks():
            where = "where the next observation is not the following row's, or the log ends"
            ends = ends | self._find_breaks()
        else:
            where = "with the file" if self._is_each_file_an_episode() else "with the log"
        # The log of a running system simply stops.
        return UnflaggedEnds(ends, where, bool(self._schema.time) and not self._has_end_flags)

    def drop_unwanted(self) -> None:
        timeline, records = self.timeline, self._records
        if self._schema.where:
            self._apply_filter()
        for problem, marked in records.unusable:
            dropped = timeline.by_position(marked) & timeline.kept
            message = f"{problem.message} That {self._describe_drop(dropped)}"
            timeline.report(replace(problem, message=message), timeline.drop(dropped))
        for problem, marked in records.doubts:
            timeline.report(problem, timeline.by_position(marked) & timeline.kept, only_if_any=True)
        for problem in self._columns.filter.warnings():
            timeline.report(problem, np.zeros_like(timeline.kept))

    def mark_missing_values(self) -> Array:
        timeline, arrays = self.timeline, self._arrays
        empty = self._records.lack_values()
        if "without_id" in arrays:
            without_id = timeline.by_position(arrays["without_id"]) & timeline.kept
            if timeline.is_interleaved and without_id.any():
                raise InputError(
                    f"{self.place(int(without_id.argmax()))} has no episode id, and episodes are "
                    "interleaved, so it could belong to any. Fill the cell, or remove the row."
                )
            empty |= arrays["without_id"]
        for role in arrays.keys() & FLAG_ROLES:
            empty |= arrays[role] == EMPTY_FLAG
        return timeline.by_position(empty)

    def hold_values(self, starts: Array) -> Array:
        never_held = [self._arrays.get(key) for key in CHANCE_KEYS]  # Another action's is wrong.
        for values in self._records.float_arrays():
            if not any(values is one for one in never_held):
                hold_values(values, starts, self.timeline.rows)
        return self.timeline.by_position(self._records.lack_values())

    def _apply_filter(self) -> None:
        timeline, arrays, row_filter = self.timeline, self._arrays, self._columns.filter
        if not row_filter.of_steps:
            return
        if self._schema.missing == "hold" and not self._schema.holds_readings:
            hold_values(arrays["conditions"], shifted(timeline.stops, 1), timeline.rows)
        fails = map_rows(row_filter.fails, arrays["conditions"]) | arrays["left_out"]
        arrays["action"][fails] = np.nan  # They must not decide what kind the actions are.
        dropped = timeline.by_position(fails) & timeline.kept
        message = f"`where` {self._describe_drop(dropped)}"
        cut = timeline.drop(dropped)
        if "failures" in arrays:
            kept_stops = timeline.stops & timeline.kept
            timeline.truncate_at_leaps(take(arrays["failures"], timeline.rows), 0)
            if (between := timeline.stops & timeline.kept & ~kept_stops).any():
                message += (
                    f" In {counted(int(between.sum()), 'more place')} it failed between two "
                    "steps, and the episode was truncated."
                )
                cut |= between
        timeline.report(Problem("rows_filtered", "info", message), cut)

    def _describe_drop(self, dropped: Array) -> str:
        if not (count := int(dropped.sum())):
            return "dropped no step."
        cuts = int(
            (shifted(dropped, -1) & self.timeline.kept & ~dropped & ~self.timeline.stops).sum()
        )
        return (
            f"dropped {count:,} of {counted(len(dropped), 'step')} "
            f"({count / len(dropped):.1%}), first at {self.place(int(dropped.argmax()))}, and "
            f"truncated {counted(cuts, 'episode')}."
        )

    def _may_interleave(self) -> bool:
        """Return False where an id that comes back in a later file is another episode."""
        records, ids = self._records, self._records.ids
        if ids is None or records.seconds is not None or len(records.starts) == 1:
            return True
        spans = itertools.pairwise([*records.starts, len(ids)])
        return any(_are_interleaved(ids[start:stop]) for start, stop in spans)

    def _of_each_row(self, role: str, function: Callable[[Array], Array]) -> Array | None:
        return map_rows(function, self._arrays[role]) if role in self._arrays else None

    def _read_flags(self) -> None:
        timeline, schema = self.timeline, self._schema
        flags = {
            role: timeline.by_position(self._arrays[role] > 0)
            for role in self._arrays.keys() & END_ROLES
        }
        timeline.terminated |= flags.get("terminated", False)
        timeline.truncated |= flags.get("truncated", False)
        done = (flags.get("done", False) | flags.get("not_done", False)) & ~timeline.flagged
        if "terminated" in flags:
            timeline.truncated |= done
        else:
            timeline.terminated |= done
        is_only_done = flags and flags.keys() <= {"done", "not_done"}
        if is_only_done and not (schema.time_limit or schema.terminated is False):
            self._records.note(
                "ends_not_told_apart",
                "The done flags do not say whether an episode failed or ran out of time, and were "
                "taken as terminals. A schema's `time_limit` or `terminated: false` corrects that.",
            )

    def _says_ends(self) -> bool:
        """Tell whether a counter, an id or a flag says where episodes end."""
        return bool(self._columns.roles.step) or "episode" in self._arrays or self._has_end_flags

    def _ends_at_breaks(self) -> bool:
        arrays = self._arrays
        return "next_observation" in arrays and not {"truncated", "done"} & arrays.keys()

    def _is_each_file_an_episode(self) -> bool:
        return not (self._says_ends() or self._ends_at_breaks()) and self.seconds is None

    def _mark_counter_restarts(self) -> None:
        """Settle which column is the step counter, if any, and end episodes where it restarts."""
        timeline, records = self.timeline, self._records
        known = timeline.flagged | (timeline.last & timeline.kept & self._columns.names_episodes)
        named, self._columns.roles.step = self._columns.roles.step, []
        for name, counts in records.counters.items():
            restarts = before_restarts(counts := take(counts, timeline.rows))
            is_certain = self._schema.step or name == records.ordered_by
            if is_certain or counts_steps(counts, restarts, known):
                if name not in named:  # It is the time column, which has found its use.
                    records.notes = [one for one in records.notes if one.kind != "time_not_used"]
                self._columns.roles.step = [name]
                timeline.last |= restarts
                return

    def _pair_with_rows_before(self) -> bool:
        """Move each action a row earlier, and return True, if episodes open with a bare row.

        Such a log writes the reset's observation alone, and then each action beside the observation
        that followed it. After the move, an episode's last row is only its final observation.
        """
        timeline, arrays = self.timeline, self._arrays
        bare = timeline.by_position(arrays["bare"]) & timeline.kept
        firsts = np.append(True, timeline.last[:-1])
        if "next_observation" in arrays or (bare & firsts).sum() <= (bare & timeline.last).sum():
            return False
        stops = timeline.stops
        has_rewards = any(map(is_reward, self._columns.used())) or "reward" in arrays
        if has_rewards and not (self._schema.allows_empty_cells or self._says_ends()):
            stops |= shifted(bare, -1)
        opening = bare & np.append(True, stops[:-1])
        # One row with no action, in a log that has no rewards, may well be an empty cell.
        is_pattern = has_rewards or opening.sum() > 1
        if not is_pattern or 2 * opening.sum() < max(stops.sum(), bare.sum() + 1):
            return False
        self._refuse_empty_actions(bare & ~opening)

        openers, lasts = (timeline.rows_at(np.flatnonzero(marks)) for marks in (opening, stops))
        rows, following = (timeline.rows_at(np.flatnonzero(~stops) + later) for later in (0, 1))
        for values, columns in self._outcomes(openers):
            values[rows[:, None], columns] = values[following[:, None], columns]
            values[lasts[:, None], columns] = np.nan
        arrays["bare"][rows], arrays["bare"][lasts] = arrays["bare"][following], True
        arrays["left_out"][rows] |= arrays["left_out"][following]
        for role in arrays.keys() & FLAG_ROLES:
            arrays[role][openers] = arrays[role][openers].clip(0)  # An empty flag is no fault here.
        timeline.last |= stops
        message = (
            f"In {counted(int(opening.sum()), 'episode')} the first row has no action and no "
            "reward. So a row holds the observation that followed its action, and each action was "
            "paired with the observation of the row before."
        )
        timeline.report(Problem("opening_rows", "info", message), opening)
        return True

    def _outcomes(self, openers: Array) -> Iterator[tuple[Array, Array]]:
        """Yield each array of floats as flat rows, with those of its columns that belong to a step.

        They are the action, the reward, and whatever else the opening rows leave empty.
        """
        for name, values in self._arrays.items():
            if values.dtype.kind == "f" and name not in ("observation", "action_mask"):
                flat = values.reshape(len(values), -1)
                is_outcome = np.isnan(flat[openers]).all(axis=0) | (
                    name in ("action", "reward", *CHANCE_KEYS)
                )
                if name == "terms" and (formula := self._columns.formula):
                    is_outcome |= np.array([is_reward(term.column) for term in formula.terms])
                yield flat, np.flatnonzero(is_outcome)

    def _set_aside_final_rows(self, *, is_reported: bool) -> None:
        """Take a bare last row as the final observation, if most episodes end with one."""
        timeline = self.timeline
        if not (bare := timeline.by_position(self._arrays["bare"]) & timeline.kept).any():
            return
        final = bare & (timeline.stops | shifted(timeline.flagged & ~timeline.last, 1))
        is_only_sign = not (self._schema.allows_empty_cells or self._says_ends())
        if is_only_sign and "reward" in self._arrays and bare[-1]:
            final = bare
        others = timeline.stops & timeline.kept & ~final & ~shifted(final, -1)
        if final.sum() < others.sum():  # Few episodes end so, and these are empty cells.
            final = np.zeros_like(bare)
        self._refuse_empty_actions(bare & ~final)
        if not final.any():
            return

        ends = np.flatnonzero(shifted(final, -1) & timeline.kept & ~final & ~timeline.last)
        for flags in (timeline.terminated, timeline.truncated):
            flags[ends] |= flags[ends + 1]
            flags &= ~final
        timeline.set_aside(ends, np.flatnonzero(final))
        timeline.add_final_observations(ends, ends + 1)
        if is_reported:
            message = (
                f"In {counted(int(final.sum()), 'episode')} the last row has no action and no "
                "reward. It was read as the final observation, the successor of the last step."
            )
            timeline.report(Problem("final_rows", "info", message), timeline.marks(ends))

    def _refuse_empty_actions(self, empty: Array) -> None:
        if self._schema.allows_empty_cells or not empty.any():
            return
        roles, cause = self._columns.roles, EMPTY_CELL
        if not roles.episode and (unused := self._columns.unused()):
            cause = (
                "the cell is empty. If such a row opens or ends an episode, name the column that "
                f"tells episodes apart as `episode` in a schema. It may be {quoted_list(unused)}. "
                f"Otherwise {EMPTY_CELL}"
            )
        place = self.place(int(empty.argmax()))
        raise InputError(f"{place}, column {shown(roles.action[0])}: {cause}")

    def _report_stray_flags(self) -> None:
        """Warn of end flags after which the id or the counter goes on."""
        timeline, roles = self.timeline, self._columns.roles
        if not roles.episode and not roles.step:
            return
        inside = np.flatnonzero(timeline.flagged & ~timeline.last)
        # An id that comes back in another file is another episode.
        files = self._records.file_of(timeline.rows_at(np.array([inside, inside + 1])))
        strays = timeline.marks(inside[files[0] == files[1]])
        if not (count := int(strays.sum())):
            return
        after, unflagged = shifted(strays, 1), timeline.last & ~timeline.flagged
        are_early = 2 * (after & unflagged).sum() > count
        are_late = 2 * (strays & shifted(unflagged, 1)).sum() > count
        are_rare = 2 * count < (timeline.last & timeline.flagged).sum()
        # The id of an environment or a machine may rightly hold many episodes.
        if not (self._columns.names_episodes or roles.step or are_early or are_late or are_rare):
            return

        fix = "Remove those steps or the flag, or give each episode its own id."
        rewards, rows_after = self._arrays.get("reward"), timeline.rows_at(np.flatnonzero(after))
        if are_early and rewards is not None and not are_nonzero(rewards[rows_after]).any():
            fix = (
                "That row has no reward. If a vector environment only reset there, put "
                "`reset_rows: drop` in a schema, and if the flags are 1 row early, "
                "`shift_flags: 1`."
            )
        elif are_early:
            fix = "The end flags look 1 row early. Move them with `shift_flags: 1` in a schema."
        elif are_late:
            fix = "The end flags look 1 row late. Move them with `shift_flags: -1` in a schema"
            fix += (
                ", whose `episode` is the environment's column." if timeline.is_interleaved else "."
            )
        message = (
            f"An episode goes on after its end flag in {counted(count, 'row')}, first at "
            f"{self.place(int(after.argmax()))}. What follows was read as a new episode. {fix}"
        )
        timeline.report(Problem("steps_after_terminal", "warning", message), after)

    def _truncate_at_lost_rows(self) -> None:
        """Truncate where a counter or an even clock leaps, since the next row is no successor."""
        timeline, keys = self.timeline, self._schema.time_keys
        if keys.every or "next_observation" in self._arrays:
            return
        inside = ~timeline.stops[:-1]
        for name, counts in self._records.counters.items():
            rises = _rises(counts := take(counts, timeline.rows), inside)
            is_counter = len(rises) and 4 * len(rises) >= 3 * inside.sum()
            if is_counter and (stride := usual_step(rises)):
                self._truncate_at_leaps(
                    counts, stride, f"{shown(name)} usually rises by {stride:g}"
                )
                return
        if self.seconds is None:
            return
        seconds = take(self.seconds, timeline.rows)
        if len(pauses := _rises(seconds, inside)) < _FEWEST_PAUSES:
            return
        if self._says_ends() and np.median(pauses) < _FASTEST_CLOCK and not keys.max_gap:
            return
        if (step := usual_step(pauses)) is None:
            raise uneven_rows_error(self._records, pauses)
        if not keys.max_gap:
            self._truncate_at_leaps(seconds, step, f"Rows are usually {step:.4g} s apart")

    def _truncate_at_leaps(self, values: Array, step: float, usually: str) -> None:
        gaps = self.timeline.truncate_at_leaps(values, _LONGEST_STEP * step)
        fix = "`ignore` that column" if self.seconds is None else "put `time: {every: row}`"
        message = (
            f"{usually}, so rows were lost at {counted(int(gaps.sum()), 'longer gap')}. An episode "
            f"was truncated at each. If no row is lost, {fix} in a schema."
        )
        self.timeline.report(Problem("time_gaps", "info", message), gaps, only_if_any=True)

    def _find_breaks(self) -> Array:
        """Mark the rows whose next observation is not the following row's observation."""
        timeline = self.timeline
        observations, successors = self._arrays["observation"], self._arrays["next_observation"]

        def differ(block: slice) -> Array:
            positions = np.arange(block.start, block.stop)
            rows = timeline.rows_at(positions)
            following = timeline.rows_at(np.minimum(positions + 1, len(observations) - 1))
            stored, seen = successors[rows].astype(float), observations[following].astype(float)
            with np.errstate(invalid="ignore"):  # The tolerance allows for float32 beside float64.
                apart = np.abs(stored - seen) > 1e-9 + 2e-7 * np.abs(seen)
            return apart.reshape(len(rows), -1).any(axis=1)

        breaks = build(len(observations), differ, 32 * observations[0].size)
        # A break right beside a flag shows a misplaced flag, which is for the checks to report.
        misplaced = timeline.flagged & ~breaks & ~timeline.last
        return breaks & ~shifted(misplaced, 1) & ~shifted(misplaced, -1)


def _rises(values: Array, inside: Array) -> Array:
    """Return the positive steps of a clock or a counter, between rows of one episode."""
    rises = np.diff(values)[inside]
    return rises[rises > 0]
