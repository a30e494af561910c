"""Which fields `convert` writes, under which names, and the metadata that still holds for them."""

import logging
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from rbtool.analysis.summary import Summary
from rbtool.data.metadata import NAMES, Metadata
from rbtool.data.spaces import Space, leaf_spaces, space_of_leaves
from rbtool.data.statistics import FieldStatistics, as_numbers
from rbtool.data.steps import (
    ACTION,
    END_KEYS,
    EPISODE_ID,
    MISSING,
    NEXT_OBSERVATION,
    OBSERVATION,
    REWARD,
    Key,
    Steps,
    count_rows,
    dotted,
    fields_under,
    is_under,
)
from rbtool.envs.compatibility import describe_mismatch
from rbtool.errors import InputError, nearest
from rbtool.version import __version__

logger = logging.getLogger(__name__)

_ESSENTIAL = (OBSERVATION, ACTION, NEXT_OBSERVATION, REWARD, *END_KEYS)


class Fields:
    """A name stands for the field and all that is under it, in `next` too for an observation's."""

    def __init__(
        self, summaries: Sequence[Summary], drop: Iterable[str], rename: Mapping[str, str]
    ) -> None:
        self._summaries = summaries
        known = list(dict.fromkeys(key for one in summaries for key in one.fields))
        has_new_ids = all(len(one.episodes.lengths) for one in summaries)
        self.new_keys = {key: key for key in known if not (has_new_ids and key == EPISODE_ID)}
        for name, new_name in [*((name, None) for name in drop), *rename.items()]:
            if is_under(EPISODE_ID, root := find_field(name, known)) and has_new_ids:
                raise InputError(f"Episodes need '{dotted(EPISODE_ID)}'. Leave '{name}' as it is.")
            self._change(root, new_name)
        self.statistics = self._merge()

    def convert(self, steps: Steps) -> Steps:
        """Any source's rows, in the common layout."""
        count = count_rows(steps)
        own = {self.new_keys[key]: rows for key, rows in steps.items() if key in self.new_keys}
        converted = {}
        for key, field in self.statistics.items():
            rows = own.get(key, np.zeros(count, bool))
            rows = rows if rows.dtype == field.dtype else as_numbers(rows).astype(field.dtype)
            converted[key] = rows.reshape(count, *field.shape)
        return converted

    def metadata(self) -> Metadata:
        each = [self._follow(one) for one in self._summaries]
        merged = Metadata(provenance=[entry for one in each for entry in one.provenance])
        for own, summary in zip(each, self._summaries, strict=True):
            mismatch = describe_mismatch(own, merged) or describe_mismatch(merged, own)
            if differing := own.other_names_than(merged) or (mismatch and "spaces"):
                raise InputError(
                    f"{summary.source} has other {differing} than the sources before it. Merge "
                    "data of one task, or give a schema that makes them agree."
                )
            for name in ("observation_space", "action_space", "env", "reference_scores", *NAMES):
                if getattr(merged, name) is None:
                    setattr(merged, name, getattr(own, name))
        if any(one.env not in (None, merged.env) for one in each):
            logger.warning("The sources come from different environments, so none is recorded.")
            merged.env = merged.reference_scores = None
        return merged

    def _change(self, root: Key, new_name: str | None) -> None:
        target = None if new_name is None else tuple(new_name.split("."))
        if target is not None and not all(target):
            raise InputError(f"'{new_name}' is no name for a field. Write --rename OLD=NEW.")
        moves = {root: target}
        if is_under(root, OBSERVATION) or (target and is_under(target, OBSERVATION)):
            moves["next", *root] = target and ("next", *target)
        for old, new in moves.items():
            for key in [key for key in self.new_keys if is_under(key, old)]:
                if new is None:
                    del self.new_keys[key]
                else:
                    self.new_keys[key] = new + key[len(old) :]

    def _merge(self) -> dict[Key, FieldStatistics]:
        each = [self._renamed(one) for one in self._summaries]
        merged = {}
        for key in dict.fromkeys(key for own in each for key in own):
            found = [own[key] for own in each if key in own]
            if len(found) < len(each) and key != MISSING:
                lacking = next(
                    s for s, own in zip(self._summaries, each, strict=True) if key not in own
                )
                message = f"{lacking.source} has no '{dotted(key)}', unlike another source"
                if any(is_under(key, root) for root in _ESSENTIAL):
                    raise InputError(f"{message}. Merge data of one kind, or --drop that.")
                logger.warning(f"{message}, so that field is left out.")
                continue
            merged[key] = found[0]
            for field in found[1:]:
                merged[key] = _merged(key, merged[key], field)
        if not merged:
            raise InputError("No field would be left. Drop fewer.")
        return merged

    def _renamed(self, summary: Summary) -> dict[Key, FieldStatistics]:
        kept = [(self.new_keys[k], one) for k, one in summary.fields.items() if k in self.new_keys]
        keys = sorted(key for key, _ in kept)
        for first, second in pairwise(keys):
            if is_under(second, first):
                raise InputError(
                    f"Renaming gives both '{dotted(first)}' and '{dotted(second)}'. Drop one, or "
                    "choose another name."
                )
        return dict(kept)

    def _follow(self, summary: Summary) -> Metadata:
        """The source's metadata, as far as it survives the changes."""
        own = summary.metadata
        entry = {"rbtool": __version__, "converted_from": summary.format}
        changes: dict[str, Any] = {
            "provenance": [*own.provenance, entry | {"source": summary.source}]
        }
        for root, space in ((OBSERVATION, own.observation_space), (ACTION, own.action_space)):
            before = {key: key for key in summary.fields if is_under(key, root)}
            after = {
                old: new
                for old, new in self.new_keys.items()
                if old in summary.fields and is_under(new, root)
            }
            if before != after:
                changes |= {name: None for name in NAMES if name.startswith(root[0])}
                changes |= {"env": None, f"{root[0]}_space": _moved(space, root, after)}
        return replace(own, **changes)


def find_field(name: str, known: Iterable[Key]) -> Key:
    roots = {dotted(key[:n]): key[:n] for key in known for n in range(1, len(key) + 1)}
    if name not in roots:
        raise InputError(f"The data has no field '{name}'. {nearest(name, roots)}")
    return roots[name]


def _moved(space: Space | None, root: Key, moves: Mapping[Key, Key]) -> Space | None:
    leaves = {} if space is None else leaf_spaces(space, root)
    if not moves or not moves.keys() <= leaves.keys():
        return None
    return space_of_leaves(fields_under({new: leaves[old] for old, new in moves.items()}, root))


def _merged(key: Key, first: FieldStatistics, second: FieldStatistics) -> FieldStatistics:
    fits = first.shape == second.shape or math.prod(first.shape) == math.prod(second.shape) == 1
    if not fits or not (first.dtype == second.dtype or (first.numeric and second.numeric)):
        raise InputError(
            f"'{dotted(key)}' is {first.dtype} {list(first.shape)} in one source, and "
            f"{second.dtype} {list(second.shape)} in another. Merge data of one kind, or --drop it."
        )
    return first.merged(second)
