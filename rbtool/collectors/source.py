"""Recording in a buffer's metadata where its steps come from."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from rbtool.collectors.transformed import Transformed
from rbtool.data.metadata import EnvRecipe, Metadata
from rbtool.data.spaces import Space, describe_space, leaf_spaces, space_to_json
from rbtool.data.steps import ACTION, OBSERVATION, Array, Key, Steps
from rbtool.envs.base import Simulator
from rbtool.envs.making import EnvSource
from rbtool.envs.ragged import declared_space
from rbtool.errors import InputError

_SPACES = {OBSERVATION: "observation_space", ACTION: "action_space"}


@dataclass(frozen=True)
class Source:
    """What a collector knows of one rollout's environments."""

    observation_space: Space
    action_space: Space
    width: int
    recipe: EnvRecipe | None

    @classmethod
    def of(cls, simulator: Simulator, made_from: EnvSource) -> Self:
        return cls(
            declared_space(simulator.observation_space),
            simulator.action_space,
            int(np.prod(simulator.batch_shape)),
            made_from if isinstance(made_from, EnvRecipe) else None,
        )


def record_sources(metadata: Metadata, sources: Sequence[Source]) -> None:
    """What the workers disagree on, such as bounds, is left unrecorded."""
    agreed = {}
    for name in _SPACES.values():
        recorded, (first, *others) = getattr(metadata, name), [getattr(s, name) for s in sources]
        for space in (first, *others):
            if space_to_json(space) != space_to_json(space if recorded is None else recorded):
                raise InputError(
                    f"The environment's {name} is {describe_space(space)}, and the buffer's is "
                    f"{describe_space(recorded)}. Collect into a buffer of its own."
                )
        agreed[name] = first if all(space == first for space in others) else None
    for name, space in agreed.items():
        setattr(metadata, name, space)
    if metadata.env is None and all(source.recipe == sources[0].recipe for source in sources):
        metadata.env = sources[0].recipe


def require_joinable(sources: Sequence[Source]) -> None:
    """Steps of these workers go into one batch or buffer."""

    def layout(space: Space) -> object:
        return {key: (leaf.shape, leaf.dtype) for key, leaf in leaf_spaces(space).items()}

    for number, source in enumerate(sources):
        for name in _SPACES.values():
            ours, first = getattr(source, name), getattr(sources[0], name)
            if layout(ours) != layout(first):
                raise InputError(
                    f"Worker {number}'s {name} is {describe_space(ours)}, and worker 0's is "
                    f"{describe_space(first)}. Make their keys, shapes and dtypes alike."
                )


def altered_roots(simulator: Simulator) -> set[Key]:
    """Which of observations and actions a transform keeps from being the environment's own."""
    if not isinstance(simulator, Transformed):
        return set()
    raw, transformed = simulator.first_reset
    actions = {ACTION} if simulator.transform.has_inverse else set()
    return changed_roots(raw, transformed.get) | actions


def changed_roots(raw: Steps, stored: Callable[[Key], Array | None]) -> set[Key]:
    return {
        key[:1] for key, rows in raw.items() if key[:1] in _SPACES and not _same(rows, stored(key))
    }


def forget_spaces(metadata: Metadata, roots: set[Key]) -> None:
    """A policy trained on transformed values would be judged wrongly in the bare environment."""
    for root in roots:
        setattr(metadata, _SPACES[root], None)
        metadata.env = None


def _same(first: Array, second: Array | None) -> bool:
    if second is None or first.shape != second.shape:
        return False
    if first.dtype.hasobject:
        return all(map(np.array_equal, first.flat, second.flat))
    if first.dtype.kind == second.dtype.kind == "f":  # A narrower float is still the same value.
        return bool(np.allclose(first, second, rtol=1e-6, atol=1e-30, equal_nan=True))
    return bool(np.array_equal(first, second))
