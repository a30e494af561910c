"""Merging datasets into one, with fields dropped or renamed and only the chosen steps kept.

A `MergeSource` is one checked input, `MergedFields` settles the fields and the metadata that the
inputs share, and `MergedSteps` is the result. `selection` says which steps to choose.
"""

import logging
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any, Self

import numpy as np

from rbtool.analysis.episodes import Episodes, walk
from rbtool.analysis.inspection import summarize_with_progress
from rbtool.analysis.summary import Summary, infer_action_space, infer_observation_space
from rbtool.data.dataset import Dataset, rows_per_chunk
from rbtool.data.disk.saved_buffer import FolderWriter, SavedBuffer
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
    Array,
    Key,
    Steps,
    count_rows,
    dotted,
    fields_under,
    is_under,
)
from rbtool.envs.compatibility import describe_mismatch
from rbtool.errors import InputError, nearest
from rbtool.formats.chunks import row_bytes
from rbtool.formats.export import Export
from rbtool.logs.row_arrays import build
from rbtool.progress import Progress
from rbtool.version import __version__
from rbtool.wording import argument, as_typed

logger = logging.getLogger(__name__)

_ESSENTIAL = (OBSERVATION, ACTION, NEXT_OBSERVATION, REWARD, *END_KEYS)


@dataclass(frozen=True)
class MergeSource:
    """A source that has been checked, and whose rows can be read in any order."""

    rows: SavedBuffer
    """The source itself, or a scratch copy of foreign data, so that it is parsed only once."""
    summary: Summary
    order: Array | None
    """The row numbers, episode after episode, or None if the rows are in that order."""

    @classmethod
    def read(cls, dataset: Dataset, scratch: Path, allow_pickle: bool) -> Self:
        if isinstance(dataset, SavedBuffer):
            rows = dataset
            rows.verify()
            if not allow_pickle and any(column.pickled for column in rows.manifest.columns):
                raise InputError(
                    f"{rows.path} holds pickles. If you trust it, pass "
                    f"{argument('allow_pickle', True)}."
                )
        else:
            for damage in dataset.damage() or ():
                raise InputError(damage)
            rows = _copy_to_buffer(dataset, scratch, allow_pickle)
            dataset.require_true_steps()
        if not len(rows):
            raise InputError(f"{dataset.path} holds no steps. Check the path.")
        summary = summarize_with_progress(rows, checksums=False)
        return cls(rows, summary, _episode_order(rows, summary.episodes))

    @property
    def has_episodes(self) -> bool:
        return len(self.summary.episodes.lengths) > 0

    @property
    def lengths(self) -> Array:
        """The episodes' lengths. Where the rows form no episodes, each counts as one."""
        lengths = self.summary.episodes.lengths
        return lengths if self.has_episodes else np.ones(self.summary.steps, np.int64)

    def take(self, positions: Array) -> Steps:
        """Return the rows at these positions in `order`. The positions must rise."""
        rows: Array | slice = positions if self.order is None else self.order[positions]
        if self.order is None and positions[-1] - positions[0] == len(positions) - 1:
            rows = slice(positions[0], positions[-1] + 1)
        return {key: column[rows] for key, column in self.rows.columns.items()}


def _copy_to_buffer(dataset: Dataset, folder: Path, allow_pickle: bool) -> SavedBuffer:
    with FolderWriter(folder) as writer, Progress("Copying", None, "steps") as progress:
        chunks = progress.follow(filter(count_rows, dataset.chunks()), count_rows)
        writer.commit(chunks, metadata=dataset.metadata, allow_pickle=allow_pickle)
    copy = SavedBuffer(folder, allow_pickle=allow_pickle)
    for name in ("path", "format", "metadata", "notes", "episodic"):
        setattr(copy, name, getattr(dataset, name))
    return copy


