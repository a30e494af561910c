"""What a collector and its workers say to each other."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from rbtool.collectors.chance import Streams
from rbtool.collectors.plan import Plan
from rbtool.data.steps import Array, Key, Steps
from rbtool.envs.making import EnvSource

# To a worker, which carries them out in order


@dataclass(frozen=True)
class Start:
    """Answered with a `Source`."""

    plan: Plan
    source: EnvSource
    env_specs: list[bytes]
    """The parent's Gymnasium registry, since some ids are registered at run time."""


@dataclass(frozen=True)
class Begin:
    streams: Streams
    clock: int
    share: float
    transform_state: Mapping[str, Any] | None


@dataclass(frozen=True)
class Reset:
    pass


@dataclass(frozen=True)
class Order:
    """Answered with a `Reply`."""

    number: int
    frames: int
    clock: int | None
    """The count of frames at its first, where the worker cannot tell that itself."""
    reset_first: bool


# To a worker, which acts on them at once


@dataclass(frozen=True)
class Cut:
    """Answer the orders up to this number with whatever steps there are."""

    last_order: int


@dataclass(frozen=True)
class NewWeights:
    pickled: bytes


@dataclass(frozen=True)
class Stop:
    pass


# From a worker


@dataclass(frozen=True)
class Failure:
    summary: str
    traceback: str
    is_bad_input: bool = False


@dataclass(frozen=True)
class Reply:
    steps: Steps
    open_episodes: Array
    transform_state: dict[str, Any]
    altered: set[Key]
    failure: Failure | None = None
