"""Repairs: a schema applied to steps that are not a table, such as a saved buffer's.

The steps enter a log's pipeline at `cut_episodes`. One pass gathers what that needs: their flags
and a few numbers for each row. Their observations stay in the source, except for the few rows that
lend a value to another. The result is then applied to each chunk as it is read.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from rbtool.data.action_parts import labels_of
from rbtool.data.dataset import Dataset, Problem
from rbtool.data.episodes import EpisodeTracker, end_flags
from rbtool.data.metadata import Metadata
from rbtool.data.spaces import Space, leaf_spaces
from rbtool.data.steps import (
    ACTION,
    ACTION_MASK,
    DONE,
    EPISODE_ID,
    EPISODE_ID_KEYS,
    INPUTS,
    MISSING,
    NEXT_OBSERVATION,
    OBSERVATION,
    REWARD,
    TERMINATED,
    TIMESTAMP,
    TRUNCATED,
    Array,
    Key,
    Steps,
    count_rows,
    dotted,
    fields_under,
    is_under,
    needs_successor,
    one_per_row,
    take_rows,
)
from rbtool.errors import InputError, nearest
from rbtool.formats.chunks import paired_chunks
from rbtool.formats.notes import inferred_ends
from rbtool.logs.action_repairs import ActionRepair
from rbtool.logs.categories import categories_of
from rbtool.logs.causes import (
    CauseFields,
)
from rbtool.logs.episodes import (
    ResetSigns,
    Timeline,
    UncutRows,
    UnflaggedEnds,
    cut_episodes,
    unused_key,
)
from rbtool.logs.formula import Formula, Term
from rbtool.logs.limits import Limits
from rbtool.logs.names import Header, as_amounts, label_key
from rbtool.logs.row_arrays import (
    Spool,
    are_finite,
    are_nonzero,
    fingerprints,
    hold_values,
    require_finite,
    shifted,
)
from rbtool.logs.schema import CHANCE_KEYS, Schema, TimeSchema
from rbtool.wording import shown

_EPISODE_KEYS = ("time_limit", "ends", "shift_flags", "reset_rows", "time")
_REPAIR_KEYS = (
    *("action", "normalized_actions", "reward", "limits", "missing", "effects", "inputs"),
    *CHANCE_KEYS,
    *_EPISODE_KEYS,
)
_MOST_VALUES_WITH_DISTANCES = 1000
"""The largest field in which distances are measured. A larger one is taken for a picture."""


class RepairedDataset(Dataset):
    """Another dataset's steps under a schema. Keys that only a table can take are refused.

    Its first pass reads the source once more, to cut it into episodes.
    """

    def __init__(self, source: Dataset, schema: Schema) -> None:
        super().__init__(source.path)
        self.format, self.episodic = source.format, source.episodic
        self._source, self.schema = source, schema
        if schema.normalized_actions is not None:
            source.declare_normalized_actions(schema.normalized_actions)
        first = next(filter(count_rows, source.chunks()), {})
        self._refuse_keys_that_cannot_apply(first)
        # Reset rows become successors, so steps that store none at all are given some first.
        self._adds_successors = bool(schema.reset_rows and first and not _paired_keys(first))
        if self._adds_successors:
            first = next(self._read_source())

        self._actions = self._reward = self._causes = None
        entries = schema.action or {}
        if first and any(entry.low or not entry.max_change for entry in entries.values()):
            self._actions = ActionRepair(entries, first, source)
            source.use_action_space(self._actions.space)
        self._copy_from_source()
        # A formula reads the action in its new fields, where `missing` applies to the source's.
        repaired = self._actions.with_new_fields(first) if self._actions else first
        if first and schema.reward is not None:
            self._reward = _RewardRepair(schema.reward, repaired, self.metadata, self.path)
            if self._reward.reads_previous and not self.episodic:
                raise InputError(
                    f"The rows of {self.path} form no episodes, so the schema's reward cannot read "
                    "`prev.`. Remove that."
                )
        self._value_keys = _value_keys(first, self._reward.keys if self._reward else [REWARD])
        if first and (schema.inputs or schema.propensity or schema.planned_action):
            self._causes = CauseFields(
                schema, first, _fields_by_name(first), self.metadata, self.path
            )
            self._value_keys += [key for key in self._causes.keys if key not in self._value_keys]
        self._reads_next = self._reward is not None and self._reward.reads_next
        has_rules = schema.terminated is False or any(getattr(schema, k) for k in _EPISODE_KEYS)
        self._is_cut = bool(first) and (has_rules or schema.allows_empty_cells or self._reads_next)
        self._rows: _StepRows | None = None
        if schema.limits and (first := next(self.chunks(), {})):
            Limits(schema.limits, first, self.metadata, self.path)

    def use_action_space(self, space: Space) -> None:
        if self._actions is None:  # The schema's own bounds come first.
            self._source.use_action_space(space)

    def damage(self) -> list[str] | None:
        return self._source.damage()

    def chunks(self) -> Iterator[Steps]:
        if self._is_cut and self._rows is None:
            rows = _StepRows(self._source, self._read_source, self.schema, self._value_keys)
            cut_episodes(rows, self.schema, reads_next=self._reads_next)
            rows.prepare_chunks()
            self._rows = rows
        start, earlier = 0, _EarlierSteps()
        for chunk in self._read_source():
            block = slice(start, start + count_rows(chunk))
            start = block.stop
            if count_rows(steps := self._repair(dict(chunk), block, earlier)):
                yield steps
        self._copy_from_source()
        if self._rows is not None:  # `note` would keep only one of several unused keys.
            self.notes += self._rows.problems
        if self._reward is not None:
            message = f"The rewards were computed as {self._reward.formula.text}."
            self.note(Problem("computed_reward", "info", " ".join(message.split())))

    def _read_source(self) -> Iterator[Steps]:
        chunks = self._source.chunks()
        return filter(count_rows, paired_chunks(chunks) if self._adds_successors else chunks)

    def _repair(self, steps: Steps, block: slice, earlier: "_EarlierSteps") -> Steps:
        """Return the repaired steps of a chunk, which holds this block of the source's rows."""
        numbers = np.arange(block.start, block.stop)

        def place(index: int) -> str:
            return f"{self.path}, row {numbers[index]}"

        kept = None if self._rows is None else self._rows.update_chunk(steps, block)
        for key in self._value_keys if self.schema.missing == "error" else ():
            require_finite(steps[key], key, place)
        if kept is not None and not kept.all():
            steps, numbers = take_rows(steps, kept), numbers[kept]
        if self._actions is not None and len(numbers):
            steps = self._actions.convert(steps, place)
        if self._reward is not None and len(numbers):
            steps[REWARD] = self._reward.compute(steps, earlier, place)
        if self._causes is not None and len(numbers):
            steps |= self._causes.fields(steps, place)
        return steps

    def _copy_from_source(self) -> None:
        """Take over the metadata and the notes, some of which a reader learns only as it reads."""
        source, schema = self._source, self.schema
        changes = self._actions.metadata if self._actions else {}
        self.metadata = dataclasses.replace(source.metadata, **changes)
        is_settled = {
            "inferred_discrete_actions": self._actions,
            "inferred_episode_ends": schema.shift_flags and len(inferred_ends(source)),
            "ends_not_recorded": schema.ends,
            "ends_not_told_apart": schema.time_limit or schema.terminated is False,
        }
        self.notes = [note for note in source.notes if not is_settled.get(note.kind)]

    def _refuse_keys_that_cannot_apply(self, first: Steps) -> None:
        schema, what = self.schema, f"{self.path} is {self.format} data"
        for key in (field.name for field in dataclasses.fields(Schema)):
            if key not in _REPAIR_KEYS and getattr(schema, key):
                raise InputError(
                    f"{what}, and the schema's `{key}` is about a table's columns. Remove it."
                )
        if time := schema.time:
            is_only_gap = dataclasses.replace(time, column=()) == TimeSchema(max_gap=time.max_gap)
            has_times = time.column in ((), TIMESTAMP) and (TIMESTAMP in first or not first)
            if not (time.max_gap and is_only_gap and has_times):
                raise InputError(
                    f"{what}, so the schema's `time` takes only max_gap, and only where the steps "
                    "have a 'timestamp'. Remove the rest."
                )
        given = [key for key in _EPISODE_KEYS if getattr(schema, key)]
        given += ["missing: hold"] if schema.missing == "hold" else []
        if given and not self.episodic:
            raise InputError(
                f"The rows of {self.path} form no episodes, so the schema's `{given[0]}` cannot "
                "apply. Remove it."
            )


