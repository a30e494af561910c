"""Observations that stand still, and clocks that do not run evenly."""

from collections import defaultdict
from collections.abc import Collection, Iterator

import numpy as np

from rbtool.analysis.checks.base import (
    Check,
    Rows,
    Skipped,
    dimension_names,
    episodes_in,
    trait_severity,
)
from rbtool.analysis.summary import Summary
from rbtool.analysis.vectors import MOST_VALUES
from rbtool.analysis.walking import Chunk, Links, Recall
from rbtool.data.dataset import Dataset, Problem
from rbtool.data.steps import (
    ACTION,
    OBSERVATION,
    TIMESTAMP,
    Array,
    Key,
    dotted,
    is_under,
    one_per_row,
)

FEWEST_STEPS = 20
FROZEN_STEPS = 20
_BINS_PER_DOUBLING = 8


class Constants(Check):
    name = "constant dimensions"

    def problems(self, summary: Summary) -> Iterator[Problem]:
        if summary.steps < FEWEST_STEPS:
            raise Skipped(f"the data has fewer than {FEWEST_STEPS} steps")
        found = {}
        for key, field in summary.fields.items():
            if field.numeric and (is_under(key, OBSERVATION) or is_under(key, ACTION)):
                is_constant = field.low == field.high
                # Parts of any picture are constant.
                if is_constant.all() or (is_constant.any() and is_constant.size <= MOST_VALUES):
                    found[key] = np.flatnonzero(is_constant).tolist()
        if found:
            message = (
                f"There is only ever one value in {dimension_names(summary, found)}, so nothing "
                "can be learned from that. Check the source, or leave it out."
            )
            yield Problem(
                "constant_dimensions", trait_severity(summary), message, [0], _only(found)
            )


class FrozenSignals(Check):
    name = "frozen signals"

    def __init__(self, dataset: Dataset) -> None:
        super().__init__(dataset)
        self._watches: dict[Key, _Standstills] = {}

    def update(self, chunk: Chunk) -> None:
        for key, rows in chunk.steps.items():
            is_signal = rows.dtype.kind == "f" and 0 < rows[0].size <= MOST_VALUES
            if chunk.links and is_signal and is_under(key, OBSERVATION):
                if key not in self._watches:
                    self._watches[key] = _Standstills(rows[0].size)
                self._watches[key].update(chunk.links, rows.reshape(len(rows), -1))

    def problems(self, summary: Summary) -> Iterator[Problem]:
        episodes = episodes_in(summary)
        if not self._watches:
            raise Skipped("the observations hold no vector of floats")
        found, starts, longest = {}, [], 0
        for key, watch in self._watches.items():
            moving = summary.steps - len(episodes.lengths) - watch.frozen
            # A signal that often rests, such as a contact or a setting, is not frozen.
            is_lively = (moving >= FEWEST_STEPS) & (watch.repeats - watch.frozen < 0.3 * moving)
            if stuck := np.flatnonzero(is_lively & (watch.frozen > 0)).tolist():
                found[key], longest = stuck, max(longest, watch.longest[stuck].max() + 1)
                starts += [watch.starts[number].numbers for number in stuck]
        if found:
            rows = Rows.of(np.unique(np.concatenate(starts))).first
            message = (
                f"What usually changes at each step stands still for up to {longest:,} steps in "
                f"{dimension_names(summary, found)}, first from row {rows[0]}. If a sensor was "
                "stuck, remove those stretches."
            )
            yield Problem("frozen_signal", trait_severity(summary), message, rows, _only(found))


def _only(fields: Collection[Key]) -> str | None:
    return dotted(next(iter(fields))) if len(fields) == 1 else None


class _Standstills:
    """For each dimension, the steps that repeat the value before, and the long runs of those."""

    def __init__(self, size: int) -> None:
        self.repeats, self.frozen, self.longest = np.zeros((3, size), np.int64)
        self.starts: dict[int, Rows] = defaultdict(Rows)
        self._values, self._size = Recall(), size
        self._runs: Array = np.zeros((0, size, 2), np.int64)
        """For each open episode and dimension: the repeats in a row, and where they began."""

    def update(self, links: Links, values: Array) -> None:
        same = self._values.previous(links, values) == values
        same[~links.has_previous] = False
        counts = np.bincount(np.flatnonzero(same) % self._size, minlength=self._size)
        self.repeats += counts
        earlier = self._runs
        latest = np.zeros((len(links.kept), self._size, 2), np.int64)
        is_old = links.kept < len(earlier)
        latest[is_old] = earlier[links.kept[is_old]]
        # A few scattered repeats matter only where they may go on in another chunk.
        edges = np.append(links.pieces.rows[links.pieces.starts], links.pieces.last_rows)
        for dimension in np.flatnonzero((counts >= FROZEN_STEPS) | same[edges].any(0)).tolist():
            runs = _runs(links, same[links.pieces.rows, dimension], earlier[:, dimension])
            lengths, origins = runs.T
            self.longest[dimension] = max(self.longest[dimension], lengths.max())
            reached = lengths == FROZEN_STEPS
            self.frozen[dimension] += (lengths > FROZEN_STEPS).sum() + FROZEN_STEPS * reached.sum()
            self.starts[dimension].add(origins[reached])
            latest[~is_old, dimension] = runs[links.kept[~is_old] - len(earlier)]
        self._runs = latest