def _episode_order(rows: SavedBuffer, episodes: Episodes) -> Array | None:
    if (episodes.last_rows - episodes.first_rows + 1 == episodes.lengths).all():
        return None
    order = build(len(rows), lambda block: np.zeros(block.stop - block.start, np.int64))
    offsets = np.cumsum(episodes.lengths) - episodes.lengths
    for chunk in walk(rows):
        assert chunk.links is not None
        positions = offsets[chunk.links.episodes] + chunk.links.positions
        order[positions] = np.arange(chunk.first_row, chunk.first_row + len(chunk))
    return order


class MergedFields:
    """The fields that are written, after merging, dropping and renaming, and their metadata.

    A name stands for a field and all that is under it. A change to an observation is made to its
    successor too.
    """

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
        """Return any source's rows under the new keys, in the dtypes that all sources share."""
        count = count_rows(steps)
        own = {self.new_keys[key]: rows for key, rows in steps.items() if key in self.new_keys}
        converted = {}
        for key, field in self.statistics.items():
            rows = own.get(key, np.zeros(count, bool))
            rows = rows if rows.dtype == field.dtype else as_numbers(rows).astype(field.dtype)
            converted[key] = rows.reshape(count, *field.shape)
        return converted

    def metadata(self) -> Metadata:
        """Merge the sources' metadata, and refuse sources of different tasks."""
        each = [self._surviving_metadata(one) for one in self._summaries]
        merged = Metadata(provenance=[entry for one in each for entry in one.provenance])
        for own, summary in zip(each, self._summaries, strict=True):
            mismatch = describe_mismatch(own, merged) or describe_mismatch(merged, own)
            if differing := own.other_names_than(merged) or (mismatch and "spaces"):
                raise InputError(
                    f"{summary.source} has other {differing} than the sources before it. Merge "
                    "data of one task, or give a schema that makes them agree."
                )
            for name in (
                "observation_space",
                "action_space",
                "env",
                "reference_scores",
                "clock",
                *NAMES,
            ):
                if getattr(merged, name) is None:
                    setattr(merged, name, getattr(own, name))
        if merged.clock and any(
            one.clock and one.clock["zone"] != merged.clock["zone"] for one in each
        ):
            merged.clock = {**merged.clock, "zone": None}  # A policy then takes only local times.
        if any(one.env not in (None, merged.env) for one in each):
            logger.warning("The sources come from different environments, so none is recorded.")
            merged.env = merged.reference_scores = None
        return merged

    def _change(self, root: Key, new_name: str | None) -> None:
        """Rename everything under `root`, or drop it if there is no new name."""
        target = None if new_name is None else tuple(new_name.split("."))
        if target is not None and not all(target):
            raise InputError(
                f"'{new_name}' is no name for a field. Write {_renaming('OLD', 'NEW')}."
            )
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
                lacking = self._summaries[[key in own for own in each].index(False)]
                message = f"{lacking.source} has no '{dotted(key)}', unlike another source"
                if any(is_under(key, root) for root in _ESSENTIAL):
                    raise InputError(
                        f"{message}. Merge data of one kind, or {argument('drop')} that."
                    )
                logger.warning(f"{message}, so that field is left out.")
                continue
            merged[key] = found[0]
            for field in found[1:]:
                merged[key] = _merged_field(key, merged[key], field)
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

    def _surviving_metadata(self, summary: Summary) -> Metadata:
        """Return a source's metadata, without what the changes to its fields make untrue."""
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
                changes |= {"clock": None} if root == OBSERVATION else {}
                changes |= {"env": None, f"{root[0]}_space": _moved_space(space, root, after)}
        return replace(own, **changes)


def find_field(name: str, known: Iterable[Key]) -> Key:
    roots = {dotted(key[:n]): key[:n] for key in known for n in range(1, len(key) + 1)}
    if name not in roots:
        raise InputError(f"The data has no field '{name}'. {nearest(name, roots)}")
    return roots[name]


