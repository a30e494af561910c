"""The pickles that Stable-Baselines3's `save_replay_buffer` writes.

They are loaded without that library, torch or Gym: stand-ins take the attributes of its objects.
"""

import math
import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from rbtool.data import limits
from rbtool.data.dataset import Dataset, Problem, rows_per_chunk
from rbtool.data.episodes import EpisodeTracker
from rbtool.data.limits import require_memory
from rbtool.data.metadata import Metadata
from rbtool.data.spaces import Space, leaf_spaces
from rbtool.data.steps import (
    ACTION,
    DONE,
    EPISODE_ID,
    MISSING,
    NEXT_OBSERVATION,
    OBSERVATION,
    REWARD,
    TRUNCATED,
    Array,
    Key,
    Steps,
    is_under,
    outcome_fields,
)
from rbtool.errors import InputError, one_line
from rbtool.formats.columns import as_flags, equal_length
from rbtool.formats.files import DataFiles, damaged, first_bytes
from rbtool.formats.notes import WRAPPED_RING, ends_not_told_apart, origin, skipped_fields
from rbtool.formats.pickles import is_pickle
from rbtool.wording import argument, counted

_LOADED_FOR_REAL = {"_codecs", "builtins", "collections", "copyreg", "numpy"}


def open_sb3(files: DataFiles) -> Dataset | None:
    path = files.path
    # A subclass has a name of its own, so it is known by the attributes that come first.
    start = first_bytes(path, 1024)
    if not (is_pickle(path) and b"buffer_size" in start and b"_space" in start):
        return None
    if not files.allow_pickle:
        raise InputError(
            f"{path} is a Stable-Baselines3 pickle, which can run any code. If you trust it, pass "
            f"{argument('allow_pickle', True)}."
        )
    return Sb3Buffer(path)


