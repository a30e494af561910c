"""Pickling a storage and its listeners as they all were at one moment.

Pickle asks each object for its state in turn, and another thread may write in between. So a storage
sets its listeners' attributes aside while it holds its lock, for when their turn comes.
"""

import copy
import threading
import weakref
from collections import deque
from typing import Any

import numpy as np
from torch import Tensor


class SetAside:
    """Lasts as long as the pickler that has seen it, and adds nothing to the pickle."""

    def __init__(self, listener: Any) -> None:
        self.listener, self.attributes = listener, listener.copy_attributes()
        _SET_ASIDE[threading.get_ident(), id(listener)] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return list, ()


_SET_ASIDE: "weakref.WeakValueDictionary[tuple[int, int], SetAside]" = weakref.WeakValueDictionary()


def recall(listener: Any) -> dict[str, Any] | None:
    kept = _SET_ASIDE.pop((threading.get_ident(), id(listener)), None)
    return None if kept is None else kept.attributes


def detached(value: Any) -> Any:
    """A copy of a value of the kinds that parts change in place, and any other as it is."""
    if isinstance(value, np.random.Generator):
        return copy.deepcopy(value)
    if type(value) is Tensor:
        return value.detach().clone()
    return copy.copy(value) if isinstance(value, np.ndarray | list | dict | set | deque) else value
