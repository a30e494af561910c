"""Loading a Stable-Baselines3 buffer's pickle without that library, torch or Gym."""

import pickle
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from rbtool.data.limits import require_memory
from rbtool.data.spaces import Space
from rbtool.errors import InputError, one_line
from rbtool.formats.files import damaged

_LOADED_FOR_REAL = {"_codecs", "builtins", "collections", "copyreg", "numpy"}


class StandIn:
    """Takes the attributes of a pickled object, whose class may be absent or may have changed."""

    def __init__(self, *arguments: object, **options: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        if isinstance(state, dict):
            vars(self).update(state)


class _Unpickler(pickle.Unpickler):
    """Not a sandbox: builtins and NumPy can run anything."""

    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] in _LOADED_FOR_REAL and not module.startswith("numpy.random"):
            return super().find_class(module, name)
        return type(name, (StandIn,), {})


def load_buffer(path: Path) -> StandIn:
    require_memory(path.stat().st_size, "A pickle can only be loaded whole.")
    with path.open("rb") as file:
        try:
            buffer = _Unpickler(file).load()
        except Exception as error:  # A pickle can raise anything.
            raise damaged(path, one_line(error)) from error
    if not isinstance(buffer, StandIn):
        raise InputError(f"{path} holds no replay buffer. Save one with save_replay_buffer.")
    return buffer


def rebuild_space(path: Path, pickled: object) -> Space:
    """A space of today's Gymnasium, from the attributes of any version's, or of Gym's."""
    state = getattr(pickled, "__dict__", {})
    start = {"start": state["start"]} if "start" in state else {}
    try:
        if "spaces" in state:
            members = state["spaces"].items()
            return spaces.Dict([(name, rebuild_space(path, member)) for name, member in members])
        if "low" in state:
            return spaces.Box(state["low"], state["high"], dtype=np.dtype(state["dtype"]).type)
        if "nvec" in state:
            return spaces.MultiDiscrete(state["nvec"], **start)
        if type(pickled).__name__ == "MultiBinary":
            return spaces.MultiBinary(state["n"])
        return spaces.Discrete(state["n"], **start)
    except InputError:
        raise
    except (AssertionError, AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"{path} has a {type(pickled).__name__} space that rbtool cannot read. Save a buffer "
            "with Box, Discrete, MultiDiscrete, MultiBinary or Dict spaces."
        ) from error
