"""A schema applied to steps that are not a table: saved buffers and other libraries' files."""

import dataclasses
import itertools
from collections.abc import Iterator

import numpy as np

from rbtool.data.dataset import Dataset, Problem
from rbtool.data.spaces import Space
from rbtool.data.steps import (
    DONE,
    EPISODE_ID,
    MISSING,
    REWARD,
    TERMINATED,
    TIMESTAMP,
    TRUNCATED,
    Array,
    Steps,
    count_rows,
    take_rows,
)
from rbtool.errors import InputError
from rbtool.formats.notes import inferred_ends
from rbtool.logs.final_observations import FinalObservations, Paired
from rbtool.logs.schema import Schema, Time
from rbtool.logs.step_plan import Plan, flag, paired_keys
from rbtool.logs.step_values import ActionRule, Holder, RewardRule, value_keys
from rbtool.logs.timeline import are_finite
from rbtool.wording import counted

_EPISODE_KEYS = ("time_limit", "ends", "shift_flags", "reset_rows", "time")
_TAKEN = (
    "action",
    "normalized_actions",
    "reward",
    "missing",
    "terminated",
    "effects",
    *_EPISODE_KEYS,
)


class Repaired(Dataset):
    """Rules that look at neighbouring steps cost one more pass over the source, once."""

    def __init__(self, source: Dataset, schema: Schema) -> None:
        super().__init__(source.path)
        self.format, self.episodic = source.format, source.episodic
        self._reader, self._source, self._schema = source, source, schema
        if schema.normalized_actions is not None:
            source.declare_normalized_actions(schema.normalized_actions)
        first = next(filter(count_rows, source.chunks()), None)
        self._check_keys(first)
        if schema.reset_rows and first is not None and not paired_keys(first):
            self._source = Paired(source)
            first = next(self._source.chunks())
        self._actions = self._reward = None
        if first is not None and schema.action:
            self._actions = ActionRule(schema.action, first, source)
            source.use_action_space(self._actions.metadata["action_space"])
        self._sync()
        if first is not None and schema.reward is not None:
            self._reward = RewardRule(schema.reward, first, self.metadata, self.path)
        self._checked = value_keys(first or {}, self._reward)
        self._reads_next = self._reward is not None and self._reward.reads_successor
        needs_plan = self._reads_next or schema.missing in ("split", "hold")
        needs_plan |= schema.terminated is False or any(getattr(schema, k) for k in _EPISODE_KEYS)
        self._needs_plan = needs_plan and first is not None
        self._plan: Plan | None = None
        self._finals: FinalObservations | None = None

    def use_action_space(self, space: Space) -> None:
        if self._actions is None:  # The schema's own bounds come first.
            self._reader.use_action_space(space)

    def damage(self) -> list[str] | None:
        return self._source.damage()

    def chunks(self) -> Iterator[Steps]:
        if self._needs_plan and self._plan is None:
            self._plan = Plan(self._source, self._schema, self._checked, self._reads_next)
            if self._plan.finals is not None:
                self._finals = FinalObservations(
                    self._source, self._plan.timeline, *self._plan.finals
                )
        holder = Holder(self._checked) if self._schema.missing == "hold" else None
        start = unheld = 0
        chunks = filter(count_rows, self._source.chunks())
        for chunk, following in itertools.pairwise(itertools.chain(chunks, [None])):
            assert chunk is not None
            numbers = np.arange(start, start := start + count_rows(chunk))
            steps, kept = dict(chunk), np.ones(len(numbers), bool)
            if self._plan is not None:
                kept = self._follow_plan(self._plan, steps, following, numbers)
            if holder is not None:
                is_whole = holder.fill(steps)
                unheld += int((kept & ~is_whole).sum())
                kept &= is_whole
            elif self._schema.missing == "error":
                self._refuse_non_finite(steps, numbers)
            if not kept.all():
                steps, numbers = take_rows(steps, kept), numbers[kept]
            if not len(numbers):
                continue
            if self._actions is not None:
                self._actions.apply(steps, numbers)
            if self._reward is not None:
                steps[REWARD] = self._reward.compute(steps, numbers)
            yield steps
        self._sync()
        if self._plan is not None:
            self.notes += self._plan.problems  # `note` would keep only one of several unused keys.
        if holder is not None:
            message = f"`missing: hold` filled NaN or infinity in {counted(holder.rows, 'step')}"
            message += f", and dropped {unheld:,} with nothing to hold." if unheld else "."
            self.note(Problem("cells_held", "info", message))
        if self._reward is not None:
            message = f"The rewards were computed as {self._reward.formula.text}."
            self.note(Problem("computed_reward", "info", " ".join(message.split())))

    def _sync(self) -> None:
        """A reader may learn some of this only as it reads."""
        changes = self._actions.metadata if self._actions else {}
        self.metadata = dataclasses.replace(self._source.metadata, **changes)
        settled = {"inferred_discrete_actions"} if self._actions else set()
        if self._schema.shift_flags and len(inferred_ends(self._source)):
            settled.add("inferred_episode_ends")
        if self._schema.ends:
            settled.add("ends_not_recorded")
        if self._schema.time_limit or self._schema.terminated is False:
            settled.add("ends_not_told_apart")
        self.notes = [note for note in self._source.notes if note.kind not in settled]

    def _check_keys(self, first: Steps | None) -> None:
        schema, what = self._schema, f"{self.path} is {self.format} data"
        for one in dataclasses.fields(schema):
            is_column = one.name == "terminated" or one.name not in (*_TAKEN, "path")
            if is_column and getattr(schema, one.name):
                raise InputError(
                    f"{what}, and the schema's `{one.name}` is about a table's columns. Remove it."
                )
        if schema.time:
            is_gap = schema.time in (
                Time(column, schema.time.max_gap) for column in ((), TIMESTAMP)
            )
            if not (is_gap and schema.time.max_gap and TIMESTAMP in (first or [TIMESTAMP])):
                raise InputError(
                    f"{what}, so the schema's `time` takes only max_gap, and only where the steps "
                    "have a 'timestamp'. Remove the rest."
                )
        given = [key for key in _EPISODE_KEYS if getattr(schema, key)]
        given += ["missing: hold"] * (schema.missing == "hold")
        if given and not self.episodic:
            raise InputError(
                f"The rows of {self.path} form no episodes, so the schema's `{given[0]}` cannot "
                "apply. Remove it."
            )

    def _follow_plan(
        self, plan: Plan, steps: Steps, following: Steps | None, numbers: Array
    ) -> Array:
        """Changes the steps, and gives which of them are kept."""
        timeline = plan.timeline
        positions = timeline.positions(slice(int(numbers[0]), int(numbers[-1]) + 1))
        terminated, truncated = timeline.terminated[positions], timeline.truncated[positions]
        flags = {TERMINATED: terminated, TRUNCATED: truncated, DONE: terminated | truncated}
        steps |= {key: values[:, None] for key, values in flags.items()}
        if plan.episodes is not None:
            steps[EPISODE_ID] = plan.episodes[positions]
        if plan.lost is not None:
            _pair_anew(steps, following, plan.lost[positions])
        if self._finals is not None:
            self._finals.fill(steps, numbers)
        return np.array(timeline.kept[positions])

    def _refuse_non_finite(self, steps: Steps, numbers: Array) -> None:
        for key in self._checked:
            if not (finite := are_finite(steps[key])).all():
                raise InputError(
                    f"{self.path}, row {numbers[finite.argmin()]}: '{'.'.join(key)}' holds NaN or "
                    "infinity. Put `missing: split` or `missing: hold` in the schema."
                )


def _pair_anew(steps: Steps, following: Steps | None, lost: Array) -> None:
    """A step that now ends an episode loses its successor, and one that no longer does gets it."""
    found = flag(steps, MISSING) & ~lost
    for key in paired_keys(steps):
        observations, successors = steps[key], np.array(steps["next", *key])
        later = np.concatenate([observations[1:], (following or steps)[key][:1]])
        successors[found], successors[lost] = later[found], observations[lost]
        steps["next", *key] = successors
    steps[MISSING] = lost[:, None]