class _StepRows(UncutRows):
    """A dataset's steps, as `cut_episodes` sees them, and its result for each of their chunks."""

    empty_value = "NaN or infinity"

    def __init__(
        self,
        dataset: Dataset,
        read: Callable[[], Iterator[Steps]],
        schema: Schema,
        value_keys: list[Key],
    ) -> None:
        self._dataset, self._read, self._schema = dataset, read, schema
        self._value_keys = value_keys
        spools: defaultdict[str, Spool] = defaultdict(Spool)
        for steps in read():
            self._paired_keys = _paired_keys(steps)
            for name, values in self._summarize(steps).items():
                spools[name].append(values)
        self._arrays = arrays = {name: spool.finish() for name, spool in spools.items()}
        self.source, self.seconds = dataset.path, arrays.get("seconds")
        self.observations = arrays.get("vectors")
        self.timeline = timeline = Timeline(len(arrays["lost"]), arrays.get("ids"))
        timeline.stores_successors = True
        timeline.last |= not dataset.episodic
        timeline.terminated |= timeline.by_position(arrays["terminated"])
        timeline.truncated |= timeline.by_position(arrays["truncated"])
        timeline.lost |= timeline.by_position(arrays["lost"])
        self._patches: list[_RowPatch] = []
        self._episodes: Array | None = None
        self.problems: list[Problem] = []

    def _summarize(self, steps: Steps) -> dict[str, Array]:
        """Return what the schema's rules need to know of each row of a chunk."""
        schema = self._schema
        terminated, truncated, done = (_flag(steps, key) for key in (TERMINATED, TRUNCATED, DONE))
        if TERMINATED not in steps:
            terminated = done & ~truncated
        arrays = {"terminated": terminated, "truncated": truncated | (done & ~terminated)}
        arrays["lost"] = _flag(steps, MISSING)
        if self._dataset.episodic and (ids := _episode_ids(steps)) is not None:
            arrays["ids"] = ids
        if schema.time:
            arrays["seconds"] = _single_values(steps, TIMESTAMP)
        if schema.allows_empty_cells:
            arrays["is_whole"] = _are_whole(steps, self._value_keys)

        keys = [k for k in self._paired_keys if k != ACTION_MASK and steps[k].dtype.kind in "biuf"]
        if schema.reset_rows and REWARD in steps:
            arrays["is_rewarded"] = are_nonzero(steps[REWARD])
        if schema.reset_rows and keys:
            arrays["is_finite"] = _are_whole(steps, keys)
            arrays["observations"] = np.sum([fingerprints(steps[k]) for k in keys], axis=0)
            arrays["successors"] = np.sum([fingerprints(steps["next", *k]) for k in keys], axis=0)
        vectors = [steps[k] for k in keys if 0 < steps[k][0].size <= _MOST_VALUES_WITH_DISTANCES]
        if schema.terminated is False and MISSING in steps and vectors:
            arrays["vectors"] = np.concatenate([one.reshape(len(one), -1) for one in vectors], 1)
        return arrays

    def mark_inferred_ends(self) -> Array:
        return self.timeline.by_position(self.timeline.marks(inferred_ends(self._dataset)))

    def reset_signs(self) -> ResetSigns:
        return ResetSigns(*map(self._arrays.get, ResetSigns._fields))

    def mark_ends(self) -> None:
        """Clear the truncations that the reader only assumed, so that `ends` decides them."""
        dataset, timeline = self._dataset, self.timeline
        is_unrecorded = any(note.kind == "ends_not_recorded" for note in dataset.notes)
        # robomimic has no flag for a truncation.
        if self._schema.ends and (is_unrecorded or dataset.format == "robomimic"):
            timeline.last |= timeline.truncated & ~timeline.terminated
            timeline.truncated &= timeline.terminated

    def find_other_ends(self) -> UnflaggedEnds | None:
        timeline = self.timeline
        ends = timeline.last & timeline.kept & ~timeline.flagged
        if self._schema.ends == "terminal" and not ends.any():
            message = "`ends: terminal` flagged 0 episode ends. All had flags. Remove it."
            timeline.report(unused_key(message), ends)
        return UnflaggedEnds(ends, "where they did") if self._schema.ends else None

    def mark_missing_values(self) -> Array:
        return self.timeline.by_position(~self._arrays["is_whole"])

    def hold_values(self, starts: Array) -> Array:
        """Fill a copy of only the incomplete rows and of the row before each run of them."""
        empty = self.mark_missing_values()
        positions = np.flatnonzero(empty | shifted(empty, -1))
        if not len(positions):
            return empty
        keys = [key for key in self._value_keys if key not in self._held_successors()]
        rows = self.timeline.rows_at(positions)
        patch = _RowPatch(self._read, rows, rows, {key: key for key in keys})
        self._patches.append(patch)
        places = np.searchsorted(patch.rows, rows)
        for values in patch.values.values():
            hold_values(values, starts[positions], places)
        return self.timeline.marks(positions[~_are_whole(patch.values, keys)[places]])

    def _held_successors(self) -> list[Key]:
        """Return the successors whose missing values are held from their own observation."""
        keys = self._value_keys if self._schema.missing == "hold" else []
        return [key for key in keys if is_under(key, NEXT_OBSERVATION) and key[1:] in keys]

    def prepare_chunks(self) -> None:
        """Once the episodes are cut, number them, and fetch the successors that steps gained."""
        timeline, schema = self.timeline, self._schema
        was_lost = timeline.by_position(self._arrays["lost"])
        if len(gained := np.flatnonzero(was_lost & ~timeline.lost & timeline.kept)):
            rows, origins = timeline.rows_at(gained), timeline.rows_after(gained)
            keys = {("next", *key): key for key in self._paired_keys}
            self._patches.append(_RowPatch(self._read, rows, origins, keys))
        is_recut = schema.shift_flags or schema.time or not timeline.kept.all()
        if self._dataset.episodic and (is_recut or schema.missing == "hold"):
            self._episodes = timeline.number_episodes()
        self.problems = timeline.problems()
        self._arrays, self.observations, self.seconds = {}, None, None

    def update_chunk(self, steps: Steps, block: slice) -> Array:
        """Apply the result to the chunk that holds this block of rows, and mark its steps."""
        timeline, positions = self.timeline, self.timeline.positions(block)
        steps[TERMINATED] = timeline.terminated[positions, None]
        steps[TRUNCATED] = timeline.truncated[positions, None]
        steps[DONE] = steps[TERMINATED] | steps[TRUNCATED]
        if self._episodes is not None:
            steps[EPISODE_ID] = np.array(self._episodes[block])
        for patch in self._patches:
            patch.apply(steps, block)
        for key in self._held_successors():
            if not (is_finite := np.isfinite(steps[key])).all():
                steps[key] = np.where(is_finite, steps[key], steps[key[1:]])
        if MISSING in steps or self._schema.time:
            lost = timeline.lost[positions]
            newly_lost = lost & ~_flag(steps, MISSING)
            for key in self._paired_keys if newly_lost.any() else ():
                steps["next", *key] = np.array(steps["next", *key])
                steps["next", *key][newly_lost] = steps[key][newly_lost]
            steps[MISSING] = lost[:, None]
        return timeline.kept[positions]


