"""The summary of a dataset: what it holds, and what is wrong with it.

`inspection.summarize` makes one. The functions below `Summary` pool several of them, and infer the
spaces of data that records none.
"""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import reduce
from typing import Any

import numpy as np
from gymnasium import spaces

from rbtool.analysis.episodes import Episodes
from rbtool.analysis.sample import Sample
from rbtool.data.action_parts import labels_of
from rbtool.data.dataset import Problem
from rbtool.data.metadata import Metadata
from rbtool.data.spaces import Space, leaf_spaces, space_of_leaves
from rbtool.data.statistics import MOST_DISTINCT, FieldStatistics, spread
from rbtool.data.steps import ACTION, ACTION_MASK, OBSERVATION, Array, Key, dotted, fields_under
from rbtool.data.strays import UsualCells, usual_cells
from rbtool.data.values import BFLOAT16
from rbtool.errors import InputError
from rbtool.logs.categories import computed_places
from rbtool.wording import argument


@dataclass
class Summary:
    source: str
    format: str
    metadata: Metadata
    episodic: bool
    """Whether the rows form episodes. They do not if they were picked one by one."""
    steps: int
    transitions: int
    """How many steps a value update can use: they are terminal, or their successor is known."""
    episodes: Episodes
    fields: dict[Key, FieldStatistics]
    sample: Sample
    """A uniform sample of the observations, actions, rewards and timestamps."""
    parts: dict[str, Any] | None = None
    """What a saved buffer says of its storage, writer and sampler."""
    problems: list[Problem] = field(default_factory=list)
    skipped_checks: list[str] = field(default_factory=list)
    label_counts: dict[str, Array] = field(default_factory=dict)
    """For each category of the observation, how many steps have each of its labels."""

    @property
    def is_collected(self) -> bool:
        """Whether rbtool's own collectors recorded the steps, as they happened."""
        entries = (one for one in self.metadata.provenance if isinstance(one, dict))
        formats = {self.format, *(str(one.get("converted_from", "rbtool")) for one in entries)}
        has_origin = self.metadata.action_space is not None or bool(self.metadata.provenance)
        return formats <= {"rbtool", "memory"} and has_origin

    def fields_under(self, root: Key) -> dict[Key, FieldStatistics]:
        return fields_under(self.fields, root)

    def usual_cells(self, key: Key) -> UsualCells:
        """Return the figures of an observation or action field without its stray cells."""
        return usual_cells(self.fields[key], self.sample.steps[key], self.computed_places(key))

    def computed_places(self, key: Key) -> list[int]:
        """Return the columns of a field that hold codes or the clock, and so no measurements."""
        return computed_places(self.metadata) if key == OBSERVATION else []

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
            "fields": {dotted(key): one.to_json() for key, one in self.fields.items()},
            **self.metadata.described(),
            "parts": self.parts,
            "problems": [asdict(one) | {"rows": list(one.rows)} for one in self.problems],
            "skipped_checks": self.skipped_checks,
        }


def pooled(summaries: Sequence[Summary]) -> Summary:
    """Return the summary of several datasets taken as one.

    It has the fields that they all have alike, and the metadata of the first that records spaces.
    """
    first, *others = summaries
    fields = dict(first.fields)
    for other in others:
        for key in first.fields.keys() | other.fields.keys():
            ours, theirs = fields.pop(key, None), other.fields.get(key)
            if ours and theirs and shapes_agree(ours.shape, theirs.shape):
                fields[key] = ours.merged(theirs)
            elif key[:1] in (OBSERVATION, ACTION):
                raise InputError(
                    f"{first.source} and {other.source} differ in '{dotted(key)}'. Train on "
                    "datasets of one task."
                )
    with_spaces = (one for one in summaries if one.metadata.action_space is not None)
    return replace(
        first,
        source=", ".join(one.source for one in summaries),
        metadata=next(with_spaces, first).metadata,
        steps=sum(one.steps for one in summaries),
        transitions=sum(one.transitions for one in summaries),
        episodes=Episodes.joined([one.episodes for one in summaries]),
        fields={key: fields[key] for key in first.fields if key in fields},
        sample=reduce(Sample.joined, (one.sample for one in summaries)),
        problems=[problem for one in summaries for problem in one.problems],
        label_counts={
            name: sum((one.label_counts[name] for one in others), counts)
            for name, counts in first.label_counts.items()
            if all(len(one.label_counts.get(name, ())) == len(counts) for one in others)
        },
    )


def shapes_agree(first: tuple[int, ...], second: tuple[int, ...] | None) -> bool:
    """Return whether two shapes are equal, or both hold a single value."""
    return second is not None and (first == second or math.prod(first) == math.prod(second) == 1)


def is_discrete(summary: Summary, key: Key = ACTION) -> bool:
    """Return whether a field of the action holds choices, by its space or else its values."""
    if (space := summary.metadata.action_space) is not None:
        return not isinstance(leaf_spaces(space, ACTION).get(key), spaces.Box | None)
    actions = summary.fields.get(key)
    return actions is not None and actions.dtype.kind in "biu" and actions.distinct is not None


def infer_action_space(summary: Summary) -> Space:
    """Return the narrowest space that holds the actions, and every label that they have."""
    fields = summary.fields_under(ACTION)
    if not (fields and all(field.numeric for field in fields.values())):
        raise InputError(f"The actions in {summary.source} are not arrays of numbers.")
    return space_of_leaves({key: _action_leaf(summary, key) for key in fields}, is_sorted=False)


def _action_leaf(summary: Summary, key: Key) -> Space:
    actions = summary.fields[ACTION + key]
    if key and (labels := labels_of(summary.metadata.action_labels, key)):
        return spaces.Discrete(len(labels))
    if actions.dtype.kind not in "biu" or math.prod(actions.shape) != 1:
        low, high = (np.asarray(bound, np.float32) for bound in (actions.low, actions.high))
        return spaces.Box(low, high, actions.shape)

    # Actions may be numbered from 1, but a mask has a flag for each action from 0 on.
    first, last = int(actions.low.min()), int(actions.high.max())
    if any(one[-1:] == ACTION_MASK for one in summary.fields):
        first = min(0, first)
    if last - first + 1 > MOST_DISTINCT:
        raise InputError(
            f"The actions in {summary.source} are whole numbers up to {last}, too many to be "
            "discrete. Pass the env, or store them as floats."
        )
    return spaces.Discrete(last - first + 1, start=first)


def infer_observation_space(summary: Summary) -> Space:
    """Return a space with a Box for each observation field. Only bytes get bounds."""
    fields = summary.fields_under(OBSERVATION)
    return space_of_leaves({key: _box_for(one) for key, one in fields.items()})


def _box_for(values: FieldStatistics) -> Space:
    if values.dtype.hasobject:
        raise InputError(
            "The observations hold text or objects, and the data records no space for them. "
            f"Leave that part out with convert and {argument('drop', 'FIELD')}."
        )
    if values.dtype == np.uint8:
        return spaces.Box(0, 255, values.shape, np.uint8)
    is_wide = values.dtype != BFLOAT16 and not np.can_cast(values.dtype, np.float32)
    return spaces.Box(-np.inf, np.inf, values.shape, np.float64 if is_wide else np.float32)
