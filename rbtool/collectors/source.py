"""Recording in a buffer's metadata where its steps come from."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from rbtool.buffers.altered import SPACE_NAMES
from rbtool.data.metadata import EnvRecipe, Metadata
from rbtool.data.spaces import Space, describe_space, leaf_spaces, space_to_json
from rbtool.envs.base import Environments
from rbtool.envs.making import EnvSource
from rbtool.envs.ragged import declared_space
from rbtool.errors import InputError


@dataclass(frozen=True)
class Source:
    """What a collector knows of one rollout's environments."""

    observation_space: Space
    action_space: Space
    width: int
    recipe: EnvRecipe | None

    @classmethod
    def of(cls, simulator: Environments, made_from: EnvSource) -> Self:
        return cls(
            declared_space(simulator.observation_space),
            simulator.action_space,
            int(np.prod(simulator.batch_shape)),
            made_from if isinstance(made_from, EnvRecipe) else None,
        )


def record_sources(metadata: Metadata, sources: Sequence[Source]) -> None:
    """What the workers disagree on, such as bounds, is left unrecorded."""
    agreed = {}
    for name in SPACE_NAMES.values():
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
        for name in SPACE_NAMES.values():
            ours, first = getattr(source, name), getattr(sources[0], name)
            if layout(ours) != layout(first):
                raise InputError(
                    f"Worker {number}'s {name} is {describe_space(ours)}, and worker 0's is "
                    f"{describe_space(first)}. Make their keys, shapes and dtypes alike."
                )