class _RowPatch:
    """New values for some rows, copied from rows that may lie many chunks away.

    Args:
        rows: The rows to change.
        origins: The row that each takes its values from.
        keys: For each field to change, the field that its values come from.
    """

    def __init__(
        self, read: Callable[[], Iterator[Steps]], rows: Array, origins: Array, keys: dict[Key, Key]
    ) -> None:
        order, wanted = np.argsort(rows), np.unique(origins)
        self.rows, self._places = rows[order], np.searchsorted(wanted, origins[order])
        spools, start = {key: Spool() for key in keys}, 0
        for steps in read():
            first, stop = np.searchsorted(wanted, [start, start + count_rows(steps)])
            for key, origin in keys.items() if first < stop else ():
                spools[key].append(steps[origin][wanted[first:stop] - start])
            start += count_rows(steps)
        self.values = {key: spool.finish() for key, spool in spools.items()}

    def apply(self, steps: Steps, block: slice) -> None:
        first, stop = np.searchsorted(self.rows, [block.start, block.stop])
        for key, values in self.values.items() if first < stop else ():
            steps[key] = np.array(steps[key])  # The source's own array may be mapped or shared.
            steps[key][self.rows[first:stop] - block.start] = values[self._places[first:stop]]


class _EarlierSteps:
    """What a formula read in the latest step of each unfinished episode, during one pass."""

    def __init__(self) -> None:
        self._tracker = EpisodeTracker()
        self._latest: dict[int, Array] = {}

    def values_before(self, steps: Steps, values: Array) -> Array:
        """Return the values of the step before each of a chunk's. A first step keeps its own."""
        ends = end_flags(steps)
        ends = np.zeros(len(values), bool) if ends is None else ends
        pieces = self._tracker.split(_episode_ids(steps), ends)
        before = np.empty_like(values)
        before[pieces.rows[1:]] = values[pieces.rows[:-1]]
        firsts, episodes = pieces.rows[pieces.starts], pieces.episodes.tolist()
        for episode, first, last in zip(episodes, firsts, pieces.last_rows, strict=True):
            before[first] = self._latest.pop(episode, values[first])
            if not ends[last]:
                self._latest[episode] = values[last].copy()
        return before


