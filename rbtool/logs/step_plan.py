"""What a schema does to the flags and episodes of steps that are not a table."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from rbtool.data.dataset import Dataset, Problem
from rbtool.data.steps import (
    ACTION_MASK,
    DONE,
    EPISODE_ID_KEYS,
    MISSING,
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
    is_under,
)
from rbtool.errors import InputError
from rbtool.formats.notes import inferred_ends
from rbtool.logs.reset_rows import Evidence, are_rewarded, drop_reset_rows, fingerprints
from rbtool.logs.row_arrays import Spool, gathered
from rbtool.logs.schema import Schema
from rbtool.logs.timeline import Timeline, are_finite, unused_key
from rbtool.wording import counted


def flag(steps: Steps, key: Key) -> Array:
    """Flat, and false where the steps lack it."""
    if key not in steps:
        return np.zeros(count_rows(steps), bool)
    return _one_per_row(steps, key) != 0


def paired_keys(steps: Steps) -> list[Key]:
    """The observations and action masks that have a successor."""
    keys = (key for key in steps if is_under(key, OBSERVATION) or key == ACTION_MASK)
    return [key for key in keys if ("next", *key) in steps]


def _one_per_row(steps: Steps, key: Key) -> Array:
    if steps[key].size != len(steps[key]):
        raise InputError(
            f"'{dotted(key)}' has several values in a row, and a schema needs one step per row. "
            "Save steps, not whole trajectories."
        )
    return steps[key].reshape(-1)


class Plan:
    """Made in one pass. Its arrays are by position on the timeline."""

    def __init__(
        self, source: Dataset, schema: Schema, checked: Sequence[Key], reads_next: bool
    ) -> None:
        facts = _gather(source, schema, checked)
        self.timeline = timeline = Timeline(len(facts["lost"]), facts.get("ids"))
        timeline.last |= not source.episodic
        timeline.terminated |= timeline.by_position(facts["terminated"])
        timeline.truncated |= timeline.by_position(facts["truncated"])
        lost = timeline.by_position(facts["lost"])
        self.lost: Array | None = None
        """Which steps have no successor, where that changes."""

        if schema.shift_flags:
            ends = timeline.flagged
            self._shift_flags(source, schema.shift_flags)
            if timeline.rows is None and lost[ends].all():  # Successors were the following rows.
                self.lost = lost = (lost & ~ends) | timeline.flagged | timeline.last
        self.finals: tuple[Array, Array] | None = None
        """The positions of ends, and of the dropped rows that hold their final observations."""
        if schema.reset_rows:
            lost = self._drop_reset_rows(source, facts, lost)
        if schema.ends:
            self._flag_ends(source, terminal=schema.ends == "terminal")
        if schema.time and schema.time.max_gap:
            seconds = gathered(facts["seconds"], timeline.rows)
            gaps = timeline.truncate_at_gaps(seconds, schema.time.max_gap)
            self.lost = lost = lost | gaps
        if "vectors" in facts and timeline.rows is None and lost[timeline.terminated].any():
            self.lost = lost = lost & ~timeline.terminals_without_reset(facts["vectors"], None)
        timeline.correct_terminals(schema)
        if schema.missing == "split":
            self._split(timeline.by_position(facts["non_finite"]) & timeline.kept)
        if reads_next and lost.any():
            timeline.drop(lost & ~timeline.flagged & ~timeline.last)
            timeline.drop_final_rows(lost)
        if not timeline.kept.any():
            raise InputError(f"The schema leaves no step of {source.path}. Change it.")

        self.problems = timeline.problems()
        is_cut = schema.shift_flags or schema.time or not timeline.kept.all()
        needs_ids = source.episodic and (is_cut or schema.missing == "hold")
        self.episodes = timeline.episode_numbers() if needs_ids else None

    def _shift_flags(self, source: Dataset, rows: int) -> None:
        """Only the file's flags move. The ends that the reader found stay where they are."""
        timeline = self.timeline
        found = timeline.by_position(timeline.marks(inferred_ends(source)))
        timeline.truncated &= ~found
        timeline.shift_flags(rows, source.path)
        timeline.last |= found
        unflagged = found & ~timeline.flagged
        timeline.flag_ends(unflagged, terminal=False)

        def describe(count: int) -> Problem | None:
            message = (
                f"After shift_flags, {counted(count, 'episode')} ended with no flag. Such an end "
                "counts as truncated."
            )
            return Problem("inferred_episode_ends", "info", message) if count else None

        timeline.report(unflagged, describe)

    def _drop_reset_rows(self, source: Dataset, facts: dict[str, Array], lost: Array) -> Array:
        """Gives which steps still have no successor."""
        timeline = self.timeline
        known = {n: timeline.by_position(facts[n]) for n in Evidence._fields if n in facts}
        if lost[timeline.flagged].any():
            known.pop("successors", None)

        def place(position: int) -> str:
            return f"{source.path}, row {timeline.rows_at(np.array(position))}"

        evidence = Evidence(*map(known.get, Evidence._fields))
        ends, rows = drop_reset_rows(timeline, evidence, source.path, place)
        needed = lost[ends]
        if "non_finite" in facts:
            needed &= ~timeline.by_position(facts["non_finite"])[rows]
        if needed.any():
            self.finals = ends[needed], rows[needed]
            self.lost = lost = lost & ~timeline.marks(ends[needed])
        return lost

    def _flag_ends(self, source: Dataset, *, terminal: bool) -> None:
        timeline = self.timeline
        ends = timeline.last & timeline.kept & ~timeline.flagged
        is_unrecorded = any(note.kind == "ends_not_recorded" for note in source.notes)
        if is_unrecorded or source.format == "robomimic":  # It has no flag for truncation.
            ends |= timeline.truncated & ~timeline.terminated  # Only the reader flagged these.
            timeline.truncated &= ~ends
        timeline.flag_ends(ends, terminal=terminal)
        word, count = "terminal" if terminal else "truncated", int(ends.sum())
        message = f"`ends: {word}` flagged {counted(count, 'episode end')}."
        if terminal and not count:
            problem = unused_key(f"{message} All had flags. Remove it.")
        else:
            problem = Problem("unflagged_ends", "info", message)
        timeline.report(ends, lambda _: problem)

    def _split(self, non_finite: Array) -> None:
        dropped = f"`missing: split` dropped {counted(int(non_finite.sum()), 'step')}"
        self.timeline.report(
            self.timeline.drop(non_finite),
            lambda count: Problem(
                "rows_dropped",
                "info",
                f"{dropped} with NaN or infinity. That truncated {counted(count, 'episode')}.",
            ),
        )


