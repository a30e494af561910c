"""A remote buffer on disk, where it is one ordinary saved buffer with its rows in writing order.

`ShardedSave` joins the shards' rows, and `ShardedLoad` deals a save's rows out. Both pass them
through this process a chunk at a time, so no shard needs the folder. `ShardDrain` empties the
shards as it reads them, for a save that grows while they stay small.
"""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from rbtool.buffers.rows import Rows
from rbtool.buffers.samplers.base import flat_numbers
from rbtool.buffers.samplers.passes import PassSampler
from rbtool.buffers.samplers.prioritized import PrioritizedSampler
from rbtool.buffers.saving import encode_parts
from rbtool.buffers.snapshots import (
    Parts,
    Snapshot,
    describe_parts,
    restore,
    warn_of_dropped_priorities,
)
from rbtool.buffers.storages.ring import Ring
from rbtool.buffers.storages.tensor import LazyTensorStorage
from rbtool.data.dataset import rows_per_chunk
from rbtool.data.disk.manifest import Manifest
from rbtool.data.disk.saved_buffer import FolderWriter
from rbtool.data.steps import DONE, EPISODE_ID, Array, Steps, concatenate, count_rows, take_rows
from rbtool.distributed.actors import ShardActors
from rbtool.distributed.shard import RowFormat, ShardContents, by_shard, from_index, interleave
from rbtool.distributed.writer import EpisodeRouter, rows_to_send, shard_of
from rbtool.errors import InputError

_SCATTER = 0x2545F4914F6CDD1D
"""A large odd number, which keeps rows with the same stamp apart by their episode ids."""


class CommitMark(NamedTuple):
    """What a commit holds of the shards, so that the next can add just the new rows."""

    commit: str
    owners: Array
    """The shard of each of its live rows."""
    rings: Mapping[int, Ring]


