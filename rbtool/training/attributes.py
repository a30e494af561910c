"""The state of a user's agent that has no `state_dict`: whatever its attributes hold.

A run may go on with other options, such as a lower learning rate, which the saved state must not
undo. So the state also records the plain values that the constructor made. Where it now makes
another, that one wins.
"""

import copy
import logging
import random
from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from rbtool.data.damage import expect
from rbtool.errors import InputError
from rbtool.models.state import argument_names, holds_state, restore, state_of

logger = logging.getLogger(__name__)

_AS_BUILT = "as built"  # No attribute has such a name.
_MOST_ENTRIES = 100_000  # Plain values go into a checkpoint's JSON, whose size is limited.
_GENERATORS = np.random.Generator, np.random.RandomState, random.Random


class Attributes:
    """Saves and restores the attributes of an object, which must just have been constructed."""

    def __init__(self, owner: object) -> None:
        self._owner, self._warned = owner, set[str]()
        self._options = set(argument_names(owner))
        self._as_built = {
            name: copy.deepcopy(_saved(value))
            for name, value in vars(owner).items()
            if _is_plain(value) or _only_steers(value)
        }

    def state_dict(self) -> dict[str, Any]:
        state = {}
        for name, value in vars(self._owner).items():
            if _is_plain(value):
                # An option could hold a secret. It is state only once it moves, as by a decay.
                if name.lstrip("_") not in self._options or self._has_moved(name):
                    state[name] = _saved(value)
            elif _is_array(value) or isinstance(value, _GENERATORS) or holds_state(value):
                state[name] = _saved(value)
            elif name not in self._warned and _hides_state(value):
                self._warned.add(name)
                logger.warning(
                    f"A checkpoint cannot hold {type(self._owner).__name__}.{name}, so a resumed "
                    "run would make it anew. Give it or the agent state_dict and load_state_dict."
                )
        as_built = {name: one for name, one in self._as_built.items() if name in state}
        return state | {_AS_BUILT: as_built}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        for name, saved in state_dict.items():
            if name != _AS_BUILT:
                value = getattr(self._owner, name, None)
                setattr(self._owner, name, _restored(name, value, saved))

    def to_go_on_from(self, saved: Mapping[str, Any], as_new_run: bool) -> dict[str, Any]:
        """Return a saved state, less what would undo the options that are in force now.

        A new run also keeps its own optimisers and schedules, since the old ones had run out.
        """
        before = saved.get(_AS_BUILT, {})
        expect(before, dict[str, Any], "a part of its state")
        return {
            name: _with_changes(value, before.get(name), self._as_built.get(name))
            for name, value in saved.items()
            if not (as_new_run and _only_steers(getattr(self._owner, name, None)))
        }

    def _has_moved(self, name: str) -> bool:
        return bool(_saved(getattr(self._owner, name)) != self._as_built.get(name))


def _is_plain(value: Any) -> bool:
    """Return whether a value is a number, or a collection of nothing else."""
    if isinstance(value, dict):
        keys = [key for key in value if type(key) is not str]
        return _is_plain(keys) and _is_plain(list(value.values()))
    if isinstance(value, deque) or type(value) in (list, tuple):
        is_flat = not any(isinstance(one, deque) for one in value)
        return is_flat and len(value) <= _MOST_ENTRIES and all(map(_is_plain, value))
    return type(value) in (bool, int, float) or isinstance(value, np.number | np.bool_)


def _is_array(value: Any) -> bool:
    return type(value) is np.ndarray and (value.dtype.kind in "bif" or value.dtype == np.uint8)


def _only_steers(value: Any) -> bool:
    """Return whether a value is an optimiser or a schedule, or a collection of nothing else."""
    if isinstance(value, list | tuple | dict) and value:
        return all(map(_only_steers, value.values() if isinstance(value, dict) else value))
    return isinstance(value, Optimizer | LRScheduler)


def _hides_state(value: Any) -> bool:
    """Return whether a value is a user's object with tensors inside, or too long to be saved."""
    if isinstance(value, list | dict | deque):
        return len(value) > _MOST_ENTRIES or (isinstance(value, deque) and holds_state([*value]))
    is_users = not (isinstance(value, type) or type(value).__module__.startswith("rbtool."))
    return is_users and holds_state(dict(getattr(value, "__dict__", {})))


def _saved(value: Any) -> Any:
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state
    if isinstance(value, np.random.RandomState):
        return value.get_state(legacy=False)
    if isinstance(value, random.Random):
        return value.getstate()
    if _is_array(value):
        return torch.from_numpy(value.copy())
    if _is_plain(value):
        return list(value) if isinstance(value, deque) else value
    return state_of(value)


def _restored(name: str, value: Any, saved: Any) -> Any:
    if isinstance(value, np.random.Generator):
        value.bit_generator.state = saved
    elif isinstance(value, np.random.RandomState):
        value.set_state(saved)
    elif isinstance(value, random.Random):
        value.setstate(saved)
    elif _is_array(value):
        expect(saved, Tensor, "a part of its state")
        return saved.numpy().copy()
    elif holds_state(value):
        return restore(value, saved)
    elif not (_is_plain(value) and _is_data(saved)) and not (value is None and _is_value(saved)):
        raise InputError(f"it has '{name}', which the constructor does not make")
    elif isinstance(value, dict | deque):  # It keeps its default or its greatest length.
        value.clear()
        (value.update if isinstance(value, dict) else value.extend)(saved)
    else:  # Updates may have made what a new object lacks, or have filled an empty list.
        return saved
    return value


def _is_data(saved: Any) -> bool:
    """Return whether a saved state is the value itself, or a collection of such."""
    if isinstance(saved, list | tuple | dict):
        return all(map(_is_value, saved.values() if isinstance(saved, dict) else saved))
    return _is_value(saved)


def _is_value(saved: Any) -> bool:
    return isinstance(saved, Tensor) or _is_plain(saved)


def _with_changes(saved: Any, before: Any, now: Any, name: object = None) -> Any:
    """Return a saved value, with each part that the constructor has changed taken from `now`."""
    if all(isinstance(one, dict) for one in (saved, before, now)):
        return {k: _with_changes(v, before.get(k), now.get(k), k) for k, v in saved.items()}
    values = saved, before, now
    if all(isinstance(one, list | tuple) and len(one) == len(saved) for one in values):
        return type(saved)(_with_changes(*members) for members in zip(*values, strict=True))
    if not (_is_plain(before) and _is_plain(now)) or before == now:
        return saved
    # A schedule may have lowered the rate, and goes on from the same share of the new one.
    return now * (saved / before) if name == "lr" and before else now
