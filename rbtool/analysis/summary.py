"""What a dataset holds and what is wrong with it."""

from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from rbtool.analysis.episodes import Episodes
from rbtool.analysis.sample import Sample
from rbtool.data.dataset import Problem
from rbtool.data.metadata import Metadata
from rbtool.data.statistics import FieldStatistics, spread
from rbtool.data.steps import Key, dotted, fields_under
from rbtool.data.strays import UsualCells, usual_cells


@dataclass
class Summary:
    source: str
    format: str
    metadata: Metadata
    episodic: bool
    steps: int
    transitions: int
    """Steps that a value update can use: they are terminal, or their successor is known."""
    episodes: Episodes
    fields: dict[Key, FieldStatistics]
    sample: Sample
    parts: dict[str, Any] | None = None
    """Of a saved buffer."""
    problems: list[Problem] = field(default_factory=list)
    skipped_checks: list[str] = field(default_factory=list)

    @property
    def is_collected(self) -> bool:
        """Whether rbtool's own collectors recorded the steps, as they happened."""
        entries = (one for one in self.metadata.provenance if isinstance(one, dict))
        formats = {self.format, *(str(one.get("converted_from", "rbtool")) for one in entries)}
        return formats <= {"rbtool", "memory"} and (
            self.metadata.action_space is not None or bool(self.metadata.provenance)
        )

    def fields_under(self, root: Key) -> dict[Key, FieldStatistics]:
        return fields_under(self.fields, root)

    def usual_cells(self, key: Key) -> UsualCells:
        """Return the figures of an observation or action field without its stray cells."""
        return usual_cells(self.fields[key], self.sample.steps[key])

    @np.errstate(all="ignore")  # A figure that overflows is null.
    def to_json(self) -> dict[str, Any]:
        finished, terminated = self.episodes.finished, self.episodes.terminated
        return {
            "source": self.source,
            "format": self.format,
            "steps": self.steps,
            "transitions": self.transitions,
            "episodes": int(finished.sum()),
            "unfinished_episodes": int((~finished).sum()),
            "terminated": int(terminated.sum()),
            "truncated": int((finished & ~terminated).sum()),
            "return": self.episodes.finished_returns(),
            "length": spread(self.episodes.lengths[finished]),
            "fields": {dotted(key): field.to_json() for key, field in self.fields.items()},
            **self.metadata.described(),
            "parts": self.parts,
            "problems": [asdict(one) | {"rows": list(one.rows)} for one in self.problems],
            "skipped_checks": self.skipped_checks,
        }