class Sb3Buffer(Dataset):
    """A ring buffer, whose arrays have the shape [slots, environments, ...]."""

    format = "sb3"

    def __init__(self, path: Path) -> None:
        buffer = _load_buffer(path)
        self._state = state = vars(buffer)
        if "dones" not in state:
            raise InputError(
                f"{path} holds a {type(buffer).__name__}, which is not a replay buffer. Save one "
                "with save_replay_buffer."
            )
        observation_space = _rebuild_space(path, state.get("observation_space"))
        action_space = _rebuild_space(path, state.get("action_space"))
        super().__init__(path, Metadata(observation_space, action_space))
        self._shares_observations = bool(state.get("optimize_memory_usage"))
        self._arrays: Steps = {}
        self._spaces: dict[Key, Space] = {}
        self._find_arrays(observation_space, action_space)
        self._capacity, self._width = self._arrays[DONE].shape
        self._slots = self._valid_slots()
        self._bounds = self._action_bounds(action_space, None)
        entry = origin(self.format, path, buffer=type(buffer).__name__, n_envs=self._width)
        self.metadata.provenance.append(entry)

        if state.get("full"):
            self.note(WRAPPED_RING)
        if TRUNCATED not in self._arrays:
            self.note(ends_not_told_apart("dones"))
        if "infos" in state:
            self.note(skipped_fields(["infos"], "Python objects"))
        if self._shares_observations:
            message = (
                "The buffer was made with optimize_memory_usage=True, so each reset overwrote an "
                "episode's final observation. Those successors are marked as missing."
            )
            self.note(Problem("overwritten_successors", "info", message))

    def declare_normalized_actions(self, normalized: bool) -> None:
        self.notes = [note for note in self.notes if not note.kind.endswith("scaled_actions")]
        self._bounds = self._action_bounds(self._spaces[ACTION], normalized)

    def chunks(self) -> Iterator[Steps]:
        episodes = EpisodeTracker()
        for start, slots in self._blocks():
            steps = {key: self._flat(key, array[slots]) for key, array in self._arrays.items()}
            first_row = start * self._width
            done = as_flags(self.path, "dones", steps[DONE], first_row)
            timeouts = steps.get(TRUNCATED, np.zeros_like(done))
            truncated = done & as_flags(self.path, "timeouts", timeouts, first_row)
            steps |= outcome_fields(steps[REWARD], done & ~truncated, truncated)
            ids = episodes.split_side_by_side(done.reshape(-1, self._width))
            steps[EPISODE_ID] = ids.reshape(-1)
            if self._bounds is not None:
                low, high = self._bounds
                steps[ACTION] = np.clip(low + 0.5 * (steps[ACTION] + 1) * (high - low), low, high)
            if self._shares_observations:
                steps |= self._successors(steps[OBSERVATION], slots, done)
            yield steps

    def _blocks(self) -> Iterator[tuple[int, Array]]:
        """Yield runs of slots, oldest first, each with the number of slots before it."""
        size = rows_per_chunk(sum(array[:1].nbytes for array in self._arrays.values()))
        for start in range(0, len(self._slots), size):
            run = self._slots[start : start + size]
            yield start, np.arange(run.start, run.stop) % self._capacity

    def _flat(self, key: Key, block: Array) -> Array:
        """Return a row for each step, in the shape of its space, which the buffer does not keep."""
        space = self._spaces.get(key)
        if space is None:
            return block.reshape(-1)
        rows = block.reshape(-1, *space.shape or ())
        return rows if isinstance(space, spaces.Box) else rows.astype(space.dtype)

    def _successors(self, observations: Array, slots: Array, done: Array) -> Steps:
        following = self._arrays[OBSERVATION][(slots + 1) % self._capacity]
        successors = self._flat(OBSERVATION, following)
        # No reset was stored after the newest step, so its successor is still there.
        missing = done & np.repeat(slots != self._slots[-1] % self._capacity, self._width)
        successors[missing] = observations[missing]
        return {NEXT_OBSERVATION: successors, MISSING: missing[:, None]}

    def _find_arrays(self, observation_space: Space, action_space: Space) -> None:
        names = {OBSERVATION: "observations", ACTION: "actions", REWARD: "rewards", DONE: "dones"}
        if not self._shares_observations:
            names[NEXT_OBSERVATION] = "next_observations"
        if self._state.get("handle_timeout_termination") and "timeouts" in self._state:
            names[TRUNCATED] = "timeouts"
        self._spaces = leaf_spaces(observation_space, OBSERVATION) | {ACTION: action_space}
        self._spaces |= leaf_spaces(observation_space, NEXT_OBSERVATION)
        limits.require_field_count(self.path, len(self._spaces))

        lengths = {}
        for root, name in names.items():
            for key in [key for key in self._spaces if is_under(key, root)] or [root]:
                array: Any = self._state.get(name)
                for part in key[len(root) :]:
                    array = array.get(part) if isinstance(array, dict) else None
                label = ".".join((name, *key[len(root) :]))
                self._arrays[key] = self._checked(label, array, self._spaces.get(key))
                lengths[label] = len(array)
        equal_length(self.path, lengths)
        self._arrays[DONE] = self._arrays[DONE].reshape(lengths["dones"], -1)

    def _checked(self, name: str, array: object, space: Space | None) -> Array:
        if not isinstance(array, np.ndarray) or array.dtype.kind not in "biuf" or not array.size:
            raise damaged(self.path, f"'{name}' is not an array of numbers")
        row = (space.shape or ()) if space is not None else ()
        width = self._state.get("n_envs", 1)
        if array.shape[1:2] != (width,) or math.prod(array.shape[2:]) != math.prod(row):
            cause = f"'{name}' has the shape {list(array.shape)}, not {width} of {list(row)} a row"
            raise damaged(self.path, cause)
        return array

    def _valid_slots(self) -> range:
        """Return the slots that hold steps, oldest first, counted on past the ring's end."""
        position = self._state.get("pos")
        if not isinstance(position, int | np.integer) or not 0 <= position <= self._capacity:
            raise damaged(
                self.path, f"its position is {position!r}, of {counted(self._capacity, 'row')}"
            )
        if not self._state.get("full"):
            return range(position)
        # With shared observations, the newest successor has overwritten the oldest step's.
        return range(position + self._shares_observations, position + self._capacity)

    def _action_bounds(self, space: Space, normalized: bool | None) -> tuple[Array, Array] | None:
        """Return what -1 and 1 stand for, or None if the actions are in their own units."""
        if normalized is False or not isinstance(space, spaces.Box):
            return None
        if not space.is_bounded() or space.low.dtype.kind != "f":
            return None
        if (space.low == -1).all() and (space.high == 1).all():
            return None
        actions = self._arrays[ACTION]
        are_outside = ((np.abs(actions[slots]) > 1 + 1e-5).any() for _, slots in self._blocks())
        if normalized is None and any(are_outside):
            message = (
                "Stable-Baselines3 stores actions scaled to [-1, 1], but some of these are "
                "outside it. They were taken to be in the environment's units already."
            )
            self.note(Problem("unscaled_actions", "info", message))
            return None
        message = (
            "Stable-Baselines3 stores actions scaled to [-1, 1], so they were scaled back to the "
            "action space's bounds."
        )
        self.note(Problem("rescaled_actions", "info", message))
        return space.low, space.high


class _Sb3StandIn:
    """Takes the attributes of a pickled object, whose class may be absent or may have changed."""

    def __init__(self, *arguments: object, **options: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        if isinstance(state, dict):
            vars(self).update(state)


class _Sb3Unpickler(pickle.Unpickler):
    """Loads other libraries' objects as stand-ins. It is no sandbox: builtins can run anything."""

    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] in _LOADED_FOR_REAL and not module.startswith("numpy.random"):
            return super().find_class(module, name)
        return type(name, (_Sb3StandIn,), {})


def _load_buffer(path: Path) -> _Sb3StandIn:
    require_memory(path.stat().st_size, "A pickle can only be loaded whole.")
    with path.open("rb") as file:
        try:
            buffer = _Sb3Unpickler(file).load()
        except Exception as error:  # A pickle can raise anything.
            raise damaged(path, one_line(error)) from error
    if not isinstance(buffer, _Sb3StandIn):
        raise InputError(f"{path} holds no replay buffer. Save one with save_replay_buffer.")
    return buffer


def _rebuild_space(path: Path, pickled: object) -> Space:
    """Return a Gymnasium space, given a stand-in for one of any version of Gymnasium or Gym."""
    state = getattr(pickled, "__dict__", {})
    start = {"start": state["start"]} if "start" in state else {}
    try:
        if "spaces" in state:
            members = state["spaces"].items()
            return spaces.Dict([(name, _rebuild_space(path, member)) for name, member in members])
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
