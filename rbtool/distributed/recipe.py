"""What each shard's buffer is made of, and which parts cannot be sharded."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from rbtool.buffers.replay_buffer import ReplayBuffer, require_storage
from rbtool.buffers.snapshots import describe_parts, is_built_in
from rbtool.buffers.storages.base import Storage
from rbtool.buffers.tensors import CPU
from rbtool.buffers.writers.base import RoundRobinWriter
from rbtool.errors import InputError


@dataclass(frozen=True)
class Recipe:
    """The parts are patterns, which no row ever enters."""

    make: Callable[..., ReplayBuffer]
    storage: Storage
    writer: Any
    sampler: Any
    options: dict[str, Any]
    num_shards: int

    @property
    def parts(self) -> dict[str, Any]:
        return {"storage": self.storage, "writer": self.writer, "sampler": self.sampler}

    @property
    def only_appends(self) -> bool:
        return type(self.writer) is RoundRobinWriter

    def build(self, shard: int) -> ReplayBuffer:
        """An empty buffer with that shard's share of `max_size`."""
        parts = copy.deepcopy(self.parts)
        if (total := self.storage.max_size) is not None:
            storage, share = parts["storage"], len(range(shard, total, self.num_shards))
            storage.max_size = storage.ring.max_size = share
        return self.make(**parts, **self.options, seed=0)

    def check(self) -> None:
        self._check_storage()
        for role in ("writer", "sampler"):
            part = self.parts[role]
            if not is_built_in(type(part)) or part.role != role:  # type: ignore[arg-type]
                raise InputError(
                    f"The {role} {type(part).__name__} cannot be sharded, since only the built-in "
                    "ones say how to divide their work. Use one of those, or a local buffer."
                )
            if part.storage is not None:
                raise InputError(
                    f"This {type(part).__name__} already serves a storage. Make a new one."
                )
        capacity = getattr(self.sampler, "max_capacity", None)
        if self.num_shards > 1 and capacity and capacity < (self.storage.max_size or math.inf):
            raise InputError(
                f"max_capacity is {capacity:,}, which is less than the shards may hold. Leave it "
                "out, or give the storage that max_size."
            )
        if self.num_shards > 1 and not self.only_appends:
            raise InputError(
                f"{type(self.writer).__name__} would keep each shard's top rows, not the top rows "
                "overall. Use one shard, or the round-robin writer."
            )

    def _check_storage(self) -> None:
        storage, name = self.storage, type(self.storage).__name__
        require_storage(storage)
        if storage.holds_items or not storage.sees_all_changes:
            raise InputError(
                f"A {name} cannot be sharded: each shard allocates its own array for each field. "
                "Use a lazy tensor, memmap or compressed storage."
            )
        if len(storage) or storage.is_shared:
            raise InputError(
                f"This {name} holds rows, and each shard starts with an empty copy. Make a new "
                "one, and write the rows to the remote buffer."
            )
        if storage.device not in (None, CPU):
            raise InputError(
                f"Shards keep their rows on the CPU, not on {storage.device}. Use a storage on "
                "the CPU, and move the samples."
            )
        state = describe_parts({"storage": storage})["storage"]["state"]
        if any(entry.startswith("extra.") for entry in state):
            raise InputError(
                f"{name} has a state_dict of its own, which a save could not join across shards. "
                "Use another storage, or a local buffer."
            )
        if (storage.max_size or self.num_shards) < self.num_shards:
            raise InputError(
                f"max_size is {storage.max_size}, which leaves some of the {self.num_shards} "
                "shards no row. Raise it, or use fewer shards."
            )
