"""What a collector and its workers say to each other."""

import traceback
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from rbtool.buffers.tally import Tally
from rbtool.collectors.plan import Plan
from rbtool.collectors.streams import Streams
from rbtool.data.steps import Array, Key, Steps
from rbtool.envs.making import EnvSource
from rbtool.errors import InputError, one_line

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
    """Answered with a `Reply`, or with several where it takes long."""

    number: int
    frames: int
    clock: int | None
    """The count of frames at its first, where the worker cannot tell that itself."""
    reset_first: bool


# To a worker, which acts on them at once


@dataclass(frozen=True)
class CommandLine:
    """The parent's, which a module may read while the next message is being unpickled."""

    argv: list[str]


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

    @classmethod
    def of(cls, error: BaseException) -> Self:
        trace = "".join(traceback.format_exception(error))
        if isinstance(error, InputError):
            return cls(one_line(error), trace, is_bad_input=True)
        return cls(f"raised {type(error).__name__}: {one_line(error).rstrip('.')}", trace)

    @classmethod
    def hang(cls, seconds: float, stack: str) -> Self:
        return cls(f"hung, with no step for {seconds:g} s (worker_timeout)", stack)


@dataclass(frozen=True)
class Reply:
    steps: Steps
    open_episodes: Array
    altered: set[Key]
    is_last: bool
    """Whether it ends its order. Only such a reply has the transform's state."""
    transform_state: dict[str, Any] | None = None
    failure: Failure | None = None
    written: Tally | None = None
    """All that the worker has written so far, if it writes to a buffer itself."""
