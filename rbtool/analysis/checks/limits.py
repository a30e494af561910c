"""How often a log breaks the schema's `limits`."""

from collections.abc import Iterator

from rbtool.analysis.checks.base import Check, FaultyRows
from rbtool.analysis.episodes import Chunk, Lookback
from rbtool.analysis.summary import Summary
from rbtool.data.dataset import Dataset, Problem
from rbtool.logs.limits import Limits
from rbtool.wording import shown


class BrokenLimits(Check):
    """Counts the logged steps that break each limit."""

    name = "limits"

    def __init__(self, dataset: Dataset) -> None:
        super().__init__(dataset)
        self._texts = getattr(getattr(dataset, "schema", None), "limits", ())
        self._broken = [FaultyRows() for _ in self._texts]
        self._limits: Limits | None = None
        self._earlier = Lookback()

    def update(self, chunk: Chunk) -> None:
        if not self._texts:
            return
        if self._limits is None:
            dataset = self.dataset
            self._limits = Limits(self._texts, chunk.steps, dataset.metadata, dataset.path)
        values = self._limits.read(chunk.steps)
        before = self._earlier.previous(chunk.links, values) if chunk.links else values
        for rows, flags in zip(
            self._broken, self._limits.are_broken(values, before).T, strict=True
        ):
            rows.mark(chunk, flags)

    def problems(self, summary: Summary) -> Iterator[Problem]:
        for message in self._limits.unknown_words() if self._limits else ():
            yield Problem("unused_schema_key", "warning", message)
        for text, rows in zip(self._texts, self._broken, strict=True):
            message = f"The log keeps the limit {shown(text)} in every step."
            if rows:
                share = f"{100 * rows.count / summary.steps:.3g}% of its steps"
                message = f"The log breaks the limit {shown(text)} in {share}: {rows}."
            yield Problem("logged_limit", "info", message, rows.first)