class ShardedSave:
    """Every shard's contents as of one moment, for one transfer. Writes may go on meanwhile.

    Args:
        pass_began: How many rows each shard had appended when the sampler's pass began.
    """

    def __init__(
        self, shards: ShardActors, name: str, parts: Parts, pass_began: Mapping[int, int]
    ) -> None:
        self._shards, self._name, self._parts, self._pass_began = shards, name, parts, pass_began
        self._contents: dict[int, ShardContents] = shards.ask_all("begin_save", name)
        self._rings = {shard: one.ring for shard, one in self._contents.items()}

    def snapshot(self) -> Snapshot:
        owners = self._newest({shard: ring.length for shard, ring in self._rings.items()})
        return Snapshot(self._describe(owners), concatenate(list(self._chunks(owners)) or [{}]))

    def commit(
        self,
        folder: FolderWriter,
        mark: CommitMark | None,
        buffer_options: Mapping[str, Any],
        notes: Mapping[str, Any],
        **commit_options: Any,
    ) -> tuple[Manifest, CommitMark]:
        """Make the folder hold these contents. If it has the marked commit, only add to that."""
        onto, kept = self._commit_to_add_to(folder, mark)
        saved = np.bincount(kept, minlength=len(self._shards))
        new = self._newest({k: ring.length - int(saved[k]) for k, ring in self._rings.items()})
        owners = np.concatenate([kept, new])
        described = self._describe(owners)
        state = described["storage"]["state"]
        buffer, arrays = encode_parts(described, buffer_options)
        manifest = folder.commit(
            self._chunks(new),
            onto=onto,
            keep_last=len(owners),
            episodic=state["episodic"],
            next_episode_id=state["next_episode_id"],
            buffer={**buffer, **notes, "num_shards": len(self._shards)},
            arrays=arrays,
            framing=self._parts["storage"].framing,
            **commit_options,
        )
        return manifest, CommitMark(manifest.commit, owners, self._rings)

    def _commit_to_add_to(
        self, folder: FolderWriter, mark: CommitMark | None
    ) -> tuple[Manifest | None, Array]:
        """Return the commit that can be added to, if any, and the shards of its rows that stay."""
        last, rings = folder.last_commit(), self._rings
        anew = None, _owners([], self._shards)
        if not (mark and last and mark.commit == last.commit and mark.rings.keys() == rings.keys()):
            return anew
        if any(ring.revision != mark.rings[shard].revision for shard, ring in rings.items()):
            return anew
        staying = np.zeros(len(self._shards), np.int64)
        for shard, ring in rings.items():
            staying[shard] = max(0, ring.length - (ring.appended - mark.rings[shard].appended))
        kept = mark.owners[len(mark.owners) - int(staying.sum()) :]
        # A save's live rows are one range, and each full shard drops rows at its own pace.
        is_one_range = np.array_equal(np.bincount(kept, minlength=len(staying)), staying)
        is_worthwhile = last.live.stop - len(kept) <= sum(ring.length for ring in rings.values())
        fits = last.is_framed_as(self._parts["storage"].framing) and folder.can_add_to(last)
        return (last, kept) if is_one_range and is_worthwhile and fits else anew

    def _newest(self, counts: Mapping[int, int]) -> Array:
        """Put this many of each shard's newest rows in order, and return the shard of each."""
        arguments = {shard: (self._name, count) for shard, count in counts.items()}
        stamps = self._shards.ask_or_restart("newest_stamps", arguments)
        owners = _owners(list(counts), self._shards).repeat(list(counts.values()))
        return owners[_writing_order(stamps.values())]

    def _chunks(self, owners: Array) -> Iterator[Steps]:
        """Yield the rows that `_newest` has put in order."""
        size = rows_per_chunk(max(one.status.row_bytes for one in self._contents.values()))
        counts = np.bincount(owners, minlength=len(self._shards))
        cursors = {shard: ring.appended - int(counts[shard]) for shard, ring in self._rings.items()}
        for start in range(0, len(owners), size):
            places, arguments = by_shard(owners[start : start + size]), {}
            for shard, own in places.items():
                arguments[shard] = self._name, cursors[shard], cursors[shard] + len(own)
                cursors[shard] += len(own)
            parts = self._shards.ask_or_restart("save_rows", arguments)
            yield interleave(list(parts.values()), np.concatenate(list(places.values())))

    def _describe(self, owners: Array) -> dict[str, dict[str, Any]]:
        """Describe the parts as those of one buffer that has row n in slot n."""
        contents, described = self._contents.values(), describe_parts(self._parts)
        tree = next((one.tree for one in contents if one.tree), None)
        described["storage"]["state"] |= {
            "tree": tree and tree.to_json(),
            "episodic": all(one.episodic for one in contents),
            "needs_ids": any(one.needs_ids for one in contents),
            "appended": len(owners),
            "next_episode_id": max(one.status.next_episode_id for one in contents),
        }
        state = described["sampler"]["state"]
        if "highest" in state:
            state["highest"] = max(one.highest for one in contents)
            state["rows.priority"] = np.zeros(len(owners))
            for shard, one in self._contents.items():
                state["rows.priority"][owners == shard] = one.priorities
        for entry in [name for name in state if name.startswith("slots.")]:
            state[entry] = self._rows_in_save(state[entry], owners, "pass_began" in state)
        if "pass_began" in state:
            state["pass_began"] = len(owners)
        return described

    def _rows_in_save(self, index: Array, owners: Array, only_before_pass: bool) -> Array:
        """Return where the indexed rows are in the save, and leave out those that are gone."""
        shards, slots = from_index(index, len(self._shards))
        found = np.full(len(index), -1)
        for shard, own in by_shard(shards).items():
            if (ring := self._rings.get(shard)) is not None:
                numbers = ring.numbers(slots[own])
                limit = self._pass_began.get(shard, 0) if only_before_pass else ring.appended
                is_there = (slots[own] < ring.length) & (numbers < limit)
                ages = numbers[is_there] - (ring.appended - ring.length)
                found[own[is_there]] = np.flatnonzero(owners == shard)[ages]
        return found[found >= 0]