class _RewardRepair:
    """The schema's formula, over fields and over the names that a flat field's values have."""

    def __init__(self, text: str, first: Steps, metadata: Metadata, path: Path) -> None:
        self._metadata = metadata
        self._names: dict[str, tuple[Key, tuple[int, ...]]] = {}
        """For each name that the formula may use, its field, and its index in a row of that."""
        named = {OBSERVATION: metadata.observation_names, ACTION: metadata.action_names}
        for key, names in named.items():
            if names and key in first and first[key].shape[1:] == (len(names),):
                self._names |= {name: (key, (i,)) for i, name in enumerate(names)}
            elif names and key in first and len(names) == 1:
                self._names[names[0]] = key, ()
        self._names |= {
            dotted(key): (ACTION + key, ()) for key in fields_under(first, ACTION) if key
        }
        self._names |= {name: (key, ()) for name, key in _fields_by_name(first).items()}
        self.formula = Formula(text, Header(path, list(self._names)))
        self._categories = {one.name: one for one in categories_of(metadata)}
        self.keys = [self._field_of(term, first, path) for term in self.formula.terms]
        self.reads_next = any(is_under(key, NEXT_OBSERVATION) for key in self.keys)
        self.reads_previous = [term for term in self.formula.terms if term.is_previous]

    def compute(self, steps: Steps, earlier: _EarlierSteps, place: Callable[[int], str]) -> Array:
        values = {}
        for term, key in zip(self.formula.terms, self.keys, strict=True):
            in_each_row: Any = (slice(None), *self._names[term.column][1])
            rows = steps[key][in_each_row]
            if category := self._categories.get(term.column):
                rows = term.of_codes(category.positions(rows), category.labels)
            elif term.equals is not None:
                rows = self._equals(key, rows, term.equals)
            values[term] = term.pick(rows)
        if terms := self.reads_previous:
            before = earlier.values_before(steps, np.stack([values[one] for one in terms], axis=1))
            values |= dict(zip(terms, before.T, strict=True))
        return self.formula.compute(values, np.ones(count_rows(steps), bool), place)[:, None]

    def _field_of(self, term: Term, first: Steps, path: Path) -> Key:
        key, category = self._names[term.column][0], self._categories.get(term.column)
        if category and term.is_amount and not as_amounts(category.labels):
            raise InputError(
                f"The schema's reward reads {shown(term.column)} as a number. Compare it with a "
                f'word, as in == "{category.labels[0]}".'
            )
        key = ("next", *key) if term.is_next else key
        is_text = key in first and first[key].dtype.hasobject
        if key not in first or (is_text and term.equals is None and not is_under(key, ACTION)):
            raise InputError(
                f"The schema's reward reads '{dotted(key)}', and {path} has no such numbers. Use "
                "another field."
            )
        return key

    def _equals(self, key: Key, rows: Array, label: str) -> Array:
        """Compare text, or the numbers of labelled actions, with a label."""
        wanted = label_key(label)
        if rows.dtype.hasobject:
            return np.vectorize(lambda cell: label_key(str(cell)) == wanted)(rows)
        labels = (is_under(key, ACTION) and labels_of(self._metadata.action_labels, key[1:])) or []
        if wanted not in (keys := list(map(label_key, labels))):
            raise InputError(
                f"The schema's reward compares '{dotted(key)}' with {shown(label)}, which is not "
                f"one of its labels. {nearest(label, labels, 'Compare with a number.')}"
            )
        space = self._metadata.action_space
        leaf = None if space is None else leaf_spaces(space, ACTION).get(key)
        return rows == getattr(leaf, "start", 0) + keys.index(wanted)


