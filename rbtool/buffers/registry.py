"""The built-in parts by name. Loading a buffer builds these and nothing else."""

from collections.abc import Mapping
from typing import Any

from rbtool.buffers.samplers.random import RandomSampler
from rbtool.buffers.storages.memmap import LazyMemmapStorage
from rbtool.buffers.storages.tensor import LazyTensorStorage
from rbtool.buffers.writers.round_robin import RoundRobinWriter
from rbtool.errors import InputError

BUILT_IN: dict[str, Any] = {
    cls.__name__: cls
    for cls in (LazyTensorStorage, LazyMemmapStorage, RoundRobinWriter, RandomSampler)
}


def rebuild(role: str, saved: Mapping[str, Any]) -> Any:
    cls = BUILT_IN.get(saved["type"])
    if cls is None or cls.role != role:
        raise InputError(
            f"The buffer was saved with the {role} {saved['type']}, which is not built in. "
            f"Pass one to load, as {role}=..."
        )
    return cls(**saved["options"])