def _runs(links: Links, same: Array, earlier: Array) -> Array:
    """[rows, 2], from `same` in the order of the pieces."""
    order, starts = links.pieces.rows, links.pieces.starts
    positions, numbers = np.arange(len(same)), links.numbers[len(earlier) :][order]
    begins = ~same
    begins[starts] = True
    begun_at = np.maximum.accumulate(np.where(begins, positions, 0))
    at_begin = np.stack([np.zeros_like(numbers), numbers], axis=1)
    carried = same[starts]
    before = links.previous[order[starts[carried]]]
    length, origin = earlier[before].T
    origin = np.where(length > 0, origin, links.numbers[before])
    at_begin[starts[carried]] = np.stack([length + 1, origin], axis=1)
    runs = np.empty_like(at_begin)
    runs[order] = at_begin[begun_at]
    runs[order, 0] += positions - begun_at
    return runs


class Timestamps(Check):
    name = "timestamps"

    def __init__(self, dataset: Dataset) -> None:
        super().__init__(dataset)
        self._times, self._repeats, self._dataset = Recall(), Rows(), dataset
        self._by_size: dict[int, Rows] = defaultdict(Rows)
        """The rows that follow a pause, by its size on a logarithmic scale."""
        self._examples: dict[int, float] = {}

    def update(self, chunk: Chunk) -> None:
        times, links = one_per_row(chunk.steps, TIMESTAMP), chunk.links
        if links is None or times is None or times.dtype.kind not in "iuf":
            return
        times = times.astype(np.float64)
        pauses = times - self._times.previous(links, times)
        self._repeats.mark(chunk, links.has_previous & (pauses <= 0))
        rows = np.flatnonzero((pauses > 0) & np.isfinite(pauses))
        sizes = np.round(_BINS_PER_DOUBLING * np.log2(pauses[rows])).astype(np.int64)
        for size in np.unique(sizes).tolist():
            own = rows[sizes == size]
            self._by_size[size].add(chunk.first_row + own)
            self._examples.setdefault(size, float(pauses[own[0]]))

    def problems(self, summary: Summary) -> Iterator[Problem]:
        episodes_in(summary)
        if TIMESTAMP not in summary.fields:
            raise Skipped("the data has none")
        kinds = {note.kind for note in self._dataset.notes}
        if not kinds.isdisjoint(("ordered_by_step", "steps_by_row")):
            raise Skipped("the steps do not follow the clock")
        if self._repeats:
            message = (
                f"Time repeats or runs backwards inside an episode in {self._repeats}. Remove "
                "doubled rows, name the column that tells systems apart as `episode`, or give the "
                "time zone in a schema."
            )
            yield Problem("timestamp_repeats", "warning", message, self._repeats.first)
        if self._by_size:
            yield from self._jumps()

    def _jumps(self) -> Iterator[Problem]:
        sizes = np.array(sorted(self._by_size))
        counts = np.array([self._by_size[size].count for size in sizes])
        usual = sizes[np.searchsorted(counts.cumsum(), counts.sum() / 2)]
        is_even = counts[np.abs(sizes - usual) <= 2].sum() >= 0.75 * counts.sum()
        long = sizes[sizes - usual > _BINS_PER_DOUBLING * np.log2(1.75 if is_even else 20)].tolist()
        if long:
            rows = Rows.of(np.concatenate([self._by_size[size].numbers for size in long]))
            rows.count = sum(self._by_size[size].count for size in long)
            step = self._examples[usual]
            message = (
                f"Steps are usually {step:.4g} s apart, but time jumps by up to about "
                f"{self._examples[long[-1]]:.4g} s inside an episode in {rows}. Cut episodes there "
                f"with `max_gap: {(1.5 if is_even else 15) * step:.4g}s` under `time` in a schema."
            )
            yield Problem("timestamp_jumps", "warning", message, rows.first)
