"""Recording in a buffer's metadata where its steps come from."""

from collections.abc import Callable

import numpy as np

from rbtool.data.metadata import EnvRecipe, Metadata
from rbtool.data.spaces import describe_space, space_to_json
from rbtool.data.steps import ACTION, OBSERVATION, Array, Key, Steps
from rbtool.envs.base import Simulator
from rbtool.envs.making import EnvSource
from rbtool.errors import InputError

_SPACES = {OBSERVATION: "observation_space", ACTION: "action_space"}


def record_source(metadata: Metadata, simulator: Simulator, source: EnvSource) -> None:
    for name in _SPACES.values():
        space, recorded = getattr(simulator, name), getattr(metadata, name)
        if space_to_json(space) != space_to_json(space if recorded is None else recorded):
            raise InputError(
                f"The environment's {name} is {describe_space(space)}, and the buffer's is "
                f"{describe_space(recorded)}. Collect into a buffer of its own."
            )
    metadata.observation_space = simulator.observation_space
    metadata.action_space = simulator.action_space
    if metadata.env is None and isinstance(source, str | EnvRecipe):
        metadata.env = EnvRecipe(source) if isinstance(source, str) else source


def forget_space(metadata: Metadata, root: Key) -> None:
    """A policy trained on transformed values would be judged wrongly in the bare environment."""
    setattr(metadata, _SPACES[root], None)
    metadata.env = None


def forget_changed(metadata: Metadata, raw: Steps, stored: Callable[[Key], Array | None]) -> None:
    """Forget the space of observations or actions whose stored values are not the raw ones."""
    for key, rows in raw.items():
        if key[:1] in _SPACES:
            values = stored(key)
            if values is None or values.shape != rows.shape or not _same(values, rows):
                forget_space(metadata, key[:1])


def _same(first: Array, second: Array) -> bool:
    if first.dtype.kind == second.dtype.kind == "f":  # A narrower float is still the same value.
        return bool(np.allclose(first, second, rtol=1e-6, atol=1e-30, equal_nan=True))
    return bool(np.array_equal(first, second))