def _fields_by_name(steps: Steps) -> dict[str, Key]:
    """Return each field by its name. A leading "next." or "inputs." may be left out."""
    short = {dotted(key[1:]): key for key in steps if key[1:] and key[:1] in (("next",), INPUTS)}
    return short | {dotted(key): key for key in steps}


def _value_keys(steps: Steps, reward_keys: list[Key]) -> list[Key]:
    """Return the fields that training reads, and that can hold NaN."""
    roots = [OBSERVATION, ACTION, NEXT_OBSERVATION, *reward_keys]
    floats = [key for key, rows in steps.items() if rows.dtype.kind == "f"]
    return [key for key in floats if any(is_under(key, root) for root in roots)]


def _paired_keys(steps: Steps) -> list[Key]:
    """Return the observations and action masks that have a successor."""
    return [key for key in steps if needs_successor(key) and ("next", *key) in steps]


def _are_whole(steps: Steps, keys: list[Key]) -> Array:
    is_whole = np.ones(count_rows(steps), bool)
    for key in keys:
        is_whole &= are_finite(steps[key])
    return is_whole


def _episode_ids(steps: Steps) -> Array | None:
    if (key := next(filter(steps.__contains__, EPISODE_ID_KEYS), None)) is None:
        return None
    ids = _single_values(steps, key)
    return np.fromiter(map(hash, ids), np.int64) if ids.dtype.hasobject else ids


def _flag(steps: Steps, key: Key) -> Array:
    """Return a flag as a flat array, which is all false if the steps lack it."""
    return _single_values(steps, key) != 0 if key in steps else np.zeros(count_rows(steps), bool)


def _single_values(steps: Steps, key: Key) -> Array:
    if (values := one_per_row(steps, key)) is None:
        raise InputError(
            f"'{dotted(key)}' has several values in a row, and a schema needs one step per row. "
            "Save steps, not whole trajectories."
        )
    return values
