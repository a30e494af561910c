"""Several datasets taken as one."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

from rbtool.analysis.episodes import Episodes
from rbtool.analysis.sample import Sample
from rbtool.analysis.summary import Summary
from rbtool.data.steps import ACTION, OBSERVATION, dotted
from rbtool.errors import InputError


def pooled(summaries: Sequence[Summary]) -> Summary:
    """With the fields that all have alike, and the metadata of the first that records spaces."""
    first, *others = summaries
    fields = dict(first.fields)
    for other in others:
        for key in first.fields.keys() | other.fields.keys():
            ours, theirs = fields.pop(key, None), other.fields.get(key)
            if ours and theirs and _one_shape(ours.shape, theirs.shape):
                fields[key] = ours.merged(theirs)
            elif key[:1] in (OBSERVATION, ACTION):
                raise InputError(
                    f"{first.source} and {other.source} differ in '{dotted(key)}'. Train on "
                    "datasets of one task."
                )
    described = (one for one in summaries if one.metadata.action_space is not None)
    return replace(
        first,
        source=", ".join(one.source for one in summaries),
        metadata=next(described, first).metadata,
        steps=sum(one.steps for one in summaries),
        transitions=sum(one.transitions for one in summaries),
        episodes=Episodes.joined([one.episodes for one in summaries]),
        fields={key: fields[key] for key in first.fields if key in fields},
        sample=reduce(Sample.joined, (one.sample for one in summaries)),
        problems=[problem for one in summaries for problem in one.problems],
    )


def _one_shape(first: tuple[int, ...], second: tuple[int, ...]) -> bool:
    return first == second or math.prod(first) == math.prod(second) == 1
