"""The replay buffer: a storage, a writer and a sampler, working as one."""

import copy
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

from torch import Tensor

from rbtool.buffers.registry import rebuild
from rbtool.buffers.samplers.base import Sampler, draw_seed
from rbtool.buffers.samplers.random import RandomSampler
from rbtool.buffers.samples import annotate
from rbtool.buffers.saving import dump_parts, open_saved, restore_saved, saved_parts
from rbtool.buffers.snapshots import Snapshot, restore
from rbtool.buffers.storages.base import Storage
from rbtool.buffers.storages.indexing import as_key, as_slots
from rbtool.buffers.storages.tensor import LazyTensorStorage
from rbtool.buffers.writers.base import Writer
from rbtool.buffers.writers.round_robin import RoundRobinWriter
from rbtool.data import values
from rbtool.data.disk.reader import SavedBuffer
from rbtool.data.episodes import id_after
from rbtool.data.metadata import Metadata
from rbtool.data.steps import EPISODE_ID
from rbtool.errors import InputError, require_count


class ReplayBuffer:
    """Stores items and samples batches of them. Writes are copies, and so are samples.

    Args:
        storage: Holds the rows.
        writer: Picks where a row goes; by default over the oldest.
        sampler: Picks which rows come out; by default uniformly.
        batch_size: The size of a sample, where `sample` is given none.
        seed: Seeds the sampler. With None it is drawn from torch's generator.
    """

    def __init__(
        self,
        *,
        storage: Storage | None = None,
        writer: Writer | None = None,
        sampler: Sampler | None = None,
        batch_size: int | None = None,
        seed: int | None = None,
    ) -> None:
        self.storage = LazyTensorStorage() if storage is None else storage
        self.writer = RoundRobinWriter() if writer is None else writer
        self.sampler = RandomSampler() if sampler is None else sampler
        _check_parts(self.storage, self.writer, self.sampler)
        if batch_size is not None:
            require_count("batch_size", batch_size)
        self.batch_size = batch_size and int(batch_size)
        self.metadata = Metadata()
        """The spaces, the environment and the configs that made the rows; saved with them."""
        self._next_episode_id = 0
        self._ids_seen: tuple[object, int] = (None, 0)
        self.writer.register_storage(self.storage)
        if hasattr(self.sampler, "register_storage"):
            self.sampler.register_storage(self.storage)
        self.set_seed(draw_seed() if seed is None else seed)

    def __len__(self) -> int:
        return len(self.storage)

    def __repr__(self) -> str:
        parts = ", ".join(f"{role}={part!r}" for role, part in self.parts.items())
        return f"{type(self).__name__}({parts}, batch_size={self.batch_size})"

    def add(self, item: Any) -> int:
        """Write one item, and return its index."""
        return self.writer.add(item)

    def extend(self, batch: Any) -> Tensor:
        """Write a list of items, or a batch along its first dimension. Returns their indices."""
        return self.writer.extend(batch)

    def sample(self, batch_size: int | None = None, return_info: bool = False) -> Any:
        """A batch of the kind that was written, or with `return_info` a pair of it and a dict."""
        batch_size = self.batch_size if batch_size is None else batch_size
        if batch_size is None:
            raise InputError("No batch size: pass batch_size to ReplayBuffer or to sample.")
        with self.storage.lock:
            index, info = self.sampler.sample(self.storage, batch_size)
            batch = self.storage.get(index)
        info = {"index": index, **info}
        annotate(batch, info)
        return (batch, info) if return_info else batch

    def __iter__(self) -> Iterator[Any]:
        while True:
            yield self.sample()

    def __getitem__(self, index: Any) -> Any:
        return self.storage[index]

    def __setitem__(self, index: Any, data: Any) -> None:
        if as_key(index) is not None:
            raise InputError("Whole rows are assigned, not fields: use buffer[index] = rows.")
        with self.storage.lock:
            self.storage[as_slots(index, len(self))] = data

    def empty(self) -> None:
        """Drop all rows, and reset every part."""
        self.storage.empty()

    def set_seed(self, seed: int) -> None:
        require_count("seed", seed, minimum=0)
        if hasattr(self.sampler, "set_seed"):
            self.sampler.set_seed(int(seed))

    def new_episode_ids(self, count: int, at_least: int = 0) -> int:
        """Reserve `count` consecutive ids that no row has, and return the first."""
        with self.storage.lock:
            ring = self.storage.ring
            revision, appended = self._ids_seen
            unseen = ring.appended - appended if revision is ring.revision else ring.length
            ids = self.storage.field(EPISODE_ID, ring.slots_by_age(max(0, ring.length - unseen)))
            first = max(self._next_episode_id, id_after(ids), at_least)
            self._next_episode_id, self._ids_seen = first + count, (ring.revision, ring.appended)
            return first

    @property
    def parts(self) -> dict[str, Any]:
        return {"storage": self.storage, "writer": self.writer, "sampler": self.sampler}

    def options(self) -> dict[str, Any]:
        """The constructor's arguments that are saved with the buffer."""
        return {"batch_size": self.batch_size}

    def state_dict(self) -> dict[str, Any]:
        """A copy of the rows and of every part's state."""
        return Snapshot.take(self.parts).to_state_dict() | {"metadata": self.metadata.to_json()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        restore(self.parts, Snapshot.from_state_dict(state))
        if "metadata" in state:
            self.metadata = Metadata.from_json(state["metadata"])

    def dumps(self, path: str | os.PathLike[str], *, allow_pickle: bool = False) -> None:
        """Save to a folder. A save that fails or is killed leaves the previous one whole."""
        dump_parts(
            self.parts,
            path,
            metadata=self.metadata,
            buffer_options=self.options(),
            allow_pickle=allow_pickle,
        )

    def loads(
        self,
        path: str | os.PathLike[str],
        *,
        types: Iterable[type] = (),
        allow_pickle: bool = False,
    ) -> None:
        """Replace the rows and state with a save's. The parts may differ from those saved.

        Args:
            types: The tensorclasses and named tuples that the rows come back as.
            allow_pickle: Load pickled objects, which can run any code.
        """
        self._load_saved(open_saved(path, allow_pickle), types)

    def _load_saved(self, saved: SavedBuffer, types: Iterable[type] = ()) -> None:
        restore_saved(self.parts, saved, types)
        self.metadata = copy.deepcopy(saved.metadata)
        self._next_episode_id = max(self._next_episode_id, saved.manifest.next_episode_id)
        self._ids_seen = (self.storage.ring.revision, self.storage.ring.appended)

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        *,
        types: Iterable[type] = (),
        allow_pickle: bool = False,
        **options: Any,
    ) -> Self:
        """Open a save with the parts and options it had, except for those given in `options`."""
        saved = open_saved(path, allow_pickle)
        options = values.from_json(saved.manifest.buffer.get("options", {})) | options
        for role, part in saved_parts(saved).items():
            if options.get(role) is None:
                options[role] = rebuild(role, part)
        buffer = cls(**options)
        buffer._load_saved(saved, types)
        if options.get("seed") is not None:
            buffer.set_seed(options["seed"])
        return buffer


def _check_parts(storage: Any, writer: Any, sampler: Any) -> None:
    if not isinstance(storage, Storage):
        raise InputError(
            f"storage must be an instance of a subclass of rbtool.Storage, not {storage!r}."
        )
    needs = {
        "writer": (writer, ("register_storage", "add", "extend")),
        "sampler": (sampler, ("sample",)),
    }
    for role, (part, methods) in needs.items():
        if isinstance(part, type) or not all(hasattr(part, method) for method in methods):
            raise InputError(f"{role} must be an object with {', '.join(methods)}, not {part!r}.")