def _gather(source: Dataset, schema: Schema, checked: Sequence[Key]) -> dict[str, Array]:
    spools: defaultdict[str, Spool] = defaultdict(Spool)
    for steps in filter(count_rows, source.chunks()):
        terminated, truncated, done = (flag(steps, key) for key in (TERMINATED, TRUNCATED, DONE))
        terminated = terminated if TERMINATED in steps else done & ~truncated
        spools["terminated"].append(terminated)
        spools["truncated"].append(truncated | (done & ~terminated))
        spools["lost"].append(flag(steps, MISSING))
        if source.episodic and (key := next((k for k in EPISODE_ID_KEYS if k in steps), None)):
            ids = _one_per_row(steps, key)
            spools["ids"].append(
                np.fromiter(map(hash, ids), np.int64) if ids.dtype.hasobject else ids
            )
        if schema.reset_rows:
            for name, values in _signs_of_resets(steps).items():
                spools[name].append(values)
        if schema.terminated is False and MISSING in steps and (vectors := _vectors(steps)):
            spools["vectors"].append(np.concatenate(vectors, axis=1))
        if schema.time:
            spools["seconds"].append(_one_per_row(steps, TIMESTAMP))
        if schema.missing == "split":
            finite = np.ones(len(done), bool)
            for key in checked:
                finite &= are_finite(steps[key])
            spools["non_finite"].append(~finite)
    return {name: spool.finish() for name, spool in spools.items()}


def _vectors(steps: Steps) -> list[Array]:
    """The parts of the observation that have distances: numbers, but not pictures."""
    parts = (steps[key] for key in paired_keys(steps) if key != ACTION_MASK)
    numbers = (rows for rows in parts if rows.dtype.kind in "biuf" and 0 < rows[0].size <= 1000)
    return [rows.reshape(len(rows), -1) for rows in numbers]


def _signs_of_resets(steps: Steps) -> dict[str, Array]:
    """By the fields of `Evidence`."""
    signs = {"rewarded": are_rewarded(steps[REWARD])} if REWARD in steps else {}
    keys = [k for k in paired_keys(steps) if k != ACTION_MASK and steps[k].dtype.kind in "biuf"]
    for name, root in {"observations": (), "successors": ("next",)}.items() if keys else ():
        signs[name] = np.sum([fingerprints(steps[*root, *key]) for key in keys], axis=0)
    return signs
