"""What a local and a remote buffer share: write transforms, and the ways in and out of a save."""

import copy
import os
from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from types import FunctionType, MethodType
from typing import Any, Self

from rbtool.buffers.altered import ChangeWatch, forget_spaces
from rbtool.buffers.episode_ids import EpisodeIds
from rbtool.buffers.loading import Load, warn_of_missing_code
from rbtool.buffers.sampling import Sampling
from rbtool.buffers.saving import open_saved, saved_parts
from rbtool.buffers.snapshots import Snapshot
from rbtool.buffers.storages.indexing import as_key
from rbtool.data.disk.saved_buffer import SavedBuffer
from rbtool.data.metadata import Metadata
from rbtool.errors import InputError
from rbtool.transforms.base import without_learning
from rbtool.transforms.compose import Compose, Function, OnWrite


class BaseBuffer(Sampling):
    def __init__(
        self,
        batch_size: int | None,
        transform: Function | Sequence[Function] | None,
        write_transform: Function | Sequence[Function] | None,
        prefetch: int | None,
        pin_memory: bool,
    ) -> None:
        super().__init__(batch_size, transform, prefetch, pin_memory)
        if write_transform is not None and len(on_write := Compose(write_transform)):
            self.transform.insert(0, OnWrite(on_write))
        self.metadata = Metadata()
        """The spaces, the environment and the configs that made the rows; saved with them."""
        self._episode_ids = EpisodeIds()
        self._watch = ChangeWatch()

    def __getitem__(self, index: Any) -> Any:
        """Filled rows, or one field of them all, after the transforms."""
        with without_learning():
            if (key := as_key(index)) is None or not len(self.transform):
                return self._get(index)
            rows = self._get(slice(None))
        for name in key:
            rows = rows[name]
        return rows

    def __setitem__(self, index: Any, data: Any) -> None:
        """Replace filled rows. The length and the cursor stay as they are."""
        if as_key(index) is not None:
            raise InputError("Whole rows are assigned, not fields: use buffer[index] = rows.")
        self._set(index, data)

    def state_dict(self) -> dict[str, Any]:
        """A copy of the rows and of every part's state."""
        return self._snapshot().to_state_dict() | {"metadata": self.metadata.to_json()}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Replace the rows and state. If that fails, the buffer is as it was."""
        snapshot = Snapshot.from_state_dict(state_dict)
        metadata = (
            Metadata.from_json(state_dict["metadata"])
            if "metadata" in state_dict
            else self.metadata
        )
        self._warn_of_unused(snapshot.parts)
        self._load_snapshot(snapshot)
        self.metadata = metadata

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
        saved = open_saved(path, allow_pickle)
        self._warn_of_unused(saved_parts(saved))
        self._load_saved(saved, types)

    @Load
    def load(
        cls: Any,
        path: str | os.PathLike[str],
        *,
        types: Iterable[type] = (),
        allow_pickle: bool = False,
        **options: Any,
    ) -> Any:
        """Open a save with the parts and options it had, except for those given in `options`.

        On an instance, this is `loads`.
        """
        saved = open_saved(path, allow_pickle)
        warn_of_missing_code(saved, options)
        return cls._from_saved(saved, types, options)

    def _extend(self, data: Any, write: Callable[[Any], Any]) -> Any:
        """Give reused episode ids new values, run the write transforms, and then call `write`."""
        return self._episode_ids.extend(self, data, lambda rows: self._store(rows, True, write))

    def _last_written(self, count: int) -> Any:
        """The newest rows as they are stored, oldest first. None if their order is unknown."""
        return None

    def _notes(self) -> dict[str, Any]:
        """What `dumps` records in the manifest beside the options and the parts."""
        return {"code": self._code(), "from_command": self._is_from_command}

    def _store(self, data: Any, batched: bool, write: Callable[[Any], Any]) -> Any:
        """Write the transformed data, and record any change to its observations or actions."""
        if not (self.transform.transforms and self.transform.has_inverse):
            return write(data)
        watch = copy.copy(self._watch)  # A write that fails must leave no mark.
        if batched and isinstance(data, list):
            result = write([watch.run(self.transform.inv, item, batched=False) for item in data])
        else:
            result = write(watch.run(self.transform.inv, data, batched))
        self._watch = watch
        forget_spaces(self.metadata, watch.altered)
        return result

    @abstractmethod
    def _get(self, index: Any) -> Any:
        """Rows after the transforms, or a field as it is stored."""

    @abstractmethod
    def _set(self, index: Any, data: Any) -> None: ...

    @abstractmethod
    def _snapshot(self) -> Snapshot: ...

    @abstractmethod
    def _load_snapshot(self, snapshot: Snapshot) -> object: ...

    @abstractmethod
    def _load_saved(self, saved: SavedBuffer, types: Iterable[type]) -> None: ...

    @classmethod
    @abstractmethod
    def _from_saved(
        cls, saved: SavedBuffer, types: Iterable[type], given: Mapping[str, Any]
    ) -> Self: ...


def part_or_default(given: Any, default: type) -> Any:
    """A part, where a class or a function that makes one may stand for it."""
    if given is None:
        return default()
    is_factory = isinstance(given, type | FunctionType | MethodType | partial)
    return given() if is_factory else given
