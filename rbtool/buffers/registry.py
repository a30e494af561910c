"""The built-in parts by name. Loading a buffer builds these and nothing else."""

from collections.abc import Mapping
from typing import Any

from rbtool.buffers.samplers.passes import SamplerWithoutReplacement
from rbtool.buffers.samplers.prioritized import PrioritizedSampler
from rbtool.buffers.samplers.random import RandomSampler
from rbtool.buffers.samplers.slices import (
    PrioritizedSliceSampler,
    SliceSampler,
    SliceSamplerWithoutReplacement,
)
from rbtool.buffers.storages.list import ListStorage
from rbtool.buffers.storages.memmap import LazyMemmapStorage
from rbtool.buffers.storages.tensor import LazyTensorStorage
from rbtool.buffers.writers.max_value import MaxValueWriter
from rbtool.buffers.writers.round_robin import RoundRobinWriter
from rbtool.errors import InputError, one_line

# These names are in saved manifests, so they stay even if a class is renamed.
BUILT_IN: dict[str, Any] = {
    "ListStorage": ListStorage,
    "TensorStorage": LazyTensorStorage,  # The data that it wrapped is not there to wrap again.
    "LazyTensorStorage": LazyTensorStorage,
    "LazyMemmapStorage": LazyMemmapStorage,
    "RoundRobinWriter": RoundRobinWriter,
    "MaxValueWriter": MaxValueWriter,
    "RandomSampler": RandomSampler,
    "SamplerWithoutReplacement": SamplerWithoutReplacement,
    "PrioritizedSampler": PrioritizedSampler,
    "SliceSampler": SliceSampler,
    "SliceSamplerWithoutReplacement": SliceSamplerWithoutReplacement,
    "PrioritizedSliceSampler": PrioritizedSliceSampler,
}


def rebuild(role: str, saved: Mapping[str, Any]) -> Any:
    cls, options = BUILT_IN.get(saved["type"]), saved["options"]
    if cls is None or cls.role != role:
        raise InputError(
            f"The buffer was saved with the {role} {saved['type']}, which is not built in. "
            f"Pass one to load, as {role}=..."
        )
    try:
        # A save has no say in which folder or device a storage uses.
        return cls(options["max_size"]) if role == "storage" else cls(**options)
    except (TypeError, KeyError) as error:
        raise InputError(
            f"The saved options of the {role} are not this rbtool's: {one_line(error)}. "
            f"Upgrade rbtool, or pass {role}=..."
        ) from error
