"""What storages, writers and samplers have in common: options, state, and hearing of writes."""

import inspect
import os
from abc import ABC
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from rbtool.buffers.pickling import detached, recall
from rbtool.buffers.rows import Rows
from rbtool.buffers.saving import dump_parts, load_parts
from rbtool.data.steps import Array, Key
from rbtool.errors import InputError

if TYPE_CHECKING:
    from rbtool.buffers.storages.base import Storage


class Part(ABC):
    """A part's whole state is its `state_dict`: named tensors and plain values.

    An entry named "rows.*" has one value per slot, and follows its row when saved rows load into
    other slots. One named "slots.*" refers to slots, and is left out in that case.
    """

    role: ClassVar[str]

    def options(self) -> dict[str, Any]:
        """The constructor's arguments, which parts keep in attributes of the same names."""
        names = inspect.signature(type(self)).parameters
        return {name: self.__dict__[name] for name in names if name in self.__dict__}

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:  # noqa: B027
        """Take the entries that this part knows; any of them may be absent."""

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
        load_parts({self.role: self}, path, types=types, allow_pickle=allow_pickle)

    def __repr__(self) -> str:
        options = ", ".join(f"{name}={value!r}" for name, value in self.options().items())
        return f"{type(self).__name__}({options})"


class Listener(Part):
    """A part that serves one storage, which tells it of every write, whoever makes it."""

    storage: "Storage | None" = None
    exclusive: ClassVar[bool] = False
    """Whether moving on to another storage would lose state."""
    shareable: ClassVar[bool] = False
    """Whether it works without hearing of other processes' writes."""
    _derived: ClassVar[tuple[str, ...]] = ()
    """The attributes that follow from the rest, and are built again when they are None."""

    def register_storage(self, storage: "Storage") -> None:
        with storage.lock:
            if self.storage is storage:
                return
            if self.storage is not None and self.exclusive:
                raise InputError(
                    f"This {type(self).__name__} already serves another storage. Make a new one."
                )
            storage.subscribe(self)
            if self.storage is not None:
                self.storage.listeners.remove(self)
                self.on_reset()
            self.storage = storage

    def optional_fields(self) -> dict[Key, float]:
        """Fields that a write may add or omit, each with the value to store where it is omitted."""
        return {}

    def check_write(self, rows: Rows) -> None:
        """Raise to refuse rows. The storage is still unchanged."""

    def on_write(self, slots: Array, rows: Rows) -> None:
        """The rows are now in these slots."""

    def on_reset(self) -> None:
        """The storage has been emptied or loaded, or is another one."""

    def copy_attributes(self) -> dict[str, Any]:
        """The attributes as they are now, which later writes and draws leave alone."""
        return {
            name: None if name in self._derived else detached(value)
            for name, value in vars(self).items()
        }

    def __getstate__(self) -> dict[str, Any]:
        return recall(self) or self.copy_attributes()

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        if self.storage is not None:
            self.storage.subscribe(self)
