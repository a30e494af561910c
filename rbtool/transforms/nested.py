"""Looking up a key in every kind of nested data."""

from collections.abc import Mapping
from typing import Any

from tensordict import TensorDict, TensorDictBase, is_tensorclass
from tensordict.utils import is_non_tensor
from torch import Tensor

from rbtool.data.steps import Key


def is_container(value: Any) -> bool:
    if type(value) is TensorDict or isinstance(value, dict):
        return True
    if isinstance(value, Tensor) or is_non_tensor(value):
        return False
    return isinstance(value, TensorDictBase | Mapping) or bool(is_tensorclass(value))


def child(node: Any, name: str) -> Any:
    """None where `node` lacks the name, or is no container."""
    if type(node) is TensorDict:
        return node._tensordict.get(name)
    if not is_container(node):
        return None
    return (node if isinstance(node, Mapping | TensorDictBase) else node._tensordict).get(
        name, None
    )


def find(node: Any, key: Key, *, attributes: bool = False) -> Any:
    """What is under `key`, or None. With `attributes`, any object's count as its keys."""
    for name in key:
        plain = attributes and not is_container(node)
        node = getattr(node, name, None) if plain else child(node, name)
    return node