def _moved_space(space: Space | None, root: Key, moves: Mapping[Key, Key]) -> Space | None:
    leaves = {} if space is None else leaf_spaces(space, root)
    if not moves or not moves.keys() <= leaves.keys():
        return None
    return space_of_leaves(fields_under({new: leaves[old] for old, new in moves.items()}, root))


def _merged_field(key: Key, first: FieldStatistics, second: FieldStatistics) -> FieldStatistics:
    fits = first.shape == second.shape or math.prod(first.shape) == math.prod(second.shape) == 1
    if not fits or not (first.dtype == second.dtype or (first.numeric and second.numeric)):
        raise InputError(
            f"'{dotted(key)}' is {first.dtype} {list(first.shape)} in one source, and "
            f"{second.dtype} {list(second.shape)} in another. Merge data of one kind, or "
            f"{argument('drop')} it."
        )
    return first.merged(second)


class MergedSteps(Dataset):
    """What one target gets: steps `starts` up to `stops` of each episode, with new episode ids.

    Both arrays have a value for each episode of each source, in order.
    """

    format = "memory"

    def __init__(
        self,
        path: Path,
        metadata: Metadata,
        sources: Sequence[MergeSource],
        fields: MergedFields,
        starts: Array,
        stops: Array,
    ) -> None:
        super().__init__(path, metadata)
        self._sources, self._changes, self._starts = sources, fields, starts
        self._counts = stops - starts
        self.lengths = self._counts[self._counts > 0]
        self.episodic = all(source.summary.episodic for source in sources)
        self.compression_level = max(one.rows.manifest.compression_level or 0 for one in sources)
        self.fields = {key: (one.dtype, one.shape) for key, one in fields.statistics.items()}
        if all(source.has_episodes for source in sources):
            self.fields[EPISODE_ID] = np.dtype(np.int64), ()

    def chunks(self) -> Iterator[Steps]:
        with Progress(f"Writing {self.path.name}", int(self.lengths.sum()), "steps") as progress:
            yield from progress.follow(self._gather(), count_rows)

    def as_export(self, format: str) -> Export:
        """Describe the steps for a foreign format's writer, or refuse what no such format holds."""
        first = self._sources[0].summary
        summary = replace(first, fields=self._changes.statistics, metadata=self.metadata)
        for root in (OBSERVATION, ACTION):
            if not summary.fields_under(root):
                raise InputError(
                    f"{format} data needs '{dotted(root)}', and there is none. Name it with "
                    f"{_renaming('FIELD', dotted(root))}."
                )
        if EPISODE_ID not in self.fields or not self.episodic:
            raise InputError(
                f"The rows form no episodes, which {format} data needs. Use "
                f"{argument('to', 'rbtool')}."
            )
        observations, actions = self.metadata.observation_space, self.metadata.action_space
        return Export(
            self,
            self.path,
            self.fields,
            self.lengths,
            infer_observation_space(summary) if observations is None else observations,
            infer_action_space(summary) if actions is None else actions,
        )

    def _gather(self) -> Iterator[Steps]:
        size = rows_per_chunk(sum(row_bytes(*field) for field in self.fields.values()))
        first = next_id = 0
        for source in self._sources:
            lengths = source.lengths
            own = slice(first, first := first + len(lengths))
            used = self._counts[own] > 0
            counts = self._counts[own][used]
            ends = np.cumsum(counts)
            # Adding these turns a step's number in the output into its position in the source.
            shifts = (np.cumsum(lengths) - lengths + self._starts[own])[used] - (ends - counts)
            for start in range(0, int(counts.sum()), size):
                numbers = np.arange(start, min(start + size, ends[-1]))
                episodes = np.searchsorted(ends, numbers, side="right")
                steps = self._changes.convert(source.take(numbers + shifts[episodes]))
                yield (steps | {EPISODE_ID: next_id + episodes}) if source.has_episodes else steps
            next_id += len(counts)


def _renaming(old: str, new: str) -> str:
    return as_typed(f"--rename {old}={new}", f"rename={{{old!r}: {new!r}}}")
