"""Looking into TensorDicts, tensorclasses and nested dicts alike, and building TensorDicts quickly.

This is the only module that uses tensordict's private attributes. Its public methods check every
entry again, and its constructor alone would add about a third to the time of a uniform sample.
pyproject.toml therefore pins tensordict to one minor version.
"""

from collections.abc import Callable, Mapping
from operator import attrgetter
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase, is_tensorclass
from tensordict.utils import is_non_tensor
from torch import Tensor

from rbtool.data.steps import Key

entries: Callable[[TensorDict], dict[str, Any]] = attrgetter("_tensordict")
"""Returns the dict inside a plain TensorDict. Nothing checks what is written to it."""


def is_tensor_collection(data: Any) -> bool:
    """Return whether this is a TensorDict or a tensorclass."""
    if type(data) is TensorDict:  # The general test is slow enough to show in each write.
        return True
    return (isinstance(data, TensorDictBase) or is_tensorclass(data)) and not is_non_tensor(data)


def is_container(value: Any) -> bool:
    """Return whether this holds members by name, as a mapping or a tensorclass does."""
    if type(value) is TensorDict or isinstance(value, dict):
        return True
    if isinstance(value, Tensor) or is_non_tensor(value):
        return False
    return isinstance(value, TensorDictBase | Mapping) or bool(is_tensorclass(value))


def as_mapping(container: Any) -> Any:
    """Return the container itself, or for a tensorclass the TensorDict that holds its fields."""
    return container if isinstance(container, TensorDictBase | Mapping) else container._tensordict


def child(node: Any, name: str) -> Any:
    """Return one member of a container, or None if `node` lacks it or is no container."""
    if type(node) is TensorDict:
        return node._tensordict.get(name)
    return as_mapping(node).get(name, None) if is_container(node) else None


def find(node: Any, key: Key, *, attributes: bool = False) -> Any:
    """Return what nested data holds under `key`, or None.

    With `attributes`, the attributes of an object that is no container count as its keys.
    """
    for name in key:
        is_object = attributes and not is_container(node)
        node = getattr(node, name, None) if is_object else child(node, name)
    return node


def unchecked_tensordict(
    members: dict[str, Any], size: torch.Size, device: torch.device | None
) -> TensorDict:
    """Wrap members that already have this batch size and lie on this device."""
    # This sets what `TensorDict._new_unsafe` would set, in a fraction of its time.
    built = object.__new__(TensorDict)
    built._device, built._tensordict = device, members
    built._batch_size, built._td_dim_names = size, None
    return built


def name_time(batch: Any) -> None:
    """Name the second dimension of a sample of slices "time"."""
    if type(batch) is TensorDict:  # The `names` setter takes ten times as long.
        batch._td_dim_names = [None, "time"] + [None] * (len(batch._batch_size) - 2)
        for member in batch._tensordict.values():
            if type(member) is not Tensor and is_tensor_collection(member):
                name_time(member)
    elif is_tensor_collection(batch):
        batch.names = [None, "time"] + [None] * (batch.ndim - 2)
