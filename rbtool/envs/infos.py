"""What an environment tells besides its observation: chosen keys of its info, and action masks."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from gymnasium import spaces

from rbtool.buffers.trees import object_array
from rbtool.data.spaces import Space, observed_mask
from rbtool.data.steps import ACTION_MASK, Array, Key, Steps, dotted, to_key
from rbtool.envs.base import Environments, Info
from rbtool.envs.gymnasium_envs import declared_space
from rbtool.errors import InputError, nearest

InfoKeys: TypeAlias = Sequence[Any] | Mapping[Any, Any] | None
"""The keys to store, or a mapping from them to the values to store where an info lacks them."""

_TAKEN = ("observation", "action", "reward", "terminated", "truncated", "done", "next", "collector")
_ABSENT: Any = object()


class InfoReader:
    """Turns the chosen keys of each environment's info into fields.

    A field gets its dtype and shape from its default, or else from the first reset and step.

    Args:
        wants_mask: Also read the action mask, if the first reset's info has one.
    """

    def __init__(self, keys: InfoKeys, wants_mask: bool = False) -> None:
        if isinstance(keys, str):
            raise InputError(f"info_keys must list keys, as in [{keys!r}].")
        self._defaults = _flattened(keys) if isinstance(keys, Mapping) else {}
        self._keys = list(self._defaults) or [
            to_key("Each of info_keys", key) for key in keys or ()
        ]
        for key in self._keys:
            if key[0] in _TAKEN or key[0].startswith("_"):
                raise InputError(
                    f"info_keys cannot store '{dotted(key)}': that name is taken or private. "
                    "Rename it in a wrapper."
                )
        self._examples = {key: _column([value]) for key, value in self._defaults.items()}
        self._first_reset: dict[Key, list[Any]] = {}
        self._seeks_mask = wants_mask and ACTION_MASK not in self._keys

    @property
    def names(self) -> list[str]:
        """The top-level names that may be read. A dotted key is tried whole, and then split."""
        keys = [*self._keys, ACTION_MASK] if self._seeks_mask else self._keys
        return [name for key in keys for name in (key[0], key[0].partition(".")[0])]

    def at_reset(self, infos: Sequence[Info]) -> Steps:
        """Return a reset's fields. An absent key with no default is 0, or None if an object."""
        if self._seeks_mask and any(ACTION_MASK[0] in info for info in infos):
            self._keys.append(ACTION_MASK)
        self._seeks_mask = False
        fields = {}
        for key in self._keys:
            values = self._values(key, infos)
            example = self._examples.get(key)
            if example is None:
                present = self._first_reset[key] = [v for v in values if v is not _ABSENT]
                example = _column(present or [0.0])
            blank = None if example.dtype.hasobject else np.zeros_like(example[0])
            fields[key] = _cast(key, [blank if v is _ABSENT else v for v in values], example)
        return fields

    def at_step(self, infos: Sequence[Info]) -> Steps:
        """Return the fields of a step, and refuse an absent key that has no default."""
        fields = {}
        for key in self._keys:
            values = self._values(key, infos)
            for info, value in zip(infos, values, strict=True):
                if value is _ABSENT:
                    advice = nearest(dotted(key), map(str, info), f"It has {sorted(info)}.")
                    raise InputError(
                        f"A step's info has no '{dotted(key)}'. {advice} For a key that only some "
                        f"steps have, give a default, as in {_default_hint(key)}."
                    )
            if key not in self._examples:
                self._examples[key] = _column(values + self._first_reset.get(key, []))
            fields[key] = _cast(key, values, self._examples[key])
        return fields

    def _values(self, key: Key, infos: Sequence[Info]) -> list[Any]:
        default = self._defaults.get(key, _ABSENT)
        values = [default if (value := _lookup(info, key)) is _ABSENT else value for info in infos]
        if key == ACTION_MASK:  # Or a list would be stored as an object, which no agent can read.
            return [np.array(one) if isinstance(one, list | tuple) else one for one in values]
        return values


class MaskReader:
    """Finds the action mask among a step's fields, under its own key or in the observation."""

    def __init__(self, envs: Environments, action_space: Space) -> None:
        self._batch_shape = envs.batch_shape
        self._keys: list[Key] = []
        if isinstance(action_space, spaces.Discrete):
            self._count = int(action_space.n)
            observed = observed_mask(declared_space(envs.observation_space), action_space)
            self._keys = [ACTION_MASK] if observed is None else [ACTION_MASK, observed]

    def finds_mask(self, fields: Steps) -> bool:
        return any(key in fields for key in self._keys)

    def flags(self, fields: Steps) -> Array:
        """Return the mask as booleans [*batch, actions]. Of stacked masks, return the latest."""
        key = next((key for key in self._keys if key in fields), None)
        if key is None:
            raise InputError(
                "The policy takes an action mask, and there is none. It needs Discrete actions, "
                "and 'action_mask' in the environment's info or observation, or from a transform."
            )
        mask = np.array(fields[key].tolist()) if fields[key].dtype.hasobject else fields[key]
        shape = mask.shape[len(self._batch_shape) :]
        if shape[-1:] != (self._count,):
            raise InputError(
                f"'{dotted(key)}' has shape {list(shape)}, and there are {self._count} actions. "
                "Give one flag for each, at resets as well as steps."
            )
        return mask.reshape(*self._batch_shape, -1)[..., -self._count :] != 0


def _flattened(defaults: Mapping[Any, Any], prefix: Key = ()) -> dict[Key, Any]:
    flat: dict[Key, Any] = {}
    for name, value in defaults.items():
        key = prefix + to_key("Each of info_keys", name)
        flat |= _flattened(value, key) if isinstance(value, Mapping) and value else {key: value}
    return flat


def _default_hint(key: Key) -> str:
    example: Any = 0.0
    for name in reversed(key):
        example = {name: example}
    return f"info_keys={example}"


def _lookup(info: Any, key: Key) -> Any:
    if len(key) == 1 and key[0] not in info:
        key = tuple(key[0].split("."))
    for name in key:
        info = info.get(name, _ABSENT) if isinstance(info, Mapping) else _ABSENT
    return info


def _column(values: list[Any]) -> Array:
    """Stack numbers and arrays of one shape, and hold anything else as objects."""
    if all(isinstance(value, int | float | np.number | np.bool_ | np.ndarray) for value in values):
        arrays = [np.asarray(value) for value in values]
        if len({one.shape for one in arrays}) == 1 and all(a.dtype.kind in "biufc" for a in arrays):
            return np.stack(arrays)
    return object_array(values)


def _cast(key: Key, values: list[Any], example: Array) -> Array:
    """Return the values as a column like the example, unless that would change them."""
    if example.dtype.hasobject:
        return object_array(values)
    column = _column(values)
    if not column.dtype.hasobject and column.shape[1:] == example.shape[1:]:
        with np.errstate(all="ignore"):
            cast = column.astype(example.dtype)
        if example.dtype.kind in "fc" or (cast == column).all():
            return cast
    if entries := next((list(value) for value in values if isinstance(value, Mapping)), None):
        parts = tuple(key[0].split(".")) if len(key) == 1 else key
        raise InputError(
            f"The info's '{dotted(key)}' is a dict of {entries}. Name each entry to store, as in "
            f"{_default_hint((*parts, entries[0]))}."
        )
    raise InputError(
        f"The info's '{dotted(key)}' was {example.dtype} of shape {list(example.shape[1:])}, and "
        f"is now {values[0] if len(values) == 1 else values!r}. Give a default of the kind to "
        f"store, as in {_default_hint(key)}, or None for any object."
    )
