"""The types of the config's keys. Defaults and comments are in conf/.

A group that names a `_target_` is typed by that class, and is a plain dict here.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypeAlias, TypeVar

from rbtool.config.checking import checked_arguments
from rbtool.errors import InputError, require_count, require_number

Node: TypeAlias = dict[str, Any]
Schema = TypeVar("Schema")


def typed(schema: type[Schema], config: Mapping[str, Any]) -> Schema:
    return schema(**checked_arguments(schema, config, ""))


@dataclass(frozen=True)
class EnvConfig:
    id: str | None
    kwargs: dict[str, Any] = field(default_factory=dict)
    wrappers: list[Node] = field(default_factory=list)
    transforms: list[Node] = field(default_factory=list)
    num_envs: int = 1
    vector: Literal["native", "envpool"] | None = None

    def __post_init__(self) -> None:
        require_count("env.num_envs", self.num_envs)


@dataclass(frozen=True)
class DeviceConfig:
    policy: str = "auto"
    env: str = "cpu"
    storage: str = "cpu"


@dataclass(frozen=True)
class JobConfig:
    seed: int
    out: Path | None
    overwrite: bool
    env: EnvConfig
    storage: Node
    writer: Node
    sampler: Node
    device: DeviceConfig

    def __post_init__(self) -> None:
        require_count("seed", self.seed, minimum=0)
        require_number("seed", self.seed, 0, 2**63 - 1)
        if self.device.env != "cpu" and not self.env.transforms:
            raise InputError(
                f"device.env is '{self.device.env}', but Gymnasium environments run on the CPU, "
                "and there are no env.transforms to run there. Use device.env=cpu."
            )


@dataclass(frozen=True)
class CollectBufferConfig:
    write_transforms: list[Node] = field(default_factory=list)


@dataclass(frozen=True)
class CollectConfig(JobConfig):
    buffer: CollectBufferConfig
    policy: Node
    collector: Node
    append: bool
    commit_seconds: float

    def __post_init__(self) -> None:
        super().__post_init__()
        require_number("commit_seconds", self.commit_seconds, low=0)
        if self.append and self.overwrite:
            raise InputError("append=true and overwrite=true contradict each other. Keep one.")
        if self.append and self.out is None:
            raise InputError("append=true needs a buffer to add to. Name it with out=FOLDER.")


@dataclass(frozen=True)
class LoopConfig:
    steps: int
    batch_size: int
    precision: Literal["auto", "float32", "bfloat16"]
    log_every: int
    eval_every: int | None
    eval_episodes: int

    def __post_init__(self) -> None:
        for name in ("steps", "batch_size", "log_every", "eval_episodes"):
            require_count(f"train.{name}", getattr(self, name))
        require_count("train.eval_every", self.eval_every or 0, minimum=0)


@dataclass(frozen=True)
class TrainBufferConfig:
    transforms: list[Node] = field(default_factory=list)
    prefetch: int = 0
    n_step: int | None = None
    frame_stack: int | None = None


@dataclass(frozen=True)
class TrainConfig(JobConfig):
    buffer: TrainBufferConfig
    data: Path | None
    agent: Node
    train: LoopConfig

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.env.num_envs != 1:
            raise InputError("Offline training evaluates in one environment. Remove env.num_envs.")
        if self.env.transforms:
            raise InputError("env.transforms is for collect. For samples, use buffer.transforms.")
        if self.env.id is None and (self.env.kwargs or self.env.wrappers or self.env.vector):
            raise InputError("The keys under env need an environment. Set env.id, or remove them.")
