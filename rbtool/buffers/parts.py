"""What storages, writers and samplers have in common: options, state, and hearing of writes."""

import copy
import inspect
import os
import threading
import weakref
from abc import ABC
from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

import numpy as np
from torch import Tensor

from rbtool.buffers.rows import Rows
from rbtool.buffers.saving import dump_parts, open_saved, restore_saved
from rbtool.data.steps import Array, Key
from rbtool.errors import InputError


class BufferPart(ABC):
    """A storage, a writer or a sampler.

    A part's whole state is its `state_dict`, which holds named tensors and plain values. An entry
    named "rows.*" has one value for each slot, and follows its row when saved rows load into other
    slots. An entry named "slots.*" refers to slots, and is left out in that case.
    """

    role: ClassVar[str]

    def options(self) -> dict[str, Any]:
        """Return the constructor's arguments, from the attributes that have their names."""
        names = inspect.signature(type(self)).parameters
        return {name: self.__dict__[name] for name in names if name in self.__dict__}

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:  # noqa: B027
        """Take the entries that this part knows. Any of them may be absent."""

    def dumps(
        self, path: str | os.PathLike[str], *, allow_pickle: bool = False, overwrite: bool = False
    ) -> None:
        """Save this part alone, to a folder."""
        dump_parts({self.role: self}, path, allow_pickle=allow_pickle, overwrite=overwrite)

    def loads(
        self,
        path: str | os.PathLike[str],
        *,
        types: Iterable[type] = (),
        allow_pickle: bool = False,
    ) -> None:
        """Load this part from its own save, or from that of a whole buffer."""
        restore_saved({self.role: self}, open_saved(path, allow_pickle), types)

    def __repr__(self) -> str:
        options = ", ".join(f"{name}={value!r}" for name, value in self.options().items())
        return f"{type(self).__name__}({options})"


class StorageListener(BufferPart):
    """A writer or a sampler. Its storage tells it of every write, whichever buffer makes it."""

    storage: Any = None
    exclusive: ClassVar[bool] = False
    """Whether it must stay with its first storage, because moving on would lose its state."""
    shareable: ClassVar[bool] = False
    """Whether it can serve a shared storage, although other processes' writes never reach it."""
    _derived: ClassVar[tuple[str, ...]] = ()
    """The attributes that copies leave out, because they are built again when they are None."""

    def register_storage(self, storage: Any) -> None:
        """Serve this storage from now on."""
        with storage.lock:
            if self.storage is storage:
                return
            if self.storage is not None and self.exclusive:
                raise InputError(
                    f"This {type(self).__name__} already serves another storage. Make a new one."
                )
            storage.subscribe(self)
            if self.storage is not None:
                self.storage.unsubscribe(self)
                self.on_reset()
            self.storage = storage

    def optional_fields(self) -> dict[Key, float]:
        """Return the fields that a write may add or omit, each with the value for an omission."""
        return {}

    def check_write(self, rows: Rows) -> None:
        """Raise to refuse rows, before the storage has changed."""

    def on_write(self, slots: Array, rows: Rows) -> None:
        """Follow a write that has put the rows in these slots."""

    def on_reset(self) -> None:
        """Forget the rows, because the storage was emptied, loaded or exchanged."""

    def copy_attributes(self) -> dict[str, Any]:
        """Return the attributes as they are now, safe from later writes and draws."""
        return {
            name: None if name in self._derived else _detached(value)
            for name, value in vars(self).items()
        }

    def __getstate__(self) -> dict[str, Any]:
        frozen = _FROZEN.pop((threading.get_ident(), id(self)), None)
        return self.copy_attributes() if frozen is None else frozen.attributes

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        if self.storage is not None:
            self.storage.subscribe(self)


class FrozenListener:
    """A listener's attributes as they were at the moment when its storage was pickled.

    Pickle asks each object for its state in turn, and another thread may write in between. So a
    storage freezes its listeners while it holds its lock, and each gives that state when its turn
    comes. This object lives as long as the pickler does, and adds nothing to the pickle.
    """

    def __init__(self, listener: StorageListener) -> None:
        self.listener, self.attributes = listener, listener.copy_attributes()
        _FROZEN[threading.get_ident(), id(listener)] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return list, ()


_FROZEN = weakref.WeakValueDictionary[tuple[int, int], FrozenListener]()


def _detached(value: Any) -> Any:
    """Copy a value if it is of a kind that parts change in place."""
    if isinstance(value, np.random.Generator):
        return copy.deepcopy(value)
    if type(value) is Tensor:
        return value.detach().clone()
    return copy.copy(value) if isinstance(value, np.ndarray | list | dict | set | deque) else value
