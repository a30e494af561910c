"""Whether observations run on inside an episode, and start anew after its end."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from rbtool.analysis.checks.base import Check, Rows, Skipped, episodes_in, rows_with_any
from rbtool.analysis.checks.endings import continued_ends
from rbtool.analysis.episodes import Episodes
from rbtool.analysis.summary import Summary
from rbtool.analysis.vectors import as_vectors
from rbtool.analysis.walking import Chunk, Recall
from rbtool.data.dataset import Dataset, Problem
from rbtool.data.statistics import as_numbers
from rbtool.data.steps import (
    MISSING,
    NEXT_OBSERVATION,
    OBSERVATION,
    TERMINATED,
    Array,
    Key,
    Steps,
    fields_under,
)

# Enough to tell a pattern from chance.
_ROWS_KEPT = 2000


class Successors(Check):
    name = "successors"

    def __init__(self, dataset: Dataset) -> None:
        super().__init__(dataset)
        self._rows = Rows(_ROWS_KEPT)
        self._recalls: dict[Key, Recall] = defaultdict(Recall)

    def update(self, chunk: Chunk) -> None:
        pairs, links = _observation_pairs(chunk.steps), chunk.links
        if links is None or not pairs:
            return
        known = links.has_previous & ~self._recalls[MISSING].previous(links, chunk.flags(MISSING))
        broken = np.zeros(len(chunk), bool)
        for key, (observations, successors) in pairs.items():
            broken[_differing(self._recalls[key].previous(links, successors), observations)] = True
        self._rows.add(links.numbers[links.previous[broken & known]])

    def problems(self, summary: Summary) -> Iterator[Problem]:
        episodes, rows = episodes_in(summary), self._rows
        advice: str | None
        if rows:
            shift = _shift(rows.numbers, episodes.last_rows[episodes.finished])
            advice = _shift_advice(shift) or (
                "An end flag may be missing there, rows may be lost, or episodes may be "
                "interleaved without ids. Correct that, and export the data again."
            )
        else:
            # Right ids hide the breaks: they fall between two episodes, the first without a flag.
            unflagged = episodes.last_rows[~episodes.finished]
            stray = episodes.last_rows[continued_ends(episodes)[0]]
            shift = _shift(stray, unflagged)
            rows = Rows.of(np.intersect1d(stray + shift, unflagged))
            advice = _shift_advice(-shift)
        if advice:
            message = (
                f"The successor disagrees with the following observation, and no end is flagged, "
                f"in {rows}. {advice}"
            )
            yield Problem("successor_mismatch", "warning", message, rows.first)
        if not summary.fields_under(NEXT_OBSERVATION):
            raise Skipped("the data has no 'next.observation'")


class EndsWithoutReset(Check):
    """Compares the change across each episode's end with the change over an ordinary step."""

    name = "resets"

    def __init__(self, dataset: Dataset) -> None:
        super().__init__(dataset)
        self._ordinary: list[Array] = []
        self._ends: list[tuple[Array, ...]] = []
        self._counts = [0, 0]

    def update(self, chunk: Chunk) -> None:
        links, steps = chunk.links, chunk.steps
        if links is None or min(self._counts) >= _ROWS_KEPT:
            return
        ends = np.flatnonzero(links.ends[:-1])[: _ROWS_KEPT - self._counts[1]]
        inside = np.flatnonzero(
            links.numbers[links.previous[1:]] == links.numbers[-len(chunk) : -1]
        )
        inside = (
            inside[:: len(inside) // _ROWS_KEPT + 1] if self._counts[0] < _ROWS_KEPT else ends[:0]
        )
        changes = [_changes(steps, rows) for rows in (inside, ends)]
        if changes[0] is None or changes[1] is None:
            return
        runs_on, pairs = np.ones(len(ends), bool), _observation_pairs(steps)
        for observations, successors in pairs.values():
            runs_on[_differing(successors[ends], observations[ends + 1])] = False
        lost = chunk.flags(MISSING)[ends] | (not pairs)
        terminated = chunk.flags(TERMINATED)[ends]
        self._ordinary.append(changes[0])
        self._ends.append((chunk.first_row + ends, changes[1], terminated, lost, runs_on & ~lost))
        self._counts = [self._counts[0] + len(inside), self._counts[1] + len(ends)]

    def problems(self, summary: Summary) -> Iterator[Problem]:
        episodes = episodes_in(summary)
        if not self._ends:
            raise Skipped("the observations are not a vector of numbers")
        rows, changes, terminated, lost, runs_on = map(
            np.concatenate, zip(*self._ends, strict=True)
        )
        ordinary = np.concatenate(self._ordinary)
        spread = as_vectors(summary.sample.steps, OBSERVATION)
        scale = np.sqrt(np.mean(ordinary**2, axis=0)) if len(ordinary) >= 20 else np.zeros(1)
        moves = scale > 0
        # Where a step can go anywhere, a reset looks like any other.
        if spread is None or not moves.any() or _ratio(scale, spread, moves) > 0.7:
            return
        usual, across = (np.abs(one[:, moves] / scale[moves]).max(1) for one in (ordinary, changes))
        is_small = across <= np.quantile(usual, 0.99)

        goes_on = is_small & (lost | runs_on)
        if _most(goes_on[terminated], 0.8):
            found = Rows.of(rows[goes_on & terminated])
            message = (
                f"After {_share(goes_on[terminated], episodes)} terminals, first at row "
                f"{found.first[0]}, the observations run on as if nothing was reset. If those "
                "mark something else, such as a new goal, put `terminated: false` in a schema."
            )
            yield Problem("terminal_without_reset", "warning", message, found.first)
        is_reset = runs_on & ~is_small & ~terminated
        if _most(is_reset[~terminated], 0.5):
            found = Rows.of(rows[is_reset])
            message = (
                f"The successor of most truncated steps, first at row {found.first[0]}, is the "
                "next episode's first observation, so values bootstrap from a reset. Record the "
                "final observation, which a vector environment keeps in info['final_obs']."
            )
            yield Problem("reset_as_successor", "warning", message, found.first)


def _observation_pairs(steps: Steps) -> dict[Key, tuple[Array, Array]]:
    now, after = fields_under(steps, OBSERVATION), fields_under(steps, NEXT_OBSERVATION)
    return {
        key: (as_numbers(rows), as_numbers(after[key]))
        for key, rows in now.items()
        if key in after and after[key].shape == rows.shape and not rows.dtype.hasobject
    }


def _differing(first: Array, second: Array) -> Array:
    """The rows that differ by more than rounding."""
    rows = rows_with_any(first != second)
    if "f" in (first.dtype.kind, second.dtype.kind):
        one, other = first[rows], second[rows]
        rows = rows[rows_with_any(np.abs(one - other) > 1e-6 * np.abs(one) + 1e-12)]
    return rows


def _changes(steps: Steps, rows: Array) -> Array | None:
    before, after = (as_vectors(steps, OBSERVATION, rows + n) for n in (0, 1))
    return None if before is None or after is None else _finite(after - before)


def _finite(values: Array) -> Array:
    return np.where(np.isfinite(values), values, 0)


def _ratio(scale: Array, observations: Array, moves: Array) -> float:
    """Of a step's size to the spread, in the dimension that moves most smoothly."""
    return float(np.min(scale[moves] / _finite(observations[:, moves]).std(0)))


def _most(flags: Array, share: float) -> bool:
    return int(flags.sum()) >= 3 and float(flags.mean()) >= share


def _share(flags: Array, episodes: Episodes) -> str:
    return f"{flags.sum():,} of the {episodes.terminated.sum():,}" if len(flags) < 1000 else "most"


def _shift(rows: Array, marks: Array) -> int:
    """How many rows after most of `rows` there is a mark. 0 if there is no such pattern."""
    shares = {n: np.isin(rows + n, marks).mean() for n in (1, -1, 2, -2) if len(rows)}
    best = max(shares, key=lambda n: shares[n], default=0)
    return best if best and shares[best] > 0.5 else 0


def _shift_advice(lateness: int) -> str | None:
    if not lateness:
        return None
    how = f"{abs(lateness)} row{'s' * (abs(lateness) > 1)} {'late' if lateness > 0 else 'early'}"
    return f"The end flags look {how}. Move them with `shift_flags: {-lateness}` in a schema."
