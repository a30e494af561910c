"""The shards' rows as one ordinary save, in the order in which they were written.

The rows pass through the saving process a chunk at a time, so only it needs the folder.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from rbtool.buffers.saving import encode_parts
from rbtool.buffers.snapshots import Parts, Snapshot, describe_parts
from rbtool.buffers.storages.ring import Ring
from rbtool.data.dataset import rows_per_chunk
from rbtool.data.disk.manifest import Manifest
from rbtool.data.disk.saved_buffer import FolderWriter
from rbtool.data.metadata import Metadata
from rbtool.data.steps import Array, Steps, concatenate, count_rows, take_rows
from rbtool.distributed.actors import Shards
from rbtool.distributed.export import Contents
from rbtool.distributed.indices import by_shard, from_index, in_places
from rbtool.distributed.pieces import join_fields
from rbtool.distributed.recipe import Recipe

Result = TypeVar("Result")


@dataclass(frozen=True)
class CommitMark:
    """What a commit holds, so that the next can add just the new rows."""

    commit: str
    owners: Array
    """The shard of each of its live rows."""
    rings: Mapping[int, Ring]


def owners_dtype(num_shards: int) -> np.dtype[Any]:
    return np.min_scalar_type(num_shards)


def merged_order(stamps: list[Array]) -> Array:
    """The order of several shards' rows by their stamps, in which each shard keeps its own."""
    # Writers' clocks differ, and their writes may overtake one another.
    return np.argsort(np.concatenate([np.maximum.accumulate(one) for one in stamps]), kind="stable")


class Gathering:
    """Every shard's contents as of one moment. Writes may go on meanwhile."""

    def __init__(self, shards: Shards, recipe: Recipe, name: str) -> None:
        self._shards, self._recipe, self._name = shards, recipe, name
        self._contents: dict[int, Contents] = shards.ask_all("begin_export", name)
        self._rings = {shard: one.ring for shard, one in self._contents.items()}
        self._unused: dict[int, Steps] = {}

    def snapshot(self, parts: Parts, pass_began: Mapping[int, int]) -> Snapshot:
        owners = self._order({shard: ring.length for shard, ring in self._rings.items()})
        chunks = list(self._chunks(owners))
        return Snapshot(self._describe(parts, owners, pass_began), concatenate(chunks or [{}]))

    def commit(
        self,
        folder: FolderWriter,
        mark: CommitMark | None,
        parts: Parts,
        pass_began: Mapping[int, int],
        *,
        metadata: Metadata,
        buffer_options: Mapping[str, Any],
        notes: Mapping[str, Any],
        allow_pickle: bool,
    ) -> tuple[Manifest, CommitMark]:
        onto, kept = self._to_add_to(folder, mark)
        saved = np.bincount(kept, minlength=len(self._shards))
        new = self._order({k: ring.length - int(saved[k]) for k, ring in self._rings.items()})
        owners = np.concatenate([kept, new])
        described = self._describe(parts, owners, pass_began)
        state = described["storage"]["state"]
        buffer, arrays = encode_parts(described, buffer_options)
        manifest = folder.commit(
            self._chunks(new),
            metadata=metadata,
            onto=onto,
            keep_last=len(owners),
            episodic=state["episodic"],
            next_episode_id=state["next_episode_id"],
            buffer=buffer | dict(notes),
            arrays=arrays,
            allow_pickle=allow_pickle,
            framing=self._recipe.storage.framing,
        )
        return manifest, CommitMark(manifest.commit, owners, self._rings)

    def _to_add_to(
        self, folder: FolderWriter, mark: CommitMark | None
    ) -> tuple[Manifest | None, Array]:
        """The commit that can be added to, if any, and the shards of its rows that stay live."""
        last, rings = folder.last_commit(), self._rings
        anew = None, np.zeros(0, owners_dtype(len(self._shards)))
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
        fits = last.is_framed_as(self._recipe.storage.framing) and folder.can_add_to(last)
        return (last, kept) if is_one_range and is_worthwhile and fits else anew

    def _order(self, counts: Mapping[int, int]) -> Array:
        """The shard of each row, where each gives that many of its newest."""
        arguments = {shard: (self._name, count) for shard, count in counts.items()}
        stamps = self._shards.ask_each("export_last", arguments)
        names = np.array(list(counts), owners_dtype(len(self._shards)))
        return names.repeat(list(counts.values()))[merged_order(list(stamps.values()))]

    def _chunks(self, owners: Array) -> Iterator[Steps]:
        size = rows_per_chunk(max(one.row_bytes for one in self._contents.values()))
        for start in range(0, len(owners), size):
            places = by_shard(owners[start : start + size])
            pieces = [self._take(shard, len(own)) for shard, own in places.items()]
            yield join_fields(pieces, np.concatenate(list(places.values())))

    def _take(self, shard: int, count: int) -> Steps:
        chunks = [self._unused[shard]] if shard in self._unused else []
        while sum(map(count_rows, chunks)) < count:
            chunks.append(self._shards.ask_each("export_chunk", {shard: (self._name,)})[shard])
        rows = concatenate(chunks)
        self._unused[shard] = take_rows(rows, slice(count, None))
        return take_rows(rows, slice(count))

    def _describe(
        self, parts: Parts, owners: Array, pass_began: Mapping[int, int]
    ) -> dict[str, dict[str, Any]]:
        """As the parts of one buffer that has row n in slot n."""
        contents, described = self._contents.values(), describe_parts(parts)
        tree = next((one.tree for one in contents if one.tree), None)
        described["storage"]["state"] |= {
            "tree": tree and tree.to_json(),
            "episodic": all(one.episodic for one in contents),
            "needs_ids": any(one.needs_ids for one in contents),
            "appended": len(owners),
            "next_episode_id": max(one.next_episode_id for one in contents),
        }
        state = described["sampler"]["state"]
        if "highest" in state:
            priorities = [one.priorities for one in contents if one.priorities is not None]
            state["rows.priority"] = in_places(priorities, np.argsort(owners, kind="stable"))
            state["highest"] = max(one.highest for one in contents)
        for entry in [name for name in state if name.startswith("slots.")]:
            began = pass_began if "pass_began" in state else None
            state[entry] = self._saved_rows(state[entry], owners, began)
        if "pass_began" in state:
            state["pass_began"] = len(owners)
        return described

    def _saved_rows(self, index: Array, owners: Array, began: Mapping[int, int] | None) -> Array:
        """Where these rows are in the save, without any that were written after `began`."""
        shards, slots = from_index(index, len(self._shards))
        found = np.full(len(index), -1)
        for shard, own in by_shard(shards).items():
            if (ring := self._rings.get(shard)) is not None:
                numbers = ring.numbers(slots[own])
                is_there = slots[own] < ring.length
                is_there &= numbers < (ring.appended if began is None else began.get(shard, 0))
                ages = numbers[is_there] - (ring.appended - ring.length)
                found[own[is_there]] = np.flatnonzero(owners == shard)[ages]
        return found[found >= 0]


def gather(shards: Shards, recipe: Recipe, use: Callable[[Gathering], Result]) -> Result:
    return shards.run_transfer(lambda name: use(Gathering(shards, recipe, name)))