class ShardedLoad:
    """Deals a snapshot's rows out to the shards, which keep their old rows until all have arrived.

    Attributes:
        owners: The shard that each saved row went to.
        rings: Each shard's ring after the load.
        router: The router that dealt the rows, whose turn the next write goes on from.
    """

    def __init__(
        self, shards: ShardActors, sampler: Any, snapshot: Snapshot, types: Iterable[type]
    ) -> None:
        self._shards, self._sampler = shards, sampler
        self._saved = dict(snapshot.parts.get("storage", {}).get("state", {}))
        self._saved_sampler = snapshot.parts.get("sampler", {}).get("state", {})
        if snapshot.columns and not self._saved.get("regular", True):
            raise InputError(
                "The saved rows differ in shape, which only a list storage can hold, and that "
                "cannot be sharded. Load them with ReplayBuffer.load."
            )
        self._source = source = LazyTensorStorage()  # It borrows the rows, and copies none.
        restore({"storage": source}, snapshot, types)
        self._form = RowFormat(source.tree, source.columns.layout) if source.tree else None
        self._first_number = self._saved.get("appended", len(source)) - len(source)
        self._first_slot = self._first_number % (self._saved.get("max_size") or len(source) or 1)

    def run(self, manifest: Manifest | None) -> None:
        """Replace the shards' rows, and give the sampler the rest of the saved pass."""
        saved, count = self._saved, len(self._source)
        saved.pop("write_ids", None)  # The shards give the rows new ones.
        if manifest is not None:
            saved["episodic"] = manifest.episodic and saved.get("episodic", True)
            saved["next_episode_id"] = max(
                manifest.next_episode_id, saved.get("next_episode_id", 0)
            )
        warn_of_dropped_priorities(self._sampler, self._saved_sampler)
        has_pass = count and isinstance(self._sampler, PassSampler)
        pending = self._rest_of_pass() if has_pass else np.zeros(0, np.int64)
        index = self._shards.run_transfer(lambda name: self._deal(name, len(pending) > 0))
        if (held := sum(ring.length for ring in self.rings.values())) < count:
            warnings.warn(
                f"The shards hold {held:,} of the {count:,} rows, since each has its own share of "
                "max_size. Raise that, or leave it out, to hold them all.",
                stacklevel=4,
            )
        elif len(pending):
            self._sampler.pending = index[pending]

    def _deal(self, name: str, with_index: bool) -> Array:
        """Deal the saved rows to the shards. With `with_index`, return each row's new index."""
        shards, count, lost = self._shards, len(self._source), self._shards.lost
        shards.ask_or_restart("begin_load", dict.fromkeys(shards.survivors(), (name,)))
        state = self._saved_sampler if isinstance(self._sampler, PrioritizedSampler) else {}
        by_slot, highest = state.get("rows.priority"), state.get("highest", 0.0)
        self.router, self.owners = EpisodeRouter(self._sampler), _owners(np.zeros(count), shards)
        index = np.zeros(count if with_index else 0, np.int64)
        start = 0
        for chunk in self._source.chunks():
            rows = Rows(chunk, count_rows(chunk))
            # As stamps, the rows' numbers put them ahead of any later write.
            numbers, start = np.arange(start, start + rows.count), start + rows.count
            self.owners[numbers] = shard_of(self.router.number(chunk)[0], len(shards), lost)
            places, arguments = by_shard(self.owners[numbers]), {}
            for shard, own in places.items():
                saved_slots = (self._first_slot + numbers[own]) % count
                priorities = None if by_slot is None else by_slot[saved_slots]
                sent = rows_to_send(rows, own)
                arguments[shard] = name, self._form, sent, numbers[own], priorities
            for shard, (written, top) in shards.ask_or_restart("load_rows", arguments).items():
                highest = max(highest, top) if by_slot is None else highest
                if with_index:
                    index[numbers[places[shard]]] = written
        self.rings: dict[int, Ring] = shards.ask_all(
            "finish_load", name, self._form, highest, self._saved
        )
        return index

    def _rest_of_pass(self) -> Array:
        """Return the saved rows that the saved pass had yet to give."""
        entry = self._sampler.entry
        slots = flat_numbers(self._saved_sampler.get(entry, np.zeros(0, np.int64)), "iu", entry)
        rows = (slots.astype(np.int64) - self._first_slot) % len(self._source)
        # A row that took an episode's slot after the pass began belongs to another episode.
        return rows[self._first_number + rows < self._saved_sampler.get("pass_began", np.inf)]


