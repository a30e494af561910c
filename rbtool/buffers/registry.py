"""The built-in parts by name. Loading a buffer builds these and nothing else."""

from collections.abc import Mapping
from typing import Any

from rbtool.buffers.ensemble_parts import SamplerEnsemble
from rbtool.buffers.samplers.passes import SamplerWithoutReplacement
from rbtool.buffers.samplers.prioritized import PrioritizedSampler
from rbtool.buffers.samplers.random import RandomSampler
from rbtool.buffers.samplers.slices import (
    PrioritizedSliceSampler,
    SliceSampler,
    SliceSamplerWithoutReplacement,
)
from rbtool.buffers.saved_patterns import expect_part_options
from rbtool.buffers.storages.compressed import CompressedStorage
from rbtool.buffers.storages.list import ListStorage
from rbtool.buffers.storages.memmap import LazyMemmapStorage
from rbtool.buffers.storages.tensor import LazyTensorStorage, TensorStorage
from rbtool.buffers.writers.max_value import MaxValueWriter
from rbtool.buffers.writers.round_robin import RoundRobinWriter
from rbtool.data.damage import blaming
from rbtool.errors import InputError, one_line
from rbtool.transforms.compose import Chains

# These names are in saved manifests, so they stay even if a class is renamed.
BUILT_IN: dict[str, Any] = {
    "ListStorage": ListStorage,
    "TensorStorage": TensorStorage,
    "LazyTensorStorage": LazyTensorStorage,
    "LazyMemmapStorage": LazyMemmapStorage,
    "CompressedStorage": CompressedStorage,
    "RoundRobinWriter": RoundRobinWriter,
    "MaxValueWriter": MaxValueWriter,
    "RandomSampler": RandomSampler,
    "SamplerWithoutReplacement": SamplerWithoutReplacement,
    "PrioritizedSampler": PrioritizedSampler,
    "SliceSampler": SliceSampler,
    "SliceSamplerWithoutReplacement": SliceSamplerWithoutReplacement,
    "PrioritizedSliceSampler": PrioritizedSliceSampler,
    "SamplerEnsemble": SamplerEnsemble,
    "Transforms": Chains,
}
NAMES = {cls: name for name, cls in BUILT_IN.items()}
_STORAGE_OPTIONS = ("max_size", "store_once", "compression_level")


def rebuild(role: str, saved: Mapping[str, Any]) -> Any:
    cls, options = BUILT_IN.get(saved["type"]), saved["options"]
    if cls is None or getattr(cls, "role", None) != role:
        raise InputError(
            f"The buffer was saved with the {role} {saved['type']}, which is not built in. "
            f"Pass one to load, as {role}=..."
        )
    with blaming(f"The saved {role}"):
        expect_part_options(role, options)
    if cls is TensorStorage:
        cls = LazyTensorStorage  # The data that it wrapped is not there to wrap again.
    if role == "storage":  # A save has no say in which folder or device it uses.
        options = {name: options[name] for name in options if name in _STORAGE_OPTIONS}
    try:
        return cls(**options)
    except TypeError as error:
        raise InputError(
            f"The saved options of the {role} are not this rbtool's: {one_line(error)}. "
            f"Upgrade rbtool, or pass {role}=..."
        ) from error