class ShardDrain:
    """Takes all rows out of the shards, again and again. They must have a collector's ids."""

    def __init__(self, shards: ShardActors, reserve_ids: Callable[[int], int]) -> None:
        self._shards, self._reserve_ids = shards, reserve_ids
        self._new_ids: dict[tuple[int, int], int] = {}
        self._last_marks: dict[int, Array] = {}

    def waiting_bytes(self) -> int:
        """Return how much `take` would now bring into this process."""
        statuses = self._shards.ask_all("status").values()
        return sum(status.length * status.row_bytes for status in statuses)

    def take(self) -> Steps:
        """Empty the shards, and return their rows oldest first."""
        drained = {k: reply for k, reply in self._shards.ask_all("drain").items() if reply}
        if not drained:
            return {}
        for shard, (steps, stamps) in drained.items():
            self._last_marks[shard] = stamps + steps[EPISODE_ID] * _SCATTER
        parts = [self._mend_moved_episodes(shard, *reply) for shard, reply in drained.items()]
        order = _writing_order(stamps for _, stamps in parts)
        return take_rows(concatenate([steps for steps, _ in parts]), order)

    def _mend_moved_episodes(self, shard: int, steps: Steps, stamps: Array) -> tuple[Steps, Array]:
        """Keep the episodes that came here from a lost shard from having repeats or gaps."""
        has_moved = steps[EPISODE_ID] % len(self._shards) != shard
        if not has_moved.any():
            return steps, stamps
        # That shard may have given up a write's rows, and died before it could tell the writer.
        marks = self._last_marks[shard]
        elsewhere = [one for k, one in self._last_marks.items() if k != shard]
        is_new = ~(has_moved & np.isin(marks, np.concatenate([marks[:0], *elsewhere])))
        steps, has_moved = take_rows(steps, is_new), has_moved[is_new]
        # Steps between an episode's saved start and these may be gone, so these start another.
        old_ids, places = np.unique(steps[EPISODE_ID][has_moved], return_inverse=True)
        names = [(shard, old) for old in old_ids.tolist()]
        unseen = [name for name in names if name not in self._new_ids]
        first = self._reserve_ids(len(unseen))
        self._new_ids |= {name: first + number for number, name in enumerate(unseen)}
        steps[EPISODE_ID][has_moved] = np.array([self._new_ids[name] for name in names])[places]
        for ended in np.unique(places[steps[DONE].reshape(-1)[has_moved]]):
            del self._new_ids[names[ended]]
        return steps, stamps[is_new]


def _owners(numbers: Any, shards: ShardActors) -> Array:
    """Return shards' numbers in the smallest dtype, since there may be one for every row."""
    return np.array(numbers, np.min_scalar_type(len(shards)))


def _writing_order(stamps: Iterable[Array]) -> Array:
    """Return the order of several shards' rows by their stamps, in which each keeps its own."""
    # Writers' clocks differ, and their writes may overtake one another.
    return np.argsort(np.concatenate([np.maximum.accumulate(one) for one in stamps]), kind="stable")
